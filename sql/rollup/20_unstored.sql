-- What the stored buckets lack: noted times, and writes behind the horizon.

CREATE OR REPLACE FUNCTION sketch_internal.expired(r sketch_internal.rollup)
  RETURNS tstzmultirange IMMUTABLE LANGUAGE sql
  RETURN sketch_internal.span('-infinity', (r).horizon);
COMMENT ON FUNCTION sketch_internal.expired IS 'the times behind the horizon';

CREATE OR REPLACE FUNCTION sketch_internal.has_unfired_triggers(relation regclass) RETURNS boolean
  STRICT LANGUAGE c AS 'MODULE_PATHNAME', 'pg_sketch_has_unfired_triggers';
COMMENT ON FUNCTION sketch_internal.has_unfired_triggers IS 'whether this transaction has AFTER triggers to fire on it';

-- A user's trigger or volatile function sees rows of the running statement that the rollup's trigger has yet to note.
CREATE OR REPLACE FUNCTION sketch_internal.is_being_written(r sketch_internal.rollup) RETURNS boolean
  STABLE LANGUAGE plpgsql AS $$
BEGIN
  IF pg_current_xact_id_if_assigned() IS NULL THEN
    RETURN false;
  END IF;
  RETURN EXISTS (SELECT FROM sketch_internal.member WHERE rollup_id = r.id AND CASE
    -- The search of the queue is long, so it is spared for tables that are known to be untouched.
    WHEN pg_stat_get_xact_tuples_inserted(relation) + pg_stat_get_xact_tuples_updated(relation)
         + pg_stat_get_xact_tuples_deleted(relation) > 0 OR current_setting('track_counts') = 'off'
    THEN sketch_internal.has_unfired_triggers(relation) END);
END $$;
COMMENT ON FUNCTION sketch_internal.is_being_written IS
  'whether the caller may have written rows that have no note yet';

CREATE OR REPLACE FUNCTION sketch_internal.noted(r sketch_internal.rollup, only_changes boolean DEFAULT false)
  RETURNS tstzmultirange STABLE LANGUAGE plpgsql AS $$
BEGIN
  IF NOT only_changes AND (CASE WHEN r.is_arriving THEN sketch_internal.arrived_short(r) END
                           OR sketch_internal.is_being_written(r)) THEN
    RETURN sketch_internal.span(r.horizon, 'infinity');
  END IF;
  RETURN (SELECT coalesce(ranges, '{}') - sketch_internal.expired(r)
          FROM sketch_internal.query_as(sketch_internal.owner_of(r.source), format(
            'SELECT range_agg(tstzrange(starts, ends)) FROM (SELECT DISTINCT starts, ends FROM %s%s) notes',
            sketch_internal.store(r, 'notes'), CASE WHEN only_changes THEN ' WHERE is_change' END
          )) notes(ranges tstzmultirange));
END $$;
COMMENT ON FUNCTION sketch_internal.noted IS
  'the times for which stored buckets are out of date, and the source is right';

CREATE OR REPLACE FUNCTION sketch_store.awaits_capture(rollup_id integer, relation oid, place tid) RETURNS boolean
  STABLE STRICT COST 100 LANGUAGE c AS 'MODULE_PATHNAME', 'pg_sketch_awaits_capture';
COMMENT ON FUNCTION sketch_store.awaits_capture IS
  'whether the running statement has inserted a row behind the horizon that it has yet to log';

CREATE OR REPLACE FUNCTION sketch_internal.logged_columns_sql(r sketch_internal.rollup) RETURNS text
  STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN (SELECT string_agg(quote_ident(attname), ', ' ORDER BY attnum <> time_number, attnum)
          FROM sketch_internal.source_columns(r), (SELECT (sketch_internal.time_column(r)).attnum) t(time_number));
END $$;
COMMENT ON FUNCTION sketch_internal.logged_columns_sql IS
  'the columns of the source that the late log has, in its order';

CREATE OR REPLACE FUNCTION sketch_internal.unlogged_sql(r sketch_internal.rollup, ranges tstzmultirange) RETURNS text
  STABLE LANGUAGE plpgsql AS $$
BEGIN
  IF NOT sketch_internal.is_being_written(r) THEN
    RETURN NULL;
  END IF;
  RETURN sketch_internal.timed_sql(r, format(
    '(SELECT %s FROM %s s WHERE sketch_store.awaits_capture(%s, s.tableoid, s.ctid))',
    sketch_internal.logged_columns_sql(r), r.source, r.id), ranges);
END $$;
COMMENT ON FUNCTION sketch_internal.unlogged_sql IS 'what follows FROM to read such rows, or NULL if there can be none';

