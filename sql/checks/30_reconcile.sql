-- Choosing buckets to check, and keeping what the checks find.

CREATE OR REPLACE FUNCTION sketch_internal.sample_buckets(r sketch_internal.rollup, sample integer)
  RETURNS TABLE (level integer, ranges tstzmultirange) STABLE LANGUAGE plpgsql SET enable_seqscan = off AS $$
#variable_conflict use_column
BEGIN
  RETURN QUERY
  WITH levels AS MATERIALIZED (
    SELECT number AS level, width,
           kept * sketch_internal.span('-infinity', sketch.bucket_start(r.watermark, width, r.time_zone))
             - sketch_internal.stale_buckets(r, number) AS final
    FROM sketch_internal.level WHERE rollup_id = r.id),
  -- A missing bucket lies in a gap, so each candidate brings the gap before it, and the last brings the rest.
  candidates AS (
    SELECT level, starts, starts < r.horizon AS is_expired,
           (SELECT CASE WHEN checked_at >= built_at THEN checked_at END FROM sketch_internal.bucket_check c
            WHERE (c.rollup_id, c.level, c.starts) = (b.rollup_id, b.level, b.starts)) AS checked_at,
           tstzrange(lag(ends, 1, '-infinity') OVER by_time,
                     CASE WHEN lead(starts) OVER by_time IS NULL THEN 'infinity' ELSE ends END) AS reach
    FROM levels JOIN sketch_internal.bucket b USING (level)
    WHERE rollup_id = r.id AND starts <@ final AND sample IS NOT NULL
    WINDOW by_time AS (PARTITION BY level ORDER BY starts)),
  ranked AS (
    SELECT *, row_number() OVER (equals ORDER BY starts DESC) AS place, count(*) OVER equals AS places FROM candidates
    WINDOW equals AS (PARTITION BY level, is_expired, checked_at)),
  queued AS (
    SELECT *, row_number() OVER (PARTITION BY is_expired ORDER BY
      checked_at NULLS FIRST, checked_at IS NULL AND place = 1 DESC, (place - 0.5) / places, level) AS turn
    FROM ranked),
  -- Expired buckets can show less, so they get every fourth place. A smaller sample goes by age alone.
  chosen AS (
    SELECT level, reach FROM queued
    ORDER BY CASE WHEN sample >= 4 THEN turn * CASE WHEN is_expired THEN 3 ELSE 1 END END, checked_at NULLS FIRST,
             is_expired, turn
    LIMIT sample)
  SELECT level, final * CASE WHEN level IN (SELECT DISTINCT level FROM candidates)
                             THEN (SELECT coalesce(range_agg(reach), '{}') FROM chosen
                               WHERE chosen.level = levels.level)
                             ELSE final END
  FROM levels ORDER BY level;
END $$;
COMMENT ON FUNCTION sketch_internal.sample_buckets IS
  'the final buckets that were checked longest ago; among equals, levels share the sample by their number of buckets';

CREATE OR REPLACE FUNCTION sketch_internal.forget_findings(
  r sketch_internal.rollup, level integer, ranges tstzmultirange, but_those_of timestamptz DEFAULT NULL
) RETURNS void LANGUAGE plpgsql SET enable_seqscan = off AS $$
BEGIN
  DELETE FROM sketch_internal.group_check f
  WHERE (f.rollup_id, f.level) = (r.id, forget_findings.level) AND f.starts >= lower(ranges)
    AND f.starts < upper(ranges) AND f.starts <@ ranges AND f.checked_at IS DISTINCT FROM but_those_of;
END $$;
COMMENT ON FUNCTION sketch_internal.forget_findings IS 'removes the findings about some buckets';

-- A first check fills tables that its plans take for empty, so here and below they are read by index, and not joined.
CREATE OR REPLACE FUNCTION sketch_internal.record_check(
  r sketch_internal.rollup, level integer, ranges tstzmultirange, checked_at timestamptz
) RETURNS void LANGUAGE plpgsql SET enable_seqscan = off AS $$
#variable_conflict use_variable
DECLARE
  l sketch_internal.level := sketch_internal.level_of(r, level);
  unsettled tstzmultirange;
BEGIN
  ranges := sketch_internal.buckets_around(ranges, l.width, r.time_zone);
  -- Snapshots do not hide TRUNCATE, ATTACH or DROP. A bucket that has moved on since its check may have been misjudged.
  SELECT sketch_internal.stale_buckets(r, level) + sketch_internal.buckets_around(
           sketch_internal.expired(known) - sketch_internal.expired(r), l.width, r.time_zone)
  INTO unsettled FROM sketch_internal.rollup known WHERE known.id = r.id;
  DELETE FROM sketch_internal.group_check f
  WHERE (f.rollup_id, f.level, f.checked_at) = (r.id, level, checked_at) AND f.starts >= lower(ranges)
    AND f.starts < upper(ranges) AND (f.starts <@ unsettled OR f.version IS DISTINCT FROM (
      SELECT b.version FROM sketch_internal.bucket b WHERE (b.rollup_id, b.level, b.starts) = (r.id, level, f.starts)));

  WITH checked AS (
    INSERT INTO sketch_internal.bucket_check AS c
    SELECT r.id, level, f.starts, checked_at, bool_or(f.verdict = 'mismatch'), bool_or(f.verdict = 'outlier')
    FROM sketch_internal.group_check f
    WHERE (f.rollup_id, f.level, f.checked_at) = (r.id, level, checked_at) AND f.starts >= lower(ranges)
      AND f.starts < upper(ranges) GROUP BY f.starts ORDER BY f.starts
    ON CONFLICT ON CONSTRAINT bucket_check_pkey DO UPDATE
    SET checked_at = excluded.checked_at, is_mismatch = excluded.is_mismatch, has_outlier = excluded.has_outlier
    RETURNING c.starts)
  SELECT range_agg(sketch_internal.instant(starts)) INTO ranges FROM checked;
  PERFORM sketch_internal.forget_findings(r, level, ranges, but_those_of => checked_at);
