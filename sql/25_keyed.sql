CREATE TYPE sketch_hash;
CALL sketch.declare_support('sketch_hash', 'in', 'cstring', '%', 'hash_in');
CALL sketch.declare_support('sketch_hash', 'out', '%', 'cstring', 'hash_out');
CALL sketch.declare_support('sketch_hash', 'recv', 'internal', '%', 'hash_recv');
CALL sketch.declare_support('sketch_hash', 'send', '%', 'bytea', 'hash_send');
CREATE TYPE sketch_hash (INPUT = sketch_hash_in, OUTPUT = sketch_hash_out, RECEIVE = sketch_hash_recv,
    SEND = sketch_hash_send, INTERNALLENGTH = 24, ALIGNMENT = double);
COMMENT ON TYPE sketch_hash IS 'a value hashed under a key, ready for any add or probe';

CREATE FUNCTION sketch_keyed(value anycompatible, key text) RETURNS sketch_hash
    AS 'MODULE_PATHNAME', 'pg_sketch_keyed' LANGUAGE C IMMUTABLE PARALLEL SAFE;
COMMENT ON FUNCTION sketch_keyed IS 'a value under a secret key, so that only holders of the key can test a sketch for it';
