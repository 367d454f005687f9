"""What the extension installs, and that installing and calling it run no one else's code."""

import re
from pathlib import Path

import rollup_support as rollup
from harness.cluster import ROOT
from install_support import MEMBERS, foreign_dependencies, plant_overloads, record_search_paths


def test_every_object_has_a_comment(db):
    uncommented = db.column(f"""
        SELECT object.type || ' ' || object.identity {MEMBERS}
          AND NOT EXISTS (SELECT FROM pg_description WHERE classoid = classid AND objoid = objid)
          AND object.type NOT IN ('operator family', 'sequence')
          AND NOT EXISTS (SELECT FROM pg_type t LEFT JOIN pg_class c ON c.oid = typrelid
                          WHERE classid = 'pg_type'::regclass AND t.oid = objid
                            AND (typcategory = 'A' OR relkind <> 'c'))
    """)
    assert uncommented == []


def test_the_script_resolves_nothing_in_a_schema_that_others_can_write(cluster):
    db = cluster.database(extension=False)
    plant_overloads(db)
    paths = record_search_paths(db)
    db.run("CREATE EXTENSION pg_sketch")
    assert paths() == ["pg_catalog, pg_temp"]
    assert foreign_dependencies(db) == []
    rollup.check(rollup.ready(db))
    db.close()


def test_a_foreign_dependency_would_be_found(db):
    db.run("""CREATE FUNCTION mine() RETURNS int LANGUAGE sql RETURN 1;
              CREATE OR REPLACE FUNCTION sketch_internal.max_ranges() RETURNS integer LANGUAGE sql RETURN mine();
              ALTER TABLE sketch_internal.rollup ALTER max_groups SET DEFAULT mine()""")
    assert len(foreign_dependencies(db)) == 2


def unpinned(db):
    """Routines that look names up as they run, under the caller's search_path, and that any role can call."""
    return db.column(f"""
        SELECT object.identity || CASE WHEN prosecdef THEN ' as its owner' ELSE '' END
        FROM (SELECT objid, object.identity {MEMBERS} AND classid = 'pg_proc'::regclass) object
        JOIN pg_proc p ON p.oid = objid JOIN pg_language l ON l.oid = prolang
        WHERE lanname NOT IN ('c', 'internal', 'sketch_definer') AND prosqlbody IS NULL
          AND has_function_privilege('public', p.oid, 'EXECUTE') ORDER BY 1
    """)


def test_only_three_calls_keep_their_callers_search_path_and_they_keep_its_rights_too(db):
    as_caller = ["sketch.diagnose(pg_catalog.regclass,pg_catalog.text)", "sketch.refresh(pg_catalog.text,bigint)"]
    as_caller.insert(1, "sketch.import_history(pg_catalog.text,interval,pg_catalog.regclass)")
    assert unpinned(db) == as_caller
    db.run("ALTER FUNCTION sketch.diagnose SECURITY DEFINER; GRANT EXECUTE ON FUNCTION sketch_internal.noted TO PUBLIC")
    assert len(set(unpinned(db)) - set(as_caller)) == 2


def test_calls_ignore_a_search_path_that_shadows_the_catalog(db):
    rollup.ready(db)
    plant_overloads(db)
    db.run("""CREATE FUNCTION equal(text, text) RETURNS boolean LANGUAGE plpgsql AS $$BEGIN RAISE 'called'; END$$;
              CREATE OPERATOR = (LEFTARG = text, RIGHTARG = text, FUNCTION = equal)""")
    session = db.connect()
    session.run("SET search_path = public, pg_catalog")
    session.fails("P0001", "SELECT text 'a' = 'a'")
    rollup.add(session, "2024-03-02")
    rollup.check(session)
    rollup.refresh(session)
    session.run("SELECT sketch.reconcile('visits', 2), sketch.erase('visits', 'user_id', 7); TABLE sketch.rollups")


def test_a_file_of_sql_calls_only_what_comes_before_it(db):
    script = Path(db.cluster.installation.run("pg_config", "--sharedir").strip()) / "extension"
    script /= db.value("SELECT format('pg_sketch--%s.sql', extversion) FROM pg_extension WHERE extname = 'pg_sketch'")
    files = re.findall(r"(?ms)^-- (sql/\S+)\n(.*?)(?=^-- sql/|\Z)", script.read_text())
    assert sorted(name for name, _ in files if "/script/" not in name) == sorted(
        str(path.relative_to(ROOT)) for path in ROOT.glob("sql/*/*") if path.parent.name not in ("script", "migrations")
    )
    made, forward = set(), []
    for name, text in files:
        made |= set(re.findall(r"CREATE (?:OR REPLACE )?\w+ (sketch\w*\.\w+)", text))
        # Comments, hints and the templates that tables hold are not calls.
        code = "" if "/schema/" in name else re.sub(r"(?s)--[^\n]*|HINT = .*?;|call sketch\.|with sketch\.", "", text)
        forward += [
            (name, call) for call in re.findall(r"\b(sketch(?:_internal|_store)?\.\w+)\(", code) if call not in made
        ]
    assert forward == []
