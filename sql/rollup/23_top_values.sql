-- The most frequent values and keywords of a rollup.

CREATE OR REPLACE FUNCTION sketch_store.topk_add_each_step(internal, text[], integer) RETURNS internal
  IMMUTABLE PARALLEL SAFE LANGUAGE c AS 'MODULE_PATHNAME', 'pg_sketch_topk_add_each_step';
COMMENT ON FUNCTION sketch_store.topk_add_each_step IS 'internal: supports topk_add_each_agg';

CREATE OR REPLACE AGGREGATE sketch_store.topk_add_each_agg(words text[], k integer) (
  STYPE = internal, SSPACE = 65536, SFUNC = sketch_store.topk_add_each_step, FINALFUNC = @extschema@.topk_finish,
  COMBINEFUNC = @extschema@.topk_combine, SERIALFUNC = @extschema@.topk_serialize,
  DESERIALFUNC = @extschema@.topk_deserialize, PARALLEL = SAFE);
COMMENT ON AGGREGATE sketch_store.topk_add_each_agg(text[], integer) IS 'as topk_add_agg, of every word in each array';

CREATE OR REPLACE FUNCTION sketch_store.topk_add_abridged_step(internal, anycompatible, integer) RETURNS internal
  IMMUTABLE PARALLEL SAFE LANGUAGE c AS 'MODULE_PATHNAME', 'pg_sketch_topk_add_abridged_step';
COMMENT ON FUNCTION sketch_store.topk_add_abridged_step IS 'internal: supports topk_add_abridged_agg';

-- One long value must not stop every refresh and read.
CREATE OR REPLACE AGGREGATE sketch_store.topk_add_abridged_agg(value anycompatible, k integer) (
  STYPE = internal, SSPACE = 65536, SFUNC = sketch_store.topk_add_abridged_step, FINALFUNC = @extschema@.topk_finish,
  COMBINEFUNC = @extschema@.topk_combine, SERIALFUNC = @extschema@.topk_serialize,
  DESERIALFUNC = @extschema@.topk_deserialize, PARALLEL = SAFE);
COMMENT ON AGGREGATE sketch_store.topk_add_abridged_agg(anycompatible, integer) IS
  'as topk_add_agg, but a long value is counted whole and listed by its start, length and hash';

CREATE OR REPLACE FUNCTION sketch_internal.top_items(
  r sketch_internal.rollup, measure integer, ranges tstzmultirange, n integer, grouped integer[], filter jsonb
) RETURNS TABLE (dimensions jsonb, value text, count bigint, lower bigint, upper bigint) STABLE LANGUAGE plpgsql AS $$
BEGIN
  IF NOT (sketch_internal.callers_grant(r)).top_values THEN
    RAISE insufficient_privilege USING MESSAGE = format('permission denied for the top values of rollup "%s"', r.name),
      HINT = 'They are in the clear. The owner can pass top_values => true to sketch.grant_reader.';
  END IF;
  RETURN QUERY SELECT * FROM sketch_internal.query_as(sketch_internal.owner_of(r.source), format(
    'SELECT %s, value, count, lower, upper FROM (%s) merged, %s.topk_items(m%s, %L::integer) WITH ORDINALITY
     ORDER BY %s ordinality',
    sketch_internal.dimensions_json_sql(r, grouped),
    sketch_internal.read_sql(r, ranges,
      (NULL, grouped, ARRAY[measure], ARRAY[sketch_internal.checked_filter(r, filter)]), false),
    '@extschema@', measure, n,
    sketch_internal.columns_sql('d%s, ', grouped)
  ), hides_errors => NOT sketch_internal.may_read_source(r))
  items(dimensions jsonb, value text, count bigint, lower bigint, upper bigint);
END $$;
COMMENT ON FUNCTION sketch_internal.top_items IS
  'the head of a topk measure for each group, merged over a set of times';

CREATE OR REPLACE FUNCTION sketch.top_values(
  rollup text, column_name text, starts timestamptz DEFAULT '-infinity', ends timestamptz DEFAULT 'infinity',
  n integer DEFAULT 10, group_by text[] DEFAULT '{}', filter jsonb DEFAULT NULL
) RETURNS TABLE (dimensions jsonb, value text, count bigint, lower bigint, upper bigint)
  STABLE LANGUAGE sketch_definer AS $$
DECLARE
  r sketch_internal.rollup := sketch_internal.find_rollup(rollup);
BEGIN
  RETURN QUERY SELECT * FROM sketch_internal.top_items(r, sketch_internal.measure_number(r, column_name, 'topk'),
    sketch_internal.asked_range(starts, ends), n, sketch_internal.dimension_numbers(r, group_by), filter);
END $$;
COMMENT ON FUNCTION sketch.top_values IS
  'the n most frequent values of a column from starts up to ends, with bounds on their counts';

CREATE OR REPLACE FUNCTION sketch.top_keywords(
  rollup text, column_name text, starts timestamptz DEFAULT '-infinity', ends timestamptz DEFAULT 'infinity',
  n integer DEFAULT 10, group_by text[] DEFAULT '{}', filter jsonb DEFAULT NULL
) RETURNS TABLE (dimensions jsonb, value text, count bigint, lower bigint, upper bigint)
  STABLE LANGUAGE sketch_definer AS $$
DECLARE
  r sketch_internal.rollup := sketch_internal.find_rollup(rollup);
BEGIN
  RETURN QUERY SELECT * FROM sketch_internal.top_items(r, sketch_internal.measure_number(r, column_name, 'keywords'),
    sketch_internal.asked_range(starts, ends), n, sketch_internal.dimension_numbers(r, group_by), filter);
END $$;
COMMENT ON FUNCTION sketch.top_keywords IS
  'the n keywords that most rows have in a text column from starts up to ends, with bounds';
