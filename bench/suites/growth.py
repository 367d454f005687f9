"""Work that could grow with the square of its input, at a size and at ten times that.

Autovacuum is off, so a rollup's own tables have no statistics unless a case takes them.
"""

import json
import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass

from psycopg.errors import QueryCanceled

from harness import Database

from ..report import Bench, number
from .rollups import START

TARGET = 15
MEMORY = "SET work_mem = '16MB'; SET maintenance_work_mem = '64MB'"
REFRESH = "CALL sketch.refresh('visits')"
MINUTES = "levels => '{1 minute,1 hour,1 day}'"


@dataclass
class Step:
    """A statement to time. One that only reads has an `answer`, and is run more than once."""

    name: str
    sql: str
    answer: int | None = None


Case = Callable[[Database, int], Iterator[Step]]


def insert(db: Database, rows: int, at: str, tenant: str = "0", label: str = "0", user_id: str = "n") -> None:
    """The arguments are SQL in `n`, which counts from 0. `at` is in seconds."""
    db.run(f"""
        INSERT INTO events SELECT {START} + ({at}) * interval '1 second', {tenant}, {label}, {user_id}, 1
        FROM generate_series(0, {rows - 1}) n;
        ANALYZE events
    """)


def create_rollup(db: Database, options: str = "dimensions => '{tenant,label}'") -> None:
    db.run(
        f"SELECT sketch.create_rollup('visits', 'events', 'at', '{{user_id}}', sum_columns => '{{amount}}', {options})"
    )


def one_runaway(db: Database, tenants: int) -> Iterator[Step]:
    """Statistics from a quiet past, and then one hour with many tenants, of which one has too many labels."""
    labels = tenants // 2 + 2
    insert(db, tenants, at="-60 * (n + 1)", tenant="n % 100")
    create_rollup(db, f"dimensions => '{{tenant,label}}', max_groups => {labels - 1}")
    db.run(REFRESH)
    db.run("ANALYZE")
    db.run(f"""
        INSERT INTO events SELECT {START}, n, 0, n, 1 FROM generate_series(1, {tenants}) n
        UNION ALL SELECT {START}, 0, n, n, 1 FROM generate_series(1, {labels}) n
    """)
    yield Step("refresh", REFRESH)
    yield Step("_between", f"SELECT count(*) FROM visits_between({START})", tenants + labels)
    yield Step("view", f"SELECT count(*) FROM visits_1_day WHERE bucket = {START}", tenants + labels)


def many_runaways(db: Database, tenants: int) -> Iterator[Step]:
    insert(db, 12 * tenants, at="n / 1000", tenant="n / 12", label="n % 12")
    create_rollup(db, "dimensions => '{tenant,label}', max_groups => 10")
    yield Step("refresh", REFRESH)
    yield Step("_between", "SELECT count(*) FROM visits_between()", 12 * tenants)
    yield Step("view", "SELECT count(*) FROM visits_1_day", 12 * tenants)


def scattered(db: Database, buckets: int) -> Iterator[Step]:
    """User 1 is in every other minute."""
    insert(db, 2 * buckets, at="60 * n", user_id="n % 2")
    create_rollup(db, f"dimensions => '{{tenant}}', {MINUTES}")
    db.run(REFRESH)
    db.run("ANALYZE; UPDATE events SET amount = 2 WHERE user_id = 1")
    yield Step("_between", "SELECT sum(amount) FROM visits_between()", 3 * buckets)
    yield Step("view", "SELECT sum(amount) FROM visits_1_minute", 3 * buckets)
    yield Step("refresh", REFRESH)
    yield Step("erase", "SELECT sketch.erase('visits', 'user_id', 1)")


def closed_minutes(db: Database, buckets: int) -> None:
    insert(db, buckets, at="60 * n", user_id="n % 2")
    create_rollup(db, MINUTES)
    db.run("SELECT sketch.close('visits', now())")


def first_reconciliation(db: Database, buckets: int) -> Iterator[Step]:
    closed_minutes(db, buckets)
    yield Step("a first full reconciliation", "SELECT count(*) FROM sketch.reconcile('visits', NULL)")


