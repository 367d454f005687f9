"""SketchScan beside postgresql-hll, alone and with parallel workers on both sides."""

from ..report import Bench

PEER_HASH = {"bigint": "peer.hll_hash_bigint(x)", "text": "peer.hll_hash_text(x)"}
PERIOD = (
    "WHERE at >= '2026-01-01'::timestamptz + interval '{0} s' AND at < '2026-01-01'::timestamptz + interval '{1} s'"
)


def run(bench: Bench) -> None:
    rows = bench.scaled(10_000_000)
    period = PERIOD.format(rows // 4, rows * 3 // 4)
    for kind, value in {"bigint": "n", "text": "'user_' || n"}.items():
        numbers = f"SELECT g, abs(hashint8(g)::bigint) % {rows // 2} AS n FROM generate_series(1::bigint, {rows}) g"
        at = "timestamptz '2026-01-01' + g * interval '1 s'"
        bench.table("events", f"SELECT {at} AS at, {value} AS x FROM ({numbers}) numbers")
        for workers, manner in (0, ""), (1, ", 2 processes"):
            bench.db.run(f"SET max_parallel_workers_per_gather = {workers}")
            for condition, label, target in ("", "", 2.5), (period, ", half of them by time", 2):
                added, counted, peer = bench.time(
                    f"SELECT hll_add_agg(x) FROM events {condition}",
                    f"SELECT approx_count_distinct(x) FROM events {condition}",
                    f"SELECT peer.hll_add_agg({PEER_HASH[kind]}, 14) FROM events {condition}",
                )
                bench.faster(
                    f"scan {rows:,} {kind}{label}{manner}", max(added, counted), peer, "postgresql-hll", target
                )
        bench.db.run("DROP TABLE events")
