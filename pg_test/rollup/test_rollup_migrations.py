"""The migrations that ORMs and dbt run on the source of a rollup that has history."""

import pytest

from change_support import HORIZON, aged, alter, alter_sql, assert_sound, columns_of, coverage, throughout, write
from dump_support import new_role
from harness import wait_until
from rollup_support import (
    COLUMNS,
    check,
    count,
    create_rollup,
    fill,
    ready,
    refresh,
    start_blocked,
    status,
    total_events,
)

NARROW = "at timestamptz(3), tenant smallint, region varchar(8), user_id int, amount numeric(8,2), note varchar(9)"


def narrow(db, options="", **rollup):
    db.run(f"CREATE TABLE events ({NARROW}) {options}; CREATE INDEX ON events (at)")
    if options:
        db.run("CREATE TABLE rest PARTITION OF events DEFAULT")
    fill(db)
    db.run(f"CREATE TABLE history ({COLUMNS}); INSERT INTO history TABLE events")
    create_rollup(db, **rollup)
    db.run(f"SELECT sketch.expire('visits', '{HORIZON}'); DELETE FROM events WHERE at < '2024-03-20'")
    return db


@pytest.mark.parametrize("options", ["", "PARTITION BY LIST (note)"])
def test_widening_keeps_the_history(db, options):
    narrow(db, options)
    write(db, "('2024-03-02', 1, 'eu', 5001, 1), ('2024-04-20', 2, 'us', 5002, 1)")
    for change in [
        'ALTER COLUMN "user_id" TYPE bigint USING "user_id"::bigint',
        "ALTER region TYPE character varying(50), ALTER tenant SET DATA TYPE bigint, ADD more int",
        "ALTER region TYPE text, ALTER amount TYPE numeric(14,4) USING amount::numeric(14,4), DROP more",
        "ALTER at TYPE timestamptz, ALTER user_id TYPE bigint",
    ]:
        db.run(f"ALTER TABLE events {change}")
        check(db, truth="history", units=["day"])
    write(db, ", ".join(f"('2024-{at}', 2e9, repeat('r', 3000), 9e9, 1e9 + 0.0001)" for at in ["03-02", "04-20"]))
    throughout(db, lambda: check(db, truth="history"))
    assert columns_of(db, "visits_1_day")[1:3] == ["tenant bigint", "region text"]
    assert coverage(db, "user_id") == [("-infinity", "infinity")]


def test_widening_under_expressions_and_in_every_rollup(db):
    narrow(db, expressions={"amount": "amount * (user_id - user_id + 1)", "region": "lower(region)"})
    db.run("UPDATE history SET amount = NULL WHERE user_id IS NULL")
    create_rollup(db, name="other", min_columns="{user_id}", predicate="amount > 0")
    db.run("ALTER TABLE events ALTER user_id TYPE bigint, ALTER region TYPE text, ALTER amount TYPE numeric")
    write(db, "('2024-04-20', 2, 'us', 9e9, 1)")
    throughout(db, lambda: check(db, truth="history"))
    assert db.value("SELECT max(min_user_id) FROM other_1_hour WHERE bucket >= '2024-04-20'") > 0


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("user_id TYPE text", "does not hold"),
        ("user_id TYPE smallint", "does not hold"),
        ("user_id TYPE bigint USING user_id + 1", "USING"),
        ("user_id TYPE bigint USING tenant", "USING"),
        ("region TYPE text USING region::varchar(1)", "USING"),
        ("region TYPE varchar(4)", "does not hold"),
        ("region TYPE char(20)", "does not hold"),
        ('region TYPE text COLLATE "C"', "collation"),
        ("amount TYPE numeric(12,1)", "does not hold"),
        ("amount TYPE numeric(9,4)", "does not hold"),
        ("amount TYPE float8", "does not hold"),
        ("amount TYPE numeric(12,4)", '"shown"'),
        ("tenant TYPE numeric", '"tenant"'),
        ("user_id TYPE bigint", '"hashed"'),
        ("at TYPE timestamp", "does not hold"),
    ],
)
def test_a_change_of_values_or_class_is_refused(db, change, cause):
    derived = {"shown": "amount::text", "hashed": "hll_hash_any(user_id)"}
    narrow(db, distinct_columns="{user_id,shown,hashed}", expressions=derived)
    assert "alter_rollup" in db.fails("0A000", f"ALTER TABLE events ALTER {change}", says=cause)
    check(db, truth="history", units=["day"])


