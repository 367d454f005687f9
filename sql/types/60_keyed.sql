CREATE OR REPLACE FUNCTION @extschema@.sketch_keyed(value anycompatible, key text) RETURNS @extschema@.sketch_hash
    AS 'MODULE_PATHNAME', 'pg_sketch_keyed' LANGUAGE C IMMUTABLE PARALLEL SAFE;
COMMENT ON FUNCTION @extschema@.sketch_keyed(anycompatible, text) IS
    'a value under a secret key, so that only holders of the key can test a sketch for it';
