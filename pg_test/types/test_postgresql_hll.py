"""Values and names from postgresql-hll, with that extension as the oracle."""

import re

import pytest

from harness.cluster import ROOT


@pytest.fixture(scope="module")
def db(cluster):
    db = cluster.database()
    if not db.value("SELECT EXISTS (SELECT FROM pg_available_extensions WHERE name = 'hll')"):
        pytest.skip("postgresql-hll is not installed for this PostgreSQL")
    db.run("CREATE SCHEMA old; CREATE EXTENSION hll SCHEMA old")
    return db


HASHED = {
    "boolean": ["true", "false"],
    "smallint": ["0::int2", "(-100)::int2"],
    "integer": ["0", "-100", "2147483647"],
    "bigint": ["0::int8", "-5000000000"],
    "bytea": [r"'\x'::bytea", r"'\x00ff'::bytea"],
    "text": ["''::text", "'é'::text", "repeat('long ', 1000)"],
}
OTHERS = [
    *[
        "1.50",
        "'-0'::float8",
        "1.5::real",
        "date '1999-01-01'",
        "timestamptz '2026-01-01'",
        "'a'::char(3)",
        "'a'::name",
    ],
    *["md5('a')::uuid", "interval '1 day'", "macaddr '08002b010203'", "'[1]'::jsonb", "ARRAY[1, 2]", "point(1, 2)"],
]


def test_hashes_are_the_same(db):
    calls = [(name, value) for name, values in HASHED.items() for value in values]
    calls += [("any", value) for value in [value for _, value in calls] + OTHERS]
    for call in (f"hll_hash_{name}({value}{seed})" for name, value in calls for seed in ("", ", 123", ", -1")):
        assert db.value(f"SELECT {call}") == db.value(f"SELECT old.{call}"), call


def theirs(low, high, parameters):
    return f"(SELECT old.hll_add_agg(old.hll_hash_integer(g), {parameters}) FROM generate_series({low}, {high}) g)"


def ours(low, high, parameters):
    return f"(SELECT hll_add_agg(hll_hash_integer(g), {parameters}) FROM generate_series({low}, {high}) g)"


@pytest.mark.parametrize("log2m", [4, 7, 11, 14, 17])
@pytest.mark.parametrize("width", [1, 2, 3, 4, 5, 6, 7])
def test_every_representation_loads_takes_new_rows_and_goes_back(db, log2m, width):
    kinds = set()
    for size in 1, 3, 100, 2000, 30_000:
        # With no EXPLICIT or SPARSE stage, their bytes are their registers.
        expected = db.value(f"SELECT old.hll_send({theirs(1, size + 50, f'{log2m}, {width}, 0, 0')})")
        for stages in "-1, 1", "0, 1", "8, 0":
            text, binary = db.row(
                f"SELECT h, old.hll_send(h) FROM {theirs(1, size, f'{log2m}, {width}, {stages}')} v (h)"
            )
            kinds.add(binary[0])
            assert db.value("SELECT %s::hll = %s::bytea::hll", [text, binary])
            merged = f"%s::hll || {ours(size // 2 + 1, size + 50, log2m)}"
            assert db.value(f"SELECT hll_export({merged}, {width}, 0, 0)", [text]) == expected
    assert {0x12, 0x14} <= kinds or log2m == 17


@pytest.mark.parametrize("size", [1, 160, 161, 639, 5000, 300_000])
def test_an_export_is_what_they_would_write_and_merges_there(db, size):
    assert db.value(
        f"SELECT hll_export({ours(1, size, 11)}, expthresh => 0) = old.hll_send({theirs(1, size, '11, 5, 0')})"
    )
    union = f"old.hll_union(hll_export({ours(1, size, 11)})::old.hll, {theirs(1, 400_000, 11)})"
    assert db.value(f"SELECT old.hll_eq({union}, {theirs(1, 400_000, 11)})")
    imported = f"{theirs(1, size, 11)}::text::hll"
    assert db.value(f"SELECT hll_estimate({imported})") == pytest.approx(size, rel=0.06)
    assert db.value(f"SELECT ({imported} || {ours(1, size, 11)}) = {imported}")


def test_a_hash_with_no_bit_above_the_index_follows_their_rule(db):
    rows = "FROM unnest('{0,5,2047,2048,4611686018427387904}'::int8[]) n"
    expected = db.value(f"SELECT old.hll_send(old.hll_add_agg(n::old.hll_hashval, 11, 6, 0, 0)) {rows}")
    assert db.value(f"SELECT hll_export(hll_add_agg(n::hll_hashval), 6, 0, 0) {rows}") == expected


