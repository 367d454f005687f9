"""Each call that users make, at a usual size and at ten times that, beside postgresql-hll or the floor."""

from dataclasses import dataclass

from harness import Database

from ..report import Bench, number

# A case is written once, with these parts for each extension. Other names are found through the search_path.
OURS = {"schema": "public", "int": "", "text": "", "any": "", "merge": "hll_merge_agg", "estimate": "hll_estimate"}
PEER = {
    "schema": "peer",
    "int": "hll_hash_bigint",
    "text": "hll_hash_text",
    "any": "hll_hash_any",
    "merge": "hll_union_agg",
    "estimate": "hll_cardinality",
}
ROWS = 200_000
# For each kind of stored sketch: its precision, its values, and how many there are at the usual size.
SKETCHES = {
    "tiny": (14, 2, 5000),
    "listed": (14, 1000, 500),
    "dense_4": (4, 1000, 5000),
    "dense_11": (11, 20_000, 1000),
    "dense_14": (14, 100_000, 300),
    "dense_17": (17, 400_000, 30),
}


@dataclass
class Case:
    work: str
    sql: str
    # Where postgresql-hll has no such call: what it takes PostgreSQL to read the same input.
    floor: str = ""


def adding() -> list[Case]:
    def add(work: str, value: str, log2m: int = 14, rest: str = "") -> Case:
        return Case(
            f"add {work}", f"SELECT count(h) FROM (SELECT hll_add_agg({value}, {log2m}) h FROM events {rest}) s"
        )

    def alone(work: str, call: str) -> Case:
        return Case(f"add {work}", f"SELECT {call} IS NULL FROM events", "SELECT count(name) FROM events")

    sliding = "hll_add_agg({int}(id), 14) OVER (ROWS 29 PRECEDING)"
    return [
        *(add(f"at precision {log2m}", "{int}(id)", log2m) for log2m in (4, 11, 17)),
        add("an expression", "{int}(id + 1)"),
        add("through hll_hash_bigint", "hll_hash_bigint(id)"),
        add("through hll_hash_text", "hll_hash_text(name)"),
        add("50 distinct values", "{int}(id % 50)"),
        add("numeric", "{any}(amount)"),
        add("uuid", "{any}(token)"),
        add("text of 200 bytes", "{text}(url)"),
        add("rows", "{any}((id, name))"),
        add("jsonb", "{any}(document)"),
        add("in skewed groups", "{text}(name)", rest="GROUP BY skewed::text"),
        add("in groups of one", "{int}(id)", rest="WHERE id % 20 = 0 GROUP BY name"),
        Case("add over a 30-row window", f"SELECT count(h) FROM (SELECT {sliding} h FROM events WHERE id % 50 = 0) s"),
        alone("at precision 18", "hll_add_agg(name, 18)"),
        alone("to a bloom", "bloom_add_agg(name, 2e6)"),
        alone("to a topk, all distinct", "topk_add_agg(name)"),
        alone("under a key", "hll_add_agg(sketch_keyed(name, repeat('k', 16)))"),
    ]


def reading(table: str, files: str) -> list[Case]:
    cases = [
        Case(f"merge, {table}", f"SELECT {{merge}}(h) IS NULL FROM {table}"),
        Case(f"estimate each, {table}", f"SELECT sum({{estimate}}(h)) FROM {table}"),
        Case(f"hll_union, {table}", f"SELECT count(hll_union(h, h)) FROM {table}"),
        Case(f"hll_add, {table}", f"SELECT count(hll_add(h, {{int}}(n))) FROM {table}"),
    ]
    if table not in ("tiny", "listed", "dense_14"):
        return cases
    fresh = f"hll_add(hll_empty({SKETCHES[table][0]}), {{int}}(-key))"
    for work, statement in {
        "single-row UPDATE": f"UPDATE {table} SET h = hll_add(h, {{int}}(-key)) WHERE n = key",
        "upsert": f"INSERT INTO {table} AS t VALUES (key, {fresh}) ON CONFLICT (n) DO UPDATE SET h = t.h || excluded.h",
    }.items():
        loop = f"DECLARE key bigint; BEGIN FOR key IN SELECT n FROM {table} LOOP {statement}; END LOOP; END"
        cases.append(Case(f"{work}, {table}", f"DO $$ {loop} $$"))
    for form in "text", "binary":
        file = f"'{files}/{{schema}}' (FORMAT {form})"
        cases.append(Case(f"{form} COPY out, {table}", f"COPY {table} TO {file}"))
        cases.append(Case(f"{form} COPY in, {table}", f"TRUNCATE copied; COPY copied FROM {file}"))
    return cases


