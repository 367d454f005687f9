"""Damage to the files of a stopped server is found and located, and repair gives back the same bytes."""

import struct
import zlib

import pytest

import rollup_support as rollups
from damage_support import BLOCK, Files, fates, line_pointer, rot, row_span, scrub, server
from filter_support import FILTER, sign_up, taken

VALUES = {
    "empty hll": ("h", "hll_empty(14)"),
    "token list": ("h", "hll_add_agg(g) FROM generate_series(1, 50) g"),
    "dense hll": ("h", "hll_add_agg(g) FROM generate_series(1, 50000) g"),
    "many-page hll": ("h", "hll_add_agg(g, 17) FROM generate_series(1, 200000) g"),
    "empty bloom": ("b", "bloom_empty(1000)"),
    "hash list": ("b", "bloom_add_agg(g, 1000) FROM generate_series(1, 20) g"),
    "many-page bloom": ("b", "bloom_add_agg(g, 20000) FROM generate_series(1, 20000) g"),
    "empty topk": ("t", "topk_add_agg(1) WHERE false"),
    "small topk": ("t", "topk_add_agg(g % 7) FROM generate_series(1, 100) g"),
    "many-page topk": ("t", "topk_add_agg(md5(g::text)) FROM generate_series(1, 900) g"),
}
READERS = {"h": "hll_estimate_agg(h)", "b": "bloom_estimate(b)", "t": "topk_merge_agg(t)"}
EVERYTHING = "SELECT id, h::bytea, b::bytea, t::bytea FROM kept ORDER BY id"


@pytest.fixture(scope="module")
def unchecked_cluster(installation):
    cluster = server(installation)
    yield cluster
    cluster.remove()


@pytest.fixture
def files(unchecked_cluster):
    return Files(unchecked_cluster.database())


def create(db, rows):
    """Table `kept`, and its copy `backup`, with one of VALUES in each row."""
    db.run("CREATE TABLE kept (id int PRIMARY KEY, version int DEFAULT 1, h hll, b bloom, t topk)")
    db.run("ALTER TABLE kept ALTER h SET STORAGE external, ALTER t SET STORAGE external")
    for number, name in enumerate(rows):
        column, query = VALUES[name]
        db.run(f"INSERT INTO kept (id, {column}) SELECT {number}, {query}")
    db.run("CREATE TABLE backup AS TABLE kept")
    return db.rows(EVERYTHING)


