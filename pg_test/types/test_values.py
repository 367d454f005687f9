"""Two values count as one exactly when = says so. COUNT(DISTINCT) is the oracle."""

import random

import pytest

SETUP = """
    CREATE EXTENSION citext;
    CREATE TYPE mood AS ENUM ('sad', 'ok', 'OK');
    CREATE DOMAIN price AS numeric CHECK (VALUE > -100);
    CREATE DOMAIN login AS citext;
    CREATE TYPE item AS (sku text, gone int, amount numeric);
    ALTER TYPE item DROP ATTRIBUTE gone;
    CREATE TYPE floatrange AS RANGE (subtype = float8);
"""
NUMBERS = "0 -0.0 0.00 1 1.0 1.000 10 1e1 10000 1e4 0.0001 0.00010 -1 1.5 1.50 15 1e-130 1e130 1e300 -1e300"
EDGES = "9223372036854775807 9223372036854775807.0 9223372036854775808 -9223372036854775808 -9223372036854775809"
FLOATS = "0 -0 1 1.0 0.1 NaN -NaN Infinity -Infinity 1e-30".split()
TEXTS = ["", " ", "a", "A", "a ", "a  ", " a", "é", "É", "e\u0301", "ab", "x" * 200, "x" * 5000, "x" * 5001]
STAMPS = ["2026-01-01", "2026-01-01 00:00", "2026-01-01 01:00+01", "1999-12-31 23:59:59.999999", "infinity"]
SAMPLES = {
    "smallint": ["0", "1", "-1", "32767", "-32768"],
    "integer": ["0", "1", "-1", "65536", "2147483647"],
    "bigint": ["0", "1", "4294967296", "4294967297", "-1", "-4294967296"],
    "numeric": [*NUMBERS.split(), *EDGES.split(), "NaN", "Infinity", "-Infinity", "1." + "0" * 100],
    "price": ["1", "1.00", "2"],
    "real": FLOATS,
    "double precision": FLOATS,
    "text": TEXTS,
    "varchar": TEXTS,
    "char(6000)": TEXTS,
    "name": TEXTS,
    "citext": TEXTS,
    "login": TEXTS,
    '"char"': ["a", "b", ""],
    "boolean": ["t", "true", "f"],
    "bytea": ["", r"\x00", r"\x0000", "a"],
    "uuid": ["a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11", "A0EEBC999C0B4EF8BB6D6BB9BD380A11", "0" * 32],
    "date": STAMPS,
    "timestamp": STAMPS,
    "timestamptz": STAMPS,
    "time": ["00:00", "24:00", "12:00:00.0", "12:00"],
    "timetz": ["12:00+00", "13:00+01", "12:00+01", "12:00Z"],
    "interval": ["1 day", "24 hours", "1 mon", "30 days", "360 days", "1 year", "0", "1 day -24 hours", "-1 day"],
    "jsonb": [
        *'1 1.0 "1" [1] [[1]] [1.00] [] {} null [null] true false "" [[],[]] [[[]]] ["a","b"] ["ab"] ["b","a"]'.split(),
        *'{"a":1,"b":2} {"b":2.0,"a":1} {"a":{"b":2}} {"a":"b"} {"a":null} {"a":[]} [{"a":1},2] [{"a":[1,2]}]'.split(),
    ],
    "mood": ["sad", "ok", "OK"],
    "inet": ["10.0.0.1", "10.0.0.1/32", "10.0.0.1/8", "::ffff:10.0.0.1", "::1", "0::1"],
    "cidr": ["10.0.0.0/8", "10/8", "10.0.0.0/16"],
    "macaddr": ["08:00:2b:01:02:03", "08002B010203", "08:00:2b:01:02:04"],
    "macaddr8": ["08:00:2b:01:02:03", "08:00:2b:ff:fe:01:02:03", "08:00:2b:ff:fe:01:02:04"],
    "varbit": ["", "0", "00", "1", "10", "100000000"],
    "money": ["1", "1.00", "2"],
    "oid": ["1", "4294967295"],
    "pg_lsn": ["0/1", "1/0", "0/01"],
    "xid8": ["1", "4294967297"],
    "numeric[]": "{} {1} {1.0} {{1}} [0:0]={1} {1,NULL} {NULL,1} {NULL} {1,2} {{1},{2}} {{1,2}}".split(),
    "text[]": ["{a,b}", "{ab}", '{a,b,""}', '{"",a,b}', '{"NULL"}', "{NULL}"],
    "citext[]": ["{a}", "{A}", "{b}"],
    "item": ["(a,1)", "(a,1.0)", "(,1)", '("",1)', "(,)", "(a,)"],
    "item[]": ['{"(a,1)"}', '{"(a,1.0)"}', "{NULL}", '{"(,)"}'],
    "int4range": ["[1,3)", "[1,2]", "(0,3)", "empty", "[1,1)", "(,)", "[1,)", "(,1)"],
    "numrange": ["[1,2)", "[1.0,2.00)", "[1,2]", "(1,2)", "empty"],
    "floatrange": ["[0,1)", "[-0,1)", "[0,Infinity)", "[0,)"],
    "nummultirange": ["{}", "{[1,2),[2,3)}", "{[1.0,3)}", "{[1,2),[3,4)}"],
}


