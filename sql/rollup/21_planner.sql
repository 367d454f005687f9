-- Which buckets answer a question, and where the source must fill in.

CREATE OR REPLACE FUNCTION sketch_internal.cover(
  r sketch_internal.rollup, ranges tstzmultirange, levels integer[], noted tstzmultirange DEFAULT '{}'
) RETURNS tstzmultirange[] STABLE LANGUAGE plpgsql AS $$
DECLARE
  l sketch_internal.level;
  pieces tstzmultirange[];
BEGIN
  -- A month can leave edges that no kept level fits, where weeks alone would do: so try again without the coarsest.
  FOR coarsest IN REVERSE greatest(cardinality(levels), 1) .. 1 LOOP
    pieces := '[0:0]={"{}"}';
    pieces[0] := ranges;
    FOR l IN
      SELECT * FROM sketch_internal.level WHERE rollup_id = r.id AND number = ANY (levels[:coarsest])
      ORDER BY number DESC
    LOOP
      pieces[l.number] := nullif(
        sketch_internal.buckets_within((pieces[0] - noted) * l.kept, l.width, r.time_zone), '{}');
      pieces[0] := pieces[0] - coalesce(pieces[l.number], '{}');
    END LOOP;
    IF NOT pieces[0] && sketch_internal.expired(r) THEN
      pieces[0] := nullif(pieces[0], '{}');
      RETURN pieces;
    END IF;
  END LOOP;
  RETURN NULL;
END $$;
COMMENT ON FUNCTION sketch_internal.cover IS
  'splits a set of times among levels, coarsest first: element n is level n''s share, 0 the source''s; '
  'NULL if it cannot be done';

CREATE OR REPLACE FUNCTION sketch_internal.cover_or_fail(
  r sketch_internal.rollup, ranges tstzmultirange, levels integer[], noted tstzmultirange DEFAULT '{}'
) RETURNS tstzmultirange[] STABLE LANGUAGE plpgsql AS $$
DECLARE
  pieces tstzmultirange[] := sketch_internal.cover(r, ranges, levels, noted);
  nearest record;
BEGIN
  IF pieces IS NOT NULL THEN
    RETURN pieces;
  END IF;
  FOR nearest IN
    WITH edges AS (
      -- An open end counts as a time beyond every timestamp.
      SELECT DISTINCT asked, edge, abs(greatest(-1e14, least(1e14, extract(epoch FROM edge)))
                                       - greatest(-1e14, least(1e14, extract(epoch FROM asked)))) AS distance
      FROM unnest(ARRAY[lower(ranges), upper(ranges)]) asked
      LEFT JOIN sketch_internal.level l ON l.rollup_id = r.id AND l.number = ANY (levels),
      unnest(ARRAY[asked, r.horizon,
                   sketch.bucket_start(asked, l.width, r.time_zone), sketch.bucket_end(asked, l.width, r.time_zone),
                   lower(l.kept), sketch.bucket_end(lower(l.kept), l.width, r.time_zone), 'infinity']) edge)
    SELECT s.edge AS starts, e.edge AS ends FROM edges s, edges e
    WHERE s.asked = lower(ranges) AND e.asked = upper(ranges) AND s.edge < e.edge
    ORDER BY s.distance + e.distance, s.edge, e.edge DESC
  LOOP
    EXIT WHEN sketch_internal.cover(r, sketch_internal.span(nearest.starts, nearest.ends), levels, noted) IS NOT NULL;
  END LOOP;
  RAISE object_not_in_prerequisite_state USING
    MESSAGE = format('rollup "%s" cannot answer for %s to %s; the nearest range it can answer is %s to %s',
                     r.name, lower(ranges), upper(ranges), nearest.starts, nearest.ends),
    DETAIL = format('Raw rows before %s have expired, and the buckets that are kept do not fit the range.', r.horizon),
    HINT = 'Behind the horizon, ask for whole buckets of a level that is still kept.';
END $$;
COMMENT ON FUNCTION sketch_internal.cover_or_fail IS
  'as cover, with an error that names the nearest range that can be answered';

CREATE OR REPLACE FUNCTION sketch_internal.cover_for_read(
  r sketch_internal.rollup, ranges tstzmultirange, levels integer[]
) RETURNS tstzmultirange[] STABLE LANGUAGE plpgsql AS $$
DECLARE
  doubted tstzmultirange := sketch_internal.doubted(r, sketch_internal.noted(r));
BEGIN
  IF doubted && sketch_internal.expired(r) THEN
    PERFORM sketch_internal.require_same_meaning(r) WHERE ranges && sketch_internal.unsettled(r);
  END IF;
  RETURN sketch_internal.cover_or_fail(r, ranges, levels, doubted);
