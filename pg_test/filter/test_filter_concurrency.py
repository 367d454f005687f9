"""Snapshots, isolation levels, concurrent builds, and growth under load."""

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
    names,
    once,
    sign_up,
    taken,
    wait_for_lock,
)
from harness import wait_until

CONCURRENTLY = FILTER.replace("INDEX", "INDEX CONCURRENTLY")
TABLE = "CREATE TABLE users (id serial PRIMARY KEY, username text UNIQUE)"
# The newest rows that a snapshot sees are the ones that a race would lose.
MISSED = "SELECT count(*) FROM (SELECT * FROM users ORDER BY id DESC LIMIT 200) u WHERE NOT username_exists(username)"


def load(db, writers=4, readers=3):
    batches = itertools.count()

    def writer(session):
        def step():
            first = next(batches) * 50
            sign_up(session, first + 1, first + 50)

        return step

    def reader(session):
        def step():
            assert session.value(MISSED) == 0

        return step

    return in_background(*[role(db.connect()) for role in [writer] * writers + [reader] * readers])


def assert_every_row_is_found(db):
    assert db.value("SELECT bool_and(username_exists(username)) FROM users")
    assert damage(db) == []
    assert_filter_answers(db)


def test_sign_ups_and_look_ups_while_the_filter_grows(db):
    db.run(f"{TABLE}; {FILTER}")
    with load(db):
        wait_until(lambda: info(db)["stages"] >= 3)
    assert_every_row_is_found(db)


def test_concurrent_builds_under_load(db):
    db.run(TABLE)
    with load(db, writers=2, readers=2):
        for command in [CONCURRENTLY, "REINDEX INDEX CONCURRENTLY users_taken", "DROP INDEX CONCURRENTLY users_taken"]:
            db.run(command)
        db.run(CONCURRENTLY)
        db.run("REINDEX INDEX CONCURRENTLY users_taken")
    assert_every_row_is_found(db)
    assert info(db)["keys"] <= db.value("SELECT count(*) FROM users")


def test_one_call_site_reads_the_stages_anew_for_each_snapshot(db):
    db.run(USERS)
    gate, asker = db.connect(), db.connect()
    gate.run("SELECT pg_advisory_lock(1)")
    loop = """DO $$ BEGIN FOR i IN 1..2 LOOP
        ASSERT username_exists('u9000') = (i = 2);
        PERFORM pg_advisory_lock(1);
    END LOOP; END $$"""
    with in_background(once(asker, loop)):
        wait_for_lock(db, asker)
        sign_up(db, 1, 9000)
        gate.close()
    assert info(db)["stages"] == 2


def test_partition_attached_during_a_transaction(db):
    db.run(f"CREATE TABLE users (username text) PARTITION BY RANGE (username); {FILTER}")
    db.run("CREATE TABLE early PARTITION OF users FOR VALUES FROM ('a') TO ('u')")
    db.run(f"CREATE TABLE late AS SELECT name AS username FROM ({names(1, 10)}) n")
    db.run("BEGIN")
    assert not db.value("SELECT username_exists('u1')")
    db.connect().run("ALTER TABLE users ATTACH PARTITION late FOR VALUES FROM ('u') TO ('v')")
    assert db.value("SELECT username_exists('u1')")


def test_partition_being_detached_is_seen_by_older_snapshots(db):
    db.run(f"CREATE TABLE users (username text) PARTITION BY RANGE (username); {FILTER}")
    db.run("CREATE TABLE early PARTITION OF users FOR VALUES FROM ('a') TO ('u')")
    db.run("CREATE TABLE late PARTITION OF users FOR VALUES FROM ('u') TO ('v')")
    sign_up(db, 1, 10)
    old, holder, detacher = db.connect(), db.connect(), db.connect()
    old.run("BEGIN ISOLATION LEVEL REPEATABLE READ")
    snapshot = old.value("SELECT pg_export_snapshot()")
    holder.run("BEGIN; LOCK ONLY users IN ACCESS SHARE MODE")
    with in_background(once(detacher, "ALTER TABLE users DETACH PARTITION late CONCURRENTLY")):
        wait_for_lock(db, detacher)
        try:
            assert taken(db, 20) == 0
            # What the session remembers from that look-up must serve an older snapshot too.
            db.run(f"BEGIN ISOLATION LEVEL REPEATABLE READ; SET TRANSACTION SNAPSHOT '{snapshot}'")
            assert taken(db, 20) == 10
        finally:
            for session in old, holder, db:
                session.run("ROLLBACK")


@pytest.mark.parametrize("has_asked", [False, True])
@pytest.mark.parametrize(
    "change",
    [
        "ALTER TABLE users RENAME TO former; CREATE TABLE users AS TABLE former",
        "ALTER TABLE users ADD id serial",
        "TRUNCATE staff; INSERT INTO staff VALUES ('john')",
    ],
)
def test_look_up_that_waits_out_a_rewrite_sees_the_rows(db, change, has_asked):
    db.run(USERS + "CREATE TABLE staff () INHERITS (users); CREATE INDEX ON staff USING bloom_filter (username)")
    db.run("INSERT INTO staff VALUES ('john')")
    assert_john_is_found_after_waiting(db, change, has_asked)


