"""sketch.alter_rollup on the dimensions and measures of a rollup that has history."""

import pytest

from change_support import (
    HORIZON,
    UNITS,
    aged,
    alter,
    alter_sql,
    assert_sound,
    check_view,
    columns_of,
    coverage,
    throughout,
    usual,
    write,
)
from rollup_support import assert_same, check, count, create_rollup, ready, refresh, status, total_events
from totals_support import check_totals, crowded

SEAM, ALWAYS = "2024-04-03 05:00:00+00", [("-infinity", "infinity")]


def check_all(db, keys, measures, **options):
    for unit in UNITS:
        check_view(db, unit, keys, measures, **options)


def test_a_new_dimension_is_built_from_the_horizon_on(db):
    def is_right():
        check_all(db, ["tenant", "region", "note"], usual(), since=HORIZON)
        assert_same(
            db,
            "SELECT tenant, region, hll_merge_agg(user_id), sum(events) FROM visits_1_day_sketches GROUP BY 1, 2",
            "SELECT tenant, region, hll_add_agg(user_id, 14), count(*) FROM history GROUP BY 1, 2",
        )
        assert count(db, HORIZON, filter={"note": "n1"}) == db.value(
            f"SELECT count(DISTINCT user_id) FROM history WHERE at >= '{HORIZON}' AND note = 'n1'"
        )
        for query, since in [
            ("SELECT * FROM visits_1_hour", SEAM),
            ("SELECT count(*) FROM visits_1_day WHERE note IS NULL", "2024-04-04 00:00:00+00"),
            ("SELECT note FROM visits_1_month WHERE bucket = '2024-04-01'", "2024-05-01 00:00:00+00"),
            ("SELECT note FROM visits_between()", SEAM),
            ("""SELECT sketch.count_distinct('visits', 'user_id', filter => '{"note": "n1"}')""", SEAM),
            (
                "SELECT sketch.series('visits', 'user_id', '2024-04-01', '2024-04-09', group_by => '{note}')",
                "2024-04-04",
            ),
        ]:
            db.fails("55000", query, says=f'covers column "note" only from {since}')
        assert len(db.rows("SELECT * FROM visits_1_day ORDER BY bucket DESC LIMIT 3")) == 3

    aged(db)
    write(db, "('2024-03-02', 1, 'eu', 5000, 1, 'n1')")
    alter(db, dimensions="{tenant,region,note}")
    write(db, "('2024-03-02', 1, 'eu', 5001, 1, 'n2'), ('2024-04-20', 1, 'eu', 5002, 1, 'n9')")
    throughout(db, is_right)
    assert coverage(db, "note") == [(SEAM, "infinity")]
    assert coverage(db, "note", "1 day") == [("2024-04-04 00:00:00+00", "infinity")]
    assert coverage(db, "region") == coverage(db, "events") == ALWAYS
    assert status(db, "dimensions") == ["tenant", "region", "note"]


def test_without_history_every_change_covers_all_time(db):
    ready(db).run("CREATE TABLE history AS TABLE events")
    alter(db, dimensions="{region}", sum_columns="{}", max_columns="{amount}", log2m=16, predicate="tenant = 1")
    measures = {"user_id": "hll_add_agg(user_id, 16)", "max_amount": "max(amount)", "events": "count(*)"}
    throughout(db, lambda: check_all(db, ["region"], measures, where="tenant = 1"))
    assert db.rows("SELECT DISTINCT starts::text, ends::text FROM sketch.coverage") == ALWAYS


def test_new_measures_are_errors_and_never_zero_before_the_horizon(db):
    added = {"note": "hll_add_agg(note, 14)", "min_amount": "min(amount)", "twice": "sum(2 * amount)"}

    def is_right():
        check(db, truth="history")
        check_all(db, ["tenant", "region"], added, since=HORIZON)
        for query in [
            "sketch.count_distinct('visits', 'note')",
            "sketch.count_distinct('visits', 'note', '2024-04-03 04:00+00', snap => true)",
            "sketch.top_values('visits', 'note')",
            "sum(twice) FROM visits_1_day",
            "min(min_amount) FROM visits_between()",
        ]:
            db.fails("55000", f"SELECT {query}", says="covers column")

    aged(db)
    alter(
        db,
        distinct_columns="{note,user_id}",
        min_columns="{amount}",
        topk_columns="{note}",
        sum_columns="{amount,twice}",
        expressions={"twice": "2 * amount"},
    )
    throughout(db, is_right)