END $$;
COMMENT ON FUNCTION sketch_internal.cover_for_read IS 'a cover by buckets that are up to date, or an error';

CREATE OR REPLACE FUNCTION sketch_internal.overflows_in(
  r sketch_internal.rollup, level integer, ranges tstzmultirange, filters jsonb[]
) RETURNS TABLE (tenant jsonb, runaway text, buckets tstzmultirange) STABLE LANGUAGE plpgsql AS $$
BEGIN
  IF NOT EXISTS (SELECT FROM sketch_internal.bucket b
                 WHERE b.rollup_id = r.id AND b.level = overflows_in.level AND b.overflows AND b.starts <@ ranges) THEN
    RETURN;
  END IF;
  RETURN QUERY
  SELECT jsonb_build_object(first.name, o.value), blamed.name, o.ranges
  FROM sketch_internal.query_as(sketch_internal.owner_of(r.source), format(
         'SELECT CASE WHEN num_nulls(d1) = 0 THEN concat(d1) END, overflow, '
         'range_agg(tstzrange(bucket, sketch.bucket_end(bucket, %L, %L))) '
         'FROM %s WHERE overflow IS NOT NULL AND %s%s GROUP BY d1, overflow',
         (sketch_internal.level_of(r, level)).width, r.time_zone, sketch_internal.level_table(r, level),
         sketch_internal.ranges_sql('bucket', ranges),
         sketch_internal.filters_sql(r, ARRAY(
           SELECT jsonb_build_object(key, value) FROM unnest(filters) filter, jsonb_each(filter)
           WHERE sketch_internal.dimension_number(r, key) = 1))
       )) o(value text, overflow integer, ranges tstzmultirange)
  JOIN sketch_internal.dimension first ON (first.rollup_id, first.number) = (r.id, 1)
  JOIN sketch_internal.dimension blamed ON (blamed.rollup_id, blamed.number) = (r.id, o.overflow);
END $$;
COMMENT ON FUNCTION sketch_internal.overflows_in IS
  'the tenants, each as a filter, that are stored as totals only in some buckets of a level';

CREATE OR REPLACE FUNCTION sketch_internal.overflow_parts(
  r sketch_internal.rollup, level integer, ranges tstzmultirange, shape sketch_internal.shape
) RETURNS text[] STABLE LANGUAGE plpgsql AS $$
DECLARE
  o record;
  pieces tstzmultirange[];
  parts text[] := '{}';
BEGIN
  FOR o IN SELECT * FROM sketch_internal.overflows_in(r, level, ranges, shape.filters) LOOP
    pieces := sketch_internal.cover(
      r, o.buckets, sketch_internal.levels_dividing(r, (sketch_internal.level_of(r, level)).width, level));
    IF pieces IS NULL THEN
      RAISE program_limit_exceeded USING
        MESSAGE = format('rollup "%s" has only totals for %s from %s to %s, '
                         'because dimension "%s" made too many groups',
                         r.name, CASE WHEN sketch_internal.may_read_source(r) THEN o.tenant::text ELSE 'a tenant' END,
                         lower(o.buckets), upper(o.buckets), o.runaway),
        DETAIL = 'The raw rows have expired.',
        HINT = 'For these buckets, group and filter by the first dimension only. See the view sketch.overflows.';
    END IF;
    parts := parts || sketch_internal.piece_parts(
      r, pieces, (shape.width, shape.dimensions, shape.measures, shape.filters || o.tenant));
  END LOOP;
  RETURN parts;
END $$;
COMMENT ON FUNCTION sketch_internal.overflow_parts IS
  'queries that find, in finer levels or the source, the groups that a level has as totals only';

CREATE OR REPLACE FUNCTION sketch_internal.piece_parts(
  r sketch_internal.rollup, pieces tstzmultirange[], shape sketch_internal.shape,
  totals_suffice boolean DEFAULT false
) RETURNS text[] STABLE LANGUAGE plpgsql AS $$
DECLARE
  parts text[] := '{}';
BEGIN
  totals_suffice := totals_suffice OR (1 >= ALL (shape.dimensions) AND NOT EXISTS (
    SELECT FROM unnest(shape.filters) filter,
                jsonb_object_keys(CASE jsonb_typeof(filter) WHEN 'object' THEN filter END) name
    WHERE sketch_internal.dimension_number(r, name) > 1));
  FOR level IN REVERSE array_upper(pieces, 1) .. 0 LOOP
    CONTINUE WHEN pieces[level] IS NULL;
    IF level = 0 THEN
      parts := parts || sketch_internal.source_sql(r, pieces[0], shape);
    ELSIF totals_suffice THEN
      parts := parts || sketch_internal.stored_sql(r, level, pieces[level], shape);
    ELSE
      parts := parts || (sketch_internal.stored_sql(r, level, pieces[level], shape) || ' AND overflow IS NULL')
                     || sketch_internal.overflow_parts(r, level, pieces[level], shape);
    END IF;
  END LOOP;
  RETURN parts;
