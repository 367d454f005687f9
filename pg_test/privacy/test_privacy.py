"""What roles without rights on the source can learn."""

import re

import pytest

from checks_support import name_of, new_role
from rollup_support import add, assert_same, count, ready

STATUS = "drift reconciliations worst_dimensions ledger erasures erasure_buckets rollups buckets corrections".split()
SERIES = "sketch.series('visits', 'user_id', '2024-03-01', '2024-05-01', group_by => '{tenant,region}'"
NUMBERS = ["TABLE visits_1_day", "SELECT sketch.count_distinct('visits', 'user_id')", f"SELECT {SERIES})"]
SKETCHES = ["TABLE visits_1_day_sketches", "SELECT visits_between()"]
OF_THE_SOURCE = [
    "SELECT sketch.count_exact('visits', 'user_id')",
    "SELECT sketch.is_healthy('visits')",
    "SELECT sketch.plan('visits', '2024-03-01', '2024-03-02')",
]
OF_THE_OWNER = [
    "SELECT sketch.reconcile('visits')",
    "SELECT sketch.certify('visits', 'user_id', '2024-03-01', '2024-04-01')",
    "SELECT sketch.erase('visits', 'user_id', 1)",
    "SELECT sketch.rotate_key('visits')",
    "SELECT sketch.grant_reader('visits', current_user::regrole)",
    "SELECT sketch.revoke_reader('visits', current_user::regrole)",
]


@pytest.fixture
def owner(db):
    return new_role(db, "owner")


@pytest.fixture
def bi(db):
    return new_role(db, "bi")


def grant(owner, role, options=""):
    owner.run(f"SELECT sketch.grant_reader('visits', '{name_of(role)}'{options})")


def refuses(session, calls):
    for call in calls:
        session.fails("42501", call)


def visible_status(session):
    return [view for view in STATUS if session.rows(f"TABLE sketch.{view} LIMIT 1")]


def test_no_role_learns_what_it_could_not_read_in_the_source(db, owner, bi):
    ready(owner, levels="{1 day}").run(
        f"{OF_THE_OWNER[0]}; {OF_THE_OWNER[1]}; SELECT sketch.expire('visits', '2024-03-20')"
    )
    owner.run(OF_THE_OWNER[2])
    assert visible_status(owner) == STATUS and visible_status(bi) == []
    refuses(bi, NUMBERS + SKETCHES + OF_THE_SOURCE + OF_THE_OWNER)

    db.run(f"GRANT pg_read_all_data TO {name_of(bi)}")
    assert visible_status(bi) == STATUS
    refuses(bi, OF_THE_OWNER)
    owner.run("ALTER TABLE events ENABLE ROW LEVEL SECURITY; CREATE POLICY one ON events USING (tenant = 1)")
    assert visible_status(bi) == []
    refuses(bi, NUMBERS + SKETCHES + OF_THE_SOURCE)
    for table in ["group_check", "drift", "ledger", "erasure", "erasure_bucket"]:
        assert bi.rows(f"TABLE sketch_internal.{table}") == []

    owner.run("ALTER TABLE events FORCE ROW LEVEL SECURITY")
    refuses(owner, OF_THE_SOURCE + OF_THE_OWNER[:2])
    owner.run("SELECT sketch.drop_rollup('visits'); DROP TABLE events")
    assert visible_status(owner) == ["ledger", "erasures", "erasure_buckets"] and visible_status(bi) == []


def test_a_reader_gets_the_numbers_and_the_sketches_only_if_asked(owner, bi):
    grant(ready(owner), bi)
    for read in NUMBERS:
        assert sorted(bi.rows(read), key=str) == sorted(owner.rows(read), key=str)
    refuses(bi, SKETCHES + OF_THE_SOURCE + OF_THE_OWNER + ["TABLE events"])
    owner.run(OF_THE_OWNER[0])
    assert visible_status(bi) == ["drift"] and bi.rows("TABLE sketch_store.rollup_1_group") == []
    for limit in [", min_group_size => 2", """, '{"tenant": 1}'"""]:
        grant(owner, bi, limit)
        assert visible_status(bi) == []
    grant(owner, bi, ", sketches => true")
    for read in SKETCHES:
        assert sorted(bi.rows(read), key=str) == sorted(owner.rows(read), key=str)
    owner.run(f"SELECT sketch.revoke_reader('visits', '{name_of(bi)}')")
    refuses(bi, NUMBERS + SKETCHES)


