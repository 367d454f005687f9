"""A Citus coordinator with two workers. A plain copy of each table says what one server would answer."""

import re
import subprocess
from pathlib import Path

import psycopg
import pytest

from rollup_support import add, assert_same, check, create_events, create_rollup, fill, ready, refresh

ON_WORKERS = "SET citus.coordinator_aggregation_strategy = disabled"


@pytest.fixture(scope="module")
def nodes(installation):
    libraries = Path(subprocess.check_output([installation.pg_config, "--pkglibdir"], text=True).strip())
    if not (libraries / "citus.so").exists():
        pytest.skip(f"Citus is not installed in {libraries}, so nothing was checked on it")
    clusters = [installation.initdb() for _ in range(3)]
    for cluster in clusters:
        citus = {"local_hostname": cluster.socket, "enable_statistics_collection": "off", "shard_count": 4}
        cluster.configure(shared_preload_libraries="citus", **{f"citus.{name}": value for name, value in citus.items()})
        cluster.start()
        cluster.connect().run("CREATE EXTENSION citus")
    coordinator, *workers = (cluster.connect() for cluster in clusters)
    coordinator.run("SELECT citus_set_coordinator_host(%s, 5432)", [str(clusters[0].socket)])
    # One worker gets the extension as it is created, and the other as it joins.
    coordinator.run("SELECT citus_add_node(%s, 5432)", [str(clusters[1].socket)])
    coordinator.run("CREATE EXTENSION pg_sketch")
    coordinator.run("SELECT citus_add_node(%s, 5432)", [str(clusters[2].socket)])
    coordinator.run("""
        CREATE TABLE plain_hits AS
            SELECT n % 16 AS tenant, n % 5 AS day, n::bigint * 7919 % 30011 AS user_id, 'page' || n % 97 % 13 AS page
            FROM generate_series(1, 60000) n;
        CREATE TABLE plain_daily AS
            SELECT tenant, day, hll_add_agg(user_id) AS users, bloom_add_agg(user_id, 1e5) AS seen,
                   topk_add_agg(page) AS pages
            FROM plain_hits GROUP BY 1, 2
    """)
    for table in ("hits", "daily"):
        coordinator.run(f"CREATE TABLE {table} AS TABLE plain_{table}")
        distribute(coordinator, table, "tenant")
    yield coordinator, workers
    for cluster in clusters:
        cluster.remove()


@pytest.fixture
def db(nodes):
    """A new session on the coordinator, in a schema of its own."""
    session = nodes[0].connect()
    schema = f"s{session.connection.info.backend_pid}"
    session.run(f"CREATE SCHEMA {schema}; SET search_path = {schema}, public")
    yield session
    session.run("SELECT sketch.drop_rollup('visits', if_exists => true)")
    session.close()


def distribute(db, table, column):
    db.run("SELECT create_distributed_table(%s, %s)", [table, column])
    db.run("SELECT truncate_local_data_after_distributing_table(%s)", [table])


def assert_as_one_server(db, query):
    ours, plain = (db.rows(query.format(hits=f"{kind}hits", daily=f"{kind}daily")) for kind in ("", "plain_"))
    assert sorted(ours) == sorted(plain) != []


def sent_to_workers(db, query):
    plan = db.plan(query.format(hits="hits", daily="daily"), "VERBOSE, COSTS OFF")
    return next(line for line in plan.splitlines() if "Query: " in line)


def test_the_workers_get_the_extension(nodes):
    for worker in nodes[1]:
        assert worker.value("SELECT count(*) FROM pg_extension WHERE extname = 'pg_sketch'") == 1


@pytest.mark.parametrize("binary", ["on", "off"])
@pytest.mark.parametrize(
    "query",
    [
        "SELECT hll_add_agg(user_id) FROM {hits}",
        "SELECT day, hll_add_agg(user_id, 11) FROM {hits} GROUP BY day",
        "SELECT hll_estimate(hll_add_agg(page)) FROM {hits}",
        "SELECT hll_add_agg((user_id, page)) FROM {hits}",
        "SELECT hll_add_agg(sketch_keyed(user_id, 'a key of ample length')) FROM {hits}",
        "SELECT hll_add_agg(hll_hash_bigint(user_id)) FROM {hits}",
        "SELECT hll_add_agg(user_id, 12) FILTER (WHERE tenant = 3) FROM {hits}",
        "SELECT hll_add_agg(user_id) FROM {hits} WHERE day < 0",
        "SELECT hll_union_agg(users) FROM {daily}",
        "SELECT day, hll_estimate(hll_union_agg(users)) FROM {daily} GROUP BY day ORDER BY 2 DESC, 1 LIMIT 2",
        "SELECT day FROM {daily} GROUP BY day HAVING hll_estimate(hll_union_agg(users)) > 10000",
    ],
)
def test_two_aggregates_run_on_the_workers(db, query, binary):
    db.run(f"{ON_WORKERS}; SET citus.enable_binary_protocol = {binary}")
    assert ("hll_add_agg(" if "hits" in query else "hll_union_agg(") in sent_to_workers(db, query)
    assert_as_one_server(db, query)