END $$;
COMMENT ON FUNCTION sketch_internal.piece_parts IS 'the queries that read a cover';

CREATE OR REPLACE FUNCTION sketch_internal.current_sql(
  r sketch_internal.rollup, ranges tstzmultirange, shape sketch_internal.shape
) RETURNS text STABLE LANGUAGE plpgsql AS $$
DECLARE
  parts text[] := sketch_internal.piece_parts(
    r, sketch_internal.cover_for_read(r, ranges, sketch_internal.levels_dividing(r, shape.width)), shape);
BEGIN
  PERFORM sketch_internal.watch(r.id);
  IF ranges && sketch_internal.expired(r) THEN
    parts := parts || sketch_internal.late_parts(r, ranges * sketch_internal.expired(r), shape);
  END IF;
  RETURN sketch_internal.merge_sql(r, parts, shape);
END $$;
COMMENT ON FUNCTION sketch_internal.current_sql IS
  'a query for what a build from scratch would give; it holds only under the snapshot that it was made under';

CREATE OR REPLACE FUNCTION sketch_internal.large_enough_sql(g sketch_internal.reader, size_template text) RETURNS text
  IMMUTABLE LANGUAGE sql
  RETURN sketch_internal.columns_sql(format(' AND %s >= %s', size_template, (g).min_group_size),
    coalesce((g).sized_by, '{}'));
COMMENT ON FUNCTION sketch_internal.large_enough_sql IS 'conditions, each after an AND, that a reader may see a group';

CREATE OR REPLACE FUNCTION sketch_internal.with_sizes(measures integer[], g sketch_internal.reader) RETURNS integer[]
  IMMUTABLE LANGUAGE sql
  RETURN measures || ARRAY(SELECT unnest((g).sized_by) EXCEPT SELECT unnest(measures));
COMMENT ON FUNCTION sketch_internal.with_sizes IS 'some measures, and those that tell whether a reader may see a group';

CREATE OR REPLACE FUNCTION sketch_internal.granted_sql(
  r sketch_internal.rollup, ranges tstzmultirange, shape sketch_internal.shape, g sketch_internal.reader,
  wants_sketches boolean
) RETURNS text STABLE LANGUAGE plpgsql AS $$
DECLARE
  shown text := (
    SELECT string_agg(format(CASE WHEN wants_sketches AND m.kind IN ('topk', 'keywords') AND NOT g.top_values
                                  THEN ', NULL::%2$s.topk AS m%1$s' ELSE ', m%s' END, m.number, '@extschema@'),
                      '' ORDER BY array_position(shape.measures, m.number))
    FROM sketch_internal.measure m WHERE m.rollup_id = r.id AND m.number = ANY (shape.measures));
BEGIN
  shape.measures := sketch_internal.with_sizes(shape.measures, g);
  RETURN format('SELECT bucket%s, overflow%s FROM (%s) whole WHERE true%s',
    sketch_internal.columns_sql(', d%s', shape.dimensions), shown, sketch_internal.current_sql(r, ranges, shape),
    sketch_internal.large_enough_sql(g, '%2$s.hll_estimate(m%1$s)'));
END $$;
COMMENT ON FUNCTION sketch_internal.granted_sql IS 'current_sql without the groups and the values that a grant hides';

CREATE OR REPLACE FUNCTION sketch_internal.read_sql(
  r sketch_internal.rollup, ranges tstzmultirange, shape sketch_internal.shape, wants_sketches boolean
) RETURNS text STABLE LANGUAGE plpgsql AS $$
DECLARE
  confinement jsonb := sketch_internal.authorize(r, wants_sketches);
BEGIN
  -- The views of levels refuse only the buckets and groups that a query goes on to use.
  IF shape.width IS NULL THEN
    PERFORM sketch_internal.require_no_rejects(r, ranges, shape.filters || confinement);
  END IF;
  IF confinement IS NULL THEN
    RETURN sketch_internal.current_sql(r, ranges, shape);
  END IF;
  shape.filters := shape.filters || confinement;
  RETURN sketch_internal.granted_sql(r, ranges, shape, sketch_internal.callers_grant(r), wants_sketches);
END $$;
COMMENT ON FUNCTION sketch_internal.read_sql IS 'current_sql, cut down to what the caller may see';
