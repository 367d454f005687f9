"""Runs the ```sql blocks of each page in order, in one fresh database. See harness/pages.py for what they can say."""

import pytest

from harness import pages


@pytest.mark.parametrize("page", pages.PAGES, ids=lambda page: page.name)
def test_examples_give_what_the_page_says(cluster, page):
    blocks = pages.blocks(page)
    db = cluster.database(extension=not any(block.startswith("CREATE EXTENSION pg_sketch") for block in blocks))
    for sql, expected in pages.statements(*blocks):
        pages.check(db, sql, expected)
    db.close()
