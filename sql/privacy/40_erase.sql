-- Erasure. A sketch cannot forget a value, so its bucket is built again without the subject's rows.

CREATE OR REPLACE TRIGGER append_only BEFORE UPDATE OR DELETE OR TRUNCATE ON sketch_internal.erasure
  EXECUTE FUNCTION sketch_internal.refuse_change();
COMMENT ON TRIGGER append_only ON sketch_internal.erasure IS 'evidence is never changed or removed';
CREATE OR REPLACE TRIGGER append_only BEFORE UPDATE OR DELETE OR TRUNCATE ON sketch_internal.erasure_bucket
  EXECUTE FUNCTION sketch_internal.refuse_change();
COMMENT ON TRIGGER append_only ON sketch_internal.erasure_bucket IS 'evidence is never changed or removed';

CREATE OR REPLACE FUNCTION sketch_internal.lock_rollups_reached(named sketch_internal.rollup)
  RETURNS sketch_internal.rollup[] LANGUAGE plpgsql AS $$
DECLARE
  tables regclass[] := sketch_internal.descendants(ARRAY[named.source]);
  r sketch_internal.rollup;
  locked sketch_internal.rollup[];
BEGIN
  FOR r IN SELECT * FROM sketch_internal.rollups_over(tables || sketch_internal.descendants(
    ARRAY(SELECT conrelid::regclass FROM sketch_internal.cascades(named.source)))) ORDER BY id
  LOOP
    IF r.source <> ALL (tables) AND sketch_internal.descendants(ARRAY[r.source]) && tables THEN
      RAISE object_not_in_prerequisite_state USING
        MESSAGE = format('table %s is part of %s, which rollup "%s" counts', named.source, r.source, r.name),
        HINT = 'Erase through that rollup: it covers the rollups of its partitions too.';
    END IF;
    locked := locked || sketch_internal.lock_rollup(r.name);
  END LOOP;
  RETURN locked;
END $$;
COMMENT ON FUNCTION sketch_internal.lock_rollups_reached IS
  'locks every rollup that counts rows of one rollup''s source, or rows that go with them';

CREATE OR REPLACE FUNCTION sketch_internal.deletions() RETURNS jsonb LANGUAGE plpgsql AS $$
BEGIN
  RETURN (SELECT jsonb_object_agg(name, (
            SELECT sum(pg_stat_get_xact_tuples_deleted(member))
            FROM unnest(sketch_internal.descendants(ARRAY[source])) member)) FROM sketch_internal.rollup);
END $$;
COMMENT ON FUNCTION sketch_internal.deletions IS 'by rollup, a number that rises as this session deletes its rows';

CREATE OR REPLACE FUNCTION sketch_internal.delete_rows(r sketch_internal.rollup, subjects_rows text) RETURNS bigint
  LANGUAGE plpgsql AS $$
DECLARE
  owner regrole := sketch_internal.owner_of(r.source);
  deleted bigint;
  deferred text;
