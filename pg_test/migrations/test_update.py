"""ALTER EXTENSION UPDATE, on databases that an earlier release has written."""

import itertools
import re
import time
from pathlib import Path

import pytest

import filter_support as names
from checks_support import flip_a_bit, name_of, new_role
from dump_support import LEFTOVERS, assert_goes_on, with_history
from harness import pages, wait_until
from harness.cluster import RELEASES
from install_support import foreign_dependencies, plant_overloads, record_search_paths, schema_of
from rollup_support import add, check, check_before_and_after_refresh, create_rollup, ready, refresh, total_events

UPDATE = "ALTER EXTENSION pg_sketch UPDATE"
USERS_VIEWS = """
    CREATE VIEW by_day AS SELECT bucket, sum(events) FROM visits_1_day GROUP BY 1;
    CREATE MATERIALIZED VIEW kept AS SELECT tenant, hll_estimate_agg(user_id) FROM visits_1_month_sketches GROUP BY 1;
    CREATE VIEW in_march AS SELECT * FROM visits_between('2024-03-01', '2024-04-01');
    CREATE VIEW spread AS SELECT (visits_between()).*;
    CREATE VIEW total AS SELECT sketch.count_distinct('visits', 'user_id');
    CREATE VIEW weeks AS SELECT * FROM sketch.series('visits', 'user_id', '2024-03-04', '2024-04-01', step => '1 week');
    CREATE VIEW horizons AS SELECT name, horizon FROM sketch.rollups
"""


def installed(db):
    """A new connection, once this tree's files are in place of the old."""
    db.cluster.installation.install()
    return db.connect()


def updated(db):
    db = installed(db)
    db.run(UPDATE)
    return db


def contents(db, like=None):
    """The rows of every table and of every view that users read, in the columns of `like`."""
    shapes = like or db.rows("""
        SELECT c.oid::regclass::text, string_agg(quote_ident(attname), ', ' ORDER BY attnum)
        FROM pg_class c JOIN pg_attribute ON attrelid = c.oid AND attnum > 0 AND NOT attisdropped
        WHERE c.oid >= 16384 AND relkind IN ('r', 'v', 'm', 'S') AND (c.relname, attname) <> ('rollups', 'bytes')
        GROUP BY 1
    """)
    return {(name, columns): sorted(db.column(f"SELECT ROW({columns})::text FROM {name}")) for name, columns in shapes}


def test_everything_survives(old):
    reader = new_role(old, "reader")
    with_history(old)
    create_rollup(old, name="secret", keyed=True, topk_columns="{region}", levels="{1 day}", max_groups=2)
    old.run(f"""
        SELECT sketch.grant_reader('visits', '{name_of(reader)}', filter => '{{"tenant": 1}}');
        SELECT sketch.certify('visits', 'user_id', '2024-04-10', '2024-04-11'), sketch.close('secret', '2024-04-01');
        SELECT sketch.erase('visits', 'user_id', -1), sketch.reconcile('visits', 5); {names.USERS}; {USERS_VIEWS};
        CREATE TABLE sketches AS SELECT n AS id, hll_add_agg(u) AS h, bloom_add_agg(u, 9000) AS b, topk_add_agg(u) AS t
        FROM generate_series(1, 3) n, generate_series(1, 3000 * n) u GROUP BY 1
    """)
    names.sign_up(old, 1, 3000)
    flip_a_bit(old, "sketches", "h", "id = 1")
    assert len(old.rows("SELECT sketch.scrub('sketches')")) == 1
    old.run("DELETE FROM sketches WHERE id = 1")
    for table in ["events", "history"]:
        add(old, "2024-03-05", 77_001, table=table)
        add(old, "2024-04-05", 77_002, table=table)
    before, confined = contents(old), reader.rows("SELECT * FROM visits_1_week ORDER BY 1, 2, 3")
    assert before[next(key for key in before if key[0] == "sketch_store.rollup_1_late")]

    db = installed(old)
    with db.connection.transaction():
        db.run(UPDATE)
        scans = "SELECT sum(pg_stat_get_xact_numscans(oid)) FROM pg_class WHERE relname ~ '^(events|march|april)'"
        assert db.value(scans) == 0, "an update reads no row of a source"
    db.run("REFRESH MATERIALIZED VIEW kept")
    after = contents(db, like=before)
    # The rows added since "kept" was made are in it now. No purge is safe until "secret" has caught up with "visits".
    changed = {key[0] for key in before if before[key] != after[key]}
    assert changed == {"kept", "horizons", "sketch.rollups", "sketch_internal.measure_kind"}
    assert db.rows("TABLE horizons") == [("visits", None), ("secret", None)]
    assert db.connect(name_of(reader)).rows("SELECT * FROM visits_1_week ORDER BY 1, 2, 3") == confined
    names.assert_filter_answers(db)
    assert names.taken(db, 4000) == 3000
    assert_goes_on(db.cluster.dump_and_restore(db))
    assert_goes_on(db)


