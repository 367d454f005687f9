"""Seeded changes of a rollup among writes, crashes and dumps. WORKLOAD_SCALE runs more seeds."""

import contextlib
import os
import random
import threading

import psycopg
import pytest

from change_support import HORIZON, aged, alter, alter_sql, check_view, coverage, throughout, usual
from change_workload_support import Workload, moment
from rollup_support import check, refresh, start_blocked, total_events

SCALE = int(os.environ.get("WORKLOAD_SCALE", "1"))


@pytest.mark.parametrize("seed", range(3 * SCALE))
def test_random_changes_always_match_exact_sql_and_pass_through_dumps(db, cluster, seed):
    workload = Workload(aged(db), seed)
    for step in range(40):
        workload.step()
        workload.check()
        if step % 20 == 9:
            db.others.append(cluster.dump_and_restore(workload.db))
            workload.db = db.others[-1]
            workload.check()
    throughout(workload.db, workload.check)


@pytest.mark.parametrize("seed", range(SCALE))
def test_a_crash_in_a_change_or_in_its_refresh_loses_nothing(new_cluster, pool, seed):
    cluster = new_cluster()
    workload = Workload(aged(cluster.database()), seed)
    name = workload.db.name
    for _ in range(8):
        workload.insert()
        change = workload.change()

        def work(db, change):
            with contextlib.suppress(psycopg.OperationalError):
                db.run(change)
                refresh(db, batch_rows=20)

        running = pool.submit(work, workload.db, change)
        threading.Event().wait(workload.rng.random() * 0.4)
        cluster.kill()
        running.result()
        cluster.start()
        workload.db = cluster.connect(name)
        assert total_events(workload.db) == workload.db.value("SELECT count(*) FROM history")
        workload.db.run(change)
        workload.check()
    throughout(workload.db, workload.check)


@pytest.mark.parametrize("seed", range(SCALE))
def test_writers_readers_and_refreshes_never_fail_beside_changes(db, pool, seed):
    workload, stop = Workload(aged(db), seed), threading.Event()

    def write(session, rng):
        session.run(
            """WITH new AS (INSERT INTO events VALUES (%s, 1, 'eu', %s, 1, 'n1') RETURNING *)
               INSERT INTO history TABLE new""",
            [moment(rng), rng.randrange(400)],
        )

    def read(session, rng):
        least = session.value("SELECT count(*) FROM history")
        ours = session.value(f"SELECT sum(events) FROM {rng.choice(['visits_between()', 'visits_1_day'])}")
        assert least <= ours <= session.value("SELECT count(*) FROM history")
        assert session.value("SELECT sketch.count_distinct('visits', 'user_id')") >= 400

    def repeat(pause, step, rng):
        session = db.connect()
        while not stop.wait(pause):
            step(session, rng)

    steps = [(0.02, write)] * 2 + [(0.01, read)] * 2 + [(0.2, lambda session, _: refresh(session, batch_rows=500))]
    workers = [pool.submit(repeat, *step, random.Random(seed * 99 + n)) for n, step in enumerate(steps)]
    try:
        for _ in range(12):
            db.run(workload.change())
            stop.wait(0.05)
    finally:
        stop.set()
        for worker in workers:
            worker.result()
    throughout(db, workload.check)


def test_a_change_waits_for_an_open_write_and_lets_other_writers_pass(db, pool):
    aged(db)
    first, second = db.connect(), db.connect()
    row = "INSERT INTO {} VALUES ('2024-{}', 1, 'eu', 5000, 1, 'n7')"
    first.run("BEGIN; " + ";".join(row.format(table, "03-02") for table in ["events", "history"]))
    changing = start_blocked(db, pool, alter_sql(dimensions="{tenant,region,note}"))
    second.run(
        "SET statement_timeout = '5s';" + ";".join(row.format(table, "04-20") for table in ["events", "history"])
    )
    assert not changing.done()
    first.run("COMMIT")
    changing.result()
    check_view(db, "day", ["tenant", "region", "note"], usual(), since=HORIZON)
    assert total_events(db) == 2002


@pytest.mark.parametrize("change", [{"dimensions": "{region,tenant}"}, {"levels": "{1 minute,1 hour,1 day,1 month}"}])
@pytest.mark.parametrize(
    "query", ["TABLE visits_1_day", """SELECT sketch.count_distinct('visits', 'user_id', filter => '{"tenant": 1}')"""]
)
def test_an_older_snapshot_is_turned_away(db, change, query):
    old = aged(db).connect()
    old.run("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT FROM history")
    alter(db, **change)
    old.fails("40001", query)


def test_a_read_that_was_planned_before_a_change_gets_its_own_columns(db, pool):
    aged(db, dimensions="{region,note}").run("CREATE TABLE seen (n numeric)")
    db.run("BEGIN; " + alter_sql(dimensions="{note,region}", distinct_columns="{user_id,tenant}"))
    query = "INSERT INTO seen SELECT sum(events) FROM visits_between() WHERE region = 'eu'"
    reading = start_blocked(db.connect(), pool, query)
    db.run("COMMIT")
    reading.result()
    assert db.value("TABLE seen") == db.value("SELECT count(*) FROM history WHERE region = 'eu'")


def test_a_dump_without_data_has_the_new_definition(db, cluster):
    aged(db)
    alter(db, dimensions="{region,tenant}", levels="{1 minute,1 hour,1 day,1 week,1 month}", min_columns="{note}")
    copy = cluster.database(extension=False)
    db.others.append(copy)
    cluster.psql(copy.name, cluster.installation.run("pg_dump", "--schema-only", cluster.conninfo(db.name)))
    copy.run("INSERT INTO events VALUES ('2024-03-02', 1, 'eu', 5000, 1, 'n7')")
    throughout(copy, lambda: check(copy))
    assert coverage(copy, "min_note") == [("-infinity", "infinity")]
    copy.run("ALTER TABLE events RENAME note TO old; ALTER TABLE events ADD note text")
    copy.fails("55000", "TABLE visits_1_day", says="former name")
