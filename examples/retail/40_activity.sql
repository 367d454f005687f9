SET timezone = 'Europe/London';

\echo 'Daily, weekly and monthly active buyers:'
SELECT bucket::date AS active_on, days, estimate,
       (SELECT count(DISTINCT "CustomerID") FROM retail_lines
        WHERE "InvoiceNo" NOT LIKE 'C%' AND "InvoiceDate" >= bucket::date + 1 - days AND "InvoiceDate" < bucket::date + 1) AS exact
FROM unnest('{1,7,30}'::integer[]) AS days,
     sketch.series('sales', 'CustomerID', '2011-11-28', '2011-12-01', step => '1 day', lookback => days * interval '1 day')
ORDER BY 1, 2;

\echo 'Buyers who came back from the month before:'
WITH months AS (
    SELECT bucket, hll_merge_agg("CustomerID") AS buyers FROM sales_1_month_sketches GROUP BY bucket
), visits AS (
    SELECT DISTINCT date_trunc('month', at) AS bucket, buyer FROM sold
)
SELECT to_char(later.bucket, 'YYYY-MM') AS retained_in, common AS estimate, common_lower, common_upper, exact,
       to_char(100.0 * common / nullif(common + only_a, 0), '990.0%') AS retention,
       to_char(100.0 * exact / nullif(exact_before, 0), '990.0%') AS exact_retention
FROM months AS earlier JOIN months AS later ON later.bucket = earlier.bucket + interval '1 month',
     hll_overlap(earlier.buyers, later.buyers),
     LATERAL (SELECT count(a.buyer) AS exact_before, count(b.buyer) AS exact
              FROM visits AS a LEFT JOIN visits AS b ON b.buyer = a.buyer AND b.bucket = later.bucket
              WHERE a.bucket = earlier.bucket) AS counted
ORDER BY 1;
