"""Erasure leaves what a source that never had the subject would, or says that it did not."""

import pytest

from checks_support import HOURS, flip_a_bit, is_healthy, new_role, slip_in
from rollup_support import add, assert_same, check, count, create_rollup, ready, refresh

SUBJECT = 987_654_321


def erase(db, value=SUBJECT, column="user_id", options="", rollup="visits"):
    return db.value(f"SELECT to_jsonb(e) FROM sketch.erase(%s, %s, %s{options}) e", [rollup, column, value])


def listed(db, evidence):
    return db.rows(
        """SELECT level, to_char(bucket, 'MM-DD HH24'), outcome FROM sketch.erasure_buckets WHERE erasure = %s
           ORDER BY 1, 2""",
        [evidence["id"]],
    )


def assert_no_trace(db, text):
    tables = "SELECT oid::regclass::text FROM pg_class WHERE relkind = 'r' AND relnamespace::regnamespace::text ~ %s"
    for table in db.column(tables, ["^(sketch|public)"]):
        for form in (text, text.encode().hex()):
            assert db.value(f"SELECT count(*) FROM {table} t WHERE strpos(t::text, %s) > 0", [form]) == 0, table


@pytest.mark.parametrize("keyed", [False, True])
def test_every_bucket_of_every_rollup_is_rebuilt_and_the_evidence_is_anonymous(db, keyed):
    owner = ready(new_role(db, "owner"), partitioned=True)
    options = {"levels": "{1 day}", "sum_columns": "{}", "keyed": keyed, "topk_columns": "{user_id}"}
    create_rollup(owner, name="by_user", dimensions="{user_id}", distinct_columns="{region}", **options)
    create_rollup(owner, name="spring", source="march", time_zone="Asia/Kolkata", **options)
    for at in ["2024-03-02 01:00", "2024-03-02 02:00", "2024-04-10", "2024-04-21 12:00"]:
        add(owner, at, user_id=SUBJECT)
    owner.run("CALL sketch.refresh()")
    owner.run("SELECT sketch.reconcile('by_user', NULL)")
    evidence = erase(owner, options=", reference => 'ticket 7'")
    assert evidence["is_complete"] and evidence["rows_deleted"] == 4 and evidence["reference"] == "ticket 7"
    assert evidence["rollups"] == ["visits", "by_user", "spring"]
    assert evidence["buckets_rebuilt"] == evidence["buckets_replayed"] == (4 + 3 + 3 + 2) + 3 + 1
    assert owner.value("SELECT to_jsonb(e) FROM sketch.erasures e") == evidence
    assert owner.value("SELECT sum(pending_buckets) FROM sketch.rollups") == 0
    check(owner)
    assert_no_trace(db, str(SUBJECT))
    owner.fails("55000", "SELECT sketch.erase('spring', 'user_id', 1)", says="Erase through that rollup")
    db.fails("42501", "DELETE FROM sketch_internal.erasure", says="append-only")


def test_the_subject_is_matched_by_the_equality_of_its_column_whatever_it_is_now_called(db):
    db.run("""
        CREATE EXTENSION citext;
        CREATE TABLE events (at date, email citext, cancelled boolean);
        INSERT INTO events VALUES ('2024-03-01', 'O''Neil@X', false), (NULL, 'o''neil@x', false),
            ('2024-03-02', 'O''NEIL@x', true), ('2024-03-01', 'other', false);
        SELECT sketch.create_rollup('visits', 'events', 'at', '{email}', predicate => 'NOT cancelled');
        ALTER TABLE events RENAME email TO address
    """)
    assert erase(db, "o'Neil@x", "EMAIL")["rows_deleted"] == 3
    assert db.column("SELECT address FROM events") == ["other"]
    db.fails("22004", "SELECT sketch.erase('visits', 'email', NULL)")
    db.fails("42703", "SELECT sketch.erase('visits', 'phone', 1)", says="{email}")


