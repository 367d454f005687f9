"""Odd names and values stay data, and bad arguments get clear errors."""

import json

import psycopg
import pytest
from psycopg import sql

from rollup_support import add, check_before_and_after_refresh, count, create_events, create_rollup, ready, refresh


@pytest.mark.parametrize(
    ("options", "sqlstate", "says"),
    [
        ({"time_column": "when"}, "42703", '"when"'),
        ({"time_column": "tenant"}, "42804", "integer"),
        ({"dimensions": "{tenant,planet}"}, "42703", '"planet"'),
        ({"dimensions": "{tenant,NULL}"}, "42703", "no column"),
        ({"dimensions": "{tenant,tenant}"}, "42701", '"tenant"'),
        ({"dimensions": "{user_id}"}, "42701", '"user_id"'),
        ({"dimensions": "{bucket}", "expressions": {"bucket": "1"}}, "42701", '"bucket"'),
        ({"dimensions": "{doc}", "expressions": {"doc": "note::json"}}, "42804", '"doc"'),
        ({"time_column": None}, "22004", "time_column"),
        ({"distinct_columns": "{moods}"}, "0A000", "enum"),
        ({"expressions": {"user_id": "(user_id, note)"}}, "42804", "ARRAY["),
        ({"sum_columns": "{note}"}, "42804", '"note"'),
        ({"levels": "{}"}, "22023", "at least one"),
        ({"levels": "{7 hours}"}, "22023", "07:00:00"),
        ({"levels": "{-1 day}"}, "22023", "-1 days"),
        ({"levels": "{1 month 1 day}"}, "22023", "1 mon 1 day"),
        ({"levels": "{0.5 seconds}"}, "22023", "00.5"),
        ({"levels": "{1 week,1 month}"}, "22023", "divides both"),
        ({"time_zone": "+05:30"}, "22023", "+05:30"),
        ({"lateness": "-1 hour"}, "22023", "lateness"),
        ({"retention": {"1 minute": "1 day"}}, "22023", 'no level "1 minute"'),
        ({"retention": {"1 day": 30}}, "22023", "no unit"),
        ({"max_groups": 0}, "22023", "max_groups"),
        ({"log2m": 30}, "22023", "30"),
        ({"name": "v" * 60}, "42622", "too long"),
        ({"expressions": {"amonut": "1"}}, "22023", '"amonut"'),
        ({"expressions": {"amount": "random()"}}, "42P17", "random()"),
        ({"predicate": "at > now()"}, "42P17", "now()"),
        ({"predicate": "tenant IN (SELECT 1)"}, "42P17", "subquery"),
        ({"source": "pg_roles"}, "42809", "pg_roles"),
        ({"source": "fleeting"}, "42809", "unlogged"),
    ],
)
def test_a_bad_definition_is_refused(db, options, sqlstate, says):
    create_events(db)
    db.run("CREATE TYPE mood AS ENUM ('calm'); ALTER TABLE events ADD moods mood[]")
    db.run("CREATE UNLOGGED TABLE fleeting (LIKE events)")
    with pytest.raises(psycopg.Error) as raised:
        create_rollup(db, **options)
    assert (raised.value.sqlstate, says in str(raised.value)) == (sqlstate, True), raised.value
    assert raised.value.diag.message_hint


def test_bad_questions_are_refused(db):
    ready(db)
    march = "'visits', 'user_id', '2024-03-01', '2024-04-01'"
    for sqlstate, question, says in [
        ("42704", "sketch.count_distinct('nothing', 'user_id')", '"nothing"'),
        ("42703", "sketch.count_distinct('visits', 'amount')", "{user_id}"),
        ("42703", f"""sketch.count_distinct({march}, '{{"tenat": 7}}')""", '"tenat"'),
        ("42703", """visits_between('2024-03-01', '2024-03-01', '{"tenat": 7}')""", '"tenat"'),
        ("22023", f"sketch.count_distinct({march}, '[7]')", "JSON object"),
        ("22P02", f"""sketch.count_distinct({march}, '{{"tenant": "1 OR true"}}')""", "1 OR true"),
        ("22023", "visits_between('2024-04-01', '2024-03-01')", "after its end"),
        ("22004", "visits_between(NULL)", "infinity"),
        ("42703", f"sketch.series({march}, group_by => '{{planet}}')", '"planet"'),
        ("22023", f"sketch.series({march}, '7 hours')", "07:00:00"),
        ("22023", f"sketch.series({march}, lookback => '0')", "lookback"),
        ("54000", f"sketch.series({march}, '1 second')", "buckets"),
        ("54000", "sketch.series('visits', 'user_id', '-infinity', 'infinity', lookback => '7 days')", "finite"),
        ("42710", "sketch.create_rollup('visits', 'events', 'at', '{user_id}')", "already exists"),
    ]:
        db.fails(sqlstate, f"SELECT * FROM {question}", says=says)
    db.fails("22023", "CALL sketch.refresh('visits', 0)", says="batch_rows")


def test_names_work_in_any_letter_case(db):
    ready(db, time_column="AT", dimensions="{Tenant,REGION}", distinct_columns="{User_Id}")
    check_before_and_after_refresh(db)
    asked = """SELECT sketch.count_distinct('Visits', 'USER_ID', filter => '{"TENANT": "1"}')"""
    assert db.value(asked) == count(db, filter={"tenant": 1})


