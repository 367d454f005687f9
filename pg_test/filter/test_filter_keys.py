"""Types, expressions, predicates, several columns, partitions and children."""

import pytest

from filter_support import FILTER, USERS, assert_filter_answers, assert_table_answers, names, sign_up, taken


def keyed(db, columns, rows, keys):
    db.run(f"CREATE TABLE t ({columns}); INSERT INTO t VALUES {rows}; CREATE INDEX f ON t USING bloom_filter {keys}")


@pytest.mark.parametrize(
    ("column", "stored", "present", "absent"),
    [
        ("varchar(4)", "'john'", ["'john'", "'john'::varchar", "'john'::name"], ["'johnny'", "'john '", "'John'"]),
        ("char(6)", "'john'", ["'john'", "'john  '"], ["'joh'", "'john  x'"]),
        ("name", "'john'", ["'john'"], ["'John'"]),
        ("int2", "2", ["2", "2::int8", "2.00", "'2'"], ["65538", "2.4", "1.5", "1e30", "'NaN'::numeric"]),
        ("int4", "-7", ["-7", "(-7)::int2", "(-7)::int8"], ["4294967289", "7"]),
        ("int8", "5e9", ["5000000000", "5e9"], ["705032704"]),
        ("numeric(5, 1)", "1.0", ["1", "1.000"], ["1.04"]),
        ("float8", "0", ["0", "'-0'::float8", "0::float4"], ["1e-300"]),
        ("interval", "'1 day'", ["'24 hours'", "interval '1440 min'"], ["'25 hours'"]),
        ("date", "'2026-01-03'", ["'Jan 3 2026'"], ["'2026-01-04'"]),
        ("timestamptz", "'2026-01-03'", ["date '2026-01-03'", "'2026-01-03 01:00+01'"], ["'2026-01-03 01:00'"]),
        ("uuid", f"'{'a' * 32}'", [f"'{'A' * 32}'"], [f"'{'b' * 32}'"]),
        ("jsonb", """'{"a": 1, "b": 2}'""", ["""'{"b":2.0,"a":1}'"""], ["'{}'"]),
        ("int8[]", "'{1,2}'", ["ARRAY[1::int8, 2]", "'{1,2}'"], ["'{2,1}'"]),
        ("text", "repeat('long', 1e5::int)", ["repeat('long', 1e5::int)", "(TABLE t)"], ["repeat('long', 99999)"]),
    ],
)
def test_probe_is_converted_to_the_column_type(db, column, stored, present, absent):
    keyed(db, f"k {column}", f"({stored})", "(k)")
    for probe in present + absent:
        expected = probe in present
        assert db.row(f"SELECT key_exists({probe}, 'f'), EXISTS (SELECT FROM t WHERE k = {probe})") == (expected,) * 2


def test_parameters_and_named_arguments(db):
    keyed(db, "k text", "('john')", "(k)")
    assert db.value("SELECT key_exists(%s, %s) AND username_exists(%s, %s)", ["john", "f"] * 2)
    assert db.value("SELECT key_exists(index_name => 'Public.F', key => 'john')")
    assert db.value("SELECT username_exists(name => 'john', index_name => 'f'::regclass)")
    db.run("CREATE TABLE u AS SELECT 'mary' AS k; CREATE INDEX g ON u USING bloom_filter (k)")
    assert db.column("SELECT key_exists('john', i) FROM unnest('{f,g,f}'::text[]) i") == [True, False, True]


def test_domain_checks_do_not_apply_to_the_probe(db):
    db.run("CREATE DOMAIN login AS text NOT NULL CHECK (length(VALUE) > 3)")
    keyed(db, "k login", "('john')", "(k)")
    assert db.column("SELECT key_exists(k, 'f') FROM unnest('{john,x,NULL}'::text[]) k") == [True, False, False]
    assert db.value("SELECT key_exists('john'::login, 'f')")


