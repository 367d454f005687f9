"""A rollup with enough tenants for totals, and exact SQL for what they must be."""

from rollup_support import assert_same, create_events, create_rollup, refresh

TOTALS = "sketch_store.rollup_1_totals"
UNITS = ("hour", "day")


def crowd(db, starts="2024-03-01 00:00+00", hours=72, tenants=20):
    """Each hour has every tenant in three regions, one of them NULL."""
    db.run(f"""
        INSERT INTO events (at, tenant, region, user_id, amount)
        SELECT timestamptz '{starts}' + hour * interval '1 hour' + tenant * interval '1 second', nullif(tenant, 3),
               region, (hour * 31 + tenant * 7) % 401, tenant * 1.25
        FROM generate_series(0, {hours} - 1) hour, generate_series(1, {tenants}) tenant,
             unnest('{{eu,us,NULL}}'::text[]) region
    """)


def crowded(db, **options):
    create_events(db)
    crowd(db)
    create_rollup(db, **{"levels": "{1 hour,1 day}", **options})
    refresh(db)
    return db


def check_totals(db, truth="events", zone="UTC", only="true"):
    """Every kept bucket that meets `only` has totals by region, and no other has any."""
    for level, unit in enumerate(UNITS, 1):
        assert_same(
            db,
            f"SELECT bucket, d1, d2, overflow, m1, m2, m0 FROM {TOTALS} WHERE level = {level}",
            f"""SELECT bucket, NULL::int, region, NULL::int, hll_add_agg(user_id, 14), sum(amount), count(*)
                FROM {truth}, date_trunc('{unit}', at, '{zone}') bucket, sketch_internal.level l
                WHERE (l.rollup_id, l.number) = (1, {level}) AND bucket <@ l.kept AND {only} GROUP BY 1, 3""",
        )


def check_against_levels(db):
    """For keyed or moved buckets, which plain SQL on the source cannot give."""
    for level in (1, 2):
        assert_same(
            db,
            f"SELECT bucket, d2, m1, m2, m0 FROM {TOTALS} WHERE level = {level}",
            f"""SELECT bucket, d2, hll_merge_agg(m1), sum(m2), sum(m0) FROM sketch_store.rollup_1_level_{level}
                GROUP BY 1, 2""",
        )
