-- Where the subject of an erasure can be found: in buckets, findings, the quarantine and the ledger.

CREATE OR REPLACE FUNCTION sketch_internal.input_formulas(r sketch_internal.rollup)
  RETURNS TABLE (stored_as text, name text, kind text, type oid, formula text) STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN QUERY SELECT i.stored_as, i.name, i.kind, i.type, i.formula
  FROM sketch_internal.inputs(r, r.source, sketch_internal.logged_names(r)) WITH ORDINALITY i
  LEFT JOIN sketch_internal.measure_kind k ON k.kind = i.kind
  WHERE i.kind = 'dimension' OR k.names_subject ORDER BY k.may_hold_sql IS NULL, ordinality;
END $$;
COMMENT ON FUNCTION sketch_internal.input_formulas IS
  'the inputs that can name a subject; rollups of one source have the same formula for the same column or expression';

CREATE OR REPLACE FUNCTION sketch_internal.equality_sql(type oid) RETURNS text STABLE LANGUAGE plpgsql AS $$
BEGIN
  IF sketch_internal.is_hash(type) THEN
    RETURN NULL;
  END IF;
  RETURN coalesce((
    SELECT format('OPERATOR(%s.%s)', o.oprnamespace::regnamespace, o.oprname)
    FROM pg_opclass c JOIN pg_amop m ON m.amopfamily = c.opcfamily JOIN pg_operator o ON o.oid = m.amopopr
    WHERE c.opcmethod = (SELECT oid FROM pg_am WHERE amname = 'btree') AND c.opcdefault AND c.opcintype = type
      AND m.amoplefttype = type AND m.amoprighttype = type AND m.amopstrategy = 3), '=');
END $$;
COMMENT ON FUNCTION sketch_internal.equality_sql IS
  'a type''s own =, since that of pg_catalog would compare citext as text; NULL for a hash, which is compared so';

CREATE OR REPLACE FUNCTION sketch_internal.is_subject_sql(s sketch_internal.subject, stored_as text)
  RETURNS text IMMUTABLE LANGUAGE sql
  RETURN coalesce(stored_as || ' ' || (s).equals || ' ' || (s).literal,
                  stored_as || '::text = ' || (s).literal || '::text');
COMMENT ON FUNCTION sketch_internal.is_subject_sql IS 'a condition that a column is the subject';

CREATE OR REPLACE FUNCTION sketch_internal.subjects_rows_sql(
  r sketch_internal.rollup, s sketch_internal.subject, stored_as text, part text
) RETURNS text STABLE LANGUAGE plpgsql AS $$
BEGIN
  IF NOT (sketch_internal.has_formulas(r) AND sketch_internal.is_careful()) THEN
    RETURN format('%s WHERE %s', sketch_internal.store(r, part), sketch_internal.is_subject_sql(s, stored_as));
  END IF;
  -- The formula may raise on someone else's row.
  RETURN format('%s given WHERE %s',
    CASE part WHEN 'rows' THEN r.source::text ELSE sketch_internal.store(r, 'late') END,
    sketch_internal.is_subject_sql(s, format('((sketch_store.evaluate(NULL::%s, ROW(%s)::%s, true)).inputs).%s',
      sketch_internal.store(r, 'late_rows'),
      CASE part WHEN 'rows' THEN sketch_internal.logged_columns_sql(r) ELSE 'given.*' END,
      sketch_internal.store(r, 'late'), stored_as)));
END $$;
COMMENT ON FUNCTION sketch_internal.subjects_rows_sql IS
  'what follows FROM to read or delete the subject''s rows: in the source, or with late_rows in the late log';

CREATE OR REPLACE FUNCTION sketch_internal.may_hold_sql(r sketch_internal.rollup, s sketch_internal.subject)
  RETURNS text STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN coalesce((
    -- What was counted without the column, or by another formula, rules no one out.
    SELECT string_agg(format('(bucket < %L OR %s)', sketch_internal.unchanged_since(r.id, i.kind, i.name), CASE i.kind
      WHEN 'dimension' THEN format('(%s OR overflow IS NOT NULL AND %L)',
                                   sketch_internal.is_subject_sql(s, i.stored_as), i.stored_as <> 'd1')
      ELSE format('CASE WHEN NOT (%s.sketch_verify(%s::bytea)).ok THEN true %s END', '@extschema@', i.stored_as, (
        SELECT string_agg(format('WHEN bucket < %4$L THEN ' || k.may_hold_sql, i.stored_as,
                                 CASE WHEN k.is_keyed THEN p.hashed ELSE s.literal END, '@extschema@', p.ends),
                          ' ' ORDER BY p.starts)
        FROM sketch_internal.key_periods(r, s.literal) p)) END), ' AND ')
    FROM sketch_internal.input_formulas(r) i LEFT JOIN sketch_internal.measure_kind k USING (kind)
    WHERE i.formula = s.formula AND (i.kind = 'dimension' OR k.may_hold_sql IS NOT NULL)), 'true');
