"""Views and calls as BI tools use them, beside the cheapest way to ask the same, at two numbers of tenants."""

import time
from dataclasses import dataclass
from datetime import date, timedelta
from functools import partial

from harness import Database

from ..report import Bench
from .rollups import PEER_SKETCH, START, once

DAYS = 90
LAST_HOUR = "timestamptz '2024-03-30 23:00+00'"
# No stored total can answer this, so it reads every row that passes the filter.
SUMMARY = "count(*), sum(events), sum(distinct_user_id)"
# The session's time zone is UTC, so all of these mean the last two days.
SPELLINGS = {
    "a date": "bucket >= date '2024-03-29' AND bucket < date '2024-03-31'",
    "bucket::date": "bucket::date BETWEEN '2024-03-29' AND '2024-03-30'",
    "AT TIME ZONE": "bucket AT TIME ZONE 'Asia/Tokyo' >= '2024-03-29 09:00'"
    " AND bucket AT TIME ZONE 'Asia/Tokyo' < '2024-03-31 09:00'",
    "date_trunc": "date_trunc('day', bucket) IN ('2024-03-29', '2024-03-30')",
}

Question = tuple[Database, str]


@dataclass
class Events:
    """A source and its rollup, both called `name`."""

    name: str
    tenants: int
    first_build: float = 0

    @property
    def middling(self) -> int:
        return self.tenants // 2

    def says(self, work: str) -> str:
        return f"{self.tenants:,} tenants: {work}"

    def count_distinct(self, days: tuple[int, int], tenant: int | None = None) -> str:
        filter = "NULL" if tenant is None else f"""'{{"tenant": {tenant}}}'"""
        return f"SELECT sketch.count_distinct('{self.name}', 'user_id', {day(days[0])}, {day(days[1])}, {filter})"

    def merge_view(self, days: tuple[int, int], tenant: int | None = None) -> str:
        condition = within(days) if tenant is None else f"{within(days)} AND tenant = {tenant}"
        return f"SELECT hll_estimate_agg(user_id) FROM {self.name}_1_day_sketches WHERE {condition}"


def run(bench: Bench) -> None:
    few, many = Events("few", 500), Events("many", 100_000)
    bench.db.run("SET plan_cache_mode = force_generic_plan")
    for events in (few, many):
        build(bench, events)
    all_tenants(bench, few, many)
    for events in (few, many):
        one_tenant(bench, events)
        confined(bench, events)
        time_filters(bench, events, "")
        last_minutes = f"SELECT * FROM {events.name} WHERE at >= {LAST_HOUR} + '50 minutes'"
        bench.db.run(f"INSERT INTO {events.name} {last_minutes}")
        time_filters(bench, events, ", with a bucket pending")
        bench.db.run(f"CALL sketch.refresh('{events.name}')")
        many_notes(bench, events)
        another_tenant_leaves(bench, events)
        writers(bench, events)


def day(number: int) -> str:
    return f"timestamptz '{date(2024, 1, 1) + timedelta(number)} 00:00+00'"


def within(days: tuple[int, int], column: str = "bucket") -> str:
    return f"{column} >= {day(days[0])} AND {column} < {day(days[1])}"


def race(bench: Bench, *questions: str | Question) -> list[float]:
    """The best time of each, once they have given the same answer. Quick ones get more runs."""
    asked = [(bench.db, question) if isinstance(question, str) else question for question in questions]
    start = time.perf_counter()
    answers = [session.rows(sql) for session, sql in asked]
    runs = max(2, min(200, round(1 / (time.perf_counter() - start))))
    assert all(answer == answers[0] for answer in answers), (questions, answers)
    return bench.time(*(partial(session.run, sql) for session, sql in asked), runs=runs)


def create_rollup(bench: Bench, table: str) -> None:
    bench.db.run(f"""
        SELECT sketch.create_rollup('{table}', '{table}', 'at', '{{user_id}}', '{{tenant,region}}', '{{amount}}',
                                    levels => '{{1 hour,1 day}}')
    """)


def build(bench: Bench, events: Events) -> None:
    """Only the tenants differ between the two sources. The first eighth of them has half of the events."""
    name, rows = events.name, bench.scaled(10_000_000)
    bench.db.run(f"""
        CREATE TABLE {name} AS
            SELECT {START} + n * interval '{DAYS * 86400 / rows} seconds' AS at,
                   floor({events.tenants} * ((hashint8(n) & 2147483647) / 2 ^ 31) ^ 3)::int AS tenant,
                   (ARRAY['eu', 'us', 'asia', 'africa'])[(hashint8extended(n, 2) & 3) + 1] AS region,
                   hashint8(abs(hashint8extended(n, 1) % {max(1, rows * 19 // 100)}))::bigint & 2147483647 AS user_id,
                   (n % 100)::numeric AS amount
            FROM (SELECT generate_series(0::bigint, {rows - 1})) stream(n);
        CREATE INDEX ON {name} (at);
        CREATE TABLE {name}_tenants (id int PRIMARY KEY, name text UNIQUE);
        INSERT INTO {name}_tenants SELECT n, 'tenant ' || n FROM generate_series(0, {events.tenants - 1}) n
    """)
    bench.db.run(f"VACUUM (FREEZE, ANALYZE) {name}, {name}_tenants")
    create_rollup(bench, name)
    events.first_build = once(bench, f"CALL sketch.refresh('{name}')")
    bench.row(events.says("first build"), events.first_build, "ms")
    bench.db.run("VACUUM ANALYZE")