def test_every_part_of_every_kind_of_value(files):
    parts = {"magic": 0, "version": 1, "header": 4, "middle": None, "tail": -5, "crc": -2, "whole": "whole"}
    cases = [(name, part) for name in VALUES for part in parts]
    before = create(files.db, [name for name, _ in cases])
    places, expected = [], []
    for number, (name, part) in enumerate(cases):
        column = VALUES[name][0]
        if part == "whole":
            continue
        value = bytearray(next(each for each in before[number][1:] if each))
        offset = len(value) // 2 if part == "middle" else parts[part] % len(value)
        places.append(files.locate("kept", f"id = {number}", column, offset))
        value[offset] ^= 0x10
        stride = 2 ** value[2] + 4
        page = value[offset // stride * stride :][:stride]
        crcs = (offset // stride, struct.unpack("<I", page[-4:])[0], zlib.crc32(page[:-4], offset // stride))
        expected.append((number, column, bytes(value), crcs, offset))
    files.flip(*places)
    db = files.db

    found = scrub(db, "kept", "(key->'id')::int, column_name, failure, page, stored_crc, computed_crc, row_version")
    versions = dict(db.rows("SELECT id, xmin FROM kept"))
    assert len(found) == len(expected)
    for (number, column, _, crcs, offset), row in zip(expected, sorted(found), strict=True):
        # A damaged header can claim more bytes than there are, which reads as a value cut short.
        allowed = [("checksum", *crcs)] * (offset > 0) + [("decode", None, None, None)] * (offset < 32)
        assert (*row[:2], row[6]) == (number, column, versions[number]) and row[2:6] in allowed, cases[number]
        code = {"checksum": "XX001", "decode": "22P03"}[row[2]]
        db.fails(code, f"SELECT {READERS[column]} FROM kept WHERE id = {number}", says="sketch.scrub")
        verdict = db.row(
            f"SELECT v.ok, v.failure, v.page FROM kept, sketch_verify({column}::bytea) v WHERE id = {number}"
        )
        assert verdict == (False, *row[2:4])
    db.fails("22P03", "SELECT hll_estimate_agg(h) FROM kept")
    assert db.value(f"SELECT hll_estimate(h) FROM kept WHERE id = {cases.index(('token list', 'whole'))}") == 50

    db.run("CALL sketch.repair('kept', 'backup')")
    assert db.rows(EVERYTHING) == before
    assert db.column("SELECT bytes FROM sketch.quarantine WHERE state = 'repaired' ORDER BY key") == [
        value for _, _, value, _, _ in expected
    ]
    assert scrub(db, "kept") == []


def test_broken_toast_is_passed_and_repaired(files):
    before = create(files.db, ["many-page bloom"] * 6)
    chunks = [files.locate("kept", f"id = {number}", "b", 1996)[1] for number in range(3)]
    rows = files.db.column("SELECT ctid::text FROM kept ORDER BY id")
    with files.stopped("kept", files.toast("kept")) as (heap, toast):
        toast[chunks[0] - 8] ^= 0x40  # the chunk's number
        toast[chunks[1] - 4] ^= 0x40  # its length
        toast[chunks[2] + 9] ^= 1
        ends = [sum(row_span(heap, ctid)) for ctid in rows]
        heap[ends[3] - 1] ^= 0x40  # the pointer's table
        heap[ends[4] - 5] ^= 0x40  # its value
    db = files.db
    failures = ["decode", "decode", "checksum", "decode", "decode"]
    assert scrub(db, "kept") == [({"id": number}, "b", failure) for number, failure in enumerate(failures)]
    assert db.column("SELECT (sketch_verify(b::bytea)).ok FROM kept ORDER BY id") == [False] * 5 + [True]

    db.run("CALL sketch.repair('kept', 'backup')")
    assert [state for state, _ in fates(db)] == ["open", "open", "repaired", "open", "open"]
    db.run("CALL sketch.repair('kept', 'backup', version_column => 'Version')")
    # PostgreSQL cannot safely update a row that points into another table.
    assert [state for state, _ in fates(db)] == ["repaired"] * 3 + ["open", "repaired"]
    assert db.rows(EVERYTHING.replace("ORDER", "WHERE id <> 3 ORDER")) == before[:3] + before[4:]


def test_a_toast_pointer_that_names_an_index(files):
    create(files.db, ["many-page bloom"])
    index = files.db.value("SELECT 'kept_pkey'::regclass::oid")
    with files.stopped("kept") as (heap,):
        struct.pack_into("<I", heap, sum(row_span(heap, "(0,1)")) - 4, index)
    assert files.db.row("SELECT ok, failure FROM kept, sketch_verify(b::bytea)") == (False, "decode")


def point_at_neighbour(files, table, ctid, neighbour):
    """Gives a row the TOAST value of another. A pointer ends in the value's id and its table's."""
    toast = struct.pack("<I", files.db.value("SELECT %s::regclass::oid", [files.toast(table)]))
    with files.stopped(table) as (heap,):
        ours, theirs = (heap.index(toast, row_span(heap, each)[0]) - 4 for each in (ctid, neighbour))
        heap[ours : ours + 4] = heap[theirs : theirs + 4]


@pytest.mark.parametrize("neighbour", ["many-page bloom", "many-page hll"])
def test_a_toast_pointer_that_names_a_neighbours_value(files, neighbour):
    before = create(files.db, [neighbour, "many-page bloom", "many-page bloom"])
    # The versions of one row share a value, which is no damage.
    files.db.run("UPDATE kept SET version = 1 WHERE id = 2")
    point_at_neighbour(files, "kept", "(0,2)", "(0,1)")
    db = files.db
    assert scrub(db, "kept", "key, left(detail, 18)") == [({"id": id}, "two TOAST pointers") for id in (0, 1)]
    db.run("CALL sketch.repair('kept', 'backup', 'version')")
    db.run("VACUUM kept")
    assert [state for state, _ in fates(db)] == ["open", "open"]
    assert db.rows(EVERYTHING.replace("ORDER", "WHERE id <> 1 ORDER")) == [before[0], before[2]]


def two_hours(files):
    """A rollup of one day, whose two hours have different sketches of one size."""
    rollups.create_events(files.db)
    files.db.run(f"""
        INSERT INTO events (at, user_id) SELECT timestamptz '{rollups.START}' + hour * interval '1 hour', n
        FROM generate_series(0, 1) hour, generate_series(1, 50000 - 10 * hour) n""")
    rollups.create_rollup(files.db, dimensions="{}", sum_columns="{}", levels="{1 hour,1 day}", log2m=16)
    files.db.run("SELECT sketch.close('visits', '2024-04-01 00:00+00')")


def hour_shows_its_neighbour(files, expired):
    """Returns the sketches of each level as they were."""
    if expired:
        files.db.run("SELECT sketch.expire('visits', '2024-04-01 00:00+00'); DELETE FROM events")
    before = sketches(files.db)
    point_at_neighbour(files, level(1), *files.db.column(f"SELECT ctid::text FROM {level(1)} ORDER BY bucket"))
    assert files.db.value(f"SELECT bool_and((sketch_verify(m1::bytea)).ok) FROM {level(1)}")
    return before


def sketches(db):
    return [db.column(f"SELECT md5(m1::bytea) FROM {level(number)} ORDER BY bucket") for number in (1, 2)]


@pytest.mark.parametrize("expired", [False, True])
def test_a_bucket_that_shows_a_neighbours_sketch(files, expired):
    two_hours(files)
    before = hour_shows_its_neighbour(files, expired)
    db = files.db
    rot(db, level(2), "true", "m1")
    db.run("SELECT sketch.scrub_rollup('visits')")
    db.run("CALL sketch.repair('visits')")
    assert [state for state, _ in fates(db)] == ["open" if expired else "repaired"] * 3
    assert expired or sketches(db) == before


def test_a_neighbours_sketch_mends_no_mismatch(files):
    two_hours(files)
    files.db.run(f"UPDATE {level(2)} SET m1 = hll_empty(16)")
    assert files.db.column("SELECT level FROM sketch.reconcile('visits', NULL) WHERE verdict = 'mismatch'") == ["1 day"]
    before = hour_shows_its_neighbour(files, expired=True)
    db = files.db
    db.run("SELECT sketch.scrub_rollup('visits')")
    db.run("CALL sketch.repair('visits')")
    assert sketches(db)[1] == before[1]


def test_a_compressed_value_that_does_not_decompress(files):
    files.db.run("""
        CREATE TABLE kept (id int PRIMARY KEY, version int, h hll, b bloom, t topk);
        INSERT INTO kept (id, version, t) SELECT 1, 1, topk_add_agg(repeat('word ', 1000));
        CREATE TABLE backup AS TABLE kept""")
    assert files.db.value("SELECT pg_column_compression(t) FROM kept") == "pglz"
    before = files.db.rows(EVERYTHING)
    with files.stopped("kept") as (heap,):
        heap[row_span(heap, "(0,1)")[0] + 24 + 8 + 5] ^= 0x40  # the size that it had
    assert scrub(files.db, "kept") == [({"id": 1}, "t", "decode")]
    files.db.run("CALL sketch.repair('kept', 'backup', 'version')")
    assert files.db.rows(EVERYTHING) == before


def test_broken_rows_and_pages_are_passed(files):
    files.db.run("""
        CREATE TABLE kept (id int PRIMARY KEY, h hll, note text);
        INSERT INTO kept SELECT n, (SELECT hll_add_agg(g) FROM generate_series(n, n + 99) g), 'x'
        FROM generate_series(1, 100) n;
        CREATE TABLE backup AS TABLE kept""")
    last = files.locate("kept", "id = 100", "h", 50)[1]
    with files.stopped("kept") as (heap,):
        heap[row_span(heap, "(0,1)")[0] + 28 + 3] ^= 0x40  # the sketch claims 256 MB
        heap[row_span(heap, "(0,2)")[0] + 22] = 0xF8  # the row's data start
        heap[line_pointer("(0,3)") + 1] |= 0x7F
        heap[row_span(heap, "(0,4)")[0] + 18] = 0xFF  # its number of columns
        heap[BLOCK + 12 : BLOCK + 20] = b"\xff" * 8
        heap[last] ^= 1
    assert scrub(files.db, "kept", "left(row_id::text, 4), key, column_name, failure") == [
        ("(0,1", {"id": 1}, "h", "decode"),
        *[(row, None, None, "decode") for row in ["(0,2", "(0,3", "(0,4", "(1,0"]],
        (files.db.value("SELECT left(ctid::text, 4) FROM backup WHERE id = 100"), {"id": 100}, "h", "checksum"),
    ]
    files.db.run("CALL sketch.repair('kept', 'backup')")
    assert fates(files.db) == [("open", "the row itself is damaged, and not just the sketch")] * 5 + [
        ("repaired", None)
    ]


def test_an_index_is_scrubbed_with_its_table_and_rebuilt(files):
    files.db.run("CREATE TABLE users (username text UNIQUE)")
    sign_up(files.db, 1, 9000)
    files.db.run(FILTER)
    files.flip(("users_taken", BLOCK + 600), ("users_taken", 2 * BLOCK + 4000))
    db = files.db
    for relation in ["users_taken", "users"]:
        found = scrub(db, relation, "relation::text, index_name, page, failure, stored_crc <> computed_crc")
        assert found == [("users", "users_taken", page, "checksum", True) for page in (1, 2)]
    db.run("CALL sketch.repair('users')")
    assert fates(db) == [("repaired", None)] * 2
    assert scrub(db, "users") == [] and taken(db, 10_000) == 9000


def test_an_index_block_that_postgresql_refuses(files):
    files.db.run("CREATE TABLE users (username text UNIQUE)")
    sign_up(files.db, 1, 9000)
    files.db.run(FILTER)
    with files.stopped("users_taken") as (index,):
        index[BLOCK + 12 : BLOCK + 20] = b"\xff" * 8
        index[2 * BLOCK + 4000] ^= 1
    db = files.db
    assert scrub(db, "users", "page, failure") == [(1, "decode"), (2, "checksum")]
    db.run("CALL sketch.repair('users')")
    assert scrub(db, "users") == [] and taken(db, 10_000) == 9000


def test_a_meta_page_cannot_claim_more_keys_than_a_page_has_bits(files):
    files.db.run(f"CREATE TABLE users (username text); {FILTER}")
    with files.stopped("users_taken") as (index,):
        struct.pack_into("<I", index, 28 + 48, 0xFFFF_FFFF)
        struct.pack_into("<I", index, 24, zlib.crc32(index[28:456]))
    assert scrub(files.db, "users", "page, detail") == [(0, "the meta page does not decode")]
    files.db.run("REINDEX INDEX CONCURRENTLY users_taken")
    assert scrub(files.db, "users") == [] and fates(files.db) == [("gone", None)]


def level(number):
    return f"sketch_store.rollup_1_level_{number}"


def test_each_level_of_a_rollup(files):
    rollups.ready(files.db)
    first = "ctid = (SELECT ctid FROM {} WHERE d1 = 1 AND d2 = 'us' AND bucket >= '2024-03-01' ORDER BY bucket LIMIT 1)"
    files.flip(*[files.locate(level(n), first.format(level(n)), "m1", -5) for n in range(1, 5)])
    db = files.db
    db.fails("XX001", "SELECT sketch.count_distinct('visits', 'user_id')", says="sketch.scrub")
    assert rollups.count(db, "2024-04-01", "2024-05-01") > 0
    found = db.rows("SELECT rollup, level, key, column_name, failure FROM sketch.scrub_rollup('visits')")
    assert found == [
        (
            "visits",
            name,
            {"bucket": f"2024-03-0{day}T00:00:00+00:00", "tenant": 1, "region": "us"},
            "user_id",
            "checksum",
        )
        for name, day in [("1 hour", 1), ("1 day", 1), ("1 week", 4), ("1 month", 1)]
    ]
    db.run("CALL sketch.repair('visits')")
    assert fates(db) == [("repaired", None)] * 4
    rollups.check(db)


def test_with_data_checksums_a_level_is_rebuilt_in_a_new_file(installation, new_cluster):
    cluster = server(installation, data_checksums=True)
    files = Files(cluster.database())
    rollups.ready(files.db)
    whole = rollups.count(files.db, "2024-03-02", "2024-03-20")
    files.flip((level(1), 3 * BLOCK - 20), (level(2), BLOCK - 20))
    db, reader = files.db, files.db.connect()
    found = db.rows("SELECT level, row_id::text, failure FROM sketch.scrub_rollup('visits')")
    assert found == [("1 hour", "(2,0)", "decode"), ("1 day", "(0,0)", "decode")]
    reader.run("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
    db.run("CALL sketch.repair('visits')")
    assert fates(db) == [("repaired", None)] * 2
    # The new file holds whatever was written after that snapshot.
    reader.fails("40001", "SELECT sketch.count_distinct('visits', 'user_id')")
    reader.run("ROLLBACK")
    assert rollups.count(reader, "2024-03-02", "2024-03-20") == whole
    rollups.check(reader)
    cluster.kill()
    cluster.start()
    rollups.check(cluster.connect(db.name))


def test_an_unreadable_toast_page_by_the_runbook(files):
    before = create(files.db, ["many-page bloom"] * 3)
    with files.stopped(files.toast("kept")) as (toast,):
        toast[BLOCK + 12 : BLOCK + 20] = b"\xff" * 8
    db = files.db
    assert scrub(db, "kept") == [({"id": 0}, "b", "decode")]
    db.run("CALL sketch.repair('kept', 'backup', 'version')")
    assert "invalid page in block 1" in fates(db)[0][1]
    for step in ["SET zero_damaged_pages = on", "VACUUM (DISABLE_PAGE_SKIPPING) kept", "REINDEX TABLE kept"]:
        db.run(step)
    db.run("RESET zero_damaged_pages")
    db.run("CALL sketch.repair('kept', 'backup', 'version')")
    assert db.rows(EVERYTHING) == before and scrub(db, "kept") == []
