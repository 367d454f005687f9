-- Moving the horizon, and dropping the buckets that have outlived their level.

CREATE OR REPLACE FUNCTION sketch_internal.await_writers(relation regclass) RETURNS void
  STRICT LANGUAGE c AS 'MODULE_PATHNAME', 'pg_sketch_await_writers';
COMMENT ON FUNCTION sketch_internal.await_writers IS
  'waits for the transactions that are writing a table now, holding up no new one';

CREATE OR REPLACE FUNCTION sketch_internal.seam(r sketch_internal.rollup, l sketch_internal.level)
  RETURNS tstzmultirange[] STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN sketch_internal.cover(
    r, sketch_internal.span(sketch.bucket_start(r.horizon, l.width, r.time_zone), r.horizon) * l.kept,
    sketch_internal.levels_dividing(r, l.width, l.number));
END $$;
COMMENT ON FUNCTION sketch_internal.seam IS
  'the finer buckets needed to rebuild the bucket of a level that straddles the horizon; NULL if they are not kept';

CREATE OR REPLACE FUNCTION sketch_internal.usable_horizon(r sketch_internal.rollup, before timestamptz)
  RETURNS timestamptz STABLE LANGUAGE plpgsql AS $$
DECLARE
  width interval;
BEGIN
  -- Rounding down would leave rows unprotected that the user is about to delete.
  r.horizon := greatest(
    r.horizon, sketch_internal.bucket_ceiling(before, (sketch_internal.level_of(r, 1)).width, r.time_zone));
  LOOP
    SELECT l.width INTO width FROM sketch_internal.level l
    WHERE l.rollup_id = r.id AND sketch_internal.seam(r, l) IS NULL ORDER BY l.number LIMIT 1;
    EXIT WHEN NOT FOUND;
    r.horizon := sketch.bucket_end(r.horizon, width, r.time_zone);
  END LOOP;
  RETURN r.horizon;
END $$;
COMMENT ON FUNCTION sketch_internal.usable_horizon IS
  'the first boundary, at or after a time, of the finest level that is kept there';

-- Writers read the fence without a snapshot, so they see a new horizon before it commits. Behind it they log both a
-- note and the row's values: the note serves if they commit before the move, the values if after.
CREATE OR REPLACE FUNCTION sketch_internal.move_horizon(
  r sketch_internal.rollup, before timestamptz, may_block_writers boolean
) RETURNS sketch_internal.rollup LANGUAGE plpgsql AS $$
DECLARE
  owner oid := sketch_internal.owner_of(r.source);
  target timestamptz := sketch_internal.usable_horizon(r, before);
  attempts integer := 0;
BEGIN
  IF target = r.horizon THEN
    RETURN r;
  END IF;
  PERFORM sketch_internal.execute_as(owner,
      format('UPDATE %s SET horizon = %L', sketch_internal.store(r, 'fence'), target));
  PERFORM sketch_internal.forget_notes();
  PERFORM sketch_internal.await_writers(sketch_internal.store(r, 'notes')::regclass);
  LOOP
    PERFORM sketch_internal.consume_notes(r, '-infinity', target);
    -- If one snapshot shows no note, the rows that it shows as logged are in the buckets, and no others are.
    EXIT WHEN (SELECT settled FROM sketch_internal.change_as(owner, format(
      'WITH counted AS (DELETE FROM %s WHERE at >= %L) '
      'SELECT NOT EXISTS (SELECT FROM %s WHERE starts < %4$L AND ends > %2$L)',
      sketch_internal.store(r, 'late_rows'), r.horizon, sketch_internal.store(r, 'notes'), target
    )) notes(settled boolean));
    attempts := attempts + 1;
    IF attempts = 5 AND may_block_writers THEN
      PERFORM sketch_internal.execute_as(owner, format('LOCK %s IN SHARE MODE', sketch_internal.store(r, 'notes')));
    ELSIF attempts = 5 THEN
      RAISE lock_not_available;
    END IF;
  END LOOP;
  PERFORM sketch_internal.require_same_meaning(r);
  UPDATE sketch_internal.rollup SET horizon = target, watermark = greatest(watermark, target)
  WHERE id = r.id RETURNING * INTO r;
  RETURN r;
