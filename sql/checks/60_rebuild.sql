-- Building buckets again from the source, on either side of the horizon.

CREATE OR REPLACE FUNCTION sketch_internal.rest_of_buckets(
  r sketch_internal.rollup, l sketch_internal.level, buckets tstzmultirange, ranges tstzmultirange
) RETURNS tstzmultirange[] STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN sketch_internal.cover(r, buckets - ranges, sketch_internal.levels_dividing(r, l.width, l.number));
END $$;
COMMENT ON FUNCTION sketch_internal.rest_of_buckets IS
  'where to find what some buckets hold outside a set of times; NULL if only they have it';

CREATE OR REPLACE FUNCTION sketch_internal.require_whole_buckets(r sketch_internal.rollup, ranges tstzmultirange)
  RETURNS void STABLE LANGUAGE plpgsql AS $$
DECLARE
  needed tstzmultirange := ranges;
  cut tstzmultirange;
BEGIN
  LOOP
    SELECT buckets INTO cut
    FROM sketch_internal.level l, sketch_internal.buckets_around(needed, l.width, r.time_zone) around,
         CAST(around * l.kept AS tstzmultirange) buckets
    WHERE l.rollup_id = r.id AND sketch_internal.rest_of_buckets(r, l, buckets, needed) IS NULL ORDER BY l.number;
    EXIT WHEN NOT FOUND;
    needed := needed + cut;
  END LOOP;
  IF needed <> ranges THEN
    RAISE object_not_in_prerequisite_state USING
      MESSAGE = format('cannot rebuild rollup "%s" from %s to %s, which cuts a bucket whose finer buckets are gone',
                       r.name, lower(ranges), upper(ranges)),
      HINT = format('If the source has all those rows, call sketch.rebuild(%L, %L, %L, source_is_complete => true).',
                    r.name, lower(needed), upper(needed));
  END IF;
END $$;
COMMENT ON FUNCTION sketch_internal.require_whole_buckets IS
  'refuses to rebuild a part of a bucket that cannot be taken apart, and names a range that would do';

CREATE OR REPLACE FUNCTION sketch_internal.keep_again(r sketch_internal.rollup, ranges tstzmultirange) RETURNS void
  LANGUAGE plpgsql AS $$
DECLARE
  l sketch_internal.level;
  retained tstzmultirange;
  around tstzmultirange;
  edge tstzmultirange;
BEGIN
  FOR l IN SELECT * FROM sketch_internal.level WHERE rollup_id = r.id ORDER BY number LOOP
    -- Retention spares the finer buckets under one that straddles the horizon.
    SELECT sketch_internal.span(sketch.bucket_start(
             coalesce(sketch_internal.minus(r.watermark, l.retention), '-infinity'), l.width, r.time_zone), 'infinity')
           + sketch_internal.span(min(sketch.bucket_start(r.horizon, width, r.time_zone)), r.horizon)
    INTO retained FROM sketch_internal.level WHERE rollup_id = r.id AND number > l.number AND NOT r.horizon <@ kept;
    around := sketch_internal.buckets_around(ranges, l.width, r.time_zone);
    FOR edge IN
      SELECT DISTINCT multirange(tstzrange(sketch.bucket_start(moment, l.width, r.time_zone),
                                           sketch_internal.bucket_ceiling(moment, l.width, r.time_zone)))
      FROM unnest(ARRAY[lower(ranges), upper(ranges), r.horizon]
                  || ARRAY(SELECT starts FROM sketch_internal.hash_key WHERE rollup_id = r.id)) moment
    LOOP
      -- A bucket has one key, and one that straddles the horizon must stay such that a refresh can rebuild it.
      IF sketch_internal.rest_of_buckets(r, l, edge, CASE WHEN r.horizon <@ edge THEN '{}' ELSE ranges END) IS NULL
         OR EXISTS (SELECT FROM sketch_internal.hash_key
                    WHERE rollup_id = r.id AND starts > lower(edge) AND starts < upper(edge)) THEN
        around := around - edge;
      END IF;
    END LOOP;
    UPDATE sketch_internal.level SET kept = kept + around * sketch_internal.buckets_within(retained, width, r.time_zone)
    WHERE (rollup_id, number) = (r.id, l.number);
  END LOOP;
END $$;
COMMENT ON FUNCTION sketch_internal.keep_again IS
  'has each level keep the buckets around a range that is about to be rebuilt, as far as its retention would';