def others() -> list[Case]:
    def each(call: str, table: str, column: str = "h") -> Case:
        work = call.split("(")[0]
        return Case(
            work, f"SELECT count({call}) FROM {table}", f"SELECT sum(length({column}::bytea || '')) FROM {table}"
        )

    def whole(call: str, column: str) -> Case:
        return Case(call.split("(")[0], f"SELECT {call} IS NULL FROM parts", each(call, "parts", column).floor)

    return [
        *(
            each(call, "dense_14")
            for call in ("hll_fold(h, 11)", "hll_bounds(h)", "hll_compare(h, n)", "sketch_info(h)")
        ),
        *(each(call, "parts", "b") for call in ("bloom_estimate(b)", "bloom_add(b, 'x')", "bloom_merge(b, b)")),
        *(each(call, "parts", "t") for call in ("topk_add(t, 'x')", "topk_frequency(t, 'x')")),
        whole("bloom_merge_agg(b)", "b"),
        whole("topk_merge_agg(t)", "t"),
    ]


def fill(bench: Bench, times: int) -> None:
    """Makes the tables at this multiple of their usual size."""
    tables = [
        "events",
        "parts",
        *(f"{schema}.{table}" for table in [*SKETCHES, "copied"] for schema in ("public", "peer")),
    ]
    bench.db.run(f"DROP TABLE IF EXISTS {', '.join(tables)}")
    bench.table(
        "events",
        f"""SELECT g AS id, 'user_' || g AS name, g / 100.0 AS amount, md5(g::text)::uuid AS token,
                   floor(1000 / (1 + abs(hashint8(g) % 1000))) AS skewed, rpad(g::text, 200, '/path') AS url,
                   jsonb_build_object('id', g, 'kind', 'view') AS document
            FROM generate_series(1::bigint, {bench.scaled(ROWS * times)}) g""",
    )
    bench.table(
        "parts",
        f"""SELECT b, t FROM generate_series(1, {bench.scaled(50 * times)}),
            (SELECT bloom_add_agg(g::text, 1e5) AS b, topk_add_agg(g::text) AS t FROM generate_series(1, 50000) g) s""",
    )
    for side in OURS, PEER:
        bench.db.run(f"SET search_path = {side['schema']}")
        bench.db.run("CREATE UNLOGGED TABLE copied (n bigint, h hll)")
        for table, (log2m, values, count) in SKETCHES.items():
            kinds = f"SELECT k, hll_add_agg({side['int']}(k * 1000000 + g), {log2m}) AS h"
            kinds += f" FROM generate_series(0::bigint, 9) k, generate_series(1, {values}) g GROUP BY k"
            copies = f"generate_series(1::bigint, {bench.scaled(count * times)}) n"
            bench.table(table, f"SELECT n, h FROM {copies} JOIN ({kinds}) kinds ON k = n % 10 ORDER BY n")
            bench.db.run(f"ALTER TABLE {table} ADD PRIMARY KEY (n)")
    bench.db.run("RESET search_path")


def statement(sql: str, side: dict[str, str]) -> str:
    return f"SET search_path = {side['schema']}; " + sql.format(**side).replace("FROM events", "FROM public.events")


def run(bench: Bench) -> None:
    cases = adding() + [case for table in SKETCHES for case in reading(table, str(bench.cluster.socket))] + others()
    usual: dict[str, float] = {}
    for times in 1, 10:
        fill(bench, times)
        for case in cases:
            sql = statement(case.sql, OURS)
            ours, other = bench.time(
                sql, statement(case.floor, OURS) if case.floor else statement(case.sql, PEER), runs=3
            )
            if times == 1:
                usual[case.work] = ours
                continue

            def work(session: Database, sql: str = sql) -> None:
                session.run(sql)

            growth = f"{ours / usual[case.work]:.0f}x the time of a tenth; peak {bench.peak_memory(work):.0f} MB"
            if case.floor:
                bench.row(case.work, ours, "ms", f"{growth}; reading the input {number(other)} ms")
            else:
                bench.faster(case.work, ours, other, f"{growth}; postgresql-hll", 1)
        bench.db.run("RESET search_path")
