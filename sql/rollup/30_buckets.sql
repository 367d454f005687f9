-- Writing buckets. Callers hold the rollup's lock.

CREATE OR REPLACE FUNCTION sketch_internal.replace_sql(
  r sketch_internal.rollup, level integer, condition text, query text
) RETURNS text STABLE LANGUAGE plpgsql AS $$
DECLARE
  dimensions integer[] := sketch_internal.all_dimensions(r);
  listed text := format('bucket%s, overflow%s', sketch_internal.columns_sql(', d%s', dimensions),
                        sketch_internal.columns_sql(', m%s', sketch_internal.all_measures(r)));
  has_long_tenants boolean := EXISTS (SELECT FROM pg_attribute
    WHERE attrelid = sketch_internal.level_table(r, level)::regclass AND attname = 'd1' AND attlen < 0);
BEGIN
  -- Rows are stored in order, so that a range lies on few pages. MATERIALIZED keeps the planner from
  -- getting that order by sorting the raw rows.
  RETURN format($sql$
    WITH removed AS (DELETE FROM %1$s WHERE %2$s),
    built AS MATERIALIZED (%5$s),
    added AS (INSERT INTO %1$s (%3$s, wide) SELECT %3$s, %4$s FROM built ORDER BY bucket%6$s
              RETURNING bucket%6$s, overflow, m0)$sql$,
    sketch_internal.level_table(r, level), condition, listed,
    CASE WHEN has_long_tenants THEN 'octet_length(concat(d1)) > 250' ELSE 'false' END, query,
    sketch_internal.columns_sql(', d%s', dimensions[:1]));
END $$;
COMMENT ON FUNCTION sketch_internal.replace_sql IS
  'a WITH clause that swaps some rows of a level for those of a query, which may read them';

