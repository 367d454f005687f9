"""topk and hll_overlap through SQL, beside exact answers."""

import pytest


@pytest.mark.parametrize("workers", [0, 3])
def test_bounds_hold_and_frequent_values_are_listed(db, workers):
    db.run(f"""
        SELECT setseed(0.5);
        CREATE TABLE searches AS
        SELECT n % 20 AS part, 'word ' || floor(exp(random() * 10)) AS word, n % 5 AS weight
        FROM generate_series(1, 100000) n;
        ANALYZE; SET parallel_setup_cost = 0; SET min_parallel_table_scan_size = 0;
        SET max_parallel_workers_per_gather = {workers};
        CREATE TABLE summaries AS SELECT topk_add_agg(word, 100, weight) AS t FROM searches;
        INSERT INTO summaries
        SELECT topk_merge_agg(t) FROM (SELECT topk_add_agg(word, 100, weight) AS t FROM searches GROUP BY part) parts
    """)
    exact = dict(db.rows("SELECT word, sum(weight) FROM searches GROUP BY word"))
    for summary in db.column("SELECT t FROM summaries"):
        total, items = db.value("SELECT topk_total(%s)", [summary]), db.rows("SELECT * FROM topk_items(%s)", [summary])
        assert total == sum(exact.values()) and len(items) <= 100
        assert all(lower <= exact[value] <= upper for value, _, lower, upper in items)
        assert {word for word, count in exact.items() if count > total / 100} <= {item[0] for item in items}
        assert db.rows("SELECT * FROM topk_items(%s, 3)", [summary]) == items[:3]
        bounds = db.rows("SELECT f.* FROM unnest(%s::text[]) word, topk_frequency(%s, word) f", [list(exact), summary])
        assert len(bounds) == len(exact) and all(lower <= exact[value] <= upper for value, _, lower, upper in bounds)


def test_evenly_spread_values_are_still_listed(db):
    summary = "(SELECT topk_add_agg(g % 1500) FROM generate_series(1, 6000) g)"
    assert db.row(f"SELECT count(*), min(lower), max(upper) FROM topk_items({summary})") == (1000, 4, 4)


def test_a_listed_padded_value_finds_itself(db):
    query = "SELECT f.* FROM topk_add(NULL, 'ab'::char(5)) t, topk_items(t) i, topk_frequency(t, i.value) f"
    assert db.row(query) == ("ab", 1, 1, 1)


def test_null_and_zero_weights_are_skipped(db):
    rows = "(VALUES ('a', 2), ('a', NULL), ('b', 0), (NULL, 9), ('c', 3)) rows (v, w)"
    assert db.rows(f"SELECT * FROM topk_items((SELECT topk_add_agg(v, 5, w) FROM {rows}))") == [
        ("c", 3, 3, 3),
        ("a", 2, 2, 2),
    ]


def test_listed_text_does_not_depend_on_the_connections_settings(db):
    db.run("SET timezone = 'Asia/Kolkata'; SET datestyle = 'SQL, DMY'")
    listed = db.value("SELECT value FROM topk_items(topk_add(NULL, timestamptz '2026-02-01 10:00Z'))")
    assert (listed, db.value("SHOW timezone")) == ("2026-02-01 10:00:00+00", "Asia/Kolkata")


def test_text_that_is_not_utf8_is_refused_before_it_is_stored(cluster):
    db = cluster.database("TEMPLATE template0 ENCODING 'SQL_ASCII' LOCALE 'C'")
    db.fails("22000", "SELECT topk_add(NULL, chr(233))", says="UTF-8")


def between(low, high, log2m=14):
    return f"(SELECT hll_add_agg(g, {log2m}) FROM generate_series({low}, {high}) g)"


def test_overlap(db):
    assert db.row(f"SELECT * FROM hll_overlap({between(1, 70)}, {between(41, 100)})") == (40, 30, 30, 0.3, 30, 30)
    only_a, only_b, common, jaccard, lower, upper = db.row(
        f"SELECT * FROM hll_overlap({between(1, 70_000)}, {between(40_001, 100_000)})"
    )
    assert (only_a, only_b, common, jaccard) == pytest.approx((40_000, 30_000, 30_000, 0.3), rel=0.04)
    assert 28_000 < lower <= 30_000 <= upper < 32_000
    assert db.row(f"SELECT only_a + common, common_upper FROM hll_overlap({between(1, 2048)}, {between(1, 2049)})") == (
        2048,
        2048,
    )
    assert db.row("SELECT * FROM hll_overlap(hll_empty(), hll_empty())") == (0, 0, 0, None, 0, 0)
    assert db.row(f"SELECT only_b > 0, common_upper FROM hll_overlap(hll_empty(), {between(1, 9000)})") == (True, 0)
    db.fails("22000", f"SELECT hll_overlap({between(1, 9)}, {between(1, 9, 11)})", says="hll_fold")
    db.fails("22000", f"SELECT hll_overlap({between(1, 9)}, hll_add(NULL, 'a'))", says="text values")
