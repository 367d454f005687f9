"""Functions, types, dictionaries and triggers that change under a rollup."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from checks_support import new_role
from dump_support import dump, restore
from harness import wait_until
from rollup_support import add, assert_same, check, create_events, create_rollup, fill, ready, refresh, status

HORIZON = "2024-03-20"
REBUILD = "SELECT sketch.rebuild('visits', source_is_complete => true)"
ALL_TIME = "SELECT sketch.count_distinct('visits', 'who')"
FOLD = "CREATE OR REPLACE FUNCTION fold(n bigint) RETURNS bigint IMMUTABLE LANGUAGE sql RETURN n % {}"
BY_OID = "CREATE OR REPLACE FUNCTION outer_fold(n bigint) RETURNS bigint IMMUTABLE BEGIN ATOMIC SELECT fold(n); END"


def by_text(body, options=""):
    header = "CREATE FUNCTION outer_fold(n bigint) RETURNS bigint IMMUTABLE LANGUAGE plpgsql"
    return f"{header} {options} AS $$BEGIN RETURN {body}; END$$"


def of_fold(setup, expression="outer_fold(user_id)"):
    return f"{FOLD.format(50)}; {setup}", expression, FOLD.format(7), FOLD.format(50), "function public.fold(bigint)"


OPERATOR = "CREATE OPERATOR ### (RIGHTARG = bigint, FUNCTION = fold)"
WORDS = "tsvector_to_array(to_tsvector('words', 'the cats ' || repeat('dogs ', tenant)))"
DICTIONARY = """CREATE TEXT SEARCH DICTIONARY plain (TEMPLATE = simple);
                CREATE TEXT SEARCH CONFIGURATION words (COPY = simple);
                ALTER TEXT SEARCH CONFIGURATION words ALTER MAPPING FOR asciiword WITH plain"""
# What to make, an expression on it, a change, its undoing, and how an error names it.
CHANGES = {
    "function": of_fold("", "fold(user_id)"),
    "called by OID": of_fold(BY_OID),
    "called by name": of_fold(by_text('Public."fold"(n)')),
    "called on a path": of_fold(by_text("FOLD(n)", "SET search_path = public")),
    "operator": of_fold(OPERATOR, "### user_id"),
    "operator by name": of_fold(f"{OPERATOR}; {by_text('OPERATOR(public.###) n')}"),
    "cast": of_fold(
        """CREATE TYPE boxed AS (n bigint);
           CREATE FUNCTION wrap(n bigint) RETURNS boxed IMMUTABLE RETURN ROW(fold(n))::boxed;
           CREATE CAST (bigint AS boxed) WITH FUNCTION wrap; """
        + by_text("(n::public.boxed).n")
    ),
    "strictness": (
        "CREATE FUNCTION filled(n bigint) RETURNS bigint IMMUTABLE RETURN coalesce(n, 0)",
        "filled(nullif(user_id % 3, 0))",
        "ALTER FUNCTION filled STRICT",
        "ALTER FUNCTION filled CALLED ON NULL INPUT",
        "function public.filled(bigint)",
    ),
    "composite": (
        """CREATE TYPE pair AS (a bigint, b int); ALTER TABLE events ADD pair pair;
           UPDATE events SET pair = (user_id % 9, tenant)""",
        "pair",
        "ALTER TYPE pair ADD ATTRIBUTE c int",
        "ALTER TYPE pair DROP ATTRIBUTE c",
        "type public.pair",
    ),
    "enum label": (
        """CREATE TYPE mood AS ENUM ('ok'); ALTER TABLE events ADD mood mood DEFAULT 'ok';
           CREATE FUNCTION label(m mood) RETURNS text IMMUTABLE RETURN m::text""",
        "label(mood)",
        "ALTER TYPE mood RENAME VALUE 'ok' TO 'fine'",
        "ALTER TYPE mood RENAME VALUE 'fine' TO 'ok'",
        "type public.mood",
    ),
    "configuration": (
        DICTIONARY,
        WORDS,
        "ALTER TEXT SEARCH CONFIGURATION words ALTER MAPPING FOR asciiword WITH english_stem",
        "ALTER TEXT SEARCH CONFIGURATION words ALTER MAPPING FOR asciiword WITH plain",
        "text search configuration public.words",
    ),
    "dictionary": (
        DICTIONARY,
        WORDS,
        "ALTER TEXT SEARCH DICTIONARY plain (STOPWORDS = english)",
        "ALTER TEXT SEARCH DICTIONARY plain (STOPWORDS)",
        "text search dictionary public.plain",
    ),
}


def build(db, kind="function", horizon=HORIZON, **options):
    setup, expression = CHANGES[kind][:2]
    create_events(db)
    fill(db, rows=400, every="3 hours")
    db.run(setup)
    create_rollup(db, distinct_columns="{who}", expressions={"who": expression}, levels="{1 day,1 month}", **options)
    refresh(db)
    if horizon:
        db.run("SELECT sketch.expire('visits', %s)", [horizon])
    return expression


def check_from(db, expression, starts="-infinity"):
    rows = f"FROM events WHERE at >= '{starts}' GROUP BY 1, 2"
    assert_same(
        db,
        f"SELECT tenant, region, who, events FROM visits_between('{starts}')",
        f"SELECT tenant, region, hll_add_agg({expression}, 14), count(*) {rows}",
    )


@pytest.mark.parametrize("kind", CHANGES)
def test_a_change_counts_at_once_ahead_and_is_an_error_behind(db, kind):
    owner = new_role(db, "owner")
    expression, (change, undo, name) = build(owner, kind), CHANGES[kind][2:]
    months = "SELECT s::text FROM visits_1_month_sketches s ORDER BY 1"
    before = db.column(months)
    for settling in [undo, REBUILD]:
        owner.run(change)
        for _ in range(2):
            check_from(db.connect(), expression, HORIZON)
            assert "sketch.accept_history('visits')" in db.fails("55000", ALL_TIME, says=name)
            db.fails("55000", months, says=name)
            refresh(owner)
        owner.run(settling)
        check_from(db.connect(), expression)
        refresh(owner)
        assert (db.column(months) == before) == (settling == undo)


def test_without_history_a_change_needs_nothing(db):
    expression = build(db, horizon="2024-01-01")
    db.run(FOLD.format(7))
    check_from(db, expression)
    db.run("SELECT sketch.expire('visits', %s)", [HORIZON])
    check_from(db, expression)
    db.run(FOLD.format(50))
    db.fails("55000", ALL_TIME)


@pytest.mark.parametrize("config", ["english", "simple"])
def test_keywords_follow_their_configuration(db, config):
    create_events(db)
    add(db, "2024-03-02", region="cats")
    create_rollup(db, dimensions="{}", keyword_columns="{region}", text_search_config=config)
    refresh(db)
    db.run(f"ALTER TEXT SEARCH CONFIGURATION {config} DROP MAPPING FOR asciiword")
    assert db.rows("SELECT * FROM sketch.top_keywords('visits', 'region')") == []


def test_rows_that_a_predicate_turned_away_are_history_too(db):
    build(db, predicate="fold(user_id) > 100")
    db.run(FOLD.format(200))
    db.fails("55000", ALL_TIME)


def test_unsettled_history_is_left_as_it_is_until_it_is_accepted(db):
    expression = build(db)
    db.run("DELETE FROM events WHERE at < %s", [HORIZON])
    first = db.value("SELECT sketch.count_distinct('visits', 'who', ends => %s)", [HORIZON])
    db.run(FOLD.format(7))
    add(db, "2024-03-02", user_id=None)
    db.run("SELECT sketch.alter_rollup('visits', source_retention => '1 day', retention => '{\"1 day\": \"1 day\"}')")
    warnings = []
    db.connection.add_notice_handler(lambda notice: warnings.append(notice.message_primary))
    refresh(db)
    assert "function public.fold(bigint) changed" in warnings[0]
    db.run("CALL sketch.repair('visits')")
    for call in [
        "expire('visits', '2024-04-01')",
        "rebuild('visits', '2024-03-10', 'infinity', true)",
        "erase('visits', 'who', 3)",
        "plan('visits', '2024-03-01', '2024-05-01')",
    ]:
        db.fails("55000", f"SELECT sketch.{call}", says="public.fold")
    assert "public.fold" in db.value("SELECT sketch.accept_history('visits')")
    assert db.value("SELECT sketch.accept_history('visits')") is None
    assert db.value("SELECT sketch.count_distinct('visits', 'who', ends => %s)", [HORIZON]) == first > 7
    check_from(db, expression, HORIZON)
    refresh(db)
    assert db.value("SELECT sum(events) FROM visits_1_month") == 401


def test_accepted_history_joins_the_new_rows_of_its_month(db):
    expression = build(db)
    db.run(f"CREATE TABLE history AS SELECT at, {expression} AS who FROM events WHERE at < '{HORIZON}'")
    db.run(FOLD.format("7 + 100"))
    add(db, "2024-03-25")
    refresh(db)
    db.run(f"INSERT INTO history SELECT at, {expression} FROM events WHERE at >= '{HORIZON}'")
    db.run("SELECT sketch.accept_history('visits')")
    for _ in range(2):
        assert_same(
            db,
            "SELECT bucket, hll_estimate_agg(who), sum(events) FROM visits_1_month_sketches GROUP BY 1",
            "SELECT date_trunc('month', at), count(DISTINCT who), count(*) FROM history GROUP BY 1",
        )
        refresh(db)


def test_sketches_of_rows_with_other_fields_cannot_be_accepted(db):
    build(db, "composite")
    db.run(CHANGES["composite"][2])
    db.fails("55000", "SELECT sketch.accept_history('visits')", says='column "who", because type public.pair changed')


def assert_untouched(db):
    assert status(db, "pending_buckets") == 0
    assert db.value(ALL_TIME) > 0


@pytest.mark.parametrize(
    ("kind", "harmless"),
    [
        ("called by OID", f"{FOLD.format('  (50)')}; {BY_OID}; ALTER FUNCTION fold COST 5 PARALLEL SAFE"),
        ("called by OID", f"ALTER FUNCTION fold RENAME TO bend; {BY_OID.replace('SELECT fold', 'SELECT bend')}"),
        ("called by OID", "CREATE SCHEMA a; ALTER FUNCTION fold SET SCHEMA a; ALTER SCHEMA a RENAME TO b"),
        ("called by name", f"CREATE SCHEMA other; {FOLD.format(3).replace('fold', 'other.fold')}"),
        ("composite", "ALTER TYPE pair RENAME ATTRIBUTE a TO z; ALTER TYPE pair RENAME TO two"),
        ("composite", "ALTER TABLE events RENAME pair TO two; ALTER TABLE events ADD more int"),
        ("enum label", "ALTER TYPE mood ADD VALUE 'sad' BEFORE 'ok'"),
        ("dictionary", "ALTER TEXT SEARCH DICTIONARY plain RENAME TO p; ALTER TEXT SEARCH DICTIONARY p (dummy)"),
    ],
)
def test_what_changes_no_result_goes_unnoticed(db, kind, harmless):
    build(db, kind)
    db.run(harmless)
    assert_untouched(db)


def assert_still_watched(db, kind):
    change, undo, name = CHANGES[kind][2:]
    db.run(FOLD.format(50))
    assert_untouched(db)
    db.run(change)
    db.fails("55000", ALL_TIME, says=name)
    db.run(undo)
    refresh(db)
    assert_untouched(db)


@pytest.mark.parametrize("kind", ["called by OID", "dictionary"])
def test_a_dump_changes_nothing(db, kind):
    build(db, kind)
    assert_still_watched(db.cluster.dump_and_restore(db), kind)


@pytest.mark.parametrize("option", ["--jobs=2", "--clean"])
def test_nor_does_another_way_to_restore(db, option):
    build(db, "called by name", time_zone="Europe/Berlin")
    target = db if option == "--clean" else db.cluster.database(extension=False)
    assert_still_watched(restore(dump(db), target, option).connect(), "called by name")


def test_a_rollup_restored_without_its_data_is_watched(db):
    expression = build(db)
    restored = restore(dump(db, "--schema-only"), db.cluster.database(extension=False))
    fill(restored, rows=50)
    refresh(restored)
    restored.run(FOLD.format(7))
    check_from(restored, expression)


def test_a_dump_settles_nothing(db):
    build(db, "called by OID")
    db.run(FOLD.format(7))
    restored = db.cluster.dump_and_restore(db)
    restored.fails("55000", ALL_TIME, says="history: function public.fold(bigint) changed")
    restored.run(FOLD.format(50))
    check_from(restored, "outer_fold(user_id)")


def test_pg_upgrade_changes_nothing(installation, new_cluster):
    """Even within one major version it gives functions new OIDs."""
    old, new = new_cluster(), installation.initdb()
    db = old.database()
    build(db, "called by OID", time_zone="Europe/Berlin")
    oid = db.value("SELECT 'fold'::regproc::oid")
    old.stop()
    directories = ["-b", installation.bin, "-d", old.data, "-D", new.data]
    installation.run("pg_upgrade", *directories, "-Upostgres", "--no-sync", cwd=new.socket)
    new.start()
    db = new.connect(db.name)
    assert db.value("SELECT 'fold'::regproc::oid") != oid
    assert_still_watched(db, "called by OID")


def test_ddl_and_a_refresh_do_not_wait_for_each_other(db):
    expression = build(db, horizon=None)
    other = db.connect()
    other.run("SET lock_timeout = '1s'")
    db.run(FOLD.format(9))
    for first, second in [("CALL sketch.refresh()", FOLD.format(7)), (FOLD.format(5), "CALL sketch.refresh()")]:
        with db.connection.transaction():
            db.run(first)
            other.run(second)
        check_from(db, expression)


@pytest.mark.parametrize("horizon", [None, HORIZON])
def test_a_horizon_that_moves_while_the_change_is_uncommitted(db, horizon):
    expression = build(db, horizon=horizon)
    mover, watcher = db.connect(), db.connect()
    with ThreadPoolExecutor() as pool:
        with db.connection.transaction():
            db.run(FOLD.format(7))
            moving = pool.submit(mover.run, "SELECT sketch.expire('visits', '2024-04-10')")
            wait_until(lambda: watcher.value("SELECT count(*) FROM pg_locks WHERE NOT granted"))
        error = moving.exception()
    if horizon:
        assert "public.fold" in str(error)
        db.run(FOLD.format(50))
    else:
        assert error is None
    check_from(db, expression)


def test_a_change_that_commits_while_the_horizon_does_not(db):
    expression = build(db, horizon=None)
    with db.connection.transaction():
        db.run("SELECT sketch.expire('visits', %s)", [HORIZON])
        db.connect().run(FOLD.format(7))
    db.fails("55000", ALL_TIME, says="public.fold")
    db.run(FOLD.format(50))
    check_from(db, expression)


@pytest.mark.parametrize(("partitioned", "table"), [(False, "events"), (True, "march_1")])
def test_a_renamed_trigger_cannot_be_replaced(db, partitioned, table):
    ready(db, partitioned).run(f"""
        ALTER TRIGGER pg_sketch_1_rows ON {table} RENAME TO audit;
        CREATE FUNCTION nothing() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END'
    """)
    trigger = "CREATE OR REPLACE TRIGGER {} AFTER INSERT ON events FOR EACH ROW EXECUTE FUNCTION nothing()"
    db.fails("2BP01", trigger.format("audit"), says='rollup "visits" needs')
    db.run(trigger.format("other"))
    add(db, "2024-03-02")
    check(db)
