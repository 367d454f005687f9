"""What the tests of the bloom_filter index share. The oracle is always the plain query."""

import contextlib
import threading

from harness import wait_until

USERS = """
    CREATE TABLE users (username text UNIQUE, note text);
    CREATE INDEX users_taken ON users USING bloom_filter (username);
"""
FILTER = "CREATE INDEX users_taken ON users USING bloom_filter (username)"


def names(first, last, prefix="u"):
    """A query of the names with those numbers, as column `name`."""
    return f"SELECT '{prefix}' || i AS name FROM generate_series({first}, {last}) i"


def sign_up(db, first, last, table="users"):
    db.run(f"INSERT INTO {table} (username) {names(first, last)}")


def taken(db, last, ours="username_exists(name)", plain="SELECT FROM users WHERE username = name"):
    """Asserts that `ours` agrees with EXISTS for names 1 to `last`, and returns how many exist."""
    wrong, found = db.row(f"""
        SELECT array_agg(name) FILTER (WHERE ours IS DISTINCT FROM plain), count(*) FILTER (WHERE plain)
        FROM (SELECT name, {ours} AS ours, EXISTS ({plain}) AS plain FROM ({names(1, last)}) n OFFSET 0) answers
    """)
    assert wrong is None, f"{len(wrong)} wrong answers, such as for {wrong[:5]}"
    return found


def table_share(db, ours="username_exists(name)", probes=200):
    """Scans of any table or index for each look-up of a free name: near 0 with a filter, at least 1 without."""
    scans = "SELECT sum(pg_stat_get_xact_numscans(oid)) FROM pg_class WHERE oid >= 16384"
    with db.connection.transaction():
        before = db.value(scans)
        assert db.value(f"SELECT bool_or({ours}) FROM ({names(1, probes, 'free')}) n") is False
        return float(db.value(scans) - before) / probes


def assert_filter_answers(db, ours="username_exists(name)"):
    # An automatic ANALYZE that overlaps a build holds back trust for a moment.
    wait_until(lambda: table_share(db, ours) < 0.2, seconds=10)


def assert_table_answers(db, ours="username_exists(name)"):
    assert table_share(db, ours) >= 1


def info(db, index="users_taken"):
    return db.value("SELECT to_jsonb(i) FROM bloom_filter_info(%s) i", [index])


def damage(db, index="users_taken"):
    return db.rows("SELECT block, slot, failure FROM bloom_filter_verify(%s)", [index])


@contextlib.contextmanager
def in_background(*steps):
    """Repeats each step in a thread of its own until the block ends or the step returns False."""
    stop, errors = threading.Event(), []

    def repeat(step):
        try:
            while step() is not False and not stop.is_set():
                pass
        except BaseException as error:
            errors.append(error)

    threads = [threading.Thread(target=repeat, args=[step]) for step in steps]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        stop.set()
        for thread in threads:
            thread.join()
    if errors:
        raise errors[0]


def once(db, sql):
    """A step for `in_background` that runs one statement."""
    return lambda: bool(db.run(sql))


def wait_for_lock(db, waiter):
    pid = waiter.connection.info.backend_pid
    wait_until(lambda: db.value("SELECT pg_blocking_pids(%s) <> '{}'", [pid]))
