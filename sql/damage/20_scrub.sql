-- Finding damage. A scan reads pages directly, so it runs no user's code and sees every row.

CREATE OR REPLACE FUNCTION sketch_internal.scan_table(relation regclass, progress_seconds double precision)
  RETURNS SETOF sketch_internal.finding STABLE LANGUAGE c ROWS 1 AS 'MODULE_PATHNAME', 'pg_sketch_scan_table';
COMMENT ON FUNCTION sketch_internal.scan_table IS 'checks every sketch that the snapshot sees in one table';

CREATE OR REPLACE FUNCTION sketch_internal.scan_row(relation regclass, row_id tid) RETURNS SETOF sketch_internal.finding
  STABLE STRICT LANGUAGE c ROWS 1 AS 'MODULE_PATHNAME', 'pg_sketch_scan_row';
COMMENT ON FUNCTION sketch_internal.scan_row IS 'checks every sketch in one row, if the snapshot sees it';

CREATE OR REPLACE FUNCTION sketch_internal.holds_sketches(type oid) RETURNS boolean
  STABLE STRICT LANGUAGE c AS 'MODULE_PATHNAME', 'pg_sketch_holds_sketches';
COMMENT ON FUNCTION sketch_internal.holds_sketches IS 'whether a type is a sketch or has one inside';

CREATE OR REPLACE FUNCTION sketch_internal.level_stored_in(relation regclass) RETURNS sketch_internal.level
  STABLE LANGUAGE plpgsql AS $$
DECLARE
  stored sketch_internal.level;
BEGIN
  SELECT l.* INTO stored FROM sketch_internal.rollup r JOIN sketch_internal.level l ON l.rollup_id = r.id
  WHERE to_regclass(sketch_internal.level_table(r, l.number)) = relation;
  IF NOT FOUND THEN
    SELECT id INTO stored.rollup_id FROM sketch_internal.rollup r
    WHERE to_regclass(sketch_internal.store(r, 'totals')) = relation;
  END IF;
  RETURN stored;
END $$;
COMMENT ON FUNCTION sketch_internal.level_stored_in IS
  'the level of a rollup that a table stores, if any; for a table of totals, only the rollup';

CREATE OR REPLACE FUNCTION sketch_internal.key_columns(relation regclass)
  RETURNS smallint[] STABLE LANGUAGE plpgsql AS $$
BEGIN
  IF (sketch_internal.level_stored_in(relation)).rollup_id IS NOT NULL THEN
    RETURN ARRAY(SELECT attnum FROM pg_attribute WHERE attrelid = relation AND attname ~ '^(bucket|level|d[0-9]+)$');
  END IF;
  RETURN (SELECT (indkey::smallint[])[0:indnkeyatts - 1] FROM pg_index
          WHERE indrelid = relation AND indisunique AND indisvalid AND indpred IS NULL AND indexprs IS NULL
            AND NOT EXISTS (SELECT FROM pg_attribute WHERE attrelid = relation AND attnum = ANY (indkey)
                                                       AND sketch_internal.holds_sketches(atttypid))
          ORDER BY indisprimary DESC, indisreplident DESC, indexrelid LIMIT 1);
END $$;
COMMENT ON FUNCTION sketch_internal.key_columns IS 'the columns that tell a table''s rows apart, or NULL';

CREATE OR REPLACE FUNCTION sketch_internal.row_key(relation regclass, columns smallint[], row_id tid) RETURNS jsonb
  STABLE STRICT LANGUAGE plpgsql SET TimeZone = 'UTC' AS $$
BEGIN
  RETURN (SELECT key FROM sketch_internal.query_as(sketch_internal.owner_of(relation), format(
    'SELECT to_jsonb(k.*) FROM (SELECT %s FROM ONLY %s WHERE ctid = %L) k',
    (SELECT string_agg(quote_ident(attname), ', ') FROM pg_attribute
     WHERE attrelid = relation AND attnum = ANY (columns)),
    relation, row_id)) keyed(key jsonb));
EXCEPTION WHEN internal_error OR system_error OR data_exception THEN
  RETURN NULL;
END $$;
COMMENT ON FUNCTION sketch_internal.row_key IS 'the key of a row, unless that is damaged too';

CREATE OR REPLACE FUNCTION sketch_internal.table_damage(relation regclass, progress_every interval)
  RETURNS SETOF sketch_internal.damage STABLE LANGUAGE plpgsql AS $$
DECLARE
  l sketch_internal.level := sketch_internal.level_stored_in(relation);
  columns smallint[] := sketch_internal.key_columns(relation);
  f sketch_internal.finding;
  d sketch_internal.damage;
