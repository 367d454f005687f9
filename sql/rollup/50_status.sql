-- Status views. Each shows the rollups whose source the reader could read in full.

CREATE OR REPLACE FUNCTION sketch_internal.readable_rollups()
  RETURNS SETOF sketch_internal.rollup STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN QUERY SELECT * FROM sketch_internal.rollup r WHERE sketch_internal.may_read_source(r) ORDER BY r.id;
END $$;
COMMENT ON FUNCTION sketch_internal.readable_rollups IS 'the rollups whose status the caller may see';

CREATE OR REPLACE FUNCTION sketch_internal.caller_monitors() RETURNS boolean STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN pg_has_role(sketch_internal.caller(), 'pg_read_all_stats', 'USAGE');
END $$;
COMMENT ON FUNCTION sketch_internal.caller_monitors IS 'whether the caller may watch every rollup, as pg_monitor may';

CREATE OR REPLACE FUNCTION sketch_internal.pending_times(r sketch_internal.rollup)
  RETURNS tstzmultirange STABLE LANGUAGE plpgsql AS $$
DECLARE
  width interval := (sketch_internal.level_of(r, 1)).width;
  pending tstzmultirange := sketch_internal.noted(r) + sketch_internal.late_buckets(r);
BEGIN
  IF NOT isfinite(lower(pending)) OR NOT isfinite(upper(pending)) THEN
    SELECT coalesce(nullif(pending * sketch_internal.span(sketch.bucket_start(first, width, r.time_zone),
                                                          sketch.bucket_end(last, width, r.time_zone)), '{}'), pending)
    INTO pending FROM sketch_internal.query_as(sketch_internal.owner_of(r.source), format(
      'SELECT (SELECT at FROM %1$s ORDER BY t LIMIT 1), (SELECT at FROM %1$s ORDER BY t DESC LIMIT 1)',
      sketch_internal.store(r, 'times') || ' WHERE counted AND isfinite(at)'
    )) bounds(first timestamptz, last timestamptz);
  END IF;
  RETURN pending;
END $$;
COMMENT ON FUNCTION sketch_internal.pending_times IS
  'the times that await a refresh; an open end is cut to the rows of the source, if it has any there';

CREATE OR REPLACE FUNCTION sketch_internal.inspect(
  r sketch_internal.rollup, OUT is_reader boolean, OUT time_column text, OUT pending_buckets bigint,
  OUT pending_notes bigint, OUT oldest_pending timestamptz, OUT bytes bigint, OUT error_code text
) STABLE LANGUAGE plpgsql AS $$
DECLARE
  average_month constant integer := 2629746;
  width interval;
  pending tstzmultirange;
BEGIN
  is_reader := sketch_internal.may_read_source(r);
  IF is_reader IS NOT TRUE AND NOT sketch_internal.caller_monitors() THEN
    RETURN;
  END IF;
  time_column := (sketch_internal.time_column(r)).attname;
  PERFORM sketch_internal.source_columns(r);
  SELECT sum(pg_total_relation_size(o.identity::regclass)) INTO bytes
  FROM sketch_internal.stored_parts(r.id) o WHERE o.kind = 'TABLE';
  SELECT notes INTO pending_notes FROM sketch_internal.query_as(sketch_internal.owner_of(r.source),
    'SELECT count(*) FROM ' || sketch_internal.store(r, 'notes')) counted(notes bigint);
  width := (sketch_internal.level_of(r, 1)).width;
  pending := sketch_internal.pending_times(r);
  SELECT min(lower(part)), greatest((NOT isempty(pending))::integer, sum(round(
           (extract(epoch FROM upper(part)) - extract(epoch FROM lower(part)))
           / (sketch_internal.months_of(width) * average_month + sketch_internal.seconds_of(width)))))
  INTO oldest_pending, pending_buckets FROM unnest(pending) part WHERE isfinite(lower(part)) AND isfinite(upper(part));
EXCEPTION WHEN OTHERS THEN
  IF sketch_internal.may_pass(SQLSTATE) THEN RAISE; END IF;
  error_code := SQLSTATE;
END $$;
COMMENT ON FUNCTION sketch_internal.inspect IS
  'what takes a look at a rollup''s own tables; if it is broken, as much as could be found and the error';

CREATE OR REPLACE FUNCTION sketch_internal.advice(r sketch_internal.rollup, lead_in text, call text) RETURNS text
  STABLE LANGUAGE sql RETURN format('%s call sketch.%s(%L).', lead_in, call, (r).name);
COMMENT ON FUNCTION sketch_internal.advice IS 'a text that ends by naming a call on a rollup';

CREATE OR REPLACE FUNCTION sketch_internal.problem(r sketch_internal.rollup) RETURNS text STABLE LANGUAGE plpgsql AS $$
DECLARE
  cause text;
