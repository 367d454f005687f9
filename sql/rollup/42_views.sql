-- Making the views and the _between function of a rollup.

CREATE OR REPLACE FUNCTION sketch_internal.public_name(r sketch_internal.rollup, suffix text)
  RETURNS text STABLE LANGUAGE plpgsql AS $$
DECLARE
  whole text := r.name || '_' || replace(suffix, ' ', '_');
BEGIN
  IF whole::name::text <> whole THEN
    RAISE name_too_long USING MESSAGE = format('rollup name "%s" is too long to make "%s" of it', r.name, whole),
      HINT = 'Choose a shorter name.';
  END IF;
  RETURN format('%s.%I', (SELECT relnamespace::regnamespace FROM pg_class WHERE oid = r.source), whole);
END $$;
COMMENT ON FUNCTION sketch_internal.public_name IS 'the qualified name of a new view or function, beside the source';

CREATE OR REPLACE FUNCTION sketch_internal.column_comments(r sketch_internal.rollup, wants_sketches boolean)
  RETURNS text[] STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN format('the start of the bucket; for its date, use bucket AT TIME ZONE %L',
                sketch_internal.zone_of(r.time_zone))
    || ARRAY(SELECT 'a dimension, to filter or group by' FROM sketch_internal.dimension WHERE rollup_id = r.id)
    || ARRAY(SELECT format(CASE WHEN wants_sketches THEN sketch_comment ELSE number_comment END, name)
             FROM sketch_internal.measure JOIN sketch_internal.measure_kind USING (kind)
             WHERE rollup_id = r.id ORDER BY number = 0, number)
    || text 'whether the bucket is behind the watermark, so that a change to it is listed in sketch.corrections';
END $$;
COMMENT ON FUNCTION sketch_internal.column_comments IS 'what a BI tool shows beside each column of a view, in order';

CREATE OR REPLACE FUNCTION sketch_internal.make_view(r sketch_internal.rollup, name text, columns text[], query text)
  RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  -- The owner may have renamed some.
  present text[] := ARRAY(SELECT attname FROM pg_attribute WHERE attrelid = to_regclass(name) ORDER BY attnum);
BEGIN
  EXECUTE format('CREATE OR REPLACE VIEW %s (%s) AS %s', name,
    (SELECT string_agg(quote_ident(c), ', ') FROM unnest(present || columns[cardinality(present) + 1:]) c), query);
  IF present = '{}' THEN
    PERFORM sketch_internal.revoke_all(name::regclass);
    EXECUTE format('ALTER VIEW %s OWNER TO %s', name, sketch_internal.owner_of(r.source)::regrole);
  END IF;
END $$;
COMMENT ON FUNCTION sketch_internal.make_view IS
  'makes a front, or replaces its query and keeps its owner, names, grants and comments';

CREATE OR REPLACE FUNCTION sketch_internal.make_level_view(
  r sketch_internal.rollup, level integer, wants_sketches boolean, name text
) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
  PERFORM sketch_internal.make_view(r, name,
    text 'bucket' || sketch_internal.shown_names(r, wants_sketches) || text 'is_final',
    format('SELECT * FROM sketch_internal.level_rows(%L, %s, %L) level(%s, is_final boolean)',
           r.name, level, wants_sketches, sketch_internal.column_types_sql(r, wants_sketches)));
END $$;
COMMENT ON FUNCTION sketch_internal.make_level_view IS 'makes or replaces the view of a level, as sketches or numbers';

CREATE OR REPLACE FUNCTION sketch_internal.free_name(schema oid, wanted name) RETURNS text
  STABLE LANGUAGE plpgsql AS $$
DECLARE
  name text := format('%s.%I', schema::regnamespace, wanted);
  tries integer := 0;
BEGIN
  WHILE to_regtype(name) IS NOT NULL OR to_regclass(name) IS NOT NULL LOOP
    tries := tries + 1;
    name := format('%s.%I', schema::regnamespace, ('row_' || tries || '_' || wanted)::name);
  END LOOP;
  RETURN name;
END $$;
COMMENT ON FUNCTION sketch_internal.free_name IS 'a qualified name for a new view, as near as can be to one wanted';

