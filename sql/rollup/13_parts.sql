-- Finding the objects that make up a rollup.

CREATE OR REPLACE FUNCTION sketch_internal.descendants(roots regclass[])
  RETURNS regclass[] STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN ARRAY(WITH RECURSIVE tree(relation) AS (
                 SELECT unnest(roots)::oid
                 UNION SELECT inhrelid FROM pg_inherits JOIN tree ON inhparent = relation)
               SELECT relation::regclass FROM tree ORDER BY relation);
END $$;
COMMENT ON FUNCTION sketch_internal.descendants IS 'some tables with their partitions and children, at any depth';

CREATE OR REPLACE FUNCTION sketch_internal.members(r sketch_internal.rollup, have_left boolean DEFAULT false)
  RETURNS regclass[] STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN ARRAY(SELECT relation FROM sketch_internal.member WHERE (rollup_id, has_left) = (r.id, have_left) ORDER BY 1);
END $$;
COMMENT ON FUNCTION sketch_internal.members IS 'the tables that a rollup counts, or those that were detached from it';

CREATE OR REPLACE FUNCTION sketch_internal.triggers(r sketch_internal.rollup, relations regclass[])
  RETURNS SETOF pg_trigger STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN QUERY SELECT * FROM pg_trigger
  WHERE tgrelid = ANY (relations::oid[]) AND tgfoid = 'sketch_internal.capture'::regproc
    AND starts_with(encode(tgargs, 'escape'), r.id || E'\\000');
END $$;
COMMENT ON FUNCTION sketch_internal.triggers IS 'the triggers of a rollup on some tables';

CREATE OR REPLACE FUNCTION sketch_internal.stored_parts(rollup_id integer)
  RETURNS TABLE (kind text, identity text, owner oid) STABLE LANGUAGE plpgsql AS $$
DECLARE
  prefix text := format('rollup_%s_', rollup_id);
BEGIN
  RETURN QUERY
  SELECT CASE relkind WHEN 'r' THEN 'TABLE' ELSE 'VIEW' END, oid::regclass::text, relowner FROM pg_class
  WHERE relnamespace = 'sketch_store'::regnamespace AND relkind IN ('r', 'v') AND relname ^@ prefix
  UNION ALL SELECT 'FUNCTION', oid::regprocedure::text, proowner FROM pg_proc
  WHERE pronamespace = 'sketch_store'::regnamespace AND proname ^@ prefix;
END $$;
COMMENT ON FUNCTION sketch_internal.stored_parts IS 'the tables, views and functions of a rollup in sketch_store';

CREATE OR REPLACE FUNCTION sketch_internal.rollup_of_part(part text) RETURNS integer IMMUTABLE LANGUAGE sql
  RETURN substring(part FROM '^"?sketch_store"?\."?rollup_(\d{1,9})_')::integer;
COMMENT ON FUNCTION sketch_internal.rollup_of_part IS 'the id of the rollup that a qualified name is part of, or NULL';

CREATE OR REPLACE FUNCTION sketch_internal.source_of(rollup_id integer) RETURNS regclass STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN (SELECT min(d.refobjid) FROM pg_rewrite w JOIN pg_depend d ON (d.classid, d.objid) = (w.tableoid, w.oid)
          WHERE w.ev_class = to_regclass(format('sketch_store.rollup_%s_columns', rollup_id))
            AND d.refclassid = 'pg_class'::regclass AND d.refobjid <> w.ev_class);
END $$;
COMMENT ON FUNCTION sketch_internal.source_of IS 'the table that the stored parts of a rollup read, catalog or no';

