"""A note says which tenant it is for, and a refresh leaves the other tenants' rows alone."""

import random

import pytest

from checks_support import HOURS, NOTES, name_of, new_role, problems, slip_in
from dump_support import dump, restore
from rollup_support import (
    add,
    assert_same,
    check,
    check_before_and_after_refresh,
    create_events,
    create_rollup,
    fill,
    ready,
    refresh,
)

TENANT_NOTES = "sketch_store.rollup_1_tenant_notes"
LEVELS = " UNION ALL ".join(f"SELECT {n}, d1, bucket, xmin::text FROM sketch_store.rollup_1_level_{n}" for n in (1, 2))


def notes(db):
    return db.rows(f"SELECT to_char(starts, 'MM-DD HH24'), d1 FROM {TENANT_NOTES} ORDER BY 1, 2")


def rewritten(db):
    """Refreshes, and gives the level, tenant and bucket of each row of hours and days that this wrote."""
    before = set(db.rows(LEVELS))
    refresh(db)
    return {row[:3] for row in set(db.rows(LEVELS)) - before}


def check_stored(db):
    assert db.value(f"SELECT count(*) FROM {NOTES}") == 0
    check(db)
    assert_same(
        db,
        "SELECT level, bucket, events FROM sketch.buckets WHERE events <> 0",
        """SELECT '1 ' || unit, date_trunc(unit, at, 'UTC'), count(*)
           FROM events, unnest('{hour,day,week,month}'::text[]) unit GROUP BY 1, 2""",
    )


def add_tenants(db, at, tenants):
    db.run("INSERT INTO events (at, tenant, user_id) SELECT %s, unnest(%s::int[]), 1", [at, list(tenants)])


@pytest.mark.parametrize("table", ["events", "april"])
def test_a_write_notes_its_tenants_in_the_index(db, table):
    ready(db, partitioned=True)
    add(db, "2024-04-02 05:30", tenant=7, table=table)
    add(db, "2024-04-02 06:30", tenant=None, table=table)
    db.run(f"UPDATE {table} SET tenant = 8, at = '2024-04-02 07:00' WHERE tenant = 7")
    assert notes(db) == [("04-02 05", 7), ("04-02 05", 7), ("04-02 06", None), ("04-02 07", 8)]
    assert db.rows(f"SELECT FROM ONLY {NOTES}") == []
    db.run("SET enable_seqscan = off")
    lookup = f"SELECT d1 FROM {TENANT_NOTES} WHERE starts = '2024-04-02 07:00' AND d1 = 8"
    assert "Index" in db.plan(lookup) and db.column(lookup) == [8]
    check_before_and_after_refresh(db)


def test_a_bulk_load_notes_buckets_for_all(db):
    ready(db).run("BEGIN")
    add_tenants(db, "2024-03-02 01:00", [*range(16), *range(16)])
    add_tenants(db, "2024-03-02 02:00", range(100))
    add_tenants(db, "2024-03-02 03:00", range(3))
    db.run("COMMIT")
    add_tenants(db, "2024-03-02 04:00", [5])
    named = [(f"03-02 0{hour}", tenant) for hour in (1, 2) for tenant in range(16)]
    assert notes(db) == [*named, ("03-02 02", None), ("03-02 03", None), ("03-02 04", 5)]
    refresh(db)
    check_stored(db)


