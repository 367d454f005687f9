"""Random queries on the views and the _between function, held against the same queries on plain tables.

TEST_SCALE=20 tries twenty times as many.
"""

import os
import random
import re
from datetime import timedelta

import pytest

from checks_support import new_role
from rollup_support import create_events, create_rollup, refresh
from view_queries_support import CHANGES, GROUPS, ICU_GROUPS, PIECES, QUERIES, REGIONS, STRETCHES, TIMES, ZONES
from view_support import assert_same_rows, create_exact, new_reader, on_exact, shared_database

SCALE = int(os.environ.get("TEST_SCALE", 1))
JOIN_METHODS = [
    "",
    "SET enable_hashjoin = off; SET enable_mergejoin = off; SET enable_material = off",
    "SET enable_nestloop = off",
    "SET enable_nestloop = off; SET enable_hashjoin = off; SET enable_hashagg = off",
]
VALUE_TYPES = {"instant": "timestamptz", "timestamp": "timestamp", "date": "date", "tenant": "int"}
VALUE_TYPES |= dict.fromkeys(["zone", "unit", "region"], "text")


class Query:
    """A template, filled in. Each value is a literal, a sub-select or a parameter."""

    def __init__(self, random, pieces, template):
        self.random, self.pieces, self.parameters = random, pieces, []
        self.forms = random.choice([["literal"], ["literal"], ["parameter"], ["literal", "select", "parameter"]])
        self.sql = self.fill(template)

    def fill(self, template):
        return re.sub(r"<(\w+)>", lambda match: self.piece(match[1]), template)

    def piece(self, name):
        if name in self.pieces:
            return self.fill(self.random.choice(self.pieces[name]))
        form = self.random.choice(self.forms)
        if form == "parameter":
            self.parameters.append(name)
            return f"${len(self.parameters)}::{VALUE_TYPES[name]}"
        return f"(SELECT {self.literal(name)})" if form == "select" else self.literal(name)

    def literal(self, name):
        choice, randrange = self.random.choice, self.random.randrange
        anywhere = choice(STRETCHES) + timedelta(hours=randrange(5 * 24))
        at = choice([anywhere, choice(CHANGES) + timedelta(hours=randrange(9))])
        at += choice([timedelta(0)] * 4 + [timedelta(minutes=30), timedelta.resolution, -timedelta.resolution])
        value = {
            "instant": f"{at}+00",
            "timestamp": at,
            "date": at.date(),
            "tenant": choice([1, 1, 2, randrange(50)]),
            "zone": choice(ZONES),
            "unit": choice(["hour", "day", "day", "week", "month"]),
            "region": choice(REGIONS),
        }[name]
        return f"'{value}'::{VALUE_TYPES[name]}"

    def check(self, session, schema, settings):
        """A prepared plan runs twice, since it must not keep what it worked out from its first parameters."""
        statements = [self.sql, on_exact(self.sql, schema)]
        if not self.parameters:
            return self.compare(session, statements, settings)
        session.run("DEALLOCATE ALL; PREPARE ours AS {}; PREPARE exact AS {}".format(*statements))
        for _ in range(2):
            values = ", ".join(map(self.literal, self.parameters))
            self.compare(session, [f"EXECUTE {name}({values})" for name in ["ours", "exact"]], f"{settings}; {values}")

    def compare(self, session, statements, settings):
        question = f"{settings}\n{self.sql}"
        try:
            ours, exact = map(session.connection.execute, statements)
        except Exception as error:
            raise AssertionError(question) from error
        assert [column.type_code for column in ours.description] == [column.type_code for column in exact.description]
        ours, exact = ours.fetchall(), exact.fetchall()
        assert_same_rows(ours, exact, question)
        if re.search(r"ORDER BY [^()]*( LIMIT \d+)$", self.sql):
            assert ours == exact, question


def insert(db, rows, starts, span):
    """Tenant 1 has a quarter of the rows, and 47 others share the rest."""
    db.run(f"""
        INSERT INTO events
        SELECT timestamptz '{starts}+00' + interval '{span}' * n / {rows},
               CASE n % 4 WHEN 0 THEN 1 ELSE nullif(n % 47 + 2, 7) END, (ARRAY{REGIONS})[abs(hashint4(n) % 6)],
               nullif(n * 7919 % 401, 0), nullif(n % 10, 9) * 1.25
        FROM generate_series(0, {rows - 1}) n
    """)