@pytest.fixture
def expired(db):
    """The subject has a row on each side of the horizon, and the older one is gone."""
    ready(db)
    for at in ["2024-03-05 07:00", "2024-04-10"]:
        add(db, at, user_id=SUBJECT)
    db.run("SELECT sketch.expire('visits', '2024-03-20'); DELETE FROM events WHERE at < '2024-03-20'")
    return db


HOLDERS = [("1 day", "03-05 00"), ("1 hour", "03-05 07"), ("1 month", "03-01 00"), ("1 week", "03-04 00")]


@pytest.mark.parametrize("rotated", [False, True])
def test_expired_buckets_that_may_hold_the_subject_are_listed(expired, rotated):
    if rotated:
        expired.run("SELECT sketch.rotate_key('visits')")
    evidence = erase(expired)
    assert not evidence["is_complete"] and (evidence["rows_deleted"], evidence["buckets_left"]) == (1, 4)
    assert listed(expired, evidence) == [(*holder, "may hold the subject") for holder in HOLDERS]
    assert erase(expired, SUBJECT + 1)["is_complete"]


def test_dropping_them_completes_the_erasure_and_reads_refuse_rather_than_count_less(expired):
    later = count(expired, "2024-03-06", "2024-04-01")
    evidence = erase(expired, options=", drop_expired => true")
    assert evidence["is_complete"] and listed(expired, evidence) == [(*holder, "dropped") for holder in HOLDERS]
    for level, unit in enumerate(["hour", "day", "week", "month"], 1):
        stored = f"sketch_store.rollup_1_level_{level}"
        assert expired.value(f"SELECT count(*) FROM {stored} WHERE hll_add(m1, {SUBJECT}) = m1") == 0
        expired.fails("55000", f"SELECT count(*) FROM visits_1_{unit}_sketches")
    expired.fails("55000", "SELECT sketch.count_distinct('visits', 'user_id', '2024-03-01', '2024-04-01')")
    add(expired, "2024-03-25", user_id=1)
    refresh(expired)
    assert count(expired, "2024-03-06", "2024-04-01") == later and is_healthy(expired)


def test_a_late_row_is_erased_before_it_reaches_an_expired_bucket(expired):
    add(expired, "2024-03-07", user_id=SUBJECT + 1)
    assert erase(expired, SUBJECT + 1)["is_complete"]
    assert_no_trace(expired, str(SUBJECT + 1))


def test_a_rollup_that_cannot_be_tested_for_the_subject_lists_all_its_expired_buckets(db):
    ready(db, levels="{1 day}")
    db.run("ALTER TABLE events RENAME user_id TO person; ALTER TABLE events RENAME amount TO user_id")
    db.run("SELECT sketch.alter_rollup('visits', keep_renamed => true)")
    create_rollup(db, name="amounts", levels="{1 day}", sum_columns="{}")
    create_rollup(db, name="people", levels="{1 day}", sum_columns="{}", distinct_columns="{person}")
    db.run("SELECT sketch.expire(name, '2024-03-04') FROM sketch.rollups")
    assert not erase(db)["is_complete"]
    assert db.rows("SELECT rollup, count(*) FROM sketch.erasure_buckets GROUP BY 1") == [("amounts", 3)]


def test_a_damaged_sketch_may_hold_anyone_and_its_quarantined_copy_goes(expired):
    flip_a_bit(expired, HOURS, "m1", "bucket = '2024-04-10' OR bucket = '2024-03-05 07:00'")
    expired.run("SELECT sketch.scrub_rollup('visits')")
    assert not is_healthy(expired)
    assert ("1 hour", "03-05 07", "may hold the subject") in listed(expired, erase(expired))
    assert expired.value("SELECT count(bytes) FROM sketch_internal.damage") == 0


