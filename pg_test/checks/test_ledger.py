"""Exact counts and the ledger."""

import pytest

from checks_support import new_role
from rollup_support import add, assert_same, create_rollup, ready, refresh

MARCH = "'2024-03-01', '2024-04-01'"


def certify(db, period=MARCH, options=""):
    return db.rows(f"SELECT dimensions, exact, revision FROM sketch.certify('visits', 'user_id', {period}{options})")


def test_count_exact_is_exact_for_any_range_where_the_sketch_is_not(db):
    ready(db, log2m=4, predicate="amount > 0")
    add(db, "2024-04-21 12:00")
    for starts, ends in [("-infinity", "infinity"), ("2024-03-03 10:17", "2024-04-22"), ("2020-01-01", "2020-01-01")]:
        assert_same(
            db,
            f"""SELECT sketch.count_exact('VISITS', 'User_Id', '{starts}', '{ends}', '{{"tenant": [1, null]}}')""",
            f"""SELECT count(DISTINCT user_id) FROM events
                WHERE at >= '{starts}' AND at < '{ends}' AND amount > 0 AND coalesce(tenant, 1) = 1""",
        )
    db.run("SELECT sketch.expire('visits', '2024-03-10')")
    db.fails("55000", "SELECT sketch.count_exact('visits', 'user_id')", says="have expired")


@pytest.mark.parametrize("group_by", [[], ["tenant"], ["region", "tenant"]])
def test_certify_counts_at_the_grouping_asked_for(db, group_by):
    ready(db, log2m=4)
    certify(db, options=f", '{{{','.join(group_by)}}}'")
    assert_same(
        db,
        "SELECT dimensions, exact, events FROM sketch.ledger",
        f"""SELECT jsonb_build_object({", ".join(f"'{name}', {name}" for name in group_by)}), count(DISTINCT user_id),
                   count(*) FROM events WHERE at < '2024-04-01' GROUP BY 1""",
    )


def test_a_period_must_be_final_whole_and_on_the_buckets(db):
    ready(db)
    call = "SELECT sketch.certify('visits', 'user_id', {})".format
    db.fails("55000", call("'2024-04-01', '2024-05-01'"), says="still open")
    db.fails("22023", call("'2024-03-01 00:30', '2024-03-01 02:00'"), says="does not start a bucket of 1 hour")
    db.fails("22023", call("'-infinity', '2024-04-01'"), says="finite")
    db.fails("22023", call(f"{MARCH}, level => '5 minutes'"), says="no level")
    for zone in ["America/New_York", "Asia/Kolkata"]:
        db.run(f"SET TimeZone = '{zone}'")
        db.fails("22023", call(MARCH), says="in time zone UTC")
        db.fails("22023", call("'2024-03-10', '2024-03-11'"), says="in time zone UTC")
    assert db.rows("TABLE sketch.ledger") == []
    db.run("SET TimeZone = 'America/New_York'")
    assert certify(db, options=", level => '60 min'") and certify(db, "'2024-03-01 UTC', '2024-04-01 UTC'")
    db.run("SELECT sketch.expire('visits', '2024-03-02')")
    db.fails("55000", call("'2024-03-01 UTC', '2024-04-01 UTC'"), says="have expired")


def test_a_correction_adds_an_entry_and_keeps_the_old(db):
    ready(db)
    first = certify(db, options=", '{tenant}'")
    assert certify(db, options=", '{TENANT,tenant}'") == first and len(db.rows("TABLE sketch.ledger")) == 4
    add(db, "2024-03-05", tenant=1)
    db.run("DELETE FROM events WHERE tenant = 2")
    counts = {entry[0]["tenant"]: entry[1] for entry in first}
    assert {entry[0]["tenant"]: entry[1:] for entry in certify(db, options=", '{tenant}'")} == {
        None: (counts[None], 1),
        0: (counts[0], 1),
        1: (counts[1] + 1, 2),
        2: (0, 2),
    }
    assert db.rows("""
        SELECT old.exact, old.is_current, new.is_current
        FROM sketch.ledger old JOIN sketch.ledger new ON new.supersedes = old.id
        ORDER BY old.id
    """) == [(counts[1], False, True), (counts[2], False, True)]
    assert certify(db, "'2020-01-01', '2020-02-01'") == [({}, 0, 1)]


