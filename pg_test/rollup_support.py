"""An event table with a rollup, and exact SQL to hold every way of reading it against."""

import json

from harness import wait_until

START = "2024-03-01 00:00+00"
COLUMNS = "at timestamptz, tenant int, region text, user_id bigint, amount numeric, note text"


def create_events(db, options=""):
    db.run(f"CREATE TABLE events ({COLUMNS}) {options}; CREATE INDEX ON events (at)")


def create_partitioned_events(db):
    """March is split by tenant; April was attached, with its columns in another order."""
    create_events(db, "PARTITION BY RANGE (at)")
    db.run("""
        CREATE TABLE march PARTITION OF events FOR VALUES FROM ('2024-03-01 00:00+00') TO ('2024-04-01 00:00+00')
            PARTITION BY LIST (tenant);
        CREATE TABLE march_1 PARTITION OF march FOR VALUES IN (1);
        CREATE TABLE march_rest PARTITION OF march DEFAULT;
        CREATE TABLE april (
            note text, gone int, amount numeric, user_id bigint, region text, tenant int, at timestamptz);
        ALTER TABLE april DROP gone;
        ALTER TABLE events ATTACH PARTITION april FOR VALUES FROM ('2024-04-01 00:00+00') TO ('2024-05-01 00:00+00');
    """)


def fill(db, rows=2000, start=START, every="37 minutes", table="events"):
    db.run(f"""
        INSERT INTO {table} (at, tenant, region, user_id, amount)
        SELECT timestamptz '{start}' + n * interval '{every}', nullif(n % 4, 3), (ARRAY['eu', 'us', NULL])[n % 3 + 1],
               nullif(n * 7919 % 401, 0), n % 10 * 1.25
        FROM generate_series(0, {rows} - 1) n
    """)


def add(db, at, user_id=999_999, tenant=1, region="eu", table="events"):
    db.run(
        f"INSERT INTO {table} (at, tenant, region, user_id, amount) VALUES (%s, %s, %s, %s, 1)",
        [at, tenant, region, user_id],
    )


def create_rollup(db, **options):
    arguments = {
        "name": "visits",
        "source": "events",
        "time_column": "at",
        "dimensions": "{tenant,region}",
        "distinct_columns": "{user_id}",
        "sum_columns": "{amount}",
        "levels": "{1 hour,1 day,1 week,1 month}",
        **options,
    }
    values = [json.dumps(value) if isinstance(value, dict) else value for value in arguments.values()]
    db.run(f"SELECT sketch.create_rollup({', '.join(f'{name} => %s' for name in arguments)})", values)


def refresh(db, **options):
    db.run("CALL sketch.refresh('visits'" + "".join(f", {name} => {value}" for name, value in options.items()) + ")")


def status(db, column):
    return db.value(f"SELECT {column} FROM sketch.rollups WHERE name = 'visits'")


def count(db, starts="-infinity", ends="infinity", filter=None):
    arguments = [starts, ends, filter and json.dumps(filter)]
    return db.value("SELECT sketch.count_distinct('visits', 'user_id', %s, %s, %s)", arguments)


def total_events(db):
    return db.value("SELECT coalesce(sum(events), 0) FROM visits_between()")


def assert_same(db, ours, exact):
    """Both queries run under one snapshot."""
    differences = db.rows(f"""
        WITH ours AS ({ours}), exact AS ({exact})
        SELECT 'surplus', left(o::text, 150) FROM (TABLE ours EXCEPT ALL TABLE exact) o
        UNION ALL SELECT 'missing', left(e::text, 150) FROM (TABLE exact EXCEPT ALL TABLE ours) e
    """)
    assert differences == [], (differences[:6], ours)


def check_range(db, starts, ends, truth="events"):
    rows = f"{truth} WHERE at >= '{starts}' AND at < '{ends}' AND isfinite(at)"
    assert_same(
        db,
        f"SELECT tenant, region, user_id, amount, events FROM visits_between('{starts}', '{ends}')",
        f"SELECT tenant, region, hll_add_agg(user_id, 14), sum(amount), count(*) FROM {rows} GROUP BY 1, 2",
    )
    assert_same(
        db,
        f"""SELECT sketch.count_distinct('visits', 'user_id', '{starts}', '{ends}', '{{"tenant": 1}}')""",
        f"SELECT count(DISTINCT user_id) FROM {rows} AND tenant = 1",
    )


def check_level(db, unit, truth="events", zone="UTC", since="-infinity"):
    bucket = f"date_trunc('{unit}', at, '{zone}')"
    groups = f"{truth} WHERE isfinite(at) AND {bucket} >= '{since}' GROUP BY 1, 2, 3"
    for view, ours, exact in [
        (f"visits_1_{unit}_sketches", "user_id", "hll_add_agg(user_id, 14)"),
        (f"visits_1_{unit}", "distinct_user_id", "count(DISTINCT user_id)"),
    ]:
        assert_same(
            db,
            f"SELECT bucket, tenant, region, {ours}, amount, events FROM {view} WHERE bucket >= '{since}'",
            f"SELECT {bucket}, tenant, region, {exact}, sum(amount), count(*) FROM {groups}",
        )


def check(db, truth="events", units=("hour", "day", "week", "month"), zone="UTC"):
    """Every way of reading gives, to the byte, what `truth` does."""
    check_range(db, "-infinity", "infinity", truth)
    for unit in units:
        check_level(db, unit, truth, zone)
    starts, ends = (f"'2024-{month}-01 00:00 {zone}'" for month in ["02", "07"])
    assert_same(
        db,
        f"SELECT bucket, estimate FROM sketch.series('visits', 'user_id', {starts}, {ends}) WHERE estimate > 0",
        f"SELECT date_trunc('day', at, '{zone}'), count(DISTINCT user_id) FROM {truth}"
        f" WHERE at >= {starts} AND at < {ends} AND user_id IS NOT NULL GROUP BY 1",
    )


def check_before_and_after_refresh(db, **options):
    check(db, **options)
    refresh(db)
    assert status(db, "pending_buckets") == 0
    check(db, **options)


def ready(db, partitioned=False, **options):
    """Fills March and April of 2024, and builds the rollup."""
    (create_partitioned_events if partitioned else create_events)(db)
    fill(db)
    create_rollup(db, **options)
    refresh(db)
    return db


def impatient(db):
    """A connection for which any wait on a lock is an error."""
    session = db.connect()
    session.run("SET lock_timeout = '1ms'")
    return session


def start_blocked(db, pool, sql):
    session = db.connect()
    pid = session.connection.info.backend_pid
    running = pool.submit(session.run, sql)
    wait_until(lambda: running.done() or db.value("SELECT pg_blocking_pids(%s) <> '{}'", [pid]))
    assert not running.done(), running.exception()
    return running
