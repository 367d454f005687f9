-- Repairing a rollup. Callers hold its lock. Each way of mending returns NULL, or the problem that stopped it.

CREATE OR REPLACE FUNCTION sketch_internal.settle(ids bigint[], problem text, max_attempts integer) RETURNS void
  LANGUAGE plpgsql AS $$
BEGIN
  UPDATE sketch_internal.damage
  SET attempts = attempts + 1, problem = settle.problem,
      state = CASE WHEN settle.problem IS NULL THEN 'repaired' WHEN attempts + 1 >= max_attempts THEN 'abandoned'
                   ELSE 'open' END,
      closed_at = CASE WHEN settle.problem IS NULL THEN clock_timestamp() END
  WHERE id = ANY (ids);
END $$;
COMMENT ON FUNCTION sketch_internal.settle IS 'records an attempt to repair some entries';

CREATE OR REPLACE FUNCTION sketch_internal.is_still_damaged(d sketch_internal.damage)
  RETURNS boolean STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN EXISTS (SELECT FROM sketch_internal.scan_row(d.relation, d.row_id) f
                 LEFT JOIN pg_attribute a ON (a.attrelid, a.attnum) = (d.relation, f.attnum)
                 WHERE f.row_version IS NOT DISTINCT FROM d.row_version
                   AND a.attname::text IS NOT DISTINCT FROM d.column_name);
END $$;
COMMENT ON FUNCTION sketch_internal.is_still_damaged IS 'whether an entry''s row is as the scrub found it';

CREATE OR REPLACE FUNCTION sketch_internal.freeze_refilled(relation regclass) RETURNS void
  STRICT LANGUAGE c AS 'MODULE_PATHNAME', 'pg_sketch_freeze_refilled';
COMMENT ON FUNCTION sketch_internal.freeze_refilled IS
  'shows the rows of a table that was just truncated to every snapshot';

CREATE OR REPLACE FUNCTION sketch_internal.buckets_verify(
  r sketch_internal.rollup, level integer, ranges tstzmultirange
) RETURNS boolean STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN NOT EXISTS (SELECT FROM sketch_internal.query_as(sketch_internal.owner_of(r.source), format(
    'SELECT true FROM %s WHERE %s AND (false%s) LIMIT 1', sketch_internal.level_table(r, level),
    sketch_internal.ranges_sql('bucket', ranges),
    (SELECT string_agg(format(' OR NOT (%s.sketch_verify(m%s::bytea)).ok', '@extschema@', number), '')
     FROM sketch_internal.measure JOIN sketch_internal.measure_kind USING (kind) WHERE rollup_id = r.id AND is_sketch)
  )) damaged(found boolean));
END $$;
COMMENT ON FUNCTION sketch_internal.buckets_verify IS 'whether every sketch in some buckets is whole';

CREATE OR REPLACE FUNCTION sketch_internal.unsound_rows(r sketch_internal.rollup)
  RETURNS TABLE (level integer, bucket timestamptz) STABLE LANGUAGE plpgsql SET enable_seqscan = off AS $$
BEGIN
  RETURN QUERY SELECT d.level, d.bucket FROM sketch_internal.damage d WHERE d.rollup_id = r.id
    AND d.closed_at IS NULL AND NOT d.is_row_sound;
END $$;
COMMENT ON FUNCTION sketch_internal.unsound_rows IS 'where a rollup has rows that are damaged beyond their sketches';

CREATE OR REPLACE FUNCTION sketch_internal.mend_buckets(
  r sketch_internal.rollup, l sketch_internal.level, ranges tstzmultirange, in_new_file boolean
) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
  settled tstzmultirange;
  changed tstzmultirange;
  earlier sketch_internal.bucket[];
  differing record;
  pieces tstzmultirange[] := sketch_internal.cover(r, ranges, sketch_internal.levels_dividing(r, l.width, l.number));
  from_source boolean;
  problem text;