@pytest.mark.parametrize(
    ("made", "is_refused"),
    [
        ({"expressions": {"user_id": "to_hex(-user_id)"}}, True),
        ({"expressions": {"user_id": "((user_id + 1) << 24) | tenant"}}, True),
        ({"expressions": {"user_id": "hll_hash_any(ARRAY[user_id])"}}, True),
        ({"expressions": {"amount": "length(amount::text)::numeric"}}, True),
        ({"predicate": "amount || '' <> '1.50'"}, True),
        ({"expressions": {"user_id": "hll_hash_bigint(user_id)", "amount": "round(amount * 2, 1)"}}, False),
        ({"expressions": {"user_id": "substr(user_id::text, 1, 2) || (tenant << 2) || user_id % 7"}}, False),
        ({"predicate": "user_id IN (1, 2, 3) OR amount BETWEEN 1 AND 5"}, False),
    ],
)
def test_an_expression_survives_a_widening_unless_it_can_tell(db, made, is_refused):
    widening = "ALTER TABLE events ALTER user_id TYPE bigint, ALTER amount TYPE numeric(12,4)"
    narrow(db, **made)
    if is_refused:
        db.fails("0A000", widening, says="may change the values")
    else:
        db.run(widening)
    assert_sound(db)


def test_left_out_rows_are_not_lost_to_another_scale(db):
    narrow(db, sum_columns="{amount,share}", expressions={"share": "100 / (user_id - 7)"})
    gone = db.value("SELECT count(*) FROM history WHERE user_id = 7 AND at < '2024-03-20'")
    widening = "ALTER TABLE events ALTER amount TYPE numeric(12,4)"
    db.fails("55000", widening, says="sketch.rejects")
    db.run("CREATE TABLE finer (LIKE events); ALTER TABLE finer ALTER amount TYPE numeric(12,4)")
    db.fails("55000", alter_sql(source="finer"), says="sketch.rejects")
    alter(db, expressions={"share": "100 / nullif(user_id - 7, 0)"})
    db.run(widening)
    assert total_events(db) == 2000 - gone


def test_a_widening_that_fails_leaves_the_rollup_whole(db):
    narrow(db)
    db.fails("2BP01", "ALTER TABLE events ALTER user_id TYPE bigint, DROP region, ADD region varchar(8)")
    db.fails("2BP01", "ALTER TABLE events ALTER user_id TYPE bigint, DROP region")
    db.fails("2BP01", "ALTER TABLE events ALTER user_id TYPE bigint, DROP region CASCADE")
    db.fails("23514", "ALTER TABLE events ALTER user_id TYPE bigint, ADD CHECK (user_id < 0)")
    db.run("BEGIN; ALTER TABLE events ALTER user_id TYPE bigint; ROLLBACK")
    write(db, "('2024-03-02', 1, 'eu', 5001, 1)")
    check(db, truth="history")


def test_rows_that_leave_before_a_widening_do_not_count_twice_after_it(db):
    narrow(db).run("BEGIN; CREATE TABLE kept AS TABLE events; TRUNCATE events")
    db.run("ALTER TABLE events ALTER user_id TYPE bigint")
    db.fails("55000", "INSERT INTO events TABLE kept", says="may count the row twice")


def test_a_reader_does_not_deadlock_with_a_migration(db, pool):
    narrow(db).run("INSERT INTO events VALUES ('2024-04-20', 1, 'eu', 1, 1)")
    db.run("BEGIN; ALTER TABLE events ADD more int")
    reading = start_blocked(db.connect(), pool, "SELECT sum(events) FROM visits_1_day")
    db.run("ALTER TABLE events ALTER tenant TYPE bigint; COMMIT")
    wait_until(reading.done)
    assert reading.exception().sqlstate == "57014" and total_events(db) == 2001


def test_a_migration_cancels_no_write(db, pool):
    narrow(db).run("CREATE TABLE users (id int); SET lock_timeout = '20s'")
    db.run("BEGIN; ALTER TABLE users ALTER id TYPE bigint")
    application = db.connect()
    application.run("BEGIN; SELECT sum(events) FROM visits_1_day WHERE bucket < '2024-03-10'")
    writing = pool.submit(application.run, "INSERT INTO users VALUES (1)")
    wait_until(lambda: db.value("SELECT count(*) FROM pg_locks WHERE relation = 'users'::regclass AND NOT granted"))
    db.fails("40P01", "ALTER TABLE events ALTER user_id TYPE bigint")
    db.run("ROLLBACK")
    assert writing.exception() is None


