"""Random changes to a rollup made by change_support.aged, with a model of what each column must cover."""

import random
from datetime import UTC, datetime, timedelta

from change_support import alter_sql
from rollup_support import assert_same, refresh

START = datetime(2024, 3, 1, tzinfo=UTC)
OPTIONAL = {
    "sum_columns": ("amount", "sum(amount)", "sum(amount)"),
    "min_columns": ("amount", "min(min_amount)", "min(amount)"),
    "max_columns": ("note", "max(max_note)", "max(note)"),
}


def moment(rng):
    return START + timedelta(minutes=rng.randrange(61 * 1440))


def listed(names):
    return "{" + ",".join(names) + "}"


class Workload:
    def __init__(self, db, seed):
        self.db, self.rng, self.log2m = db, random.Random(seed), 14
        self.units = ["hour", "day", "week", "month"]
        self.horizon = db.value("SELECT horizon FROM sketch.rollups WHERE name = 'visits'")
        # From when each is covered, if not always.
        self.dimensions, self.measures = {"tenant": None, "region": None}, {"sum_columns": None}

    def insert(self):
        rng = self.rng
        self.db.run(
            """WITH new AS (INSERT INTO events SELECT %s + n * interval '1 second', %s, %s, %s + n, n, 'n' || n
                            FROM generate_series(0, 3) n RETURNING *) INSERT INTO history TABLE new""",
            [moment(rng), rng.choice([1, 2, None]), rng.choice([*"abc", None]), rng.randrange(400)],
        )

    def change(self):
        """SQL for a change, which may run twice."""
        rng, arguments = self.rng, {}
        if rng.random() < 0.15:
            return "ALTER TABLE events ALTER " + rng.choice(
                ["tenant TYPE bigint", "region TYPE varchar", "note TYPE text"]
            )
        for what in rng.sample(["dimensions", "measure", "levels", "log2m"], rng.choice([1, 1, 2, 3])):
            if what == "dimensions":
                names = rng.sample(["tenant", "region", "note"], rng.choice([0, 1, 2, 2, 3, 3]))
                self.dimensions = {name: self.dimensions.get(name, self.horizon) for name in names}
                arguments["dimensions"] = listed(names)
            elif what == "measure":
                kind = rng.choice(list(OPTIONAL))
                if self.measures.pop(kind, "absent") == "absent":
                    self.measures[kind] = self.horizon
                arguments[kind] = listed([OPTIONAL[kind][0]] if kind in self.measures else [])
            elif what == "levels":
                self.units = ["hour", "day", *rng.sample(["week", "month"], rng.randrange(3))]
                extra = rng.sample(["20 minutes", "6 hours"], rng.randrange(3))
                arguments["levels"] = listed([f"1 {unit}" for unit in self.units] + extra)
            else:
                self.log2m = arguments["log2m"] = max(12, self.log2m - 1)
        return alter_sql(**arguments, drop_history=True)

    def step(self):
        rng, db = self.rng, self.db
        ahead = f"at >= '{self.horizon}' AND user_id % 20 = {rng.randrange(20)}"
        action = rng.choice(["change"] * 4 + ["insert"] * 2 + ["update", "delete", "refresh", "batch", "expire"])
        if action == "change":
            db.run(self.change())
        elif action == "insert":
            self.insert()
        elif action == "update":
            change = f"at = '{moment(rng)}', tenant = {rng.randrange(3)}, note = 'moved'"
            db.run(f"UPDATE events SET {change} WHERE {ahead}; UPDATE history SET {change} WHERE {ahead}")
        elif action == "delete":
            db.run(f"DELETE FROM events WHERE {ahead}; DELETE FROM history WHERE {ahead}")
        elif action == "refresh":
            refresh(db, batch_rows=500)
        elif action == "batch":
            db.run("SELECT sketch_store.refresh_step('visits', '-infinity', 200, now())")
        else:
            before = self.horizon + timedelta(hours=rng.randrange(60))
            self.horizon = db.value("SELECT sketch.expire('visits', %s)", [before])
            db.run("DELETE FROM events WHERE at < %s", [self.horizon])

    def check(self):
        """Some columns of one level equal exact SQL wherever they are covered, and are an error before that."""
        rng, unit = self.rng, self.rng.choice(self.units)
        keys = rng.sample(list(self.dimensions), rng.randrange(len(self.dimensions) + 1))
        kinds = rng.sample(list(self.measures), rng.randrange(len(self.measures) + 1))
        starts = [self.dimensions[key] for key in keys] + [self.measures[kind] for kind in kinds]
        since = max(filter(None, starts), default="-infinity")
        grouped, bucket = "".join(f", {key}" for key in keys), f"date_trunc('{unit}', at, 'UTC')"
        ours, exact = ("".join(f", {OPTIONAL[kind][side]}" for kind in kinds) for side in (1, 2))
        ours = f"SELECT bucket{grouped}, hll_merge_agg(user_id), sum(events){ours} FROM visits_1_{unit}_sketches"
        assert_same(
            self.db,
            f"{ours} WHERE bucket >= '{since}' GROUP BY 1{grouped}",
            f"SELECT {bucket}{grouped}, hll_add_agg(user_id, {self.log2m}), count(*){exact} FROM history"
            f" WHERE {bucket} >= '{since}' GROUP BY 1{grouped}",
        )
        if since != "-infinity":
            self.db.fails("55000", f"{ours} GROUP BY 1{grouped}", says="covers column")
        assert_same(self.db, "SELECT sum(events) FROM visits_between()", "SELECT count(*) FROM history")
        every = "".join(f", {key}" for key in self.dimensions)
        repeated = (
            f"SELECT FROM visits_1_{unit} WHERE bucket >= '{self.horizon}' GROUP BY bucket{every} HAVING count(*) > 1"
        )
        assert self.db.rows(repeated) == []
