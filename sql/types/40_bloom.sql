CALL sketch.declare_basics('bloom');

CREATE OR REPLACE FUNCTION @extschema@.bloom_empty(
    capacity double precision DEFAULT 1e6, fp_rate double precision DEFAULT 0.01
) RETURNS @extschema@.bloom
    AS 'MODULE_PATHNAME', 'pg_sketch_bloom_empty' LANGUAGE C IMMUTABLE PARALLEL SAFE;
COMMENT ON FUNCTION @extschema@.bloom_empty(double precision, double precision) IS
    'an empty filter that errs at most at fp_rate while it holds up to capacity values';

CREATE OR REPLACE FUNCTION @extschema@.bloom_add(sketch @extschema@.bloom, value anycompatible)
    RETURNS @extschema@.bloom
    AS 'MODULE_PATHNAME', 'pg_sketch_bloom_add' LANGUAGE C IMMUTABLE PARALLEL SAFE COST 100;
COMMENT ON FUNCTION @extschema@.bloom_add(@extschema@.bloom, anycompatible) IS
    'the filter with one more value; a NULL value is skipped, and a NULL filter is started';

CREATE OR REPLACE FUNCTION @extschema@.bloom_contains(sketch @extschema@.bloom, value anycompatible) RETURNS boolean
    AS 'MODULE_PATHNAME', 'pg_sketch_bloom_contains' LANGUAGE C IMMUTABLE STRICT PARALLEL SAFE;
COMMENT ON FUNCTION @extschema@.bloom_contains(@extschema@.bloom, anycompatible) IS
    'false if the value was never added; true if it probably was';

CREATE OR REPLACE FUNCTION @extschema@.bloom_estimate(sketch @extschema@.bloom) RETURNS bigint
    AS 'MODULE_PATHNAME', 'pg_sketch_bloom_estimate' LANGUAGE C IMMUTABLE STRICT PARALLEL SAFE COST 100;
COMMENT ON FUNCTION @extschema@.bloom_estimate(@extschema@.bloom) IS 'about how many distinct values the filter holds';

CREATE OR REPLACE FUNCTION @extschema@.bloom_fp_rate(sketch @extschema@.bloom) RETURNS double precision
    AS 'MODULE_PATHNAME', 'pg_sketch_bloom_fp_rate' LANGUAGE C IMMUTABLE STRICT PARALLEL SAFE COST 100;
COMMENT ON FUNCTION @extschema@.bloom_fp_rate(@extschema@.bloom) IS
    'how often the filter, as full as it is now, says true of a value that was never added';

CALL sketch.declare_support('bloom', 'add_step', 'internal, anycompatible, double precision', 'internal',
    is_strict => false);
CALL sketch.declare_support('bloom', 'add_step', 'internal, anycompatible, double precision, double precision',
    'internal', is_strict => false);
CALL sketch.declare_support('bloom', 'finish_estimate', 'internal', 'bigint', is_strict => false);

CALL sketch.declare_aggregate('bloom_add_agg(value anycompatible)', 'bloom', 'add_step', 'finish',
    'a filter of up to 1,000,000 values, at a false-positive rate of 1%');
CALL sketch.declare_aggregate('bloom_add_agg(value anycompatible, capacity double precision)', 'bloom', 'add_step',
    'finish', 'a filter of up to capacity values, at a false-positive rate of 1%');
CALL sketch.declare_aggregate(
    'bloom_add_agg(value anycompatible, capacity double precision, fp_rate double precision)', 'bloom', 'add_step',
    'finish', 'a filter of up to capacity values, at this false-positive rate');
CALL sketch.declare_aggregate('bloom_merge_agg(sketch %)', 'bloom', 'merge_step', 'finish',
    'the filter of the values in any of the filters');
CALL sketch.declare_aggregate('bloom_estimate_agg(sketch %)', 'bloom', 'merge_step', 'finish_estimate',
    'about how many distinct values the filters hold together');
