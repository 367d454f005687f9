"""Rollups with many groups, many partitions or a long backlog, each at a usual size and at ten times that."""

from dataclasses import dataclass

from ..report import Bench

START = "timestamptz '2024-01-01 00:00+00'"


@dataclass
class Shape:
    rows: int = 100_000
    days: int = 10
    tenants: int = 5
    is_partitioned: bool = False


SHAPES = {
    "many groups": (Shape(days=1, tenants=500), Shape(rows=1_000_000, days=1, tenants=5000)),
    "many partitions": (Shape(days=50, is_partitioned=True), Shape(rows=1_000_000, days=500, is_partitioned=True)),
    "a long backlog": (Shape(days=100), Shape(rows=1_000_000, days=1000)),
}


def measure(bench: Bench, shape: Shape) -> dict[str, float]:
    rows = bench.scaled(shape.rows)
    partitioning = "PARTITION BY RANGE (at)" if shape.is_partitioned else ""
    bench.db.run(f"CREATE TABLE events (at timestamptz, tenant int, user_id bigint) {partitioning}")
    for day in range(shape.days if shape.is_partitioned else 0):
        bounds = f"FROM ({START} + interval '{day} days') TO ({START} + interval '{day + 1} days')"
        bench.db.run(f"CREATE TABLE events_{day} PARTITION OF events FOR VALUES {bounds}")
    bench.db.run("CREATE INDEX ON events (at)")

    def once(sql: str) -> float:
        return bench.time(sql, runs=1)[0]

    times = {"create": once("SELECT sketch.create_rollup('visits', 'events', 'at', '{user_id}', '{tenant}')")}
    times["load"] = once(f"""
        INSERT INTO events
        SELECT {START} + n * interval '{shape.days * 86400 / rows} s', abs(hashint8(n) % {shape.tenants}), n
        FROM generate_series(0::bigint, {rows - 1}) n
    """)
    bench.db.run("VACUUM ANALYZE events")
    read = f"SELECT sketch.count_distinct('visits', 'user_id', {START} + '17 minutes', {START} + '{shape.days} days')"
    times["read before a refresh"] = once(read)
    times["refresh"] = once("CALL sketch.refresh('visits')")
    times["read"] = bench.time(read, runs=3)[0]
    bench.db.run("SELECT sketch.drop_rollup('visits'); DROP TABLE events")
    return times


def run(bench: Bench) -> None:
    for name, shapes in SHAPES.items():
        usual, large = (measure(bench, shape) for shape in shapes)
        for step in large:
            bench.row(f"{name}: {step}", large[step], "ms", f"{large[step] / usual[step]:.0f}x the time of a tenth")