@pytest.mark.parametrize("keys", [["tenant"], ["region"], [], ["region", "tenant"]])
def test_the_groups_that_are_left_are_made_of_the_stored_ones(db, keys):
    def is_right():
        check_all(db, keys, usual())
        for key, value in [("tenant", 1), ("region", "eu")]:
            if key in keys:
                assert count(db, filter={key: value}) == db.value(
                    f"SELECT count(DISTINCT user_id) FROM history WHERE {key} = '{value}'"
                )

    aged(db)
    arguments = {"dimensions": "{" + ",".join(keys) + "}"}
    if len(keys) < 2:
        db.fails("55000", alter_sql(**arguments), says="drop_history => true")
    alter(db, **arguments, drop_history=len(keys) < 2)
    write(db, "('2024-03-02', 1, 'eu', 5001, 1), ('2024-04-20', 2, 'us', 5002, 1)")
    throughout(db, is_right)
    assert [name.split()[0] for name in columns_of(db, "visits_1_day")[1:-4]] == sorted(keys, reverse=True)
    indexes = db.value("SELECT count(*) FROM pg_indexes WHERE tablename = 'rollup_1_level_1' AND indexdef ~ '[(]d1, '")
    assert indexes == bool(keys)


def test_a_column_that_has_no_history_goes_freely(db):
    aged(db)
    alter(db, dimensions="{tenant,region,note}", max_columns="{amount}")
    alter(db, dimensions="{tenant,region}", max_columns="{}")
    throughout(db, lambda: check(db, truth="history"))


def test_a_first_dimension_for_a_rollup_that_had_none(db):
    aged(db, dimensions="{}")
    alter(db, dimensions="{tenant}")
    write(db, "('2024-04-20', 2, 'us', 5002, 1)")
    throughout(db, lambda: check_all(db, ["tenant"], usual(), since=HORIZON))
    assert total_events(db) == 2001


def test_a_lower_precision_folds_the_history_and_a_higher_cannot_keep_it(db):
    aged(db)
    alter(db, log2m=11)
    write(db, "('2024-03-02', 1, 'eu', 5001, 1), ('2024-04-20', 2, 'us', 5002, 1)")
    throughout(db, lambda: check_all(db, ["tenant", "region"], usual(11)))
    db.fails("55000", alter_sql(log2m=12), says='its distinct column "user_id"')
    alter(db, log2m=12, drop_history=True)
    throughout(db, lambda: check_all(db, ["tenant", "region"], usual(12), since=HORIZON))
    db.fails("55000", "SELECT sketch.count_distinct('visits', 'user_id')", says="covers column")
    assert total_events(db) == 2002


@pytest.mark.parametrize(
    "change",
    [
        {"sum_columns": "{}"},
        {"distinct_columns": "{note}"},
        {"expressions": {"user_id": "user_id::text"}},
        {"expressions": {"tenant": "tenant::text"}},
        {"expressions": {"region": 'region COLLATE "C"'}},
        {"keyed": True},
        {"levels": "{1 day,1 week,1 month}"},
        {"time_zone": "Asia/Kolkata"},
    ],
)
def test_what_would_lose_history_takes_drop_history(db, change):
    aged(db)
    db.fails("55000", alter_sql(**change), says="drop_history => true")
    check(db, truth="history")
    alter(db, **change, drop_history=True)
    for _ in range(2):
        since = "2024-04-04 18:30+00"
        assert db.value(f"SELECT sum(events) FROM visits_between('{since}')") == db.value(
            f"SELECT count(*) FROM history WHERE at >= '{since}'"
        )
        refresh(db)
    assert_sound(db)


def test_a_change_of_meaning_applies_from_the_horizon_on(db):
    def is_right():
        check_all(db, ["tenant", "region"], usual(), where=f"(at < '{HORIZON}' OR user_id % 2 = 0)")

    aged(db)
    alter(db, expressions={"region": "upper(region)"})
    assert coverage(db, "region") == [("-infinity", SEAM), (SEAM, "infinity")] and coverage(db, "tenant") == ALWAYS
    alter(db, predicate="user_id % 2 = 0")
    db.run(f"UPDATE history SET region = upper(region) WHERE at >= '{HORIZON}'")
    throughout(db, is_right)
    assert coverage(db, "tenant") == coverage(db, "region")
    alter(db, predicate="")
    throughout(db, lambda: check(db, truth="history"))
    assert status(db, "predicate") is None


