-- TimescaleDB makes, compresses and drops the chunks of a hypertable behind the back of triggers.

CREATE OR REPLACE FUNCTION sketch_internal.has_timescaledb() RETURNS boolean STABLE LANGUAGE plpgsql AS $$
DECLARE
  catalog regclass := to_regclass('_timescaledb_catalog.hypertable');
BEGIN
  -- Any role that can make a schema can make a relation of that name.
  RETURN catalog IS NOT NULL AND (SELECT rolsuper FROM pg_roles WHERE oid = sketch_internal.owner_of(catalog));
END $$;
COMMENT ON FUNCTION sketch_internal.has_timescaledb IS 'whether this database has the catalog of TimescaleDB';

CREATE OR REPLACE FUNCTION sketch_internal.hypertable_among(relations regclass[])
  RETURNS regclass STABLE LANGUAGE plpgsql AS $$
BEGIN
  IF NOT sketch_internal.has_timescaledb() THEN
    RETURN NULL;
  END IF;
  RETURN (
    SELECT min(c.oid) FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
    JOIN _timescaledb_catalog.hypertable h ON (h.schema_name, h.table_name) = (n.nspname, c.relname)
    WHERE c.oid = ANY (relations::oid[] || ARRAY(SELECT inhparent FROM pg_inherits WHERE inhrelid = ANY (relations))));
END $$;
COMMENT ON FUNCTION sketch_internal.hypertable_among IS
  'a hypertable that is one of some tables or their parent, or NULL';

CREATE OR REPLACE FUNCTION sketch_internal.require_no_hypertable(relations regclass[])
  RETURNS void STABLE LANGUAGE plpgsql AS $$
DECLARE
  culprit regclass := sketch_internal.hypertable_among(relations);
BEGIN
  IF culprit IS NOT NULL THEN
    RAISE feature_not_supported USING
      MESSAGE = format('TimescaleDB hypertable %s cannot be the source of a rollup, and nor can its chunks', culprit),
      DETAIL = 'Chunks are made, compressed and dropped with no trigger fired.',
      HINT = 'Use a partitioned table. If the hypertable has a rollup, drop that with sketch.drop_rollup.';
  END IF;
END $$;
COMMENT ON FUNCTION sketch_internal.require_no_hypertable IS 'refuses a hypertable and its chunks';

CREATE OR REPLACE FUNCTION sketch_internal.hypertable_bar(r sketch_internal.rollup) RETURNS name IMMUTABLE LANGUAGE sql
  RETURN ('pg_sketch_' || (r).id::text || '_rollup_forbids_hypertable')::name;
COMMENT ON FUNCTION sketch_internal.hypertable_bar IS 'the name of the constraint that bar_hypertable adds';

-- create_hypertable fires no event trigger, but refuses a table with a NO INHERIT constraint. This one is always true,
-- and names a type only to go with the extension.
CREATE OR REPLACE FUNCTION sketch_internal.bar_hypertable(r sketch_internal.rollup) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
  IF sketch_internal.has_timescaledb() AND (SELECT relkind FROM pg_class WHERE oid = r.source) = 'r' THEN
    EXECUTE format('ALTER TABLE %s ADD CONSTRAINT %I CHECK (NULL::%s.hll IS NULL) NO INHERIT NOT VALID',
                   r.source, sketch_internal.hypertable_bar(r), '@extschema@');
  END IF;
END $$;
COMMENT ON FUNCTION sketch_internal.bar_hypertable IS
  'where TimescaleDB is installed, keeps the source of a rollup from becoming a hypertable';
