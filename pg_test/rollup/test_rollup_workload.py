"""Seeded workloads against exact SQL. Set WORKLOAD_SCALE to run them that many times as long, and with more seeds."""

import os
import random
import threading
from datetime import UTC, datetime, timedelta

import pytest

from rollup_support import check, check_before_and_after_refresh, check_level, check_range, ready, refresh

SCALE = int(os.environ.get("WORKLOAD_SCALE", "1"))
AMOUNT = {"amount": "coalesce(note::numeric, amount)"}
# None of them changes a count.
MIGRATIONS = [
    "ALTER TABLE events ADD id bigserial; ALTER TABLE events DROP id",
    "ALTER TABLE events RENAME amount TO price; ALTER TABLE events RENAME price TO amount",
    "VACUUM FULL march_1",
    "LOCK events; SELECT pg_sleep(0.15)",
    "WITH gone AS (DELETE FROM events WHERE user_id % 9 = 0 RETURNING *) INSERT INTO events TABLE gone",
    """LOCK events; CREATE TEMP TABLE kept ON COMMIT DROP AS TABLE march; TRUNCATE march;
       INSERT INTO events TABLE kept""",
    """LOCK events; CREATE TEMP TABLE kept ON COMMIT DROP AS TABLE events; TRUNCATE events;
       INSERT INTO events TABLE kept""",
    """LOCK events; CREATE TABLE later PARTITION OF events FOR VALUES FROM ('2025-01-01') TO (MAXVALUE);
       DROP TABLE later""",
]


def moment(rng, days=61):
    return datetime(2024, 3, 1, tzinfo=UTC) + timedelta(minutes=rng.randrange(days * 1440))


def insert_into_both(db, rng):
    db.run(
        """WITH new AS (INSERT INTO events SELECT %s + n * interval '1 second', %s, %s, %s + n, n
                        FROM generate_series(0, %s) n RETURNING *) INSERT INTO history TABLE new""",
        [moment(rng), rng.choice([1, 2, None]), rng.choice([*"abcde", None]), rng.randrange(400), rng.randrange(9)],
    )


def meet_a_bad_row(db, rng):
    row = f"VALUES ('{moment(rng)}', 2, 'eu', {rng.randrange(400)}, 3, 'bad {rng.random()}')"
    db.run(f"INSERT INTO events {row}")
    if rng.random() < 0.5:
        refresh(db)
    db.fails("22000", "SELECT * FROM visits_between()", says="bad 0.")
    db.run(
        rng.choice(
            [
                "DELETE FROM events WHERE note LIKE 'bad%'",
                """WITH fixed AS (UPDATE events SET note = '3' WHERE note LIKE 'bad%' RETURNING *)
                   INSERT INTO history TABLE fixed""",
                "SELECT sketch.dismiss_rejects('visits'); DELETE FROM events WHERE note LIKE 'bad%'",
            ]
        )
    )


