CREATE SCHEMA sketch;
COMMENT ON SCHEMA sketch IS 'pg_sketch: rollups, and the calls that check and mend sketches';
GRANT USAGE ON SCHEMA sketch TO PUBLIC;

CREATE SCHEMA sketch_internal;
COMMENT ON SCHEMA sketch_internal IS 'pg_sketch: the catalog of rollups and the code behind schema sketch';

CREATE SCHEMA sketch_store;
COMMENT ON SCHEMA sketch_store IS
  'pg_sketch: the tables of each rollup, and the helpers that any role must be able to name';
GRANT USAGE ON SCHEMA sketch_store TO PUBLIC;
