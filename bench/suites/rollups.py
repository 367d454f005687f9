"""Rollups beside exact SQL, beside hand-written postgresql-hll rollups, and beside a table with none."""

import time
from functools import partial

from ..report import Bench

START = "timestamptz '2024-01-01 00:00+00'"
DAYS = 60
STARTS, ENDS = "2024-01-03 10:17+00", "2024-02-09 10:17+00"
# postgresql-hll at the same precision, with its default register width and representations.
PEER_SKETCH = "peer.hll_add_agg(peer.hll_hash_bigint(user_id), 14)"
PEER_BUILD = f"""
    CREATE TABLE peer_hour AS
        SELECT date_trunc('hour', at) AS bucket, tenant, region, {PEER_SKETCH} AS users, sum(amount), count(*)
        FROM events GROUP BY 1, 2, 3;
    CREATE TABLE peer_day AS
        SELECT date_trunc('day', bucket) AS bucket, tenant, region, peer.hll_union_agg(users) AS users,
               sum(sum), sum(count) AS count
        FROM peer_hour GROUP BY 1, 2, 3;
    CREATE INDEX ON peer_hour (bucket);
    CREATE INDEX ON peer_day (bucket)
"""


def run(bench: Bench) -> None:
    rows = bench.scaled(20_000_000)
    create_source(bench, "events", rows, first=0, last=rows)
    first_build = build(bench)
    ranges(bench)
    refresh(bench, rows, first_build)
    writes(bench, rows)
    series(bench)


def events(rows: int, first: int, last: int) -> str:
    """Part of a stream that has `rows` events in 60 days, from 5 tenants in 4 regions and a tenth as many users."""
    return f"""
        SELECT {START} + n * interval '{DAYS * 86400 / rows} seconds' AS at, abs(hashint8(n) % 5) AS tenant,
               (ARRAY['eu', 'us', 'asia', 'africa'])[abs(hashint8(-n) % 4) + 1] AS region,
               abs(hashint8extended(n, 1) % {max(1, rows // 10)}) AS user_id, (n % 100)::int AS amount
        FROM (SELECT generate_series({first}::bigint, {last - 1})) stream(n)
    """


def create_source(bench: Bench, table: str, rows: int, first: int, last: int) -> None:
    bench.db.run(f"CREATE TABLE {table} AS {events(rows, first, last)}; CREATE INDEX ON {table} (at)")
    bench.db.run(f"VACUUM (FREEZE, ANALYZE) {table}")


def create_rollup(bench: Bench, table: str) -> None:
    bench.db.run(f"""
        SELECT sketch.create_rollup('{table}_rollup', '{table}', 'at', '{{user_id}}', '{{tenant,region}}', '{{amount}}',
                                    levels => '{{1 hour,1 day}}')
    """)


def once(bench: Bench, sql: str) -> float:
    return bench.time(sql, runs=1)[0]


def build(bench: Bench) -> float:
    ours, theirs = [], []
    for _ in range(2):
        bench.db.run("SELECT sketch.drop_rollup('events_rollup', true); DROP TABLE IF EXISTS peer_hour, peer_day")
        start = time.perf_counter()
        create_rollup(bench, "events")
        bench.db.run("CALL sketch.refresh('events_rollup')")
        ours.append((time.perf_counter() - start) * 1000)
        theirs.append(once(bench, PEER_BUILD))
    bench.faster("first build", min(ours), min(theirs), "postgresql-hll", 2)
    bench.db.run("VACUUM ANALYZE")
    return min(ours)


