"""What scrub covers, what it records, and who may use it."""

import pytest

from damage_support import fates, messages, resealed, rot, scrub

THREE = "(SELECT hll_add_agg(g) FROM generate_series(n, n + 2) g)"


@pytest.fixture
def daily(db):
    db.run("CREATE TABLE daily (day int PRIMARY KEY, users hll, note text)")
    db.run(f"INSERT INTO daily SELECT n, {THREE} FROM generate_series(1, 9) n")
    return db


def test_verify_never_raises(db):
    verify = "SELECT ok, failure, page FROM sketch_verify(%s)"
    for sql in ["hll_add_agg(1)", "bloom_add_agg(1)", "topk_add_agg(1)"]:
        whole = db.value(f"SELECT {sql}::bytea")
        assert db.row(verify, [whole]) == (True, None, None)
        assert db.row(verify, [whole[:-1] + bytes([whole[-1] ^ 1])]) == (False, "checksum", 0)
        assert db.row(verify, [resealed(whole, 1, 2)]) == (False, "version", None)
        assert db.row(verify, [resealed(whole, 3, 99)]) == (False, "decode", None)
        assert {db.row(verify, [whole[:end]]) for end in range(len(whole))} == {(False, "decode", None)}
    assert db.row(verify, [None]) == (None, None, None)


def test_kinds_of_failure_are_counted_apart(daily):
    rot(daily, "daily", "day = 1", "users")
    rot(daily, "daily", "day = 2", "users", lambda value: resealed(value, 1, 2))
    rot(daily, "daily", "day = 3", "users", lambda value: resealed(value, 5, 7))
    rot(daily, "daily", "day = 4", "users", lambda _: daily.value("SELECT bloom_empty(9)::bytea"))
    for _ in range(2):
        assert scrub(daily, "daily", "failure") == [("checksum",), ("version",), ("decode",), ("decode",)]
    counts = "SELECT unrepaired, checksum_failures, decode_failures, version_failures FROM sketch.damage_counts"
    assert daily.row(counts) == (4, 1, 2, 1)

    daily.run("DELETE FROM daily WHERE day = 1; UPDATE daily SET users = hll_empty() WHERE day = 2")
    daily.run("UPDATE daily SET note = 'moved' WHERE day = 3")
    assert len(scrub(daily, "daily")) == 2
    assert [state for state, _ in fates(daily)] == ["gone", "gone", "open", "open"]
    assert daily.value("SELECT sketch.purge_quarantine(clock_timestamp())") == 2
    daily.run("DELETE FROM daily WHERE day IN (3, 4)")
    restored = daily.cluster.dump_and_restore(daily)
    entries = "SELECT relation::text, key, bytes, found_at FROM sketch.quarantine"
    assert restored.rows(entries) == daily.rows(entries) != []


def test_domains_arrays_and_rows(db):
    db.run("""
        CREATE DOMAIN users AS hll; CREATE DOMAIN many AS users[];
        CREATE TYPE pair AS (label text, words topk);
        CREATE TABLE nested (gone text, name text UNIQUE, one users, list many, grid bloom[], pairs pair[], n int2);
        INSERT INTO nested SELECT 'x', name, hll_add(NULL, 1), ARRAY[NULL, hll_add(NULL, 1), hll_add(NULL, 2)],
            ARRAY[[bloom_empty(5), NULL], [NULL, bloom_add(bloom_empty(5), 1)]],
            ARRAY[('a', NULL), ('b', topk_add(NULL, 1))]::pair[], 1
        FROM unnest('{a,b}'::text[]) name;
        INSERT INTO nested (name, list, grid) VALUES ('c', '{}', '{NULL}');
        ALTER TABLE nested DROP gone, ADD later hll;
        CREATE TABLE backup AS TABLE nested""")
    assert scrub(db, "nested") == []
    db.run("CREATE FUNCTION raw(anyelement) RETURNS bytea LANGUAGE internal AS 'byteasend'")
    columns = {"one": "one", "list": "list[3]", "grid": "grid[2][2]", "pairs": "pairs[2].words"}
    db.run("CREATE FUNCTION unchecked(bytea, anyelement) RETURNS anyelement LANGUAGE internal AS 'byteasend'")
    for column, sketch in columns.items():
        value, part = db.row(f"SELECT raw({column}), {sketch}::bytea FROM nested WHERE name = 'b'")
        damaged = value.replace(part, part[:-1] + bytes([part[-1] ^ 1]))
        db.run(f"UPDATE nested SET {column} = unchecked(%s, {column}) WHERE name = 'b'", [damaged])
    assert scrub(db, "nested", "key, column_name, split_part(detail, 'sketch checksum', 1)") == [
        ({"name": "b"}, column, where)
        for column, where in zip(columns, ["", "element 3: ", "element 4: ", "element 2: field 2: "], strict=True)
    ]
    db.run("CALL sketch.repair('nested', 'backup')")
    assert fates(db) == [("repaired", None)] * 4
    assert db.rows("TABLE nested EXCEPT TABLE backup") == []


