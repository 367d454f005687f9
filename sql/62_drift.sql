
-- What reconciliation found, for those who may read the source, and the diagnosis of any sketch column.

CREATE TABLE sketch_internal.drift (
  rollup_id        integer,
  checked_at       timestamptz,
  level            integer,
  measure          integer,
  buckets          bigint NOT NULL,
  empty_buckets    bigint NOT NULL,
  groups           bigint NOT NULL,
  mismatches       bigint NOT NULL,
  outliers         bigint NOT NULL,
  mean_error       double precision,
  max_error        double precision,
  bias             double precision,
  duplicate_rate   double precision,
  mean_bytes       integer,
  refresh_duration interval,
  PRIMARY KEY (rollup_id, checked_at, level, measure)
);
COMMENT ON TABLE sketch_internal.drift IS 'a summary of each reconciliation, by level and sketch column';

CREATE FUNCTION sketch_internal.measure_names(r sketch_internal.rollup)
  RETURNS TABLE (number integer, kind text, is_sketch boolean, name text, shown_as text) STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN QUERY SELECT m.number, m.kind, k.is_sketch, m.name, k.sketch_prefix || m.name
  FROM sketch_internal.measure m JOIN sketch_internal.measure_kind k USING (kind) WHERE m.rollup_id = r.id;
END $$;
COMMENT ON FUNCTION sketch_internal.measure_names IS 'the measures of a rollup, named as in its views of sketches';

CREATE FUNCTION sketch_internal.record_drift(r sketch_internal.rollup, l sketch_internal.level, ranges tstzmultirange,
                                             began_at timestamptz) RETURNS void LANGUAGE plpgsql AS $$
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
    SELECT count(*) FILTER (WHERE measure = m.number), count(*) FILTER (WHERE verdict = 'mismatch'),
           count(*) FILTER (WHERE verdict = 'outlier'), avg(abs(error)) FILTER (WHERE measure = m.number),
           max(abs(error)) FILTER (WHERE measure = m.number), avg(error) FILTER (WHERE measure = m.number),
           1 - sum(exact) FILTER (WHERE measure = m.number AND m.kind = 'distinct')
               / nullif(sum(events) FILTER (WHERE measure = m.number), 0), avg(bytes)
    -- A wrong sum or row count is a mismatch of every sketch column.
    FROM found WHERE measure = m.number OR measure IN (SELECT number FROM sketch_internal.measure_names(r)
      WHERE NOT is_sketch)
  ) summary WHERE m.is_sketch AND filled.first IS NOT NULL;
END $$;
COMMENT ON FUNCTION sketch_internal.record_drift IS 'sums up what one reconciliation found at one level';

