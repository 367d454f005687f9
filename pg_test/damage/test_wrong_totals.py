"""Totals that differ from their level are found, and made again from it."""

import pytest

from checks_support import DAYS, flip_a_bit, is_healthy, problems
from damage_support import Files, fates, server
from totals_support import TOTALS, check_totals, crowded

BUCKET = "bucket = '2024-03-01 00:00+00'"
ROW = f"level = 2 AND {BUCKET} AND d2 = 'eu'"
WRONG = [("1 day", "03-01 00", "different totals of all tenants")]


def expired(db, **options):
    crowded(db, **options).run("CREATE TABLE history AS TABLE events")
    db.run("SELECT sketch.expire('visits', '2024-03-03'); DELETE FROM events WHERE at < '2024-03-03'")
    return db


@pytest.mark.parametrize("prepare", [crowded, expired])
def test_reconciliation_finds_wrong_totals_and_repair_mends_them(db, prepare):
    prepare(db, topk_columns="{tenant}", k=8).run("SET timezone = 'UTC'")
    assert problems(db) == []
    for fault in [
        f"UPDATE {TOTALS} SET m0 = m0 + 1 WHERE {ROW}",
        f"UPDATE {TOTALS} SET m1 = hll_add(m1, -1::bigint) WHERE {ROW}",
        f"UPDATE {TOTALS} SET m2 = NULL WHERE {ROW}",
        f"UPDATE {TOTALS} SET m3 = (SELECT topk_add_agg(1, 8) FROM generate_series(1, 456)) WHERE {ROW}",
        f"UPDATE {TOTALS} SET d1 = 1 WHERE {ROW}",
        f"UPDATE {TOTALS} SET overflow = 0 WHERE {ROW}",
        f"DELETE FROM {TOTALS} WHERE {ROW}",
        f"INSERT INTO {TOTALS} SELECT * FROM {TOTALS} WHERE {ROW}",
    ]:
        db.run(fault)
        assert problems(db) == WRONG, fault
        assert not is_healthy(db)
        db.run("CALL sketch.repair('visits')")
        assert is_healthy(db)
        check_totals(db, "history" if prepare is expired else "events")


def test_a_damaged_total_is_scrubbed_and_mended_behind_the_horizon(db):
    flip_a_bit(expired(db), TOTALS, "m1", ROW)
    found = db.rows("SELECT rollup, key ->> 'region', column_name FROM sketch.scrub_rollup('visits')")
    assert found == [("visits", "eu", "user_id")]
    assert [problem for *_, problem in problems(db)] == [WRONG[0][2]]
    db.run("CALL sketch.repair('visits')")
    assert fates(db) == [("repaired", None)]
    check_totals(db, "history")


def test_a_value_from_a_backup_brings_back_the_totals_of_its_bucket(db):
    expired(db).run(f"CREATE TABLE backup AS TABLE {DAYS}")
    flip_a_bit(db, DAYS, "m1", f"{BUCKET} AND d1 = 1 AND d2 = 'eu'")
    db.run("SELECT sketch_internal.owe_totals(r) FROM sketch_internal.rollup r; CALL sketch.refresh()")
    assert db.value(f"SELECT count(*) FROM {TOTALS} WHERE {ROW}") == 0
    db.run(f"SELECT sketch.scrub_rollup('visits'); CALL sketch.repair('{DAYS}', 'backup')")
    check_totals(db, "history")


@pytest.mark.parametrize("table", [TOTALS, DAYS])
def test_totals_are_right_after_an_unreadable_page(installation, table):
    files = Files(expired(server(installation, data_checksums=True).database()))
    files.flip((table, 8000))
    files.db.run("SELECT sketch.scrub_rollup('visits'); CALL sketch.repair('visits'); CALL sketch.refresh()")
    assert {state for state, _ in fates(files.db)} == {"repaired"}
    check_totals(files.db, "history")
    files.cluster.remove()
