"""The demo and the retail example, run as a user runs them."""

import gzip
import random
import re
import subprocess
from datetime import datetime, timedelta

import pytest

from harness import retail
from harness.cluster import ROOT

HEADER = "InvoiceNo,StockCode,Description,Quantity,InvoiceDate,UnitPrice,CustomerID,Country\n"


def throwaway(*command):
    return subprocess.run([ROOT / "scripts/throwaway.sh", *command], capture_output=True, text=True)


def printed_rows(done):
    """The rows of psql's tables, with an empty one for each line between them."""
    assert done.returncode == 0, done.stderr
    lines = [line for line in done.stdout.splitlines() if not line.startswith("--")]
    return [[cell.strip() for cell in line.split("|")] if " |" in line else [""] for line in lines]


def table_under(rows, *heading):
    start = next(place for place, row in enumerate(rows) if tuple(row[: len(heading)]) == heading)
    return rows[start + 1 : rows.index([""], start)]


def row_after(rows, *heading):
    return table_under(rows, *heading)[0]


def test_the_demo_prints_estimates_beside_exact_counts_and_cleans_up():
    steps = [f"--file={step}" for step in sorted(ROOT.glob("examples/demo/*.sql"))]
    done = throwaway("psql", "-Xq", "-vON_ERROR_STOP=1", *steps, "-c", r"\echo server in :HOST")
    rows = printed_rows(done)

    _, exact, estimate, *_ = row_after(rows, "question", "exact", "estimate")
    assert int(exact) > 500_000 and int(estimate) == pytest.approx(int(exact), rel=0.025)
    _, _, missed, flagged = row_after(rows, "names", "bytes")
    assert int(missed) == 0 and 0 < int(flagged) <= 1000
    assert row_after(rows, "user_42", "john") == ["t", "f"]
    assert [row[1] for row in rows if row[0] in ("username_exists", "B-tree")] == ["1000", "1000"]
    exact, estimate, *_ = row_after(rows, "exact", "from_rollup")
    assert int(exact) > 500_000 and int(estimate) == pytest.approx(int(exact), rel=0.025)
    assert row_after(rows, "users_of_tenant_6")[0] == "1"
    assert not (ROOT / re.search(r"server in (\S+)", done.stdout)[1]).parent.exists()


@pytest.fixture(scope="module")
def rows():
    if not retail.DATA.exists():
        pytest.skip("the retail data is not there; RETAIL_DATA names it")
    return printed_rows(throwaway(ROOT / "examples/retail/run.sh", retail.DATA))


def test_the_retail_example_reconciles_with_the_published_figures(rows):
    customers, about_customers, invoices, about_invoices = map(int, row_after(rows, "customers_in_37_days"))
    assert (customers, about_customers, invoices, about_invoices) == (1646, 1646, 3165, pytest.approx(3165, rel=0.02))
    groups, lines, customers, about_customers, invoices, about_invoices = map(int, row_after(rows, "groups", "lines"))
    assert (groups, lines, customers, invoices) == (1716, 541_909, 4372, 25_900)
    assert (about_customers, about_invoices) == pytest.approx((4372, 25_900), rel=0.02)
    buyers, exact_buyers, revenue, exact_revenue = map(float, row_after(rows, "buyers", "exact_buyers"))
    assert exact_buyers > 1000 and buyers == pytest.approx(exact_buyers, rel=0.02) and revenue == exact_revenue
    grains = {(row[0], row[1]): row[2:] for row in rows if row[0] in ("day", "month", "country") and len(row) == 6}
    for measure in "customers", "invoices":
        assert grains["day", measure] == ["305", "305", "305", "0.00%"]
        assert (grains["month", measure][0], grains["country", measure][0]) == ("13", "38")
        assert all(float(grains[grain, measure][3].rstrip("%")) < 2 for grain in ("month", "country"))


@pytest.fixture
def made_up_rows(tmp_path):
    rng, path = random.Random(1), tmp_path / "made up.csv"
    goods = ["CHRISTMAS TREE", "RED BAG", "RED CANDLE", "CAKE TIN", "RED MUG", "TIN BOX", "WHITE LANTERN"]
    lines = [HEADER]
    for invoice in range(2900):
        at, item = datetime(2010, 12, 1, 8) + timedelta(hours=3.08 * invoice), rng.randrange(7)
        lines.append(f"{invoice},{71047 + item},{goods[item]},{item + 1},{at},1.25,{rng.randrange(400)}.0,France\n")
    path.write_text("".join(lines))
    return printed_rows(throwaway(ROOT / "examples/retail/run.sh", path))


@pytest.mark.parametrize("source", ["rows", "made_up_rows"])
def test_the_warehouse_stands_beside_its_exact_answers(request, source):
    rows = request.getfixturevalue(source)
    categories = table_under(rows, "category", "buyers")
    assert len(categories) == 6
    for _, buyers, exact_buyers, ratio, exact_ratio in categories:
        assert (float(buyers), float(ratio)) == pytest.approx((float(exact_buyers), float(exact_ratio)), rel=0.02)
    moved_to, buyers, exact_buyers = row_after(rows, "moved_to")
    assert moved_to == "lanterns" and buyers == exact_buyers != "0"

    active = table_under(rows, "active_on")
    assert len(active) == 9 and all(
        int(row[2]) == pytest.approx(int(row[3]), abs=1) and int(row[3]) > 0 for row in active
    )
    retained = table_under(rows, "retained_in")
    assert len(retained) == 12 and all(int(row[2]) <= int(row[4]) <= int(row[3]) for row in retained)
    keywords = table_under(rows, "week_of")
    assert len(keywords) == 9 and all(0 < int(row[2]) <= int(row[4]) <= int(row[3]) for row in keywords)
    live = table_under(rows, "live_at")
    assert len(live) == 3 and all(row[1] == row[2] != "0" and row[3] == row[4] for row in live)


@pytest.mark.parametrize(
    "text, complaint",
    [
        (HEADER + "1,A,mug,2,01/02/2011 10:00,1.5,7.0,France\n", "01/02/2011"),
        (HEADER + "1,A,mug,2,12/1/10 8:26,1.5,7.0,France\n", "12/1/10"),
        (HEADER + "Total,,,2,,1.5,,\n", "row 2"),
        (HEADER.replace("StockCode", "Item"), "no column StockCode"),
    ],
)
def test_the_retail_example_refuses_a_file_that_it_could_misread(tmp_path, text, complaint):
    path = tmp_path / "odd name.csv.gz"
    path.write_bytes(gzip.compress(text.encode()))
    done = throwaway(ROOT / "examples/retail/run.sh", path)
    assert done.returncode != 0 and complaint in done.stderr


def test_the_retail_example_reads_a_file_as_a_spreadsheet_saves_it(tmp_path):
    path = tmp_path / "saved.csv"
    path.write_text(
        "\ufeffcountry;invoiceno;stockcode;description;quantity;invoicedate;unitprice;customerid\r\n"
        '"France";"1";"A";"mug; blue";"2";"2011-02-01 10:00";"1.5";""\r\n;;;;;;;\r\n'
        "France; 1; B; cup; 1; 2011/02/01 10:00; 2; 7.0\r\n\r\n"
    )
    rows = printed_rows(throwaway(ROOT / "examples/retail/run.sh", path))
    assert row_after(rows, "groups", "lines") == ["1", "2", "1", "1", "1", "1"]
