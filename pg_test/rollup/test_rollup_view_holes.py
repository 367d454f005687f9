"""Buckets that retention or an erasure has dropped: a view fills them or refuses, and `snap` steps around them."""

import pytest

from rollup_support import add, create_events, create_rollup, fill, refresh
from view_support import assert_same_rows, check_query, create_exact, new_reader, on_exact, shared_database

HORIZON = "2024-03-20 00:00:00+00"
SHORT_HOURS = {"1 hour": "2 days"}


def build(db, retention, horizon=None):
    """Rows from 1 March to 21 April. Each is of another user, so that a count tells which range it is of."""
    create_events(db)
    fill(db)
    db.run("UPDATE events SET user_id = extract(epoch FROM at) / 60")
    create_rollup(db, levels="{1 hour,1 day}", retention=retention)
    refresh(db)
    db.run("CREATE TABLE history AS TABLE events")
    if horizon:
        db.run(f"SELECT sketch.expire('visits', '{horizon}')")
        db.run(f"DELETE FROM events WHERE at < '{horizon}'")
    return db


def check_view(session, view, condition="true"):
    for select in ["* FROM {}", "* FROM {}_sketches", "sum(events) FROM {}", "min(bucket), max(bucket) FROM {}"]:
        check_query(session, f"SELECT {select.format(view)} WHERE {condition}")


@pytest.mark.parametrize(
    "retention, horizon",
    [(SHORT_HOURS, None), ({"1 hour": "2 days", "1 day": "9 days"}, None), ({"1 day": "9 days"}, HORIZON)],
    ids=["hours from the source", "both from the source", "days from hours"],
)
@pytest.mark.parametrize("is_refreshed", [False, True])
def test_dropped_buckets_are_filled(db, retention, horizon, is_refreshed):
    build(db, retention, horizon)
    for table in ["events", "history"]:
        add(db, "2024-03-05 10:30", table=table)
        db.run(f"DELETE FROM {table} WHERE tenant = 2 AND at::date = '2024-03-25'")
    if is_refreshed:
        refresh(db)
    create_exact(db, rows="history")
    for view in ["visits_1_hour", "visits_1_day"]:
        for condition in ["true", "tenant = 1 AND bucket::date = '2024-03-05'"]:
            check_view(db, view, condition)


def test_dropped_buckets_are_filled_for_a_confined_reader(db):
    reader = new_reader(build(db, SHORT_HOURS), "reader", """filter => '{"tenant": 1}'""")
    create_exact(db, visible="tenant = 1")
    check_view(reader, "visits_1_hour")


@pytest.fixture(scope="module")
def expired(cluster):
    """Only days are left behind the horizon. Most hours ahead of it must come from the source."""
    with shared_database(cluster) as db:
        create_exact(build(db, SHORT_HOURS, HORIZON), rows="history")
        yield db


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT * FROM visits_1_hour",
        "SELECT sum(events) FROM visits_1_hour",
        "SELECT hll_estimate_agg(user_id) FROM visits_1_hour_sketches WHERE tenant = 1",
        "SELECT count(*) FROM visits_1_hour WHERE bucket >= '2024-03-19 23:00'",
        "SELECT * FROM visits_1_hour WHERE bucket::date = '2024-03-05'",
        "SELECT * FROM visits_1_hour WHERE bucket >= '2024-04-01' OR tenant = 1",
        "SELECT * FROM visits_1_hour WHERE extract(hour FROM bucket) = 5",
        f"SELECT * FROM visits_1_hour WHERE bucket AT TIME ZONE 'Asia/Tokyo' >= '{HORIZON[:10]}'",
        "SELECT min(bucket) FROM visits_1_hour",
        "SELECT max(bucket) FROM visits_1_hour WHERE bucket < '2024-03-10'",
        "SELECT * FROM visits_1_hour ORDER BY bucket LIMIT 1",
        "SELECT * FROM visits_1_hour ORDER BY bucket DESC LIMIT 1900",
        "SELECT * FROM visits_1_hour ORDER BY events DESC LIMIT 1",
    ],
)
def test_a_query_that_reaches_a_hole_names_where_the_view_is_whole(expired, sql):
    assert HORIZON in expired.fails("55000", sql).splitlines()[0]


def test_a_confined_reader_is_told_of_a_hole(expired):
    reader = new_reader(expired, "told", """filter => '{"tenant": 1}'""")
    reader.fails("55000", "SELECT sum(events) FROM visits_1_hour", says=HORIZON)
    sql = f"SELECT * FROM visits_1_hour WHERE bucket::date >= '{HORIZON[:10]}'"
    assert_same_rows(reader.rows(sql), reader.rows(on_exact(f"{sql} AND tenant = 1")), sql)


