-- Making the views and the _between function of a rollup.

CREATE OR REPLACE FUNCTION sketch_internal.public_name(r sketch_internal.rollup, suffix text)
  RETURNS text STABLE LANGUAGE plpgsql AS $$
DECLARE
  whole text := r.name || '_' || replace(suffix, ' ', '_');
  schema text := sketch_internal.schema_of(r.source);
  owner regrole := sketch_internal.owner_of(r.source);
BEGIN
  IF whole::name::text <> whole THEN
    RAISE name_too_long USING MESSAGE = format('rollup name "%s" is too long to make "%s" of it', r.name, whole),
      HINT = 'Choose a shorter name.';
  ELSIF NOT has_schema_privilege(owner::oid, schema, 'CREATE') THEN
    RAISE insufficient_privilege USING
      MESSAGE = format('role %s cannot create the views of rollup "%s" in schema %I', owner, r.name, schema),
      HINT = format('Grant it CREATE on that schema, since it owns table %s.', r.source);
  END IF;
  RETURN format('%I.%I', schema, whole);
END $$;
COMMENT ON FUNCTION sketch_internal.public_name IS 'the qualified name of a new view or function, beside the source';

CREATE OR REPLACE FUNCTION sketch_internal.reading_sql(
  r sketch_internal.rollup, level integer, wants_sketches boolean,
  arguments text DEFAULT $sql$'-infinity', 'infinity', NULL, false$sql$
) RETURNS text STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN CASE WHEN level IS NULL
    THEN format('sketch_store.range_rows(%L, %s, %L) live(%s)', r.name, arguments,
      ARRAY(SELECT 'dimension ' || name FROM sketch_internal.dimension WHERE rollup_id = r.id ORDER BY number)
      || ARRAY(SELECT kind || ' ' || name FROM sketch_internal.measure
      WHERE rollup_id = r.id ORDER BY number = 0, number),
      sketch_internal.column_types_sql(r, true))
    ELSE format('sketch_internal.level_rows(%L, %s, %L) live(%s, is_final boolean)', r.name, level, wants_sketches,
                sketch_internal.column_types_sql(r, wants_sketches)) END;
END $$;
COMMENT ON FUNCTION sketch_internal.reading_sql IS 'what follows FROM in the front of a level, or with NULL of a range';

CREATE OR REPLACE FUNCTION sketch_internal.stored_names(view regclass, moves jsonb) RETURNS text[]
  STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN ARRAY(SELECT CASE WHEN moves ? read[1] THEN moves ->> read[1] ELSE read[1] END
               FROM pg_attribute, sketch_internal.columns_read(view, attnum) read
               WHERE attrelid = view AND attnum > 0 ORDER BY attnum);
END $$;
COMMENT ON FUNCTION sketch_internal.stored_names IS
  'the stored column that each of a front shows, or NULL; moves gives the names that have changed or gone';

CREATE OR REPLACE FUNCTION sketch_internal.front_columns(
  r sketch_internal.rollup, view regclass, is_of_level boolean, wants_sketches boolean, moves jsonb
) RETURNS TABLE (stored_as text, name text, new_comment text) STABLE LANGUAGE plpgsql AS $$
#variable_conflict use_column
BEGIN
  RETURN QUERY
  WITH shown AS (
    SELECT stored_as, name, comment, row_number() OVER (ORDER BY part, number) AS place FROM (
      SELECT 0, 0, 'bucket', 'bucket', format('the start of the bucket; for its date, use bucket AT TIME ZONE %L',
                                              sketch_internal.zone_of(r.time_zone)) WHERE is_of_level
      UNION ALL SELECT 1, number, 'd' || number, name, 'a dimension, to filter or group by'
      FROM sketch_internal.dimension WHERE rollup_id = r.id
      UNION ALL SELECT 2 + (number = 0)::integer, number, 'm' || number,
        CASE WHEN wants_sketches THEN sketch_prefix ELSE number_prefix END || name,
        format(CASE WHEN wants_sketches THEN sketch_comment ELSE number_comment END, name)
      FROM sketch_internal.measure JOIN sketch_internal.measure_kind USING (kind) WHERE rollup_id = r.id
      UNION ALL SELECT 4, 0, 'is_final', 'is_final',
        'whether the bucket is behind the watermark, so that a change to it is listed in sketch.corrections'
      WHERE is_of_level) columns(part, number, stored_as, name, comment)),
  -- The owner may have renamed some. Those of 0.1.0 are known only by their places.
  present AS (
    SELECT attnum, attname::text COLLATE "default", col_description(view, attnum) AS comment,
           CASE WHEN sketch_internal.columns_read(view, 1) IS NULL THEN (SELECT stored_as FROM shown
           WHERE place = attnum)
                ELSE stored[attnum] END AS stored_as
    FROM pg_attribute, sketch_internal.stored_names(view, moves) stored WHERE attrelid = view AND attnum > 0)
  SELECT stored_as, coalesce(attname, name),
         CASE WHEN attnum IS NULL OR present.comment ^@ 'the start of the bucket; ' THEN shown.comment END
  FROM shown LEFT JOIN present USING (stored_as) ORDER BY attnum, place;
