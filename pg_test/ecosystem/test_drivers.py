"""psycopg and JDBC, in text and binary mode, as a role that can only read, on a primary and on a standby."""

import os
import re
import subprocess
from datetime import UTC, datetime
from pathlib import Path
from uuid import UUID

import psycopg
import pytest

from rollup_support import add, ready

JDBC_DRIVER = os.environ.get("JDBC_DRIVER", "/usr/share/java/postgresql.jar")
PASSWORD = os.urandom(16).hex()
STARTS, ENDS = datetime(2024, 3, 3, 10, 17, tzinfo=UTC), datetime(2024, 3, 9, 10, 17, tzinfo=UTC)
IN_RANGE = f"events WHERE at >= '{STARTS}' AND at < '{ENDS}'"
DEVICE = UUID(int=7)


class Untyped(str):
    """A parameter whose type the server infers. psycopg sends every string so; JDBC only on request."""


def printed(row):
    return " | ".join("\\x" + cell.hex() if isinstance(cell, bytes) else str(cell) for cell in row)


@pytest.fixture(scope="module")
def servers(installation):
    primary = installation.cluster()
    primary.listen_on_loopback("reader")  # JDBC cannot use a Unix socket
    db = ready(primary.database())
    add(db, "2024-03-05 12:00+00")  # left unrefreshed, so that reads must go to the source too
    db.run(f"""
        CREATE TABLE users AS SELECT 'user' || n AS username, n::bigint AS id FROM generate_series(1, 1000) n;
        CREATE INDEX users_taken ON users USING bloom_filter (username);
        CREATE INDEX ids_taken ON users USING bloom_filter (id);
        CREATE TABLE stored AS
            SELECT hll_add_agg(n) AS hll, bloom_add_agg('user' || n, 1e5) AS bloom, topk_add_agg(n % 7) AS topk
            FROM generate_series(1, 20000) n;
        CREATE ROLE reader LOGIN PASSWORD '{PASSWORD}';
        ALTER ROLE reader SET default_transaction_read_only = on;
        GRANT SELECT ON users, stored TO reader;
        SELECT sketch.grant_reader('visits', 'reader', sketches => true);
        SELECT count(*) FROM sketch.reconcile('visits', 4)
    """)
    standby = primary.standby()
    standby.listen_on_loopback("reader")
    standby.catch_up(db)
    yield db, {"primary": primary, "standby": standby}
    standby.remove()
    primary.remove()


@pytest.fixture(scope="module")
def cases(servers):
    """Each query, with its parameters and what it must give."""
    db, _ = servers

    def exact(sql):
        return printed(db.row(sql))

    found = [
        ("SELECT count(*) FROM stored WHERE bloom_contains(bloom, ?)", ["user7"], "1"),
        ("SELECT count(*) FROM stored WHERE bloom_contains(bloom, ?)", [Untyped("user7")], "1"),
        ("SELECT bloom_contains(bloom, ?) FROM stored", [7], "ERROR 22000"),
        ("SELECT hll_add(hll_empty(), ?)::bytea", [42], exact("SELECT hll_add_agg(42)::bytea")),
        ("SELECT hll_add(hll_empty(), ?)::bytea", ["żółw"], exact("SELECT hll_add_agg('żółw'::text)::bytea")),
        ("SELECT hll_add(hll_empty(), ?)::bytea", [DEVICE], exact(f"SELECT hll_add_agg('{DEVICE}'::uuid)::bytea")),
        ("SELECT count FROM stored, topk_frequency(topk, ?)", [3], "2857"),
        ("SELECT username_exists(?)::int, username_exists(?, ?)::int", ["user7", "free", "users_taken"], "1 | 0"),
        ("SELECT key_exists(?, ?)::int, key_exists(?, 'ids_taken')::int", [7, "ids_taken", 1001], "1 | 0"),
        (
            "SELECT sketch.count_distinct(?, ?, ?, ?, ?::jsonb)",
            ["visits", "user_id", STARTS, ENDS, '{"tenant": 1}'],
            exact(f"SELECT count(DISTINCT user_id) FROM {IN_RANGE} AND tenant = 1"),
        ),
        (
            "SELECT hll_merge_agg(user_id)::bytea, sum(amount), sum(events) FROM visits_between(?, ?)",
            [STARTS, ENDS],
            exact(f"SELECT hll_add_agg(user_id)::bytea, sum(amount), count(*) FROM {IN_RANGE}"),
        ),
        (
            "SELECT sum(estimate) FROM sketch.series('visits', 'user_id', ?, ?, step => ?)",
            [STARTS, ENDS, Untyped("1 day")],
            exact(f"SELECT count(DISTINCT (at::date, user_id)) FROM {IN_RANGE} AND user_id IS NOT NULL"),
        ),
        (
            "SELECT hll_estimate_agg(user_id) FROM visits_1_day_sketches WHERE region = ?",
            ["eu"],
            exact("SELECT count(DISTINCT user_id) FROM events WHERE region = 'eu'"),
        ),
        ("SELECT sum(events) FROM visits_1_hour", [], exact("SELECT count(*) FROM events")),
        ("SELECT max(mismatches) FROM sketch.drift WHERE rollup = ?", ["visits"], "0"),
        ("SELECT count(*) FROM events", [], "ERROR 42501"),
        ("SELECT sketch.drop_rollup(?)", ["visits"], "ERROR 42501"),
    ]
    for kind in ("hll", "bloom", "topk"):
        stored = db.value(f"SELECT {kind}::bytea FROM stored")
        text, damaged = printed([stored]), stored[:-1] + bytes([stored[-1] ^ 1])
        found += [
            (f"SELECT {kind} FROM stored", [], text),
            (f"SELECT ?::{kind}", [stored], text),
            (f"SELECT ?::{kind}", [text], text),
            (f"SELECT count(*) FROM stored WHERE {kind} = ?", [Untyped(text)], "1"),
            (f"SELECT ?::{kind}", [damaged], "ERROR XX001"),
        ]
    return found


