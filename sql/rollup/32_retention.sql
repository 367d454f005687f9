-- Moving the horizon, and dropping the buckets that have outlived their level.

CREATE OR REPLACE FUNCTION sketch_internal.await_writers(relation regclass) RETURNS void
  STRICT LANGUAGE c AS 'MODULE_PATHNAME', 'pg_sketch_await_writers';
COMMENT ON FUNCTION sketch_internal.await_writers IS
  'waits for the transactions that are writing a table now, holding up no new one';

CREATE OR REPLACE FUNCTION sketch_internal.outwait_writers(notes regclass, is_patient boolean) RETURNS void
  LANGUAGE plpgsql AS $$
DECLARE
  awaited text[];
BEGIN
  LOOP
    awaited := ARRAY(SELECT virtualtransaction FROM pg_locks
                     WHERE relation = notes AND mode = 'RowExclusiveLock' AND pid IS DISTINCT FROM pg_backend_pid()
                       AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
                       AND (awaited IS NULL OR virtualtransaction = ANY (awaited)));
    EXIT WHEN awaited = '{}';
    PERFORM sketch_internal.give_way_to_writers(notes);
    BEGIN
      PERFORM sketch_internal.await_writers(notes);
      EXIT;
    EXCEPTION WHEN lock_not_available THEN
      IF NOT (is_patient AND sketch_internal.may_wait()) THEN
        RAISE;
      END IF;
    END;
  END LOOP;
END $$;
COMMENT ON FUNCTION sketch_internal.outwait_writers IS
  'as await_writers, a little at a time, so that it can give way to a writer that comes to wait for this transaction';

CREATE OR REPLACE FUNCTION sketch_internal.seam(
  r sketch_internal.rollup, l sketch_internal.level, ignored integer[] DEFAULT '{}'
) RETURNS tstzmultirange[] STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN sketch_internal.cover(
    r, sketch_internal.span(sketch.bucket_start(r.horizon, l.width, r.time_zone), r.horizon) * l.kept,
    ARRAY(SELECT n FROM unnest(sketch_internal.levels_dividing(r, l.width, l.number)) n WHERE n <> ALL (ignored)));
END $$;
COMMENT ON FUNCTION sketch_internal.seam IS
  'the finer buckets needed to rebuild the bucket of a level that straddles the horizon; NULL if they are not kept';

CREATE OR REPLACE FUNCTION sketch_internal.usable_horizon(
  r sketch_internal.rollup, before timestamptz, ignored integer[] DEFAULT '{}'
) RETURNS timestamptz STABLE LANGUAGE plpgsql AS $$
DECLARE
  width interval;
BEGIN
  -- Rounding down would leave rows unprotected that the user is about to delete.
  SELECT greatest(r.horizon, sketch_internal.bucket_ceiling(before, l.width, r.time_zone)) INTO r.horizon
  FROM sketch_internal.level l WHERE l.rollup_id = r.id AND l.number <> ALL (ignored) ORDER BY l.number LIMIT 1;
  LOOP
    SELECT l.width INTO width FROM sketch_internal.level l
    WHERE l.rollup_id = r.id AND l.number <> ALL (ignored) AND sketch_internal.seam(r, l, ignored) IS NULL
    ORDER BY l.number LIMIT 1;
    EXIT WHEN NOT FOUND;
    r.horizon := sketch.bucket_end(r.horizon, width, r.time_zone);
  END LOOP;
  RETURN r.horizon;
END $$;
COMMENT ON FUNCTION sketch_internal.usable_horizon IS
  'the first boundary, at or after a time, of the finest level that is kept there and not ignored';

-- Writers read the fence without a snapshot, so they see a new horizon before it commits. Behind it they log both a
-- note and the row's values: the note serves if they commit before the move, the values if after.
CREATE OR REPLACE FUNCTION sketch_internal.move_horizon(
  r sketch_internal.rollup, target timestamptz, may_block_writers boolean
) RETURNS sketch_internal.rollup LANGUAGE plpgsql AS $$
DECLARE
  owner oid := sketch_internal.owner_of(r.source);
  attempts integer := 0;
