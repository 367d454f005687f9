-- Dates must start with the year: 01/02/2011 could be either of two days, so it is refused.
SET datestyle = 'ISO, YMD';
\copy retail_lines FROM pstdin (FORMAT csv, HEADER match)
CREATE INDEX ON retail_lines ("InvoiceDate");
ANALYZE retail_lines;
