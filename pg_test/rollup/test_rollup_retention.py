"""Watermarks, corrections, the horizon, the retention of levels, and the limit on groups."""

import pytest

from rollup_support import (
    add,
    assert_same,
    check,
    check_before_and_after_refresh,
    check_level,
    check_range,
    count,
    create_events,
    create_rollup,
    fill,
    ready,
    refresh,
    status,
    total_events,
)

CORRECTIONS = "SELECT level, bucket::text, version, events_before, events_after FROM sketch.corrections"


def expire(db, before):
    """Also keeps a copy of the rows, as `history`."""
    db.run("CREATE TABLE history AS TABLE events")
    return db.value("SELECT sketch.expire('visits', %s)::text", [before])


def add_to_both(db, *arguments, **options):
    add(db, *arguments, **options)
    add(db, *arguments, **options, table="history")


def test_the_watermark_trails_the_newest_past_event_and_never_retreats(db):
    create_events(db)
    create_rollup(db, lateness="15 minutes")
    refresh(db)
    assert status(db, "watermark") is None
    for at in ["2024-03-01 09:10", "2024-03-01 10:20", "2999-01-01"]:
        add(db, at)
    refresh(db)
    assert status(db, "watermark::text") == "2024-03-01 10:05:00+00"
    assert db.column("SELECT is_final FROM visits_1_hour ORDER BY bucket") == [True, False, False]
    db.run("DELETE FROM events WHERE at > '2024-03-01 10:00'")
    refresh(db)
    assert db.value("SELECT sketch.close('visits', '2024-01-01')::text") == "2024-03-01 10:05:00+00"
    assert db.value("SELECT sketch.close('visits', '2024-03-02')::text") == "2024-03-02 00:00:00+00"
    assert db.column("SELECT is_final FROM visits_1_day") == [True]
    db.fails("22023", "SELECT sketch.close('visits', now() + '1 day')", says="in the past")


def test_a_late_event_is_a_correction_and_raises_the_version(db):
    ready(db)
    add(db, "2024-04-25")
    assert db.rows(CORRECTIONS) == []
    add(db, "2024-03-01 00:30")
    assert db.rows(CORRECTIONS) == [("1 hour", "2024-03-01 00:00:00+00", None, 2, None)]
    check_before_and_after_refresh(db)
    assert db.rows(CORRECTIONS) == [("1 hour", "2024-03-01 00:00:00+00", 2, 2, 3)]
    risen = db.column("SELECT level FROM sketch.buckets WHERE version = 2 AND bucket < '2024-04-01' ORDER BY 1")
    assert risen == ["1 day", "1 hour", "1 month", "1 week"]


def test_a_truncate_corrects_each_final_bucket(db):
    final = ready(db).value("SELECT count(*) FROM sketch.buckets WHERE level = '1 hour' AND is_final")
    db.run("TRUNCATE events")
    assert len(db.rows(CORRECTIONS)) == final > 1000
    refresh(db)
    assert db.column("SELECT events_after FROM sketch.corrections") == [0] * final


@pytest.mark.parametrize(
    "removal",
    [
        "DELETE FROM events WHERE at < '2024-04-01'",
        "TRUNCATE march",
        "DROP TABLE march",
        "ALTER TABLE events DETACH PARTITION march",
        "ALTER TABLE events DETACH PARTITION march CONCURRENTLY",
    ],
)
def test_behind_the_horizon_removed_rows_keep_their_counts(db, removal):
    expire(ready(db, partitioned=True), "2024-04-01")
    db.run(removal)
    check_before_and_after_refresh(db, truth="history")
    assert db.value("SELECT max(version) FROM sketch.buckets") == 1


def test_truncate_removes_only_the_counts_ahead_of_the_horizon(db):
    expire(ready(db), "2024-03-20 13:00")
    db.run("TRUNCATE events; DELETE FROM history WHERE at >= '2024-03-20 13:00'")
    check_before_and_after_refresh(db, truth="history")