def assert_john_is_found_after_waiting(db, change, has_asked, role="postgres"):
    ours, plain, answers = db.connect(role), db.connect(role), []
    assert not has_asked or ours.value("SELECT username_exists('john')")
    db.run(f"BEGIN; {change}")
    with in_background(
        lambda: bool(answers.append(ours.value("SELECT username_exists('john')"))),
        lambda: bool(answers.append(plain.value("SELECT EXISTS (SELECT FROM users WHERE username = 'john')"))),
    ):
        wait_for_lock(db, ours)
        wait_for_lock(db, plain)
        db.run("COMMIT")
    assert answers == [True, True]


@pytest.mark.parametrize("has_asked", [False, True])
@pytest.mark.parametrize(
    "change",
    [
        "ALTER TABLE people ADD id serial",
        "TRUNCATE staff; INSERT INTO staff VALUES ('john')",
        "ALTER TABLE allowed ADD id serial",
        "INSERT INTO spare TABLE people; CREATE OR REPLACE VIEW listed AS TABLE spare",
        "INSERT INTO spare TABLE people; DROP VIEW users; ALTER TABLE spare RENAME TO users",
    ],
)
def test_look_up_through_views_waits_out_a_rewrite(db, change, has_asked):
    db.run("""
        CREATE TABLE people (username text); CREATE TABLE staff () INHERITS (people); CREATE TABLE spare (LIKE people);
        INSERT INTO staff VALUES ('john'); CREATE TABLE allowed AS TABLE people;
        CREATE VIEW listed AS TABLE people;
        CREATE VIEW users AS SELECT * FROM listed WHERE username IN (SELECT username FROM allowed)
    """)
    assert_john_is_found_after_waiting(db, change, has_asked)


@pytest.mark.parametrize("has_asked", [False, True])
def test_look_up_waits_out_a_rewrite_of_what_a_policy_reads(db, has_asked):
    db.run(f"""{USERS} INSERT INTO users VALUES ('john'); CREATE TABLE allowed AS TABLE users;
        CREATE ROLE {db.name} LOGIN; GRANT SELECT ON users, allowed TO {db.name};
        ALTER TABLE users ENABLE ROW LEVEL SECURITY;
        CREATE POLICY p ON users USING (username IN (SELECT username FROM allowed))
    """)
    assert_john_is_found_after_waiting(db, "ALTER TABLE allowed ADD id serial", has_asked, db.name)


@pytest.mark.parametrize("has_asked", [False, True])
def test_look_up_waits_out_a_swap_of_partitions(db, has_asked):
    db.run(f"""
        CREATE TABLE users (username text) PARTITION BY LIST (username); {FILTER};
        CREATE TABLE former PARTITION OF users DEFAULT; INSERT INTO users VALUES ('john');
        CREATE TABLE spare (LIKE users)
    """)
    swap = "ALTER TABLE users DETACH PARTITION former; INSERT INTO spare TABLE former;"
    assert_john_is_found_after_waiting(db, swap + "ALTER TABLE users ATTACH PARTITION spare DEFAULT", has_asked)


def test_invalid_index_is_not_trusted(db):
    db.run(TABLE)
    writer, builder = db.connect(), db.connect()
    writer.run("BEGIN; INSERT INTO users (username) VALUES ('u1')")
    with pytest.raises(psycopg.errors.QueryCanceled), in_background(once(builder, CONCURRENTLY)):
        wait_for_lock(db, builder)
        db.run("SELECT pg_cancel_backend(%s)", [builder.connection.info.backend_pid])
    writer.run("COMMIT")
    assert taken(db, 5) == taken(db, 5, "key_exists(name, 'users_taken')") == 1
    assert_table_answers(db)
    assert (info(db)["is_trusted"], info(db)["reindex_reason"], damage(db)) == (False, "the index is invalid", [])
    db.run("VACUUM users")
    db.run("REINDEX INDEX users_taken")
    assert_filter_answers(db)


def test_index_too_new_for_the_snapshot_is_not_trusted(db):
    db.run("CREATE TABLE users (username text)")
    sign_up(db, 1, 10)
    old = db.connect()
    old.run("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
    # A heap-only update: the build sees the new names alone.
    db.run("UPDATE users SET username = 'renamed ' || username")
    db.run(FILTER)
    assert (taken(old, 20), taken(db, 20)) == (10, 0)
    assert_table_answers(old)
    assert_filter_answers(db)


def test_serializable_no_conflicts_with_a_concurrent_insert(db):
    db.run(USERS)
    assert_filter_answers(db)
    first, second = db.connect(), db.connect()
    for session, name in [(first, "b"), (second, "a")]:
        session.run("BEGIN ISOLATION LEVEL SERIALIZABLE")
        assert not session.value("SELECT username_exists(%s)", [name])
    first.run("INSERT INTO users VALUES ('a')")
    second.run("INSERT INTO users VALUES ('b')")
    first.run("COMMIT")
    second.fails("40001", "COMMIT")
