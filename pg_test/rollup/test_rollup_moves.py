"""Rows behind the horizon that are moved, reloaded or updated."""

import psycopg
import pytest

from harness import wait_until
from rollup_support import (
    add,
    check_before_and_after_refresh,
    create_partitioned_events,
    create_rollup,
    fill,
    ready,
    refresh,
    total_events,
)

MARCH = "FOR VALUES FROM ('2024-03-01') TO ('2024-04-01')"
KEEP = "CREATE TEMP TABLE kept AS SELECT * FROM events WHERE at < '2024-04-01'"
PURGE = "DELETE FROM events WHERE at < '2024-04-01'"
RELOAD = "INSERT INTO events TABLE kept"


def expired(db):
    ready(db, partitioned=True).run("SELECT sketch.expire('visits', '2024-04-01')")
    return db


@pytest.mark.parametrize(
    "move",
    [
        f"WITH gone AS ({PURGE} RETURNING *) INSERT INTO events TABLE gone",
        f"{KEEP}; {PURGE}; {RELOAD}",
        f"{KEEP}; {PURGE}; CALL sketch.refresh(); {RELOAD}",
        f"{KEEP}; {PURGE}; {RELOAD}; {PURGE}; {RELOAD}",
        f"{KEEP}; UPDATE events SET note = 'old'; {RELOAD}; {PURGE} AND note = 'old'",
        f"{KEEP}; UPDATE kept SET note = 'new'; {RELOAD}; CALL sketch.refresh(); {PURGE} AND note IS NULL",
        f"{KEEP}; UPDATE kept SET note = 'new'; ALTER TABLE events ADD id serial; {RELOAD}; {PURGE} AND note IS NULL",
        f"{KEEP}; WITH copied AS ({RELOAD} RETURNING 1) {PURGE} AND (SELECT count(*) FROM copied) > 0",
        f"{KEEP}; {PURGE}; SAVEPOINT s; SELECT sketch.rebuild('visits', source_is_complete => true); ROLLBACK TO s;"
        + RELOAD,
        f"""SET LOCAL session_replication_role = replica;
            WITH gone AS ({PURGE} RETURNING *) INSERT INTO events SELECT * FROM gone ORDER BY at""",
        f"{KEEP}; TRUNCATE march; {RELOAD}",
        "CREATE TEMP TABLE kept AS TABLE events; TRUNCATE events; " + RELOAD,
        f"{KEEP}; DROP TABLE march; CREATE TABLE march PARTITION OF events {MARCH}; {RELOAD}",
        f"ALTER TABLE events DETACH PARTITION march; ALTER TABLE events ATTACH PARTITION march {MARCH}",
        f"""CREATE TABLE packed AS TABLE march; ALTER TABLE events DETACH PARTITION march;
            ALTER TABLE events ATTACH PARTITION packed {MARCH}""",
        """CREATE TABLE march_2 (LIKE events);
           WITH gone AS (DELETE FROM march_rest WHERE tenant = 2 RETURNING *) INSERT INTO march_2 TABLE gone;
           ALTER TABLE march ATTACH PARTITION march_2 FOR VALUES IN (2)""",
        f"{KEEP}; {PURGE}; SAVEPOINT s; {RELOAD}; ROLLBACK TO s; {RELOAD}",
        f"{KEEP}; SAVEPOINT s; {PURGE}; ROLLBACK TO s; {RELOAD}",
        f"{KEEP}; {PURGE}; {RELOAD}; {RELOAD}",
        f"{KEEP}; {PURGE}; SELECT sketch.rebuild('visits', source_is_complete => true); {RELOAD}",
        f"{KEEP}; {PURGE}; SELECT sketch.rebuild('visits', '2024-04-01'); {RELOAD}",
    ],
)
def test_rows_that_leave_and_return_in_one_transaction_count_once(db, move):
    add(expired(db), "2024-03-02")
    db.run(f"BEGIN; {move}; COMMIT")
    check_before_and_after_refresh(db)


def test_a_late_row_that_is_purged_in_its_own_transaction_counts(db):
    before = total_events(expired(db))
    db.run("BEGIN")
    add(db, "2024-03-02")
    db.run(f"{PURGE}; COMMIT")
    assert total_events(db) == before + 1


def test_a_reload_after_a_rebuild_of_part_of_its_rows_is_refused(db):
    expired(db).run(f"BEGIN; {KEEP}; {PURGE}; SELECT sketch.rebuild('visits', '2024-03-10', '2024-03-11', true)")
    db.fails("55000", RELOAD, says="twice")


def test_a_rebuild_undoes_a_reload_in_a_later_transaction(db):
    for step in [KEEP, PURGE, RELOAD]:
        (expired(db) if step == KEEP else db).run(step)
    assert total_events(db) == db.value("SELECT count(*) + count(*) FILTER (WHERE at < '2024-04-01') FROM events")
    db.run("SELECT sketch.rebuild('visits', source_is_complete => true)")
    check_before_and_after_refresh(db)


