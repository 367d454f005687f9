-- Builders of the SQL that a rollup's owner runs for a refresh or a check. Most are those that reads use.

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
  RETURNS text STABLE STRICT LANGUAGE c AS 'MODULE_PATHNAME', 'pg_sketch_measures_sql';
COMMENT ON FUNCTION sketch_internal.measures_sql IS 'a select list, after a comma, that builds or merges measures';

CREATE OR REPLACE FUNCTION sketch_internal.max_ranges() RETURNS integer IMMUTABLE LANGUAGE sql RETURN 64;
COMMENT ON FUNCTION sketch_internal.max_ranges IS 'how many separate ranges one query looks up in an index';

CREATE OR REPLACE FUNCTION sketch_internal.ranges_sql(column_name text, ranges tstzmultirange) RETURNS text
  IMMUTABLE LANGUAGE c AS 'MODULE_PATHNAME', 'pg_sketch_ranges_sql';
COMMENT ON FUNCTION sketch_internal.ranges_sql IS
  'a condition that a time is in a set, in a form that indexes and partitions can use';

CREATE OR REPLACE FUNCTION sketch_internal.filters_sql(
  r sketch_internal.rollup, filters jsonb[], on_bad_rows boolean DEFAULT false
) RETURNS text
  STABLE STRICT LANGUAGE c AS 'MODULE_PATHNAME', 'pg_sketch_filters_sql';
COMMENT ON FUNCTION sketch_internal.filters_sql IS
  'conditions, each after an AND, that rows pass some checked filters, or that bad rows may';

CREATE OR REPLACE FUNCTION sketch_internal.bucket_sql(r sketch_internal.rollup, column_name text, width interval)
  RETURNS text STABLE STRICT LANGUAGE c AS 'MODULE_PATHNAME', 'pg_sketch_bucket_sql';
COMMENT ON FUNCTION sketch_internal.bucket_sql IS 'an expression for the bucket that holds a time';

CREATE OR REPLACE FUNCTION sketch_internal.times_sql(r sketch_internal.rollup, quoted_column text) RETURNS text
  STABLE STRICT LANGUAGE c AS 'MODULE_PATHNAME', 'pg_sketch_times_sql';
COMMENT ON FUNCTION sketch_internal.times_sql IS
  'a select list of a row''s time as stored (t), as a moment (at), and whether it has a bucket';

CREATE OR REPLACE FUNCTION sketch_internal.times_in_sql(r sketch_internal.rollup, ranges tstzmultirange) RETURNS text
  STABLE STRICT LANGUAGE c AS 'MODULE_PATHNAME', 'pg_sketch_times_in_sql';
COMMENT ON FUNCTION sketch_internal.times_in_sql IS 'a condition on those columns, that the time is in a set';

CREATE OR REPLACE FUNCTION sketch_store.evaluate(
  shape anyelement, given "any", counted_or_not boolean DEFAULT false,
  OUT inputs anyelement, OUT error text, OUT unknown integer[]
) STABLE LANGUAGE c AS 'MODULE_PATHNAME', 'pg_sketch_evaluate';
COMMENT ON FUNCTION sketch_store.evaluate IS
  'what the view late_rows gives for a row; if that raises, the error, and the places of the inputs that raised';

CREATE OR REPLACE FUNCTION sketch_internal.timed_sql(r sketch_internal.rollup, relation text, ranges tstzmultirange)
  RETURNS text STABLE STRICT LANGUAGE c AS 'MODULE_PATHNAME', 'pg_sketch_timed_sql';
COMMENT ON FUNCTION sketch_internal.timed_sql IS
  'what follows FROM to read, in a set of times, a relation that starts with the columns of the late log';

CREATE OR REPLACE FUNCTION sketch_internal.evaluated_sql(r sketch_internal.rollup, timed text) RETURNS text
  STABLE STRICT LANGUAGE c AS 'MODULE_PATHNAME', 'pg_sketch_evaluated_sql';
COMMENT ON FUNCTION sketch_internal.evaluated_sql IS 'the inputs of those rows, worked out one row at a time';

CREATE OR REPLACE FUNCTION sketch_internal.has_formulas(r sketch_internal.rollup) RETURNS boolean
  STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN r.predicate IS NOT NULL
    OR EXISTS (SELECT FROM sketch_internal.dimension WHERE rollup_id = r.id AND expression IS NOT NULL
               UNION ALL SELECT FROM sketch_internal.measure
               WHERE rollup_id = r.id AND coalesce(expression, parsed_by) IS NOT NULL
               UNION ALL SELECT FROM sketch_internal.reject WHERE rollup_id = r.id);
END $$;
COMMENT ON FUNCTION sketch_internal.has_formulas IS 'whether working out the inputs of a row can raise, or has';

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

CREATE OR REPLACE FUNCTION sketch_internal.rows_sql(
  r sketch_internal.rollup, ranges tstzmultirange, filters jsonb[] DEFAULT '{}', part text DEFAULT 'rows'
) RETURNS text
  STABLE LANGUAGE c AS 'MODULE_PATHNAME', 'pg_sketch_rows_sql';
COMMENT ON FUNCTION sketch_internal.rows_sql IS
  'what follows FROM to read the counted rows of a set of times: from the source, or with late_rows from the late log';

CREATE OR REPLACE FUNCTION sketch_internal.cover(
  r sketch_internal.rollup, ranges tstzmultirange, levels integer[], noted tstzmultirange DEFAULT '{}',
  must_succeed boolean DEFAULT false
) RETURNS tstzmultirange[]
  STABLE STRICT LANGUAGE c AS 'MODULE_PATHNAME', 'pg_sketch_cover';
COMMENT ON FUNCTION sketch_internal.cover IS
  'splits a set of times among levels, coarsest first: element n is level n''s share, 0 the source''s; '
  'NULL or an error if it cannot be done';

CREATE OR REPLACE FUNCTION sketch_internal.cover_sql(
  r sketch_internal.rollup, width interval, shares tstzmultirange[], filters jsonb[] DEFAULT '{}'
) RETURNS text
  STABLE STRICT LANGUAGE c AS 'MODULE_PATHNAME', 'pg_sketch_cover_sql';
COMMENT ON FUNCTION sketch_internal.cover_sql IS
  'a query that merges a cover, whose first element is the source''s, into a row for each bucket and group';

CREATE OR REPLACE FUNCTION sketch_internal.stored_sql(r sketch_internal.rollup, level integer, ranges tstzmultirange)
  RETURNS text STABLE LANGUAGE sql
  RETURN sketch_internal.cover_sql(r, (sketch_internal.level_of(r, level)).width,
                                   array_fill(tstzmultirange(), ARRAY[level]) || ranges);
COMMENT ON FUNCTION sketch_internal.stored_sql IS 'a query that merges the rows of a level that are for one group';

CREATE OR REPLACE FUNCTION sketch_internal.dimensions_json_sql(r sketch_internal.rollup, dimensions integer[])
  RETURNS text STABLE STRICT LANGUAGE c AS 'MODULE_PATHNAME', 'pg_sketch_dimensions_json_sql';
COMMENT ON FUNCTION sketch_internal.dimensions_json_sql IS
  'an expression for some dimensions as a JSON object, usable as a filter';
