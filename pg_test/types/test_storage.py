"""Sketches on their way in and out: text, binary, arrays, dumps, and bytes that are damaged."""

import zlib

import pytest

KINDS = ["hll", "bloom", "topk"]


@pytest.fixture(scope="module")
def db(cluster):
    db = cluster.database()
    db.run("""
        CREATE TABLE sketches AS
        SELECT size, hll_add_agg(g, 15) AS hll, bloom_add_agg(g, 20000) AS bloom, topk_add_agg(g, 2000) AS topk
        FROM unnest('{0,1,3,100,1500,20000}'::int[]) size LEFT JOIN generate_series(1, size) g ON true GROUP BY size
    """)
    return db


@pytest.mark.parametrize("kind", KINDS)
def test_casts_and_arrays_keep_the_bytes(db, kind):
    forms = ["{}::text::{}", "{}::bytea::{}", "upper(' ' || {}::text || E'\\n')::{}", "(ARRAY[{}]::text::{}[])[1]"]
    for form in forms:
        assert db.value(f"SELECT bool_and({form.format(kind, kind)} = {kind}) FROM sketches"), form


@pytest.mark.parametrize("form", ["text", "csv", "binary"])
def test_copy_keeps_the_bytes(db, form):
    db.run("DROP TABLE IF EXISTS copied; CREATE TABLE copied AS SELECT *, ARRAY[hll, NULL] FROM sketches WHERE false")
    query = "SELECT *, ARRAY[hll, NULL] FROM sketches ORDER BY size"
    with db.connection.cursor().copy(f"COPY ({query}) TO STDOUT (FORMAT {form})") as copy:
        data = b"".join(map(bytes, copy))
    with db.connection.cursor().copy(f"COPY copied FROM STDIN (FORMAT {form})") as copy:
        copy.write(data)
    assert db.rows("SELECT * FROM copied ORDER BY size") == db.rows(query)


def test_dump_and_restore_keeps_the_bytes(db):
    query = "SELECT * FROM sketches ORDER BY size"
    assert db.cluster.dump_and_restore(db).rows(query) == db.rows(query)


def test_short_inline_and_toasted_values_all_read(db):
    sizes = db.column("SELECT pg_column_size(hll) - octet_length(hll::bytea) FROM sketches")
    assert set(sizes) == {1, 4, 0}
    assert db.value("SELECT bool_and((hll_compare(hll, size)).within_bounds) FROM sketches")


@pytest.mark.parametrize("kind", KINDS)
def test_every_flipped_bit_and_truncation_is_refused(db, kind):
    db.run(f"""
        CREATE OR REPLACE FUNCTION refusal(bytes bytea) RETURNS text LANGUAGE plpgsql AS $$
        BEGIN PERFORM bytes::{kind}; RETURN 'accepted';
        EXCEPTION WHEN OTHERS THEN RETURN SQLSTATE; END $$
    """)
    values = f"(SELECT {kind}::bytea AS b FROM sketches WHERE size <= 100) v"
    bits = "generate_series(0, bit_length(b) - 1) n"
    flips = f"SELECT DISTINCT refusal(set_bit(b, n, 1 - get_bit(b, n))) FROM {values}, {bits}"
    cuts = f"SELECT DISTINCT refusal(substr(b, 1, n)) FROM {values}, generate_series(0, length(b) - 1) n"
    assert (sorted(db.column(flips)), db.column(cuts)) == (["22P03", "XX001"], ["22P03"])


@pytest.mark.parametrize("kind", KINDS)
def test_each_failure_has_its_sqlstate(db, kind):
    for text in "john", r"\xe", r"\xzz", "":
        db.fails("22P02", f"SELECT %s::{kind}", [text])
    other = KINDS[KINDS.index(kind) - 1]
    db.fails("22P03", f"SELECT {other}_empty()::bytea::{kind}", says=f"are of type {other}")
    newer = bytearray(db.value(f"SELECT {kind}_empty()::bytea")[:-4])
    newer[1] += 1
    db.fails("0A000", f"SELECT %s::bytea::{kind}", [newer + zlib.crc32(newer).to_bytes(4, "little")], says="version 2")


READS = {
    "hll": ["hll_estimate(s)", "hll_estimate_agg(s)", "hll_bounds(s)", "hll_fold(s, 15)", "hll_overlap(s, s)"],
    "bloom": ["bloom_estimate(s)", "bloom_fp_rate(s)", "bool_or(bloom_contains(s, generate_series))"],
    "topk": ["topk_items(s, 1)", "topk_frequency(s, 1)", "topk_total(s)"],
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_read_checks_and_names_the_page(db, kind):
    # A cast with no function stores bytes unchecked, as rot on disk would.
    session = db.cluster.database()
    session.run(f"""
        ALTER EXTENSION pg_sketch DROP CAST (bytea AS {kind}); DROP CAST (bytea AS {kind});
        CREATE CAST (bytea AS {kind}) WITHOUT FUNCTION; CREATE TABLE rotten (s {kind})
    """)
    rotten = bytearray(
        db.value(f"SELECT {kind}::bytea FROM sketches WHERE size = %s", [1500 if kind == "topk" else 20000])
    )
    rotten[9000] ^= 1
    session.run(f"INSERT INTO rotten VALUES (%s::bytea::{kind})", [rotten])
    shared = ["s", f"{kind}_send(s)", "s = s", "s || s", f"{kind}_add(s, 1)", f"{kind}_merge_agg(s)", "sketch_info(s)"]
    for read in shared + READS[kind]:
        page = 8 if kind == "bloom" else 1
        session.fails("XX001", f"SELECT {read} FROM rotten, generate_series(1, 999)", says=f"page {page}:")
    assert session.value("SELECT s::bytea FROM rotten") == rotten