CREATE OR REPLACE FUNCTION sketch_internal.forget_deleted_rows(rollup_id integer, starts timestamptz, ends timestamptz)
  RETURNS void STRICT LANGUAGE c AS 'MODULE_PATHNAME', 'pg_sketch_forget_deleted_rows';
COMMENT ON FUNCTION sketch_internal.forget_deleted_rows IS
  'tells the triggers that the rows of a range which this transaction has deleted are no longer counted';

CREATE OR REPLACE FUNCTION sketch_internal.rebuild_history(r sketch_internal.rollup, ranges tstzmultirange) RETURNS void
  LANGUAGE plpgsql AS $$
DECLARE
  finest sketch_internal.level := sketch_internal.level_of(r, 1);
  shares tstzmultirange[];
  l sketch_internal.level;
  buckets tstzmultirange;
BEGIN
  -- Under one snapshot, a late row is either read and its log entry gone, or neither. The finest table holds what was
  -- read, kept there or not, while the levels are made of it.
  PERFORM sketch_internal.read_source_once(r, format('%s, %s SELECT', sketch_internal.replace_sql(
    r, 1, sketch_internal.ranges_sql('bucket', ranges), sketch_internal.cover_sql(r, finest.width, ARRAY[ranges])),
    sketch_internal.discard_late_sql(r, ranges)));
  FOR l IN SELECT * FROM sketch_internal.level WHERE rollup_id = r.id ORDER BY number LOOP
    buckets := sketch_internal.buckets_around(ranges, l.width, r.time_zone) * l.kept;
    shares := sketch_internal.rest_of_buckets(r, l, buckets, ranges);
    shares[1] := buckets * ranges + coalesce(shares[1], '{}');
    PERFORM sketch_internal.store_buckets(r, l.number, buckets, sketch_internal.cover_sql(r, l.width, shares));
  END LOOP;
  PERFORM sketch_internal.delete_buckets(r, 1, sketch_internal.ranges_sql('bucket', ranges - finest.kept));
  PERFORM sketch_internal.cover_again(r, ranges, true), sketch_internal.record_rebuilt_rejects(r, ranges, ranges);
  DELETE FROM sketch_internal.late_change WHERE rollup_id = r.id AND starts <@ ranges;
  DELETE FROM sketch_internal.restated WHERE rollup_id = r.id AND at <@ ranges;
END $$;
COMMENT ON FUNCTION sketch_internal.rebuild_history IS
  'replaces the buckets of some expired times, and their pending late rows, by what the source has';

CREATE OR REPLACE FUNCTION sketch_internal.bucket_contents(r sketch_internal.rollup, shares tstzmultirange[])
  RETURNS TABLE (level integer, starts timestamptz, events bigint, digest numeric) STABLE LANGUAGE plpgsql AS $$
DECLARE
  listed text := sketch_internal.columns_sql(', d%s', sketch_internal.all_dimensions(r)) || (
    SELECT string_agg(format(', m%s%s', number, CASE WHEN is_sketch THEN '::bytea' END), '' ORDER BY number)
    FROM sketch_internal.measure_names(r));
BEGIN
  RETURN QUERY SELECT n, stored.* FROM generate_subscripts(shares, 1) n,
    sketch_internal.query_as(sketch_internal.owner_of(r.source), format(
      'SELECT bucket, sum(m0)::bigint, sum(hashtextextended((overflow%s)::text, 0)) FROM %s WHERE %s GROUP BY 1',
      listed, sketch_internal.level_table(r, n), sketch_internal.ranges_sql('bucket', shares[n])
    )) stored(starts timestamptz, events bigint, digest numeric);
END $$;
COMMENT ON FUNCTION sketch_internal.bucket_contents IS 'a digest of each bucket in a set of times for each level';

CREATE OR REPLACE FUNCTION sketch_internal.settle_by_rebuild(r sketch_internal.rollup, ranges tstzmultirange)
  RETURNS sketch_internal.rollup LANGUAGE plpgsql AS $$
DECLARE
  unsettled tstzmultirange := sketch_internal.unsettled(r);
BEGIN
  IF NOT unsettled && ranges THEN
    RETURN r;
  END IF;
  -- History that is part old and part new would be right under neither meaning.
  PERFORM sketch_internal.require_same_meaning(r) WHERE EXISTS (
    SELECT FROM sketch_internal.bucket b WHERE b.rollup_id = r.id AND b.events > 0
      AND sketch_internal.at_finest_kept(r, b.level, sketch_internal.span(b.starts, b.ends)) && (unsettled - ranges));
  RETURN sketch_internal.accept_meaning(r);
