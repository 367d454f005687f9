"""Every plan gives the serial answer, to the byte."""

import pytest

# A topk is exact, and so the same in any order, while it has a counter for each value.
ADDS = {
    "hll": "hll_add_agg(v)",
    "hll(10)": "hll_add_agg(v::text, 10)",
    "bloom": "bloom_add_agg(v, 30000)",
    "topk": "topk_add_agg(v % 50, 100, g)",
    "estimate": "approx_count_distinct(v)",
}
SERIAL = "SET max_parallel_workers_per_gather = 0; SET enable_hashagg = off"
PARALLEL = """
    RESET ALL; SET parallel_setup_cost = 0; SET parallel_tuple_cost = 0; SET min_parallel_table_scan_size = 0;
    SET max_parallel_workers_per_gather = 3; SET cpu_operator_cost = 1
"""
SPILLING = "RESET ALL; SET max_parallel_workers_per_gather = 0; SET work_mem = '64kB'; SET enable_sort = off"


@pytest.fixture(scope="module")
def db(cluster):
    db = cluster.database()
    # These tests are of the aggregates themselves; SketchScan has its own.
    db.run(f"ALTER DATABASE {db.name} SET pg_sketch.enable_scan = off")
    db = db.connect()
    db.run("""
        CREATE TABLE events AS
        SELECT n, floor(ln(n))::int AS g, n % 3000 AS many, nullif((n::bigint * 7919) % 25000, 17) AS v
        FROM generate_series(1, 60000) n;
        CREATE TABLE parts AS
        SELECT g, n % 40 AS part, hll_add_agg(v) AS hll, bloom_add_agg(v, 30000) AS bloom,
               topk_add_agg(v % 50, 100, g) AS topk
        FROM events GROUP BY 1, 2;
        ANALYZE
    """)
    return db


def agrees(db, query, settings, node):
    db.run(f"RESET ALL; {SERIAL}")
    serial = sorted(db.rows(query), key=repr)
    db.run(settings)
    assert node in db.plan(query, "ANALYZE")
    assert sorted(db.rows(query), key=repr) == serial


@pytest.mark.parametrize("add", ADDS.values(), ids=ADDS)
def test_parallel_plans_with_filters_and_empty_parts(db, add):
    columns = f"{add}, {add} FILTER (WHERE n = 59999), {add} FILTER (WHERE false), {add} FILTER (WHERE v IS NULL)"
    agrees(db, f"SELECT {columns} FROM events", PARALLEL, "Partial Aggregate")
    agrees(db, f"SELECT g, {columns} FROM events GROUP BY g", PARALLEL, "Partial ")


@pytest.mark.parametrize("add", ADDS.values(), ids=ADDS)
def test_spilled_hash_aggregation(db, add):
    agrees(db, f"SELECT many, {add} FROM events GROUP BY many", SPILLING, "Disk Usage")


@pytest.mark.parametrize("add", ADDS.values(), ids=ADDS)
def test_grouping_sets(db, add):
    db.run("RESET ALL")
    apart = db.rows(f"SELECT g, {add} FROM events GROUP BY g UNION ALL SELECT NULL, {add} FROM events ORDER BY 1")
    assert db.rows(f"SELECT g, {add} FROM events GROUP BY ROLLUP (g) ORDER BY 1") == apart


@pytest.mark.parametrize("kind", ["hll", "bloom", "topk"])
def test_merging_stored_parts_equals_adding_their_values(db, kind):
    agrees(db, f"SELECT g, {kind}_merge_agg({kind}) FROM parts GROUP BY g", PARALLEL, "Partial ")
    assert db.value(f"SELECT {kind}_merge_agg({kind}) FROM parts") == db.value(f"SELECT {ADDS[kind]} FROM events")