END $$;
COMMENT ON FUNCTION sketch_internal.record_check IS 'makes the new findings about some buckets replace the old ones';

CREATE OR REPLACE FUNCTION sketch_internal.recheck(r sketch_internal.rollup, level integer, ranges tstzmultirange)
  RETURNS TABLE (starts timestamptz, is_mismatch boolean) LANGUAGE plpgsql AS $$
DECLARE
  began_at timestamptz := clock_timestamp();
BEGIN
  INSERT INTO sketch_internal.group_check SELECT * FROM sketch_internal.check_buckets(r, level, ranges, began_at);
  PERFORM sketch_internal.record_check(r, level, ranges, began_at);
  RETURN QUERY SELECT c.starts, c.is_mismatch FROM sketch_internal.checks_in(
    r, level, sketch_internal.buckets_around(ranges, (sketch_internal.level_of(r, level)).width, r.time_zone)) c
  WHERE c.checked_at = began_at;
END $$;
COMMENT ON FUNCTION sketch_internal.recheck IS
  'checks the buckets of a level around a set of times, final or not, records that, and lists those it could judge';

CREATE OR REPLACE FUNCTION sketch_internal.mend_mismatch(r sketch_internal.rollup, level integer, starts timestamptz)
  RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
  width interval := (sketch_internal.level_of(r, level)).width;
  ranges tstzmultirange := sketch_internal.span(starts, sketch.bucket_end(starts, width, r.time_zone));
  pieces tstzmultirange[] := sketch_internal.cover(r, ranges, sketch_internal.levels_dividing(r, width, level));
BEGIN
  -- Mending a finer bucket has often mended this one, or only its totals were wrong.
  PERFORM sketch_internal.store_totals(r, level, ranges);
  IF EXISTS (SELECT FROM sketch_internal.recheck(r, level, ranges) WHERE NOT is_mismatch) THEN
    RETURN true;
  END IF;
  -- Where raw rows are gone it takes finer buckets, and they must be sound.
  IF pieces IS NULL OR EXISTS (
    SELECT FROM generate_series(1, array_upper(pieces, 1)) finer,
      sketch_internal.recheck(r, finer, coalesce(pieces[finer], '{}') * sketch_internal.expired(r))
        WHERE is_mismatch) THEN
    RETURN false;
  END IF;
  PERFORM sketch_internal.consume_notes(r, lower(ranges), upper(ranges));
  PERFORM sketch_internal.rebuild_buckets(r, ranges);
  IF starts < r.horizon THEN
    PERFORM sketch_internal.add_late_rows(r);
    PERFORM sketch_internal.rebuild_level(r, level, ranges);
  END IF;
  RETURN EXISTS (SELECT FROM sketch_internal.recheck(r, level, ranges) WHERE NOT is_mismatch);
END $$;
COMMENT ON FUNCTION sketch_internal.mend_mismatch IS
  'rebuilds a bucket that failed its check, and says whether it now passes; the caller holds the rollup''s lock';

CREATE OR REPLACE FUNCTION sketch_internal.run_check(r sketch_internal.rollup, sample integer) RETURNS timestamptz
  LANGUAGE plpgsql AS $$
DECLARE
  began_at timestamptz := clock_timestamp();
  sampled tstzmultirange[];
BEGIN
  PERFORM sketch_internal.require_read_committed(r);
  -- Holds up sketch.drop_rollup, and no refresh.
  PERFORM FROM sketch_internal.rollup WHERE id = r.id FOR KEY SHARE;
  PERFORM sketch_internal.hold_source(r.source);
  sampled := ARRAY(SELECT ranges FROM sketch_internal.sample_buckets(r, sample));
  INSERT INTO sketch_internal.group_check
  SELECT f.* FROM generate_subscripts(sampled, 1) n, sketch_internal.check_buckets(r, n, sampled[n], began_at) f
  WHERE NOT isempty(sampled[n]);
  -- A refresh that adds late rows passes mismatches on to the next version of their bucket, so it must see them all.
  PERFORM FROM sketch_internal.rollup WHERE id = r.id AND EXISTS (
    SELECT FROM sketch_internal.group_check WHERE (rollup_id, checked_at, verdict) = (r.id, began_at, 'mismatch'))
  FOR NO KEY UPDATE;
  FOR level IN 1 .. cardinality(sampled) LOOP
    CONTINUE WHEN isempty(sampled[level]);
    PERFORM sketch_internal.record_check(r, level, sampled[level], began_at);
    PERFORM sketch_internal.record_drift(r, sketch_internal.level_of(r, level), sampled[level], began_at);
  END LOOP;
  PERFORM sketch_internal.forget_dropped_checks(r);
  RETURN began_at;
