"""Reconciliation finds every way in which a rollup can be wrong, and nothing else."""

import threading

import pytest

from checks_support import DAYS, HOURS, flip_a_bit, is_healthy, new_role, problems, slip_in
from rollup_support import add, assert_same, check, create_events, create_rollup, fill, ready, refresh

DAY = "bucket = '2024-03-10' AND d1 = 1 AND d2 = 'eu'"


def test_a_healthy_rollup_has_exact_counts_beside_its_estimates_and_no_alarm(db):
    ready(db, partitioned=True)
    assert problems(db) == [] and is_healthy(db)
    for unit in ["hour", "day", "week", "month"]:
        assert_same(
            db,
            f"""SELECT bucket, dimensions, column_name, exact, estimate, relative_error, verdict
                FROM sketch.reconciliations WHERE level = '1 {unit}'""",
            f"""SELECT date_trunc('{unit}', at), jsonb_build_object('tenant', tenant, 'region', region), 'user_id',
                       count(DISTINCT user_id), count(DISTINCT user_id), 0, 'ok' FROM events
                WHERE at < (SELECT date_trunc('{unit}', watermark) FROM sketch.rollups) GROUP BY 1, 2""",
        )


@pytest.mark.parametrize("log2m", [4, 7, 14])
def test_thousands_of_inexact_sketches_raise_no_alarm(db, log2m):
    create_events(db)
    db.run("""
        INSERT INTO events (at, tenant, region, user_id)
        SELECT timestamptz '2024-03-01' + n * interval '2 seconds', n % 3, 'r' || n % 11, n % 90001
        FROM generate_series(1, 250000) n
    """)
    create_rollup(db, log2m=log2m, levels="{1 hour,1 day}", dimensions="{tenant,region}" if log2m < 14 else "{}")
    refresh(db)
    assert problems(db) == [] and is_healthy(db)
    assert db.value("SELECT max(max_error) FROM sketch.drift") > 0


@pytest.mark.parametrize(
    "column, memory",
    [
        ("text", "64MB"),
        ("text", "1MB"),
        ("citext", "64MB"),
        ("citext", "1MB"),
        ("numeric", "64MB"),
        ("interval", "64MB"),
    ],
)
def test_exact_counts_follow_the_equality_of_the_type_in_any_memory(db, column, memory):
    spellings = {"citext": "ARRAY['a' || n, 'A' || n]", "interval": "ARRAY[n || ' days', n * 24 || ' hours']"}
    db.run(f"""
        CREATE EXTENSION citext;
        CREATE TABLE events AS SELECT date '2024-03-01' AS at, spelling::{column} AS user_id
        FROM generate_series(1, 70000) n, unnest({spellings.get(column, "ARRAY[n::text, n || '.0']")}) spelling;
        SELECT sketch.create_rollup('visits', 'events', 'at', '{{user_id}}'), sketch.close('visits', '2024-03-02');
        SET work_mem = '{memory}'; SET maintenance_work_mem = '{memory}'; SET hash_mem_multiplier = 1
    """)
    exact = 140000 if column == "text" else 70000
    assert db.rows("SELECT exact, verdict FROM sketch.reconcile('visits')") == [(exact, "ok")]
    if memory == "1MB":
        db.fails("54000", "SELECT sketch_store.exact_count(user_id) FROM events", says="do not fit in memory")


@pytest.mark.parametrize(
    "fault, problem",
    [
        (f"DELETE FROM {DAYS} WHERE {DAY}", "missing group"),
        (f"INSERT INTO {DAYS} SELECT * FROM {DAYS} WHERE {DAY}", "duplicate group"),
        (
            f"INSERT INTO {DAYS} SELECT bucket, 9, d2, m1, m2, m0, overflow, wide FROM {DAYS} WHERE {DAY}",
            "surplus group",
        ),
        (f"UPDATE {DAYS} SET m1 = hll_add(m1, -1) WHERE {DAY}", "different sketch"),
        (f"UPDATE {DAYS} SET m1 = hll_fold(m1, 11) WHERE {DAY}", "different sketch"),
        (f"UPDATE {DAYS} SET m1 = hll_add(NULL, sketch_keyed(1, repeat('k', 16))) WHERE {DAY}", "different key"),
        (f"UPDATE {DAYS} SET m2 = m2 + 0.01 WHERE {DAY}", "different total"),
        (f"UPDATE {DAYS} SET m0 = m0 + 1 WHERE {DAY}", "different total"),
        (f"UPDATE {DAYS} SET m1 = NULL WHERE {DAY}", "damaged"),
        (None, "damaged"),
    ],
)
def test_each_fault_is_a_mismatch_that_repair_mends(db, fault, problem):
    create_events(db)
    fill(db, rows=500)
    create_rollup(db)
    refresh(db)
    db.run(fault) if fault else flip_a_bit(db, DAYS, "m1", DAY)
    assert {found for found in problems(db) if found[2] != "different total" or "total" in problem} == {
        ("1 day", "03-10 00", problem)
    }
    assert not is_healthy(db)
    db.run("CALL sketch.repair('visits')")
    assert is_healthy(db) and problems(db) == []
    check(db)