def all_tenants(bench: Bench, few: Events, many: Events) -> None:
    days = (2, 39)
    ways = {"sketch.count_distinct": Events.count_distinct, "a view": Events.merge_view}
    times = race(bench, *(way(events, days) for events in (few, many) for way in ways.values()))
    for events, ours in [(few, times[:2]), (many, times[2:])]:
        # The peer's aggregate takes 128 kB for each group that is open.
        bench.db.run("SET enable_hashagg = off")
        groups = f"FROM {events.name} WHERE {within(days, 'at')} GROUP BY 1, 2, 3"
        bench.table("peer_day", f"SELECT date_trunc('day', at), tenant, region, {PEER_SKETCH} AS users {groups}")
        bench.db.run("RESET enable_hashagg")
        peer = "SELECT peer.hll_cardinality(peer.hll_union_agg(users)) FROM peer_day"
        assert abs(bench.db.value(peer) / bench.db.value(events.count_distinct(days)) - 1) < 0.05
        (peer_ms,) = race(bench, peer)
        bench.db.run("DROP TABLE peer_day")
        for way, ms in zip(ways, ours, strict=True):
            work = events.says(f"37 days of all tenants, by {way}")
            bench.faster(work, ms, peer_ms, "the same groups in postgresql-hll", 20)
    for way, few_ms, many_ms in zip(ways, times[:2], times[2:], strict=True):
        work = many.says(f"the same question at any number of tenants, by {way}")
        bench.within(work, many_ms, few_ms, f"with {few.tenants} tenants", 1.2)


def one_tenant(bench: Bench, events: Events) -> None:
    def as_first_query(sql: str) -> float:
        session = bench.db.connect()
        (ms,) = bench.time(partial(session.run, sql), runs=1)
        session.close()
        return ms

    days = (30, 60)
    ways = {
        "sketch.count_distinct": events.count_distinct(days, events.middling),
        "a view": events.merge_view(days, events.middling),
    }
    for (way, sql), ms in zip(ways.items(), race(bench, *ways.values()), strict=True):
        bench.at_most(events.says(f"one tenant's 30 days, by {way}"), ms, 0.275, "ms")
        first = min(as_first_query(sql) for _ in range(10))
        bench.at_most(events.says(f"the same as a connection's first query, by {way}"), first, 5, "ms")


def confined(bench: Bench, events: Events) -> None:
    """The owner asks for the rows that the grant leaves to the reader."""
    own, filter = f"tenant = {events.middling}", f'{{"tenant": {events.middling}}}'
    grants = {
        "a reader confined to a tenant": (filter, None, own),
        "a confined reader with a minimum group size": (filter, 2, f"{own} AND distinct_user_id >= 2"),
        "a reader with only a minimum group size": (None, 2, "distinct_user_id >= 2"),
    }
    role = f"reader_of_{events.name}"
    bench.db.run(f"CREATE ROLE {role} LOGIN")
    reader = bench.db.connect(role)
    for who, (granted, size, visible) in grants.items():
        bench.db.run("SELECT sketch.grant_reader(%s, %s, %s, min_group_size => %s)", [events.name, role, granted, size])
        sql = f"SELECT {SUMMARY} FROM {events.name}_1_hour WHERE {within((DAYS - 2, DAYS))}"
        ours, owners = race(bench, (reader, sql), f"{sql} AND {visible}")
        bench.within(events.says(f"two days of hours, for {who}"), ours, owners, "the owner", 2)
    reader.close()


