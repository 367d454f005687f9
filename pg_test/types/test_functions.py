"""The rules of the SQL functions: NULLs, empty sketches, parameters, and conversions."""

import psycopg
import pytest

KINDS = ["hll", "bloom", "topk"]


def of(count, log2m=14):
    return f"(SELECT hll_add_agg(g, {log2m}) FROM generate_series(1, {count}) g)"


@pytest.mark.parametrize("kind", KINDS)
def test_null_never_wipes_a_sketch(db, kind):
    one = f"{kind}_add({kind}_empty(), 7)"
    for same in f"{kind}_add({one}, NULL)", f"{kind}_merge({one}, NULL)", f"NULL || {one}", f"{kind}_add(NULL, 7)":
        assert db.value(f"SELECT ({same}) = {one}"), same
    assert db.value(f"SELECT {kind}_merge_agg(s) = {one} FROM (VALUES (NULL), ({one}), (NULL)) v (s)")
    assert db.row(f"SELECT {kind}_add(NULL, NULL), {kind}_merge(NULL, NULL)") == (None, None)


@pytest.mark.parametrize("kind", KINDS)
def test_no_rows_give_an_unset_sketch_that_merges_with_any(db, kind):
    nothing = f"(SELECT {kind}_add_agg(1, 10) WHERE false)"
    assert db.row(f"SELECT parameters, encoding, hash FROM sketch_info({nothing})") == ({}, "empty", None)
    assert db.value(f"SELECT {nothing} = (SELECT {kind}_merge_agg({kind}_empty()) WHERE false)")
    assert db.value(f"SELECT ({nothing} || s) = s FROM {kind}_add({kind}_empty(12), 'a') s")


def test_estimates_over_no_rows_are_zero(db):
    query = "SELECT approx_count_distinct(1), hll_estimate_agg(NULL), bloom_estimate_agg(NULL) WHERE false"
    assert db.row(query) == (0, 0, 0)
    assert db.value("SELECT hll_empty() = (SELECT hll_add_agg(1) WHERE false)")
    assert db.value("SELECT parameters FROM sketch_info(hll_add(hll_empty(), 1))") == {"log2m": 14}


def test_an_unset_bloom_holds_nothing_and_takes_nothing(db):
    nothing = "(SELECT bloom_add_agg(1) WHERE false)"
    assert db.row(f"SELECT bloom_contains({nothing}, 1), bloom_fp_rate({nothing})") == (False, 0)
    db.fails("22000", f"SELECT bloom_add({nothing}, 1)", says="bloom_empty(capacity, fp_rate)")


@pytest.mark.parametrize("kind", KINDS)
def test_text_is_never_concatenated(db, kind):
    for text in "'john'::text", "'john'::varchar", "NULL::text":
        db.fails("22000", f"SELECT {kind}_empty() || {text}", says=f"{kind}_add")
        db.fails("22000", f"SELECT {text} || {kind}_empty()", says=f"{kind}_add")
    db.fails("22P02", f"SELECT {kind}_empty() || 'john'", says="add function")


@pytest.mark.parametrize(
    "sqlstate, call, says",
    [
        ("22023", "hll_empty(3)", "not 3"),
        ("22023", "hll_add_agg(1, 270)", "not 270"),
        ("22023", "hll_add_agg(1, NULL)", "log2m must not be NULL"),
        ("22023", "hll_fold(hll_empty(), -1)", "not -1"),
        ("22023", "NULL::hll(19)", "not 19"),
        ("22023", "hll_bounds(hll_empty(), 95)", "0.95"),
        ("22023", "hll_bounds(hll_empty(), 'NaN')", "NaN"),
        ("22023", "hll_compare(hll_empty(), -1)", "-1"),
        ("22023", "hll_add_agg(g, 10 + g) FROM generate_series(1, 2) g", "same in every row"),
        ("22023", "bloom_add_agg(g, 10 + g) FROM generate_series(1, 2) g", "same in every row"),
        ("22023", "topk_add_agg(g, 10 + g) FROM generate_series(1, 2) g", "same in every row"),
        ("22023", "bloom_empty(0)", "not 0"),
        ("22023", "bloom_empty('NaN')", "NaN"),
        ("22023", "bloom_empty(fp_rate => 1)", "0.01"),
        ("22023", "bloom_empty(fp_rate => 0)", "not 0"),
        ("22023", "bloom_empty(NULL)", "capacity must not be NULL"),
        ("54000", "bloom_empty(1e9)", "500 MB"),
        ("54000", "bloom_empty('Infinity', 1e-9)", "500 MB"),
        ("22023", "topk_empty(0)", "not 0"),
        ("22023", "topk_add(NULL, 1, -2)", "-2"),
        ("22023", "topk_items(topk_empty(), -1)", "-1"),
        ("54000", "topk_add(NULL, repeat('x', 2000000))", "2000000 bytes"),
        ("22000", f"{of(1, 14)} || {of(1, 11)}", "hll_fold(sketch, 11); its standard error becomes 2.3%"),
        ("22000", "bloom_add(bloom_empty(10), 1) || bloom_add(bloom_empty(20), 1)", "capacity 20"),
        ("22000", f"hll_fold({of(5000, 11)}, 14)", "from 11 to 14"),
    ],
)
def test_bad_input_gets_a_clear_error(db, sqlstate, call, says):
    assert "HINT" in db.fails(sqlstate, f"SELECT {call}", says=says)


