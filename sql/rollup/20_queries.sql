-- Builders of the SQL that a rollup's owner runs. Every query here has the columns bucket, the dimensions asked for
-- (d1, ...), overflow, and the measures asked for (m1, ...).

CREATE OR REPLACE FUNCTION sketch_internal.whole_shape(r sketch_internal.rollup, width interval)
  RETURNS sketch_internal.shape STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN (width, sketch_internal.all_dimensions(r), sketch_internal.all_measures(r), '{}'::jsonb[]);
END $$;
COMMENT ON FUNCTION sketch_internal.whole_shape IS 'every column and row of a rollup';

CREATE OR REPLACE FUNCTION sketch_internal.columns_sql(template text, numbers integer[])
  RETURNS text IMMUTABLE LANGUAGE plpgsql AS $$
DECLARE
  number integer;
  list text := '';
BEGIN
  FOREACH number IN ARRAY numbers LOOP
    list := list || format(template, number, '@extschema@');
  END LOOP;
  RETURN list;
END $$;
COMMENT ON FUNCTION sketch_internal.columns_sql IS
  'a template, such as ", d%s", filled in with each number; %2$s is the extension''s schema';

CREATE OR REPLACE FUNCTION sketch_internal.measures_sql(r sketch_internal.rollup, measures integer[], step text)
  RETURNS text STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN (SELECT string_agg(format(', %s AS m%s', format(
            CASE WHEN step = 'merge' THEN k.merge_sql WHEN step = 'number' THEN k.number_sql
                 WHEN k.kind = 'distinct' THEN sketch_internal.keyed_template(r, k.build_sql) ELSE k.build_sql END,
            'm' || m.number, m.parameter, '@extschema@'), m.number), '' ORDER BY array_position(measures, m.number))
          FROM sketch_internal.measure m JOIN sketch_internal.measure_kind k USING (kind)
          WHERE m.rollup_id = r.id AND m.number = ANY (measures));
END $$;
COMMENT ON FUNCTION sketch_internal.measures_sql IS
  'a select list, after a comma, that builds or merges measures or shows them as numbers';

CREATE OR REPLACE FUNCTION sketch_internal.max_ranges() RETURNS integer IMMUTABLE LANGUAGE sql RETURN 64;
COMMENT ON FUNCTION sketch_internal.max_ranges IS 'how many separate ranges one query looks up in an index';

CREATE OR REPLACE FUNCTION sketch_internal.ranges_sql(
  column_name text, ranges tstzmultirange, wall_clock_zone text DEFAULT NULL
) RETURNS text STABLE LANGUAGE plpgsql AS $$
DECLARE
  parts tstzrange[] := ARRAY(SELECT unnest(ranges));
  is_exact boolean := wall_clock_zone IS NULL AND cardinality(parts) <= sketch_internal.max_ranges();
  -- Beyond these, a time moved by a few days may be out of range.
  first constant timestamptz := '4713-01-01 00:00+00 BC';
  last constant timestamptz := '294276-01-01 00:00+00';
  part tstzrange;
  arms text[];
