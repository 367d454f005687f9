"""A rollup whose history is in no table, and the commands that carry it to another database."""

from rollup_support import add, check, check_before_and_after_refresh, create_partitioned_events, create_rollup, fill

LEFTOVERS = """
    SELECT relname::text FROM pg_class WHERE relname ~ '^(visits|rollup_\\d)'
    UNION ALL SELECT proname FROM pg_proc WHERE proname ~ '^(visits|rollup_\\d)'
    UNION ALL SELECT tgname FROM pg_trigger WHERE tgname ~ '^pg_sketch'
"""


def with_history(db):
    """A rollup with pending and late rows, and with raw rows behind its horizon, both gone and still there."""
    create_partitioned_events(db)
    db.run("ALTER TABLE events DROP note, ADD UNIQUE (at, tenant, user_id)")
    db.run("ALTER TABLE events DROP amount; ALTER TABLE events ADD amount numeric")
    fill(db)
    create_rollup(db)
    db.run("SELECT sketch.expire('visits', '2024-03-20')")
    add(db, "2024-03-02")
    add(db, "2024-04-02")
    db.run("CREATE TABLE history AS TABLE events; DELETE FROM events WHERE at < '2024-03-10'")
    return db


def assert_goes_on(restored):
    check(restored, truth="history", units=["day"])
    restored.run("SET session_replication_role = replica")
    for table in ["events", "history"]:
        add(restored, "2024-03-03", 5000, table=table)
        add(restored, "2024-04-03", 5001, table=table)
    check_before_and_after_refresh(restored, truth="history", units=["hour", "month"])
    restored.fails("2BP01", "DROP TABLE april")
    create_rollup(restored, name="another")
    restored.close()


def dump(db, *options, user="postgres"):
    archive = db.cluster.installation.directory() / "dump"
    db.cluster.installation.run("pg_dump", "-Fc", "-f", archive, *options, db.cluster.conninfo(db.name, user))
    return archive


def restore(archive, db, *options):
    db.cluster.installation.run("pg_restore", "-e", "-d", db.cluster.conninfo(db.name), *options, archive)
    return db


def new_role(db, name, options=""):
    db.run(f"CREATE ROLE {name}_{db.name} LOGIN {options}; GRANT CREATE ON SCHEMA public TO {name}_{db.name}")
    return f"{name}_{db.name}"
