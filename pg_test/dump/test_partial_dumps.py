"""A dump that holds part of a database leaves a rollup that is right, one that says what it lacks, or none."""

import pytest

from dump_support import LEFTOVERS, assert_goes_on, dump, new_role, restore, with_history
from harness import wait_until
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

AS_A_RESTORE = "SELECT set_config('search_path', '', false); SET check_function_bodies = false"
DEFINITION = """
    SELECT to_jsonb(r) - '{watermark,horizon,pending_buckets,bytes,last_refresh,last_refresh_duration}'::text[]
           - '{pending_notes,oldest_pending}'::text[]
    FROM sketch.rollups r ORDER BY name
"""


def load(db, *options, into=None, edit=lambda text: text):
    """Through psql, in one transaction that stops at the first error, as Rails loads a structure.sql."""
    target = into or db.cluster.database(extension=False)
    text = db.cluster.installation.run("pg_dump", *options, db.cluster.conninfo(db.name))
    db.cluster.psql(target.name, f"BEGIN;\n{edit(text)}\nCOMMIT;")
    return target


@pytest.mark.parametrize("options", ["", "--no-privileges --no-owner --no-comments", "--quote-all-identifiers"])
def test_the_schema_alone_gives_an_empty_rollup_that_works(db, options):
    with_history(db).run("""
        SELECT sketch.alter_rollup('visits', lateness => '3 hours', max_groups => 77, retention => '{"1 hour": "9 y"}');
        CREATE VIEW report AS SELECT sum(events) FROM visits_1_day; ALTER TABLE events RENAME region TO area
    """)
    create_rollup(db, name="keyed", dimensions="{a}", expressions={"a": "upper(area)"}, keyed=True, log2m=11)
    empty = load(db, "--schema-only", *options.split())
    assert empty.rows(DEFINITION) == db.rows(DEFINITION)
    assert total_events(empty) == 0 and status(empty, "horizon") is None
    empty.run("ALTER TABLE events RENAME area TO region")
    fill(empty)
    check_before_and_after_refresh(empty)
    assert empty.value("TABLE report") == 2000

    sketch = "SELECT hll_merge_agg(user_id) FROM keyed_between('2024-04-10', '2024-04-11')"
    assert empty.value(f"SELECT (sketch_info(({sketch}))).parameters ->> 'log2m'") == "11"
    assert empty.value(sketch) != db.value(sketch), "the key is no part of the schema"
    empty.run("SELECT sketch.expire('visits', '2024-03-20'); CREATE TABLE truth AS TABLE events")
    for table in ["events", "truth"]:
        add(empty, "2024-03-02", table=table)
    check_before_and_after_refresh(empty, truth="truth")
    empty.run("SELECT sketch.drop_rollup('visits', cascade => true), sketch.drop_rollup('keyed')")
    assert empty.column(LEFTOVERS) == []
    create_rollup(empty)
    check(empty)


def test_the_schema_dumps_the_same_whatever_has_been_counted(db):
    def schema(of):
        text = db.cluster.installation.run("pg_dump", "--schema-only", db.cluster.conninfo(of.name))
        return [line for line in text.splitlines() if "restrict " not in line]

    create_events(db)
    create_rollup(db)
    before = schema(db)
    fill(db)
    db.run("SELECT sketch.expire('visits', '2024-03-20')")
    assert schema(db) == before == schema(load(db, "--schema-only"))


def test_a_grant_on_a_view_is_enough_after_a_dump_without_privileges(db):
    restored = load(ready(db), "--no-privileges")
    reader = new_role(restored, "reader")
    restored.run(f"GRANT SELECT ON events, visits_1_day TO {reader}")
    assert restored.connect(reader).value("SELECT sum(events) FROM visits_1_day") == 2000


def test_data_that_follows_its_schema_brings_no_corrections(db, cluster):
    archive, restored = dump(ready(db)), cluster.database(extension=False)
    restore(archive, restore(archive, restored, "--schema-only"), "--data-only", "--disable-triggers")
    check_before_and_after_refresh(restored)
    assert restored.rows("TABLE sketch.corrections") == []
    with pytest.raises(AssertionError, match='cannot restore rollup "visits" over'):
        restore(archive, restored, "--data-only", "--table=catalog")


@pytest.mark.parametrize("left_out", ["*", "rollup_*", "catalog", "*_level_1", "*_notes", "*_fence"])
def test_a_rollup_whose_data_was_left_out_counts_the_source_again(db, left_out):
    ready(db).run("UPDATE events SET user_id = 9000 WHERE at < '2024-03-03'")
    restored = load(db, f"--exclude-table-data=sketch_store.{left_out}")
    check_before_and_after_refresh(restored)
    assert restored.value("SELECT sum(events) FROM sketch.buckets WHERE level = '1 day'") == 2000


