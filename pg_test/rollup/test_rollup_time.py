"""Buckets, zones, the plan of a range, and series."""

import itertools
import random
from datetime import UTC, datetime, timedelta

import pytest
from psycopg.sql import quote

from rollup_support import (
    add,
    assert_same,
    check_before_and_after_refresh,
    check_range,
    create_events,
    create_rollup,
    fill,
    ready,
    refresh,
    total_events,
)

ODD_ZONES = [
    "America/New_York",
    "Europe/Berlin",
    "Asia/Kathmandu",
    "Australia/Lord_Howe",
    "America/Havana",
    "America/Sao_Paulo",
    "America/St_Johns",
    "Pacific/Apia",
]


@pytest.mark.parametrize("zone", ODD_ZONES)
def test_buckets_tile_time_and_nest(db, zone):
    """Through 2010 and 2011 these zones skip midnight, repeat it, shift by half an hour, and skip a whole day."""
    widths = ["15 minutes", "1 hour", "2 hours", "1 day", "1 month"]
    wrong = db.rows(
        """
        SELECT at::text, fine::text
        FROM generate_series(timestamptz '2010-02-01', '2012-01-10', '47 minutes') at,
             unnest(%(fine)s::interval[], %(coarse)s::interval[]) pairs(fine, coarse),
             LATERAL (SELECT sketch.bucket_start(at, coarse, %(zone)s), sketch.bucket_end(at, coarse, %(zone)s)) b(s, e)
        WHERE NOT (s <= at AND at < e
                   AND sketch.bucket_start(e, coarse, %(zone)s) = e AND sketch.bucket_end(s, coarse, %(zone)s) = e
                   AND sketch.bucket_start(e - interval '1 microsecond', coarse, %(zone)s) = s
                   AND sketch.bucket_start(s, fine, %(zone)s) = s) LIMIT 3
        """,
        {"zone": zone, "fine": widths[:-1], "coarse": widths[1:]},
    )
    assert wrong == []
    differing = """SELECT count(*) FROM generate_series(timestamp '2010-02-01', '2012-01-10', '25 minutes') t
                   WHERE sketch_store.instant(t, %(zone)s) <> t AT TIME ZONE %(zone)s"""
    assert db.value(differing, {"zone": zone}) == 0


def test_calendar_buckets_agree_with_date_trunc_over_the_centuries(db):
    assert not db.rows("""
        SELECT at::text, unit FROM generate_series(timestamptz '0200-01-01 BC', '2500-01-01', '97 days 5 hours') at,
             (VALUES ('week', '1 week'), ('month', '1 month'), ('quarter', '3 months'), ('year', '1 year'))
                 v(unit, width)
        WHERE sketch.bucket_start(at, width::interval, 'UTC') <> date_trunc(unit, at, 'UTC')
    """)


@pytest.mark.parametrize("zone", ["America/New_York", "Asia/Kolkata"])
def test_the_zone_of_the_connection_changes_nothing(db, zone):
    db.run("SET TimeZone = 'Pacific/Chatham'; SET DateStyle = 'SQL, DMY'; SET IntervalStyle = sql_standard")
    ready(db, time_zone=zone.lower())
    db.run("SET TimeZone = 'Asia/Kolkata'")
    add(db, "2024-03-10 07:30+00")
    check_before_and_after_refresh(db, zone=zone)
    check_range(db, "2024-03-03 10:17+00", "2024-04-09 10:17+00")


@pytest.mark.parametrize("zone", ["Europe/Berlin", "CET"])
def test_days_have_23_and_25_hours(db, zone):
    create_events(db)
    fill(db, 24 * 300, every="1 hour")
    create_rollup(db, time_zone=zone, dimensions="{}")
    refresh(db)
    odd = "SELECT bucket::text, events FROM visits_1_day WHERE events IN (23, 25) AND bucket > '2024-03-02' ORDER BY 1"
    assert db.rows(odd) == [("2024-03-30 23:00:00+00", 23), ("2024-10-26 22:00:00+00", 25)]


@pytest.mark.parametrize(("type", "units"), [("timestamp", ["hour", "day", "month"]), ("date", ["day", "month"])])
def test_wall_clock_columns_are_read_in_the_zone_of_the_rollup(db, type, units):
    zone = "America/New_York"
    create_events(db)
    fill(db)
    db.run(f"""
        ALTER TABLE events ALTER at TYPE {type};
        CREATE VIEW truth AS SELECT at::timestamp AT TIME ZONE '{zone}' AS at, tenant, region, user_id, amount
            FROM events
    """)
    create_rollup(db, time_zone=zone, levels="{" + ",".join(f"1 {unit}" for unit in units) + "}")
    refresh(db)
    for at in ["2024-03-10 02:30", "2024-03-10 03:10", "2024-11-03 01:30", "infinity", "-infinity"]:
        add(db, at)
    check_range(db, "2024-03-10 07:20+00", "2024-11-03 06:40+00", "truth")
    check_before_and_after_refresh(db, truth="truth", units=units, zone=zone)
    db.run("SELECT sketch.expire('visits', '2024-03-20 04:00+00')")
    add(db, "2024-03-19 23:59")
    add(db, "2024-03-20 00:00")
    check_before_and_after_refresh(db, truth="truth", units=units, zone=zone)


