"""An update takes what an earlier release's rollups depend on as it finds it."""

from rollup_support import ready, status, total_events

FOLD = "CREATE OR REPLACE FUNCTION fold(n bigint) RETURNS bigint IMMUTABLE LANGUAGE sql RETURN n % {}"


def test_functions_are_watched_from_the_update_on(old):
    old.run(FOLD.format(50))
    ready(old, distinct_columns="{who}", expressions={"who": "fold(user_id)"}, time_zone="Europe/Berlin")
    old.run("SELECT sketch.expire('visits', '2024-03-20')")
    old.cluster.installation.install()
    restored, db = old.cluster.dump_and_restore(old), old.connect()
    db.run("ALTER EXTENSION pg_sketch UPDATE")
    # The first still has the old library.
    for changer, reader in [(old, db), (restored, restored)]:
        changer.run(FOLD.format(50))
        assert (status(reader, "pending_buckets"), total_events(reader)) == (0, 2000)
        changer.run(FOLD.format(7))
        reader.fails("55000", "SELECT * FROM visits_between()", says="function public.fold(bigint) changed")
