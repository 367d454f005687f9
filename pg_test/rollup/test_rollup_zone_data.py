"""Updates of the time zone data, on a server that reads its zones from a directory of the test's own."""

import re
import shutil
import struct
import tempfile
from datetime import UTC, datetime
from pathlib import Path

import pytest

from checks_support import problems
from harness import Installation
from rollup_support import (
    add,
    assert_same,
    check_level,
    check_range,
    create_rollup,
    fill,
    refresh,
    status,
    total_events,
)
from totals_support import check_against_levels, crowd

ZONE = "Test/Town"
HOUR = 3600
# The offset from each date on, after three hours at first.
UPDATES = {
    "later midnight": {"2024-03-09 21:00": 2 * HOUR},
    "earlier midnight": {"2024-03-09 21:00": 4 * HOUR},
    "half an hour": {"2024-03-05 10:00": 3.5 * HOUR},
    "for a while": {"2024-03-05 23:00": 2 * HOUR, "2024-03-12 23:00": 3 * HOUR},
}


@pytest.fixture(scope="module")
def server():
    installation = Installation()
    # The path is written over a longer one.
    zones = Path(tempfile.mkdtemp(dir="/tmp"))
    zones.chmod(0o755)
    share = Path(installation.run("pg_config", "--sharedir").strip())
    program = installation.bin / "postgres"
    if (share / "timezone").exists():
        shutil.copytree(share / "timezone", zones, dirs_exist_ok=True)
        (share / "timezone").unlink()
        (share / "timezone").symlink_to(zones)
    else:
        code = program.read_bytes()
        (path,) = set(re.findall(rb"(?<=\0)/[ -~]*/zoneinfo(?=\0)", code))
        shutil.copytree(path.decode(), zones, dirs_exist_ok=True, ignore=shutil.ignore_patterns("posix", "right"))
        program.unlink()
        program.write_bytes(code.replace(path + b"\0", bytes(zones).ljust(len(path), b"/") + b"\0"))
        program.chmod(0o755)
    (zones / ZONE).parent.mkdir()
    yield installation.cluster(), zones / ZONE
    installation.remove()
    shutil.rmtree(zones)


@pytest.fixture
def update(server):
    """Writes the zone's file, and gives a connection that has yet to read it."""
    cluster, file = server
    first = cluster.database()

    def write(offsets):
        moments = [int(datetime.fromisoformat(start).replace(tzinfo=UTC).timestamp()) for start in offsets]
        file.write_bytes(
            struct.pack(">4s16x6i", b"TZif", 0, 0, 0, len(moments), len(moments) + 1, 4)
            + struct.pack(f">{len(moments)}i", *moments)
            + bytes(range(1, len(moments) + 1))
            + b"".join(struct.pack(">iBB", int(offset), 0, 0) for offset in [3 * HOUR, *offsets.values()])
            + b"TWN\0"
        )
        file.chmod(0o644)
        return first.connect()

    yield write
    first.close()


def build(update, horizon=None, time_type="timestamptz", **options):
    db = update({})
    db.run(f"""CREATE TABLE events (at {time_type}, tenant int, region text, user_id bigint, amount numeric);
               CREATE INDEX ON events (at)""")
    fill(db, rows=1200, every="57 minutes")
    create_rollup(db, time_zone=ZONE, **options)
    refresh(db)
    if horizon:
        db.run("SELECT sketch.expire('visits', %s)", [f"{horizon} {ZONE}"])
    db.run("CREATE TABLE history AS TABLE events")
    return db


def check_days(db, truth="events"):
    check_range(db, "-infinity", "infinity", truth)
    for unit in ["day", "week", "month"]:
        check_level(db, unit, truth, ZONE)


