"""Adding values to hll sketches, beside postgresql-hll and `count(x)`, with SketchScan and without it."""

from harness import Database

from ..report import Bench

TYPES = {"id": "bigint", "name": "text", "token": "uuid"}


def without_scan(query: str) -> str:
    return f"SET pg_sketch.enable_scan = off; {query}; RESET pg_sketch.enable_scan"


def run(bench: Bench) -> None:
    rows = bench.scaled(10_000_000)
    for column, expression in {"id": "n", "name": "'user_' || n", "token": "md5(n::text)::uuid"}.items():
        numbers = f"SELECT abs(hashint8(g)::bigint) % {rows // 2} AS n FROM generate_series(1::bigint, {rows}) g"
        bench.table("events", f"SELECT {expression} AS {column} FROM ({numbers}) numbers")
        ours, plain, floor = bench.time(
            f"SELECT hll_add_agg({column}) FROM events",
            without_scan(f"SELECT hll_add_agg({column}) FROM events"),
            f"SELECT count({column}) FROM events",
            runs=7,
        )
        bench.within(f"add {rows:,} {TYPES[column]}", ours, floor, "count(x)", 1.1)
        bench.within(f"the same {TYPES[column]} without SketchScan", plain, floor, "count(x)", 1.1)
        bench.db.run("DROP TABLE events")

    sizes = {"few": 1024, "many": bench.scaled(200_000)}
    keys = ", ".join(f"n % {groups} AS {key}" for key, groups in sizes.items())
    bench.table(
        "events", f"SELECT g AS id, n, {keys} FROM generate_series(1::bigint, {rows}) g, abs(hashint8(g) / 2) n"
    )
    for key, groups in sizes.items():
        grouped = f"SELECT count(sketch) FROM (SELECT {{}} AS sketch FROM events GROUP BY {key}) groups"
        ours, plain, floor, peer = bench.time(
            grouped.format("hll_add_agg(id)"),
            without_scan(grouped.format("hll_add_agg(id)")),
            grouped.format("count(id)"),
            grouped.format("peer.hll_add_agg(peer.hll_hash_bigint(id), 14)"),
            runs=3,
        )
        bench.faster(f"add {rows:,} in {groups:,} groups", ours, peer, "postgresql-hll", 2)
        bench.faster(
            f"the same {groups:,} groups without SketchScan",
            plain,
            peer,
            f"count(x) {floor:,.0f} ms; postgresql-hll",
            2,
        )

    groups = bench.scaled(1_000_000)

    def spill(session: Database) -> None:
        session.run("SET work_mem = '4MB'; SET enable_sort = off")
        session.run(f"SELECT count(sketch) FROM (SELECT hll_add_agg(id) AS sketch FROM events GROUP BY n % {groups}) g")

    bench.at_most(f"{groups:,} groups under work_mem 4MB", bench.peak_memory(spill), 100, "MB")
