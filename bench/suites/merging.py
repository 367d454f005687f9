"""Merging and estimating stored hll sketches, and their size, beside postgresql-hll."""

from harness import retail

from .. import sketch_tables
from ..report import Bench


def run(bench: Bench) -> None:
    dense, small = bench.scaled(5000), bench.scaled(200_000)
    sketch_tables.dense(bench, "dense", dense)
    sketch_tables.small(bench, "small", small, 50)

    for work, table, target in (f"merge {dense:,} dense sketches", "dense", 5), (f"merge {small:,} of 50", "small", 1):
        ours, peer = bench.time(
            f"SELECT hll_merge_agg(sketch) FROM {table}",
            f"SELECT peer.hll_union_agg(sketch) FROM peer.{table}",
            runs=15,
        )
        bench.faster(work, ours, peer, "postgresql-hll", target)

    ours, peer = bench.time(
        "SELECT sum(hll_estimate(sketch)) FROM dense",
        "SELECT sum(peer.hll_cardinality(sketch)) FROM peer.dense",
        runs=15,
    )
    bench.faster(f"estimate each of {dense:,} dense sketches", ours, peer, "postgresql-hll", 7)

    size = "SELECT max(octet_length({}(sketch))) FROM {}"
    beside = f"postgresql-hll {bench.db.value(size.format('peer.hll_send', 'peer.dense')):,} bytes"
    bench.at_most("largest dense sketch", bench.db.value(size.format("hll_send", "dense")), 6700, "bytes", beside)

    if not retail.DATA.exists():
        print(f"Skipped the retail row: set RETAIL_DATA to the file, which is not at {retail.DATA}")
        return
    retail.load(bench.db)
    groups = 'FROM retail_lines GROUP BY "InvoiceDate"::date, "Country"'
    total = f"SELECT sum(n) FROM (SELECT pg_column_size({{}}) AS n {groups}) sizes"
    peer_sketch = 'peer.hll_send(peer.hll_add_agg(peer.hll_hash_text("StockCode"), 14))'
    beside = f"postgresql-hll {bench.db.value(total.format(peer_sketch)):,} bytes"
    ours = bench.db.value(total.format('hll_add_agg("StockCode")::bytea'))
    bench.at_most("retail stock codes by day and country", ours, 900_000, "bytes", beside)
