CREATE OR REPLACE FUNCTION @extschema@.sketch_verify(
  bytes bytea, OUT ok boolean, OUT failure text, OUT page bigint, OUT detail text
) STABLE STRICT LANGUAGE c COST 100 AS 'MODULE_PATHNAME', 'pg_sketch_verify';
COMMENT ON FUNCTION @extschema@.sketch_verify(bytea) IS
  'whether bytes are a whole sketch and, if not, why; it raises no error';

CREATE OR REPLACE FUNCTION @extschema@.hll_is_plausible(sketch @extschema@.hll) RETURNS boolean
  IMMUTABLE STRICT PARALLEL SAFE COST 100 LANGUAGE c AS 'MODULE_PATHNAME', 'pg_sketch_hll_is_plausible';
COMMENT ON FUNCTION @extschema@.hll_is_plausible(@extschema@.hll) IS
  'whether an evenly spread hash could have given the sketch''s registers';

CREATE OR REPLACE FUNCTION sketch_store.hll_agree(a @extschema@.hll, b @extschema@.hll) RETURNS boolean
  IMMUTABLE STRICT PARALLEL SAFE LANGUAGE c AS 'MODULE_PATHNAME', 'pg_sketch_agree';
COMMENT ON FUNCTION sketch_store.hll_agree IS
  'whether two sketches are the same, except that one may not record how its citext was folded';
