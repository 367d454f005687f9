"""Rows on which an expression raises, and settings that must not change what an expression gives."""

import pytest

from rollup_support import (
    assert_same,
    check_before_and_after_refresh,
    create_events,
    create_rollup,
    fill,
    refresh,
    status,
    total_events,
)

AMOUNT = {"amount": "coalesce(note::numeric, amount)"}
BAD_ROW = "INSERT INTO events VALUES ('{}', 2, 'eu', 7000, 1, 'lots')"
DAYS = ["2024-03-10", "2024-04-10"]


def with_bad_row(db, at, **options):
    create_events(db)
    fill(db)
    create_rollup(db, **{"expressions": AMOUNT, **options})
    db.run("SELECT sketch.expire('visits', '2024-04-01')")
    db.run("CREATE TABLE sound AS TABLE events")
    db.run(BAD_ROW.format(at))
    return db


@pytest.mark.parametrize("at", DAYS)
@pytest.mark.parametrize("is_refreshed", [False, True])
def test_a_bad_row_stops_only_the_questions_that_it_bears_on(db, at, is_refreshed):
    with_bad_row(db, at)
    if is_refreshed:
        refresh(db)
        assert status(db, "pending_buckets") == 0
        assert "sketch.rejects" in status(db, "problem")
    assert db.rows("SELECT rollup, time::date::text, tenant, row ->> 'note', error FROM sketch.rejects") == [
        ("visits", at, {"tenant": 2}, "lots", 'invalid input syntax for type numeric: "lots"')
    ]
    assert db.value("SELECT sketch.is_healthy('visits')") is False
    for question in [
        "SELECT sketch.count_distinct('visits', 'user_id')",
        """SELECT * FROM visits_between(filter => '{"tenant": [1, 2]}')""",
        "SELECT * FROM sketch.series('visits', 'user_id', '2024-03-01', '2024-05-01')",
        "SELECT sum(amount) FROM visits_1_day",
        "SELECT sum(amount) FROM visits_1_month_sketches WHERE tenant = 2",
    ]:
        db.fails("22000", question, says="sketch.rejects")
    for ours, rows in [
        ("""visits_between(filter => '{"tenant": 1}')""", "tenant = 1"),
        ("""visits_between(filter => '{"tenant": 2, "region": "us"}')""", "tenant = 2 AND region = 'us'"),
        ("visits_between('2024-04-11')", "at >= '2024-04-11'"),
        ("visits_1_day WHERE tenant = 1", "tenant = 1"),
        ("visits_1_day WHERE bucket < '2024-03-10'", "at < '2024-03-10'"),
    ]:
        exact = f"SELECT sum(amount), count(*) FROM sound WHERE {rows}"
        assert_same(db, f"SELECT sum(amount), sum(events) FROM {ours}", exact)


@pytest.mark.parametrize("at", DAYS)
@pytest.mark.parametrize("is_refreshed", [False, True])
@pytest.mark.parametrize(
    "cure, truth",
    [
        ("UPDATE events SET note = '1' WHERE note = 'lots'", "events"),
        ("DELETE FROM events WHERE note = 'lots'", "sound"),
        ("SELECT sketch.erase('visits', 'user_id', 7000)", "sound"),
        ("SELECT sketch.dismiss_rejects('visits')", "sound"),
    ],
)
def test_fixing_deleting_or_dismissing_a_bad_row_cures_it(db, at, is_refreshed, cure, truth):
    with_bad_row(db, at)
    if is_refreshed:
        refresh(db)
    db.run(cure)
    assert db.rows("TABLE sketch.rejects") == []
    check_before_and_after_refresh(db, truth=truth, units=["day"])
    assert db.rows("SELECT * FROM sketch.reconcile('visits', NULL) WHERE verdict = 'mismatch'") == []
    assert db.value("SELECT sketch.is_healthy('visits')")
    assert db.column("SELECT rows FROM sketch.dismissals") == [1] * ("dismiss" in cure)


