-- Each kind of measure: which columns it takes, and its row of measure_kind, which says what the columns mean.

CREATE OR REPLACE FUNCTION sketch_internal.declare_kind(VARIADIC declarations text[]) RETURNS void
  LANGUAGE plpgsql AS $$
BEGIN
  -- In one statement, since measures refer to the row.
  WITH earlier AS (
    DELETE FROM sketch_internal.measure_kind WHERE kind = jsonb_object(declarations) ->> 'kind' RETURNING 1)
  INSERT INTO sketch_internal.measure_kind
  SELECT * FROM jsonb_populate_record(NULL::sketch_internal.measure_kind, jsonb_object(declarations))
  WHERE (SELECT count(*) FROM earlier) >= 0;
END $$;
COMMENT ON FUNCTION sketch_internal.declare_kind IS 'enters or replaces a kind, from pairs of a column and its value';

-- Row counts and sums. Exact sums do not depend on the order of the rows.

CREATE OR REPLACE FUNCTION sketch_internal.summed_input(r sketch_internal.rollup, i sketch_internal.input)
  RETURNS text STABLE LANGUAGE plpgsql AS $$
BEGIN
  IF i.type <> ALL ('{int2,int4,int8,numeric,float4,float8,money}'::regtype[]) THEN
    RAISE datatype_mismatch USING MESSAGE = format('cannot sum column "%s" of type %s', i.name, i.type::regtype),
      HINT = 'Turn it into a number in expressions.';
  END IF;
  RETURN sketch_internal.summand_sql(i.formula, i.type);
END $$;
COMMENT ON FUNCTION sketch_internal.summed_input IS 'an expression for a number to add up, or an error';

SELECT sketch_internal.declare_kind(
  'kind', kind, 'input_function', input, 'is_sketch', 'false', 'is_keyed', 'false', 'counts_distinct', 'false',
  'stored_type', type, 'build_sql', build, 'merge_sql', 'sum(%1$s)::' || type, 'merged_by', 'sum', 'adds_up', 'true',
  'number_prefix', '', 'number_type', type, 'number_sql', '%1$s', 'number_shows_values', 'false',
  'number_comment', comment, 'sketch_prefix', '', 'sketch_shows_values', 'false', 'sketch_comment', comment,
  'agree_sql', '%1$s IS NOT DISTINCT FROM %2$s',
  'judge_sql', exact || $sql$, s%1$s, NULL::float8, NULL::integer, false,
    CASE WHEN s%1$s IS DISTINCT FROM m%1$s THEN 'different total' END $sql$,
  'names_subject', 'false')
FROM (VALUES
  ('count', NULL, 'bigint', 'count(*)', 'coalesce(m%1$s, 0)', 'the number of source rows; add it up with sum'),
  ('sum', 'summed_input', 'numeric', 'sum(%1$s)::numeric', 'm%1$s', 'the exact sum of %s; add it up with sum')
) kinds(kind, input, type, build, exact, comment);

-- Minimum and maximum. The built-in aggregates would turn a varchar into text, and compare a citext as one.

CREATE OR REPLACE FUNCTION sketch_store.min_step(anyelement, anyelement) RETURNS anyelement
  IMMUTABLE STRICT PARALLEL SAFE LANGUAGE c AS 'MODULE_PATHNAME', 'pg_sketch_min_step';
COMMENT ON FUNCTION sketch_store.min_step IS 'internal: supports min_of';

CREATE OR REPLACE AGGREGATE sketch_store.min_of(anyelement) (
  STYPE = anyelement, SFUNC = sketch_store.min_step, COMBINEFUNC = sketch_store.min_step, PARALLEL = SAFE);
COMMENT ON AGGREGATE sketch_store.min_of(anyelement) IS 'the first value as ORDER BY has them, in its own type';

CREATE OR REPLACE FUNCTION sketch_store.max_step(anyelement, anyelement) RETURNS anyelement
  IMMUTABLE STRICT PARALLEL SAFE LANGUAGE c AS 'MODULE_PATHNAME', 'pg_sketch_max_step';
COMMENT ON FUNCTION sketch_store.max_step IS 'internal: supports max_of';

CREATE OR REPLACE AGGREGATE sketch_store.max_of(anyelement) (
  STYPE = anyelement, SFUNC = sketch_store.max_step, COMBINEFUNC = sketch_store.max_step, PARALLEL = SAFE);
