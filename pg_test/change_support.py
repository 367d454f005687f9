"""A rollup whose first month has expired, with a table `history` that still has every row."""

import json

from rollup_support import assert_same, create_events, create_rollup, fill, refresh

HORIZON = "2024-04-03 05:00+00"
UNITS = ("hour", "day", "week", "month")


def aged(db, horizon=HORIZON, **options):
    create_events(db)
    fill(db)
    db.run("UPDATE events SET note = 'n' || user_id % 3; CREATE TABLE history AS TABLE events")
    create_rollup(db, **options)
    db.run(f"SELECT sketch.expire('visits', '{horizon}'); DELETE FROM events WHERE at < '{horizon}'")
    refresh(db)
    return db


def alter_sql(rollup="visits", **arguments):
    def literal(value):
        return "'" + (json.dumps(value) if isinstance(value, dict) else str(value)).replace("'", "''") + "'"

    return f"SELECT sketch.alter_rollup('{rollup}'{''.join(f', {k} => {literal(v)}' for k, v in arguments.items())})"


def alter(db, **arguments):
    db.run(alter_sql(**arguments))


def write(db, values):
    db.run(f"WITH new AS (INSERT INTO events VALUES {values} RETURNING *) INSERT INTO history TABLE new")


def check_view(db, unit, keys, measures, since="-infinity", where="true", zone="UTC"):
    """`measures` maps columns of the view of sketches to exact SQL. With every dimension, no row needs merging."""
    bucket, keys = f"date_trunc('{unit}', at, '{zone}')", "".join(f", {key}" for key in keys)
    assert_same(
        db,
        f"SELECT bucket{keys}, {', '.join(measures)} FROM visits_1_{unit}_sketches WHERE bucket >= '{since}'",
        f"SELECT {bucket}{keys}, {', '.join(measures.values())} FROM history WHERE {bucket} >= '{since}' AND {where}"
        f" GROUP BY 1{keys}",
    )


def usual(log2m=14):
    return {"user_id": f"hll_add_agg(user_id, {log2m})", "amount": "sum(amount)", "events": "count(*)"}


def throughout(db, check):
    """Reads are right at once, between batches and after the refresh, and reconciliation finds nothing wrong."""
    check()
    db.run("SELECT sketch_store.refresh_step('visits', '-infinity', 300, now())")
    check()
    assert_sound(db)
    refresh(db, batch_rows=300)
    check()
    assert db.value("SELECT count(*) FROM sketch_internal.owed_buckets") == 0
    assert_sound(db)


def assert_sound(db):
    assert db.rows("SELECT * FROM sketch.reconcile('visits', NULL) WHERE verdict NOT IN ('ok', 'no_source')") == []
    assert db.rows("SELECT * FROM sketch.scrub_rollup('visits')") == []
    assert db.value("SELECT sketch.is_healthy('visits')")


def coverage(db, column, level="1 hour"):
    return db.rows(
        "SELECT starts::text, ends::text FROM sketch.coverage WHERE (column_name, level) = (%s, %s)", [column, level]
    )


def columns_of(db, view):
    return db.column(
        "SELECT attname || ' ' || atttypid::regtype FROM pg_attribute WHERE attrelid = %s::regclass ORDER BY attnum",
        [view],
    )