def ranges(bench: Bench) -> None:
    ours = f"SELECT sketch.count_distinct('events_rollup', 'user_id', '{STARTS}', '{ENDS}')"
    exact = f"SELECT count(DISTINCT user_id) FROM events WHERE at >= '{STARTS}' AND at < '{ENDS}'"
    reads = {
        "source": f"SELECT {PEER_SKETCH} FROM events WHERE at >= '{{}}' AND at < '{{}}'",
        "1 hour": "SELECT users FROM peer_hour WHERE bucket >= '{}' AND bucket < '{}'",
        "1 day": "SELECT users FROM peer_day WHERE bucket >= '{}' AND bucket < '{}'",
    }
    plan = bench.db.rows("SELECT * FROM sketch.plan('events_rollup', %s, %s)", [STARTS, ENDS])
    parts = " UNION ALL ".join(reads[level].format(starts, ends) for level, starts, ends in plan)
    peer = f"SELECT peer.hll_cardinality(peer.hll_union_agg(users)) FROM ({parts}) parts(users)"
    truth = bench.db.value(exact)
    assert all(abs(bench.db.value(sql) / truth - 1) < 0.04 for sql in (ours, peer))
    ours_ms, peer_ms = bench.time(ours, peer, runs=15)
    bench.faster("37 days with ragged edges", ours_ms, bench.time(exact, runs=2)[0], "COUNT(DISTINCT)", 100)
    bench.faster("37 days with ragged edges", ours_ms, peer_ms, "the same buckets in postgresql-hll", 3)


def refresh(bench: Bench, rows: int, first_build: float) -> None:
    create_source(bench, "recent", rows, first=rows - rows // 10, last=rows)
    create_rollup(bench, "recent")
    bench.db.run("CALL sketch.refresh('recent_rollup')")
    times: dict[str, list[float]] = {"events": [], "recent": []}
    for round in range(5):
        first = rows + round * (rows // 100)
        for table, taken in times.items():
            bench.db.run(f"INSERT INTO {table} {events(rows, first, first + rows // 100)}")
            taken.append(once(bench, f"CALL sketch.refresh('{table}_rollup')"))
    long, short = (sorted(taken)[2] for taken in times.values())
    bench.within("refresh after 1% new rows", long, first_build, "first build", 0.03)
    bench.within("the same refresh, at ten times the history", long, short, "a tenth of the history", 1)


def writes(bench: Bench, rows: int) -> None:
    for table in ("watched", "plain"):
        bench.db.run(f"CREATE TABLE {table} (LIKE events INCLUDING INDEXES)")
    create_rollup(bench, "watched")
    data = bench.cluster.socket / "events.tsv"
    bench.db.run(f"COPY ({events(rows, 0, rows // 20)}) TO '{data}'")
    watched, plain = bench.time(*(f"TRUNCATE {table}; COPY {table} FROM '{data}'" for table in ("watched", "plain")))
    bench.within("COPY into an indexed source", watched, plain, "with no rollup", 1.3)

    def insert(table: str, clients: int) -> None:
        script = f"INSERT INTO {table} VALUES (now(), 1, 'eu', (random() * 1e6)::bigint, 1)"
        options = ["-n", "-f-", "-Mprepared", f"-c{clients}", f"-t{max(1000, rows // 400) // clients}"]
        bench.cluster.installation.run("pgbench", *options, bench.cluster.conninfo(bench.db.name), stdin=script)

    for clients, who in [(1, "one writer"), (8, "eight writers")]:
        watched, plain = bench.time(partial(insert, "watched", clients), partial(insert, "plain", clients))
        bench.within(f"single INSERTs, {who}", watched, plain, "with no rollup", 1.3)


def series(bench: Bench) -> None:
    """Both series read the same dense daily sketches, since none comes before the first step."""
    users_a_day = 10_000
    days = max(400, bench.scaled(1000))
    bench.db.run(f"""
        CREATE TABLE daily AS
            SELECT {START} + n / {users_a_day} * interval '24 hours' AS at, hashint4(n) % 1000000 AS user_id
            FROM generate_series(0, {days * users_a_day - 1}) n;
        SELECT sketch.create_rollup('actives', 'daily', 'at', '{{user_id}}', levels => '{{1 day}}')
    """)
    bench.db.run("CALL sketch.refresh('actives')")
    asked = f"'actives', 'user_id', {START}, {START} + interval '{days} days'"
    month, year = bench.time(*(f"SELECT sketch.series({asked}, lookback => '{n} days')" for n in (30, 365)))
    work = f"a row of a {days:,}-day series with a lookback of 365 days"
    bench.within(work, year / days, month / days, "with 30 days", 1)
