"""sketch.rebuild, on either side of the horizon."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from checks_support import is_healthy, new_role, problems, slip_in
from rollup_support import (
    add,
    check,
    check_before_and_after_refresh,
    check_level,
    check_range,
    count,
    ready,
    refresh,
    status,
    total_events,
)

HORIZON = "2024-03-20 12:00+00"
WHOLE = "SELECT sketch.rebuild('visits', source_is_complete => true)"


def rebuild(db, starts, ends):
    db.run("SELECT sketch.rebuild('visits', %s, %s, source_is_complete => true)", [starts, ends])


def expired(db, **options):
    ready(db, **options).run("SELECT sketch.expire('visits', %s)", [HORIZON])
    return db


def reload(db, starts, ends):
    """In two transactions, so that the rows cannot be told from late ones. Returns how many there are."""
    rows = f"FROM events WHERE at >= '{starts}' AND at < '{ends}'"
    db.run(f"DROP TABLE IF EXISTS saved; CREATE TABLE saved AS SELECT * {rows}; DELETE {rows}")
    db.run("INSERT INTO events TABLE saved")
    return db.value("SELECT count(*) FROM saved")


def corrections(db):
    return db.rows("""SELECT level, to_char(bucket, 'MM-DD HH24'), events_before, events_after
                      FROM sketch.corrections ORDER BY bucket, version""")


def test_ahead_of_the_horizon_it_mends_and_lists_only_what_differed(db):
    slip_in(expired(db), "2024-04-02 00:30")
    assert problems(db) != [] and not is_healthy(db)
    db.run("SELECT sketch.rebuild('visits', %s)", [HORIZON])
    assert status(db, "pending_buckets") == 0 and is_healthy(db)
    check(db)
    rows = db.value("SELECT count(*) FROM events WHERE date_trunc('hour', at) = '2024-04-02'")
    assert corrections(db) == [("1 hour", "04-02 00", rows - 1, rows)]


def test_it_refuses_what_it_was_not_told_is_safe(db):
    expired(db).run("DELETE FROM events WHERE at < '2024-03-10'")
    db.fails("55000", "SELECT sketch.rebuild('visits')", says="source_is_complete => true")
    db.fails("55000", "SELECT sketch.rebuild('visits', source_is_complete => NULL)")
    db.fails("22023", "SELECT sketch.rebuild('visits', '2024-03-10 00:30', '2024-03-11', true)", says="00:00:00+00")
    db.fails("22023", "SELECT sketch.rebuild('visits', '2024-04-02', '2024-04-01')")
    db.fails("22004", "SELECT sketch.rebuild('visits', NULL)")
    for call in [WHOLE, "SELECT sketch.accept_history('visits')"]:
        new_role(db, f"stranger{len(call)}").fails("42501", call)
    rebuild(db, "2024-03-02", "2024-03-02")
    assert total_events(db) == 2000


@pytest.mark.parametrize("is_refreshed", [False, True])
def test_it_undoes_a_reload_and_leaves_the_rest(db, is_refreshed):
    expired(db, partitioned=True)
    add(db, "2024-03-03")
    db.run("CREATE TABLE history AS TABLE events; DELETE FROM events WHERE at < '2024-03-06'")
    twice = reload(db, "2024-03-09 07:00", "2024-03-22")
    if is_refreshed:
        refresh(db)
    assert 2001 < total_events(db) < 2001 + twice
    rebuild(db, "2024-03-09 07:00", "2024-03-22")
    check_before_and_after_refresh(db, truth="history")
    halved = [row for row in corrections(db) if row[2] == 2 * row[3]]
    assert len(halved) == (11 * 24 + 5 if is_refreshed else 0)


def test_a_bucket_whose_finer_ones_are_gone_is_rebuilt_whole_or_not_at_all(db):
    expired(db, retention={"1 hour": "1 day"})
    reload(db, "2024-03-05", "2024-03-06")
    refresh(db)
    hint = "sketch.rebuild('visits', '2024-03-05 00:00:00+00', '2024-03-06 00:00:00+00', source_is_complete => true)"
    db.fails("55000", "SELECT sketch.rebuild('visits', '2024-03-05 03:00', '2024-03-05 09:00', true)", says=hint)
    hours = db.value("SELECT count(*) FROM sketch_store.rollup_1_level_1")
    db.run(f"SELECT {hint}")
    check_before_and_after_refresh(db, units=["day", "week", "month"])
    assert db.value("SELECT count(*) FROM sketch_store.rollup_1_level_1") == hours
    assert {row[:2] for row in corrections(db)} == {("1 day", "03-05 00")}


@pytest.mark.parametrize("retention", [{}, {"1 hour": "1 day"}])
def test_it_fills_times_that_no_level_keeps(db, retention):
    expired(db, retention=retention).run(
        """SELECT sketch_internal.keep_only(r, l, sketch_internal.span(
                    sketch_internal.bucket_ceiling(r.horizon, l.width, r.time_zone), 'infinity'))
           FROM sketch.rollups, sketch_internal.rollup r, sketch_internal.level l"""
    )
    db.fails("55000", "SELECT * FROM visits_between('2024-03-12', '2024-04-01')")
    rebuild(db, "2024-03-12", "infinity")
    check_range(db, "2024-03-12", "2024-04-01")
    check_level(db, "week", since="2024-03-18")
    db.fails("55000", "SELECT * FROM visits_between('2024-03-11', '2024-04-01')")
    rebuild(db, "-infinity", "2024-03-12")
    for at in ["2024-03-20 15:00", "2024-03-02"]:
        add(db, at)
    check_before_and_after_refresh(db, units=["day", "week", "month"] + ([] if retention else ["hour"]))
    hours = "SELECT count(*) > 0 FROM sketch_store.rollup_1_level_1 WHERE bucket < '2024-03-20'"
    assert db.value(hours) == (not retention)
    assert len(corrections(db)) == 2


def test_each_bucket_stays_under_the_key_of_its_time(db):
    expired(db, keyed=True, levels="{1 day,1 week,1 month}").run("SELECT sketch.rotate_key('visits')")
    stored = [f"SELECT s::text FROM visits_1_{unit}_sketches s ORDER BY 1" for unit in ["day", "week", "month"]]
    before = [db.column(query) for query in stored]
    reload(db, "2024-03-01", "2024-03-20")
    refresh(db)
    db.run(WHOLE)
    assert [db.column(query) for query in stored] == before
    assert count(db, "2024-03-01", "2024-04-01") == 400


def test_runaway_tenants_stay_totals(db):
    expired(db, max_groups=2, levels="{1 day,1 month}")
    overflows = db.rows("SELECT * FROM sketch.overflows ORDER BY 2, 3, 5")
    reload(db, "2024-03-01", "2024-03-20")
    db.run(WHOLE)
    assert db.rows("SELECT * FROM sketch.overflows ORDER BY 2, 3, 5") == overflows != []
    assert db.value("SELECT sum(events) FROM sketch.buckets WHERE level = '1 month'") == 2000


def test_a_late_row_that_commits_afterwards_counts_once(db):
    writer = expired(db).connect()
    db.run("SET lock_timeout = '1s'")
    with writer.connection.transaction():
        add(writer, "2024-03-05")
        db.run(WHOLE)
    check_before_and_after_refresh(db)


def test_a_stream_of_late_rows_is_neither_lost_nor_doubled(db):
    writer, done = expired(db).connect(), threading.Event()

    def write():
        chance = random.Random(1)
        while not done.wait(0.002):
            add(writer, f"2024-03-{chance.randint(1, 25):02} 05:00", chance.randint(1, 400))

    with ThreadPoolExecutor() as pool:
        writing = pool.submit(write)
        try:
            for _ in range(6):
                db.run(WHOLE)
                check_range(db, "-infinity", "infinity")
        finally:
            done.set()
        writing.result()
    assert total_events(db) > 2020
    check_before_and_after_refresh(db)
