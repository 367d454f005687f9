"""A sum keeps every digit that its summands print with."""

from privacy_support import EXACT_SUMS, SUMMANDS, SUMS
from rollup_support import assert_same


def test_no_type_loses_a_digit_in_any_session(db):
    db.run(f"SET extra_float_digits = -3; {SUMMANDS}; RESET extra_float_digits")
    assert db.column("SELECT r::text FROM sums_1_day ORDER BY bucket") == ["1234567", "12345.67", "NaN"]
    assert_same(db, SUMS, EXACT_SUMS)
    db.run("SELECT sketch.expire('sums', '2024-02-01')")
    db.run("INSERT INTO s SELECT at + '7 days', u, renamed, d, m, w, n, i FROM s")
    assert_same(db, SUMS, EXACT_SUMS)
    db.run("CALL sketch.refresh('sums')")
    assert_same(db, SUMS, EXACT_SUMS)
