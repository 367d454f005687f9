
-- Erasure. A sketch cannot forget a value, so its bucket is built again without the subject's rows.

CREATE TABLE sketch_internal.erasure (
  id                bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
  of_rollup         integer NOT NULL,
  owner             text NOT NULL,
  rollup            text NOT NULL,
  column_name       text NOT NULL,
  reference         text,
  erased_at         timestamptz NOT NULL,
  erased_by         text NOT NULL,
  rollups           text[] NOT NULL,
  rows_deleted      bigint NOT NULL,
  buckets_rebuilt   bigint NOT NULL,
  buckets_replayed  bigint NOT NULL,
  buckets_dropped   bigint NOT NULL,
  rows_left         bigint NOT NULL,
  buckets_left      bigint NOT NULL,
  ledger_entries    bigint NOT NULL
);
COMMENT ON TABLE sketch_internal.erasure IS 'the evidence of each erasure, without its subject; it outlives its rollup';

CREATE TABLE sketch_internal.erasure_bucket (
  erasure   bigint,
  of_rollup integer,
  owner     text NOT NULL,
  rollup    text NOT NULL,
  level     text,
  bucket    timestamptz,
  outcome   text NOT NULL,
  PRIMARY KEY (erasure, of_rollup, level, bucket)
);
COMMENT ON TABLE sketch_internal.erasure_bucket IS 'the buckets that an erasure could not rebuild';

CREATE TRIGGER append_only BEFORE UPDATE OR DELETE OR TRUNCATE ON sketch_internal.erasure
  EXECUTE FUNCTION sketch_internal.refuse_change();
COMMENT ON TRIGGER append_only ON sketch_internal.erasure IS 'evidence is never changed or removed';
CREATE TRIGGER append_only BEFORE UPDATE OR DELETE OR TRUNCATE ON sketch_internal.erasure_bucket
  EXECUTE FUNCTION sketch_internal.refuse_change();
COMMENT ON TRIGGER append_only ON sketch_internal.erasure_bucket IS 'evidence is never changed or removed';

CREATE TYPE sketch_internal.subject AS (name text, formula text, equals text, literal text);
COMMENT ON TYPE sketch_internal.subject IS
  'whom to erase: the rows in which a formula over the source equals a typed literal';

CREATE FUNCTION sketch_internal.input_formulas(r sketch_internal.rollup)
  RETURNS TABLE (stored_as text, name text, kind text, type oid, formula text) STABLE LANGUAGE plpgsql AS $$
DECLARE
  inputs regclass := sketch_internal.store(r, 'rows');
  -- PostgreSQL 15 qualifies each column by its table, which differs between a partition and its parent.
  definition text := replace(pg_get_viewdef(inputs),
                             (SELECT quote_ident(relname) || '.' FROM pg_class WHERE oid = r.source), '');
BEGIN
  -- The names in the catalog are those of the day the rollup was made. The view has followed every rename since.
  RETURN QUERY
  SELECT i.stored_as, i.name, i.kind, a.atttypid,
         coalesce(substring(definition FROM format('\m%s,\n\s*(.*) AS %s\M', previous.attname, a.attname)),
                  r.id || i.stored_as)
  FROM sketch_internal.inputs(r) i JOIN pg_attribute a ON (a.attrelid, a.attname) = (inputs, i.stored_as::name)
  JOIN pg_attribute previous ON (previous.attrelid, previous.attnum) = (inputs, a.attnum - 1)
  WHERE i.kind IN ('distinct', 'dimension', 'topk')
  ORDER BY array_position('{distinct,dimension,topk}', i.kind), a.attnum;
END $$;
COMMENT ON FUNCTION sketch_internal.input_formulas IS
  'the inputs that can name a subject; rollups of one source have the same formula for the same column or expression';

CREATE FUNCTION sketch_internal.is_subject_sql(s sketch_internal.subject, stored_as text)
  RETURNS text IMMUTABLE LANGUAGE sql
  RETURN stored_as || ' ' || (s).equals || ' ' || (s).literal;
COMMENT ON FUNCTION sketch_internal.is_subject_sql IS 'a condition that a column is the subject';

