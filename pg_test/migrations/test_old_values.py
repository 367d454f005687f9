"""The grants, statistics and sums of 0.1.0 are put right by an update, and by a restore."""

import pytest

from checks_support import name_of, new_role
from dump_support import dump, restore
from privacy_support import (
    EXACT_SUMS,
    SECRETS,
    SUMMANDS,
    SUMS,
    SWAP_LABELS,
    TENANTS,
    grant,
    telling_statistics,
    users_seen,
)
from rollup_support import assert_same


@pytest.fixture(params=["update", "--single-transaction", "--jobs=4"])
def carry_over(request, old):
    def carry():
        archive = dump(old)
        old.cluster.installation.install()
        if request.param != "update":
            return restore(archive, old.cluster.database(extension=False), request.param)
        db = old.connect()
        db.run("ALTER EXTENSION pg_sketch UPDATE")
        return db

    return carry


def test_a_grant_keeps_its_one_meaning_or_shows_nothing(old, carry_over):
    owner = new_role(old, "owner")
    owner.run(TENANTS)
    kept = [{"tenant": "acme"}, {"family": "{acme}"}, {"cohort": "2024-02-01"}, {"started": ["2024-01-01 01:00+01"]}]
    unclear = [{"started": "2024-01-01"}, {"cohort": "02/01/2024"}, {"cohort": "today"}, {"tenant": "gone"}]
    owner.run("ALTER TYPE tenant ADD VALUE 'gone'")
    readers = [new_role(old, f"reader{n}") for n in range(8)]
    for reader, filter in zip(readers, kept + unclear, strict=True):
        grant(owner, reader, filter)
    owner.run("ALTER TYPE tenant RENAME VALUE 'gone' TO 'went'")
    carried = carry_over()
    carried.run(SWAP_LABELS)
    for db in [carried, carried.cluster.dump_and_restore(carried)]:
        sessions = [db.connect(name_of(reader)) for reader in readers]
        assert [users_seen(session) for session in sessions[:4]] == [3] * 4
        for session, filter in zip(sessions[4:], unclear, strict=True):
            session.fails("42501", "TABLE v_1_day", says="must be made again")
            assert session.value("SELECT filter FROM sketch.readers") == filter
    grant(db, sessions[4], unclear[0])
    assert users_seen(sessions[4]) == 3
    db.close()


def test_an_old_dump_replaces_a_database_whose_grants_hold_its_types(old):
    old.run(TENANTS)
    reader = new_role(old, "reader")
    grant(old, reader, {"tenant": "acme"})
    archive = dump(old)
    old.cluster.installation.install()
    db = old.connect()
    db.run("ALTER EXTENSION pg_sketch UPDATE")
    grant(db, reader, {"tenant": "beta"})
    assert users_seen(restore(archive, db, "--clean").connect(name_of(reader))) == 3
    assert users_seen(restore(dump(db), db, "--clean").connect(name_of(reader))) == 3


def test_statistics_are_forgotten_and_not_gathered_again(old, carry_over):
    old.run(SECRETS)
    assert {"hash_key", "reader", "ledger", "group_check", "rollup_1_late", "rollup_1_level_1"} <= set(
        telling_statistics(old)
    )
    db = carry_over()
    assert telling_statistics(db) == []
    db.run("ANALYZE")
    assert telling_statistics(db) == []


def test_sums_are_mended_where_the_source_has_the_rows(old, carry_over):
    owner = new_role(old, "owner")
    owner.run(SUMMANDS)
    owner.run("SELECT sketch.expire('sums', '2024-01-02')")
    owner.run("INSERT INTO s SELECT at - interval '7 days', u, renamed, d, m, w, n, i FROM s")
    owner.run(
        "SELECT sketch.create_rollup('whole', 's', 'at', '{u}', sum_columns => '{n,i}'), sketch.close('whole', now())"
    )
    db = carry_over()
    db.run("CALL sketch.refresh('sums')")
    assert_same(db, f"{SUMS} WHERE bucket <> '2024-01-01'", f"{EXACT_SUMS} WHERE at <> '2024-01-01'")
    assert db.value("SELECT r FROM sums_1_day WHERE bucket = '2024-01-01'") == 1234570
    assert db.column("SELECT pending_buckets FROM sketch.rollups") == [0, 0]
    assert db.value("SELECT count(*) FROM sketch.corrections WHERE bucket >= '2024-01-01'") == 0


def test_the_update_mends_sums_beside_an_open_write_and_reads_no_row(old):
    old.run(SUMMANDS)
    writer = old.connect()
    writer.run("BEGIN; INSERT INTO s (at, renamed) VALUES ('2024-01-09', 1234567)")
    old.cluster.installation.install()
    db = old.connect()
    db.run("SET lock_timeout = '2s'; BEGIN; ALTER EXTENSION pg_sketch UPDATE")
    assert db.value("SELECT pg_stat_get_xact_numscans('s'::regclass)") == 0
    old.run("SET lock_timeout = '2s'; INSERT INTO s (at, renamed) VALUES ('2024-01-10', 1234567)")
    db.run("COMMIT")
    writer.run("COMMIT")
    assert_same(db, SUMS, EXACT_SUMS)


def test_a_restore_that_empties_the_notes_after_the_catalog_still_rebuilds(old, cluster):
    """As pg_restore --jobs does before it loads a table."""
    old.run(SUMMANDS)
    db = cluster.dump_and_restore(old)
    db.run("TRUNCATE sketch_store.rollup_1_notes")
    db.run("CALL sketch.refresh('sums')")
    assert_same(db, SUMS, EXACT_SUMS)
