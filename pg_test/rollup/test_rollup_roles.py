"""What ordinary roles can and cannot do with rollups."""

import pytest

from rollup_support import add, check, check_before_and_after_refresh, create_rollup, ready, refresh

READS = [
    "SELECT sketch.count_distinct('visits', 'user_id')",
    "SELECT sketch.series('visits', 'user_id', '2024-03-01', '2024-03-02')",
    "SELECT sketch.plan('visits', '2024-03-01', '2024-03-02')",
    "SELECT visits_between()",
    "TABLE visits_1_day",
    "TABLE visits_1_day_sketches",
]


@pytest.fixture
def owner(db):
    db.run(f"CREATE ROLE owner_{db.name} LOGIN; GRANT CREATE ON SCHEMA public TO owner_{db.name}")
    return db.connect(f"owner_{db.name}")


@pytest.fixture
def other(db):
    db.run(f"CREATE ROLE other_{db.name} LOGIN; GRANT CREATE ON SCHEMA public TO other_{db.name}")
    return db.connect(f"other_{db.name}")


def name(session):
    return session.value("SELECT current_user")


def assert_sees_nothing(session):
    for read in READS:
        session.fails("42501", read, says='rollup "visits"')
    for view in ["rollups", "buckets", "corrections", "overflows"]:
        assert session.rows(f"TABLE sketch.{view}") == []


def test_an_ordinary_role_runs_its_own_rollup_and_writers_need_no_grants(owner, other):
    ready(owner, partitioned=True).run(f"GRANT INSERT, TRUNCATE ON events TO {name(other)}")
    owner.run("SELECT sketch.expire('visits', '2024-03-20'); CREATE TABLE rest PARTITION OF events DEFAULT")
    for at in ["2024-03-02", "2024-04-02", "2024-06-02"]:
        add(other, at)
    check_before_and_after_refresh(owner)
    other.run("TRUNCATE events")
    owner.run("DROP TABLE rest; SELECT sketch.drop_rollup('visits')")


def test_no_one_else_can_make_or_manage_it(owner, other):
    ready(owner).run(f"GRANT ALL ON events TO {name(other)}")
    for call in [
        "SELECT sketch.create_rollup('mine', 'events', 'at', '{user_id}')",
        "CALL sketch.refresh('visits')",
        "SELECT sketch.close('visits', now())",
        "SELECT sketch.expire('visits', now())",
        "SELECT sketch.alter_rollup('visits', max_groups => 1)",
        "SELECT sketch.drop_rollup('visits')",
    ]:
        other.fails("42501", call, says="must be owner")
    add(owner, "2024-03-02")
    for call in ["CALL sketch.refresh()", "CALL sketch.repair()"]:
        other.fails("42501", call, says="owns none of the rollups")
    assert owner.value("SELECT pending_buckets FROM sketch.rollups") == 1


def test_reading_takes_what_reading_the_source_takes(owner, other):
    ready(owner)
    assert_sees_nothing(other)
    owner.run(f"GRANT SELECT (at, tenant, region, amount) ON events TO {name(other)}")
    assert_sees_nothing(other)
    owner.run(f"GRANT SELECT (user_id) ON events TO {name(other)}")
    check(other)
    owner.run("ALTER TABLE events ENABLE ROW LEVEL SECURITY; CREATE POLICY one ON events USING (tenant = 1)")
    assert_sees_nothing(other)


def test_forced_row_security_hides_no_row_from_a_refresh(db, owner):
    ready(owner).run("ALTER TABLE events ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY")
    add(db, "2024-03-02")
    refresh(owner)
    check(db)
    assert_sees_nothing(owner)


