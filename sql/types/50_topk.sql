CALL sketch.declare_basics('topk');

CREATE OR REPLACE FUNCTION @extschema@.topk_empty(k integer DEFAULT 1000) RETURNS @extschema@.topk
    AS 'MODULE_PATHNAME', 'pg_sketch_topk_empty' LANGUAGE C IMMUTABLE PARALLEL SAFE;
COMMENT ON FUNCTION @extschema@.topk_empty(integer) IS 'an empty summary of k counters';

CREATE OR REPLACE FUNCTION @extschema@.topk_add(sketch @extschema@.topk, value anycompatible, weight bigint DEFAULT 1)
    RETURNS @extschema@.topk
    AS 'MODULE_PATHNAME', 'pg_sketch_topk_add' LANGUAGE C IMMUTABLE PARALLEL SAFE COST 100;
COMMENT ON FUNCTION @extschema@.topk_add(@extschema@.topk, anycompatible, bigint) IS
    'the summary with one more value; a NULL value is skipped, and a NULL summary is started';

CREATE OR REPLACE FUNCTION @extschema@.topk_items(sketch @extschema@.topk, n integer DEFAULT NULL)
    RETURNS TABLE (value text, count bigint, lower bigint, upper bigint)
    AS 'MODULE_PATHNAME', 'pg_sketch_topk_items' LANGUAGE C IMMUTABLE PARALLEL SAFE COST 100 ROWS 100;
COMMENT ON FUNCTION @extschema@.topk_items(@extschema@.topk, integer) IS
    'the n most frequent values, highest first; each true count lies from lower to upper';

CREATE OR REPLACE FUNCTION @extschema@.topk_frequency(
    sketch @extschema@.topk, value anycompatible, OUT value text, OUT count bigint, OUT lower bigint, OUT upper bigint
) AS 'MODULE_PATHNAME', 'pg_sketch_topk_frequency' LANGUAGE C IMMUTABLE STRICT PARALLEL SAFE COST 100;
COMMENT ON FUNCTION @extschema@.topk_frequency(@extschema@.topk, anycompatible) IS
    'the bounds on the count of any value, listed or not';

CREATE OR REPLACE FUNCTION @extschema@.topk_total(sketch @extschema@.topk) RETURNS bigint
    AS 'MODULE_PATHNAME', 'pg_sketch_topk_total' LANGUAGE C IMMUTABLE STRICT PARALLEL SAFE;
COMMENT ON FUNCTION @extschema@.topk_total(@extschema@.topk) IS 'the exact total weight of the values that were added';

CALL sketch.declare_support('topk', 'add_step', 'internal, anycompatible, integer', 'internal', is_strict => false);
CALL sketch.declare_support('topk', 'add_step', 'internal, anycompatible, integer, bigint', 'internal',
    is_strict => false);

CALL sketch.declare_aggregate('topk_add_agg(value anycompatible)', 'topk', 'add_step', 'finish',
    'a summary of the most frequent values, in 1,000 counters');
CALL sketch.declare_aggregate('topk_add_agg(value anycompatible, k integer)', 'topk', 'add_step', 'finish',
    'a summary of the most frequent values, in k counters');
CALL sketch.declare_aggregate('topk_add_agg(value anycompatible, k integer, weight bigint)', 'topk', 'add_step',
    'finish', 'a summary of the values of most weight, in k counters');
CALL sketch.declare_aggregate('topk_merge_agg(sketch %)', 'topk', 'merge_step', 'finish',
    'the summary of the values in all of the summaries');