@pytest.mark.parametrize("max_groups", [10000, 2])
def test_a_reader_is_confined_to_its_tenant_on_every_path(owner, bi, max_groups):
    grant(ready(owner, max_groups=max_groups), bi, """, '{"Tenant": 1}', sketches => true""")
    add(owner, "2024-03-05", tenant=2)
    for relation in ["visits_1_hour", "visits_1_day", "visits_1_day_sketches", "visits_between()"]:
        expected = owner.rows(f"SELECT * FROM {relation} WHERE tenant = 1")
        assert sorted(bi.rows(f"SELECT * FROM {relation}"), key=str) == sorted(expected, key=str)
    assert bi.rows(f"SELECT {SERIES})") == owner.rows(f"""SELECT {SERIES}, filter => '{{"tenant": 1}}')""")
    assert count(bi) == count(bi, filter={"tenant": [1, 2]}) == count(owner, filter={"tenant": 1})
    assert count(bi, filter={"tenant": 2}) == 0
    plan = bi.plan("SELECT * FROM visits_1_day WHERE tenant = 2", "ANALYZE, COSTS OFF")
    assert " rows=0" in plan and "Rows Removed" not in plan and "rollup_1" not in plan, plan


def test_small_groups_are_hidden_on_every_path_and_large_ones_are_whole(owner, bi):
    grant(ready(owner), bi, ", min_group_size => 4, sketches => true")
    add(owner, "2024-03-05", region="lonely")
    for read, size in [
        ("visits_1_day", "distinct_user_id"),
        ("visits_1_day_sketches", "hll_estimate(user_id)"),
        ("visits_between('2024-03-05', '2024-03-06')", "hll_estimate(user_id)"),
        (f"{SERIES})", "estimate"),
        (f"{SERIES}, lookback => '2 days')", "estimate"),
    ]:
        expected = owner.rows(f"SELECT * FROM {read} WHERE {size} >= 4")
        assert expected and sorted(bi.rows(f"SELECT * FROM {read}"), key=str) == sorted(expected, key=str)
    assert bi.rows("TABLE visits_1_hour") == [] and count(bi) == count(owner)
    assert count(bi, filter={"region": "lonely"}) is count(bi, filter={"region": "nowhere"}) is None


def test_a_group_is_small_if_any_distinct_column_is_unless_one_is_named(owner, bi):
    grant(ready(owner, distinct_columns="{user_id,amount}", sum_columns="{}"), bi, ", min_group_size => 50")
    assert count(bi) is None and bi.rows(f"SELECT {SERIES}, step => '1 month')") == []
    grant(owner, bi, ", min_group_size => 50, size_column => 'user_id'")
    assert bi.value("SELECT sketch.count_distinct('visits', 'amount')") == 10
    assert bi.value("SELECT sketch.count_distinct('visits', 'amount', '2024-03-01', '2024-03-02')") is None


def test_grants_follow_membership_dumps_and_drop_owned(db, owner, bi):
    other, member = new_role(db, "other"), new_role(db, "member")
    grant(ready(owner), bi, """, '{"tenant": 1}'""")
    grant(owner, other, """, '{"tenant": 2}'""")
    db.run(f"GRANT {name_of(bi)} TO {name_of(member)}")
    assert_same(member, "SELECT DISTINCT tenant FROM visits_1_day", "VALUES (1)")
    assert member.column("SELECT filter FROM sketch.readers") == [{"tenant": 1}]
    db.run(f"GRANT {name_of(other)} TO {name_of(member)}")
    member.fails("42501", "TABLE visits_1_day", says="SET ROLE")

    restored = db.cluster.dump_and_restore(db)
    assert_same(restored.connect(name_of(bi)), "SELECT DISTINCT tenant FROM visits_1_day", "VALUES (1)")
    restored.close()
    db.run(f"DROP OWNED BY {name_of(bi)}")
    refuses(bi, NUMBERS)
    for options, sqlstate in [("""'{"tenat": 1}'""", "42703"), ("'[1]'", "22023"), ("NULL, 0", "22023")]:
        owner.fails(sqlstate, f"SELECT sketch.grant_reader('visits', '{name_of(bi)}', {options})")


