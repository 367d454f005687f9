"""What a hash depends on can differ between an add and a probe. That ends in the right answer or an error."""

import pytest

SHAPES = ["{}", "ARRAY[{}]", "(1, {})", "ARRAY[(1, ARRAY[{}])]", "(1, 2, 3, 4, 5, 6, 7, 8, 9, {})"]
KEYED = "sketch_keyed({}, repeat('k', 16))"
KINDS = ["hll", "bloom", "topk"]
LOCALES = {
    "C": "LOCALE 'C'",
    "libc": "LOCALE 'C.UTF-8'",
    "icu": "LOCALE 'C' LOCALE_PROVIDER icu ICU_LOCALE 'en'",
    "turkish": "LOCALE 'C' LOCALE_PROVIDER icu ICU_LOCALE 'tr'",
}


def sketches(db, value):
    return {kind: db.value(f"SELECT quote_literal({kind}_add(NULL, {value})) || '::{kind}'") for kind in KINDS}


def uses(stored, value):
    """Queries that are true if the sketches hold the value, and only it."""
    hll, bloom, topk = stored.values()
    return [
        f"SELECT bloom_contains({bloom}, {value})",
        f"SELECT (topk_frequency({topk}, {value})).count = 1",
        f"SELECT hll_estimate(hll_add({hll}, {value})) = 1",
        f"SELECT hll_estimate({hll} || hll_add(NULL, {value})) = 1",
        f"SELECT bloom_estimate(bloom_add(NULL, {value}) || {bloom}) = 1",
        f"SELECT count(*) = 1 FROM topk_items({topk} || topk_add(NULL, {value}))",
    ]


def assert_holds(db, stored, value):
    assert [sql for sql in uses(stored, value) if not db.value(sql)] == []


def assert_refuses(db, stored, value, says):
    for sql in uses(stored, value):
        db.fails("22000", sql, says=says)
    assert db.value(f"SELECT hll_estimate({stored['hll']} || {stored['hll']})") == 1


@pytest.mark.parametrize("shape", [*SHAPES, KEYED])
def test_a_sketch_from_before_an_enum_label_was_renamed_refuses_its_values(db, shape):
    db.run("CREATE TYPE mood AS ENUM ('sad', 'ok'); CREATE DOMAIN feeling AS mood")
    sad, blue = shape.format("'sad'::mood"), shape.format("'blue'::feeling")
    before = sketches(db, sad)
    db.run("ALTER TYPE mood ADD VALUE 'low' BEFORE 'sad'; ALTER TYPE mood RENAME TO m; ALTER TYPE m RENAME TO mood")
    assert_holds(db, before, sad)
    db.run("BEGIN; ALTER TYPE mood RENAME VALUE 'sad' TO 'blue'; ROLLBACK")
    assert_holds(db, before, sad)
    db.connect().run("ALTER TYPE mood RENAME VALUE 'sad' TO 'blue'")
    assert_refuses(db, before, blue, "enum label was renamed")
    rebuilt = sketches(db, blue)
    assert_holds(db, rebuilt, blue)
    db.run("DO $$ BEGIN ALTER TYPE mood RENAME VALUE 'blue' TO 'sad'; END $$")
    assert_refuses(db, rebuilt, sad, "enum label was renamed")


@pytest.mark.parametrize("level", ["READ COMMITTED", "REPEATABLE READ"])
def test_a_rename_by_an_ordinary_role_reaches_a_call_that_is_already_prepared(db, level):
    db.run(f"CREATE ROLE {db.name} LOGIN; GRANT CREATE ON SCHEMA public TO {db.name}")
    app = db.connect(db.name)
    app.run("""
        CREATE TYPE mood AS ENUM ('sad');
        CREATE TABLE t AS SELECT m, bloom_add(NULL, m) b FROM (SELECT 'sad'::mood) v (m);
        CREATE FUNCTION has(b bloom, m mood) RETURNS bool LANGUAGE plpgsql AS 'BEGIN RETURN bloom_contains(b, m); END'
    """)
    app.run(f"BEGIN ISOLATION LEVEL {level}")
    assert app.value("SELECT has(b, m) FROM t")
    app.run("ALTER TYPE mood RENAME VALUE 'sad' TO 'blue'")
    app.fails("22000", "SELECT has(b, m) FROM t", says="renamed")


