-- Writing buckets. Callers hold the rollup's lock.

CREATE OR REPLACE FUNCTION sketch_internal.wide_sql(r sketch_internal.rollup) RETURNS text STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN coalesce((SELECT 'octet_length(concat(d1)) > 250' FROM pg_attribute
    WHERE attrelid = sketch_internal.level_table(r, 1)::regclass AND attname = 'd1' AND attlen < 0), 'false');
END $$;
COMMENT ON FUNCTION sketch_internal.wide_sql IS 'an expression for whether a row''s tenant is too long for a B-tree';

CREATE OR REPLACE FUNCTION sketch_internal.replace_sql(
  r sketch_internal.rollup, level integer, condition text, query text, removed_columns text DEFAULT NULL
) RETURNS text STABLE LANGUAGE plpgsql AS $$
DECLARE
  dimensions integer[] := sketch_internal.all_dimensions(r);
  listed text := format('bucket%s, overflow%s', sketch_internal.columns_sql(', d%s', dimensions),
                        sketch_internal.columns_sql(', m%s', sketch_internal.all_measures(r)));
BEGIN
  -- Rows are stored in order, so that a range lies on few pages. MATERIALIZED keeps the planner from
  -- getting that order by sorting the raw rows.
  RETURN format($sql$
    WITH removed AS (DELETE FROM %1$s WHERE %2$s%7$s),
    built AS MATERIALIZED (%5$s),
    added AS (INSERT INTO %1$s (%3$s, wide) SELECT %3$s, %4$s FROM built ORDER BY bucket%6$s
              RETURNING bucket%6$s, overflow, m0)$sql$,
    sketch_internal.level_table(r, level), condition, listed,
    sketch_internal.wide_sql(r), query,
    sketch_internal.columns_sql(', d%s', dimensions[:1]), ' RETURNING ' || removed_columns);
END $$;
COMMENT ON FUNCTION sketch_internal.replace_sql IS
  'a WITH clause that swaps some rows of a level for those of a query, which may read them';

CREATE OR REPLACE FUNCTION sketch_internal.collapse_overflows(r sketch_internal.rollup, level integer, condition text)
  RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  level_table text := sketch_internal.level_table(r, level);
  labels integer[] := (sketch_internal.all_dimensions(r))[2:];
  -- A join would be planned for the few rows that statistics know of, and read every tenant once for each row.
  runaway text := format(
    'ctid = ANY (ARRAY(SELECT ctid FROM (SELECT ctid, count(*) OVER tenant > %s OR count(overflow) OVER tenant > 0 '
    'FROM %s WHERE %s WINDOW tenant AS (PARTITION BY bucket, d1)) judged(ctid, is_runaway) WHERE is_runaway))',
    r.max_groups, level_table, condition);
  o record;
BEGIN
  SELECT * INTO o FROM sketch_internal.change_as(sketch_internal.owner_of(r.source), sketch_internal.replace_sql(
    r, level, runaway, format(
      'SELECT bucket, d1%s, coalesce(max(overflow), 1 + array_position(ARRAY[%2$s], greatest(%2$s))) AS overflow%3$s '
      'FROM removed GROUP BY bucket, d1',
      sketch_internal.columns_sql(format(', (NULL::%s).d%%1$s', level_table), labels),
      substr(sketch_internal.columns_sql(', count(DISTINCT d%s)', labels), 2),
      sketch_internal.measures_sql(r, sketch_internal.all_measures(r), 'merge')), removed_columns => '*'
  ) || ' SELECT CASE WHEN num_nulls(d1) = 0 THEN concat(d1) END, min(overflow), count(*) OVER () - 1 '
       'FROM added GROUP BY d1 ORDER BY d1 LIMIT 1') first(tenant text, overflow integer, others bigint);
  RAISE WARNING USING ERRCODE = 'program_limit_exceeded',
    MESSAGE = (
      SELECT format('dimension "%s" of rollup "%s" makes more than %s groups for %s in a bucket of %s%s',
                    names[o.overflow], r.name, r.max_groups, jsonb_build_object(names[1], o.tenant),
                    (sketch_internal.level_of(r, level)).name,
                    '; other tenants with too many groups: ' || nullif(o.others, 0))
      FROM (SELECT array_agg(name ORDER BY number) FROM sketch_internal.dimension WHERE rollup_id = r.id) d(names)),
    DETAIL = 'Only totals are stored there. Groups are read from the source until its rows expire.',
    HINT = 'Mend the label, or raise max_groups with sketch.alter_rollup. See the view sketch.overflows.';