def test_another_spelling_changes_nothing(db):
    aged(db, expressions={"amount": "amount * 1"}, predicate="at IS NOT NULL")
    alter(db, expressions={"amount": "(Amount*1) -- same", "region": "region"}, predicate="(at is not null)")
    alter(db, dimensions="{TENANT,Region}", levels="{1 month,60 min,7 days,24 hours}", time_zone="utc", log2m=14)
    assert (status(db, "pending_notes"), coverage(db, "amount")) == (0, ALWAYS)
    assert status(db, "predicate") == "(at is not null)"
    check(db, truth="history")


def test_or_replace_can_run_twice(db):
    aged(db, retention={"1 hour": "10 years"})
    for _ in range(2):
        create_rollup(db, dimensions="{tenant,region,note}", or_replace=True)
        refresh(db)
    assert (status(db, "retention"), coverage(db, "note"), total_events(db)) == ({}, [(SEAM, "infinity")], 2000)
    db.run("ALTER TABLE events RENAME at TO moment; ALTER TABLE events RENAME note TO remark")
    create_rollup(db, dimensions="{tenant,region,note}", or_replace=True)
    assert status(db, "pending_notes") == 0
    with pytest.raises(Exception, match="drop_history"):
        create_rollup(db, dimensions="{tenant}", or_replace=True)
    create_rollup(db, or_replace=True)
    check(db, truth="history")
    create_rollup(db, name="other", time_column="moment", or_replace=True)


def test_formulas_follow_renames_through_a_change(db):
    db.run("CREATE FUNCTION same(numeric) RETURNS numeric IMMUTABLE RETURN $1")
    aged(db, expressions={"amount": "same(amount)"}, predicate="tenant IS NULL OR tenant < 9")
    db.run("""ALTER FUNCTION same RENAME TO kept; ALTER TABLE events RENAME amount TO "the price";
              ALTER TABLE events RENAME tenant TO org; ALTER TABLE events RENAME user_id TO person""")
    alter(db, max_columns="{user_id}")
    throughout(db, lambda: check(db, truth="history"))
    check_view(db, "day", ["tenant", "region"], {"max_user_id": "max(user_id)"}, since=HORIZON)


def test_a_new_name_keeps_the_views_and_the_ledger(db):
    aged(db).run(
        "CREATE VIEW report AS SELECT sum(events) FROM visits_1_day; ALTER VIEW visits_1_week RENAME TO weekly"
    )
    period = "'user_id', '2024-04-05 00:00+00', '2024-04-06 00:00+00'"
    entry = db.value(f"SELECT id FROM sketch.certify('visits', {period})")
    alter(db, new_name="Stays")
    for relation in ["stays_1_day", "weekly", "stays_between()"]:
        assert db.value(f"SELECT sum(events) FROM {relation}") == db.value("TABLE report") == 2000
    assert db.value(f"SELECT id FROM sketch.certify('stays', {period})") == entry
    create_rollup(db)
    refresh(db)
    assert db.value(f"SELECT supersedes FROM sketch.certify('visits', {period})") is None
    db.fails("42710", alter_sql(new_name="stays"), says="taken")
    db.run("SELECT sketch.drop_rollup('stays', cascade => true)")
    assert db.value("SELECT count(*) FROM pg_class WHERE relname ~ '^(stays|weekly|rollup_1_)'") == 0


def test_a_rebuild_covers_what_the_source_still_has(db):
    aged(db)
    alter(db, dimensions="{tenant,region,note}", expressions={"amount": "amount + 0"})
    db.run(f"""SET session_replication_role = replica; INSERT INTO events SELECT * FROM history WHERE at < '{HORIZON}';
               RESET session_replication_role""")
    db.run("SELECT sketch.rebuild('visits', '2024-03-20 00:00+00', source_is_complete => true)")
    edge = "2024-03-20 00:00:00+00"
    assert coverage(db, "note") == [(edge, "infinity")]
    assert coverage(db, "amount") == [("-infinity", edge), (edge, "infinity")]
    check_view(db, "day", ["tenant", "region", "note"], usual(), since=edge)
    db.run("SELECT sketch.rebuild('visits', '2024-03-01 00:00+00', source_is_complete => true)")
    assert coverage(db, "note") == coverage(db, "amount") == ALWAYS
    check_all(db, ["tenant", "region", "note"], usual())


def test_expired_rows_can_be_given_values_for_a_new_column(db):
    ready(db).run(f"SELECT sketch.expire('visits', '{HORIZON}'); ALTER TABLE events ADD device text")
    alter(db, dimensions="{tenant,region,device}")
    db.run("UPDATE events SET device = 'd' || user_id % 2")
    db.fails("55000", "UPDATE events SET device = 'x', tenant = 9", says="behind the horizon")
    db.run("CREATE VIEW history AS TABLE events")
    throughout(db, lambda: check_all(db, ["tenant", "region", "device"], usual(), since=HORIZON))
    assert total_events(db) == 2000


