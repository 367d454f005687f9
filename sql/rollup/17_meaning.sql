-- Whether stored buckets still mean what a build would: the definitions and the zone's rules can change under them.

CREATE OR REPLACE FUNCTION sketch_internal.zone_stretches(time_zone text) RETURNS jsonb
  STABLE STRICT LANGUAGE c AS 'MODULE_PATHNAME', 'pg_sketch_zone_stretches';
COMMENT ON FUNCTION sketch_internal.zone_stretches IS
  'the offsets of a zone as this backend knows them, each as [starts, ends, offset] in seconds since 2000';

CREATE OR REPLACE FUNCTION sketch_internal.zone_hash(time_zone text) RETURNS bigint
  STABLE STRICT LANGUAGE c AS 'MODULE_PATHNAME', 'pg_sketch_zone_hash';
COMMENT ON FUNCTION sketch_internal.zone_hash IS 'a hash of zone_stretches, worked out once in each backend';

CREATE OR REPLACE FUNCTION sketch_internal.zone_offsets(stretches jsonb)
  RETURNS TABLE (utc_offset interval, times tstzmultirange) IMMUTABLE LANGUAGE plpgsql AS $$
DECLARE
  year_2000 constant bigint := 946684800;
BEGIN
  RETURN QUERY SELECT make_interval(secs => (s -> 2)::integer),
    range_agg(tstzrange(coalesce(to_timestamp(year_2000 + (s ->> 0)::bigint), '-infinity'),
                        coalesce(to_timestamp(year_2000 + (s ->> 1)::bigint), 'infinity')))
  FROM jsonb_array_elements(stretches) s GROUP BY 1;
END $$;
COMMENT ON FUNCTION sketch_internal.zone_offsets IS 'each offset in a result of zone_stretches, with its times';

CREATE OR REPLACE FUNCTION sketch_internal.zone_shifts(r sketch_internal.rollup, stretches jsonb)
  RETURNS TABLE (shift interval, times tstzmultirange) STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN QUERY
  SELECT greatest(was.utc_offset - known.utc_offset, known.utc_offset - was.utc_offset), was.times * known.times
  FROM sketch_internal.zone_offsets(stretches) was
  JOIN sketch_internal.zone_offsets(sketch_internal.zone_stretches(r.time_zone)) known
    ON was.utc_offset <> known.utc_offset AND was.times && known.times;
END $$;
COMMENT ON FUNCTION sketch_internal.zone_shifts IS
  'by how much, and when, some stored rules of a rollup''s zone differ from this backend''s';

CREATE OR REPLACE FUNCTION sketch_internal.widened(ranges tstzmultirange, margin interval) RETURNS tstzmultirange
  STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN (SELECT coalesce(range_agg(tstzrange(lower(part) - margin, upper(part) + margin)), ranges)
          FROM unnest(ranges) part WHERE margin IS NOT NULL);
END $$;
COMMENT ON FUNCTION sketch_internal.widened IS 'a set of times with a margin, if any, around each part';

CREATE OR REPLACE FUNCTION sketch_internal.zone_changes(r sketch_internal.rollup, stretches jsonb)
  RETURNS tstzmultirange STABLE LANGUAGE plpgsql AS $$
DECLARE
  -- A boundary moves by as much as the offset does, and so can leave the times whose offset changed.
  changed tstzmultirange := (SELECT coalesce(range_agg(sketch_internal.widened(times, shift + '1 second')), '{}')
                             FROM sketch_internal.zone_shifts(r, stretches));
BEGIN
  -- Rules repeat for ever, and few rows lie in the future.
  RETURN changed + sketch_internal.span(lower(changed * sketch_internal.span(now(), 'infinity')), 'infinity');
END $$;
COMMENT ON FUNCTION sketch_internal.zone_changes IS
  'the times whose buckets those differences can touch';

CREATE OR REPLACE FUNCTION sketch_internal.same_wall_clock(
  r sketch_internal.rollup, stretches jsonb, moments timestamptz[]
) RETURNS TABLE (was timestamptz, becomes timestamptz) STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN QUERY
  SELECT moment, CASE WHEN shown = sketch_internal.wall_clock(moment, r.time_zone) OR shown IS NULL THEN moment
                      ELSE sketch_store.instant(shown, r.time_zone) END
  FROM unnest(moments) moment LEFT JOIN sketch_internal.zone_offsets(stretches) ON moment <@ times,
       CAST(moment AT TIME ZONE 'UTC' + utc_offset AS timestamp) shown;
END $$;
COMMENT ON FUNCTION sketch_internal.same_wall_clock IS
  'when the clocks now show what they did at each of some moments under stored rules';

