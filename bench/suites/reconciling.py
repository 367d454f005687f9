"""Reconciliation beside the COUNT(DISTINCT) queries that give the same exact counts."""

from ..report import Bench
from .rollups import create_rollup, events

EXACT = "SELECT date_trunc('{}', at), tenant, region, count(DISTINCT user_id) AS users FROM events GROUP BY 1, 2, 3"


def run(bench: Bench) -> None:
    # A smaller scale has fewer days, and the same number of events in each bucket.
    stream = events(20_000_000, 0, bench.scaled(20_000_000))
    bench.db.run(f"""
        CREATE TABLE events AS
            SELECT at, tenant, region, md5(user_id::text) AS user_id, amount FROM ({stream}) numbered;
        CREATE INDEX ON events (at)
    """)
    create_rollup(bench, "events")
    bench.db.run("SELECT sketch.close('events_rollup', '2024-03-01 00:00+00')")
    bench.db.run("VACUUM (FREEZE, ANALYZE)")
    buckets = bench.db.value("SELECT count(*) FROM sketch.buckets WHERE is_final")
    totals: dict[str, int] = {}

    def reconcile(sample: int | None) -> None:
        query = "SELECT sum(exact), bool_and(verdict = 'ok') FROM sketch.reconcile('events_rollup', %s)"
        totals["sample" if sample else "ours"], is_ok = bench.db.row(query, [sample])
        assert is_ok

    def count_distinct() -> None:
        queries = (f"SELECT sum(users) FROM ({EXACT.format(unit)}) counts" for unit in ("hour", "day"))
        totals["theirs"] = sum(map(bench.db.value, queries))

    full, exact = bench.time(lambda: reconcile(None), count_distinct, runs=2)
    assert totals["ours"] == totals["theirs"]
    bench.faster("reconcile every hour and day, on text ids", full, exact, "COUNT(DISTINCT) by hour and by day", 2)
    # Samples differ in how many days they hold, so this takes the mean.
    samples = [bench.time(lambda: reconcile(max(1, buckets // 100)), runs=1)[0] for _ in range(10)]
    bench.within("reconcile 1% of the buckets", sum(samples) / len(samples), full, "a full pass", 0.03)