def test_a_widening_gets_its_turn_among_long_queries(db, pool):
    narrow(db).run("SET deadlock_timeout = '60ms'")
    reader = db.connect()
    reader.run("BEGIN; SELECT FROM events")
    widening = pool.submit(db.run, "ALTER TABLE events ALTER user_id TYPE bigint")
    queued = "SELECT count(*) FROM pg_locks WHERE relation = 'events'::regclass AND waitstart < clock_timestamp() - %s"
    wait_until(lambda: reader.value(queued + "::interval", ["0.3 s"]))
    reader.run("COMMIT")
    widening.result()
    check(db, truth="history", units=["day"])


SWAP = """
    ALTER TABLE events ADD wider bigint; UPDATE events SET wider = user_id;
    ALTER TABLE events RENAME user_id TO old_id; ALTER TABLE events RENAME wider TO user_id;
    INSERT INTO events (at, tenant, user_id) VALUES ('2024-04-20', 1, 9e9)
"""
READS = [
    "SELECT sketch.count_distinct('visits', 'user_id')",
    "SELECT sum(events) FROM visits_1_day",
    "SELECT * FROM visits_between()",
    "SELECT sketch.count_exact('visits', 'user_id', '2024-04-10')",
    "SELECT sketch.expire('visits', '2024-04-10')",
    alter_sql(lateness="1 hour"),
]


def settle(db, choice):
    """Makes one of the two calls that the error gives."""
    for read in READS:
        hint = db.fails("55000", read, says="has taken its former name").split("HINT:")[1]
    assert "alter_rollup" in status(db, "problem") and not db.value("SELECT sketch.is_healthy('visits')")
    db.run("SELECT " + hint.split("call ")[choice].split("). ")[0].rstrip(").\n") + ")")


@pytest.mark.parametrize(("choice", "new_users"), [(1, 1), (2, 0)])
def test_a_column_takes_the_name_of_a_counted_one(db, choice, new_users):
    narrow(db).run(SWAP)
    settle(db, choice)
    db.run(f"ALTER TABLE events DROP {'old_id' if new_users else 'user_id'}")
    for _ in range(2):
        assert count(db) == 400 + new_users
        refresh(db)
    assert_sound(db)
    assert coverage(db, "user_id") == [("-infinity", "infinity")]


def swap(db, column, kind, values):
    db.run(f"""
        ALTER TABLE events ADD fresh {kind}; UPDATE events SET fresh = {values};
        ALTER TABLE events RENAME {column} TO stale; ALTER TABLE events RENAME fresh TO {column}""")


@pytest.mark.parametrize(("column", "kind"), [("user_id", "bigint"), ("amount", "numeric"), ("at", "timestamptz")])
def test_late_rows_from_before_the_choice_count_by_the_new_column(db, column, kind):
    write(narrow(db), "('2024-03-02', 1, 'eu', 5001, 1)")
    swap(db, column, kind, column)
    rows = "('2024-03-03', 1, 'eu', 5002, 7), ('2024-03-03', 1, 'eu', 5003, 7), ('2024-04-20', 1, 'eu', 5004, 9)"
    for table in ["events", "history"]:
        db.run(f"INSERT INTO {table} (at, tenant, region, user_id, amount) VALUES {rows}")
    alter(db, source="events")
    throughout(db, lambda: check(db, truth="history"))


def test_a_column_with_other_values_takes_a_name_as_a_new_expression_would(db):
    role = new_role(db, "reader")
    narrow(db).run(f"""SELECT sketch.grant_reader('visits', '{role}', '{{"tenant": 1}}')""")
    swap(db, "tenant", "smallint", "1")
    db.fails("2BP01", alter_sql(source="events"), says=f"grant of role {role}")
    alter(db, source="events", cascade=True)
    assert [len(coverage(db, column)) for column in ["tenant", "user_id"]] == [2, 1]


def test_the_choice_to_stay_can_be_taken_back(db):
    narrow(db).run(SWAP)
    alter(db, keep_renamed=True)
    alter(db, lateness="1 hour")
    assert count(db) == 400
    alter(db, source="events")
    assert count(db) == 401


@pytest.mark.parametrize(("choice", "events"), [(1, 2001), (2, 2000)])
@pytest.mark.parametrize("leave", ["RENAME TO backup", "SET SCHEMA archive"])
def test_a_table_takes_the_name_of_the_source(db, leave, choice, events):
    narrow(db).run(f"""
        CREATE SCHEMA archive; CREATE TABLE fresh ({COLUMNS}); INSERT INTO fresh TABLE history;
        INSERT INTO fresh VALUES ('2024-04-20', 1, 'eu', 9e9, 1);
        ALTER TABLE events {leave}; ALTER TABLE fresh RENAME TO events""")
    settle(db, choice)
    db.run(f"DROP TABLE IF EXISTS {'backup, archive.events' if choice == 1 else 'events'} CASCADE")
    for _ in range(2):
        assert total_events(db) == events
        refresh(db)
    assert_sound(db)


