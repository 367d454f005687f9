
-- The views and the _between function that each rollup gets, and what they call.

CREATE FUNCTION sketch_internal.column_types_sql(r sketch_internal.rollup, wants_sketches boolean) RETURNS text
  STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN concat('bucket timestamptz',
    (SELECT string_agg(', ' || sketch_internal.column_sql(a), '' ORDER BY a.attnum) FROM pg_attribute a
     WHERE a.attrelid = sketch_internal.store(r, 'rows')::regclass AND a.attname ~ '^d[0-9]+$'),
    (SELECT string_agg(format(', m%s %s', m.number, CASE WHEN wants_sketches THEN k.stored_type ELSE k.number_type END),
                       '' ORDER BY m.number = 0, m.number)
     FROM sketch_internal.measure m JOIN sketch_internal.measure_kind k USING (kind) WHERE m.rollup_id = r.id));
END $$;
COMMENT ON FUNCTION sketch_internal.column_types_sql IS 'the definitions of the bucket, dimension and measure columns';

CREATE FUNCTION sketch_internal.shown_measures_sql(r sketch_internal.rollup, wants_sketches boolean) RETURNS text
  STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN CASE WHEN wants_sketches THEN sketch_internal.columns_sql(', m%s', sketch_internal.all_measures(r))
              ELSE sketch_internal.measures_sql(r, sketch_internal.all_measures(r), 'number') END;
END $$;
COMMENT ON FUNCTION sketch_internal.shown_measures_sql IS
  'a select list, after a comma, of every measure as it is stored or as a number';

CREATE FUNCTION sketch_internal.shown_rows_sql(
  r sketch_internal.rollup, ranges tstzmultirange, width interval, filter jsonb, wants_sketches boolean
) RETURNS text STABLE LANGUAGE plpgsql AS $$
DECLARE
  shape sketch_internal.shape := sketch_internal.whole_shape(r, width);
BEGIN
  shape.filters := ARRAY[filter];
  RETURN format('SELECT * FROM sketch_internal.query_as(%s, %L, hides_errors => %L) answer(%s)',
    sketch_internal.owner_of(r.source),
    format('SELECT bucket%s%s FROM (%s) merged', sketch_internal.columns_sql(', d%s', shape.dimensions),
           sketch_internal.shown_measures_sql(r, wants_sketches),
           sketch_internal.read_sql(r, ranges, shape, wants_sketches)),
    NOT sketch_internal.may_read_source(r), sketch_internal.column_types_sql(r, wants_sketches));
END $$;
COMMENT ON FUNCTION sketch_internal.shown_rows_sql IS
  'a query that has the owner read every column of a rollup for the caller';

CREATE FUNCTION sketch_internal.read_between(rollup text, starts timestamptz, ends timestamptz, filter jsonb)
  RETURNS SETOF record STABLE LANGUAGE sketch_definer AS $$
DECLARE
  r sketch_internal.rollup := sketch_internal.find_rollup(rollup);
BEGIN
  RETURN QUERY EXECUTE sketch_internal.shown_rows_sql(r, sketch_internal.asked_range(starts, ends), NULL, filter, true);
END $$;
COMMENT ON FUNCTION sketch_internal.read_between IS 'the sketches of each group over a range';

CREATE FUNCTION sketch_internal.stale_buckets(r sketch_internal.rollup, level integer) RETURNS tstzmultirange
  STABLE LANGUAGE plpgsql AS $$
DECLARE
  l sketch_internal.level := sketch_internal.level_of(r, level);
BEGIN
  RETURN sketch_internal.buckets_around(
    sketch_internal.noted(r) + sketch_internal.late_buckets(r), l.width, r.time_zone) * l.kept;
END $$;
COMMENT ON FUNCTION sketch_internal.stale_buckets IS 'the buckets of a level that the next refresh will write';

