"""Erasing a value of a dimension leaves what a source that never had it would, behind the horizon too."""

import pytest

from checks_support import HOURS, flip_a_bit, is_healthy, name_of, new_role, problems
from rollup_support import add, assert_same, check, create_events, create_rollup, fill, refresh

TENANT, REGION = 987_654_321, "atlantis"
EXPIRE = """
    SELECT sketch.expire('visits', '2024-03-06 05:00'); CREATE TABLE truth AS TABLE events;
    DELETE FROM events WHERE at < '2024-03-05'
"""


def erase(db, column, value, options=""):
    return db.row(f"SELECT buckets_left, is_complete FROM sketch.erase('visits', %s, %s{options})", [column, value])


def traces(db, text):
    tables = "SELECT oid::regclass::text FROM pg_class WHERE relkind = 'r' AND relnamespace::regnamespace::text ~ %s"
    found = "SELECT EXISTS (SELECT FROM {} t WHERE strpos(t::text, %s) > 0)"
    return [table for table in db.column(tables, ["^sketch"]) if db.value(found.format(table), [str(text)])]


def listed(db):
    return db.rows("SELECT rollup, level, to_char(bucket, 'MM-DD HH24') FROM sketch.erasure_buckets ORDER BY 1, 2, 3")


@pytest.fixture
def events(db):
    create_events(db)
    fill(db, rows=300)
    db.run(f"""
        INSERT INTO events SELECT timestamptz '2024-03-01 00:00+00' + n * interval '31 minutes',
            CASE WHEN n % 5 = 0 THEN {TENANT} ELSE 10 + n % 53 END, CASE WHEN n % 7 = 0 THEN '{REGION}' END, n, 1
        FROM generate_series(0, 399) n
    """)
    return db


def test_erased_rows_cannot_come_back_uncounted_in_the_same_transaction(events):
    create_rollup(events)
    events.run(EXPIRE + "; BEGIN")
    erase(events, "tenant", TENANT)
    events.fails("55000", f"INSERT INTO events SELECT * FROM truth WHERE tenant = {TENANT}", says="behind the horizon")


def test_rows_that_were_counted_under_an_earlier_id_are_listed(events):
    events.run("""CREATE TABLE tenants AS SELECT DISTINCT tenant AS id FROM events; ALTER TABLE tenants ADD UNIQUE (id);
                  ALTER TABLE events ADD FOREIGN KEY (tenant) REFERENCES tenants (id) ON UPDATE CASCADE""")
    create_rollup(events)
    events.run(f"{EXPIRE}; UPDATE tenants SET id = 5 WHERE id = {TENANT}")
    assert erase(events, "tenant", 5)[1] is False
    assert ("visits", "1 day", "03-05 00") in listed(events)


@pytest.mark.parametrize(("column", "value"), [("tenant", TENANT), ("region", REGION)])
def test_its_groups_go_from_every_level_and_no_one_else_loses_a_count(events, column, value):
    db = events
    create_rollup(db)
    create_rollup(db, name="turned", dimensions="{region,tenant}", levels="{1 day}")
    db.run(EXPIRE + "; SELECT sketch.reconcile('visits', NULL)")
    for table in ["events", "truth"]:
        add(db, "2024-03-02 03:00", tenant=TENANT, region=REGION, table=table)
        add(db, "2024-03-02 03:00", table=table)
    assert db.value("SELECT count(*) FROM sketch_store.rollup_1_totals") > 0
    assert erase(db, column, value) == (0, True)
    db.run(f"DELETE FROM truth WHERE {column} = %s", [value])
    assert traces(db, value) == [] and listed(db) == []
    check(db, truth="truth")
    for rollup in ["visits", "turned"]:
        exact = "SELECT date_trunc('day', at, 'UTC'), count(*) FROM truth GROUP BY 1"
        assert_same(db, f"SELECT bucket, sum(events) FROM {rollup}_1_day GROUP BY 1", exact)
        entered = f"SELECT bucket, events FROM sketch.buckets WHERE (rollup, level) = ('{rollup}', '1 day')"
        assert_same(db, entered, exact)
        assert problems(db, rollup=rollup) == []


def test_a_rollup_without_the_dimension_is_listed(events):
    create_rollup(events)
    create_rollup(events, name="regions", dimensions="{region}", levels="{1 month}")
    events.run(EXPIRE)
    assert erase(events, "tenant", TENANT) == (1, False)
    assert listed(events) == [("regions", "1 month", "03-01 00")]


@pytest.fixture
def runaway(db):
    """On 1 March, tenant 1 has too many regions for a day, and on 2 March for an hour too."""
    create_events(db)
    for at, tenant, region in [
        *[(f"2024-03-01 0{hour}:00", 1, region) for hour, region in enumerate([REGION, "a", "b"])],
        *[("2024-03-02 01:00", 1, region) for region in [REGION, "a", "b"]],
        *[(f"2024-03-0{day} 05:00", 2, region) for day in (1, 2) for region in [REGION, "a"]],
    ]:
        add(db, at, tenant=tenant, region=region)
    create_rollup(db, levels="{1 hour,1 day}", max_groups=2)
    db.run(EXPIRE)
    return db