def test_a_new_expression_that_raises_on_counted_rows_counts_none_twice(db):
    ready(db).run("UPDATE events SET note = 'bad' WHERE at = '2024-03-01 00:00+00'")
    db.run(f"SELECT sketch.expire('visits', '{HORIZON}')")
    alter(db, sum_columns="{amount,n}", expressions={"n": "note::int"})
    db.run("INSERT INTO events VALUES ('2024-03-01 00:00+00', 1, 'eu', 7, 1, 'worse')")
    refresh(db)
    assert db.column("SELECT row ->> 'note' FROM sketch.rejects") == ["worse"]
    db.run("UPDATE events SET note = '1' WHERE note IS NOT NULL")
    refresh(db)
    assert total_events(db) == 2001


def test_left_out_rows_are_followed_through_a_change(db):
    ready(db, sum_columns="{n}", expressions={"n": "note::int"})
    db.run("""INSERT INTO events VALUES ('2024-03-02', 1, 'eu', 7, 1, '1.5'), ('2024-04-20', 1, 'eu', 7, 1, 'x');
              SELECT sketch.dismiss_rejects('visits', '2024-04-01'); SELECT sketch.expire('visits', '2024-04-01')""")
    alter(db, max_columns="{amount}")
    assert db.column("SELECT row ->> 'note' FROM sketch.rejects") == ["1.5"]
    alter(db, expressions={"n": "note::numeric"}, max_columns="{}", drop_history=True)
    refresh(db)
    assert db.row("SELECT sum(events), sum(n) FROM visits_between()") == (2001, 1.5)


def test_erasure_rules_no_one_out_where_a_column_was_not_counted(db):
    aged(db, distinct_columns="{}")
    alter(db, dimensions="{tenant,region,note}", distinct_columns="{user_id}")
    for column, value in [("user_id", "-1"), ("note", "text 'n1'")]:
        assert not db.value(f"SELECT is_complete FROM sketch.erase('visits', '{column}', {value})")
    assert db.value("SELECT is_complete FROM sketch.erase('visits', 'tenant', 1)")


def test_totals_follow_a_change(db):
    crowded(db).run("SELECT sketch.expire('visits', '2024-03-02')")
    alter(db, max_columns="{amount}")
    refresh(db)
    assert_sound(db)
    alter(db, max_columns="{}", drop_history=True)
    refresh(db)
    check_totals(db)


def test_runaway_labels_meet_new_dimensions(db):
    aged(db, dimensions="{tenant,note,region}", max_groups=4, levels="{1 day}")
    db.fails("55000", alter_sql(dimensions="{region,tenant,note}", max_groups=99), says="only its total")
    alter(db, dimensions="{tenant,region,note}")
    db.fails("54000", "SELECT * FROM visits_1_day", says="too many groups")
    alter(db, dimensions="{tenant}", drop_history=True)
    throughout(db, lambda: check_view(db, "day", ["tenant"], usual()))
    assert db.rows("TABLE sketch.overflows") == []


def test_a_new_first_dimension_does_not_collapse_history(db):
    aged(db, max_groups=5)
    db.fails("55000", alter_sql(dimensions="{note,tenant,region}"), says="max_groups of at least 12")
    alter(db, dimensions="{note,tenant,region}", max_groups=12)
    refresh(db)
    assert db.rows("TABLE sketch.overflows") == []


def test_a_damaged_sketch_holds_up_only_its_own_bucket(db):
    aged(db).run("""
        CREATE FUNCTION unchecked(bytea) RETURNS hll LANGUAGE internal AS 'byteasend';
        UPDATE sketch_store.rollup_1_level_1 SET m1 = unchecked(set_byte(m1::bytea, 12, 255 - get_byte(m1::bytea, 12)))
        WHERE bucket = '2024-03-05 00:00+00'""")
    alter(db, log2m=12)
    refresh(db)
    assert db.value("SELECT times::text FROM sketch_internal.owed_buckets") == (
        '{["2024-03-05 00:00:00+00","2024-03-05 01:00:00+00")}'
    )
    check_view(db, "day", ["tenant", "region"], usual(12))


