"""What a bloom_filter index costs writers, and look-ups once it has grown from empty. The tables are WAL-logged."""

from ..report import Bench
from .usernames import FILTER, free_names, microseconds, name_of, names

TABLES = ["users", "unfiltered"]


def bulk_load(bench: Bench, users: int) -> None:
    """Loads both tables a slice at a time, turn about, so that noise falls on both alike."""
    size, totals = -(-users // 20), [0.0, 0.0]
    for first in range(1, users + 1, size):
        rows = names(first, min(first + size - 1, users))
        times = bench.time(*[f"INSERT INTO {table} {rows}" for table in TABLES], runs=1)
        totals = [total + time for total, time in zip(totals, times, strict=True)]
    bench.within(f"bulk load of {users:,} names", totals[0], totals[1], "with the B-tree alone", 1.5)


def sign_ups(bench: Bench, work: str) -> None:
    """Commits do not wait for the disk here, which would hide the filter's cost."""
    name = name_of("nextval('numbers')")
    ours, plain = microseconds(bench, *[f"INSERT INTO {table} VALUES ({name});" for table in TABLES])
    bench.within(f"one sign-up, {work}", ours, plain, "with the B-tree alone", 1.15, unit="µs")


def run(bench: Bench) -> None:
    users = bench.scaled(10_000_000)
    for table in TABLES:
        bench.db.run(f"CREATE TABLE {table} (username text UNIQUE)")
    bench.db.run(FILTER)
    bulk_load(bench, users)
    bench.db.run("VACUUM (FREEZE, ANALYZE) users, unfiltered")
    stages, size, fp_rate = bench.db.row("SELECT stages, bytes / 2^20, fp_rate FROM bloom_filter_info('users_taken')")
    bench.at_most("false positives after growth", 100 * fp_rate, 1, "%", f"{stages} stages, {size:.0f} MB")
    free_names(bench, users, "filter grown from empty", 4)
    bench.db.run("CREATE SEQUENCE numbers START 2000000000")
    sign_ups(bench, "filter grown from empty")
    bench.db.run("REINDEX INDEX users_taken")
    sign_ups(bench, "filter as built")
