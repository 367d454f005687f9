"""Names as people type them, and sources that are refused by name."""

import pytest

from checks_support import is_healthy
from rollup_support import create_events, create_rollup, fill, ready, status


@pytest.mark.parametrize(
    "given, view",
    [
        ("public.visits", "public.visits_1_day"),
        ("Visits", "Visits_1_day"),
        ('"Visits"', '"Visits_1_day"'),
        ('PUBLIC."a.b"', '"a.b_1_day"'),
        ("Page views", '"Page views_1_day"'),
    ],
)
def test_a_name_means_what_it_would_in_sql(db, given, view):
    create_events(db)
    fill(db)
    create_rollup(db, name=given)
    assert db.value(f"SELECT sum(events) FROM {view}") == 2000
    for name in [given, db.value("SELECT name FROM sketch.rollups")]:
        assert db.value("SELECT sketch.count_distinct(%s, 'user_id')", [name]) == 400
        db.fails("42710", "SELECT sketch.create_rollup(%s, 'events', 'at', '{user_id}')", [name])
    db.run("SELECT sketch.drop_rollup(%s, if_exists => true)", [given])
    assert db.rows("TABLE sketch.rollups") == []


def test_a_name_that_cannot_be_meant_is_refused(db):
    ready(db)
    for name, cause in [("other.x", "must be in schema public"), ("a.public.x", "schema"), ("public.a-b", "dot")]:
        db.fails("42602", "SELECT sketch.create_rollup(%s, 'events', 'at', '{user_id}')", [name], says=cause)
    for name in ["other.visits", '"Visits"', "", None]:
        db.fails("42704", "SELECT sketch.count_distinct(%s, 'user_id')", [name])


def test_a_hypertable_is_refused_by_name(db):
    """The table stands in for TimescaleDB's catalog, in which a hypertable appears with no event trigger fired."""
    ready(db).run("""
        CREATE TABLE metrics (at timestamptz, user_id int); CREATE TABLE chunk () INHERITS (metrics);
        CREATE SCHEMA _timescaledb_catalog;
        CREATE TABLE _timescaledb_catalog.hypertable (schema_name, table_name) AS VALUES (name 'public', name 'metrics')
    """)
    for source in ["metrics", "chunk"]:
        call = f"SELECT sketch.create_rollup('m', '{source}', 'at', '{{user_id}}')"
        db.fails("0A000", call, says="hypertable public.metrics")
    assert is_healthy(db)
    db.run("INSERT INTO _timescaledb_catalog.hypertable VALUES ('public', 'events')")
    assert not is_healthy(db) and "hypertable" in status(db, "problem")
    for call in ["TABLE visits_1_day", "SELECT visits_between()", "CALL sketch.refresh('visits')"]:
        db.fails("0A000", call, says="hypertable public.events")
    db.run("SELECT sketch.drop_rollup('visits')")


@pytest.mark.parametrize(
    "drop",
    [
        "SELECT sketch.drop_rollup('visits')",
        "ALTER TABLE events DROP region CASCADE",
        "DROP EXTENSION pg_sketch CASCADE",
    ],
)
def test_beside_timescaledb_a_source_has_the_kind_of_constraint_that_create_hypertable_refuses(db, drop):
    db.run("""CREATE SCHEMA _timescaledb_catalog;
              CREATE TABLE _timescaledb_catalog.hypertable (schema_name name, table_name name)""")
    bars = "SELECT count(*) FROM pg_constraint WHERE conrelid = 'events'::regclass AND contype = 'c' AND connoinherit"
    fill(ready(db))
    assert db.value(bars) == 1
    db.run(drop)
    assert db.value(bars) == 0