CREATE FUNCTION sketch_internal.direct_buckets(rollup text, level integer, wants_sketches boolean)
  RETURNS tstzmultirange STABLE LANGUAGE sketch_definer AS $$
DECLARE
  r sketch_internal.rollup := sketch_internal.find_rollup(rollup);
BEGIN
  IF sketch_internal.authorize(r, wants_sketches) IS NOT NULL THEN
    RETURN '{}';
  END IF;
  RETURN (sketch_internal.level_of(r, level)).kept - sketch_internal.stale_buckets(r, level);
END $$;
COMMENT ON FUNCTION sketch_internal.direct_buckets IS
  'the buckets that a view may show the caller straight from the table of a level';

CREATE FUNCTION sketch_internal.read_level(rollup text, level integer, wants_sketches boolean) RETURNS SETOF record
  STABLE LANGUAGE sketch_definer AS $$
DECLARE
  r sketch_internal.rollup := sketch_internal.find_rollup(rollup);
  l sketch_internal.level := sketch_internal.level_of(r, level);
  ranges tstzmultirange := CASE WHEN sketch_internal.authorize(r, wants_sketches) IS NULL
                                THEN sketch_internal.stale_buckets(r, level) ELSE l.kept END;
BEGIN
  IF NOT isempty(ranges) THEN
    RETURN QUERY EXECUTE sketch_internal.shown_rows_sql(r, ranges, l.width, NULL, wants_sketches);
  END IF;
END $$;
COMMENT ON FUNCTION sketch_internal.read_level IS 'the other buckets of a level, worked out now';

CREATE FUNCTION sketch_internal.read_overflow(
  rollup text, level integer, wants_sketches boolean, bucket timestamptz, tenant anyelement
) RETURNS SETOF record STABLE LANGUAGE sketch_definer AS $$
DECLARE
  r sketch_internal.rollup := sketch_internal.find_rollup(rollup);
  width interval := (sketch_internal.level_of(r, level)).width;
BEGIN
  RETURN QUERY EXECUTE sketch_internal.shown_rows_sql(r,
    sketch_internal.span(sketch.bucket_start(bucket, width, r.time_zone),
                         sketch.bucket_end(bucket, width, r.time_zone)), width,
    (SELECT jsonb_build_object(name, CASE WHEN num_nulls(tenant) = 0 THEN concat(tenant) END)
     FROM sketch_internal.dimension WHERE rollup_id = r.id AND number = 1), wants_sketches);
END $$;
COMMENT ON FUNCTION sketch_internal.read_overflow IS 'the groups of a tenant that a bucket stores as a total only';

CREATE FUNCTION sketch_internal.read_watermark(rollup text) RETURNS timestamptz STABLE LANGUAGE sketch_definer AS $$
DECLARE
  r sketch_internal.rollup := sketch_internal.find_rollup(rollup);
BEGIN
  PERFORM sketch_internal.authorize(r, false);
  RETURN r.watermark;
END $$;
COMMENT ON FUNCTION sketch_internal.read_watermark IS 'the watermark, for is_final';

CREATE FUNCTION sketch_internal.shown_names(r sketch_internal.rollup, wants_sketches boolean) RETURNS text[]
  STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN ARRAY(SELECT name FROM sketch_internal.dimension WHERE rollup_id = r.id ORDER BY number)
      || ARRAY(SELECT CASE WHEN wants_sketches THEN k.sketch_prefix ELSE k.number_prefix END || m.name
               FROM sketch_internal.measure m JOIN sketch_internal.measure_kind k USING (kind)
               WHERE m.rollup_id = r.id ORDER BY m.number = 0, m.number);
END $$;
COMMENT ON FUNCTION sketch_internal.shown_names IS 'the names under which users see the dimensions and measures';

CREATE FUNCTION sketch_internal.public_name(r sketch_internal.rollup, suffix text)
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

