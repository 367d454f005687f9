"""Calls behind the application's locks, and the application behind theirs."""

import time

import pytest

from harness import wait_until
from rollup_support import (
    add,
    check,
    check_before_and_after_refresh,
    count,
    impatient,
    ready,
    refresh,
    start_blocked,
    status,
)

RANGE = "'2024-03-01', '2024-06-01'"
USERS = "SELECT count(DISTINCT user_id) FROM events"
DAYS = "SELECT date_trunc('day', at), tenant, region, {} FROM events GROUP BY 1, 2, 3 ORDER BY 1, 2, 3"
READS = {
    "SELECT sketch.count_distinct('visits', 'user_id')": USERS,
    "SELECT sketch.count_exact('visits', 'user_id')": USERS,
    f"SELECT estimate FROM sketch.series('visits', 'user_id', {RANGE}, '1 year')": USERS,
    "SELECT sum(events), sum(amount) FROM visits_between()": "SELECT count(*), sum(amount) FROM events",
    "SELECT bucket, tenant, region, events FROM visits_1_day ORDER BY 1, 2, 3": DAYS.format("count(*)"),
    "SELECT bucket, tenant, region, hll_estimate(user_id) FROM visits_1_day_sketches ORDER BY 1, 2, 3": DAYS.format(
        "count(DISTINCT user_id)"
    ),
    "SELECT sum(count) FROM sketch.top_values('visits', 'region')": "SELECT count(region) FROM events",
    "SELECT count(*) FROM sketch.rejects": "SELECT 0 FROM events LIMIT 1",
}
WRITES = [
    "CALL sketch.refresh('visits')",
    "SELECT sketch.close('visits', '2024-06-01')",
    "SELECT sketch.rebuild('visits', '2024-03-10')",
    "SELECT sketch.expire('visits', '2024-03-05')",
    "SELECT sketch.dismiss_rejects('visits'), sketch.accept_history('visits')",
    "SELECT sketch.alter_rollup('visits', max_groups => 20000)",
    "SELECT sketch.erase('visits', 'user_id', -1)",
    "SELECT sketch.scrub_rollup('visits')",
    "CALL sketch.repair()",
    "SELECT sketch.create_rollup('second', 'events', 'at', '{user_id}')",
]
NEW_ROW = "INSERT INTO events (at, tenant, region, user_id, amount) VALUES ('2024-04-02', 1, 'eu', 7000, 1)"
MAY = "FOR VALUES FROM ('2024-05-01') TO ('2024-06-01')"
MIGRATIONS = [
    "ALTER TABLE events ADD id bigserial",
    "ALTER TABLE events ALTER note TYPE int USING 0",
    "ALTER TABLE events ADD flag boolean",
    "LOCK events",
    "LOCK april",
    "CREATE INDEX by_user ON april (user_id); CLUSTER april USING by_user",
    "TRUNCATE april",
    "CREATE TEMP TABLE kept AS TABLE events; TRUNCATE events; INSERT INTO events TABLE kept",
    "TRUNCATE march_1; DROP TABLE march_1",
    "TRUNCATE march_1; ALTER TABLE march DETACH PARTITION march_1",
    f"CREATE TABLE may PARTITION OF events {MAY}; INSERT INTO may (at, user_id) VALUES ('2024-05-02', 7001)",
    f"""LOCK events; CREATE TABLE may (LIKE events); INSERT INTO may (at, user_id) VALUES ('2024-05-02', 7001);
        ALTER TABLE events ATTACH PARTITION may {MAY}""",
    "ALTER TABLE events RENAME amount TO price; ALTER TABLE events RENAME price TO amount",
]


def start_all(db, pool, statements):
    """Gives each statement's future, once it has ended or waits for a lock."""
    sessions = [db.connect() for _ in statements]
    running = [pool.submit(session.connection.execute, sql) for session, sql in zip(sessions, statements)]
    for session, future in zip(sessions, running):
        pid = session.connection.info.backend_pid
        wait_until(lambda: future.done() or db.value("SELECT pg_blocking_pids(%s) <> '{}'", [pid]))  # noqa: B023
    return running


def with_backlog(db):
    ready(db, partitioned=True, topk_columns="{region}", expressions={"amount": "amount + 0"})
    db.run("SELECT sketch.close('visits', '2024-06-01')")
    for day in ["2024-03-12", "2024-04-12"]:
        add(db, day)
    return db


