"""Behind any DDL that makes it wait, a look-up answers as the plain query that waits beside it."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from filter_support import FILTER, USERS, assert_filter_answers, wait_for_lock

NAMES = ["kept", "new", "gone", "never"]
WRITE = "INSERT INTO users VALUES ('new'); DELETE FROM users WHERE username = 'gone'"
ROWS = "VALUES ('kept'), ('new')"
PARTITIONED = f"""
    CREATE TABLE users (username text UNIQUE) PARTITION BY LIST (username); {FILTER};
    CREATE TABLE part PARTITION OF users DEFAULT; CREATE TABLE spare (LIKE users INCLUDING ALL);
"""
INHERITED = f"""{USERS}
    CREATE TABLE part (LIKE users INCLUDING ALL); CREATE TABLE spare (LIKE users INCLUDING ALL);
    ALTER TABLE part INHERIT users; INSERT INTO part VALUES ('gone');
"""
SWAP = f"INSERT INTO spare {ROWS}; ALTER TABLE part NO INHERIT users; ALTER TABLE spare INHERIT users"
CHANGES = {
    "lock": (USERS, f"LOCK users; {WRITE}"),
    "alter": (USERS, f"ALTER TABLE users ADD c int; {WRITE}"),
    "rewrite": (USERS, f"ALTER TABLE users ADD id serial; {WRITE}"),
    "reload": (USERS, f"TRUNCATE users; INSERT INTO users {ROWS}"),
    "reindex filter": (USERS, f"REINDEX INDEX users_taken; {WRITE}"),
    "reindex btree": (USERS, f"REINDEX INDEX users_username_key; {WRITE}"),
    "rename": (
        USERS,
        f"""ALTER TABLE users RENAME TO former; DROP INDEX users_taken;
            CREATE TABLE users (username text); INSERT INTO users {ROWS}; {FILTER}""",
    ),
    "inherit": (INHERITED, f"LOCK users; DELETE FROM ONLY users; {SWAP}"),
    "lock partition": (PARTITIONED, f"LOCK part; {WRITE}"),
    "reload partition": (PARTITIONED, f"TRUNCATE part; INSERT INTO part {ROWS}"),
    "swap partition": (
        PARTITIONED,
        f"DROP TABLE part; INSERT INTO spare {ROWS}; ALTER TABLE users ATTACH PARTITION spare DEFAULT",
    ),
}
PLAIN = "EXISTS (SELECT FROM users WHERE username = '{}')"
CALLS = ["username_exists('{}')", "key_exists('{}', 'users_taken')"]


def query(call):
    return "SELECT " + ", ".join(call.format(name) for name in NAMES)


def behind(db, change, askers):
    """What each (session, function) gives once it has waited for `change`."""
    db.run(f"BEGIN; {change}")
    with ThreadPoolExecutor(len(askers)) as pool:
        answers = [pool.submit(ask) for _, ask in askers]
        try:
            for session, _ in askers:
                wait_for_lock(db, session)
        finally:
            db.run("COMMIT")
        return [answer.result() for answer in answers]


def asker(db, sql, level="READ COMMITTED", state="cold"):
    session = db.connect()
    session.run(f"SET default_transaction_isolation = '{level}'; SET enable_seqscan = off; SET jit = off")
    if state == "EXECUTE":
        session.run(f"PREPARE ask AS {sql}")
        sql = "EXECUTE ask"

    def ask():
        return session.connection.execute(sql, prepare=state == "prepared").fetchone()

    for _ in range(0 if state == "cold" else 7):
        ask()
    return session, ask


@pytest.mark.parametrize("level", ["READ COMMITTED", "REPEATABLE READ", "SERIALIZABLE"])
@pytest.mark.parametrize("kind", CHANGES)
def test_look_up_answers_as_the_plain_query_beside_it(db, kind, level):
    setup, change = CHANGES[kind]
    db.run(f"{setup} INSERT INTO users VALUES ('kept'), ('gone')")
    assert_filter_answers(db)
    states = ["cold", "warm", "prepared", "EXECUTE"]
    ours = [asker(db, query(call), level, state) for call in CALLS for state in states]
    plain, *answers = behind(db, change, [asker(db, query(PLAIN), level), *ours])
    assert answers == [plain] * len(ours)
    assert level != "READ COMMITTED" or plain == (True, True, False, False)


def paused(db, sql):
    """Starts a query that stops at its call of pause() until the second function is called."""
    session, gate, pool = db.connect(), db.connect(), ThreadPoolExecutor(1)
    gate.run("SELECT pg_advisory_lock(1)")
    answer = pool.submit(session.row, sql.replace("pause()", "pg_advisory_lock(1)::text"))
    return session, lambda: gate.close() or answer.result()


def test_one_snapshot_serves_the_whole_statement_after_a_wait(db):
    db.run(USERS)
    holder = db.connect()
    holder.run("BEGIN; LOCK users; INSERT INTO users VALUES ('new')")
    session, finish = paused(db, "SELECT username_exists('new'), pause(), username_exists('later')")
    wait_for_lock(db, session)
    holder.run("COMMIT")
    wait_for_lock(db, session)
    db.run("INSERT INTO users VALUES ('later')")
    assert finish() == (True, "", False)
    assert session.value("SELECT username_exists('later')")


@pytest.mark.parametrize("change", [SWAP, f"INSERT INTO users {ROWS}; DROP TABLE part"])
def test_rows_that_change_tables_before_the_first_look_up_are_found(db, change):
    db.run(INHERITED + "INSERT INTO part VALUES ('kept')")
    session, finish = paused(db, "SELECT pause(), username_exists('kept')")
    wait_for_lock(db, session)
    db.run(change)
    assert finish() == ("", True)


def test_a_look_up_that_did_not_wait_keeps_its_snapshot(db):
    db.run(USERS)
    session, finish = paused(db, "SELECT pause(), username_exists('new')")
    wait_for_lock(db, session)
    db.run("INSERT INTO users VALUES ('new')")
    assert finish() == ("", False)


@pytest.mark.parametrize("kind", ["lock", "rewrite", "reload", "reindex filter", "reload partition", "swap partition"])
def test_reports_behind_a_lock_are_those_made_after_it(db, kind):
    setup, change = CHANGES[kind]
    db.run(f"{setup} INSERT INTO users VALUES ('kept'), ('gone')")
    reports = [
        "SELECT index::text, keys, is_trusted FROM bloom_filter_info('users_taken')",
        "SELECT count(*) FROM bloom_filter_verify('users_taken')",
    ]
    assert behind(db, change, [asker(db, sql) for sql in reports]) == [db.row(sql) for sql in reports]


def test_the_leader_of_a_parallel_query_waits_like_any_other(db):
    db.run(USERS + "CREATE TABLE asked WITH (parallel_workers = 1) AS SELECT text 'new' AS name")
    session, sql = db.connect(), "SELECT username_exists(max(name)) FROM asked"
    session.run("SET parallel_setup_cost = 0; SET parallel_tuple_cost = 0")
    assert "Gather" in session.plan(sql)
    assert behind(db, f"ALTER TABLE users ADD id serial; {WRITE}", [(session, lambda: session.value(sql))]) == [True]