@pytest.mark.parametrize(
    ("option", "lacks"),
    [
        ("--exclude-table-data=sketch_store.rollup_*", "the rows of sketch_store.rollup_1_fence"),
        ("--exclude-table-data=sketch_store.*_level_2", "the rows of sketch_store.rollup_1_level_2"),
        ("--exclude-table-data=sketch_store.*_late", "the rows of sketch_store.rollup_1_late"),
        ("--exclude-table-data=sketch_store.catalog", "the rows of sketch_store.catalog"),
        ("--section=pre-data --section=data", "its triggers"),
    ],
)
def test_a_rollup_that_lacks_its_history_or_its_triggers_says_so(db, option, lacks):
    restored = load(with_history(db), *option.split())
    for call in [
        "TABLE visits_1_day",
        "SELECT sketch.count_exact('visits', 'user_id')",
        "CALL sketch.refresh('visits')",
    ]:
        restored.fails("55000", call, says=f"it lacks {lacks}")
    add(restored, "2024-04-03")
    restored.run("SELECT sketch.drop_rollup('visits')")
    assert restored.column(LEFTOVERS) == []


@pytest.mark.parametrize("option", ["--exclude-table=april", "--exclude-table-data=april"])
def test_source_rows_that_were_left_out_are_counted_only_behind_the_horizon(db, option):
    with_history(db).run("SELECT sketch.certify('visits', 'user_id', '2024-04-10', '2024-04-11')")
    restored = load(db, option)
    restored.run("DELETE FROM history WHERE at >= '2024-04-01'")
    if "data" in option:
        for table in ["events", "history"]:
            add(restored, "2024-04-03", table=table)
    check_before_and_after_refresh(restored, truth="history")
    assert restored.value("SELECT count(*) FROM sketch.ledger") == 1


def restore_despite_errors(archive, db, *options):
    with pytest.raises(AssertionError, match="errors ignored on restore"):
        db.cluster.installation.run("pg_restore", "-d", db.cluster.conninfo(db.name), *options, archive)


@pytest.mark.parametrize("options", ["", "--clean --if-exists", "--data-only --disable-triggers"])
def test_the_dump_of_another_database_leaves_a_rollup_alone(db, cluster, options):
    other = cluster.database()
    other.run("CREATE SCHEMA app; SET search_path = app, public")
    create_events(other)
    fill(other)
    create_rollup(other, name="hits")
    other.run("SELECT sketch.expire('hits', '2024-04-10')")
    add(other, "2024-03-02")
    restore_despite_errors(dump(other), with_history(db), *options.split())
    assert_goes_on(db)


def test_data_restored_into_the_rollup_that_it_came_from_is_refused(db):
    restore_despite_errors(dump(with_history(db)), db, "--data-only", "--disable-triggers", "--schema=sketch_store")
    assert_goes_on(db)


def test_a_restore_by_sections_ends_whole(db, cluster):
    archive, restored = dump(with_history(db)), cluster.database(extension=False)
    for section in ["pre-data", "data", "post-data"]:
        restore(archive, restored, f"--section={section}")
    assert_goes_on(restored)


def in_schema_app(db):
    db.run("CREATE SCHEMA app; SET search_path = app, public")
    ready(db).run(
        "CREATE VIEW report AS SELECT sum(events) FROM visits_1_day UNION SELECT events FROM visits_between()"
    )
    return db


@pytest.mark.parametrize("part", ["--schema=app", "--table=app.events"])
@pytest.mark.parametrize("how", ["psql", "--single-transaction", "--jobs=3"])
def test_one_schema_or_table_comes_with_its_rows_and_no_rollup(db, cluster, part, how):
    target = cluster.database()
    if "table" in part:
        target.run("CREATE SCHEMA app")
    if how == "psql":
        load(in_schema_app(db), part, into=target)
    else:
        restore(dump(in_schema_app(db), part), target, how)
    assert target.value("SELECT count(*) FROM app.events") == 2000
    wait_until(lambda: target.column(LEFTOVERS) == [], seconds=10)
    target.run("SET search_path = app, public")
    create_rollup(target)
    check_before_and_after_refresh(target)


def test_a_schema_restored_beside_a_rollup_of_the_same_name_and_id_leaves_that_one_alone(db, cluster):
    target = ready(cluster.database())
    before = sorted(target.column(LEFTOVERS))
    load(in_schema_app(db), "--schema=app", into=target)
    wait_until(lambda: sorted(target.column(LEFTOVERS)) == before, seconds=10)
    add(target, "2024-03-02", table="app.events")
    add(target, "2024-03-03")
    check_before_and_after_refresh(target)