@pytest.mark.parametrize(
    "condition",
    [
        f"bucket >= '{HORIZON}'",
        "bucket > '2024-03-19 23:00'",
        "bucket >= date '2024-03-20'",
        "bucket BETWEEN timestamp '2024-03-20' AND timestamp '2024-03-25'",
        "bucket::date >= '2024-03-20'",
        "bucket::date IN ('2024-03-20', '2024-04-20')",
        "bucket = '2024-03-20' OR bucket > '2024-04-10'",
        "NOT bucket < '2024-03-20'",
        "bucket AT TIME ZONE 'Asia/Tokyo' >= '2024-03-20 09:00'",
        "date_trunc('day', bucket) >= '2024-03-20'",
        "date_trunc('month', bucket) = '2024-04-01'",
        "bucket + interval '1 day' >= '2024-03-21'",
        "extract(epoch FROM bucket) >= 1710892800",
        "extract(year FROM bucket) = 2024 AND extract(month FROM bucket) = 4",
        "to_char(bucket, 'YYYY-MM-DD') = '2024-03-20'",
        "bucket >= (SELECT horizon FROM sketch.rollups)",
    ],
)
def test_a_bounded_query_works(expired, condition):
    check_view(expired, "visits_1_hour", condition)


def test_a_generic_plan_refuses_only_the_parameters_that_reach_a_hole(expired):
    session = expired.connect()
    sql = "SELECT sum(events) FROM visits_1_hour WHERE bucket >= $1::date"
    session.run(f"SET plan_cache_mode = force_generic_plan; PREPARE ours AS {sql}; PREPARE exact AS {on_exact(sql)}")
    for _ in range(2):
        assert session.value("EXECUTE ours('2024-03-20')") == session.value("EXECUTE exact('2024-03-20')")
        session.fails("55000", "EXECUTE ours('2024-03-19')", says=HORIZON)


def check_newest(db, view):
    check_query(db, f"SELECT max(bucket) FROM {view}")
    check_query(db, f"SELECT max(bucket) FROM {view} WHERE tenant = 1")
    for limit in [1, 200]:
        check_query(db, f"SELECT bucket FROM {view} ORDER BY bucket DESC LIMIT {limit}")
        check_query(db, f"SELECT * FROM {view} ORDER BY bucket DESC, tenant, region LIMIT {limit}")


def test_the_newest_rows_work(expired):
    check_newest(expired, "visits_1_hour")


def test_a_level_is_whole_from_its_oldest_bucket_if_the_horizon_is_later(db):
    create_exact(build(db, {"1 hour": "20 days"}, "2024-04-15"), rows="history")
    oldest = db.value("SELECT min(bucket)::text FROM sketch.buckets WHERE level = '1 hour'")
    assert "2024-03-31" < oldest < "2024-04-02"
    check_view(db, "visits_1_hour", f"bucket >= '{oldest}'")
    check_view(db, "visits_1_day")
    db.fails("55000", "SELECT sum(events) FROM visits_1_hour", says=oldest)


@pytest.fixture(scope="module")
def erased(cluster):
    """The hour from 10:00 on 5 March is gone, and so is that day."""
    with shared_database(cluster) as db:
        add(build(db, {}), "2024-03-05 10:30", user_id=7)
        db.run(f"SELECT sketch.expire('visits', '{HORIZON}')")
        assert db.value("SELECT buckets_dropped FROM sketch.erase('visits', 'user_id', 7, drop_expired => true)") == 2
        create_exact(db, rows="history")
        yield db


@pytest.mark.parametrize(
    "view, starts, ends",
    [("visits_1_hour", "2024-03-05 10:00", "2024-03-05 11:00"), ("visits_1_day", "2024-03-05", "2024-03-06 00:00")],
)
def test_an_erasure_leaves_a_hole(erased, view, starts, ends):
    for condition in [f"bucket >= '{ends}'", f"bucket < '{starts}'", "bucket::date IN ('2024-03-04', '2024-03-06')"]:
        check_view(erased, view, condition)
    check_newest(erased, view)
    for condition in ["true", "tenant = 2", f"bucket = '{starts}'", "bucket::date <= '2024-03-05'"]:
        erased.fails("55000", f"SELECT sum(events) FROM {view} WHERE {condition}", says=f"{ends}:00+00")


def calls(starts, ends, snap="true"):
    times = f"'{starts}', '{ends}', snap => {snap}"
    return [
        f"SELECT * FROM visits_between({times})",
        f"SELECT sketch.count_distinct('visits', 'user_id', {times})",
        f"""SELECT sketch.count_distinct('visits', 'user_id', {times}, filter => '{{"tenant": 1}}')""",
        f"SELECT bucket, estimate FROM sketch.series('visits', 'user_id', {times})",
    ]


