-- Keeping history that was counted under another meaning.

CREATE OR REPLACE FUNCTION sketch_internal.discard_late_sql(r sketch_internal.rollup, ranges tstzmultirange)
  RETURNS text STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN format(
    'discarded AS (DELETE FROM %s WHERE %s), unlisted AS (DELETE FROM %s WHERE ctid IN (SELECT ctid FROM %s))',
    sketch_internal.store(r, 'late_rows'), sketch_internal.times_in_sql(r, ranges),
    sketch_internal.store(r, 'changed'), sketch_internal.changes_sql(r, ranges));
END $$;
COMMENT ON FUNCTION sketch_internal.discard_late_sql IS
  'WITH queries that forget the pending late rows of some times, for a statement that reads those from the source';

CREATE OR REPLACE FUNCTION sketch_internal.read_source_once(r sketch_internal.rollup, statement text) RETURNS void
  LANGUAGE plpgsql SET enable_sort = off AS $$
DECLARE
  tables regclass[] := sketch_internal.descendants(ARRAY[r.source]);
BEGIN
  PERFORM sketch_internal.execute_as(sketch_internal.owner_of(r.source), statement);
  -- A snapshot hides the log entries of a table that is attached after it, but not the table.
  IF NOT sketch_internal.descendants(ARRAY[r.source]) <@ tables THEN
    RAISE serialization_failure USING
      MESSAGE = format('a table joined %s while rollup "%s" was counting its rows', r.source, r.name),
      HINT = 'Make the call again.';
  END IF;
END $$;
COMMENT ON FUNCTION sketch_internal.read_source_once IS 'runs a statement that trades late rows for the source''s';

CREATE OR REPLACE FUNCTION sketch_internal.finest_level_fits(r sketch_internal.rollup, ranges tstzmultirange)
  RETURNS boolean STABLE LANGUAGE plpgsql AS $$
DECLARE
  finest sketch_internal.level := sketch_internal.level_of(r, 1);
BEGIN
  RETURN NOT sketch_internal.is_wall_clock(r.time_type)
    AND r.horizon = sketch.bucket_start(r.horizon, finest.width, r.time_zone)
    AND NOT EXISTS (SELECT FROM sketch_internal.level WHERE rollup_id = r.id
                    AND NOT sketch_internal.buckets_around(ranges * kept, width, r.time_zone) <@ finest.kept)
    AND NOT EXISTS (SELECT FROM sketch_internal.hash_key
                    WHERE rollup_id = r.id AND isfinite(starts) AND (starts <@ ranges OR starts = r.horizon))
    AND NOT EXISTS (SELECT FROM sketch_internal.bucket WHERE (rollup_id, level) = (r.id, 1) AND starts < r.horizon
                    AND (starts, ends) <> (sketch.bucket_start(starts, finest.width, r.time_zone),
                                           sketch.bucket_end(starts, finest.width, r.time_zone)));
END $$;
COMMENT ON FUNCTION sketch_internal.finest_level_fits IS
  'whether the finest buckets of some misplaced times are as right as ever, and all the others can be made of them';

CREATE OR REPLACE FUNCTION sketch_internal.moved(
  r sketch_internal.rollup, stretches jsonb, edge timestamptz, width interval
) RETURNS timestamptz STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN (SELECT CASE WHEN edge > r.horizon THEN edge ELSE sketch.bucket_start(becomes, width, r.time_zone) END
          FROM sketch_internal.same_wall_clock(r, stretches, ARRAY[edge]));
END $$;
COMMENT ON FUNCTION sketch_internal.moved IS 'where a boundary that is not ahead of the horizon goes with its buckets';

