"""A reader written from docs/format.md alone, with other libraries, agrees with the extension."""

import struct
import zlib

import pytest
from xxhash import xxh3_64_intdigest as xxh3


class Reader:
    def __init__(self, stored):
        stride = (1 << stored[2]) + 4
        pages = [stored[start : start + stride] for start in range(0, len(stored), stride)]
        assert all(zlib.crc32(page[:-4], n) == int.from_bytes(page[-4:], "little") for n, page in enumerate(pages))
        self.content = b"".join(page[:-4] for page in pages)
        assert self.content[:2] == b"\xe5\x01"
        self.at = 3

    def fixed(self, size):
        self.at += size
        return int.from_bytes(self.content[self.at - size : self.at], "little")

    def varint(self):
        first = self.fixed(1)
        return first if first < 251 else self.fixed(2 << (first - 251))

    def leb128(self):
        byte = self.fixed(1)
        return byte if byte < 128 else byte - 128 + (self.leb128() << 7)

    def payload(self, alignment=1):
        self.hash, self.value_class, length = self.varint(), self.varint(), self.varint()
        self.at += -self.at % alignment
        assert len(self.content) - self.at == length
        return self.content[self.at :]


def ones(data):
    return [n for n in range(len(data) * 8) if data[n // 8] >> (n % 8) & 1]


def rank(bits, width):
    return (bits & -bits).bit_length() if bits else width + 1


def hashes(count):
    return [xxh3(struct.pack("<q", n)) for n in range(1, count + 1)]


def stored(db, aggregate, count):
    return Reader(db.value(f"SELECT {aggregate}::bytea FROM generate_series(1, {count}) g"))


@pytest.mark.parametrize("count", [1, 2, 50, 2048])
def test_hll_list(db, count):
    reader = stored(db, "hll_add_agg(g)", count)
    assert (reader.varint(), reader.fixed(1), reader.varint()) == (0, 14, count)
    payload, high_bits = reader.payload(), (count - 1).bit_length()
    width = 26 - high_bits
    highs_at = (count * width + 7) // 8
    ranks_at = highs_at + (count + (1 << high_bits) - 1 + 7) // 8
    lows, highs, ends = (
        int.from_bytes(payload[:highs_at], "little"),
        ones(payload[highs_at:ranks_at]),
        ones(payload[ranks_at:]),
    )
    keys = [(highs[n] - n) << width | lows >> (n * width) & ((1 << width) - 1) for n in range(count)]
    ranks = [end - before for before, end in zip([-1, *ends], ends, strict=False)]
    assert list(zip(keys, ranks, strict=True)) == sorted((h % 2**26, rank(h >> 26, 38)) for h in hashes(count))


@pytest.mark.parametrize("precision, count", [(4, 1000), (14, 3000), (15, 300_000)])
def test_hll_dense(db, precision, count):
    reader = stored(db, f"hll_add_agg(g, {precision})", count)
    assert (reader.varint(), reader.fixed(1)) == (1, precision)
    base, has_ceiling, payload, size = reader.fixed(1), reader.fixed(1), reader.payload(), 2**precision // 8
    assert not has_ceiling
    codes = [
        sum((payload[plane * size + n // 8] >> (n % 8) & 1) << plane for plane in range(3)) for n in range(size * 8)
    ]
    bytes_at = 3 * size + (codes.count(7) + 1) // 2
    nibbles = (nibble for byte in payload[3 * size : bytes_at] for nibble in (byte & 15, byte >> 4))
    whole, registers = iter(payload[bytes_at:]), {}
    for n, code in enumerate(codes):
        if code == 7:
            nibble = next(nibbles)
            code = nibble - 3 if nibble < 3 else nibble + 4 if nibble < 15 else next(whole) - base
        registers[n % 8 * size + n // 8] = base + code

    expected = dict.fromkeys(range(2**precision), 0)
    for h in hashes(count):
        expected[h % 2**precision] = max(expected[h % 2**precision], rank(h >> precision, 64 - precision))
    assert registers == expected


@pytest.mark.parametrize("count", [300, 5000])
def test_bloom(db, count):
    reader = stored(db, "bloom_add_agg(g, 5000, 0.0001)", count)
    layout, capacity, fp_rate = reader.varint(), reader.varint(), reader.fixed(8)
    assert (capacity, fp_rate.to_bytes(8, "little")) == (5000, struct.pack("<d", 0.0001))
    blocks, probes = reader.varint(), reader.fixed(1)
    if count == 300:
        assert layout == 2 and list(struct.unpack("<300Q", reader.payload(8))) == sorted(hashes(count))
        return
    expected = set()
    for h in hashes(count):
        for probe in range(probes):
            seed = (h + (probe // 7 + 1) * 0x9E3779B97F4A7C15) % 2**64
            product = (seed ^ seed >> 32) * 0xD6E8FEB86659FD93
            expected.add((h * blocks >> 64) * 512 + ((product ^ product >> 64) % 2**64 >> probe % 7 * 9) % 512)
    assert layout == 3 and set(ones(reader.payload(64))) == expected


def test_topk(db):
    reader = stored(db, "topk_add_agg(g, 2, g * 100)", 3)
    assert [reader.varint() for _ in range(4)] == [4, 2, 600, 100]
    reader.payload()
    for value in 3, 2:
        item = reader.fixed(8), reader.leb128(), reader.leb128(), reader.leb128(), reader.fixed(1)
        assert item == (hashes(3)[value - 1], value * 100, 0, 1, ord(str(value)))


def word(number):
    return struct.pack("<q", number)


def member(symbol, encoding):
    return struct.pack("<BI", symbol, len(encoding)) + encoding


ENCODINGS = {
    "-2::int2": ([1], word(-2)),
    "-12.50": ([1], struct.pack("<BhHH", 1, 0, 12, 5000)),
    "1e20": ([1], struct.pack("<BhH", 0, 5, 1)),
    "'NaN'::numeric": ([1], b"\x0c"),
    "'-0'::real": ([2], bytes(8)),
    "'NaN'::float8": ([2], word(0x7FF8 << 48)),
    "'é'::char(3)": ([3], "é".encode()),
    "'Ab'::citext": ([4], b"ab"),
    "true": ([5], word(1)),
    r"'\x00ff'::bytea": ([6], b"\x00\xff"),
    "'000102030405060708090a0b0c0d0e0f'::uuid": ([7], bytes(range(16))),
    "date '1999-12-31'": ([8], word(-1)),
    "timestamp '2000-01-01 00:00:01'": ([9], word(10**6)),
    "timestamptz '2000-01-01 01:00+01'": ([10], word(0)),
    "time '00:00:02'": ([11], word(2 * 10**6)),
    "timetz '00:00+01'": ([12], struct.pack("<qi", 0, -3600)),
    "interval '1 mon'": ([13], (30 * 86400 * 10**6).to_bytes(16, "little")),
    """'{"a": [1, null, true]}'::jsonb""": (
        [14],
        b"{%s[%s\0%s]}" % (member(3, b"a"), member(1, word(1)), member(5, word(1))),
    ),
    "'ok'::mood": ([15], b"ok"),
    "inet '10.0.0.1/8'": ([16], bytes([8, 10, 0, 0, 1])),
    "macaddr '000102030405'": ([17], bytes(range(6))),
    "macaddr8 '0001020304050607'": ([18], bytes(range(8))),
    "B'101'": ([19], struct.pack("<iB", 3, 0xA0)),
    "1::money": ([20], word(100)),
    "'a'::\"char\"": ([21], word(97)),
    "4294967295::oid": ([22], word(-1)),
    "'1/0'::pg_lsn": ([23], word(2**32)),
    "'5'::xid8": ([24], word(5)),
    "ARRAY[7, NULL]": ([32, 1], struct.pack("<Bii", 1, 2, 1) + member(1, word(7)) + b"\0"),
    "int4range(7, NULL)": ([33, 1], b"\1" + member(1, word(7)) + b"\0\0"),
    "int4multirange(int4range(7, NULL))": ([34, 1], b"\1" + member(1, word(7)) + b"\0\0"),
    "(7, ROW('a'))": ([35, 1, 35, 3, 36, 36], member(1, word(7)) + member(35, member(3, b"a"))),
}


def test_the_hash_and_class_of_each_type(db):
    db.run("CREATE EXTENSION citext; CREATE TYPE mood AS ENUM ('ok')")
    for value, (symbols, encoding) in ENCODINGS.items():
        reader = stored(db, f"bloom_add_agg({value})", 1)
        reader.varint(), reader.varint(), reader.fixed(8), reader.varint(), reader.fixed(1)
        assert reader.payload(8) == struct.pack("<Q", xxh3(encoding)), value
        assert (reader.hash, reader.value_class) == (1, sum(symbol << 6 * n for n, symbol in enumerate(symbols))), value


def test_the_class_records_renames_and_folding(db):
    db.run("CREATE EXTENSION citext; CREATE TYPE mood AS ENUM ('ok'); ALTER TYPE mood RENAME VALUE 'ok' TO 'fine'")
    folding = 2 if db.value("SELECT lower('É') = 'é'") else 1

    def digest(symbols):
        return (2**63 | xxh3(bytes(symbols) + struct.pack("<I", 1)) << 6 | symbols[0]) % 2**64

    classes = {
        "'É'::citext": 4 | folding << 60,
        "'fine'::mood": digest([15]),
        "('fine'::mood, 'É'::citext)": digest([35, 15, 4, 36]) | folding << 2,
    }
    for value, expected in classes.items():
        reader = stored(db, f"bloom_add_agg({value})", 1)
        reader.varint(), reader.varint(), reader.fixed(8), reader.varint(), reader.fixed(1), reader.payload(8)
        assert reader.value_class == expected, value
