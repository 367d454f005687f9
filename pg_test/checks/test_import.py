"""Imported history answers as if the rollup had counted its rows, or not at all."""

import pytest

from checks_support import is_healthy, name_of, new_role, problems
from dump_support import dump, restore
from rollup_support import add, assert_same, check, check_level, create_events, create_rollup, fill, refresh

HORIZON = "2024-03-06 05:00"
COARSE = ["day", "week", "month"]


def history(unit="day", rows="past", zone="UTC", users="hll_add_agg(user_id, 14)"):
    return f"""
        SELECT date_trunc('{unit}', at, '{zone}') AS bucket, tenant, region, {users} AS user_id,
               sum(amount) AS amount, count(*) AS events
        FROM {rows} GROUP BY 1, 2, 3"""


def importing(db, query, level="1 day", rollup="visits"):
    db.run(f"DROP VIEW IF EXISTS given; CREATE VIEW given AS {query}")
    return f"SELECT sketch.import_history('{rollup}', '{level}', 'given')"


def prepare(db, **options):
    """The source starts on 3 March. The rows before that, with a quiet week among them, are elsewhere."""
    create_events(db)
    db.run("CREATE TABLE past (LIKE events); CREATE VIEW truth AS TABLE past UNION ALL TABLE events")
    fill(db, rows=200, start="2024-03-03 00:00+00")
    fill(db, rows=700, start="2024-01-25 00:00+00", every="77 minutes", table="past")
    db.run("DELETE FROM past WHERE at >= '2024-02-10' AND at < '2024-02-17'")
    db.run("INSERT INTO past SELECT '2024-02-01', n, 'eu', n, 1 FROM generate_series(1, 40) n")
    create_rollup(db, **options)
    db.run(f"SELECT sketch.expire('visits', '{HORIZON}')")
    return db


def test_coarser_levels_and_totals_follow_and_finer_ones_refuse(db):
    owner = prepare(new_role(db, "owner"))
    load = importing(owner, history())
    assert owner.value(load) == owner.value("SELECT count(DISTINCT at::date) FROM past")
    assert owner.value(load) == 0
    check(owner, truth="truth", units=COARSE)
    assert db.column(
        "SELECT DISTINCT level FROM sketch_store.rollup_1_totals WHERE bucket < '2024-02-02' ORDER BY 1"
    ) == [2, 3, 4]
    exact = "SELECT at::date, count(*) FROM truth GROUP BY 1"
    assert_same(owner, "SELECT bucket::date, sum(events) FROM visits_1_day GROUP BY 1", exact)
    owner.fails("55000", "SELECT sum(events) FROM visits_1_hour WHERE bucket = '2024-02-01 05:00'")
    owner.fails("55000", "SELECT sketch.count_distinct('visits', 'user_id', '2024-02-01 05:00', '2024-02-03')")
    check_level(owner, "hour", since="2024-03-03")
    assert problems(owner) == [] and is_healthy(owner)


def test_late_rows_retention_erasure_and_dumps_work_afterwards(db, cluster):
    prepare(db).run(importing(db, history()))
    for at in ["2024-02-01 05:00", "2024-02-12", "2024-03-06 09:00"]:
        add(db, at)
    check(db, truth="truth", units=COARSE)
    restored = restore(dump(db), cluster.database(extension=False))
    for copy in [db, restored]:
        refresh(copy)
        check(copy, truth="truth", units=COARSE)
        assert problems(copy) == []
    restored.close()
    db.fails("55000", importing(db, history()), says="2024-02-01")
    db.run("""SELECT sketch.alter_rollup('visits', retention => '{"1 day": "1 day", "1 hour": "1 day"}')""")
    refresh(db)
    db.fails("55000", importing(db, history()), says="already has other counts")
    assert db.value("SELECT is_complete FROM sketch.erase('visits', 'tenant', 2)")
    db.run("DELETE FROM past WHERE tenant = 2")
    check_level(db, "month", truth="truth")


def test_it_can_come_in_overlapping_parts(db):
    prepare(db)
    for rows in ["at < '2024-02-05'", "at >= '2024-02-20'", "true"]:
        assert db.value(importing(db, history(rows=f"past WHERE {rows}"))) > 0
    check(db, truth="truth", units=COARSE)


def test_a_rollup_that_was_made_after_its_rows_expired_gains_only_the_imported_times(db):
    prepare(db, name="visits", levels="{1 day}")
    create_rollup(db, name="later")
    db.run(importing(db, history(), rollup="later"))
    february = "SELECT tenant, region, user_id, amount, events FROM later_1_month_sketches WHERE bucket = '2024-02-01'"
    exact = f"SELECT tenant, region, user_id, amount, events FROM ({history('month')}) m WHERE bucket = '2024-02-01'"
    assert_same(db, february, exact)
    assert db.value("SELECT count(*) FROM sketch.buckets WHERE level = '1 month' AND bucket < '2024-03-01'") == 1
    for month in ["01", "03"]:
        db.fails("55000", february.replace("-02-", f"-{month}-"))


