-- The fingerprint of the functions, types and dictionaries that turn a row into what a rollup counts.

-- PostgreSQL records nothing about a body that is a string. Rollups run it with only pg_catalog on the path, so it
-- can reach an object of another schema only if it, or its settings, name that schema.
CREATE OR REPLACE FUNCTION sketch_internal.named_in_body(function oid) RETURNS TABLE (class regclass, id oid)
  STABLE LANGUAGE plpgsql AS $$
DECLARE
  first_user_oid constant oid := 16384;
  f pg_proc;
  body text;
  words name[];
  schemas oid[];
BEGIN
  SELECT p.* INTO f FROM pg_proc p JOIN pg_language l ON l.oid = prolang
  WHERE p.oid = function AND lanname NOT IN ('c', 'internal') AND prosqlbody IS NULL;
  IF NOT FOUND THEN
    RETURN;
  END IF;
  body := concat_ws(' ', array_to_string(f.proconfig, ' '), f.prosrc);
  words := ARRAY(
    SELECT unnest(ARRAY[word[1], lower(word[1])]) FROM regexp_matches(body, '\w[\w$]*', 'g') word
    UNION SELECT replace(word[1], '""', '"') FROM regexp_matches(body, '"((?:[^"]|"")+)"', 'g') word);
  schemas := ARRAY(SELECT oid FROM pg_namespace WHERE nspname = ANY (words || name 'pg_catalog'));
  RETURN QUERY
  WITH types AS (SELECT tableoid, oid FROM pg_type WHERE typname = ANY (words) AND typnamespace = ANY (schemas))
  SELECT tableoid::regclass, oid FROM (
    SELECT tableoid, oid FROM pg_proc WHERE proname = ANY (words) AND pronamespace = ANY (schemas)
    UNION ALL SELECT tableoid, oid FROM pg_operator
              WHERE oid >= first_user_oid AND oprnamespace = ANY (schemas) AND strpos(f.prosrc, oprname) > 0
    UNION ALL TABLE types
    UNION ALL SELECT tableoid, oid FROM pg_cast WHERE ARRAY[castsource, casttarget]
                <@ (ARRAY(SELECT oid FROM types) || f.proargtypes::oid[] || f.prorettype)) named
  WHERE oid >= first_user_oid
  UNION ALL SELECT tableoid, oid FROM pg_ts_config WHERE cfgname = ANY (words) AND cfgnamespace = ANY (schemas)
  UNION ALL SELECT tableoid, oid FROM pg_ts_dict WHERE dictname = ANY (words) AND dictnamespace = ANY (schemas);
END $$;
COMMENT ON FUNCTION sketch_internal.named_in_body IS 'the objects that the text of a function may refer to';

CREATE OR REPLACE FUNCTION sketch_internal.used_by(user_class regclass, user_id oid)
  RETURNS TABLE (class regclass, id oid, is_by_name boolean) STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN QUERY
  SELECT CASE WHEN a.attnum > 0 THEN 'pg_type' ELSE refclassid::regclass END, coalesce(a.atttypid, refobjid), false
  FROM pg_depend LEFT JOIN pg_attribute a
    ON (refclassid, refobjid, refobjsubid) = ('pg_class'::regclass, a.attrelid, a.attnum)
  WHERE (classid, objid) = (user_class, user_id) AND (a.attnum > 0
    OR refclassid = ANY ('{pg_proc,pg_operator,pg_type,pg_ts_config,pg_ts_dict}'::regclass[]));
  IF user_class = 'pg_type'::regclass THEN
    RETURN QUERY SELECT user_class, atttypid, false FROM pg_type t JOIN pg_attribute ON attrelid = typrelid
                 WHERE t.oid = user_id AND attnum > 0 AND NOT attisdropped;
  ELSIF user_class = 'pg_ts_config'::regclass THEN
    RETURN QUERY SELECT DISTINCT 'pg_ts_dict'::regclass, mapdict, false FROM pg_ts_config_map WHERE mapcfg = user_id;
  ELSIF user_class = 'pg_proc'::regclass THEN
    RETURN QUERY SELECT *, true FROM sketch_internal.named_in_body(user_id);
  END IF;
END $$;
COMMENT ON FUNCTION sketch_internal.used_by IS 'the objects that one object uses directly';