def test_a_date_past_the_last_timestamp_fails_nothing(db):
    db.run("CREATE TABLE events (at date, user_id int)")
    db.run("SELECT sketch.create_rollup('visits', 'events', 'at', '{user_id}')")
    db.run("INSERT INTO events VALUES ('5000000-01-01', 1), ('2024-01-01', 2)")
    refresh(db)
    assert total_events(db) == 1


def test_the_plan_takes_the_coarsest_buckets_that_fit(db):
    ready(db, levels="{1 day,1 minute,60 minutes,1 hour}")
    plan = "SELECT level, to_char(starts, 'MM-DD HH24:MI:SS') FROM sketch.plan('visits', %s, '2024-04-09 10:17')"
    assert db.rows(plan, ["2024-03-03 10:16:30"]) == [
        ("source", "03-03 10:16:30"),
        ("1 minute", "03-03 10:17:00"),
        ("1 hour", "03-03 11:00:00"),
        ("1 day", "03-04 00:00:00"),
        ("1 hour", "04-09 00:00:00"),
        ("1 minute", "04-09 10:00:00"),
    ]


def test_random_ranges_are_covered_with_no_gap_and_no_overlap(db):
    ready(db, levels="{10 seconds,1 hour,1 day,1 week,1 month}", time_zone="Europe/Berlin")
    add(db, "2024-03-17 03:00")
    rng = random.Random(1)
    for _ in range(25):
        seconds = sorted(rng.sample(range(0, 70 * 86400, rng.choice([1, 3600, 86400])), 2))
        starts, ends = (datetime(2024, 2, 25, tzinfo=UTC) + timedelta(seconds=n) for n in seconds)
        pieces = db.rows("SELECT starts, ends FROM sketch.plan('visits', %s, %s)", [starts, ends])
        assert (pieces[0][0], pieces[-1][1]) == (starts, ends)
        assert all(before[1] == after[0] for before, after in itertools.pairwise(pieces))
        check_range(db, starts, ends)


@pytest.mark.parametrize(
    ("step", "lookback"),
    [
        ("1 day", None),
        ("1 week", None),
        ("1 month", None),
        ("1 day", "30 days"),
        ("1 day", "1 month"),
        ("1 week", "30 days"),
        ("1 month", "7 days"),
        ("1 month", "2 months"),
        ("1 day", "6 hours"),
    ],
)
def test_series_is_exact_at_any_step_and_lookback(db, step, lookback):
    zone, starts, ends = "America/New_York", "2024-03-05 10:17", "2024-05-03 12:00"
    ready(db, time_zone=zone).run(f"SET TimeZone = '{zone}'")
    add(db, "2024-03-17 03:00")
    first = f"bucket + '{step}' - interval '{lookback}'" if lookback else f"greatest(bucket, '{starts}')"
    assert_same(
        db,
        f"""SELECT * FROM sketch.series('visits', 'user_id', '{starts}', '{ends}', '{step}',
                                        {quote(lookback)}, '{{region}}',
                                        '{{"tenant": [1, null]}}')""",
        f"""SELECT bucket, jsonb_build_object('region', r), (
                SELECT count(DISTINCT user_id) FROM events
                WHERE at >= {first} AND at < least(bucket + '{step}', '{ends}')
                  AND region IS NOT DISTINCT FROM r AND coalesce(tenant, 1) = 1)
            FROM generate_series(date_trunc('{step[2:]}', timestamptz '{starts}'), '{ends}', '{step}') bucket,
                 unnest('{{eu,us,NULL}}'::text[]) r""",
    )


def test_series_slides_its_lookback_with_the_moving_aggregate(db):
    # PostgreSQL looks the inverse function up only for a window that it will slide.
    ready(db).run("UPDATE pg_proc SET prosrc = 'absent' WHERE proname = 'hll_window_pop'")
    series = "SELECT sketch.series('visits', 'user_id', '2024-04-01', '2024-04-05', lookback => '30 days')"
    db.fails("42883", series, says='"absent"')


def test_series_shows_quiet_steps_as_zero(db):
    ready(db)
    series = "SELECT dimensions, estimate FROM sketch.series('visits', 'user_id', %s, %s, '1 hour', '2 hours')"
    assert db.rows(series, ["2024-02-29 23:00", "2024-03-01 02:00"]) == [({}, 0), ({}, 1), ({}, 3)]
    assert db.rows(series, ["2024-03-01 00:30", "2024-03-01 00:30"]) == []
