"""Erasure among foreign keys, triggers and detached partitions."""

import pytest

from checks_support import NOTES, name_of, new_role
from rollup_support import add, check, ready, refresh

ERASE = "SELECT rows_deleted, rows_left, buckets_left, is_complete FROM sketch.erase('v', 'u', 7)"
DEFERRED = "DEFERRABLE INITIALLY DEFERRED"


@pytest.fixture
def owner(db):
    owner = new_role(db, "owner")
    owner.run("""
        CREATE TABLE orders (id int PRIMARY KEY, at timestamptz, u int);
        INSERT INTO orders SELECT n, timestamptz '2024-01-01' + n * interval '1 hour', n % 50
        FROM generate_series(0, 199) n;
        SELECT sketch.create_rollup('v', 'orders', 'at', '{u}'), sketch.close('v', now())
    """)
    return owner


@pytest.fixture(params=["owner", "superuser"])
def caller(request, db, owner):
    return owner if request.param == "owner" else db


def on_delete(owner, body, options=""):
    owner.run(f"""
        CREATE FUNCTION on_delete() RETURNS trigger LANGUAGE plpgsql AS $$BEGIN {body}; RETURN NULL; END$$;
        CREATE CONSTRAINT TRIGGER on_delete AFTER DELETE ON orders {options} FOR EACH ROW EXECUTE FUNCTION on_delete()
    """)


def holders(db, rollup, column):
    stored = db.value(
        "SELECT sketch_internal.level_table(r, 1) FROM sketch_internal.rollup r WHERE name = %s", [rollup]
    )
    return db.value(f"SELECT count(*) FROM {stored} WHERE hll_add({column}, 7) = {column}")


def test_a_deferred_foreign_key_is_checked_and_stays_deferred(owner, caller):
    owner.run(f"CREATE TABLE lines (id int REFERENCES orders {DEFERRED}); INSERT INTO lines VALUES (7)")
    caller.fails("23503", ERASE, says='"lines"')
    with caller.connection.transaction():
        caller.run("DELETE FROM lines")
        assert caller.row(ERASE) == (4, 0, 0, True)
        caller.run("INSERT INTO lines VALUES (500); INSERT INTO orders VALUES (500)")


def test_a_deferred_trigger_runs_as_the_owner(owner, caller):
    owner.run(f"CREATE TABLE log (who name, id int REFERENCES orders {DEFERRED})")
    on_delete(owner, "INSERT INTO log VALUES (current_user, 1)", DEFERRED)
    assert caller.row(ERASE) == (4, 0, 0, True)
    assert owner.column("SELECT who FROM log") == [name_of(owner)] * 4


def test_a_trigger_cannot_put_off_another_until_the_superuser_commits(db, owner):
    owner.run(f"""
        CREATE TABLE log (who name); CREATE TABLE queue ();
        CREATE FUNCTION later() RETURNS trigger LANGUAGE plpgsql AS
            'BEGIN INSERT INTO public.log VALUES (current_user); RETURN NULL; END';
        CREATE CONSTRAINT TRIGGER later AFTER INSERT ON queue {DEFERRED} FOR EACH ROW EXECUTE FUNCTION later()
    """)
    on_delete(owner, "SET CONSTRAINTS ALL DEFERRED; INSERT INTO queue DEFAULT VALUES")
    db.fails("42501", ERASE, says="SET ROLE")
    assert owner.row(ERASE) == (4, 0, 0, True)
    assert set(owner.column("TABLE log")) == {name_of(owner)}


def test_a_trigger_makes_temporary_tables_only_in_its_owners_session(db, owner):
    on_delete(owner, "CREATE TEMPORARY TABLE IF NOT EXISTS scratch ()")
    db.fails("42501", ERASE, says=f"SET ROLE {name_of(owner)}")
    db.run(f"SET ROLE {name_of(owner)}")
    assert db.row(ERASE) == (4, 0, 0, True)


def test_rows_that_left_unnoted_leave_the_sketches(db, owner):
    db.run(f"DELETE FROM orders WHERE u = 7; DELETE FROM {NOTES}")
    assert holders(db, "v", "m1") == 4
    assert owner.row(ERASE) == (0, 0, 0, True) and holders(db, "v", "m1") == 0
    assert owner.value("SELECT count(*) FROM v_1_day_sketches WHERE hll_add(u, 7) = u") == 0