def test_the_ledger_is_append_only_and_outlives_its_rollup_and_a_dump(db):
    ready(db)
    certify(db)
    entries = db.rows("TABLE sketch.ledger")
    for change in ["UPDATE {} SET exact = 0", "DELETE FROM {}", "TRUNCATE {}"]:
        db.fails("42501", change.format("sketch_internal.ledger"), says="append-only")
    restored = db.cluster.dump_and_restore(db)
    add(restored, "2024-03-05")
    assert certify(restored)[0][2] == 2
    restored.close()
    db.run("DROP TABLE events CASCADE")
    assert db.rows("TABLE sketch.ledger") == entries


def test_a_rollup_that_is_made_again_does_not_bill_a_period_twice(db):
    ready(db, levels="{1 day}")
    first = certify(db, options=", '{tenant,region}'")
    db.run("SELECT sketch.drop_rollup('visits')")
    create_rollup(db, levels="{1 day}", dimensions="{region,tenant}")
    refresh(db)
    for _ in range(2):
        assert certify(db, options=", '{tenant,region}'") == [(group, exact, 2) for group, exact, _ in first]
    bill = "SELECT sum(exact) FROM sketch.ledger WHERE is_current AND certified_by = current_user"
    assert db.value(bill) == sum(exact for _, exact, _ in first)

    db.run("DROP TABLE events CASCADE")
    stranger = ready(new_role(db, "stranger"), levels="{1 day}")
    assert certify(stranger, options=", '{tenant,region}'") == first
    assert db.value(bill) == sum(exact for _, exact, _ in first)


@pytest.mark.parametrize(
    "type, first, second",
    [
        ("citext", "a", "A"),
        ("numeric", "1.0", "1.00"),
        ("interval", "1 day", "24 hours"),
        ("citext[]", "{a}", "{A}"),
        ("bpchar", "a", "a "),
        ("jsonb", "null", None),
    ],
)
def test_a_group_is_billed_once_however_it_is_spelled(db, type, first, second):
    db.run(f"CREATE EXTENSION citext; CREATE TABLE events (at date, plan {type}, user_id int)")
    db.run("SELECT sketch.create_rollup('visits', 'events', 'at', '{user_id}', '{plan}')")
    db.run("SELECT sketch.close('visits', '2024-04-01')")
    bill = "SELECT exact, revision FROM sketch.certify('visits', 'user_id', '2024-03-01', '2024-04-01', '{plan}')"
    for plans, entry in [
        ([first, second], (2, 1)),
        ([second, first], (2, 1)),
        ([second], (1, 2)),
        ([], (0, 3)),
        ([second], (1, 4)),
    ]:
        db.run("TRUNCATE events")
        for user, plan in enumerate(plans):
            db.run("INSERT INTO events VALUES ('2024-03-05', %s, %s)", [plan, user])
        assert db.rows(bill) == [entry]
    assert db.value("SELECT count(*) FROM sketch.ledger") == 4


def test_a_label_that_its_type_no_longer_has_is_billed_as_nothing(db):
    db.run("""
        CREATE TYPE plan AS ENUM ('free'); CREATE TABLE events (at date, plan plan, user_id int);
        INSERT INTO events VALUES ('2024-03-05', 'free', 1);
        SELECT sketch.create_rollup('visits', 'events', 'at', '{user_id}', '{plan}');
        SELECT sketch.close('visits', '2024-04-01')
    """)
    bill = "SELECT dimensions, exact FROM sketch.certify('visits', 'user_id', '2024-03-01', '2024-04-01', '{plan}')"
    db.run(f"{bill}; ALTER TYPE plan RENAME VALUE 'free' TO 'basic'")
    assert db.rows(bill) == [({"plan": "basic"}, 1), ({"plan": "free"}, 0)]
