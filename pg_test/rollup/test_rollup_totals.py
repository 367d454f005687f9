"""Stored totals follow every change to the rows of their level."""

import pytest

from checks_support import flip_a_bit, name_of, new_role, problems
from dump_support import LEFTOVERS
from rollup_support import add, create_events, create_rollup, refresh, status
from totals_support import TOTALS, check_against_levels, check_totals, crowd, crowded


@pytest.mark.parametrize(
    ("dimensions", "tenants", "expected"),
    [
        ("{tenant,region}", 10, []),
        ("{tenant,region}", 11, [(None, 11), (None, 11), (None, 11)]),
        ("{tenant}", 31, []),
        ("{tenant}", 32, [(None, 96)]),
        ("{region,tenant}", 20, [(0, 60)]),
        ("{tenant,region,amount}", 20, [(0, 60)]),
    ],
)
def test_totals_are_kept_in_the_form_that_pays(db, dimensions, tenants, expected):
    create_events(db)
    crowd(db, hours=1, tenants=tenants)
    create_rollup(db, dimensions=dimensions, sum_columns="{}", levels="{1 hour}")
    refresh(db)
    assert db.rows(f"SELECT overflow, m0 FROM {TOTALS} WHERE d1 IS NULL") == expected
    assert problems(db) == []


def test_a_bucket_with_a_runaway_tenant_has_one_row(db):
    crowded(db, max_groups=3)
    add(db, "2024-03-02 05:00+00", region="mars")
    refresh(db)
    assert db.rows(f"SELECT level, d2, overflow, m0 FROM {TOTALS} WHERE overflow IS NOT NULL ORDER BY 1") == [
        (1, None, 0, 61),
        (2, None, 0, 1441),
    ]
    assert problems(db) == []
    db.run("DELETE FROM events WHERE region = 'mars'")
    refresh(db)
    check_totals(db)


def test_totals_follow_changes_late_rows_retention_and_rebuilds(db):
    check_totals(crowded(db))
    db.run("UPDATE events SET amount = 7 WHERE tenant = 5; DELETE FROM events WHERE at >= '2024-03-03 20:00+00'")
    db.run("SELECT sketch.expire('visits', '2024-03-02 12:00+00')")
    check_totals(db)
    add(db, "2024-03-01 03:00+00")
    db.run("""SELECT sketch.alter_rollup('visits', retention => '{"1 hour": "1 day"}')""")
    refresh(db)
    assert db.value(f"SELECT min(bucket) >= '2024-03-02 00:00+00' FROM {TOTALS} WHERE level = 1")
    check_totals(db)
    db.run("DELETE FROM events WHERE tenant = 7; SELECT sketch.rebuild('visits', source_is_complete => true)")
    check_totals(db)


def test_an_erased_subject_leaves_the_totals(db):
    crowded(db)
    for at in ["2024-03-01 03:00+00", "2024-03-03 03:00+00"]:
        add(db, at)
    db.run("SELECT sketch.expire('visits', '2024-03-02 00:00+00')")
    assert db.value("SELECT is_complete FROM sketch.erase('visits', 'user_id', 999999, drop_expired => true)")
    assert db.value(f"SELECT count(*) FROM {TOTALS} WHERE hll_add(m1, 999999::bigint)::bytea = m1::bytea") == 0
    check_totals(db)


@pytest.mark.parametrize("drop_expired", [False, True])
def test_totals_follow_a_new_key(db, drop_expired):
    crowded(db, keyed=True).run("SELECT sketch.expire('visits', '2024-03-01 12:00+00')")
    db.run("SELECT sketch.rotate_key('visits', drop_expired => %s)", [drop_expired])
    check_against_levels(db)


@pytest.mark.parametrize("is_damaged", [False, True])
def test_a_sketch_that_will_not_merge_costs_only_the_totals_of_its_bucket(db, is_damaged):
    crowded(db)
    hours, row = "sketch_store.rollup_1_level_1", "bucket = '2024-03-02 05:00+00' AND d1 = 1"
    if is_damaged:
        flip_a_bit(db, hours, "m1", row)
    else:
        db.run(f"UPDATE {hours} SET m1 = (SELECT hll_add_agg('text'::text, 11)) WHERE {row}")
    db.run("SELECT sketch_internal.owe_totals(r) FROM sketch_internal.rollup r")
    refresh(db)
    check_totals(db, only="bucket <> '2024-03-02 05:00+00'")


def test_totals_are_hidden_counted_handed_over_and_dropped(db):
    crowded(db).run("ANALYZE")
    analysed = db.column("SELECT attname FROM pg_stats WHERE tablename = 'rollup_1_totals' ORDER BY 1")
    assert analysed == ["bucket", "level", "overflow"]
    heir = name_of(new_role(db, "heir"))
    db.run(f"ALTER TABLE events OWNER TO {heir}")
    assert db.value(f"SELECT relowner::regrole::text FROM pg_class WHERE oid = '{TOTALS}'::regclass") == heir
    others = f"bytes - pg_total_relation_size('{TOTALS}')"
    before = status(db, others)
    db.run(f"TRUNCATE {TOTALS}")
    assert status(db, others) == before
    db.run("SELECT sketch.drop_rollup('visits')")
    assert db.column(LEFTOVERS) == []


def test_retention_gives_up_no_time_until_a_bucket_is_due(db):
    crowded(db, retention={"1 hour": "10 days", "1 day": "10 days"})
    is_whole = "SELECT bool_and(lower(kept) = '-infinity') FROM sketch_internal.level"
    assert db.value(is_whole)
    add(db, "2024-03-12 12:00+00")
    refresh(db)
    assert not db.value(is_whole)
    assert db.value("SELECT min(bucket) = '2024-03-02 00:00+00' FROM sketch.buckets")
