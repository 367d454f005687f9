"""A view under the executor's less usual demands, and how much it reads."""

import json
from xml.etree import ElementTree

import pytest

from rollup_support import add, create_events, create_rollup, ready, refresh, start_blocked
from view_support import assert_same_rows, check_query, create_exact, new_reader, on_exact, shared_database

RANGE = "visits_between('2024-03-02 10:17', '2024-03-09')"
RELATIONS = ["visits_1_hour", "visits_1_day_sketches", RANGE]


@pytest.fixture
def pending(db):
    """Some buckets are stored, and some must come from the source."""
    ready(db, levels="{1 hour,1 day}").run("UPDATE events SET amount = 3 WHERE tenant = 1 AND user_id % 20 = 0")
    create_exact(db)
    return db


def test_a_scroll_cursor_moves_both_ways(pending):
    for relation, order in [*((relation, "") for relation in RELATIONS), ("visits_1_hour", "ORDER BY bucket DESC")]:
        sql = f"SELECT * FROM {relation} {order}"
        pending.run(f"BEGIN; DECLARE c SCROLL CURSOR FOR {sql}")
        first = pending.rows("FETCH 5 FROM c")
        assert pending.rows("FETCH BACKWARD 3 FROM c") == first[3:0:-1]
        rows = first[:2] + pending.rows("FETCH ALL FROM c")
        assert_same_rows(rows, pending.rows(on_exact(sql)), sql)
        assert pending.rows("FETCH BACKWARD ALL FROM c") == rows[::-1]
        assert pending.row("FETCH LAST FROM c") == rows[-1]
        assert pending.row("FETCH ABSOLUTE 2 FROM c") == rows[1]
        pending.run("COMMIT")


@pytest.mark.parametrize("scroll", ["SCROLL", "NO SCROLL"])
def test_a_held_cursor_outlives_its_transaction_and_its_rollup(pending, scroll):
    pending.run("BEGIN")
    for number, relation in enumerate(RELATIONS):
        pending.run(f"DECLARE c{number} {scroll} CURSOR WITH HOLD FOR SELECT * FROM {relation}")
    firsts = [pending.rows(f"FETCH 3 FROM c{number}") for number in range(len(RELATIONS))]
    pending.run("COMMIT")
    pending.run("SELECT sketch.drop_rollup('visits')")
    for number, relation in enumerate(RELATIONS):
        rows = firsts[number] + pending.rows(f"FETCH ALL FROM c{number}")
        assert_same_rows(rows, pending.rows(f"SELECT * FROM exact.{relation}"), relation)


@pytest.mark.parametrize("by_itself", [False, True])
def test_a_cursor_keeps_its_snapshot_through_changes_and_a_refresh(pending, by_itself):
    writer = pending if by_itself else pending.connect()
    queries = [f"SELECT * FROM {relation}" for relation in RELATIONS] + [
        "SELECT bucket, events FROM visits_1_hour ORDER BY bucket DESC",
        "SELECT t, (SELECT sum(events) FROM visits_1_day WHERE tenant = t % 3) FROM generate_series(0, 8) t",
    ]
    cursors = [(f"c{number}_{head}", sql, head) for number, sql in enumerate(queries) for head in [0, 3]]
    pending.run("BEGIN")
    heads = {}
    for name, sql, head in cursors:
        pending.run(f"DECLARE {name} NO SCROLL CURSOR FOR {sql}")
        heads[name] = pending.rows(f"FETCH {head} FROM {name}") if head else []
    writer.run("DELETE FROM events WHERE user_id % 2 = 0")
    add(writer, "2024-05-01")
    refresh(writer)
    for name, sql, _ in cursors:
        assert_same_rows(heads[name] + pending.rows(f"FETCH ALL FROM {name}"), pending.rows(on_exact(sql)), sql)


def test_whole_rows(pending):
    for relation in RELATIONS:
        for columns in ["v::text", "to_jsonb(v)::text", "count(v), sum((v).events)", "count(DISTINCT v::text)"]:
            check_query(pending, f"SELECT {columns} FROM {relation} v WHERE tenant = 1 OR v IS NOT NULL")
        check_query(pending, f"SELECT t, v::text FROM generate_series(2, 3) t LEFT JOIN {relation} v ON tenant = t")


