"""SketchScan gives the bytes of the ordinary plan, and is used only where it can."""

import random

import psycopg
import pytest

from harness import wait_until

COLUMNS = (
    "id int8, gone text, small int2, name text, at timestamptz, flag bool, tag char(3), tenant int4, amount numeric"
)
ROWS = """
    SELECT nullif(n % 3001 - 1500, 7), repeat('g', n % 150), nullif(n % 11 - 5, 0),
           CASE WHEN n % 13 = 0 THEN NULL
                WHEN n % 997 = 0 THEN repeat('compressed', 1000 + n % 2)
                WHEN n % 991 = 0
                    THEN (SELECT string_agg(md5((n % 3 * 1000 + g)::text), '') FROM generate_series(1, 200) g)
                ELSE repeat('n', n % 140) || n % 700 END,
           CASE WHEN n % 101 > 0 THEN timestamptz '1999-12-31' + n * interval '13 seconds' END,
           n % 2 = 0, n % 50, nullif(n % 37, 3), n % 90 / 4.0
    FROM generate_series({}, {}) n
"""
PARALLEL = "SET parallel_setup_cost = 0; SET parallel_tuple_cost = 0; SET min_parallel_table_scan_size = 0"


@pytest.fixture(scope="module")
def tables(cluster):
    db = cluster.database()
    db.run(f"""
        CREATE TABLE plain ({COLUMNS}); CREATE TABLE parent ({COLUMNS}); CREATE TABLE child () INHERITS (parent);
        CREATE TABLE parted ({COLUMNS}) PARTITION BY RANGE (at);
        CREATE TABLE early PARTITION OF parted FOR VALUES FROM (MINVALUE) TO ('2000-01-01') PARTITION BY HASH (id);
        CREATE TABLE early_0 PARTITION OF early FOR VALUES WITH (MODULUS 2, REMAINDER 0);
        CREATE TABLE early_1 PARTITION OF early FOR VALUES WITH (MODULUS 2, REMAINDER 1);
        CREATE TABLE reordered ({", ".join(reversed(COLUMNS.split(", ")))});
        ALTER TABLE parted ATTACH PARTITION reordered DEFAULT;
        INSERT INTO child {ROWS.format(30001, 33000)}
    """)
    for table in "plain", "parent", "parted":
        db.run(f"""
            INSERT INTO {table} {ROWS.format(1, 20000)};
            ALTER TABLE {table} DROP gone, ADD added int4 DEFAULT -4, ADD note varchar DEFAULT 'old', ADD day date,
                ADD token uuid;
            UPDATE {table} SET added = nullif(id % 5, 1), note = nullif(name, 'n1'), day = at, token = md5(name)::uuid
            WHERE tenant % 3 = 0;
            DELETE FROM {table} WHERE id % 17 = 0
        """)
        db.run(f"BEGIN; UPDATE {table} SET id = id + 5000 WHERE small = 2; ROLLBACK")
    db.run("ANALYZE")
    return db


@pytest.fixture
def session(tables):
    session = tables.connect()
    yield session
    session.close()


def agrees(db, query, scans=True):
    db.run("SET pg_sketch.enable_scan = off")
    assert "SketchScan" not in db.plan(query)
    expected = sorted(db.rows(query), key=repr)
    db.run("RESET pg_sketch.enable_scan")
    used = "SketchScan" in db.plan(query)
    assert sorted(db.rows(query), key=repr) == expected, query
    assert scans is None or used == scans, db.plan(query)
    return used


def random_query(rng):
    def aggregate():
        value = rng.choice("id small name at flag tag tenant amount added note day token note::text".split())
        return f"{rng.choice(['hll_add_agg', 'approx_count_distinct'])}({value}{rng.choice(['', '', ', 4', ', 11'])})"

    def condition():
        column, bounds = rng.choice(
            [
                ("id", ["0", "-1200", "900::int2", "(SELECT 40)", "9223372036854775807", "-9223372036854775808"]),
                ("small", ["-2", "3::int8", "100000", "(SELECT NULL::int)"]),
                ("added", ["-4", "0", "length(current_user) - 6"]),
                ("at", ["'2000-01-01'", "'2000-01-02'::timestamptz - interval '1 day 5 hours'", "'infinity'", "now()"]),
                ("day", ["'1999-12-31'", "'2000-01-02'"]),
            ]
        )
        sides = [column, rng.choice(bounds)]
        rng.shuffle(sides)
        null_test = f"{rng.choice([column, 'name', 'token'])} IS {rng.choice(['', 'NOT'])} NULL"
        return rng.choice([null_test, *(f"{sides[0]} {operator} {sides[1]}" for operator in "< <= = >= >".split())])

    keys = rng.sample(["small", "tenant", "added", "day"], rng.choice([0, 0, 1, 2]))
    outputs = keys + [aggregate() for _ in range(rng.randint(1, 3))] + rng.choice([[], ["count(*)"]])
    query = f"SELECT {', '.join(outputs)} FROM {rng.choice(['plain', 'parent', 'parted'])}"
    query += " WHERE " + " AND ".join(["true", *(condition() for _ in range(rng.randint(0, 2)))])
    return query + (f" GROUP BY {', '.join(keys)}" if keys else "") + rng.choice(["", "", " HAVING count(*) > 300"])