CREATE FUNCTION sketch_internal.drift_status() RETURNS TABLE (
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

CREATE VIEW sketch.drift AS SELECT * FROM sketch_internal.drift_status();
COMMENT ON VIEW sketch.drift IS
  'error, bias, duplicates, size and refresh time at each reconciliation, by level and column';

CREATE FUNCTION sketch_internal.finding_status() RETURNS TABLE (
  rollup text, checked_at timestamptz, level text, bucket timestamptz, dimensions jsonb, column_name text,
    exact numeric,
  estimate numeric, relative_error double precision, z_score double precision, verdict text, problem text
) STABLE LANGUAGE sketch_definer AS $$
BEGIN
  RETURN QUERY
  SELECT r.name, f.checked_at, l.name, f.starts, f.dimensions, m.shown_as, f.exact, f.estimate,
         sketch_internal.relative_error(f), f.z_score, f.verdict, f.problem
  FROM sketch_internal.readable_rollups() r CROSS JOIN sketch_internal.measure_names(r) m
  JOIN sketch_internal.group_check f ON (f.rollup_id, f.measure) = (r.id, m.number)
  JOIN sketch_internal.bucket_check c USING (rollup_id, level, starts, checked_at)
  JOIN sketch_internal.level l ON (l.rollup_id, l.number) = (r.id, f.level) WHERE f.starts <@ l.kept;
END $$;
COMMENT ON FUNCTION sketch_internal.finding_status IS 'the rows of sketch.reconciliations';

CREATE VIEW sketch.reconciliations AS SELECT * FROM sketch_internal.finding_status();
COMMENT ON VIEW sketch.reconciliations IS 'exact beside estimate for each group, as of the last check of its bucket';

CREATE VIEW sketch.worst_dimensions AS
  SELECT rollup, column_name, key AS dimension, value, count(*) AS groups,
         count(*) FILTER (WHERE verdict = 'mismatch') AS mismatches, avg(abs(relative_error)) AS mean_error,
         max(abs(relative_error)) AS max_error, avg(relative_error) AS bias
  FROM sketch.reconciliations, jsonb_each_text(dimensions) WHERE verdict <> 'no_source'
  GROUP BY rollup, column_name, key, value ORDER BY mismatches DESC, mean_error DESC NULLS LAST;
COMMENT ON VIEW sketch.worst_dimensions IS 'mismatches and error for each value of each dimension, worst first';

GRANT SELECT ON sketch.drift, sketch.reconciliations, sketch.worst_dimensions TO PUBLIC;

CREATE FUNCTION hll_is_plausible(sketch hll) RETURNS boolean
  IMMUTABLE STRICT PARALLEL SAFE COST 100 LANGUAGE c AS 'MODULE_PATHNAME', 'pg_sketch_hll_is_plausible';
COMMENT ON FUNCTION hll_is_plausible IS 'whether an evenly spread hash could have given the sketch''s registers';

CREATE FUNCTION sketch_store.sketch_column(relation regclass, given text, OUT name text, OUT type text)
  STABLE LANGUAGE sketch_definer AS $$
DECLARE
  a pg_attribute := sketch_internal.source_column(relation, given);
BEGIN
  SELECT a.attname, typname INTO name, type FROM pg_type WHERE oid = sketch_internal.base_type(a.atttypid)
    AND oid = ANY (ARRAY['@extschema@.hll', '@extschema@.bloom', '@extschema@.topk']::regtype[]);
  IF NOT FOUND THEN
    RAISE datatype_mismatch USING MESSAGE = format('column "%s" is of type %s', a.attname, a.atttypid::regtype),
      HINT = 'Name a column of type hll, bloom or topk.';
  END IF;
END $$;
COMMENT ON FUNCTION sketch_store.sketch_column IS 'the proper name and the type of a column of sketches, or an error';

-- It runs as its caller, under that role's rights, row security and search_path.
CREATE FUNCTION sketch.diagnose(relation regclass, column_name text) RETURNS TABLE (
  version integer, parameters jsonb, hash text, value_class text, failure text, sketches bigint, dense bigint,
  implausible bigint, standard_error double precision, bytes bigint
) STABLE LANGUAGE plpgsql AS $$
DECLARE
  c record := sketch_store.sketch_column(relation, column_name);
BEGIN
  RETURN QUERY EXECUTE pg_catalog.format($sql$
    SELECT coalesce(version, CASE WHEN failure = 'version' THEN get_byte(bytes_read, 1) END), parameters, hash,
      value_class,
           failure, count(*), count(*) FILTER (WHERE encoding = 'dense'), count(*) FILTER (WHERE NOT %3$s),
           1.04 / sqrt(2 ^ (parameters ->> 'log2m')::float8), sum(bytes)
    FROM (SELECT stored::bytea AS bytes_read, failure, CASE WHEN ok THEN stored END AS sketch
          FROM (SELECT %1$I FROM %2$s) sketches(stored), %4$s.sketch_verify(stored::bytea)
          WHERE stored IS NOT NULL) verified
    LEFT JOIN %4$s.sketch_info(sketch) ON true
    GROUP BY 1, 2, 3, 4, 5 ORDER BY 6 DESC, 1, 2, 3, 4, 5 $sql$,
    c.name, relation, CASE c.type WHEN 'hll' THEN '@extschema@.hll_is_plausible(sketch)'
      ELSE 'true' END, '@extschema@');
END $$;
COMMENT ON FUNCTION sketch.diagnose IS
  'the mix of versions, parameters, hashes and value classes in a column, and its damaged and implausible sketches';