@pytest.mark.parametrize("forbidden", ["nestloop", "hashjoin"])
@pytest.mark.parametrize("relation", ["visits_1_day", RANGE], ids=["view", "between"])
def test_a_row_that_was_updated_meanwhile_is_joined_again(pending, pool, relation, forbidden):
    """Row 1 still matches after the other transaction, row 2 no longer does, and row 3 is left alone."""
    day = "" if relation == RANGE else "AND bucket = '2024-03-05'"
    match = f"v.tenant = t.tenant AND region = 'eu' {day}"
    statements = [
        f"UPDATE targets t SET total = total + events FROM {relation} v WHERE {match} RETURNING id, total",
        f"SELECT id, total, v::text FROM targets t, {relation} v WHERE {match} FOR UPDATE OF t",
    ]
    pending.run(f"ALTER DATABASE {pending.name} SET enable_{forbidden} = off")
    pending.run("CREATE TABLE targets (id int, tenant int, total bigint)")

    def race(sql):
        pending.run("TRUNCATE targets; INSERT INTO targets VALUES (1, 1, 0), (2, 2, 0), (3, 0, 0); ANALYZE targets")
        pending.run("BEGIN; UPDATE targets SET total = 100, tenant = id * id WHERE id < 3")
        waiting = start_blocked(pending, pool, f"CREATE TABLE result AS WITH joined AS ({sql}) TABLE joined")
        pending.run("COMMIT")
        waiting.result()
        rows = pending.rows("TABLE result ORDER BY id")
        pending.run("DROP TABLE result")
        return rows

    for sql in statements:
        rows = race(sql)
        assert rows == race(on_exact(sql)) and [row[0] for row in rows] == [1, 3]


def test_parallel_plans(pending):
    force = "debug_parallel_query" if pending.connection.info.server_version >= 160000 else "force_parallel_mode"
    pending.run(f"""
        SET {force} = on; SET parallel_setup_cost = 0; SET parallel_tuple_cost = 0;
        SET min_parallel_table_scan_size = 0; SET min_parallel_index_scan_size = 0
    """)
    for relation in RELATIONS:
        check_query(pending, f"SELECT * FROM {relation}")
        check_query(pending, f"SELECT sum(events) FROM {relation}")
        check_query(pending, f"SELECT count(*) FROM {relation} JOIN events e USING (tenant) WHERE e.user_id = 5")


def test_explain_in_each_format(pending):
    queries = [f"SELECT * FROM {relation} WHERE tenant = 1 AND lower(region) = 'eu'" for relation in RELATIONS] + [
        "SELECT sum(events), max(bucket) FROM visits_1_day WHERE bucket::date > (SELECT date '2024-03-05')",
        "SELECT v FROM generate_series(1, 2) t, LATERAL (SELECT * FROM visits_1_day WHERE tenant = t LIMIT 2) v",
    ]
    for sql in queries:
        rows = len(pending.rows(on_exact(sql)))
        for options in ["VERBOSE", "ANALYZE, VERBOSE, BUFFERS"]:
            text, yaml, xml = (pending.plan(sql, f"{options}, FORMAT {format}") for format in ["TEXT", "YAML", "XML"])
            (plan,) = pending.value(f"EXPLAIN ({options}, FORMAT JSON) {sql}")
            node = plan["Plan"]["Node Type"]
            assert "Output: " in text and f"Node Type: {json.dumps(node)}" in yaml
            assert ElementTree.fromstring(xml).findtext(".//{*}Node-Type") == node
        assert plan["Plan"]["Actual Rows"] == rows


TENANTS, DAYS = 200, 20
LEVEL_ROWS = TENANTS * 2 * DAYS


@pytest.fixture(scope="module")
def crowd(cluster):
    """Each tenant has two groups a day. Only tenant 1 has changes pending, on 10 and 11 March."""
    with shared_database(cluster) as db:
        create_events(db)
        db.run(f"""
            INSERT INTO events
            SELECT timestamptz '2024-03-01 12:00+00' + day * interval '1 day', tenant, region, tenant + day, 1
            FROM generate_series(0, {DAYS - 1}) day, generate_series(1, {TENANTS}) tenant,
                 unnest('{{eu,us}}'::text[]) region;
            CREATE TABLE tenants AS SELECT id, 'tenant ' || id AS name FROM generate_series(1, {TENANTS}) id
        """)
        create_rollup(db, levels="{1 hour,1 day}")
        refresh(db)
        db.run("ANALYZE; UPDATE events SET amount = 2 WHERE tenant = 1 AND at::date IN ('2024-03-10', '2024-03-11')")
        create_exact(db)
        yield db


def cost_of(session, sql):
    """How often a query scans the source, and how many rows it fetches from the rollup's own tables."""
    counters = """
        SELECT sum(seq_scan + idx_scan) FILTER (WHERE relname = 'events'),
               sum(seq_tup_read + coalesce(idx_tup_fetch, 0)) FILTER (WHERE schemaname = 'sketch_store')
        FROM pg_stat_xact_user_tables
    """
    with session.connection.transaction():
        before = session.row(counters)
        session.run(sql)
        return [now - then for now, then in zip(session.row(counters), before, strict=True)]


def assert_narrow(session, sql):
    scans, rows = cost_of(session, sql)
    assert scans == 0 and 0 < rows < LEVEL_ROWS / 5, f"{scans} scans of the source and {rows} stored rows: {sql}"


def test_the_counters_see_a_wide_read(crowd):
    scans, rows = cost_of(crowd, "SELECT * FROM visits_1_day")
    assert scans > 0 and rows > LEVEL_ROWS * 0.8


