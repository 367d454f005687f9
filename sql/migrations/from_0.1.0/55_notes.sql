CREATE TYPE sketch_internal.share AS (filter jsonb, times tstzmultirange);
COMMENT ON TYPE sketch_internal.share IS 'the rows that some tenants have in a set of times';

DROP FUNCTION sketch_internal.replace_sql, sketch_internal.collapse_overflows, sketch_internal.store_buckets,
  sketch_internal.rebuild_level, sketch_internal.rebuild_buckets, sketch_internal.batch_end;
