-- Changing the levels of a rollup, or its calendar. Writers go on meanwhile.

CREATE OR REPLACE FUNCTION sketch_internal.refuse_loss(r sketch_internal.rollup, what text, way text DEFAULT NULL)
  RETURNS void STABLE LANGUAGE plpgsql AS $$
BEGIN
  RAISE object_not_in_prerequisite_state USING
    MESSAGE = format('this change would cost rollup "%s" %s from before %s', r.name, what, r.horizon),
    DETAIL = 'The raw rows of those times have expired, so it could not be built again.',
    HINT = concat_ws(' ', way, 'To lose it, pass drop_history => true.');
END $$;
COMMENT ON FUNCTION sketch_internal.refuse_loss IS 'the error for a change that would lose history';

CREATE OR REPLACE FUNCTION sketch_internal.release_front(
  r sketch_internal.rollup, view regclass, columns integer[], what text, cascade boolean
) RETURNS void LANGUAGE plpgsql SET client_min_messages = warning AS $$
DECLARE
  needing record;
BEGIN
  LOOP
    -- A view depends on what it reads through its rule.
    SELECT o.type, o.identity INTO needing FROM pg_depend d
    LEFT JOIN pg_rewrite w ON (w.tableoid, w.oid, w.rulename) = (classid, objid, '_RETURN'),
      pg_identify_object(CASE WHEN w.oid IS NULL THEN classid ELSE refclassid END, coalesce(w.ev_class, objid), 0) o
    WHERE (refclassid, refobjid, deptype) = ('pg_class'::regclass, view, 'n') AND w.ev_class IS DISTINCT FROM view
      AND (refobjsubid = ANY (columns)) IS NOT FALSE ORDER BY objid LIMIT 1;
    EXIT WHEN NOT FOUND;
    IF NOT cascade THEN
      RAISE dependent_objects_still_exist USING
        MESSAGE = format('cannot drop %s of rollup "%s", because %s %s needs it', what, r.name, needing.type,
                         needing.identity),
        HINT = 'Change that first, or pass cascade => true to drop it too.';
    END IF;
    EXECUTE format('DROP %s %s CASCADE', needing.type, needing.identity);
  END LOOP;
END $$;
COMMENT ON FUNCTION sketch_internal.release_front IS
  'refuses, or drops, whatever needs some columns of a view, or with NULL any of it';

CREATE OR REPLACE FUNCTION sketch_internal.move_level(r sketch_internal.rollup, was integer, becomes integer)
  RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  catalog regclass;
BEGIN
  EXECUTE format(CASE WHEN becomes IS NULL THEN 'DROP TABLE %s' ELSE 'ALTER TABLE %s RENAME TO %I' END,
                 sketch_internal.level_table(r, was), split_part(sketch_internal.level_table(r, becomes), '.', 2));
  FOR catalog IN
    SELECT c.oid FROM pg_class c JOIN pg_attribute a ON a.attrelid = c.oid AND a.attname IN ('rollup_id', 'level')
    WHERE c.relnamespace = 'sketch_internal'::regnamespace AND c.relkind = 'r' GROUP BY 1 HAVING count(*) = 2
  LOOP
    EXECUTE format(CASE WHEN becomes IS NULL THEN 'DELETE FROM %s' ELSE 'UPDATE %s SET level = $3' END
                   || ' WHERE (rollup_id, level) = ($1, $2)', catalog) USING r.id, was, becomes;
  END LOOP;
  DELETE FROM sketch_internal.level WHERE (rollup_id, number) = (r.id, was) AND becomes IS NULL;
  UPDATE sketch_internal.level SET number = becomes WHERE (rollup_id, number) = (r.id, was);
END $$;
COMMENT ON FUNCTION sketch_internal.move_level IS 'gives a level a number that is free, or with NULL drops it';

CREATE OR REPLACE FUNCTION sketch_internal.outlasts_calendar(
  r sketch_internal.rollup, l sketch_internal.level, calendar text
) RETURNS boolean STABLE LANGUAGE plpgsql AS $$
DECLARE
  seconds numeric := nullif(sketch_internal.seconds_of(l.width), 0);