COMMENT ON AGGREGATE sketch_store.max_of(anyelement) IS 'the last value as ORDER BY has them, in its own type';

CREATE OR REPLACE FUNCTION sketch_internal.ordered_input(r sketch_internal.rollup, i sketch_internal.input)
  RETURNS text LANGUAGE plpgsql AS $$
BEGIN
  -- An array has min and max even if its elements have no order.
  PERFORM sketch_internal.execute_users_sql(r, format(
    'SELECT min(v), max(v) FROM (SELECT NULL::%s ORDER BY 1) one(v)',
    (SELECT format('%s.%I', typnamespace::regnamespace, typname) FROM pg_type WHERE oid = i.type)));
  RETURN format('(%s)::%s', i.formula, format_type(i.type, -1));
EXCEPTION WHEN undefined_function OR ambiguous_function THEN
  RAISE datatype_mismatch USING
    MESSAGE = format('cannot take the minimum or maximum of column "%s" of type %s', i.name, i.type::regtype),
    HINT = 'Cast it in expressions to a type that has min and max.';
END $$;
COMMENT ON FUNCTION sketch_internal.ordered_input IS 'an expression for a value that has min and max, or an error';

SELECT sketch_internal.declare_kind(
  'kind', kind, 'input_function', 'ordered_input', 'is_sketch', 'false', 'is_keyed', 'false',
  'counts_distinct', 'false', 'stored_type', 'anyelement', 'build_sql', aggregate, 'merge_sql', aggregate,
  'merged_by', kind, 'adds_up', 'false',
  'number_prefix', kind || '_', 'number_type', 'anyelement', 'number_sql', '%1$s', 'number_shows_values', 'true',
  'number_comment', comment, 'sketch_prefix', kind || '_', 'sketch_shows_values', 'true', 'sketch_comment', comment,
  -- This finds the type's own =, in whichever schema.
  'agree_sql', 'record_eq(ROW(%1$s), ROW(%2$s))',
  'judge_sql', $sql$ NULL::numeric, NULL::numeric, NULL::float8, NULL::integer, false,
    CASE WHEN NOT record_eq(ROW(s%1$s), ROW(m%1$s)) THEN 'different value' END $sql$,
  'names_subject', 'true')
FROM unnest('{min,max}'::text[]) kind, format('sketch_store.%s_of(%%1$s)', kind) aggregate,
  format('the %1$simum of %%s; merge it with %1$s; NULL under a grant without top_values', kind) comment;

-- Distinct counts.

CREATE OR REPLACE FUNCTION sketch_internal.hashed_input(r sketch_internal.rollup, i sketch_internal.input)
  RETURNS text STABLE LANGUAGE plpgsql AS $$
BEGIN
  IF sketch_internal.holds_enum(i.type, i.collated_by) THEN
    RAISE feature_not_supported USING
      MESSAGE = format('cannot count column "%s" of type %s in a rollup', i.name, i.type::regtype),
      DETAIL = 'Renaming an enum label would change its hash.',
      HINT = 'Make it a dimension, or count a text column.';
  END IF;
  RETURN format('(%s)::%s', i.formula, format_type(i.type, -1));
END $$;
COMMENT ON FUNCTION sketch_internal.hashed_input IS 'an expression for a value whose hash never changes, or an error';

