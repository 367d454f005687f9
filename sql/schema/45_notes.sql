CREATE TYPE sketch_internal.share AS (filter jsonb, times tstzmultirange);
COMMENT ON TYPE sketch_internal.share IS 'the rows that some tenants have in a set of times';