-- Fronts depend on nothing of their rollup, so that a dump of their schema alone can be restored. They name it.
CREATE OR REPLACE FUNCTION sketch_internal.fronts_named(prefix text) RETURNS SETOF sketch_internal.front
  STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN QUERY
  WITH callers AS (
    -- Any role can depend on these by their OIDs, but only a call shows in a parse tree like this.
    SELECT classid, objid, format(':funcid %s ', refobjid) AS call
    FROM pg_depend WHERE refclassid = 'pg_proc'::regclass AND refobjid IN (
      'sketch_internal.level_rows'::regproc, 'sketch_internal.read_level'::regproc,
      'sketch_store.range_rows'::regproc, 'sketch_internal.read_between'::regproc)),
  found(kind, id, identity, owner, namespace, body) AS (
    SELECT 'VIEW', v.oid, v.oid::regclass::text, v.relowner, v.relnamespace, pg_get_viewdef(v.oid)
    FROM callers JOIN pg_rewrite w ON (w.tableoid, w.oid) = (classid, objid) JOIN pg_class v ON v.oid = w.ev_class
    WHERE v.relkind = 'v' AND v.relpersistence = 'p' AND v.relname ^@ prefix AND strpos(w.ev_action::text, call) > 0
    UNION ALL SELECT 'FUNCTION', f.oid, f.oid::regprocedure::text, proowner, pronamespace,
                     pg_get_function_sqlbody(f.oid)
    FROM callers JOIN pg_proc f ON (f.tableoid, f.oid) = (classid, objid)
    WHERE f.proname ^@ prefix AND strpos(f.prosqlbody::text, call) > 0)
  SELECT kind, id, identity, owner, namespace, replace(arguments[1], '''''', ''''), arguments[2]::integer,
         arguments[3]::boolean, (parse_ident(identity, false))[2] ~ '^former_\d+_' AND NOT
           (parse_ident(identity, false))[2] ^@ (arguments[1] || '_')
  FROM found, regexp_match(body, $re$(?x) sketch_\w+"?\."?(?:level_rows|range_rows|read_level|read_between)"?
                                     \( '((?:[^']|'')*)'::[^,]* (?:,\s(\d{1,9}),\s(true|false))? $re$) arguments;
END $$;
COMMENT ON FUNCTION sketch_internal.fronts_named IS
  'the views and functions that read some rollup, among those whose names have a prefix';

CREATE OR REPLACE FUNCTION sketch_internal.fronts(r sketch_internal.rollup) RETURNS SETOF sketch_internal.front
  STABLE LANGUAGE plpgsql AS $$
DECLARE
  holder oid := sketch_internal.owner_of(to_regclass(sketch_internal.store(r, 'notes')));
  prefix text;
  found sketch_internal.front[];
BEGIN
  -- Most still have the names that they were given, which spares reading those of every other rollup.
  FOREACH prefix IN ARRAY ARRAY[r.name || '_', ''] LOOP
    found := ARRAY(
      SELECT DISTINCT ON (kind, level, wants_sketches) f FROM sketch_internal.fronts_named(prefix) f
      WHERE rollup = r.name AND namespace <> 'sketch_store'::regnamespace AND NOT is_former
        AND (owner = coalesce(holder, owner) OR (parse_ident(identity, false))[2] ^@ (r.name || '_'))
      ORDER BY kind, level, wants_sketches, owner <> holder, id);
    EXIT WHEN cardinality(found) = 2 * cardinality(sketch_internal.levels_dividing(r, NULL)) + 2;
  END LOOP;
  RETURN QUERY SELECT * FROM unnest(found) UNION ALL SELECT * FROM sketch_internal.fronts_named('former_')
  WHERE rollup = r.name AND is_former AND owner IN (SELECT holder UNION SELECT owner FROM unnest(found));
END $$;
COMMENT ON FUNCTION sketch_internal.fronts IS
  'the views and the function of a rollup that its owner has not dropped, under their present names';

CREATE OR REPLACE FUNCTION sketch_internal.objects(r sketch_internal.rollup)
  RETURNS TABLE (kind text, identity text, owner oid) STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN QUERY SELECT * FROM sketch_internal.stored_parts(r.id)
  UNION ALL SELECT f.kind, f.identity, f.owner FROM sketch_internal.fronts(r) f;
END $$;
COMMENT ON FUNCTION sketch_internal.objects IS 'everything that makes up a rollup, but its triggers';

CREATE OR REPLACE FUNCTION sketch_internal.definition_name(rollup_id integer) RETURNS text IMMUTABLE LANGUAGE sql
  RETURN 'sketch_store.rollup_' || rollup_id::text || '_definition';
COMMENT ON FUNCTION sketch_internal.definition_name IS 'the name of the function that holds a rollup''s definition';

CREATE OR REPLACE FUNCTION sketch_internal.published_definition(rollup_id integer, owner oid) RETURNS jsonb
  STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN (SELECT published FROM sketch_internal.query_as(owner,
            format('SELECT %s(NULL)', sketch_internal.definition_name(rollup_id))) defined(published json));
END $$;
COMMENT ON FUNCTION sketch_internal.published_definition IS 'what that function gives';

CREATE OR REPLACE FUNCTION sketch_internal.remains(name text) RETURNS integer[] STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN ARRAY(
    SELECT sketch_internal.rollup_of_part(d.refobjid::regclass::text)
    FROM sketch_internal.fronts_named('') f JOIN pg_rewrite w ON w.ev_class = f.id
    JOIN pg_depend d ON (d.classid, d.objid, d.refclassid) = (w.tableoid, w.oid, 'pg_class'::regclass)
    WHERE f.rollup = name
    UNION SELECT id FROM pg_proc, sketch_internal.rollup_of_part('sketch_store.' || proname) id
    WHERE pronamespace = 'sketch_store'::regnamespace AND CASE
      WHEN proname ~ '_definition$' AND id NOT IN (SELECT known.id FROM sketch_internal.rollup known)
      THEN sketch_internal.published_definition(id, proowner) #>> '{rollup,name}' = name END
    EXCEPT SELECT id FROM sketch_internal.rollup EXCEPT SELECT NULL);
END $$;
COMMENT ON FUNCTION sketch_internal.remains IS 'the ids of the stored parts of a name that the catalog does not know';

CREATE OR REPLACE FUNCTION sketch_internal.fenced_at(r sketch_internal.rollup) RETURNS timestamptz
  STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN (SELECT horizon FROM sketch_internal.query_as(sketch_internal.owner_of(r.source),
            'SELECT max(horizon) FROM ' || sketch_internal.store(r, 'fence')) fence(horizon timestamptz));
END $$;
COMMENT ON FUNCTION sketch_internal.fenced_at IS
  'the horizon that writers see; NULL if no dump has brought the rows of the rollup''s tables';

CREATE OR REPLACE FUNCTION sketch_internal.rows_up_to(relation regclass, most bigint) RETURNS bigint
  STABLE STRICT LANGUAGE plpgsql AS $$
BEGIN
  -- A lock on a partition could deadlock with the other workers of a restore, and a look at its file takes none.
  IF sketch_internal.rollup_of_part(relation::text) IS NULL THEN
    RETURN sign((pg_stat_file(pg_relation_filepath(relation), true)).size);
  END IF;
  RETURN (SELECT n FROM sketch_internal.query_as(sketch_internal.owner_of(relation),
            format('SELECT count(*) FROM (SELECT FROM ONLY %s LIMIT %s) first', relation, most)) counted(n bigint));
END $$;
COMMENT ON FUNCTION sketch_internal.rows_up_to IS
  'the rows of a rollup''s table, counted no further than a number; for a table of its source, 1 if it may have any';

CREATE OR REPLACE FUNCTION sketch_internal.unfilled_tables(r sketch_internal.rollup) RETURNS SETOF text
  STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN QUERY
  SELECT name FROM (
    SELECT key, value::bigint FROM jsonb_each_text(r.awaited_rows)
    -- Dumps of 0.1.0 list none.
    UNION ALL VALUES (sketch_internal.store(r, 'fence'), 1)
    UNION ALL SELECT sketch_internal.level_table(r, l.number), 1 FROM sketch_internal.level l WHERE l.rollup_id = r.id
      AND EXISTS (SELECT FROM sketch_internal.bucket b WHERE (b.rollup_id, b.level) = (r.id, l.number) AND events > 0)
  ) awaited(name, rows)
  WHERE coalesce(sketch_internal.rows_up_to(to_regclass(name), rows), 0) < rows ORDER BY name;
END $$;
COMMENT ON FUNCTION sketch_internal.unfilled_tables IS 'the tables whose rows a restore has yet to bring, or left out';

CREATE OR REPLACE FUNCTION sketch_internal.missing_from_restore(r sketch_internal.rollup) RETURNS text
  STABLE LANGUAGE plpgsql AS $$
DECLARE
  members regclass[] := sketch_internal.members(r);
BEGIN
  RETURN CASE
    WHEN NOT EXISTS (SELECT FROM sketch_internal.source_tree WHERE rollup_id = r.id) THEN 'some of its catalog'
    -- A restore makes a table's indexes once its rows are in.
    WHEN EXISTS (SELECT FROM sketch_internal.unfilled_tables(r) name
                 WHERE name ~ '^sketch_store\.rollup_\d+_(level_|totals)'
                 AND NOT EXISTS (SELECT FROM pg_index WHERE indrelid = to_regclass(name))) THEN 'some of its levels'
    WHEN EXISTS (SELECT FROM pg_class c WHERE c.oid = ANY (members::oid[]) AND c.relkind = 'r'
                 AND (SELECT count(*) FROM sketch_internal.triggers(r, ARRAY[c.oid::regclass])) < 2) THEN 'its triggers'
    WHEN sketch_internal.fenced_at(r) > r.horizon THEN 'the rows of sketch_store.catalog'
    -- The source can make up for any rows but those of the history.
    WHEN r.horizon > '-infinity' THEN (
      SELECT 'the rows of ' || min(name) FROM (
        SELECT sketch_internal.unfilled_tables(r)
        UNION SELECT sketch_internal.store(r, 'fence') WHERE sketch_internal.fenced_at(r) < r.horizon) unfilled(name)
      WHERE sketch_internal.rollup_of_part(name) = r.id AND name !~ '_notes$'
        -- Reads do without totals, but not with half of a bucket's.
        AND (name <> sketch_internal.store(r, 'totals') OR sketch_internal.rows_up_to(to_regclass(name), 1) > 0)) END;
END $$;
COMMENT ON FUNCTION sketch_internal.missing_from_restore IS 'what a rollup that is arriving still lacks, or NULL';

CREATE OR REPLACE FUNCTION sketch_internal.arrived_short(r sketch_internal.rollup) RETURNS boolean
  STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN NOT EXISTS (SELECT FROM sketch_internal.bucket WHERE rollup_id = r.id)
      OR EXISTS (SELECT FROM sketch_internal.unfilled_tables(r));
END $$;
COMMENT ON FUNCTION sketch_internal.arrived_short IS
  'whether the buckets that a dump brought may not be those of the rows that it brought';