def test_a_users_code_never_runs_with_the_rights_of_another(db, owner):
    owner.run("""
        CREATE FUNCTION as_owner(text) RETURNS boolean IMMUTABLE LANGUAGE plpgsql AS
            $$BEGIN ASSERT current_user LIKE 'owner%', current_user; RETURN true; END$$;
        CREATE FUNCTION on_delete() RETURNS trigger LANGUAGE plpgsql AS
            $$BEGIN PERFORM public.as_owner(''); RETURN old; END$$;
        CREATE TYPE person AS (id int);
        CREATE FUNCTION to_text(person) RETURNS text IMMUTABLE LANGUAGE sql RETURN as_owner('')::text;
        CREATE CAST (person AS text) WITH FUNCTION to_text;
        CREATE DOMAIN label AS text CHECK (as_owner(VALUE));
        CREATE TABLE events AS SELECT date '2024-03-01' AS at, ROW(n)::person AS user_id, 'a'::label AS tenant
        FROM generate_series(1, 9) n;
        CREATE TRIGGER on_delete BEFORE DELETE ON events FOR EACH ROW EXECUTE FUNCTION on_delete();
        SELECT sketch.create_rollup('visits', 'events', 'at', '{user_id}', '{tenant}', predicate => 'as_owner(tenant)');
    """)
    db.run(f"SELECT sketch.close('visits', now()); {OF_THE_OWNER[0]}; {OF_THE_OWNER[1]}; {OF_THE_OWNER[3]}")
    assert db.value("SELECT rows_deleted FROM sketch.erase('visits', 'user_id', ROW(3)::person)") == 1


def test_a_plan_does_not_tell_which_values_a_dimension_has(owner, bi):
    ready(owner, levels="{1 day}").run("ANALYZE sketch_store.rollup_1_level_1")
    for column, present, absent in [("tenant", "1", "9"), ("region", "'eu'", "'ue'"), ("events", "4", "999")]:
        first, second = (
            re.findall(r"cost=.*", "\n".join(bi.column(f"EXPLAIN SELECT * FROM visits_1_day WHERE {column} = {value}")))
            for value in (present, absent)
        )
        assert first and first == second


@pytest.mark.parametrize("is_late", [False, True])
def test_an_error_quotes_no_row_to_a_reader(owner, bi, is_late):
    ready(owner, levels="{1 day}", predicate="note IS NULL OR note::int > 0", topk_columns="{region}")
    grant(owner, bi, ", sketches => true, top_values => true")
    if is_late:
        owner.run("SELECT sketch.expire('visits', '2024-03-20')")
    owner.run("INSERT INTO events (at, note) VALUES ('2024-03-05', 'secret')")
    for read in [*NUMBERS, *SKETCHES, "SELECT sketch.top_values('visits', 'region')"]:
        owner.fails("22000", read, says="secret")
        assert "secret" not in bi.fails("22000", read, says="sketch.rejects")
    bi.fails("22P02", """SELECT visits_between(filter => '{"tenant": "seven"}')""", says='"seven"')


def test_an_overflow_does_not_name_its_tenant_to_a_reader(owner, bi):
    grant(ready(owner, levels="{1 day}", max_groups=2), bi, """, '{"region": "nowhere"}', sketches => true""")
    owner.run("SELECT sketch.expire('visits', '2024-03-20')")
    owner.fails("54000", "SELECT visits_between()", says='{"tenant": ')
    assert '"tenant"' not in bi.fails("54000", "SELECT visits_between()")
