"""Runs the ```sql blocks of each page in order, in one fresh database.

A statement followed by `-- => a | b` lines must return those rows, as psql prints them unaligned.
One followed by `-- => ERROR 22000` must raise that SQLSTATE.
A block fenced as ```sql no-run needs something that the test database lacks, and is skipped.
"""

import re

import pytest

from harness.cluster import ROOT

BLOCK = re.compile(r"^```sql\n(.*?)^```", re.M | re.S)
STATEMENT = re.compile(r"(.*?;)(?:[ \t]*--(?! =>)[^\n]*)?[ \t]*\n((?:-- =>[^\n]*\n)*)", re.S)
PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if page.exists()]


def statements(block):
    sql = ""
    for text, comments in STATEMENT.findall(block):
        sql += text + "\n"
        if sql.count("$$") % 2 == 0:
            yield sql, [line.removeprefix("-- =>").strip() for line in comments.splitlines()]
            sql = ""


def printed_rows(db, sql):
    result = db.connection.execute(sql).pgresult
    cells = [[result.get_value(row, field) for field in range(result.nfields)] for row in range(result.ntuples)]
    return [" | ".join((cell or b"").decode() for cell in row).strip() for row in cells]


@pytest.mark.parametrize("page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name)
def test_examples_give_what_the_page_says(cluster, page):
    text = page.read_text()
    blocks = BLOCK.findall(text)
    db = cluster.database(extension=not any(block.startswith("CREATE EXTENSION pg_sketch") for block in blocks))
    checked = 0
    for sql, expected in (statement for block in blocks for statement in statements(block)):
        if expected and expected[0].startswith("ERROR "):
            db.fails(expected[0].split()[1], sql)
        elif expected:
            assert printed_rows(db, sql) == expected, sql
        else:
            db.run(sql)
        checked += len(expected)
    db.close()
    assert checked == sum(block.count("-- =>") for block in blocks) > 0