-- Were each level moved to its own nearest boundaries, levels would disagree, and a bucket made of finer ones would
-- lose or repeat an hour. So every bucket keeps its local date and time.
CREATE OR REPLACE FUNCTION sketch_internal.move_history(
  r sketch_internal.rollup, stretches jsonb, ranges tstzmultirange
) RETURNS sketch_internal.rollup LANGUAGE plpgsql AS $$
DECLARE
  owner oid := sketch_internal.owner_of(r.source);
  was sketch_internal.rollup := r;
  history_ends timestamptz := sketch_internal.moved(r, stretches, r.horizon, (sketch_internal.level_of(r, 1)).width);
  passed tstzmultirange;
  l sketch_internal.level;
  share tstzmultirange;
BEGIN
  UPDATE sketch_internal.level SET kept = (
    SELECT coalesce(range_agg(sketch_internal.span(sketch_internal.moved(r, stretches, lower(part), width),
                                                   sketch_internal.moved(r, stretches, upper(part), width))), '{}')
    FROM unnest(kept) part)
  WHERE rollup_id = r.id;
  UPDATE sketch_internal.hash_key SET starts = sketch_internal.moved(r, stretches, starts, '1 second')
  WHERE rollup_id = r.id;

  -- The horizon moves with the buckets. Rows that do not, and that it passes, are then late rows.
  r.horizon := history_ends;
  IF NOT sketch_internal.is_wall_clock(r.time_type) AND r.horizon <> was.horizon THEN
    r.horizon := sketch_internal.usable_horizon(r, was.horizon);
  END IF;
  passed := sketch_internal.span(was.horizon, r.horizon);
  UPDATE sketch_internal.rollup SET horizon = r.horizon, watermark = greatest(watermark, r.horizon)
  WHERE id = r.id RETURNING * INTO r;
  PERFORM sketch_internal.execute_as(owner,
    format('UPDATE %s SET horizon = %L', sketch_internal.store(r, 'fence'), r.horizon)), sketch_internal.forget_notes();
  IF NOT sketch_internal.is_wall_clock(r.time_type) AND NOT isempty(passed) THEN
    PERFORM sketch_internal.outwait_writers(sketch_internal.store(r, 'notes')::regclass, is_patient => true);
    PERFORM sketch_internal.read_source_once(r, format('WITH %s INSERT INTO %s SELECT * FROM %s WHERE %s',
      sketch_internal.discard_late_sql(r, passed), sketch_internal.store(r, 'late'),
      sketch_internal.store(r, 'columns') || ' counted("time of the row")',
      sketch_internal.ranges_sql('"time of the row"', passed)));
  END IF;

  FOR l IN SELECT * FROM sketch_internal.level WHERE rollup_id = r.id ORDER BY number LOOP
    PERFORM sketch_internal.delete_buckets(r, l.number, sketch_internal.ranges_sql('bucket', passed));
    PERFORM sketch_internal.drop_totals(r, l.number, sketch_internal.ranges_sql('bucket', ranges));
    PERFORM sketch_internal.execute_as(owner, format(
      'UPDATE %s SET bucket = %s
       FROM unnest(%L::timestamptz[], %L::timestamptz[]) moves(was, becomes) WHERE bucket = was',
      sketch_internal.level_table(r, l.number), sketch_internal.bucket_sql(r, 'becomes', l.width),
      array_agg(moves.was), array_agg(moves.becomes)))
    FROM sketch_internal.same_wall_clock(r, stretches, ARRAY(
      SELECT starts FROM sketch_internal.bucket
      WHERE (rollup_id, level) = (r.id, l.number) AND starts <@ ranges AND starts < was.horizon)) moves;
    share := sketch_internal.buckets_around(ranges + passed, l.width, r.time_zone) * l.kept;
    PERFORM sketch_internal.store_buckets(r, l.number, share, sketch_internal.stored_sql(r, l.number, share));
    -- A bucket that straddled the horizon also holds rows that it has now passed.
    share := sketch_internal.buckets_around(
      sketch_internal.span(history_ends - interval '1 second', history_ends), l.width, r.time_zone);
    PERFORM sketch_internal.rebuild_level(r, l.number, share) WHERE upper(share) > history_ends
      AND sketch_internal.cover(r, share, sketch_internal.levels_dividing(r, l.width, l.number)) IS NOT NULL;
  END LOOP;
  RETURN r;
