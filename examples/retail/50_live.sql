-- A shop's last five weeks, as a live screen would show them: ten-second buckets, with the words of what is selling.
SELECT sketch.create_rollup(
    name => 'live', source => 'retail_lines', time_column => 'InvoiceDate', time_zone => 'Europe/London',
    distinct_columns => '{CustomerID}', keyword_columns => '{Description}', text_search_config => 'english',
    predicate => $$"InvoiceNo" NOT LIKE 'C%' AND "InvoiceDate" >= '2011-11-05'$$,
    levels => '{10 seconds,1 hour,1 day}', retention => '{"10 seconds": "2 days"}') \gset
CALL sketch.refresh('live');

\echo 'The top keywords of each week:'
WITH weeks AS (
    SELECT starts, starts + interval '1 week' AS ends
    FROM generate_series(timestamptz '2011-11-21', '2011-12-05', '1 week') AS starts
), counted AS MATERIALIZED (
    SELECT starts, word AS value, count(*) AS exact
    FROM weeks JOIN sold ON at >= starts AND at < ends,
         unnest(tsvector_to_array(to_tsvector('english', description))) AS word
    GROUP BY starts, word
)
SELECT starts::date AS week_of, value AS keyword, lower, upper, exact
FROM weeks CROSS JOIN sketch.top_keywords('live', 'Description', starts, ends, n => 3) LEFT JOIN counted USING (starts, value)
ORDER BY 1, lower DESC;

\echo 'The latest ten-second buckets:'
SELECT bucket AS live_at, events AS lines, exact_lines, "distinct_CustomerID" AS buyers, exact_buyers
FROM (SELECT * FROM live_10_seconds ORDER BY bucket DESC LIMIT 3) AS latest,
     LATERAL (SELECT count(*) AS exact_lines, count(DISTINCT buyer) AS exact_buyers
              FROM sold WHERE at >= bucket AND at < bucket + interval '10 seconds') AS counted
ORDER BY bucket;