END $$;
COMMENT ON FUNCTION sketch_internal.collapse_overflows IS
  'leaves one total for each tenant that has too many groups in a bucket, among some rows of a level; '
  'its overflow column is the dimension with most values';

CREATE OR REPLACE FUNCTION sketch_internal.at_finest_kept(
  r sketch_internal.rollup, level integer, ranges tstzmultirange
) RETURNS tstzmultirange STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN ranges - (SELECT coalesce(range_agg(l.kept), '{}') FROM sketch_internal.level l
                   WHERE l.rollup_id = r.id AND l.number < at_finest_kept.level);
END $$;
COMMENT ON FUNCTION sketch_internal.at_finest_kept IS 'the part of a set of times that no finer level keeps';

CREATE OR REPLACE FUNCTION sketch_internal.counted_times(
  r sketch_internal.rollup, l sketch_internal.level, ranges tstzmultirange
) RETURNS tstzmultirange STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN (SELECT coalesce(range_agg(tstzrange(starts, ends)), '{}')
          FROM sketch_internal.buckets_in(r, l.number, sketch_internal.buckets_around(ranges, l.width, r.time_zone))
          WHERE events > 0);
END $$;
COMMENT ON FUNCTION sketch_internal.counted_times IS 'the buckets of a level, around a set of times, that hold counts';

CREATE OR REPLACE FUNCTION sketch_internal.times_with_counts(r sketch_internal.rollup, ranges tstzmultirange)
  RETURNS tstzmultirange STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN (SELECT range_agg(sketch_internal.at_finest_kept(r, number, sketch_internal.counted_times(r, l, ranges)))
          FROM sketch_internal.level l WHERE rollup_id = r.id);
END $$;
COMMENT ON FUNCTION sketch_internal.times_with_counts IS
  'the times, around some, that hold counts as far as the finest level that keeps them can tell';

