-- The names that postgresql-hll's users and tools emit, over the same code.

CREATE TYPE hll_hashval;
CREATE FUNCTION hll_hashval_in(cstring) RETURNS hll_hashval AS 'int8in' LANGUAGE internal IMMUTABLE STRICT PARALLEL SAFE;
CREATE FUNCTION hll_hashval_out(hll_hashval) RETURNS cstring AS 'int8out' LANGUAGE internal IMMUTABLE STRICT PARALLEL SAFE;
CREATE FUNCTION hll_hashval_recv(internal) RETURNS hll_hashval AS 'int8recv' LANGUAGE internal IMMUTABLE STRICT PARALLEL SAFE;
CREATE FUNCTION hll_hashval_send(hll_hashval) RETURNS bytea AS 'int8send' LANGUAGE internal IMMUTABLE STRICT PARALLEL SAFE;
CREATE TYPE hll_hashval (INPUT = hll_hashval_in, OUTPUT = hll_hashval_out, RECEIVE = hll_hashval_recv,
    SEND = hll_hashval_send, LIKE = bigint);
COMMENT ON TYPE hll_hashval IS 'a value hashed as postgresql-hll hashes it, to add to sketches that came from there';

CREATE FUNCTION hll_hashval_int4(integer) RETURNS hll_hashval AS 'int48' LANGUAGE internal IMMUTABLE STRICT PARALLEL SAFE;
CREATE FUNCTION hll_hashval(bigint) RETURNS hll_hashval AS 'int8up' LANGUAGE internal IMMUTABLE STRICT PARALLEL SAFE;
COMMENT ON FUNCTION hll_hashval IS 'takes a number that is already a hash; it does not hash';
CREATE CAST (integer AS hll_hashval) WITH FUNCTION hll_hashval_int4(integer);
CREATE CAST (bigint AS hll_hashval) WITHOUT FUNCTION;
CREATE CAST (hll_hashval AS bigint) WITHOUT FUNCTION;
COMMENT ON CAST (integer AS hll_hashval) IS 'takes a number that is already a hash; it does not hash';
COMMENT ON CAST (bigint AS hll_hashval) IS 'takes a number that is already a hash; it does not hash';
COMMENT ON CAST (hll_hashval AS bigint) IS 'the hash, as a number';

CREATE FUNCTION hll_hashval_eq(hll_hashval, hll_hashval) RETURNS boolean
    AS 'int8eq' LANGUAGE internal IMMUTABLE STRICT PARALLEL SAFE;
CREATE FUNCTION hll_hashval_ne(hll_hashval, hll_hashval) RETURNS boolean
    AS 'int8ne' LANGUAGE internal IMMUTABLE STRICT PARALLEL SAFE;
CREATE OPERATOR = (LEFTARG = hll_hashval, RIGHTARG = hll_hashval, FUNCTION = hll_hashval_eq, RESTRICT = eqsel);
CREATE OPERATOR <> (LEFTARG = hll_hashval, RIGHTARG = hll_hashval, FUNCTION = hll_hashval_ne, RESTRICT = neqsel);
COMMENT ON OPERATOR = (hll_hashval, hll_hashval) IS 'whether two hashes are equal';
COMMENT ON OPERATOR <> (hll_hashval, hll_hashval) IS 'whether two hashes differ';

DO $$
DECLARE
    name text;
    type text;
    symbol text;
    extra text[] := ARRAY['regwidth integer', 'expthresh bigint', 'sparseon integer'];
    more text;
