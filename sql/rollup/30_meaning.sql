-- Following a change of meaning ahead of the horizon, where the source is right.

CREATE OR REPLACE FUNCTION sketch_internal.place_of(r sketch_internal.rollup) RETURNS text STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN format('%s %s %s', (pg_control_system()).system_identifier,
                (SELECT oid FROM pg_database WHERE datname = current_database()), sketch_internal.rule_of(r));
END $$;
COMMENT ON FUNCTION sketch_internal.place_of IS 'a text that changes when a restore or pg_upgrade makes a rollup anew';

CREATE OR REPLACE FUNCTION sketch_internal.set_definitions(r sketch_internal.rollup, is_history boolean, detail jsonb)
  RETURNS void LANGUAGE plpgsql AS $$
BEGIN
  INSERT INTO sketch_internal.meaning
  VALUES (r.id, 'definitions', is_history, jsonb_hash_extended(detail, 0), detail, sketch_internal.place_of(r))
  ON CONFLICT ON CONSTRAINT meaning_pkey DO UPDATE
  SET hash = excluded.hash, detail = excluded.detail, taken_in = excluded.taken_in;
END $$;
COMMENT ON FUNCTION sketch_internal.set_definitions IS 'stores a result of definitions';

CREATE OR REPLACE FUNCTION sketch_internal.retake_definitions(r sketch_internal.rollup) RETURNS void
  LANGUAGE plpgsql AS $$
DECLARE
  ahead jsonb;
  behind jsonb;
  present jsonb;
BEGIN
  SELECT detail INTO ahead FROM sketch_internal.meaning
  WHERE (rollup_id, subject, is_history) = (r.id, 'definitions', false) AND taken_in <> sketch_internal.place_of(r)
    AND sketch_internal.rule_of(r) IS NOT NULL FOR UPDATE;
  IF NOT FOUND THEN
    RETURN;
  END IF;
  behind := (sketch_internal.meaning_of(r, 'definitions', true)).detail;
  present := sketch_internal.definitions(r);
  PERFORM sketch_internal.set_definitions(r, false, present);
  -- A change that was not settled stays so. Names are all that its objects have kept.
  PERFORM sketch_internal.set_definitions(r, true, present || coalesce(jsonb_object_agg(
            coalesce(known.key, was.key), coalesce(behind -> was.key, jsonb_build_array(was.label))), '{}'))
  FROM sketch_internal.redefined(behind, ahead) was
  LEFT JOIN jsonb_each(present) known ON known.value ->> 0 = was.label;
END $$;
COMMENT ON FUNCTION sketch_internal.retake_definitions IS
  'after a restore or pg_upgrade, takes the fingerprint anew before anything can change it';

CREATE OR REPLACE FUNCTION sketch_internal.record_meaning(r sketch_internal.rollup) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
  PERFORM sketch_internal.retake_definitions(r);
  PERFORM sketch_internal.set_definitions(r, is_history, present)
  FROM sketch_internal.definitions(r) present, unnest('{t,f}'::boolean[]) is_history
  WHERE present <> '{}' AND sketch_internal.meaning_of(r, 'definitions', is_history) IS NULL;
  IF sketch_internal.zone_of(r.time_zone) <> 'UTC' THEN
    INSERT INTO sketch_internal.meaning
    SELECT r.id, 'zone', is_history, sketch_internal.zone_hash(r.time_zone), sketch_internal.zone_stretches(r.time_zone)
    FROM unnest('{t,f}'::boolean[]) is_history ON CONFLICT DO NOTHING;
  END IF;
END $$;
COMMENT ON FUNCTION sketch_internal.record_meaning IS
  'enters what a rollup depends on, unless that is known already or nothing of it can change';

CREATE OR REPLACE FUNCTION sketch_internal.note_redefinition(r sketch_internal.rollup) RETURNS void
  LANGUAGE plpgsql AS $$
BEGIN
  PERFORM sketch_internal.request_rebuild(r, sketch_internal.span('-infinity', 'infinity'));
  PERFORM sketch_internal.raise_barrier(r.id);
END $$;
COMMENT ON FUNCTION sketch_internal.note_redefinition IS 'notes that any row may now count differently';

