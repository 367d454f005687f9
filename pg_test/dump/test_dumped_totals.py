"""Totals pass through a dump whole, or are made again, or stop every answer."""

import pytest

from dump_support import dump, restore
from rollup_support import check, refresh
from totals_support import TOTALS, check_totals, crowd, crowded


@pytest.mark.parametrize("horizon", [None, "2024-03-02"])
@pytest.mark.parametrize("options", [[], [f"--exclude-table-data={TOTALS}"]])
def test_totals_are_restored_or_made_again(db, cluster, options, horizon):
    crowded(db)
    if horizon:
        db.run("SELECT sketch.expire('visits', %s)", [horizon])
    restored = restore(dump(db, *options), cluster.database(extension=False), "--jobs=3")
    check_totals(restored, only=not options)
    check(restored, units=["day"])
    refresh(restored)
    check_totals(restored)
    restored.close()


def test_totals_that_were_cut_short_answer_nothing(db, cluster):
    crowd(crowded(db), "2024-03-04 00:00+00", hours=300)
    db.run("SELECT sketch.expire('visits', '2024-03-02')")
    archive, restored = dump(db), cluster.database(extension=False)
    restore(archive, restored, "--section=pre-data", "--section=data")
    restored.run(f"DELETE FROM {TOTALS} WHERE ctid = (SELECT max(ctid) FROM {TOTALS})")
    assert restored.value(f"SELECT count(*) FROM {TOTALS}") > 1000
    restore(archive, restored, "--section=post-data")
    restored.fails("55000", "SELECT visits_between()", says=TOTALS)
    restored.run(f"TRUNCATE {TOTALS}")
    refresh(restored)
    check_totals(restored)
    restored.close()
