"""min_columns and max_columns, against exact SQL."""

import pytest

from checks_support import DAYS, HOURS, is_healthy, name_of, new_role, problems
from dump_support import dump, restore
from rollup_support import assert_same, create_events, create_rollup, refresh, status
from totals_support import TOTALS, crowd

EXTREMES = "min(amount), min(note), max(amount)"
OURS = "min_amount, min_note, max_amount"


def make(db, hours=48, **options):
    create_events(db)
    crowd(db, hours=hours)
    db.run("UPDATE events SET amount = nullif(amount * user_id, 0), note = 'n' || nullif(user_id % 7, 0) * user_id")
    create_rollup(db, levels="{1 hour,1 day}", min_columns="{amount,note}", max_columns="{amount}", **options)
    return db


def check(db, truth="events", starts="2024-03-01 03:00+00"):
    for view, unit in [("visits_1_hour", "hour"), ("visits_1_day", "day"), ("visits_1_day_sketches", "day")]:
        bucket = f"date_trunc('{unit}', at, 'UTC')"
        assert_same(
            db,
            f"SELECT bucket, tenant, region, {OURS} FROM {view}",
            f"SELECT {bucket}, tenant, region, {EXTREMES} FROM {truth} GROUP BY 1, 2, 3",
        )
        assert_same(
            db,
            f"SELECT bucket, min(min_amount), min(min_note), max(max_amount) FROM {view} GROUP BY 1",
            f"SELECT {bucket}, {EXTREMES} FROM {truth} GROUP BY 1",
        )
        for aggregate in ["max", "sum"]:
            assert_same(
                db,
                f"SELECT {aggregate}(min_amount) FROM {view}",
                f"SELECT {aggregate}(min) FROM (SELECT min(amount) FROM {truth} GROUP BY {bucket}, tenant, region) g",
            )
    assert_same(
        db,
        f"SELECT tenant, region, {OURS} FROM visits_between('{starts}')",
        f"SELECT tenant, region, {EXTREMES} FROM {truth} WHERE at >= '{starts}' GROUP BY 1, 2",
    )


def test_extremes_follow_the_source_and_late_rows(db):
    make(db)
    assert status(db, "(min_columns, max_columns)::text") == '("{amount,note}",{amount})'
    check(db)
    refresh(db)
    check(db, starts="2024-03-01 03:00:10+00")
    db.run("DELETE FROM events WHERE amount > 5000; UPDATE events SET amount = -amount WHERE user_id = 38")
    check(db)
    db.run("SELECT sketch.expire('visits', '2024-03-02 00:00+00')")
    db.run(
        "INSERT INTO events VALUES ('2024-03-01 05:00+00', 1, 'eu', 1, -1e9, 'a'), ('2024-03-01', 2, 'us', 1, 1e9, '')"
    )
    db.run("CREATE TABLE history AS TABLE events; DELETE FROM events WHERE at < '2024-03-01 12:00+00'")
    for _ in range(2):
        check(db, "history")
        refresh(db)
    db.run("SELECT sketch.close('visits', '2024-04-01')")
    assert problems(db) == []
    restored = db.cluster.dump_and_restore(db)
    check(restored, "history")
    restored.close()
    empty = restore(dump(db, "--schema-only"), db.cluster.database(extension=False))
    crowd(empty, hours=2)
    refresh(empty)
    check(empty)
    empty.close()


def test_workers_agree_on_extremes(db):
    make(db).run("SET parallel_setup_cost = 0; SET parallel_tuple_cost = 0; SET min_parallel_table_scan_size = 0")
    ours = "SELECT sketch_store.min_of(amount), sketch_store.min_of(note), sketch_store.max_of(amount) FROM events"
    assert "Partial Aggregate" in db.plan(ours)
    assert db.row(ours) == db.row(f"SELECT {EXTREMES} FROM events")
    check(db)