-- A view lends the function its row type, which unlike a list of columns keeps their collations.
CREATE OR REPLACE FUNCTION sketch_internal.make_between(r sketch_internal.rollup, name text, row_view text)
  RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  query text := format('SELECT %s FROM sketch_store.range_rows(%L, ',
                       sketch_internal.group_columns_sql(r), r.name);
  columns text := format(') live(%s)', sketch_internal.column_types_sql(r, true));
  snap constant text := 'snap boolean DEFAULT false';
  signature text := name || '(timestamptz, timestamptz, jsonb, boolean)';
  earlier pg_proc := (SELECT f FROM pg_proc f WHERE oid = coalesce(
    to_regprocedure(signature), to_regprocedure(name || '(timestamptz, timestamptz, jsonb)')));
BEGIN
  PERFORM sketch_internal.make_view(r, row_view, sketch_internal.shown_names(r, true),
                                    query || '''-infinity'', ''infinity'', NULL, false' || columns);
  EXECUTE format('COMMENT ON VIEW %s IS %L', row_view, 'the row type of the _between function of rollup ' || r.name);
  -- The rest of a dump names the function of 0.1.0 by its three arguments, so that one waits for a refresh.
  IF earlier.pronargs = 3 AND sketch_internal.is_restoring() THEN
    RETURN;
  END IF;
  PERFORM sketch_internal.add_arguments(earlier.oid, snap) WHERE earlier.pronargs = 3;
  EXECUTE format($sql$
    CREATE OR REPLACE FUNCTION %s(starts timestamptz DEFAULT '-infinity', ends timestamptz DEFAULT 'infinity',
                                  filter jsonb DEFAULT NULL, %s)
      RETURNS SETOF %s STABLE LANGUAGE sql BEGIN ATOMIC %s starts, ends, filter, snap %s; END;
    ALTER FUNCTION %s OWNER TO %s $sql$,
    name, snap, row_view, query, columns, signature,
    coalesce(earlier.proowner, sketch_internal.owner_of(r.source))::regrole);
  UPDATE pg_proc SET (prosecdef, proconfig, prorows) = (earlier.prosecdef, earlier.proconfig, earlier.prorows)
  WHERE oid = earlier.oid;
END $$;
COMMENT ON FUNCTION sketch_internal.make_between IS 'makes or replaces the _between function of a rollup';

CREATE OR REPLACE FUNCTION sketch_internal.create_fronts(r sketch_internal.rollup) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  v record;
  name text;
BEGIN
  FOR v IN SELECT * FROM sketch_internal.level, unnest('{t,f}'::boolean[]) wants_sketches WHERE rollup_id = r.id LOOP
    name := sketch_internal.public_name(r, v.name || CASE WHEN v.wants_sketches THEN '_sketches' ELSE '' END);
    IF to_regclass(name) IS NOT NULL THEN
      RAISE duplicate_table USING MESSAGE = format('relation %s already exists', name),
        HINT = 'Choose another name for the rollup.';
    END IF;
    PERFORM sketch_internal.make_level_view(r, v.number, v.wants_sketches, name);
    EXECUTE format('COMMENT ON VIEW %1$s IS %2$L; GRANT SELECT ON %1$s TO PUBLIC', name, format(
      CASE WHEN v.wants_sketches THEN 'rollup %s by %s, as sketches to merge'
           ELSE 'rollup %s by %s, as numbers; distinct counts do not add up across rows' END, r.name, v.name));
    EXECUTE (SELECT string_agg(format('COMMENT ON COLUMN %s.%I IS %L', name, attname, comments[attnum]), '; ')
             FROM pg_attribute, sketch_internal.column_comments(r, v.wants_sketches) comments
             WHERE attrelid = name::regclass);
  END LOOP;

  name := sketch_internal.public_name(r, 'between');
  IF coalesce(to_regprocedure(name || '(timestamptz, timestamptz, jsonb)'),
              to_regprocedure(name || '(timestamptz, timestamptz, jsonb, boolean)')) IS NOT NULL THEN
    RAISE duplicate_function USING MESSAGE = format('function %s already exists', name),
      HINT = 'Choose another name for the rollup.';
  END IF;
  PERFORM sketch_internal.make_between(r, name, sketch_internal.free_name(
    (SELECT relnamespace FROM pg_class WHERE oid = r.source), (r.name || '_between')::name));
  EXECUTE format('COMMENT ON FUNCTION %1$s(timestamptz, timestamptz, jsonb, boolean) IS %2$L;
                  GRANT EXECUTE ON FUNCTION %1$s(timestamptz, timestamptz, jsonb, boolean) TO PUBLIC',
    name, format('the sketches of each group of rollup %s from starts up to ends', r.name));
END $$;
COMMENT ON FUNCTION sketch_internal.create_fronts IS 'makes the views and the _between function of a new rollup';