@pytest.mark.parametrize("migration", MIGRATIONS)
def test_a_read_behind_a_migration_gives_what_the_plain_query_does(db, pool, migration):
    migrator = with_backlog(db).connect()
    migrator.run(f"BEGIN; {migration}; {NEW_ROW}")
    ours, plain = start_all(db, pool, list(READS)), start_all(db, pool, list(READS.values()))
    migrator.run("COMMIT")
    for sql, one, other in zip(READS, ours, plain):
        assert one.result().fetchall() == other.result().fetchall(), sql


@pytest.mark.parametrize("migration", MIGRATIONS)
def test_bills_checks_and_maintenance_behind_a_migration_are_right(db, pool, migration):
    migrator = with_backlog(db).connect()
    migrator.run(f"BEGIN; {migration}; {NEW_ROW}")
    bill, findings, health, *others = start_all(
        db,
        pool,
        [
            "SELECT exact FROM sketch.certify('visits', 'user_id', '2024-03-10', '2024-06-01')",
            "SELECT count(*) FROM sketch.reconcile('visits', NULL) WHERE verdict = 'mismatch'",
            "SELECT sketch.is_healthy('visits')",
            *WRITES,
        ],
    )
    migrator.run("COMMIT")
    for other in others:
        other.result()
    assert bill.result().fetchall() == db.rows(f"{USERS} WHERE at >= '2024-03-10'")
    assert (findings.result().fetchall(), health.result().fetchall()) == ([(0,)], [(True,)])
    check_before_and_after_refresh(db, units=["day"])


@pytest.mark.parametrize("migration", ["ALTER TABLE events ADD id bigserial", "TRUNCATE april"])
def test_a_snapshot_from_before_a_rewrite_is_refused(db, migration):
    reader = with_backlog(db).connect()
    reader.run("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT")
    db.run(migration)
    for sql in list(READS)[:-1]:
        reader.run("SAVEPOINT s")
        reader.fails("40001", sql, says="again")
        reader.run("ROLLBACK TO s")


def test_a_call_obeys_the_callers_lock_timeout(db):
    with_backlog(db).connect().run("BEGIN; LOCK april")
    db.run("SET lock_timeout = '50ms'")
    for sql in [*WRITES[:4], "SELECT sketch.count_exact('visits', 'user_id')"]:
        db.fails("55P03", sql)


@pytest.mark.parametrize("call", [WRITES[0], WRITES[2], WRITES[3], WRITES[6], WRITES[9]])
@pytest.mark.parametrize("first", [NEW_ROW, "TRUNCATE april"])
@pytest.mark.parametrize(
    "then", [f"CREATE TABLE may PARTITION OF events {MAY}", "CALL sketch.refresh('visits')", "TRUNCATE march"]
)
def test_a_loader_is_never_the_victim_of_a_deadlock(db, pool, call, first, then):
    db.run(f"ALTER DATABASE {db.name} SET deadlock_timeout = '300ms'")
    loader = with_backlog(db).connect()
    loader.run(f"BEGIN; {first}")
    (running,) = start_all(db, pool, [call])
    # Past this, the waiting call has looked for a deadlock and found none, which leaves the next one to the loader.
    time.sleep(0 if running.done() else 0.35)
    loader.run(f"{then}; COMMIT")
    running.result()
    if then != "TRUNCATE march" or "expire" not in call:
        check_before_and_after_refresh(db, units=["day"])


def test_an_update_outlives_an_expire_that_gives_up(db, pool):
    writer = ready(db).connect()
    writer.run(f"BEGIN; {NEW_ROW}")
    expiring = start_blocked(db, pool, "SELECT sketch.expire('visits', '2024-04-01')")
    impatient(db).run("UPDATE events SET user_id = user_id + 9000, amount = 7 WHERE at < '2024-03-02'")
    wait_until(lambda: db.column("SELECT pg_cancel_backend(pid) FROM pg_locks WHERE NOT granted"))
    assert expiring.exception().sqlstate == "57014"
    writer.run("COMMIT")
    check_before_and_after_refresh(db)
    db.run("SELECT sketch.expire('visits', '2024-04-01')")
    check_before_and_after_refresh(db)
    assert db.rows("TABLE sketch.late_changes") == []


def test_a_concurrent_detach_finishes_though_a_row_slips_in(db, pool):
    writer = ready(db, partitioned=True).connect()
    db.run(f"CREATE TABLE may PARTITION OF events {MAY}")
    writer.run("BEGIN")
    add(writer, "2024-05-05")
    detaching = start_blocked(db, pool, "ALTER TABLE events DETACH PARTITION may CONCURRENTLY")
    writer.run("COMMIT")
    detaching.result()
    assert db.value("SELECT count(*) FROM pg_inherits WHERE inhrelid = 'may'::regclass") == 0
    check_before_and_after_refresh(db)