def test_citext_ignores_case_even_off_the_search_path(db):
    db.run("CREATE SCHEMA hidden; CREATE EXTENSION citext SCHEMA hidden")
    db.run(USERS + "INSERT INTO users VALUES ('John')")
    assert not db.value("SELECT username_exists('JOHN')")
    # This changes equality without rewriting the table.
    db.run("ALTER TABLE users ALTER username TYPE hidden.citext")
    assert db.value("SELECT username_exists('JOHN'::text) AND key_exists('jOHN'::hidden.citext, 'users_taken')")
    assert_filter_answers(db)
    db.run("DROP INDEX users_taken")
    assert db.value("SELECT username_exists('JOHN')")


def test_filter_with_a_stricter_collation_than_its_column_is_not_used(db, icu):
    db.run("CREATE COLLATION anycase (provider = icu, locale = 'und-u-ks-level2', deterministic = false)")
    db.run("CREATE TABLE users (username text COLLATE anycase); INSERT INTO users VALUES ('John')")
    db.run('CREATE INDEX exact ON users USING bloom_filter (username COLLATE "C")')
    assert db.row("SELECT username_exists('JOHN'), username_exists('JOHN', 'exact')") == (True, False)
    assert db.value("SELECT username_exists('John', 'exact')")
    with pytest.raises(Exception, match="anycase"):
        db.run(FILTER)


def test_expression_and_predicate(db):
    db.run("CREATE TABLE accounts (deleted bool, login varchar(20)); CREATE INDEX ON accounts (lower(login))")
    db.run("CREATE INDEX accounts_taken ON accounts USING bloom_filter (lower(login)) WHERE NOT deleted")
    db.run("INSERT INTO accounts SELECT i % 2 = 0, 'U' || i FROM generate_series(1, 100) i")
    ours, plain = (
        "username_exists(name, 'accounts_taken')",
        "SELECT FROM accounts WHERE lower(login) = name AND NOT deleted",
    )
    assert taken(db, 200, ours, plain) == 50
    db.run("UPDATE accounts SET deleted = NOT deleted WHERE login IN ('U1', 'U2', 'U4')")
    assert taken(db, 200, "username_exists(upper(name), 'accounts_taken')", plain) == 51
    assert_filter_answers(db, ours)


@pytest.mark.parametrize("keys", ["(username) WHERE note = 'x'", "(upper(username))", "(note)", "(username, note)"])
def test_filter_of_other_keys_does_not_answer_for_usernames(db, keys):
    db.run(f"CREATE TABLE users (username text, note text); CREATE INDEX ON users USING bloom_filter {keys}")
    sign_up(db, 1, 50)
    assert taken(db, 100) == 50


@pytest.mark.parametrize(
    ("columns", "row", "key", "present", "absent"),
    [
        ("d jsonb", """'{"mail": "A@b"}'""", "lower(d ->> 'mail')", ["'a@B'", """'{"mail": "a@b"}'::jsonb"""], "'1'"),
        ("a text, b text", "'Jo', 'Hn'", "lower(a || b)", ["'JOHN'"], "'Jo'"),
        ("a text", "'john'", "md5(a)::uuid", ["'john'", "md5('john')::uuid"], "'mary'"),
        ("a text", "NULL", "coalesce(a, '')", ["NULL", "''"], "'x'"),
        ("a text", "'É'", 'lower(a COLLATE "C")', ["'É'"], "'é'"),
        ("a text", "'x'", "CASE a WHEN 'x' THEN 'y' ELSE a END", ["'x'", "'y'"], "'z'"),
        ("a int", "17", "a % 10", ["27", "7::int8", "'37'"], "8"),
        ("a timestamp", "'2026-01-03 10:00'", "a::date", ["date '2026-01-03'", "'2026-01-03 11:00'"], "'2026-01-04'"),
    ],
)
def test_probe_stands_for_the_input_of_an_expression(db, columns, row, key, present, absent):
    keyed(db, columns, f"({row})", f"(({key}))")
    assert [db.value(f"SELECT key_exists({probe}, 'f')") for probe in [*present, absent]] == [True] * len(present) + [
        False
    ]