CREATE OR REPLACE FUNCTION sketch_internal.realigned(
  r sketch_internal.rollup, edge timestamptz, width interval, times tstzrange
) RETURNS timestamptz IMMUTABLE LANGUAGE plpgsql AS $$
DECLARE
  before timestamptz := sketch.bucket_start(edge, width, r.time_zone);
  after timestamptz := sketch.bucket_end(edge, width, r.time_zone);
BEGIN
  RETURN CASE WHEN edge = before OR NOT edge <@ times THEN edge
              WHEN edge - before < after - edge THEN before ELSE after END;
END $$;
COMMENT ON FUNCTION sketch_internal.realigned IS 'the boundary nearest to a moment, if that is among some times';

CREATE OR REPLACE FUNCTION sketch_internal.aligned(
  r sketch_internal.rollup, ranges tstzmultirange, width interval, times tstzrange DEFAULT '(,)'
) RETURNS tstzmultirange IMMUTABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN (SELECT coalesce(range_agg(sketch_internal.span(
            sketch_internal.realigned(r, lower(part), width, times),
            sketch_internal.realigned(r, upper(part), width, times))), '{}')
          FROM unnest(ranges) part);
END $$;
COMMENT ON FUNCTION sketch_internal.aligned IS 'a set of times with each edge realigned';

CREATE OR REPLACE FUNCTION sketch_internal.meaning_of(r sketch_internal.rollup, subject text, is_history boolean)
  RETURNS sketch_internal.meaning STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN (SELECT m FROM sketch_internal.meaning m
          WHERE (m.rollup_id, m.subject, m.is_history) = (r.id, meaning_of.subject, meaning_of.is_history));
END $$;
COMMENT ON FUNCTION sketch_internal.meaning_of IS 'a row of table meaning; NULL if the subject cannot change';

CREATE OR REPLACE FUNCTION sketch_internal.misplaced(r sketch_internal.rollup) RETURNS tstzmultirange
  STABLE LANGUAGE plpgsql AS $$
DECLARE
  stretches jsonb;
  changed tstzmultirange;
  behind tstzmultirange;
BEGIN
  SELECT detail INTO stretches FROM sketch_internal.meaning_of(r, 'zone', true)
  WHERE r.horizon > '-infinity' AND hash IS NOT NULL AND hash <> sketch_internal.zone_hash(r.time_zone);
  IF NOT FOUND THEN
    RETURN '{}';
  END IF;
  changed := sketch_internal.zone_changes(r, stretches);
  behind := changed * sketch_internal.span('-infinity', r.horizon);
  IF NOT r.horizon <@ changed AND NOT EXISTS (
    SELECT FROM sketch_internal.bucket
    WHERE rollup_id = r.id AND events > 0 AND starts < upper(behind) AND tstzrange(starts, ends) && behind) THEN
    RETURN '{}';
  END IF;
  -- Rows that give their time by the wall clock have moved with it, and so expired rows can lie ahead of the horizon.
  RETURN behind + sketch_internal.span(r.horizon, (
    SELECT becomes FROM sketch_internal.same_wall_clock(r, stretches, ARRAY[r.horizon])
    WHERE sketch_internal.is_wall_clock(r.time_type)));
END $$;
COMMENT ON FUNCTION sketch_internal.misplaced IS
  'the expired times whose buckets were cut under other rules of the zone; nothing may read or write those';

CREATE OR REPLACE FUNCTION sketch_internal.redefined_since_history(r sketch_internal.rollup) RETURNS text
  STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN (SELECT string_agg(DISTINCT label, ' and ')
          FROM sketch_internal.redefined((sketch_internal.meaning_of(r, 'definitions', true)).detail,
                                         (sketch_internal.meaning_of(r, 'definitions', false)).detail)
          -- A predicate leaves no bucket for the rows that it turned away.
          HAVING CASE WHEN count(*) > 0 THEN
            EXISTS (SELECT FROM sketch_internal.level
                    WHERE rollup_id = r.id AND r.predicate IS NOT NULL AND lower(kept) < r.horizon)
            OR EXISTS (SELECT FROM sketch_internal.bucket
                       WHERE rollup_id = r.id AND events > 0 AND starts < r.horizon AND ends <= r.horizon) END);
END $$;
COMMENT ON FUNCTION sketch_internal.redefined_since_history IS
  'the objects that have changed since the buckets behind the horizon were counted, or NULL';

CREATE OR REPLACE FUNCTION sketch_internal.unsettled(r sketch_internal.rollup) RETURNS tstzmultirange
  STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN sketch_internal.misplaced(r) + CASE WHEN sketch_internal.redefined_since_history(r) IS NULL THEN '{}'
                                             ELSE sketch_internal.span('-infinity', r.horizon) END;
END $$;
COMMENT ON FUNCTION sketch_internal.unsettled IS 'the expired times that were counted under another meaning';