def test_a_concurrent_detach_of_counted_rows_is_refused_before_it_starts(db):
    ready(db, partitioned=True).fails("2BP01", "ALTER TABLE events DETACH PARTITION april CONCURRENTLY")
    assert not db.value("SELECT bool_or(inhdetachpending) FROM pg_inherits")


def test_partitions_are_added_side_by_side(db):
    ready(db, partitioned=True).run(f"""
        CREATE TABLE may PARTITION OF events {MAY} PARTITION BY LIST (tenant);
        CREATE TABLE june PARTITION OF events FOR VALUES FROM ('2024-06-01') TO (MAXVALUE) PARTITION BY LIST (tenant)
    """)
    db.connect().run("BEGIN; CREATE TABLE may_1 PARTITION OF may FOR VALUES IN (1)")
    impatient(db).run("CREATE TABLE june_1 PARTITION OF june FOR VALUES IN (1)")
    add(db, "2024-06-05", table="june_1")
    assert db.value("SELECT sketch.count_distinct('visits', 'user_id', '2024-06-01')") == 1


@pytest.mark.parametrize("name", ["a_quota", "z_quota"])
@pytest.mark.parametrize("each", ["ROW", "STATEMENT"])
@pytest.mark.parametrize("at", ["2024-03-02", "2024-04-02"])
def test_a_users_trigger_reads_the_rows_just_written(db, name, each, at):
    ready(db, partitioned=True).run(f"""
        SELECT sketch.expire('visits', '2024-04-01');
        CREATE TABLE seen (ours bigint[], exact bigint[]);
        CREATE FUNCTION look() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
          INSERT INTO seen SELECT ARRAY[sketch.count_distinct('visits', 'user_id'),
              (SELECT sum(events) FROM visits_between()), (SELECT sum(events) FROM visits_1_day)],
            ARRAY[count(DISTINCT user_id), count(*), count(*)] FROM events;
          RETURN NULL; END $$;
        CREATE TRIGGER {name} AFTER INSERT ON events FOR EACH {each} EXECUTE FUNCTION look();
        INSERT INTO events (at, user_id) SELECT '{at}', generate_series(7000, 7002)""")
    seen = db.rows("TABLE seen")
    assert seen and all(ours == exact for ours, exact in seen), seen
    check_before_and_after_refresh(db)


def test_a_large_result_survives_the_end_of_its_call(db):
    ready(db).run("SET work_mem = '64kB'")
    add(db, "2024-03-02")
    db.run("DELETE FROM events WHERE user_id = 999999; UPDATE events SET amount = amount + 1")
    check(db, units=["hour"])
    hours = f"SELECT count(*) FROM sketch.series('visits', 'user_id', {RANGE}, '10 minutes')"
    assert db.value(hours) == 92 * 144
    refresh(db)
    assert (status(db, "pending_buckets"), count(db)) == (0, db.value(USERS))


@pytest.mark.parametrize("call", [WRITES[3], "SELECT sketch.erase('visits', 'user_id', 7)"])
def test_a_call_whose_own_transaction_holds_up_a_writer_is_the_victim(db, pool, call):
    ready(db).run("CREATE TABLE accounts AS SELECT 0 AS balance")
    db.run("SET statement_timeout = '20s'; BEGIN; UPDATE accounts SET balance = 1")
    writing = start_blocked(db, pool, "UPDATE events SET amount = 1 WHERE user_id = 7; UPDATE accounts SET balance = 2")
    db.fails("40P01", call, says="transaction of its own")
    db.run("ROLLBACK")
    writing.result()


def test_a_read_after_a_rewrite_in_its_own_transaction_counts_each_row_once(db):
    ready(db).run("""SELECT sketch.expire('visits', '2024-04-01');
        CREATE TABLE tenants AS SELECT generate_series(0, 2) AS id; ALTER TABLE tenants ADD PRIMARY KEY (id);
        ALTER TABLE events ADD FOREIGN KEY (tenant) REFERENCES tenants DEFERRABLE INITIALLY DEFERRED""")
    db.run("BEGIN; ALTER TABLE events ADD id bigserial")
    add(db, "2024-03-02")
    check(db, units=["day"])