def test_a_level_that_the_imported_one_does_not_divide_refuses_too(db):
    prepare(db).run(importing(db, history("month", "past WHERE at < '2024-03-01'"), "1 month"))
    db.run("DELETE FROM past WHERE at >= '2024-03-01'")
    check_level(db, "month", truth="truth")
    db.fails("55000", "SELECT sum(events) FROM visits_1_week WHERE bucket = '2024-02-26'")
    db.fails("55000", importing(db, history()), says="already has other counts")
    check_level(db, "week", since="2024-03-04")


def test_it_drops_no_count_that_only_such_a_level_has(db):
    prepare(db, retention={"1 hour": "1 hour", "1 day": "1 hour"}).run("SELECT sketch.expire('visits', '2024-04-01')")
    refresh(db)
    db.fails("55000", importing(db, history("month", "past WHERE at < '2024-03-01'"), "1 month"))
    assert db.value("SELECT sum(events) FROM visits_1_week") == 200


def replaced(**columns):
    names = ["bucket", "tenant", "region", "user_id", "amount", "events"]
    listed = [f"{columns.get(name, name)} AS {name}" for name in names if columns.get(name, name)]
    return f"SELECT {', '.join(listed)} FROM ({history()}) h"


def test_what_does_not_fit_is_refused_whole(db):
    prepare(db, max_groups=3)
    last = "CASE WHEN bucket < '2024-03-02' THEN {} ELSE {} END"
    for sqlstate, says, query in [
        ("22023", "does not start a bucket", replaced(bucket=last.format("bucket", "bucket + '1 hour'"))),
        ("22023", "does not start a bucket", replaced(bucket=last.format("bucket", "NULL"))),
        ("22023", "does not start a bucket", replaced(bucket=last.format("bucket", "'-infinity'"))),
        ("22023", "after the horizon", replaced(bucket=last.format("bucket", "'2024-03-06'"))),
        ("55000", "already has other counts", replaced(bucket=last.format("bucket", "'2024-03-04'"))),
        ("22023", "more than once", f"({history()}) UNION ALL ({history()} LIMIT 1)"),
        ("22023", "events is null", replaced(events=last.format("events", "NULL"))),
        ("22023", "sketch is null", replaced(user_id=last.format("user_id", "NULL"))),
        ("22023", "max_groups", replaced(tenant="1", region="concat(tenant, ' ', region)")),
        ("22P02", '"1.5"', replaced(tenant=last.format("tenant", "1.5"))),
        ("22P02", '"2.5"', replaced(events=last.format("events * 1.0", "2.5"))),
        ("42703", '"events"', replaced(events=None)),
        ("42703", '"amount"', replaced(amount=None)),
        ("42804", "of type text", replaced(bucket="bucket::text")),
        ("22000", "precision", history(users="hll_add_agg(user_id, 11)")),
        ("22000", "text", history(users="hll_add_agg(user_id::text, 14)")),
        ("22000", "murmur3", history(users="hll_add_agg(hll_hash_bigint(user_id), 14)")),
        ("22000", "not like", history(users="hll_add_agg(sketch_keyed(user_id, 'sixteen bytes or more'), 14)")),
    ]:
        db.fails(sqlstate, importing(db, query), says=says)
    db.fails("22023", importing(db, history(), "2 days"), says="no level")
    db.fails("22004", "SELECT sketch.import_history('visits', '1 day', NULL)")
    assert db.value(importing(db, history(rows="past WHERE false"))) == 0
    check(db)


def test_a_rollup_needs_a_horizon_and_a_pending_late_row_is_a_count(db):
    prepare(db)
    add(db, "2024-02-01")
    db.fails("55000", importing(db, history()), says="already has other counts")
    db.run("DELETE FROM events WHERE at < '2024-03-01'")
    db.run("SELECT sketch.rebuild('visits', '2024-02-01', '2024-02-02', source_is_complete => true)")
    db.run(importing(db, history()))
    check(db, truth="truth", units=COARSE)
    create_rollup(db, name="young", source="past")
    db.fails("55000", importing(db, history(), rollup="young"), says="sketch.expire")


def test_a_keyed_rollup_takes_sketches_under_its_key(db):
    prepare(db).run("SELECT sketch.rotate_key('visits', 'sixteen bytes or more', drop_expired => true)")
    db.fails("22000", importing(db, history()))
    db.run(importing(db, history(users="hll_add_agg(sketch_keyed(user_id, 'sixteen bytes or more'), 14)")))
    counted = "SELECT sketch.count_distinct('visits', 'user_id', '2024-02-01', '2024-02-02')"
    assert_same(db, counted, "SELECT count(DISTINCT user_id) FROM past WHERE at::date = '2024-02-01'")