def assert_sound(db, events):
    """Every level has every event, in buckets that start where the zone says."""
    refresh(db)
    assert status(db, "pending_buckets") == 0 and problems(db) == []
    for unit in ["day", "week", "month"]:
        assert db.value(f"SELECT sum(events) FROM visits_1_{unit}") == events == total_events(db)
    assert (
        db.column(f"""SELECT bucket FROM sketch.buckets WHERE (bucket, ends) <> (
        sketch.bucket_start(bucket, level::interval, '{ZONE}'), sketch.bucket_end(bucket, level::interval, '{ZONE}'))
        AND events > 0""")
        == []
    )


@pytest.mark.parametrize("change", UPDATES)
def test_ahead_of_the_horizon_reads_follow_the_zone_and_so_does_a_refresh(update, change):
    older = build(update, horizon="2024-03-03")
    db = update(UPDATES[change])
    for session in [db, older, db]:
        check_days(db)
        check_days(older)
        refresh(session, batch_rows=400)
    assert_sound(db, 1200)
    assert db.rows("TABLE sketch.corrections") == []
    assert "source" not in db.column("SELECT level FROM sketch.plan('visits', '-infinity', 'infinity')")


def test_the_start_of_a_key_follows_too(update):
    build(update, "2024-03-03", keyed=True, levels="{1 day,1 month}").run("SELECT sketch.rotate_key('visits')")
    db = update(UPDATES["later midnight"])
    refresh(db)
    assert status(db, f"keyed_since = '2024-04-01 {ZONE}'")
    assert_same(
        db,
        "SELECT bucket, hll_estimate_agg(user_id) FROM visits_1_day_sketches GROUP BY 1",
        f"SELECT date_trunc('day', at, '{ZONE}'), count(DISTINCT user_id) FROM events GROUP BY 1",
    )


def test_what_a_level_keeps_follows_too(update):
    build(update, levels="{1 day,1 month}", retention={"1 day": "20 days"})
    db = update(UPDATES["later midnight"])
    days = f"SELECT date_trunc('day', at, '{ZONE}') AS day, count(*) FROM events GROUP BY 1"
    for _ in range(2):
        assert_same(db, "SELECT bucket, sum(events) FROM visits_1_day GROUP BY 1", days)
        refresh(db)
    stored = "SELECT bucket, sum(m0) FROM sketch_store.rollup_1_level_1 GROUP BY 1"
    assert_same(db, stored, f"SELECT * FROM ({days}) days WHERE day > '2024-03-27 12:00'")
    assert db.value("SELECT sum(events) FROM visits_1_month") == 1200


def test_a_connection_with_the_old_data_writes_a_wall_clock_time(update):
    older = build(update, time_type="timestamp")
    db = update(UPDATES["later midnight"])
    refresh(db)
    add(older, "2024-03-25 00:30")
    db.run(f"CREATE VIEW timed AS SELECT at AT TIME ZONE '{ZONE}' AS at, tenant, region, user_id, amount FROM events")
    for _ in range(2):
        check_level(db, "hour", "timed", ZONE)
        check_days(db, "timed")
        refresh(db)


@pytest.mark.parametrize("change", [{"2037-03-01": 2 * HOUR}, {"1950-01-01": 2 * HOUR, "1960-01-01": 3 * HOUR}])
def test_a_change_to_times_without_rows_goes_unnoticed(update, change):
    versions = build(update, horizon="2024-03-20").rows("SELECT * FROM sketch.buckets ORDER BY 2, 3")
    db = update(change)
    check_days(db)
    assert_sound(db, 1200)
    assert db.rows("SELECT * FROM sketch.buckets ORDER BY 2, 3") == versions