CREATE OR REPLACE FUNCTION sketch_internal.cover_again(
  r sketch_internal.rollup, ranges tstzmultirange, is_from_source boolean
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  counted tstzmultirange;
BEGIN
  IF isempty(ranges) OR NOT EXISTS (SELECT FROM sketch_internal.coverage WHERE rollup_id = r.id) THEN
    RETURN;
  END IF;
  counted := sketch_internal.times_with_counts(r, sketch_internal.expired(r));
  UPDATE sketch_internal.coverage
  SET missing = CASE WHEN (missing - ranges) && counted THEN missing - ranges ELSE '{}' END,
      seams = CASE WHEN NOT is_from_source OR lower(ranges) >= ALL (seams) THEN seams ELSE ARRAY(
        SELECT DISTINCT seam FROM unnest(seams || lower(ranges) || upper(ranges)) seam
        WHERE seam > lower(counted)
          AND (seam <= lower(ranges) OR seam > upper(ranges) OR seam = upper(ranges) AND seam < ANY (seams))) END
  WHERE rollup_id = r.id;
END $$;
COMMENT ON FUNCTION sketch_internal.cover_again IS 'records that some expired times have been given every column anew';

CREATE OR REPLACE FUNCTION sketch_internal.store_buckets(
  r sketch_internal.rollup, level integer, ranges tstzmultirange, query text, changed tstzmultirange DEFAULT '{}',
  only_rows text DEFAULT NULL
) RETURNS void LANGUAGE plpgsql AS $$
#variable_conflict use_column
DECLARE
  l sketch_internal.level := sketch_internal.level_of(r, level);
  has_labels boolean := cardinality(sketch_internal.all_dimensions(r)) > 1;
  replaced text := coalesce(only_rows, sketch_internal.ranges_sql('bucket', ranges));
  rest text;
  overflowing timestamptz[];
BEGIN
  PERFORM sketch_internal.require_same_meaning(r) WHERE ranges && sketch_internal.misplaced(r);
  changed := sketch_internal.at_finest_kept(r, l.number, changed);
  -- The other tenants' rows are not read to count their events, and only where a bucket overflows to see if they do.
  IF only_rows IS NOT NULL THEN
    rest := format(' UNION ALL SELECT bucket, -m0, false, false FROM removed UNION ALL SELECT bucket, 0, false, true '
                   'FROM %s WHERE overflow IS NOT NULL AND bucket = ANY (%L) AND (%s) IS NOT TRUE',
      sketch_internal.level_table(r, l.number),
      ARRAY(SELECT starts FROM sketch_internal.buckets_in(r, l.number, ranges) WHERE overflows), only_rows);
  END IF;
  WITH built AS (
    SELECT * FROM sketch_internal.change_as(sketch_internal.owner_of(r.source), format(
      '%s SELECT bucket, sum(events)::bigint, bool_or(overflows), bool_or(others_overflow)
          FROM (SELECT bucket, sum(m0) AS events, count(*) > %s OR count(overflow) > 0 AS overflows,
                       false AS others_overflow
                FROM added GROUP BY bucket%s%s) tenants
          GROUP BY bucket',
      sketch_internal.replace_sql(r, l.number, replaced, query, CASE WHEN only_rows IS NOT NULL THEN 'bucket, m0' END),
      r.max_groups, CASE WHEN sketch_internal.all_dimensions(r) <> '{}' THEN ', d1' END, rest
    )) built(starts timestamptz, events bigint, overflows boolean, others_overflow boolean)
  ), written AS (
    SELECT starts, sketch.bucket_end(starts, l.width, r.time_zone) AS ends, coalesce(earlier.version, 0) + 1 AS version,
           coalesce(earlier.events, 0) AS events_before,
           coalesce(built.events, 0) + coalesce(CASE WHEN only_rows IS NOT NULL THEN earlier.events END, 0) AS events,
           has_labels AND built.overflows IS TRUE AS overflows, others_overflow IS TRUE AS others_overflow
    FROM built FULL JOIN sketch_internal.buckets_in(r, l.number, ranges) earlier USING (starts)
    WHERE built.events > 0 OR earlier.events > 0
  ), versions AS (
    INSERT INTO sketch_internal.bucket
    SELECT r.id, l.number, starts, ends, version, events, overflows OR others_overflow, now() FROM written
    ON CONFLICT (rollup_id, level, starts) DO UPDATE
    SET ends = excluded.ends, version = excluded.version, events = excluded.events, overflows = excluded.overflows,
        built_at = excluded.built_at
  ), corrections AS (
    INSERT INTO sketch_internal.correction SELECT r.id, l.number, starts, version, events_before, events, now()
    FROM written WHERE ends <= r.watermark AND tstzrange(starts, ends) && changed
  )
  SELECT array_agg(starts) INTO overflowing FROM written WHERE overflows;
  IF overflowing IS NOT NULL THEN
    PERFORM sketch_internal.collapse_overflows(
      r, l.number, format('bucket = ANY (%L) AND (%s)', overflowing, coalesce(only_rows, 'true')));
  END IF;
  PERFORM sketch_internal.store_totals(r, l.number, ranges);
END $$;
COMMENT ON FUNCTION sketch_internal.store_buckets IS
  'replaces buckets of a level, or only some whole tenants in them, by the rows of a query, raises their versions, '
  'and enters corrections where rows changed';

CREATE OR REPLACE FUNCTION sketch_internal.has_time_index(r sketch_internal.rollup)
  RETURNS boolean STABLE LANGUAGE plpgsql AS $$
DECLARE
  time_column name := (sketch_internal.time_column(r)).attname;
BEGIN
  RETURN EXISTS (
    SELECT FROM sketch_internal.member t JOIN pg_index i ON i.indrelid = t.relation AND i.indisvalid
    JOIN pg_class c ON c.oid = i.indexrelid JOIN pg_am am ON am.oid = c.relam AND am.amname = 'btree'
    JOIN pg_attribute a ON (a.attrelid, a.attnum) = (i.indrelid, i.indkey[0]) AND a.attname = time_column
    WHERE t.rollup_id = r.id AND NOT t.has_left);
END $$;
COMMENT ON FUNCTION sketch_internal.has_time_index IS
  'whether the source has a B-tree that starts with the time column';

CREATE OR REPLACE FUNCTION sketch_internal.ask_for_index(r sketch_internal.rollup) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
  IF NOT sketch_internal.has_time_index(r) THEN
    RAISE NOTICE 'table % has no B-tree index on "%"', r.source, (sketch_internal.time_column(r)).attname
      USING HINT = 'Without an index on the time column, each refresh and each ragged range reads the whole table.';
  END IF;
END $$;
COMMENT ON FUNCTION sketch_internal.ask_for_index IS 'tells the owner if the source has no such index';

CREATE OR REPLACE FUNCTION sketch_internal.rebuild_level(
  r sketch_internal.rollup, level integer, ranges tstzmultirange, changed tstzmultirange DEFAULT '{}',
  shares sketch_internal.share[] DEFAULT NULL
) RETURNS void LANGUAGE plpgsql
  -- The planner takes each time for a group of its own, and would sort every row.
  SET enable_sort = off AS $$
DECLARE
  l sketch_internal.level := sketch_internal.level_of(r, level);
  most constant integer := sketch_internal.max_ranges();
  all_ranges tstzrange[];
  middle timestamptz;
  share sketch_internal.share;
  queries text[];
  conditions text[];
BEGIN
  ranges := sketch_internal.buckets_around(ranges, l.width, r.time_zone) * l.kept;
  all_ranges := ARRAY(SELECT unnest(ranges));
  IF isempty(ranges) THEN
    RETURN;
  ELSIF cardinality(all_ranges) > most AND sketch_internal.has_time_index(r) THEN
    -- A query for more ranges would read the gaps between them. Halving spares each query a pass over whole sets.
    middle := lower(all_ranges[(cardinality(all_ranges) + most - 1) / most / 2 * most + 1]);
    PERFORM sketch_internal.rebuild_level(r, level, ranges * half, changed * half,
      (SELECT array_agg((filter, times * half)::sketch_internal.share) FROM unnest(shares)))
    FROM unnest(ARRAY[sketch_internal.span('-infinity', middle), sketch_internal.span(middle, 'infinity')]) half;
    RETURN;
  END IF;
  FOREACH share IN ARRAY coalesce(shares, ARRAY[('{}', ranges)::sketch_internal.share]) LOOP
    share.times := sketch_internal.buckets_around(share.times, l.width, r.time_zone) * ranges;
    CONTINUE WHEN isempty(share.times);
    queries := queries || sketch_internal.cover_sql(r, l.width, sketch_internal.cover(
      r, share.times, sketch_internal.levels_dividing(r, l.width, level), must_succeed => true), ARRAY[share.filter]);
    -- Naming wide lets it use the partial indexes.
    conditions := conditions || format('%s%s AND (wide OR NOT wide)',
      sketch_internal.ranges_sql('bucket', share.times), sketch_internal.filters_sql(r, ARRAY[share.filter]));
  END LOOP;
  PERFORM sketch_internal.store_buckets(r, level, ranges, array_to_string(queries, ' UNION ALL '), changed,
    only_rows => CASE WHEN shares IS NOT NULL THEN array_to_string(conditions, ' OR ') END);
END $$;
COMMENT ON FUNCTION sketch_internal.rebuild_level IS
  'rebuilds the buckets of one level around a set of times, or only some shares that together span them, '
  'from finer levels where they are kept and else from the source';

CREATE OR REPLACE FUNCTION sketch_internal.rebuild_buckets(
  r sketch_internal.rollup, ranges tstzmultirange, changed tstzmultirange DEFAULT '{}',
  shares sketch_internal.share[] DEFAULT '{}'
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  unsettled tstzmultirange := sketch_internal.unsettled(r);
  shared tstzmultirange := (SELECT coalesce(range_agg(times), '{}') FROM unnest(shares));
  l sketch_internal.level;
  spared tstzmultirange;
BEGIN
  FOR l IN SELECT * FROM sketch_internal.level WHERE rollup_id = r.id ORDER BY number LOOP
    spared := sketch_internal.expired(r) + sketch_internal.buckets_around(unsettled, l.width, r.time_zone);
    PERFORM sketch_internal.rebuild_level(r, l.number, ranges - spared, changed);
    CONTINUE WHEN isempty(shared);
    PERFORM sketch_internal.rebuild_level(r, l.number,
      shared - spared - sketch_internal.buckets_around(ranges - spared, l.width, r.time_zone), changed, shares);
  END LOOP;
END $$;
COMMENT ON FUNCTION sketch_internal.rebuild_buckets IS
  'rebuilds every level from the source around a set of times, and elsewhere the shares of some tenants, '
  'as far as it is ahead of the horizon';

CREATE OR REPLACE FUNCTION sketch_internal.request_rebuild(r sketch_internal.rollup, ranges tstzmultirange)
  RETURNS void LANGUAGE plpgsql AS $$
BEGIN
  -- DDL comes here, in connections whose library has no buckets_around.
  PERFORM sketch_internal.execute_as(sketch_internal.owner_of(r.source), format(
    'INSERT INTO %s SELECT lower(part), upper(part), false FROM unnest(%L::tstzmultirange) part',
    sketch_internal.store(r, 'notes'),
    range_agg(tstzrange(sketch.bucket_start(lower(part), width, r.time_zone),
                        sketch_internal.bucket_ceiling(upper(part), width, r.time_zone)))))
  FROM sketch_internal.level_of(r, 1), unnest(ranges) part;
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
  listed text := ', ' || sketch_internal.group_columns_sql(r);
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
    sketch_internal.late_sql(r), sketch_internal.store(r, 'late'), sketch_internal.store(r, 'changed'), appends,
    finest, r.time_zone,
    sketch_internal.bad_late_rows_sql(r, sketch_internal.expired(r)), sketch_internal.pending_changes_sql(r)
  )) late(buckets tstzmultirange, bad_rows json, changes json);
  changed := taken.buckets;
  PERFORM sketch_internal.forget_notes();
  INSERT INTO sketch_internal.reject SELECT r.id, at, digest, false, 1
  FROM json_populate_recordset(NULL::sketch_internal.reject, taken.bad_rows) ON CONFLICT DO NOTHING;
  PERFORM sketch_internal.record_rejects(r, coalesce(range_agg(sketch_internal.instant(at)), '{}'))
  FROM json_populate_recordset(NULL::sketch_internal.reject, taken.bad_rows);
  INSERT INTO sketch_internal.late_change SELECT r.id, c.starts, c.rows, c.has_moved, c.changed_at
  FROM json_populate_recordset(NULL::sketch_internal.late_change, taken.changes) c;
  FOR l IN SELECT * FROM sketch_internal.level WHERE rollup_id = r.id AND changed && kept ORDER BY number LOOP
    ranges := sketch_internal.buckets_around(changed, l.width, r.time_zone) * l.kept;
    PERFORM sketch_internal.carry_mismatches(r, l.number, ranges);
    PERFORM sketch_internal.store_buckets(r, l.number, ranges,
      sketch_internal.stored_sql(r, l.number, ranges), changed);
  END LOOP;
  -- DDL may have committed in between.
  PERFORM sketch_internal.require_same_meaning(r) WHERE changed IS NOT NULL;
END $$;
COMMENT ON FUNCTION sketch_internal.add_late_rows IS
  'merges the rows that were logged behind the horizon into their buckets';
