-- A role that can create in the extension's schema could overload a call that takes any type, and so run as a
-- rollup's owner. Rollups call these twins; every other call into that schema gives its exact argument types.
CREATE OR REPLACE AGGREGATE sketch_store.hll_add_agg(value anycompatible, log2m integer) (
  STYPE = internal, SSPACE = 2048, SFUNC = @extschema@.hll_add_step, FINALFUNC = @extschema@.hll_finish,
  COMBINEFUNC = @extschema@.hll_combine, SERIALFUNC = @extschema@.hll_serialize,
  DESERIALFUNC = @extschema@.hll_deserialize, PARALLEL = SAFE);
COMMENT ON AGGREGATE sketch_store.hll_add_agg(anycompatible, integer) IS 'hll_add_agg, where no one can overload it';

CREATE OR REPLACE FUNCTION sketch_store.hll_add(sketch @extschema@.hll, value anycompatible) RETURNS @extschema@.hll
  IMMUTABLE PARALLEL SAFE COST 100 LANGUAGE c AS 'MODULE_PATHNAME', 'pg_sketch_hll_add';
COMMENT ON FUNCTION sketch_store.hll_add IS 'hll_add, where no one can overload it';

CREATE OR REPLACE FUNCTION sketch_store.sketch_keyed(value anycompatible, key text) RETURNS @extschema@.sketch_hash
  IMMUTABLE PARALLEL SAFE LANGUAGE c AS 'MODULE_PATHNAME', 'pg_sketch_keyed';
COMMENT ON FUNCTION sketch_store.sketch_keyed IS 'sketch_keyed, where no one can overload it';