BEGIN
  IF cardinality(parts) > sketch_internal.max_ranges() THEN
    parts := ARRAY(SELECT unnest(multirange(range_merge(ranges)) - range_agg(gap)) FROM (
      SELECT gap FROM unnest(multirange(range_merge(ranges)) - ranges) gap
      ORDER BY extract(epoch FROM upper(gap)) - extract(epoch FROM lower(gap)) DESC
      LIMIT sketch_internal.max_ranges() - 1) widest);
  END IF;
  FOREACH part IN ARRAY parts LOOP
    IF wall_clock_zone IS NULL THEN
      arms := arms || format('%1$s >= %2$L::timestamptz AND %1$s < %3$L::timestamptz',
                             column_name, lower(part), upper(part));
    ELSE
      -- Clocks jump, so the bounds allow for the offsets of the days before and after.
      arms := arms || (
        SELECT format('t >= %L::timestamp AND t < %L::timestamp',
                      CASE WHEN lower(part) < first THEN '-infinity'
                        ELSE min(sketch_internal.wall_clock(starts + shift, wall_clock_zone) - shift) END,
                      CASE WHEN upper(part) > last THEN 'infinity'
                        ELSE max(sketch_internal.wall_clock(ends + shift, wall_clock_zone) - shift) END)
        FROM unnest('{-24 hours, 0, 24 hours}'::interval[]) shift,
             LATERAL (SELECT greatest(first, least(last, lower(part))),
                             greatest(first, least(last, upper(part)))) bounds(starts, ends));
    END IF;
  END LOOP;
  RETURN format('(%s)', coalesce(array_to_string(arms, ' OR '), 'false'))
    || CASE WHEN is_exact THEN '' ELSE format(' AND %s <@ %L::tstzmultirange', column_name, ranges) END;
END $$;
COMMENT ON FUNCTION sketch_internal.ranges_sql IS
  'a condition that a time is in a set, in a form that indexes and partitions can use';

CREATE OR REPLACE FUNCTION sketch_internal.equality_sql(type oid) RETURNS text STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN coalesce((
    SELECT format('OPERATOR(%s.%s)', o.oprnamespace::regnamespace, o.oprname)
    FROM pg_opclass c JOIN pg_amop m ON m.amopfamily = c.opcfamily JOIN pg_operator o ON o.oid = m.amopopr
    WHERE c.opcmethod = (SELECT oid FROM pg_am WHERE amname = 'btree') AND c.opcdefault AND c.opcintype = type
      AND m.amoplefttype = type AND m.amoprighttype = type AND m.amopstrategy = 3), '=');
END $$;
COMMENT ON FUNCTION sketch_internal.equality_sql IS 'a type''s own =; that of pg_catalog would compare citext as text';

CREATE OR REPLACE FUNCTION sketch_internal.filters_sql(r sketch_internal.rollup, filters jsonb[])
  RETURNS text STABLE LANGUAGE plpgsql AS $$
DECLARE
  filter jsonb;
  name text;
  wanted jsonb;
  stored_as text;
  type oid;
  type_name text;
  equals text;
  conditions text := '';
BEGIN
  FOREACH filter IN ARRAY array_remove(filters, NULL) LOOP
    FOR name, wanted IN SELECT * FROM jsonb_each(filter) LOOP
      stored_as := 'd' || sketch_internal.dimension_number(r, name);
      type := sketch_internal.dimension_type(r, name);
      type_name := format_type(type, -1);
      equals := sketch_internal.equality_sql(type);
      conditions := conditions || format(' AND (%s)', coalesce((
        SELECT string_agg(CASE WHEN choice IS NULL THEN format('%s IS NOT DISTINCT FROM NULL', stored_as)
                               ELSE format('%s %s %L::%s', stored_as, equals, choice, type_name) END, ' OR ')
        FROM jsonb_array_elements_text(sketch_internal.choices(wanted)) choice
      ), 'false'));
    END LOOP;
  END LOOP;
  RETURN conditions;
END $$;
COMMENT ON FUNCTION sketch_internal.filters_sql IS
  'conditions, each after an AND, that dimensions have the values in some checked filters';

CREATE OR REPLACE FUNCTION sketch_internal.bucket_sql(r sketch_internal.rollup, column_name text, width interval)
  RETURNS text STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN CASE WHEN width IS NULL THEN 'NULL::timestamptz'
              ELSE format('sketch.bucket_start(%s, %L, %L)', column_name, width, r.time_zone) END;
END $$;
COMMENT ON FUNCTION sketch_internal.bucket_sql IS 'an expression for the bucket that holds a time';

CREATE OR REPLACE FUNCTION sketch_internal.group_by_sql(shape sketch_internal.shape, extra text DEFAULT NULL)
  RETURNS text IMMUTABLE LANGUAGE plpgsql AS $$