def check_snap(db, asked, answered):
    rows = "history WHERE at >= '{}' AND at < '{}'".format(*answered)
    users = "hll_estimate(hll_add_agg(user_id, 14))"
    exact = [
        "SELECT * FROM exact.visits_between('{}', '{}')".format(*answered),
        f"SELECT {users} FROM {rows}",
        f"SELECT {users} FROM {rows} AND tenant = 1",
        f"SELECT date_trunc('day', at), {users} FROM {rows} GROUP BY 1",
    ]
    for sql, truth in zip(calls(*asked), exact, strict=True):
        assert_same_rows(db.rows(sql), db.rows(truth), sql)
    if asked != answered:
        for sql in calls(*asked, snap="false"):
            db.fails("55000", sql)


@pytest.mark.parametrize(
    "asked, answered",
    [
        (("2024-03-03 22:17", "2024-04-09 10:17"), ("2024-03-03", "2024-04-09 10:17")),
        (("2024-03-03", "2024-03-09 02:17"), ("2024-03-03", "2024-03-10")),
        (("2024-03-03 10:00", "2024-03-09 10:00"), ("2024-03-03", "2024-03-10")),
        (("2024-03-03 10:17", "2024-03-03 10:18"), ("2024-03-03", "2024-03-04")),
        (("2024-03-19 23:59", "2024-03-20 10:17"), ("2024-03-19", "2024-03-20 10:17")),
    ],
)
def test_snap_widens_a_range_to_the_days_that_are_kept(expired, asked, answered):
    check_snap(expired, asked, answered)


@pytest.mark.parametrize(
    "asked",
    [("2024-03-03", "2024-03-09"), ("2024-03-03", "2024-04-09 10:17"), ("2024-03-20 10:17", "2024-04-09 10:17")],
)
def test_snap_leaves_a_range_that_can_be_answered(expired, asked):
    check_snap(expired, asked, asked)


def test_snap_widens_only_to_hours_where_they_are_kept(erased):
    check_snap(erased, ("2024-03-07 10:47", "2024-03-09 10:17"), ("2024-03-07 10:00", "2024-03-09 11:00"))
    check_snap(erased, ("2024-03-05 11:47", "2024-04-09 10:17"), ("2024-03-05 11:00", "2024-04-09 10:17"))


def test_snap_keeps_an_open_end_and_serves_a_lookback(expired):
    total = "SELECT sum(events) FROM visits_between('{}', '{}', snap => true)"
    exact = "SELECT count(*) FILTER (WHERE at >= '2024-03-03'), count(*) FILTER (WHERE at < '2024-03-04') FROM history"
    ours = [total.format(*times) for times in [("2024-03-03 10:17", "infinity"), ("-infinity", "2024-03-03 1:00")]]
    assert tuple(map(expired.value, ours)) == expired.row(exact)
    series = "SELECT * FROM sketch.series('visits', 'user_id', '2024-03-05', {}, lookback => '3 days')"
    assert expired.rows(series.format("'2024-03-09 10:17', snap => true")) == expired.rows(
        series.format("'2024-03-10'")
    )


def test_snap_cannot_step_over_a_hole(erased):
    for asked in [("2024-03-01", "2024-03-09"), ("2024-03-05 10:47", "2024-03-09"), ("2024-03-01", "2024-03-05 10:01")]:
        for sql in calls(*asked):
            erased.fails("55000", sql)


def test_snap_cannot_reach_behind_the_oldest_bucket(db):
    build(db, {"1 hour": "2 days", "1 day": "9 days"}, HORIZON)
    for sql in calls("2024-03-19 10:17", "2024-04-09"):
        db.fails("55000", sql)


def test_snap_cannot_make_hours_of_days(expired):
    expired.fails(
        "55000", "SELECT sketch.series('visits', 'user_id', '2024-03-05', '2024-04-01', '1 hour', snap => true)"
    )


def test_ranges_of_a_join_and_pages_by_key_keep_clear_of_a_hole(db):
    create_exact(build(db, SHORT_HOURS, HORIZON), rows="history")
    db.run("CREATE TABLE days AS SELECT date '2024-03-22' + 2 * n AS day FROM generate_series(0, 11) n; ANALYZE days")
    for rest in [
        "JOIN days ON bucket >= day AND bucket < day + 1",
        "JOIN days ON bucket::date = day",
        "WHERE (bucket, tenant) > ('2024-04-02 03:00', 0)",
    ]:
        check_query(db, f"SELECT * FROM visits_1_hour {rest}")
    db.fails("55000", "SELECT * FROM visits_1_hour JOIN days ON bucket < day")


def test_no_hole_lies_where_a_coarser_level_never_had_a_row(db):
    build(db, SHORT_HOURS, HORIZON)
    assert db.value("SELECT count(*) FROM visits_1_hour WHERE bucket < '2024-02-01'") == 0
    for table in ["events", "history"]:
        add(db, "2024-01-05 10:30", table=table)
    for _ in ["pending", "refreshed"]:
        db.fails("55000", "SELECT count(*) FROM visits_1_hour WHERE bucket < '2024-02-01'")
        refresh(db)