def time_filters(bench: Bench, events: Events, state: str) -> None:
    view, plain = f"{events.name}_1_hour", within((DAYS - 2, DAYS))
    for whose, tenant in [("all tenants", ""), ("one tenant", f"tenant = {events.middling} AND")]:
        select = f"SELECT {SUMMARY} FROM {view} WHERE {tenant}"
        bench.db.run(f"PREPARE two_days(timestamptz, timestamptz) AS {select} bucket >= $1 AND bucket < $2")
        queries = {spelling: f"{select} {condition}" for spelling, condition in SPELLINGS.items()}
        queries["a parameter"] = f"EXECUTE two_days({day(DAYS - 2)}, {day(DAYS)})"
        floor, *times = race(bench, f"{select} {plain}", *queries.values())
        for spelling, ms in zip(queries, times, strict=True):
            work = events.says(f"two days of hours of {whose}, by {spelling}{state}")
            bench.within(work, ms, floor, "a timestamptz bound", 1.5)
        bench.db.run("DEALLOCATE two_days")

    # Both sides pay for the join. Only the floor tells the view in so many words which rows it wants.
    join = f"SELECT {SUMMARY} FROM {view} JOIN {events.name}_tenants t ON t.id = tenant WHERE"
    by_name = f"t.name = 'tenant {events.middling}' AND {plain}"
    for whose, condition, direct, beside in [
        ("all tenants", SPELLINGS["a date"], plain, "a timestamptz bound"),
        ("one tenant", by_name, f"{by_name} AND tenant = {events.middling}", "the tenant's id given too"),
    ]:
        ms, floor = race(bench, f"{join} {condition}", f"{join} {direct}")
        work = events.says(f"two days of hours of {whose}, by a join to a table of tenants{state}")
        bench.within(work, ms, floor, beside, 1.5)

    newest = {
        "ORDER BY and LIMIT": f"SELECT bucket FROM {view} {{}} ORDER BY bucket DESC LIMIT 1",
        "max(bucket)": f"SELECT max(bucket) FROM {view} {{}}",
    }
    for way, sql in newest.items():
        ms, floor = race(bench, sql.format(""), sql.format(f"WHERE bucket = {LAST_HOUR}"))
        bench.within(events.says(f"the newest bucket, by {way}{state}"), ms, floor, "asking for that bucket", 2)


def many_notes(bench: Bench, events: Events) -> None:
    """Copies one writer's note, as if each of a million transactions had left it."""
    rollup = bench.db.value("SELECT id FROM sketch_internal.rollup WHERE name = %s", [events.name])
    bench.db.run(f"INSERT INTO {events.name} VALUES ({LAST_HOUR}, {events.middling}, 'eu', 1, 1)")
    notes = bench.db.value(f"SELECT tableoid::regclass::text FROM sketch_store.rollup_{rollup}_notes")
    reads = {
        f"{whose}, in a range that {does}": (events.count_distinct(days, tenant), events.merge_view(days, tenant))
        for whose, tenant in [("all tenants", None), ("their tenant", events.middling), ("another tenant", 1)]
        for does, days in [("holds the bucket", (DAYS - 30, DAYS)), ("does not", (30, 60))]
    }
    answers = [bench.db.value(sql) for sql, _ in reads.values()]
    floors = [race(bench, *ways) for ways in reads.values()]
    count = bench.scaled(1_000_000)
    bench.db.run(f"INSERT INTO {notes} SELECT note.* FROM {notes} note, generate_series(2, {count})")
    assert answers == [bench.db.value(sql) for sql, _ in reads.values()]
    for (read, ways), few in zip(reads.items(), floors, strict=True):
        for way, ms, floor in zip(["sketch.count_distinct", "a view"], race(bench, *ways), few, strict=True):
            work = events.says(f"{count:,} notes in a bucket: {read}, by {way}")
            bench.within(work, ms, floor, "the same rows under one note", 1.2)
    bench.db.run(f"CALL sketch.refresh('{events.name}')")
    bench.db.run(f"VACUUM {notes}")


def another_tenant_leaves(bench: Bench, events: Events) -> None:
    """The tenant that leaves has rows in almost every hour."""
    days = (40, 43)
    ways = {
        "sketch.count_distinct": events.count_distinct(days, events.middling),
        "a view": events.merge_view(days, events.middling),
    }
    answer, clean = bench.db.value(ways["a view"]), race(bench, *ways.values())
    bench.db.run(f"DELETE FROM {events.name} WHERE tenant = 3")
    assert bench.db.value(ways["a view"]) == answer
    for way, ms, floor in zip(ways, race(bench, *ways.values()), clean, strict=True):
        work = events.says(f"one tenant's 3 days after another's rows are deleted, by {way}")
        bench.within(work, ms, floor, "before", 2)
    refresh = once(bench, f"CALL sketch.refresh('{events.name}')")
    bench.within(events.says("the refresh after that"), refresh, events.first_build, "first build", 0.25)
    assert bench.db.value(events.count_distinct((0, DAYS), 3)) == 0


def writers(bench: Bench, events: Events) -> None:
    tables = ["watched", "plain"]
    for table in tables:
        bench.db.run(f"CREATE TABLE {table} (LIKE {events.name} INCLUDING INDEXES)")
    create_rollup(bench, "watched")
    data = bench.cluster.socket / "events.tsv"
    bench.db.run(f"COPY (SELECT * FROM {events.name} WHERE {within((0, 4), 'at')} ORDER BY at) TO '{data}'")
    copies = [f"TRUNCATE {table}; COPY {table} FROM '{data}'" for table in tables]
    updates = [f"UPDATE {table} SET amount = amount + 1" for table in tables]
    times = bench.time(*copies, *updates, runs=3)
    bench.within(events.says("COPY"), times[0], times[1], "with no rollup", 1.3)
    bench.within(events.says("an UPDATE of every tenant"), times[2], times[3], "with no rollup", 1.3)
    bench.db.run("SELECT sketch.drop_rollup('watched'); DROP TABLE watched, plain")
