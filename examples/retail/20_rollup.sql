\echo 'A rollup of the sales, without cancellations:'
SELECT sketch.create_rollup(
    name => 'sales', source => 'retail_lines', time_column => 'InvoiceDate', time_zone => 'Europe/London',
    dimensions => '{Country}', distinct_columns => '{CustomerID,InvoiceNo}', sum_columns => '{revenue}',
    expressions => jsonb_build_object('revenue', '"Quantity" * "UnitPrice"'), predicate => $$"InvoiceNo" NOT LIKE 'C%'$$,
    levels => '{1 hour,1 day,1 week,1 month}') \gset
CALL sketch.refresh('sales');

\echo 'The 37 days from 10:17 on 3 October 2011, across a change of the clocks, beside exact SQL:'
SELECT buyers, exact_buyers, revenue, exact_revenue
FROM (SELECT hll_estimate_agg("CustomerID") AS buyers, sum(revenue) AS revenue
      FROM sales_between('2011-10-03 10:17 Europe/London', '2011-11-09 10:17 Europe/London')) AS rollup,
     (SELECT count(DISTINCT "CustomerID") AS exact_buyers, sum("Quantity" * "UnitPrice") AS exact_revenue
      FROM retail_lines
      WHERE "InvoiceNo" NOT LIKE 'C%'
        AND "InvoiceDate" >= '2011-10-03 10:17' AND "InvoiceDate" < '2011-11-09 10:17') AS exact;
