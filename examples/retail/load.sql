-- Fills retail_lines from the file's cells, matching columns by the names in its first row.
CREATE FUNCTION pg_temp.refuse(problem text) RETURNS integer LANGUAGE plpgsql AS $$
BEGIN
    RAISE '%', problem USING ERRCODE = 'bad_copy_file_format',
        HINT = 'The file needs one header row, then one row for each order line, with dates as in 2011-02-01 10:00.';
END
$$;

CREATE TEMP VIEW file_rows AS
SELECT number, ARRAY[btrim(a, junk), btrim(b, junk), btrim(c, junk), btrim(d, junk),
                     btrim(e, junk), btrim(f, junk), btrim(g, junk), btrim(h, junk)] AS cells
FROM file_cells, (VALUES (U&' \FEFF')) AS around (junk);

CREATE TEMP TABLE places AS
SELECT array_agg(coalesce(array_position(lower(cells::text)::text[], lower(attname) COLLATE "default"),
                          pg_temp.refuse(format('the first row has no column %s', attname))) ORDER BY attnum) AS place
FROM pg_attribute LEFT JOIN file_rows ON number = 1 WHERE attrelid = 'retail_lines'::regclass AND attnum > 0;

INSERT INTO retail_lines
SELECT nullif(cells[place[1]], ''), nullif(cells[place[2]], ''), nullif(cells[place[3]], ''),
       nullif(cells[place[4]], '')::integer,
       -- 01/02/11 could be any of three days.
       CASE WHEN cells[place[5]] ~ '^\d{4}\D' THEN cells[place[5]]
            ELSE pg_temp.refuse(format('row %s has the date "%s"', number, cells[place[5]]))::text END::timestamp,
       nullif(cells[place[6]], '')::numeric, nullif(cells[place[7]], '')::numeric, nullif(cells[place[8]], '')
FROM (SELECT * FROM file_rows WHERE number > 1 OFFSET 0) AS lines, places;

CREATE INDEX ON retail_lines ("InvoiceDate");
ANALYZE retail_lines;