@pytest.mark.parametrize("schema", ["public", '"Odd.one, 100%s é"'])
def test_an_updated_catalog_equals_a_fresh_one(old, schema):
    def make(db):
        db.run(f"CREATE SCHEMA IF NOT EXISTS {schema}; GRANT USAGE ON SCHEMA {schema} TO PUBLIC")
        db.run(f"CREATE EXTENSION pg_sketch SCHEMA {schema}; GRANT CREATE ON SCHEMA public TO {owner}")
        ready(db.connect(owner), partitioned=True, keyed=True, topk_columns="{region}", retention={"1 hour": "2 days"})
        return db

    owner = name_of(new_role(old, "owner"))
    db = updated(make(old.cluster.database(extension=False)))
    fresh = make(old.cluster.database(extension=False))
    ours, theirs = schema_of(db), schema_of(fresh)
    assert sorted(set(ours) ^ set(theirs)) == [] and len(ours) > 900
    kinds = "SELECT * FROM sketch_internal.measure_kind ORDER BY 1"
    assert db.rows(kinds) == fresh.rows(kinds)
    db.run("REVOKE SELECT ON sketch.ledger FROM PUBLIC; COMMENT ON FUNCTION sketch_internal.noted IS 'other'")
    assert len(set(schema_of(db)) - set(theirs)) == 2


def test_what_owners_and_administrators_changed_stays(old):
    role = name_of(new_role(old, "analyst"))
    ready(old).run(f"""
        REVOKE SELECT ON sketch.ledger, visits_1_day FROM PUBLIC; GRANT SELECT ON visits_1_day TO {role};
        REVOKE EXECUTE ON FUNCTION sketch.erase, hll_export, visits_between FROM PUBLIC;
        GRANT EXECUTE ON FUNCTION sketch_internal.capture TO {role}; COMMENT ON COLUMN visits_1_day.events IS 'mine';
        ALTER DEFAULT PRIVILEGES REVOKE EXECUTE ON FUNCTIONS FROM PUBLIC;
        ALTER DEFAULT PRIVILEGES GRANT ALL ON TABLES TO {role}; GRANT SELECT ON events TO {role};
        CREATE SCHEMA bi; ALTER VIEW visits_1_week SET SCHEMA bi; ALTER VIEW bi.visits_1_week RENAME TO weekly;
        ALTER VIEW bi.weekly RENAME events TO hits; DROP VIEW visits_1_hour; CREATE TABLE visits_between (mine int);
        ALTER TABLE events RENAME user_id TO visitor; ALTER VIEW visits_1_month OWNER TO {role};
        ALTER FUNCTION visits_between SECURITY DEFINER SET work_mem = '1GB'
    """)
    changed = f"""
        SELECT has_table_privilege('public', 'sketch.ledger', 'SELECT'), to_regclass('visits_1_hour'),
               (SELECT array_agg(relacl::text ORDER BY relname) FROM pg_class WHERE relname ~ '^(visits_1|weekly)'),
               (SELECT array_agg((proacl, prosecdef, proconfig)::text ORDER BY proname) FROM pg_proc
                WHERE proname IN ('erase', 'hll_export', 'visits_between', 'capture')),
               col_description('visits_1_day'::regclass, 6), (SELECT sum(hits) FROM bi.weekly),
               has_table_privilege('{role}', 'sketch_internal.hash_key', 'SELECT')
    """
    before = old.row(changed)
    db = updated(old)
    assert db.row(changed) == before == db.cluster.dump_and_restore(db).row(changed)
    assert db.connect(role).value("SELECT sum(events) FROM visits_1_day") == 2000 == total_events(db)
    db.run("SELECT sketch.drop_rollup('visits'); DROP TABLE visits_between")
    assert db.column(LEFTOVERS) == [] == db.column("SELECT relname FROM pg_class WHERE relname ~ 'visits|weekly'")


