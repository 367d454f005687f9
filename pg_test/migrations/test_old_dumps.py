"""Dumps that an earlier release has made, restored into this one."""

import pytest

from dump_support import LEFTOVERS, assert_goes_on, dump, restore, with_history
from install_support import schema_of
from rollup_support import add, check_before_and_after_refresh, create_rollup, fill, ready

USERS_VIEWS = """
    CREATE VIEW in_march AS SELECT sum(events) FROM visits_between('2024-03-01', '2024-04-01');
    CREATE MATERIALIZED VIEW kept AS SELECT sum(events) FROM visits_1_month
"""


@pytest.mark.parametrize(
    ("dump_options", "runs"),
    [
        ("", ["--single-transaction"]),
        ("", ["--jobs=4"]),
        ("--inserts --quote-all-identifiers", [""]),
        ("", ["--section=pre-data", "--section=data", "--section=post-data"]),
        ("", ["--schema-only", "--data-only --disable-triggers"]),
    ],
)
def test_an_old_dump_restores_as_an_update_would_leave_it(old, cluster, dump_options, runs):
    with_history(old).run(USERS_VIEWS)
    if "--schema-only" in runs:
        # That run would refresh it before there is anything to read.
        old.run("DROP MATERIALIZED VIEW kept; CREATE VIEW kept AS SELECT sum(events) FROM visits_1_month")
    create_rollup(old, name="secret", keyed=True, levels="{1 day}")
    archive, restored = dump(old, *dump_options.split()), cluster.database(extension=False)
    for options in runs:
        restore(archive, restored, *options.split())
    old.cluster.installation.install()
    db = old.connect()
    db.run("ALTER EXTENSION pg_sketch UPDATE")
    for query in [
        "TABLE in_march",
        "TABLE kept",
        "SELECT * FROM secret_between('2024-04-01', 'infinity') ORDER BY 1, 2",
    ]:
        assert restored.rows(query) == db.rows(query)
    # The _between function gains its last argument only once the dump has done with it.
    restored.run("CALL sketch.refresh()")
    # A restore parses each view again, which can change how it prints.
    assert set(schema_of(cluster.dump_and_restore(restored))) == set(schema_of(cluster.dump_and_restore(db)))
    assert_goes_on(restored)


@pytest.mark.parametrize("schema", ["public", "web"])
def test_an_old_dump_restores_over_the_updated_database(old, schema):
    old.run(f"CREATE SCHEMA IF NOT EXISTS {schema}; SET search_path = {schema}, public")
    # pg_restore cannot drop the unique constraint of a partition.
    with_history(old).run("ALTER TABLE events DROP CONSTRAINT events_at_tenant_user_id_key")
    archive = dump(old)
    old.cluster.installation.install()
    db = old.connect()
    db.run(f"ALTER EXTENSION pg_sketch UPDATE; SET search_path = {schema}, public")
    add(db, "2024-03-04", 7000)
    assert_goes_on(restore(archive, db, "--clean"))


def test_a_dump_between_the_install_and_the_update_restores(old, cluster):
    with_history(old).cluster.installation.install()
    assert_goes_on(cluster.dump_and_restore(old))


@pytest.mark.parametrize("before_the_update", [False, True])
def test_what_an_old_schema_alone_leaves_can_be_dropped_and_made_again(old, cluster, before_the_update):
    """Such a dump holds no definition."""
    archive = dump(ready(old, partitioned=True), "--schema-only", "--no-comments")
    db = restore(archive, (old.cluster if before_the_update else cluster).database(extension=False))
    old.cluster.installation.install()
    db = db.connect()
    db.run("ALTER EXTENSION pg_sketch UPDATE")
    fill(db)
    db.fails(
        "42710", "SELECT sketch.create_rollup('visits', 'events', 'at', '{user_id}')", says="drop_rollup('visits')"
    )
    db.run("SELECT sketch.create_rollup('other', 'events', 'at', '{user_id}'), sketch.drop_rollup('other')")
    db.run("SELECT sketch.drop_rollup('visits')")
    assert db.column(LEFTOVERS) == []
    create_rollup(db)
    check_before_and_after_refresh(db)