BEGIN
  IF sketch_internal.zone_of(calendar) = sketch_internal.zone_of(r.time_zone) THEN
    RETURN calendar = r.time_zone OR coalesce(seconds, 0) <= 86400;
  END IF;
  -- A longer bucket stretches with the clocks of its own zone.
  RETURN (3600 % seconds = 0) IS TRUE AND NOT sketch_internal.is_wall_clock(r.time_type) AND NOT EXISTS (
    SELECT FROM sketch_internal.zone_shifts(r, sketch_internal.zone_stretches(calendar))
    WHERE extract(epoch FROM shift) % seconds <> 0 AND upper(times) > (
      SELECT least(min(starts), nullif(r.horizon, '-infinity'), now()) FROM sketch_internal.bucket
      WHERE (rollup_id, level) = (r.id, l.number)));
END $$;
COMMENT ON FUNCTION sketch_internal.outlasts_calendar IS 'whether the buckets of a level are the same in another';

CREATE OR REPLACE FUNCTION sketch_internal.add_level(r sketch_internal.rollup, name text) RETURNS void
  LANGUAGE plpgsql AS $$
#variable_conflict use_variable
DECLARE
  place integer := (
    SELECT count(*) + 1 FROM sketch_internal.level l
    WHERE rollup_id = r.id AND (l.width < name::interval OR l.width = name::interval AND l.name > name));
BEGIN
  FOR later IN REVERSE cardinality(sketch_internal.levels_dividing(r, NULL)) .. place LOOP
    PERFORM sketch_internal.move_level(r, later, later + 1);
  END LOOP;
  INSERT INTO sketch_internal.level VALUES (r.id, place, name, name::interval, NULL, '{}');
  PERFORM sketch_internal.create_level_table(r, place), sketch_internal.hand_to_owner(r);
  PERFORM sketch_internal.owe_buckets(r, place, sketch_internal.span('-infinity', 'infinity'));
END $$;
COMMENT ON FUNCTION sketch_internal.add_level IS 'adds a level that keeps nothing until a refresh has made it';

CREATE OR REPLACE FUNCTION sketch_internal.change_levels(
  r sketch_internal.rollup, names text[], calendar text, ages jsonb, drop_history boolean
) RETURNS sketch_internal.rollup LANGUAGE plpgsql AS $$
DECLARE
  always constant tstzmultirange := sketch_internal.span('-infinity', 'infinity');
  earlier text[] := ARRAY(SELECT name FROM sketch_internal.level WHERE rollup_id = r.id ORDER BY number);
  -- What is known to have had no event, and so needs no finer level to be made of.
  quiet tstzmultirange := (SELECT range_agg(kept) FROM sketch_internal.level WHERE rollup_id = r.id)
    * sketch_internal.span('-infinity', least(r.horizon, lower(sketch_internal.times_with_counts(r, always))));
  later sketch_internal.rollup := r;
  leaving integer[];
  emptied integer[];
  l sketch_internal.level;
