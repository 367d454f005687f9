CREATE OR REPLACE FUNCTION sketch.rotate_key(rollup text, new_key text DEFAULT NULL, drop_expired boolean DEFAULT false)
  RETURNS TABLE (level text, outcome text, starts timestamptz, ends timestamptz, buckets bigint)
    LANGUAGE sketch_definer AS $$
DECLARE
  r sketch_internal.rollup := sketch_internal.lock_rollup(rollup);
  boundary timestamptz := '-infinity';
  dropped tstzmultirange;
  l sketch_internal.level;
BEGIN
  PERFORM sketch_internal.use_maintenance_memory();
  r := sketch_internal.catch_up(r);
  -- A bucket has one key. So that the coarsest level loses nothing, the new key starts with one of its buckets.
  IF drop_expired IS NOT TRUE AND EXISTS (
    SELECT FROM sketch_internal.bucket b WHERE b.rollup_id = r.id AND b.starts < r.horizon AND b.events > 0) THEN
    SELECT sketch_internal.bucket_ceiling(r.horizon, width, r.time_zone) INTO boundary
    FROM sketch_internal.level WHERE rollup_id = r.id ORDER BY number DESC LIMIT 1;
    RAISE WARNING 'the buckets of rollup "%" before % keep their old key, because raw rows have expired', r.name,
      boundary
      USING HINT = 'No count can span that time. To drop those buckets, rotate with drop_expired => true.';
  END IF;
  PERFORM sketch_internal.set_key(r, boundary, new_key);
  PERFORM sketch_internal.require_keyable(r), sketch_internal.publish_definition(r.id);

  FOR l IN SELECT * FROM sketch_internal.level WHERE rollup_id = r.id ORDER BY number LOOP
    dropped := CASE WHEN drop_expired
      THEN sketch_internal.buckets_around(sketch_internal.expired(r), l.width, r.time_zone)
                    ELSE sketch_internal.span(sketch.bucket_start(boundary, l.width, r.time_zone),
                                              sketch_internal.bucket_ceiling(boundary, l.width, r.time_zone)) END;
    RETURN QUERY
    SELECT l.name, CASE WHEN b.starts <@ dropped THEN 'dropped' WHEN b.starts < boundary THEN 'old key'
      ELSE 'rebuilt' END,
           min(b.starts), max(b.ends), count(*)
    FROM sketch_internal.bucket b WHERE (b.rollup_id, b.level) = (r.id, l.number) AND b.events > 0 GROUP BY 2
    ORDER BY 3;
    PERFORM sketch_internal.keep_only(r, l, l.kept - dropped);
  END LOOP;
  -- In batches, a coarse bucket would meet finer ones under both keys.
  PERFORM sketch_internal.rebuild_buckets(r, sketch_internal.span(boundary, 'infinity'));
END $$;
COMMENT ON FUNCTION sketch.rotate_key IS
  'gives a rollup a new key, rebuilds what the source still covers, and says what became of each level';
