\echo Use "CREATE EXTENSION pg_sketch" to load this file. \quit

CREATE SCHEMA sketch;
COMMENT ON SCHEMA sketch IS 'pg_sketch: rollups, and the calls that check and mend sketches';
GRANT USAGE ON SCHEMA sketch TO PUBLIC;
