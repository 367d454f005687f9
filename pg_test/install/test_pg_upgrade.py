"""What is written on one major version is still right, and still maintained, after pg_upgrade to another."""

import os

import psycopg
import pytest

import filter_support as names
import rollup_support as rollup
from harness import Installation, pages

OLD_PG_CONFIG = os.environ.get("OLD_PG_CONFIG")
pytestmark = pytest.mark.skipif(not OLD_PG_CONFIG, reason="pg_upgrade needs an older PostgreSQL in OLD_PG_CONFIG")

# pg_upgrade gives extensions' functions, collations and schemas new OIDs, which nothing stored may depend on.
VALUES = ["n", "n * 0.5", "'u' || n", "('U' || n)::citext", "(n, 'ok'::mood)", "ARRAY[n]", "jsonb_build_array(n)"]
SKETCHES = " UNION ALL ".join(
    f"""SELECT {kind} AS kind, size, hll_add_agg({value})::hll(14) AS h, bloom_add_agg({value}, 50000) AS b,
               topk_add_agg({value}, 10) AS t
        FROM unnest('{{3,20000}}'::int[]) size, generate_series(1, size) n GROUP BY size"""
    for kind, value in enumerate(VALUES)
)


def fill(db):
    db.run(f"CREATE EXTENSION citext; CREATE TYPE mood AS ENUM ('ok'); CREATE TABLE sketches AS {SKETCHES}")
    db.run("CREATE UNIQUE INDEX ON sketches (kind, size); CREATE INDEX ON sketches USING hash (h)")

    db.run(names.USERS)
    db.run("CREATE TABLE logins (username citext); CREATE INDEX logins_taken ON logins USING bloom_filter (username)")
    for table in ["users", "logins"]:
        names.sign_up(db, 1, 5000, table)
        db.run(f"DELETE FROM {table} WHERE username = 'u7'")

    rollup.ready(db, partitioned=True)
    db.run("CREATE TABLE truth AS TABLE events")
    db.run("SELECT sketch.expire('visits', '2024-03-11')")
    db.run("DELETE FROM events WHERE at < '2024-03-11'")
    add_rows(db, user_id=1001)


def add_rows(db, user_id):
    """One behind the horizon, one in a final bucket and one past the watermark."""
    for table in ["events", "truth"]:
        for at in ["2024-03-02", "2024-03-20", "2024-04-29"]:
            rollup.add(db, at, user_id, table=table)


def run_page(cluster, page):
    """A database with all that the page creates."""
    db = cluster.database(extension=False)
    db.run("CREATE EXTENSION pg_sketch")
    for sql, expected in pages.statements(*pages.blocks(page)):
        pages.check(db, sql.replace("CREATE EXTENSION pg_sketch", "CREATE EXTENSION IF NOT EXISTS pg_sketch"), expected)
    return db


def contents(db):
    """A digest of each table, the extension's own among them."""
    tables = db.column("SELECT oid::regclass::text FROM pg_class WHERE relkind = 'r' AND oid >= 16384")
    digest = "SELECT count(*), md5(string_agg(md5(t.*::text), '' ORDER BY md5(t.*::text))) FROM ONLY {} t"
    return {table: db.row(digest.format(table)) for table in tables}


def refusals(db):
    """Reads every view. One is refused if it reaches dropped buckets, or times that a column does not cover."""
    refused = {}
    for view in db.column("SELECT oid::regclass::text FROM pg_class WHERE relkind = 'v' AND oid >= 16384"):
        try:
            db.run(f"TABLE {view}")
        except psycopg.errors.ObjectNotInPrerequisiteState as error:
            refused[view] = error.diag.message_primary
            assert " only from " in refused[view] or view.endswith("_between")
    return refused


def forget_column_versions(db):
    """PostgreSQL 15.20 marks every column of any table with an option that the pg_upgrade of 18.6 cannot restore."""
    db.run("UPDATE pg_attribute SET attoptions = NULL WHERE attoptions::text ~ '^{pg_attver=[0-9]+}$'")


