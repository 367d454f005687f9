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
  RETURN format('the start of the bucket; for its date, use bucket AT TIME ZONE %L', r.time_zone)
    || ARRAY(SELECT 'a dimension, to filter or group by' FROM sketch_internal.dimension WHERE rollup_id = r.id)
    || ARRAY(SELECT format(CASE
         WHEN kind = 'count' THEN 'the number of source rows; add it up with sum'
         WHEN kind = 'sum' THEN 'the exact sum of %s; add it up with sum'
         WHEN kind = 'distinct' AND wants_sketches THEN 'a sketch of %s; count distinct with hll_estimate_agg(%1$I)'
         WHEN kind = 'distinct' THEN 'about how many distinct %s this one row has; never add it up'
         WHEN wants_sketches THEN 'a summary of the most frequent values in %s; merge it with topk_merge_agg'
         ELSE 'how many values were counted in %s; add it up with sum' END, name)
       FROM sketch_internal.measure WHERE rollup_id = r.id ORDER BY number = 0, number)
    || text 'whether the bucket is behind the watermark, so that a change to it is listed in sketch.corrections';
END $$;
COMMENT ON FUNCTION sketch_internal.column_comments IS 'what a BI tool shows beside each column of a view, in order';

CREATE OR REPLACE FUNCTION sketch_internal.make_level_reader(
  r sketch_internal.rollup, l sketch_internal.level, wants_sketches boolean
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  reader text := sketch_internal.level_reader(r, l.number, wants_sketches);
  dimensions integer[] := sketch_internal.all_dimensions(r);
  arguments text := format('%L, %s, %L', r.name, l.number, wants_sketches);
  types text := sketch_internal.column_types_sql(r, wants_sketches);
  -- The first test spares a confined reader the scan, whose row counts EXPLAIN ANALYZE would show.
  is_direct text := format('(SELECT sketch_internal.sees_everything(%L))
    AND stored.bucket <@ (SELECT sketch_internal.direct_buckets(%s))', r.name, arguments);
  parts text[];
BEGIN
  parts := ARRAY[
    format('SELECT bucket%s%s FROM %s stored WHERE overflow IS NULL AND (wide OR NOT wide) AND %s',
           sketch_internal.columns_sql(', d%s', dimensions), sketch_internal.shown_measures_sql(r, wants_sketches),
           sketch_internal.level_table(r, l.number), is_direct),
    format('SELECT * FROM sketch_internal.read_level(%s) live(%s)', arguments, types)];
  IF cardinality(dimensions) > 1 THEN
    -- Bucket and tenant come from the stored total, so that a condition on them spares the call.
    parts := parts || format(
      'SELECT stored.bucket, stored.d1%s%s
       FROM %s stored, sketch_internal.read_overflow(%s, stored.bucket, stored.d1) live(%s)
       WHERE stored.overflow IS NOT NULL AND %s',
      sketch_internal.columns_sql(', live.d%s', dimensions[2:]),
      sketch_internal.columns_sql(', live.m%s', sketch_internal.all_measures(r)),
      sketch_internal.level_table(r, l.number), arguments, types, is_direct);
  END IF;
  EXECUTE format($sql$
    CREATE OR REPLACE VIEW %1$s WITH (security_barrier) AS
      SELECT *, sketch.bucket_end(bucket, %2$L, %3$L) <= (SELECT sketch_internal.read_watermark(%4$L)) AS is_final
      FROM (%5$s) parts;
    CREATE OR REPLACE FUNCTION %1$s() RETURNS SETOF %1$s STABLE LANGUAGE sql BEGIN ATOMIC TABLE %1$s; END;
    COMMENT ON VIEW %1$s IS %6$L; COMMENT ON FUNCTION %1$s() IS %6$L $sql$,
    reader, l.width, r.time_zone, r.name, array_to_string(parts, ' UNION ALL '),
    'pg_sketch: part of rollup ' || r.name);
  PERFORM sketch_internal.revoke_all(reader::regclass);
END $$;
COMMENT ON FUNCTION sketch_internal.make_level_reader IS 'makes or replaces what stands behind the view of a level';

CREATE OR REPLACE FUNCTION sketch_internal.open_level_readers(r sketch_internal.rollup) RETURNS void
  LANGUAGE plpgsql AS $$
BEGIN
  -- Each asks on every read whether its reader may see the source.
  EXECUTE (SELECT string_agg(format('GRANT SELECT ON %1$s TO PUBLIC; GRANT EXECUTE ON FUNCTION %1$s() TO PUBLIC',
                                    sketch_internal.level_reader(r, level, wants_sketches)), '; ')
           FROM unnest(sketch_internal.levels_dividing(r, NULL)) level, unnest('{t,f}'::boolean[]) wants_sketches);
END $$;
COMMENT ON FUNCTION sketch_internal.open_level_readers IS 'lets whoever may select from a front reach its reader';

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
  query text := format('SELECT %s FROM sketch_internal.read_between(%L, ',
                       sketch_internal.group_columns_sql(r), r.name);
  columns text := format(') live(%s)', sketch_internal.column_types_sql(r, true));
  earlier pg_proc := (SELECT f FROM pg_proc f WHERE oid = to_regprocedure(name || '(timestamptz, timestamptz, jsonb)'));
BEGIN
  PERFORM sketch_internal.make_view(r, row_view, sketch_internal.shown_names(r, true),
                                    query || '''-infinity'', ''infinity'', NULL' || columns);
  EXECUTE format($sql$
    COMMENT ON VIEW %2$s IS %5$L;
    CREATE OR REPLACE FUNCTION %1$s(starts timestamptz DEFAULT '-infinity', ends timestamptz DEFAULT 'infinity',
                                    filter jsonb DEFAULT NULL)
      RETURNS SETOF %2$s STABLE LANGUAGE sql BEGIN ATOMIC %3$s starts, ends, filter %4$s; END;
    ALTER FUNCTION %1$s(timestamptz, timestamptz, jsonb) OWNER TO %6$s $sql$,
    name, row_view, query, columns, format('the row type of the _between function of rollup %s', r.name),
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
  IF to_regprocedure(name || '(timestamptz, timestamptz, jsonb)') IS NOT NULL THEN
    RAISE duplicate_function USING MESSAGE = format('function %s already exists', name),
      HINT = 'Choose another name for the rollup.';
  END IF;
  PERFORM sketch_internal.make_between(r, name, sketch_internal.free_name(
    (SELECT relnamespace FROM pg_class WHERE oid = r.source), (r.name || '_between')::name));
  EXECUTE format('COMMENT ON FUNCTION %1$s(timestamptz, timestamptz, jsonb) IS %2$L;
                  GRANT EXECUTE ON FUNCTION %1$s(timestamptz, timestamptz, jsonb) TO PUBLIC',
    name, format('the sketches of each group of rollup %s from starts up to ends', r.name));
END $$;
COMMENT ON FUNCTION sketch_internal.create_fronts IS 'makes the views and the _between function of a new rollup';
