"""sketch.alter_rollup on the levels and the calendar of a rollup that has history."""

from change_support import HORIZON, aged, alter, alter_sql, check_view, coverage, throughout, usual, write
from rollup_support import assert_same, check, ready, refresh, status, total_events

KEYS = ["tenant", "region"]


def test_coarser_levels_are_made_of_the_stored_ones(db):
    aged(db, levels="{1 hour,1 month}")
    write(db, "('2024-03-02', 1, 'eu', 5001, 1), ('2024-04-20', 2, 'us', 5002, 1)")
    alter(db, levels="{1 hour,1 day,1 week,1 month}")
    write(db, "('2024-03-03', 1, 'eu', 5003, 1), ('2024-04-21', 2, 'us', 5004, 1)")
    throughout(db, lambda: check(db, truth="history"))
    assert db.column("SELECT level FROM sketch.plan('visits', '2024-03-03', '2024-03-11')") == ["1 day", "1 week"]
    assert coverage(db, "user_id", "1 week") == [("-infinity", "infinity")]


def test_a_coarser_level_needs_no_writer_to_stop_and_no_raw_row(db):
    aged(db, levels="{1 hour,1 day}")
    writer = db.connect()
    writer.run("BEGIN; INSERT INTO events VALUES ('2024-04-20', 2, 'us', 5002, 1)")
    db.run("SET lock_timeout = '2s'")
    alter(db, levels="{1 hour,1 day,1 month}")
    assert status(db, "pending_notes") == 0
    refresh(db)
    writer.run("INSERT INTO history VALUES ('2024-04-20', 2, 'us', 5002, 1); COMMIT")
    check(db, truth="history", units=["month"])


def test_a_finer_level_starts_at_the_horizon(db):
    aged(db, levels="{1 day,1 month}", horizon="2024-04-03 00:00+00")
    write(db, "('2024-04-20 10:00', 2, 'us', 5002, 1)")
    alter(db, levels="{1 hour,1 day,1 month}")
    write(db, "('2024-03-02 10:00', 1, 'eu', 5001, 1), ('2024-04-21 11:00', 2, 'us', 5003, 1)")

    def is_right():
        check(db, truth="history", units=["day", "month"])
        check_view(db, "hour", KEYS, usual(), since="2024-04-03 00:00+00")
        db.fails("55000", "SELECT sum(events) FROM visits_1_hour", says="2024-04-03")

    throughout(db, is_right)


def test_a_level_that_finer_ones_can_give_again_goes_freely(db):
    aged(db).run("CREATE VIEW report AS SELECT sum(events) FROM visits_1_week")
    db.fails("2BP01", alter_sql(levels="{1 hour,1 month}"), says="view public.report needs it")
    alter(db, levels="{1 hour,1 month}", cascade=True)
    throughout(db, lambda: check(db, truth="history", units=["hour", "month"]))
    assert db.value("SELECT count(*) FROM pg_class WHERE relname ~ 'report|1_week|1_day|level_3$'") == 0


def test_to_drop_the_finest_level_moves_the_horizon_to_the_next(db):
    aged(db, levels="{1 hour}", retention={"1 hour": "10 years"})
    write(db, "('2024-04-03 09:00', 1, 'eu', 5001, 1), ('2024-04-20 10:00', 2, 'us', 5002, 1)")
    alter(db, levels="{1 day,1 week}", drop_history=True)
    write(db, "('2024-04-03 10:00', 1, 'eu', 5003, 1), ('2024-04-20 11:00', 2, 'us', 5004, 1)")
    throughout(db, lambda: check(db, truth="history", units=["day", "week"]))
    assert str(status(db, "horizon")).startswith("2024-04-04 00:00")


def test_the_horizon_moves_only_if_asked_and_never_into_the_future(db):
    ready(db, levels="{1 hour}").run("SELECT sketch.expire('visits', '2024-01-10')")
    db.fails("55000", alter_sql(levels="{1 month}"), says="would move the horizon")
    db.run("SELECT sketch.expire('visits', now())")
    db.fails("55000", alter_sql(levels="{1 year}", drop_history=True), says="would move the horizon")


def test_a_level_that_retention_will_thin_out_does_not_stand_in_for_another(db):
    aged(db, levels="{1 hour,1 day}")
    db.fails("55000", alter_sql(levels="{1 hour}", retention={"1 hour": "2 days"}), says="buckets of 1 day")


def test_a_running_refresh_keeps_what_a_new_level_is_to_be_made_of(db):
    aged(db, levels="{1 hour,1 day}")
    alter(db, levels="{1 hour,1 day,1 month}", retention={"1 hour": "2 days", "1 day": "7 days"})
    db.run("SELECT sketch_store.refresh_step('visits', '2024-04-10 00:30+00', 1000000, now())")
    refresh(db)
    check_view(db, "month", KEYS, usual())
    assert db.value("SELECT count(*) FROM sketch.buckets WHERE level = '1 day' AND bucket < '2024-04-01'") == 0


def test_whole_hours_make_the_days_of_another_zone(db):
    aged(db)
    alter(db, time_zone="America/New_York")
    write(db, "('2024-03-02', 1, 'eu', 5001, 1), ('2024-04-20', 2, 'us', 5002, 1)")
    throughout(db, lambda: check(db, truth="history", zone="America/New_York"))
    assert "America/New_York" in db.value("SELECT col_description('visits_1_day'::regclass, 1)")


def test_any_zone_will_do_without_history(db):
    ready(db).run("INSERT INTO events VALUES ('2024-04-20 10:10', 2, 'us', 5002, 1)")
    alter(db, time_zone="Asia/Kolkata")
    throughout(db, lambda: check(db, zone="Asia/Kolkata"))


def test_weeks_can_start_on_another_day(db):
    aged(db)
    alter(db, week_start="Sunday")
    throughout(
        db,
        lambda: assert_same(
            db,
            "SELECT bucket, sum(events) FROM visits_1_week GROUP BY 1",
            "SELECT date_trunc('week', at + '1 day') - interval '1 day', count(*) FROM history GROUP BY 1",
        ),
    )


def test_a_new_level_leaves_out_the_bucket_in_which_the_key_changes(db):
    aged(db, levels="{1 hour,1 day}", keyed=True).run("SELECT FROM sketch.rotate_key('visits')")
    alter(db, levels="{1 hour,1 day,1 month}")
    refresh(db)
    assert db.column("SELECT bucket::date::text FROM sketch.buckets WHERE level = '1 month'") == ["2024-03-01"]
    assert total_events(db) == 2000


def test_another_time_column_is_a_seam(db):
    aged(db).run("ALTER TABLE events ADD ms bigint; UPDATE events SET ms = extract(epoch FROM at) * 1000")
    alter(db, time_column="ms", time_unit="ms")
    db.run("ALTER TABLE events DROP at")
    throughout(db, lambda: check(db, truth="history"))
    assert coverage(db, "events")[1][0].startswith(HORIZON[:16])
