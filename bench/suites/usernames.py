"""A freshly built bloom_filter index beside a unique B-tree: size, build and look-ups. SCALE=10 gives 100M names."""

import re
from statistics import median

from ..report import Bench

FILTER = "CREATE INDEX users_taken ON users USING bloom_filter (username)"
BTREE = "CREATE UNIQUE INDEX users_unique ON users (username)"
OURS = "username_exists(name)"
# OFFSET 0 keeps the subquery a probe of the B-tree for each name.
SUBQUERY = "EXISTS (SELECT FROM users WHERE username = name OFFSET 0)"


def name_of(number: str) -> str:
    """SQL for a name of about 14 letters. Different numbers give different names, in no order."""
    return f"to_hex(({number})::int8 * 2654435761 % (1::int8 << 40)) || 'user'"


def names(first: int, last: int, column: str = "name", step: int = 1) -> str:
    return f"SELECT {name_of('i')} AS {column} FROM (SELECT generate_series({first}, {last}, {step})) numbers (i)"


def count(table: str, condition: str) -> str:
    return f"SELECT count(*) FILTER (WHERE {condition}) FROM {table}"


def free_names(bench: Bench, users: int, work: str, target: float) -> None:
    probes = min(bench.scaled(1_000_000), 1_000_000)
    bench.table("free", names(users + 1, users + probes))
    ours = count("free", OURS)
    assert bench.db.value(ours) == 0
    roomy, default, btree = bench.time(ours, f"SET LOCAL work_mem = '4MB'; {ours}", count("free", SUBQUERY), runs=3)
    bench.faster(f"{probes:,} free names, {work}", roomy, btree, "B-tree EXISTS", target)
    bench.faster("the same with the default work_mem", default, btree, "B-tree EXISTS", target)


def microseconds(bench: Bench, *scripts: str) -> list[float]:
    """The time of each script from one pgbench client that prepares its statements.

    A round trip's time drifts with where the two processes run. So the scripts take turns, and each is given as
    its median ratio to the first, times the median of the first.
    """
    options = ["-n", "-M", "prepared", "-t", "4000", "-f", "-", bench.cluster.conninfo(bench.db.name)]

    def once(script: str) -> float:
        report = bench.cluster.installation.run("pgbench", *options, stdin=script)
        return 1e6 / float(re.findall(r"tps = ([\d.]+)", report)[0])

    rounds = [[once(script) for script in scripts] for _ in range(25)]
    first = median(times[0] for times in rounds)
    return [first * median(times[index] / times[0] for times in rounds) for index in range(len(scripts))]


def builds(bench: Bench, users: int) -> None:
    db = bench.db
    ours, btree = bench.time(
        f"DROP INDEX IF EXISTS users_taken; {FILTER}",
        f"DROP INDEX IF EXISTS users_unique; {BTREE}",
        runs=2 if bench.scale <= 1 else 1,
    )
    bench.faster(f"build on {users:,} names", ours, btree, "B-tree", 5)
    sizes = db.row("SELECT pg_relation_size('users_taken') / 2^20, pg_relation_size('users_unique') / 2^20")
    bench.faster("size after the build", sizes[0], sizes[1], "B-tree", 15, unit="MB")
    bench.at_most("false positives", 100 * db.value("SELECT fp_rate FROM bloom_filter_info('users_taken')"), 1, "%")
    idle = bench.peak_memory(lambda session: session.run("SELECT username_exists('a')"))
    peak = bench.peak_memory(
        lambda session: session.run("SET maintenance_work_mem = '16MB'; REINDEX INDEX users_taken")
    )
    bench.at_most("memory of a build under a maintenance_work_mem of 16 MB", peak - idle, 16, "MB")


def taken_names(bench: Bench, users: int) -> None:
    probes = min(bench.scaled(200_000), 200_000)
    bench.table("taken", names(1, users, step=users // probes) + f" LIMIT {probes}")
    bench.db.run("""CREATE FUNCTION plain_exists(name text) RETURNS boolean STABLE LANGUAGE plpgsql
                    AS $$ BEGIN RETURN EXISTS (SELECT FROM users WHERE username = name); END $$""")
    assert bench.db.value(count("taken", OURS)) == probes
    ours, plain = bench.time(count("taken", OURS), count("taken", "plain_exists(name)"), runs=3)
    bench.within(f"{probes:,} taken names", ours, plain, "PL/pgSQL around EXISTS", 1.3)


def round_trips(bench: Bench) -> None:
    queries = ["1", "username_exists(:n)", "EXISTS (SELECT FROM users WHERE username = :n)"]
    scripts = [f"\\set n random(1, 1000000000000)\nSELECT {query};" for query in queries]
    floor, ours, btree = (1e6 / time for time in microseconds(bench, *scripts))
    beside = f"SELECT 1 {floor:,.0f} /s: {ours / floor:.0%} of it; B-tree {btree:,.0f} /s"
    bench.row("one free name a round trip", ours, "/s", beside, "80%", ours >= 0.8 * floor)


def run(bench: Bench) -> None:
    users = bench.scaled(10_000_000)
    bench.table("users", names(1, users, "username"))
    builds(bench, users)
    free_names(bench, users, "filter as built", 8)
    taken_names(bench, users)
    round_trips(bench)
