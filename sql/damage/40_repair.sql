-- Repairing a table from a copy, and an index from its table. Statements run as the table's owner, whose triggers,
-- domains and operators must not get the rights of a superuser who repairs it.

CREATE OR REPLACE FUNCTION sketch_store.likeness(damaged anyelement, whole anyelement) RETURNS text
  IMMUTABLE LANGUAGE c AS 'MODULE_PATHNAME', 'pg_sketch_likeness';
COMMENT ON FUNCTION sketch_store.likeness IS
  'whether a damaged value was this one: same, different or unknown; an error if the second is damaged too';

CREATE OR REPLACE FUNCTION sketch_internal.same_key_sql(d sketch_internal.damage)
  RETURNS text STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN (
    SELECT string_agg(CASE WHEN k.value = 'null' THEN format('c.%I IS NULL', k.key) ELSE format(
      'c.%1$I OPERATOR(%2$s.=) (SELECT t.%1$I FROM ONLY %3$s t WHERE t.ctid = %4$L)', k.key,
      coalesce(o.oprnamespace::regnamespace::text, 'pg_catalog'), d.relation, d.row_id) END, ' AND ')
    FROM jsonb_each(d.key) k LEFT JOIN pg_attribute a ON (a.attrelid, a.attname) = (d.relation, k.key::name)
    LEFT JOIN pg_type t ON t.oid = sketch_internal.base_type(a.atttypid)
    LEFT JOIN pg_operator o
      ON (o.oprname, o.oprleft, o.oprright, o.oprnamespace) = ('=', t.oid, t.oid, t.typnamespace));
END $$;
COMMENT ON FUNCTION sketch_internal.same_key_sql IS 'a condition that row c of a copy has the key of an entry''s row';

CREATE OR REPLACE FUNCTION sketch_internal.copy_sql(
  d sketch_internal.damage, copy regclass, version_column text, first_xmin xid
) RETURNS text STABLE LANGUAGE plpgsql AS $$
BEGIN
  -- The copy is read once, so what is written is what was judged. The table's triggers get the caller's search_path.
  RETURN format($sql$
    WITH candidate AS MATERIALIZED (
      SELECT c.%3$I::%4$s AS value, %7$s::text AS version FROM %5$s c WHERE %6$s LIMIT 2),
    judged AS MATERIALIZED (
      SELECT c.value, count(*) OVER () AS copies, sketch_store.likeness(%9$s, c.value) AS likeness,
             c.version = %8$s::text AS versions_agree, set_config('search_path', %10$L, true)
      FROM candidate c, ONLY %1$s t WHERE t.ctid = %2$L),
    written AS (
      UPDATE ONLY %1$s t SET %3$I = j.value FROM judged j
      WHERE t.ctid = %2$L AND j.copies = 1 AND (j.likeness = 'same' OR j.likeness = 'unknown' AND j.versions_agree)
      RETURNING t.ctid AS row_id, t.xmin AS row_version, sketch_store.likeness(t.%3$I, j.value) = 'same' AS is_intact)
    SELECT copies, likeness, versions_agree, row_id, row_version, is_intact FROM judged LEFT JOIN written ON true $sql$,
    d.relation, d.row_id, d.column_name,
    (SELECT format_type(atttypid, -1) FROM pg_attribute WHERE attrelid = d.relation AND attname = d.column_name),
    copy, sketch_internal.same_key_sql(d),
    coalesce('c.' || quote_ident(CASE version_column WHEN 'xmin' THEN 'row_xmin' ELSE version_column END), 'NULL'),
    coalesce(CASE version_column WHEN 'xmin' THEN quote_literal(first_xmin) END, 't.' || quote_ident(version_column),
             'NULL'),
    CASE WHEN d.is_unreadable THEN 'NULL' ELSE 't.' || quote_ident(d.column_name) END,
    sketch_internal.caller_search_path());
END $$;
COMMENT ON FUNCTION sketch_internal.copy_sql IS 'a statement that takes a value from a copy, if it is the same version';

CREATE OR REPLACE FUNCTION sketch_internal.mend_from_copy(
  d sketch_internal.damage, copy regclass, version_column text, first_xmin xid, same_row bigint[]
) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
  owner oid := sketch_internal.owner_of(d.relation);
  taken record;
  detail text;