@pytest.fixture(scope="module")
def db(cluster):
    db = cluster.database()
    db.run(SETUP)
    return db


@pytest.mark.parametrize("type_name", SAMPLES)
def test_every_pair_counts_as_equality_says(db, type_name):
    db.run(f"DROP TABLE IF EXISTS sample; CREATE TABLE sample (v {type_name})")
    db.run(f"INSERT INTO sample SELECT unnest::{type_name} FROM unnest(%s::text[])", [[*SAMPLES[type_name], None]])
    # A filter cannot tell whether it was given a char(n), so it also looks for text without its padding.
    unpadded = " OR a.v = rtrim(b.v)" if type_name in ("text", "varchar", "name") else ""
    wrong = db.rows(f"""
        SELECT a.v::text, b.v::text FROM sample a, sample b
        WHERE (a.v = b.v) <> (hll_add(NULL, a.v) = hll_add(NULL, b.v))
           OR (a.v = b.v{unpadded}) <> bloom_contains(bloom_add(NULL, a.v), b.v)
           OR (a.v = b.v) <> ((topk_frequency(topk_add(NULL, a.v), b.v)).count = 1)
           OR (a.v = b.v) <> (hll_add(NULL, (1, a.v)) = hll_add(NULL, (1, b.v)))
           OR (a.v = b.v) <> (hll_add(NULL, sketch_keyed(a.v, repeat('k', 16)))
                              = hll_add(NULL, sketch_keyed(b.v, repeat('k', 16))))
    """)
    assert wrong == []
    exact, *estimates = db.row(
        "SELECT count(DISTINCT v), approx_count_distinct(v), bloom_estimate(bloom_add_agg(v)) FROM sample"
    )
    assert estimates == [exact, exact] and exact > 1
    listed = f"SELECT value::{type_name} AS v, count FROM topk_items((SELECT topk_add_agg(v) FROM sample))"
    counted = "SELECT v, count(*) FROM sample WHERE num_nonnulls(v) = 1 GROUP BY v"
    assert db.value(f"SELECT count(*) FROM ({listed} INTERSECT {counted}) agreed") == exact


def test_large_json_counts_as_equality_says(db):
    # Past 32 children, a container stores offsets as well as lengths.
    documents = """
        SELECT jsonb_object_agg(repeat('k', n), CASE n % 3 WHEN 0 THEN to_jsonb(round((n = changed)::int, scale))
                                WHEN 1 THEN jsonb_build_array(n = changed, NULL) ELSE to_jsonb((n = changed)::text) END)
        FROM generate_series(1, 70) changed, generate_series(0, 2) scale, generate_series(1, 70) n
        GROUP BY changed, scale
    """
    assert db.row(f"SELECT count(DISTINCT v), approx_count_distinct(v) FROM ({documents}) d (v)") == (70, 70)