CREATE FUNCTION sketch_internal.may_hold_sql(r sketch_internal.rollup, s sketch_internal.subject) RETURNS text
  STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN coalesce((
    SELECT string_agg(CASE i.kind
      WHEN 'dimension' THEN format('(%s OR overflow IS NOT NULL AND %L)',
                                   sketch_internal.is_subject_sql(s, i.stored_as), i.stored_as <> 'd1')
      -- A sketch that changes when a value is added did not hold it.
      ELSE format('CASE WHEN NOT (%s.sketch_verify(%s::bytea)).ok THEN true %s END', '@extschema@', i.stored_as, (
        SELECT string_agg(format('WHEN bucket < %1$L THEN sketch_store.hll_add(%2$s, %3$s)::bytea = %2$s::bytea',
                                 p.ends, i.stored_as, p.hashed), ' ' ORDER BY p.starts)
        FROM sketch_internal.key_periods(r, s.literal) p)) END, ' AND ')
    FROM sketch_internal.input_formulas(r) i WHERE i.formula = s.formula AND i.kind <> 'topk'), 'true');
END $$;
COMMENT ON FUNCTION sketch_internal.may_hold_sql IS
  'a condition that is false only for stored groups that the subject had no row in';

CREATE FUNCTION sketch_internal.expired_holders(r sketch_internal.rollup, s sketch_internal.subject)
  RETURNS TABLE (level integer, starts timestamptz) STABLE LANGUAGE plpgsql AS $$
DECLARE
  suspect tstzmultirange := sketch_internal.expired(r);
  l sketch_internal.level;
BEGIN
  -- A level that rules the subject out of some time does so for every level.
  FOR l IN SELECT * FROM sketch_internal.level WHERE rollup_id = r.id ORDER BY number DESC LOOP
    EXIT WHEN isempty(suspect);
    SELECT suspect - (l.kept - coalesce(holders, '{}') - (
      SELECT coalesce(range_agg(tstzrange(o.starts, o.ends)), '{}') FROM sketch_internal.open_mismatches(r) o
      WHERE o.level = l.number))
    INTO suspect FROM sketch_internal.query_as(sketch_internal.owner_of(r.source), format(
      'SELECT range_agg(tstzrange(bucket, sketch.bucket_end(bucket, %L, %L))) FROM %s WHERE %s AND %s',
      l.width, r.time_zone, sketch_internal.level_table(r, l.number),
      sketch_internal.ranges_sql('bucket', sketch_internal.buckets_around(suspect, l.width, r.time_zone)),
      sketch_internal.may_hold_sql(r, s))) found(holders tstzmultirange);
  END LOOP;
  RETURN QUERY SELECT b.level, b.starts FROM sketch_internal.bucket b
  WHERE b.rollup_id = r.id AND b.starts < r.horizon AND b.events > 0 AND tstzrange(b.starts, b.ends) && suspect;
END $$;
COMMENT ON FUNCTION sketch_internal.expired_holders IS 'the buckets that may hold the subject from before the horizon';

CREATE FUNCTION sketch_internal.subject_json(r sketch_internal.rollup, s sketch_internal.subject) RETURNS jsonb
  STABLE LANGUAGE plpgsql SET timezone = 'UTC' AS $$
BEGIN
  RETURN (SELECT spelled FROM sketch_internal.query_as(sketch_internal.owner_of(r.source),
            format('SELECT to_jsonb(%s)', s.literal)) subject(spelled jsonb));
END $$;
COMMENT ON FUNCTION sketch_internal.subject_json IS 'the subject as records spell the value of a dimension';