PENDING = {
    "nothing": "",
    "one tenant": """
        UPDATE events SET amount = 7, region = 'us' WHERE tenant = 1 AND user_id % 9 = 0;
        INSERT INTO events VALUES ('2024-11-06 12:00+00', 1, 'eu', 1, 1), ('2024-03-01 12:00+00', 1, 'eu', 1, 1)
    """,
    "a few tenants": """
        UPDATE events SET tenant = 2, at = at + '5 hours' WHERE tenant = 1 AND user_id % 7 = 0;
        DELETE FROM events WHERE tenant = 3 OR tenant IS NULL AND at < '2024-06-01';
        INSERT INTO events VALUES ('2024-11-03 05:30+00', 49, 'eu', 1, 1)
    """,
    "many tenants": """
        DELETE FROM events WHERE at >= '2024-11-04 03:00+00' OR at < '2024-03-08 09:00+00';
        UPDATE events SET tenant = tenant + 1 WHERE at >= '2024-03-10 00:00+00' AND at < '2024-03-10 09:00+00';
        UPDATE events SET user_id = 5 WHERE user_id % 50 = 0
    """,
}
READERS = {
    "owner": (None, {}),
    "confined": ("""filter => '{"tenant": 1}'""", {"visible": "tenant = 1"}),
    "large_groups": ("min_group_size => 2", {"min_group_size": 2}),
}


@pytest.fixture(scope="module", params=zip(PENDING, ["America/New_York", "UTC"] * 2, strict=True), ids=lambda p: p[0])
def world(request, cluster):
    """A connection for each reader, and what the templates may use. Some hours are crowded, and most are not."""
    pending, zone = request.param
    with shared_database(cluster) as db:
        owner = new_role(db, "owner")
        create_events(owner)
        for stretch, change in zip(STRETCHES, CHANGES, strict=True):
            insert(owner, 500, stretch, "5 days")
            insert(owner, 400, change + timedelta(hours=4), "4 hours")
        create_rollup(owner, levels="{1 hour,1 day}", time_zone=zone, lateness="30 hours")
        refresh(owner)
        db.run(f"""
            CREATE TABLE tenants (id, name, home) AS
                VALUES (1, 'a', 'eu'), (1, 'b', 'us'), (2, 'c', 'EU'), (99, 'd', 'eu'), (NULL, 'e', NULL);
            CREATE TABLE days AS SELECT day, coalesce(day::timestamp AT TIME ZONE '{zone}', '2024-01-01') AS starts
                FROM unnest('{{2024-03-10,2024-11-03,2024-11-03,2024-07-01,NULL}}'::date[]) day;
            GRANT SELECT ON tenants, days TO PUBLIC;
            ANALYZE;
            {PENDING[pending]}
        """)
        has_icu = db.value("SELECT EXISTS (SELECT FROM pg_collation WHERE collname = 'und-x-icu')")
        if has_icu:
            db.run("CREATE COLLATION any_case (provider = icu, locale = 'und-u-ks-level2', deterministic = false)")
        sessions = {}
        for name, (grant, visible) in READERS.items():
            sessions[name] = new_reader(db, name, grant) if grant else owner
            create_exact(db, f"exact_{name}", zone=zone, **visible)
        yield pending, sessions, {**PIECES, "group": GROUPS + ICU_GROUPS * has_icu}


def check_templates(world, reader, templates):
    pending, sessions, pieces = world
    rng = random.Random(f"{pending} {reader} {templates[0]}")
    for template in templates * SCALE:
        settings = f"SET TIME ZONE '{rng.choice(ZONES)}'; {rng.choice(JOIN_METHODS)}"
        sessions[reader].run(f"RESET ALL; SET plan_cache_mode = force_generic_plan; {settings}")
        Query(rng, pieces, template).check(sessions[reader], f"exact_{reader}", settings)


@pytest.mark.parametrize("reader", READERS)
def test_each_kind_of_query(world, reader):
    check_templates(world, reader, QUERIES)


def test_each_condition(world):
    select = "SELECT bucket, sum(events) FROM <view> WHERE {} GROUP BY 1"
    check_templates(world, "owner", [select.format(condition) for condition in TIMES + world[2]["group"]])