BEGIN
  PERFORM FROM sketch_internal.change_as(owner, format(
    'SELECT true FROM ONLY %s WHERE ctid = %L FOR NO KEY UPDATE', d.relation, d.row_id)) locked(found boolean);
  IF NOT FOUND OR NOT sketch_internal.is_still_damaged(d) THEN
    RAISE 'the row has changed or moved since the scrub; scrub again';
  END IF;
  SELECT * INTO taken
  FROM sketch_internal.change_as(owner, sketch_internal.copy_sql(d, copy, version_column, first_xmin))
    taken(copies bigint, likeness text, versions_agree boolean, row_id tid, row_version xid, is_intact boolean);
  IF taken.is_intact IS NOT TRUE THEN
    RAISE '%', CASE
      WHEN NOT FOUND THEN 'the copy has no row with this key'
      WHEN taken.copies > 1 THEN 'the copy has several rows with this key'
      WHEN taken.likeness IS NULL THEN 'the copy has NULL there'
      WHEN taken.likeness = 'same' OR taken.likeness = 'unknown' AND taken.versions_agree
        THEN 'a trigger changed or dropped what was written'
      WHEN taken.likeness = 'different' OR NOT taken.versions_agree THEN 'the copy is another version of the value'
      ELSE 'the checksums do not show that the copy is the same version; if a column does, give it as version_column'
    END;
  END IF;
  SELECT taken.row_id, taken.row_version, d.row_id INTO d.row_id, d.row_version, taken.row_id;
  IF sketch_internal.is_still_damaged(d) THEN
    RAISE 'what was written does not verify';
  END IF;
  -- This is no change to the row's other damaged columns.
  UPDATE sketch_internal.damage SET row_id = d.row_id, row_version = d.row_version
  WHERE id = ANY (same_row) AND row_id = taken.row_id AND key = d.key AND closed_at IS NULL AND id <> d.id;
  RETURN NULL;
EXCEPTION WHEN OTHERS THEN
  IF sketch_internal.may_pass(SQLSTATE) THEN RAISE; END IF;
  GET STACKED DIAGNOSTICS detail = PG_EXCEPTION_DETAIL;
  RETURN concat_ws(': ', SQLERRM, nullif(detail, ''));
END $$;
COMMENT ON FUNCTION sketch_internal.mend_from_copy IS 'mends one value, or returns the problem that stopped it';

CREATE OR REPLACE FUNCTION sketch_internal.mend_index(filter regclass) RETURNS text LANGUAGE plpgsql AS $$
BEGIN
  IF EXISTS (SELECT FROM @extschema@.bloom_filter_verify(filter)) THEN
    PERFORM sketch_internal.execute_as(sketch_internal.caller(), format(
      'SELECT set_config(''search_path'', %L, true); REINDEX INDEX %s', sketch_internal.caller_search_path(), filter));
    RETURN (SELECT 'the new index does not verify: ' || detail FROM @extschema@.bloom_filter_verify(filter) LIMIT 1);
  END IF;
  RETURN NULL;
EXCEPTION WHEN OTHERS THEN
  IF sketch_internal.may_pass(SQLSTATE) THEN RAISE; END IF;
  RETURN SQLERRM;
END $$;
COMMENT ON FUNCTION sketch_internal.mend_index IS 'rebuilds a damaged index, or returns the problem that stopped it';

CREATE OR REPLACE FUNCTION sketch_internal.repair_table(
  damaged regclass, copy regclass, version_column text, max_attempts integer
) RETURNS regclass[] LANGUAGE plpgsql AS $$
DECLARE
  p record;
  ids bigint[];
  entry bigint;
  first_xmin xid;
  same_row bigint[];
  r sketch_internal.rollup;
  d sketch_internal.damage;
  obstacle text;
  tables regclass[];