CREATE OR REPLACE FUNCTION sketch_internal.recut(r sketch_internal.rollup) RETURNS tstzmultirange
  STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN coalesce((
    -- Beside misplaced history, a refresh has passed over the buckets at the horizon.
    SELECT (sketch_internal.zone_changes(r, ahead.detail) + sketch_internal.span(r.horizon,
              CASE WHEN ahead.hash <> behind.hash THEN r.horizon + interval '48 hours' END))
           * sketch_internal.span(r.horizon, 'infinity')
    FROM sketch_internal.meaning_of(r, 'zone', false) ahead, sketch_internal.meaning_of(r, 'zone', true) behind
    WHERE ahead.hash IS NOT NULL AND ahead.hash <> sketch_internal.zone_hash(r.time_zone)), '{}');
END $$;
COMMENT ON FUNCTION sketch_internal.recut IS
  'the times ahead of the horizon whose buckets were cut under other rules of the zone, and are not yet noted';

CREATE OR REPLACE FUNCTION sketch_internal.doubted(r sketch_internal.rollup, noted tstzmultirange)
  RETURNS tstzmultirange STABLE LANGUAGE plpgsql AS $$
DECLARE
  m record;
  definitions bigint;
  differs boolean := false;
BEGIN
  FOR m IN SELECT subject, hash, slack FROM sketch_internal.meaning WHERE rollup_id = r.id LOOP
    IF m.subject = 'definitions' THEN
      definitions := coalesce(definitions, m.hash);
      differs := differs OR m.hash <> definitions;
    ELSE
      differs := differs OR m.hash <> sketch_internal.zone_hash(r.time_zone);
    END IF;
    IF m.slack IS NOT NULL THEN
      noted := sketch_internal.widened(noted, m.slack) * sketch_internal.span(r.horizon, 'infinity');
    END IF;
  END LOOP;
  IF differs THEN
    RETURN noted + sketch_internal.unsettled(r) + sketch_internal.recut(r);
  END IF;
  RETURN noted;
END $$;
COMMENT ON FUNCTION sketch_internal.doubted IS
  'the noted times, and all others whose stored buckets a read must not use; one look-up if all is well';

CREATE OR REPLACE FUNCTION sketch_internal.changed_meaning(r sketch_internal.rollup) RETURNS text
  STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN nullif(concat_ws(' and ', sketch_internal.redefined_since_history(r), CASE
           WHEN NOT isempty(sketch_internal.misplaced(r))
             THEN 'the rules of time zone ' || sketch_internal.zone_of(r.time_zone) END), '')
         || format(' changed after the rows before %s were counted', r.horizon);
END $$;
COMMENT ON FUNCTION sketch_internal.changed_meaning IS 'why the history of a rollup cannot be trusted, or NULL';

CREATE OR REPLACE FUNCTION sketch_internal.settling_hint(r sketch_internal.rollup) RETURNS text STABLE LANGUAGE sql
  RETURN format('Undo the change; or, if the source still has all those rows, call sketch.rebuild(%1$L, '
                'source_is_complete => true); or keep them as first counted with sketch.accept_history(%1$L).',
                (r).name)
    || CASE WHEN isempty(sketch_internal.misplaced(r)) THEN ''
            ELSE ' If this connection is older than the update of the zone data, connect again first.' END;
COMMENT ON FUNCTION sketch_internal.settling_hint IS 'the ways to settle a change of meaning';

CREATE OR REPLACE FUNCTION sketch_internal.require_same_meaning(r sketch_internal.rollup) RETURNS void
  STABLE LANGUAGE plpgsql AS $$
DECLARE
  cause text := sketch_internal.changed_meaning(r);
BEGIN
  IF cause IS NOT NULL THEN
    RAISE object_not_in_prerequisite_state USING
      MESSAGE = format('rollup "%s" cannot use its history: %s', r.name, cause),
      HINT = sketch_internal.settling_hint(r);
  END IF;
END $$;
COMMENT ON FUNCTION sketch_internal.require_same_meaning IS 'refuses a rollup whose history has another meaning';

CREATE OR REPLACE FUNCTION sketch_internal.adopt_meaning(
  r sketch_internal.rollup, even_for_history boolean DEFAULT false
) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
  UPDATE sketch_internal.meaning behind SET hash = ahead.hash, detail = ahead.detail FROM sketch_internal.meaning ahead
  WHERE (behind.rollup_id, behind.is_history, ahead.rollup_id, ahead.is_history) = (r.id, true, r.id, false)
    AND behind.subject = ahead.subject AND CASE WHEN behind.hash = ahead.hash THEN false WHEN even_for_history THEN true
      WHEN ahead.subject = 'zone' THEN isempty(sketch_internal.misplaced(r))
      ELSE sketch_internal.redefined_since_history(r) IS NULL END;
END $$;
COMMENT ON FUNCTION sketch_internal.adopt_meaning IS
  'makes the present meaning that of the history too, if the change has touched none';
