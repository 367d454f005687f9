-- Erasure. A sketch cannot forget a value, so its bucket is built again without the subject's rows.

CREATE OR REPLACE TRIGGER append_only BEFORE UPDATE OR DELETE OR TRUNCATE ON sketch_internal.erasure
  EXECUTE FUNCTION sketch_internal.refuse_change();
COMMENT ON TRIGGER append_only ON sketch_internal.erasure IS 'evidence is never changed or removed';
CREATE OR REPLACE TRIGGER append_only BEFORE UPDATE OR DELETE OR TRUNCATE ON sketch_internal.erasure_bucket
  EXECUTE FUNCTION sketch_internal.refuse_change();
COMMENT ON TRIGGER append_only ON sketch_internal.erasure_bucket IS 'evidence is never changed or removed';

CREATE OR REPLACE FUNCTION sketch_internal.lock_rollups_of_source(named sketch_internal.rollup)
  RETURNS sketch_internal.rollup[] LANGUAGE plpgsql AS $$
DECLARE
  tables regclass[] := sketch_internal.descendants(ARRAY[named.source]);
  r sketch_internal.rollup;
  locked sketch_internal.rollup[];
BEGIN
  FOR r IN SELECT * FROM sketch_internal.rollups_over(tables) ORDER BY id LOOP
    IF r.source <> ALL (tables) THEN
      RAISE object_not_in_prerequisite_state USING
        MESSAGE = format('table %s is part of %s, which rollup "%s" counts', named.source, r.source, r.name),
        HINT = 'Erase through that rollup: it covers the rollups of its partitions too.';
    END IF;
    locked := locked || sketch_internal.lock_rollup(r.name);
  END LOOP;
  RETURN locked;
END $$;
COMMENT ON FUNCTION sketch_internal.lock_rollups_of_source IS
  'locks every rollup that counts rows of one rollup''s source';

CREATE OR REPLACE FUNCTION sketch_internal.rebuild_without(
  r sketch_internal.rollup, s sketch_internal.subject, drop_expired boolean, INOUT evidence sketch_internal.erasure
) LANGUAGE plpgsql AS $$
DECLARE
  -- A bucket that is known to be wrong may hold rows that the source has lost.
  affected tstzmultirange := sketch_internal.noted(r) + (
    SELECT coalesce(range_agg(tstzrange(starts, ends)), '{}') - sketch_internal.expired(r)
    FROM sketch_internal.open_mismatches(r));
  owner text := pg_get_userbyid(sketch_internal.owner_of(r.source));
  l sketch_internal.level;
  replayed record;
BEGIN
  PERFORM sketch_internal.require_same_meaning(r);
  r := sketch_internal.catch_up(r);
  WITH listed AS (
    INSERT INTO sketch_internal.erasure_bucket
    SELECT evidence.id, r.id, owner, r.name, (sketch_internal.level_of(r, level)).name, starts,
           CASE WHEN drop_expired THEN 'dropped' ELSE 'may hold the subject' END
    FROM sketch_internal.expired_holders(r, s) RETURNING 1)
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
      SELECT count(*) FROM sketch_internal.bucket
      WHERE (rollup_id, level) = (r.id, l.number) AND tstzrange(starts, ends) && affected);
    -- Findings can hold the subject's other labels too.
    DELETE FROM sketch_internal.group_check WHERE (rollup_id, level) = (r.id, l.number)
      AND starts <@ sketch_internal.buckets_around(affected, l.width, r.time_zone);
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
  -- concat uses the type's output function. A cast could be a user's code.
  s := (input.name, input.formula, sketch_internal.equality_sql(input.type),
    format('%L::%s', concat(value), format_type(input.type, -1)));
  subjects_rows := format('%s WHERE %s', sketch_internal.store(named, 'rows'),
    sketch_internal.is_subject_sql(s, input.stored_as));
  related := sketch_internal.lock_rollups_of_source(named);
  e := (nextval('sketch_internal.erasure_id_seq'), named.id, pg_get_userbyid(owner), named.name, input.name, reference,
        statement_timestamp(), pg_get_userbyid(sketch_internal.caller()), ARRAY(SELECT name FROM unnest(related)),
        0, 0, 0, 0, 0, 0, 0);

  -- Late rows go before a refresh can add them to buckets that cannot be rebuilt.
  -- After that refresh, the notes that the DELETE leaves say which buckets had the subject.
  FOREACH r IN ARRAY related LOOP
    PERFORM sketch_internal.execute_as(sketch_internal.owner_of(r.source), format('DELETE FROM %s WHERE %s',
      sketch_internal.store(r, 'late_rows'), sketch_internal.is_subject_sql(s, i.stored_as)))
    FROM sketch_internal.input_formulas(r) i WHERE i.formula = s.formula;
    PERFORM sketch_internal.catch_up(r);
  END LOOP;
  -- The source's triggers expect the caller's search_path. It is set once the statement has been parsed.
  e.rows_deleted := (SELECT deleted FROM sketch_internal.change_as(owner, format(
    'WITH deleted AS (DELETE FROM %s AND (SELECT set_config(''search_path'', %L, true)) IS NOT NULL RETURNING 1)
     SELECT count(*) FROM deleted', subjects_rows, sketch_internal.caller_search_path())) counted(deleted bigint));
  FOREACH r IN ARRAY related LOOP
    e := sketch_internal.rebuild_without(r, s, drop_expired IS TRUE, e);
  END LOOP;
  e.ledger_entries := sketch_internal.ledger_mentions(related, s);
  -- A trigger can keep a row, and a writer can add one.
  e.rows_left := (SELECT kept
    FROM sketch_internal.query_as(owner, 'SELECT count(*) FROM ' || subjects_rows) counted(kept bigint));

  INSERT INTO sketch_internal.erasure OVERRIDING SYSTEM VALUE SELECT (e).*;
  IF e.rows_left + e.buckets_left + e.ledger_entries > 0 THEN
    RAISE WARNING 'erasure % is incomplete: % rows, % buckets and % ledger entries may still hold the subject',
      e.id, e.rows_left, e.buckets_left, e.ledger_entries
      USING HINT = 'See the view sketch.erasure_buckets. To drop them, erase again with drop_expired => true.';
  ELSIF e.rows_deleted = 0 THEN
    RAISE NOTICE 'erasure % found no row with that value of "%"', e.id, input.name
      USING HINT = 'If you expected rows, give the value as the column, or its expression, has it.';
  END IF;
  RETURN QUERY SELECT e.id, e.rollup, e.column_name, e.reference, e.erased_at, e.erased_by, e.rollups, e.rows_deleted,
    e.buckets_rebuilt, e.buckets_replayed, e.buckets_dropped, e.rows_left, e.buckets_left, e.ledger_entries,
    e.rows_left + e.buckets_left + e.ledger_entries = 0;
END $$;
COMMENT ON FUNCTION sketch.erase IS
  'deletes a subject''s rows from a source, rebuilds their buckets in every rollup of it, and records evidence';
