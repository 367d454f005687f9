-- Status views. Each shows only the rollups whose source the reader could read in full.

CREATE OR REPLACE FUNCTION sketch_internal.readable_rollups()
  RETURNS SETOF sketch_internal.rollup STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN QUERY SELECT * FROM sketch_internal.rollup r WHERE sketch_internal.may_read_source(r) ORDER BY r.id;
END $$;
COMMENT ON FUNCTION sketch_internal.readable_rollups IS 'the rollups whose status the caller may see';

CREATE OR REPLACE FUNCTION sketch_internal.pending_buckets(r sketch_internal.rollup)
  RETURNS bigint STABLE LANGUAGE plpgsql AS $$
DECLARE
  width interval := (sketch_internal.level_of(r, 1)).width;
  average_month constant integer := 2629746;
  seconds numeric := sketch_internal.months_of(width) * average_month + sketch_internal.seconds_of(width);
  pending tstzmultirange := sketch_internal.noted(r) + sketch_internal.late_buckets(r);
BEGIN
  IF isempty(pending) THEN
    RETURN 0;
  ELSIF NOT isfinite(lower(pending)) OR NOT isfinite(upper(pending)) THEN
    SELECT pending * sketch_internal.span(sketch.bucket_start(first, width, r.time_zone),
                                          sketch.bucket_end(last, width, r.time_zone)) INTO pending
    FROM sketch_internal.query_as(sketch_internal.owner_of(r.source), format(
      'SELECT (SELECT at FROM %1$s ORDER BY t LIMIT 1), (SELECT at FROM %1$s ORDER BY t DESC LIMIT 1)',
      sketch_internal.store(r, 'times') || ' WHERE counted AND isfinite(at)'
    )) bounds(first timestamptz, last timestamptz);
  END IF;
  RETURN (SELECT greatest(1, sum(round((extract(epoch FROM upper(part)) - extract(epoch FROM lower(part))) / seconds)))
          FROM unnest(pending) part WHERE isfinite(upper(part)));
END $$;
COMMENT ON FUNCTION sketch_internal.pending_buckets IS 'how many of the finest buckets await a refresh';

CREATE OR REPLACE FUNCTION sketch_internal.rollup_status() RETURNS TABLE (
  name text, source regclass, owner regrole, time_column text, time_zone text, dimensions text[],
  distinct_columns text[], sum_columns text[], expressions jsonb, predicate text, levels text[],
  lateness interval, retention jsonb, source_retention interval, max_groups integer,
  watermark timestamptz, horizon timestamptz, pending_buckets bigint, overflowing_buckets bigint, bytes bigint,
  last_refresh timestamptz, last_refresh_duration interval, keyed_since timestamptz, topk_columns text[],
  keyword_columns text[], text_search_config text
) STABLE LANGUAGE sketch_definer AS $$
BEGIN
  RETURN QUERY
  SELECT r.name, r.source, sketch_internal.owner_of(r.source)::regrole,
    (sketch_internal.time_column(r)).attname::text COLLATE "default", r.time_zone,
    ARRAY(SELECT d.name FROM sketch_internal.dimension d WHERE d.rollup_id = r.id ORDER BY d.number),
    ARRAY(SELECT m.name FROM sketch_internal.measure m
          WHERE m.rollup_id = r.id AND m.kind = 'distinct' ORDER BY m.number),
    ARRAY(SELECT m.name FROM sketch_internal.measure m WHERE m.rollup_id = r.id AND m.kind = 'sum' ORDER BY m.number),
    (SELECT coalesce(jsonb_object_agg(i.name, rtrim(i.expression, E'\n')), '{}')
     FROM sketch_internal.inputs(r) i WHERE i.expression LIKE E'%\n'),
    r.predicate, ARRAY(SELECT l.name FROM sketch_internal.level l WHERE l.rollup_id = r.id ORDER BY l.number),
    r.lateness,
    (SELECT jsonb_strip_nulls(jsonb_object_agg(l.name, l.retention))
     FROM sketch_internal.level l WHERE l.rollup_id = r.id),
    r.source_retention, r.max_groups, nullif(r.watermark, '-infinity'), nullif(r.horizon, '-infinity'),
    sketch_internal.pending_buckets(r),
    (SELECT count(*) FROM sketch_internal.bucket b WHERE b.rollup_id = r.id AND b.overflows),
    (SELECT sum(pg_total_relation_size(o.identity::regclass))::bigint
     FROM sketch_internal.stored_parts(r.id) o WHERE o.kind = 'TABLE'),
    r.refreshed_at, r.refresh_duration, (SELECT max(h.starts) FROM sketch_internal.hash_key h WHERE h.rollup_id = r.id),
    ARRAY(SELECT m.name FROM sketch_internal.measure_names(r) m WHERE m.kind = 'topk' ORDER BY m.number),
    ARRAY(SELECT m.name FROM sketch_internal.measure_names(r) m WHERE m.kind = 'keywords' ORDER BY m.number),
    (SELECT min(m.parsed_by) FROM sketch_internal.measure m WHERE m.rollup_id = r.id)
  FROM sketch_internal.readable_rollups() r;
