"""What becomes of users' views and grants when a rollup changes."""

import pytest

from change_support import aged, alter, alter_sql, columns_of
from dump_support import new_role
from rollup_support import refresh, start_blocked

REPORTS = """
    CREATE VIEW by_tenant WITH (security_barrier) AS SELECT tenant, sum(events) AS events FROM visits_1_day GROUP BY 1;
    COMMENT ON VIEW by_tenant IS 'mine'; COMMENT ON COLUMN by_tenant.tenant IS 'whose';
    CREATE VIEW stacked AS SELECT tenant, t.events, max(amount) FROM by_tenant t JOIN visits_1_month USING (tenant)
      GROUP BY 1, 2;
    CREATE VIEW ranged AS SELECT tenant, sum(amount) AS amount, sum(events) AS events FROM visits_between() GROUP BY 1;
    CREATE VIEW aliased AS SELECT b, sum(e) AS events FROM visits_1_week v(a, b, c, d, e) GROUP BY 1;
    CREATE MATERIALIZED VIEW kept AS SELECT tenant, sum(events) AS events FROM visits_1_hour GROUP BY 1;
    CREATE FUNCTION total() RETURNS numeric RETURN (SELECT sum(events) FROM visits_between())
"""


def reports(db):
    db.run("REFRESH MATERIALIZED VIEW kept")
    names = ["by_tenant", "ranged", "aliased", "kept", "total()", "(SELECT tenant, events FROM stacked) s"]
    return [db.rows(f"SELECT * FROM {name} ORDER BY 1") for name in names]


CHANGES = [
    alter_sql(dimensions="{tenant,note,region}", min_columns="{amount}"),
    alter_sql(dimensions="{tenant}", drop_history=True),
    alter_sql(dimensions="{region,tenant}", levels="{1 minute,1 hour,1 day,1 week,1 month}"),
    "ALTER TABLE events ALTER tenant TYPE bigint",
]


@pytest.mark.parametrize("change", CHANGES)
def test_views_survive_with_their_rights_and_comments(db, change):
    role = new_role(db, "reader")
    aged(db).run(f"""{REPORTS}; GRANT SELECT (tenant) ON by_tenant TO {role}; REVOKE ALL ON visits_1_day FROM PUBLIC;
        GRANT SELECT ON visits_1_day TO {role}; COMMENT ON COLUMN visits_1_day.events IS 'hits';
        ALTER VIEW visits_1_day_sketches RENAME amount TO money""")
    facts = f"""SELECT has_column_privilege('{role}', 'by_tenant', 'tenant', 'SELECT'),
        has_table_privilege('{role}', 'by_tenant', 'SELECT'), obj_description('by_tenant'::regclass),
        col_description('by_tenant'::regclass, 1), (SELECT reloptions FROM pg_class WHERE relname = 'by_tenant'),
        (SELECT relacl::text FROM pg_class WHERE relname = 'visits_1_day'), obj_description('visits_between'::regproc),
        (SELECT col_description(attrelid, attnum) FROM pg_attribute
         WHERE (attrelid, attname) = ('visits_1_day'::regclass, 'events')),
        (SELECT sum(money) FROM visits_1_day_sketches)"""
    before = reports(db), db.row(facts)
    db.run(change)
    assert (reports(db), db.row(facts)) == before
    refresh(db)
    assert (reports(db), db.row(facts)) == before


def test_views_survive_one_change_after_another_and_a_dump(db, cluster):
    aged(db).run(REPORTS)
    before = reports(db)
    for change in [CHANGES[0], CHANGES[3], alter_sql(dimensions="{tenant}", min_columns="{}", drop_history=True)]:
        db.run(change)
    assert reports(db) == before
    db.run("INSERT INTO events VALUES ('2024-04-20', 5000000000, 'eu', 1, 1)")
    assert [db.value(f"SELECT max(tenant) FROM {name}") for name in ["stacked", "ranged"]] == [5000000000] * 2
    db.run("DELETE FROM events WHERE tenant > 9")
    copy = cluster.dump_and_restore(db)
    assert reports(copy) == before
    copy.run("SELECT sketch.drop_rollup('visits', cascade => true)")
    assert copy.value("SELECT count(*) FROM pg_class WHERE relname ~ 'visits'") == 0
    copy.close()


def test_nothing_is_left_over_where_every_view_can_move(db):
    aged(db).run("CREATE VIEW report AS SELECT tenant FROM visits_1_day UNION ALL SELECT tenant FROM visits_between()")
    db.run(CHANGES[3])
    assert columns_of(db, "report") == ["tenant bigint"]
    assert db.column("SELECT relname FROM pg_class WHERE relname ^@ 'former'") == ["former_1_visits_between"]
    alter(db, max_columns="{amount}")
    assert db.column("SELECT relname FROM pg_class WHERE relname ^@ 'former'") == []
    assert db.column("SELECT proname FROM pg_proc WHERE proname ^@ 'former'") == []


def test_a_call_that_waits_for_a_change_is_answered_unless_it_needs_what_goes(db, pool):
    aged(db).run("BEGIN;" + alter_sql(dimensions="{tenant}", sum_columns="{}", drop_history=True))
    total, gone = [start_blocked(db, pool, f"SELECT sum({it}) FROM visits_between()") for it in ["events", "amount"]]
    db.run("COMMIT")
    assert (total.exception(), gone.exception().sqlstate) == (None, "42703")