@pytest.mark.parametrize(
    "condition",
    [
        "bucket = '2024-03-05'",
        "bucket >= date '2024-03-05' AND bucket < date '2024-03-06'",
        "bucket::date = '2024-03-05'",
        "bucket::date IN ('2024-03-05', '2024-03-15')",
        "bucket < '2024-03-02' OR bucket >= '2024-03-20'",
        "(bucket AT TIME ZONE 'Asia/Tokyo')::date = '2024-03-05'",
        "date_trunc('day', bucket) = '2024-03-05'",
        "extract(day FROM bucket) = 5",
        "to_char(bucket, 'YYYY-MM-DD') = '2024-03-05'",
        "bucket = (SELECT timestamptz '2024-03-05')",
        "tenant = 2",
        "tenant = 2::bigint",
        "tenant IN (2, 3) AND region = 'eu'",
        "tenant = (SELECT id FROM tenants WHERE name = 'tenant 2')",
        "tenant IN (SELECT id FROM tenants WHERE name = 'tenant 2')",
        "tenant = 1 AND bucket::date > '2024-03-11'",
    ],
)
def test_a_condition_narrows_what_is_read(crowd, condition):
    sql = f"SELECT * FROM visits_1_day WHERE {condition}"
    check_query(crowd, sql)
    assert_narrow(crowd, sql)


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT max(bucket) FROM visits_1_day",
        "SELECT bucket FROM visits_1_day ORDER BY bucket DESC LIMIT 3",
        "SELECT v.* FROM visits_1_day v JOIN tenants ON id = tenant WHERE name = 'tenant 2'",
        "SELECT * FROM visits_between('2024-03-01', '2024-04-01') WHERE tenant = 2",
        # All tenants, but from totals.
        "SELECT bucket, sum(events), sum(amount) FROM visits_1_day WHERE bucket < '2024-03-10' GROUP BY 1",
        "SELECT hll_estimate_agg(user_id) FROM visits_1_day_sketches WHERE bucket::date > '2024-03-11'",
        "SELECT hll_estimate_agg(user_id) FROM visits_between('2024-03-01', '2024-03-10')",
    ],
)
def test_a_query_reads_only_what_it_needs(crowd, sql):
    check_query(crowd, sql)
    assert_narrow(crowd, sql)


@pytest.mark.parametrize(
    "call",
    [
        "count_distinct('visits', 'user_id', '2024-03-01', '2024-03-10')",
        "series('visits', 'user_id', '2024-03-01', '2024-03-10', lookback => '3 days')",
        """count_distinct('visits', 'user_id', filter => '{"tenant": 2}')""",
        """series('visits', 'user_id', '2024-03-01', '2024-04-01', filter => '{"tenant": [2, 3]}')""",
    ],
)
def test_a_call_reads_only_what_it_needs(crowd, call):
    assert_narrow(crowd, f"SELECT sketch.{call}")


def test_parameters_of_a_generic_plan_narrow_what_is_read(crowd):
    session = crowd.connect()
    session.run("""
        SET plan_cache_mode = force_generic_plan;
        PREPARE of_day(date) AS SELECT * FROM visits_1_day WHERE bucket::date = $1;
        PREPARE of_tenant(int) AS SELECT * FROM visits_1_day WHERE tenant = $1
    """)
    assert_narrow(session, "EXECUTE of_day('2024-03-05')")
    assert_narrow(session, "EXECUTE of_tenant(2)")


def test_grants_narrow_what_is_read(crowd):
    assert_narrow(new_reader(crowd, "second", """filter => '{"tenant": 2}'"""), "SELECT * FROM visits_1_day")
    reader = new_reader(crowd, "large", "min_group_size => 1")
    assert_narrow(reader, "SELECT * FROM visits_1_day WHERE bucket::date = '2024-03-05'")
    assert_narrow(reader, "SELECT * FROM visits_1_day WHERE tenant = 2")


@pytest.mark.parametrize("fetched", [0, 1])
def test_a_cursor_refuses_to_go_on_after_its_own_truncate(pending, fetched):
    pending.run(f"BEGIN; DECLARE days CURSOR FOR TABLE visits_1_day; {'FETCH days;' * fetched} TRUNCATE events")
    pending.fails("40001", "FETCH ALL days")


@pytest.mark.parametrize(
    "condition",
    [
        "CASE WHEN (TABLE choice) = 'all' THEN true ELSE bucket >= (SELECT given::timestamptz FROM choice) END",
        "(TABLE choice) = 'all' OR tenant = (SELECT given::int FROM choice)",
        "region > 'a' COLLATE own.binary",
        "tenant" + " + 1" * 1000 + " > 1000",
    ],
    ids=["CASE", "OR", "a collation that the owner cannot name", "deep"],
)
def test_narrowing_raises_no_error_of_its_own(pending, condition):
    reader = new_reader(pending, "reader", "filter => '{}'")
    pending.run("""
        CREATE TABLE choice AS SELECT text 'all' AS given; GRANT SELECT ON choice TO PUBLIC;
        CREATE SCHEMA own; CREATE COLLATION own.binary FROM "C"; GRANT USAGE ON SCHEMA own TO PUBLIC
    """)
    check_query(reader, f"SELECT * FROM visits_1_day WHERE {condition}")
