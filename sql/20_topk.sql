CALL sketch.declare_type('topk', storage => 'extended');
COMMENT ON TYPE topk IS 'a mergeable summary of the most frequent values, with bounds on their counts';

CREATE FUNCTION topk_empty(k integer DEFAULT 1000) RETURNS topk
    AS 'MODULE_PATHNAME', 'pg_sketch_topk_empty' LANGUAGE C IMMUTABLE PARALLEL SAFE;
COMMENT ON FUNCTION topk_empty IS 'an empty summary of k counters';

CREATE FUNCTION topk_add(sketch topk, value anycompatible, weight bigint DEFAULT 1) RETURNS topk
    AS 'MODULE_PATHNAME', 'pg_sketch_topk_add' LANGUAGE C IMMUTABLE PARALLEL SAFE COST 100;
COMMENT ON FUNCTION topk_add IS 'the summary with one more value; a NULL value is skipped, and a NULL summary is started';

CREATE FUNCTION topk_items(sketch topk, n integer DEFAULT NULL)
    RETURNS TABLE (value text, count bigint, lower bigint, upper bigint)
    AS 'MODULE_PATHNAME', 'pg_sketch_topk_items' LANGUAGE C IMMUTABLE PARALLEL SAFE COST 100 ROWS 100;
COMMENT ON FUNCTION topk_items IS 'the n most frequent values, highest first; each true count lies from lower to upper';

CREATE FUNCTION topk_frequency(sketch topk, value anycompatible,
        OUT value text, OUT count bigint, OUT lower bigint, OUT upper bigint)
    AS 'MODULE_PATHNAME', 'pg_sketch_topk_frequency' LANGUAGE C IMMUTABLE STRICT PARALLEL SAFE COST 100;
COMMENT ON FUNCTION topk_frequency IS 'the bounds on the count of any value, listed or not';

CREATE FUNCTION topk_total(sketch topk) RETURNS bigint
    AS 'MODULE_PATHNAME', 'pg_sketch_topk_total' LANGUAGE C IMMUTABLE STRICT PARALLEL SAFE;
COMMENT ON FUNCTION topk_total IS 'the exact total weight of the values that were added';

CALL sketch.declare_support('topk', 'add_step', 'internal, anycompatible, integer', 'internal', is_strict => false);
CALL sketch.declare_support('topk', 'add_step', 'internal, anycompatible, integer, bigint', 'internal',
    is_strict => false);

CALL sketch.declare_aggregate('topk_add_agg(value anycompatible)', 'topk', 'add_step', 'finish',
    'a summary of the most frequent values, in 1,000 counters');
CALL sketch.declare_aggregate('topk_add_agg(value anycompatible, k integer)', 'topk', 'add_step', 'finish',
    'a summary of the most frequent values, in k counters');
CALL sketch.declare_aggregate('topk_add_agg(value anycompatible, k integer, weight bigint)', 'topk', 'add_step',
    'finish', 'a summary of the values of most weight, in k counters');
CALL sketch.declare_aggregate('topk_merge_agg(sketch topk)', 'topk', 'merge_step', 'finish',
    'the summary of the values in all of the summaries');
