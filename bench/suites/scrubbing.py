"""Scrub beside a plain read of the same values, and the share of merges and probes that goes to checksums."""

import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path

from .. import sketch_tables
from ..report import Bench

PROFILE_SECONDS = 3


def run(bench: Bench) -> None:
    dense, small, filters = bench.scaled(20_000), bench.scaled(500_000), bench.scaled(200)
    sketch_tables.dense(bench, "dense", dense)
    sketch_tables.small(bench, "small", small, 50)
    one_filter = "SELECT bloom_add_agg(g, 780000) FROM generate_series(1, 700000) g"
    bench.table("filters", f"SELECT day, ({one_filter}) AS sketch FROM generate_series(1, {filters}) day")

    for table, values in (
        ("dense", f"{dense:,} dense sketches"),
        ("small", f"{small:,} sketches of 50"),
        ("filters", f"{filters:,} filters of 1 MB"),
    ):
        # One copy of each value is the least that makes PostgreSQL touch all its bytes.
        ours, floor = bench.time(
            f"SELECT sketch.scrub('{table}', progress_every => NULL)",
            f"SELECT count(sketch::bytea || '') FROM {table}",
            runs=15,
        )
        bench.within(f"scrub {values}", ours, floor, "reading them", 1.3)

    if not shutil.which("perf"):
        print("Skipped the checksum's share: it is measured with perf, which is not installed")
        return
    for work, sql in (
        ("dense sketches", "SELECT hll_merge_agg(sketch) FROM dense"),
        ("sketches of 50", "SELECT hll_merge_agg(sketch) FROM small"),
        ("filters of 1 MB", "SELECT bloom_estimate_agg(sketch) FROM filters"),
    ):
        bench.at_most(f"checksum's share of merging {work}", checksum_share(bench, sql), 10, "%")
    # Above, the checksum also pays for some waits for memory that the merge would have had.
    again = "SELECT hll_merge_agg((SELECT sketch FROM dense LIMIT 1)) FROM small WHERE day <= 20000"
    bench.row("the same for a dense sketch that is in the CPU's cache", checksum_share(bench, again), "%")
    probes = "SELECT count(*) FROM generate_series(1, 500000) id WHERE bloom_contains({}, id)"
    for work, sql in (
        ("one probe of each stored filter", "SELECT count(*) FROM filters WHERE bloom_contains(sketch, day)"),
        ("many probes of one stored filter", probes.format("(SELECT sketch FROM filters LIMIT 1)")),
        ("probes of a filter in memory", probes.format("(SELECT sketch || sketch FROM filters LIMIT 1)")),
    ):
        bench.row(f"checksum's share of {work}", checksum_share(bench, sql), "%")


def checksum_share(bench: Bench, sql: str) -> float:
    """The percentage of the backend's samples that fall in crc32fast, its waits for memory included."""
    backend = str(bench.db.connection.info.backend_pid)
    with tempfile.TemporaryDirectory() as directory:
        samples = Path(directory) / "samples"
        with subprocess.Popen(["perf", "record", "-q", "-e", "cpu-clock", "-p", backend, "-o", samples]) as perf:
            deadline = time.monotonic() + PROFILE_SECONDS
            while time.monotonic() < deadline:
                bench.db.run(sql)
            perf.send_signal(signal.SIGINT)
        symbols = subprocess.check_output(["perf", "script", "-i", samples, "-F", "ip,sym"], text=True).splitlines()
    in_checksum = sum("crc32fast" in symbol for symbol in symbols)
    assert in_checksum > 0, f"none of {len(symbols)} samples names crc32fast: is the library stripped?"
    return 100 * in_checksum / len(symbols)