@pytest.mark.parametrize("at", DAYS)
def test_maintenance_goes_on_beside_a_bad_row(db, at):
    with_bad_row(db, at)
    db.run("SELECT sketch.erase('visits', 'user_id', 5), sketch.expire('visits', '2024-04-20')")
    db.run("SELECT sketch.rebuild('visits', source_is_complete => true); DELETE FROM sound WHERE user_id = 5")
    assert db.value("SELECT count(*) FROM sketch.rejects") == 1
    db.fails("22000", "SELECT sketch.count_exact('visits', 'user_id', '2024-04-20'), count(*) FROM visits_between()")
    restored = db.cluster.dump_and_restore(db)
    assert restored.value("SELECT sketch.dismiss_rejects('visits')") == 1
    check_before_and_after_refresh(restored, truth="sound", units=["day"])
    restored.close()


def test_a_bill_is_not_written_around_a_bad_row(db):
    with_bad_row(db, DAYS[1], expressions={"user_id": "coalesce(note::bigint, user_id)"})
    db.run("SELECT sketch.close('visits', '2024-05-01')")
    bill = "SELECT exact FROM sketch.certify('visits', 'user_id', '2024-04-01', '2024-05-01')"
    db.fails("22000", bill, says="lots")
    db.run("SELECT sketch.dismiss_rejects('visits')")
    assert db.value(bill) == db.value("SELECT count(DISTINCT user_id) FROM sound WHERE at >= '2024-04-01'")


@pytest.mark.parametrize("at", DAYS)
def test_a_dismissal_covers_no_later_row(db, at):
    with_bad_row(db, at).run("SELECT sketch.dismiss_rejects('visits')")
    db.run(BAD_ROW.format(at).replace("7000", "7001"))
    for _ in range(2):
        assert db.column("SELECT row ->> 'user_id' FROM sketch.rejects") == ["7001"]
        db.fails("22000", "SELECT * FROM visits_between()")
        refresh(db)


@pytest.mark.parametrize(
    "options", [{"expressions": {"tenant": "coalesce(note::int, tenant)"}}, {"predicate": "note::int IS NULL"}]
)
def test_a_row_is_of_any_tenant_that_it_may_be(db, options):
    with_bad_row(db, DAYS[1], **{"expressions": {}, **options})
    other = """SELECT sum(events) FROM visits_between(filter => '{"tenant": 1}')"""
    for _ in range(2):
        if "predicate" in options:
            assert db.value(other) == db.value("SELECT count(*) FROM sound WHERE tenant = 1")
        else:
            db.fails("22000", other)
        db.fails("22000", "SELECT * FROM visits_1_day WHERE tenant = 2")
        refresh(db)


def test_a_confined_reader_sees_neither_a_bad_row_nor_generated_sql(db):
    with_bad_row(db, DAYS[1])
    readers = []
    for tenant in [1, 2]:
        role = f"{db.name}_{tenant}"
        db.run(
            f"""CREATE ROLE {role} LOGIN; SELECT sketch.grant_reader('visits', '{role}', '{{"tenant": {tenant}}}')"""
        )
        readers.append(db.connect(role))
    for _ in range(2):
        for question in ["SELECT sum(events) FROM visits_1_day", "SELECT sketch.count_distinct('visits', 'user_id')"]:
            assert readers[0].value(question) > 0
            text = readers[1].fails("22000", question)
            assert not any(word in text for word in ["lots", "CONTEXT", "sketch_store", "sketch_internal"]), text
        assert readers[1].rows("TABLE sketch.rejects") == []
        refresh(db)


@pytest.mark.parametrize("at", ["4714-11-24 00:00+00 BC", "294276-12-31 23:59:59.999999+00"])
@pytest.mark.parametrize("zone", ["UTC", "Pacific/Kiritimati", "America/Los_Angeles"])
def test_the_first_and_the_last_moment_are_counted(db, at, zone):
    create_events(db)
    fill(db, rows=10)
    create_rollup(db, time_zone=zone)
    for step in ["SELECT", "CALL sketch.refresh()", "SELECT sketch.expire('visits', '2024-04-01')"] * 2:
        db.run("INSERT INTO events (at, user_id) VALUES (%s, 1)", [at])
        db.run(step)
        assert (
            total_events(db)
            == db.value("SELECT sum(events) FROM visits_1_month")
            == db.value("SELECT count(*) FROM events")
        )


