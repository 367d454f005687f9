"""Two shards that each keep a rollup, and a coordinator that merges them through postgres_fdw."""

import psycopg
import pytest

from rollup_support import COLUMNS, assert_same, create_events, create_rollup, refresh

SHARDS = ("east", "west")
# Each shard has 30,000 users, 10,000 of whom are on the other too.
EVENTS = """
    SELECT timestamptz '2024-03-01 00:00+00' + n * interval '5 seconds', n % 2, (ARRAY['eu', 'us', NULL])[n % 3 + 1],
           n * 7919 % 30000 + {first_user}, n % 10 * 1.25, NULL
    FROM generate_series(0, 59999) n
"""
TOTAL = "SELECT hll_estimate_agg(user_id) FROM visits"


@pytest.fixture(scope="module")
def servers(installation):
    """The coordinator also holds every raw row, in `events`, to say what one server would answer."""
    clusters = [installation.cluster() for _ in range(3)]
    coordinator, *shards = (cluster.database() for cluster in clusters)
    coordinator.run(f"""
        CREATE EXTENSION postgres_fdw;
        CREATE TABLE events ({COLUMNS});
        CREATE TABLE visits (bucket timestamptz, tenant int, region text, user_id hll, amount numeric, events bigint)
    """)
    for name, shard, first_user in zip(SHARDS, shards, (0, 20_000), strict=True):
        create_events(shard)
        for db in (shard, coordinator):
            db.run(f"INSERT INTO events {EVENTS.format(first_user=first_user)}")
        create_rollup(shard, levels="{1 hour,1 day}")
        refresh(shard)
        shard.run("CREATE ROLE merger LOGIN; SELECT sketch.grant_reader('visits', 'merger', sketches => true)")
        coordinator.run(f"""
            CREATE SERVER {name} FOREIGN DATA WRAPPER postgres_fdw OPTIONS (
                host '{shard.cluster.socket}', port '5432', dbname '{shard.name}', extensions 'pg_sketch',
                async_capable 'true');
            CREATE USER MAPPING FOR CURRENT_USER SERVER {name} OPTIONS (user 'merger');
            CREATE FOREIGN TABLE visits_{name} () INHERITS (visits)
                SERVER {name} OPTIONS (table_name 'visits_1_day_sketches')
        """)
    yield coordinator, shards
    for cluster in clusters:
        cluster.remove()


def assert_as_one_server(coordinator):
    for keys in ["bucket, tenant, region", "tenant", "()"]:
        assert_same(
            coordinator,
            f"SELECT hll_merge_agg(user_id)::bytea, sum(amount), sum(events) FROM visits GROUP BY {keys}",
            "SELECT hll_add_agg(user_id)::bytea, sum(amount), count(*)"
            f" FROM events, date_trunc('day', at) bucket GROUP BY {keys}",
        )


def test_merged_shards_have_the_bytes_of_one_server(servers):
    coordinator, shards = servers
    assert_as_one_server(coordinator)
    exact = coordinator.value("SELECT count(DISTINCT user_id) FROM events")
    assert exact == 50_000
    assert coordinator.value(TOTAL) == pytest.approx(exact, rel=0.025)
    added_up = sum(shard.value("SELECT sketch.count_distinct('visits', 'user_id')") for shard in shards)
    assert added_up == pytest.approx(60_000, rel=0.025)


def test_rows_that_a_shard_has_not_refreshed_count(servers):
    coordinator, shards = servers
    for db in (coordinator, shards[0]):
        db.run("INSERT INTO events VALUES ('2024-03-02 12:00+00', 9, 'eu', 1, 1), ('2024-04-01', 9, 'eu', 2, 1)")
    assert coordinator.value(f"{TOTAL} WHERE tenant = 9") == 2
    assert_as_one_server(coordinator)


def test_conditions_run_on_the_shards(servers):
    coordinator, _ = servers
    plan = coordinator.plan(f"{TOTAL} WHERE tenant = 1 AND bucket >= '2024-03-02'", "VERBOSE, COSTS OFF")
    remote = [line for line in plan.splitlines() if "Remote SQL" in line]
    assert len(remote) == plan.count("Async Foreign Scan") == 2
    assert all("SELECT user_id FROM" in line and "tenant = 1" in line and "bucket >=" in line for line in remote)


def test_a_shard_can_merge_before_it_sends(servers):
    coordinator, _ = servers
    parts = " UNION ALL ".join(f"SELECT hll_merge_agg(user_id) FROM visits_{name}" for name in SHARDS)
    query = f"SELECT hll_estimate_agg(users) FROM ({parts}) shards(users)"
    assert coordinator.plan(query, "VERBOSE").count("Remote SQL: SELECT public.hll_merge_agg(user_id)") == 2
    assert coordinator.value(query) == coordinator.value("SELECT approx_count_distinct(user_id) FROM events")


def test_shards_that_disagree_on_the_type_of_an_id_are_an_error(servers):
    coordinator, shards = servers
    shards[0].run("CREATE VIEW as_text AS SELECT hll_add_agg(user_id::text) AS user_id FROM events")
    shards[0].run("GRANT SELECT ON as_text TO merger")
    coordinator.run(f"CREATE FOREIGN TABLE as_text (user_id hll) SERVER {SHARDS[0]}")
    both = f"TABLE as_text UNION ALL SELECT user_id FROM visits_{SHARDS[1]}"
    coordinator.fails("22000", f"SELECT hll_estimate_agg(user_id) FROM ({both}) shards", says="text")


def test_keyed_shards_merge_only_under_one_key(servers):
    coordinator, shards = servers
    coordinator.run("CREATE TABLE keyed (user_id hll)")
    for name, shard in zip(SHARDS, shards, strict=True):
        create_rollup(shard, name="keyed", levels="{1 day}", keyed=True)
        shard.run("SELECT sketch.grant_reader('keyed', 'merger', sketches => true)")
        coordinator.run(f"""
            CREATE FOREIGN TABLE keyed_{name} () INHERITS (keyed)
                SERVER {name} OPTIONS (table_name 'keyed_1_day_sketches')
        """)
    merged = "SELECT hll_merge_agg(user_id)::bytea FROM keyed"
    coordinator.fails("22000", merged, says="same key")
    key = "one key for every shard"
    for shard in shards:
        shard.run("SELECT sketch.rotate_key('keyed', new_key => %s)", [key])
    one_server = coordinator.value("SELECT hll_add_agg(sketch_keyed(user_id, %s))::bytea FROM events", [key])
    assert coordinator.value(merged) == one_server


@pytest.mark.parametrize("down", [0, 1])
def test_a_shard_that_is_down_is_an_error(servers, down):
    coordinator, shards = servers
    before = coordinator.value(TOTAL)
    cluster = shards[down].cluster
    cluster.kill()
    # One session has a connection to the shard already, and the other has none.
    for session in (coordinator, coordinator.connect()):
        with pytest.raises(psycopg.OperationalError, match=f'could not connect to server "{SHARDS[down]}"'):
            session.value(TOTAL)
    cluster.start()
    shards[down] = cluster.connect(shards[down].name)
    assert coordinator.value(TOTAL) == before