BEGIN
  cause := CASE WHEN r.is_arriving THEN sketch_internal.missing_from_restore(r) END;
  IF cause IS NOT NULL THEN
    RETURN sketch_internal.advice(
      r, format('It is not fully restored: it lacks %s. Let the restore finish, or', cause), 'drop_rollup');
  ELSIF sketch_internal.hypertable_among(ARRAY[r.source]) IS NOT NULL THEN
    RETURN sketch_internal.advice(r, 'Its source has become a TimescaleDB hypertable:', 'drop_rollup');
  ELSIF EXISTS (SELECT FROM sketch_internal.taken_names(r)) THEN
    RETURN 'Another has taken a name that its source, or one of its columns, once had. '
           || (sketch_internal.refusal_of_names(r)).hint;
  ELSIF EXISTS (SELECT FROM sketch_internal.damage WHERE rollup_id = r.id AND closed_at IS NULL) THEN
    RETURN sketch_internal.advice(r, 'Some of its values are in sketch.quarantine:', 'repair');
  ELSIF sketch_internal.changed_meaning(r) IS NOT NULL THEN
    RETURN sketch_internal.advice(
      r, 'Something that its history depends on has changed. Undo that, rebuild, or', 'accept_history');
  ELSIF EXISTS (SELECT FROM sketch_internal.bad_rows(
          r, sketch_internal.doubted_times(r, sketch_internal.span('-infinity', 'infinity')), most => 1)) THEN
    RETURN sketch_internal.advice(r, 'It cannot count the rows in sketch.rejects. Fix them, or', 'dismiss_rejects');
  END IF;
  SELECT error_code INTO cause FROM sketch_internal.refresh_failure WHERE rollup_id = r.id;
  IF FOUND THEN
    RETURN sketch_internal.advice(
      r, format('Its last refresh failed with SQLSTATE %s. Mend the cause, and', cause), 'refresh');
  END IF;
  cause := (sketch_internal.inspect(r)).error_code;
  IF cause IS NOT NULL THEN
    RETURN sketch_internal.advice(r, format('Reading it fails with SQLSTATE %s. To see why,', cause), 'refresh');
  END IF;
  RETURN (
    SELECT CASE
      WHEN bool_or(c.is_mismatch) THEN sketch_internal.advice(r, 'Some of its buckets failed reconciliation:', 'repair')
      WHEN bool_or(c.has_outlier)
        THEN sketch_internal.advice(r, 'Some estimates are further off than chance allows:', 'rotate_key') END
    FROM sketch_internal.bucket_check c JOIN sketch_internal.level l ON (l.rollup_id, l.number) = (r.id, c.level)
    WHERE c.rollup_id = r.id AND (c.is_mismatch OR c.has_outlier) AND c.starts <@ l.kept);
EXCEPTION WHEN OTHERS THEN
  IF sketch_internal.may_pass(SQLSTATE) THEN RAISE; END IF;
  RETURN sketch_internal.advice(r, format('Checking it fails with SQLSTATE %s. To see why,', SQLSTATE), 'refresh');
END $$;
COMMENT ON FUNCTION sketch_internal.problem IS
  'the first thing known to be wrong with a rollup and the call that settles it, or NULL; it quotes no label or row';

CREATE OR REPLACE FUNCTION sketch_internal.rollup_status() RETURNS TABLE (
  name text, source regclass, owner regrole, time_column text, time_zone text, dimensions text[],
  distinct_columns text[], sum_columns text[], expressions jsonb, predicate text, levels text[],
  lateness interval, retention jsonb, source_retention interval, max_groups integer,
  watermark timestamptz, horizon timestamptz, pending_buckets bigint, overflowing_buckets bigint, bytes bigint,
  last_refresh timestamptz, last_refresh_duration interval, keyed_since timestamptz, topk_columns text[],
  keyword_columns text[], text_search_config text, pending_notes bigint, oldest_pending timestamptz, last_error text,
  problem text, min_columns text[], max_columns text[], time_unit text, week_start text
) STABLE LANGUAGE sketch_definer AS $$
BEGIN
  RETURN QUERY
  SELECT r.name, r.source, sketch_internal.owner_of(r.source)::regrole, private.time_name, d.time_zone,
    private.dimensions, private.distinct_columns, private.sum_columns, private.expressions, private.predicate,
    ARRAY(SELECT l.name FROM sketch_internal.level l WHERE l.rollup_id = r.id ORDER BY l.number), r.lateness,
    d.retention, r.source_retention, r.max_groups, nullif(r.watermark, '-infinity'),
    nullif((sketch_internal.expiry_of(r.source)).safe_before, '-infinity'), seen.pending_buckets,
    (SELECT count(*) FROM sketch_internal.bucket b WHERE b.rollup_id = r.id AND b.overflows), seen.bytes,
    r.refreshed_at, r.refresh_duration, (SELECT max(h.starts) FROM sketch_internal.hash_key h WHERE h.rollup_id = r.id),
    private.topk_columns, private.keyword_columns, private.text_search_config, seen.pending_notes, seen.oldest_pending,
    f.error_code || coalesce(': ' || private.message, ''), sketch_internal.problem(r), private.min_columns,
    private.max_columns, r.time_unit, d.week_start
  FROM sketch_internal.rollup r CROSS JOIN sketch_internal.inspect(r) seen CROSS JOIN sketch_internal.definition_of(r) d
  LEFT JOIN sketch_internal.refresh_failure f ON f.rollup_id = r.id
  LEFT JOIN LATERAL (SELECT d.*, seen.time_column AS time_name, f.message) private ON seen.is_reader
  WHERE seen.is_reader OR sketch_internal.caller_monitors() ORDER BY r.id;
