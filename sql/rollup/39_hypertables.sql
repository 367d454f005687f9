-- TimescaleDB makes, compresses and drops the chunks of a hypertable behind the back of triggers.

CREATE OR REPLACE FUNCTION sketch_internal.hypertable_among(relations regclass[])
  RETURNS regclass STABLE LANGUAGE plpgsql AS $$
DECLARE
  catalog regclass := to_regclass('_timescaledb_catalog.hypertable');
BEGIN
  IF catalog IS NULL THEN
    RETURN NULL;
  END IF;
  -- Any role that can make a schema can make a relation of that name, so it is read with its owner's rights.
  RETURN (
    SELECT min(c.oid) FROM sketch_internal.query_as(sketch_internal.owner_of(catalog),
      'SELECT schema_name::name, table_name::name FROM _timescaledb_catalog.hypertable') h(nspname name, relname name)
    JOIN pg_namespace n USING (nspname) JOIN pg_class c ON (c.relnamespace, c.relname) = (n.oid, h.relname)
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
      HINT = 'Use a partitioned table, or a continuous aggregate of hll_add_agg. sketch.drop_rollup drops a rollup.';
  END IF;
END $$;
COMMENT ON FUNCTION sketch_internal.require_no_hypertable IS 'refuses a hypertable and its chunks';