DECLARE
  keys text := concat(CASE WHEN shape.width IS NOT NULL THEN ', 1' END,
                      sketch_internal.columns_sql(', d%s', shape.dimensions), extra);
BEGIN
  RETURN CASE keys WHEN '' THEN 'HAVING count(*) > 0' ELSE 'GROUP BY' || substr(keys, 2) END;
END $$;
COMMENT ON FUNCTION sketch_internal.group_by_sql IS 'the GROUP BY of a shape; no rows give no group';

CREATE OR REPLACE FUNCTION sketch_internal.times_sql(r sketch_internal.rollup, time_column name)
  RETURNS text STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN format('%1$I AS t, %2$s AS at, pg_catalog.isfinite(%1$I)', time_column, format(
    CASE r.time_type WHEN 'timestamptz'::regtype THEN '%I::pg_catalog.timestamptz'
                     ELSE 'sketch_store.instant(%I, %L)' END,
    time_column, r.time_zone));
END $$;
COMMENT ON FUNCTION sketch_internal.times_sql IS
  'a select list of a row''s time as stored (t), as a moment (at), and whether it has a bucket';

CREATE OR REPLACE FUNCTION sketch_internal.times_in_sql(r sketch_internal.rollup, ranges tstzmultirange)
  RETURNS text STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN sketch_internal.ranges_sql('at', ranges, CASE WHEN r.time_type <> 'timestamptz'::regtype THEN r.time_zone END);
END $$;
COMMENT ON FUNCTION sketch_internal.times_in_sql IS 'a condition on those columns, that the time is in a set';

CREATE OR REPLACE FUNCTION sketch_store.evaluate(
  shape anyelement, given "any", counted_or_not boolean DEFAULT false,
  OUT inputs anyelement, OUT error text, OUT unknown integer[]
) STABLE LANGUAGE c AS 'MODULE_PATHNAME', 'pg_sketch_evaluate';
COMMENT ON FUNCTION sketch_store.evaluate IS
  'what the view late_rows gives for a row; if that raises, the error, and the places of the inputs that raised';

CREATE OR REPLACE FUNCTION sketch_internal.timed_sql(r sketch_internal.rollup, relation text, ranges tstzmultirange)
  RETURNS text STABLE LANGUAGE plpgsql AS $$
DECLARE
  columns text := (SELECT string_agg('c' || attnum, ', ' ORDER BY attnum) FROM pg_attribute
                   WHERE attrelid = sketch_internal.store(r, 'late')::regclass AND attnum > 0);
BEGIN
  RETURN format('(SELECT %s AS counted, ROW(%s)::%s AS source_row, * FROM %s given(%2$s)) timed WHERE counted AND %5$s',
    sketch_internal.times_sql(r, 'c1'), columns, sketch_internal.store(r, 'late'), relation,
    sketch_internal.times_in_sql(r, ranges));
END $$;
COMMENT ON FUNCTION sketch_internal.timed_sql IS
  'what follows FROM to read, in a set of times, a relation that starts with the columns of the late log';

CREATE OR REPLACE FUNCTION sketch_internal.evaluated_sql(r sketch_internal.rollup, timed text) RETURNS text
  STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN format('(SELECT ((e).inputs).*, (e).error, (e).unknown, source_row FROM ('
                'SELECT sketch_store.evaluate(NULL::%s, source_row) AS e, source_row FROM %s OFFSET 0) each) evaluated',
                sketch_internal.store(r, 'late_rows'), timed);
END $$;
COMMENT ON FUNCTION sketch_internal.evaluated_sql IS 'the inputs of those rows, worked out one row at a time';

CREATE OR REPLACE FUNCTION sketch_internal.has_formulas(r sketch_internal.rollup) RETURNS boolean
  STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN r.predicate IS NOT NULL
    OR EXISTS (SELECT FROM sketch_internal.dimension WHERE rollup_id = r.id AND expression IS NOT NULL
               UNION ALL SELECT FROM sketch_internal.measure
               WHERE rollup_id = r.id AND coalesce(expression, parsed_by) IS NOT NULL);