def test_renames_pass_through_a_dump(db, cluster):
    db.run("""
        CREATE SCHEMA skipped; CREATE TYPE skipped.other AS ENUM ('a');
        ALTER TYPE skipped.other RENAME VALUE 'a' TO 'b';
        CREATE TYPE mood AS ENUM ('sad')
    """)
    before = sketches(db, "'sad'::mood")
    db.run("ALTER TYPE mood RENAME VALUE 'sad' TO 'blue'")
    after = sketches(db, "'blue'::mood")
    copy, dump = cluster.database(extension=False), cluster.data.parent / f"{db.name}.sql"
    cluster.installation.run("pg_dump", "-d", cluster.conninfo(db.name), "-N", "skipped", "-f", dump)
    cluster.installation.run("psql", "-Xq", "-v", "ON_ERROR_STOP=1", "-d", cluster.conninfo(copy.name), "-f", dump)
    assert_refuses(copy, before, "'blue'::mood", "renamed")
    assert_holds(copy, after, "'blue'::mood")
    copy.close()


@pytest.fixture
def under(cluster, icu):
    made = {name: cluster.database(f"TEMPLATE template0 ENCODING 'UTF8' {it}") for name, it in LOCALES.items()}
    for db in made.values():
        db.run("CREATE EXTENSION citext")
    yield made
    for db in made.values():
        db.close()


def test_citext_under_another_locale_is_found_or_refused(under):
    for shape in [*SHAPES, KEYED]:
        jose, ian = shape.format("'JOSÉ'::citext"), shape.format("'IAN'::citext")
        for source, origin in under.items():
            accented, plain = sketches(origin, jose), sketches(origin, ian)
            for target, db in under.items():
                if source == target:
                    assert_holds(db, accented, jose)
                else:
                    assert_refuses(db, accented, jose, "locale")
                if (source == "turkish") == (target == "turkish"):
                    assert_holds(db, plain, ian)
                else:
                    for probe in uses(plain, ian)[:2]:
                        db.fails("22000", probe, says="Turkic")


def test_the_record_of_a_folding_does_not_depend_on_order_or_plan(db):
    db.run("CREATE EXTENSION citext; CREATE TABLE t AS SELECT unnest('{Al,JOSÉ,josé,Bo}'::citext[]) v")
    for kind in "hll", "bloom":
        builds = [f"SELECT {kind}_add_agg(v{order}) FROM t" for order in ("", " ORDER BY v", " ORDER BY v DESC")]
        builds.append(f"SELECT {kind}_merge_agg({kind}_add(NULL, v)) FROM t")
        assert len({db.value(sql) for sql in builds}) == 1
    assert db.row("SELECT approx_count_distinct(v), (sketch_info(hll_add_agg(v))).value_class FROM t") == (3, "citext")


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("probe", ["'ab   '", "'ab   '::varchar", "'ab '::text"])
def test_a_padded_probe_finds_a_char_n(db, shape, probe):
    stored, padded = sketches(db, shape.format("'ab'::char(5)")), shape.format(probe)
    assert db.value(f"SELECT bloom_contains({stored['bloom']}, {padded})")
    assert not db.value(f"SELECT bloom_contains({stored['bloom']}, {padded.replace('ab', 'ac')})")
    assert db.row(f"SELECT lower, upper FROM topk_frequency({stored['topk']}, {padded})") == (0, 1)


def test_padded_probes_of_a_large_stored_filter_and_of_mixed_rows(db):
    db.run("CREATE TABLE seen AS SELECT bloom_add_agg(n::char(8), 20000) b FROM generate_series(1, 20000) n")
    assert db.value("SELECT bool_and(bloom_contains(b, rpad(n::text, 8))) FROM seen, generate_series(1, 20000) n")
    assert db.value("SELECT bloom_contains(bloom_add(NULL, ('a '::text, 'b'::char(3))), ('a ', 'b  '))")
    many = "array_fill('a '::{}, ARRAY[99])"
    assert db.value(f"SELECT bloom_contains(bloom_add(NULL, {many.format('char(2)')}), {many.format('text')})")


def test_quoting_all_identifiers_changes_no_hash(db):
    db.run("""CREATE EXTENSION citext; CREATE TABLE users (username citext);
              CREATE INDEX ON users USING bloom_filter (username)""")
    quoting = db.connect()
    quoting.run("SET quote_all_identifiers = on; INSERT INTO users VALUES ('a')")
    assert quoting.value("SELECT username_exists('A')")
    for value in "'A'::citext", KEYED.format(1):
        assert sketches(quoting, value) == sketches(db, value)
    quoting.fails("22000", "SELECT hll_add(NULL, hll_empty())", says="hll_merge()")
