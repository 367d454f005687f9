"""Rollups that only an earlier release could make."""

import pytest

from change_support import aged, throughout
from change_workload_support import Workload
from rollup_support import check, check_range, create_rollup, ready, refresh, status


def updated(old):
    old.cluster.installation.install()
    db = old.connect()
    db.run("ALTER EXTENSION pg_sketch UPDATE")
    return db


def test_odd_names_are_still_found(old):
    ready(old)
    for name, tenant in [("public.visits", 0), ("Visits", 1), ('"visits"', 2)]:
        create_rollup(old, name=name, predicate=f"tenant = {tenant}")
    counts = "SELECT name, sketch.count_distinct(name, 'user_id', '2024-03-01', '2024-03-01 01:00') FROM sketch.rollups"
    before, db = old.rows(counts), updated(old)
    assert db.rows(counts) == before
    assert db.column('SELECT DISTINCT tenant FROM "public.visits_1_day"') == [0]
    db.run("SELECT sketch.drop_rollup('public.visits'), sketch.drop_rollup('Visits')")
    assert db.column("SELECT name FROM sketch.rollups") == ["visits", '"visits"']


@pytest.mark.parametrize("was_purged", [False, True])
def test_a_rollup_that_was_left_behind_catches_up(old, was_purged):
    create_rollup(ready(old), name="first")
    old.run("CREATE TABLE history AS TABLE events; SELECT sketch.expire('first', '2024-03-20')")
    purge = "DELETE FROM events WHERE at < '2024-03-20'"
    if was_purged:
        old.run(purge)
    db = updated(old)
    assert db.column("SELECT horizon FROM sketch.rollups") == [None, None]
    refresh(db)
    assert status(db, "horizon = '2024-03-20'")
    db.run(purge)
    if was_purged:
        db.fails("55000", "SELECT visits_between('2024-03-05', '2024-03-25')")
        check_range(db, "2024-03-20", "infinity", "history")
    else:
        check(db, "history")


@pytest.mark.parametrize("is_dumped", [False, True])
def test_a_rollup_of_an_earlier_release_can_change(old, is_dumped):
    aged(old).run(
        "CREATE VIEW report AS SELECT sum(events) FROM visits_1_day UNION SELECT sum(events) FROM visits_between()"
    )
    dump = old.cluster.installation.run("pg_dump", old.cluster.conninfo(old.name))
    db = updated(old)
    if is_dumped:
        old.others.append(db := old.cluster.database(extension=False))
        old.cluster.psql(db.name, dump)
        db.run("ALTER TABLE events ALTER tenant TYPE bigint")
    workload = Workload(db, seed=int(is_dumped))
    for _ in range(25):
        workload.step()
        workload.check()
    throughout(db, workload.check)
    assert db.value("TABLE report") == db.value("SELECT count(*) FROM history")


def test_a_swap_of_columns_from_before_the_update_is_noticed(old):
    ready(old).run("ALTER TABLE events RENAME user_id TO old_id; ALTER TABLE events ADD user_id bigint")
    updated(old).fails("55000", "TABLE visits_1_day", says='former name, "user_id"')