def unsettled(update, change, **options):
    """Expired rows are deleted, the zone changes, and then all that could lose a count is run."""
    build(update, "2024-03-20", **options).run(f"DELETE FROM events WHERE at < '2024-03-19 {ZONE}'")
    db = update(UPDATES[change])
    for table in ["events", "history"]:
        for at in ["2024-03-11 12:00", "2024-03-20 12:00", "2024-04-11 12:00"]:
            add(db, at, user_id=1, table=table)
    refresh(db)
    assert problems(db) == []
    db.run("CALL sketch.repair('visits')")
    says = f"the rules of time zone {ZONE} changed"
    for reaching in ["* FROM visits_1_day", "* FROM visits_between()", "sketch.expire('visits', '2024-04-01')"]:
        db.fails("55000", f"SELECT {reaching}", says=says)
    assert db.value("SELECT sum(events) FROM visits_between('2024-03-20 06:00', 'infinity')") == db.value(
        "SELECT count(*) FROM events WHERE at >= %s",
        [
            "2024-03-20 06:00"
            if "time_type" not in options
            else db.value(f"SELECT '2024-03-20 06:00Z' AT TIME ZONE '{ZONE}'")
        ],
    )
    return db


@pytest.mark.parametrize("change", ["later midnight", "for a while"])
def test_the_old_data_settles_it(update, change):
    unsettled(update, change)
    db = update({})
    check_days(db, "history")
    assert_sound(db, 1203)
    check_days(db, "history")


@pytest.mark.parametrize("change", ["later midnight", "earlier midnight", "for a while"])
def test_accepted_days_are_exact_where_their_hours_are_kept(update, change):
    db = unsettled(update, change)
    assert ZONE in db.value("SELECT sketch.accept_history('visits')")
    check_days(db, "history")
    assert_sound(db, 1203)
    check_days(db, "history")


@pytest.mark.parametrize("change", UPDATES)
@pytest.mark.parametrize(
    "options", [{"levels": "{1 day,1 week,1 month}"}, {"retention": {"1 hour": "35 days"}}], ids=["days", "some hours"]
)
def test_other_accepted_buckets_keep_their_dates(update, change, options):
    db = unsettled(update, change, **options)
    db.run("SELECT sketch.accept_history('visits')")
    assert total_events(db) == 1203
    assert_sound(db, 1203)
    first = "SELECT (at AT TIME ZONE 'UTC' + '3 hours')::date, count(*) FROM history"
    assert_same(
        db,
        f"""SELECT (bucket AT TIME ZONE '{ZONE}')::date, sum(events) FROM visits_1_day WHERE bucket < '2024-03-18'
            GROUP BY 1""",
        f"{first} WHERE at < '2024-03-18 21:00' GROUP BY 1",
    )
    check_level(db, "day", zone=ZONE, since="2024-03-21")


@pytest.mark.parametrize("change", UPDATES)
def test_rows_timed_by_the_wall_clock_are_exact_once_accepted(update, change):
    db = unsettled(update, change, time_type="timestamp")
    db.run(f"""SELECT sketch.accept_history('visits');
               ALTER TABLE history ALTER at TYPE timestamptz USING at AT TIME ZONE '{ZONE}'""")
    check_days(db, "history")
    assert_sound(db, 1203)
    check_days(db, "history")


@pytest.mark.parametrize("change", UPDATES)
def test_a_complete_source_settles_it_exactly(update, change):
    build(update, "2024-03-20", levels="{1 day,1 week,1 month}")
    db = update(UPDATES[change])
    db.fails("55000", f"SELECT sketch.rebuild('visits', '2024-03-11 {ZONE}', 'infinity', true)", says=ZONE)
    db.run("SELECT sketch.rebuild('visits', source_is_complete => true)")
    check_days(db)
    assert_sound(db, 1200)


@pytest.mark.parametrize("change", UPDATES)
@pytest.mark.parametrize("retention", [{}, {"1 hour": "1 day"}])
def test_totals_move_with_their_buckets(update, change, retention):
    db = update({})
    db.run("CREATE TABLE events (at timestamptz, tenant int, region text, user_id bigint, amount numeric)")
    crowd(db, "2024-03-04 00:00+00", hours=300, tenants=11)
    create_rollup(db, time_zone=ZONE, levels="{1 hour,1 day}", retention=retention)
    db.run(f"SELECT sketch.expire('visits', '2024-03-11 {ZONE}')")
    refresh(db)
    db = update(UPDATES[change])
    assert db.value("SELECT sketch.accept_history('visits')")
    refresh(db)
    check_against_levels(db)