END $$;
COMMENT ON FUNCTION sketch_internal.rollup_status IS 'the rows of sketch.rollups';

CREATE OR REPLACE VIEW sketch.rollups AS SELECT * FROM sketch_internal.rollup_status();
COMMENT ON VIEW sketch.rollups IS
  'each rollup: its definition, watermark, horizon, backlog, size, last refresh and problem';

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
  RETURN QUERY SELECT r.name, l.name, lower(part), upper(part), jsonb_build_object(first.name, o.value), blamed.name
  FROM sketch_internal.readable_rollups() r
  JOIN sketch_internal.dimension first ON (first.rollup_id, first.number) = (r.id, 1)
  CROSS JOIN LATERAL (SELECT * FROM sketch_internal.level known WHERE known.rollup_id = r.id AND EXISTS (
    SELECT FROM sketch_internal.bucket b WHERE (b.rollup_id, b.level) = (r.id, known.number) AND b.overflows)
    OFFSET 0) l
  CROSS JOIN sketch_internal.query_as(sketch_internal.owner_of(r.source), format(
    'SELECT CASE WHEN num_nulls(d1) = 0 THEN concat(d1) END, overflow, '
    'range_agg(tstzrange(bucket, sketch.bucket_end(bucket, %L, %L))) FROM %s WHERE overflow IS NOT NULL GROUP BY d1, 2',
    l.width, r.time_zone, sketch_internal.level_table(r, l.number))
  ) o(value text, overflow integer, times tstzmultirange)
  JOIN sketch_internal.dimension blamed ON (blamed.rollup_id, blamed.number) = (r.id, o.overflow), unnest(o.times) part;
END $$;
COMMENT ON FUNCTION sketch_internal.overflow_status IS 'the rows of sketch.overflows';

CREATE OR REPLACE VIEW sketch.overflows AS SELECT * FROM sketch_internal.overflow_status();
COMMENT ON VIEW sketch.overflows IS 'where a tenant passed max_groups, and the dimension that had most values there';

CREATE OR REPLACE FUNCTION sketch_internal.coverage_status()
  RETURNS TABLE (rollup text, level text, column_name text, starts timestamptz, ends timestamptz)
  STABLE LANGUAGE sketch_definer AS $$
BEGIN
  RETURN QUERY
  SELECT r.name, l.name, c.shown_as, lower(part), upper(part)
  FROM sketch_internal.readable_rollups() r JOIN sketch_internal.level l ON l.rollup_id = r.id,
    sketch_internal.holes(r, l.width, sketch_internal.levels_dividing(r, l.width)) holes,
    LATERAL (SELECT 'dimension', d.number, d.name, d.name FROM sketch_internal.dimension d WHERE d.rollup_id = r.id
             UNION ALL SELECT m.kind, m.number, m.name, m.shown_as FROM sketch_internal.measure_names(r) m
            ) c(kind, number, name, shown_as),
    LATERAL (SELECT sketch_internal.span(seam, lead(seam, 1, 'infinity') OVER (ORDER BY seam)) FROM (
               SELECT timestamptz '-infinity' UNION SELECT unnest(k.seams) FROM sketch_internal.coverage k
               WHERE k.rollup_id = r.id AND (k.kind = 'count' OR (k.kind, k.name) = (c.kind, c.name))) seams(seam)
            ) stretches(times),
    unnest(times - holes
           - sketch_internal.buckets_around(sketch_internal.missing_times(r, c.kind, c.name), l.width,
             r.time_zone)) part
  ORDER BY r.id, l.number, c.kind <> 'dimension', c.number = 0, c.number, part;
END $$;
COMMENT ON FUNCTION sketch_internal.coverage_status IS 'the rows of sketch.coverage';

CREATE OR REPLACE VIEW sketch.coverage AS SELECT * FROM sketch_internal.coverage_status();
COMMENT ON VIEW sketch.coverage IS
  'the times for which each level can answer with each column; two ranges that meet do so where its meaning changed';
