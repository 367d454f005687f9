"""Grants, statistics and sums, as both a new database and one from an earlier release must have them."""

import json

from checks_support import name_of

TENANTS = """
    CREATE TYPE tenant AS ENUM ('acme', 'beta');
    CREATE TABLE e AS
    SELECT date '2024-01-01' AS at, tenant::tenant, ARRAY[tenant::tenant] AS family, cohort::date,
           started::timestamptz, u
    FROM (VALUES ('acme', '2024-02-01', '2024-01-01 00:00+00', 3), ('beta', '2024-01-02', '2024-01-01 05:00+00', 50))
      v(tenant, cohort, started, users), generate_series(1, users) u;
    SELECT sketch.create_rollup('v', 'e', 'at', '{u}', '{tenant,family,cohort,started}'), sketch.close('v', now())
"""
SWAP_LABELS = """
    ALTER TYPE tenant RENAME VALUE 'acme' TO 'old'; ALTER TYPE tenant RENAME VALUE 'beta' TO 'acme'
"""
SUMMANDS = """
    CREATE DOMAIN weight AS real;
    CREATE TABLE s (at timestamptz, u int, r real, d float8, m money, w weight, n numeric, i int);
    CREATE FUNCTION half(real) RETURNS real IMMUTABLE LANGUAGE sql RETURN $1 / real '2';
    INSERT INTO s VALUES ('2024-01-01', 1, 1234567, 0.1234567890123456, -92233720368547.75, 7654321, 1.5, 1),
                         ('2024-01-02', 1, 12345.67, 1234567890123456, 0.01, 0.1, 2, 2),
                         ('2024-01-03', 1, 'NaN', '-Infinity', NULL, 1e-30, NULL, NULL);
    SELECT sketch.create_rollup('sums', 's', 'at', '{u}', levels => '{1 day}',
        sum_columns => '{r,n,d,m,w,i,halved,chosen,own}', expressions => '{"halved": "half(r)",
        "chosen": "CASE WHEN i > 0 THEN r END -- why", "own": "r::numeric"}'), sketch.close('sums', '2024-02-01');
    ALTER TABLE s RENAME r TO renamed
"""
SUMS = "SELECT bucket, r, n, d, m, w, i, halved, chosen, own FROM sums_1_day"
EXACT_SUMS = """
    SELECT at, renamed::text::numeric, n, d::text::numeric, m::numeric, w::text::numeric, i,
           half(renamed)::text::numeric, CASE WHEN i > 0 THEN renamed::text::numeric END, renamed::numeric FROM s
"""
SECRETS = """
    CREATE TABLE e (at timestamptz, tenant text, level text, u int, amount int);
    INSERT INTO e SELECT timestamptz '2024-01-01' + n * interval '1 day', 'secret' || n % 2, 'secret', n, 424242
    FROM generate_series(1, 9) n;
    SELECT sketch.create_rollup(name, 'e', 'at', '{u}', '{tenant}', '{amount}', topk_columns => '{level}')
    FROM unnest('{a,b}'::text[]) name;
    SELECT sketch.rotate_key(name, 'secret secret secret'),
           sketch.grant_reader(name, 'pg_monitor', '{"tenant": "secret1"}')
    FROM unnest('{a,b}'::text[]) name;
    SELECT sketch.close('a', '2024-02-01'), sketch.reconcile('a', NULL);
    SELECT sketch.certify('a', 'u', '2024-01-01', '2024-02-01', '{tenant}');
    SELECT sketch.erase('a', 'u', -n, reference => 'secret') FROM generate_series(1, 2) n;
    SELECT sketch.expire('a', '2024-01-05');
    INSERT INTO e SELECT * FROM e WHERE at < '2024-01-05';
    ANALYZE
"""


def grant(db, reader, filter):
    db.run("SELECT sketch.grant_reader('v', %s, %s)", [name_of(reader), json.dumps(filter)])


def users_seen(reader):
    (seen,) = {
        reader.value("SELECT coalesce(sum(distinct_u), 0) FROM v_1_day"),
        reader.value("SELECT sketch.count_distinct('v', 'u')"),
        reader.value("SELECT estimate FROM sketch.series('v', 'u', '2024-01-01 00:00+00', '2024-01-02 00:00+00')"),
    }
    return seen


def telling_statistics(db):
    return db.column(f"""
        SELECT DISTINCT tablename FROM pg_stats s
        WHERE schemaname ~ '^sketch' AND s::text ~ 'secret|424242|{b"secret".hex()}'
    """)
