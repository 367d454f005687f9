-- What the views and the _between function of a rollup call.

CREATE OR REPLACE FUNCTION sketch_internal.column_sql(a pg_attribute) RETURNS text STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN format('%I %s%s', a.attname, format_type(a.atttypid, -1),
                ' COLLATE ' || nullif(a.attcollation, 0)::regcollation);
END $$;
COMMENT ON FUNCTION sketch_internal.column_sql IS 'the definition of a column like another';

CREATE OR REPLACE FUNCTION sketch_internal.column_types_sql(r sketch_internal.rollup, wants_sketches boolean)
  RETURNS text STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN concat('bucket timestamptz',
    (SELECT string_agg(', ' || sketch_internal.column_sql(a), '' ORDER BY a.attnum) FROM pg_attribute a
     WHERE a.attrelid = sketch_internal.store(r, 'rows')::regclass AND a.attname ~ '^d[0-9]+$'),
    (SELECT string_agg(format(', m%s %s', m.number, CASE WHEN wants_sketches THEN k.stored_type ELSE k.number_type END),
                       '' ORDER BY m.number = 0, m.number)
     FROM sketch_internal.measure m JOIN sketch_internal.measure_kind k USING (kind) WHERE m.rollup_id = r.id));
END $$;
COMMENT ON FUNCTION sketch_internal.column_types_sql IS 'the definitions of the bucket, dimension and measure columns';

CREATE OR REPLACE FUNCTION sketch_internal.shown_measures_sql(r sketch_internal.rollup, wants_sketches boolean)
  RETURNS text STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN CASE WHEN wants_sketches THEN sketch_internal.columns_sql(', m%s', sketch_internal.all_measures(r))
              ELSE sketch_internal.measures_sql(r, sketch_internal.all_measures(r), 'number') END;
END $$;
COMMENT ON FUNCTION sketch_internal.shown_measures_sql IS
  'a select list, after a comma, of every measure as it is stored or as a number';

CREATE OR REPLACE FUNCTION sketch_internal.shown_names(r sketch_internal.rollup, wants_sketches boolean) RETURNS text[]
  STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN ARRAY(SELECT name FROM sketch_internal.dimension WHERE rollup_id = r.id ORDER BY number)
      || ARRAY(SELECT CASE WHEN wants_sketches THEN k.sketch_prefix ELSE k.number_prefix END || m.name
               FROM sketch_internal.measure m JOIN sketch_internal.measure_kind k USING (kind)
               WHERE m.rollup_id = r.id ORDER BY m.number = 0, m.number);
END $$;
COMMENT ON FUNCTION sketch_internal.shown_names IS 'the names under which users see the dimensions and measures';

CREATE OR REPLACE FUNCTION sketch_internal.group_columns_sql(r sketch_internal.rollup) RETURNS text
  STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN substr(sketch_internal.columns_sql(', d%s', sketch_internal.all_dimensions(r))
                || sketch_internal.shown_measures_sql(r, true), 2);
END $$;
COMMENT ON FUNCTION sketch_internal.group_columns_sql IS 'a select list of every dimension and measure, as stored';

