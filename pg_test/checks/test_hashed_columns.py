"""A rollup over hll_hash_* is checked, billed, mended and erased like any other."""

import pytest

from checks_support import HOURS, flip_a_bit, is_healthy, problems, slip_in
from rollup_support import add, assert_same, create_events, create_rollup, fill, refresh

USERS = "SELECT count(DISTINCT user_id) FROM events"


@pytest.fixture(params=["hll_hash_bigint({})", "hll_hash_any({}::text, 7)", "old.hll_hash_bigint({})", "key"])
def hashed(request, db):
    formula = "sketch_keyed({}, 'sixteen bytes or more')" if request.param == "key" else request.param
    if formula.startswith("old."):
        if not db.value("SELECT EXISTS (SELECT FROM pg_available_extensions WHERE name = 'hll')"):
            pytest.skip("postgresql-hll is not installed for this PostgreSQL")
        db.run("CREATE SCHEMA old; CREATE EXTENSION hll SCHEMA old")
    create_events(db)
    fill(db, rows=200)
    expressions = {"users": formula.format("user_id")}
    create_rollup(db, distinct_columns="{users}", expressions=expressions, levels="{1 hour,1 day}", log2m=11)
    db.run("SELECT sketch.close('visits', '2024-04-01')")
    return formula


def test_exact_counts_checks_and_repairs(db, hashed):
    assert_same(db, "SELECT sketch.count_exact('visits', 'users')", USERS)
    assert_same(
        db,
        "SELECT exact FROM sketch.certify('visits', 'users', '2024-03-01', '2024-04-01', '{tenant}')",
        USERS + " GROUP BY tenant",
    )
    assert_same(
        db,
        "SELECT exact FROM sketch.reconcile('visits', NULL) WHERE level = '1 day' AND verdict = 'ok' AND exact > 0",
        USERS + " WHERE user_id > 0 GROUP BY at::date, tenant, region",
    )
    db.run("""
        CREATE FUNCTION total(spills boolean) RETURNS numeric LANGUAGE sketch_definer AS $$ BEGIN
          RETURN (SELECT sum(exact) FROM sketch_internal.rollup r,
            sketch_internal.compare_groups(r, sketch_internal.level_of(r, 2), '{[-infinity,infinity)}', spills));
        END $$
    """)
    assert db.value("SELECT total(true)") == db.value("SELECT total(false)") > 0
    slip_in(db, "2024-03-02 05:00")
    flip_a_bit(db, HOURS, "m1", "bucket = '2024-03-03 01:00'")
    assert len(problems(db)) > 1
    db.run("SELECT sketch.scrub_rollup('visits')")
    db.run("CALL sketch.repair('visits')")
    assert problems(db) == [] and is_healthy(db)


def test_erasure_takes_the_hash_and_refuses_the_plain_value(db, hashed):
    for at in ["2024-03-01 05:00", "2024-03-04"]:
        add(db, at, user_id=5000)
    db.run("SELECT sketch.expire('visits', '2024-03-02')")
    add(db, "2024-03-01 09:00", user_id=5000)
    db.fails("42804", "SELECT sketch.erase('visits', 'users', 5000)", says="Hash the value")
    erase = f"SELECT rows_deleted, buckets_left FROM sketch.erase('visits', 'users', {hashed.format(5000)})"
    assert db.row(erase) == (3, 2)
    assert db.value("SELECT count(*) FROM events WHERE user_id = 5000") == 0 and problems(db) == []


def test_a_key_is_refused(db):
    create_events(db)
    create = """SELECT sketch.create_rollup('visits', 'events', 'at', '{h}', keyed => %s,
                    expressions => '{"h": "hll_hash_bigint(user_id)"}')"""
    db.fails("0A000", create, [True], says="hashed already")
    db.run(create, [False])
    db.fails("0A000", "SELECT sketch.rotate_key('visits')", says="hashed already")
    add(db, "2024-03-01")
    refresh(db)
    assert db.value("SELECT sketch.count_distinct('visits', 'h')") == 1