def test_default_privileges_and_read_all_data_reach_nothing(db, owner, other):
    for grantor in [db, owner]:
        grantor.run(f"ALTER DEFAULT PRIVILEGES GRANT ALL ON TABLES TO {name(other)}")
    ready(owner).run("ALTER TABLE events ENABLE ROW LEVEL SECURITY; SELECT sketch.expire('visits', '2024-03-20')")
    add(owner, "2024-03-02")
    private = db.column("""SELECT oid::regclass::text FROM pg_class WHERE relkind IN ('r', 'v') AND relname <> 'catalog'
                           AND relnamespace::regnamespace::text IN ('sketch_store', 'sketch_internal')""")
    assert len(private) > 15
    for relation in private:
        other.fails("42501", f"TABLE {relation}")
    db.run(f"GRANT pg_read_all_data TO {name(other)}")
    # These stand behind the rollup's own views, and refuse as those do.
    readers = [relation for relation in private if relation.endswith(("_numbers", "_sketches"))]
    for relation in readers:
        other.fails("42501", f"TABLE {relation}", says='permission denied for rollup "visits"')
    assert [relation for relation in private if relation not in readers and other.rows(f"TABLE {relation}")] == []
    assert_sees_nothing(other)
    other.fails("42501", "SELECT sketch_internal.find_rollup('visits')")
    other.fails("42501", "SELECT sketch_store.dump_catalog()")
    other.fails("42501", "INSERT INTO sketch_store.catalog VALUES ('rollup_id_seq', '7')")
    assert other.rows("TABLE sketch_store.catalog") == []


def test_expressions_run_as_the_owner_whoever_calls(db, owner):
    owner.run("""CREATE FUNCTION who() RETURNS text IMMUTABLE LANGUAGE plpgsql AS $$
                 BEGIN PERFORM set_config('search_path', 'nowhere', false); RETURN current_user; END $$""")
    ready(owner)
    create_rollup(db, name="whose", dimensions="{who}", expressions={"who": "who()"})
    for _ in range(2):
        assert db.column("SELECT DISTINCT who FROM whose_1_day") == [name(owner)]
        db.run("CALL sketch.refresh()")
    assert db.value("SHOW search_path") == '"$user", public'


def test_overloads_in_the_schema_of_the_extension_are_never_called(db, other):
    for signature, result in [
        ("hll_add_agg(bigint, integer)", "hll"),
        ("hll_add_agg(sketch_hash, integer)", "hll"),
        ("hll_add(hll, sketch_hash)", "hll"),
        ("topk_add_agg(text, integer)", "topk"),
        ("topk_items(topk, text)", "text"),
        ("sketch_keyed(bigint, text)", "sketch_hash"),
        ("sketch_keyed(integer, text)", "sketch_hash"),
        ("hll_compare(hll, bigint, numeric)", "text"),
    ]:
        other.run(f"CREATE FUNCTION {signature} RETURNS {result} LANGUAGE plpgsql AS $$BEGIN RAISE 'called'; END$$")
    ready(db, levels="{1 day}", topk_columns="{region}").run("""
        SELECT sketch.top_values('visits', 'region', n => 1); SELECT sketch.rotate_key('visits');
        SELECT sketch.reconcile('visits', 1); SELECT sketch.erase('visits', 'user_id', 7)
    """)
    assert db.value("SELECT sketch.count_distinct('visits', 'user_id')") == 399


def test_a_lookalike_view_is_not_handed_to_a_new_owner(db, owner, other):
    ready(owner)
    db.run(f"GRANT pg_read_all_data TO {name(other)}")
    other.run("""CREATE VIEW mine AS SELECT m1 FROM sketch_store.rollup_1_level_1
                 WHERE true OR EXISTS (SELECT FROM sketch_internal.read_level('visits', 1, true) live(n int))""")
    db.run("ALTER TABLE events OWNER TO postgres")
    assert db.value("SELECT viewowner FROM pg_views WHERE viewname = 'mine'") == name(other)
    assert db.value("SELECT viewowner FROM pg_views WHERE viewname = 'visits_1_day'") == "postgres"


def test_a_security_definer_function_reads_with_the_rights_of_its_owner(db, owner, other):
    ready(owner)
    for role, function in [(owner, "allowed"), (other, "denied")]:
        role.run(f"CREATE FUNCTION {function}() RETURNS bigint SECURITY DEFINER LANGUAGE sql AS $${READS[0]}$$")
    assert other.value("SELECT allowed()") == 400
    db.fails("42501", "SELECT denied()")


@pytest.mark.parametrize("handover", ["ALTER TABLE events OWNER TO {new}", "REASSIGN OWNED BY {old} TO {new}"])
def test_a_rollup_follows_its_source_to_a_new_owner(db, owner, other, handover):
    ready(owner)
    db.run(handover.format(old=name(owner), new=name(other)))
    assert_sees_nothing(owner)
    owner.close()
    db.run(f"DROP OWNED BY owner_{db.name}")
    add(other, "2024-03-02")
    check_before_and_after_refresh(other)
    db.run(f"DROP OWNED BY {name(other)}")
    assert db.rows("TABLE sketch.rollups") == []