def test_a_total_without_labels_is_made_again_of_finer_buckets_or_else_listed(runaway):
    for _ in range(2):
        assert erase(runaway, "region", REGION) == (2, False)
    assert set(listed(runaway)) == {("visits", "1 day", "03-02 00"), ("visits", "1 hour", "03-02 01")}
    groups = "SELECT tenant, region, events FROM visits_1_day WHERE bucket = '2024-03-01'"
    assert_same(runaway, groups, "VALUES (1, 'a', 1), (1, 'b', 1), (2, 'a', 1)")
    assert erase(runaway, "region", REGION, ", true") == (0, True)
    assert runaway.value("SELECT sum(events) FROM visits_between('2024-03-02 02:00', '2024-03-03')") == 1
    runaway.fails("55000", "SELECT sum(events) FROM visits_between('2024-03-02', '2024-03-03')")


def test_a_tenant_takes_its_own_totals_along(runaway):
    assert erase(runaway, "tenant", 1) == (0, True)
    runaway.run("DELETE FROM truth WHERE tenant = 1")
    check(runaway, truth="truth", units=["hour", "day"])
    assert runaway.rows("TABLE sketch.overflows") == []


def test_grants_lose_the_value_and_never_widen(events):
    create_rollup(events)
    own, shared = new_role(events, "own"), new_role(events, "shared")
    for reader, choices in [(own, TENANT), (shared, [1, TENANT])]:
        events.run("SELECT sketch.grant_reader('visits', %s, %s)", [name_of(reader), f'{{"tenant": {choices}}}'])
    assert erase(events, "tenant", TENANT) == (0, True) and traces(events, TENANT) == []
    assert events.column("SELECT filter FROM sketch.readers") == [{"tenant": []}, {"tenant": 1}]
    assert own.value("SELECT sketch.count_distinct('visits', 'user_id')") == 0
    assert own.rows("TABLE visits_1_day") == []
    assert shared.column("SELECT DISTINCT tenant FROM visits_1_day") == [1]


def test_a_mismatch_goes_with_its_tenant_and_that_of_another_stays(events):
    create_rollup(events)
    refresh(events)
    events.run(f"UPDATE {HOURS} SET m2 = 0.5 WHERE bucket = '2024-03-01' AND d1 = 0")
    flip_a_bit(events, HOURS, "m1", f"d1 = {TENANT} AND bucket = '2024-03-01 02:00'")
    events.run("SELECT sketch.reconcile('visits', NULL);" + EXPIRE)
    assert erase(events, "tenant", TENANT) == (0, True)
    assert problems(events) == [("1 hour", "03-01 00", "different total")] and not is_healthy(events)


def test_rows_that_were_reloaded_go_too(events):
    create_rollup(events)
    events.run(EXPIRE)
    events.run(f"""
        WITH gone AS (DELETE FROM events WHERE tenant = {TENANT} AND at < '2024-03-06' RETURNING *)
        INSERT INTO events TABLE gone
    """)
    assert erase(events, "tenant", TENANT) == (0, True) and traces(events, TENANT) == []
    events.run(f"DELETE FROM truth WHERE tenant = {TENANT}")
    check(events, truth="truth", units=["day"])


@pytest.mark.parametrize("action", ["CASCADE", "SET NULL"])
def test_a_foreign_key_takes_the_erasure_to_the_groups_of_another_table(db, action):
    db.run(f"""
        CREATE EXTENSION citext;
        CREATE TABLE tenants (id citext PRIMARY KEY, at date);
        CREATE TABLE orders (at date, shop citext REFERENCES tenants ON DELETE {action}, u int);
        INSERT INTO tenants VALUES ('{REGION}', '2024-03-01'), ('b', '2024-03-01');
        INSERT INTO orders SELECT date '2024-01-01' + n, upper(id), n FROM tenants, generate_series(0, 9) n;
        SELECT sketch.create_rollup('visits', 'tenants', 'at', '{{id}}');
        SELECT sketch.create_rollup('sold', 'orders', 'at', '{{u}}', '{{shop}}', levels => '{{1 day,1 month}}');
        SELECT sketch.expire('sold', '2024-01-06')
    """)
    assert erase(db, "id", REGION) == (0, True) and traces(db, REGION.upper()) == []
    exact = "SELECT shop, count(*) FROM orders WHERE shop IS NOT NULL OR at >= '2024-01-06' GROUP BY 1"
    for level in ["day", "month"]:
        assert_same(db, f"SELECT shop, sum(events) FROM sold_1_{level} GROUP BY 1", exact)


def test_a_row_that_moved_across_the_horizon_leaves_no_group_behind(db):
    db.run(f"""
        CREATE TABLE days (at date PRIMARY KEY); INSERT INTO days VALUES ('2024-01-01');
        CREATE TABLE events (at date REFERENCES days ON UPDATE CASCADE, tenant int, u int);
        INSERT INTO events VALUES ('2024-01-01', {TENANT}, 1), ('2024-01-01', 1, 2);
        SELECT sketch.create_rollup('visits', 'events', 'at', '{{u}}', '{{tenant}}');
        SELECT sketch.expire('visits', '2024-02-01')
    """)
    db.run("UPDATE days SET at = '2024-03-01'")
    assert erase(db, "tenant", TENANT) == (0, True) and traces(db, TENANT) == []
    assert db.value("SELECT sum(events) FROM visits_1_day") == 1