BEGIN
  IF target = r.horizon THEN
    RETURN r;
  END IF;
  PERFORM sketch_internal.execute_as(owner,
      format('UPDATE %s SET horizon = %L', sketch_internal.store(r, 'fence'), target));
  PERFORM sketch_internal.forget_notes();
  PERFORM sketch_internal.outwait_writers(sketch_internal.store(r, 'notes')::regclass, may_block_writers);
  LOOP
    PERFORM sketch_internal.consume_notes(r, '-infinity', target);
    -- If one snapshot shows no note, the rows that it shows as logged are in the buckets, and no others are.
    EXIT WHEN (SELECT settled FROM sketch_internal.change_as(owner, format(
      'WITH counted AS (DELETE FROM %s WHERE at >= %L), followed AS (DELETE FROM %5$s WHERE ctid IN (%6$s)) '
      'SELECT NOT EXISTS (SELECT FROM %3$s WHERE starts < %4$L AND ends > %2$L)',
      sketch_internal.store(r, 'late_rows'), r.horizon, sketch_internal.store(r, 'notes'), target,
      sketch_internal.store(r, 'changed'),
      'SELECT ctid FROM ' || sketch_internal.changes_sql(r, sketch_internal.span(r.horizon, 'infinity'))
    )) notes(settled boolean));
    attempts := attempts + 1;
    IF attempts = 5 AND may_block_writers THEN
      PERFORM sketch_internal.give_way_to_writers(sketch_internal.store(r, 'notes')::regclass);
      PERFORM sketch_internal.execute_as(owner, format('LOCK %s IN SHARE MODE', sketch_internal.store(r, 'notes')));
    ELSIF attempts = 5 THEN
      RAISE lock_not_available;
    END IF;
  END LOOP;
  PERFORM sketch_internal.require_same_meaning(r);
  UPDATE sketch_internal.rollup SET horizon = target, watermark = greatest(watermark, target)
  WHERE id = r.id RETURNING * INTO r;
  RETURN r;
END $$;
COMMENT ON FUNCTION sketch_internal.move_horizon IS
  'freezes the buckets before a time, losing no concurrent write and counting none twice';