@pytest.mark.parametrize(
    ("sqlstate", "change"),
    [
        ("42703", {"dimensions": "{tenant,region,nope}"}),
        ("42701", {"dimensions": "{tenant,region,region}"}),
        ("42P17", {"predicate": "random() < 2"}),
        ("42804", {"predicate": "tenant"}),
        ("22023", {"expressions": {"unused": "1"}}),
        ("22023", {"levels": "{1 week,1 month}"}),
        ("22023", {"log2m": 99}),
        ("42804", {"time_column": "note"}),
        ("42809", {"source": "visits_1_day"}),
    ],
)
def test_a_bad_change_changes_nothing(db, sqlstate, change):
    aged(db).fails(sqlstate, alter_sql(**change))
    check(db, truth="history", units=["day"])


def test_a_lower_limit_on_groups_does_not_collapse_history(db):
    aged(db).fails("55000", alter_sql(max_groups=1), says="too many for one tenant")
    alter(db, max_groups=50)
    alter(db, max_groups=1, drop_history=True)
    db.fails("55000", alter_sql(log2m=12), says="too many for one tenant")


FAILING = "100 / (user_id - 7)"


@pytest.mark.parametrize(
    ("made", "change"),
    [
        ({"sum_columns": "{share}", "expressions": {"share": FAILING}}, {"sum_columns": "{}", "expressions": {}}),
        ({"predicate": f"coalesce({FAILING}, 0) < 999"}, {"predicate": ""}),
    ],
)
def test_left_out_rows_count_once_the_last_expression_is_gone(db, made, change):
    ready(db, **made).run(f"SELECT sketch.expire('visits', '{HORIZON}')")
    assert db.value(f"SELECT count(DISTINCT time < '{HORIZON}') FROM sketch.rejects") == 2
    alter(db, **change, drop_history=True)
    db.run(f"DELETE FROM events WHERE at < '{HORIZON}'")
    for _ in range(2):
        assert total_events(db) == 2000
        refresh(db)
    assert_sound(db)


def test_dismissed_rows_stay_out_only_behind_the_horizon(db):
    ready(db, sum_columns="{share}", expressions={"share": FAILING})
    db.run(f"SELECT sketch.dismiss_rejects('visits'), sketch.expire('visits', '{HORIZON}')")
    alter(db, sum_columns="{}", expressions={}, drop_history=True)
    left_out = db.value(f"SELECT count(*) FROM events WHERE user_id = 7 AND at < '{HORIZON}'")
    for _ in range(2):
        assert total_events(db) == 2000 - left_out
        refresh(db)
    assert_sound(db)


def test_a_row_that_an_earlier_predicate_counted_is_as_frozen_as_any(db):
    ready(db).run(f"SELECT sketch.expire('visits', '{HORIZON}')")
    alter(db, predicate="tenant = 1", dimensions="{tenant,region,note}")
    others = f"WHERE tenant = 2 AND at < '{HORIZON}'"
    db.fails("55000", f"UPDATE events SET user_id = -6 {others}")
    db.fails("55000", f"UPDATE events SET at = '2024-04-20' {others}")
    db.run(f"UPDATE events SET note = 'filled' {others}")
    assert db.rows("TABLE sketch.late_changes") == []


def test_erasure_takes_no_one_elses_groups_from_before_a_seam(db):
    aged(db)
    alter(db, expressions={"tenant": "tenant + 1"})
    assert db.value("SELECT is_complete FROM sketch.erase('visits', 'tenant', 2)") is False
    for view in ["visits_1_hour", "visits_1_day", "visits_1_month"]:
        assert_same(
            db,
            f"SELECT sum(events) FROM {view} WHERE tenant = 2",
            f"SELECT count(*) FROM history WHERE tenant = 2 AND at < '{HORIZON}'",
        )
    assert_sound(db)


def test_what_a_failed_expiry_has_logged_does_not_stand_in_the_way(db):
    ready(db).run(f"BEGIN; SELECT sketch.expire('visits', '{HORIZON}')")
    db.connect().run("INSERT INTO events VALUES ('2024-03-02', 1, 'eu', 5001, 1)")
    db.run("ROLLBACK")
    alter(db, sum_columns="{}")
    assert total_events(db) == 2001


def test_a_late_row_that_raises_before_a_seam_is_found_whatever_its_columns_are_named(db):
    aged(db).run("ALTER TABLE events ADD logged int DEFAULT 1")
    alter(db, expressions={"amount": "amount / logged"})
    db.run("INSERT INTO events VALUES ('2024-03-02', 1, 'eu', 5001, 1, 'n1', 0)")
    db.fails("22000", "SELECT sum(events) FROM visits_1_day", says="division by zero")