@pytest.mark.parametrize(
    "removal",
    [
        "DROP TABLE march",
        "DROP TABLE IF EXISTS nothing, march_1 CASCADE",
        "ALTER TABLE events DETACH PARTITION march",
        "ALTER TABLE events DETACH PARTITION march CONCURRENTLY",
    ],
)
def test_ahead_of_the_horizon_a_partition_with_rows_cannot_go(db, removal):
    expire(ready(db, partitioned=True), "2024-03-31")
    db.fails("2BP01", removal, says="sketch.expire('visits'")
    check(db)
    db.run("TRUNCATE march")
    db.run(removal)


def test_a_partition_cannot_go_with_its_schema(db):
    ready(db, partitioned=True).run("CREATE SCHEMA old; ALTER TABLE april SET SCHEMA old")
    db.fails("2BP01", "DROP SCHEMA old CASCADE", says="old.april")


def test_a_late_event_behind_the_horizon_is_added_exactly_once(db):
    expire(ready(db), "2024-03-20 13:00")
    db.run("DELETE FROM events WHERE at < '2024-03-20 13:00'")
    for at in ["2024-02-10", "2024-03-02", "2024-03-20 12:59", "2024-03-20 13:00"]:
        add_to_both(db, at)
    db.run("DELETE FROM events WHERE at < '2024-03-01'")
    assert len(db.rows(CORRECTIONS)) == 4
    check_before_and_after_refresh(db, truth="history")
    check_before_and_after_refresh(db, truth="history")
    assert db.column("SELECT events_after - events_before FROM sketch.corrections") == [1] * 4


def test_a_transaction_sees_the_horizon_that_it_moved(db):
    ready(db).run("BEGIN")
    add(db, "2024-03-02")
    expire(db, "2024-03-20")
    add_to_both(db, "2024-03-02", 5000)
    db.run("COMMIT")
    check_before_and_after_refresh(db, truth="history")


def test_attached_rows_behind_the_horizon_are_added_but_never_twice(db):
    expire(ready(db, partitioned=True), "2024-04-01")
    attach = "ALTER TABLE events ATTACH PARTITION february FOR VALUES FROM ('2024-02-01') TO ('2024-03-01')"
    db.run("CREATE TABLE february (LIKE april)")
    fill(db, 50, "2024-02-10", table="february")
    db.run(f"INSERT INTO history SELECT at, tenant, region, user_id, amount FROM february; {attach}")
    db.run("ALTER TABLE events DETACH PARTITION february")
    db.fails("55000", attach, says="twice")
    check_before_and_after_refresh(db, truth="history")


def test_counted_columns_cannot_be_updated_behind_the_horizon(db):
    expire(ready(db, partitioned=True), "2024-03-20")
    db.run("UPDATE events SET note = 'fine'")
    for change, table in [
        ("amount = amount + 1", "march_1"),
        ("tenant = 2", "march_rest"),
        ("at = at + '35 days'", "april"),
    ]:
        db.fails("55000", f"UPDATE events SET {change} WHERE tenant = 1 AND at < '2024-03-02'", says=table)
    for table in ["events", "history"]:
        db.run(f"UPDATE {table} SET at = at - interval '30 days' WHERE at::date = '2024-04-05'")
    check_before_and_after_refresh(db, truth="history")


def test_the_horizon_rounds_up_and_never_retreats(db):
    assert expire(ready(db), "2024-03-20 12:17") == "2024-03-20 13:00:00+00"
    assert db.value("SELECT sketch.expire('visits', '2024-03-01')::text") == "2024-03-20 13:00:00+00"
    db.fails("22023", "SELECT sketch.expire('visits', 'infinity')")


def test_an_unanswerable_range_names_the_nearest(db):
    expire(ready(db), "2024-03-20")
    says = "nearest range it can answer is 2024-03-03 10:00:00+00 to 2024-04-09 10:17:00+00"
    db.fails("55000", "SELECT * FROM visits_between('2024-03-03 10:17', '2024-04-09 10:17')", says=says)
    check_range(db, "2024-03-03 10:00", "2024-04-09 10:17")


