"""A filter as people type it counts what the same WHERE would, or fails and names its dimension."""

import json

import pytest

from checks_support import name_of, new_role
from rollup_support import count, create_rollup, refresh

DIMENSIONS = "{doc,n,label,code,tags,pair,price,since}"


@pytest.fixture
def typed(db):
    """Row n stands for 2^n users, so a count tells which rows it took."""
    db.run("""
        CREATE TYPE pair AS (a int, b text);
        CREATE TABLE events AS
        SELECT timestamptz '2024-03-01' AS at, place * 1000 + u AS user_id, doc::jsonb, n, label, code::varchar(2),
               tags::text[], pair::pair, price::real, since::timestamptz
        FROM (VALUES (0, '"pro"', 1, 'x', 'de', '{a,b}', '(1,x)', 0.1, '2024-01-01 00:00+00'),
                     (1, '"1"', 2, '1.0', 'fr', '{a}', '(,)', 2, '2024-01-01 05:00+00'),
                     (2, '1', 10, '{"eq": "x"}', NULL, '{}', NULL, 2, NULL),
                     (3, '{"a": [1]}', NULL, 'true', NULL, NULL, NULL, NULL, NULL),
                     (4, '[1, 2]', NULL, NULL, NULL, NULL, NULL, NULL, NULL),
                     (5, 'null', NULL, NULL, NULL, NULL, NULL, NULL, NULL),
                     (6, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL)
             ) v(place, doc, n, label, code, tags, pair, price, since), generate_series(1, 1 << place) u;
        INSERT INTO events (at, user_id, doc, n) SELECT at, -user_id, doc, 77 FROM events
    """)
    return db


@pytest.mark.parametrize("max_groups", [100, 1])
def test_a_filter_counts_what_the_same_condition_does(typed, max_groups):
    create_rollup(typed, dimensions=DIMENSIONS, sum_columns="{}", levels="{1 day}", max_groups=max_groups)
    typed.run("SET timezone = 'America/New_York'")
    for _ in range(2):
        for filter, condition in [
            ({"n": 1.0}, "n = 1"),
            ({"n": ["2", 10.0, None]}, "n IN (2, 10) OR n IS NULL"),
            ({"label": 1.0}, "label = '1.0'"),
            ({"label": True}, "label = 'true'"),
            ({"label": '{"eq": "x"}'}, """label = '{"eq": "x"}'"""),
            ({"code": ["deu", "fr"]}, "code IN ('deu', 'fr')"),
            ({"doc": "pro"}, """doc = '"pro"'"""),
            ({"doc": "1"}, """doc = '"1"'"""),
            ({"doc": 1.0}, "doc = '1'"),
            ({"doc": {"a": [1]}}, """doc = '{"a": [1]}'"""),
            ({"doc": [[1, 2], "pro"]}, """doc IN ('[1, 2]', '"pro"')"""),
            ({"doc": None}, "doc IS NULL OR doc = 'null'"),
            ({"tags": [["a", "b"], []]}, "tags IN ('{a,b}', '{}')"),
            ({"tags": "{a}"}, "tags = '{a}'"),
            ({"pair": {"a": 1, "b": "x"}}, "pair = '(1,x)'::pair"),
            ({"pair": "(,)"}, "pair = '(,)'::pair"),
            ({"price": 0.1}, "price = '0.1'"),
            ({"since": "2024-01-01"}, "since = '2024-01-01'"),
        ]:
            exact = typed.value(f"SELECT count(DISTINCT user_id) FROM events WHERE {condition}")
            assert count(typed, filter=filter) == exact > 0, filter
            asked = "SELECT sketch.count_exact('visits', 'user_id', filter => %s)"
            assert typed.value(asked, [json.dumps(filter)]) == exact, filter
        refresh(typed)


def test_every_call_refuses_a_bad_filter_and_names_its_dimension(typed):
    create_rollup(typed, dimensions=DIMENSIONS, sum_columns="{}", levels="{1 day}", topk_columns="{user_id}")
    for call in [
        "sketch.count_distinct('visits', 'user_id', filter => %s)",
        "sketch.count_exact('visits', 'user_id', filter => %s)",
        "sketch.series('visits', 'user_id', '2024-03-01', '2024-03-02', filter => %s)",
        "sketch.top_values('visits', 'user_id', filter => %s)",
        "visits_between(filter => %s)",
        "sketch.grant_reader('visits', 'pg_monitor', %s)",
    ]:
        for name, wanted, sqlstate, says in [
            ("label", {"eq": "x"}, "22023", "no operators"),
            ("label", [["x"]], "22023", '["x"] is not a value'),
            ("n", {"gt": 1}, "22P02", "no operators"),
            ("n", 1.5, "22P02", "1.5"),
            ("n", 2**40, "22003", "out of range"),
            ("tags", ["a", "b"], "22P02", "whole arrays"),
            ("pair", {"eq": "(1,x)"}, "22023", "is not a value"),
            ("since", "soon", "22007", "soon"),
        ]:
            said = typed.fails(sqlstate, f"SELECT * FROM {call}", [json.dumps({name: wanted})], says=says)
            assert f'dimension "{name}" of rollup "visits"' in said
        typed.fails("22023", f"SELECT * FROM {call}", ["null"], says="leave it out")


def test_a_readers_typo_names_no_other_tenant(db):
    reader, stranger = new_role(db, "reader"), new_role(db, "stranger")
    db.run(f"""
        CREATE TABLE e AS SELECT date '2024-01-01' AS at, text 'secret' AS tenant, text 'us' AS region, n AS sku, n AS u
        FROM generate_series(1, 20) n;
        SELECT sketch.create_rollup('v', 'e', 'at', '{{u}}', '{{tenant,region,sku}}', max_groups => 10);
        SELECT sketch.close('v', now()), sketch.grant_reader('v', '{name_of(reader)}', '{{"region": "eu"}}')
    """)
    typo = """SELECT sketch.count_distinct('v', 'u', filter => '{"sku": "A1"}')"""
    assert "secret" not in reader.fails("22P02", typo, says='dimension "sku"')
    stranger.fails("42501", typo)
