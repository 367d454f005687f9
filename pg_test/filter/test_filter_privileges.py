"""No function tells a role what its own SELECT would not."""

import pytest

from filter_support import USERS, assert_filter_answers, assert_table_answers, damage, info, sign_up, taken

CALLS = ["username_exists(%s)", "username_exists(%s, 'users_taken')", "key_exists(%s, 'users_taken'::regclass)"]


@pytest.fixture
def guest(db):
    """A connection of a role with no privileges, which is named after the database."""
    db.run(f"{USERS} CREATE ROLE {db.name} LOGIN")
    sign_up(db, 1, 100)
    assert_filter_answers(db)
    return db.connect(db.name)


def assert_refused(session, calls=CALLS):
    for call in calls:
        for name in ["u1", "free", None]:
            session.fails("42501", f"SELECT {call}", [name], says="permission denied")


def test_select_is_needed_for_taken_and_free_names_alike(db, guest):
    assert_refused(guest)
    db.run(f"GRANT SELECT (note), INSERT ON users TO {db.name}")
    assert_refused(guest)
    db.run(f"GRANT SELECT (username) ON users TO {db.name}")
    assert taken(guest, 200) == 100
    assert_filter_answers(guest)
    db.run("CREATE INDEX partial ON users USING bloom_filter (username) WHERE note IS NULL")
    db.run(f"REVOKE SELECT (note) ON users FROM {db.name}")
    assert_refused(guest, ["key_exists(%s, 'partial')"])
    db.run(f"REVOKE ALL ON users FROM {db.name}")
    assert_refused(guest)


def test_schema_usage_is_needed(db, guest):
    db.run(f"GRANT SELECT ON users TO {db.name}; CREATE SCHEMA closed; ALTER TABLE users SET SCHEMA closed")
    oid = db.value("SELECT 'closed.users_taken'::regclass::oid")
    assert_refused(guest, ["key_exists(%s, 'closed.users_taken')", f"key_exists(%s, {oid}::regclass)"])


def test_role_changed_between_calls(db, guest):
    loop = f"""DO $$ BEGIN FOR i IN 1..2 LOOP
        ASSERT NOT username_exists('free');
        SET LOCAL ROLE {db.name};
    END LOOP; END $$"""
    db.fails("42501", loop, says="permission denied for table users")


def test_row_security(db, guest):
    db.run(f"GRANT SELECT ON users TO {db.name}")
    assert taken(guest, 200) == 100
    db.run("ALTER TABLE users ENABLE ROW LEVEL SECURITY; CREATE POLICY p ON users USING (username LIKE 'u9%')")
    assert (taken(guest, 200), taken(db, 200)) == (11, 100)
    assert_table_answers(guest)
    guest.run("SET row_security = off")
    guest.fails("42501", "SELECT username_exists('free')", says="row-level security")
    db.run(f"ALTER TABLE users OWNER TO {db.name}")
    assert taken(guest, 200) == 100
    db.run("ALTER TABLE users FORCE ROW LEVEL SECURITY")
    guest.run("RESET row_security")
    assert taken(guest, 200) == 11


def test_security_definer_function_lends_the_answer_alone(db, guest):
    db.run("""CREATE FUNCTION is_taken(name text) RETURNS boolean STABLE SECURITY DEFINER
              SET search_path = pg_catalog, pg_temp RETURN public.username_exists(name, 'public.users_taken')""")
    assert guest.row("SELECT is_taken('u1'), is_taken('free')") == (True, False)
    assert_refused(guest)


@pytest.mark.parametrize("grant", ["ALTER TABLE users OWNER TO", "GRANT pg_monitor TO"])
def test_inspection_is_for_owners_and_monitors(db, guest, grant):
    db.run(f"GRANT ALL ON users TO {db.name}")
    for function in ["bloom_filter_info", "bloom_filter_verify"]:
        guest.fails("42501", f"SELECT * FROM {function}('users_taken')", says="owner of its table")
    db.run(f"{grant} {db.name}")
    assert (info(guest)["keys"], damage(guest)) == (100, [])