@pytest.mark.parametrize(
    "settings", ["RESET ALL", PARALLEL, "SET work_mem = '64kB'"], ids=["serial", "parallel", "tight"]
)
def test_random_queries_give_the_same_bytes_both_ways(session, settings):
    session.run(settings)
    rng = random.Random(settings)
    assert sum(agrees(session, random_query(rng), scans=None) for _ in range(100)) >= 50


def test_it_shows_in_the_plan_of_a_connections_first_query(session):
    plan = session.plan("SELECT approx_count_distinct(id) FROM plain WHERE tenant = 4", "ANALYZE, VERBOSE")
    removed = session.value("SELECT count(*) FROM plain WHERE tenant IS DISTINCT FROM 4")
    assert "Custom Scan (SketchScan) on public.plain" in plan and "Filter: (plain.tenant = 4)" in plan
    assert f"Rows Removed by Filter: {removed}" in plan


def test_workers_share_the_scan(session):
    session.run(PARALLEL)
    plan = session.plan("SELECT hll_add_agg(name) FROM plain", "ANALYZE")
    assert "Parallel Custom Scan (SketchScan)" in plan and "Workers Launched: 2" in plan


def test_groups_that_outgrow_their_memory_are_handed_on_in_parts(session):
    session.run("SET work_mem = '64kB'; SET hash_mem_multiplier = 1")
    query = "SELECT tenant, hll_add_agg(at), count(*) FROM plain GROUP BY tenant"
    agrees(session, query)
    assert session.value(f"EXPLAIN (ANALYZE, FORMAT json) {query}")[0]["Plan"]["Plans"][0]["Actual Rows"] > 37


@pytest.mark.parametrize(
    "query",
    [
        "SELECT g, (SELECT hll_add_agg(id) FROM parted WHERE tenant = g) FROM generate_series(1, 5) g",
        "SELECT g, s.* FROM generate_series(1, 3) g, LATERAL"
        " (SELECT small, hll_add_agg(id) FROM plain WHERE tenant > g * 9 GROUP BY 1 ORDER BY 1 LIMIT 2) s",
        "SELECT hll_add_agg(id) FROM (SELECT id FROM plain UNION ALL SELECT id FROM child) both_tables",
        "SELECT small + 1, rank() OVER (ORDER BY approx_count_distinct(id)) FROM plain GROUP BY small",
        "SELECT small, hll_add_agg(id) FROM plain WHERE small = 4 GROUP BY small",
        "SELECT hll_add_agg(id) FROM plain WHERE now() < '2000-01-01'",
    ],
)
@pytest.mark.parametrize("settings", ["RESET ALL", PARALLEL], ids=["serial", "parallel"])
def test_it_runs_inside_larger_queries(session, query, settings):
    session.run(settings)
    agrees(session, query)


def test_a_generic_plan_prunes_partitions_by_its_parameters(session):
    session.run("SET plan_cache_mode = force_generic_plan")
    session.run("PREPARE since AS SELECT hll_add_agg(id) FROM parted WHERE at >= $1")
    plan = session.plan("EXECUTE since('2000-01-02')")
    assert "Subplans Removed: 2" in plan and "SketchScan" in plan
    for start in "2000-01-02", "1999-12-31 12:00":
        expected = session.value(f"SELECT hll_add_agg(id + 0) FROM parted WHERE at >= '{start}'")
        assert session.value(f"EXECUTE since('{start}')") == expected


@pytest.mark.parametrize(
    "rest",
    [
        "hll_add_agg(id + 1) FROM plain",
        "hll_add_agg(id) FILTER (WHERE flag) FROM plain",
        "hll_add_agg(id), sum(id) FROM plain",
        "hll_add_agg(tableoid) FROM plain",
        "hll_add_agg(plain) FROM plain",
        "hll_add_agg(id) FROM plain WHERE name LIKE 'nn%'",
        "hll_add_agg(id) FROM plain WHERE id > small",
        "hll_add_agg(id) FROM plain WHERE id > floor(random())::int",
        "hll_add_agg(id) FROM plain WHERE day > now() - interval '99 years'",
        "hll_add_agg(id) FROM plain TABLESAMPLE system (50) REPEATABLE (1)",
        "hll_add_agg(id) FROM plain GROUP BY tag",
        "hll_add_agg(id) FROM plain GROUP BY ROLLUP (tenant)",
        "hll_add_agg(v) FROM (SELECT id FROM plain UNION ALL SELECT id + 1 FROM child) t (v)",
    ],
)
def test_the_rest_is_left_to_the_ordinary_plan(session, rest):
    agrees(session, f"SELECT {rest}", scans=False)


