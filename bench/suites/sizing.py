"""The costs for each event and each group that docs/scaling.md multiplies up to a billion events a day."""

from pathlib import Path

from ..report import Bench
from .rollups import START

# A billion events a day from 1,000 groups. The suite plays one hour of a tenth of those groups.
EVENTS_A_MINUTE = 694
USERS = 100_000
MINUTES = 60
COLUMNS = "at timestamptz, tenant int, region text, user_id bigint, amount int"


def run(bench: Bench) -> None:
    groups = bench.scaled(100)
    bench.db.run(f"""
        CREATE TABLE events ({COLUMNS});
        CREATE INDEX ON events (at);
        SELECT sketch.create_rollup('visits', 'events', 'at', '{{user_id}}', '{{tenant,region}}', '{{amount}}',
                                    levels => '{{1 minute,1 hour,1 day}}')
    """)
    stream(bench, groups)
    storage(bench)
    reads(bench, groups)


def load_minute(bench: Bench, groups: int, minute: int) -> str:
    """Writes the events of one minute to a file, and returns the statement that loads it."""
    rows, data = groups * EVENTS_A_MINUTE, bench.cluster.socket / "minute.tsv"
    bench.db.run(f"""
        COPY (SELECT {START} + n * interval '1 minute' / {rows}, g / 4, 'region ' || g % 4,
                     g * {USERS} + abs(hashint8extended(n, 1) % {USERS}), n % 100
              FROM generate_series({minute * rows}::bigint, {(minute + 1) * rows - 1}) n, mod(n, {groups}) g)
        TO '{data}'
    """)
    return f"COPY events FROM '{data}'"


def cpu(bench: Bench, sql: str, runs: int = 1) -> float:
    """The least processor time, in ms, that the backend spends on a statement. Sizing counts cores."""
    counters = Path(f"/proc/{bench.db.connection.info.backend_pid}/schedstat")
    taken = []
    for _ in range(runs):
        before = int(counters.read_text().split()[0])
        bench.db.run(sql)
        taken.append((int(counters.read_text().split()[0]) - before) / 1e6)
    return min(taken)


def cost(bench: Bench, sql: str) -> tuple[float, float]:
    """The ms and the bytes of WAL that a statement takes."""
    before = bench.db.value("SELECT pg_current_wal_insert_lsn()")
    taken = cpu(bench, sql)
    return taken, float(bench.db.value("SELECT pg_current_wal_insert_lsn() - %s", [before]))


def stream(bench: Bench, groups: int) -> None:
    costs: dict[str, list[tuple[float, float]]] = {"COPY": [], "refresh each minute": []}
    for minute in range(MINUTES):
        costs["COPY"].append(cost(bench, load_minute(bench, groups, minute)))
        costs["refresh each minute"].append(cost(bench, "CALL sketch.refresh('visits')"))
    events = groups * EVENTS_A_MINUTE * MINUTES
    assert bench.db.value("SELECT sum(events) FROM visits_1_day") == events
    for work, taken in costs.items():
        bench.row(f"{work}: CPU for each event", sum(ms for ms, _ in taken) * 1000 / events, "µs")
        bench.row(f"{work}: WAL for each event", sum(wal for _, wal in taken) / events, "bytes")
    size = bench.db.value("SELECT pg_total_relation_size('events')")
    bench.row("source and its index, for each event", size / events, "bytes")


def storage(bench: Bench) -> None:
    for level, name in [(1, "minute"), (2, "hour or day")]:
        table = f"sketch_store.rollup_1_level_{level}"
        bench.db.run(f"VACUUM FULL {table}")
        size, users = bench.db.row(
            f"SELECT pg_total_relation_size('{table}') / count(*), avg(hll_estimate(m1))::bigint FROM {table}"
        )
        bench.row(f"one group of one {name}, with indexes", size, "bytes", f"{users:,} users")


def reads(bench: Bench, groups: int) -> None:
    """The day has full-size sketches already, so copies of it stand for 30 days of ten times the groups."""
    copies = 30 * 10
    bench.table("month", f"SELECT user_id FROM visits_1_day_sketches, generate_series(1, {copies})")
    merge = cpu(bench, "SELECT hll_estimate_agg(user_id) FROM month", runs=5)
    bench.row("read: CPU for each full-size sketch", merge * 1000 / (groups * copies), "µs")

    for name, starts in [("an hour", "00:00"), ("59 minutes", "00:01")]:
        ends = "2024-01-01 01:00+00"
        taken = cpu(bench, f"SELECT sketch.count_distinct('visits', 'user_id', '2024-01-01 {starts}+00', '{ends}')", 5)
        bench.row(f"read: CPU for {name} of {groups} groups", taken, "ms")

    bench.db.run(load_minute(bench, groups, MINUTES))
    fresh = cpu(bench, "SELECT sketch.count_distinct('visits', 'user_id', '2024-01-01 01:00+00')", runs=5)
    bench.row("read: CPU for each event not yet refreshed", fresh * 1000 / (groups * EVENTS_A_MINUTE), "µs")