END $$;
COMMENT ON FUNCTION sketch_internal.may_hold_sql IS
  'a condition that is false only for stored groups that the subject had no row in';

CREATE OR REPLACE FUNCTION sketch_internal.suspect_times(
  r sketch_internal.rollup, s sketch_internal.subject, suspect tstzmultirange
) RETURNS tstzmultirange STABLE LANGUAGE plpgsql AS $$
DECLARE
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
  RETURN suspect;
END $$;
COMMENT ON FUNCTION sketch_internal.suspect_times IS 'the part of a set of times whose buckets may hold the subject';

CREATE OR REPLACE FUNCTION sketch_internal.cascades(source regclass) RETURNS SETOF pg_constraint
  STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN QUERY
  WITH RECURSIVE reached(relation, key) AS (
    SELECT source::oid, 0::oid
    UNION SELECT k.conrelid, k.oid FROM reached JOIN pg_constraint k
      ON k.confrelid = ANY (sketch_internal.descendants(ARRAY[relation::regclass])::oid[])
     AND k.confdeltype IN ('c', 'n', 'd'))
  SELECT * FROM pg_constraint WHERE oid IN (SELECT key FROM reached);
END $$;
COMMENT ON FUNCTION sketch_internal.cascades IS 'the foreign keys through which a DELETE on a table changes other rows';

CREATE OR REPLACE FUNCTION sketch_internal.bare_formula(formula text) RETURNS text IMMUTABLE LANGUAGE sql
  RETURN regexp_replace(formula, '^\((.*)\)::[^()]*$', '\1');
COMMENT ON FUNCTION sketch_internal.bare_formula IS 'a formula without the cast that takes off a domain or a length';

CREATE OR REPLACE FUNCTION sketch_internal.subject_in(
  r sketch_internal.rollup, source regclass, s sketch_internal.subject, type oid
) RETURNS sketch_internal.subject STABLE LANGUAGE plpgsql AS $$
DECLARE
  integers constant oid[] := '{int2,int4,int8}'::regtype[];
  columns text[];
BEGIN
  IF r.source = ANY (sketch_internal.descendants(ARRAY[source])) THEN
    RETURN s;
  END IF;
  -- Another table has the subject in its foreign key to the subject's column. If no table has such a key, the column is
  -- none like id, and its name means the same elsewhere.
  SELECT array_agg(CASE WHEN r.source = k.conrelid THEN quote_ident(child.attname) END) INTO columns
  FROM sketch_internal.cascades(source) k, unnest(k.conkey, k.confkey) pair(child_number, parent_number),
       pg_attribute child, pg_attribute parent
  WHERE (child.attrelid, child.attnum) = (k.conrelid, child_number)
    AND (parent.attrelid, parent.attnum) = (k.confrelid, parent_number)
    AND k.confrelid = source AND quote_ident(parent.attname) = sketch_internal.bare_formula(s.formula);
  -- With two such columns, neither rules the subject out.
  s.formula := (
    SELECT min(i.formula) FROM sketch_internal.input_formulas(r) i
    WHERE sketch_internal.bare_formula(i.formula)
          = ANY (coalesce(columns, ARRAY[sketch_internal.bare_formula(s.formula)]))
      AND (i.type = subject_in.type OR ARRAY[i.type, subject_in.type] <@ integers)
    HAVING count(DISTINCT i.formula) = 1);
  RETURN s;
END $$;
COMMENT ON FUNCTION sketch_internal.subject_in IS
  'the subject of one source as a rollup knows it; the formula is NULL if that of another table has no column for it';

CREATE OR REPLACE FUNCTION sketch_internal.rows_left(r sketch_internal.rollup, s sketch_internal.subject)
  RETURNS TABLE (relation regclass, rows_left bigint) STABLE LANGUAGE plpgsql AS $$
DECLARE
  stored_as text := (SELECT min(i.stored_as) FROM sketch_internal.input_formulas(r) i WHERE i.formula = s.formula);
