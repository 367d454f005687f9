"""Plain tables that hold what a rollup's views should, and a way to ask both the same."""

from collections import Counter
from contextlib import contextmanager

from checks_support import name_of, new_role

MEASURES = "sum(amount) AS amount, count(*) AS events"


@contextmanager
def shared_database(cluster):
    """As the fixture `db`, for fixtures that outlive a test."""
    db = cluster.database("TEMPLATE with_pg_sketch", extension=False)
    yield db
    db.close()


def new_reader(db, name, grant):
    reader = new_role(db, name)
    db.run(f"SELECT sketch.grant_reader('visits', '{name_of(reader)}', sketches => true, {grant})")
    return reader


def create_exact(db, schema="exact", rows="events", zone="UTC", visible="true", min_group_size=0):
    """Works out the hourly and daily views and the _between function of `visits` from a copy of the rows."""
    watermark = db.value("SELECT coalesce(watermark, '-infinity')::text FROM sketch.rollups")
    large = f"HAVING count(DISTINCT user_id) >= {min_group_size}"
    db.run(f"""
        CREATE SCHEMA {schema};
        CREATE TABLE {schema}.copy AS SELECT * FROM {rows} WHERE {visible};
        CREATE FUNCTION {schema}.visits_between(starts timestamptz, ends timestamptz)
        RETURNS TABLE (tenant int, region text, user_id hll, amount numeric, events bigint) STABLE LANGUAGE sql AS $$
            SELECT tenant, region, hll_add_agg(user_id, 14), {MEASURES} FROM {schema}.copy
            WHERE at >= starts AND at < ends GROUP BY 1, 2 {large} $$
    """)
    for unit in ["hour", "day"]:
        for suffix, users in [("", "count(DISTINCT user_id) AS distinct_"), ("_sketches", "hll_add_agg(user_id, 14) ")]:
            db.run(f"""
                CREATE TABLE {schema}.visits_1_{unit}{suffix} AS
                SELECT bucket, tenant, region, {users}user_id, {MEASURES},
                       bucket < date_trunc('{unit}', timestamptz '{watermark}', '{zone}') AS is_final
                FROM {schema}.copy, date_trunc('{unit}', at, '{zone}') bucket GROUP BY 1, 2, 3 {large}
            """)
    db.run(f"GRANT USAGE ON SCHEMA {schema} TO PUBLIC; GRANT SELECT ON ALL TABLES IN SCHEMA {schema} TO PUBLIC")


def on_exact(sql, schema="exact"):
    return sql.replace("visits_", f"{schema}.visits_")


def assert_same_rows(ours, exact, question):
    surplus, missing = Counter(ours) - Counter(exact), Counter(exact) - Counter(ours)
    assert not surplus and not missing, f"{question}\nsurplus {list(surplus)[:3]}\nmissing {list(missing)[:3]}"


def check_query(session, sql):
    """Unlike a comparison in SQL, this leaves the query as the planner would get it from a user."""
    exact = session.rows(on_exact(sql))
    assert exact, f"nothing to compare: {sql}"
    assert_same_rows(session.rows(sql), exact, sql)