CREATE OR REPLACE FUNCTION sketch_internal.keep_only(
  r sketch_internal.rollup, l sketch_internal.level, ranges tstzmultirange
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  dropped tstzmultirange := l.kept - ranges;
BEGIN
  IF isempty(dropped) THEN
    RETURN;
  END IF;
  PERFORM sketch_internal.require_same_meaning(r);
  UPDATE sketch_internal.level SET kept = kept - dropped WHERE rollup_id = r.id AND number = l.number;
  UPDATE sketch_internal.owed_buckets SET times = times - dropped WHERE (rollup_id, level) = (r.id, l.number);
  DELETE FROM sketch_internal.bucket
  WHERE rollup_id = r.id AND level = l.number
    AND starts >= lower(dropped) AND starts < upper(dropped) AND starts <@ dropped;
  PERFORM sketch_internal.delete_buckets(r, l.number, sketch_internal.ranges_sql('bucket', dropped));
END $$;
COMMENT ON FUNCTION sketch_internal.keep_only IS
  'drops the buckets of a level outside a set of times; reads then refuse rather than count less';

CREATE OR REPLACE FUNCTION sketch_internal.family(source regclass) RETURNS SETOF sketch_internal.rollup
  STABLE LANGUAGE plpgsql AS $$
DECLARE
  sources oid[] := ARRAY[source];
  reached oid[];
BEGIN
  LOOP
    WITH RECURSIVE above(relation) AS (
      SELECT unnest(sketch_internal.descendants(sources::regclass[]))::oid
      UNION SELECT inhparent FROM pg_inherits JOIN above ON inhrelid = relation)
    SELECT array_agg(r.source::oid) INTO reached FROM sketch_internal.rollup r WHERE r.source::oid IN (TABLE above);
    EXIT WHEN reached IS NULL OR reached <@ sources;
    sources := reached;
  END LOOP;
  RETURN QUERY SELECT * FROM sketch_internal.rollup r WHERE r.source::oid = ANY (reached) ORDER BY r.id;
END $$;
COMMENT ON FUNCTION sketch_internal.family IS
  'the rollups that share rows with a table, or with each other, and so must agree on what has expired';

CREATE OR REPLACE FUNCTION sketch_internal.lock_family(source regclass) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  locked integer[] := '{}';
  wanted integer[];
BEGIN
  -- Whoever held a lock may have added a rollup.
  LOOP
    wanted := ARRAY(SELECT id FROM sketch_internal.family(source));
    EXIT WHEN wanted <@ locked;
    PERFORM FROM sketch_internal.rollup WHERE id = ANY (wanted) ORDER BY id FOR NO KEY UPDATE;
    locked := wanted;
  END LOOP;
END $$;
COMMENT ON FUNCTION sketch_internal.lock_family IS 'locks a family of rollups, in the order of their ids';

CREATE OR REPLACE FUNCTION sketch_internal.expiry_of(
  source regclass, OUT purged_before timestamptz, OUT safe_before timestamptz
) STABLE LANGUAGE plpgsql AS $$
BEGIN
  SELECT max(coalesce(e.purged_before, r.horizon)), min(r.horizon) INTO purged_before, safe_before
  FROM sketch_internal.family(source) r LEFT JOIN sketch_internal.expiry e ON e.rollup_id = r.id;
  safe_before := least(safe_before, purged_before);
END $$;
COMMENT ON FUNCTION sketch_internal.expiry_of IS
  'up to when rows of a table may be gone, and up to when that costs no rollup a count; they differ while one lags';

CREATE OR REPLACE FUNCTION sketch_internal.has_lost_rows(r sketch_internal.rollup, ranges tstzmultirange)
  RETURNS boolean STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN EXISTS (
    SELECT FROM (SELECT sum(events) AS events, range_agg(tstzrange(starts, ends)) AS buckets FROM sketch_internal.bucket
                 WHERE rollup_id = r.id AND tstzrange(starts, ends) <@ ranges GROUP BY level) stored,
      sketch_internal.query_as(sketch_internal.owner_of(r.source),
        'SELECT count(*) FROM ' || sketch_internal.rows_sql(r, buckets),
        hides_errors => NOT sketch_internal.may_read_source(r)) raw(events bigint)
    WHERE raw.events < stored.events);
END $$;
COMMENT ON FUNCTION sketch_internal.has_lost_rows IS 'whether a rollup counts more rows in some times than are left';

CREATE OR REPLACE FUNCTION sketch_internal.disown_times(r sketch_internal.rollup, ranges tstzmultirange) RETURNS void
  LANGUAGE plpgsql AS $$
BEGIN
  PERFORM sketch_internal.keep_only(r, l, l.kept - sketch_internal.buckets_around(ranges, l.width, r.time_zone))
  FROM sketch_internal.level l WHERE l.rollup_id = r.id;
  RAISE NOTICE 'rollup "%" cannot answer for times before %, whose raw rows may have been purged', r.name, upper(ranges)
    USING HINT = format('If they are all still there, call sketch.rebuild(%L, source_is_complete => true).', r.name);
END $$;
COMMENT ON FUNCTION sketch_internal.disown_times IS 'has questions about some times raise an error, not count less';

CREATE OR REPLACE FUNCTION sketch_internal.move_horizons(source regclass, before timestamptz, may_block_writers boolean)
  RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  purged timestamptz;
  missed tstzmultirange;
  r sketch_internal.rollup;
BEGIN
  PERFORM sketch_internal.lock_family(source);
  purged := (sketch_internal.expiry_of(source)).purged_before;
  FOR r IN
    SELECT * FROM sketch_internal.family(source) f
    WHERE horizon < greatest(before, purged) AND (before > purged OR sketch_internal.may_manage(f))
  LOOP
    r := sketch_internal.lock_rollup(r.name);
    -- It was left behind by an earlier release, or its table has only now joined the others.
    missed := sketch_internal.span(r.horizon, purged);
    IF NOT EXISTS (SELECT FROM sketch_internal.family(source) f WHERE NOT isempty(missed) AND f.id <> r.id
                     AND sketch_internal.has_lost_rows(f, missed * sketch_internal.expired(f))) THEN
      missed := '{}';
    END IF;
    r := sketch_internal.move_horizon(r, sketch_internal.usable_horizon(r, greatest(before, purged)),
      may_block_writers);
    PERFORM sketch_internal.disown_times(r, missed) WHERE NOT isempty(missed);
  END LOOP;
  -- Each has rounded up in its own way. Were that taken for a purge, they would push each other on for ever.
  IF before > purged THEN
    purged := (SELECT min(horizon) FROM sketch_internal.family(source));
  END IF;
  INSERT INTO sketch_internal.expiry SELECT id, purged FROM sketch_internal.family(source)
  ON CONFLICT (rollup_id) DO UPDATE SET purged_before = excluded.purged_before;
END $$;
COMMENT ON FUNCTION sketch_internal.move_horizons IS
  'moves the horizon of every rollup of a family to its first boundary from a time on, or from what has expired';

CREATE OR REPLACE FUNCTION sketch_internal.inherit_expiry(r sketch_internal.rollup) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  purged timestamptz := (sketch_internal.expiry_of(r.source)).purged_before;
BEGIN
  IF purged > '-infinity' THEN
    r.horizon := sketch_internal.bucket_ceiling(purged, (sketch_internal.level_of(r, 1)).width, r.time_zone);
    PERFORM sketch_internal.disown_times(r, sketch_internal.expired(r));
    PERFORM sketch_internal.move_horizon(known, sketch_internal.usable_horizon(known, purged), true)
    FROM sketch_internal.rollup known WHERE id = r.id;
    INSERT INTO sketch_internal.expiry VALUES (r.id, purged);
  END IF;
END $$;
COMMENT ON FUNCTION sketch_internal.inherit_expiry IS 'starts a new rollup where the rows of its source are complete';

CREATE OR REPLACE FUNCTION sketch_internal.due_horizon(r sketch_internal.rollup) RETURNS timestamptz
  LANGUAGE plpgsql AS $$
DECLARE
  known record := sketch_internal.expiry_of(r.source);
  due timestamptz := greatest(known.purged_before, sketch_internal.minus(clock_timestamp(), r.source_retention));
BEGIN
  RETURN CASE WHEN due > known.safe_before THEN due END;
END $$;
COMMENT ON FUNCTION sketch_internal.due_horizon IS
  'where a refresh should move horizons, by source_retention or for a rollup that lags; NULL if they can stay';

CREATE OR REPLACE FUNCTION sketch_internal.follow_source_retention(r sketch_internal.rollup)
  RETURNS sketch_internal.rollup LANGUAGE plpgsql SET lock_timeout = '500ms' AS $$
BEGIN
  PERFORM sketch_internal.move_horizons(r.source, due, false) FROM sketch_internal.due_horizon(r) due
  WHERE due IS NOT NULL;
  RETURN (SELECT known FROM sketch_internal.rollup known WHERE id = r.id);
EXCEPTION WHEN lock_not_available THEN
  RAISE WARNING 'the horizon of rollup "%" stays where it is, because open transactions may still write behind it',
    r.name USING HINT = 'The next refresh tries again; sketch.expire waits for them.';
  RETURN r;
WHEN OTHERS THEN
  IF sketch_internal.may_pass(SQLSTATE) THEN RAISE; END IF;
  -- A broken rollup must not stop the refreshes of its family.
  RAISE WARNING 'the horizon of rollup "%" stays where it is, because a rollup of the same rows cannot follow: %',
    r.name, SQLERRM USING HINT = 'See problem in sketch.rollups. The next refresh tries again.';
  RETURN r;
END $$;
COMMENT ON FUNCTION sketch_internal.follow_source_retention IS
  'moves the horizons that are due, unless that means waiting long';

CREATE OR REPLACE FUNCTION sketch_internal.apply_retention(r sketch_internal.rollup) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  l sketch_internal.level;
  retained tstzmultirange;
BEGIN
  IF sketch_internal.changed_meaning(r) IS NOT NULL THEN
    RETURN;
  END IF;
  r := sketch_internal.follow_source_retention(r);
  FOR l IN
    SELECT * FROM sketch_internal.level WHERE rollup_id = r.id AND retention IS NOT NULL ORDER BY number DESC
  LOOP
    retained := sketch_internal.span(
        sketch.bucket_start(sketch_internal.minus(r.watermark, l.retention), l.width, r.time_zone), 'infinity')
      + (SELECT coalesce(range_agg((sketch_internal.seam(r, coarser))[l.number]), '{}')
         FROM sketch_internal.level coarser WHERE coarser.rollup_id = r.id AND coarser.number > l.number)
      -- What a new level is yet to be made of.
      + (SELECT coalesce(range_agg(sketch_internal.owed_times(r, number) - kept), '{}') FROM sketch_internal.level
         WHERE rollup_id = r.id AND number > l.number AND sketch_internal.divides(l.width, width));
    -- To give up times that are empty would free nothing, and leave a hole in a young rollup.
    PERFORM sketch_internal.keep_only(r, l, retained)
    WHERE EXISTS (SELECT FROM sketch_internal.buckets_in(r, l.number, l.kept - retained) WHERE events > 0);
  END LOOP;
END $$;
COMMENT ON FUNCTION sketch_internal.apply_retention IS
  'moves the horizon by source_retention, and drops buckets that have outlived their level''s retention';

CREATE OR REPLACE FUNCTION sketch.expire(rollup text, before timestamptz)
  RETURNS timestamptz LANGUAGE sketch_definer AS $$
DECLARE
  r sketch_internal.rollup := sketch_internal.owned_rollup(rollup);
BEGIN
  before := sketch_internal.past_moment(before);
  PERFORM sketch_internal.require_read_committed(r), sketch_internal.lock_family(r.source);
  PERFORM sketch_internal.catch_up(sketch_internal.lock_rollup(r.name));
  PERFORM sketch_internal.move_horizons(r.source, before, true);
  RETURN nullif((sketch_internal.expiry_of(r.source)).safe_before, '-infinity');
END $$;
COMMENT ON FUNCTION sketch.expire IS
  'refreshes, then moves and returns the horizon, behind which raw rows may go and their counts stay in every rollup';