BEGIN
  IF pieces IS NULL THEN
    RETURN 'the raw rows have expired, and no finer buckets are kept';
  END IF;
  settled := ranges - sketch_internal.buckets_around(sketch_internal.noted(r), l.width, r.time_zone);
  changed := sketch_internal.noted(r, only_changes => true);
  earlier := ARRAY(SELECT sketch_internal.buckets_in(r, l.number, settled));
  FOREACH from_source IN ARRAY '{false,true}'::boolean[] LOOP
    IF from_source AND ranges && sketch_internal.expired(r) THEN
      RETURN 'the raw rows have expired, and finer buckets would not do: ' || problem;
    END IF;
    BEGIN
      IF in_new_file THEN
        PERFORM sketch_internal.execute_as(sketch_internal.owner_of(r.source),
                                           'TRUNCATE ' || sketch_internal.level_table(r, l.number));
      END IF;
      IF from_source THEN
        PERFORM sketch_internal.store_buckets(r, l.number, ranges,
          sketch_internal.cover_sql(r, l.width, ARRAY[ranges]), changed);
      -- Such a row can show another's sketch, which verifies.
      ELSIF EXISTS (SELECT FROM sketch_internal.unsound_rows(r) d WHERE d.bucket <@ pieces[d.level]) THEN
        RAISE 'one of their rows is damaged';
      ELSE
        PERFORM sketch_internal.rebuild_level(r, l.number, ranges, changed);
        SELECT coalesce(built.events, 0) AS built, coalesce(was.events, 0) AS was INTO differing
        FROM sketch_internal.buckets_in(r, l.number, settled) built FULL JOIN unnest(earlier) was USING (starts)
        WHERE coalesce(built.events, 0) <> coalesce(was.events, 0);
        IF FOUND THEN
          RAISE 'they hold % events, not %', differing.built, differing.was;
        END IF;
      END IF;
      IF NOT sketch_internal.buckets_verify(r, l.number, ranges) THEN
        RAISE 'what was written does not verify';
      END IF;
      IF in_new_file THEN
        PERFORM sketch_internal.freeze_refilled(sketch_internal.level_table(r, l.number)::regclass);
        PERFORM sketch_internal.raise_barrier(r.id);
      END IF;
      RETURN NULL;
    EXCEPTION WHEN OTHERS THEN
      IF sketch_internal.may_pass(SQLSTATE) THEN RAISE; END IF;
      problem := SQLERRM;
    END;
  END LOOP;
  RETURN problem;
END $$;
COMMENT ON FUNCTION sketch_internal.mend_buckets IS
  'rebuilds buckets of one level from finer ones if those are whole, and else from the source, and checks the result';

-- Each attempt reads all the notes, so buckets go together, and are halved only if that fails.
CREATE OR REPLACE FUNCTION sketch_internal.mend_each(
  r sketch_internal.rollup, l sketch_internal.level, buckets timestamptz[]
) RETURNS text[] LANGUAGE plpgsql AS $$
DECLARE
  half integer := cardinality(buckets) / 2;
  outcome text := sketch_internal.mend_buckets(r, l, in_new_file => false, ranges => l.kept * (
    SELECT range_agg(tstzrange(b, sketch.bucket_end(b, l.width, r.time_zone))) FROM unnest(buckets) b));
BEGIN
  IF outcome IS NULL OR half = 0 THEN
    RETURN array_fill(outcome, ARRAY[cardinality(buckets)]);
  END IF;
  RETURN sketch_internal.mend_each(r, l, buckets[:half]) || sketch_internal.mend_each(r, l, buckets[half + 1:]);
END $$;
COMMENT ON FUNCTION sketch_internal.mend_each IS 'mends some buckets, and returns what stopped each, or NULL for it';