def test_lookalikes_neither_stop_the_update_nor_gain_by_it(old):
    owner = new_role(old, "owner")
    ready(owner)
    old.run("CREATE VIEW admins AS SELECT * FROM sketch_store.rollup_1_group")
    between, level = (old.value(f"SELECT 'sketch_internal.read_{name}'::regproc::oid") for name in ["between", "level"])
    owner.run(f"""
        CREATE VIEW visits_extra AS
            SELECT '{level}'::regproc::text AS "sketch_internal.read_level('visits'::text, 1, true)" FROM events;
        DROP FUNCTION visits_between;
        CREATE FUNCTION visits_between(starts timestamptz, ends timestamptz, filter jsonb) RETURNS SETOF admins
        LANGUAGE sql BEGIN ATOMIC
            SELECT (NULL::admins).*
            FROM (SELECT '{between}'::regproc AS "sketch_internal.read_between('visits'::text") x;
        END
    """)
    theirs = "SELECT viewowner, definition FROM pg_views WHERE viewname IN ('admins', 'visits_extra') ORDER BY viewname"
    before = old.rows(theirs)
    db = updated(old)
    assert db.rows(theirs) == before and db.value("SELECT sum(events) FROM visits_1_day") == 2000


def test_the_between_function_keeps_the_collations_of_its_columns(old):
    old.run("""CREATE TABLE e (at date, k text COLLATE "POSIX", u int);
               SELECT sketch.create_rollup('it''s \\ "odd"', 'e', 'at', '{u}', '{k}');
               INSERT INTO e VALUES ('2024-01-01', 'a', 1)""")
    collation = """SELECT collation for (k), events FROM "it's \\ ""odd""_between"()"""
    assert old.row(collation) == ('"POSIX"', 1) == updated(old).row(collation)


@pytest.mark.parametrize("is_updated", [False, True])
def test_the_released_manual_works_on_the_new_library(old_cluster, release, is_updated):
    # Pages create roles, so they cannot run twice on one server.
    installation = old_cluster.installation
    installation.install(release)
    cluster = installation.cluster()
    manual = [RELEASES / release / "README.md", *sorted((RELEASES / release).glob("docs/*.md"))]
    databases = {page: cluster.database() for page in manual if pages.blocks(page)}
    installation.install()
    for page, db in databases.items():
        db = db.connect()
        if is_updated:
            db.run(UPDATE)
        for sql, expected in pages.statements(*pages.blocks(page)):
            pages.check(db, sql.replace("CREATE EXTENSION pg_sketch", "SELECT"), expected)
    assert len(databases) > 8
    cluster.remove()


def test_the_new_library_has_every_function_of_the_old_catalog(old):
    """pg_upgrade makes each again, before there can be an update."""
    db = installed(old)
    assert db.value("SELECT count(fmgr_c_validator(oid)::text) FROM pg_proc WHERE probin ~ 'pg_sketch'") > 100


def test_writes_are_counted_before_during_and_after_the_update(old):
    ready(old, partitioned=True).run("SELECT sketch.expire('visits', '2024-03-20')")
    numbers = itertools.count(10_000)

    def writer(session):
        def step():
            user = next(numbers)
            add(session, f"2024-03-{user % 28 + 1:02}", 1000 + user % 300)
            if user % 20 == 0:
                session.run(f"CREATE TABLE t{user} (); ALTER TABLE t{user} ADD n int; DROP TABLE t{user}")

        return step

    def reader(session):
        def step():
            with session.connection.transaction():
                assert total_events(session) >= 2000
                assert session.value("SELECT sum(events) FROM visits_1_month") >= 2000

        return step

    def let_some_in():
        target = next(numbers) + 200
        wait_until(lambda: next(numbers) > target)

    # This connection keeps the old library throughout.
    add(old, "2024-03-02")
    db = installed(old)
    # A file's time is known to the second.
    time.sleep(1)
    warnings = []
    db.connection.add_notice_handler(lambda notice: warnings.append(notice.message_primary))
    refresher = old.connect()
    with names.in_background(writer(old), writer(old.connect()), reader(old.connect())):
        let_some_in()
        refresh(refresher)
        db.run(UPDATE)
        let_some_in()
    assert warnings == [f"1 connections to this database are older than the library of pg_sketch {version(db)}"]
    check_before_and_after_refresh(refresher)


