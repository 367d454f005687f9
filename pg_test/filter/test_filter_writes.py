"""username_exists equals EXISTS through every way of changing a table."""

import random

import pytest

from filter_support import FILTER, USERS, assert_filter_answers, assert_table_answers, info, names, sign_up, taken


@pytest.fixture
def users(db):
    db.run(USERS)
    sign_up(db, 1, 100)
    assert_filter_answers(db)
    return db


def test_insert_copy_upsert_and_merge(users):
    with users.connection.cursor().copy("COPY users (username) FROM STDIN") as copy:
        copy.write("".join(f"u{i}\n" for i in range(101, 201)))
    users.run(f"INSERT INTO users {names(150, 300)} ON CONFLICT (username) DO UPDATE SET note = 'again'")
    users.run(
        f"MERGE INTO users USING ({names(250, 400)}) n ON username = name WHEN NOT MATCHED THEN INSERT VALUES (name)"
    )
    assert taken(users, 500) == 400


def test_renames_and_deletes(users):
    users.run("UPDATE users SET username = username || '00' WHERE username IN ('u2', 'u3')")
    users.run("DELETE FROM users WHERE username LIKE 'u9%'")
    assert users.row("SELECT username_exists('u2'), username_exists('u200'), username_exists('u9')") == (
        False,
        True,
        False,
    )
    assert taken(users, 400) == 89


def test_own_rows_savepoints_and_rollback(users):
    other = users.connect()
    users.run("BEGIN")
    sign_up(users, 101, 110)
    users.run("SAVEPOINT s")
    sign_up(users, 111, 9000)
    assert (taken(users, 9100), taken(other, 9100)) == (9000, 100)
    users.run("ROLLBACK TO s")
    assert taken(users, 9100) == 110
    users.run("ROLLBACK")
    assert taken(users, 9100) == 100
    sign_up(users, 101, 9000)
    assert taken(other, 9100) == 9000


@pytest.mark.parametrize(("end", "count"), [("COMMIT", 9000), ("ROLLBACK", 100)])
def test_prepared_transaction(users, end, count):
    users.run("BEGIN")
    sign_up(users, 101, 9000)
    users.run("PREPARE TRANSACTION 'filter'")
    assert taken(users, 9100) == 100
    users.run(f"{end} PREPARED 'filter'")
    assert taken(users, 9100) == count


@pytest.mark.parametrize(
    ("command", "left"),
    [
        ("TRUNCATE users", 0),
        ("VACUUM users", 99),
        ("VACUUM FULL users", 99),
        ("CLUSTER users USING users_username_key", 99),
        ("REINDEX TABLE users", 99),
        ("REINDEX INDEX CONCURRENTLY users_taken", 99),
        ("ALTER TABLE users SET UNLOGGED", 99),
        ("ALTER TABLE users ALTER username TYPE varchar(30)", 99),
        ("ALTER TABLE users ALTER username TYPE text USING username || '0'", 29),
        ("BEGIN; TRUNCATE users; SELECT username_exists('u2'); ROLLBACK", 99),
    ],
)
def test_maintenance(users, command, left):
    users.run("DELETE FROM users WHERE username = 'u1'")
    users.run(command)
    assert taken(users, 300) == left
    sign_up(users, 2001, 2100)
    assert taken(users, 300) == left
    assert users.value(f"SELECT bool_and(username_exists(name)) FROM ({names(2001, 2100)}) n")
    assert_filter_answers(users)


def test_trigger_sees_each_row_of_its_own_statement_while_the_filter_grows(users):
    users.run("""
        CREATE FUNCTION check_previous() RETURNS trigger LANGUAGE plpgsql AS $$
        BEGIN
            ASSERT username_exists(NEW.note), 'missed ' || NEW.note;
            RETURN NEW;
        END $$;
        CREATE TRIGGER check_previous BEFORE INSERT ON users FOR EACH ROW EXECUTE FUNCTION check_previous();
        INSERT INTO users SELECT 'u' || i, 'u' || i - 1 FROM generate_series(101, 9000) i
    """)
    assert info(users)["stages"] == 2