CREATE OR REPLACE FUNCTION sketch_internal.shown_rows_sql(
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

CREATE OR REPLACE FUNCTION sketch_internal.read_between(rollup text, starts timestamptz, ends timestamptz, filter jsonb)
  RETURNS SETOF record STABLE LANGUAGE sketch_definer AS $$
DECLARE
  r sketch_internal.rollup := sketch_internal.find_rollup(rollup);
BEGIN
  RETURN QUERY EXECUTE sketch_internal.shown_rows_sql(r, sketch_internal.asked_range(starts, ends), NULL,
    sketch_internal.checked_filter(r, filter), true);
END $$;
COMMENT ON FUNCTION sketch_internal.read_between IS 'the sketches of each group over a range';

CREATE OR REPLACE FUNCTION sketch_internal.stale_buckets(r sketch_internal.rollup, level integer) RETURNS tstzmultirange
  STABLE LANGUAGE plpgsql AS $$
DECLARE
  l sketch_internal.level := sketch_internal.level_of(r, level);
BEGIN
  RETURN sketch_internal.buckets_around(
    sketch_internal.doubted(r, sketch_internal.noted(r)) + sketch_internal.late_buckets(r), l.width, r.time_zone
  ) * l.kept;
END $$;
COMMENT ON FUNCTION sketch_internal.stale_buckets IS 'the buckets of a level that the next refresh will write';

CREATE OR REPLACE FUNCTION sketch_internal.direct_buckets(rollup text, level integer, wants_sketches boolean)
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

-- Besides rows, it gives signals to the view. -1 says that these are all the rows of the level. A number from 0 up says
-- that a row is left out, of which the bucket and that many dimensions are known.
CREATE OR REPLACE FUNCTION sketch_internal.read_level(rollup text, level integer, wants_sketches boolean)
  RETURNS SETOF record STABLE LANGUAGE sketch_definer AS $$
DECLARE
  r sketch_internal.rollup := sketch_internal.find_rollup(rollup);
  l sketch_internal.level := sketch_internal.level_of(r, level);
  confinement jsonb := sketch_internal.authorize(r, wants_sketches);
  -- The view reads the other buckets under its own snapshot, which is of no use once this has had to take a new one.
  is_whole boolean := sketch_internal.watch(r.id) OR confinement IS NOT NULL;
  ranges tstzmultirange := CASE WHEN is_whole THEN l.kept ELSE sketch_internal.stale_buckets(r, level) END;
  suspect tstzmultirange := sketch_internal.doubted_times(r, l.kept);
  dimensions integer[];
  nothing text;
BEGIN
  IF NOT isempty(ranges) THEN
    -- Under new rules of the zone, what a level keeps can start just before or after a boundary.
    ranges := sketch_internal.aligned(r, ranges, l.width);
    RETURN QUERY EXECUTE format('SELECT *, NULL::integer FROM (%s) shown',
                                sketch_internal.shown_rows_sql(r, ranges, l.width, NULL, wants_sketches));
  END IF;
  IF is_whole OR NOT isempty(suspect) THEN
    nothing := format('json_to_record(''{}'') nothing(%s)', sketch_internal.column_types_sql(r, wants_sketches));
  END IF;
  IF is_whole THEN
    RETURN QUERY EXECUTE 'SELECT *, -1 FROM ' || nothing;
  END IF;
  IF NOT isempty(suspect) THEN
    dimensions := sketch_internal.all_dimensions(r);
    RETURN QUERY EXECUTE format('SELECT * FROM sketch_internal.query_as(%s, %L) bad(%s, known integer)',
      sketch_internal.owner_of(r.source), format(
        'SELECT bad.bucket%s%s, known FROM (SELECT DISTINCT %s AS bucket%s, %s AS known FROM %s) bad, %s',
        sketch_internal.columns_sql(', bad.d%s', dimensions),
        sketch_internal.columns_sql(', nothing.m%s', sketch_internal.all_measures(r)),
        sketch_internal.bucket_sql(r, 'at', l.width), sketch_internal.columns_sql(', d%s', dimensions),
        -- A confined reader must not learn of a group by which of its queries fail.
        CASE WHEN confinement IS NOT NULL THEN '0' ELSE format(
          '(SELECT CASE WHEN min(u) IS NULL THEN %s ELSE least(min(u) - 3, 1) END FROM unnest(unknown) u '
          'WHERE u - 2 BETWEEN 1 AND %1$s)', cardinality(dimensions)) END,
        sketch_internal.bad_rows_sql(r, suspect, ARRAY[confinement]), nothing),
      sketch_internal.column_types_sql(r, wants_sketches));
  END IF;
END $$;
COMMENT ON FUNCTION sketch_internal.read_level IS 'the other buckets of a level, worked out now';

CREATE OR REPLACE FUNCTION sketch_internal.tenant_filter(r sketch_internal.rollup, tenant anyelement) RETURNS jsonb
  STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN (SELECT jsonb_build_object(name, CASE WHEN num_nulls(tenant) = 0 THEN concat(tenant) END)
          FROM sketch_internal.dimension WHERE rollup_id = r.id AND number = 1);
END $$;
COMMENT ON FUNCTION sketch_internal.tenant_filter IS 'the filter for one value of the first dimension';

CREATE OR REPLACE FUNCTION sketch_internal.refuse_bucket(
  rollup text, level integer, wants_sketches boolean, bucket timestamptz, known integer, tenant anyelement
) RETURNS SETOF record STABLE ROWS 1 LANGUAGE sketch_definer AS $$
DECLARE
  r sketch_internal.rollup := sketch_internal.find_rollup(rollup);
  ends timestamptz := sketch.bucket_end(bucket, (sketch_internal.level_of(r, level)).width, r.time_zone);
BEGIN
  PERFORM sketch_internal.require_no_rejects(r, sketch_internal.span(bucket, ends), ARRAY[
    sketch_internal.authorize(r, wants_sketches),
    CASE WHEN known > 0 THEN sketch_internal.tenant_filter(r, tenant) END]);
  -- The row is not on record yet, and this makes the call look for it.
  RAISE data_exception USING MESSAGE = format('rollup "%s" cannot count a row in this range', r.name),
    HINT = 'The view sketch.rejects lists such rows.';
END $$;
COMMENT ON FUNCTION sketch_internal.refuse_bucket IS 'raises the error about a row that a bucket leaves out';

CREATE OR REPLACE FUNCTION sketch_internal.read_overflow(
  rollup text, level integer, wants_sketches boolean, bucket timestamptz, tenant anyelement
) RETURNS SETOF record STABLE LANGUAGE sketch_definer AS $$
DECLARE
  r sketch_internal.rollup := sketch_internal.find_rollup(rollup);
  width interval := (sketch_internal.level_of(r, level)).width;
BEGIN
  IF sketch_internal.watch(r.id) THEN
    RAISE serialization_failure USING MESSAGE = format('the source of rollup "%s" changed while it was read', r.name),
      HINT = 'Run the query again.';
  END IF;
  RETURN QUERY EXECUTE sketch_internal.shown_rows_sql(r,
    sketch_internal.span(sketch.bucket_start(bucket, width, r.time_zone),
                         sketch.bucket_end(bucket, width, r.time_zone)), width,
    sketch_internal.tenant_filter(r, tenant), wants_sketches);
END $$;
COMMENT ON FUNCTION sketch_internal.read_overflow IS 'the groups of a tenant that a bucket stores as a total only';

CREATE OR REPLACE FUNCTION sketch_internal.read_watermark(rollup text)
  RETURNS timestamptz STABLE LANGUAGE sketch_definer AS $$
DECLARE
  r sketch_internal.rollup := sketch_internal.find_rollup(rollup);
BEGIN
  PERFORM sketch_internal.authorize(r, false);
  RETURN r.watermark;
END $$;
COMMENT ON FUNCTION sketch_internal.read_watermark IS 'the watermark, for is_final';

CREATE OR REPLACE FUNCTION sketch_internal.level_reader(r sketch_internal.rollup, level integer, wants_sketches boolean)
  RETURNS text IMMUTABLE LANGUAGE sql
  RETURN sketch_internal.level_table(r, level) || CASE WHEN wants_sketches THEN '_sketches' ELSE '_numbers' END;
COMMENT ON FUNCTION sketch_internal.level_reader IS
  'the name of the view in sketch_store that reads a level, and of the function that selects from it';

CREATE OR REPLACE FUNCTION sketch_store.find_level_reader(rollup text, level integer, wants_sketches boolean)
  RETURNS regprocedure STABLE LANGUAGE sketch_definer AS $$
BEGIN
  RETURN sketch_internal.level_reader(sketch_internal.find_rollup(rollup), level, wants_sketches) || '()';
END $$;
COMMENT ON FUNCTION sketch_store.find_level_reader IS 'the function that the planner puts in place of level_rows';

CREATE OR REPLACE FUNCTION sketch_internal.plan_level_rows(internal) RETURNS internal
  STRICT LANGUAGE c AS 'MODULE_PATHNAME', 'pg_sketch_plan_level_rows';
COMMENT ON FUNCTION sketch_internal.plan_level_rows IS 'internal: supports level_rows';

CREATE OR REPLACE FUNCTION sketch_internal.level_rows(rollup text, level integer, wants_sketches boolean)
  RETURNS SETOF record STABLE SUPPORT sketch_internal.plan_level_rows LANGUAGE sketch_definer AS $$
BEGIN
  RAISE feature_not_supported USING MESSAGE = 'the arguments of level_rows must be constants',
    HINT = 'Read a rollup through its views.';
END $$;
COMMENT ON FUNCTION sketch_internal.level_rows IS
  'the rows of a level; the planner inlines its reader here, so that conditions reach the indexes';