def test_only_a_merge_reads_totals(db):
    refresh(make(db, hours=3, expressions={"note": "note::varchar"}))
    db.run(f"UPDATE {TOTALS} SET m3 = -1, m4 = '0', m5 = 1e9")
    merges = "SELECT min(min_amount), min(min_note), max(max_amount) FROM visits_1_day"
    assert db.row(merges) == (-1, "0", 10**9)
    assert db.value('SELECT min(min_note COLLATE "POSIX") FROM visits_1_day') != "0"
    assert db.value("SELECT min(max_amount) FROM visits_1_day") < 10**9
    db.run("SELECT sketch.close('visits', '2024-04-01')")
    assert {problem for *_, problem in problems(db)} == {"different totals of all tenants"}
    db.run("CALL sketch.repair('visits')")
    assert db.row(merges) == db.row(f"SELECT {EXTREMES} FROM events")


def test_an_overflow_keeps_the_extremes_of_its_tenant(db):
    refresh(make(db, hours=3, max_groups=2))
    db.run("SELECT sketch.close('visits', '2024-04-01')")
    assert status(db, "overflowing_buckets") > 0 and problems(db) == []
    check(db)
    db.run("SELECT sketch.expire('visits', '2024-04-01')")
    assert_same(
        db,
        "SELECT tenant, min(min_amount), min(min_note), max(max_amount) FROM visits_1_day GROUP BY 1",
        f"SELECT tenant, {EXTREMES} FROM events GROUP BY 1",
    )


TYPES = {
    'text COLLATE "und-x-icu"': ["a", "B", "c", "D"],
    "varchar(9)": ["a", "B", "c", "D"],
    "char(3)": ["a", "B", "c", "D"],
    "citext": ["a", "A", "B", "Z", "c"],
    "mood": ["sad", "calm", "glad"],
    "positive": ["3", "20", "100"],
    "float8": ["NaN", "-Infinity", "0.1"],
    "interval": ["1 day", "24 hours", "25 hours"],
    "cidr": ["10.0.0.0/8", "9.0.0.0/8"],
    "int[]": ["{1,2}", "{}", "{{1},{2}}", "{3}"],
    "timestamptz": ["infinity", "2024-01-01"],
}


def test_each_type_keeps_its_own_order(db, icu):
    db.run("""CREATE EXTENSION citext; CREATE TYPE mood AS ENUM ('sad', 'calm', 'glad');
              CREATE DOMAIN positive AS int CHECK (VALUE > 0)""")
    for number, (type_name, values) in enumerate(TYPES.items()):
        db.run(f"CREATE TABLE t{number} (at timestamptz, x {type_name})")
        for hour, value in enumerate([None, *values]):
            db.run(f"INSERT INTO t{number} VALUES ('2024-01-01 {hour}:00+00', %s)", [value])
        db.run(
            f"SELECT sketch.create_rollup('r{number}', 't{number}', 'at',"
            " min_columns => '{x}', max_columns => '{x}')"
        )
        for _ in range(2):
            for relation in [f"r{number}_1_day", f"r{number}_between()"]:
                assert_same(db, f"SELECT min_x, max_x FROM {relation}", f"SELECT min(x), max(x) FROM t{number}")
            assert_same(db, f"SELECT max(max_x) FROM r{number}_1_hour", f"SELECT max(x) FROM t{number}")
            db.run(f"SELECT sketch.close('r{number}', '2024-02-01')")
        assert problems(db, rollup=f"r{number}") == [], type_name
        if type_name != "positive":
            typed = "SELECT atttypid, attcollation FROM pg_attribute WHERE (attrelid, attname) = (%s::regclass, %s)"
            assert db.row(typed, [f"r{number}_1_day", "min_x"]) == db.row(typed, [f"t{number}", "x"])


@pytest.mark.parametrize("type_name", ["json", "json[]", "point", "boolean"])
def test_a_type_without_min_is_refused(db, type_name):
    db.run(f"CREATE TABLE e (at timestamptz, x {type_name})")
    db.fails("42804", "SELECT sketch.create_rollup('r', 'e', 'at', max_columns => '{x}')", says='maximum of column "x"')


