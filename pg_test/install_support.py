"""Traps for an install or update script, and what it leaves in the catalogs."""

import itertools
import re

MEMBERS = """
    FROM pg_depend, pg_identify_object(classid, objid, 0) AS object
    WHERE refclassid = 'pg_extension'::regclass AND deptype = 'e'
      AND refobjid = (SELECT oid FROM pg_extension WHERE extname = 'pg_sketch')
"""


def plant_overloads(db):
    """Functions in schema public that fit the calls of a script better than PostgreSQL's own, and that raise."""
    signatures = [
        f"format(text, {', '.join(types)})"
        for count in [1, 2, 3]
        for types in itertools.product(["text", "integer"], repeat=count)
    ]
    signatures += ["unnest(integer[])", "array_to_string(text[], text)", "concat_ws(text, text, text)", "hll_add(text)"]
    for signature in signatures:
        db.run(f"CREATE FUNCTION public.{signature} RETURNS text LANGUAGE plpgsql AS $$BEGIN RAISE 'called'; END$$")


def record_search_paths(db):
    """Gives a function that lists the search paths under which the statements of a script have run."""
    db.run("""
        CREATE TABLE public.paths (path text);
        CREATE FUNCTION public.record_path() RETURNS event_trigger LANGUAGE plpgsql AS $$ BEGIN
            INSERT INTO public.paths SELECT current_setting('search_path') WHERE tg_tag !~ 'EXTENSION';
        END $$;
        CREATE EVENT TRIGGER record_path ON ddl_command_start EXECUTE FUNCTION public.record_path()
    """)

    def recorded():
        db.run("DROP EVENT TRIGGER record_path")
        return db.column("SELECT DISTINCT path FROM public.paths")

    return recorded


def foreign_dependencies(db):
    """What the extension's members, or their rules, defaults and the like, need that is not theirs or PostgreSQL's."""
    return db.rows("""
        WITH RECURSIVE ours(classid, objid) AS (
            SELECT tableoid, oid FROM pg_extension WHERE extname = 'pg_sketch'
            UNION SELECT d.classid, d.objid FROM ours o
            JOIN pg_depend d ON (d.refclassid, d.refobjid) = (o.classid, o.objid) AND d.deptype IN ('e', 'i', 'a'))
        SELECT pg_describe_object(classid, objid, objsubid), pg_describe_object(refclassid, refobjid, refobjsubid)
        FROM ours JOIN pg_depend USING (classid, objid)
        WHERE refobjid >= 16384 AND (refclassid, refobjid) NOT IN (TABLE ours)
          AND (refclassid, refobjid) NOT IN (SELECT 'pg_namespace'::regclass, extnamespace FROM pg_extension)
    """)


def schema_of(db):
    """Every statement that would make the database again, with the members of extensions, less their OIDs."""
    text = db.cluster.installation.run("pg_dump", "--schema-only", "--binary-upgrade", db.cluster.conninfo(db.name))
    numbered = r"\\(un)?restrict|.*_set_(next|missing)_|-- set missing|SET relfrozenxid|WHERE oid = '\d"
    text = re.sub(r"'\{\d+\}'", "", re.sub(rf"(?m)^({numbered}).*\n", "", text))
    return sorted(re.sub(r"\n+", "\n", text).split("\n-- Name: "))
