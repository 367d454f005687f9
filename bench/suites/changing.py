"""Changes to a rollup with history, beside its first build."""

import time

from ..report import Bench

DAYS = 90


def run(bench: Bench) -> None:
    events = bench.scaled(10_000_000)
    bench.db.run(f"""
        CREATE TABLE events AS
            SELECT timestamptz '2024-01-01 00:00+00' + n * (interval '{DAYS * 24} hours' / {events}) AS at,
                   (500 * random() ^ 3)::int AS tenant, 'region ' || n % 4 AS region, 'device ' || n % 3 AS device,
                   (2000000 * random())::int AS user_id
            FROM generate_series(0, {events - 1}) n;
        CREATE INDEX ON events (at)
    """)
    bench.db.run("VACUUM (FREEZE, ANALYZE) events")
    bench.db.run("SELECT sketch.create_rollup('visits', 'events', 'at', '{user_id}', '{tenant,region}')")
    (built,) = bench.time("CALL sketch.refresh('visits')", runs=1)
    bench.row("first build", built, "ms")
    bench.db.run("SELECT sketch.expire('visits', '2024-03-01 00:00+00')")

    for work, arguments, target in [
        ("add a level of months", "levels => '{1 hour,1 day,1 month}'", 0.1),
        ("add a level of weeks", "levels => '{1 hour,1 day,1 week,1 month}'", 0.1),
        ("add a dimension", "dimensions => '{tenant,region,device}'", None),
        ("lower the precision", "log2m => 12", None),
        ("drop two dimensions", "dimensions => '{tenant}', drop_history => true", None),
    ]:
        start = time.perf_counter()
        bench.db.run(f"SELECT sketch.alter_rollup('visits', {arguments})")
        call = (time.perf_counter() - start) * 1000
        (refreshed,) = bench.time("CALL sketch.refresh('visits')", runs=1)
        if target:
            bench.within(f"{work}, with its refresh", call + refreshed, built, "first build", target)
        else:
            bench.row(f"{work}: the call", call, "ms", f"its refresh: {refreshed / built:.2f}x the first build")