def test_no_damage_to_an_array_crashes_the_scan(db):
    db.run("""
        CREATE FUNCTION raw(anyelement) RETURNS bytea LANGUAGE internal AS 'byteasend';
        CREATE FUNCTION unchecked(bytea, anyelement) RETURNS anyelement LANGUAGE internal AS 'byteasend';
        CREATE TABLE lists AS SELECT place,
            unchecked(set_bit(raw(list), 8 * place + bit, 1 - get_bit(raw(list), 8 * place + bit)), list) AS list
        FROM (SELECT ARRAY[hll_add(NULL, 1), NULL, hll_add(NULL, 2)]) one(list),
             generate_series(0, length(raw(list)) - 1) place, generate_series(0, 7) bit""")
    db.run("SELECT sketch.scrub('lists')")
    missed = db.column("""
        SELECT DISTINCT place FROM lists WHERE ctid NOT IN (SELECT row_id FROM sketch.quarantine) ORDER BY 1""")
    size = db.value("SELECT length(hll_add(NULL, 1)::bytea)")
    second = 28 + (4 + size + 3) // 4 * 4
    # Nothing can check the lower bound, padding, or a length that only adds NULLs.
    assert set(missed) <= {12, *range(16, 28), *range(32 + size, second), *range(second + 4 + size, second + 8 + size)}


def test_partitions_views_and_tables_with_no_key(db):
    db.run(f"""
        CREATE TABLE whole (n int, h hll) PARTITION BY RANGE (n);
        CREATE TABLE low PARTITION OF whole FOR VALUES FROM (0) TO (5);
        CREATE TABLE "High One" PARTITION OF whole DEFAULT;
        CREATE INDEX ON whole USING bloom_filter (n);
        INSERT INTO whole SELECT n, {THREE} FROM generate_series(1, 9) n""")
    rot(db, "whole", "n = 7", "h")
    db.run(
        "CREATE MATERIALIZED VIEW copied AS TABLE whole; CREATE VIEW seen AS TABLE whole; CREATE TABLE plain (n int)"
    )
    assert scrub(db, "whole", "relation::text, key, row_id::text") == [('"High One"', None, "(0,6)")]
    assert len(scrub(db, "copied")) == 1
    assert "add a unique index" in messages(db, "CALL sketch.repair('whole', 'copied')")[0]
    for relation in ["seen", "plain"]:
        db.fails("42809", f"SELECT sketch.scrub('{relation}')", says="stores no sketch")
    db.fails("42P01", "SELECT sketch.scrub(NULL)")
    db.run("DROP MATERIALIZED VIEW copied; SELECT sketch.scrub('low')")
    assert db.value("SELECT count(*) FROM sketch_internal.damage") == 1