END $$;
COMMENT ON FUNCTION sketch_internal.front_columns IS
  'the columns for a front: those that it has, and then any new';

CREATE OR REPLACE FUNCTION sketch_internal.keep_former_view(view regclass, reading text, moves jsonb) RETURNS void
  LANGUAGE plpgsql AS $$
BEGIN
  EXECUTE format('CREATE OR REPLACE VIEW %s AS SELECT %s FROM %s', view,
                 sketch_internal.as_before_sql(view, sketch_internal.stored_names(view, moves)), reading);
END $$;
COMMENT ON FUNCTION sketch_internal.keep_former_view IS 'has a former front read the rollup as it now is';

CREATE OR REPLACE FUNCTION sketch_internal.make_view(
  r sketch_internal.rollup, level integer, wants_sketches boolean, name text, moves jsonb DEFAULT '{}'
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  earlier regclass := to_regclass(name);
  reading text := sketch_internal.reading_sql(r, level, wants_sketches);
  made record;
BEGIN
  SELECT array_agg(c.name) AS names, format('SELECT %s FROM %s', string_agg(stored_as, ', '), reading) AS query,
         string_agg(format('COMMENT ON COLUMN %s.%I IS %L;', make_view.name, c.name, new_comment), ' ')
           FILTER (WHERE level IS NOT NULL AND new_comment IS NOT NULL) AS comments
  INTO made FROM sketch_internal.front_columns(r, earlier, level IS NOT NULL, wants_sketches, moves) c;
  BEGIN
    EXECUTE format('CREATE OR REPLACE VIEW %s (%s) AS %s', name,
                   sketch_internal.names_sql(made.names), made.query);
  EXCEPTION WHEN invalid_table_definition THEN
    IF sketch_internal.supersede(earlier, made.names, made.query, to_regrole(quote_ident(current_user))) THEN
      PERFORM sketch_internal.keep_former_view(earlier, reading, moves);
    END IF;
  END;
  EXECUTE coalesce(made.comments, 'SELECT');
  IF earlier IS NULL THEN
    PERFORM sketch_internal.revoke_all(name::regclass);
    EXECUTE format('ALTER VIEW %s OWNER TO %s', name, sketch_internal.owner_of(r.source)::regrole);
  END IF;
END $$;
COMMENT ON FUNCTION sketch_internal.make_view IS
  'makes a front, or replaces its query and keeps its owner, names, grants and comments';

CREATE OR REPLACE FUNCTION sketch_internal.define_between(
  r sketch_internal.rollup, name text, row_view regclass, earlier pg_proc
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  signature text := name || '(timestamptz, timestamptz, jsonb, boolean)';
BEGIN
  EXECUTE format($sql$
    CREATE OR REPLACE FUNCTION %s(starts timestamptz DEFAULT '-infinity', ends timestamptz DEFAULT 'infinity',
                                  filter jsonb DEFAULT NULL, snap boolean DEFAULT false)
      RETURNS SETOF %s STABLE LANGUAGE sql BEGIN ATOMIC SELECT %s FROM %s; END;
    ALTER FUNCTION %s OWNER TO %s $sql$,
    name, row_view, sketch_internal.as_before_sql(row_view, sketch_internal.stored_names(row_view, '{}')),
    sketch_internal.reading_sql(r, NULL, true, 'starts, ends, filter, snap'), signature,
    coalesce(earlier.proowner, sketch_internal.owner_of(r.source))::regrole);
  UPDATE pg_proc SET (prosecdef, proconfig, prorows) = (earlier.prosecdef, earlier.proconfig, earlier.prorows)
  WHERE oid = signature::regprocedure AND earlier.oid IS NOT NULL;
END $$;
COMMENT ON FUNCTION sketch_internal.define_between IS
  'makes a _between function with the columns of a view, and the settings of any earlier one';

CREATE OR REPLACE FUNCTION sketch_internal.keep_formers(
  r sketch_internal.rollup, fronts sketch_internal.front[], moves jsonb
) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
  PERFORM sketch_internal.keep_former_view(id, sketch_internal.reading_sql(r, level, wants_sketches), moves)
  FROM unnest(fronts) WHERE is_former AND kind = 'VIEW';
  PERFORM sketch_internal.define_between(r, format('%s.%I', pronamespace::regnamespace, proname), typrelid, f)
  FROM unnest(fronts) JOIN pg_proc f ON f.oid = id JOIN pg_type t ON t.oid = prorettype
  WHERE is_former AND kind = 'FUNCTION';
  PERFORM sketch_internal.drop_if_unused(kind, identity)
  FROM (SELECT * FROM unnest(fronts) WHERE is_former ORDER BY kind) formers;
END $$;
COMMENT ON FUNCTION sketch_internal.keep_formers IS 'brings the former among some fronts up to date, or drops them';

-- A view lends the function its row type, which unlike a list of columns keeps their collations.
CREATE OR REPLACE FUNCTION sketch_internal.make_between(
  r sketch_internal.rollup, name text, row_view text, moves jsonb DEFAULT '{}'
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  signature text := name || '(timestamptz, timestamptz, jsonb, boolean)';
  earlier pg_proc := (SELECT f FROM pg_proc f WHERE oid = coalesce(
    to_regprocedure(signature), to_regprocedure(name || '(timestamptz, timestamptz, jsonb)')));
  dependents jsonb := sketch_internal.views_on('pg_proc', earlier.oid);
  former_view regclass := to_regclass(row_view);
  former text;
BEGIN
  PERFORM sketch_internal.make_view(r, NULL, true, row_view, moves);
  EXECUTE format('COMMENT ON VIEW %s IS %L', row_view, 'the row type of the _between function of rollup ' || r.name);
  -- The rest of a dump names the function of 0.1.0 by its three arguments, so that one waits for a refresh.
  IF earlier.pronargs = 3 AND sketch_internal.is_restoring() THEN
    RETURN;
  END IF;
  PERFORM sketch_internal.add_arguments(earlier.oid, 'snap boolean DEFAULT false') WHERE earlier.pronargs = 3;
  -- Nor can a function return another type.
  IF former_view <> row_view::regclass THEN
    former := sketch_internal.free_name(earlier.pronamespace, earlier.proname, 'former');
    EXECUTE format('ALTER FUNCTION %s RENAME TO %I', signature, (parse_ident(former))[2]);
  END IF;
  PERFORM sketch_internal.define_between(r, name, row_view::regclass, earlier);
  IF former IS NULL THEN
    RETURN;
  END IF;
  EXECUTE format('REVOKE ALL ON FUNCTION %1$s FROM PUBLIC; COMMENT ON FUNCTION %1$s IS %2$L; %3$s', signature,
                 obj_description(earlier.oid, 'pg_proc'), sketch_internal.grants_sql(
                   coalesce(earlier.proacl, acldefault('f', earlier.proowner)), earlier.proowner,
                     'FUNCTION ' || signature));
  PERFORM sketch_internal.move_views(dependents);
  -- It stays even if unused. PostgreSQL locks no function, so a query that waits for this change may have chosen it.
  PERFORM sketch_internal.define_between(r, former, former_view, earlier);
END $$;
COMMENT ON FUNCTION sketch_internal.make_between IS 'makes or replaces the _between function of a rollup';

CREATE OR REPLACE FUNCTION sketch_internal.create_level_views(r sketch_internal.rollup, l sketch_internal.level)
  RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  wants_sketches boolean;
  name text;
BEGIN
  FOREACH wants_sketches IN ARRAY '{t,f}'::boolean[] LOOP
    name := sketch_internal.public_name(r, l.name || CASE WHEN wants_sketches THEN '_sketches' ELSE '' END);
    IF to_regclass(name) IS NOT NULL THEN
      RAISE duplicate_table USING MESSAGE = format('relation %s already exists', name),
        HINT = 'Rename it, or choose another name for the rollup.';
    END IF;
    PERFORM sketch_internal.make_view(r, l.number, wants_sketches, name);
    EXECUTE format('COMMENT ON VIEW %1$s IS %2$L; GRANT SELECT ON %1$s TO PUBLIC', name, format(
      CASE WHEN wants_sketches THEN 'rollup %s by %s, as sketches to merge'
           ELSE 'rollup %s by %s, as numbers; distinct counts do not add up across rows' END, r.name, l.name));
  END LOOP;
END $$;
COMMENT ON FUNCTION sketch_internal.create_level_views IS 'makes the two views of a new level';

CREATE OR REPLACE FUNCTION sketch_internal.create_fronts(r sketch_internal.rollup) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  name text;
BEGIN
  PERFORM sketch_internal.create_level_views(r, l) FROM sketch_internal.level l WHERE rollup_id = r.id;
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
