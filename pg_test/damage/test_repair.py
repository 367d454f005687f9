"""Repair takes only what is whole and of the same version, and says what it could not mend."""

import pytest

import rollup_support as rollups
from damage_support import Files, fates, messages, resealed, rot, scrub, server
from filter_support import in_background, once, wait_for_lock

TABLE = """
    CREATE TABLE daily (day int PRIMARY KEY, users hll, version int DEFAULT 1);
    INSERT INTO daily SELECT n, (SELECT hll_add_agg(g) FROM generate_series(n, n + 20) g) FROM generate_series(1, 9) n
"""
REPAIR = "CALL sketch.repair('daily', copy => 'backup')"


@pytest.fixture
def daily(db):
    db.run(f"{TABLE}; CREATE TABLE backup AS TABLE daily")
    return db


def lose_tail(value):
    return value[:-8] + bytes(8)


def test_each_unfit_copy_is_refused_and_listed(daily):
    daily.run("""
        DELETE FROM backup WHERE day = 1;
        INSERT INTO backup SELECT * FROM backup WHERE day = 2;
        UPDATE backup SET users = NULL WHERE day = 3;
        UPDATE daily SET users = hll_add(users, 1000), version = 2 WHERE day = 5""")
    rot(daily, "backup", "day = 4", "users")
    damaged = [rot(daily, "daily", f"day = {day}", "users") for day in range(1, 7)]
    damaged.append(rot(daily, "daily", "day = 7", "users", lambda value: resealed(value, 1, 2)))
    scrub(daily, "daily")
    daily.run("UPDATE daily SET version = 1 WHERE day = 6")
    said = messages(daily, "CALL sketch.repair('daily', 'backup', version_column => 'version')")
    problems = ["no row with", "several rows", "has NULL", "checksum mismatch", "another version", "changed", "upgrade"]
    for day, problem in enumerate(problems, 1):
        assert f'public.daily, row {{"day": {day}}}, column "users"' in said[day - 1] and problem in said[day - 1]
    assert said[7:] == ["0 quarantined values repaired, 7 left"]
    assert daily.column("SELECT users::bytea FROM daily WHERE day < 8 ORDER BY day") == damaged


def test_an_intact_page_outweighs_a_version_column(db):
    db.run("""
        CREATE TABLE daily AS SELECT 1 AS day, 1 AS version, bloom_add_agg(g, 2e4) AS users
        FROM generate_series(1, 9000) g;
        CREATE UNIQUE INDEX ON daily (day); CREATE TABLE backup AS TABLE daily;
        UPDATE daily SET users = bloom_add(users, -1)""")
    rot(db, "daily", "true", "users")
    scrub(db, "daily")
    db.run("CALL sketch.repair('daily', 'backup', 'version')")
    assert fates(db) == [("open", "the copy is another version of the value")]


def test_xmin_vouches_for_every_damaged_column_of_a_row(daily):
    daily.run("ALTER TABLE daily ADD buyers hll; UPDATE daily SET buyers = users; ALTER TABLE backup ADD buyers hll")
    for day in (1, 2):
        for column in ("users", "buyers"):
            rot(daily, "daily", f"day = {day}", column, lose_tail)
    daily.run("""
        ALTER TABLE backup ADD row_xmin xid;
        UPDATE backup SET buyers = users, row_xmin = (SELECT xmin FROM daily WHERE day = 1)""")
    scrub(daily, "daily")
    daily.run("CALL sketch.repair('daily', 'backup', 'xmin')")
    assert fates(daily) == [("repaired", None)] * 2 + [("open", "the copy is another version of the value")] * 2


def test_retries_are_limited_and_counted(daily):
    rot(daily, "daily", "day = 1", "users", lose_tail)
    for _ in range(5):
        scrub(daily, "daily")
        assert "version_column" in messages(daily, REPAIR)[0]
    assert daily.row("SELECT state, attempts FROM sketch.quarantine") == ("abandoned", 3)
    daily.run("CALL sketch.repair(relation => 'daily', copy => 'backup', version_column => 'version')")
    counts = "SELECT unrepaired, abandoned, retries, repairs, max_time_to_repair > '0' FROM sketch.damage_counts"
    assert daily.row(counts) == (1, 1, 2, 0, None)
    daily.run("CALL sketch.repair('daily'::regclass, 'backup', 'version', max_attempts => 4)")
    assert daily.row(counts) == (0, 0, 3, 1, True)
    assert daily.rows("TABLE daily EXCEPT TABLE backup") == []


