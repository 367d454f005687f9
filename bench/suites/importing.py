"""An import of history beside a plain INSERT of the same rows."""

from ..report import Bench

DAYS = 360


def run(bench: Bench) -> None:
    groups = bench.scaled(500)
    bench.db.run(f"""
        CREATE TABLE sketches AS
            SELECT n, hll_add_agg(hll_hash_bigint(u * 100 + n), 11) AS users, count(*) AS events
            FROM generate_series(0, 99) n, generate_series(1, (10 * 1.06 ^ n)::int) u GROUP BY n;
        CREATE TABLE history AS
            SELECT timestamptz '2023-01-01 00:00+00' + day * interval '24 hours' AS bucket, g / 5 AS tenant,
                   'region ' || g % 5 AS region, users, events * 1.25 AS amount, events
            FROM generate_series(0, {DAYS - 1}) day, generate_series(0, {groups - 1}) g, sketches
            WHERE n = (day + g) % 100 ORDER BY 1, 2, 3
    """)
    bench.db.run("VACUUM (FREEZE, ANALYZE) history")
    for number, (work, levels) in enumerate(
        [("days", "{1 hour,1 day}"), ("days, and months of them", "{1 day,1 month}")]
    ):
        times = [once(bench, f"visits_{number}_{attempt}", levels) for attempt in range(3)]
        ours, plain = map(min, zip(*times, strict=True))
        bench.within(f"import {DAYS * groups:,} rows of {work}", ours, plain, "a plain INSERT", 2)


def once(bench: Bench, name: str, levels: str) -> list[float]:
    bench.db.run(f"""
        CREATE TABLE {name} (at timestamptz, tenant int, region text, user_id bigint, amount numeric);
        CREATE INDEX ON {name} (at);
        SELECT sketch.create_rollup('{name}', '{name}', 'at', '{{users}}', '{{tenant,region}}', '{{amount}}',
            '{{"users": "hll_hash_bigint(user_id)"}}', levels => '{levels}', log2m => 11);
        SELECT sketch.expire('{name}', '2024-01-01 00:00+00')
    """)
    stored = bench.db.value("SELECT format('sketch_store.rollup_%s_level_1', max(id)) FROM sketch_internal.rollup")
    bench.db.run(f"CREATE TABLE {name}_plain (LIKE {stored} INCLUDING ALL) WITH (toast_tuple_target = 8160)")
    return bench.time(
        f"SELECT sketch.import_history('{name}', '1 day', 'history')",
        f"INSERT INTO {name}_plain SELECT *, NULL, false FROM history",
        runs=1,
    )