SELECT sketch_internal.declare_kind(
  'kind', 'distinct', 'input_function', 'hashed_input', 'is_sketch', 'true', 'is_keyed', 'true',
  'counts_distinct', 'true', 'stored_type', '@extschema@.hll',
  'build_sql', 'sketch_store.hll_add_agg(%1$s, %2$L::integer)', 'merge_sql', '%3$s.hll_merge_agg(%1$s)',
  'lower_sql', '%3$s.hll_fold(%1$s, %2$L::integer)', 'adds_up', 'false',
  'number_prefix', 'distinct_', 'number_type', 'bigint', 'number_sql', '%3$s.hll_estimate(%1$s)',
  'number_shows_values', 'false', 'number_comment', 'about how many distinct %s this one row has; never add it up',
  'sketch_prefix', '', 'sketch_shows_values', 'false',
  'sketch_comment', 'a sketch of %s; count distinct with hll_estimate_agg(%1$I)',
  'agree_sql', 'sketch_store.hll_agree(%1$s, %2$s)',
  'judge_sql', $sql$ coalesce(x%1$s, 0), %3$s.hll_estimate(s%1$s), (%3$s.hll_compare(s%1$s, x%1$s)).z_score,
    octet_length(s%1$s::bytea),
    -- Small sketches can be off by a handful of values more often than their bounds say.
    abs(%3$s.hll_estimate(s%1$s) - x%1$s) > 8
      AND NOT (%3$s.hll_compare(s%1$s, x%1$s, 1 - 1e-15::float8)).within_bounds,
    CASE WHEN sketch_store.hll_agree(s%1$s, m%1$s) THEN NULL
         WHEN (%3$s.sketch_info(s%1$s)).hash <> (%3$s.sketch_info(m%1$s)).hash THEN 'different key'
         ELSE 'different sketch' END $sql$,
  -- A sketch that changes when a value is added did not hold it.
  'names_subject', 'true', 'may_hold_sql', 'sketch_store.hll_agree(sketch_store.hll_add(%1$s, %2$s), %1$s)');

-- Top values and keywords.

CREATE OR REPLACE FUNCTION sketch_internal.keywords_input(r sketch_internal.rollup, i sketch_internal.input)
  RETURNS text STABLE LANGUAGE plpgsql AS $$
DECLARE
  config regconfig := i.parsed_by;
BEGIN
  IF config IS NULL THEN
    RAISE null_value_not_allowed USING MESSAGE = format('keyword column "%s" needs a text_search_config', i.name),
      HINT = 'Name one from pg_ts_config, such as ''english'' or ''simple''.';
  ELSIF (SELECT typcategory FROM pg_type WHERE oid = i.type) <> 'S' THEN
    RAISE datatype_mismatch USING
      MESSAGE = format('cannot take keywords from column "%s" of type %s', i.name, i.type::regtype),
      HINT = 'Turn it into text in expressions.';
  END IF;
  -- A tsvector holds 1 MB at most, and one long row must not stop every refresh.
  RETURN format('pg_catalog.tsvector_to_array(pg_catalog.to_tsvector(%L::pg_catalog.regconfig, '
                'pg_catalog.left((%s)::pg_catalog.text, 50000)))', config::oid, i.formula);
END $$;
COMMENT ON FUNCTION sketch_internal.keywords_input IS 'an expression for the keywords of a text, each once';

SELECT sketch_internal.declare_kind(
  'kind', kind, 'input_function', input, 'is_sketch', 'true', 'is_keyed', 'false', 'counts_distinct', 'false',
  'stored_type', '@extschema@.topk', 'build_sql', aggregate || '(%1$s, %2$L::integer)',
  'merge_sql', '%3$s.topk_merge_agg(%1$s)', 'adds_up', 'false',
  'number_prefix', number_prefix, 'number_type', 'bigint', 'number_sql', '%3$s.topk_total(%1$s)',
  'number_shows_values', 'false', 'number_comment', 'how many values were counted in %s; add it up with sum',
  'sketch_prefix', sketch_prefix, 'sketch_shows_values', 'true',
  'sketch_comment', 'a summary of the most frequent values in %s; merge it with topk_merge_agg',
  'agree_sql', 'sketch_store.topk_agree(%1$s, %2$s)',
  -- With many more counters, the replay is exact or its bounds are much narrower.
  'replay_sql', aggregate || '(%1$s, least(100000, greatest(10000, 10 * %2$L::integer)))',
  'judge_sql', $sql$ coalesce(%3$s.topk_total(m%1$s), 0), %3$s.topk_total(s%1$s), NULL::float8,
    octet_length(s%1$s::bytea), false,
    CASE WHEN NOT sketch_store.topk_agree(s%1$s, m%1$s) THEN 'counts out of bounds'
         WHEN (%3$s.sketch_info(s%1$s)).parameters ->> 'k' <> %2$L THEN 'different sketch' END $sql$,
  'names_subject', names_subject)
FROM (VALUES
  ('topk', 'hashed_input', 'sketch_store.topk_add_abridged_agg', 'values_in_', 'top_', 'true'),
  ('keywords', 'keywords_input', 'sketch_store.topk_add_each_agg', 'keywords_in_', 'top_keywords_', 'false')
) kinds(kind, input, aggregate, number_prefix, sketch_prefix, names_subject);