def test_random_numerics_and_rows_agree_with_count_distinct(db):
    rng = random.Random(1)
    numbers = [f"{rng.randint(-30, 30)}.{'0' * rng.randint(0, 9)}e{rng.randint(-9, 22)}" for _ in range(3000)]
    for value in "n", "(n > 0, abs(n))", "ARRAY[n, 1]", "to_jsonb(n)", "(1, (nullif(n, 0), 'a'::text))":
        query = f"SELECT count(DISTINCT {value}), approx_count_distinct({value}) FROM unnest(%s::numeric[]) n"
        exact, estimate = db.row(query, [numbers])
        assert estimate == exact


@pytest.mark.parametrize(
    "same",
    [
        ["1::int2", "1::int4", "1::int8", "1.00::numeric", "1::price"],
        ["(-5)::int2", "-5::int8", "-5.0"],
        ["0.5::real", "0.5::float8"],
        ["'john'", "'john'::text", "'john'::varchar", "'john'::char(9)", "'john'::name"],
        ["(1, 'a')", "(1.0, 'a'::varchar)"],
        ["('a', 1)::item", "('a'::text, 1::int8)"],
        ["ARRAY[1::int2]", "ARRAY[1.0]"],
    ],
)
def test_types_of_one_class_mix(db, same):
    assert len({db.value(f"SELECT hll_add(NULL, {value})") for value in same}) == 1


@pytest.mark.parametrize(
    "first, second, names",
    [
        ("42", "'42'", "text values with a sketch of number"),
        ("1", "1::float8", "float values with a sketch of number"),
        ("'a'::citext", "'a'", "text values with a sketch of citext"),
        ("current_date", "now()", "timestamptz values with a sketch of date"),
        ("(1, 'a')", "('a', 1)", "row(text, number) values with a sketch of row(number, text)"),
        ("((1, 2), 3)", "(('1', 2), 3)", "row(row(text, number), number) values"),
        ("ARRAY[(1, 2)]", "ARRAY[(1, '2')]", "array of row(number, text) values"),
        ("ARRAY[1]", "ARRAY['a']", "array of text values with a sketch of array of number"),
        ("(1,1,1,1,1,1,1,1,1,1,1)", "(1,1,1,1,1,1,1,1,1,1,'a')", "row of shape"),
        ("1", "sketch_keyed(1, repeat('k', 16))", "with a sketch hashed by xxh3"),
        ("sketch_keyed(1, repeat('k', 16))", "sketch_keyed(1, repeat('j', 16))", "hashed by siphash"),
    ],
)
def test_classes_and_hashes_do_not_mix(db, first, second, names):
    for kind in "hll", "bloom", "topk":
        db.fails("22000", f"SELECT {kind}_add({kind}_add(NULL, {first}), {second})", says=names)
        db.fails("22000", f"SELECT {kind}_add(NULL, {first}) || {kind}_add(NULL, {second})", says=names)
    db.fails("22000", f"SELECT bloom_contains(bloom_add(NULL, {first}), {second})", says=names)
    db.fails("22000", f"SELECT topk_frequency(topk_add(NULL, {first}), {second})", says=names)


def test_rows_of_different_shapes_in_one_column_do_not_mix(db):
    query = "SELECT hll_add_agg(r) FROM (SELECT (1, 42) UNION ALL SELECT (1, '42'::text)) rows (r)"
    db.fails("22000", query, says="row(number, text)")


def test_a_row_type_that_changes_in_a_transaction_is_read_anew(db):
    db.run("""
        BEGIN; CREATE TYPE pair AS (a int);
        CREATE FUNCTION of_pair(p pair) RETURNS hll LANGUAGE plpgsql AS 'BEGIN RETURN hll_add(NULL, p); END';
        SELECT of_pair(ROW(1)); ALTER TYPE pair ADD ATTRIBUTE b text
    """)
    assert db.value("SELECT of_pair(ROW(1, 'x')) = hll_add(NULL, (1, 'x'))")
    db.run("ROLLBACK")


