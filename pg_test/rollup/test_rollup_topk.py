"""Rollups of the most frequent values and keywords."""

import pytest

from checks_support import DAYS, flip_a_bit, is_healthy, name_of, new_role, problems
from rollup_support import assert_same, create_events, create_rollup, refresh

KEYWORDS = "unnest(tsvector_to_array(to_tsvector('english', note)))"
RANGE = "'2024-03-01 10:17', '2024-03-04 03:00'"
IN_RANGE = "at >= '2024-03-01 10:17' AND at < '2024-03-04 03:00'"


def ready(db, k=1000):
    """Five days of skewed users and notes."""
    create_events(db)
    db.run("""
        INSERT INTO events (at, tenant, region, user_id, note)
        SELECT timestamptz '2024-03-01' + n * interval '1 minute', n % 2, 'eu', nullif(600 / (n * 7919 % 601 + 1), 2),
               format('The %s running shoes, a SHOE w%s', (ARRAY['red', 'blue', 'red'])[n % 3 + 1], n * n % 97)
        FROM generate_series(0, 7199) n;
        UPDATE events SET note = CASE tenant WHEN 0 THEN 'the' END WHERE user_id = 5
    """)
    columns = {"topk_columns": "{user_id}", "keyword_columns": "{note}", "text_search_config": "english"}
    create_rollup(db, levels="{1 hour,1 day}", sum_columns="{}", k=k, **columns)
    refresh(db)
    return db


def test_up_to_k_values_every_way_of_reading_is_exact(db):
    ready(db).run("INSERT INTO events VALUES ('2024-03-02', 1, 'us', 7, 0, 'Späte Schuhe')")
    for _ in range(2):
        for call, column, value in [("top_values", "user_id", "user_id::text"), ("top_keywords", "note", KEYWORDS)]:
            assert_same(
                db,
                f"SELECT * FROM sketch.{call}('visits', '{column}', {RANGE}, n => NULL, group_by => '{{tenant}}')",
                f"""SELECT jsonb_build_object('tenant', tenant), value, count(*), count(*), count(*)
                    FROM (SELECT tenant, {value} AS value FROM events WHERE {IN_RANGE}) seen
                    WHERE value IS NOT NULL GROUP BY 1, 2""",
            )
        assert_same(
            db,
            "SELECT bucket, value, sum(count) FROM visits_1_day_sketches, topk_items(top_keywords_note) GROUP BY 1, 2",
            f"SELECT date_trunc('day', at), value, count(*) FROM events, {KEYWORDS} value GROUP BY 1, 2",
        )
        assert_same(
            db,
            "SELECT sum(values_in_user_id), sum(keywords_in_note) FROM visits_1_day",
            "SELECT count(user_id), sum(length(to_tsvector('english', note))) FROM events",
        )
        refresh(db)
    assert db.column("SELECT value FROM sketch.top_keywords('visits', 'NOTE', n => 3)") == ["run", "shoe", "red"]
    shoes = "SELECT (topk_frequency(topk_merge_agg(top_keywords_note), 'shoe')).count FROM visits_between()"
    assert db.value(shoes) == db.value("SELECT count(*) FROM events WHERE note ~ 'shoes'")


def test_past_k_values_the_bounds_hold_and_reconciliation_raises_no_alarm(db):
    ready(db, k=5)
    items = db.rows(f"""
        SELECT lower, (SELECT count(*) FROM events WHERE user_id = value::int AND {IN_RANGE}), upper
        FROM sketch.top_values('visits', 'user_id', {RANGE})
    """)
    assert all(lower <= exact <= upper for lower, exact, upper in items) and any(low < up for low, _, up in items)
    assert problems(db) == []
    assert set(db.column("SELECT column_name FROM sketch.drift")) == {"user_id", "top_user_id", "top_keywords_note"}


@pytest.mark.parametrize(
    "change, problem",
    [
        ("m2 = topk_add(m2, 1)", "counts out of bounds"),
        ("m2 = topk_add(topk_empty(5), 1, topk_total(m2))", "counts out of bounds"),
        ("m3 = topk_add(topk_empty(5), 'boot'::text, topk_total(m3))", "counts out of bounds"),
        (
            "m2 = (SELECT topk_add_agg(user_id, 999) FROM events WHERE at::date = bucket::date AND tenant = d1)",
            "different sketch",
        ),
        (None, "damaged"),
    ],
)
def test_a_summary_outside_its_bounds_is_a_mismatch_that_repair_mends(db, change, problem):
    ready(db, k=5)
    where = "bucket = '2024-03-02' AND d1 = 1"
    db.run(f"UPDATE {DAYS} SET {change} WHERE {where}") if change else flip_a_bit(db, DAYS, "m3", where)
    assert problems(db) == [("1 day", "03-02 00", problem)]
    db.run("CALL sketch.repair('visits')")
    assert is_healthy(db) and problems(db) == []