def test_settings_do_not_change_what_an_index_means(db):
    keyed(db, "k text, born date", "('John', '2026-03-01')", "(lower(k)) WHERE born > '2026-02-10'")
    db.run("CREATE FUNCTION public.lower(text) RETURNS text RETURN 'other'; SET datestyle = 'SQL, DMY'")
    assert db.value("SELECT key_exists('JOHN', 'f')")
    db.run("SET search_path = public, pg_catalog; SET datestyle = 'SQL, MDY'; DISCARD PLANS")
    assert db.value("SELECT key_exists('JOHN', 'f')")


def test_several_columns(db):
    keyed(db, "login text, tenant int2", "('John', 7), ('Mary', 8), (NULL, 9)", "(tenant, lower(login))")
    db.run("CREATE TYPE pair AS (gone int, t int8, l text); ALTER TYPE pair DROP ATTRIBUTE gone")
    for probe in ["(7, 'JOHN')", "('8', 'mary'::varchar)", "(7, 'john')::pair"]:
        assert db.value(f"SELECT key_exists({probe}, 'f')")
    for probe in ["(8, 'john')", "(9, NULL)", "(70000, 'john')", "NULL"]:
        assert db.value(f"SELECT key_exists({probe}, 'f')") is False
    assert db.value(
        "SELECT bool_and(key_exists(CASE WHEN i > 1 THEN (7, 'john') ELSE (8.0, 'mary') END, 'f'))"
        " FROM generate_series(1, 2) i"
    )
    assert_filter_answers(db, "key_exists((7, name), 'f')")
    db.fails("42804", "SELECT key_exists('john', 'f')", says="has 2 keys")
    db.fails("42804", "SELECT key_exists((1, 'a', 3), 'f')", says="a row of 3")


def test_row_type_altered_between_calls(db):
    keyed(db, "a int, b int", "(1, 2)", "(a, b)")
    db.run("""
        CREATE TYPE pair AS (a text, b text);
        CREATE FUNCTION made() RETURNS pair LANGUAGE plpgsql AS $$ BEGIN RETURN '(1,2)'::text::pair; END $$;
        DO $$ BEGIN FOR i IN 1..2 LOOP
            ASSERT key_exists(made(), 'f');
            ALTER TYPE pair ALTER ATTRIBUTE a TYPE int8;
        END LOOP; END $$
    """)


def test_partitions(db):
    db.run(f"""
        CREATE TABLE users (id int, username text) PARTITION BY LIST (id);
        CREATE INDEX ON users (username); {FILTER}
    """)
    assert taken(db, 10) == 0
    db.run(f"""
        CREATE TABLE one PARTITION OF users FOR VALUES IN (1);
        CREATE TABLE two PARTITION OF users DEFAULT PARTITION BY HASH (username);
        CREATE TABLE two_0 PARTITION OF two FOR VALUES WITH (MODULUS 2, REMAINDER 0);
        CREATE TABLE two_1 PARTITION OF two FOR VALUES WITH (MODULUS 2, REMAINDER 1);
        INSERT INTO users SELECT i % 3, 'u' || i FROM generate_series(1, 300) i;
        CREATE TABLE late AS SELECT name AS username, 9 AS id FROM ({names(301, 350)}) n
    """)
    db.run("UPDATE users SET id = 1 WHERE id = 0")
    assert taken(db, 400) == 300
    db.run("ALTER TABLE users ATTACH PARTITION late FOR VALUES IN (9)")
    assert taken(db, 400) == taken(db, 400, "key_exists(name, 'users_taken')") == 350
    assert_filter_answers(db)
    assert db.row("SELECT count(*), sum(keys) > 340 FROM bloom_filter_info('users_taken')") == (4, True)
    assert db.rows("SELECT * FROM bloom_filter_verify('users_taken')") == []
    db.run("ALTER TABLE users DETACH PARTITION late")
    assert taken(db, 400) == 300


