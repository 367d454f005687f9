-- A rollup follows its table and columns through renames. Once another takes a name of theirs, the application may
-- have meant either, so the owner must say which.

CREATE OR REPLACE FUNCTION sketch_internal.qualified_name(relation regclass) RETURNS text STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN (SELECT format('%I.%I', sketch_internal.schema_of(relation), relname) FROM pg_class WHERE oid = relation);
END $$;
COMMENT ON FUNCTION sketch_internal.qualified_name IS 'the name of a relation, with its schema';

CREATE OR REPLACE FUNCTION sketch_internal.column_names(relation regclass) RETURNS text[] STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN ARRAY(SELECT attname::text COLLATE "default" FROM pg_attribute
               WHERE attrelid = relation AND attnum > 0 AND NOT attisdropped ORDER BY attnum);
END $$;
COMMENT ON FUNCTION sketch_internal.column_names IS 'the names of the columns of a relation, in order';

CREATE OR REPLACE FUNCTION sketch_internal.logged_names(r sketch_internal.rollup) RETURNS text[]
  STABLE LANGUAGE plpgsql AS $$
BEGIN
  -- While ALTER TABLE retypes a column, no view holds on to the source.
  IF to_regclass(sketch_internal.store(r, 'rows')) IS NULL THEN
    RETURN ARRAY(SELECT names[cardinality(names)] FROM sketch_internal.known_name
                 WHERE rollup_id = r.id AND place > 0 ORDER BY place);
  END IF;
  RETURN ARRAY(SELECT attname::text COLLATE "default"
               FROM sketch_internal.source_columns(r), (SELECT (sketch_internal.time_column(r)).attnum) t(time_number)
               ORDER BY attnum <> time_number, attnum);
END $$;
COMMENT ON FUNCTION sketch_internal.logged_names IS
  'the present names of the columns of the source that the late log has, in its order: the time is first';

CREATE OR REPLACE FUNCTION sketch_internal.record_names(r sketch_internal.rollup) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  present text[] := sketch_internal.qualified_name(r.source) || sketch_internal.logged_names(r);
BEGIN
  -- The late log has the names of the day that it was made.
  INSERT INTO sketch_internal.known_name SELECT r.id, place - 1, ARRAY[name]
  FROM unnest(present[1] || sketch_internal.column_names(to_regclass(sketch_internal.store(r, 'late'))))
         WITH ORDINALITY first(name, place)
  WHERE NOT EXISTS (SELECT FROM sketch_internal.known_name k
  WHERE (rollup_id, k.place) = (r.id, 0)) ON CONFLICT DO NOTHING;
  -- To go back to a name undoes the renames since.
  UPDATE sketch_internal.known_name
  SET names = coalesce(names[:array_position(names, present[place + 1])], names || present[place + 1])
  WHERE rollup_id = r.id AND names[cardinality(names)] <> present[place + 1];
END $$;
COMMENT ON FUNCTION sketch_internal.record_names IS 'adds the present names of a source and its columns to the known';

CREATE OR REPLACE FUNCTION sketch_internal.taken_names(r sketch_internal.rollup)
  RETURNS TABLE (place integer, former text, present text) STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN QUERY
  SELECT DISTINCT ON (k.place) k.place, name,
         CASE k.place WHEN 0 THEN sketch_internal.qualified_name(r.source) ELSE names[cardinality(names)] END
  FROM sketch_internal.known_name k, unnest(names) WITH ORDINALITY had(name, age)
  WHERE rollup_id = r.id AND k.place >= 0 AND CASE k.place
    WHEN 0 THEN EXISTS (
      SELECT FROM pg_class c WHERE oid = to_regclass(name) AND oid <> r.source AND relkind IN ('r', 'p', 'f', 'v', 'm')
        -- A view of the source alone passes on what is written under the old name.
        AND (relkind <> 'v' OR ARRAY[r.source::oid] <> ARRAY(
          SELECT DISTINCT refobjid FROM pg_rewrite w JOIN pg_depend ON (classid, objid) = (w.tableoid, w.oid)
          WHERE ev_class = c.oid AND refclassid = c.tableoid AND refobjid <> c.oid)))
    ELSE age < cardinality(names) AND name = ANY (sketch_internal.column_names(r.source)) END
  ORDER BY k.place, age DESC;
END $$;
COMMENT ON FUNCTION sketch_internal.taken_names IS 'the former names of a source and its columns that others now have';

CREATE OR REPLACE FUNCTION sketch_internal.refusal_of_names(r sketch_internal.rollup, OUT message text, OUT hint text)
  STABLE LANGUAGE plpgsql AS $$
BEGIN
  SELECT format(CASE place WHEN 0 THEN 'rollup "%s" reads table %s, but another has taken its former name, %s'
                           ELSE 'rollup "%s" reads column "%s", but another has taken its former name, "%s"' END,
                r.name, present, former),
         format('To read the new one, call sketch.alter_rollup(%1$L, source => %2$L). '
                'To stay with the renamed one, call sketch.alter_rollup(%1$L, keep_renamed => true).',
                r.name, CASE place WHEN 0 THEN former ELSE sketch_internal.qualified_name(r.source) END)
  INTO message, hint FROM sketch_internal.taken_names(r) ORDER BY place LIMIT 1;
END $$;
COMMENT ON FUNCTION sketch_internal.refusal_of_names IS 'the error for a name that was taken, or NULLs';

CREATE OR REPLACE FUNCTION sketch_internal.require_own_names(r sketch_internal.rollup) RETURNS void
  STABLE LANGUAGE plpgsql AS $$
DECLARE
  refusal record := sketch_internal.refusal_of_names(r);
BEGIN
  IF refusal.message IS NOT NULL THEN
    RAISE object_not_in_prerequisite_state USING MESSAGE = refusal.message, HINT = refusal.hint;
  END IF;
END $$;
COMMENT ON FUNCTION sketch_internal.require_own_names IS 'refuses a rollup that may be reading what was left behind';

CREATE OR REPLACE FUNCTION sketch_internal.names_in(r sketch_internal.rollup, target regclass) RETURNS text[]
  STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN ARRAY(
    SELECT (SELECT name FROM unnest(names) WITH ORDINALITY had(name, age)
            WHERE name = ANY (sketch_internal.column_names(target))
            ORDER BY (k.place, name) IN (SELECT place, former FROM sketch_internal.taken_names(r)) DESC, age DESC
            LIMIT 1)
    FROM sketch_internal.known_name k WHERE rollup_id = r.id AND place > 0 ORDER BY place);
END $$;
COMMENT ON FUNCTION sketch_internal.names_in IS
  'for each logged column, the column of a table that has taken its name, or else has its latest, or NULL';

CREATE OR REPLACE FUNCTION sketch_internal.forget_taken_names(r sketch_internal.rollup) RETURNS void
  LANGUAGE plpgsql AS $$
BEGIN
  UPDATE sketch_internal.known_name SET names = names[cardinality(names):]
  WHERE rollup_id = r.id AND place IN (SELECT place FROM sketch_internal.taken_names(r));
END $$;
COMMENT ON FUNCTION sketch_internal.forget_taken_names IS 'gives up the former names of whatever has had one taken';
