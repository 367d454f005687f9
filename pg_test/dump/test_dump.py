"""pg_dump and pg_restore, by whom and however they are run."""

import pytest

from dump_support import assert_goes_on, dump, new_role, restore, with_history
from rollup_support import add, ready, total_events


def test_a_rollup_survives_a_plain_dump(db, cluster):
    assert_goes_on(cluster.dump_and_restore(with_history(db)))


@pytest.mark.parametrize("runs", [["-j4"], ["--schema-only", "--data-only --disable-triggers"]])
def test_a_rollup_survives_a_restore_in_parts(db, cluster, runs):
    archive, restored = dump(with_history(db)), cluster.database(extension=False)
    for options in runs:
        restore(archive, restored, *options.split())
    assert_goes_on(restored)


def test_a_partition_that_a_parallel_restore_loads_last_is_counted_once(db, cluster):
    archive = dump(with_history(db))
    entries = cluster.installation.run("pg_restore", "-l", archive).splitlines()
    # Only what belongs to that partition waits for its rows.
    last = [entry for entry in entries if any(f" {kind} public march_1 " in entry for kind in ["DATA", "TRIGGER"])]
    assert last
    order = archive.with_name("order")
    order.write_text("\n".join([entry for entry in entries if entry not in last] + last))
    assert_goes_on(restore(archive, cluster.database(extension=False), "-L", order))


@pytest.mark.parametrize("options", ["--clean", "--clean --if-exists --single-transaction"])
def test_a_clean_restore_replaces_a_rollup(db, options):
    # pg_restore cannot drop the unique constraint of a partition.
    with_history(db).run("ALTER TABLE events DROP CONSTRAINT events_at_tenant_user_id_key")
    db.run("CREATE SCHEMA web; ALTER TABLE april SET SCHEMA web; SET search_path = public, web")
    archive = dump(db)
    add(db, "2024-03-04", 7000)
    assert_goes_on(restore(archive, db, *options.split()))


def test_expired_rows_are_not_restored_into_a_rollup_that_counts_them(db):
    ready(db, partitioned=True).run("SELECT sketch.expire('visits', '2024-04-01')")
    archive = dump(db, "--table=march_1")
    db.run("DROP TABLE march_1")
    with pytest.raises(AssertionError, match="may count them twice"):
        restore(archive, db)
    assert total_events(db) == 2000


def test_a_restore_that_drops_only_a_trigger_leaves_the_rollup_watching(db):
    ready(db).connect().run("""
        SELECT set_config('search_path', '', false); SET check_function_bodies = false;
        DROP TRIGGER pg_sketch_1_rows ON public.events
    """)
    add(db, "2024-03-02")
    assert total_events(db) == 2001


def test_an_ordinary_role_dumps_and_restores_a_database_without_rollups(db, cluster):
    role = new_role(db, "owner")
    db.connect(role).run("CREATE TABLE seen AS SELECT hll_add(NULL, 1) AS users")
    archive, restored = dump(db, "--no-comments", "--no-acl", user=role), cluster.database()
    restored.run(f"GRANT CREATE ON SCHEMA public TO {role}")
    assert restore(archive, restored, f"--role={role}").value("SELECT hll_estimate(users) FROM seen") == 1
    restored.close()


@pytest.mark.parametrize("by_owner", [True, False])
def test_an_owner_or_a_backup_role_dumps_a_rollup(db, cluster, by_owner):
    owner, backup = new_role(db, "owner"), new_role(db, "backup", "BYPASSRLS IN ROLE pg_read_all_data")
    with_history(db.connect(owner))
    archive = dump(db, "--inserts", "--rows-per-insert=500", user=owner if by_owner else backup)
    assert_goes_on(restore(archive, cluster.database(extension=False)))


def test_a_dump_that_would_lose_a_rollup_fails(db):
    ready(db)
    with pytest.raises(AssertionError, match="permission denied to dump the rollups"):
        dump(db, "--enable-row-security", user=new_role(db, "reader", "IN ROLE pg_read_all_data"))


def test_a_missing_reader_or_detached_table_loses_no_rollup(db, cluster):
    reader = f"reader_{db.name}"
    ready(db, partitioned=True).run(f"""
        CREATE ROLE {reader}; SELECT sketch.grant_reader('visits', '{reader}');
        SELECT sketch.expire('visits', '2024-04-01'); ALTER TABLE march DETACH PARTITION march_1
    """)
    archive = dump(db, "--exclude-table=march_1", "--no-acl")
    db.run(f"DROP OWNED BY {reader}; DROP ROLE {reader}")
    restored = restore(archive, cluster.database(extension=False))
    assert total_events(restored) == 2000 and restored.rows("TABLE sketch.readers") == []
    restored.close()


def test_every_row_of_the_catalog_comes_back(db, cluster):
    ready(db, keyed=True, levels="{1 day}").run("""
        SELECT sketch.grant_reader('visits', 'pg_monitor'); SELECT sketch.erase('visits', 'user_id', 7);
        SELECT sketch.certify('visits', 'user_id', '2024-03-01', '2024-04-01'); SELECT sketch.reconcile('visits', 3);
        CREATE TABLE kept (id int PRIMARY KEY, users bytea);
        INSERT INTO kept VALUES (1, hll_add(NULL, 1)::bytea || 'x');
        UPDATE pg_attribute SET atttypid = 'hll'::regtype WHERE attrelid = 'kept'::regclass AND attname = 'users'
    """)
    db.run("SELECT sketch.scrub('kept'); DELETE FROM kept")
    restored = cluster.dump_and_restore(db)
    tables = "SELECT tablename FROM pg_tables WHERE schemaname = 'sketch_internal'"
    assert db.value("SELECT count(*) FROM sketch.quarantine") == 1
    for table in db.column(tables):
        rows = f"SELECT t::text FROM sketch_internal.{table} t ORDER BY 1"
        assert restored.column(rows) == db.column(rows), table
    restored.close()
