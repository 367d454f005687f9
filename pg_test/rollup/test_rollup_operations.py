"""pg_upgrade, DDL, replication, crashes and scheduling."""

import re
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from dump_support import LEFTOVERS
from harness import wait_until
from harness.cluster import ROOT
from rollup_support import (
    add,
    check,
    check_before_and_after_refresh,
    create_events,
    create_rollup,
    fill,
    ready,
    refresh,
    status,
    total_events,
)


def test_a_rollup_survives_pg_upgrade(new_cluster, installation):
    old, new = new_cluster(), new_cluster()
    db = ready(old.database(), partitioned=True)
    db.run("SELECT sketch.expire('visits', '2024-03-20')")
    add(db, "2024-03-02")
    old.stop()
    new.stop()
    directories = ["-b", installation.bin, "-B", installation.bin, "-d", old.data, "-D", new.data, "-s", new.socket]
    installation.run("pg_upgrade", "-Upostgres", "--no-sync", *directories, cwd=new.socket)
    new.start()
    db = new.connect(db.name)
    add(db, "2024-03-03")
    add(db, "2024-04-03")
    check_before_and_after_refresh(db)
    db.fails("2BP01", "DROP TABLE april")


def test_renames_and_moves_change_nothing(db):
    ready(db, partitioned=True).run("""
        CREATE SCHEMA moved; ALTER TABLE events SET SCHEMA moved; ALTER TABLE moved.events RENAME TO clicks;
        ALTER TABLE moved.clicks RENAME at TO moment; ALTER TABLE moved.clicks RENAME user_id TO person;
        CREATE VIEW events AS SELECT moment AS at, tenant, region, person AS user_id, amount FROM moved.clicks;
        SELECT sketch.expire('visits', '2024-03-20')
    """)
    add(db, "2024-03-02")
    add(db.connect(), "2024-04-02")
    check_before_and_after_refresh(db)
    assert status(db, "source || ' ' || time_column") == "moved.clicks moment"
    db.fails("2BP01", "DROP TABLE april")
    db.run("ALTER VIEW visits_1_day RENAME TO daily; ALTER FUNCTION visits_between RENAME TO span")
    db.run("SELECT sketch.drop_rollup('visits')")
    assert db.row("SELECT to_regclass('daily'), to_regproc('span')") == (None, None)


def test_ddl_that_would_leave_a_rollup_stale_is_refused(db):
    ready(db, partitioned=True).run("CREATE VIEW report AS TABLE visits_1_day")
    for sqlstate, statement in [
        ("2BP01", "DROP TABLE events"),
        ("2BP01", "ALTER TABLE events DROP region"),
        ("0A000", "ALTER TABLE events ALTER user_id TYPE bigint USING user_id + 1"),
        ("2BP01", "DROP TRIGGER pg_sketch_1_rows ON march_1"),
        ("2BP01", "DROP TRIGGER pg_sketch_1_truncate ON april"),
        (
            "42939",
            """CREATE OR REPLACE TRIGGER pg_sketch_1_rows BEFORE UPDATE ON april
               FOR EACH ROW EXECUTE FUNCTION suppress_redundant_updates_trigger()""",
        ),
        ("42809", "ALTER TABLE april SET UNLOGGED"),
        ("42809", "CREATE UNLOGGED TABLE rest PARTITION OF events DEFAULT"),
        ("2BP01", "SELECT sketch.drop_rollup('visits')"),
        ("2BP01", "DROP EXTENSION pg_sketch"),
    ]:
        db.fails(sqlstate, statement)
    db.run("ALTER TABLE events ALTER note TYPE int USING 1; ALTER TABLE events DROP note")
    assert status(db, "pending_buckets") == 0
    add(db, "2024-04-02")
    check(db)


@pytest.mark.parametrize(
    "drop",
    [
        "SELECT sketch.drop_rollup('visits', cascade => true)",
        "DROP TABLE events CASCADE",
        "ALTER TABLE events DROP region CASCADE",
        "DROP FUNCTION wanted CASCADE",
        "DROP TABLE sketch_store.rollup_1_notes CASCADE",
        "DROP TABLE sketch_store.rollup_1_tenant_notes",
        "DROP EXTENSION pg_sketch CASCADE",
        "DROP SCHEMA public CASCADE",
    ],
)
def test_a_drop_cascades_cleanly(db, drop):
    db.run("CREATE FUNCTION wanted(int) RETURNS boolean IMMUTABLE LANGUAGE sql RETURN true")
    ready(db, partitioned=True, predicate="wanted(tenant)").run("CREATE VIEW report AS TABLE visits_1_day")
    db.run(drop)
    assert db.column(LEFTOVERS) == []
    if db.value("SELECT to_regclass('sketch.rollups')"):
        assert db.rows("TABLE sketch.rollups") == []
    if db.value("SELECT to_regclass('events')"):
        db.run("INSERT INTO events (at) VALUES ('2024-04-02'); DROP TABLE april")


def test_it_works_from_a_schema_off_the_search_path(cluster):
    db = cluster.database(extension=False)
    db.run('CREATE SCHEMA "Odd one"; CREATE EXTENSION pg_sketch SCHEMA "Odd one"')
    ready(db)
    assert (
        db.value("SELECT sum(estimate) FROM sketch.series('visits', 'user_id', '2024-01-01', '2025-01-01', '1 year')")
        == 400
    )
    db.run('SET search_path = public, "Odd one"')
    check(db)
    db.close()