def test_progress_is_reported(daily):
    daily.run(f"INSERT INTO daily SELECT n, {THREE} FROM generate_series(10, 200) n")
    assert messages(daily, "SELECT sketch.scrub('daily', progress_every => '0')") == [
        'scrubbing "daily": 1 of 2 blocks',
        'scrubbing "daily": 2 of 2 blocks',
        'scrubbed "daily": 200 values in 2 blocks',
    ]
    assert messages(daily, "SELECT sketch.scrub('daily', progress_every => NULL)") == []


def test_scrub_neither_waits_for_writers_nor_holds_them_up(daily):
    writer = daily.connect()
    rot(daily, "daily", "day = 1", "users")
    writer.run("SET lock_timeout = '1s'; BEGIN; UPDATE daily SET note = 'busy'")
    rot(writer, "daily", "day = 2", "users")
    daily.run("SET lock_timeout = '1s'; BEGIN")
    assert scrub(daily, "daily", "key") == [({"day": 1},)]
    writer.run("COMMIT; UPDATE daily SET users = NULL; INSERT INTO daily VALUES (99)")
    writer.run("VACUUM daily")


def test_a_cancel_is_not_taken_for_damage(db):
    db.run("""CREATE TABLE big AS SELECT b FROM (SELECT bloom_add_agg(g, 1e6) FROM generate_series(1, 9000) g) one(b),
                                                generate_series(1, 60)""")
    db.run("SELECT sketch.scrub('big')")
    db.run("SET statement_timeout = '200ms'")
    db.fails("57014", "SELECT sketch.scrub('big', NULL) FROM generate_series(1, 100000)")
    db.run("RESET statement_timeout")
    assert fates(db) == [] and scrub(db, "big") == []


def test_only_owners_scrub_and_see_entries(daily):
    daily.run("""
        CREATE ROLE scrub_owner LOGIN; CREATE ROLE scrub_reader LOGIN IN ROLE pg_read_all_data;
        CREATE ROLE scrub_monitor LOGIN IN ROLE pg_monitor;
        CREATE TABLE backup AS TABLE daily;
        ALTER TABLE daily OWNER TO scrub_owner, ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY""")
    rot(daily, "daily", "day = 1", "users")
    owner, reader, monitor = (daily.connect(f"scrub_{role}") for role in ["owner", "reader", "monitor"])
    assert scrub(owner, "daily", "key") == [({"day": 1},)]
    for other in [reader, monitor]:
        other.fails("42501", "SELECT sketch.scrub('daily')", says="must be owner")
        other.fails("42501", "CALL sketch.repair('daily', 'backup')", says="must be owner")
        assert fates(other) == []
    assert reader.rows("TABLE sketch_internal.damage") == reader.rows("TABLE sketch.damage_counts") == []
    assert monitor.value("SELECT unrepaired FROM sketch.damage_counts") == 1

    for caller in [owner, daily]:
        caller.fails("42501", "CALL sketch.repair('daily', 'backup')", says="SELECT ON public.backup TO scrub_owner")
    assert fates(owner) == [("open", None)]
    daily.run("GRANT SELECT ON backup TO scrub_owner")
    owner.run("CALL sketch.repair('daily', 'backup')")
    assert fates(owner) == [("repaired", None)]
    assert reader.value("SELECT sketch.purge_quarantine('infinity')") == 0


def test_in_a_schema_off_the_search_path(cluster):
    db = cluster.database(extension=False)
    db.run("""
        CREATE SCHEMA "My Sketches"; CREATE EXTENSION pg_sketch SCHEMA "My Sketches";
        CREATE TYPE hll AS (not_ours text);
        CREATE TABLE "A Table" ("The Key" int PRIMARY KEY, other hll, "The Sketch" "My Sketches".hll);
        INSERT INTO "A Table" SELECT 1, ROW('x')::hll, "My Sketches".hll_add_agg(1);
        CREATE TABLE backup AS TABLE "A Table" """)
    rot(db, '"A Table"', "true", '"The Sketch"')
    assert scrub(db, '"A Table"') == [({"The Key": 1}, "The Sketch", "checksum")]
    db.run("""CALL sketch.repair('"A Table"', 'backup')""")
    assert fates(db) == [("repaired", None)]
