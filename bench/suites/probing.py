"""Probing stored bloom filters, and their size and error at capacity."""

from ..report import Bench


def stored_filter(bench: Bench, name: str, capacity: int, keys: int, rate: float = 0.01) -> float:
    """Returns its size in bytes."""
    bench.table(
        name, f"SELECT bloom_add_agg(g, {capacity}, {rate}) AS filter FROM (SELECT generate_series(1, {keys}) g) keys"
    )
    return float(bench.db.value(f"SELECT octet_length(filter::bytea) FROM {name}"))


def run(bench: Bench) -> None:
    keys = bench.scaled(100_000_000)
    large = stored_filter(bench, "large", keys, keys)
    small = stored_filter(bench, "small", 780_000, 780_000)
    medium = stored_filter(bench, "medium", 9_400_000, bench.scaled(9_400_000))

    repeats = 2000
    each_alone = (
        f"DO $$ BEGIN FOR n IN 1..{repeats} LOOP PERFORM bloom_contains(filter, n) FROM {{}}; END LOOP; END $$"
    ).format
    one_large, one_small = (1000 * ms / repeats for ms in bench.time(each_alone("large"), each_alone("small")))
    work = f"one probe of a stored {large / 1e6:.0f} MB filter"
    bench.within(work, one_large, one_small, f"a {small / 1e6:.0f} MB filter", 2, "µs")

    probes = bench.scaled(1_000_000)
    bench.table("probes", f"SELECT -g::bigint AS id FROM generate_series(1, {probes}) g")
    ours, floor, joined = bench.time(
        "SELECT count(*) FROM probes JOIN medium ON bloom_contains(filter, id)",
        "SELECT count(id) FROM probes",
        "SELECT count(*) FROM probes JOIN medium ON octet_length(filter::bytea) < id",
        runs=15,
    )
    work = f"{probes:,} probes of a stored {medium / 1e6:.0f} MB filter, in a join"
    bench.within(work, ours, floor, f"the same join with no probe {joined:.0f} ms; a plain scan", 2)

    bench.at_most(f"size of a filter of {keys:,} keys at 1%", large * 8 / keys, 10.6, "bits a key")
    bench.db.run("DROP TABLE large")
    for rate, tries in (0.1, 10**6), (0.01, 10**6), (0.000001, bench.scaled(4 * 10**8)):
        stored_filter(bench, "large", keys, keys, rate)
        # In steps, since one long series would be written to disk.
        absent = f"generate_series(1, {tries // 1000}) high, generate_series(1, 1000) low"
        wrong = bench.db.value(f"SELECT count(*) FROM large, {absent} WHERE bloom_contains(filter, -1000 * high - low)")
        bench.at_most(f"false positives at that capacity, for {rate:g}", wrong / tries * 1e6, rate * 1e6, "a million")
        bench.db.run("DROP TABLE large")
