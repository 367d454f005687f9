"""An earlier release and this build get the same rows and the same random questions, and must answer alike.

TEST_SCALE=20 tries twenty times as many histories.
"""

import json
import os
import random
from collections import Counter
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import psycopg
import pytest

SCALE = int(os.environ.get("TEST_SCALE", 1))
# Each zone's clocks change within the 24 days that follow, if they ever do.
ZONES = [
    ("UTC", "2024-02-20"),
    ("America/New_York", "2024-10-22"),
    ("Australia/Lord_Howe", "2024-03-24"),
    ("America/Havana", "2024-02-25"),
    ("Asia/Kathmandu", "2023-12-20"),
]
DAYS = 24
LEVELS = [
    ["1 hour", "1 day"],
    ["15 minutes", "1 hour", "1 day", "1 week"],
    ["1 hour", "1 day", "1 week", "1 month"],
    ["1 hour", "6 hours", "2 days"],
]
GRANTS = {
    "one_tenant": """filter => '{"tenant": 1}', sketches => true, top_values => true""",
    "large_groups": "min_group_size => 3, sketches => true, top_values => true",
    "numbers_only": """filter => '{"tenant": [0, 2, null], "region": "eu"}', min_group_size => 2""",
}
FILTERS = [
    *[None] * 4,
    {"tenant": 0},
    {"tenant": 1},
    {"tenant": None},
    {"tenant": [1, 2, 40, None]},
    {"tenant": []},
    {"region": "eu"},
    {"region": ["us", None, "label 3"]},
    {"tenant": 2, "region": ["eu", "label 3"]},
]
BAD_FILTERS = [{"tenant": "one"}, {"nothing": 1}, [1]]
CONDITIONS = ["true", "tenant = 1", "tenant IN (0, 2)", "tenant IS NULL", "tenant > 30", "region = 'eu'", "events > 1"]


def outcome(session, sql):
    try:
        return session.rows(sql)
    except psycopg.Error as error:
        assert error.sqlstate and not error.sqlstate.startswith(("XX", "42601", "42P01", "42883")), (sql, error)
        return error.sqlstate


