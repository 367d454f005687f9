-- What reconciliation found, for those who may read the source.

CREATE OR REPLACE FUNCTION sketch_internal.record_drift(
  r sketch_internal.rollup, l sketch_internal.level, ranges tstzmultirange, began_at timestamptz
) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
  WITH found AS MATERIALIZED (
    SELECT starts, measure, dimensions IS NOT NULL AS is_group, verdict, exact, events, bytes,
           sketch_internal.relative_error(f) AS error
    FROM sketch_internal.group_check f WHERE (rollup_id, level, checked_at) = (r.id, l.number, began_at)
      AND starts >= lower(ranges) AND starts < upper(ranges)),
  filled AS (SELECT count(DISTINCT starts) FILTER (WHERE is_group) AS buckets, min(starts) AS first FROM found),
  -- The gap before the first event is not made of empty buckets.
  spanned AS (
    SELECT coalesce(sum(round((extract(epoch FROM upper(part)) - extract(epoch FROM lower(part)))
             / (sketch_internal.months_of(l.width) * 2629746 + sketch_internal.seconds_of(l.width)))), 0) AS buckets
    FROM filled, unnest(ranges) whole,
      unnest(multirange(whole) * sketch_internal.span(CASE WHEN isfinite(lower(whole)) THEN lower(whole) ELSE first END,
                                                      'infinity')) part)
  INSERT INTO sketch_internal.drift
  SELECT r.id, began_at, l.number, m.number, greatest(spanned.buckets, filled.buckets),
         greatest(0, spanned.buckets - filled.buckets), summary.*, r.refresh_duration
  FROM filled, spanned, sketch_internal.measure_names(r) m, LATERAL (
    SELECT count(*) FILTER (WHERE measure = m.number AND is_group), count(*) FILTER (WHERE verdict = 'mismatch'),
           count(*) FILTER (WHERE verdict = 'outlier'), avg(abs(error)) FILTER (WHERE measure = m.number),
           max(abs(error)) FILTER (WHERE measure = m.number), avg(error) FILTER (WHERE measure = m.number),
           1 - sum(exact) FILTER (WHERE measure = m.number AND (m.declared).counts_distinct)
               / nullif(sum(events) FILTER (WHERE measure = m.number), 0), avg(bytes)
    -- A wrong measure that is not reported itself is a mismatch of every one that is.
    FROM found WHERE measure = m.number OR measure IN (SELECT number FROM sketch_internal.measure_names(r)
      WHERE NOT is_reported)
  ) summary WHERE m.is_reported AND filled.first IS NOT NULL;
END $$;
COMMENT ON FUNCTION sketch_internal.record_drift IS 'sums up what one reconciliation found at one level';

CREATE OR REPLACE FUNCTION sketch_internal.drift_status() RETURNS TABLE (
  rollup text, checked_at timestamptz, level text, column_name text, buckets bigint, empty_buckets bigint,
    groups bigint,
  mismatches bigint, outliers bigint, mean_error double precision, max_error double precision, bias double precision,
  bias_direction text, duplicate_rate double precision, mean_bytes integer, refresh_duration interval
) STABLE LANGUAGE sketch_definer AS $$
BEGIN
  RETURN QUERY
  SELECT r.name, d.checked_at, l.name, m.shown_as, d.buckets, d.empty_buckets, d.groups, d.mismatches, d.outliers,
         d.mean_error, d.max_error, d.bias, (ARRAY['under', 'none', 'over'])[2 + sign(d.bias)], d.duplicate_rate,
         d.mean_bytes, d.refresh_duration
  FROM sketch_internal.rollup r CROSS JOIN sketch_internal.measure_names(r) m
  JOIN sketch_internal.drift d ON (d.rollup_id, d.measure) = (r.id, m.number)
  JOIN sketch_internal.level l ON (l.rollup_id, l.number) = (r.id, d.level)
  WHERE r.id = ANY (ARRAY(
    SELECT known.id FROM sketch_internal.rollup known WHERE sketch_internal.may_read_source(known) OR EXISTS (
      SELECT FROM sketch_internal.readers(known) g
      WHERE pg_has_role(sketch_internal.caller(), g.role, 'USAGE') AND g.filter = '{}' AND g.min_group_size IS NULL)))
  ORDER BY r.id, d.checked_at, d.level, d.measure;
END $$;
COMMENT ON FUNCTION sketch_internal.drift_status IS 'the rows of sketch.drift';

CREATE OR REPLACE VIEW sketch.drift AS SELECT * FROM sketch_internal.drift_status();
COMMENT ON VIEW sketch.drift IS
  'error, bias, duplicates, size and refresh time at each reconciliation, by level and column';

CREATE OR REPLACE FUNCTION sketch_internal.finding_status() RETURNS TABLE (
  rollup text, checked_at timestamptz, level text, bucket timestamptz, dimensions jsonb, column_name text,
    exact numeric,
  estimate numeric, relative_error double precision, z_score double precision, verdict text, problem text
) STABLE LANGUAGE sketch_definer SET enable_seqscan = off AS $$
BEGIN
  RETURN QUERY
  SELECT r.name, f.checked_at, l.name, f.starts, f.dimensions, m.shown_as, f.exact, f.estimate,
         sketch_internal.relative_error(f), f.z_score, f.verdict, f.problem
  FROM sketch_internal.readable_rollups() r JOIN sketch_internal.level l ON l.rollup_id = r.id,
    sketch_internal.measure_names(r) m, LATERAL (
      SELECT * FROM sketch_internal.group_check g
      WHERE (g.rollup_id, g.level, g.measure) = (r.id, l.number, m.number) AND g.starts <@ (SELECT l.kept + '{}')
        AND g.checked_at = (SELECT c.checked_at FROM sketch_internal.bucket_check c
                            WHERE (c.rollup_id, c.level, c.starts) = (r.id, g.level, g.starts)) OFFSET 0) f;
END $$;
COMMENT ON FUNCTION sketch_internal.finding_status IS 'the rows of sketch.reconciliations';

CREATE OR REPLACE VIEW sketch.reconciliations AS SELECT * FROM sketch_internal.finding_status();
COMMENT ON VIEW sketch.reconciliations IS 'exact beside estimate for each group, as of the last check of its bucket';

CREATE OR REPLACE VIEW sketch.worst_dimensions AS
  SELECT rollup, column_name, key AS dimension, value, count(*) AS groups,
         count(*) FILTER (WHERE verdict = 'mismatch') AS mismatches, avg(abs(relative_error)) AS mean_error,
         max(abs(relative_error)) AS max_error, avg(relative_error) AS bias
  FROM sketch.reconciliations, jsonb_each_text(dimensions) WHERE verdict <> 'no_source'
  GROUP BY rollup, column_name, key, value ORDER BY mismatches DESC, mean_error DESC NULLS LAST;
COMMENT ON VIEW sketch.worst_dimensions IS 'mismatches and error for each value of each dimension, worst first';
