"""What a kind of measure must declare, and rollups that have no sketch."""

import json

import pytest

from checks_support import HOURS, is_healthy, name_of, new_role, problems, slip_in
from rollup_support import add, assert_same, create_events, create_rollup, refresh, total_events
from totals_support import TOTALS, crowd

DECLARE = """
    INSERT INTO sketch_internal.measure_kind SELECT (jsonb_populate_record(k, %s)).*
    FROM sketch_internal.measure_kind k WHERE kind = %s
"""
OPTIONAL = ["may_hold_sql", "replay_sql", "merged_by", "input_function", "lower_sql"]


def test_a_kind_must_declare_all_but_what_it_can_go_without(db):
    columns = db.column("SELECT jsonb_object_keys(to_jsonb(sketch_internal.kind_named('sum')))")
    for column in set(columns) - set(OPTIONAL):
        db.fails("23502", DECLARE, [json.dumps({"kind": "new", column: None}), "sum"], says=column)
    assert db.value("SELECT count(*) FROM pg_attrdef WHERE adrelid = 'sketch_internal.measure_kind'::regclass") == 0


def test_a_kind_gets_nothing_that_it_has_not_declared(db):
    create_events(db)
    crowd(db, hours=2)
    create_rollup(db, levels="{1 hour,1 day}")
    refresh(db)
    db.run(f"UPDATE {TOTALS} SET m2 = 0")
    summed = "SELECT sum(amount) FROM visits_1_day"
    assert db.value(summed) == 0
    for kind in ["sum", "distinct"]:
        db.run(DECLARE, [json.dumps({"kind": f"bare {kind}", **dict.fromkeys(OPTIONAL)}), kind])
    db.run("UPDATE sketch_internal.measure SET kind = 'bare ' || kind WHERE number > 0")
    assert db.value(summed) == db.value("SELECT sum(amount) FROM events")
    db.run("SELECT sketch.expire('visits', '2024-04-01')")
    assert db.value("SELECT buckets_left FROM sketch.erase('visits', 'user_id', -1)") == 3
    db.run("UPDATE sketch_internal.measure_kind SET input_function = NULL WHERE kind = 'sum'")
    db.fails("0A000", "SELECT sketch.create_rollup('r', 'events', 'at', sum_columns => '{amount}')", says="no input")


@pytest.mark.parametrize("dimensions", ["{}", "{tenant,region}"])
@pytest.mark.parametrize("sums", ["{}", "{amount}"])
def test_a_rollup_without_a_sketch(db, dimensions, sums):
    def check(db):
        keys = "".join(f", {name}" for name in dimensions.strip("{}").split(",") if name)
        ours, exact = (", amount", ", sum(amount)") if sums != "{}" else ("", "")
        for view in ["visits_1_day", "visits_1_day_sketches"]:
            assert_same(
                db,
                f"SELECT bucket{keys}, events{ours} FROM {view}",
                f"SELECT date_trunc('day', at, 'UTC'){keys}, count(*){exact} FROM events GROUP BY 1{keys}",
            )
        assert total_events(db) == db.value("SELECT count(*) FROM events")

    create_events(db)
    crowd(db, hours=3)
    db.run(
        "SELECT sketch.create_rollup('visits', 'events', 'at', dimensions => %s, sum_columns => %s)", [dimensions, sums]
    )
    check(db)
    db.run("SELECT sketch.close('visits', '2024-04-01')")
    check(db)
    assert is_healthy(db)
    assert db.rows("SELECT DISTINCT column_name, mismatches, max_error FROM sketch.drift") == [("events", 0, 0)]
    assert db.rows("SELECT sketch.scrub_rollup('visits')") == []

    slip_in(db, "2024-03-01 07:00+00")
    db.run(f"INSERT INTO {HOURS} (bucket, m0, wide) VALUES ('2024-03-01 09:00+00', 1, false)")
    found = problems(db)
    assert {("1 hour", "03-01 07", "missing group"), ("1 hour", "03-01 09", "surplus group")} < set(found)
    assert not is_healthy(db) and db.value("SELECT min(mismatches) FROM sketch.drift WHERE max_error > 0") > 0
    db.run("CALL sketch.repair('visits')")
    assert is_healthy(db)
    if dimensions != "{}":
        assert db.row("SELECT rows_deleted, is_complete FROM sketch.erase('visits', 'tenant', 2)") == (9, True)

    db.run("SELECT sketch.expire('visits', '2024-03-02')")
    add(db, "2024-03-01 01:00+00")
    check(db)
    refresh(db)
    assert problems(db) == []
    restored = db.cluster.dump_and_restore(db)
    check(restored)
    restored.close()

    reader = new_role(db, "reader")
    grant = f"SELECT sketch.grant_reader('visits', '{name_of(reader)}'"
    db.fails("22023", grant + ", min_group_size => 5)", says="no distinct column")
    db.run(grant + ")")
    assert reader.value("SELECT sum(events) FROM visits_1_day") == total_events(db)
    db.fails("22023", "SELECT sketch.rotate_key('visits')", says="no column for a key")
    db.fails("42703", "SELECT sketch.count_distinct('visits', 'user_id')")
