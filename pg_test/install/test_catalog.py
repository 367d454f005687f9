"""What the extension installs."""

MEMBERS = """
    FROM pg_depend, pg_identify_object(classid, objid, 0) AS object
    WHERE refclassid = 'pg_extension'::regclass AND deptype = 'e'
      AND refobjid = (SELECT oid FROM pg_extension WHERE extname = 'pg_sketch')
"""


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


def test_security_definer_functions_pin_their_search_path(db):
    unpinned = db.column(f"""
        SELECT object.identity {MEMBERS} AND classid = 'pg_proc'::regclass
          AND objid IN (SELECT oid FROM pg_proc
                        WHERE prosecdef AND coalesce(proconfig::text, '') !~ 'search_path=[^"]*pg_temp')
    """)
    assert unpinned == []