@pytest.mark.parametrize("add", ADDS.values(), ids=ADDS)
@pytest.mark.parametrize(
    "frame, low, high", [("UNBOUNDED PRECEDING", 999, 0), ("BETWEEN 3 PRECEDING AND 2 FOLLOWING", 3, 2)]
)
def test_adding_over_a_window(db, add, frame, low, high):
    db.run("RESET ALL")
    windowed = db.column(f"SELECT {add} OVER (ORDER BY n ROWS {frame}) FROM events WHERE n <= 60 ORDER BY n")
    plain = f"SELECT {add} FROM events WHERE n <= 60 AND n BETWEEN row - {low} AND row + {high}"
    assert windowed == db.column(f"SELECT ({plain}) FROM generate_series(1, 60) row")


@pytest.mark.parametrize("merge", ["hll_merge_agg(hll)", "hll_estimate_agg(hll)", "bloom_merge_agg(bloom)"])
@pytest.mark.parametrize(
    "frame",
    [
        "ORDER BY g, part ROWS 29 PRECEDING",
        "ORDER BY g, part ROWS BETWEEN 70 PRECEDING AND 70 FOLLOWING",
        "ORDER BY g, part ROWS BETWEEN 5 FOLLOWING AND 9 FOLLOWING",
        "ORDER BY g, part ROWS BETWEEN CURRENT ROW AND UNBOUNDED FOLLOWING",
        "ORDER BY g, part ROWS BETWEEN 2 PRECEDING AND 2 FOLLOWING EXCLUDE CURRENT ROW",
        "PARTITION BY part % 2 ORDER BY date '2026-01-01' + g * g RANGE '29 days' PRECEDING",
        "ORDER BY g GROUPS BETWEEN 2 PRECEDING AND 1 PRECEDING",
    ],
)
def test_a_sliding_merge_equals_a_plain_merge_of_its_frame(db, merge, frame):
    db.run("RESET ALL")
    kind = merge.split("_")[0]
    same = db.column(f"""
        WITH gappy AS (SELECT g, part, CASE WHEN part % 7 > 0 THEN {kind} END AS {kind} FROM parts WHERE g < 10)
        SELECT sliding = (SELECT {merge} FROM gappy WHERE g * 100 + part = ANY (members))
        FROM (SELECT {merge} FILTER (WHERE part <> 3) OVER frame AS sliding,
                     array_agg(g * 100 + part) FILTER (WHERE part <> 3) OVER frame AS members
              FROM gappy WINDOW frame AS ({frame})) frames
    """)
    assert len(same) > 200 and all(same)


def test_a_sliding_merge_may_pass_between_precisions_that_never_share_a_frame(db):
    query = """
        SELECT hll_estimate_agg(hll_add(hll_empty(log2m), day)) OVER (ORDER BY day RANGE 1 PRECEDING)
        FROM (VALUES (1, 11), (2, 11), (4, 14), (5, 14), (6, 14)) days (day, log2m)
    """
    assert db.column(query) == [1, 2, 1, 2, 2]


def test_hash_aggregation_sees_the_registers(db):
    db.run("RESET ALL; SET max_parallel_workers_per_gather = 0; SET enable_sort = off; SET work_mem = '64MB'")
    query = "SELECT hll_add_agg(n) FROM generate_series(1, 600000) n GROUP BY n % 200"
    plan = db.value(f"EXPLAIN (ANALYZE, FORMAT json) {query}")[0]["Plan"]
    assert plan["Peak Memory Usage"] >= 200 * 16


@pytest.mark.parametrize("kind", ["hll", "bloom", "topk"])
@pytest.mark.parametrize("setting", ["enable_sort", "enable_hashagg"])
def test_sketches_group_and_compare_by_their_contents(db, kind, setting):
    db.run(f"RESET ALL; SET {setting} = off")
    sketches = f"SELECT {kind}_add(NULL, n % 7) AS s FROM generate_series(1, 100) n"
    assert db.value(f"SELECT count(*) FROM (SELECT s FROM ({sketches}) s GROUP BY s) g") == 7
    assert db.value(f"SELECT count(DISTINCT s) FROM ({sketches}) s") == 7