END $$;
COMMENT ON FUNCTION sketch_internal.move_horizon IS
  'freezes the buckets before a time, losing no concurrent write and counting none twice';

CREATE OR REPLACE FUNCTION sketch_internal.follow_source_retention(r sketch_internal.rollup)
  RETURNS sketch_internal.rollup LANGUAGE plpgsql SET lock_timeout = '500ms' AS $$
BEGIN
  RETURN sketch_internal.move_horizon(r, sketch_internal.minus(clock_timestamp(), r.source_retention), false);
EXCEPTION WHEN lock_not_available THEN
  RAISE WARNING 'the horizon of rollup "%" stays where it is, because open transactions may still write behind it',
    r.name USING HINT = 'The next refresh tries again; sketch.expire waits for them.';
  RETURN r;
END $$;
COMMENT ON FUNCTION sketch_internal.follow_source_retention IS
  'moves the horizon after the clock, unless that means waiting long';

CREATE OR REPLACE FUNCTION sketch_internal.keep_only(
  r sketch_internal.rollup, l sketch_internal.level, ranges tstzmultirange
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  dropped tstzmultirange := l.kept - ranges;
BEGIN
  IF isempty(dropped) THEN
    RETURN;
  END IF;
  PERFORM sketch_internal.require_same_meaning(r);
  UPDATE sketch_internal.level SET kept = kept - dropped WHERE rollup_id = r.id AND number = l.number;
  DELETE FROM sketch_internal.bucket
  WHERE rollup_id = r.id AND level = l.number
    AND starts >= lower(dropped) AND starts < upper(dropped) AND starts <@ dropped;
  PERFORM sketch_internal.execute_as(sketch_internal.owner_of(r.source), format(
    'DELETE FROM %s WHERE %s', sketch_internal.level_table(r, l.number),
    sketch_internal.ranges_sql('bucket', dropped)));
END $$;
COMMENT ON FUNCTION sketch_internal.keep_only IS
  'drops the buckets of a level outside a set of times; reads then refuse rather than count less';

CREATE OR REPLACE FUNCTION sketch_internal.apply_retention(r sketch_internal.rollup) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  l sketch_internal.level;
BEGIN
  IF sketch_internal.changed_meaning(r) IS NOT NULL THEN
    RETURN;
  ELSIF r.source_retention IS NOT NULL THEN
    r := sketch_internal.follow_source_retention(r);
  END IF;
  FOR l IN
    SELECT * FROM sketch_internal.level WHERE rollup_id = r.id AND retention IS NOT NULL ORDER BY number DESC
  LOOP
    PERFORM sketch_internal.keep_only(r, l,
      sketch_internal.span(
        sketch.bucket_start(sketch_internal.minus(r.watermark, l.retention), l.width, r.time_zone), 'infinity')
      + (SELECT coalesce(range_agg((sketch_internal.seam(r, coarser))[l.number]), '{}')
         FROM sketch_internal.level coarser WHERE coarser.rollup_id = r.id AND coarser.number > l.number));
  END LOOP;
END $$;
COMMENT ON FUNCTION sketch_internal.apply_retention IS
  'moves the horizon by source_retention, and drops buckets that have outlived their level''s retention';

CREATE OR REPLACE FUNCTION sketch.expire(rollup text, before timestamptz)
  RETURNS timestamptz LANGUAGE sketch_definer AS $$
BEGIN
  before := sketch_internal.past_moment(before);
  RETURN nullif((sketch_internal.move_horizon(
    sketch_internal.catch_up(sketch_internal.lock_rollup(rollup)), before, true)).horizon, '-infinity');
END $$;
COMMENT ON FUNCTION sketch.expire IS
  'refreshes, then moves and returns the horizon, behind which raw rows may go and their counts stay';