-- A rename changes the text of a parsed body, and a restore its tree. While either stays, so does what it does.
CREATE OR REPLACE FUNCTION sketch_internal.behavior_of(class regclass, id oid, by_names boolean) RETURNS text
  STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN encode(sha256(convert_to(CASE class
    WHEN 'pg_proc'::regclass THEN (
      SELECT (btrim(prosrc, E' \n\r\t'), probin, proisstrict, proconfig, CASE
        WHEN by_names THEN concat(pg_get_function_sqlbody(oid), pg_get_expr(proargdefaults, 0))
        ELSE regexp_replace(concat(prosqlbody, proargdefaults),
                            ' :(\w*(location|format|list_start|list_end)|stmt_len|resname) \S+', '', 'g') END)::text
      FROM pg_proc WHERE oid = id)
    WHEN 'pg_type'::regclass THEN (
      SELECT string_agg((attnum, atttypid, attcollation)::text, '' ORDER BY attnum)
      FROM pg_type t JOIN pg_attribute ON attrelid = typrelid WHERE t.oid = id AND attnum > 0 AND NOT attisdropped)
    WHEN 'pg_ts_config'::regclass THEN (
      SELECT string_agg((maptokentype, mapdict)::text, '' ORDER BY maptokentype, mapseqno)
      FROM pg_ts_config_map WHERE mapcfg = id)
    WHEN 'pg_ts_dict'::regclass THEN (
      SELECT ARRAY(SELECT string_to_table(dictinitoption, ', ') ORDER BY 1)::text FROM pg_ts_dict WHERE oid = id)
    WHEN 'pg_enum'::regclass THEN (SELECT enumlabel::text FROM pg_enum WHERE oid = id)
    WHEN 'pg_operator'::regclass THEN (SELECT oprcode::oid::text FROM pg_operator WHERE oid = id)
    WHEN 'pg_cast'::regclass THEN (SELECT (castfunc, castmethod)::text FROM pg_cast WHERE oid = id) END,
    getdatabaseencoding())), 'base64');
END $$;
COMMENT ON FUNCTION sketch_internal.behavior_of IS
  'a hash of what decides the results of an object; NULL if that cannot change';

CREATE OR REPLACE FUNCTION sketch_internal.rule_of(r sketch_internal.rollup) RETURNS oid STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN (SELECT oid FROM pg_rewrite WHERE ev_class = to_regclass(sketch_internal.store(r, 'rows')));
END $$;
COMMENT ON FUNCTION sketch_internal.rule_of IS 'the rule that holds the expressions and the predicate of a rollup';

CREATE OR REPLACE FUNCTION sketch_internal.definitions(r sketch_internal.rollup) RETURNS jsonb
  STABLE LANGUAGE plpgsql SET enable_seqscan = off AS $$
BEGIN
  RETURN (
    -- A dimension stores an enum's OID, so labels matter only inside a function or a composite value.
    WITH RECURSIVE used(class, id, is_by_name, sees_labels) AS (
      SELECT 'pg_rewrite'::regclass, sketch_internal.rule_of(r), false, false
      -- It is the one configuration on which PostgreSQL records no dependency.
      UNION SELECT 'pg_ts_config', oid, false, false FROM pg_ts_config, sketch_internal.measure m
            WHERE m.rollup_id = r.id AND oid < 10000 AND concat_ws(' ', m.parsed_by, m.expression, r.predicate, ARRAY(
              SELECT expression FROM sketch_internal.dimension WHERE rollup_id = r.id)) ~ '\msimple\M'
      UNION SELECT next.*, sees_labels OR used.class = 'pg_proc'::regclass OR EXISTS (
              SELECT FROM pg_type t WHERE (t.tableoid, t.oid, t.typtype) = (used.class, used.id, 'c'))
            FROM used, sketch_internal.used_by(used.class, used.id) next
            WHERE NOT EXISTS (
              SELECT FROM pg_depend d JOIN pg_extension e ON (e.tableoid, e.oid) = (d.refclassid, d.refobjid)
              WHERE (d.classid, d.objid, d.deptype, e.extname) = (next.class, next.id, 'e', 'pg_sketch'))),
    listed(class, id, is_by_name, shown_class, shown_id) AS (
      SELECT class, id, is_by_name, class, id FROM used
      UNION SELECT e.tableoid, e.oid, false, class, id FROM used JOIN pg_enum e ON e.enumtypid = id
            WHERE class = 'pg_type'::regclass AND sees_labels)
    SELECT coalesce(jsonb_object_agg(CASE WHEN is_by_name THEN label ELSE class || ' ' || id END,
             jsonb_build_array(label, behavior, sketch_internal.behavior_of(class, id, true))), '{}')
    FROM listed, sketch_internal.behavior_of(class, id, false) behavior,
         pg_identify_object(shown_class, shown_id, 0) shown, textcat(shown.type || ' ', shown.identity) label
    WHERE behavior IS NOT NULL AND label IS NOT NULL);
END $$;
COMMENT ON FUNCTION sketch_internal.definitions IS
  'a name and two hashes for each object that a rollup''s rows pass through, by its OID or, if found so, its name';

CREATE OR REPLACE FUNCTION sketch_internal.redefined(earlier jsonb, later jsonb) RETURNS TABLE (key text, label text)
  IMMUTABLE LANGUAGE plpgsql AS $$
#variable_conflict use_column
BEGIN
  RETURN QUERY SELECT key, coalesce(l.value, e.value) ->> 0
  FROM jsonb_each(earlier) e FULL JOIN jsonb_each(later) l USING (key)
  -- No earlier row can have held a new label.
  WHERE (e.value -> 1 = l.value -> 1 OR e.value -> 2 = l.value -> 2) IS NOT TRUE
    AND NOT (e.value IS NULL AND key ^@ 'pg_enum ');
END $$;
COMMENT ON FUNCTION sketch_internal.redefined IS 'the objects that differ between two results of definitions';
