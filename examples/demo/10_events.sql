\pset footer off
\echo 'Generating 3,000,000 events: 14 days, 5 tenants, 3 regions.'

CREATE TABLE events AS
SELECT timestamptz '2026-01-01' + n * (interval '14 days' / 3000000) AS at,
       1 + user_id % 5 AS tenant,
       (ARRAY['eu', 'us', 'apac'])[1 + n % 3] AS region,
       'user_' || user_id AS user_id
FROM generate_series(0, 2999999) AS n,
     -- Some users come far more often than others.
     LATERAL (SELECT (1000000 * ((hashint4(n) & 2147483647) / 2147483648.0::float8) ^ 2)::integer AS user_id) AS users;
CREATE INDEX ON events (at);
VACUUM ANALYZE events;

-- Runs a query that gives one number, and times it.
CREATE FUNCTION timed(query text, OUT answer bigint, OUT ms numeric) LANGUAGE plpgsql AS $$
DECLARE
    started timestamptz := clock_timestamp();
BEGIN
    EXECUTE query INTO answer;
    ms := round(1000 * extract(epoch FROM clock_timestamp() - started), 1);
END
$$;