END $$;
COMMENT ON FUNCTION sketch_internal.run_check IS
  'checks a sample of every level under one snapshot, and returns the time that marks its findings';

CREATE OR REPLACE FUNCTION sketch_internal.forget_dropped_checks(r sketch_internal.rollup)
  RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  l record;
BEGIN
  FOR l IN SELECT number, sketch_internal.span('-infinity', 'infinity') - kept AS dropped
           FROM sketch_internal.level WHERE rollup_id = r.id LOOP
    DELETE FROM sketch_internal.bucket_check WHERE (rollup_id, level) = (r.id, l.number) AND starts <@ l.dropped;
    PERFORM sketch_internal.forget_findings(r, l.number, l.dropped);
  END LOOP;
END $$;
COMMENT ON FUNCTION sketch_internal.forget_dropped_checks IS
  'removes the findings about buckets that are no longer kept';

CREATE OR REPLACE FUNCTION sketch.reconcile(rollup text, sample integer DEFAULT 100) RETURNS TABLE (
  level text, bucket timestamptz, dimensions jsonb, column_name text, exact numeric, estimate numeric,
  relative_error double precision, z_score double precision, verdict text, problem text
) LANGUAGE sketch_definer AS $$
DECLARE
  r sketch_internal.rollup := sketch_internal.owned_rollup(rollup);
  began_at timestamptz;
BEGIN
  PERFORM sketch_internal.require_full_reader(r);
  IF sample < 1 THEN
    RAISE invalid_parameter_value USING MESSAGE = format('sample must be at least 1, not %s', sample),
      HINT = 'It is a number of buckets. Pass NULL to check them all.';
  END IF;
  began_at := sketch_internal.run_check(r, sample);
  RETURN QUERY
  SELECT l.name, f.starts, f.dimensions, m.shown_as, f.exact, f.estimate, sketch_internal.relative_error(f), f.z_score,
         f.verdict, f.problem
  FROM sketch_internal.group_check f JOIN sketch_internal.level l ON (l.rollup_id, l.number) = (r.id, f.level)
  JOIN sketch_internal.measure_names(r) m ON m.number = f.measure
  WHERE f.rollup_id = r.id AND f.checked_at = began_at ORDER BY f.level, f.starts;
END $$;
COMMENT ON FUNCTION sketch.reconcile IS
  'holds a sample of final buckets, or with NULL all, against exact counts and rebuilt sketches, and keeps the results';

CREATE OR REPLACE FUNCTION sketch.is_healthy(rollup text, max_age interval DEFAULT '1 day') RETURNS boolean
  LANGUAGE sketch_definer AS $$
DECLARE
  r sketch_internal.rollup := sketch_internal.find_rollup(rollup, must_be_whole => false);
  default_sample constant integer := 100;
BEGIN
  PERFORM sketch_internal.require_full_reader(r) WHERE NOT sketch_internal.caller_monitors();
  max_age := sketch_internal.checked_age('max_age', max_age);
  -- A rollup that no one has checked lately must not pass for that reason.
  IF NOT EXISTS (SELECT FROM sketch_internal.drift WHERE rollup_id = r.id AND checked_at > clock_timestamp() - max_age)
  THEN
    BEGIN
      r := sketch_internal.find_rollup(r.name);
      IF sketch_internal.may_manage(r) AND NOT current_setting('transaction_read_only')::boolean
         AND current_setting('transaction_isolation') = 'read committed' THEN
        PERFORM sketch_internal.run_check(r, default_sample);
      ELSIF EXISTS (SELECT FROM sketch_internal.sample_buckets(r, default_sample) s,
                      sketch_internal.check_buckets(r, s.level, s.ranges, now()) f
                        WHERE f.verdict IN ('mismatch', 'outlier')) THEN
        PERFORM sketch_internal.watch(r.id);
        RETURN false;
      END IF;
    EXCEPTION WHEN OTHERS THEN
      IF sketch_internal.may_pass(SQLSTATE) THEN RAISE; END IF;
      RAISE WARNING 'could not check rollup "%": SQLSTATE %', r.name, SQLSTATE
        USING HINT = format('Its owner sees the cause by calling sketch.reconcile(%L).', r.name);
      RETURN false;
    END;
  END IF;
  IF sketch_internal.problem(r) IS NOT NULL THEN
    RETURN false;
  END IF;
  RETURN NOT EXISTS (SELECT FROM sketch_internal.open_rejects(r));
END $$;
COMMENT ON FUNCTION sketch.is_healthy IS
  'whether nothing is known to be wrong with a rollup; it first checks a sample if none is within max_age';