def test_odd_identifiers_and_values_stay_data(db):
    odd = """'"; %s %1$I $$ $sql$ \\ é --"""
    names = {key: sql.Identifier(key + odd).as_string() for key in ["s", "t", "at", "d", "e", "u"]}
    table = f"{names['s']}.{names['t']}"
    db.run(f"CREATE SCHEMA {names['s']}")
    db.run(f"CREATE TABLE {table} ({names['at']} timestamptz, {names['d']} text, {names['e']} text, {names['u']} int)")
    arguments = ["r" + odd, table, "at" + odd, ["u" + odd], ["d" + odd, "e" + odd]]
    db.run("SELECT sketch.create_rollup(%s, %s, %s, %s, %s, max_groups => 1)", arguments)
    db.run(f"INSERT INTO {table} SELECT '2024-03-01', {sql.quote(odd)}, n, n FROM generate_series(1, 3) n")
    db.run("CALL sketch.refresh()")
    filter = json.dumps({"d" + odd: odd, "e" + odd: [1, 2, odd]})
    assert db.value("SELECT sketch.count_distinct(%s, %s, filter => %s)", ["r" + odd, "u" + odd, filter]) == 2
    series = "SELECT dimensions FROM sketch.series(%s, %s, '2024-03-01', '2024-03-02', group_by => %s)"
    assert db.value(series, ["r" + odd, "u" + odd, ["d" + odd]]) == {"d" + odd: odd}
    assert db.value(f"SELECT count(*) FROM {names['s']}.{sql.Identifier(f'r{odd}_1_day').as_string()}") == 3
    db.run("SELECT sketch.expire(%s, '2024-03-02')", ["r" + odd])
    db.run("SELECT sketch.drop_rollup(%s)", ["r" + odd])


def test_a_tenant_too_long_for_an_index_is_counted(db):
    ready(db, dimensions="{region,tenant}")
    long = db.value("SELECT string_agg(md5(n::text), '') FROM generate_series(1, 500) n")
    add(db, "2024-03-03", region=long)
    refresh(db)
    db.run("SELECT sketch.expire('visits', '2024-04-01')")
    add(db, "2024-03-03", 5000, region=long)
    refresh(db)
    assert count(db, filter={"region": long}) == 2


def test_filters_use_the_equality_of_the_dimension(db):
    db.run("""
        CREATE SCHEMA other; CREATE EXTENSION citext SCHEMA other;
        CREATE DOMAIN code AS varchar(2) NOT NULL;
        CREATE TYPE plan AS ENUM ('free', 'paid');
        CREATE TABLE events (at timestamptz, shop other.citext, country code, pad char(4),
            plan plan, user_id other.citext);
        INSERT INTO events VALUES ('2024-03-01', 'Acme', 'de', 'x', 'free', 'Ann'),
            ('2024-03-02', 'ACME', 'fr', 'x', 'paid', 'ANN'),
                                  ('2024-03-02', 'acme', 'fr', 'y', 'paid', 'Bob')
    """)
    create_rollup(db, dimensions="{shop,country,pad,plan}", sum_columns="{}")
    filters = [{"shop": "aCME"}, {"country": "deu"}, {"pad": "x "}, {"plan": "paid"}, {"plan": []}, {"shop": None}]
    for _ in range(2):
        assert [count(db, filter=filter) for filter in filters] == [2, 0, 1, 2, 0, 0]
        assert db.value("SELECT sum(events) FROM visits_1_day") == 3
        refresh(db)


def test_several_distinct_columns_at_a_chosen_precision(db):
    ready(db, distinct_columns="{user_id,pair}", expressions={"pair": "ARRAY[user_id::text, region]"}, log2m=16)
    exact = db.row("SELECT count(DISTINCT user_id), count(DISTINCT (user_id, region)) FROM events")
    assert db.row("SELECT hll_estimate_agg(user_id), hll_estimate_agg(pair) FROM visits_1_day_sketches") == exact
    assert db.column("SELECT DISTINCT (sketch_info(pair)).parameters FROM visits_between()") == [{"log2m": 16}]


def test_a_source_retention_with_no_unit_is_refused(db):
    ready(db)
    for days in [30, 180, 365, 3650]:
        db.fails("22023", f"SELECT sketch.alter_rollup('visits', source_retention => '{days}')", says=f"{days} seconds")
    db.run("SELECT sketch.alter_rollup('visits', source_retention => '10 minutes')")


def test_a_dense_sketch_leaves_long_dimensions_in_their_row(db):
    create_events(db)
    db.run("INSERT INTO events SELECT '2024-03-01', 1, md5('a') || md5('b'), n FROM generate_series(1, 50000) n")
    create_rollup(db, levels="{1 day}")
    refresh(db)
    toast = db.value("SELECT reltoastrelid::regclass::text FROM pg_class WHERE relname = 'rollup_1_level_1'")
    assert db.value("SELECT (sketch_info(user_id)).encoding FROM visits_1_day_sketches") == "dense"
    assert db.value(f"SELECT count(*) FROM {toast}") == 0
