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

CREATE OR REPLACE FUNCTION sketch_store.topk_agree(a @extschema@.topk, b @extschema@.topk) RETURNS boolean
  IMMUTABLE STRICT PARALLEL SAFE LANGUAGE c AS 'MODULE_PATHNAME', 'pg_sketch_topk_agree';
COMMENT ON FUNCTION sketch_store.topk_agree IS 'whether the totals and bounds of two summaries fit the same values';

CREATE OR REPLACE FUNCTION sketch.top_values(
  rollup text, column_name text, starts timestamptz DEFAULT '-infinity', ends timestamptz DEFAULT 'infinity',
  n integer DEFAULT 10, group_by text[] DEFAULT '{}', filter jsonb DEFAULT NULL
) RETURNS TABLE (dimensions jsonb, value text, count bigint, lower bigint, upper bigint)
  STABLE COST 100 LANGUAGE c AS 'MODULE_PATHNAME', 'pg_sketch_top_values';
COMMENT ON FUNCTION sketch.top_values IS
  'the n most frequent values of a column from starts up to ends, with bounds on their counts';

CREATE OR REPLACE FUNCTION sketch.top_keywords(
  rollup text, column_name text, starts timestamptz DEFAULT '-infinity', ends timestamptz DEFAULT 'infinity',
  n integer DEFAULT 10, group_by text[] DEFAULT '{}', filter jsonb DEFAULT NULL
) RETURNS TABLE (dimensions jsonb, value text, count bigint, lower bigint, upper bigint)
  STABLE COST 100 LANGUAGE c AS 'MODULE_PATHNAME', 'pg_sketch_top_keywords';
COMMENT ON FUNCTION sketch.top_keywords IS
  'the n keywords that most rows have in a text column from starts up to ends, with bounds';
