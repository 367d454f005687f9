"""Damage to the index's file is an error, never a "free", and bloom_filter_verify finds all of it.

The offsets and the CRC here follow the specification in docs/usernames.md.
"""

import contextlib
import hashlib
import random
import struct
import zlib

import pytest

from filter_support import FILTER, assert_filter_answers, damage, sign_up, taken

PAGE, SLOTS, ROWS = 8192, 120, 15_000
META = slice(28, 456)


def slot_at(block, slot):
    return block * PAGE + 512 + slot * 64


class Victim:
    """A server whose one filter has a meta page and four others."""

    def __init__(self, cluster, data_checksums=False):
        if (cluster.connect().value("SHOW data_checksums") == "on") != data_checksums:
            cluster.stop()
            cluster.installation.run("pg_checksums", "--enable" if data_checksums else "--disable", "-N", cluster.data)
            cluster.start()
        self.db = cluster.database()
        self.db.run("CREATE TABLE users (username text UNIQUE)")
        sign_up(self.db, 1, ROWS)
        self.db.run(FILTER)
        self.path = cluster.data / self.db.value("SELECT pg_relation_filepath('users_taken')")
        self.db.run("CHECKPOINT")
        self.whole = self.path.read_bytes()
        assert len(self.whole) == 5 * PAGE

    @contextlib.contextmanager
    def file(self):
        """The file's first contents, to be changed while the server is stopped."""
        self.db.cluster.stop()
        data = bytearray(self.whole)
        yield data
        self.path.write_bytes(data)
        self.db.cluster.start()
        self.db = self.db.cluster.connect(self.db.name)

    def assert_refused(self, sqlstate="XX001"):
        for sql in [
            "SELECT count(*) FROM users WHERE username_exists(username)",
            "SELECT bloom_filter_info('users_taken')",
        ]:
            self.db.fails(sqlstate, sql, says="REINDEX")


@pytest.fixture(scope="module")
def victim(installation):
    cluster = installation.cluster(autovacuum="off")
    yield Victim(cluster)
    cluster.remove()


def test_every_flipped_bit_is_located_with_its_crcs(victim):
    dice = random.Random(5)
    places = sorted(dice.sample([(block, slot) for block in range(1, 5) for slot in range(SLOTS)], 40))
    expected = []
    with victim.file() as data:
        (salt,) = struct.unpack_from("<I", data, META.start + 16)
        for block, slot in places:
            bits, crc = slot_at(block, slot), block * PAGE + 32 + slot * 4
            data[dice.choice([bits + dice.randrange(64), crc + dice.randrange(4)])] ^= 1 << dice.randrange(8)
            computed = zlib.crc32(data[bits : bits + 64], block * (SLOTS + 1) + slot + 1) ^ salt
            expected.append((block, slot, "checksum", *struct.unpack_from("<I", data, crc), computed))
    columns = "block, slot, failure, stored_crc, computed_crc"
    assert victim.db.rows(f"SELECT {columns} FROM bloom_filter_verify('users_taken')") == expected
    victim.assert_refused()


def test_no_single_look_up_says_free_and_no_write_hides_the_damage(victim):
    with victim.file() as data:
        data[slot_at(2, 0) : slot_at(2, 60)] = bytes(60 * 64)
    victim.db.run("""DO $$ DECLARE refused int := 0; BEGIN
        FOR i IN 1..1000 LOOP
            BEGIN ASSERT username_exists('u' || i); EXCEPTION WHEN data_corrupted THEN refused := refused + 1; END;
        END LOOP;
        ASSERT refused BETWEEN 50 AND 250;
    END $$""")
    victim.db.fails("XX001", f"INSERT INTO users SELECT 'new' || i FROM generate_series(1, {ROWS}) i", says="REINDEX")
    assert damage(victim.db) == [(2, slot, "checksum") for slot in range(60)]


@pytest.mark.parametrize(
    ("start", "change", "found"),
    [
        (2 * PAGE, lambda data: bytes(PAGE), (2, None, "checksum")),
        (2 * PAGE, lambda data: data[PAGE : 2 * PAGE], (2, None, "checksum")),
        (2 * PAGE, lambda data: b"\xff" * 24, (2, None, "decode")),
        (0, lambda data: bytes(PAGE), (0, None, "checksum")),
        (0, lambda data: b"\xff" * 24, (0, None, "decode")),
        (META.start + 16, lambda data: bytes(8), (0, None, "checksum")),
    ],
    ids=["zeroed", "misplaced", "bad header", "zeroed meta", "bad meta header", "lost seed"],
)
def test_verify_goes_on_past_a_lost_page(victim, start, change, found):
    with victim.file() as data:
        replacement = change(data)
        data[start : start + len(replacement)] = replacement
        data[slot_at(4, 7)] ^= 1
    assert damage(victim.db) == [found, (4, 7, "checksum")]
    with victim.file() as data:
        data[start : start + len(replacement)] = replacement
    victim.assert_refused()


