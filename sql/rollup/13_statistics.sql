-- Members of pg_read_all_data read pg_statistic whatever row security says, and any role sees estimates in EXPLAIN.

CREATE OR REPLACE FUNCTION sketch_internal.hide_statistics(relation regclass) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  -- What plans need: where a row belongs, and never what it says.
  places constant name[] := '{id, rollup_id, of_rollup, level, measure, starts, ends, bucket, checked_at, wide,
                              overflow, overflows, is_mismatch, has_left}';
  -- The logs have the source's own column names.
  has_users_columns boolean := relation::text ~ '_(late|changed)$';
  hidden smallint[];
  changes text;
BEGIN
  SELECT array_agg(attnum), string_agg(format('ALTER %I SET STATISTICS 0', attname), ', ')
                              FILTER (WHERE attstattarget IS DISTINCT FROM 0)
  INTO hidden, changes FROM pg_attribute
  WHERE attrelid = relation AND attnum > 0 AND NOT attisdropped AND (has_users_columns OR attname <> ALL (places));
  IF changes IS NOT NULL THEN
    EXECUTE format('ALTER TABLE %s %s', relation, changes);
    -- ANALYZE would leave what it has gathered before.
    DELETE FROM pg_statistic WHERE starelid = relation AND staattnum = ANY (hidden);
  END IF;
END $$;
COMMENT ON FUNCTION sketch_internal.hide_statistics IS 'keeps the values in one of our tables out of pg_statistic';
