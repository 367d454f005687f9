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
  RETURN sketch_internal.names_sql(sketch_internal.logged_names(r));
END $$;
COMMENT ON FUNCTION sketch_internal.logged_columns_sql IS
  'the columns of the source that the late log has, in its order';

CREATE OR REPLACE FUNCTION sketch_internal.unlogged_sql(r sketch_internal.rollup) RETURNS text
  STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN format('(SELECT %s FROM %s s WHERE sketch_store.awaits_capture(%s, s.tableoid, s.ctid))',
                sketch_internal.logged_columns_sql(r), r.source, r.id) WHERE sketch_internal.is_being_written(r);
END $$;
COMMENT ON FUNCTION sketch_internal.unlogged_sql IS 'such rows, as the late log will have them, or NULL for none';

CREATE OR REPLACE FUNCTION sketch_internal.changes_sql(r sketch_internal.rollup, ranges tstzmultirange) RETURNS text
  STABLE STRICT LANGUAGE c AS 'MODULE_PATHNAME', 'pg_sketch_changes_sql';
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

CREATE OR REPLACE FUNCTION sketch_internal.late_sql(r sketch_internal.rollup) RETURNS text
  STABLE STRICT LANGUAGE c AS 'MODULE_PATHNAME', 'pg_sketch_late_sql';
COMMENT ON FUNCTION sketch_internal.late_sql IS
  'a query for what the logs have yet to add to the finest buckets behind the horizon';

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
    concat(' UNION ALL SELECT at FROM ' || sketch_internal.timed_sql(r, sketch_internal.unlogged_sql(r),
                                                                    sketch_internal.expired(r)),
           CASE WHEN pg_relation_size(sketch_internal.store(r, 'changed')::regclass) > 0 THEN
             ' UNION ALL SELECT at FROM ' || sketch_internal.changes_sql(r, sketch_internal.expired(r))
             || ' AND pg_sketch_has_moved' END)
  )) late(ranges tstzmultirange));
END $$;
COMMENT ON FUNCTION sketch_internal.late_buckets IS
  'the finest buckets behind the horizon to which logged rows are yet to be added';

CREATE OR REPLACE FUNCTION sketch_internal.stale_buckets(r sketch_internal.rollup, level integer) RETURNS tstzmultirange
  STABLE LANGUAGE plpgsql AS $$
DECLARE
  l sketch_internal.level := sketch_internal.level_of(r, level);
BEGIN
  RETURN sketch_internal.buckets_around(
    sketch_internal.doubted(r, sketch_internal.noted(r)) + sketch_internal.late_buckets(r)
    + sketch_internal.owed_times(r, level), l.width, r.time_zone) * l.kept;
END $$;
COMMENT ON FUNCTION sketch_internal.stale_buckets IS 'the buckets of a level that the next refresh will write';

CREATE OR REPLACE FUNCTION sketch_internal.unusable_times(r sketch_internal.rollup, ranges tstzmultirange)
  RETURNS tstzmultirange STABLE LANGUAGE plpgsql AS $$
DECLARE
  doubted tstzmultirange := sketch_internal.doubted(r, sketch_internal.noted(r));
BEGIN
  IF doubted && sketch_internal.expired(r) THEN
    PERFORM sketch_internal.require_same_meaning(r) WHERE ranges && sketch_internal.unsettled(r);
  END IF;
  RETURN doubted;
END $$;
COMMENT ON FUNCTION sketch_internal.unusable_times IS
  'where the stored buckets of some tenant will not do; an error if a read of some times needs unsettled history';
