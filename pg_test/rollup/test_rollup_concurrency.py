"""Interleavings that could lose a row or count it twice."""

import pytest

from rollup_support import (
    add,
    check,
    check_before_and_after_refresh,
    create_partitioned_events,
    create_rollup,
    fill,
    impatient,
    ready,
    refresh,
    start_blocked,
    status,
)


@pytest.mark.parametrize("prepared", [False, True])
def test_a_transaction_that_commits_after_a_refresh_is_not_lost(db, prepared):
    writer = ready(db).connect()
    writer.run("BEGIN")
    add(writer, "2024-03-02 10:00")
    add(impatient(db), "2024-03-02 10:01", 5000)
    refresh(impatient(db))
    add(writer, "2024-03-02 10:02", 5001)
    if prepared:
        writer.run(f"PREPARE TRANSACTION '{db.name}'")
    check_before_and_after_refresh(db)
    writer.run(f"COMMIT PREPARED '{db.name}'" if prepared else "COMMIT")
    check_before_and_after_refresh(db)


def test_a_refresh_blocks_only_another_refresh(db, pool):
    first = ready(db).connect()
    add(db, "2024-03-02 10:00")
    first.run("BEGIN; CALL sketch.refresh()")
    add(impatient(db), "2024-03-02 10:01", 5000)
    check(impatient(db))
    second = start_blocked(db, pool, "CALL sketch.refresh()")
    first.run("COMMIT")
    second.result()
    assert status(db, "pending_buckets") == 0
    check(db)


def test_an_old_snapshot_reads_what_it_should_and_cannot_refresh(db):
    reader = ready(db).connect()
    add(db, "2024-03-02")
    reader.run("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT count(*) FROM events")
    add(db, "2024-03-02", 5000)
    db.run("SELECT sketch.expire('visits', '2024-04-01'); DELETE FROM events WHERE at < '2024-04-01'")
    check(reader)
    reader.fails("25000", "CALL sketch.refresh('visits')", says="READ COMMITTED")


def test_serializable_writers_do_not_conflict(db):
    writers = [impatient(ready(db)), impatient(db)]
    for writer in writers:
        writer.run("BEGIN ISOLATION LEVEL SERIALIZABLE")
        add(writer, "2024-03-02")
    for writer in writers:
        writer.run("COMMIT")
    check(db)


def test_a_writer_with_an_old_snapshot_obeys_a_new_rollup_and_horizon(db):
    create_partitioned_events(db)
    fill(db)
    writer, builder = db.connect(), db.connect()
    for session in [writer, builder]:
        session.run("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT")
    add(db, "2024-04-28")
    create_rollup(db)
    db.run("SELECT sketch.expire('visits', '2024-03-20')")
    builder.fails("40001", "CREATE TABLE rest PARTITION OF events DEFAULT")
    add(writer, "2024-03-02")
    writer.run("TRUNCATE april; COMMIT")
    check_before_and_after_refresh(db)


def test_writes_before_during_and_after_expire_are_each_counted_once(db, pool):
    before, during, slow = ready(db).connect(), impatient(db), impatient(db)
    before.run("BEGIN")
    add(before, "2024-03-02", 5000)
    expiring = start_blocked(db, pool, "SELECT sketch.expire('visits', '2024-04-01')")
    add(during, "2024-03-02", 5001)
    slow.run("BEGIN")
    add(slow, "2024-03-02", 5002)
    during.run("UPDATE events SET user_id = 1 WHERE user_id = 5001")
    add(before, "2024-03-03", 5003)
    check(impatient(db))
    before.run("COMMIT")
    expiring.result()
    add(slow, "2024-03-04", 5004)
    slow.run("COMMIT")
    db.run("CREATE TABLE history AS TABLE events; DELETE FROM events WHERE at < '2024-04-01'")
    check_before_and_after_refresh(db, truth="history")


def test_an_expire_that_rolls_back_leaves_no_row_counted_twice(db):
    expirer = ready(db, partitioned=True).connect()
    expirer.run("BEGIN; SELECT sketch.expire('visits', '2024-04-01')")
    add(impatient(db), "2024-03-02")
    db.run("CREATE TABLE february (LIKE events); INSERT INTO february (at) VALUES ('2024-02-02')")
    db.fails("40001", "ALTER TABLE events ATTACH PARTITION february FOR VALUES FROM (MINVALUE) TO ('2024-03-01')")
    expirer.run("ROLLBACK")
    check(db)
    db.run("SELECT sketch.expire('visits', '2024-04-01')")
    check_before_and_after_refresh(db)


def test_source_retention_does_not_wait_for_an_open_writer(db):
    writer = ready(db).connect()
    writer.run("BEGIN")
    add(writer, "2024-03-02")
    db.run("SELECT sketch.alter_rollup('visits', source_retention => '1 day')")
    refresh(db)
    assert status(db, "horizon") is None
    writer.run("COMMIT")
    check_before_and_after_refresh(db)
    assert status(db, "horizon") is not None


def test_a_drop_sees_the_rows_of_a_writer_that_it_waited_for(db, pool):
    writer = ready(db, partitioned=True).connect()
    db.run("TRUNCATE april")
    writer.run("BEGIN")
    add(writer, "2024-04-02")
    dropping = start_blocked(db, pool, "DROP TABLE april")
    writer.run("COMMIT")
    assert dropping.exception().sqlstate == "2BP01"