END $$;
COMMENT ON FUNCTION sketch_internal.has_formulas IS 'whether working out the inputs of a row can raise';

CREATE OR REPLACE FUNCTION sketch_internal.instant(at timestamptz) RETURNS tstzrange IMMUTABLE LANGUAGE sql
  RETURN tstzrange(at, CASE WHEN at < '294276-12-31 23:59:59.999999+00' THEN sketch_internal.minus(at, '-1 microsecond')
                       ELSE 'infinity' END);
COMMENT ON FUNCTION sketch_internal.instant IS 'the range that holds one moment';

CREATE OR REPLACE FUNCTION sketch_internal.rejected_times(
  r sketch_internal.rollup, ranges tstzmultirange, are_dismissed boolean DEFAULT NULL
) RETURNS tstzmultirange STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN (SELECT coalesce(range_agg(sketch_internal.instant(at)), '{}') FROM sketch_internal.reject
          WHERE rollup_id = r.id AND at >= lower(ranges) AND at < upper(ranges) AND at <@ ranges
            AND (is_dismissed = are_dismissed) IS NOT FALSE);
END $$;
COMMENT ON FUNCTION sketch_internal.rejected_times IS 'the moments, in a set, at which a refresh has left out a row';

CREATE OR REPLACE FUNCTION sketch_internal.sound_rows_sql(r sketch_internal.rollup, ranges tstzmultirange, part text)
  RETURNS text STABLE LANGUAGE plpgsql AS $$
DECLARE
  doubted tstzmultirange;
BEGIN
  IF part <> 'times' AND sketch_internal.has_formulas(r) THEN
    doubted := CASE WHEN sketch_internal.is_careful() THEN ranges ELSE sketch_internal.rejected_times(r, ranges) END;
  END IF;
  IF isempty(doubted) IS NOT FALSE THEN
    RETURN sketch_internal.store(r, part);
  END IF;
  RETURN format('(SELECT %s FROM %s WHERE error IS NULL%s) sound',
    (SELECT string_agg(attname, ', ' ORDER BY attnum) FROM pg_attribute
     WHERE attrelid = sketch_internal.store(r, part)::regclass),
    sketch_internal.evaluated_sql(r, sketch_internal.timed_sql(
      r, sketch_internal.store(r, CASE part WHEN 'rows' THEN 'columns' ELSE 'late' END), doubted)),
    CASE WHEN doubted <> ranges THEN
      format(' UNION ALL SELECT * FROM %s WHERE NOT at <@ %L::tstzmultirange', sketch_internal.store(r, part), doubted)
    END);
END $$;
COMMENT ON FUNCTION sketch_internal.sound_rows_sql IS
  'a view of inputs, or where a row may raise, a query like it that leaves such rows out';

CREATE OR REPLACE FUNCTION sketch_internal.rows_sql(
  r sketch_internal.rollup, ranges tstzmultirange, filters jsonb[] DEFAULT '{}', part text DEFAULT 'rows'
) RETURNS text STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN format('%s WHERE counted AND %s%s', sketch_internal.sound_rows_sql(r, ranges, part),
    sketch_internal.times_in_sql(r, ranges), sketch_internal.filters_sql(r, filters));
END $$;
COMMENT ON FUNCTION sketch_internal.rows_sql IS
  'what follows FROM to read the counted rows of a set of times: from the source, or with late_rows from the late log';

CREATE OR REPLACE FUNCTION sketch_internal.aggregate_sql(
  r sketch_internal.rollup, shape sketch_internal.shape, rows_sql text, measures_sql text DEFAULT NULL
) RETURNS text STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN format('SELECT %s AS bucket%s, NULL::integer AS overflow%s FROM %s %s',
    sketch_internal.bucket_sql(r, 'at', shape.width), sketch_internal.columns_sql(', d%s', shape.dimensions),
    coalesce(measures_sql, sketch_internal.measures_sql(r, shape.measures, 'build')), rows_sql,
    sketch_internal.group_by_sql(shape));