def test_a_level_keeps_only_its_retention_and_others_fill_in(db):
    ready(db, retention={"60 min": "2 days", "1 day": "30 days"})
    assert db.value("SELECT min(bucket)::text FROM sketch_store.rollup_1_level_1") == "2024-04-19 08:00:00+00"
    add(db, "2024-03-02")
    for _ in range(2):
        check(db)
        check_range(db, "2024-03-03 10:17", "2024-04-09 10:17")
        refresh(db)
    assert [level for level, *_ in db.rows(CORRECTIONS)] == ["1 week"]
    assert expire(db, "2024-04-02 10:17") == "2024-04-03 00:00:00+00"
    db.run("DELETE FROM events WHERE at < '2024-04-03'")
    add_to_both(db, "2024-03-05")
    refresh(db)
    check_range(db, "2024-03-04", "2024-04-08", "history")
    says = "2024-03-04 00:00:00+00 to 2024-04-08 00:00:00+00"
    db.fails("55000", "SELECT * FROM visits_between('2024-03-05', '2024-04-08')", says=says)


def test_a_bucket_across_the_horizon_can_be_rebuilt_after_finer_levels_expire(db):
    expire(ready(db), "2024-03-20 13:00")
    db.run("""SELECT sketch.alter_rollup('visits', retention => '{"1 hour": "1 day", "1 day": "3 days"}')""")
    db.run("DELETE FROM events WHERE at < '2024-03-20 13:00'")
    refresh(db)
    add_to_both(db, "2024-03-20 18:00")
    add_to_both(db, "2024-03-20 02:00", 5000)
    for _ in range(2):
        check_level(db, "week", "history")
        check_level(db, "month", "history")
        refresh(db)


def test_source_retention_moves_the_horizon_with_the_clock(db):
    ready(db, source_retention="30 days")
    assert status(db, "horizon - (now() - interval '30 days') BETWEEN '-1 minute' AND '1 hour'")
    db.run("TRUNCATE events; SELECT sketch.alter_rollup('visits', reset_source_retention => true)")
    refresh(db)
    assert (total_events(db), status(db, "source_retention")) == (2000, None)


@pytest.fixture(params=[7, None])
def runaway(request, db):
    """A tenant that sends a new region with each event, on one day."""
    ready(db, max_groups=20)
    db.run(
        "INSERT INTO events SELECT timestamptz '2024-03-05' + n * interval '1 minute', %s, 'request ' || n, n, 1"
        " FROM generate_series(0, 69) n",
        [request.param],
    )
    return request.param


def test_a_runaway_label_is_stopped_and_named_and_no_count_falls(db, runaway):
    warnings = []
    db.connection.add_notice_handler(lambda notice: warnings.append(notice.message_primary))
    check_before_and_after_refresh(db)
    assert any('dimension "region"' in warning for warning in warnings)
    assert db.rows("SELECT level, tenant, dimension FROM sketch.overflows ORDER BY 1") == [
        (level, {"tenant": runaway and str(runaway)}, "region") for level in ["1 day", "1 hour", "1 month", "1 week"]
    ]
    assert db.value("SELECT count(*) FROM sketch_store.rollup_1_level_1 WHERE d2 LIKE 'request%'") == 10
    assert count(db, filter={"region": ["request 3", "request 66"]}) == 2

    db.run("SELECT sketch.alter_rollup('visits', max_groups => 100)")
    check_before_and_after_refresh(db)
    assert db.rows("TABLE sketch.overflows") == []


def test_behind_the_horizon_a_runaway_tenant_has_totals_and_others_everything(db, runaway):
    expire(db, "2024-04-01")
    db.run("DELETE FROM events WHERE at < '2024-04-01'")
    add_to_both(db, "2024-03-05", tenant=runaway)
    refresh(db)
    exact = "SELECT count(DISTINCT user_id) FROM history WHERE tenant IS NOT DISTINCT FROM %s"
    assert count(db, filter={"tenant": runaway}) == db.value(exact, [runaway])
    db.fails("54000", "SELECT * FROM visits_1_day", says='dimension "region"')
    db.fails("54000", """SELECT * FROM visits_between(filter => '{"region": "eu"}')""", says='dimension "region"')
    exact = "SELECT region, count(*) FROM history WHERE tenant = 1 GROUP BY 1"
    assert_same(db, "SELECT region, sum(events) FROM visits_1_day WHERE tenant = 1 GROUP BY 1", exact)
    assert_same(db, """SELECT region, events FROM visits_between(filter => '{"tenant": 1}')""", exact)