CREATE FUNCTION sketch_internal.column_comments(r sketch_internal.rollup, wants_sketches boolean) RETURNS text[]
  STABLE LANGUAGE plpgsql AS $$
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

CREATE FUNCTION sketch_internal.create_level_view(
  r sketch_internal.rollup, l sketch_internal.level, wants_sketches boolean
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  view_name text := sketch_internal.public_name(r, l.name || CASE WHEN wants_sketches THEN '_sketches' ELSE '' END);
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
  EXECUTE format(
    'CREATE VIEW %s (bucket, %s, is_final) WITH (security_barrier) AS
     SELECT *, sketch.bucket_end(bucket, %L, %L) <= (SELECT sketch_internal.read_watermark(%L)) FROM (%s) parts',
    view_name,
    (SELECT string_agg(quote_ident(name), ', ') FROM unnest(sketch_internal.shown_names(r, wants_sketches)) name),
    l.width, r.time_zone, r.name, array_to_string(parts, ' UNION ALL '));
  EXECUTE format('COMMENT ON VIEW %s IS %L', view_name, format(
    CASE WHEN wants_sketches THEN 'rollup %s by %s, as sketches to merge'
         ELSE 'rollup %s by %s, as numbers; distinct counts do not add up across rows' END, r.name, l.name));
  EXECUTE (SELECT string_agg(format('COMMENT ON COLUMN %s.%I IS %L', view_name, attname, comments[attnum]), '; ')
           FROM pg_attribute, sketch_internal.column_comments(r, wants_sketches) comments
           WHERE attrelid = view_name::regclass);
  -- The view asks on each read whether its reader may see the source.
  PERFORM sketch_internal.revoke_all(view_name::regclass);
  EXECUTE format('GRANT SELECT ON %s TO PUBLIC', view_name);
END $$;
COMMENT ON FUNCTION sketch_internal.create_level_view IS 'makes the view of a level, as sketches or as numbers';

CREATE FUNCTION sketch_internal.create_views(r sketch_internal.rollup) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  function_name text := sketch_internal.public_name(r, 'between');
  stored_columns text := substr(sketch_internal.columns_sql(', d%s', sketch_internal.all_dimensions(r))
                                || sketch_internal.shown_measures_sql(r, true), 2);
BEGIN
  PERFORM sketch_internal.create_level_view(r, l, wants_sketches)
  FROM sketch_internal.level l, unnest('{true,false}'::boolean[]) wants_sketches WHERE l.rollup_id = r.id;

  -- An empty view lends the function its row type, by which the function is found again whatever its name.
  EXECUTE format('CREATE VIEW %s (%s) AS SELECT %s FROM %s WHERE false', sketch_internal.store(r, 'group'),
    (SELECT string_agg(quote_ident(name), ', ') FROM unnest(sketch_internal.shown_names(r, true)) name),
    stored_columns, sketch_internal.level_table(r, 1));
  EXECUTE format($sql$
    CREATE FUNCTION %1$s(starts timestamptz DEFAULT '-infinity', ends timestamptz DEFAULT 'infinity',
                         filter jsonb DEFAULT NULL)
      RETURNS SETOF %2$s STABLE LANGUAGE sql
      BEGIN ATOMIC SELECT %3$s FROM sketch_internal.read_between(%4$L, starts, ends, filter) live(%5$s); END $sql$,
    function_name, sketch_internal.store(r, 'group'), stored_columns, r.name,
    sketch_internal.column_types_sql(r, true));
  EXECUTE format('COMMENT ON FUNCTION %1$s(timestamptz, timestamptz, jsonb) IS %2$L;
                  GRANT EXECUTE ON FUNCTION %1$s(timestamptz, timestamptz, jsonb) TO PUBLIC',
    function_name, format('the sketches of each group of rollup %s from starts up to ends', r.name));
END $$;
COMMENT ON FUNCTION sketch_internal.create_views IS 'makes the views and the _between function of a rollup';