def test_a_write_that_commits_during_repair_is_kept(daily):
    rot(daily, "daily", "day = 1", "users")
    scrub(daily, "daily")
    writer = daily.connect()
    writer.run("BEGIN; UPDATE daily SET users = hll_add(NULL, 1) WHERE day = 1")
    with in_background(once(daily, REPAIR)):
        wait_for_lock(writer, daily)
        writer.run("COMMIT")
    assert daily.value("SELECT hll_estimate(users) FROM daily WHERE day = 1") == 1
    assert "changed" in fates(daily)[0][1]


def test_what_a_trigger_changes_is_rolled_back(daily):
    damaged = rot(daily, "daily", "day = 1", "users")
    scrub(daily, "daily")
    daily.run("""
        CREATE FUNCTION meddle() RETURNS trigger LANGUAGE plpgsql AS $$
        BEGIN NEW.users := hll_add(NEW.users, -1); RETURN NEW; END $$;
        CREATE TRIGGER meddle BEFORE UPDATE ON daily FOR EACH ROW EXECUTE FUNCTION meddle()""")
    daily.run(REPAIR)
    assert fates(daily) == [("open", "a trigger changed or dropped what was written")]
    assert daily.value("SELECT users::bytea FROM daily WHERE day = 1") == damaged


def test_a_superuser_lends_no_rights_to_the_owners_code(daily):
    daily.run("""
        CREATE ROLE repair_owner; GRANT SELECT ON backup TO repair_owner;
        CREATE FUNCTION announce() RETURNS boolean LANGUAGE plpgsql AS $$
        BEGIN RAISE NOTICE 'run as %', current_user; RETURN true; END $$;
        ALTER TABLE daily OWNER TO repair_owner, ADD CHECK (announce())""")
    rot(daily, "daily", "day = 1", "users")
    scrub(daily, "daily")
    assert messages(daily, REPAIR) == ["run as repair_owner", "1 quarantined values repaired, 0 left"]


def test_bad_arguments(daily):
    rollups.ready(daily)
    daily.fails("42704", "CALL sketch.repair('no such thing')", says='rollup "no such thing" does not exist')
    daily.fails("22023", "CALL sketch.repair('visits', 'backup')", says="not of a rollup")
    daily.fails("22023", "CALL sketch.repair('visits', max_attempts => 0)", says="not 0")
    daily.fails("42703", "CALL sketch.repair('daily', 'backup', 'edition')", says='no column "edition"')
    daily.fails("42703", "CALL sketch.repair('daily', 'backup', 'xmin')", says='no column "row_xmin"')


def test_a_standby_reports_and_serves_as_the_copy(installation, new_cluster):
    files = Files(server(installation).database())
    files.db.run(TABLE)
    before = files.db.rows("TABLE daily ORDER BY day")
    replica = Files(files.cluster.standby().connect(files.db.name))
    places = [files.locate("daily", f"day = {day}", "users", offset) for day, offset in [(1, 30), (2, -1), (2, 30)]]
    replica.flip(files.locate("daily", "day = 9", "users", 30))
    assert scrub(replica.db, "daily") == [({"day": 9}, "users", "checksum")] and fates(replica.db) == []

    files.flip(*places)
    db = files.db
    db.run(f"""
        CREATE EXTENSION postgres_fdw;
        CREATE SERVER replica FOREIGN DATA WRAPPER postgres_fdw
            OPTIONS (host '{replica.cluster.socket}', dbname '{db.name}');
        CREATE USER MAPPING FOR CURRENT_USER SERVER replica OPTIONS (user 'postgres');
        CREATE FOREIGN TABLE backup (day int, users hll, row_xmin xid OPTIONS (column_name 'xmin'))
            SERVER replica OPTIONS (table_name 'daily')""")
    assert len(scrub(db, "daily")) == 2
    db.run(REPAIR)
    assert [state for state, _ in fates(db)] == ["repaired", "open"], fates(db)
    db.run("CALL sketch.repair('daily', 'backup', version_column => 'xmin')")
    assert db.rows("TABLE daily ORDER BY day") == before


def rot_bucket(db, level, bucket="2024-03-01 00:00+00"):
    table = f"sketch_store.rollup_1_level_{level}"
    where = f"bucket = '{bucket}' AND d1 = 1 AND d2 = 'us'"
    return rot(db, table, where, "m1")