END $$;
COMMENT ON FUNCTION sketch_internal.rollup_status IS 'the rows of sketch.rollups';

CREATE OR REPLACE VIEW sketch.rollups AS SELECT * FROM sketch_internal.rollup_status();
COMMENT ON VIEW sketch.rollups IS
  'each rollup: its definition, watermark, horizon, pending buckets, size and last refresh';

CREATE OR REPLACE FUNCTION sketch_internal.bucket_status() RETURNS TABLE (
  rollup text, level text, bucket timestamptz, ends timestamptz,
  version bigint, events bigint, is_final boolean, built_at timestamptz
) STABLE LANGUAGE sketch_definer AS $$
BEGIN
  RETURN QUERY SELECT r.name, l.name, b.starts, b.ends, b.version, b.events, b.ends <= r.watermark, b.built_at
  FROM sketch_internal.readable_rollups() r JOIN sketch_internal.level l ON l.rollup_id = r.id
  JOIN sketch_internal.bucket b ON (b.rollup_id, b.level) = (r.id, l.number);
END $$;
COMMENT ON FUNCTION sketch_internal.bucket_status IS 'the rows of sketch.buckets';

CREATE OR REPLACE VIEW sketch.buckets AS SELECT * FROM sketch_internal.bucket_status();
COMMENT ON VIEW sketch.buckets IS 'each stored bucket as of its last refresh, with its version';

CREATE OR REPLACE FUNCTION sketch_internal.correction_status() RETURNS TABLE (
  rollup text, level text, bucket timestamptz,
  version bigint, events_before bigint, events_after bigint, mended_at timestamptz
) STABLE LANGUAGE sketch_definer AS $$
BEGIN
  RETURN QUERY SELECT r.name, l.name, c.starts, c.version, c.events_before, c.events_after, c.mended_at
  FROM sketch_internal.readable_rollups() r JOIN sketch_internal.level l ON l.rollup_id = r.id
  JOIN sketch_internal.correction c ON (c.rollup_id, c.level) = (r.id, l.number);

  -- After a TRUNCATE the change has no bounds, and stands for the stored buckets.
  RETURN QUERY
  SELECT DISTINCT r.name, l.name, changed.starts, NULL::bigint, coalesce(b.events, 0), NULL::bigint, NULL::timestamptz
  FROM sketch_internal.readable_rollups() r
  CROSS JOIN LATERAL (
    SELECT sketch_internal.noted(r, only_changes => true) + sketch_internal.late_buckets(r) OFFSET 0) pending(ranges)
  JOIN sketch_internal.level l ON l.rollup_id = r.id
  CROSS JOIN unnest(sketch_internal.at_finest_kept(r, l.number, pending.ranges * l.kept)) part
  CROSS JOIN LATERAL (
    SELECT unnest(sketch_internal.bucket_starts(lower(part), upper(part), l.width, r.time_zone))
    WHERE isfinite(upper(part)) AND isfinite(lower(part))
    UNION SELECT s.starts FROM sketch_internal.bucket s
    WHERE (s.rollup_id, s.level) = (r.id, l.number) AND s.events > 0
      AND s.starts >= lower(part) AND s.starts < upper(part)
  ) changed(starts)
  LEFT JOIN sketch_internal.bucket b ON (b.rollup_id, b.level, b.starts) = (r.id, l.number, changed.starts)
  WHERE sketch.bucket_end(changed.starts, l.width, r.time_zone) <= r.watermark;
END $$;
COMMENT ON FUNCTION sketch_internal.correction_status IS 'the rows of sketch.corrections';

CREATE OR REPLACE VIEW sketch.corrections AS SELECT * FROM sketch_internal.correction_status();
COMMENT ON VIEW sketch.corrections IS 'each change to a final bucket; mended_at is NULL until a refresh has stored it';

CREATE OR REPLACE FUNCTION sketch_internal.overflow_status() RETURNS TABLE (
  rollup text, level text, starts timestamptz, ends timestamptz, tenant jsonb, dimension text
) STABLE LANGUAGE sketch_definer AS $$
BEGIN
  RETURN QUERY SELECT r.name, l.name, lower(part), upper(part), o.tenant, o.runaway
  FROM sketch_internal.readable_rollups() r JOIN sketch_internal.level l ON l.rollup_id = r.id,
       sketch_internal.overflows_in(r, l.number, l.kept, '{}') o, unnest(o.buckets) part;
END $$;
COMMENT ON FUNCTION sketch_internal.overflow_status IS 'the rows of sketch.overflows';

CREATE OR REPLACE VIEW sketch.overflows AS SELECT * FROM sketch_internal.overflow_status();
COMMENT ON VIEW sketch.overflows IS 'where a tenant passed max_groups, and the dimension that had most values there';
