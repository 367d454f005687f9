"""Adding values to hll sketches, beside postgresql-hll and `count(x)`."""

from harness import Database

from ..report import Bench

PEER_HASH = {"id": "peer.hll_hash_bigint(id)", "name": "peer.hll_hash_text(name)", "token": "peer.hll_hash_any(token)"}
TYPES = {"id": "bigint", "name": "text", "token": "uuid"}


def run(bench: Bench) -> None:
    rows = bench.scaled(10_000_000)
    for column, expression in {"id": "n", "name": "'user_' || n", "token": "md5(n::text)::uuid"}.items():
        numbers = f"SELECT abs(hashint8(g)::bigint) % {rows // 2} AS n FROM generate_series(1::bigint, {rows}) g"
        bench.table("events", f"SELECT {expression} AS {column} FROM ({numbers}) numbers")
        ours, floor, peer = bench.time(
            f"SELECT hll_add_agg({column}) FROM events",
            f"SELECT count({column}) FROM events",
            f"SELECT peer.hll_add_agg({PEER_HASH[column]}, 14) FROM events",
            runs=7,
        )
        bench.within(f"add {rows:,} {TYPES[column]}", ours, floor, f"postgresql-hll {peer:.0f} ms; count(x)", 1.1)
        bench.db.run("DROP TABLE events")

    bench.table("events", f"SELECT g AS id, hashint8(g) & 2147483647 AS n FROM generate_series(1::bigint, {rows}) g")
    for groups in (1024, bench.scaled(200_000)):
        grouped = f"SELECT count(sketch) FROM (SELECT {{}} AS sketch FROM events GROUP BY n % {groups}) groups"
        ours, floor, peer = bench.time(
            grouped.format("hll_add_agg(id)"),
            grouped.format("count(id)"),
            grouped.format(f"peer.hll_add_agg({PEER_HASH['id']}, 14)"),
            runs=3,
        )
        bench.faster(f"add {rows:,} in {groups:,} groups", ours, peer, f"count(x) {floor:.0f} ms; postgresql-hll", 2)

    groups = bench.scaled(1_000_000)

    def spill(session: Database) -> None:
        session.run("SET work_mem = '4MB'; SET enable_sort = off")
        session.run(f"SELECT count(sketch) FROM (SELECT hll_add_agg(id) AS sketch FROM events GROUP BY n % {groups}) g")

    bench.at_most(f"{groups:,} groups under work_mem 4MB", bench.peak_memory(spill), 100, "MB")
