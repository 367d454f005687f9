"""Errors as users meet them. The harness starts every server with RUST_BACKTRACE=1."""

import psycopg
import pytest


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT hll_empty(99)",
        "SELECT key_exists('x', 'ids')",
        "SELECT key_exists(1, 'a.b.c.d')",
        "CREATE INDEX ON t USING bloom_filter ((1 / (id - 1)))",
        "SELECT sketch.count_distinct('missing', 'u')",
    ],
)
def test_errors_carry_no_backtrace(db, sql):
    db.run("CREATE TABLE t AS SELECT 1 AS id; CREATE INDEX ids ON t USING bloom_filter (id)")
    with pytest.raises(psycopg.Error) as raised:
        db.run(sql)
    assert raised.value.diag.message_detail is None


@pytest.mark.parametrize("call", ["bucket_start", "bucket_end"])
def test_a_zone_that_could_be_misread_is_refused(db, call):
    sql = f"SELECT sketch.{call}('2024-07-01 12:00+00', '1 day', %s)"
    for zone in "+05:30", "-08:00", "+05", "5", "UTC+2", "gmt-3", "UTC+05:30", "Etc/GMT+13", "Asia/Kolkata+1", "<+02>2":
        db.fails("22023", sql, [zone], says="east of Greenwich")
    for zone in "+0530", "-0800", "IST", "PST", "CEST", "Z", "":
        db.fails("22023", sql, [zone], says="Offsets and abbreviations are ambiguous")
    assert db.value(sql, ["+00:00"]) == db.value(sql, ["UTC"])


def test_every_name_of_a_zone_means_that_zone(db):
    names, wrong = db.row("""
        SELECT count(*), array_agg(name) FILTER (WHERE sketch_internal.wall_clock(now(), spelling)
                                                       <> now() AT TIME ZONE 'UTC' + utc_offset)
        FROM pg_timezone_names, unnest(ARRAY[name, lower(name)]) spelling
    """)
    assert names > 600 and wrong is None