BEGIN
  -- A trigger can keep a row, and a writer can add one.
  IF stored_as IS NOT NULL THEN
    RETURN QUERY SELECT r.source, kept FROM sketch_internal.query_as(sketch_internal.owner_of(r.source),
      'SELECT count(*) FROM ' || sketch_internal.subjects_rows_sql(r, s, stored_as, 'rows')) counted(kept bigint);
  END IF;
  FOR relation IN
    SELECT c.oid FROM pg_class c
    WHERE c.oid IN (SELECT unnest(sketch_internal.members(r, have_left => true)))
      AND c.relkind = 'r' AND s.formula IS NOT NULL
  LOOP
    BEGIN
      rows_left := (SELECT kept FROM sketch_internal.query_as(sketch_internal.owner_of(r.source), format(
        'SELECT count(*) FROM ONLY %s WHERE %s', relation, sketch_internal.is_subject_sql(s, '(' || s.formula || ')')
      )) counted(kept bigint));
    EXCEPTION WHEN OTHERS THEN
      IF sketch_internal.may_pass(SQLSTATE) THEN RAISE; END IF;
      -- It has other columns or another owner by now, and so rules no one out.
      rows_left := 1;
    END;
    RETURN NEXT;
  END LOOP;
END $$;
COMMENT ON FUNCTION sketch_internal.rows_left IS
  'the subject''s rows in a source and in each table detached from it; 1 for a table that cannot be searched';

CREATE OR REPLACE FUNCTION sketch_internal.subject_json(r sketch_internal.rollup, s sketch_internal.subject)
  RETURNS jsonb STABLE LANGUAGE plpgsql SET timezone = 'UTC' AS $$
BEGIN
  RETURN (SELECT spelled FROM sketch_internal.query_as(sketch_internal.owner_of(r.source),
            format('SELECT to_jsonb(%s)', s.literal)) subject(spelled jsonb));
END $$;
COMMENT ON FUNCTION sketch_internal.subject_json IS 'the subject as records spell the value of a dimension';

CREATE OR REPLACE FUNCTION sketch_internal.is_spelling_of(value jsonb, subject jsonb)
  RETURNS boolean IMMUTABLE LANGUAGE sql
  RETURN value = subject OR lower(btrim(value #>> '{}')) = lower(btrim(subject #>> '{}'));
COMMENT ON FUNCTION sketch_internal.is_spelling_of IS 'whether a value in a record gives the subject away';

CREATE OR REPLACE FUNCTION sketch_internal.naming_dimensions(r sketch_internal.rollup, s sketch_internal.subject)
  RETURNS TABLE (stored_as text, name text) STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN QUERY SELECT i.stored_as, i.name FROM sketch_internal.input_formulas(r) i
  WHERE i.kind = 'dimension' AND (strpos(i.formula, s.formula) > 0 OR strpos(s.formula, i.formula) > 0);
END $$;
COMMENT ON FUNCTION sketch_internal.naming_dimensions IS
  'the dimensions that can spell the subject: its column, or one such as lower(email) for email';

CREATE OR REPLACE FUNCTION sketch_internal.forget_mentions(r sketch_internal.rollup, s sketch_internal.subject)
  RETURNS void LANGUAGE plpgsql AS $$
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

CREATE OR REPLACE FUNCTION sketch_internal.ledger_mentions(r sketch_internal.rollup, s sketch_internal.subject)
  RETURNS SETOF bigint STABLE LANGUAGE plpgsql AS $$
DECLARE
  subject jsonb := sketch_internal.subject_json(r, s);
BEGIN
  RETURN QUERY
  SELECT e.id FROM sketch_internal.naming_dimensions(r, s) d, sketch_internal.ledger e
  WHERE e.of_rollup = r.id AND sketch_internal.is_spelling_of(e.dimensions -> d.name, subject)
  -- Of a dropped rollup or dimension, only the owner and the names are known.
  UNION SELECT e.id FROM sketch_internal.ledger e, jsonb_each(e.dimensions) d
  WHERE e.of_rollup NOT IN (SELECT id FROM sketch_internal.rollup WHERE id <> r.id)
    AND e.owner = pg_get_userbyid(sketch_internal.owner_of(r.source))
    AND lower(d.key) = lower(s.name) AND sketch_internal.is_spelling_of(d.value, subject);
END $$;
COMMENT ON FUNCTION sketch_internal.ledger_mentions IS 'the ledger entries that have the subject as a dimension';