BEGIN
  SELECT relation, l.rollup_id, l.number INTO d.relation, d.rollup_id, d.level;
  FOR f IN SELECT * FROM sketch_internal.scan_table(relation, extract(epoch FROM progress_every)) LOOP
    SELECT f.row_id, f.row_version, f.failure, f.page, f.stored_crc, f.computed_crc, f.detail, f.bytes, f.is_unreadable
    INTO d.row_id, d.row_version, d.failure, d.page, d.stored_crc, d.computed_crc, d.detail, d.bytes, d.is_unreadable;
    d.is_row_sound := f.sound_columns IS NULL;
    d.column_name := (SELECT attname FROM pg_attribute WHERE attrelid = relation AND attnum = f.attnum);
    d.key := CASE WHEN d.is_row_sound OR f.sound_columns >= ALL (columns)
                  THEN sketch_internal.row_key(relation, columns, f.row_id) END;
    IF d.rollup_id IS NOT NULL THEN
      d.bucket := d.key ->> 'bucket';
    ELSIF d.key @? 'strict $.* ? (@ == null)' THEN
      -- A unique index lets many rows have NULL.
      d.key := NULL;
    END IF;
    d.place := sha256(textsend(concat(f.attnum, ' ', coalesce(d.key::text, f.row_id::text))));
    RETURN NEXT d;
  END LOOP;
END $$;
COMMENT ON FUNCTION sketch_internal.table_damage IS 'the damage in one table, with the key of each row';

CREATE OR REPLACE FUNCTION sketch_internal.index_damage(filter regclass) RETURNS SETOF sketch_internal.damage
  STABLE LANGUAGE plpgsql AS $$
DECLARE
  d sketch_internal.damage;
BEGIN
  SELECT indrelid, relname, false, true INTO d.relation, d.index_name, d.is_unreadable, d.is_row_sound
  FROM pg_index JOIN pg_class c ON c.oid = indexrelid WHERE indexrelid = filter;
  FOR d.page, d.failure, d.stored_crc, d.computed_crc, d.detail IN
    SELECT block, failure, stored_crc, computed_crc, detail FROM @extschema@.bloom_filter_verify(filter)
  LOOP
    d.place := sha256(textsend(concat_ws(' ', quote_literal(d.index_name), d.page, d.detail)));
    RETURN NEXT d;
  END LOOP;
END $$;
COMMENT ON FUNCTION sketch_internal.index_damage IS 'the damage in one bloom_filter index, entered under its table';

CREATE OR REPLACE FUNCTION sketch_internal.parts_to_scrub(relation regclass)
  RETURNS TABLE (part regclass, its_table regclass, index_name text) LANGUAGE plpgsql AS $$
DECLARE
  members oid[] := sketch_internal.descendants(ARRAY[relation]);
  c pg_class;
  is_fit boolean := false;
BEGIN
  IF relation IS NULL OR sketch_internal.owner_of(relation) IS NULL THEN
    RAISE undefined_table USING MESSAGE = format('relation %s does not exist', coalesce(relation::text, 'null')),
      HINT = 'Name a table or a bloom_filter index.';
  END IF;
  FOR c IN
    SELECT * FROM pg_class
    WHERE oid = ANY (members || ARRAY(SELECT indexrelid FROM pg_index WHERE indrelid = ANY (members)))
    ORDER BY relkind = 'i', oid
  LOOP
    IF NOT sketch_internal.caller_owns(c.oid) THEN
      RAISE insufficient_privilege USING MESSAGE = format('must be owner of %s', c.oid::regclass),
        HINT = 'Scrub and repair show and change every row, whatever its row-level security.';
    END IF;
    CONTINUE WHEN c.relam <> (SELECT oid FROM pg_am WHERE amname = 'bloom_filter')
              AND (c.relkind NOT IN ('r', 'm', 'p', 'f') OR NOT EXISTS (
                SELECT FROM pg_attribute WHERE attrelid = c.oid AND sketch_internal.holds_sketches(atttypid)))
              AND (c.relkind <> 'r' OR sketch_internal.rollup_of_part(c.oid::regclass::text) IS NULL);
    is_fit := is_fit OR c.relkind <> 'f';
    CONTINUE WHEN c.relkind IN ('p', 'I');
    IF c.relkind = 'f' OR (c.relpersistence = 'u' AND pg_is_in_recovery()) THEN
      RAISE WARNING 'skipping %, whose pages are on another server', c.oid::regclass;
      CONTINUE;
    END IF;
    part := c.oid;
    its_table := coalesce((SELECT indrelid FROM pg_index WHERE indexrelid = c.oid), c.oid);
    IF sketch_internal.citus_table_among(ARRAY[its_table]) IS NOT NULL THEN
      RAISE feature_not_supported USING MESSAGE = format('Citus keeps the rows of table %s in shards', its_table),
        HINT = format('Scrub each with run_command_on_placements(%L, %L).', its_table,
                      'SELECT count(*) FROM sketch.scrub(%L)');
    END IF;
    index_name := CASE c.relkind WHEN 'i' THEN c.relname END;
    RETURN NEXT;
  END LOOP;
  IF NOT is_fit THEN
    RAISE wrong_object_type USING MESSAGE = format('%s stores no sketch and no bloom_filter index', relation),
      HINT = 'For a rollup, use sketch.scrub_rollup. For a view or bytea, use sketch_verify in a query.';
  END IF;