END $$;
COMMENT ON FUNCTION sketch_internal.settle_by_rebuild IS
  'settles a change of meaning if a range that is about to be rebuilt holds all the history that it touched';

CREATE OR REPLACE FUNCTION sketch.rebuild(
  rollup text, starts timestamptz DEFAULT '-infinity', ends timestamptz DEFAULT 'infinity',
  source_is_complete boolean DEFAULT false
) RETURNS void LANGUAGE sketch_definer AS $$
DECLARE
  asked tstzmultirange := sketch_internal.asked_range(starts, ends);
  r sketch_internal.rollup := sketch_internal.lock_rollup(rollup);
  ranges tstzmultirange := sketch_internal.buckets_around(asked, (sketch_internal.level_of(r, 1)).width, r.time_zone);
  behind tstzmultirange;
  shares tstzmultirange[];
  earlier jsonb;
BEGIN
  IF isempty(asked) THEN
    RETURN;
  ELSIF source_is_complete IS NOT TRUE AND ranges && sketch_internal.expired(r) THEN
    RAISE object_not_in_prerequisite_state USING
      MESSAGE = format('the raw rows of rollup "%s" before %s have expired', r.name, r.horizon),
      DETAIL = 'A rebuild would lose the counts of those that have been deleted.',
      HINT = format('Call sketch.rebuild(%L, starts => %L), or pass source_is_complete => true if the source still has '
                    'every row of the range.', r.name, r.horizon);
  END IF;
  PERFORM sketch_internal.use_maintenance_memory(), sketch_internal.adopt_meaning(r);
  IF source_is_complete THEN
    r := sketch_internal.settle_by_rebuild(r, ranges);
  END IF;
  behind := ranges * sketch_internal.expired(r);
  -- The caller vouches for the rows of the range, and for no others.
  IF NOT behind <@ asked THEN
    RAISE invalid_parameter_value USING
      MESSAGE = format('behind the horizon, rollup "%s" can rebuild only whole buckets', r.name),
      HINT = format('If the source has all those rows, call sketch.rebuild(%L, %L, %L, source_is_complete => true).',
                    r.name, lower(ranges), upper(ranges));
  END IF;
  PERFORM sketch_internal.require_whole_buckets(r, behind);

  shares := ARRAY(
    SELECT sketch_internal.at_finest_kept(r, number, sketch_internal.buckets_around(ranges, width, r.time_zone) * kept)
    FROM sketch_internal.level WHERE rollup_id = r.id ORDER BY number);
  earlier := (SELECT jsonb_agg(c) FROM sketch_internal.bucket_contents(r, shares) c);
  PERFORM sketch_internal.keep_again(r, ranges);
  PERFORM sketch_internal.rebuild_history(r, behind) WHERE NOT isempty(behind);
  PERFORM sketch_internal.request_rebuild(r, ranges - behind);
  PERFORM sketch_internal.consume_notes(r, lower(ranges), upper(ranges));
  PERFORM sketch_internal.require_same_meaning(r) WHERE sketch_internal.unsettled(r) && behind;

  INSERT INTO sketch_internal.correction
  SELECT r.id, b.level, b.starts, b.version, coalesce(was.events, 0), b.events, now()
  FROM jsonb_to_recordset(earlier) was(level integer, starts timestamptz, events bigint, digest numeric)
  FULL JOIN sketch_internal.bucket_contents(r, shares) built ON (built.level, built.starts) = (was.level, was.starts)
  CROSS JOIN sketch_internal.buckets_in(r, coalesce(was.level, built.level),
                                        multirange(sketch_internal.instant(coalesce(was.starts, built.starts)))) b
  WHERE was.digest IS DISTINCT FROM built.digest AND b.ends <= r.watermark ON CONFLICT DO NOTHING;
  PERFORM sketch_internal.recheck(r, m.level, m.buckets) FROM (
    SELECT o.level, range_agg(tstzrange(o.starts, o.ends)) FROM sketch_internal.open_mismatches(r) o
    WHERE tstzrange(o.starts, o.ends) && ranges GROUP BY 1) m(level, buckets);
  PERFORM sketch_internal.forget_deleted_rows(r.id, lower(behind), upper(behind));
END $$;
COMMENT ON FUNCTION sketch.rebuild IS
  'builds the buckets of a range again from the source; behind the horizon, only if that still has every row';
