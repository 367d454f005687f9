"""Keyed rollups, and the rotation of their keys."""

import pytest

from checks_support import DAYS, is_healthy, name_of, new_role, problems
from rollup_support import add, assert_same, count, ready, refresh

KEY, NEXT_KEY = "a long and secret key", "another long, secret key"


def assert_keyed(db, key, where="true"):
    assert_same(
        db,
        f"SELECT bucket, tenant, region, user_id FROM visits_1_day_sketches WHERE {where}",
        f"""SELECT * FROM (SELECT date_trunc('day', at) AS bucket, tenant, region,
                hll_add_agg(sketch_keyed(user_id, '{key}'), 14) FROM events GROUP BY 1, 2, 3) exact WHERE {where}""",
    )


def rotate(db, key, options=""):
    return db.rows(f"SELECT level, outcome, buckets FROM sketch.rotate_key('visits', %s{options})", [key])


def test_a_keyed_rollup_counts_alike_but_cannot_be_probed_or_merged_without_the_key(db):
    owner = ready(new_role(db, "owner"), keyed=True)
    add(owner, "2024-03-05")
    owner.run("SET parallel_setup_cost = 0; SET min_parallel_table_scan_size = 0; SET parallel_tuple_cost = 0")
    assert count(owner, "2024-03-01 00:00:01") == 401 and problems(owner) == []
    owner.fails("22000", "SELECT hll_add(user_id, 7) FROM visits_between()", says="siphash")
    assert {outcome for _, outcome, _ in rotate(owner, KEY)} == {"rebuilt"}
    assert_keyed(owner, KEY)
    owner.fails("22000", f"SELECT hll_add(user_id, sketch_keyed(7, '{NEXT_KEY}')) FROM visits_between()")
    owner.fails("22023", "SELECT sketch.rotate_key('visits', 'short')", says="16 bytes")
    restored = db.cluster.dump_and_restore(db)
    add(restored, "2024-03-06")
    assert_keyed(restored, KEY)
    restored.close()


def test_the_key_is_in_no_view_plan_or_error(db):
    rotate(ready(db), KEY)
    reader, said = new_role(db, "reader"), []
    db.run(f"GRANT pg_read_all_data TO {name_of(reader)}")
    db.connection.add_notice_handler(lambda notice: said.append(f"{notice.message_primary} {notice.context}"))
    db.run("""
        LOAD 'auto_explain'; SET auto_explain.log_min_duration = 0; SET auto_explain.log_level = notice;
        SET auto_explain.log_nested_statements = on; SET auto_explain.log_verbose = on
    """)
    add(db, "2024-03-05")
    refresh(db)
    db.run("SET auto_explain.log_min_duration = -1")
    assert any("sketch_keyed" in message for message in said)
    db.run(f"UPDATE {DAYS} SET m1 = hll_add(NULL, 1) WHERE bucket = '2024-03-06'; ANALYZE")
    said.append(
        db.fails("22000", "SELECT sketch.count_distinct('visits', 'user_id', '2024-03-05 01:00', '2024-03-09')")
    )
    for relation in ["pg_views", "pg_stats", "sketch.rollups", "sketch_internal.hash_key", "visits_1_day_sketches"]:
        said += reader.column(f"SELECT t::text FROM {relation} t")
    assert not [text for text in said if KEY in text or KEY.encode().hex() in text]

    reader.fails("42501", "SELECT sketch_store.hash_key(1, '-infinity')")
    reader.run("""
        CREATE TABLE mine AS SELECT date '2024-01-01' AS at;
        CREATE FUNCTION peek(date) RETURNS text IMMUTABLE LANGUAGE plpgsql AS
            $$BEGIN RETURN sketch_store.hash_key(1, '-infinity'); END$$;
        SELECT sketch.create_rollup('mine', 'mine', 'at', '{key}', expressions => '{"key": "peek(at)"}')
    """)
    reader.fails("42501", "CALL sketch.refresh('mine')", says="key of a rollup")


@pytest.mark.parametrize("first_key", [KEY, None])
def test_rotation_keeps_expired_buckets_under_their_old_key_and_says_so(db, first_key):
    ready(db)
    if first_key:
        rotate(db, first_key)
    db.run("SELECT sketch.expire('visits', '2024-03-20')")
    march = count(db, "2024-03-01", "2024-04-01")
    report = rotate(db, NEXT_KEY)
    assert [row for row in report if row[0] == "1 day"] == [("1 day", "old key", 31), ("1 day", "rebuilt", 21)]
    for at in ["2024-03-05", "2024-03-25", "2024-04-05"]:
        add(db, at)
    for _ in range(2):
        assert count(db, "2024-03-01", "2024-04-01") == march + 1
        assert_keyed(db, NEXT_KEY, "bucket >= '2024-04-01'")
        series = (
            "SELECT count(*) FROM sketch.series('visits', 'user_id', '2024-03-30', '2024-04-03') WHERE estimate > 0"
        )
        assert db.value(series) == 4
        refresh(db)
    assert problems(db) == []
    db.fails("22000", "SELECT sketch.count_distinct('visits', 'user_id')", says="where its key changed")

    assert ("1 day", "dropped", 19) in rotate(db, KEY, ", drop_expired => true")
    assert_keyed(db, KEY, "bucket >= '2024-03-20'")
    assert count(db, "2024-03-20") == 401 and problems(db) == [] and is_healthy(db)
    assert db.column("SELECT secret FROM sketch_internal.hash_key") == [KEY]


def test_a_week_that_would_need_both_keys_is_dropped_and_its_days_stay(db):
    ready(db).run("SELECT sketch.expire('visits', '2024-04-20'), sketch.close('visits', '2024-06-01')")
    add(db, "2024-04-30")
    assert ("1 week", "dropped", 1) in rotate(db, KEY)
    add(db, "2024-05-01")
    refresh(db)
    assert count(db, "2024-04-29", "2024-05-01") == count(db, "2024-05-01", "2024-05-06") == 1