def mismatches(db: Database, buckets: int) -> Iterator[Step]:
    """Every other minute has a change that the rollup never hears of."""
    closed_minutes(db, 2 * buckets)
    rollup = db.value("SELECT id FROM sketch_internal.rollup")
    db.run(f"UPDATE events SET user_id = 2 WHERE user_id = 1; DELETE FROM sketch_store.rollup_{rollup}_notes")
    yield Step("reconcile", "SELECT count(*) FROM sketch.reconcile('visits', NULL)")
    yield Step("repair", "CALL sketch.repair('visits')")


def long_filter(db: Database, values: int) -> Iterator[Step]:
    """Half of the tenants are asked for. They have 100 users between them."""
    insert(db, 6 * values, at="n", tenant=f"n % {2 * values}", label="n % 3", user_id=f"n % {2 * values} % 100")
    create_rollup(db)
    db.run(REFRESH)
    tenants = list(range(values))
    filter, users = json.dumps({"tenant": tenants}), min(values, 100)
    yield Step("count_distinct", f"SELECT sketch.count_distinct('visits', 'user_id', filter => '{filter}')", users)
    yield Step("_between", f"SELECT sum(events) FROM visits_between(filter => '{filter}')", 3 * values)
    yield Step("view", f"SELECT sum(events) FROM visits_1_day WHERE tenant = ANY (ARRAY{tenants})", 3 * values)


def certify(db: Database, tenants: int) -> Iterator[Step]:
    insert(db, 3 * tenants, at="n % 86400", tenant="n / 3")
    create_rollup(db)
    db.run("SELECT sketch.close('visits', now())")
    sql = "SELECT count(*) FROM sketch.certify('visits', 'user_id', '2024-01-01', '2024-02-01', '{tenant}')"
    yield Step("certify by tenant", sql)
    db.run("DELETE FROM events WHERE user_id % 6 = 0")
    db.run(REFRESH)
    yield Step("certify again, after half have changed", sql)


CASES: list[tuple[Case, int, str]] = [
    (one_runaway, 2000, "tenants beside a runaway one"),
    (many_runaways, 640, "runaway tenants"),
    (scattered, 1600, "scattered changed buckets"),
    (first_reconciliation, 2000, "buckets"),
    (mismatches, 1000, "mismatched buckets"),
    (long_filter, 1600, "values in a filter"),
    (certify, 2000, "tenants"),
]


def measure(bench: Bench, step: Step, limit_ms: float) -> tuple[float, float]:
    """The time and the peak memory of a step in a new backend. The time is infinite if it passes the limit."""
    best = math.inf

    def work(session: Database) -> None:
        nonlocal best

        def execute() -> None:
            if step.answer is None:
                session.run(step.sql)
            else:
                assert session.value(step.sql) == step.answer, step.name

        # Loading the extension is no part of the work.
        session.run(f"{MEMORY}; SELECT sketch.count_distinct('visits', 'user_id', '2000-01-01', '2000-01-02')")
        session.run(f"SET statement_timeout = {math.ceil(limit_ms)}")
        with suppress(QueryCanceled):
            (best,) = bench.time(execute, runs=1 if step.answer is None else 3)

    memory = bench.peak_memory(work)
    return best, memory


def steps(bench: Bench, case: Case, size: int) -> Iterator[Step]:
    bench.db.run("CREATE TABLE events (at timestamptz, tenant int, label int, user_id int, amount int)")
    bench.db.run("CREATE INDEX ON events (at)")
    yield from case(bench.db, size)
    bench.db.run("SELECT sketch.drop_rollup('visits'); DROP TABLE events")


def run(bench: Bench) -> None:
    for case, usual_size, things in CASES:
        size = bench.scaled(usual_size)
        usual = {step.name: measure(bench, step, 30_000) for step in steps(bench, case, size)}
        for step in steps(bench, case, 10 * size):
            floor, usual_memory = usual[step.name]
            limit = min(2 * TARGET * floor + 1000, 60_000)
            ms, memory = measure(bench, step, limit)
            growth = f"{ms / floor:.3g}x of it" if math.isfinite(ms) else "cancelled"
            beside = f"a tenth {number(floor)} ms: {growth}; peak memory {memory:.0f} MB, from {usual_memory:.0f}"
            is_met = ms <= min(limit, TARGET * floor)
            bench.row(
                f"{10 * size:,} {things}: {step.name}", min(ms, limit), "ms", beside, f"at most {TARGET}x", is_met
            )