def with_lines(owner, action="CASCADE", counted="u"):
    owner.run(f"""
        CREATE TABLE parcels (id int PRIMARY KEY REFERENCES orders ON DELETE CASCADE);
        CREATE TABLE lines (
            parcel int REFERENCES parcels ON DELETE {action} {DEFERRED}, at timestamptz, {counted} bigint);
        INSERT INTO parcels SELECT id FROM orders; INSERT INTO lines TABLE orders; SET CONSTRAINTS ALL IMMEDIATE;
        SELECT sketch.create_rollup('sold', 'lines', 'at', '{{{counted}}}'), sketch.close('sold', now())
    """)


@pytest.mark.parametrize("counted", ["u", "buyer"])
def test_a_cascade_reaches_the_rollups_of_other_tables(db, owner, counted):
    with_lines(owner, counted=counted)
    assert holders(db, "sold", "m1") == 4
    assert owner.row(ERASE) == (4, 0, 0, True) and holders(db, "sold", "m1") == 0
    assert owner.value("SELECT rollups FROM sketch.erasures") == ["v", "sold"]


def test_so_does_a_trigger_that_deletes_from_them(db, owner):
    owner.run("CREATE TABLE copies AS TABLE orders; CREATE TABLE others AS TABLE orders")
    for table in ["copies", "others"]:
        owner.run(f"SELECT sketch.create_rollup('{table}', '{table}', 'at', '{{u}}'), sketch.close('{table}', now())")
    on_delete(owner, "DELETE FROM copies WHERE id = old.id", DEFERRED)
    with owner.connection.transaction():
        owner.run("DELETE FROM others WHERE u = 1")
        assert owner.row(ERASE) == (4, 0, 0, True)
    assert holders(db, "copies", "m1") == 0
    assert owner.value("SELECT rollups FROM sketch.erasures") == ["v", "copies"]


def test_rows_that_a_cascade_keeps_make_it_incomplete(owner):
    with_lines(owner, "SET NULL")
    assert owner.row(ERASE) == (4, 4, 0, False)


@pytest.mark.parametrize(("counted", "left", "left_after_dropping"), [("u", 2, 0), ("buyer", 25, 25)])
def test_expired_buckets_of_another_table_are_dropped_only_if_they_can_be_tested(
    owner, counted, left, left_after_dropping
):
    with_lines(owner, counted=counted)
    owner.run("SELECT sketch.expire('sold', '2024-01-02')")
    assert owner.row(ERASE) == (4, 0, left, False)
    assert owner.row(ERASE.replace("7)", "7, true)"))[2:] == (left_after_dropping, left_after_dropping == 0)


def test_a_foreign_key_to_the_subjects_column_says_where_another_table_has_it(db):
    db.run("""
        CREATE TABLE users AS SELECT n AS id, date '2024-01-01' AS at FROM generate_series(1, 9) n;
        ALTER TABLE users ADD PRIMARY KEY (id);
        CREATE TABLE orders (id int, at date, buyer int REFERENCES users ON DELETE CASCADE);
        INSERT INTO orders VALUES (7, '2024-01-01', 1), (8, '2024-01-02', 7);
        SELECT sketch.create_rollup('v', 'users', 'at', '{id}');
        SELECT sketch.create_rollup('o', 'orders', 'at', '{id,buyer}');
        SELECT sketch.expire('o', '2024-02-01')
    """)
    assert db.row(ERASE.replace("'u'", "'id'")) == (1, 0, 1, False)
    assert db.rows("SELECT rollup, bucket::date::text FROM sketch.erasure_buckets") == [("o", "2024-01-02")]


def test_a_detached_partition_that_holds_the_subject_makes_it_incomplete(db):
    ready(db, partitioned=True, levels="{1 day}")
    for tenant in [1, 2]:
        add(db, "2024-03-05", user_id=777_777, tenant=tenant)
    db.run("SELECT sketch.expire('visits', '2024-04-01'); ALTER TABLE events DETACH PARTITION march")
    erase = "SELECT rows_left, is_complete FROM sketch.erase('visits', 'user_id', 777777, drop_expired => true)"
    hints = []
    db.connection.add_notice_handler(lambda notice: hints.append(notice.message_hint))
    assert db.row(erase) == (2, False) and "public.march_1, public.march_rest" in hints[0]
    db.run("DELETE FROM march WHERE user_id = 777777")
    assert db.row(erase) == (0, True)
    db.run("ALTER TABLE march RENAME user_id TO person")
    assert db.row(erase) == (2, False)
    db.run("DROP TABLE march")
    assert db.row(erase) == (0, True)


def test_a_rollup_is_whole_after_a_subject_that_it_never_had(db):
    ready(db).run("SELECT sketch.erase('visits', 'user_id', -1)")
    assert db.value("SELECT buckets_rebuilt FROM sketch.erasures") == 0
    refresh(db)
    check(db)
