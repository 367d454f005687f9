-- The names that postgresql-hll's users and tools emit, over the same code.

CREATE OR REPLACE FUNCTION @extschema@.hll_hashval(bigint) RETURNS @extschema@.hll_hashval
    AS 'int8up' LANGUAGE internal IMMUTABLE STRICT PARALLEL SAFE;
COMMENT ON FUNCTION @extschema@.hll_hashval(bigint) IS 'takes a number that is already a hash; it does not hash';

DO $$
DECLARE
    name text;
    type text;
    symbol text;
    extra text[] := ARRAY['regwidth integer', 'expthresh bigint', 'sparseon integer'];
    more text;
BEGIN
    FOR name, type, symbol IN
        VALUES ('boolean', 'boolean', '1'), ('smallint', 'smallint', '2'), ('integer', 'integer', '4'),
               ('bigint', 'bigint', '8'), ('bytea', 'bytea', 'bytes'), ('text', 'text', 'bytes'),
               ('any', 'anycompatible', 'any')
    LOOP
        EXECUTE format($sql$
            CREATE OR REPLACE FUNCTION %4$s.hll_hash_%1$s(value %2$s, seed integer DEFAULT 0) RETURNS %4$s.hll_hashval
                AS 'MODULE_PATHNAME', 'pg_sketch_hll_hash_%3$s' LANGUAGE C IMMUTABLE STRICT PARALLEL SAFE;
            COMMENT ON FUNCTION %4$s.hll_hash_%1$s(%2$s, integer) IS
                'the hash that postgresql-hll gives this value; new sketches need none';
        $sql$, name, type, symbol, '@extschema@');
    END LOOP;

    -- These parameters only chose a representation, so they are taken and not used.
    FOR count IN 1..3 LOOP
        more := array_to_string(extra[:count], ', ');
        EXECUTE format($sql$
            CREATE OR REPLACE FUNCTION %2$s.hll_empty(log2m integer, %1$s) RETURNS %2$s.hll
                AS 'MODULE_PATHNAME', 'pg_sketch_hll_empty' LANGUAGE C IMMUTABLE PARALLEL SAFE;
            COMMENT ON FUNCTION %2$s.hll_empty(integer, %1$s) IS 'hll_empty(log2m), as postgresql-hll spells it';
        $sql$, more, '@extschema@');
        CALL sketch.declare_support('hll', 'add_step', 'internal, anycompatible, integer, ' || more, 'internal',
            is_strict => false);
        CALL sketch.declare_aggregate(format('hll_add_agg(value anycompatible, log2m integer, %s)', more), 'hll',
            'add_step', 'finish', 'hll_add_agg(value, log2m), as postgresql-hll spells it');
    END LOOP;
END
$$;

CREATE OR REPLACE FUNCTION @extschema@.hll_union(a @extschema@.hll, b @extschema@.hll) RETURNS @extschema@.hll
    AS 'MODULE_PATHNAME', 'pg_sketch_hll_merge' LANGUAGE C IMMUTABLE PARALLEL SAFE COST 100;
COMMENT ON FUNCTION @extschema@.hll_union(@extschema@.hll, @extschema@.hll) IS 'hll_merge, as postgresql-hll names it';

CALL sketch.declare_aggregate('hll_union_agg(sketch %)', 'hll', 'merge_step', 'finish',
    'hll_merge_agg, as postgresql-hll names it; Citus runs this name on its workers');

CREATE OR REPLACE FUNCTION @extschema@.hll_cardinality(sketch @extschema@.hll) RETURNS double precision
    LANGUAGE sql IMMUTABLE STRICT PARALLEL SAFE RETURN @extschema@.hll_estimate(sketch);
COMMENT ON FUNCTION @extschema@.hll_cardinality(@extschema@.hll) IS 'hll_estimate, as postgresql-hll names it';
CALL sketch.declare_operator('#', NULL, '@extschema@.hll', 'hll_cardinality',
    'about how many distinct values the sketch holds');

CREATE OR REPLACE FUNCTION @extschema@.hll_add_hashval(sketch @extschema@.hll, value @extschema@.hll_hashval)
    RETURNS @extschema@.hll LANGUAGE sql IMMUTABLE PARALLEL SAFE RETURN sketch_store.hll_add(sketch, value);
COMMENT ON FUNCTION @extschema@.hll_add_hashval(@extschema@.hll, @extschema@.hll_hashval) IS
    'internal: supports operator ||';
CALL sketch.declare_operator('||', '@extschema@.hll', '@extschema@.hll_hashval', 'hll_add_hashval',
    'adds a hashed value');

CREATE OR REPLACE FUNCTION @extschema@.hll_add_rev(value @extschema@.hll_hashval, sketch @extschema@.hll)
    RETURNS @extschema@.hll LANGUAGE sql IMMUTABLE PARALLEL SAFE RETURN sketch_store.hll_add(sketch, value);
COMMENT ON FUNCTION @extschema@.hll_add_rev(@extschema@.hll_hashval, @extschema@.hll) IS
    'hll_add, with its arguments the other way round';
CALL sketch.declare_operator('||', '@extschema@.hll_hashval', '@extschema@.hll', 'hll_add_rev',
    'adds a hashed value');

CREATE OR REPLACE FUNCTION @extschema@.hll_export(
    sketch @extschema@.hll, regwidth integer DEFAULT 5, expthresh bigint DEFAULT -1, sparseon integer DEFAULT 1
) RETURNS bytea AS 'MODULE_PATHNAME', 'pg_sketch_hll_export' LANGUAGE C IMMUTABLE STRICT PARALLEL SAFE COST 100;
COMMENT ON FUNCTION @extschema@.hll_export(@extschema@.hll, integer, bigint, integer) IS
    'the sketch as a value that postgresql-hll reads and merges';