def test_a_column_converts_to_its_precision_on_every_way_in(db):
    db.run("CREATE TABLE t (h hll(11))")
    assert db.value("SELECT format_type(atttypid, atttypmod) FROM pg_attribute WHERE attname = 'h'") == "hll(11)"
    text, binary = db.row(f"SELECT {of(9000)}, {of(9000)}::bytea")
    db.run(f"INSERT INTO t VALUES ({of(9000)}), ('{text}')")
    for form, value in ("text", text), ("binary", binary):
        with db.connection.cursor().copy(f"COPY t FROM STDIN (FORMAT {form})") as copy:
            copy.write_row([value])
    assert db.column(f"SELECT h = {of(9000, 11)} FROM t") == [True] * 4
    assert db.value("SELECT hll_empty()::hll(11) = hll_empty(11)")
    assert db.value(f"SELECT {of(10, 8)}::hll(11) = {of(10, 11)}")
    db.fails("22000", f"INSERT INTO t VALUES ({of(9000, 8)})")


@pytest.mark.parametrize("log2m", [4, 11])
def test_adding_one_at_a_time_equals_the_aggregate(db, log2m):
    same = db.column(f"""
        WITH RECURSIVE steps (n, h) AS (
            SELECT 0, hll_empty({log2m}) UNION ALL SELECT n + 1, hll_add(h, n / 2) FROM steps WHERE n < 600)
        SELECT h = (SELECT hll_add_agg(g / 2, {log2m}) FROM generate_series(0, n - 1) g) FROM steps WHERE n > 0
    """)
    assert same == [True] * 600


def test_compare_says_how_far_off_a_count_is(db):
    estimate, lower, upper = db.row(f"SELECT * FROM hll_bounds({of(100_000)})")
    assert lower < 100_000 < upper and (upper - lower) / estimate == pytest.approx(2 * 1.96 * 0.0075, rel=0.05)
    assert db.value(f"SELECT upper FROM hll_bounds({of(100_000)}, confidence => 0.99)") > upper
    exact, _, error, z_score, within = db.row(f"SELECT * FROM hll_compare({of(100_000)}, %s)", [upper + 1])
    assert (error, z_score, within) == (pytest.approx(estimate / exact - 1), pytest.approx(-1.96, abs=0.03), False)
    assert db.row("SELECT * FROM hll_compare(hll_empty(), 0)") == (0, 0, 0, 0, True)


def test_a_full_filter_is_an_error_whose_capacity_fits(db):
    build = "SELECT bloom_estimate(bloom_add_agg(g, %s)) FROM generate_series(1, 50000) g"
    capacity = float(db.fails("54000", build, [5000], says="is full").rstrip(".").split()[-1])
    assert db.value(build, [capacity]) == pytest.approx(50_000, rel=0.01)
    halves = "SELECT bloom_add_agg(g, 25000) AS b FROM generate_series(1, 50000) g GROUP BY g % 2"
    for merge in "bloom_merge_agg", "bloom_estimate_agg":
        db.fails("54000", f"SELECT {merge}(b) FROM ({halves}) halves", says="is full")


@pytest.mark.parametrize("storage", ["external", "extended", "main"])
def test_probes_of_many_stored_filters_each_read_their_own(db, storage):
    db.run(f"""
        CREATE TABLE filters (id int, b bloom); ALTER TABLE filters ALTER b SET STORAGE {storage};
        INSERT INTO filters SELECT id, bloom_add_agg(id * 100000 + g, 200000, 1e-6)
        FROM (VALUES (1, 2), (2, 700), (3, 5000), (4, 5000), (5, 90000)) sizes (id, size), generate_series(1, size) g
        GROUP BY id
    """)
    for source in "filters", "(SELECT id, b || b AS b FROM filters OFFSET 0) filters":
        found = db.rows(f"""
            SELECT id, count(*), min(g), max(g) FROM generate_series(100000, 600000, 100) g
            JOIN {source} ON bloom_contains(b, g + 1) GROUP BY id ORDER BY id
        """)
        assert found == [(n, c, n * 100_000, n * 100_000 + 100 * c - 100) for n, c in enumerate([1, 7, 50, 50, 900], 1)]


def test_one_probe_of_a_large_filter_reads_a_few_pages(db):
    db.run("CREATE TABLE big AS SELECT bloom_add_agg(g, 1e7) AS b FROM generate_series(1, 5000) g")
    probe = "EXPLAIN (ANALYZE, BUFFERS, FORMAT json) SELECT bloom_contains(b, 1) FROM big"
    db.run(probe)
    plan = db.value(probe)[0]["Plan"]
    assert plan["Shared Hit Blocks"] + plan["Shared Read Blocks"] < 12


@pytest.mark.parametrize("order", ["f.id, g", "g, f.id"])
def test_probes_stay_right_as_loaded_filters_are_let_go(db, order):
    db.run("""
        CREATE TABLE f AS SELECT g % 8 AS id, bloom_add_agg(g, 20000, 1e-6) AS b
        FROM generate_series(1, 80000) g GROUP BY 1;
        SET work_mem = '64kB'""")
    probes = f"SELECT id, b, g FROM f, generate_series(1, 200) g ORDER BY {order} OFFSET 0"
    assert db.value(f"SELECT bool_and(bloom_contains(b, g) = (g % 8 = id)) FROM ({probes}) probes")


def test_a_long_call_can_be_cancelled(db):
    db.run("CREATE TABLE wide AS SELECT array_agg(g::numeric) AS a FROM generate_series(1, 2000000) g")
    db.run("SET statement_timeout = '5ms'")
    with pytest.raises(psycopg.errors.QueryCanceled):
        db.run("SELECT hll_add(NULL, a) FROM wide")
