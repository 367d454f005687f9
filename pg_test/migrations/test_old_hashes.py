"""Sketches of citext and enums that an earlier release stored, which record no folding and no renames."""

import pytest


@pytest.fixture
def db(old):
    old.run("""
        CREATE EXTENSION citext; CREATE TYPE mood AS ENUM ('sad');
        CREATE TABLE events AS SELECT timestamptz '2024-01-01' AS at, unnest('{JOSÉ,Al}'::citext[]) AS who;
        CREATE INDEX ON events (at); CREATE INDEX taken ON events USING bloom_filter (who);
        CREATE TABLE s AS SELECT hll_add_agg(who) h, bloom_add_agg(who) b, bloom_add_agg('sad'::mood) moods FROM events;
        SELECT sketch.create_rollup('visits', 'events', 'at', '{who}', topk_columns => '{who}')
    """)
    old.run("CALL sketch.refresh()")
    old.cluster.installation.install()
    db = old.connect()
    db.run("ALTER EXTENSION pg_sketch UPDATE")
    return db


def test_they_take_and_find_their_values(db):
    jose = "'JOSÉ'::citext"
    answers = f"bloom_contains(b, {jose}), key_exists({jose}, 'taken'), bloom_contains(moods, 'sad'::mood)"
    assert db.row(f"SELECT {answers}, hll_estimate(hll_add(h, {jose})) FROM s") == (True, True, True, 2)
    db.run("ALTER TYPE mood RENAME VALUE 'sad' TO 'blue'")
    db.fails("22000", "SELECT bloom_contains(moods, 'blue'::mood) FROM s", says="renamed")


def test_their_rollup_reconciles_and_erases(db):
    db.run("SELECT sketch.reconcile('visits', 10)")
    assert db.value("SELECT sketch.is_healthy('visits')")
    db.run("SELECT sketch.close('visits', '2024-02-01'), sketch.erase('visits', 'who', 'JOSÉ'::text)")
    assert db.value("SELECT sketch.count_distinct('visits', 'who')") == 1