CREATE OR REPLACE FUNCTION sketch_internal.repair_level(
  r sketch_internal.rollup, l sketch_internal.level, max_attempts integer
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  b record;
  mended record;
  ranges tstzmultirange;
  due timestamptz[];
  entries jsonb[];
  needs_new_file boolean := false;
  outcome text;
BEGIN
  FOR b IN
    SELECT bucket, array_agg(id) AS ids, bool_or(is_unreadable) AS is_unreadable, bool_and(is_row_sound) AS is_sound,
           bool_or(sketch_internal.is_still_damaged(d)) AS is_damaged
    FROM sketch_internal.damage d
    WHERE (rollup_id, level) = (r.id, l.number) AND closed_at IS NULL AND index_name IS NULL
    GROUP BY bucket HAVING min(attempts) < max_attempts ORDER BY bucket
  LOOP
    ranges := sketch_internal.span(b.bucket, sketch.bucket_end(b.bucket, l.width, r.time_zone)) * l.kept;
    BEGIN
      -- A look at one row cannot show that it shares its TOAST value.
      IF b.is_sound AND NOT b.is_damaged AND sketch_internal.buckets_verify(r, l.number, ranges) THEN
        UPDATE sketch_internal.damage SET state = 'gone', closed_at = clock_timestamp() WHERE id = ANY (b.ids);
        CONTINUE;
      END IF;
    EXCEPTION WHEN internal_error OR system_error THEN
      b.is_unreadable := true;
    END;
    -- A bucket's start can rot too.
    IF NOT b.is_sound OR isempty(ranges) OR b.bucket <> sketch.bucket_start(b.bucket, l.width, r.time_zone) THEN
      PERFORM sketch_internal.settle(b.ids, 'the row itself is damaged', max_attempts);
      needs_new_file := true;
    ELSE
      due := array_append(due, b.bucket);
      entries := array_append(entries, to_jsonb(b));
    END IF;
  END LOOP;
  FOR mended IN
    SELECT e.*, problem FROM unnest(entries, sketch_internal.mend_each(r, l, due)) tried(entry, problem),
      jsonb_to_record(entry) e(ids bigint[], is_unreadable boolean) WHERE due IS NOT NULL
  LOOP
    PERFORM sketch_internal.settle(mended.ids, mended.problem, max_attempts);
    needs_new_file := needs_new_file OR (mended.problem IS NOT NULL AND mended.is_unreadable);
  END LOOP;
  -- No row can be deleted from a page that PostgreSQL refuses to read.
  IF needs_new_file THEN
    outcome := sketch_internal.mend_buckets(r, l, l.kept, in_new_file => true);
    UPDATE sketch_internal.damage
    SET problem = 'the whole level must be rebuilt, but ' || outcome,
        state = CASE WHEN outcome IS NULL THEN 'repaired' ELSE state END,
        closed_at = CASE WHEN outcome IS NULL THEN clock_timestamp() END
    WHERE (rollup_id, level) = (r.id, l.number) AND closed_at IS NULL
      AND (outcome IS NULL OR is_unreadable OR NOT is_row_sound);
  END IF;
END $$;
COMMENT ON FUNCTION sketch_internal.repair_level IS 'mends the quarantined values of one level';

CREATE OR REPLACE FUNCTION sketch_internal.renew_totals(r sketch_internal.rollup, ids bigint[]) RETURNS void
  LANGUAGE plpgsql AS $$
BEGIN
  PERFORM sketch_internal.store_totals(r, level, buckets) FROM (
    SELECT coalesce(level, (key ->> 'level')::integer), range_agg(sketch_internal.instant(bucket))
    FROM sketch_internal.damage WHERE id = ANY (ids) AND bucket IS NOT NULL GROUP BY 1) entries(level, buckets);
END $$;
COMMENT ON FUNCTION sketch_internal.renew_totals IS 'makes the totals of the buckets of some entries again';

CREATE OR REPLACE FUNCTION sketch_internal.repair_totals(r sketch_internal.rollup) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  ids bigint[];
  can_delete boolean;
BEGIN
  SELECT array_agg(id), bool_and(is_row_sound AND NOT is_unreadable AND bucket IS NOT NULL) INTO ids, can_delete
  FROM sketch_internal.damage WHERE rollup_id = r.id AND level IS NULL AND closed_at IS NULL;
  IF can_delete THEN
    PERFORM sketch_internal.renew_totals(r, ids);
  ELSIF ids IS NOT NULL THEN
    -- An older snapshot then sees no totals, and is right without them.
    PERFORM sketch_internal.execute_as(sketch_internal.owner_of(r.source),
      'TRUNCATE ' || sketch_internal.store(r, 'totals')), sketch_internal.owe_totals(r);
  END IF;
  PERFORM sketch_internal.settle(ids, NULL, 1);
END $$;
COMMENT ON FUNCTION sketch_internal.repair_totals IS 'replaces quarantined totals, or has refreshes make them all';

CREATE OR REPLACE FUNCTION sketch_internal.mismatched_times(r sketch_internal.rollup)
  RETURNS tstzmultirange STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN (SELECT coalesce(range_agg(tstzrange(starts, ends)), '{}') FROM sketch_internal.open_mismatches(r));
END $$;
COMMENT ON FUNCTION sketch_internal.mismatched_times IS 'the times of the buckets that failed their last check';

CREATE OR REPLACE FUNCTION sketch_internal.recheck_levels(r sketch_internal.rollup, ranges tstzmultirange)
  RETURNS void LANGUAGE plpgsql AS $$
BEGIN
  PERFORM FROM unnest(sketch_internal.levels_dividing(r, NULL)) level, sketch_internal.recheck(r, level, ranges);
END $$;
COMMENT ON FUNCTION sketch_internal.recheck_levels IS 'checks every level around a set of times, final or not';

CREATE OR REPLACE FUNCTION sketch_internal.repair_mismatches(r sketch_internal.rollup)
  RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  m record;
  problem text;
  mended bigint;
  wrong tstzmultirange;
BEGIN
  IF isempty(sketch_internal.mismatched_times(r)) THEN
    RETURN;
  END IF;
  BEGIN
    -- What spoiled a sample has seldom spared the rest, or the buckets that are still open.
    PERFORM sketch_internal.recheck_levels(r, sketch_internal.span('-infinity', 'infinity'));
    mended := (SELECT count(*) FROM sketch_internal.open_mismatches(r));
    wrong := sketch_internal.mismatched_times(r) - sketch_internal.expired(r);
    -- There may be very many, so those that have their raw rows go together, unless damage is in the way.
    -- The refresh also spares each of the others a look at every note.
    IF NOT EXISTS (SELECT FROM sketch_internal.damage WHERE rollup_id = r.id AND closed_at IS NULL) THEN
      PERFORM sketch_internal.request_rebuild(r, wrong);
      r := sketch_internal.catch_up(r);
      PERFORM sketch_internal.recheck_levels(r, wrong);
    END IF;
  EXCEPTION WHEN OTHERS THEN
    IF sketch_internal.may_pass(SQLSTATE) THEN RAISE; END IF;
    -- To mend the known ones alone would make the rollup look healthy.
    RAISE WARNING 'could not check and rebuild rollup "%", so its mismatches stay: %', r.name, SQLERRM;
    RETURN;
  END;
  FOR m IN SELECT * FROM sketch_internal.open_mismatches(r) LOOP
    BEGIN
      problem := CASE
        WHEN EXISTS (SELECT FROM sketch_internal.unsound_rows(r) d
                     WHERE d.level < m.level AND d.bucket >= m.starts AND d.bucket < m.ends)
          THEN 'a row of a finer bucket is damaged'
        WHEN NOT sketch_internal.mend_mismatch(r, m.level, m.starts)
          THEN 'the raw rows have expired, or it still differs from them' END;
    EXCEPTION WHEN OTHERS THEN
      IF sketch_internal.may_pass(SQLSTATE) THEN RAISE; END IF;
      problem := SQLERRM;
    END;
    IF problem IS NOT NULL THEN
      mended := mended - 1;
      RAISE WARNING 'could not repair the mismatch in rollup "%", level %, bucket %: %',
        r.name, (sketch_internal.level_of(r, m.level)).name, m.starts, problem;
    END IF;
  END LOOP;
  IF mended > 0 THEN
    RAISE NOTICE 'rebuilt % mismatched buckets of rollup "%"', mended, r.name;
  END IF;
END $$;
COMMENT ON FUNCTION sketch_internal.repair_mismatches IS 'rebuilds the buckets that failed reconciliation';

CREATE OR REPLACE FUNCTION sketch_internal.repair_rollup(r sketch_internal.rollup, max_attempts integer)
  RETURNS regclass[] LANGUAGE plpgsql AS $$
DECLARE
  l sketch_internal.level;
BEGIN
  -- Mending a level deletes totals.
  PERFORM sketch_internal.repair_totals(r);
  -- Finest first, since the others are made of it.
  FOR l IN SELECT * FROM sketch_internal.level WHERE rollup_id = r.id ORDER BY number LOOP
    PERFORM sketch_internal.repair_level(r, l, max_attempts);
  END LOOP;
  PERFORM sketch_internal.repair_mismatches(r);
  RETURN sketch_internal.sketch_tables(r);
END $$;
COMMENT ON FUNCTION sketch_internal.repair_rollup IS 'mends a rollup, and returns the tables of its sketches';