@pytest.mark.parametrize("kind", ["text", "jsonb"])
def test_a_long_value_is_counted_whole_and_holds_up_no_one(db, kind):
    db.run(f"""
        CREATE TABLE events AS
        SELECT date '2024-03-01' + n % 2 AS at, n AS user_id, format('"%s%s"', repeat('é', size), tail)::{kind} AS page
        FROM (VALUES (600000, 'a', 4), (600000, 'b', 3), (1500, 'a', 2), (900, 'a', 1)) pages(size, tail, hits),
             generate_series(1, hits) n;
        SELECT sketch.create_rollup('visits', 'events', 'at', '{{user_id}}', topk_columns => '{{page}}')
    """)
    for _ in range(2):
        values = db.column("SELECT value FROM sketch.top_values('visits', 'page')")
        assert len(set(values)) == 4 and values[3] == '"' + "é" * 900 + 'a"'
        for value, size in zip(values, [1_200_003, 1_200_003, 3003], strict=False):
            assert value.startswith('"' + "é" * 999 + f"... [{size} bytes, hash ")
        assert_same(
            db,
            "SELECT DISTINCT md5(page::text), lower, upper"
            " FROM events, visits_between(), topk_frequency(top_page, page)",
            "SELECT md5(page::text), count(*), count(*) FROM events GROUP BY 1",
        )
        db.run("SELECT sketch.close('visits', '2024-04-01')")
    assert problems(db) == []


def test_erasure_takes_the_subjects_values_and_words(db):
    ready(db).run("INSERT INTO events VALUES ('2024-03-02', 1, 'eu', 987654321, 0, 'zanzibar')")
    refresh(db)
    stored = " UNION ALL ".join(
        f"SELECT value FROM sketch_store.rollup_1_level_{level}, topk_items(m{measure})"
        for level in (1, 2)
        for measure in (2, 3)
    )
    traces = f"SELECT count(*) FROM ({stored}) stored WHERE value IN ('987654321', 'zanzibar')"
    assert db.value(traces) == 4
    assert db.value("SELECT is_complete FROM sketch.erase('visits', 'user_id', 987654321)")
    assert db.value(traces) == 0


def test_late_rows_add_behind_the_horizon_and_a_dump_keeps_the_configuration(db):
    ready(db).run("SELECT sketch.expire('visits', '2024-03-03'); DELETE FROM events WHERE at < '2024-03-03'")
    restored = db.cluster.dump_and_restore(db)
    restored.run("INSERT INTO events VALUES ('2024-03-01', 1, 'eu', 1, 0, 'boots ' || repeat(md5('') || ' ', 99999))")
    for _ in range(2):
        boots = "SELECT count FROM sketch.top_keywords('visits', 'note', n => NULL) WHERE value = 'boot'"
        assert restored.value(boots) == 1
        refresh(restored)
    restored.close()


def test_a_reader_sees_values_only_if_the_owner_says_so(db):
    bi = new_role(db, "bi")
    calls = [
        "SELECT * FROM sketch.top_values('visits', 'user_id'{})",
        "SELECT * FROM sketch.top_keywords('visits', 'note'{})",
    ]
    grant = f"SELECT sketch.grant_reader('visits', '{name_of(bi)}', {{}})".format
    ready(db).run("INSERT INTO events VALUES ('2024-03-02', 1, 'lonely', 1, 0, 'secret')")
    bi.fails("42501", calls[0].format(""))
    db.run(grant("sketches => true"))
    for call in calls:
        bi.fails("42501", call.format(""), says="top_values => true")
    for relation in ["visits_1_day_sketches", "visits_between()"]:
        shown = f"SELECT count(user_id) > 0, count(top_user_id) + count(top_keywords_note) FROM {relation}"
        assert bi.row(shown) == (True, 0)

    db.run(grant("""'{"tenant": 1}', min_group_size => 2, top_values => true"""))
    for call in calls:
        assert bi.rows(call.format("")) == db.rows(call.format(""", filter => '{"tenant": 1}'"""))
        assert bi.rows(call.format(""", filter => '{"region": "lonely"}'""")) == []
    bi.fails("42501", "TABLE visits_1_day_sketches")


def test_bad_definitions_are_refused_and_the_configuration_cannot_be_dropped(db):
    create_events(db)
    call = "SELECT sketch.create_rollup('visits', 'events', 'at', '{{user_id}}', {})".format
    db.fails("22004", call("keyword_columns => '{note}'"), says="needs a text_search_config")
    db.fails("42804", call("keyword_columns => '{amount}', text_search_config => 'simple'"), says="of type numeric")
    db.fails("22023", call("topk_columns => '{note}', k => 0"), says="k must be")
    db.run("CREATE TEXT SEARCH CONFIGURATION mine (COPY = simple)")
    db.run(
        call(
            """keyword_columns => '{words}', text_search_config => 'mine',
                expressions => '{"words": "note || region"}'"""
        )
    )
    db.fails("2BP01", "DROP TEXT SEARCH CONFIGURATION mine")
    db.run(
        "ALTER TEXT SEARCH CONFIGURATION mine RENAME TO ours; INSERT INTO events VALUES (now(), 1, 'B', 1, 0, 'The ')"
    )
    assert db.column("SELECT value FROM sketch.top_keywords('visits', 'words')") == ["b", "the"]
    db.fails("42703", "SELECT sketch.top_values('visits', 'words')")