def test_views_that_a_policy_reads_are_not_dropped(db, cluster):
    in_schema_app(db).run("CREATE POLICY quota ON events AS RESTRICTIVE USING ((SELECT min(sum) FROM report) < 10)")
    target = load(db, "--schema=app", into=cluster.database())
    wait_until(lambda: target.value("SELECT count(*) FROM pg_stat_activity WHERE datname = current_database()") == 1)
    assert target.column("SELECT polname FROM pg_policy") == ["quota"]
    target.fails("2BP01", "SELECT sketch.drop_rollup('visits')", says="policy quota")


def test_views_restored_alone_say_so_and_make_way_for_a_rollup(db, cluster):
    target = load(ready(db), "--table=visits_1_*", into=cluster.database())
    target.fails("42704", "TABLE visits_1_day", says='rollup "visits" does not exist')
    check(ready(target))


def test_a_source_that_was_left_out_costs_no_other_rollup_its_history(db, cluster):
    with_history(db).run("CREATE TABLE logs (at timestamptz PRIMARY KEY, u int)")
    db.run("SELECT sketch.create_rollup('logged', 'logs', 'at', '{u}')")
    archive, restored = dump(db, "--exclude-table=logs"), cluster.database(extension=False)
    with pytest.raises(AssertionError, match='relation "public.logs" does not exist'):
        cluster.installation.run("pg_restore", "-d", cluster.conninfo(restored.name), archive)
    restored.run("SELECT sketch.drop_rollup('logged')")
    assert restored.column("SELECT relname FROM pg_class WHERE relname ~ '^(logged|rollup_2)'") == []
    assert_goes_on(restored)


@pytest.mark.parametrize("options", [[], ["--schema-only"], ["--inserts"]])
def test_a_dump_of_a_newer_release_is_refused(db, options):
    version = db.value("SELECT extversion FROM pg_extension WHERE extname = 'pg_sketch'")
    create_events(db)
    create_rollup(db)
    with pytest.raises(AssertionError, match=f"made by pg_sketch 0.10.0, which is newer than the {version} here"):
        load(db, *options, edit=lambda text: text.replace(version, "0.10.0"))


@pytest.mark.parametrize(
    "statement",
    ["DROP INDEX sketch_store.rollup_1_level_1_bucket_idx", "DROP TRIGGER pg_sketch_1_rows ON public.april"],
)
def test_the_settings_of_a_restore_lose_nothing(db, statement):
    session = with_history(db).connect()
    session.run(f"{AS_A_RESTORE}; {statement}")
    for part in ["TABLE public.april", "VIEW sketch_store.rollup_1_group", "TABLE sketch_store.rollup_1_notes"]:
        session.fails("2BP01", f"DROP {part}")
    assert_goes_on(db)


def test_a_part_that_holds_nothing_is_made_again(db):
    with_history(db).run("DROP FUNCTION sketch_store.rollup_1_definition CASCADE")
    assert total_events(load(db, "--schema-only")) == 0
    assert_goes_on(db)


def test_a_rollup_without_indexes_restores(db):
    ready(db, dimensions="{}", levels="{1 day}").run("DROP INDEX sketch_store.rollup_1_level_1_bucket_idx")
    assert total_events(load(db)) == 2000


def test_a_view_of_another_owner_outlasts_the_restore_of_a_table_beside_it(db, cluster):
    other = cluster.database()
    other.run(
        "CREATE TABLE logs (at timestamptz PRIMARY KEY, u int); SELECT sketch.create_rollup('l', 'logs', 'at', '{u}')"
    )
    ready(db).run(f"ALTER VIEW visits_1_day OWNER TO {new_role(db, 'bi')}")
    load(other, "--table=logs", into=db)
    wait_until(lambda: db.value("SELECT count(*) FROM pg_stat_activity WHERE datname = current_database()") == 1)
    check(db)
    db.run("SELECT sketch.drop_rollup('visits')")
    assert db.column(LEFTOVERS) == []


def test_a_clean_restore_that_stops_early_leaves_the_rollup_right(db):
    ready(db, partitioned=True).connect().run(f"""
        {AS_A_RESTORE}; DROP TRIGGER pg_sketch_1_rows ON public.april;
        DROP INDEX sketch_store.rollup_1_level_1_bucket_idx; DROP TABLE public.april
    """)
    check(db)
    refresh(db)
    check(db)
