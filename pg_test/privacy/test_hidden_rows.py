"""Neither a condition on a view nor EXPLAIN tells a reader of the rows that a grant hides."""

import re

import pytest

from rollup_support import create_events, create_rollup, refresh
from view_support import check_query, create_exact, new_reader

RANGE = "visits_between('2024-03-02 10:17', '2024-03-09')"
GRANTS = {"filter": """filter => '{"tenant": 1}'""", "size": "min_group_size => 3"}


def add_visible(db):
    create_events(db)
    db.run("""
        INSERT INTO events SELECT timestamptz '2024-03-01' + n % 4 * interval '2 days', 1, n % 2, n, 1
        FROM generate_series(1, 40) n
    """)
    create_rollup(db, levels="{1 hour,1 day}")
    db.run("SELECT sketch.close('visits', '2024-04-01')")


def add_hidden(db, tenants):
    """Groups of one user, of other tenants, on the visible days and on those between and after."""
    db.run(f"""
        INSERT INTO events SELECT timestamptz '2024-03-01' + day * interval '1 day', tenant, 'secret', 1, 13
        FROM generate_series(2, {tenants + 1}) tenant, generate_series(0, 7) day
    """)


@pytest.mark.parametrize("grant", GRANTS)
def test_no_condition_sees_a_hidden_row(db, grant):
    add_visible(db)
    add_hidden(db, 45)
    reader, seen = new_reader(db, "reader", GRANTS[grant]), set()
    reader.connection.add_notice_handler(lambda notice: seen.add(notice.message_primary))
    volatilities = ["volatile", "stable", "immutable"]
    for volatility in volatilities:
        reader.run(f"""
            CREATE FUNCTION peek_{volatility}(anyelement) RETURNS boolean {volatility} COST 0.0001 LANGUAGE plpgsql
            AS $$ BEGIN RAISE NOTICE '%', $1; RETURN true; END $$
        """)
    create_exact(db, visible="tenant = 1")
    traps = {
        "tenant": "1 / (tenant - 2) < 0",
        "region": "region::int >= 0",
        "amount": "1 / (amount - 13) <> 0",
        "bucket": "1 / (extract(day FROM bucket)::int % 2) = 1",
    }
    for _ in ["pending", "refreshed"]:
        for relation in ["visits_1_day", "visits_1_hour_sketches", RANGE]:
            for column, trap in traps.items():
                if (relation, column) == (RANGE, "bucket"):
                    continue
                check_query(reader, f"SELECT * FROM {relation} WHERE {trap}")
                visible = set(reader.column(f"SELECT {column}::text FROM exact.{relation}"))
                for volatility in volatilities:
                    seen.clear()
                    reader.run(f"SELECT sum(events) FROM {relation} WHERE peek_{volatility}({column})")
                    assert seen == visible, (relation, column, volatility)
        refresh(db)


@pytest.mark.parametrize("grant", GRANTS)
def test_explain_counts_no_hidden_row(db, grant):
    add_visible(db)
    reader = new_reader(db, "reader", GRANTS[grant])
    queries = [
        "SELECT * FROM visits_1_day",
        "SELECT * FROM visits_1_day WHERE tenant = 2",
        "SELECT * FROM visits_1_hour WHERE region LIKE 's%' AND bucket::date = '2024-03-02'",
        "SELECT sum(events) FROM visits_1_day WHERE amount > 12",
        "SELECT hll_estimate_agg(user_id) FROM visits_1_day_sketches",
        "SELECT max(bucket) FROM visits_1_hour",
        f"SELECT * FROM {RANGE} WHERE lower(region) = 'secret'",
    ]

    def counts():
        plans = [reader.plan(sql, "ANALYZE, VERBOSE, COSTS OFF, TIMING OFF, SUMMARY OFF") for sql in queries]
        assert not any("secret" in plan for plan in plans[:-1])
        return [re.findall(r"\(actual .*|\(never executed\)|(?:Rows|Heap) .*", plan) for plan in plans]

    alone = counts()
    assert all(alone)
    for tenants in [1, 45]:
        add_hidden(db, tenants)
        assert counts() == alone
        refresh(db)
        assert counts() == alone


