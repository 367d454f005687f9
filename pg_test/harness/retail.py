"""The Online Retail data, which is not part of the project. RETAIL_DATA names the file."""

import gzip
import os
from pathlib import Path

from .cluster import ROOT
from .database import Database

DATA = Path(os.environ.get("RETAIL_DATA", ROOT.parent / "shared/data/online_retail.csv.gz"))


def load(db: Database) -> None:
    """Fills table `sales`, as the retail example does."""
    db.run((ROOT / "examples/retail/table.sql").read_text())
    with db.connection.cursor().copy("COPY retail_lines FROM STDIN (FORMAT csv, HEADER match)") as copy:
        copy.write(gzip.decompress(DATA.read_bytes()))
