"""Size, growth, the false positive rate, and what builds and bloom_filter_info report."""

import resource

import pytest

from filter_support import (
    FILTER,
    USERS,
    assert_filter_answers,
    in_background,
    info,
    names,
    once,
    sign_up,
    table_share,
    taken,
    wait_for_lock,
)


def assert_rate_holds(db, target):
    assert_filter_answers(db)
    probes = round(400 / target)
    measured, reported = table_share(db, probes=probes), info(db)["fp_rate"]
    assert reported <= target
    assert measured == pytest.approx(reported, abs=6 * (reported / probes) ** 0.5)


@pytest.mark.parametrize("target", [0.1, 0.01, 0.001])
def test_rate_holds_from_empty(db, target):
    db.run(f"CREATE UNLOGGED TABLE users (username text UNIQUE); {FILTER} WITH (fp_rate = {target})")
    assert info(db)["bytes"] == 2 * 8192
    # Far enough past the capacity of two stages for any seed.
    sign_up(db, 1, 200_000)
    assert info(db)["stages"] == 3
    assert_rate_holds(db, target)
    db.run("REINDEX INDEX users_taken")
    assert info(db)["stages"] == 1 and 200_000 < info(db)["capacity"] < 250_000
    assert_rate_holds(db, target)


@pytest.mark.parametrize("target", [0.5, 0.01, 1e-6])
def test_stated_capacity_is_held_without_growing(db, target):
    db.run(f"CREATE UNLOGGED TABLE users (username text); {FILTER} WITH (capacity = 1e5, fp_rate = {target})")
    sign_up(db, 1, info(db)["capacity"])
    assert info(db)["stages"] == 1 and 1e5 <= info(db)["capacity"] < 1.25e5 and info(db)["fp_rate"] <= target / 2


def test_key_that_is_present_is_neither_written_nor_counted(db):
    db.run("CREATE TABLE users (username text, visits int) WITH (autovacuum_enabled = off)")
    db.run(f"CREATE INDEX ON users (visits); {FILTER}")
    sign_up(db, 1, 9000)
    before = info(db)
    db.run("CHECKPOINT")
    path = db.cluster.data / db.value("SELECT pg_relation_filepath('users_taken')")
    pages = path.read_bytes()
    db.run("UPDATE users SET visits = 1")
    sign_up(db, 1, 9000)
    db.run("CHECKPOINT")
    assert path.read_bytes() == pages
    assert 8900 < info(db)["keys"] == before["keys"] <= 9000


def test_build_is_sized_by_distinct_keys(db):
    db.run(f"CREATE TABLE users AS SELECT 'u' || i % 100 AS username FROM generate_series(1, 1e5) i; {FILTER}")
    assert (info(db)["keys"], info(db)["bytes"]) == (100, 2 * 8192)


def test_info_says_when_stale_keys_call_for_a_reindex(db):
    db.run(USERS)
    sign_up(db, 1, 9000)
    db.run("ANALYZE users")
    assert (info(db)["stale_keys"], info(db)["needs_reindex"]) == (0, False)
    db.run("UPDATE users SET username = 'new ' || username")
    db.run("ANALYZE users")
    assert info(db)["stale_keys"] == pytest.approx(9000, rel=0.02)
    assert info(db)["needs_reindex"] and "stale" in info(db)["reindex_reason"]
    assert taken(db, 9000) == 0
    db.run("REINDEX INDEX users_taken")
    assert (info(db)["stale_keys"], info(db)["needs_reindex"]) == (0, False)


def test_build_in_little_memory_loses_no_key(db):
    rows = 1_300_000
    db.run(f"CREATE UNLOGGED TABLE users AS SELECT name AS username FROM ({names(1, rows)}) n")
    builder = db.connect()
    builder.run("SET maintenance_work_mem = '1MB'; SET temp_file_limit = '1MB'")
    builder.fails("53400", FILTER, says="temp_file_limit")
    builder.run(f"RESET temp_file_limit; {FILTER}")
    built = info(db)
    assert rows * 0.99 < built["keys"] <= rows and 1 << 21 < built["bytes"] < 2 * rows
    # An insert counts only a key that the filter lacks.
    sign_up(db, 1, rows)
    assert info(db)["keys"] == built["keys"]


def test_info_says_when_many_stages_call_for_a_reindex(db):
    db.run(f"CREATE UNLOGGED TABLE users (username text); {FILTER} WITH (fp_rate = 1e-6)")
    sign_up(db, 1, 500_000)
    assert info(db)["stages"] == 4 and "stages" in info(db)["reindex_reason"]


@pytest.mark.parametrize("work_mem", ["64kB", "4MB"])
def test_long_query_answers_from_its_copy_of_the_filter(db, work_mem):
    db.run(USERS + f"SET work_mem = '{work_mem}'")
    sign_up(db, 1, 20_000)
    assert_filter_answers(db)
    assert taken(db, 30_000) == 20_000


def test_insert_keeps_no_memory_for_each_key(db):
    db.run(f"CREATE TABLE users (username text, used bigint); {FILTER}")
    db.run("CREATE TABLE compressed AS SELECT i, repeat('u' || i, 5000) AS name FROM generate_series(1, 500) i")
    db.run("""CREATE FUNCTION used() RETURNS bigint LANGUAGE plpgsql
              AS $$ BEGIN RETURN sum(total_bytes) FROM pg_backend_memory_contexts; END $$""")
    db.run("INSERT INTO users SELECT name, CASE WHEN i % 100 = 0 THEN used() END FROM compressed")
    assert db.value("SELECT max(used) - min(used) FROM users") < 1_000_000


def test_build_that_runs_out_of_memory_is_an_error_not_a_crash(new_cluster):
    # The server inherits the limit.
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (8 << 30, limits[1]))
    try:
        db = new_cluster().database()
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
    db.run("CREATE TABLE users (username text); SET maintenance_work_mem = '1TB'")
    db.fails("53200", f"{FILTER} WITH (capacity = 1e10)")
    assert not db.value("SELECT username_exists('john')")


def test_build_shows_its_progress(db):
    db.run(f"CREATE TABLE users AS SELECT name AS username FROM ({names(1, 5000)}) n")
    db.run("""CREATE FUNCTION gate(name text) RETURNS bool IMMUTABLE LANGUAGE plpgsql AS $$
              BEGIN IF name = 'u4000' THEN PERFORM pg_advisory_xact_lock(1); END IF; RETURN true; END $$""")
    builder = db.connect()
    db.run("SELECT pg_advisory_lock(1)")
    with in_background(once(builder, FILTER + " WHERE gate(username)")):
        wait_for_lock(db, builder)
        phase, done, total = db.row("SELECT phase, blocks_done, blocks_total FROM pg_stat_progress_create_index")
        db.run("SELECT pg_advisory_unlock(1)")
    assert phase == "building index: scanning table" and 0 < done < total


def test_planner_leaves_the_filter_alone(db):
    db.run(f"CREATE TABLE users (username text); {FILTER} WHERE username > 'a'; SET enable_seqscan = off")
    for query in ["SELECT * FROM users WHERE username = 'b'", "SELECT count(*) FROM users WHERE username > 'a'"]:
        assert "users_taken" not in db.plan(query)
