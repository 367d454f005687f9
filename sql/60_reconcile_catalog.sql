
CREATE TABLE sketch_internal.bucket_check (
  rollup_id   integer,
  level       integer,
  starts      timestamptz,
  checked_at  timestamptz NOT NULL,
  is_mismatch boolean NOT NULL,
  PRIMARY KEY (rollup_id, level, starts)
);
COMMENT ON TABLE sketch_internal.bucket_check IS 'the last check of each bucket; a mismatch stays open until a later check passes';
SELECT pg_catalog.pg_extension_config_dump('sketch_internal.bucket_check', '');

CREATE FUNCTION sketch_internal.open_mismatches(r sketch_internal.rollup)
  RETURNS TABLE (level integer, starts timestamptz, ends timestamptz, found_at timestamptz) STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN QUERY
  SELECT c.level, c.starts, sketch.bucket_end(c.starts, l.width, r.time_zone), c.checked_at
  FROM sketch_internal.bucket_check c JOIN sketch_internal.level l ON (l.rollup_id, l.number) = (c.rollup_id, c.level)
  WHERE c.rollup_id = r.id AND c.is_mismatch AND c.starts <@ l.kept ORDER BY c.level, c.starts;
END $$;
COMMENT ON FUNCTION sketch_internal.open_mismatches IS 'the kept buckets that failed their last check, finest first';

CREATE FUNCTION sketch_internal.mend_mismatch(r sketch_internal.rollup, level integer, starts timestamptz) RETURNS boolean
  LANGUAGE plpgsql AS $$
DECLARE
  ranges tstzmultirange := sketch_internal.span(starts, sketch.bucket_end(starts, (sketch_internal.level_of(r, level)).width, r.time_zone));
BEGIN
  IF ranges && sketch_internal.expired(r) THEN
    RETURN false;
  END IF;
  PERFORM sketch_internal.rebuild_buckets(r, ranges);
  DELETE FROM sketch_internal.bucket_check c WHERE (c.rollup_id, c.level, c.starts) = (r.id, mend_mismatch.level, mend_mismatch.starts);
  RETURN true;
END $$;
COMMENT ON FUNCTION sketch_internal.mend_mismatch IS 'rebuilds a bucket that failed its check, and says whether it is now right';
