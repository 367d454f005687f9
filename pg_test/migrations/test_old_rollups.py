"""Rollups that only an earlier release could make."""

import pytest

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
