"""The extension in a schema of the user's choice, and what DROP EXTENSION leaves of it."""

import re

import pytest

import rollup_support as rollup
from harness import pages

# A capital, a space, a dot, a comma, a letter outside ASCII, and what format() would take for a placeholder.
SCHEMA = '"Odd.one, 100%s é"'
INSTALL = (
    f"CREATE SCHEMA {SCHEMA}; GRANT USAGE ON SCHEMA {SCHEMA} TO PUBLIC; CREATE EXTENSION pg_sketch SCHEMA {SCHEMA}"
)
ON_PATH = f"SET search_path = public, {SCHEMA}"


@pytest.fixture
def odd(cluster):
    db = cluster.database(extension=False)
    db.run(INSTALL)
    yield db
    db.close()


def qualifier(db):
    """Gives a function that writes the schema before each of the extension's functions, types and operators in SQL."""
    functions = "|".join(
        db.column("SELECT DISTINCT proname FROM pg_proc WHERE pronamespace = %s::regnamespace", [SCHEMA])
    )
    names = re.compile(rf"(?:\bpublic\.|(?<![\w.]))((?:{functions})(?=\()|(?<=::)(?:hll|bloom|topk)\b)")

    def qualified(sql):
        def name(found):
            is_in_json = sql.endswith('": "', 0, found.start())
            return (SCHEMA.replace('"', '\\"') if is_in_json else SCHEMA) + "." + found[1]

        return names.sub(name, sql).replace("OPERATOR(", f"OPERATOR({SCHEMA}.")

    return qualified


def test_every_page_runs(new_cluster):
    """Calls into schema sketch and filter look-ups run off the path; the rest may name types and operators bare."""
    # Pages create roles, so they cannot run twice on one server.
    cluster = new_cluster()
    for page in pages.PAGES:
        db = cluster.database(extension=False)
        db.run(INSTALL)
        qualified = qualifier(db)
        for sql, expected in pages.statements(*pages.blocks(page)):
            if not sql.lstrip().startswith("CREATE EXTENSION pg_sketch"):
                db.run("RESET search_path" if re.search(r"\bsketch\.|_exists\(|bloom_filter", sql) else ON_PATH)
                pages.check(db, qualified(sql), expected)
        db.close()


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("approx_count_distinct(n % 7)", 7),
        ("hll_estimate(hll_add(hll_add_agg(n)::hll(11) OPERATOR(||) hll_empty(), 0))", 101),
        ("hll_add_agg(n)::bytea::hll OPERATOR(=) hll_add_agg(101 - n)::text::hll", True),
        ("count(DISTINCT hll_add(NULL, n % 3))", 3),
        ("(hll_overlap(hll_add_agg(n), hll_add_agg(n + 60))).common", 40),
        ("hll_estimate(hll_add_agg(sketch_keyed(n, repeat('secret', 6))))", 100),
        ("OPERATOR(#) (hll_add_agg(hll_hash_integer(n % 5)) OPERATOR(||) hll_hash_integer(9))", 6),
        ("hll_cardinality(hll_export(hll_add_agg(hll_hash_any(n % 5)))::hll)", 5),
        ("bloom_contains(bloom_add_agg(n), 7) AND NOT bloom_contains(bloom_add_agg(n), 0)", True),
        ("(topk_frequency(topk_add_agg(n % 4), 1)).count", 25),
    ],
)
def test_the_types_work_off_the_path(odd, query, expected):
    assert odd.value(qualifier(odd)(f"SELECT {query} FROM generate_series(1, 100) n")) == expected


def use_everything(db):
    rollup.create_rollup(db)
    rollup.refresh(db)
    rollup.add(db, "2024-03-02")
    db.run("CREATE INDEX seen ON events USING bloom_filter (user_id); ANALYZE events")
    db.run("REINDEX INDEX seen")
    db.run(qualifier(db)("CREATE MATERIALIZED VIEW kept AS SELECT hll_add_agg(user_id) AS users FROM events"))


def test_a_dump_restores_off_the_path(odd):
    rollup.create_partitioned_events(odd)
    rollup.fill(odd)
    use_everything(odd)
    restored = odd.cluster.dump_and_restore(odd)
    rollup.add(restored, "2024-04-02", user_id=5000)
    rollup.refresh(restored)
    assert restored.value(f"SELECT {SCHEMA}.key_exists(5000, 'seen')")
    assert restored.value(f"SELECT {SCHEMA}.hll_estimate(users) FROM kept") == rollup.count(restored) - 1 == 401
    restored.run(ON_PATH)
    rollup.check(restored)
    restored.close()


def catalog_sizes(db):
    """Rows in each of the database's own catalogs, statistics aside, and what it owns or grants in the shared one."""
    catalogs = db.column("""
        SELECT relname FROM pg_class WHERE relnamespace = 'pg_catalog'::regnamespace AND relkind = 'r'
          AND NOT relisshared AND relname <> 'pg_statistic'
    """)
    catalogs.append("pg_shdepend WHERE dbid = (SELECT oid FROM pg_database WHERE datname = current_database())")
    return {catalog: db.value(f"SELECT count(*) FROM {catalog}") for catalog in catalogs}


@pytest.mark.parametrize("in_use", [False, True])
def test_drop_extension_leaves_nothing(cluster, in_use):
    db = cluster.database(extension=False)
    rollup.create_partitioned_events(db)
    rollup.fill(db)
    db.run(f"CREATE SCHEMA {SCHEMA}")
    before = catalog_sizes(db)
    # The second round runs in a session that has seen the first one's objects.
    for _ in range(2):
        db.run(f"CREATE EXTENSION pg_sketch SCHEMA {SCHEMA}")
        if in_use:
            use_everything(db)
            db.fails("2BP01", "DROP EXTENSION pg_sketch")
        db.run("DROP EXTENSION pg_sketch" + " CASCADE" * in_use)
        assert catalog_sizes(db) == before
        rollup.add(db, "2024-04-02")
    assert db.value("SELECT count(*) FROM events") == 2002 + 2 * in_use
    db.close()
