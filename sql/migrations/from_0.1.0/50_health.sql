CREATE TABLE sketch_internal.expiry (
  rollup_id     integer PRIMARY KEY,
  purged_before timestamptz NOT NULL
);
COMMENT ON TABLE sketch_internal.expiry IS
  'the time before which raw rows may be gone, which a rollup rounds up to its horizon; without a row, that horizon';

CREATE TABLE sketch_internal.refresh_failure (
  rollup_id  integer PRIMARY KEY,
  error_code text NOT NULL,
  message    text NOT NULL
);
-- A message can quote a row.
ALTER TABLE sketch_internal.refresh_failure ALTER message SET STATISTICS 0;
COMMENT ON TABLE sketch_internal.refresh_failure IS 'the error of each rollup whose last refresh failed';

-- Users' views hold this one, so it lets go of its function and stays.
DO $$
BEGIN
  EXECUTE (
    SELECT 'CREATE OR REPLACE VIEW sketch.rollups AS SELECT '
           || string_agg(format('NULL::%s AS %I', atttypid::regtype, attname), ', ' ORDER BY attnum)
    FROM pg_attribute WHERE attrelid = 'sketch.rollups'::regclass);
END $$;
DROP FUNCTION sketch_internal.rollup_status, sketch_internal.pending_buckets;
