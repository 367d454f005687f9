"""A rollup of an earlier release gets its totals from refreshes."""

import pytest

from dump_support import dump, restore
from rollup_support import refresh
from totals_support import TOTALS, check_totals, crowded


@pytest.mark.parametrize("way", ["update", "dump", "clean"])
def test_refreshes_add_totals_a_batch_at_a_time(old, cluster, way):
    crowded(old).run("SELECT sketch.expire('visits', '2024-03-02')")
    archive = dump(old)
    old.cluster.installation.install()
    db = old.connect()
    db.run("ALTER EXTENSION pg_sketch UPDATE")
    if way == "dump":
        db = restore(archive, cluster.database(extension=False))
    elif way == "clean":
        refresh(db)
        restore(archive, db, "--clean")
    check_totals(db, only="false")
    refresh(db, batch_rows=3000)
    assert db.value(f"SELECT count(DISTINCT bucket) FROM {TOTALS} WHERE level = 1") == 26
    for _ in range(2):
        refresh(db, batch_rows=3000)
    check_totals(db)
    assert db.rows("TABLE sketch_internal.owed_totals") == []
    db.close()