BEGIN
  -- At commit, a deferred trigger would run with the caller's rights, and after the evidence is written.
  PERFORM sketch_internal.execute_users_sql(r, 'SET CONSTRAINTS ALL IMMEDIATE');
  -- The source's triggers expect the caller's search_path. It is set once the statement has been parsed.
  SELECT total INTO deleted FROM sketch_internal.change_as(owner, format(
    'WITH deleted AS (DELETE FROM %s AND (SELECT set_config(''search_path'', %L, true)) IS NOT NULL RETURNING 1)
     SELECT count(*) FROM deleted', subjects_rows, sketch_internal.caller_search_path())) counted(total bigint);
  -- The rest of the transaction gets each constraint as it was declared. A name stands for all that bear it.
  SELECT string_agg(name, ', ') INTO deferred FROM (
    SELECT format('%s.%I', connamespace::regnamespace, conname) FROM pg_constraint
    WHERE NOT pg_is_other_temp_schema(connamespace)
    GROUP BY connamespace, conname HAVING bool_or(condeferred) AND bool_and(condeferrable)) declared(name);
  EXECUTE coalesce('SET CONSTRAINTS ' || deferred || ' DEFERRED', 'SELECT');
  RETURN deleted;
EXCEPTION WHEN insufficient_privilege THEN
  RAISE insufficient_privilege USING MESSAGE = format('could not delete from table %s: %s', r.source, SQLERRM),
    HINT = format('Its triggers run as role %1$s, and for any other caller cannot leave things in the session, '
                  'such as temporary tables. Erase after SET ROLE %1$s.', owner);
END $$;
COMMENT ON FUNCTION sketch_internal.delete_rows IS 'deletes rows of a source, with all its triggers fired as its owner';

CREATE OR REPLACE FUNCTION sketch_internal.rebuild_without(
  r sketch_internal.rollup, s sketch_internal.subject, drop_expired boolean, restated sketch_internal.restated[],
  INOUT evidence sketch_internal.erasure
) LANGUAGE plpgsql AS $$
DECLARE
  -- A bucket that is known to be wrong may hold rows that the source has lost.
  affected tstzmultirange := sketch_internal.noted(r) + (
    SELECT coalesce(range_agg(tstzrange(starts, ends)), '{}') - sketch_internal.expired(r)
    FROM sketch_internal.open_mismatches(r));
  -- So may any other, if they left with no trigger fired.
  suspect tstzmultirange := sketch_internal.suspect_times(r, s, sketch_internal.span(r.horizon, 'infinity') - affected);
  owner text := pg_get_userbyid(sketch_internal.owner_of(r.source));
  -- Where the DELETE has met rows that an update may have left in another group.
  relabelled tstzmultirange := (
    SELECT coalesce(range_agg(sketch_internal.instant(at)), '{}') FROM unnest(restated)
    WHERE rollup_id = r.id AND at <@ (SELECT times FROM sketch_internal.query_as(sketch_internal.owner_of(r.source),
      'SELECT range_agg(tstzrange(starts, ends)) FROM ' || sketch_internal.store(r,
        'notes')) notes(times tstzmultirange)));
  moved tstzmultirange;
  l sketch_internal.level;
  replayed record;
  history record;
BEGIN
  PERFORM sketch_internal.require_same_meaning(r);
  -- These notes are for all tenants: the subject may be in a sketch of one that has no row of it left.
  PERFORM sketch_internal.request_rebuild(r, suspect + sketch_internal.noted(r));
  r := sketch_internal.catch_up(r);
  history := sketch_internal.clear_history(r, s, relabelled);
  SELECT range_agg(sketch_internal.instant(starts)) INTO moved FROM sketch_internal.late_change
  WHERE rollup_id = r.id AND has_moved;
  WITH listed AS (
    INSERT INTO sketch_internal.erasure_bucket
    SELECT evidence.id, r.id, owner, r.name,
           (SELECT name FROM sketch_internal.level WHERE (rollup_id, number) = (r.id, b.level)), starts,
           CASE WHEN drop_expired THEN 'dropped' ELSE 'may hold the subject' END
    FROM sketch_internal.bucket b WHERE rollup_id = r.id AND starts < r.horizon
      -- A row that has moved away stays in the sketches.
      AND (events > 0 OR tstzrange(starts, ends) && moved)
      AND tstzrange(starts, ends) && history.suspect[b.level]
    RETURNING 1)
  SELECT evidence.buckets_dropped + count(*) FILTER (WHERE drop_expired),
         evidence.buckets_left + count(*) FILTER (WHERE NOT drop_expired)
  INTO evidence.buckets_dropped, evidence.buckets_left FROM listed;

  FOR l IN SELECT * FROM sketch_internal.level WHERE rollup_id = r.id ORDER BY number LOOP
    PERFORM sketch_internal.keep_only(r, l,
      l.kept - range_agg(tstzrange(bucket, sketch.bucket_end(bucket, l.width, r.time_zone))))
    FROM sketch_internal.erasure_bucket
    WHERE (erasure, of_rollup, level, outcome) = (evidence.id, r.id, l.name, 'dropped')
    HAVING count(*) > 0;
    evidence.buckets_rebuilt := evidence.buckets_rebuilt + (
      SELECT count(*) FROM sketch_internal.buckets_in(
        r, l.number, sketch_internal.buckets_around(affected + suspect, l.width, r.time_zone)
                     + history.cleared[l.number]));
    -- Findings can hold the subject's other labels too.
    PERFORM sketch_internal.forget_findings(r, l.number,
                                            sketch_internal.buckets_around(affected, l.width, r.time_zone));
    FOR replayed IN SELECT * FROM sketch_internal.recheck(r, l.number, affected) LOOP
      IF replayed.is_mismatch AND NOT sketch_internal.mend_mismatch(r, l.number, replayed.starts) THEN
        INSERT INTO sketch_internal.erasure_bucket
        VALUES (evidence.id, r.id, owner, r.name, l.name, replayed.starts, 'failed its replay') ON CONFLICT DO NOTHING;
        evidence.buckets_left := evidence.buckets_left + FOUND::integer;
      ELSIF replayed.starts >= r.horizon THEN
        evidence.buckets_replayed := evidence.buckets_replayed + 1;
      END IF;
    END LOOP;
  END LOOP;
  PERFORM sketch_internal.forget_dropped_checks(r);
  PERFORM sketch_internal.forget_mentions(r, s);
END $$;
COMMENT ON FUNCTION sketch_internal.rebuild_without IS
  'once the subject''s rows are deleted, rebuilds and replays their buckets in one rollup, and adds to the evidence';

CREATE OR REPLACE FUNCTION sketch_internal.erasure_status() RETURNS TABLE (
  id bigint, rollup text, column_name text, reference text, erased_at timestamptz, erased_by text, rollups text[],
  rows_deleted bigint, buckets_rebuilt bigint, buckets_replayed bigint, buckets_dropped bigint, rows_left bigint,
  buckets_left bigint, ledger_entries bigint, is_complete boolean
) STABLE LANGUAGE sketch_definer AS $$
BEGIN
  RETURN QUERY
  SELECT e.id, e.rollup, e.column_name, e.reference, e.erased_at, e.erased_by, e.rollups, e.rows_deleted,
         e.buckets_rebuilt, e.buckets_replayed, e.buckets_dropped, e.rows_left, e.buckets_left, e.ledger_entries,
         e.rows_left + e.buckets_left + e.ledger_entries = 0
  FROM sketch_internal.erasure e WHERE sketch_internal.may_read_record(e.of_rollup, e.owner) ORDER BY e.id;
END $$;
COMMENT ON FUNCTION sketch_internal.erasure_status IS 'the rows of sketch.erasures';

CREATE OR REPLACE VIEW sketch.erasures AS SELECT * FROM sketch_internal.erasure_status();
COMMENT ON VIEW sketch.erasures IS 'what each erasure did and what it left; it does not hold the subject';

CREATE OR REPLACE FUNCTION sketch_internal.erasure_bucket_status()
  RETURNS TABLE (erasure bigint, rollup text, level text, bucket timestamptz, outcome text)
  STABLE LANGUAGE sketch_definer AS $$
BEGIN
  RETURN QUERY
  WITH readable AS MATERIALIZED (
    SELECT * FROM (SELECT DISTINCT of_rollup, owner FROM sketch_internal.erasure_bucket OFFSET 0) owners
    WHERE sketch_internal.may_read_record(of_rollup, owner))
  SELECT b.erasure, b.rollup, b.level, b.bucket, b.outcome
  FROM readable JOIN sketch_internal.erasure_bucket b USING (of_rollup, owner) ORDER BY b.erasure, b.rollup, b.bucket;
END $$;
COMMENT ON FUNCTION sketch_internal.erasure_bucket_status IS 'the rows of sketch.erasure_buckets';

CREATE OR REPLACE VIEW sketch.erasure_buckets AS SELECT * FROM sketch_internal.erasure_bucket_status();
COMMENT ON VIEW sketch.erasure_buckets IS 'the buckets that an erasure dropped, or that may still hold its subject';

CREATE OR REPLACE FUNCTION sketch.erase(
  rollup text, column_name text, value anycompatible, drop_expired boolean DEFAULT false, reference text DEFAULT NULL
) RETURNS SETOF sketch.erasures LANGUAGE sketch_definer AS $$
DECLARE
  named sketch_internal.rollup := sketch_internal.owned_rollup(rollup);
  owner oid := sketch_internal.owner_of(named.source);
  names text[] := ARRAY(SELECT name FROM sketch_internal.input_formulas(named));
  input record;
  s sketch_internal.subject;
  subjects_rows text;
  related sketch_internal.rollup[];
  r sketch_internal.rollup;
  known sketch_internal.subject;
  deletions jsonb;
  restated sketch_internal.restated[];
  holders text;
  e sketch_internal.erasure;
BEGIN
  SELECT * INTO input FROM sketch_internal.input_formulas(named)
  WHERE name = names[sketch_internal.match_name(column_name, names)];
  IF NOT FOUND THEN
    RAISE undefined_column USING
      MESSAGE = format('rollup "%s" has no column "%s" to erase by', named.name, column_name),
      HINT = format('Name one of %s.', names);
  ELSIF num_nulls(value) > 0 THEN
    RAISE null_value_not_allowed USING MESSAGE = 'value must not be null', HINT = 'Give the identifier of the subject.';
  END IF;
  PERFORM sketch_internal.require_hashed(input.name, input.formula, input.type, pg_typeof(value));
  -- concat uses the type's output function. A cast could be a user's code.
  s := (input.name, input.formula, sketch_internal.equality_sql(input.type),
    format('%L::%s', concat(value), format_type(input.type, -1)));
  subjects_rows := sketch_internal.subjects_rows_sql(named, s, input.stored_as, 'rows');
  related := sketch_internal.lock_rollups_reached(named);
  e := (nextval('sketch_internal.erasure_id_seq'), named.id, pg_get_userbyid(owner), named.name, input.name, reference,
        statement_timestamp(), pg_get_userbyid(sketch_internal.caller()), '{}', 0, 0, 0, 0, 0, 0, 0);

  -- Late rows go before a refresh can add them to buckets that cannot be rebuilt.
  -- After that refresh, the notes that the DELETE leaves say which buckets had the subject.
  FOREACH r IN ARRAY related LOOP
    known := sketch_internal.subject_in(r, named.source, s, input.type);
    PERFORM sketch_internal.execute_as(sketch_internal.owner_of(r.source),
      'DELETE FROM ' || sketch_internal.subjects_rows_sql(r, s, i.stored_as, 'late_rows'))
    FROM sketch_internal.input_formulas(r) i WHERE i.formula = known.formula;
    PERFORM sketch_internal.catch_up(r);
  END LOOP;
  deletions := sketch_internal.deletions();
  restated := ARRAY(SELECT k FROM sketch_internal.restated k WHERE rollup_id IN (SELECT id FROM unnest(related)));
  e.rows_deleted := sketch_internal.delete_rows(named, subjects_rows);
  -- What the triggers delete elsewhere is known only now.
  related := related || ARRAY(
    SELECT sketch_internal.lock_rollup(key) FROM jsonb_each(sketch_internal.deletions())
    WHERE jsonb_each.value > deletions -> key AND key NOT IN (SELECT name FROM unnest(related)));
  e.rollups := ARRAY(SELECT name FROM unnest(related));
  FOREACH r IN ARRAY related LOOP
    known := sketch_internal.subject_in(r, named.source, s, input.type);
    -- The whole history of another table is not dropped for want of a column to test.
    e := sketch_internal.rebuild_without(r, known, drop_expired IS TRUE AND known.formula IS NOT NULL, restated, e);
  END LOOP;

  e.ledger_entries := (
    SELECT count(DISTINCT entry) FROM unnest(related) one,
      sketch_internal.ledger_mentions(one, sketch_internal.subject_in(one, named.source, s, input.type)) entry);
  SELECT coalesce(sum(rows_left), 0), string_agg(relation::text, ', ') INTO e.rows_left, holders FROM (
    SELECT relation, max(rows_left) AS rows_left FROM unnest(related) one,
      sketch_internal.rows_left(one, sketch_internal.subject_in(one, named.source, s, input.type))
    -- A source counts the rows of its partitions.
    WHERE rows_left > 0
      AND relation <> ALL (array_remove(sketch_internal.descendants(ARRAY[named.source]), named.source))
    GROUP BY relation ORDER BY relation) kept;

  -- An error's message can quote a row.
  DELETE FROM sketch_internal.refresh_failure WHERE rollup_id IN (SELECT id FROM unnest(related));
  INSERT INTO sketch_internal.erasure OVERRIDING SYSTEM VALUE SELECT (e).*;
  IF e.rows_left + e.buckets_left + e.ledger_entries > 0 THEN
    RAISE WARNING 'erasure % is incomplete: % rows, % buckets and % ledger entries may still hold the subject',
      e.id, e.rows_left, e.buckets_left, e.ledger_entries
      USING HINT = concat_ws(' ', 'Delete its rows from ' || holders || ', and erase again.',
        'The view sketch.erasure_buckets lists the buckets. To drop them, erase again with drop_expired => true.');
  ELSIF e.rows_deleted = 0 THEN
    RAISE NOTICE 'erasure % found no row with that value of "%"', e.id, input.name
      USING HINT = 'If you expected rows, give the value as the column, or its expression, has it.';
  END IF;
  RETURN QUERY SELECT e.id, e.rollup, e.column_name, e.reference, e.erased_at, e.erased_by, e.rollups, e.rows_deleted,
    e.buckets_rebuilt, e.buckets_replayed, e.buckets_dropped, e.rows_left, e.buckets_left, e.ledger_entries,
    e.rows_left + e.buckets_left + e.ledger_entries = 0;
END $$;
COMMENT ON FUNCTION sketch.erase IS
  'deletes a subject''s rows from a source, rebuilds their buckets in every rollup reached, and records evidence';