def test_a_slipped_row_is_found_at_every_level_though_the_error_is_tiny(db):
    ready(db)
    slip_in(db, "2024-03-10 05:01", user_id=1, region=None)
    assert {found[:2] for found in problems(db)} == {
        ("1 hour", "03-10 05"),
        ("1 day", "03-10 00"),
        ("1 week", "03-04 00"),
        ("1 month", "03-01 00"),
    }
    db.run("CALL sketch.repair('visits')")
    assert is_healthy(db)
    check(db)


@pytest.mark.parametrize("at", ["2020-01-01 07:00", "2024-06-01 07:00"])
def test_a_bucket_that_is_missing_altogether_is_found_by_a_sample(db, at):
    create_events(db)
    fill(db, rows=20)
    create_rollup(db, levels="{1 hour}")
    db.run("SELECT sketch.close('visits', '2024-07-01')")
    slip_in(db, at)
    assert ("1 hour", at[5:13], "missing group") in problems(db, sample=13)
    db.run("DELETE FROM events WHERE user_id = 999999")
    refresh(db)
    assert not is_healthy(db)
    assert problems(db) == [] and is_healthy(db)


def test_samples_reach_every_level_and_take_turns(db):
    create_events(db)
    fill(db, rows=200, every="8 hours")
    create_rollup(db)
    refresh(db)
    final = set(db.rows("SELECT level, bucket FROM sketch.buckets WHERE is_final"))
    samples = [set(db.rows("SELECT level, bucket FROM sketch.reconcile('visits', 46)")) for _ in range(8)]
    assert {level for level, _ in samples[0]} == {"1 hour", "1 day", "1 week", "1 month"}
    assert 6 * 46 < len(final) < 7 * 46 and all(len(sample) == 46 for sample in samples)
    assert len(set().union(*samples[:6])) == 6 * 46 and set().union(*samples[:7]) == final
    assert samples[7] < samples[0] | samples[1]
    db.fails("22023", "SELECT sketch.reconcile('visits', 0)", says="at least 1")


def test_buckets_that_await_a_refresh_and_totals_of_runaway_tenants_raise_no_alarm(db):
    ready(db, max_groups=2)
    add(db, "2024-03-10 05:01")
    assert problems(db) == []
    assert db.value("SELECT count(*) FROM sketch.reconciliations WHERE dimensions = '{\"tenant\": null}'") > 0
    assert db.value("SELECT count(*) FROM sketch.reconciliations WHERE bucket = '2024-03-10 05:00'") == 0
    db.run(f"UPDATE {DAYS} SET m1 = hll_add(m1, -1) WHERE bucket = '2024-03-12' AND d1 IS NULL AND overflow > 0")
    assert problems(db) == [("1 day", "03-12 00", "different sketch")]


def test_writers_and_refreshes_during_a_check_raise_no_alarm(db):
    ready(db, levels="{1 day,1 month}")
    writer, done = db.connect(), threading.Event()

    def write():
        for day in range(10**6):
            add(writer, f"2024-03-{day % 28 + 1}", user_id=day)
            refresh(writer)
            if done.is_set():
                return

    thread = threading.Thread(target=write)
    thread.start()
    try:
        assert [found for _ in range(15) for found in problems(db)] == []
    finally:
        done.set()
        thread.join()
    db.fails("25000", "BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT sketch.reconcile('visits')")


def test_behind_the_horizon_there_is_no_source_but_a_lost_group_shows(db):
    ready(db).run("SELECT sketch.expire('visits', '2024-03-20'); DELETE FROM events WHERE at < '2024-03-20'")
    assert problems(db) == []
    verdicts = "SELECT DISTINCT bucket < '2024-03-20', verdict, exact IS NULL FROM sketch.reconciliations ORDER BY 1"
    assert db.rows(verdicts) == [(False, "ok", False), (True, "no_source", True)]
    before = db.rows(f"SELECT m1 FROM {DAYS} WHERE {DAY}")
    db.run(f"DELETE FROM {DAYS} WHERE {DAY}")
    assert problems(db) == [("1 day", "03-10 00", "different total")]
    db.run("CALL sketch.repair('visits')")
    assert is_healthy(db) and db.rows(f"SELECT m1 FROM {DAYS} WHERE {DAY}") == before

    db.run(f"DELETE FROM {DAYS} WHERE {DAY}; DELETE FROM {HOURS} WHERE bucket = '2024-03-10 03:00'")
    assert len(problems(db)) == 2
    db.run("CALL sketch.repair('visits')")
    assert not is_healthy(db) and len(problems(db)) == 2