def test_a_replay_that_fails_is_mended_from_the_source(db):
    ready(db)
    add(db, "2024-03-05 07:00", user_id=SUBJECT)
    refresh(db)
    slip_in(db, "2024-03-05 09:00")
    assert erase(db)["is_complete"]
    check(db)


def test_rows_that_a_trigger_keeps_and_ledger_entries_make_it_incomplete(db):
    ready(db).run("SELECT sketch.certify('visits', 'user_id', '2024-03-01', '2024-04-01', '{tenant}')")
    evidence = erase(db, 2, "tenant")
    assert (evidence["is_complete"], evidence["rows_left"], evidence["ledger_entries"]) == (False, 0, 1)
    assert_same(db, "SELECT DISTINCT tenant FROM visits_1_day", "VALUES (0), (1), (NULL)")
    add(db, "2024-03-05", user_id=SUBJECT)
    db.run("""
        CREATE FUNCTION keep() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END';
        CREATE TRIGGER keep BEFORE DELETE ON events FOR EACH ROW EXECUTE FUNCTION keep()
    """)
    evidence = erase(db)
    assert (evidence["is_complete"], evidence["rows_deleted"], evidence["rows_left"]) == (False, 0, 1)


def test_findings_and_the_quarantine_forget_a_subject_whose_rows_went_earlier(db):
    ready(db, levels="{1 day}")
    add(db, "2024-03-05", tenant=SUBJECT)
    refresh(db)
    db.run("SELECT sketch.reconcile('visits', NULL)")
    flip_a_bit(db, HOURS, "m1", f"d1 = {SUBJECT}")
    db.run(f"SELECT sketch.scrub_rollup('visits'); DELETE FROM events WHERE tenant = {SUBJECT}")
    refresh(db)
    digest = db.value("SELECT encode(place, 'hex') FROM sketch_internal.damage")
    assert erase(db, column="tenant")["is_complete"]
    assert_no_trace(db, str(SUBJECT))
    assert_no_trace(db, digest)
    db.run("CALL sketch.repair('visits')")
    assert is_healthy(db)


@pytest.mark.parametrize(
    "options, is_dropped",
    [
        ({"source": "march", "dimensions": "{user_id}"}, False),
        ({"dimensions": "{person}", "expressions": {"person": "user_id::text"}}, False),
        ({"dimensions": "{user_id}"}, True),
    ],
)
def test_the_ledger_of_a_partition_an_expression_or_a_dropped_rollup_makes_it_incomplete(db, options, is_dropped):
    add(ready(db, partitioned=True, levels="{1 day}"), "2024-03-05", user_id=SUBJECT)
    create_rollup(db, name="bills", distinct_columns="{region}", levels="{1 day}", **options)
    db.run("SELECT sketch.close('bills', '2024-04-01')")
    db.run("SELECT sketch.certify('bills', 'region', '2024-03-05', '2024-03-06', %s)", [options["dimensions"]])
    if is_dropped:
        db.run("SELECT sketch.drop_rollup('bills')")
    evidence = erase(db)
    assert (evidence["is_complete"], evidence["ledger_entries"]) == (False, 1)
    said = []
    db.connection.add_notice_handler(lambda notice: said.append(notice.message_primary))
    assert erase(db, SUBJECT + 1)["is_complete"] and "found no row" in said[0]


@pytest.mark.parametrize("when", ["BEFORE", "AFTER"])
def test_the_sources_triggers_find_their_tables(db, when):
    add(ready(db, levels="{1 day}"), "2024-03-05", user_id=SUBJECT)
    db.run(f"""
        CREATE TABLE deletions (at timestamptz);
        CREATE FUNCTION log() RETURNS trigger LANGUAGE plpgsql AS
            'BEGIN INSERT INTO deletions VALUES (old.at); RETURN old; END';
        CREATE TRIGGER log {when} DELETE ON events FOR EACH ROW EXECUTE FUNCTION log()
    """)
    assert erase(db)["is_complete"] and db.value("SELECT count(*) FROM deletions") == 1
