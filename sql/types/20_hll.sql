CALL sketch.declare_basics('hll');

CREATE OR REPLACE FUNCTION @extschema@.hll_empty() RETURNS @extschema@.hll
    AS 'MODULE_PATHNAME', 'pg_sketch_hll_empty' LANGUAGE C IMMUTABLE PARALLEL SAFE;
COMMENT ON FUNCTION @extschema@.hll_empty() IS 'an empty sketch, whose first value sets the default precision';

CREATE OR REPLACE FUNCTION @extschema@.hll_empty(log2m integer) RETURNS @extschema@.hll
    AS 'MODULE_PATHNAME', 'pg_sketch_hll_empty' LANGUAGE C IMMUTABLE PARALLEL SAFE;
COMMENT ON FUNCTION @extschema@.hll_empty(integer) IS 'an empty sketch of 2^log2m registers, for log2m from 4 to 18';

CREATE OR REPLACE FUNCTION @extschema@.hll_add(sketch @extschema@.hll, value anycompatible) RETURNS @extschema@.hll
    AS 'MODULE_PATHNAME', 'pg_sketch_hll_add' LANGUAGE C IMMUTABLE PARALLEL SAFE COST 100;
COMMENT ON FUNCTION @extschema@.hll_add(@extschema@.hll, anycompatible) IS
    'the sketch with one more value; a NULL value is skipped, and a NULL sketch is started';

CREATE OR REPLACE FUNCTION @extschema@.hll_fold(sketch @extschema@.hll, log2m integer) RETURNS @extschema@.hll
    AS 'MODULE_PATHNAME', 'pg_sketch_hll_fold' LANGUAGE C IMMUTABLE PARALLEL SAFE COST 100;
COMMENT ON FUNCTION @extschema@.hll_fold(@extschema@.hll, integer) IS
    'the sketch that the same values would give at another precision';

CREATE OR REPLACE FUNCTION @extschema@.hll_estimate(sketch @extschema@.hll) RETURNS bigint
    AS 'MODULE_PATHNAME', 'pg_sketch_hll_estimate' LANGUAGE C IMMUTABLE STRICT PARALLEL SAFE COST 20;
COMMENT ON FUNCTION @extschema@.hll_estimate(@extschema@.hll) IS 'about how many distinct values the sketch holds';

CREATE OR REPLACE FUNCTION @extschema@.hll_bounds(
    sketch @extschema@.hll, confidence double precision DEFAULT 0.95, OUT estimate bigint, OUT lower bigint,
    OUT upper bigint
) AS 'MODULE_PATHNAME', 'pg_sketch_hll_bounds' LANGUAGE C IMMUTABLE STRICT PARALLEL SAFE COST 20;
COMMENT ON FUNCTION @extschema@.hll_bounds(@extschema@.hll, double precision) IS
    'the estimate, and the range that holds the true count with this confidence';

CREATE OR REPLACE FUNCTION @extschema@.hll_compare(
    sketch @extschema@.hll, INOUT exact bigint, confidence double precision DEFAULT 0.95, OUT estimate bigint,
    OUT relative_error double precision, OUT z_score double precision, OUT within_bounds boolean
) AS 'MODULE_PATHNAME', 'pg_sketch_hll_compare' LANGUAGE C IMMUTABLE STRICT PARALLEL SAFE COST 20;
COMMENT ON FUNCTION @extschema@.hll_compare(@extschema@.hll, bigint, double precision) IS
    'the estimate beside an exact count, and how surprising the difference is';

CREATE OR REPLACE FUNCTION @extschema@.hll_overlap(
    a @extschema@.hll, b @extschema@.hll, confidence double precision DEFAULT 0.95, OUT only_a bigint,
    OUT only_b bigint, OUT common bigint, OUT jaccard double precision, OUT common_lower bigint, OUT common_upper bigint
) AS 'MODULE_PATHNAME', 'pg_sketch_hll_overlap' LANGUAGE C IMMUTABLE STRICT PARALLEL SAFE COST 5000;
COMMENT ON FUNCTION @extschema@.hll_overlap(@extschema@.hll, @extschema@.hll, double precision) IS
    'how many values are in one sketch, the other and both, with bounds on the last';

CALL sketch.declare_support('hll', 'window_push', 'internal, %', 'internal', is_strict => false);
CALL sketch.declare_support('hll', 'window_pop', 'internal, %', 'internal', is_strict => false);
CALL sketch.declare_support('hll', 'window_finish', 'internal', '%', is_strict => false);
CALL sketch.declare_support('hll', 'window_finish_estimate', 'internal', 'bigint', is_strict => false);
CALL sketch.declare_support('hll', 'add_step', 'internal, anycompatible, integer', 'internal', is_strict => false);
CALL sketch.declare_support('hll', 'finish_estimate', 'internal', 'bigint', is_strict => false);

CALL sketch.declare_aggregate('hll_add_agg(value anycompatible)', 'hll', 'add_step', 'finish',
    'a sketch of the distinct values');
CALL sketch.declare_aggregate('hll_add_agg(value anycompatible, log2m integer)', 'hll', 'add_step', 'finish',
    'a sketch of the distinct values, with 2^log2m registers');
CALL sketch.declare_aggregate('approx_count_distinct(value anycompatible)', 'hll', 'add_step', 'finish_estimate',
    'count(DISTINCT value), with 0.81% standard error');
CALL sketch.declare_aggregate('approx_count_distinct(value anycompatible, log2m integer)', 'hll', 'add_step',
    'finish_estimate', 'count(DISTINCT value), with a standard error of 1.04 / sqrt(2^log2m)');
CALL sketch.declare_aggregate('hll_merge_agg(sketch %)', 'hll', 'merge_step', 'finish',
    'the sketch of the values in any of the sketches');
CALL sketch.declare_aggregate('hll_estimate_agg(sketch %)', 'hll', 'merge_step', 'finish_estimate',
    'about how many distinct values the sketches hold together');

-- The planner calls a support function before it plans an aggregate, which loads the library that offers SketchScan.
CALL sketch.declare_support('hll', 'load_for_planning', 'internal', 'internal', 'load_for_planning');
ALTER FUNCTION @extschema@.hll_add_step(internal, anycompatible) SUPPORT @extschema@.hll_load_for_planning;
ALTER FUNCTION @extschema@.hll_add_step(internal, anycompatible, integer) SUPPORT @extschema@.hll_load_for_planning;
