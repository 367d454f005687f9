-- A dense sketch at the default precision fits in its row, where it is read twice as fast as from TOAST.
CALL sketch.declare_type('hll', storage => 'main');
COMMENT ON TYPE hll IS 'a HyperLogLog sketch: a mergeable count of distinct values';

CALL sketch.declare_support('hll', 'typmod_in', 'cstring[]', 'integer');
CALL sketch.declare_support('hll', 'typmod_out', 'integer', 'cstring');
CALL sketch.declare_support('hll', 'apply_typmod', 'hll, integer, boolean', 'hll');
ALTER TYPE hll SET (TYPMOD_IN = hll_typmod_in, TYPMOD_OUT = hll_typmod_out);
CREATE CAST (hll AS hll) WITH FUNCTION hll_apply_typmod(hll, integer, boolean) AS IMPLICIT;
COMMENT ON CAST (hll AS hll) IS 'folds a sketch to the precision of an hll(log2m) column';

CREATE FUNCTION hll_empty() RETURNS hll
    AS 'MODULE_PATHNAME', 'pg_sketch_hll_empty' LANGUAGE C IMMUTABLE PARALLEL SAFE;
COMMENT ON FUNCTION hll_empty() IS 'an empty sketch, whose first value sets the default precision';

CREATE FUNCTION hll_empty(log2m integer) RETURNS hll
    AS 'MODULE_PATHNAME', 'pg_sketch_hll_empty' LANGUAGE C IMMUTABLE PARALLEL SAFE;
COMMENT ON FUNCTION hll_empty(integer) IS 'an empty sketch of 2^log2m registers, for log2m from 4 to 18';

CREATE FUNCTION hll_add(sketch hll, value anycompatible) RETURNS hll
    AS 'MODULE_PATHNAME', 'pg_sketch_hll_add' LANGUAGE C IMMUTABLE PARALLEL SAFE COST 100;
COMMENT ON FUNCTION hll_add IS 'the sketch with one more value; a NULL value is skipped, and a NULL sketch is started';

CREATE FUNCTION hll_fold(sketch hll, log2m integer) RETURNS hll
    AS 'MODULE_PATHNAME', 'pg_sketch_hll_fold' LANGUAGE C IMMUTABLE PARALLEL SAFE COST 100;
COMMENT ON FUNCTION hll_fold IS 'the sketch that the same values would give at another precision';

CREATE FUNCTION hll_estimate(sketch hll) RETURNS bigint
    AS 'MODULE_PATHNAME', 'pg_sketch_hll_estimate' LANGUAGE C IMMUTABLE STRICT PARALLEL SAFE COST 20;
COMMENT ON FUNCTION hll_estimate IS 'about how many distinct values the sketch holds';

CREATE FUNCTION hll_bounds(sketch hll, confidence double precision DEFAULT 0.95,
        OUT estimate bigint, OUT lower bigint, OUT upper bigint)
    AS 'MODULE_PATHNAME', 'pg_sketch_hll_bounds' LANGUAGE C IMMUTABLE STRICT PARALLEL SAFE COST 20;
COMMENT ON FUNCTION hll_bounds IS 'the estimate, and the range that holds the true count with this confidence';

CREATE FUNCTION hll_compare(sketch hll, INOUT exact bigint, confidence double precision DEFAULT 0.95,
        OUT estimate bigint, OUT relative_error double precision, OUT z_score double precision, OUT within_bounds boolean)
    AS 'MODULE_PATHNAME', 'pg_sketch_hll_compare' LANGUAGE C IMMUTABLE STRICT PARALLEL SAFE COST 20;
COMMENT ON FUNCTION hll_compare IS 'the estimate beside an exact count, and how surprising the difference is';

CREATE FUNCTION hll_overlap(a hll, b hll, confidence double precision DEFAULT 0.95, OUT only_a bigint, OUT only_b bigint,
        OUT common bigint, OUT jaccard double precision, OUT common_lower bigint, OUT common_upper bigint)
    AS 'MODULE_PATHNAME', 'pg_sketch_hll_overlap' LANGUAGE C IMMUTABLE STRICT PARALLEL SAFE COST 5000;
COMMENT ON FUNCTION hll_overlap IS 'how many values are in one sketch, the other and both, with bounds on the last';

CALL sketch.declare_support('hll', 'window_push', 'internal, hll', 'internal', is_strict => false);
CALL sketch.declare_support('hll', 'window_pop', 'internal, hll', 'internal', is_strict => false);
CALL sketch.declare_support('hll', 'window_finish', 'internal', 'hll', is_strict => false);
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
CALL sketch.declare_aggregate('hll_merge_agg(sketch hll)', 'hll', 'merge_step', 'finish',
    'the sketch of the values in any of the sketches');
CALL sketch.declare_aggregate('hll_estimate_agg(sketch hll)', 'hll', 'merge_step', 'finish_estimate',
    'about how many distinct values the sketches hold together');