CREATE OR REPLACE FUNCTION sketch_internal.changes_sql(r sketch_internal.rollup, ranges tstzmultirange) RETURNS text
  STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN sketch_internal.timed_sql(r, format('(SELECT *, ctid FROM %s)', sketch_internal.store(r, 'changed')), ranges);
END $$;
COMMENT ON FUNCTION sketch_internal.changes_sql IS 'what follows FROM to read the log of updates behind the horizon';

CREATE OR REPLACE FUNCTION sketch_internal.pending_changes_sql(r sketch_internal.rollup) RETURNS text
  STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN format('SELECT %s AS starts, count(*) AS rows, pg_sketch_has_moved AS has_moved, '
                'max(pg_sketch_changed_at) AS changed_at FROM %s GROUP BY 1, 3',
    sketch_internal.bucket_sql(r, 'at', (sketch_internal.level_of(r, 1)).width),
    sketch_internal.changes_sql(r, sketch_internal.expired(r)));
END $$;
COMMENT ON FUNCTION sketch_internal.pending_changes_sql IS 'a query that sums up that log by bucket';

CREATE OR REPLACE FUNCTION sketch_internal.late_parts(
  r sketch_internal.rollup, ranges tstzmultirange, shape sketch_internal.shape, are_logged boolean DEFAULT false
) RETURNS text[] STABLE LANGUAGE plpgsql AS $$
DECLARE
  sound text := ' WHERE counted AND error IS NULL';
  unlogged text := CASE WHEN NOT are_logged THEN sketch_internal.unlogged_sql(r, ranges) END;
  parts text[] := ARRAY[sketch_internal.source_sql(r, ranges, shape, 'late_rows')];
BEGIN
  IF unlogged IS NOT NULL THEN
    parts := parts || sketch_internal.aggregate_sql(r, shape,
      sketch_internal.evaluated_sql(r, unlogged) || sound || sketch_internal.filters_sql(r, shape.filters));
  END IF;
  -- A row that has moved takes its count and its sums along. No sketch can give it up.
  IF are_logged OR pg_relation_size(sketch_internal.store(r, 'changed')::regclass) > 0 THEN
    parts := parts || sketch_internal.aggregate_sql(r, shape,
      sketch_internal.evaluated_sql(r, sketch_internal.changes_sql(r, ranges) || ' AND pg_sketch_has_moved')
      || sound || sketch_internal.filters_sql(r, shape.filters),
      (SELECT string_agg(format(', %s AS m%s', CASE WHEN k.is_sketch THEN 'NULL::' || k.stored_type
                                               ELSE '-' || format(k.build_sql, 'm' || m.number) END, m.number),
                         '' ORDER BY array_position(shape.measures, m.number))
       FROM sketch_internal.measure m JOIN sketch_internal.measure_kind k USING (kind)
       WHERE m.rollup_id = r.id AND m.number = ANY (shape.measures)));
  END IF;
  RETURN parts;
END $$;
COMMENT ON FUNCTION sketch_internal.late_parts IS
  'the queries for what is yet to be added to buckets behind the horizon';

CREATE OR REPLACE FUNCTION sketch_internal.late_buckets(r sketch_internal.rollup) RETURNS tstzmultirange
  STABLE LANGUAGE plpgsql AS $$
DECLARE
  width interval;
BEGIN
  IF r.horizon = '-infinity' THEN
    RETURN '{}';
  END IF;
  width := (sketch_internal.level_of(r, 1)).width;
  -- Only times are read, so no row can make this raise.
  RETURN (SELECT coalesce(ranges, '{}') FROM sketch_internal.query_as(sketch_internal.owner_of(r.source), format(
    'SELECT range_agg(tstzrange(bucket, sketch.bucket_end(bucket, %L, %L))) '
    'FROM (SELECT DISTINCT %s FROM (SELECT at FROM %s WHERE at < %L%s) rows) late(bucket)',
    width, r.time_zone, sketch_internal.bucket_sql(r, 'at', width), sketch_internal.store(r, 'late_rows'), r.horizon,
    concat(' UNION ALL SELECT at FROM ' || sketch_internal.unlogged_sql(r, sketch_internal.expired(r)),
           CASE WHEN pg_relation_size(sketch_internal.store(r, 'changed')::regclass) > 0 THEN
             ' UNION ALL SELECT at FROM ' || sketch_internal.changes_sql(r, sketch_internal.expired(r))
             || ' AND pg_sketch_has_moved' END)
  )) late(ranges tstzmultirange));
END $$;
COMMENT ON FUNCTION sketch_internal.late_buckets IS
  'the finest buckets behind the horizon to which logged rows are yet to be added';