def test_their_names_work(db):
    one, two = "hll_hash_text('a')", "hll_hash_text('b')"
    assert db.row(f"SELECT #(hll_empty() || {one} || {two}), #({one} || hll_empty(11, 5, -1, 1))") == (2, 1)
    assert db.value(f"SELECT hll_cardinality(hll_union(hll_add(hll_empty(), {one}), hll_add_rev({two}, NULL)))") == 2
    cube = "SELECT hll_add_agg(hll_hash_any(g)) AS h FROM generate_series(1, 90) g GROUP BY g % 3"
    assert db.value(f"SELECT round(hll_cardinality(hll_union_agg(h))) FROM ({cube}) parts") == 90
    for sketch in f"hll_add(hll_empty(), {one})", f"hll_add_agg({one})", f"hll_add_agg(old.{one}, 11, 5, -1, 1)":
        assert db.value(f"SELECT {sketch}") == db.value(f"SELECT hll_add(hll_empty(11), {one})")
    assert db.row(r"SELECT '\x118b7f'::hll = hll_empty(11), hll_export(hll_empty())") == (True, b"\x11\x8b\x7f")
    assert db.row("SELECT hll_hashval(-7) = (-7)::int8::hll_hashval, '7'::hll_hashval::int8") == (True, 7)


@pytest.mark.parametrize(
    "sqlstate, call, says",
    [
        ("22P03", r"'\x108b7f'::hll", "UNDEFINED"),
        ("22P03", r"'\x118b'::hll", "cut short"),
        ("22P03", r"'\x118b7f00'::hll", "do not fit"),
        ("22P03", r"'\x149f7f00'::hll", "log2m is 31"),
        ("22P03", r"'\x148b7f00'::hll", "do not fit"),
        ("22P03", r"'\x128b7f00000000000000020000000000000001'::hll", "out of order"),
        ("22P03", r"'\x13c97f00ff'::hll", "register of 127"),
        ("22023", "NULL::hll(11, 9)", "regwidth"),
        ("22023", "hll_export(hll_empty(), expthresh => 3)", "expthresh"),
        ("22000", "hll_export(hll_add(NULL, 1))", "a second time"),
        ("22000", "hll_export(hll_empty(18))", "hll_fold"),
        ("22000", f"hll_export({theirs(1, 9000, '11, 3')}::text::hll)", "regwidth => 3"),
        ("22000", f"hll_add({theirs(1, 9, 11)}::text::hll, 1)", "hll_hash_"),
        ("22000", "hll_add(NULL, old.hll_empty())", "hll_merge"),
    ],
)
def test_what_would_give_a_wrong_count_is_refused(db, sqlstate, call, says):
    db.fails(sqlstate, f"SELECT {call}", says=says)


def test_the_tables_of_their_dump_restore(db, cluster):
    source = cluster.database(extension=False)
    source.run("""
        CREATE EXTENSION hll;
        CREATE TABLE history (size int, users hll(11, 5, -1, 1) DEFAULT hll_empty(), latest hll_hashval, weekly hll[]);
        INSERT INTO history SELECT size, hll_add_agg(hll_hash_integer(g)), hll_hash_integer(size), ARRAY[hll_empty()]
        FROM unnest('{1,100,400,50000}'::int[]) size, generate_series(1, size) g GROUP BY size;
        CREATE VIEW counts AS SELECT size, #(users || latest) AS users FROM history
    """)
    dump = cluster.installation.run("pg_dump", "-d", cluster.conninfo(source.name), "-t", "history", "-t", "counts")
    target = cluster.database()
    cluster.psql(target.name, dump)
    counts = "SELECT users FROM counts ORDER BY size"
    assert target.column(counts) == pytest.approx(source.column(counts), rel=0.005)
    export = "SELECT hll_export(hll_union_agg(users)) FROM history"
    assert target.value(export) == source.value("SELECT hll_send(hll_union_agg(users)) FROM history")


def test_values_in_escape_format_load(db):
    session = db.connect()
    session.run("SET bytea_output = escape")
    assert session.value(f"SELECT {theirs(1, 9000, 11)}::text::hll = {ours(1, 9000, 11)}")


def test_narrow_registers_limit_a_merge_only_once_they_fill_and_never_in_silence(db):
    merged = f"SELECT #({{}}::text::hll || {ours(1, 200_000, 6)})"
    assert db.value(merged.format(theirs(1, 3, "6, 3, 0"))) == db.value(f"SELECT #{ours(1, 200_000, 6)}")
    db.fails("54000", merged.format(theirs(1, 3000, "6, 3")), says="regwidth")


@pytest.mark.parametrize("recipe", [0, 1], ids=["in its place", "side by side"])
def test_the_recipes_of_the_docs_move_a_column_whole(db, cluster, recipe):
    source = cluster.database(extension=False)
    source.run("""
        CREATE EXTENSION hll; CREATE TABLE history (users hll(14, 5) DEFAULT hll_empty(14, 5));
        INSERT INTO history SELECT hll_add_agg(hll_hash_integer(g), 14, 5) FROM generate_series(1, 50000) g
    """)
    source.run(re.findall(r"```sql no-run\n(.*?)```", (ROOT / "docs/postgresql-hll.md").read_text(), re.S)[recipe])
    assert source.value("SELECT users FROM history") == db.value(f"SELECT {ours(1, 50_000, 14)}")