def test_cursor_keeps_its_snapshot(users):
    users.run(f"BEGIN; DECLARE c CURSOR FOR SELECT username_exists(name) FROM ({names(99, 102)}) n")
    assert users.value("FETCH c")
    users.run("DELETE FROM users; INSERT INTO users VALUES ('u101')")
    assert users.column("FETCH ALL c") == [True, False, False]


@pytest.mark.parametrize("change", ["ALTER TABLE users ADD serial_number serial", "TRUNCATE users"])
def test_cursor_whose_table_was_rewritten_under_it_is_refused(users, change):
    users.run("INSERT INTO users VALUES ('john')")
    users.run(f"BEGIN; DECLARE c CURSOR FOR SELECT username_exists('john'); {change}")
    assert users.value("SELECT username_exists('john') = EXISTS (SELECT FROM users WHERE username = 'john')")
    users.fails("55006", "FETCH c", says='table "users"')


def test_seeded_history(users):
    dice = random.Random(3)
    users.run("BEGIN; SAVEPOINT s")
    for _ in range(60):
        first = dice.randrange(1, 1500)
        some = names(first, first + dice.randrange(200))
        changes = [
            f"INSERT INTO users {some} ON CONFLICT DO NOTHING",
            f"INSERT INTO users {names(first * 999, first * 999 + 999, 'filler')} ON CONFLICT DO NOTHING",
            f"DELETE FROM users WHERE username IN ({some})",
            f"UPDATE users SET note = 'x' WHERE username IN ({some})",
            dice.choice(["SAVEPOINT s", "ROLLBACK TO s", "REINDEX INDEX users_taken"]),
            dice.choice(["COMMIT", "COMMIT", "ROLLBACK"]) + "; BEGIN; SAVEPOINT s",
        ]
        users.run(dice.choice(changes))
        taken(users, 1700)


def test_null_is_never_taken(users):
    users.run("INSERT INTO users VALUES (NULL), ('')")
    assert users.row("SELECT username_exists(NULL), key_exists(NULL, 'users_taken'), username_exists('')") == (
        False,
        False,
        True,
    )


def test_without_a_filter_the_table_answers(users):
    users.run("DROP INDEX users_taken")
    assert taken(users, 200) == 100
    assert_table_answers(users)
    users.run(FILTER)
    assert_filter_answers(users)
    users.run("ALTER TABLE users RENAME TO people; CREATE VIEW users AS SELECT * FROM people WHERE username > 'u9'")
    assert taken(users, 200) == 10


def test_temporary_table_and_materialized_view(db):
    db.run(f"CREATE MATERIALIZED VIEW users AS SELECT name AS username FROM ({names(1, 50)}) n WITH NO DATA; {FILTER}")
    db.fails("55000", "SELECT username_exists('u1')", says="not been populated")
    db.run("REFRESH MATERIALIZED VIEW users")
    assert taken(db, 100) == 50
    db.run(f"CREATE TEMP TABLE users (username text UNIQUE) ON COMMIT DELETE ROWS; {FILTER}")
    db.run("BEGIN")
    sign_up(db, 1, 7000)
    assert taken(db, 7100) == 7000
    assert_filter_answers(db)
    db.run("COMMIT")
    assert taken(db, 100) == 0


def test_search_path_is_followed_from_call_to_call(users):
    users.run("CREATE SCHEMA other; SET search_path = other, public;" + USERS + "INSERT INTO users VALUES ('only')")
    users.run("""DO $$ BEGIN FOR i IN 1..4 LOOP
        PERFORM set_config('search_path', CASE i % 2 WHEN 0 THEN 'other, public' ELSE 'public' END, true);
        ASSERT username_exists('only') = (i % 2 = 0) AND username_exists('only', 'users_taken') = (i % 2 = 0);
    END LOOP; END $$""")
    users.run('ALTER SCHEMA other RENAME TO "Odd ""one"""; SET search_path = "Odd ""one""", public')
    assert users.value("SELECT username_exists('only')")


def test_view_outlasts_reindex_concurrently(users):
    users.run("CREATE VIEW asks AS SELECT username_exists('u1', 'users_taken') AND key_exists('u2', 'users_taken')")
    users.run("REINDEX INDEX CONCURRENTLY users_taken")
    assert users.value("TABLE asks")
