"""Damaging the files of a stopped server. Offsets follow docs/format.md and PostgreSQL's page layout."""

import contextlib
import struct
import zlib

BLOCK = 8192


class Files:
    """A database on a server of its own, which is stopped for each round of damage."""

    def __init__(self, db):
        self.cluster = db.cluster
        self.db = db

    def path(self, relation):
        return self.cluster.data / self.db.value("SELECT pg_relation_filepath(%s)", [relation])

    def toast(self, table):
        return self.db.value("SELECT reltoastrelid::regclass::text FROM pg_class WHERE oid = %s::regclass", [table])

    @contextlib.contextmanager
    def stopped(self, *relations):
        """The contents of the relations' files, to be changed."""
        paths = [self.path(relation) for relation in relations]
        self.cluster.stop()
        contents = [bytearray(path.read_bytes()) for path in paths]
        try:
            yield contents
        finally:
            for path, data in zip(paths, contents, strict=True):
                path.write_bytes(data)
            self.cluster.start()
            self.db = self.cluster.connect(self.db.name)

    def locate(self, table, where, column, offset):
        """The relation and file offset of one byte of an uncompressed value. Needs no running server afterwards."""
        ctid, value = self.db.row(f"SELECT ctid::text, {column}::bytea FROM {table} WHERE {where}")
        self.db.run("CHECKPOINT")
        data = self.path(table).read_bytes()
        start, length = row_span(data, ctid)
        row = data[start : start + length]
        if value in row:
            return table, start + row.index(value) + offset % len(value)
        toast = self.toast(table)
        whole = "string_agg(chunk_data, '' ORDER BY chunk_seq)"
        ids = self.db.column(f"SELECT chunk_id FROM {toast} GROUP BY 1 HAVING {whole} = %s", [value])
        # A TOAST pointer ends with these two ids. The first alone can match other bytes of the row.
        toast_id = self.db.value("SELECT %s::regclass::oid", [toast])
        (chunk_id,) = [each for each in ids if struct.pack("<II", each, toast_id) in row]
        chunk, within = divmod(offset % len(value), 1996)
        ctid = self.db.value(f"SELECT ctid::text FROM {toast} WHERE (chunk_id, chunk_seq) = ({chunk_id}, {chunk})")
        start, _ = row_span(self.path(toast).read_bytes(), ctid)
        return toast, start + 36 + within

    def flip(self, *places, mask=0x10):
        """Flips bits of the byte at each (relation, file offset)."""
        relations = sorted({relation for relation, _ in places})
        with self.stopped(*relations) as contents:
            for relation, offset in places:
                contents[relations.index(relation)][offset] ^= mask


def server(installation, data_checksums=False):
    """With data checksums, PostgreSQL refuses a whole block before any sketch in it is read."""
    cluster = installation.initdb()
    if ("checksum version:           0" in installation.run("pg_controldata", cluster.data)) == data_checksums:
        installation.run("pg_checksums", "--enable" if data_checksums else "--disable", "--no-sync", cluster.data)
    cluster.configure(autovacuum="off")
    cluster.start()
    return cluster


def line_pointer(ctid):
    block, number = map(int, ctid.strip("()").split(","))
    return block * BLOCK + 20 + 4 * number


def row_span(data, ctid):
    (pointer,) = struct.unpack_from("<I", data, line_pointer(ctid))
    return line_pointer(ctid) // BLOCK * BLOCK + (pointer & 0x7FFF), pointer >> 17


def resealed(value, offset, byte):
    """A one-page value with one byte changed, and a CRC that holds."""
    content = bytearray(value[:-4])
    content[offset] = byte
    return bytes(content) + struct.pack("<I", zlib.crc32(content))


def rot(db, table, where, column, change=lambda value: value[:-5] + bytes([value[-5] ^ 1]) + value[-4:]):
    """Stores a changed value with no check and no restart, as faulty replication might."""
    if not db.value("SELECT to_regproc('unchecked')"):
        db.run("CREATE FUNCTION unchecked(bytea, anyelement) RETURNS anyelement LANGUAGE internal AS 'byteasend'")
    value = db.value(f"SELECT {column}::bytea FROM {table} WHERE {where}")
    db.run(f"UPDATE {table} SET {column} = unchecked(%s, {column}) WHERE {where}", [change(value)])
    return change(value)


def messages(db, sql):
    """The notices and warnings of a statement."""
    heard = []

    def listen(notice):
        heard.append(notice.message_primary)

    db.connection.add_notice_handler(listen)
    try:
        db.run(sql)
    finally:
        db.connection.remove_notice_handler(listen)
    return heard


def scrub(db, relation, columns="key, column_name, failure"):
    return db.rows(f"SELECT {columns} FROM sketch.scrub(%s)", [relation])


def fates(db):
    return db.rows("SELECT state, problem FROM sketch.quarantine ORDER BY id")