END $$;
COMMENT ON FUNCTION sketch_internal.move_history IS
  'moves misplaced buckets, and the horizon with them, to where the clocks now show their times';

CREATE OR REPLACE FUNCTION sketch_internal.accept_meaning(r sketch_internal.rollup) RETURNS sketch_internal.rollup
  LANGUAGE plpgsql AS $$
DECLARE
  misplaced tstzmultirange := sketch_internal.misplaced(r);
  stretches jsonb := (sketch_internal.meaning_of(r, 'zone', true)).detail;
BEGIN
  IF isempty(sketch_internal.unsettled(r)) THEN
    RETURN r;
  END IF;
  PERFORM sketch_internal.adopt_meaning(r, even_for_history => true);
  IF NOT isempty(misplaced) AND sketch_internal.finest_level_fits(r, misplaced) THEN
    PERFORM sketch_internal.realign(r, '(,)');
    PERFORM sketch_internal.rebuild_level(r, level, misplaced)
    FROM unnest((sketch_internal.levels_dividing(r, NULL))[2:]) level;
  ELSIF NOT isempty(misplaced) THEN
    r := sketch_internal.move_history(r, stretches, misplaced);
    PERFORM sketch_internal.realign(r, '(,)');
  END IF;
  -- Refreshes have passed over the buckets at the horizon.
  PERFORM sketch_internal.request_rebuild(r, sketch_internal.span(r.horizon, r.horizon + interval '48 hours'));
  RETURN r;
END $$;
COMMENT ON FUNCTION sketch_internal.accept_meaning IS 'settles a change of meaning by keeping the history as it is';

CREATE OR REPLACE FUNCTION sketch_internal.require_mergeable(r sketch_internal.rollup) RETURNS void
  STABLE LANGUAGE plpgsql AS $$
DECLARE
  reshaped record;
BEGIN
  WITH RECURSIVE held(name, type) AS (
    SELECT m.name, a.atttypid FROM sketch_internal.measure_names(r) m
    JOIN pg_attribute a ON a.attrelid = sketch_internal.store(r, 'rows')::regclass AND a.attname = 'm' || m.number
    UNION SELECT name, id FROM held, sketch_internal.used_by('pg_type', type) WHERE class = 'pg_type'::regclass)
  SELECT name, label INTO reshaped
  FROM held JOIN sketch_internal.redefined((sketch_internal.meaning_of(r, 'definitions', true)).detail,
                                           (sketch_internal.meaning_of(r, 'definitions', false)).detail)
    ON key = 'pg_type ' || type;
  IF FOUND THEN
    RAISE object_not_in_prerequisite_state USING
      MESSAGE = format('rollup "%s" cannot keep its history of column "%s", because %s changed',
                       r.name, reshaped.name, reshaped.label),
      DETAIL = 'Sketches of rows with different fields do not merge.',
      HINT = format('Undo the change, or call sketch.rebuild(%L, source_is_complete => true).', r.name);
  END IF;
END $$;
COMMENT ON FUNCTION sketch_internal.require_mergeable IS 'refuses to keep sketches to which no row could be added';

CREATE OR REPLACE FUNCTION sketch.accept_history(rollup text) RETURNS text LANGUAGE sketch_definer AS $$
DECLARE
  r sketch_internal.rollup := sketch_internal.lock_rollup(rollup);
  cause text := sketch_internal.changed_meaning(r);
BEGIN
  PERFORM sketch_internal.require_mergeable(r) WHERE cause IS NOT NULL;
  PERFORM sketch_internal.accept_meaning(r);
  RETURN cause;
END $$;
COMMENT ON FUNCTION sketch.accept_history IS
  'keeps the buckets behind the horizon as first counted, though what they depend on has changed; returns what did';
