\echo 'Storing a sketch of users for each hour, tenant and region.'

CREATE TABLE hourly AS
SELECT date_trunc('hour', at) AS at, tenant, region, hll_add_agg(user_id) AS users FROM events GROUP BY 1, 2, 3;

\echo
\echo 'Distinct users: COUNT(DISTINCT) over the events, beside a merge of the stored sketches.'
SELECT question, exact.answer AS exact, sketch.answer AS estimate,
       to_char(100.0 * (sketch.answer - exact.answer) / exact.answer, 'SG0.00%') AS error,
       exact.ms AS exact_ms, sketch.ms AS sketch_ms, size.answer AS sketch_bytes
FROM (VALUES
        ('everyone', 'true'),
        ('tenant 3', 'tenant = 3'),
        ('eu, first week', $$region = 'eu' AND at < '2026-01-08'$$),
        ('tenant 3, one hour', $$tenant = 3 AND at >= '2026-01-05 10:00' AND at < '2026-01-05 11:00'$$)
     ) AS questions (question, condition),
     timed('SELECT count(DISTINCT user_id) FROM events WHERE ' || condition) AS exact,
     timed('SELECT hll_estimate_agg(users) FROM hourly WHERE ' || condition) AS sketch,
     timed('SELECT (sketch_info(hll_merge_agg(users))).bytes FROM hourly WHERE ' || condition) AS size;