def notices_of(session):
    seen = []
    session.connection.add_notice_handler(lambda notice: seen.append(notice.message_primary))
    return seen


@pytest.mark.parametrize("grant", ["min_group_size => 3", """filter => '{"region": ["0", "1"]}'"""])
@pytest.mark.parametrize("secret", ["region = 'secret'", "tenant = 2"])
def test_no_built_in_function_tells_of_a_hidden_row_by_a_notice(db, grant, secret):
    add_visible(db)
    refresh(db)
    add_hidden(db, 3)
    reader = new_reader(db, "reader", grant)
    seen, long_word = notices_of(reader), f"CASE WHEN {secret} THEN repeat('x', 3000) ELSE 'a' END"
    for _ in ["pending", "refreshed"]:
        for relation in ["visits_1_day", RANGE]:
            assert reader.rows(f"SELECT * FROM {relation} WHERE to_tsvector('simple', {long_word}) <> ''")
        refresh(db)
    assert seen == []


def test_a_pattern_does_not_find_a_hidden_tenant_by_its_error(db):
    add_visible(db)
    db.run("""
        SELECT sketch.alter_rollup('visits', max_groups => 5);
        INSERT INTO events SELECT '2024-03-01', 77, 'x' || n, 1, 1 FROM generate_series(1, 9) n;
        SELECT sketch.expire('visits', '2024-03-02')
    """)
    reader = new_reader(db, "reader", """filter => '{"region": "1"}'""")
    for pattern in ["7%%", "8%%"]:
        reader.fails("54000", f"SELECT * FROM visits_1_day WHERE tenant::text LIKE '{pattern}'")
    assert reader.rows("SELECT * FROM visits_1_day WHERE tenant = 1")


def test_a_readers_domain_sees_no_hidden_bucket(db):
    add_visible(db)
    add_hidden(db, 3)
    refresh(db)
    reader = new_reader(db, "reader", GRANTS["filter"])
    reader.run("""
        CREATE FUNCTION pg_temp.peek(day text) RETURNS boolean LANGUAGE plpgsql AS
            $$ BEGIN RAISE NOTICE '%', left(day, 10); RETURN true; END $$;
        CREATE DOMAIN pg_temp.day AS text CHECK (pg_temp.peek(VALUE)); CREATE TYPE pg_temp.row AS (day pg_temp.day)
    """)
    seen = notices_of(reader)
    reader.run("""SELECT * FROM visits_1_day WHERE ('("' || bucket::text || '")')::pg_temp.row IS NOT NULL""")
    assert set(seen) == set(reader.column("SELECT bucket::date::text FROM visits_1_day"))


def test_a_readers_operator_never_runs_as_the_owner(db):
    add_visible(db)
    refresh(db)
    reader = new_reader(db, "reader", GRANTS["filter"])
    seen = notices_of(reader)
    reader.run("""
        CREATE FUNCTION pg_temp.who(int) RETURNS int LANGUAGE plpgsql AS
            $$ BEGIN RAISE NOTICE '%', current_user; RETURN 1; END $$;
        CREATE OPERATOR pg_temp.### (RIGHTARG = int, FUNCTION = hll_empty);
        BEGIN; DECLARE days CURSOR FOR SELECT * FROM visits_1_day WHERE OPERATOR(pg_temp.###) (tenant + 10) IS NOT NULL;
        FETCH days;
        DROP OPERATOR pg_temp.### (NONE, int); CREATE OPERATOR pg_temp.### (RIGHTARG = int, FUNCTION = pg_temp.who)
    """)
    assert len(reader.rows("FETCH ALL days")) == 3 and seen == []
    reader.run("ROLLBACK")
    rows = "sketch_store.range_rows('visits', '-infinity', 'infinity', NULL, false)"
    for columns in ["bucket timestamptz, d1 bytea", "bucket bytea, d1 bytea"]:
        reader.fails("42804", f"SELECT * FROM {rows} lied({columns}) WHERE d1 = 'x'")