@pytest.mark.parametrize("value", ["md5(n::text)::uuid", "current_date + n", "ARRAY[n]", "(n, 'a')::pair", "n::text"])
def test_one_rollup_takes_the_view_of_another_with_every_kind_of_measure(db, value):
    db.run(f"""
        CREATE TYPE pair AS (a int, b text);
        CREATE TABLE old AS SELECT date '2024-01-01' + n % 9 AS at, {value} AS u, n::real / 3 AS x, 'a b' || n AS words
        FROM generate_series(1, 99) n;
        CREATE TABLE new (LIKE old);
        SELECT sketch.create_rollup(name, name, 'at', '{{u}}', sum_columns => '{{x}}', topk_columns => '{{u}}',
            keyword_columns => '{{words}}', text_search_config => 'simple', time_zone => 'Asia/Kolkata')
        FROM unnest('{{old,new}}'::text[]) name;
        SELECT sketch.expire('new', '2024-02-01'), sketch.close('old', '2024-02-01');
        SELECT sketch.import_history('new', '1 day', 'old_1_day_sketches')
    """)
    assert_same(db, "TABLE new_1_day_sketches", "TABLE old_1_day_sketches")


def test_the_sketches_of_postgresql_hll_merge_with_new_rows(db):
    if not db.value("SELECT EXISTS (SELECT FROM pg_available_extensions WHERE name = 'hll')"):
        pytest.skip("postgresql-hll is not installed for this PostgreSQL")
    db.run("""
        CREATE SCHEMA old; CREATE EXTENSION hll SCHEMA old;
        CREATE TABLE past AS SELECT date '2024-01-01' + day AS at, u FROM generate_series(0, 3) day,
            generate_series(1, (ARRAY[5, 300, 5000, 20])[day + 1]) u;
        CREATE TABLE daily AS
            SELECT at AS bucket, old.hll_add_agg(old.hll_hash_integer(u)) AS h, count(*) AS events FROM past GROUP BY 1;
        CREATE TABLE e (LIKE past);
        SELECT sketch.create_rollup('v', 'e', 'at', '{h}', expressions => '{"h": "hll_hash_integer(u)"}', log2m => 11,
            time_zone => 'America/New_York', levels => '{1 day,1 month}');
        SELECT sketch.expire('v', '2024-01-05'), sketch.import_history('v', '1 day', 'daily');
        INSERT INTO e SELECT date '2024-01-04' + u % 2, u FROM generate_series(4000, 7000) u
    """)
    exported = "SELECT hll_export(h) FROM v_1_month_sketches"
    db.run("CALL sketch.refresh('v')")
    exact = "SELECT old.hll_send(old.hll_add_agg(old.hll_hash_integer(u))) FROM (TABLE past UNION ALL TABLE e) rows"
    assert_same(db, exported, exact)
    assert problems(db, rollup="v") == []


def test_the_relation_is_read_with_the_callers_rights(db):
    owner, other, member = prepare(new_role(db, "owner")), new_role(db, "other"), new_role(db, "member")
    db.run(f"CREATE TABLE theirs AS {history()}; ALTER TABLE theirs OWNER TO {name_of(other)}")
    load = "SELECT sketch.import_history('visits', '1 day', %s)"
    other.fails("42501", load, ["theirs"], says="must be owner")
    owner.fails("42501", load, ["theirs"], says="theirs")
    other.run(f"""
        ALTER TABLE theirs ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;
        CREATE POLICY one ON theirs USING (tenant = 1);
        CREATE VIEW shown AS TABLE theirs; GRANT SELECT ON shown TO {name_of(member)}
    """)
    db.run(f"GRANT {name_of(owner)} TO {name_of(member)}")
    member.run(load, ["shown"])
    assert owner.column("SELECT DISTINCT tenant FROM visits_1_day WHERE bucket < '2024-03-01'") == [1]


def test_a_superuser_loads_shuffled_hours_across_a_change_of_clocks_and_a_long_tenant(db):
    owner = new_role(db, "owner")
    create_events(owner)
    owner.run("CREATE TABLE past (LIKE events)")
    fill(owner, rows=300, start="2024-03-07 00:00+00", table="past")
    long = "SELECT string_agg(md5(n::text), '') FROM generate_series(1, 200) n"
    owner.run(f"UPDATE past SET region = ({long}) WHERE region = 'us'")
    create_rollup(owner, time_zone="America/New_York", dimensions="{region,tenant}")
    owner.run("SELECT sketch.expire('visits', '2024-03-20 05:00')")
    db.run(importing(db, history("hour") + " ORDER BY random()", "1 hour"))
    check(owner, truth="past", zone="America/New_York")
    assert problems(owner) == []


def test_one_wrong_sketch_is_found_in_a_bucket_with_totals(db):
    wrong = "CASE WHEN tenant {} THEN hll_add(hll_empty(14), 'a'::text) ELSE user_id END"
    prepare(db)
    for tenants in ["= 40", "> 0 OR true"]:
        db.fails("22000", importing(db, replaced(user_id=wrong.format(tenants)) + " WHERE bucket = '2024-02-01'"))
    check(db)