class History:
    def __init__(self, seed, old, new):
        self.random = random.Random(seed)
        self.zone, first_day = ZONES[seed % len(ZONES)]
        self.levels = LEVELS[seed % len(LEVELS)]
        self.start = datetime.fromisoformat(first_day).replace(tzinfo=UTC)
        self.horizon = self.start
        self.old, self.new = old, new
        self.sessions = [(old, new)] * 3
        self.outcomes = Counter()

    def do(self, sql):
        self.old.run(sql)
        self.new.run(sql)

    def moment(self, since=None):
        """A time that is often, but not always, on a boundary of the rollup's zone."""
        since = since or self.start - timedelta(1)
        at = since + (self.start + timedelta(DAYS + 1) - since) * self.random.random()
        fields = ["microsecond", "second", "minute", "hour"][: self.random.choice([0, 2, 3, 3, 4, 4, 4])]
        return max(since, at.astimezone(ZoneInfo(self.zone)).replace(**dict.fromkeys(fields, 0)).astimezone(UTC))

    def range(self, since=None):
        return sorted([self.moment(since), self.moment(since)])

    def insert(self, rows, starts, span, tenant=None, region="(ARRAY['eu', 'us', NULL])[n % 3 + 1]"):
        """There are fewer products than counters, so top values do not depend on the order of merging."""
        salt = self.random.randrange(1000)
        tenant = tenant or "nullif(CASE n % 2 WHEN 0 THEN n / 2 % 4 ELSE n / 2 % 47 END, 3)"
        self.do(f"""
            INSERT INTO events
            SELECT timestamptz '{starts}' + interval '{span.total_seconds()} seconds' * n / {rows}, {tenant}, {region},
                   nullif(abs(hashint4(n + {salt}) % 3000), 0), n % 7 * 0.25, 'sku ' || n * n % 23
            FROM generate_series(0, {rows - 1}) n
        """)

    def create(self):
        self.do("""
            CREATE TABLE events (at timestamptz, tenant int, region text, user_id bigint, amount numeric, sku text);
            CREATE INDEX ON events (at)
        """)
        self.insert(2500, self.start, timedelta(DAYS))
        self.do(f"""
            SELECT sketch.create_rollup('visits', 'events', 'at', '{{user_id}}', '{{tenant,region}}', '{{amount}}',
                levels => ARRAY{self.levels}::interval[], time_zone => '{self.zone}', topk_columns => '{{sku}}',
                max_groups => 12, log2m => {self.random.choice([8, 14])})
        """)
        for name, grant in GRANTS.items():
            role = f"{name}_{self.new.name}"
            self.do(f"CREATE ROLE {role} LOGIN; SELECT sketch.grant_reader('visits', '{role}', {grant})")
            self.sessions.append((self.old.connect(role), self.new.connect(role)))

    def refresh(self):
        self.do("CALL sketch.refresh('visits')")

    def change(self):
        starts, ends = self.range(self.horizon + timedelta(2))
        tenants = self.random.choice(["tenant = 1", "tenant IS NULL", "tenant < 3", "user_id % 5 = 0"])
        verb = self.random.choice(["DELETE FROM events", "UPDATE events SET tenant = 2, amount = amount + 1"])
        self.do(f"{verb} WHERE at >= '{starts}' AND at < '{ends}' AND {tenants}")

    def add_late_rows(self):
        for tenant in [None, "1"]:
            self.insert(self.random.choice([1, 60]), self.moment(), timedelta(hours=9), tenant)

    def run_away(self):
        span = timedelta(hours=self.random.choice([0.1, 20]))
        self.insert(30, self.moment(), span, self.random.choice(["1", "2", "NULL"]), "'label ' || n")

    def drop_old_buckets(self):
        retention = {level: f"{self.random.randint(2, 18)} days" for level in self.random.sample(self.levels[:-1], 1)}
        self.do(f"SELECT sketch.alter_rollup('visits', retention => '{json.dumps(retention)}')")
        self.refresh()

    def expire(self):
        expire = f"SELECT sketch.expire('visits', '{self.start + timedelta(self.random.uniform(5, 12))}')"
        self.horizon = self.old.value(expire)
        assert self.new.value(expire) == self.horizon
        self.do(f"DELETE FROM events WHERE at < '{self.horizon}'")

    def view_question(self):
        choice, level = self.random.choice, self.random.choice(self.levels)
        starts, ends = self.range()
        times = choice(
            [
                "true",
                f"bucket >= '{starts}' AND bucket < '{ends}'",
                f"bucket > date '{starts.date()}' AND bucket <= date '{ends.date()}'",
                f"bucket::date = '{starts.date()}'",
                f"date_trunc('week', bucket AT TIME ZONE '{self.zone}') >= '{starts.date()}'",
            ]
        )
        suffix, columns, groups = choice(
            [
                ("", "*", ""),
                ("", "bucket, is_final, sum(events), sum(amount), sum(values_in_sku)", "GROUP BY 1, 2"),
                ("", "region, count(*), sum(distinct_user_id), max(bucket)", "GROUP BY 1"),
                ("_sketches", "tenant, hll_merge_agg(user_id)", "GROUP BY 1"),
                ("_sketches", "hll_estimate_agg(user_id), sum(events)", ""),
            ]
        )
        # The earlier release leaves dropped buckets out of its views.
        kept = self.old.value(
            "SELECT max(lower(part))::text FROM sketch_internal.level, unnest(kept) part WHERE name = %s", [level]
        )
        view = f"visits_{level.replace(' ', '_')}{suffix}"
        bound = "" if kept in (None, "-infinity") else f"AND bucket >= '{kept}'"
        return f"SELECT {columns} FROM {view} WHERE {times} AND {choice(CONDITIONS)} {bound} {groups}"

    def question(self, kind, may_be_malformed):
        choice = self.random.choice
        starts, ends = self.range()
        starts, ends = choice([(starts, ends)] * 16 + [(starts, starts)] + [(ends, starts)] * may_be_malformed)
        finite = f"'{starts}', '{ends}'"
        times = choice([finite] * 5 + [f"'-infinity', '{ends}'", f"'{starts}', 'infinity'", "'-infinity', 'infinity'"])
        filter = choice(FILTERS)
        if may_be_malformed and self.random.random() < 0.1:
            # Which of two faults is reported does not matter, so this range can always be answered.
            filter, times, finite = choice(BAD_FILTERS), *["'2025-03-01', '2025-03-02'"] * 2
        filter = "filter => " + ("NULL" if filter is None else f"'{json.dumps(filter)}'")
        group_by = "group_by => " + choice(["'{}'", "'{}'", "'{tenant}'", "'{region}'", "'{region,tenant}'"])
        if kind == "view":
            return self.view_question()
        if kind == "between":
            return f"SELECT tenant, region, user_id, amount, events FROM visits_between({times}, {filter})"
        if kind == "count":
            return f"SELECT sketch.count_distinct('visits', 'user_id', {times}, {filter})"
        if kind == "series":
            step = choice(["'6 hours'", "'1 day'", "'1 day'", "'2 days'", "'1 week'", "'1 month'"])
            lookback = choice(["NULL"] * 4 + ["'3 days'", "'1 week'", "'36 hours'", "'1 month'"])
            return (
                f"SELECT * FROM sketch.series('visits', 'user_id', {finite}, {step}, {lookback}, {group_by}, {filter})"
            )
        if kind == "top":
            return f"SELECT * FROM sketch.top_values('visits', 'sku', {times}, {choice([2, 50])}, {group_by}, {filter})"
        return f"SELECT level, starts::text, ends::text FROM sketch.plan('visits', {times})"

    def ask(self):
        for kind in ["view", "view", "between", "count", "count", "series", "top", "plan"]:
            sessions = self.random.choice(self.sessions)
            sql = self.question(kind, may_be_malformed=sessions[1] is self.new)
            zone = self.random.choice([self.zone, "UTC", "America/St_Johns"])
            for session in sessions:
                session.run(f"SET TIME ZONE '{zone}'")
            old, new = (outcome(session, sql) for session in sessions)
            self.outcomes["error" if isinstance(old, str) else "answer"] += 1
            if kind == "view" and old == "54000" and isinstance(new, list):
                # The earlier release also fails on a runaway tenant's lost groups where the query does not need them.
                continue
            if kind in ("view", "between") and isinstance(old, list) and isinstance(new, list):
                old, new = Counter(old), Counter(new)
            assert new == old, f"as {sessions[1].value('SELECT current_user')} in {zone}: {sql}"


@pytest.mark.parametrize("seed", range(5 * SCALE))
def test_random_questions_get_the_same_answers(old, db, seed):
    history = History(seed, old, db)
    history.create()
    history.ask()
    history.refresh()
    steps = [history.change, history.add_late_rows, history.run_away, history.drop_old_buckets, history.expire]
    history.random.shuffle(steps)
    for step in [*steps, history.add_late_rows, history.change, history.refresh]:
        step()
        history.ask()
    assert history.outcomes["answer"] > history.outcomes["error"] / 2