BEGIN
  FOR p IN SELECT * FROM sketch_internal.parts_to_scrub(damaged) LOOP
    tables := tables || p.its_table;
    SELECT * INTO r FROM sketch_internal.rollup WHERE id = (sketch_internal.level_stored_in(p.part)).rollup_id;
    PERFORM sketch_internal.lock_rollup(r.name) WHERE r.id IS NOT NULL;
    ids := ARRAY(SELECT id FROM sketch_internal.damage
                 WHERE relation = p.its_table AND index_name IS NOT DISTINCT FROM p.index_name AND closed_at IS NULL
                   AND attempts < max_attempts ORDER BY id FOR NO KEY UPDATE);
    IF p.index_name IS NOT NULL AND ids <> '{}' THEN
      PERFORM sketch_internal.settle(ids, sketch_internal.mend_index(p.part), max_attempts);
      CONTINUE;
    ELSIF ids <> '{}' AND NOT has_any_column_privilege(sketch_internal.owner_of(p.part), copy, 'SELECT') THEN
      RAISE insufficient_privilege USING MESSAGE = format('the owner of %s cannot read %s', p.part, copy),
        HINT = format('Repair runs as the owner: GRANT SELECT ON %s TO %s.', copy,
                      sketch_internal.owner_of(p.part)::regrole);
    END IF;
    -- Mending one column of a row gives the others a ctid and an xmin that the copy never had.
    FOR entry, first_xmin, same_row IN
      SELECT id, row_version, array_agg(id) OVER (PARTITION BY row_id) FROM sketch_internal.damage
      WHERE relation = p.its_table AND index_name IS NULL AND closed_at IS NULL AND ids <> '{}' ORDER BY id
    LOOP
      SELECT * INTO d FROM sketch_internal.damage WHERE id = entry;
      CONTINUE WHEN d.attempts >= max_attempts;
      obstacle := CASE
        WHEN d.failure = 'version' THEN 'a newer release wrote it; upgrade pg_sketch'
        WHEN NOT d.is_row_sound THEN 'the row itself is damaged, and not just the sketch'
        WHEN d.key IS NULL THEN 'the row has no key to find it by; add a unique index, and scrub again'
        WHEN copy IS NULL THEN 'no copy was named to take it from' END;
      IF obstacle IS NULL THEN
        PERFORM sketch_internal.settle(
          ARRAY[entry], sketch_internal.mend_from_copy(d, copy, version_column, first_xmin, same_row), max_attempts);
      ELSE
        UPDATE sketch_internal.damage SET problem = obstacle WHERE id = entry;
      END IF;
    END LOOP;
    PERFORM sketch_internal.renew_totals(r, ids) WHERE r.id IS NOT NULL;
  END LOOP;
  RETURN tables;
END $$;
COMMENT ON FUNCTION sketch_internal.repair_table IS 'mends a table or an index, and returns the tables concerned';

CREATE OR REPLACE FUNCTION sketch_internal.version_column_of(relation regclass, copy regclass, given text) RETURNS text
  STABLE STRICT LANGUAGE plpgsql AS $$
DECLARE
  names text[] := ARRAY(SELECT attname FROM pg_attribute
                        WHERE attrelid = relation AND (attnum > 0 OR attname = 'xmin') AND NOT attisdropped);
  name text := names[sketch_internal.match_name(given, names)];
  in_copy text := CASE name WHEN 'xmin' THEN 'row_xmin' ELSE name END;
BEGIN
  IF NOT EXISTS (SELECT FROM pg_attribute WHERE attrelid = copy AND attname = in_copy) THEN
    RAISE undefined_column USING
      MESSAGE = format('%s has no column "%s"', CASE WHEN name IS NULL THEN relation ELSE copy END,
                       coalesce(in_copy, given)),
      HINT = 'Both tables need the version column. For xmin, the copy shows it as a column named row_xmin.';
  END IF;
  RETURN name;
END $$;
COMMENT ON FUNCTION sketch_internal.version_column_of IS
  'the name of a column that a table and its copy share, or an error';

CREATE OR REPLACE FUNCTION sketch_internal.repair(
  rollup text, relation regclass, copy regclass, version_column text, max_attempts integer
) RETURNS void LANGUAGE plpgsql AS $$
#variable_conflict use_variable
DECLARE
  began_at timestamptz := clock_timestamp();
  tables regclass[];
  d record;