@pytest.mark.parametrize(
    "setting, expression",
    [
        ("bytea_output = escape", "decode(region, 'escape')::text"),
        ("quote_all_identifiers = on", "quote_ident(region)"),
    ],
)
def test_a_connections_settings_change_no_expression(db, setting, expression):
    create_events(db)
    fill(db)
    create_rollup(db, expressions={"region": expression})
    other = db.connect()
    other.run(f"SET {setting}; CALL sketch.refresh(); UPDATE events SET amount = 1 WHERE at < '2024-03-09'")
    exact = db.rows(f"SELECT {expression}, count(*) FROM events GROUP BY 1 ORDER BY 1")
    for session in [db, other]:
        assert session.rows("SELECT region, sum(events) FROM visits_1_day GROUP BY 1 ORDER BY 1") == exact


def with_function(db, body):
    db.run(f"""CREATE OR REPLACE FUNCTION worth(note text, amount numeric) RETURNS numeric IMMUTABLE LANGUAGE plpgsql
               AS $$ BEGIN RETURN {body}; END $$""")
    return db


@pytest.mark.parametrize("at", DAYS)
@pytest.mark.parametrize(
    "cure",
    [
        "ALTER DOMAIN short DROP CONSTRAINT short_check",
        """CREATE OR REPLACE FUNCTION worth(note text, amount numeric) RETURNS numeric IMMUTABLE LANGUAGE sql
           RETURN amount; SELECT sketch.accept_history('visits')""",
    ],
)
def test_a_row_that_stops_raising_is_listed_until_it_is_counted(db, at, cure):
    db.run("CREATE DOMAIN short AS text CHECK (length(VALUE) < 3)")
    with_function(db, "amount + 0 * length(coalesce(note, '')::public.short)")
    refresh(with_bad_row(db, at, expressions={"amount": "worth(note, amount)"}))
    db.run(cure)
    if db.rows("TABLE sketch.rejects"):
        db.fails("22000", "SELECT * FROM visits_between()")
        refresh(db)
    check_before_and_after_refresh(db, units=["day"])
    assert db.rows("TABLE sketch.rejects") == []


@pytest.mark.parametrize("body", ["amount / 0", "0"])
def test_another_definition_lets_no_update_past_the_horizon(db, body):
    with_function(db, "amount")
    with_bad_row(db, DAYS[1], expressions={"amount": "worth(note, amount)"})
    with_function(db, body).fails("55000", "UPDATE events SET amount = 400 WHERE at = '2024-03-01'")
    check_before_and_after_refresh(with_function(db, "amount"), units=["day"])


@pytest.mark.parametrize("is_refreshed", [False, True])
def test_a_row_on_which_a_users_function_raises_can_be_fixed(db, is_refreshed):
    with_function(db, "amount + 0 * numnode(to_tsquery('simple', coalesce(replace(note, 'o', ' '), 'a')))")
    with_bad_row(db, DAYS[0], expressions={"amount": "worth(note, amount)"})
    if is_refreshed:
        refresh(db)
    assert "syntax error in tsquery" in db.value("SELECT error FROM sketch.rejects")
    db.run("UPDATE events SET note = NULL WHERE note = 'lots'")
    check_before_and_after_refresh(db, units=["day"])


@pytest.mark.parametrize("at", DAYS)
def test_a_dismissal_covers_no_later_copy(db, at):
    with_bad_row(db, at).run("SELECT sketch.dismiss_rejects('visits')")
    db.run(BAD_ROW.format(at))
    for _ in range(2):
        db.fails("22000", "SELECT * FROM visits_between()")
        refresh(db)
    assert db.value("SELECT sketch.dismiss_rejects('visits')") == 2
    assert total_events(db) == 2000


def test_a_call_that_starts_again_keeps_its_arrays(db):
    with_bad_row(db, DAYS[1]).run("SELECT sketch.dismiss_rejects('visits'); DELETE FROM events WHERE note = 'lots'")
    db.run(BAD_ROW.format(DAYS[1]).replace("7000", "7001"))
    series = """SELECT count(*) FROM unnest('{{tenant}}'::text[]) name,
        sketch.series('visits', 'user_id', '2024-04-10', '2024-04-11', group_by => array_append('{{}}', name){})"""
    db.fails("22000", series.format(""))
    assert db.value(series.format(""", filter => '{"region": "us"}'""")) == 4