CREATE OR REPLACE FUNCTION sketch_internal.follow_definitions(r sketch_internal.rollup) RETURNS void
  LANGUAGE plpgsql AS $$
DECLARE
  known jsonb := (sketch_internal.meaning_of(r, 'definitions', false)).detail;
  present jsonb;
BEGIN
  IF known IS NULL OR sketch_internal.rule_of(r) IS NULL THEN
    RETURN;
  ELSIF NOT EXISTS (SELECT FROM sketch_internal.definitions(r) seen,
                    LATERAL (SELECT FROM sketch_internal.redefined(known, seen)
                             UNION ALL SELECT FROM sketch_internal.redefined(seen, known)) differences) THEN
    RETURN;
  END IF;
  -- Another transaction may be changing another of the objects, so look again once it has ended.
  SELECT detail INTO known FROM sketch_internal.meaning
  WHERE (rollup_id, subject, is_history) = (r.id, 'definitions', false) FOR UPDATE;
  IF FOUND THEN
    present := sketch_internal.definitions(r);
    PERFORM sketch_internal.set_definitions(r, false, present);
    PERFORM sketch_internal.note_redefinition(r) WHERE EXISTS (SELECT FROM sketch_internal.redefined(known, present));
  END IF;
END $$;
COMMENT ON FUNCTION sketch_internal.follow_definitions IS 'notes all time if an object that a rollup uses has changed';

CREATE OR REPLACE FUNCTION sketch_internal.realign(r sketch_internal.rollup, times tstzrange) RETURNS void
  LANGUAGE plpgsql AS $$
DECLARE
  l sketch_internal.level;
  stray text;
  catalog text;
BEGIN
  FOR l IN SELECT * FROM sketch_internal.level WHERE rollup_id = r.id ORDER BY number LOOP
    UPDATE sketch_internal.level SET kept = sketch_internal.aligned(r, kept, width, times)
    WHERE (rollup_id, number) = (r.id, l.number);
    stray := format('%%1$s <@ %L::tstzrange AND %%1$s <> %s', times, sketch_internal.bucket_sql(r, '%1$s', l.width));
    PERFORM sketch_internal.delete_buckets(r, l.number, format(stray, 'bucket'));
    FOREACH catalog IN ARRAY '{bucket,bucket_check,group_check}'::text[] LOOP
      EXECUTE format('DELETE FROM sketch_internal.%I WHERE (rollup_id, level) = ($1, $2) AND %s',
                     catalog, format(stray, 'starts')) USING r.id, l.number;
    END LOOP;
  END LOOP;
  -- A key starts with a bucket of the coarsest level.
  UPDATE sketch_internal.hash_key SET starts = sketch_internal.realigned(r, starts, l.width, times)
  WHERE rollup_id = r.id AND isfinite(starts);
END $$;
COMMENT ON FUNCTION sketch_internal.realign IS
  'among some times, moves the edges of levels and keys to the zone''s boundaries, and drops buckets that are off them';

CREATE OR REPLACE FUNCTION sketch_internal.follow_meaning(r sketch_internal.rollup) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  recut tstzmultirange := sketch_internal.recut(r);
BEGIN
  -- No event trigger sees DDL that raced the making of a rollup, or that ran in single-user mode.
  PERFORM sketch_internal.retake_definitions(r), sketch_internal.follow_definitions(r);
  UPDATE sketch_internal.meaning
  SET hash = sketch_internal.zone_hash(r.time_zone), detail = sketch_internal.zone_stretches(r.time_zone),
      slack = greatest(slack, (SELECT max(shift) FROM sketch_internal.zone_shifts(r, detail)
                               WHERE sketch_internal.is_wall_clock(r.time_type) AND upper(times) > r.horizon))
  WHERE (rollup_id, subject, is_history) = (r.id, 'zone', false) AND hash <> sketch_internal.zone_hash(r.time_zone);
  IF FOUND THEN
    PERFORM sketch_internal.request_rebuild(r, recut), sketch_internal.realign(r, tstzrange(
      CASE WHEN NOT isempty(sketch_internal.misplaced(r)) THEN r.horizon END, NULL, '()'));
  END IF;
END $$;
COMMENT ON FUNCTION sketch_internal.follow_meaning IS
  'turns a change of meaning into notes; whoever takes the lock of a rollup calls it before writing a bucket';