def test_key_count_and_page_bounds(victim):
    with victim.file() as data:
        data[PAGE + 28] ^= 1
        struct.pack_into("=H", data, 3 * PAGE + 12, 4096)
    assert damage(victim.db) == [(1, None, "checksum"), (3, None, "decode")]
    victim.db.fails("XX001", "SELECT bloom_filter_info('users_taken')", says="key count of block 1")


def test_file_cut_short(victim):
    with victim.file() as data:
        del data[3 * PAGE :]
    assert damage(victim.db) == [(3, None, "decode")]
    victim.assert_refused()


@pytest.mark.parametrize(
    ("offset", "value", "failure", "sqlstate"),
    [(8, 2, "version", "0A000"), (0, 0, "decode", "XX001"), (12, 33, "decode", "XX001"), (44, 0, "decode", "XX001")],
    ids=["newer version", "magic", "stage count", "empty stage"],
)
def test_meta_page_with_a_good_crc_that_cannot_be_used(victim, offset, value, failure, sqlstate):
    with victim.file() as data:
        assert data[META][:12] == b"PGSKBLOM\1\0\0\0"
        struct.pack_into("<I", data, META.start + offset, value)
        struct.pack_into("<I", data, 24, zlib.crc32(data[META]))
    assert damage(victim.db) == [(0, None, failure)]
    victim.assert_refused(sqlstate)


def empty_filter(seed, stages):
    """The file of a filter with stages of these pages and bits a key, which never fill."""

    def page(body):
        return struct.pack("<12x4H4x", PAGE, PAGE, PAGE, PAGE | 4) + body.ljust(PAGE - 24, b"\0")

    def crc(block, place, length):
        return struct.pack("<I", zlib.crc32(bytes(length), block * (SLOTS + 1) + place) ^ seed & 0xFFFFFFFF)

    blocks = 1 + sum(pages for pages, _ in stages)
    meta = struct.pack("<8sIIQdQI", b"PGSKBLOM", 1, len(stages), seed, 0.01, 0, blocks)
    meta = (meta + b"".join(struct.pack("<3I", pages, 5000, bits) for pages, bits in stages)).ljust(428, b"\0")
    return page(struct.pack("<I", zlib.crc32(meta)) + meta) + b"".join(
        page(crc(block, 0, 4) + bytes(4) + b"".join(crc(block, slot + 1, 64) for slot in range(SLOTS)))
        for block in range(1, blocks)
    )


def test_keys_set_the_bits_of_format_version_1(new_cluster):
    """If a digest changes, filters that users have stored would call taken names free."""
    cluster = new_cluster()
    db = Victim(cluster).db  # with data checksums off
    layouts = {"(username)": [(3, 7)], "(id, username)": [(1, 8), (2, 13)]}
    db.run("CREATE TABLE t (id int, username text)")
    paths = []
    for number, keys in enumerate(layouts):
        db.run(f"CREATE INDEX f{number} ON t USING bloom_filter {keys}")
        paths.append(cluster.data / db.value(f"SELECT pg_relation_filepath('f{number}')"))
    db.run("CHECKPOINT")
    cluster.stop()
    for path, stages in zip(paths, layouts.values(), strict=True):
        path.write_bytes(empty_filter(0x0123456789ABCDEF, stages))
    cluster.start()
    db = cluster.connect(db.name)
    db.run("INSERT INTO t SELECT i, 'u' || i FROM generate_series(1, 2000) i; CHECKPOINT")
    assert damage(db, "f0") == damage(db, "f1") == []
    files = [path.read_bytes() for path in paths]
    bodies = [b"".join(file[at + 24 : at + PAGE] for at in range(0, len(file), PAGE)) for file in files]
    assert [hashlib.sha256(body).hexdigest()[:16] for body in bodies] == ["5373be3adadc63f6", "01360164a422c4e8"]


def test_pages_that_data_checksums_refuse(new_cluster):
    victim = Victim(new_cluster(autovacuum="off"), data_checksums=True)
    with victim.file() as data:
        data[slot_at(1, 0)] ^= 1
        data[slot_at(3, 0)] ^= 1
    assert damage(victim.db) == [(1, None, "decode"), (3, None, "decode")]
    victim.assert_refused()


def test_page_of_an_earlier_build_is_damage_and_reindex_mends_it(new_cluster):
    victim = Victim(new_cluster(autovacuum="off"))
    earlier = victim.whole
    victim.db.run("REINDEX INDEX users_taken; CHECKPOINT")
    victim.path = victim.db.cluster.data / victim.db.value("SELECT pg_relation_filepath('users_taken')")
    with victim.file() as data:
        data[:] = victim.path.read_bytes()
        data[PAGE : 2 * PAGE] = earlier[PAGE : 2 * PAGE]
    assert damage(victim.db) == [(1, None, "checksum")]
    victim.assert_refused()
    victim.db.run("REINDEX INDEX CONCURRENTLY users_taken")
    assert (damage(victim.db), taken(victim.db, ROWS + 100)) == ([], ROWS)
    assert_filter_answers(victim.db)
