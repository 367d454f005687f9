"""Crashes, standbys and dumps."""

import contextlib
import itertools

import psycopg
import pytest

from filter_support import (
    FILTER,
    USERS,
    assert_filter_answers,
    assert_table_answers,
    damage,
    in_background,
    info,
    once,
    sign_up,
    taken,
    wait_for_lock,
)
from harness import wait_until


def crash(db):
    db.cluster.kill()
    db.cluster.start()
    return db.cluster.connect(db.name)


@pytest.mark.parametrize("settings", [{"wal_consistency_checking": "generic"}, {"wal_level": "minimal"}], ids=str)
def test_kill_under_load(new_cluster, settings):
    db = new_cluster(max_wal_senders=0, shared_buffers="2MB", **settings).database()
    db.run(USERS)
    batches, acknowledged = itertools.count(), []

    def writer(session):
        def step():
            first = next(batches) * 20
            with contextlib.suppress(psycopg.OperationalError):
                sign_up(session, first + 1, first + 20)
                return acknowledged.append(f"u{first + 20}")
            return False

        return step

    # Before the first growth, about at it, and after it.
    for goal in [100, 250, 500]:
        db.run("CHECKPOINT")
        with in_background(*[writer(db.connect()) for _ in range(3)]):
            wait_until(lambda goal=goal: len(acknowledged) > goal)
            db = crash(db)
        assert db.value("SELECT bool_and(username_exists(n)) FROM unnest(%s::text[]) n", [acknowledged])
        assert taken(db, next(batches) * 20) >= goal * 20
        assert damage(db) == []
    assert info(db)["stages"] > 1
    assert_filter_answers(db)


def test_crash_after_a_build_a_prepare_and_half_a_growth(new_cluster):
    db = new_cluster(max_prepared_transactions=1).database()
    db.run("CREATE TABLE users (username text UNIQUE)")
    db.run(FILTER + " WITH (capacity = 50000)")
    built = info(db)
    db.run("BEGIN")
    db.run("""DO $$ DECLARE size bigint := pg_relation_size('users_taken'); BEGIN FOR i IN 1..1e5 LOOP
        INSERT INTO users VALUES ('u' || i);
        EXIT WHEN i > 50000 AND pg_relation_size('users_taken') > size;
    END LOOP; END $$""")
    db.run("PREPARE TRANSACTION 'p'")
    db = crash(db)
    assert info(db)["stages"] == 1 and info(db)["bytes"] > built["bytes"]
    db.run("COMMIT PREPARED 'p'")
    sign_up(db, db.value("SELECT count(*) + 1 FROM users"), 70000)
    assert (info(db)["stages"], damage(db), taken(db, 71000)) == (2, [], 70000)


def test_unlogged_table_is_reset(new_cluster):
    db = new_cluster().database()
    db.run(USERS.replace("TABLE", "UNLOGGED TABLE"))
    sign_up(db, 1, 9000)
    assert taken(db, 9100) == 9000
    standby = db.cluster.standby().connect(db.name)
    standby.fails("0A000", "SELECT username_exists('u1')", says="unlogged")
    standby.fails("0A000", "SELECT bloom_filter_verify('users_taken')", says="on the primary")
    db = crash(db)
    assert (taken(db, 100), info(db)["keys"]) == (0, 0)
    sign_up(db, 1, 9000)
    assert (taken(db, 9100), damage(db)) == (9000, [])
    assert_filter_answers(db)


@pytest.fixture
def pair(new_cluster):
    primary = new_cluster(autovacuum="off").database()
    primary.run("CREATE TABLE users (username text UNIQUE)")
    return primary, primary.cluster.standby().connect(primary.name)


def test_standby_and_its_promotion(pair):
    primary, standby = pair
    sign_up(primary, 1, 1000)
    primary.run(FILTER)
    standby.cluster.catch_up(primary)
    firsts = itertools.count(1001, 100)

    def write():
        first = next(firsts)
        sign_up(primary, first, first + 99)
        return first < 11900

    with in_background(write):
        while standby.value("SELECT count(*) FROM users") < 12000:
            assert standby.value("SELECT bool_and(username_exists(username)) FROM users")
    assert_filter_answers(standby)
    assert (info(standby)["keys"], damage(standby)) == (info(primary)["keys"], [])
    standby.cluster.pg_ctl("promote")
    sign_up(standby, 12001, 13000)
    assert taken(standby, 14000) == 13000
    assert_filter_answers(standby)


def test_standby_snapshot_older_than_the_build(pair):
    primary, standby = pair
    sign_up(primary, 1, 10)
    standby.cluster.catch_up(primary)
    standby.run("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
    primary.run("DELETE FROM users")
    primary.run(FILTER)
    standby.cluster.catch_up(primary)
    assert info(primary)["keys"] == 0
    assert taken(standby, 20) == 10
    assert_table_answers(standby)
    standby.run("COMMIT")
    assert_filter_answers(standby)


def test_standby_snapshot_of_a_row_that_a_concurrent_build_never_saw(pair):
    primary, standby = pair
    # The index's predicate holds the build in its scan, after its first snapshot.
    primary.run("""
        CREATE FUNCTION gate(text) RETURNS bool IMMUTABLE LANGUAGE plpgsql AS $$ BEGIN
            IF current_setting('application_name') = 'builder' THEN PERFORM pg_advisory_xact_lock(1); END IF;
            RETURN true;
        END $$;
        INSERT INTO users VALUES ('first')
    """)
    builder, holder = primary.connect(), primary.connect()
    builder.run("SET application_name = builder")
    primary.run("SELECT pg_advisory_lock(1)")
    with in_background(once(builder, FILTER.replace("INDEX", "INDEX CONCURRENTLY") + " WHERE gate(username)")):
        wait_for_lock(primary, builder)
        sign_up(primary, 1, 10)
        # A lock with no transaction id holds the build between its scan and its validation.
        holder.run("BEGIN; LOCK users IN ROW EXCLUSIVE MODE")
        primary.run("SELECT pg_advisory_unlock(1)")
        phase = "SELECT phase FROM pg_stat_progress_create_index"
        wait_until(lambda: primary.value(phase) == "waiting for writers before validation")
        standby.cluster.catch_up(primary)
        standby.run("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
        holder.run("DELETE FROM users WHERE username <> 'first'; COMMIT")
    standby.cluster.catch_up(primary)
    assert info(primary)["keys"] == 1
    assert taken(standby, 20, "key_exists(name, 'users_taken')") == 10


def test_trust_follows_the_transaction_id_epoch(new_cluster):
    db = new_cluster().database()
    db.run(USERS)
    db.cluster.stop()
    db.cluster.installation.run("pg_resetwal", "--epoch=3", db.cluster.data)
    db.cluster.start()
    db = db.cluster.connect(db.name)
    assert_filter_answers(db)
    sign_up(db, 1, 10)
    old = db.connect()
    old.run("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
    db.run("REINDEX INDEX users_taken")
    assert_table_answers(old)
    assert_filter_answers(db)


def test_dump_and_restore(db):
    db.run(USERS + "ALTER INDEX users_taken SET (capacity = 1e5, fp_rate = 0.001)")
    db.run("CREATE VIEW asks AS SELECT key_exists('u1', 'users_taken')")
    sign_up(db, 1, 1000)
    restored = db.cluster.dump_and_restore(db)
    assert taken(restored, 2000) == 1000 and restored.value("TABLE asks")
    assert info(restored)["target_fp_rate"] == 0.001 and info(restored)["capacity"] >= 1e5
    assert_filter_answers(restored)