BEGIN
    FOREACH name IN ARRAY '{in,out,recv,send,int4,eq,ne}'::text[] LOOP
        EXECUTE format('COMMENT ON FUNCTION hll_hashval_%s IS %L', name, 'internal: supports type hll_hashval');
    END LOOP;

    FOR name, type, symbol IN
        VALUES ('boolean', 'boolean', '1'), ('smallint', 'smallint', '2'), ('integer', 'integer', '4'),
               ('bigint', 'bigint', '8'), ('bytea', 'bytea', 'bytes'), ('text', 'text', 'bytes'),
               ('any', 'anycompatible', 'any')
    LOOP
        EXECUTE format($sql$
            CREATE FUNCTION hll_hash_%1$s(value %2$s, seed integer DEFAULT 0) RETURNS hll_hashval
                AS 'MODULE_PATHNAME', 'pg_sketch_hll_hash_%3$s' LANGUAGE C IMMUTABLE STRICT PARALLEL SAFE;
            COMMENT ON FUNCTION hll_hash_%1$s IS 'the hash that postgresql-hll gives this value; new sketches need none';
        $sql$, name, type, symbol);
    END LOOP;

    -- These parameters only chose a representation, so they are taken and not used.
    FOR count IN 1..3 LOOP
        more := array_to_string(extra[:count], ', ');
        EXECUTE format($sql$
            CREATE FUNCTION hll_empty(log2m integer, %1$s) RETURNS hll
                AS 'MODULE_PATHNAME', 'pg_sketch_hll_empty' LANGUAGE C IMMUTABLE PARALLEL SAFE;
            COMMENT ON FUNCTION hll_empty(integer, %1$s) IS 'hll_empty(log2m), as postgresql-hll spells it';
        $sql$, more);
        CALL sketch.declare_support('hll', 'add_step', 'internal, anycompatible, integer, ' || more, 'internal',
            is_strict => false);
        CALL sketch.declare_aggregate(format('hll_add_agg(value anycompatible, log2m integer, %s)', more), 'hll',
            'add_step', 'finish', 'hll_add_agg(value, log2m), as postgresql-hll spells it');
    END LOOP;
END
$$;

CREATE FUNCTION hll_union(a hll, b hll) RETURNS hll
    AS 'MODULE_PATHNAME', 'pg_sketch_hll_merge' LANGUAGE C IMMUTABLE PARALLEL SAFE COST 100;
COMMENT ON FUNCTION hll_union IS 'hll_merge, as postgresql-hll names it';

CALL sketch.declare_aggregate('hll_union_agg(sketch hll)', 'hll', 'merge_step', 'finish',
    'hll_merge_agg, as postgresql-hll names it; Citus runs this name on its workers');

CREATE FUNCTION hll_cardinality(sketch hll) RETURNS double precision
    LANGUAGE sql IMMUTABLE STRICT PARALLEL SAFE RETURN hll_estimate(sketch);
COMMENT ON FUNCTION hll_cardinality IS 'hll_estimate, as postgresql-hll names it';
CREATE OPERATOR # (RIGHTARG = hll, FUNCTION = hll_cardinality);
COMMENT ON OPERATOR # (NONE, hll) IS 'about how many distinct values the sketch holds';

CREATE FUNCTION hll_add_hashval(sketch hll, value hll_hashval) RETURNS hll
    LANGUAGE sql IMMUTABLE PARALLEL SAFE RETURN hll_add(sketch, value);
COMMENT ON FUNCTION hll_add_hashval IS 'internal: supports operator ||';
CREATE OPERATOR || (LEFTARG = hll, RIGHTARG = hll_hashval, FUNCTION = hll_add_hashval);
COMMENT ON OPERATOR || (hll, hll_hashval) IS 'adds a hashed value';

CREATE FUNCTION hll_add_rev(value hll_hashval, sketch hll) RETURNS hll
    LANGUAGE sql IMMUTABLE PARALLEL SAFE RETURN hll_add(sketch, value);
COMMENT ON FUNCTION hll_add_rev IS 'hll_add, with its arguments the other way round';
CREATE OPERATOR || (LEFTARG = hll_hashval, RIGHTARG = hll, FUNCTION = hll_add_rev);
COMMENT ON OPERATOR || (hll_hashval, hll) IS 'adds a hashed value';

CREATE FUNCTION hll_export(sketch hll, regwidth integer DEFAULT 5, expthresh bigint DEFAULT -1, sparseon integer DEFAULT 1)
    RETURNS bytea AS 'MODULE_PATHNAME', 'pg_sketch_hll_export' LANGUAGE C IMMUTABLE STRICT PARALLEL SAFE COST 100;
COMMENT ON FUNCTION hll_export IS 'the sketch as a value that postgresql-hll reads and merges';