END $$;
COMMENT ON FUNCTION sketch_internal.parts_to_scrub IS
  'the tables and indexes whose pages hold a relation''s sketches; an error unless the caller owns all';

CREATE OR REPLACE FUNCTION sketch_internal.scrub(relation regclass, progress_every interval) RETURNS SETOF sketch.damage
  LANGUAGE plpgsql AS $$
#variable_conflict use_variable
DECLARE
  records boolean := NOT current_setting('transaction_read_only')::boolean;
  began_at timestamptz;
  p record;
  d sketch_internal.damage;
BEGIN
  FOR p IN SELECT * FROM sketch_internal.parts_to_scrub(relation) LOOP
    began_at := clock_timestamp();
    FOR d IN SELECT * FROM sketch_internal.table_damage(p.part, progress_every) WHERE p.index_name IS NULL
             UNION ALL SELECT * FROM sketch_internal.index_damage(p.part) WHERE p.index_name IS NOT NULL LOOP
      RETURN NEXT sketch_internal.shown_damage(d);
      IF records THEN
        PERFORM sketch_internal.enter_damage(d);
      END IF;
    END LOOP;
    IF p.index_name IS NOT NULL AND progress_every IS NOT NULL THEN
      RAISE NOTICE 'scrubbed index "%"', p.index_name;
    END IF;
    IF records THEN
      UPDATE sketch_internal.damage e SET state = 'gone', closed_at = clock_timestamp()
      WHERE e.relation = p.its_table AND e.closed_at IS NULL AND e.seen_at < began_at
        AND (e.index_name IS NOT DISTINCT FROM p.index_name OR e.index_name NOT IN (
          SELECT relname FROM pg_index JOIN pg_class c ON c.oid = indexrelid WHERE indrelid = p.its_table));
    END IF;
  END LOOP;
  IF records THEN
    DELETE FROM sketch_internal.damage WHERE id IN (
      SELECT id FROM sketch_internal.damage e WHERE NOT EXISTS (SELECT FROM pg_class WHERE oid = e.relation)
      FOR UPDATE SKIP LOCKED);
  END IF;
END $$;
COMMENT ON FUNCTION sketch_internal.scrub IS
  'lists a relation''s damage; unless the transaction is read-only, enters it, and closes entries not found again';

CREATE OR REPLACE FUNCTION sketch_internal.enter_damage(d sketch_internal.damage) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
  SELECT nextval('sketch_internal.damage_id_seq'), clock_timestamp(), clock_timestamp(), 'open', 0
  INTO d.id, d.found_at, d.seen_at, d.state, d.attempts;
  INSERT INTO sketch_internal.damage SELECT d.* ON CONFLICT (relation, place) WHERE closed_at IS NULL DO UPDATE
  SET (row_id, row_version, column_name, failure, page, stored_crc, computed_crc, detail, bytes, is_unreadable,
       is_row_sound, seen_at)
    = (d.row_id, d.row_version, d.column_name, d.failure, d.page, d.stored_crc, d.computed_crc, d.detail, d.bytes,
       d.is_unreadable, d.is_row_sound, d.seen_at);
END $$;
COMMENT ON FUNCTION sketch_internal.enter_damage IS 'opens an entry, or brings the open one for its place up to date';

CREATE OR REPLACE FUNCTION sketch.scrub(relation regclass, progress_every interval DEFAULT '10 seconds')
  RETURNS SETOF sketch.damage LANGUAGE sketch_definer AS $$
BEGIN
  RETURN QUERY SELECT * FROM sketch_internal.scrub(relation, progress_every);
END $$;
COMMENT ON FUNCTION sketch.scrub IS
  'checks every sketch and bloom_filter index of a table, or one index, and enters any damage in sketch.quarantine';

CREATE OR REPLACE FUNCTION sketch_internal.sketch_tables(r sketch_internal.rollup) RETURNS regclass[]
  STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN ARRAY(SELECT sketch_internal.level_table(r, n) FROM unnest(sketch_internal.levels_dividing(r, NULL)) n
               UNION ALL SELECT sketch_internal.store(r, 'totals') WHERE sketch_internal.all_dimensions(r) <> '{}');
END $$;
COMMENT ON FUNCTION sketch_internal.sketch_tables IS 'the tables of a rollup''s levels and totals';

CREATE OR REPLACE FUNCTION sketch.scrub_rollup(rollup text, progress_every interval DEFAULT '10 seconds')
  RETURNS SETOF sketch.damage LANGUAGE sketch_definer AS $$
DECLARE
  r sketch_internal.rollup := sketch_internal.owned_rollup(rollup);
BEGIN
  RETURN QUERY SELECT found.* FROM unnest(sketch_internal.sketch_tables(r)) stored,
    sketch_internal.scrub(stored, progress_every) found;
END $$;
COMMENT ON FUNCTION sketch.scrub_rollup IS 'scrubs every level of a rollup, and its totals';