END $$;
COMMENT ON FUNCTION sketch_internal.aggregate_sql IS 'a query that aggregates the inputs of some rows';

CREATE OR REPLACE FUNCTION sketch_internal.source_sql(
  r sketch_internal.rollup, ranges tstzmultirange, shape sketch_internal.shape, part text DEFAULT 'rows'
) RETURNS text STABLE LANGUAGE plpgsql AS $$
DECLARE
  query text := sketch_internal.aggregate_sql(r, shape, sketch_internal.rows_sql(r, ranges, shape.filters, part));
BEGIN
  -- A refresh will leave out a row on which any expression raises, so it must raise here too.
  RETURN concat(query, (
    SELECT CASE WHEN query LIKE '%HAVING count(*) > 0' THEN ' AND ' ELSE ' HAVING ' END
           || string_agg(format('count(%s) >= 0', name), ' AND ')
    FROM (SELECT 'd' || number FROM sketch_internal.dimension
          WHERE rollup_id = r.id AND expression IS NOT NULL AND number <> ALL (shape.dimensions)
          UNION ALL SELECT 'm' || number FROM sketch_internal.measure
          WHERE rollup_id = r.id AND expression IS NOT NULL AND number <> ALL (shape.measures)) unasked(name)));
END $$;
COMMENT ON FUNCTION sketch_internal.source_sql IS 'a query that aggregates the raw rows of a set of times';

CREATE OR REPLACE FUNCTION sketch_internal.stored_sql(
  r sketch_internal.rollup, level integer, ranges tstzmultirange, shape sketch_internal.shape
) RETURNS text STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN format('SELECT %s AS bucket%s, overflow%s FROM %s WHERE %s%s AND (wide OR NOT wide)',
    sketch_internal.bucket_sql(r, 'bucket', shape.width), sketch_internal.columns_sql(', d%s', shape.dimensions),
    sketch_internal.columns_sql(', m%s', shape.measures), sketch_internal.level_table(r, level),
    sketch_internal.ranges_sql('bucket', ranges), sketch_internal.filters_sql(r, shape.filters));
END $$;
COMMENT ON FUNCTION sketch_internal.stored_sql IS
  'a query, ending in its WHERE clause, for the stored rows of a level, unmerged; '
  'naming wide lets it use the partial indexes';

CREATE OR REPLACE FUNCTION sketch_internal.merge_sql(
  r sketch_internal.rollup, parts text[], shape sketch_internal.shape
) RETURNS text STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN format('SELECT %s AS bucket%s, max(overflow) AS overflow%s FROM (%s) parts %s',
    CASE WHEN shape.width IS NULL THEN 'NULL::timestamptz' ELSE 'bucket' END,
    sketch_internal.columns_sql(', d%s', shape.dimensions), sketch_internal.measures_sql(r, shape.measures, 'merge'),
    CASE WHEN cardinality(parts) > 0 THEN array_to_string(parts, ' UNION ALL ')
         ELSE sketch_internal.stored_sql(r, 1, '{}', shape) END,
    sketch_internal.group_by_sql(shape));
END $$;
COMMENT ON FUNCTION sketch_internal.merge_sql IS 'a query that merges other queries into a row for each group';

CREATE OR REPLACE FUNCTION sketch_internal.dimensions_json_sql(r sketch_internal.rollup, dimensions integer[])
  RETURNS text STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN (SELECT format('jsonb_build_object(%s)', string_agg(format('%L, d%s', name, number), ', '))
          FROM sketch_internal.dimension WHERE rollup_id = r.id AND number = ANY (dimensions));
END $$;
COMMENT ON FUNCTION sketch_internal.dimensions_json_sql IS
  'an expression for some dimensions as a JSON object, usable as a filter';