def test_inheritance_children(db):
    db.run(USERS)
    sign_up(db, 1, 10)
    assert_filter_answers(db)
    db.connect().run("CREATE TABLE staff (note text, username text); ALTER TABLE staff INHERIT users")
    sign_up(db, 11, 20, "staff")
    assert taken(db, 30) == taken(db, 30, "key_exists(name, 'users_taken')") == 20
    # Its first column is not the parent's first.
    db.run("CREATE INDEX ON staff USING bloom_filter (note)")
    assert taken(db, 30) == 20
    assert_table_answers(db)
    db.run("CREATE INDEX ON staff USING bloom_filter (username)")
    assert_filter_answers(db)
    assert taken(db, 30) == 20
    db.connect().run(
        "CREATE TEMP TABLE guests () INHERITS (users); INSERT INTO guests VALUES ('u21');"
        + FILTER.replace("users", "guests")
    )
    assert taken(db, 30) == 20


def test_children_that_timescaledb_may_have_compressed_are_not_trusted(db):
    """A row in pg_extension stands in for the extension."""
    db.run(USERS + "CREATE TABLE chunk () INHERITS (users); CREATE INDEX ON chunk USING bloom_filter (username)")
    assert_filter_answers(db)
    db.run("CREATE EXTENSION citext; UPDATE pg_extension SET extname = 'timescaledb' WHERE extname = 'citext'")
    assert_table_answers(db.connect())
    db.run("DROP TABLE chunk")
    assert_filter_answers(db)


@pytest.mark.parametrize("column", ["mood", "mood[]", "moods", "pair", "pair[]"])
def test_types_whose_hash_can_change_are_refused(db, column):
    db.run("CREATE TYPE mood AS ENUM ('ok'); CREATE DOMAIN moods AS mood[]; CREATE TYPE pair AS (a int, b int)")
    db.run(f"CREATE TABLE t (k {column})")
    db.fails("0A000", "CREATE INDEX ON t USING bloom_filter (k)", says=f"{column}: ")


def test_bad_calls(db):
    db.fails("42P01", "SELECT username_exists('a')", says='"users" does not exist')
    db.run("CREATE TABLE users (id int PRIMARY KEY); CREATE INDEX f ON users USING bloom_filter (id)")
    db.run("CREATE INDEX g ON users USING bloom_filter ((id % 10))")
    db.fails("42703", "SELECT username_exists('a')", says='column "username"')
    db.fails("42P01", "SELECT key_exists(1, 'nowhere')", says='"nowhere" does not exist')
    db.fails("42704", "SELECT key_exists(1, 99999999::regclass)", says="99999999")
    db.fails("22004", "SELECT key_exists(1, NULL)", says="index_name")
    db.fails("22P02", "SELECT key_exists('one', 'f')", says='"one"')
    db.fails("42804", "SELECT key_exists(now(), 'f')", says="Cast the value to integer")
    db.fails("22003", "SELECT key_exists(1.5, 'g')", says="1.5 is not a value of type integer")
    for call in ["key_exists(1, %s)", "bloom_filter_info(%s)", "bloom_filter_verify(%s)"]:
        for name in ["users", "users_pkey"]:
            db.fails("42809", f"SELECT {call}", [name], says=f'"{name}" is not a bloom_filter index')
    for option in ["capacity = 0", "capacity = 1e12", "fp_rate = 0", "fp_rate = 0.9", "fp_rate = 'NaN'", "size = 1"]:
        db.fails("22023", f"CREATE INDEX ON users USING bloom_filter (id) WITH ({option})", says=option.split()[0])
    db.fails("0A000", "CREATE UNIQUE INDEX ON users USING bloom_filter (id)", says="unique")
