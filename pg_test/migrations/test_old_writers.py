"""Connections that still have the old library, and rollups with settings that it does not know."""

import pytest

from rollup_support import add, check_before_and_after_refresh, create_rollup, ready, refresh


def with_later_rollup(old, partitioned=False, **options):
    ready(old, partitioned).cluster.installation.install()
    db = old.connect()
    db.run("ALTER EXTENSION pg_sketch UPDATE")
    create_rollup(db, name="later", **options)
    db.run("CALL sketch.refresh('later')")
    return db


@pytest.mark.parametrize("zone", ["UTC", "Etc/GMT+5"])
@pytest.mark.parametrize(
    "options", [{"time_column": "user_id", "time_unit": "s"}, {"week_start": "sunday", "levels": "{1 week}"}]
)
def test_a_write_that_it_cannot_capture_fails(old, options, zone):
    db = with_later_rollup(old, time_zone=zone, **options)
    for write in ["INSERT INTO events VALUES (now(), 1, 'eu', 1)", "DELETE FROM events", "TRUNCATE events"]:
        old.fails("22023", write, says="connect again")
    add(db, "2024-03-10")
    refresh(db)


def test_it_captures_days_whatever_day_weeks_start_on(old):
    db = with_later_rollup(old, week_start="sunday", levels="{1 day,1 week}")
    add(old, "2024-03-10 12:00+00", tenant=77)
    old.run("CREATE TABLE child () INHERITS (events); CREATE FUNCTION f() RETURNS int LANGUAGE sql RETURN 1")
    for _ in range(2):
        assert db.rows("SELECT bucket::date::text, events FROM later_1_week WHERE tenant = 77") == [("2024-03-10", 1)]
        db.run("CALL sketch.refresh('later')")


@pytest.mark.parametrize(
    "ddl",
    [
        "CREATE ROLE heir; ALTER TABLE events OWNER TO heir",
        "CREATE TABLE may PARTITION OF events FOR VALUES FROM ('2024-05-01') TO ('2024-06-01')",
        "CREATE TABLE may (LIKE events); INSERT INTO may VALUES ('2024-05-02', 1, 'eu', 5, 1);"
        "ALTER TABLE events ATTACH PARTITION may FOR VALUES FROM ('2024-05-01') TO ('2024-06-01')",
        "ALTER TABLE events ADD extra serial",
        "ALTER TABLE events DROP note; ALTER TABLE events DISABLE TRIGGER ALL",
        "CREATE INDEX extra ON events (tenant); DROP INDEX extra",
        "CREATE OR REPLACE FUNCTION doubled(numeric) RETURNS numeric IMMUTABLE RETURN $1 + $1",
        "CREATE FUNCTION f() RETURNS int RETURN 1; DROP FUNCTION f; CREATE SCHEMA s; DROP SCHEMA s",
    ],
)
def test_its_ddl_needs_nothing_new(old, ddl):
    old.run("CREATE FUNCTION doubled(numeric) RETURNS numeric IMMUTABLE RETURN 2 * $1")
    db = with_later_rollup(old, partitioned=True, sum_columns="{twice}", expressions={"twice": "doubled(amount)"})
    old.run(ddl)
    check_before_and_after_refresh(db)