@pytest.mark.parametrize("seed", range(3 * SCALE))
def test_a_random_workload_always_matches_exact_sql(db, seed):
    """`history` gets every change, except the removal of expired rows."""
    rng, zone = random.Random(seed), ["UTC", "America/New_York", "Asia/Kolkata"][seed % 3]
    ready(db, partitioned=True, time_zone=zone, expressions=AMOUNT).run("CREATE TABLE history AS TABLE events")
    horizon = datetime(2024, 3, 1, tzinfo=UTC)
    actions = ["insert"] * 4 + ["migrate"] * 2 + ["update", "delete", "purge", "truncate", "refresh", "expire", "undo"]
    for step in range(70):
        ahead = f"at >= '{horizon}' AND user_id % 50 = {rng.randrange(50)}"
        action = rng.choice([*actions, "bad row", "rebuild"])
        if action == "insert":
            insert_into_both(db, rng)
        elif action == "migrate":
            db.run(rng.choice(MIGRATIONS))
        elif action == "bad row":
            meet_a_bad_row(db, rng)
        elif action == "rebuild":
            db.run("SELECT sketch.rebuild('visits', %s)", [max(horizon, moment(rng))])
        elif action == "update":
            change = f"at = '{moment(rng)}', tenant = {rng.randrange(3)}, amount = amount + 1, note = NULL"
            db.run(f"UPDATE events SET {change} WHERE {ahead}; UPDATE history SET {change} WHERE {ahead}")
        elif action == "delete":
            db.run(f"DELETE FROM events WHERE {ahead}; DELETE FROM history WHERE {ahead}")
        elif action == "purge":
            db.run(f"DELETE FROM events WHERE at < '{horizon}' AND user_id % 2 = {step % 2}")
        elif action == "truncate":
            db.run(
                f"TRUNCATE march_1; DELETE FROM history WHERE tenant = 1 AND at >= '{horizon}' AND at < '2024-04-01'"
            )
        elif action == "refresh":
            refresh(db, batch_rows=rng.choice([20, 1000]))
        elif action == "expire":
            horizon = db.value("SELECT sketch.expire('visits', %s)", [horizon + timedelta(hours=rng.randrange(150))])
        else:
            db.run("BEGIN")
            insert_into_both(db, rng)
            db.run("CALL sketch.refresh(); ROLLBACK")
        starts = db.value("SELECT date_trunc('hour', %s, %s)", [moment(rng), zone])
        check_range(db, starts, max(starts, horizon, moment(rng)), "history")
        check_level(db, rng.choice(["day", "week", "month"]), "history", zone)
    check_before_and_after_refresh(db, truth="history", zone=zone)


@pytest.mark.parametrize("seed", range(SCALE))
def test_writers_migrations_maintenance_and_readers_all_at_once(db, pool, seed):
    """No statement of any of them may fail."""
    ready(db, partitioned=True, expressions=AMOUNT).run("CREATE TABLE history AS TABLE events")
    stop = threading.Event()

    def write(session, rng):
        session.run("BEGIN")
        insert_into_both(session, rng)
        stop.wait(rng.random() / 50)
        session.run(rng.choice(["COMMIT"] * 4 + ["ROLLBACK"]))

    def write_a_bad_row(session, rng):
        session.run(f"BEGIN; INSERT INTO events VALUES ('{moment(rng)}', 2, 'eu', 1, 3, 'bad')")
        session.run(rng.choice(["CALL sketch.refresh()", "SELECT"]))
        session.run("DELETE FROM events WHERE note = 'bad'; COMMIT")

    def read(session, rng):
        least = session.value("SELECT count(*) FROM history")
        ours = session.value(f"SELECT sum(events) FROM {rng.choice(['visits_between()', 'visits_1_day'])}")
        assert least <= ours <= session.value("SELECT count(*) FROM history")

    def repeat(pause, step, rng):
        session = db.connect()
        while not stop.wait(pause):
            step(session, rng)

    steps = [(0.01, write)] * 3 + [(0.05, lambda session, _: refresh(session, batch_rows=500))] * 2
    steps += [(0.4, lambda session, rng: session.run(rng.choice(MIGRATIONS))), (0.5, write_a_bad_row), (0.05, read)]
    workers = [pool.submit(repeat, *step, random.Random(seed * 99 + n)) for n, step in enumerate(steps)]
    try:
        for day in range(4, 60, 5):
            horizon = db.value(
                "SELECT sketch.expire('visits', timestamptz '2024-03-01' + %s * interval '1 day')", [day]
            )
            db.run("DELETE FROM events WHERE at < %s AND user_id %% 9 <> 0", [horizon])
            # A read that waited for a migration would be of a later moment than the oracle.
            db.run("BEGIN; LOCK events IN ACCESS SHARE MODE")
            check(db, truth="history", units=["week"])
            db.run("COMMIT")
    finally:
        stop.set()
        db.run("ROLLBACK")
        for worker in workers:
            worker.result()
    check_before_and_after_refresh(db, truth="history")