def test_every_former_name_is_watched_until_it_is_taken_back(db):
    narrow(db).run("ALTER TABLE events RENAME user_id TO a; ALTER TABLE events RENAME a TO user_id")
    db.run("ALTER TABLE events ADD a int; ALTER TABLE events RENAME user_id TO b; ALTER TABLE events RENAME b TO c")
    alter(db, max_columns="{amount}")
    db.run("ALTER TABLE events ALTER c TYPE bigint")
    assert count(db) == 400
    db.run("ALTER TABLE events ADD b int; ALTER TABLE events ALTER tenant TYPE int")
    db.fails("55000", READS[0], says='former name, "b"')
    db.run("ALTER TABLE events DROP b")
    assert count(db) == 400


def test_a_schema_takes_the_name_of_the_sources(db):
    narrow(db).run("ALTER SCHEMA public RENAME TO blue; SET search_path = blue; CREATE SCHEMA public")
    db.run("CREATE TABLE public.events (LIKE events)")
    db.fails("55000", READS[1], says="public.events")


def test_a_move_to_a_partitioned_table(db):
    aged(db).run("""
        CREATE TABLE parted (note text, amount numeric, user_id bigint, region text, tenant bigint, at timestamptz)
            PARTITION BY RANGE (at);
        CREATE TABLE early PARTITION OF parted FOR VALUES FROM (MINVALUE) TO ('2024-04-01');
        CREATE TABLE later PARTITION OF parted DEFAULT;
        INSERT INTO parted SELECT note, amount, user_id, region, tenant, at FROM history""")
    alter(db, source="parted")
    db.run("INSERT INTO events VALUES ('2024-03-05', 1, 'eu', 1, 1), ('2024-04-20', 1, 'eu', 1, 1)")
    db.run(
        "DROP TABLE events, early; CREATE VIEW events AS SELECT at, tenant, region, user_id, amount, note FROM parted"
    )
    write(db, "('2024-04-02', 1, 'eu', 5001, 1), ('2024-04-20', 2, 'us', 5002, 1)")
    throughout(db, lambda: check(db, truth="history"))


def test_the_old_table_can_be_a_partition_of_the_new(db):
    ready(db).run(f"""
        SELECT sketch.expire('visits', '{HORIZON}'); CREATE TABLE history AS TABLE events;
        ALTER TABLE events RENAME TO first; CREATE TABLE events (LIKE first) PARTITION BY RANGE (at);
        ALTER TABLE events ATTACH PARTITION first FOR VALUES FROM (MINVALUE) TO ('2024-05-01');
        CREATE TABLE may PARTITION OF events DEFAULT""")
    alter(db, source="events")
    write(db, "('2024-03-02', 1, 'eu', 5001, 1), ('2024-05-20', 2, 'us', 5002, 1)")
    throughout(db, lambda: check(db, truth="history"))


def test_a_move_needs_the_columns_and_the_rows(db):
    aged(db).run("CREATE TABLE fewer AS SELECT at, tenant, user_id, amount FROM history")
    db.fails("42703", alter_sql(source="fewer"), says='"region"')
    create_rollup(db, name="other", source="fewer", dimensions="{}")
    db.run("SELECT sketch.expire('other', '2024-04-10'); DELETE FROM fewer WHERE at < '2024-04-10'")
    move = alter_sql(source="fewer", dimensions="{tenant}", drop_history=True)
    db.fails("55000", move, says="sketch.expire('visits', '2024-04-10")
    db.run(f"SELECT sketch.expire('visits', '2024-04-10'); {move}")
    refresh(db)
    assert total_events(db) == 2000


def test_a_move_costs_the_rollups_of_the_new_table_nothing(db):
    aged(db).run("CREATE TABLE recent AS SELECT * FROM history WHERE at >= '2024-03-20'")
    create_rollup(db, name="other", source="recent")
    alter(db, source="recent")
    db.run("CALL sketch.refresh()")
    assert db.value("SELECT (SELECT sum(events) FROM other_1_day) = count(*) FROM recent")


def test_a_late_row_outlasts_a_move_and_a_purge_in_its_transaction(db):
    aged(db).run("BEGIN")
    write(db, "('2024-03-02', 1, 'eu', 5001, 1)")
    db.run("CREATE TABLE copied AS TABLE events")
    alter(db, source="copied")
    db.run(f"DELETE FROM copied WHERE at < '{HORIZON}'; COMMIT")
    throughout(db, lambda: check(db, truth="history"))
