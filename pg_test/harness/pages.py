"""The ```sql blocks of the README and the docs, as checks.

A statement followed by `-- => a | b` lines must return those rows, as psql prints them unaligned.
One followed by `-- => ERROR 22000` must raise that SQLSTATE.
A block fenced as ```sql no-run needs something that the test database lacks, and is skipped.
"""

import re
from collections.abc import Iterator
from pathlib import Path

from .cluster import ROOT
from .database import Database

BLOCK = re.compile(r"^```sql\n(.*?)^```", re.M | re.S)
STATEMENT = re.compile(r"(.*?;)(?:[ \t]*--(?! =>)[^\n]*)?[ \t]*\n((?:-- =>[^\n]*\n)*)", re.S)
README = ROOT / "README.md"


def blocks(page: Path) -> list[str]:
    return BLOCK.findall(page.read_text())


PAGES = [page for page in [README, *sorted(ROOT.glob("docs/*.md"))] if blocks(page)]


def statements(*blocks: str) -> Iterator[tuple[str, list[str]]]:
    """Each statement, with the lines that it must print."""
    sql, checked = "", 0
    for text, comments in (found for block in blocks for found in STATEMENT.findall(block)):
        sql += text + "\n"
        if sql.count("$$") % 2 == 0:
            yield sql, [line.removeprefix("-- =>").strip() for line in comments.splitlines()]
            sql, checked = "", checked + len(comments.splitlines())
    assert checked == sum(block.count("-- =>") for block in blocks) > 0


def printed_rows(db: Database, sql: str) -> list[str]:
    result = db.connection.execute(sql).pgresult
    assert result
    cells = [[result.get_value(row, field) for field in range(result.nfields)] for row in range(result.ntuples)]
    return [" | ".join((cell or b"").decode() for cell in row).strip() for row in cells]


def check(db: Database, sql: str, expected: list[str]) -> None:
    if expected and expected[0].startswith("ERROR "):
        db.fails(expected[0].split()[1], sql)
    elif expected:
        assert printed_rows(db, sql) == expected, sql
    else:
        db.run(sql)
