"""Counts behind the horizon survive other objects' drops, and purges that follow another rollup's horizon."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from checks_support import name_of, new_role
from dump_support import LEFTOVERS
from harness import wait_until
from rollup_support import add, check, check_range, create_events, create_rollup, fill, ready, refresh, total_events

EXPIRE = "SELECT sketch.expire('visits', '2024-03-20 10:30')"
PURGE = "DELETE FROM events WHERE at < (SELECT max(horizon) FROM sketch.rollups)"
HORIZONS = "SELECT name, to_char(horizon, 'MM-DD HH24:MI') FROM sketch.rollups"


def events_of(db, rollup):
    return db.value(f"SELECT sum(events) FROM {rollup}_between()")


@pytest.mark.parametrize(
    "drop",
    [
        "ALTER TABLE events RENAME TO backup; CREATE TABLE events (); DROP TABLE backup CASCADE",
        "ALTER TABLE events DROP region CASCADE",
        "DROP FUNCTION helpers.wanted CASCADE",
        "DROP TYPE helpers.whole CASCADE",
        "DROP SCHEMA helpers CASCADE",
        "DROP OWNED BY {owner} CASCADE",
        "DROP TABLE sketch_store.rollup_1_notes CASCADE",
        "DROP TABLE sketch_store.rollup_1_tenant_notes",
        "DROP SCHEMA public CASCADE",
        "DO $$BEGIN EXECUTE 'DROP SCHEMA ' || 'public CASCADE'; END$$",
    ],
)
def test_a_drop_that_cascades_to_history_is_refused(db, drop):
    owner = new_role(db, "owner")
    db.run("""CREATE SCHEMA helpers; GRANT USAGE ON SCHEMA helpers TO PUBLIC; CREATE DOMAIN helpers.whole AS int;
              CREATE FUNCTION helpers.wanted(helpers.whole) RETURNS boolean IMMUTABLE LANGUAGE sql RETURN true""")
    ready(owner, predicate="helpers.wanted(tenant)").run(f"{EXPIRE}; {PURGE}")
    drop = drop.format(owner=name_of(owner))
    db.fails("2BP01", drop, says="sketch.drop_rollup('visits')")
    assert total_events(db) == 2000
    db.run("SELECT sketch.drop_rollup('visits')")
    if "sketch_store" not in drop:
        db.run(drop)


def test_other_drops_go_through_and_leave_nothing(db):
    ready(db).run(EXPIRE)
    triggers = "SELECT evtname FROM pg_event_trigger ORDER BY 1"
    before = db.column(triggers)
    db.run("CREATE SCHEMA a; CREATE SCHEMA b; DROP SCHEMA a; DROP SCHEMA IF EXISTS a; DROP SCHEMA b CASCADE")
    db.run(f"DROP OWNED BY {name_of(new_role(db, 'nobody'))}")
    assert db.column(triggers) == before
    db.run("DROP EXTENSION pg_sketch CASCADE")
    assert db.column(LEFTOVERS) == [] == db.column(triggers)


def test_dropping_what_the_extensions_owner_owns_is_refused(cluster):
    db = cluster.database(extension=False)
    db.run(f"CREATE ROLE admin_{db.name} LOGIN SUPERUSER")
    db.connect(f"admin_{db.name}").run("CREATE EXTENSION pg_sketch")
    ready(db).run(EXPIRE)
    db.fails("2BP01", f"DROP OWNED BY admin_{db.name} CASCADE", says="sketch.drop_rollup('visits')")
    db.close()


def test_a_horizon_is_no_history_but_a_late_row_is(db):
    ready(db).run("SELECT sketch.expire('visits', '2024-02-20')")
    db.run("BEGIN; DROP TABLE events CASCADE; ROLLBACK")
    add(db, "2024-02-02")
    db.fails("2BP01", "DROP TABLE events CASCADE", says="sketch.drop_rollup('visits')")


@pytest.mark.parametrize("by_retention", [False, True])
def test_purging_up_to_any_horizon_cuts_no_rollup(db, by_retention):
    ready(db, partitioned=True, source="march")
    create_rollup(db, name="whole", levels="{1 day}", time_zone="Asia/Kolkata")
    create_rollup(db, name="spring", source="april", levels="{1 day}")
    before = {name: events_of(db, name) for name in ["visits", "whole", "spring"]}
    if by_retention:
        db.run("SELECT sketch.alter_rollup(name, source_retention => now() - '2024-04-10 10:30') FROM sketch.rollups")
    else:
        assert db.value("SELECT sketch.expire('visits', '2024-04-10 10:30') = '2024-04-10 11:00'")
    # Horizons that round differently do not push each other on.
    for _ in range(3):
        db.run("CALL sketch.refresh()")
        assert dict(db.rows(HORIZONS)) == dict.fromkeys(before, "04-10 11:00")
    db.run(f"{PURGE}; DROP TABLE march_1")
    db.run("CALL sketch.refresh()")
    assert {name: events_of(db, name) for name in before} == before


@pytest.mark.parametrize("zone", ["UTC", "Asia/Kolkata"])
def test_a_new_rollup_refuses_purged_times(db, zone):
    create_events(db)
    fill(db)
    create_rollup(db, name="first")
    db.run(f"SELECT sketch.expire('first', '2024-03-20 10:30'); {PURGE}")
    hints = []
    db.connection.add_notice_handler(lambda notice: hints.append(notice.message_hint))
    create_rollup(db, time_zone=zone)
    assert "sketch.rebuild('visits', source_is_complete => true)" in hints[0]
    db.run("SELECT sketch.drop_rollup('first')")
    for _ in range(3):
        for call in ["count_distinct", "count_exact"]:
            db.fails("55000", f"SELECT sketch.{call}('visits', 'user_id', '2024-03-05', '2024-03-25')")
        check_range(db, "2024-03-20 11:30", "infinity")
        assert db.rows(HORIZONS) == [("visits", "03-20 11:00")]
        db = db.cluster.dump_and_restore(db)
        refresh(db)


def test_a_rollup_that_is_made_during_an_expiry_learns_of_it(db):
    expiring = ready(db).connect()
    expiring.run(f"BEGIN; {EXPIRE}")
    with ThreadPoolExecutor() as pool:
        making = pool.submit(create_rollup, db.connect(), name="second")
        wait_until(lambda: making.done() or db.value("SELECT count(*) FROM pg_locks WHERE NOT granted"))
        expiring.run("COMMIT")
        making.result()
    assert db.rows(HORIZONS) == [("visits", "03-20 11:00"), ("second", "03-20 11:00")]


def test_no_one_moves_the_horizon_of_another_roles_rollup(db):
    owner = new_role(ready(db, partitioned=True), "owner")
    db.run(f"ALTER TABLE april OWNER TO {name_of(owner)}")
    create_rollup(owner, name="mine", source="april", source_retention="1 day")
    owner.fails("42501", "SELECT sketch.expire('mine', '2024-04-10')", says='rollup "visits"')
    owner.run("CALL sketch.refresh()")
    assert db.rows(HORIZONS) == [("visits", None), ("mine", None)]
    assert owner.value("SELECT pending_buckets FROM sketch.rollups") == 0
    check(db)