@pytest.fixture(scope="module")
def upgraded(installation):
    """The upgraded server, the database that `fill` made, and what each database held before."""
    older = Installation(OLD_PG_CONFIG)
    try:
        old = older.initdb("--data-checksums")
        old.start()
        db = old.database()
        fill(db)
        before = {}
        for made in [db, *(run_page(old, page) for page in pages.PAGES)]:
            before[made.name] = contents(made), refusals(made)
            forget_column_versions(made)
        old.stop()

        new = installation.initdb("--data-checksums")
        assert int((old.data / "PG_VERSION").read_text()) < int((new.data / "PG_VERSION").read_text())
        directories = ["-b", older.bin, "-B", installation.bin, "-d", old.data, "-D", new.data]
        try:
            installation.run("pg_upgrade", *directories, "-Upostgres", "--no-sync", cwd=new.socket)
        finally:
            # Only a failure leaves these.
            for log in new.data.glob("pg_upgrade_output.d/*/log/pg_upgrade_dump_*.log"):
                print(log.read_text().partition("error:")[2])
    finally:
        older.remove()
    new.start()
    yield new, db.name, before
    new.remove()


@pytest.fixture
def db(upgraded):
    cluster, name, _ = upgraded
    db = cluster.database(f"TEMPLATE {name}", extension=False)
    yield db
    db.close()


def test_every_table_keeps_its_rows(upgraded):
    cluster, _, before = upgraded
    for name, held in before.items():
        db = cluster.connect(name)
        assert (contents(db), refusals(db)) == held
        db.close()


def test_sketches_have_the_bytes_that_the_new_version_makes(db):
    rollup.assert_same(db, "SELECT kind, size, h, b FROM sketches", f"SELECT kind, size, h, b FROM ({SKETCHES}) fresh")
    assert db.value("SELECT bool_and(topk_total(t) = size) FROM sketches")
    assert db.row("""
        SELECT hll_estimate(hll_add(hll_add(h, 3), 4)), bloom_contains(b, 3), (topk_frequency(topk_add(t, 3), 3)).count
        FROM sketches WHERE (kind, size) = (0, 3)
    """) == (4, True, 2)


@pytest.mark.parametrize(("table", "probe"), [("users", "name"), ("logins", "upper(name)")])
def test_a_filter_answers_and_grows_without_a_reindex(db, table, probe):
    ours = f"username_exists({probe}, '{table}_taken')"
    plain = f"SELECT FROM {table} WHERE username = name::{'citext' if table == 'logins' else 'text'}"
    assert names.damage(db, f"{table}_taken") == []
    names.assert_filter_answers(db, ours)
    names.sign_up(db, 5001, 5500, table)
    db.run(f"ANALYZE {table}; CREATE INDEX ON {table} (username)")
    assert names.taken(db, 6000, ours, plain) == 5499


def test_a_rollup_keeps_its_history_and_takes_new_rows(db):
    assert rollup.status(db, "pending_buckets") > 0
    rollup.check_before_and_after_refresh(db, truth="truth")
    add_rows(db, user_id=1002)
    db.run("CREATE TABLE may PARTITION OF events FOR VALUES FROM ('2024-05-01 00:00+00') TO ('2024-06-01 00:00+00')")
    for table in ["may", "truth"]:
        rollup.add(db, "2024-05-02", 1003, table=table)
    rollup.check_before_and_after_refresh(db, truth="truth")
    assert rollup.count(db) == 403
    db.fails("2BP01", "DROP TABLE april", says="visits")
    rollup.create_rollup(db, name="second")


def test_the_extension_still_dumps_and_drops_whole(db):
    restored = db.cluster.dump_and_restore(db)
    rollup.check(restored, truth="truth")
    restored.close()
    db.run("DROP EXTENSION pg_sketch CASCADE")
    assert db.column("SELECT nspname FROM pg_namespace WHERE nspname LIKE 'sketch%'") == []
    rollup.add(db, "2024-04-02")