def test_an_index_is_still_used_where_it_is_better(session):
    session.run("BEGIN; CREATE INDEX ON plain (at)")
    assert "Index" in session.plan("SELECT hll_add_agg(id) FROM plain WHERE at < '1999-12-31 00:10'")
    agrees(session, "SELECT hll_add_agg(id) FROM plain WHERE at > '1999-12-31 00:10'")


def test_errors_are_those_of_the_ordinary_plan(db):
    db.run("CREATE TABLE t (p point, n int)")
    assert db.value("SELECT approx_count_distinct(p) FROM t") == 0
    db.run("INSERT INTO t VALUES (NULL, 1)")
    db.fails("22000", "SELECT approx_count_distinct(p) FROM t", says="point")
    db.fails("22023", "SELECT approx_count_distinct(n, 3) FROM t", says="not 3")
    assert db.value("SELECT approx_count_distinct(n) FROM t WHERE n > 99 AND n > 100 / (SELECT 0)") == 0
    db.fails("22012", "SELECT approx_count_distinct(n) FROM t WHERE n > 100 / (SELECT 0)")


def test_a_finished_partition_gives_its_memory_back(session):
    query = "SELECT tenant, hll_add_agg(at) FROM parted GROUP BY tenant"
    assert session.plan(query).count("SketchScan") == 3
    session.run(f"BEGIN; DECLARE groups CURSOR FOR {query}; FETCH groups")
    assert session.value("SELECT count(*) FROM pg_backend_memory_contexts WHERE name = 'pg_sketch'") == 0


def test_rescans_compile_their_bounds_once(session):
    if not session.value("SELECT set_config('jit', 'on', false) = 'on' AND pg_jit_available()"):
        pytest.skip("this PostgreSQL has no JIT")
    session.run("SET jit_above_cost = 0")
    query = "SELECT (SELECT hll_add_agg(id) FROM child WHERE tenant = g + 1) FROM generate_series(1, 50) g"
    assert session.value(f"EXPLAIN (ANALYZE, FORMAT json) {query}")[0]["JIT"]["Functions"] < 30


COUNT = "SELECT approx_count_distinct(n) FROM t"


@pytest.fixture
def hundred(db):
    db.run("CREATE TABLE t AS SELECT n, n AS secret FROM generate_series(1, 100) n")
    assert "SketchScan" in db.plan(COUNT)
    return db


def test_privileges_and_row_security(hundred):
    hundred.run("CREATE ROLE scan_reader LOGIN")
    reader = hundred.connect("scan_reader")
    reader.fails("42501", COUNT)
    hundred.run("GRANT SELECT (n) ON t TO scan_reader")
    assert reader.value(COUNT) == 100
    reader.fails("42501", f"{COUNT} WHERE secret = 3")
    hundred.run("ALTER TABLE t ENABLE ROW LEVEL SECURITY; CREATE POLICY few ON t USING (n <= 10)")
    assert reader.value(COUNT) == 10 and "SketchScan" not in reader.plan(COUNT)


def test_snapshots(hundred):
    other = hundred.connect()
    hundred.run(f"BEGIN ISOLATION LEVEL REPEATABLE READ; {COUNT}")
    other.run("DELETE FROM t WHERE n <= 50")
    other.run("BEGIN; INSERT INTO t VALUES (101)")
    hundred.run("INSERT INTO t VALUES (102), (103)")
    assert (hundred.value(COUNT), other.value(COUNT)) == (102, 51)


def test_serializable_transactions_conflict(hundred):
    other = hundred.connect()
    for session in hundred, other:
        session.run(f"BEGIN ISOLATION LEVEL SERIALIZABLE; {COUNT}")
    for session in hundred, other:
        session.run("INSERT INTO t VALUES (0)")
    hundred.run("COMMIT")
    other.fails("40001", "COMMIT")


def test_rows_read_are_counted_in_the_statistics(hundred):
    hundred.run(f"{COUNT}; SELECT pg_stat_force_next_flush()")
    wait_until(lambda: hundred.value("SELECT seq_tup_read FROM pg_stat_user_tables WHERE relname = 't'") == 100, 20)


def test_it_can_be_cancelled(db):
    db.run("CREATE TABLE t AS SELECT repeat('x', 20000000) AS n FROM generate_series(1, 1); SET jit = off")
    db.run("INSERT INTO t SELECT n FROM t, generate_series(1, 60); SET statement_timeout = '20ms'")
    with pytest.raises(psycopg.errors.QueryCanceled):
        db.run(COUNT)
