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
  RETURN QUERY EXECUTE sketch_internal.shown_rows_sql(r, sketch_internal.asked_range(starts, ends), NULL, filter, true);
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

CREATE OR REPLACE FUNCTION sketch_internal.read_level(rollup text, level integer, wants_sketches boolean)
  RETURNS SETOF record STABLE LANGUAGE sketch_definer AS $$
DECLARE
  r sketch_internal.rollup := sketch_internal.find_rollup(rollup);
  l sketch_internal.level := sketch_internal.level_of(r, level);
  ranges tstzmultirange := CASE WHEN sketch_internal.authorize(r, wants_sketches) IS NULL
                                THEN sketch_internal.stale_buckets(r, level) ELSE l.kept END;
BEGIN
  IF NOT isempty(ranges) THEN
    -- Under new rules of the zone, what a level keeps can start just before or after a boundary.
    ranges := sketch_internal.aligned(r, ranges, l.width);
    RETURN QUERY EXECUTE sketch_internal.shown_rows_sql(r, ranges, l.width, NULL, wants_sketches);
  END IF;
END $$;
COMMENT ON FUNCTION sketch_internal.read_level IS 'the other buckets of a level, worked out now';

CREATE OR REPLACE FUNCTION sketch_internal.read_overflow(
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
