-- A summary by product, joined to a product table when it is read. No category is stored in the summary,
-- so none can go stale.
CREATE VIEW sold AS
SELECT "InvoiceDate" AT TIME ZONE 'Europe/London' AS at, "StockCode" AS stock_code, "Description" AS description,
       "CustomerID" AS buyer, "Quantity" * "UnitPrice" AS revenue
FROM retail_lines WHERE "InvoiceNo" NOT LIKE 'C%';

-- The data has no categories, so these come from a word in the description.
CREATE TABLE products AS
SELECT stock_code,
       coalesce(lower(substring(max(description) FROM 'CHRISTMAS|BAG|CANDLE|CAKE|MUG')), 'other') AS category
FROM sold GROUP BY stock_code;

SELECT sketch.create_rollup(
    name => 'by_product', source => 'retail_lines', time_column => 'InvoiceDate', time_zone => 'Europe/London',
    dimensions => '{Country,StockCode}', distinct_columns => '{CustomerID}', sum_columns => '{revenue}',
    expressions => jsonb_build_object('revenue', '"Quantity" * "UnitPrice"'), predicate => $$"InvoiceNo" NOT LIKE 'C%'$$,
    levels => '{1 month}') \gset
CALL sketch.refresh('by_product');

-- A ratio is taken after merging: it is the sum over the merged count, never a mean of ratios.
CREATE VIEW categories AS
SELECT category, buyers, exact_buyers,
       round(revenue / nullif(buyers, 0), 2) AS revenue_a_buyer,
       round(exact_revenue / nullif(exact_buyers, 0), 2) AS exact_revenue_a_buyer
FROM (SELECT category, hll_estimate_agg("CustomerID") AS buyers, sum(revenue) AS revenue
      FROM by_product_1_month_sketches JOIN products ON stock_code = "StockCode" GROUP BY category) AS sketched
FULL JOIN (SELECT category, count(DISTINCT buyer) AS exact_buyers, sum(revenue) AS exact_revenue
           FROM sold JOIN products USING (stock_code) GROUP BY category) AS counted USING (category);

\echo 'Buyers and revenue for each buyer, by category:'
SELECT * FROM categories ORDER BY category;

\echo 'One product moves to a category of its own, and it shows at once:'
UPDATE products SET category = 'lanterns' WHERE stock_code = '71053';
SELECT category AS moved_to, buyers, exact_buyers FROM categories WHERE category = 'lanterns';
