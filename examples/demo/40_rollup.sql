\echo
\echo 'A rollup keeps such sketches up to date by itself, and answers for any range.'
SET client_min_messages = warning;
SELECT sketch.create_rollup(name => 'visits', source => 'events', time_column => 'at',
                            dimensions => '{tenant,region}', distinct_columns => '{user_id}') \gset
CALL sketch.refresh('visits');
RESET client_min_messages;

SELECT exact.answer AS exact, rollup.answer AS from_rollup, exact.ms AS exact_ms, rollup.ms AS rollup_ms
FROM timed($$SELECT count(DISTINCT user_id) FROM events
             WHERE at >= '2026-01-02 10:17' AND at < '2026-01-13 10:17'$$) AS exact,
     timed($$SELECT sketch.count_distinct('visits', 'user_id', '2026-01-02 10:17', '2026-01-13 10:17')$$) AS rollup;
SELECT * FROM sketch.plan('visits', '2026-01-02 10:17', '2026-01-13 10:17');

\echo 'A late event for a new tenant shows before any refresh, and is listed as a correction.'
INSERT INTO events VALUES ('2026-01-05 09:30', 6, 'eu', 'latecomer');
SELECT sketch.count_distinct('visits', 'user_id', filter => '{"tenant": 6}') AS users_of_tenant_6,
       (SELECT bucket FROM sketch.corrections) AS corrected_bucket;