BEGIN
  PERFORM sketch_internal.add_level(r, name) FROM unnest(names) name WHERE name <> ALL (earlier);
  IF earlier <> names[:cardinality(earlier)] OR NOT earlier <@ names THEN
    PERFORM sketch_internal.renew_totals_table(r);
  END IF;
  SELECT coalesce(array_agg(number) FILTER (WHERE name <> ALL (names)), '{}'), coalesce(array_agg(number) FILTER (
           WHERE name <> ALL (names) OR NOT sketch_internal.outlasts_calendar(r, k, calendar)), '{}')
  INTO leaving, emptied FROM sketch_internal.level k WHERE rollup_id = r.id;

  -- This cannot wait for a refresh if what it is made of is about to go.
  FOR l IN SELECT * FROM sketch_internal.level WHERE rollup_id = r.id AND number <> ALL (emptied) ORDER BY number LOOP
    CONTINUE WHEN r.horizon = '-infinity' OR NOT sketch_internal.levels_dividing(r, l.width, l.number) && emptied;
    WHILE sketch_internal.make_owed_batch(r, l.number, 2000000) LOOP
    END LOOP;
  END LOOP;
  FOR l IN SELECT * FROM sketch_internal.level WHERE rollup_id = r.id AND number = ANY (emptied) AND NOT drop_history
  LOOP
    PERFORM sketch_internal.refuse_loss(r, format('its buckets of %s', l.name), CASE WHEN l.number = ANY (leaving)
                                          THEN 'List each level that is to stay.' END)
    WHERE NOT sketch_internal.counted_times(r, l, sketch_internal.expired(r)) * sketch_internal.expired(r) <@ (
      SELECT coalesce(range_agg(kept), '{}') FROM sketch_internal.level
      WHERE rollup_id = r.id AND number <> ALL (emptied) AND sketch_internal.divides(width, l.width)
        -- A level that retention is about to thin out is no stand-in.
        AND (l.number <> ALL (leaving) OR NOT EXISTS (
          SELECT FROM jsonb_each_text(ages) WHERE sketch_internal.width_name(key::interval) = name
            AND value IS NOT NULL AND (value::interval >= l.retention) IS NOT TRUE)));
  END LOOP;

  -- The levels that stay must be able to rebuild their buckets at the horizon.
  later.time_zone := calendar;
  LOOP
    l.width := names[1];
    r.horizon := later.horizon;
    later.horizon := sketch_internal.bucket_ceiling(later.horizon, l.width, calendar);
    IF cardinality(emptied) < cardinality(sketch_internal.levels_dividing(r, NULL)) THEN
      later.horizon := sketch_internal.usable_horizon(later, later.horizon, emptied);
    END IF;
    EXIT WHEN later.horizon = r.horizon;
  END LOOP;
  SELECT * INTO r FROM sketch_internal.rollup WHERE id = r.id;
  IF later.horizon > r.horizon AND (NOT drop_history OR later.horizon > clock_timestamp()) THEN
    RAISE object_not_in_prerequisite_state USING
      MESSAGE = format('this change would move the horizon of rollup "%s" from %s to %s', r.name, r.horizon,
                       later.horizon),
      DETAIL = 'It must lie between two buckets of the finest level, and the rows behind it can no longer change.',
      HINT = CASE WHEN later.horizon > clock_timestamp() THEN 'Keep a finer level until then.'
                  ELSE 'Keep a finer level, or pass drop_history => true.' END;
  ELSIF later.horizon > r.horizon THEN
    -- Other rollups of the same rows need not follow.
    INSERT INTO sketch_internal.expiry VALUES (r.id, r.horizon) ON CONFLICT DO NOTHING;
    DELETE FROM sketch_internal.expiry
    WHERE rollup_id = r.id AND rollup_id = ALL (SELECT id FROM sketch_internal.family(r.source));
    r := sketch_internal.move_horizon(r, later.horizon, true);
    RAISE NOTICE 'the horizon of rollup "%" moves on to %, where a bucket of its finest level starts', r.name,
      r.horizon;
  END IF;

  FOR l IN SELECT * FROM sketch_internal.level WHERE rollup_id = r.id AND number = ANY (emptied) ORDER BY number DESC
  LOOP
    PERFORM sketch_internal.move_level(r, l.number, NULL);
    PERFORM sketch_internal.move_level(r, n, n - 1) FROM unnest(sketch_internal.levels_dividing(r, NULL)) n
    WHERE n > l.number;
    PERFORM sketch_internal.add_level(r, l.name) WHERE l.name = ANY (names);
  END LOOP;
  IF calendar <> r.time_zone THEN
    UPDATE sketch_internal.rollup SET time_zone = calendar WHERE id = r.id RETURNING * INTO r;
    DELETE FROM sketch_internal.meaning WHERE (rollup_id, subject) = (r.id, 'zone');
  END IF;
  PERFORM sketch_internal.renew_totals_table(r) WHERE emptied <> '{}';

  -- One that has no finer level is built from the source, like a new rollup.
  FOR l IN SELECT * FROM sketch_internal.level WHERE rollup_id = r.id AND number = 1 AND isempty(kept) LOOP
    UPDATE sketch_internal.level
    SET kept = sketch_internal.buckets_within(quiet + sketch_internal.span(r.horizon, 'infinity'), width, r.time_zone)
               - sketch_internal.across_keys(r, width)
    WHERE (rollup_id, number) = (r.id, 1);
    DELETE FROM sketch_internal.owed_buckets WHERE (rollup_id, level) = (r.id, 1);
    PERFORM sketch_internal.request_rebuild(r, always);
  END LOOP;
  RETURN r;
END $$;
COMMENT ON FUNCTION sketch_internal.change_levels IS
  'gives a rollup some levels in a calendar, and keeps every bucket that they can hold or be made of';