def version(db):
    return db.value("SELECT extversion FROM pg_extension WHERE extname = 'pg_sketch'")


def test_an_open_write_does_not_hold_up_the_update_and_an_open_read_only_the_update(old, release):
    ready(old)
    db, writer, reader = installed(old), old.connect(), old.connect()
    writer.run("BEGIN")
    add(writer, "2024-03-02")
    reader.run("BEGIN; TABLE visits_1_day")
    db.run("SET lock_timeout = '1s'")
    db.fails("55P03", UPDATE, says="could not update pg_sketch")
    assert version(db) == release
    reader.run("COMMIT")
    db.run(UPDATE)
    writer.run("COMMIT")
    check_before_and_after_refresh(db)


def test_reads_that_leave_no_gap_do_not_starve_the_update(old):
    def reader(session):
        return lambda: session.run("BEGIN; TABLE visits_1_day; SELECT pg_sleep(0.6); TABLE visits_1_week; COMMIT")

    db = installed(ready(old))
    with names.in_background(reader(old.connect())):
        time.sleep(0.3)
        with names.in_background(reader(old.connect())):
            db.run(f"SET statement_timeout = '60s'; {UPDATE}")
    check(db)


def test_a_connection_with_the_old_library_is_told_to_connect_again(old):
    ready(old).cluster.installation.install()
    old.fails("55000", UPDATE, says="Connect again")
    check(old)


def test_the_update_runs_no_one_elses_code_and_frees_what_was_bound_to_it(old):
    db = old.cluster.database(extension=False)
    db.run("""
        CREATE FUNCTION format(f text, a text, b text) RETURNS text LANGUAGE sql RETURN pg_catalog.format(f, a, b);
        CREATE FUNCTION format(f text, a text, b integer) RETURNS text LANGUAGE sql RETURN pg_catalog.format(f, a, b);
        CREATE EXTENSION pg_sketch; DROP FUNCTION format(text, text, text)
    """)
    assert foreign_dependencies(ready(db)) != []
    db.run("ALTER FUNCTION public.format(text, text, integer) RENAME TO bound")
    plant_overloads(db)
    db.run("CREATE FUNCTION hll_add(hll, hll_hashval) RETURNS hll LANGUAGE sql RETURN NULL::hll")
    paths = record_search_paths(db)
    db = updated(db)
    assert paths() == ["pg_catalog, pg_temp"]
    assert foreign_dependencies(db) == []
    assert db.value("SELECT #(hll_empty() || hll_hash_integer(1))") == 1
    check(db)


def test_a_later_release_can_add_arguments_under_users_views(old, release):
    with_history(old).run(USERS_VIEWS)
    db = updated(old)
    before = contents(db)
    folder = Path(db.cluster.installation.run("pg_config", "--sharedir").strip()) / "extension"
    # The next update is this one, with a migration that adds an argument to two calls, and code that declares it.
    script = (folder / f"pg_sketch--{release}--{version(db)}.sql").read_text()
    migration = "".join(
        f"SELECT sketch_internal.add_arguments('sketch.{name}'::regproc, 'later boolean DEFAULT false');\n"
        for name in ["count_distinct", "series"]
    )
    script = re.sub(r"(?ms)^-- sql/migrations/.*?(?=^-- sql/types/)", migration, script)
    script, changed = re.subn(
        r"(FUNCTION sketch\.(?:count_distinct|series)\([^)]*)", r"\1, later boolean DEFAULT false", script
    )
    assert changed == 2
    (folder / f"pg_sketch--{version(db)}--next.sql").write_text(script)
    db.run(f"{UPDATE} TO next")
    assert db.value("SELECT sketch.count_distinct('visits', 'user_id', later => true)") == db.value("TABLE total")
    assert contents(db) == before == contents(db.connect())