@pytest.mark.parametrize("at", ["2024-03-10", "2024-02-10"], ids=["filled bucket", "missing bucket"])
def test_neither_expiry_nor_a_late_row_closes_a_mismatch(db, at):
    slip_in(ready(db, levels="{1 day,1 month}"), at)
    found = problems(db)
    db.run("SELECT sketch.expire('visits', '2024-04-01')")
    for _ in range(2):
        db.run("CALL sketch.repair('visits')")
        assert found and problems(db) == found and not is_healthy(db)
        add(db, at, user_id=1)
        refresh(db)


def test_is_healthy_checks_a_rollup_that_no_one_has(db):
    ready(db, levels="{1 day}")
    watcher = new_role(db, "watcher")
    db.run(f"GRANT SELECT ON events TO watcher_{db.name}")
    assert is_healthy(watcher)
    slip_in(db, "2024-03-10")
    assert not is_healthy(watcher) and db.rows("TABLE sketch.drift") == []
    assert not is_healthy(db) and db.rows("TABLE sketch.drift") != []


def test_values_picked_to_fool_the_hash_are_outliers(db):
    db.run("""
        CREATE TABLE events AS SELECT date '2024-03-01' AS at, n AS user_id FROM generate_series(1, 20000) n,
            (SELECT hll_add_agg(m, 4) FROM generate_series(1, 40) m) few(sketch)
        WHERE hll_add(sketch, n) = sketch;
        SELECT sketch.create_rollup('visits', 'events', 'at', '{user_id}', log2m => 4);
        SELECT sketch.close('visits', '2024-03-02')
    """)
    assert db.column("SELECT verdict FROM sketch.reconcile('visits')") == ["outlier"] and not is_healthy(db)


def test_drift_shows_error_bias_gaps_duplicates_and_the_worst_dimensions(db):
    db.run("""
        CREATE TABLE events AS SELECT date '2024-03-01' + day AS at, tenant, n % 100 AS user_id
        FROM unnest('{0,1,4}'::int[]) day, generate_series(1, 2) tenant, generate_series(1, 400) n;
        SELECT sketch.create_rollup('visits', 'events', 'at', '{user_id}', '{tenant}');
        SELECT sketch.close('visits', '2024-03-06');
        CALL sketch.refresh('visits')
    """)
    problems(db)
    db.run(f"UPDATE {HOURS} SET m1 = (SELECT hll_add_agg(n) FROM generate_series(0, 87) n) WHERE d1 = 2")
    problems(db)
    assert db.rows("""
        SELECT buckets, empty_buckets, groups, mismatches, round(mean_error::numeric, 9)::float8, max_error,
               bias_direction, duplicate_rate, mean_bytes > 100, refresh_duration > '0'
        FROM sketch.drift ORDER BY checked_at
    """) == [(5, 2, 6, 0, 0, 0, "none", 0.75, True, True), (5, 2, 6, 3, 0.06, 0.12, "under", 0.75, True, True)]
    worst = db.rows("SELECT dimension, value, mismatches, max_error FROM sketch.worst_dimensions")
    assert worst == [("tenant", "2", 3, 0.12), ("tenant", "1", 0, 0)]


def test_diagnose_reports_the_mix_in_any_column(db):
    db.run("""
        CREATE TABLE "My shards" (id int, "Users" hll, seen bloom);
        INSERT INTO "My shards" SELECT id, hll_add_agg(n), bloom_add_agg(n, 100000)
        FROM generate_series(1, 3) id, generate_series(1, 9000) n GROUP BY id;
        INSERT INTO "My shards" VALUES (4, hll_add(hll_empty(8), 1)), (5, hll_add(NULL, 'a'::text)), (6, NULL),
            (7, hll_add(NULL, sketch_keyed(1, repeat('k', 16))));
        INSERT INTO "My shards" SELECT 8, hll_add_agg(n)
        FROM generate_series(1, 100000) n, (SELECT hll_add_agg(m, 4) FROM generate_series(1, 5) m) few(sketch)
        WHERE hll_add(sketch, n) = sketch
    """)
    flip_a_bit(db, '"My shards"', '"Users"', "id = 1")
    report = db.rows("""
        SELECT version, (parameters ->> 'log2m')::int, left(hash, 4), value_class, failure, sketches, implausible
        FROM sketch.diagnose('"My shards"', 'users')
    """)
    assert sorted(report, key=str) == [
        (1, 14, "siph", "number", None, 1, 0),
        (1, 14, "xxh3", "number", None, 3, 1),
        (1, 14, "xxh3", "text", None, 1, 0),
        (1, 8, "xxh3", "number", None, 1, 0),
        (None, None, None, None, "checksum", 1, 0),
    ]
    assert db.column("""SELECT sketches FROM sketch.diagnose('"My shards"', 'seen')""") == [3]
    db.fails("42804", """SELECT sketch.diagnose('"My shards"', 'id')""", says="hll, bloom or topk")
    new_role(db, "stranger").fails("42501", """SELECT sketch.diagnose('"My shards"', 'seen')""")
