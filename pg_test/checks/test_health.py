"""A healthy rollup is one of which nothing is known to be wrong, and a monitor can see that and no more."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from checks_support import DAYS, NOTES, is_healthy, name_of, new_role, problems, slip_in
from dump_support import dump, restore, with_history
from harness import wait_until
from rollup_support import add, check, create_events, create_rollup, fill, ready, refresh, status


@pytest.fixture
def monitor(db):
    session = new_role(db, "monitor")
    db.run(f"GRANT pg_monitor TO {name_of(session)}")
    return session


def jam(db):
    """Makes every write of a day fail, with an error that quotes a label."""
    db.run(f"""
        CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS $$BEGIN RAISE 'no room for %', NEW.d2; END$$;
        CREATE TRIGGER refuse BEFORE INSERT ON {DAYS} FOR EACH ROW EXECUTE FUNCTION refuse()
    """)
    add(db, "2024-06-02 05:30", region="secret")


@pytest.mark.parametrize("call", ["CALL sketch.refresh('visits')", "CALL sketch.refresh()"])
def test_a_rollup_is_unhealthy_from_a_failed_refresh_to_a_good_one(db, monitor, call):
    assert is_healthy(ready(db)) and is_healthy(monitor) and status(db, "problem") is None
    jam(db)
    db.fails("P0001", call)
    assert not is_healthy(db) and not is_healthy(monitor)
    assert status(db, "last_error") == "P0001: no room for secret" and status(monitor, "last_error") == "P0001"
    assert "sketch.refresh('visits')" in status(monitor, "problem") == status(db, "problem")
    db.run("DROP FUNCTION refuse CASCADE")
    db.run(call)
    assert is_healthy(db) and status(db, "coalesce(last_error, problem)") is None


def test_a_refresh_that_times_out_has_failed_but_a_wrong_call_has_not(db):
    stranger = new_role(ready(db), "stranger")
    stranger.fails("42501", "CALL sketch.refresh('visits')")
    stranger.run("SELECT sketch_store.record_failure('visits', '22012', 'made up')")
    db.fails("22023", "CALL sketch.refresh('visits', batch_rows => 0)")
    assert is_healthy(db)
    jam(db)
    db.run("""CREATE OR REPLACE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql
              AS $$BEGIN PERFORM pg_sleep(60); END$$; SET statement_timeout = '1s'""")
    db.fails("57014", "CALL sketch.refresh()")
    db.run("RESET statement_timeout")
    assert not is_healthy(db) and status(db, "last_error").startswith("57014")


def test_a_monitor_sees_the_backlog_and_no_definition(db, monitor):
    create_events(db)
    fill(db)
    create_rollup(db, predicate="region <> 'secret'", dimensions="{secret}", expressions={"secret": "region"})
    assert status(monitor, "oldest_pending = '2024-03-01'")
    refresh(db)
    assert status(monitor, "(pending_notes, pending_buckets) = (0, 0) AND oldest_pending IS NULL")
    for at in ["2024-04-02 05:30", "2024-03-07 01:30", "2024-04-02 05:40"]:
        add(db, at)
    assert status(monitor, "(pending_notes, pending_buckets, oldest_pending) = (3, 2, '2024-03-07 01:00')")
    ours, theirs = (session.value("SELECT to_jsonb(r) FROM sketch.rollups r") for session in [db, monitor])
    assert "secret" in str(ours) and "secret" not in str(theirs)
    hidden = "time_column dimensions distinct_columns sum_columns expressions predicate topk_columns keyword_columns"
    hidden += " min_columns max_columns"
    assert theirs == ours | dict.fromkeys(hidden.split())
    assert monitor.rows("TABLE sketch.buckets") == []
    stranger = new_role(db, "stranger")
    assert stranger.rows("TABLE sketch.rollups") == []
    stranger.fails("42501", "SELECT sketch.is_healthy('visits')")


@pytest.mark.parametrize("part", [NOTES, "sketch_store.rollup_1_times", "sketch_store.rollup_1_rows"])
def test_one_broken_rollup_hides_no_other(db, monitor, part):
    create_rollup(ready(db), name="sound")
    db.run(f"ALTER TABLE {part} RENAME TO mislaid")
    assert monitor.rows("SELECT name, problem IS NULL FROM sketch.rollups") == [("visits", False), ("sound", True)]
    assert db.column("SELECT name FROM sketch.rollups") == ["visits", "sound"]
    assert not is_healthy(monitor) and not is_healthy(db)


def test_an_unfinished_restore_is_a_problem(db):
    archive, half = dump(with_history(db)), db.cluster.database(extension=False)
    restore(archive, half, "--section=pre-data", "--section=data")
    assert "not fully restored" in status(half, "problem") and not is_healthy(half)
    restore(archive, half, "--section=post-data")
    assert status(half, "problem") is None and is_healthy(half)
    half.close()


def test_a_repair_of_a_sample_mends_the_rest_and_the_open_buckets(db):
    ready(db).run(f"UPDATE events SET region = 'moved'; DELETE FROM {NOTES}")
    assert problems(db, sample=1) and "sketch.repair('visits')" in status(db, "problem")
    db.run("CALL sketch.repair('visits')")
    assert is_healthy(db)
    check(db)


@pytest.mark.parametrize("was_known", [True, False])
def test_a_late_row_that_races_a_reconciliation_closes_no_mismatch(db, was_known):
    slip_in(ready(db, levels="{1 day}"), "2024-03-10")
    expire = "SELECT sketch.expire('visits', '2024-04-01')"
    if was_known:
        problems(db)
        db.run(expire)
    checker, other = db.connect(), db.connect()
    checker.run("BEGIN")
    found = problems(checker)

    def go_on():
        other.run(expire)
        add(other, "2024-03-10", user_id=1)
        refresh(other)

    with ThreadPoolExecutor() as pool:
        racing = pool.submit(go_on)
        wait_until(lambda: racing.done() or db.value("SELECT count(*) FROM pg_locks WHERE NOT granted"))
        checker.run("COMMIT")
        racing.result()
    assert found and problems(db) == found and not is_healthy(db)


@pytest.mark.parametrize("sample, rounds", [(8, 5), (1, 52)])
def test_samples_reach_expired_buckets(db, sample, rounds):
    ready(db, levels="{1 day}").run("SELECT sketch.expire('visits', '2024-03-11')")
    seen = set()
    for _ in range(rounds):
        seen |= set(db.column("SELECT bucket FROM sketch.reconcile('visits', %s) WHERE exact IS NULL", [sample]))
    assert len(seen) == 10
