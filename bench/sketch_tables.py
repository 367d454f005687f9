"""Tables of stored sketches, ours beside postgresql-hll's, from the same values."""

from .report import Bench


def small(bench: Bench, name: str, sketches: int, values: int) -> None:
    """Makes `name` and `peer.name`, with columns `day` and `sketch`."""
    series = f"FROM generate_series(day * {values}::bigint + 1, (day + 1) * {values}::bigint) g"
    for table, aggregate in both(name):
        bench.table(
            table, f"SELECT day, (SELECT {aggregate} {series}) AS sketch FROM generate_series(1, {sketches}) day"
        )


def dense(bench: Bench, name: str, sketches: int) -> None:
    """As `small`. Each sketch holds a different pair of 100 blocks of 100,000 values, which is quick to build."""
    for (table, aggregate), merge in zip(both(name), ("hll_merge", "peer.hll_union"), strict=True):
        series = "FROM generate_series(block * 100000::bigint, block * 100000::bigint + 99999) g"
        bench.table(
            table,
            f"""WITH blocks AS MATERIALIZED (
                    SELECT block, (SELECT {aggregate} {series}) AS sketch FROM generate_series(0, 99) block)
                SELECT day, {merge}(a.sketch, b.sketch) AS sketch FROM generate_series(1, {sketches}) day
                JOIN blocks a ON a.block = day % 100 JOIN blocks b ON b.block = (day + day / 100 + 1) % 100
                ORDER BY day""",
        )


def both(name: str) -> list[tuple[str, str]]:
    return [(name, "hll_add_agg(g)"), (f"peer.{name}", "peer.hll_add_agg(peer.hll_hash_bigint(g), 14)")]
