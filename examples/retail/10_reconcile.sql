CREATE TABLE daily AS
SELECT "InvoiceDate"::date AS day, "Country" AS country, count(*) AS lines,
       hll_add_agg("CustomerID") AS customers, hll_add_agg("InvoiceNo") AS invoices
FROM retail_lines GROUP BY 1, 2;

\echo 'The whole period, merged from the sketches of each day and country:'
SELECT count(*) AS groups, sum(lines) AS lines,
       (SELECT count(DISTINCT "CustomerID") FROM retail_lines) AS customers, hll_estimate_agg(customers) AS estimate,
       (SELECT count(DISTINCT "InvoiceNo") FROM retail_lines) AS invoices, hll_estimate_agg(invoices) AS estimate
FROM daily;

\echo 'A range that cuts through days takes its two ragged ends from the lines:'
WITH ends AS (
    SELECT hll_add_agg("CustomerID") AS customers, hll_add_agg("InvoiceNo") AS invoices FROM retail_lines
    WHERE "InvoiceDate" >= '2011-09-14 10:17' AND "InvoiceDate" < '2011-09-15'
       OR "InvoiceDate" >= '2011-10-21' AND "InvoiceDate" < '2011-10-21 10:17'
), parts AS (
    SELECT * FROM ends UNION ALL SELECT customers, invoices FROM daily WHERE day >= '2011-09-15' AND day < '2011-10-21'
)
SELECT count(DISTINCT "CustomerID") AS customers_in_37_days, (SELECT hll_estimate_agg(customers) FROM parts) AS estimate,
       count(DISTINCT "InvoiceNo") AS invoices, (SELECT hll_estimate_agg(invoices) FROM parts) AS estimate
FROM retail_lines WHERE "InvoiceDate" >= '2011-09-14 10:17' AND "InvoiceDate" < '2011-10-21 10:17';

-- A group that only one side has shows as a NULL on the other.
CREATE VIEW reconciliation AS
WITH sketched AS (
    SELECT grain, key, hll_merge_agg(customers) AS customers, hll_merge_agg(invoices) AS invoices
    FROM daily,
         LATERAL (VALUES ('day', day::text), ('month', to_char(day, 'YYYY-MM')), ('country', country)) AS keys (grain, key)
    GROUP BY grain, key
), counted AS (
    SELECT grain, key, count(DISTINCT "CustomerID") AS customers, count(DISTINCT "InvoiceNo") AS invoices
    FROM retail_lines,
         LATERAL (VALUES ('day', "InvoiceDate"::date::text), ('month', to_char("InvoiceDate", 'YYYY-MM')),
                         ('country', "Country")) AS keys (grain, key)
    GROUP BY grain, key
)
SELECT grain, key, measure, compared.*
FROM sketched FULL JOIN counted USING (grain, key),
     LATERAL (VALUES ('customers', sketched.customers, counted.customers),
                     ('invoices', sketched.invoices, counted.invoices)) AS measures (measure, sketch, exact),
     hll_compare(sketch, measures.exact) AS compared;

\echo 'Estimates against COUNT(DISTINCT), group by group:'
SELECT grain, measure, count(*) AS groups, count(*) FILTER (WHERE estimate = exact) AS exactly_right,
       count(*) FILTER (WHERE within_bounds) AS within_bounds,
       to_char(100 * max(abs(relative_error)), '990.00%') AS worst_error
FROM reconciliation GROUP BY grain, measure ORDER BY grain, measure;