@pytest.mark.parametrize("action", ["SET NULL", "SET DEFAULT"])
def test_deleting_a_user_leaves_expired_rows_as_first_counted(db, action):
    expired(db).run(f"""
        CREATE TABLE users (id bigint PRIMARY KEY); INSERT INTO users SELECT generate_series(1, 400);
        ALTER TABLE events ADD FOREIGN KEY (user_id) REFERENCES users ON DELETE {action};
        CREATE TABLE history AS TABLE events""")
    rows = db.value("SELECT count(*) FROM events WHERE user_id < 9 AND at < '2024-04-01'")
    db.run("DELETE FROM users WHERE id < 9; UPDATE history SET user_id = NULL WHERE user_id < 9 AND at >= '2024-04-01'")
    assert db.value("SELECT sum(rows) FROM sketch.late_changes") == rows
    check_before_and_after_refresh(db, truth="history")
    assert db.value("SELECT sum(rows) FROM sketch.late_changes") == rows
    db.fails("55000", "UPDATE events SET amount = 99 WHERE user_id = 10")
    db.run("SELECT sketch.rebuild('visits', source_is_complete => true)")
    check_before_and_after_refresh(db)
    assert db.rows("TABLE sketch.late_changes") == []


@pytest.mark.parametrize("via_root", [False, True])
def test_a_subscription_moves_and_updates_expired_rows(new_cluster, via_root):
    server = new_cluster(wal_level="logical")
    origin, db = server.database(), server.database()
    for side in [origin, db]:
        create_partitioned_events(side)
        for table in ["events", "march_1", "march_rest", "april"]:
            side.run(f"ALTER TABLE {table} REPLICA IDENTITY FULL")
        fill(side)
    origin.run(f"CREATE PUBLICATION feed FOR TABLE events WITH (publish_via_partition_root = {via_root})")
    origin.run("SELECT pg_create_logical_replication_slot('feed', 'pgoutput')")
    create_rollup(db)
    db.run("SELECT sketch.expire('visits', '2024-04-01'); CREATE TABLE history AS TABLE events")
    db.run(f"""CREATE SUBSCRIPTION feed CONNECTION {psycopg.sql.quote(server.conninfo(origin.name))} PUBLICATION feed
               WITH (create_slot = false, copy_data = false)""")

    def replicate(change):
        origin.run(f"{change}; UPDATE april SET note = clock_timestamp() WHERE user_id = 1")
        rows = "SELECT count(*), sum(hashtext(events::text)) FROM events"
        wait_until(lambda: db.row(rows) == origin.row(rows), seconds=20)

    replicate(f"WITH gone AS ({PURGE} AND user_id < 99 RETURNING *) INSERT INTO events TABLE gone")
    replicate("UPDATE events SET user_id = 5000, amount = 9 WHERE user_id < 9 AND at < '2024-04-01'")
    check_before_and_after_refresh(db, truth="history")
    assert db.value("SELECT sum(rows) FROM sketch.late_changes") == db.value(
        "SELECT count(*) FROM events WHERE user_id = 5000"
    )
    replicate("UPDATE events SET at = at + interval '31 days' WHERE at < '2024-03-02'")
    totals = """SELECT date_trunc('month', {0}), sum({1}) FROM {2} GROUP BY 1 ORDER BY 1"""
    for _ in range(2):
        assert db.rows(totals.format("bucket", "events", "visits_1_day")) == db.rows(totals.format("at", 1, "events"))
        refresh(db)
    db.run("SELECT sketch.rebuild('visits', source_is_complete => true)")
    check_before_and_after_refresh(db)


@pytest.mark.parametrize("change, is_followed", [("user_id = 5000", True), ("region = 'mars'", False)])
def test_a_row_that_moves_after_a_change_is_taken_from_no_other_group(db, change, is_followed):
    before = total_events(expired(db))
    db.run("SET session_replication_role = replica")
    for step in [change, "at = at + interval '35 days'"]:
        db.run(f"UPDATE events SET {step} WHERE at = '2024-03-01'")
    for _ in range(2):
        assert db.value("SELECT min(events) FROM visits_1_hour") >= 0
        assert total_events(db) == before + (not is_followed)
        refresh(db)
    assert db.value("SELECT bool_or(has_moved) FROM sketch.late_changes") == is_followed


def test_a_pending_change_survives_a_dump(db):
    db.run("""CREATE DOMAIN tenant AS int NOT NULL; CREATE TABLE e (at timestamptz, t tenant, u int);
              INSERT INTO e VALUES ('2024-01-10', 1, 1); SELECT sketch.create_rollup('v', 'e', 'at', '{u}', '{t}');
              SELECT sketch.expire('v', '2024-02-01'); SET session_replication_role = replica; UPDATE e SET t = 2""")
    restored = db.cluster.dump_and_restore(db)
    assert restored.rows("SELECT rows, t, events FROM sketch.late_changes, v_1_day") == [(1, 1, 1)]
    restored.close()