CREATE FUNCTION sketch_internal.is_spelling_of(value jsonb, subject jsonb) RETURNS boolean IMMUTABLE LANGUAGE sql
  RETURN value = subject OR lower(btrim(value #>> '{}')) = lower(btrim(subject #>> '{}'));
COMMENT ON FUNCTION sketch_internal.is_spelling_of IS 'whether a value in a record gives the subject away';

CREATE FUNCTION sketch_internal.naming_dimensions(r sketch_internal.rollup, s sketch_internal.subject)
  RETURNS TABLE (stored_as text, name text) STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN QUERY SELECT i.stored_as, i.name FROM sketch_internal.input_formulas(r) i
  WHERE i.kind = 'dimension' AND (strpos(i.formula, s.formula) > 0 OR strpos(s.formula, i.formula) > 0);
END $$;
COMMENT ON FUNCTION sketch_internal.naming_dimensions IS
  'the dimensions that can spell the subject: its column, or one such as lower(email) for email';

CREATE FUNCTION sketch_internal.forget_mentions(r sketch_internal.rollup, s sketch_internal.subject) RETURNS void
  LANGUAGE plpgsql AS $$
DECLARE
  subject jsonb := sketch_internal.subject_json(r, s);
  d record;
BEGIN
  UPDATE sketch_internal.damage SET bytes = NULL WHERE rollup_id = r.id AND bytes IS NOT NULL;
  FOR d IN SELECT * FROM sketch_internal.naming_dimensions(r, s) LOOP
    DELETE FROM sketch_internal.group_check
    WHERE rollup_id = r.id AND sketch_internal.is_spelling_of(dimensions -> d.name, subject);
    -- The place is a digest of the key, and so would confirm a guess.
    UPDATE sketch_internal.damage SET key = key - d.stored_as, place = int8send(id)
    WHERE rollup_id = r.id AND sketch_internal.is_spelling_of(key -> d.stored_as, subject);
  END LOOP;
END $$;
COMMENT ON FUNCTION sketch_internal.forget_mentions IS
  'takes the subject out of findings and the quarantine, which outlast the rows that they are about';

CREATE FUNCTION sketch_internal.ledger_mentions(related sketch_internal.rollup[], s sketch_internal.subject)
  RETURNS bigint STABLE LANGUAGE plpgsql AS $$
DECLARE
  subject jsonb := sketch_internal.subject_json(related[1], s);
BEGIN
  RETURN (SELECT count(DISTINCT id) FROM (
    SELECT e.id FROM unnest(related) r, sketch_internal.naming_dimensions(r, s) d, sketch_internal.ledger e
    WHERE e.of_rollup = r.id AND sketch_internal.is_spelling_of(e.dimensions -> d.name, subject)
    -- Of a dropped rollup, only the owner and the names are known.
    UNION ALL SELECT e.id FROM sketch_internal.ledger e, jsonb_each(e.dimensions) d
    WHERE e.of_rollup NOT IN (SELECT id FROM sketch_internal.rollup)
      AND e.owner IN (SELECT pg_get_userbyid(sketch_internal.owner_of(source)) FROM unnest(related))
      AND lower(d.key) = lower(s.name) AND sketch_internal.is_spelling_of(d.value, subject)) mentions);
END $$;
COMMENT ON FUNCTION sketch_internal.ledger_mentions IS 'how many ledger entries have the subject as a dimension';

CREATE FUNCTION sketch_internal.lock_rollups_of_source(named sketch_internal.rollup) RETURNS sketch_internal.rollup[]
  LANGUAGE plpgsql AS $$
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

CREATE FUNCTION sketch_internal.rebuild_without(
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

CREATE FUNCTION sketch_internal.erasure_status() RETURNS TABLE (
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

CREATE VIEW sketch.erasures AS SELECT * FROM sketch_internal.erasure_status();
COMMENT ON VIEW sketch.erasures IS 'what each erasure did and what it left; it does not hold the subject';

CREATE FUNCTION sketch_internal.erasure_bucket_status()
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

CREATE VIEW sketch.erasure_buckets AS SELECT * FROM sketch_internal.erasure_bucket_status();
COMMENT ON VIEW sketch.erasure_buckets IS 'the buckets that an erasure dropped, or that may still hold its subject';
GRANT SELECT ON sketch.erasures, sketch.erasure_buckets TO PUBLIC;

CREATE FUNCTION sketch.erase(rollup text, column_name text, value anycompatible, drop_expired boolean DEFAULT false,
                             reference text DEFAULT NULL) RETURNS SETOF sketch.erasures LANGUAGE sketch_definer AS $$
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