@pytest.mark.parametrize(
    ("table", "aggregate"),
    [
        ("hits", "approx_count_distinct(user_id)"),
        ("hits", "bloom_add_agg(user_id, 1e5)"),
        ("hits", "topk_add_agg(page)"),
        ("daily", "hll_merge_agg(users)"),
        ("daily", "hll_estimate_agg(users)"),
        ("daily", "bloom_merge_agg(seen)"),
        ("daily", "bloom_estimate_agg(seen)"),
        ("daily", "topk_merge_agg(pages)"),
    ],
)
def test_the_others_are_right_and_stay_on_the_workers_when_grouped_by_the_distribution_column(db, table, aggregate):
    assert_as_one_server(db, f"SELECT {aggregate} FROM {{{table}}}")
    assert_as_one_server(db, f"SELECT day, {aggregate} FROM {{{table}}} GROUP BY day")
    db.run(ON_WORKERS)
    by_tenant = f"SELECT tenant, {aggregate} FROM {{{table}}} GROUP BY tenant"
    assert aggregate.partition("(")[0] in sent_to_workers(db, by_tenant)
    assert_as_one_server(db, by_tenant)


@pytest.mark.parametrize(("kind", "arguments"), [("bloom", "user_id, 1e5"), ("topk", "page")])
def test_two_steps_send_one_sketch_for_each_tenant(db, kind, arguments):
    parts = f"SELECT {kind}_add_agg({arguments}) AS part FROM {{hits}} GROUP BY tenant"
    query = f"WITH parts AS MATERIALIZED ({parts}) SELECT {kind}_merge_agg(part) FROM parts"
    db.run(ON_WORKERS)
    assert f"{kind}_add_agg(" in sent_to_workers(db, query)
    assert_as_one_server(db, query)


def test_a_table_of_sketches_is_filled_on_the_workers(db):
    db.run("CREATE TABLE kept (tenant int, day int, users hll, PRIMARY KEY (tenant, day))")
    distribute(db, "kept", "tenant")
    upsert = """
        INSERT INTO kept SELECT tenant, day, hll_add_agg(user_id) FROM hits WHERE user_id % 3 <> {} GROUP BY 1, 2
        ON CONFLICT (tenant, day) DO UPDATE SET users = kept.users || excluded.users
    """
    assert "INSERT INTO" in sent_to_workers(db, upsert.format(0))
    for left_out in (0, 1):
        db.run(upsert.format(left_out))
    assert sorted(db.rows("TABLE kept")) == sorted(db.rows("SELECT tenant, day, users FROM plain_daily"))


MOVES = [
    "create_distributed_table('{table}', '{column}')",
    "create_reference_table('{table}')",
    "citus_add_local_table_to_metadata('{table}')",
]


@pytest.mark.parametrize("move", MOVES)
@pytest.mark.parametrize("index_first", [True, False])
def test_look_ups_in_a_citus_table_are_exact(db, move, index_first):
    index = "CREATE INDEX users_taken ON users USING bloom_filter (username)"
    db.run("CREATE TABLE users (username text PRIMARY KEY); INSERT INTO users VALUES ('john')")
    if index_first:
        db.run(index)
    assert not db.value("SELECT username_exists('mary')")
    db.run(f"SELECT {move.format(table='users', column='username')}")
    if not index_first:
        db.run(index)
    db.run("INSERT INTO users VALUES ('mary')")
    for name, is_taken in [("john", True), ("mary", True), ("free", False)] * 3:
        assert db.row("SELECT username_exists(%s), key_exists(%s, 'users_taken')", [name] * 2) == (is_taken,) * 2


