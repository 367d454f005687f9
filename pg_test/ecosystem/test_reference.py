"""Holds docs/sketch-schema.md against the catalog: every call and view, with its arguments, defaults and columns."""

import re

import pytest

from harness import pages
from harness.cluster import ROOT

PAGE = ROOT / "docs/sketch-schema.md"
SIGNATURE = re.compile(r"^(CALL )?([\w.]+)\((.*?)\)(?: RETURNS ([^\n]+))?$", re.M | re.S)

# Schema sketch, and what the page's own example puts beside its source.
LISTED = """
    (SELECT oid AS namespace, CASE nspname WHEN 'sketch' THEN 'sketch.' ELSE '' END AS prefix,
            CASE nspname WHEN 'sketch' THEN '%' ELSE 'visits%' END AS pattern
     FROM pg_namespace WHERE nspname IN ('sketch', 'public')) listed
"""
ROUTINES = f"""
    SELECT prefix || proname, prokind = 'p', pg_get_function_arguments(p.oid),
           CASE WHEN prokind = 'p' THEN '' WHEN proretset AND NOT is_listed_view THEN 'rows'
                ELSE pg_get_function_result(p.oid) END,
           CASE WHEN NOT is_listed_view THEN prorettype END
    FROM {LISTED} JOIN pg_proc p ON pronamespace = namespace AND proname LIKE pattern,
         LATERAL (SELECT EXISTS (SELECT FROM pg_class WHERE reltype = prorettype AND relkind = 'v'
                                                        AND relnamespace = 'sketch'::regnamespace)) v(is_listed_view)
"""
OUTPUTS = f"""
    SELECT prefix || proname, name, type::regtype::text
    FROM {LISTED} JOIN pg_proc ON pronamespace = namespace AND proname LIKE pattern,
         unnest(proargnames, proallargtypes, proargmodes) argument(name, type, mode)
    WHERE mode IN ('o', 'b', 't')
"""
VIEWS = f"""
    SELECT prefix || relname, reltype FROM {LISTED} JOIN pg_class ON relnamespace = namespace AND relname LIKE pattern
    WHERE relkind IN ('r', 'p', 'v', 'm')
"""
FIELDS = """
    SELECT attname, atttypid::regtype::text FROM pg_attribute JOIN pg_type ON typrelid = attrelid
    WHERE pg_type.oid = %s AND attnum > 0 AND NOT attisdropped
"""


@pytest.fixture
def example(db):
    for sql, _ in pages.statements(*pages.blocks(PAGE)):
        db.run(sql)
    return db


def entries(page):
    """The text under each ### heading, by each name in that heading."""
    sections = re.findall(r"^### ([^\n]*)\n(.*?)(?=^#|\Z)", page, re.M | re.S)
    return {name: text for heading, text in sections for name in re.findall(r"`(.*?)`", heading)}


def installed(db):
    facts = set()
    row_types = db.rows(VIEWS)
    for name, is_procedure, arguments, result, row_type in db.rows(ROUTINES):
        facts.add((name, "procedure" if is_procedure else "function", arguments, result))
        row_types.append((name, row_type))
    facts |= {(name, "column", *field) for name, row_type in row_types for field in db.rows(FIELDS, [row_type])}
    return facts | {(name, "column", *field) for name, *field in db.rows(OUTPUTS)}


def as_the_server_spells(db, kind, arguments):
    with db.connection.transaction(force_rollback=True):
        returns = "RETURNS void" if kind == "function" else ""
        db.run(f"CREATE {kind} pg_temp.documented({arguments}) {returns} LANGUAGE plpgsql AS 'BEGIN END'")
        return db.value("SELECT pg_get_function_arguments('pg_temp.documented'::regproc)")


def documented(db, page):
    facts = set()
    for name, text in entries(page).items():
        for block in re.findall(r"^```text\n(.*?)^```", text, re.M | re.S):
            for call, routine, arguments, result in SIGNATURE.findall(block):
                kind = "procedure" if call else "function"
                if routine == name:
                    result = result.replace("timestamptz", "timestamp with time zone")
                    facts.add((name, kind, as_the_server_spells(db, kind, arguments), result))
        for cell in re.findall(r"^\| (`.*?) \|", text, re.M):
            for column, type_name in re.findall(r"`(\w+) ?(.*?)`", cell):
                facts.add((name, "column", column, db.value("SELECT %s::regtype::text", [type_name])))
    return facts


def test_the_page_has_every_signature_and_column_and_no_others(example):
    on_page, in_catalog = documented(example, PAGE.read_text()), installed(example)
    assert sorted(in_catalog - on_page) == [], "missing from the page"
    assert sorted(on_page - in_catalog) == [], "on the page, but not installed"
    assert set(entries(PAGE.read_text())) == {name for name, *_ in in_catalog}


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("sketch.f", "CREATE FUNCTION sketch.f() RETURNS int RETURN 1"),
        ("sketch.p", "CREATE PROCEDURE sketch.p() BEGIN ATOMIC END"),
        ("sketch.v", "CREATE VIEW sketch.v AS SELECT 1 AS one"),
        ("sketch.close", "CREATE FUNCTION sketch.close(rollup text, k int) RETURNS timestamptz RETURN now()"),
        # Other entries have these names.
        ("sketch.buckets", "ALTER VIEW sketch.buckets RENAME built_at TO checked_at"),
        ("sketch.plan", "ALTER TYPE sketch.plan_piece ADD ATTRIBUTE events bigint"),
        ("visits_1_day", "ALTER VIEW visits_1_day RENAME is_final TO is_current"),
    ],
)
def test_a_change_to_the_catalog_is_noticed(example, name, change):
    example.run(change)
    assert {name for name, *_ in installed(example) - documented(example, PAGE.read_text())} == {name}


def test_each_entry_says_who_may_call_it_and_where_to_read_more():
    for name, text in entries(PAGE.read_text()).items():
        assert "**Who:**" in text and re.search(r"\]\([\w-]+\.md", text), name


def anchors(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in re.findall(r"^#+ (.*)", prose, re.M)}


def test_links_between_pages_lead_somewhere():
    broken = []
    for page in [pages.README, *ROOT.glob("docs/*.md")]:
        for file, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {file}#{anchor}")
    assert broken == []