def assert_answers(answers, cases):
    wrong = [(sql, got[:80], want[:80]) for got, (sql, _, want) in zip(answers, cases, strict=True) if got != want]
    assert wrong == []


@pytest.mark.parametrize("server", ["primary", "standby"])
@pytest.mark.parametrize("binary", [False, True], ids=["text", "binary"])
def test_psycopg(servers, cases, server, binary):
    db, clusters = servers
    connection = clusters[server].connect(db.name, "reader").connection
    connection.prepare_threshold = 0

    def answer(sql, parameters):
        for value in parameters:
            sql = sql.replace("?", "%b" if binary and not isinstance(value, Untyped) else "%t", 1)
        try:
            return printed(connection.execute(sql, parameters, binary=binary).fetchone())
        except psycopg.Error as error:
            return f"ERROR {error.sqlstate}"

    assert_answers([answer(sql, parameters) for sql, parameters, _ in cases], cases)


@pytest.fixture(scope="module")
def jdbc(servers, tmp_path_factory):
    """Runs lines through Probe.java, and gives the formats and the answers that it printed."""
    work = tmp_path_factory.mktemp("jdbc")
    subprocess.run(["javac", "-cp", JDBC_DRIVER, "-d", work, Path(__file__).parent / "jdbc/Probe.java"], check=True)

    def run(cluster, options, lines):
        url = f"jdbc:postgresql://127.0.0.1:{cluster.port}/{servers[0].name}?user=reader&password={PASSWORD}&{options}"
        (work / "queries").write_text("".join("\t".join(line) + "\n" for line in lines), encoding="utf-8")
        command = ["java", "-cp", f"{JDBC_DRIVER}:{work}", "Probe", url, work / "queries"]
        return zip(
            *(line.split("\t") for line in subprocess.check_output(command, text=True).splitlines()), strict=True
        )

    return run


@pytest.mark.parametrize("server", ["primary", "standby"])
@pytest.mark.parametrize("binary", [False, True], ids=["text", "binary"])
def test_jdbc(servers, cases, jdbc, server, binary):
    _, clusters = servers
    options = "prepareThreshold=-1" if binary else "binaryTransfer=false"
    lines = [
        [sql, *(f"{type(value).__name__}:{value.hex() if isinstance(value, bytes) else value}" for value in parameters)]
        for sql, parameters, _ in cases
    ]
    formats, answers = jdbc(clusters[server], options, lines)
    assert_answers(answers, cases)
    assert ("1" in "".join(formats)) == binary


def test_jdbc_metadata_carries_the_comments(servers, jdbc):
    lines = [["remarks", "function", "hll_estimate"], ["remarks", "table", "visits_1_day"]]
    _, (function, view) = jdbc(servers[1]["standby"], "", lines)
    assert "distinct values" in function
    assert "do not add up" in view


def test_a_dashboard_reads_only_the_days_that_it_asks_for(servers):
    db, clusters = servers
    reader = clusters["standby"].connect(db.name, "reader")
    query = "SELECT hll_estimate_agg(user_id) FROM visits_1_day_sketches WHERE bucket = '2024-03-20 00:00+00'"
    plan, groups = reader.plan(query, "ANALYZE"), db.value(query.replace("hll_estimate_agg(user_id)", "count(*)"))
    assert re.search(rf"RollupScan.* rows={groups}(\.00)? loops=1\)", plan) and "Rows Removed" not in plan


def test_psql_shows_the_comments(servers):
    db, clusters = servers
    assert "hold together" in clusters["standby"].psql(db.name, r"\df+ hll_estimate_agg")


@pytest.mark.parametrize(
    ("view", "column", "advice"),
    [
        ("visits_1_day", "distinct_user_id", "never add"),
        ("visits_1_day_sketches", "user_id", "hll_estimate_agg(user_id)"),
    ],
)
def test_each_column_of_a_view_says_how_to_regroup_it(servers, view, column, advice):
    query = "SELECT attname, col_description(attrelid, attnum) FROM pg_attribute WHERE attrelid = %s::regclass"
    comments = dict(servers[0].rows(query, [view]))
    expected = {"bucket": "AT TIME ZONE 'UTC'", "tenant": "dimension", "region": "dimension", column: advice}
    expected |= {"amount": "sum of amount", "events": "source rows", "is_final": "watermark"}
    assert comments.keys() == expected.keys()
    assert [name for name, words in expected.items() if words not in comments[name]] == []
