"""Overlap, sliding windows and top values."""

from .. import sketch_tables
from ..report import Bench


def run(bench: Bench) -> None:
    days = bench.scaled(1000)
    sketch_tables.dense(bench, "days", days)

    pairs = "SELECT sum((hll_overlap(a.sketch, b.sketch)).common) FROM days a JOIN days b ON b.day = a.day + 1"
    bench.at_most("overlap of two dense sketches", bench.time(pairs)[0] / (days - 1), 1, "ms")

    def sliding(merge: str, table: str, rows: int) -> str:
        frame = f"ORDER BY day ROWS {rows - 1} PRECEDING"
        return f"SELECT count(s) FROM (SELECT {merge}(sketch) OVER ({frame}) AS s FROM {table}) frames"

    ours, wide, peer = bench.time(
        sliding("hll_merge_agg", "days", 30),
        sliding("hll_merge_agg", "days", 365),
        sliding("peer.hll_union_agg", "peer.days", 30),
    )
    bench.faster(f"30-row window over {days:,} dense sketches", ours, peer, "postgresql-hll", 20)
    bench.row("the same with 365 rows", wide, "ms", f"{wide / ours:.2f}x the time for 30")

    rows, distinct = bench.scaled(10_000_000), bench.scaled(1_000_000)
    # Every tenth row walks through all the values; the rest follow Zipf's law.
    rank = f"CASE WHEN g % 10 = 0 THEN g / 10 ELSE floor(exp(random() * ln({distinct})))::bigint END"
    bench.db.run("SELECT setseed(0.5)")
    bench.table("searches", f"SELECT 'word' || {rank} AS word FROM generate_series(1::bigint, {rows}) g")
    sketched = "SELECT value FROM topk_items((SELECT topk_add_agg(word, 2000) FROM searches), 100)"
    exact = "SELECT word FROM searches GROUP BY word ORDER BY count(*) DESC, word LIMIT 100"
    ours, grouped = bench.time(sketched, exact, runs=3)
    bench.faster(f"top 100 of {rows:,} rows with {distinct:,} values, k = 2,000", ours, grouped, "GROUP BY", 3)
    wrong = len(set(bench.db.column(exact)) - set(bench.db.column(sketched)))
    bench.at_most("true top values that it missed", wrong, 0, "values")
    ours, grouped = bench.peak_memory(lambda db: db.run(sketched)), bench.peak_memory(lambda db: db.run(exact))
    bench.row("its backend's peak memory", ours, "MB", f"GROUP BY {grouped:.0f} MB")