@pytest.mark.parametrize(
    "value, says",
    [
        ("'{}'::json", "jsonb"),
        ("point(1, 2)", "type point"),
        ("'pg_class'::regclass", "type regclass"),
        ("(1, point(1, 2))", "type point"),
        ("ARRAY['a'::tsvector]", "type tsvector"),
        ("(1, NULL::record)", "is NULL"),
        ("ARRAY(SELECT (1, 2) WHERE false)", "empty array"),
        ("ARRAY[(1, 2), (1, '2')]", "differs from the others"),
        ("hll_empty()", "hll_merge"),
        ("bloom_empty()", "bloom_merge"),
        ("ARRAY[topk_empty()]", "topk_merge"),
        ("(1, sketch_keyed(1, repeat('k', 16)))", "already hashed"),
        ("sketch_keyed(sketch_keyed(1, repeat('k', 16)), repeat('k', 16))", "already hashed"),
    ],
)
def test_what_cannot_be_counted_is_refused_by_name(db, value, says):
    db.fails("22000", f"SELECT approx_count_distinct({value})", says=says)


def test_a_nondeterministic_collation_is_refused(db, icu):
    if not db.value("SELECT EXISTS (SELECT FROM pg_collation WHERE collprovider = 'i')"):
        pytest.skip("this PostgreSQL has no ICU")
    db.run("CREATE COLLATION loose (provider = icu, locale = 'und-u-ks-level2', deterministic = false)")
    for value in "{}", "ARRAY[{}]", "(1, {})":
        db.fails("22000", f"SELECT hll_add_agg({value.format('v COLLATE loose')}) FROM text('a') v", says='"loose"')


def test_untyped_parameters_are_text(db):
    db.run("PREPARE probe AS SELECT bloom_contains(bloom_add(NULL, 'john'::text), $1)")
    assert (db.value("EXECUTE probe('john')"), db.value("EXECUTE probe('jane')")) == (True, False)


def test_deep_nesting_is_refused(db):
    nested = "SELECT approx_count_distinct((repeat('[', %(depth)s) || repeat(']', %(depth)s))::jsonb)"
    assert db.value(nested, {"depth": 500}) == 1
    db.fails("54000", nested, {"depth": 501}, says="nested")
    db.fails("54000", f"SELECT approx_count_distinct({'ROW(' * 502}1{')' * 502})", says="nested")


def test_hashes_do_not_depend_on_the_server_encoding_or_on_oids(db, cluster):
    latin = cluster.database("TEMPLATE template0 ENCODING 'LATIN1' LOCALE 'C'")
    latin.run("CREATE TYPE mood AS ENUM ('OK', 'ok')")
    values = [
        "'café'",
        "'é'::char(4)",
        "ARRAY['ü']",
        "'ok'::mood",
        """'{"éé": 1, "abc": {"é": 2, "ab": "ñ"}}'::jsonb""",
    ]
    for value in [*values, "sketch_keyed('é', repeat('é', 16))"]:
        assert latin.value(f"SELECT hll_add(NULL, {value})") == db.value(f"SELECT hll_add(NULL, {value})"), value
    summary = db.value("SELECT topk_add(NULL, 'café')")
    assert latin.value("SELECT topk_add(NULL, 'café')") == summary
    assert latin.value("SELECT value FROM topk_items(%s::topk)", [summary]) == "café"


def test_two_codes_for_one_character_count_as_two(cluster):
    db = cluster.database("TEMPLATE template0 ENCODING 'EUC_JP' LOCALE 'C'")
    codes = r"SELECT convert_from(code, 'EUC_JP') AS v FROM unnest(ARRAY['\xadf0', '\xa2e2']::bytea[]) code"
    assert db.row(f"SELECT count(DISTINCT v), approx_count_distinct(v) FROM ({codes}) texts") == (2, 2)


def test_a_key_must_be_there_and_long_enough(db):
    assert "secret" not in db.fails("22023", "SELECT sketch_keyed(1, 'secret')", says="16 bytes")
    db.fails("22023", "SELECT sketch_keyed(1, NULL)", says="key must not be NULL")
    assert db.value("SELECT sketch_keyed(NULL::int, repeat('k', 16)) IS NULL")
    assert db.value("SELECT count(DISTINCT sketch_keyed(1, repeat(k, 16))::text) FROM unnest('{a,b,a}'::text[]) k") == 2