BEGIN
  IF max_attempts IS NULL OR max_attempts < 1 THEN
    RAISE invalid_parameter_value USING HINT = 'Leave it out for three.',
      MESSAGE = format('max_attempts must be at least 1, not %s', coalesce(max_attempts::text, 'null'));
  ELSIF copy IS NOT NULL AND relation IS NULL THEN
    RAISE invalid_parameter_value USING MESSAGE = format('%s can be the copy of a table, not of a rollup', copy),
      HINT = 'Name the relation that sketch.quarantine shows for the level.';
  ELSIF relation IS NOT NULL THEN
    tables := sketch_internal.repair_table(
      relation, copy, sketch_internal.version_column_of(relation, copy, version_column), max_attempts);
  ELSIF rollup IS NOT NULL THEN
    tables := sketch_internal.repair_rollup(sketch_internal.lock_rollup(rollup), max_attempts);
  ELSE
    FOREACH rollup IN ARRAY sketch_internal.owned_names() LOOP
      tables := tables || sketch_internal.repair_rollup(sketch_internal.lock_rollup(rollup), max_attempts);
    END LOOP;
  END IF;
  FOR d IN SELECT s.*, e.state, e.problem, e.attempts FROM sketch_internal.damage e, sketch_internal.shown_damage(e) s
           WHERE e.relation = ANY (tables) AND e.closed_at IS NULL AND e.problem IS NOT NULL ORDER BY e.id LOOP
    RAISE WARNING 'could not repair %: %', concat_ws(', ',
      coalesce('rollup "' || d.rollup || '", level ' || d.level, d.relation::text), 'index "' || d.index_name || '"',
      'row ' || coalesce(d.key::text, d.row_id::text), 'column "' || d.column_name || '"'), d.problem
    USING HINT = CASE d.state WHEN 'abandoned'
      THEN format('It was abandoned after %s attempts. Raise max_attempts to try again.', d.attempts)
      ELSE 'It stays in sketch.quarantine.' END;
  END LOOP;
  RAISE NOTICE '%', (
    SELECT format('%s quarantined values repaired, %s left',
                  count(*) FILTER (WHERE state = 'repaired' AND closed_at >= began_at),
                  count(*) FILTER (WHERE closed_at IS NULL))
    FROM sketch_internal.damage e WHERE e.relation = ANY (tables));
END $$;
COMMENT ON FUNCTION sketch_internal.repair IS
  'mends a table, a rollup or all the caller''s rollups, and lists what is left';

CREATE OR REPLACE FUNCTION sketch_internal.callers_relation(name text) RETURNS regclass LANGUAGE plpgsql AS $$
BEGIN
  RETURN (SELECT relation FROM sketch_internal.change_as(sketch_internal.caller(), format(
    'SELECT CASE WHEN set_config(''search_path'', %L, true) IS NOT NULL THEN to_regclass(%L) END',
    sketch_internal.caller_search_path(), name)) named(relation regclass));
EXCEPTION WHEN invalid_name OR syntax_error THEN
  RETURN NULL;
END $$;
COMMENT ON FUNCTION sketch_internal.callers_relation IS 'the relation that a name means to the caller, if any';

-- An untyped first argument comes here, so it may also name a table.
CREATE OR REPLACE PROCEDURE sketch.repair(
  rollup text DEFAULT NULL, copy regclass DEFAULT NULL, version_column text DEFAULT NULL, max_attempts integer DEFAULT 3
) LANGUAGE sketch_definer AS $$
BEGIN
  PERFORM sketch_internal.repair(rollup, CASE
    WHEN copy IS NOT NULL
      OR NOT EXISTS (SELECT FROM sketch_internal.rollup r WHERE lower(r.name) = lower(repair.rollup))
    THEN sketch_internal.callers_relation(rollup) END, copy, version_column, max_attempts);
END $$;
COMMENT ON PROCEDURE sketch.repair(text, regclass, text, integer) IS
  'rebuilds the quarantined values and mismatched buckets of a rollup, or of all yours; it takes a table''s name too';

CREATE OR REPLACE PROCEDURE sketch.repair(
  relation regclass, copy regclass DEFAULT NULL, version_column text DEFAULT NULL, max_attempts integer DEFAULT 3
) LANGUAGE sketch_definer AS $$
BEGIN
  PERFORM sketch_internal.repair(NULL, coalesce(relation, 0::regclass), copy, version_column, max_attempts);
END $$;
COMMENT ON PROCEDURE sketch.repair(regclass, regclass, text, integer) IS
  'takes a table''s quarantined values from a copy of it, and rebuilds its damaged bloom_filter indexes';
