"""However rows arrive or change, every read gives what a build from scratch would."""

import pytest

from rollup_support import (
    add,
    check,
    check_before_and_after_refresh,
    create_events,
    create_rollup,
    fill,
    ready,
    refresh,
    status,
)

MAY = "FOR VALUES FROM ('2024-05-01 00:00+00') TO ('2024-06-01 00:00+00')"
CHANGES = {
    "insert": "INSERT INTO events VALUES ('2024-03-05 10:00+00', 1, 'mars', 5000, 2)",
    "insert into a partition": "INSERT INTO april (at, tenant, user_id) VALUES ('2024-04-05 10:00+00', 1, 5000)",
    "insert as a replica": """SET session_replication_role = replica;
        INSERT INTO march_1 VALUES ('2024-03-05 10:00+00', 1, 'eu', 5000); RESET session_replication_role""",
    "update": "UPDATE events SET user_id = user_id + 1000, region = 'eu' WHERE user_id < 30",
    "update across partitions": """UPDATE events SET at = at + '20 days', tenant = 1
        WHERE user_id < 30 AND at < '2024-04-01' """,
    "delete": "DELETE FROM events WHERE user_id < 30 OR at::date = '2024-03-09'",
    "merge": """MERGE INTO events USING (VALUES (7), (7000)) v(id) ON user_id = id WHEN MATCHED THEN DELETE
        WHEN NOT MATCHED THEN INSERT VALUES ('2024-03-02', 1, 'eu', id)""",
    "truncate": "TRUNCATE events",
    "truncate a partition": "TRUNCATE march_1",
    "new partition": f"""CREATE TABLE may PARTITION OF events {MAY};
        INSERT INTO may VALUES ('2024-05-05', 1, 'eu', 5000); CALL sketch.refresh(); TRUNCATE may;
        INSERT INTO may VALUES ('2024-05-06', 1, 'eu', 5001)""",
    "attach": f"""CREATE TABLE may (LIKE april) PARTITION BY LIST (tenant);
        CREATE TABLE may_all PARTITION OF may DEFAULT;
        INSERT INTO may (at, tenant, user_id) VALUES ('2024-05-05', 1, 5000), ('2024-05-20', 2, 5001);
        ALTER TABLE events ATTACH PARTITION may {MAY}""",
    "disabled triggers": "ALTER TABLE march_1 DISABLE TRIGGER ALL; DELETE FROM march_1 WHERE user_id < 99",
    "savepoint": """BEGIN; SAVEPOINT s; INSERT INTO events VALUES ('2024-03-05 10:00+00', 1, 'eu', 5000);
        ROLLBACK TO s; INSERT INTO events VALUES ('2024-03-05 10:01+00', 1, 'eu', 5001); COMMIT""",
    "refresh between writes": """BEGIN; INSERT INTO events VALUES ('2024-03-05 10:00+00', 1, 'eu', 5000);
        CALL sketch.refresh(); INSERT INTO events VALUES ('2024-03-05 10:01+00', 1, 'eu', 5001); COMMIT""",
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_shows_at_once_and_after_refresh(db, change):
    ready(db, partitioned=True)
    db.run(CHANGES[change])
    assert status(db, "pending_buckets") > 0
    check_before_and_after_refresh(db)


def test_reads_are_right_before_the_first_refresh(db):
    create_events(db)
    fill(db)
    create_rollup(db)
    assert status(db, "pending_buckets") == 1233
    check_before_and_after_refresh(db)
    db.run("TRUNCATE events")
    add(db, "2024-03-03")
    check_before_and_after_refresh(db)


def test_copy_notes_each_bucket_once(db):
    ready(db)
    with db.connection.cursor().copy("COPY events (at, tenant, user_id) FROM STDIN") as copy:
        for n in range(3000):
            copy.write_row([f"2024-03-0{n % 3 + 1} 10:{n % 60}+00", 1, 5000 + n % 500])
    assert db.value("SELECT count(*) FROM sketch_store.rollup_1_notes") == 3
    check_before_and_after_refresh(db)


def test_an_update_of_other_columns_leaves_nothing_to_do(db):
    ready(db).run("UPDATE events SET note = 'seen', region = region || ''")
    assert status(db, "pending_buckets") == 0


def test_an_update_made_by_a_before_trigger_is_seen(db):
    ready(db).run("""
        CREATE FUNCTION shift() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN NEW.user_id = 1; RETURN NEW; END';
        CREATE TRIGGER shift BEFORE UPDATE ON events FOR EACH ROW EXECUTE FUNCTION shift();
        UPDATE events SET note = 'x' WHERE tenant = 1
    """)
    check_before_and_after_refresh(db)


def test_inheritance_children_are_counted(db):
    ready(db).run("CREATE TABLE child (extra int) INHERITS (events); CREATE TABLE adopted (LIKE events)")
    add(db, "2024-03-03", table="child")
    add(db, "2024-03-04", 5000, table="adopted")
    db.run("ALTER TABLE adopted INHERIT events")
    check_before_and_after_refresh(db)
    db.fails("2BP01", "ALTER TABLE adopted NO INHERIT events", says="sketch.expire")
    db.run("TRUNCATE adopted; ALTER TABLE adopted NO INHERIT events")
    assert db.value("SELECT count(*) FROM pg_trigger WHERE tgrelid = 'adopted'::regclass") == 0
    check_before_and_after_refresh(db)


def test_rows_with_no_finite_time_belong_to_no_bucket(db):
    ready(db)
    for at in [None, "infinity", "-infinity"]:
        add(db, at)
    check_before_and_after_refresh(db)


def test_the_first_and_last_times_fail_neither_writes_nor_refresh(db):
    ready(db, time_zone="America/New_York")
    add(db, "4714-11-24 00:00+00 BC", 5000)
    add(db, "294276-12-31 23:59:59+00", 5001)
    for _ in range(2):
        assert db.value("SELECT sum(events) FROM visits_1_month") == 2002
        refresh(db)


def test_columns_that_old_rows_have_only_as_a_default_are_read(db):
    db.run("""
        CREATE TABLE events (tenant int, region text, amount numeric);
        INSERT INTO events VALUES (1, 'eu', 1), (2, 'eu', 1), (3, 'eu', 1);
        ALTER TABLE events ADD at timestamptz DEFAULT '2024-03-01', ADD user_id bigint DEFAULT 7
    """)
    create_rollup(db)
    for change in ["DELETE FROM events WHERE tenant = 2", "UPDATE events SET user_id = NULL WHERE tenant = 1"]:
        refresh(db)
        db.run(change)
        check(db)


def test_a_new_formula_for_a_generated_column_is_seen(db):
    if db.connection.info.server_version < 170000:
        pytest.skip("SET EXPRESSION came with PostgreSQL 17")
    create_events(db)
    fill(db)
    db.run("ALTER TABLE events DROP amount, ADD amount numeric GENERATED ALWAYS AS (tenant) STORED")
    create_rollup(db)
    refresh(db)
    db.run("ALTER TABLE events ALTER amount SET EXPRESSION AS (tenant + 1)")
    check_before_and_after_refresh(db)


def test_scattered_changes_are_all_found(db):
    ready(db).run("UPDATE events SET user_id = 5000 WHERE user_id % 5 = 0")
    assert status(db, "pending_buckets") > 300
    check_before_and_after_refresh(db)


def test_float_sums_do_not_depend_on_order(db):
    db.run("CREATE TABLE events (at timestamptz, user_id int, amount float8)")
    db.run("INSERT INTO events VALUES ('2024-03-01', 1, 1e20), ('2024-03-01', 1, 0.1), ('2024-03-02', 1, -1e20)")
    create_rollup(db, dimensions="{}")
    refresh(db)
    assert db.value("SELECT amount::text FROM visits_between()") == "0.1"


def test_expressions_and_predicate(db):
    create_events(db)
    fill(db)
    db.run("""
        CREATE SCHEMA app; SET search_path = app, public;
        CREATE FUNCTION twice(numeric) RETURNS numeric IMMUTABLE LANGUAGE sql RETURN $1 * 2;
        CREATE VIEW truth AS SELECT at, tenant, upper(region) AS region, user_id, twice(amount) / tenant AS amount
            FROM events WHERE tenant <> 0
    """)
    expressions = {"region": "upper(region) -- shouting", "amount": "twice(amount) / tenant"}
    create_rollup(db, expressions=expressions, predicate="tenant <> 0")
    db.run("RESET search_path; ALTER FUNCTION app.twice RENAME TO doubled")
    check_before_and_after_refresh(db, truth="app.truth")
    db.run("SELECT sketch.expire('visits', '2024-03-10')")
    add(db, "2024-03-03", tenant=0)
    add(db, "2024-03-03", tenant=2)
    check_before_and_after_refresh(db, truth="app.truth")


def test_two_rollups_of_one_source_are_independent(db):
    ready(db)
    create_rollup(db, name="other", dimensions="{}", levels="{1 day}")
    db.run("CALL sketch.refresh()")
    add(db, "2024-03-03")
    db.run("CALL sketch.refresh('other')")
    assert db.rows("SELECT name, pending_buckets FROM sketch.rollups") == [("visits", 1), ("other", 0)]
    db.run("SELECT sketch.drop_rollup('other')")
    add(db, "2024-03-04")
    check(db)
