-- A dense sketch at the default precision fits in its row, where it is read twice as fast as from TOAST.
CALL sketch.create_type('hll', storage => 'main');
COMMENT ON TYPE @extschema@.hll IS 'a HyperLogLog sketch: a mergeable count of distinct values';

CALL sketch.declare_support('hll', 'typmod_in', 'cstring[]', 'integer');
CALL sketch.declare_support('hll', 'typmod_out', 'integer', 'cstring');
CALL sketch.declare_support('hll', 'apply_typmod', '%, integer, boolean', '%');
ALTER TYPE @extschema@.hll SET (TYPMOD_IN = @extschema@.hll_typmod_in, TYPMOD_OUT = @extschema@.hll_typmod_out);
CREATE CAST (@extschema@.hll AS @extschema@.hll)
    WITH FUNCTION @extschema@.hll_apply_typmod(@extschema@.hll, integer, boolean) AS IMPLICIT;
COMMENT ON CAST (@extschema@.hll AS @extschema@.hll) IS 'folds a sketch to the precision of an hll(log2m) column';

-- Uncompressed TOAST lets a probe fetch one page of a large filter.
CALL sketch.create_type('bloom', storage => 'external');
COMMENT ON TYPE @extschema@.bloom IS
    'a Bloom filter: a mergeable set that says "certainly not there" or "probably there"';

CALL sketch.create_type('topk', storage => 'extended');
COMMENT ON TYPE @extschema@.topk IS 'a mergeable summary of the most frequent values, with bounds on their counts';

CREATE TYPE @extschema@.sketch_hash;
CALL sketch.declare_support('sketch_hash', 'in', 'cstring', '%', 'hash_in');
CALL sketch.declare_support('sketch_hash', 'out', '%', 'cstring', 'hash_out');
CALL sketch.declare_support('sketch_hash', 'recv', 'internal', '%', 'hash_recv');
CALL sketch.declare_support('sketch_hash', 'send', '%', 'bytea', 'hash_send');
CREATE TYPE @extschema@.sketch_hash (INPUT = @extschema@.sketch_hash_in, OUTPUT = @extschema@.sketch_hash_out,
    RECEIVE = @extschema@.sketch_hash_recv, SEND = @extschema@.sketch_hash_send,
    INTERNALLENGTH = 24, ALIGNMENT = double);
COMMENT ON TYPE @extschema@.sketch_hash IS 'a value hashed under a key, ready for any add or probe';

-- postgresql-hll's hash is a bigint under another name.
CREATE TYPE @extschema@.hll_hashval;
DO $$
DECLARE
    type constant text := '@extschema@.hll_hashval';
    f record;
BEGIN
    FOR f IN
        SELECT * FROM (VALUES
            ('in', 'cstring', type, 'int8in'), ('out', type, 'cstring', 'int8out'),
            ('recv', 'internal', type, 'int8recv'), ('send', type, 'bytea', 'int8send'),
            ('int4', 'integer', type, 'int48'), ('eq', concat_ws(', ', type, type), 'boolean', 'int8eq'),
            ('ne', concat_ws(', ', type, type), 'boolean', 'int8ne')
        ) AS functions (suffix, arguments, result, symbol)
    LOOP
        EXECUTE format($sql$
            CREATE FUNCTION %1$s_%2$s(%3$s) RETURNS %4$s AS %5$L LANGUAGE internal IMMUTABLE STRICT PARALLEL SAFE;
            COMMENT ON FUNCTION %1$s_%2$s(%3$s) IS 'internal: supports type hll_hashval';
        $sql$, type, f.suffix, f.arguments, f.result, f.symbol);
    END LOOP;
END
$$;
CREATE TYPE @extschema@.hll_hashval (INPUT = @extschema@.hll_hashval_in, OUTPUT = @extschema@.hll_hashval_out,
    RECEIVE = @extschema@.hll_hashval_recv, SEND = @extschema@.hll_hashval_send, LIKE = bigint);
COMMENT ON TYPE @extschema@.hll_hashval IS
    'a value hashed as postgresql-hll hashes it, to add to sketches that came from there';

CREATE CAST (integer AS @extschema@.hll_hashval) WITH FUNCTION @extschema@.hll_hashval_int4(integer);
CREATE CAST (bigint AS @extschema@.hll_hashval) WITHOUT FUNCTION;
CREATE CAST (@extschema@.hll_hashval AS bigint) WITHOUT FUNCTION;
COMMENT ON CAST (integer AS @extschema@.hll_hashval) IS 'takes a number that is already a hash; it does not hash';
COMMENT ON CAST (bigint AS @extschema@.hll_hashval) IS 'takes a number that is already a hash; it does not hash';
COMMENT ON CAST (@extschema@.hll_hashval AS bigint) IS 'the hash, as a number';

CALL sketch.declare_operator('=', '@extschema@.hll_hashval', '@extschema@.hll_hashval', 'hll_hashval_eq',
    'whether two hashes are equal', ', RESTRICT = eqsel');
CALL sketch.declare_operator('<>', '@extschema@.hll_hashval', '@extschema@.hll_hashval', 'hll_hashval_ne',
    'whether two hashes differ', ', RESTRICT = neqsel');