@pytest.mark.parametrize(
    "made",
    [
        "VIEW mine AS SELECT region FROM visits_1_day",
        "VIEW mine AS SELECT 1 AS one FROM visits_between() WHERE region = 'eu'",
        "MATERIALIZED VIEW mine AS TABLE visits_1_month_sketches",
    ],
)
def test_a_view_that_needs_a_dropped_column_goes_only_with_cascade(db, made):
    aged(db).run(f"CREATE {made}")
    db.fails("2BP01", alter_sql(dimensions="{tenant}", drop_history=True), says="public.mine needs it")
    alter(db, dimensions="{tenant}", drop_history=True, cascade=True)
    assert db.value("SELECT to_regclass('mine')") is None


@pytest.mark.parametrize("change", [CHANGES[0], CHANGES[2], CHANGES[3], alter_sql(new_name="other")])
def test_a_grant_shows_the_same_rows_after_a_change(db, change):
    role = new_role(db, "reader")
    aged(db).run(f"""SELECT sketch.grant_reader('visits', '{role}', '{{"tenant": 1, "region": ["eu", null]}}');
                     CREATE VIEW mine WITH (security_invoker) AS SELECT tenant, region, sum(events) FROM visits_1_day
                     GROUP BY 1, 2 ORDER BY 1, 2; GRANT SELECT ON mine TO {role}""")
    reader = db.connect(role)
    before = reader.rows("TABLE mine")
    db.run(change)
    assert reader.rows("TABLE mine") == before and len(before) == 2


@pytest.mark.parametrize(
    ("grant", "change"),
    [
        ("""filter => '{"region": "eu"}'""", {"dimensions": "{tenant}"}),
        ("""filter => '{"Region": "eu"}'""", {"expressions": {"region": "'eu'::text"}}),
        ("min_group_size => 5", {"distinct_columns": "{note}"}),
        ("min_group_size => 5", {"expressions": {"user_id": "extract(epoch FROM at AT TIME ZONE 'UTC')::bigint"}}),
    ],
)
def test_a_grant_never_widens(db, grant, change):
    role = new_role(db, "reader")
    aged(db).run(f"SELECT sketch.grant_reader('visits', '{role}', {grant})")
    db.fails("2BP01", alter_sql(**change, drop_history=True), says=f"grant of role {role}")
    alter(db, **change, drop_history=True, cascade=True)
    db.connect(role).fails("42501", "SELECT sum(events) FROM visits_1_day")
    assert db.rows("TABLE sketch.readers") == []


def test_an_ordinary_owner_can_make_every_change_and_no_one_else_any(db):
    owner, other = new_role(db, "owner"), new_role(db, "other")
    aged(db).run(f"ALTER TABLE events OWNER TO {owner}; GRANT CREATE ON SCHEMA public TO {owner}")
    db.run(f"CREATE TABLE theirs (LIKE events); ALTER TABLE theirs OWNER TO {other}")
    db.connect(other).fails("42501", CHANGES[0])
    db.connect(other).fails("42501", CHANGES[3])
    db.fails("42501", alter_sql(source="theirs"), says="another owner")
    session = db.connect(owner)
    session.fails("42501", alter_sql(source="theirs"))
    session.run(REPORTS)
    before = reports(session)
    for change in [CHANGES[2], CHANGES[0], CHANGES[3], CHANGES[1]]:
        session.run(change)
        refresh(session)
        assert reports(session) == before
    assert (
        db.rows(f"""SELECT relname FROM pg_class WHERE relname ~ '^(rollup_1_|visits|former)' AND relkind IN ('r', 'v')
        AND (relowner <> '{owner}'::regrole OR relkind = 'r' AND (NOT relrowsecurity OR relacl[2] IS NOT NULL))""")
        == []
    )


def test_a_new_dimension_does_not_take_over_the_filter_of_a_grant(db):
    role = new_role(db, "reader")
    aged(db).run(f"""SELECT sketch.grant_reader('visits', '{role}', '{{"Tenant": 1}}')""")
    db.run('ALTER TABLE events ADD "Tenant" int DEFAULT 1')
    change = alter_sql(dimensions="{tenant,region,Tenant}")
    db.fails("2BP01", change, says=f"grant of role {role}")


def test_a_column_of_another_type_is_as_good_as_dropped(db):
    aged(db).run("""
        CREATE MATERIALIZED VIEW by_tenant AS SELECT tenant, sum(events) FROM visits_1_day GROUP BY 1;
        CREATE MATERIALIZED VIEW total AS SELECT sum(events) FROM visits_1_day""")
    change = {"expressions": {"tenant": "md5(tenant::text)::uuid"}, "drop_history": True}
    db.fails("2BP01", alter_sql(**change), says="by_tenant")
    alter(db, **change, cascade=True)
    db.run("REFRESH MATERIALIZED VIEW total")
    assert db.value("TABLE total") == 2000


def test_only_new_views_need_a_right_on_the_schema(db):
    owner = new_role(db, "owner")
    aged(db, levels="{1 hour}").run(f"ALTER TABLE events OWNER TO {owner}")
    db.run(f"REVOKE CREATE ON SCHEMA public FROM {owner}")
    session = db.connect(owner)
    session.run("ALTER TABLE events ALTER tenant TYPE bigint")
    alter(session, lateness="1 hour", max_columns="{amount}")
    session.fails("42501", alter_sql(levels="{1 hour,1 day}"), says="in schema public")