CREATE OR REPLACE FUNCTION sketch_internal.collapse_overflows(
  r sketch_internal.rollup, level integer, buckets timestamptz[]
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  level_table text := sketch_internal.level_table(r, level);
  labels integer[] := (sketch_internal.all_dimensions(r))[2:];
  -- Arrays, unlike plain values, are equal when both hold NULL.
  runaway text := format(
    'bucket = ANY (%2$L) AND (bucket, ARRAY[ROW(d1)]) IN (SELECT bucket, ARRAY[ROW(d1)] FROM %1$s '
    'WHERE bucket = ANY (%2$L) GROUP BY bucket, d1 HAVING count(*) > %3$s OR count(overflow) > 0)',
    level_table, buckets, r.max_groups);
  o record;
BEGIN
  PERFORM sketch_internal.execute_as(sketch_internal.owner_of(r.source), sketch_internal.replace_sql(
    r, level, runaway, format(
      'SELECT bucket, d1%s, coalesce(max(overflow), 1 + array_position(ARRAY[%2$s], greatest(%2$s))) AS overflow%3$s '
      'FROM %4$s WHERE %5$s GROUP BY bucket, d1',
      sketch_internal.columns_sql(format(', (NULL::%s).d%%1$s', level_table), labels),
      substr(sketch_internal.columns_sql(', count(DISTINCT d%s)', labels), 2),
      sketch_internal.measures_sql(r, sketch_internal.all_measures(r), 'merge'), level_table, runaway)
  ) || ' SELECT');
  FOR o IN SELECT * FROM sketch_internal.overflows_in(
    r, level, (SELECT range_agg(tstzrange(b, b + interval '1 second')) FROM unnest(buckets) b), '{}'
  ) LOOP
    RAISE WARNING USING ERRCODE = 'program_limit_exceeded',
      MESSAGE = format('dimension "%s" of rollup "%s" makes more than %s groups for %s in a bucket of %s',
                       o.runaway, r.name, r.max_groups, o.tenant, (sketch_internal.level_of(r, level)).name),
      DETAIL = 'Only totals are stored there. Groups are read from the source until its rows expire.',
      HINT = 'Mend the label, or raise max_groups with sketch.alter_rollup. See the view sketch.overflows.';
  END LOOP;
END $$;
COMMENT ON FUNCTION sketch_internal.collapse_overflows IS
  'leaves one total for each tenant that has too many groups in a bucket; '
  'its overflow column is the dimension with most values';

CREATE OR REPLACE FUNCTION sketch_internal.at_finest_kept(
  r sketch_internal.rollup, level integer, ranges tstzmultirange
) RETURNS tstzmultirange STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN ranges - (SELECT coalesce(range_agg(l.kept), '{}') FROM sketch_internal.level l
                   WHERE l.rollup_id = r.id AND l.number < at_finest_kept.level);
END $$;
COMMENT ON FUNCTION sketch_internal.at_finest_kept IS 'the part of a set of times that no finer level keeps';

CREATE OR REPLACE FUNCTION sketch_internal.store_buckets(
  r sketch_internal.rollup, level integer, ranges tstzmultirange, query text, changed tstzmultirange DEFAULT '{}'
) RETURNS void LANGUAGE plpgsql AS $$
#variable_conflict use_column
DECLARE
  l sketch_internal.level := sketch_internal.level_of(r, level);
  has_labels boolean := cardinality(sketch_internal.all_dimensions(r)) > 1;
  overflowing timestamptz[];
BEGIN
  PERFORM sketch_internal.require_same_meaning(r) WHERE ranges && sketch_internal.misplaced(r);
  changed := sketch_internal.at_finest_kept(r, l.number, changed);
  WITH built AS (
    SELECT * FROM sketch_internal.change_as(sketch_internal.owner_of(r.source), format(
      '%s SELECT bucket, sum(events)::bigint, bool_or(overflows)
          FROM (SELECT bucket, sum(m0) AS events, count(*) > %s OR count(overflow) > 0 AS overflows
                FROM added GROUP BY bucket%s) tenants
          GROUP BY bucket',
      sketch_internal.replace_sql(r, l.number, sketch_internal.ranges_sql('bucket', ranges), query), r.max_groups,
      CASE WHEN sketch_internal.all_dimensions(r) <> '{}' THEN ', d1' END
    )) built(starts timestamptz, events bigint, overflows boolean)
  ), earlier AS (
    SELECT b.* FROM unnest(ranges) part, LATERAL (
      SELECT * FROM sketch_internal.bucket
      WHERE rollup_id = r.id AND level = l.number AND starts >= lower(part) AND starts < upper(part) OFFSET 0) b
  ), written AS (
    SELECT starts, sketch.bucket_end(starts, l.width, r.time_zone) AS ends, coalesce(earlier.version, 0) + 1 AS version,
           coalesce(earlier.events, 0) AS events_before, coalesce(built.events, 0) AS events,
           has_labels AND built.overflows IS TRUE AS overflows
    FROM built FULL JOIN earlier USING (starts) WHERE built.events > 0 OR earlier.events > 0
  ), versions AS (
    INSERT INTO sketch_internal.bucket SELECT r.id, l.number, starts, ends, version, events, overflows, now()
    FROM written
    ON CONFLICT (rollup_id, level, starts) DO UPDATE
    SET ends = excluded.ends, version = excluded.version, events = excluded.events, overflows = excluded.overflows,
        built_at = excluded.built_at
  ), corrections AS (
    INSERT INTO sketch_internal.correction SELECT r.id, l.number, starts, version, events_before, events, now()
    FROM written WHERE ends <= r.watermark AND tstzrange(starts, ends) && changed
  )
  SELECT array_agg(starts) INTO overflowing FROM written WHERE overflows;
  IF overflowing IS NOT NULL THEN
    PERFORM sketch_internal.collapse_overflows(r, l.number, overflowing);
  END IF;
  PERFORM sketch_internal.store_totals(r, l.number, ranges);
END $$;
COMMENT ON FUNCTION sketch_internal.store_buckets IS
  'replaces whole buckets of a level by the rows of a query, raises their versions, '
  'and enters corrections where rows changed';

CREATE OR REPLACE FUNCTION sketch_internal.rebuild_level(
  r sketch_internal.rollup, level integer, ranges tstzmultirange, changed tstzmultirange DEFAULT '{}'
) RETURNS void LANGUAGE plpgsql
  -- The planner takes each time for a group of its own, and would sort every row.
  SET enable_sort = off AS $$
DECLARE
  l sketch_internal.level := sketch_internal.level_of(r, level);
  shape sketch_internal.shape := sketch_internal.whole_shape(r, l.width);
  pieces tstzmultirange[];
  parts text[];
BEGIN
  ranges := sketch_internal.buckets_around(ranges, l.width, r.time_zone) * l.kept;
  IF isempty(ranges) THEN
    RETURN;
  END IF;
  pieces := sketch_internal.cover_or_fail(r, ranges, sketch_internal.levels_dividing(r, l.width, level));
  parts := sketch_internal.piece_parts(r, pieces, shape, totals_suffice => true);
  PERFORM sketch_internal.store_buckets(r, level, ranges,
    CASE WHEN pieces[0] = ranges THEN parts[1] ELSE sketch_internal.merge_sql(r, parts, shape) END, changed);
END $$;
COMMENT ON FUNCTION sketch_internal.rebuild_level IS
  'rebuilds the buckets of one level around a set of times, '
  'from finer levels where they are kept and else from the source';

CREATE OR REPLACE FUNCTION sketch_internal.rebuild_buckets(
  r sketch_internal.rollup, ranges tstzmultirange, changed tstzmultirange DEFAULT '{}'
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  unsettled tstzmultirange := sketch_internal.unsettled(r);
  l sketch_internal.level;
BEGIN
  FOR l IN SELECT * FROM sketch_internal.level WHERE rollup_id = r.id ORDER BY number LOOP
    PERFORM sketch_internal.rebuild_level(r, l.number,
      ranges - sketch_internal.expired(r) - sketch_internal.buckets_around(unsettled, l.width, r.time_zone), changed);
  END LOOP;
END $$;
COMMENT ON FUNCTION sketch_internal.rebuild_buckets IS
  'rebuilds every level from the source around a set of times, as far as it is ahead of the horizon';

CREATE OR REPLACE FUNCTION sketch_internal.request_rebuild(r sketch_internal.rollup, ranges tstzmultirange)
  RETURNS void LANGUAGE plpgsql AS $$
BEGIN
  PERFORM sketch_internal.execute_as(sketch_internal.owner_of(r.source), format(
    'INSERT INTO %s SELECT lower(part), upper(part), false FROM unnest(%L::tstzmultirange) part',
    sketch_internal.store(r, 'notes'),
    sketch_internal.buckets_around(ranges, (sketch_internal.level_of(r, 1)).width, r.time_zone)));
END $$;
COMMENT ON FUNCTION sketch_internal.request_rebuild IS
  'notes a set of times, so that reads use the source there until a refresh rebuilds them';

CREATE OR REPLACE FUNCTION sketch_internal.note_owed_rebuild(r sketch_internal.rollup) RETURNS void
  LANGUAGE plpgsql AS $$
BEGIN
  DELETE FROM sketch_internal.owed_rebuild WHERE rollup_id = r.id;
  IF FOUND THEN
    PERFORM sketch_internal.request_rebuild(r, sketch_internal.span('-infinity', 'infinity'));
  END IF;
END $$;
COMMENT ON FUNCTION sketch_internal.note_owed_rebuild IS 'notes every bucket of a rollup that a restore found wrong';

CREATE OR REPLACE FUNCTION sketch_internal.carry_mismatches(
  r sketch_internal.rollup, level integer, ranges tstzmultirange
) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
  UPDATE sketch_internal.group_check f SET version = coalesce(version, 0) + 1
  FROM sketch_internal.bucket_check c
  WHERE (c.rollup_id, c.level) = (r.id, carry_mismatches.level) AND c.is_mismatch AND c.starts <@ ranges
    AND (f.rollup_id, f.level, f.starts, f.verdict) = (c.rollup_id, c.level, c.starts, 'mismatch');
END $$;
COMMENT ON FUNCTION sketch_internal.carry_mismatches IS
  'passes the mismatches of some buckets on to their next version, which only adds late rows to the same wrong counts';

CREATE OR REPLACE FUNCTION sketch_internal.forget_notes()
  RETURNS void LANGUAGE c AS 'MODULE_PATHNAME', 'pg_sketch_forget_notes';
COMMENT ON FUNCTION sketch_internal.forget_notes IS
  'makes this transaction''s triggers note buckets and read the horizon anew';

CREATE OR REPLACE FUNCTION sketch_internal.add_late_rows(r sketch_internal.rollup) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  l sketch_internal.level;
  finest interval := (sketch_internal.level_of(r, 1)).width;
  shape sketch_internal.shape := sketch_internal.whole_shape(r, finest);
  listed text := sketch_internal.columns_sql(', d%s', shape.dimensions)
      || sketch_internal.columns_sql(', m%s', shape.measures);
  appends text;
  taken record;
  changed tstzmultirange;
  ranges tstzmultirange;
BEGIN
  PERFORM sketch_internal.adopt_meaning(r), sketch_internal.require_same_meaning(r);
  SELECT string_agg(format(
    ', level_%s AS (INSERT INTO %s (bucket%s, wide) '
    'SELECT %4$s%3$s, true FROM late WHERE bucket <@ %5$L::tstzmultirange)',
    number, sketch_internal.level_table(r, number), listed, sketch_internal.bucket_sql(r, 'bucket', width), kept), '')
  INTO appends FROM sketch_internal.level WHERE rollup_id = r.id;
  -- One statement empties the logs into every level, so each row is added exactly once.
  SELECT * INTO taken FROM sketch_internal.change_as(sketch_internal.owner_of(r.source), format($sql$
    WITH late AS (%1$s), emptied AS (DELETE FROM %2$s), listed AS (DELETE FROM %3$s)%4$s
    SELECT range_agg(tstzrange(bucket, sketch.bucket_end(bucket, %5$L, %6$L))), (%7$s),
           (SELECT json_agg(c) FROM (%8$s) c) FROM late $sql$,
    array_to_string(sketch_internal.late_parts(r, sketch_internal.expired(r), shape, are_logged => true),
                    ' UNION ALL '),
    sketch_internal.store(r, 'late'), sketch_internal.store(r, 'changed'), appends, finest, r.time_zone,
    sketch_internal.bad_late_times_sql(r, sketch_internal.expired(r)), sketch_internal.pending_changes_sql(r)
  )) late(buckets tstzmultirange, bad_times timestamptz[], changes json);
  changed := taken.buckets;
  PERFORM sketch_internal.forget_notes();
  PERFORM sketch_internal.record_rejects(r, coalesce(range_agg(sketch_internal.instant(at)), '{}'))
  FROM unnest(taken.bad_times) at;
  INSERT INTO sketch_internal.late_change SELECT r.id, c.starts, c.rows, c.has_moved, c.changed_at
  FROM json_populate_recordset(NULL::sketch_internal.late_change, taken.changes) c;
  FOR l IN SELECT * FROM sketch_internal.level WHERE rollup_id = r.id AND changed && kept ORDER BY number LOOP
    shape.width := l.width;
    ranges := sketch_internal.buckets_around(changed, l.width, r.time_zone) * l.kept;
    PERFORM sketch_internal.carry_mismatches(r, l.number, ranges);
    PERFORM sketch_internal.store_buckets(r, l.number, ranges,
      sketch_internal.merge_sql(r, ARRAY[sketch_internal.stored_sql(r, l.number, ranges, shape)], shape), changed);
  END LOOP;
  -- DDL may have committed in between.
  PERFORM sketch_internal.require_same_meaning(r) WHERE changed IS NOT NULL;
END $$;
COMMENT ON FUNCTION sketch_internal.add_late_rows IS
  'merges the rows that were logged behind the horizon into their buckets';