@pytest.mark.parametrize(
    ("column", "expression", "values", "is_named"),
    [
        ("varchar(9)", "k", ["a", "b"], True),
        ("varchar(9)", 'k::text COLLATE "C"', ["a", "b"], True),
        ("code", "k", ["a", "it's"], True),
        ("text", "k::code", ["a", ""], True),
        ("uuid", "k", ["0" * 32, "1" * 32], True),
        ("numeric", "k", ["1.0", "1.00", "2"], True),
        ("float8", "k", ["0.30000000000000004", "0.3", "NaN"], True),
        ("citext", "k", ["a", "A", "b"], True),
        ("jsonb", "k", ["null", '"null"', "[1]"], True),
        ("int[]", "k", ["{1,NULL}", "{}"], True),
        ("pair", "k", ["(,)", "(1,)"], True),
        ("text", "k", ["a" * 900, "b" * 900], True),
        ("text", "k", ["a" * 9000, random.Random(1).randbytes(9000).hex()], False),
        ("text", "lower(k)", ["a", "A", "b"], False),
        ("text", "k::varchar(1)", ["ab", "ac"], False),
        ("int", "k::bigint", ["1", "-1"], False),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_only_a_short_copy_of_a_column_is_named(db, column, expression, values, is_named):
    db.run(f"""CREATE EXTENSION citext; CREATE DOMAIN code AS text; CREATE TYPE pair AS (a int, b int);
               CREATE TABLE events (at timestamptz, k {column}, user_id int)""")
    create_rollup(db, dimensions="{tenant}", expressions={"tenant": expression}, sum_columns="{}")
    db.run("ALTER TABLE events RENAME k TO renamed")
    refresh(db)
    for user, value in enumerate(values * 2):
        db.run("INSERT INTO events VALUES ('2024-03-01', %s, %s)", [value, user])
        assert db.column(f"SELECT num_nonnulls(d1) = 1 FROM {TENANT_NOTES}") == [is_named]
        refresh(db)
        assert_same(
            db,
            f"SELECT d1, m0 FROM {HOURS}",
            f"SELECT {expression}, count(*) FROM (SELECT renamed AS k FROM events) e GROUP BY 1",
        )


def test_a_rollup_without_dimensions_notes_buckets(db):
    ready(db, dimensions="{}")
    add(db, "2024-03-02")
    assert db.value(f"SELECT count(*) FROM {TENANT_NOTES}") == 1
    refresh(db)
    assert db.value(f"SELECT sum(m0) FROM {HOURS}") == 2001


@pytest.mark.parametrize(
    "change",
    [
        "CREATE INDEX ON {} ((1 / (d1 - 7)))",
        "CREATE INDEX ON {} (starts) WHERE 1 / (d1 - 7) > 0",
        "CREATE UNIQUE INDEX ON {} (d1)",
        "CREATE INDEX ON {} USING hash (d1)",
        "ALTER TABLE {} ADD extra int",
        "ALTER TABLE {} ALTER d1 TYPE text",
        "ALTER TABLE {} SET UNLOGGED",
        f"ALTER TABLE {{}} NO INHERIT {NOTES}",
    ],
)
def test_an_altered_table_of_notes_is_passed_over(db, change):
    add(ready(db), "2024-03-03")
    refresh(db)
    add(db, "2024-03-03")
    refresh(db.connect())
    db.connect().run(change.format(TENANT_NOTES))
    add(db, "2024-03-02", tenant=7)
    assert notes(db) == [] and db.value(f"SELECT count(*) FROM ONLY {NOTES}") == 1
    refresh(db)
    check_stored(db)


def test_a_tenant_is_noted_again_after_a_rollback_or_a_refresh(db):
    ready(db).run("BEGIN; SAVEPOINT before")
    add(db, "2024-03-02", 5000)
    db.run("ROLLBACK TO before")
    for user in [5001, 5002]:
        add(db, "2024-03-02", user)
        assert notes(db) == [("03-02 00", 1)]
        refresh(db)
    db.run("COMMIT")
    check_stored(db)


def test_a_long_change_takes_no_other_tenant_along(db):
    ready(db).run("UPDATE events SET amount = 3 WHERE tenant = 1")
    add(db, "2024-03-05 10:00", tenant=2)
    versions = "SELECT level, bucket, version FROM sketch.buckets"
    before = {row[:2]: row[2] for row in db.rows(versions)}
    others = {(level, tenant, f"{at:%m-%d %H}") for level, tenant, at in rewritten(db) if tenant != 1}
    assert others == {(1, 2, "03-05 10"), (2, 2, "03-05 00")}
    assert {row[2] - before[row[:2]] for row in db.rows(versions)} == {0, 1}
    check_stored(db)


def test_a_correction_counts_the_whole_bucket(db):
    ready(db)
    add_tenants(db, "2024-03-01 00:10", [5, 6])
    refresh(db)
    db.run("DELETE FROM events WHERE tenant = 5")
    refresh(db)
    corrections = "SELECT version, events_before, events_after FROM sketch.corrections ORDER BY 1"
    assert db.rows(corrections) == [(2, 2, 4), (3, 4, 3)]


@pytest.mark.parametrize("options", [{}, {"retention": {"1 hour": "20 days"}}])
def test_random_changes_to_tenants(db, options):
    ready(db, partitioned=True, **options)
    rng = random.Random(7)
    for _ in range(8):
        for _ in range(4):
            rows = f"tenant = {rng.randrange(6)} AND user_id % {rng.choice([1, 7, 90])} = 0"
            change = rng.choice(
                [f"tenant = nullif({rng.randrange(7)}, 6)", "at = at + '90 minutes'", "user_id = user_id + 1"]
            )
            db.run(f"UPDATE events SET {change} WHERE {rows}")
        db.run(f"DELETE FROM events WHERE tenant = {rng.randrange(6)} AND user_id % 5 = 0")
        refresh(db, batch_rows=rng.choice([300, 9000]))
        check(db, units=["day", "month"])
    assert problems(db) == []
    if not options:
        check_stored(db)


def test_stored_buckets_bound_a_batch(db):
    ready(db).run("UPDATE events SET amount = 3 WHERE tenant IS NOT NULL")
    progress = []
    db.connection.add_notice_handler(lambda notice: progress.append(notice.message_primary))
    refresh(db, batch_rows=600)
    assert len(progress) in (2, 3)
    check_stored(db)


def test_a_bucket_overflows_for_as_long_as_any_tenant_does(db):
    create_events(db)
    create_rollup(db, max_groups=3, levels="{1 day}")
    refresh(db)
    warnings = []
    db.connection.add_notice_handler(lambda notice: warnings.append(notice.message_primary))
    db.run("""INSERT INTO events (at, tenant, region, user_id)
              SELECT '2024-03-01', tenant, n, n FROM generate_series(1, 3) tenant, generate_series(1, 4) n""")
    for change, runaways in [
        ("SELECT", [1, 2, 3]),
        ("DELETE FROM events WHERE tenant < 3 AND user_id = 1", [3]),
        ("INSERT INTO events (at, tenant) VALUES ('2024-03-01', 4)", [3]),
        ("DELETE FROM events WHERE tenant = 3", []),
    ]:
        db.run(change)
        refresh(db)
        assert db.column("SELECT (tenant ->> 'tenant')::int FROM sketch.overflows ORDER BY 1") == runaways
        assert db.value("SELECT overflows FROM sketch_internal.bucket") == bool(runaways)
        check(db, units=["day"])
    assert len(warnings) == 1 and warnings[0].endswith("other tenants with too many groups: 2")


def test_a_bucket_with_a_mismatch_is_rebuilt_whole(db):
    slip_in(ready(db), "2024-03-02 05:00", tenant=2)
    assert problems(db)
    add(db, "2024-03-02 05:00", tenant=1)
    refresh(db)
    check_stored(db)


def test_a_bucket_with_a_reject_is_rebuilt_whole(db):
    create_events(db)
    create_rollup(db, dimensions="{tenant}", sum_columns="{share}", expressions={"share": "10 / user_id"})
    for tenant, user in [(1, 1), (2, 0), (3, 1)]:
        add(db, "2024-03-02", user, tenant)
    refresh(db)
    add(db, "2024-03-02 00:30", 2, tenant=1)
    assert {tenant for _, tenant, _ in rewritten(db)} == {1, 3}
    add(db, "2024-03-03", 0, tenant=1)
    refresh(db)
    assert db.column("SELECT tenant FROM sketch.rejects") == [{"tenant": 2}, {"tenant": 1}]


def test_an_erasure_rebuilds_whole_buckets_and_leaves_no_note(db):
    ready(db)
    add(db, "2024-03-01 00:10", tenant=77)
    before = set(db.rows(LEVELS))
    refresh(db)
    add(db, "2024-03-01 00:20", tenant=77)
    assert db.value("SELECT is_complete FROM sketch.erase('visits', 'tenant', 77)")
    assert {row[1] for row in set(db.rows(LEVELS)) - before if row[0] == 1} == {0, 1}
    check_stored(db)


def test_notes_are_private_and_follow_the_owner(db):
    heir, auditor = new_role(db, "heir"), new_role(db, "auditor")
    ready(db).run(f"GRANT pg_read_all_data TO {name_of(auditor)}; ALTER TABLE events OWNER TO {name_of(heir)}")
    add(heir, "2024-03-02")
    db.run("ANALYZE")
    assert db.column("SELECT attname FROM pg_stats WHERE tablename ~ 'tenant_notes' ORDER BY 1") == ["ends", "starts"]
    assert notes(auditor) == [] != notes(db)
    refresh(heir)
    check_stored(db)


@pytest.mark.parametrize("options", [[], ["--jobs=4"], ["--clean"]])
def test_a_dump_keeps_the_tenants_of_notes(db, options):
    create_events(db)
    fill(db)
    create_rollup(db)
    refresh(db)
    add(db, "2024-03-02", tenant=7)
    restored = restore(dump(db), db if "--clean" in options else db.cluster.database(extension=False), *options)
    add(restored, "2024-03-03", tenant=8)
    assert notes(restored) == [("03-02 00", 7), ("03-03 00", 8)]
    assert {tenant for _, tenant, _ in rewritten(restored)} == {7, 8}
    check_stored(restored)