def test_a_wrong_extreme_is_found_and_mended(db):
    make(db, hours=3).run("SELECT sketch.close('visits', '2024-04-01')")
    db.run(f"DELETE FROM {TOTALS}; UPDATE {DAYS} SET m4 = 'wrong' WHERE d1 = 1")
    assert problems(db) == [("1 day", "03-01 00", "different value")] and not is_healthy(db)
    db.run("CALL sketch.repair('visits')")
    check(db)
    db.run(f"DELETE FROM {TOTALS}; UPDATE {HOURS} SET m3 = NULL WHERE d1 = 1")
    found = problems(db)
    db.run("SELECT sketch.expire('visits', '2024-04-01')")
    assert problems(db) == found != [], "expiry takes away only the proof"
    db.run("SELECT sketch.rebuild('visits', source_is_complete => true)")
    assert is_healthy(db)
    check(db)


def test_an_update_behind_the_horizon_is_refused_or_listed(db):
    make(db, hours=3).run("SELECT sketch.expire('visits', '2024-03-02 00:00+00')")
    db.fails("55000", "UPDATE events SET note = 'a' WHERE tenant = 1")
    first = db.row(f"SELECT {EXTREMES} FROM events WHERE tenant = 1")
    db.run("SET session_replication_role = replica; UPDATE events SET note = 'a' WHERE tenant = 1")
    db.run("UPDATE events SET at = at + interval '2 days' WHERE tenant = 1")
    for _ in range(2):
        assert db.rows("""SELECT sum(events), min(min_amount), min(min_note), max(max_amount) FROM visits_1_day
                          WHERE tenant = 1 GROUP BY bucket ORDER BY bucket""") == [
            (0, *first),
            (9, first[0], "a", first[2]),
        ]
        assert db.value("SELECT sum(rows) FROM sketch.late_changes WHERE has_moved") == 9
        refresh(db)
    db.run("SELECT sketch.rebuild('visits', source_is_complete => true)")
    check(db)


def test_a_grant_shows_extremes_only_with_top_values(db):
    refresh(make(db, hours=3))
    db.run("INSERT INTO events VALUES ('2024-03-01', 99, 'eu', 1, -5, 'alone')")
    reader = new_role(db, "reader")
    grant = f"SELECT sketch.grant_reader('visits', '{name_of(reader)}', sketches => true, "
    merges = "SELECT min(min_amount), min(min_note), max(max_amount) FROM "
    relations = ["visits_1_day", "visits_1_day_sketches", "visits_between()"]
    db.run(grant + "top_values => false)")
    for relation in relations:
        assert reader.row(merges + relation) == (None, None, None)
        assert reader.rows(f"SELECT * FROM {relation} WHERE min_amount < 0 OR min_note = 'alone'") == []
    db.run(grant + "top_values => true, min_group_size => 2)")
    for relation in relations:
        assert reader.row(merges + relation) == db.row(
            f"SELECT {EXTREMES} FROM events WHERE tenant IS DISTINCT FROM 99"
        )


def test_erasure_takes_out_an_extreme_or_says_that_it_is_left(db):
    make(db, hours=3)
    secrets = "INSERT INTO events VALUES ('2024-03-01 01:00+00', 1, 'eu', 777, -5, 'ann@example.org')"
    erase = "SELECT rows_deleted, is_complete FROM sketch.erase('visits', %s, %s, drop_expired => %s)"
    db.run(secrets)
    refresh(db)
    assert db.row(erase, ["AMOUNT", "-5", False]) == (1, True)
    check(db)
    db.run(f"{secrets}; SELECT sketch.expire('visits', '2024-03-02 00:00+00')")
    assert db.row(erase, ["user_id", "777", False]) == (1, False)
    assert db.row(erase, ["note", "ann@example.org", False]) == (0, False)
    assert db.row(erase, ["user_id", "777", True]) == (0, True)
    for table in [HOURS, DAYS, TOTALS]:
        assert db.rows(f"SELECT m4 FROM {table} WHERE m4 ~ 'ann' OR m3 < 0") == []