@pytest.mark.parametrize("move", MOVES[:2])
def test_a_look_up_that_is_sent_to_the_workers_is_refused(db, move):
    db.run("CREATE TABLE pages (name text); CREATE INDEX pages_taken ON pages USING bloom_filter (name)")
    db.run(f"SELECT {move.format(table='pages', column='name')}")
    db.run("INSERT INTO pages VALUES ('page1'), ('page2')")
    index = db.value("SELECT current_schema || '.pages_taken'")
    db.fails("XX000", f"SELECT count(*) FROM hits WHERE key_exists(page, '{index}')", says="query on a shard")


@pytest.mark.parametrize("move", MOVES)
def test_a_citus_table_cannot_get_a_rollup(db, move):
    create_events(db)
    db.run(f"SELECT {move.format(table='events', column='tenant')}")
    db.run("SET citus.enable_unsafe_triggers = on")
    with pytest.raises(psycopg.errors.FeatureNotSupported, match="Citus table .* cannot be the source"):
        create_rollup(db)


@pytest.mark.parametrize("partitioned", [False, True])
def test_a_rollup_works_on_the_coordinator_and_keeps_its_source_there(db, partitioned):
    ready(db, partitioned)
    db.run("CREATE TABLE tenants (id int PRIMARY KEY); INSERT INTO tenants VALUES (0), (1), (2)")
    db.run("SELECT create_reference_table('tenants')")
    db.run("SET citus.enable_unsafe_triggers = on")
    moves = [f"SELECT {move.format(table='events', column='tenant')}" for move in MOVES]
    for move in [*moves, "ALTER TABLE events ADD FOREIGN KEY (tenant) REFERENCES tenants"]:
        with pytest.raises(psycopg.Error, match="depends on an extension|multi-level"):
            db.run(move)
    add(db, "2024-03-05 12:00+00")
    check(db)


def test_a_rollup_on_the_coordinator_can_be_checked_shared_and_erased(db):
    ready(db)
    assert set(db.column("SELECT verdict FROM sketch.reconcile('visits', 4)")) == {"ok"}
    assert db.rows("SELECT * FROM sketch.scrub_rollup('visits')") == []
    db.run("CREATE ROLE analyst; SELECT sketch.grant_reader('visits', 'analyst')")
    db.run("SELECT sketch.erase('visits', 'user_id', 7)")
    check(db)
    db.run("SET ROLE analyst")
    assert db.value("SELECT sketch.count_distinct('visits', 'user_id')") == 399
    db.run("RESET ROLE")


def test_scrub_refuses_a_distributed_table_and_its_hint_finds_damage_in_a_shard(db):
    db.run("CREATE TABLE kept AS SELECT tenant, users FROM plain_daily WHERE day = 0")
    distribute(db, "kept", "tenant")
    db.run("CREATE FUNCTION unchecked(bytea) RETURNS hll IMMUTABLE STRICT LANGUAGE internal AS 'byteasend'")
    db.run(
        "UPDATE kept SET users = unchecked(set_bit(users::bytea, 999, 1 - get_bit(users::bytea, 999))) WHERE tenant = 3"
    )
    refusal = db.fails("0A000", "SELECT * FROM sketch.scrub('kept')", says="in shards")
    (hinted,) = re.findall(r"run_command_on_placements.*\)", refusal.partition("CONTEXT")[0])
    assert sorted(db.column(f"SELECT result FROM {hinted}")) == ["0", "0", "0", "1"]


def test_a_rollup_keeps_its_own_tables_from_citus(db):
    create_events(db)
    db.run("SET citus.use_citus_managed_tables = on")
    create_rollup(db)
    fill(db)
    refresh(db)
    add(db, "2024-03-05 12:00+00")
    check(db)


def test_ddl_on_distributed_tables_passes_the_event_triggers(db):
    create_events(db, "PARTITION BY RANGE (at)")
    db.run("ALTER TABLE events ALTER note SET DEFAULT 'web'")
    distribute(db, "events", "note")
    db.run("SELECT create_time_partitions('events', '1 month', '2024-05-01', '2024-03-01')")
    fill(db)
    db.run("ALTER TABLE events ALTER user_id TYPE numeric")
    db.run("CALL drop_old_time_partitions('events', '2024-04-01')")
    assert_same(
        db, "SELECT hll_estimate(hll_add_agg(user_id)) FROM events", "SELECT count(DISTINCT user_id) FROM events"
    )
    db.run("DROP TABLE events")


def test_a_worker_that_is_down_is_an_error(nodes, db):
    cluster = nodes[1][1].cluster
    cluster.stop()
    with pytest.raises(psycopg.OperationalError, match="connection"):
        db.run("SELECT hll_union_agg(users) FROM daily")
    cluster.start()
