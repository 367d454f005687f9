"""Timing, and the rows of the report. Every figure stands beside one taken in the same run."""

import re
import time
from collections.abc import Callable
from pathlib import Path

from harness import Cluster, Database

Work = str | Callable[[], object]


class Bench:
    """A fresh database with pg_sketch in `public` and postgresql-hll in schema `peer`."""

    def __init__(self, cluster: Cluster, scale: float) -> None:
        self.cluster = cluster
        self.scale = scale
        self.missed: list[str] = []
        self.db = cluster.database()
        self.db.run("CREATE SCHEMA peer; CREATE EXTENSION hll SCHEMA peer")

    def scaled(self, size: int) -> int:
        return max(1, round(size * self.scale))

    def table(self, name: str, query: str) -> None:
        self.db.run(f"CREATE UNLOGGED TABLE {name} AS {query}")
        self.db.run(f"VACUUM (FREEZE, ANALYZE) {name}")

    def time(self, *works: Work, runs: int = 5) -> list[float]:
        """The best time of each, in ms. The runs are interleaved, so that noise falls on all alike."""
        best = [float("inf")] * len(works)
        for _ in range(runs):
            for index, work in enumerate(works):
                start = time.perf_counter()
                self.db.run(work) if isinstance(work, str) else work()
                best[index] = min(best[index], (time.perf_counter() - start) * 1000)
        return best

    def peak_memory(self, work: Callable[[Database], object]) -> float:
        """The peak memory, in MB, of a new backend that does `work`. Shared buffers are left out."""
        session = self.db.connect()
        status = Path(f"/proc/{session.connection.info.backend_pid}/status")
        work(session)
        kb = {name: int(size) for name, size in re.findall(r"(\w+):\s+(\d+) kB", status.read_text())}
        session.close()
        return (kb["VmHWM"] - kb["RssShmem"]) / 1024

    def faster(self, work: str, ours: float, other: float, than: str, target: float, unit: str = "ms") -> None:
        """Ours should be at least `target` times less than the other."""
        ratio = other / ours
        beside = f"{than} {number(other)} {unit}: {ratio:.2f}x better"
        self.row(work, ours, unit, beside, f"{target:g}x", ratio >= target)

    def within(self, work: str, ours: float, floor: float, of: str, target: float, unit: str = "ms") -> None:
        """Ours should be at most `target` times the floor."""
        ratio = ours / floor
        beside = f"{of} {number(floor)} {unit}: {ratio:.3g}x of it"
        self.row(work, ours, unit, beside, f"at most {target:g}x", ratio <= target)

    def at_most(self, work: str, ours: float, limit: float, unit: str, beside: str = "") -> None:
        self.row(work, ours, unit, beside, f"at most {limit:,g} {unit}", ours <= limit)

    def row(self, work: str, ours: float, unit: str, beside: str = "", target: str = "", met: bool = True) -> None:
        """With no target, a figure for the record."""
        verdict = f"{target}: {'met' if met else 'MISSED'}" if target else ""
        print(f"| {work} | {number(ours)} {unit} | {beside} | {verdict} |", flush=True)
        if not met:
            self.missed.append(work)


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