def test_refresh_reports_each_batch(db):
    create_events(db)
    fill(db)
    create_rollup(db)
    progress = []
    db.connection.add_notice_handler(lambda notice: progress.append(notice.message_primary))
    db.run("SET default_transaction_isolation = serializable")
    refresh(db, batch_rows=600)
    assert len(progress) == 3 and progress[0] == 'rollup "visits" is refreshed up to 2024-03-16 11:00:00+00'
    assert status(db, "last_refresh_duration > '0' AND last_refresh < now() AND bytes > 0")
    assert db.rows("TABLE sketch.corrections") == []
    check(db)


def test_a_broken_rollup_holds_up_no_other(db):
    create_events(db)
    db.run("CREATE FUNCTION lost(numeric) RETURNS numeric IMMUTABLE LANGUAGE plpgsql AS 'BEGIN RETURN gone($1); END'")
    create_rollup(db, name="broken", expressions={"amount": "lost(amount)"})
    create_rollup(db)
    fill(db)
    db.fails("42883", "CALL sketch.refresh()", says="{broken}")
    assert status(db, "pending_buckets") == 0


def test_after_kill_9_in_mid_refresh_reads_are_right_and_refresh_resumes(new_cluster):
    server = new_cluster()
    db = server.database()
    create_events(db)
    fill(db)
    db.run("""CREATE FUNCTION pause(at timestamptz) RETURNS boolean IMMUTABLE LANGUAGE plpgsql COST 1e6 AS $$
              BEGIN IF at > '2024-04-10' THEN PERFORM pg_advisory_xact_lock_shared(1); END IF; RETURN true; END $$""")
    create_rollup(db, predicate="pause(at)")
    db.run("SELECT pg_advisory_lock(1)")
    with ThreadPoolExecutor() as pool:
        refreshing = pool.submit(refresh, db.connect(), batch_rows=300)
        wait_until(lambda: db.value("SELECT count(*) FROM pg_locks WHERE NOT granted"))
        add(db, "2024-04-20")
        server.kill()
        assert isinstance(refreshing.exception(), psycopg.OperationalError)
    server.start()
    db = server.connect(db.name)
    assert 0 < status(db, "pending_buckets") < 400
    check_before_and_after_refresh(db)
    assert db.value("SELECT max(version) FROM sketch.buckets WHERE level = '1 hour'") == 1


def test_logical_replication_feeds_a_rollup_and_a_publication_breaks_none(new_cluster):
    server = new_cluster(wal_level="logical")
    origin, db = server.database(), server.database()
    create_events(origin)
    fill(origin)
    origin.run("ALTER TABLE events REPLICA IDENTITY FULL; CREATE PUBLICATION feed FOR TABLE events")
    origin.run("SELECT pg_create_logical_replication_slot('feed', 'pgoutput')")
    create_events(db)
    create_rollup(db)
    refresh(db)
    conninfo = psycopg.sql.quote(server.conninfo(origin.name))
    db.run(f"CREATE SUBSCRIPTION feed CONNECTION {conninfo} PUBLICATION feed WITH (create_slot = false)")
    rows = "SELECT count(*), sum(user_id) FROM events"
    for change in [
        "SELECT",
        "UPDATE events SET user_id = 5000 WHERE user_id < 9",
        "DELETE FROM events WHERE user_id < 19",
    ]:
        origin.run(change)
        wait_until(lambda: db.row(rows) == origin.row(rows))
        check_before_and_after_refresh(db)
    origin.run("TRUNCATE events")
    wait_until(lambda: db.row(rows) == (0, None))
    assert total_events(db) == 0

    origin.run("CREATE PUBLICATION everything FOR ALL TABLES")
    fill(origin)
    create_rollup(origin, retention={"1 hour": "30 days"})
    origin.run("SELECT sketch.expire('visits', '2024-04-01')")
    add(origin, "2024-03-02")
    check_before_and_after_refresh(origin, units=["day"])
    origin.run("SELECT sketch.drop_rollup('visits')")


def test_a_standby_answers_too(new_cluster):
    server = new_cluster()
    db = ready(server.database())
    standby = server.standby()
    add(db, "2024-03-02")
    standby.catch_up(db)
    reader = standby.connect(db.name)
    check(reader)
    assert status(reader, "pending_buckets") == 1


def test_the_pg_cron_example_refreshes(new_cluster, db):
    if not db.rows("SELECT FROM pg_available_extensions WHERE name = 'pg_cron'"):
        pytest.skip("pg_cron is not installed for this PostgreSQL")
    server = new_cluster(shared_preload_libraries="pg_cron")
    server.configure(**{"cron.host": server.socket})
    server.stop()
    server.start()
    db = server.connect()
    db.run("CREATE EXTENSION pg_sketch")
    create_events(db)
    fill(db)
    create_rollup(db)
    (example,) = re.findall(
        r"```sql no-run\n(CREATE EXTENSION pg_cron.*?)```", (ROOT / "docs/rollups.md").read_text(), re.S
    )
    # A schedule would keep the test waiting for up to a minute.
    db.run(example.replace("* * * * *", "@reboot"))
    server.stop()
    server.start()
    db = server.connect()
    wait_until(lambda: status(db, "last_refresh"), seconds=90)
    assert status(db, "pending_buckets") == 0