def expire(db):
    db.run("CREATE TABLE truth AS TABLE events; SELECT sketch.expire('visits', '2024-04-01 00:00+00')")
    db.run("DELETE FROM events WHERE at < '2024-04-01 00:00+00'")


def mend(db):
    db.run("SELECT sketch.scrub_rollup('Visits')")
    return messages(db, "CALL sketch.repair()")


def test_behind_the_horizon_finer_buckets_serve(db):
    expire(rollups.ready(db))
    damaged = [rot_bucket(db, 2), rot_bucket(db, 4)]
    assert mend(db) == ["2 quarantined values repaired, 0 left"]
    assert db.column("SELECT bytes FROM sketch.quarantine") == damaged
    rollups.check(db, truth="truth")


def test_the_source_serves_when_finer_buckets_are_damaged_or_short(db):
    rollups.ready(db)
    rot_bucket(db, 2), rot_bucket(db, 4)
    db.run("SELECT sketch.scrub_rollup('visits')")
    rot_bucket(db, 1)
    db.run("DELETE FROM sketch_store.rollup_1_level_2 WHERE bucket = '2024-03-09 00:00+00'")
    db.run("CALL sketch.repair('visits')")
    assert fates(db) == [("repaired", None)] * 2
    rollups.check_level(db, "month")
    rollups.check_range(db, "2024-03-01 00:00+00", "2024-03-02 00:00+00")


def test_what_nothing_can_rebuild_is_listed_and_comes_from_a_copy(db):
    expire(rollups.ready(db))
    db.run("CREATE TABLE backup AS TABLE sketch_store.rollup_1_level_1")
    rot_bucket(db, 1), rot_bucket(db, 2)
    said = mend(db)
    assert "level 1 hour" in said[0] and "no finer buckets are kept" in said[0]
    assert "level 1 day" in said[1] and "checksum mismatch" in said[1]
    db.fails("XX001", "SELECT sum(distinct_user_id) FROM visits_1_hour")
    db.run("CALL sketch.repair('sketch_store.rollup_1_level_1', 'backup')")
    db.run("CALL sketch.repair('visits')")
    assert fates(db) == [("repaired", None)] * 2
    rollups.check(db, truth="truth")


def test_behind_the_horizon_a_finer_bucket_blocks_other_groups_of_the_coarser(db):
    expire(rollups.ready(db))
    db.run("CREATE TABLE backup AS TABLE sketch_store.rollup_1_level_2")
    rot(db, "sketch_store.rollup_1_level_1", "bucket = '2024-03-01 00:00+00' AND d1 = 0", "m1")
    rot_bucket(db, 2)
    assert mend(db)[-1] == "0 quarantined values repaired, 2 left"
    db.run("CALL sketch.repair('sketch_store.rollup_1_level_2', 'backup')")
    assert [state for state, _ in fates(db)] == ["open", "repaired"]


def test_rows_that_await_a_refresh_are_counted_once(db):
    rollups.ready(db)
    rot_bucket(db, 1), rot_bucket(db, 2), rot_bucket(db, 4)
    rollups.add(db, "2024-03-01 00:10+00")
    mend(db)
    assert fates(db) == [("repaired", None)] * 3
    rollups.check_before_and_after_refresh(db)


def test_a_refresh_that_got_there_first_is_no_repair(db):
    rollups.ready(db)
    rot_bucket(db, 1)
    db.run("SELECT sketch.scrub_rollup('visits')")
    rollups.add(db, "2024-03-01 00:10+00")
    rollups.refresh(db)
    db.run("CALL sketch.repair('visits')")
    assert fates(db) == [("gone", None)]
    db.run("SELECT sketch.drop_rollup('visits')")
    assert db.rows("TABLE sketch_internal.damage") == []


def test_freezing_refuses_a_row_that_its_index_would_lose(db):
    db.run("CREATE TABLE t (id int PRIMARY KEY, n int); SET enable_seqscan = off")
    refill = "TRUNCATE t; INSERT INTO t VALUES (1, 0); {} SELECT sketch_internal.freeze_refilled('t')"
    db.run(refill.format(""))
    db.fails("XX000", refill.format("UPDATE t SET n = 1;"), says="a row was updated")
    assert db.rows("SELECT n FROM t WHERE id = 1") == [(0,)]
