"""Runs the suites against one private server, and prints a row for each target."""

import argparse
import importlib
import pkgutil

from harness import Installation

from . import suites
from .report import Bench

SETTINGS = {
    "shared_buffers": "4GB",
    "work_mem": "256MB",
    "maintenance_work_mem": "1GB",
    "max_parallel_workers_per_gather": 0,
    "max_wal_size": "16GB",
    "checkpoint_timeout": "1h",
    "autovacuum": "off",
}


def main() -> None:
    names = [module.name for module in pkgutil.iter_modules(suites.__path__)]
    parser = argparse.ArgumentParser(prog="make bench")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the size of each input")
    parser.add_argument("only", nargs="*", help=f"suites to run: {', '.join(names)}")
    arguments = parser.parse_args()
    if unknown := set(arguments.only) - set(names):
        parser.error(f"no suite is named {', '.join(unknown)}; there are {', '.join(names)}")

    installation = Installation()
    missed: list[str] = []
    try:
        for name in arguments.only or names:
            print(f"\n## {name}", flush=True)
            cluster = installation.cluster(**SETTINGS)
            bench = Bench(cluster, arguments.scale)
            importlib.import_module(f"{suites.__name__}.{name}").run(bench)
            missed += bench.missed
            cluster.remove()
    finally:
        installation.remove()
    print(f"\nMissed: {'; '.join(missed)}" if missed else "\nEvery target was met.")


if __name__ == "__main__":
    main()
