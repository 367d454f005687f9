"""A time column that is an integer."""

import pytest

from dump_support import dump, restore
from rollup_support import check, check_before_and_after_refresh, create_events, create_rollup, fill, refresh, status

PER_SECOND = {"seconds": 1, "milliseconds": 1000, "microseconds": 1_000_000}
MARCH, APRIL, DAY = 1_709_251_200, 1_711_929_600, 86_400


def counted(db, unit="milliseconds", type="bigint", **options):
    """The source is `raw`, and the view `events` shows its rows with a timestamptz."""
    create_events(db)
    fill(db)
    scale = PER_SECOND[unit]
    db.run(f"""
        CREATE TABLE raw ("Stamp" {type}, tenant int, region text, user_id bigint, amount numeric, note text)
            PARTITION BY RANGE ("Stamp");
        CREATE INDEX ON raw ("Stamp");
        CREATE TABLE march PARTITION OF raw FOR VALUES FROM ({MARCH * scale}) TO ({APRIL * scale});
        CREATE TABLE april PARTITION OF raw FOR VALUES FROM ({APRIL * scale}) TO ({(APRIL + 30 * DAY) * scale});
        CREATE TABLE other PARTITION OF raw DEFAULT;
        INSERT INTO raw SELECT extract(epoch FROM at) * {scale}, tenant, region, user_id, amount FROM events;
        DROP TABLE events;
        CREATE VIEW events AS SELECT timestamptz 'epoch' + "Stamp" * interval '1 {unit}' AS at, * FROM raw
        WHERE "Stamp" / {scale} BETWEEN -1e10 AND 1e10
    """)
    create_rollup(db, source="raw", time_column="Stamp", time_unit=unit, **options)
    return db


def put(db, stamp, note=None):
    db.run("INSERT INTO raw VALUES (%s, 1, 'eu', 5000 + abs(%s::bigint %% 97), 1, %s)", [stamp, stamp, note])


@pytest.mark.parametrize(
    ("unit", "type", "zone"),
    [("seconds", "integer", "America/New_York"), ("milliseconds", "stamp", "UTC"), ("microseconds", "bigint", "UTC")],
)
def test_an_integer_counts_as_its_moment(db, unit, type, zone):
    db.run("CREATE DOMAIN stamp AS bigint")
    check_before_and_after_refresh(counted(db, unit, type, time_zone=zone), zone=zone, units=["day"])
    for stamp in [None, -1, 0, APRIL * PER_SECOND[unit] - 1, APRIL * PER_SECOND[unit]]:
        put(db, stamp)
    db.run("""UPDATE raw SET "Stamp" = "Stamp" + 90000 WHERE user_id = 7; DELETE FROM raw WHERE user_id = 8""")
    check_before_and_after_refresh(db, zone=zone)
    assert set(db.column("SELECT verdict FROM sketch.reconcile('visits', 20)")) == {"ok"}


@pytest.mark.parametrize("unit", PER_SECOND)
def test_values_that_are_no_moment_fail_nothing(db, unit):
    counted(db, unit).run("SELECT sketch.expire('visits', '2024-03-10')")
    first = -210_866_803_200 * PER_SECOND[unit]
    last = min(9_224_318_016_000 * PER_SECOND[unit], 2**63) - 1
    for stamp in {-(2**63), first - 1, first, last, min(last + 1, 2**63 - 1), 2**63 - 1}:
        put(db, stamp)
    for _ in range(2):
        assert db.value("SELECT sum(events) FROM visits_between()") == 2002
        assert db.value("SELECT sum(events) FROM visits_1_day") == 2002
        refresh(db)
    assert status(db, "problem") is None


def test_reads_and_refreshes_use_the_index_and_the_partitions(db):
    refresh(counted(db))
    db.run("INSERT INTO raw SELECT raw.* FROM raw, generate_series(1, 10); ANALYZE raw")
    refresh(db)
    db.run("BEGIN")
    reads = "SELECT relname, seq_tup_read + idx_tup_fetch FROM pg_stat_xact_user_tables WHERE schemaname = 'public'"
    before = dict(db.rows(reads))
    put(db, (APRIL + DAY) * 1000)
    db.run("SELECT sketch.count_distinct('visits', 'user_id', '2024-04-01 10:17', '2024-04-09 10:17')")
    refresh(db)
    read = {name: rows - before[name] for name, rows in db.rows(reads) if rows is not None}
    assert read["march"] < 10 and 0 < read["april"] < 500, read


def test_history_outlives_its_rows(db):
    refresh(counted(db))
    db.run("SELECT sketch.erase('visits', 'user_id', 7::bigint)")
    db.fails("2BP01", "DROP TABLE march", says="counts its rows")
    db.run("SELECT sketch.expire('visits', '2024-04-01')")
    put(db, (MARCH + DAY) * 1000 - 1)
    db.fails("55000", """UPDATE raw SET "Stamp" = "Stamp" + 86400000""", says="behind the horizon")
    db.run("SELECT sketch.rebuild('visits', '2024-03-04', '2024-03-11', source_is_complete => true)")
    db.run("CREATE TABLE truth AS TABLE events")
    db.run("WITH moved AS (DELETE FROM march WHERE tenant = 1 RETURNING *) INSERT INTO raw TABLE moved")
    db.run("DROP TABLE march")
    check(db, truth="truth", units=["day"])
    check_before_and_after_refresh(db.cluster.dump_and_restore(db), truth="truth", units=["day"])

    empty = restore(dump(db, "--schema-only"), db.cluster.database(extension=False))
    assert status(empty, "ARRAY[time_unit, week_start]") == ["milliseconds", "monday"]
    refresh(empty)
    put(empty, APRIL * 1000)
    check_before_and_after_refresh(empty, units=["day"])


@pytest.mark.parametrize("stamp", [MARCH + DAY, APRIL + DAY])
def test_a_bad_row_is_listed_and_can_be_mended(db, stamp):
    counted(db, "seconds", predicate="coalesce(note::int, 0) = 0").run("SELECT sketch.expire('visits', '2024-03-10')")
    put(db, stamp, "lots")
    refresh(db)
    assert db.column("SELECT extract(epoch FROM time) FROM sketch.rejects") == [stamp]
    db.fails("22000", "SELECT sketch.count_distinct('visits', 'user_id')", says="sketch.rejects")
    db.run("UPDATE raw SET note = NULL WHERE note = 'lots'")
    check_before_and_after_refresh(db, units=["day"])


def test_the_unit_must_suit_the_column(db):
    create_events(db)
    create = "SELECT sketch.create_rollup(%s, 'events', %s, '{region}', time_unit => %s)"
    db.fails("42804", create, ["a", "user_id", None], says="needs a time_unit")
    db.fails("42804", create, ["a", "at", "seconds"], says="time_unit is for integers")
    db.fails("42804", create, ["a", "amount", "seconds"], says="numeric")
    for unit in ["nanoseconds", "m", "minutes", ""]:
        db.fails("22023", create, ["a", "user_id", unit], says="milliseconds")
    spellings = {"seconds": "s Sec SECOND", "milliseconds": "ms millis Millisecond", "microseconds": "us micros usec"}
    for unit, given in spellings.items():
        for spelling in given.split():
            name = db.value(create, [f"in_{spelling}", "user_id", spelling])
            assert db.value("SELECT time_unit FROM sketch.rollups WHERE name = %s", [name]) == unit
