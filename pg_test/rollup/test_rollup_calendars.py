"""Series in another zone, and weeks that start on another day."""

import pytest

from checks_support import name_of, new_role
from dump_support import dump, restore
from rollup_support import add, assert_same, create_events, create_rollup, fill, ready, refresh, status

AFTER_MONDAY = {"monday": 0, "wednesday": 2, "saturday": 5, "sunday": 6}
RANGE = ("2024-03-05 10:17+00", "2024-04-15 03:00+00")


def local_start(at, unit, zone, day="monday"):
    shift = f"interval '{AFTER_MONDAY[day] if unit == 'week' else 0} days'"
    return f"(date_trunc('{unit}', ({at} AT TIME ZONE '{zone}') - {shift}) + {shift})"


def series(starts, ends, unit, options=""):
    return f"sketch.series('visits', 'user_id', '{starts}', '{ends}', '1 {unit}', {options})"


def check_series(db, unit, zone, day="monday", bounds=RANGE, truth="events", groups=("tenant",)):
    options = f"group_by => '{{{','.join(groups)}}}', time_zone => '{zone}', week_start => '{day.title()}'"
    fields = ", ".join(f"'{name}', {name}" for name in groups)
    assert_same(
        db,
        f"SELECT * FROM {series(*bounds, unit, options)} WHERE estimate > 0",
        f"""SELECT {local_start("at", unit, zone, day)} AT TIME ZONE '{zone}', jsonb_build_object({fields}),
                   count(DISTINCT user_id)
            FROM {truth} WHERE at >= '{bounds[0]}' AND at < '{bounds[1]}' AND user_id IS NOT NULL GROUP BY 1, 2""",
    )


def purge(db, before):
    db.run(f"SELECT sketch.expire('visits', '{before}'); CREATE TABLE truth AS TABLE events")
    db.run("DELETE FROM events WHERE at < (SELECT horizon FROM sketch.rollups)")


@pytest.mark.parametrize("own_zone", ["UTC", "Europe/Berlin"])
def test_a_series_in_any_zone_agrees_with_the_rows(db, own_zone):
    ready(db, time_zone=own_zone)
    add(db, "2024-03-10 18:40+00")
    for zone in ["Asia/Tokyo", "Asia/Kolkata", "America/New_York", "Australia/Lord_Howe", "Europe/London", own_zone]:
        for unit, day in [("day", "monday"), ("week", "monday"), ("week", "sunday"), ("month", "saturday")]:
            check_series(db, unit, zone, day)
        check_series(db, "day", zone, groups=("tenant", "region"))
        check_series(db, "day", zone, groups=())
    check_series(db, "hour", "Asia/Kolkata", bounds=("2024-03-09 00:00+00", "2024-03-12 00:00+00"))


@pytest.mark.parametrize(("zone", "unit", "days"), [("America/New_York", "day", 3), ("Asia/Kolkata", "week", 10)])
def test_a_lookback_goes_by_the_clocks_of_the_zone(db, zone, unit, days):
    options = f"'{days} days', time_zone => '{zone}', week_start => 'SUN'"
    steps = series(f"2024-03-10 {zone}", f"2024-04-07 {zone}", unit, options)
    assert_same(
        ready(db),
        f"SELECT bucket, estimate FROM {steps}",
        f"""SELECT step AT TIME ZONE '{zone}', count(DISTINCT user_id)
            FROM generate_series(timestamp '2024-03-10', '2024-04-06', '1 {unit}') step JOIN events
              ON at AT TIME ZONE '{zone}' <@ tsrange(step + '1 {unit}' - interval '{days} days', step + '1 {unit}')
            GROUP BY 1""",
    )


def test_behind_the_horizon_only_buckets_that_fit_serve(db):
    purge(ready(db), "2024-04-01 00:00+00")
    for table in ["events", "truth"]:
        add(db, "2024-03-12 15:10+00", table=table)
    whole = ("2024-03-05 10:00+00", RANGE[1])
    for _ in range(2):
        for zone in ["Asia/Tokyo", "America/New_York", "UTC"]:
            check_series(db, "day", zone, bounds=whole, truth="truth")
            check_series(db, "week", zone, "wednesday", bounds=whole, truth="truth")
        refresh(db)
    check_series(db, "day", "Asia/Kolkata", bounds=("2024-04-01 00:00+00", RANGE[1]))
    for snap in [True, False]:
        asked = series(*RANGE, "day", f"time_zone => 'Asia/Kolkata', snap => {snap}")
        db.fails("55000", f"SELECT * FROM {asked}", says='buckets of 1 day in "Asia/Kolkata" before 2024-04-01')

    ragged, exact = (series(*it, "day", "time_zone => 'Asia/Tokyo', snap => true") for it in [RANGE, whole])
    db.fails("55000", f"SELECT * FROM {ragged.replace('true', 'false')}", says="can answer is 2024-03-05 10:00")
    assert_same(db, f"SELECT * FROM {ragged}", f"SELECT * FROM {exact}")

    db.run("""SELECT sketch.alter_rollup('visits', retention => '{"1 hour": "1 day"}')""")
    refresh(db)
    check_series(db, "week", "UTC", "sunday", bounds=("2024-03-03 00:00+00", RANGE[1]), truth="truth")
    db.fails("55000", f"SELECT * FROM {ragged}", says="cannot make buckets")


def test_quarters_of_an_hour_fit_every_zone(db):
    purge(ready(db, levels="{15 minutes,1 hour,1 day}"), "2024-05-01")
    for zone in ["Asia/Kolkata", "Asia/Kathmandu", "Australia/Lord_Howe"]:
        check_series(db, "day", zone, bounds=("2024-03-05 10:15+00", RANGE[1]), truth="truth")


def test_a_tenant_with_too_many_groups_is_read_from_where_it_fits(db):
    ready(db, max_groups=2)
    for zone in ["Asia/Tokyo", "Asia/Kolkata"]:
        check_series(db, "week", zone, "sunday", groups=("tenant", "region"))
        check_series(db, "month", zone, groups=("region",))


def test_no_step_is_counted_across_a_change_of_key(db):
    purge(ready(db, keyed=True, levels="{1 hour,1 day}"), "2024-04-01 00:00+00")
    db.run("SELECT sketch.rotate_key('visits')")
    options = "time_zone => 'Asia/Tokyo'"
    db.fails("22000", f"SELECT * FROM {series('2024-03-30 00:00+00', RANGE[1], 'day', options)}", says="key")
    check_series(db, "day", "Asia/Tokyo", bounds=("2024-04-01 00:00+00", RANGE[1]))


def test_a_grant_confines_a_series_in_another_zone(db):
    reader = new_role(ready(db), "reader")
    db.run(f"""SELECT sketch.grant_reader('visits', '{name_of(reader)}', filter => '{{"tenant": 1}}')""")
    options = "time_zone => 'Asia/Kolkata'"
    asked = f"SELECT bucket, estimate FROM {series(*RANGE, 'day', options)}"
    assert reader.rows(asked) == db.rows(asked[:-1] + """, filter => '{"tenant": 1}')""") != db.rows(asked)


def test_bad_zones_and_days_are_refused(db):
    ready(db)
    for argument, value in [("time_zone", "+09:00"), ("time_zone", "sunday,UTC"), ("week_start", "7")]:
        db.fails("22023", f"SELECT * FROM {series(*RANGE, 'day', f'{argument} => %s')}", [value], says=value)
    db.fails("54000", f"SELECT * FROM {series(RANGE[0], 'infinity', 'day', 'snap => true, week_start => %s')}", ["sun"])
    db.fails("22023", "SELECT sketch.create_rollup('b', 'events', 'at', '{user_id}', week_start => '')", says="day")


def check_weeks(db, zone, truth="events"):
    weeks = f"SELECT {local_start('at', 'week', zone, 'sunday')} AT TIME ZONE '{zone}', count(DISTINCT user_id)"
    assert_same(
        db,
        "SELECT bucket, hll_estimate_agg(user_id), sum(events) FROM visits_1_week_sketches GROUP BY 1",
        f"{weeks}, count(*) FROM {truth} GROUP BY 1",
    )
    steps = series(f"2024-02-25 {zone}", f"2024-04-28 {zone}", "week", "NULL")
    assert_same(db, f"SELECT bucket, estimate FROM {steps}", f"{weeks} FROM {truth} GROUP BY 1")


@pytest.mark.parametrize(("zone", "levels"), [("America/New_York", "{1 day,1 week}"), ("UTC", "{1 week,2 weeks}")])
def test_a_rollups_weeks_start_on_its_day(db, zone, levels):
    create_events(db)
    fill(db)
    create_rollup(db, week_start="Sunday", time_zone=zone, levels=levels)
    check_weeks(db, zone)
    refresh(db)
    add(db, f"2024-03-10 00:30 {zone}")
    check_weeks(db, zone)
    check_series(db, "week", zone, "monday")
    purge(db, f"2024-03-17 {zone}")
    for table in ["events", "truth"]:
        add(db, f"2024-03-03 00:30 {zone}", table=table)
    check_weeks(db, zone, "truth")
    refresh(db)
    certify = "SELECT sketch.certify('visits', 'user_id', %s, %s, level => '1 week')"
    db.run(certify, [f"2024-03-24 {zone}", f"2024-03-31 {zone}"])
    db.fails("22023", certify, [f"2024-03-25 {zone}", f"2024-04-01 {zone}"], says=f"'2024-03-24 00:00:00 {zone}'")
    assert set(db.column("SELECT verdict FROM sketch.reconcile('visits', NULL)")) == {"ok", "no_source"}

    empty = restore(dump(db, "--schema-only"), db.cluster.database(extension=False))
    fill(empty)
    for copy, truth in [(db, "truth"), (db.cluster.dump_and_restore(db), "truth"), (empty, "events")]:
        assert status(copy, "ARRAY[time_zone, week_start, problem]") == [zone, "sunday", None]
        refresh(copy)
        check_weeks(copy, zone, truth)


def test_retention_drops_whole_weeks(db):
    ready(db, week_start="saturday", levels="{1 day,1 week}", retention={"1 week": "20 days"})
    assert db.value("SELECT min(bucket)::date::text FROM sketch.buckets WHERE level = '1 week'") == "2024-03-30"
