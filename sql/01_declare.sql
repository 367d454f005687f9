-- Declares the C function <sketch>_<suffix>, which only operators, casts and aggregates call.
-- In the other arguments, % stands for the sketch type. These procedures are dropped once the types exist.
CREATE PROCEDURE sketch.declare_support(
    sketch text, suffix text, arguments text, result text, symbol text DEFAULT NULL, is_strict boolean DEFAULT true)
LANGUAGE plpgsql AS $$
DECLARE
    signature text := replace(format('%s_%s(%s)', sketch, suffix, arguments), '%', sketch);
BEGIN
    EXECUTE format('CREATE FUNCTION %s RETURNS %s AS %L, %L LANGUAGE C IMMUTABLE PARALLEL SAFE %s',
        signature, replace(result, '%', sketch), 'MODULE_PATHNAME',
        'pg_sketch_' || coalesce(symbol, sketch || '_' || suffix), CASE WHEN is_strict THEN 'STRICT' END);
    EXECUTE format('COMMENT ON FUNCTION %s IS %L', signature, 'internal: supports type ' || sketch);
END
$$;

-- Declares a sketch type with all that the types share: I/O, casts, comparison, merging and sketch_info.
CREATE PROCEDURE sketch.declare_type(sketch text, storage text)
LANGUAGE plpgsql AS $$
DECLARE
    comparison record;
BEGIN
    EXECUTE format('CREATE TYPE %s', sketch);
    CALL sketch.declare_support(sketch, 'in', 'cstring, oid, integer', '%');
    CALL sketch.declare_support(sketch, 'out', '%', 'cstring', 'out');
    CALL sketch.declare_support(sketch, 'recv', 'internal, oid, integer', '%');
    CALL sketch.declare_support(sketch, 'send', '%', 'bytea', 'send');
    EXECUTE format(
        'CREATE TYPE %1$s (INPUT = %1$s_in, OUTPUT = %1$s_out, RECEIVE = %1$s_recv, SEND = %1$s_send, STORAGE = %2$s)',
        sketch, storage);

    CALL sketch.declare_support(sketch, 'from_bytea', 'bytea', '%');
    CALL sketch.declare_support(sketch, 'cmp', '%, %', 'integer', 'cmp');
    CALL sketch.declare_support(sketch, 'hashcode', '%', 'integer', 'hashcode');
    CALL sketch.declare_support(sketch, 'concatenate', '%, text', '%', 'refuse_concatenation', false);
    CALL sketch.declare_support(sketch, 'concatenate', 'text, %', '%', 'refuse_concatenation', false);
    CALL sketch.declare_support(sketch, 'add_step', 'internal, anycompatible', 'internal', is_strict => false);
    CALL sketch.declare_support(sketch, 'merge_step', 'internal, %', 'internal', is_strict => false);
    CALL sketch.declare_support(sketch, 'combine', 'internal, internal', 'internal', is_strict => false);
    CALL sketch.declare_support(sketch, 'serialize', 'internal', 'bytea');
    CALL sketch.declare_support(sketch, 'deserialize', 'bytea, internal', 'internal');
    CALL sketch.declare_support(sketch, 'finish', 'internal', '%', is_strict => false);

    FOR comparison IN
        SELECT * FROM (VALUES
            ('eq', '=', '=', '<>', 'RESTRICT = eqsel, JOIN = eqjoinsel, HASHES, MERGES'),
            ('ne', '<>', '<>', '=', 'RESTRICT = neqsel, JOIN = neqjoinsel'),
            ('lt', '<', '>', '>=', 'RESTRICT = scalarltsel, JOIN = scalarltjoinsel'),
            ('le', '<=', '>=', '>', 'RESTRICT = scalarlesel, JOIN = scalarlejoinsel'),
            ('gt', '>', '<', '<=', 'RESTRICT = scalargtsel, JOIN = scalargtjoinsel'),
            ('ge', '>=', '<=', '<', 'RESTRICT = scalargesel, JOIN = scalargejoinsel')
        ) AS comparisons (suffix, operator, commutator, negator, planning)
    LOOP
        CALL sketch.declare_support(sketch, comparison.suffix, '%, %', 'boolean', comparison.suffix);
        EXECUTE format($sql$
            CREATE OPERATOR %2$s (LEFTARG = %1$s, RIGHTARG = %1$s, FUNCTION = %1$s_%3$s,
                COMMUTATOR = %4$s, NEGATOR = %5$s, %6$s);
            COMMENT ON OPERATOR %2$s (%1$s, %1$s) IS 'compares the bytes of two sketches, not their counts';
        $sql$, sketch, comparison.operator, comparison.suffix, comparison.commutator, comparison.negator,
            comparison.planning);
    END LOOP;

    EXECUTE format($sql$
        CREATE OPERATOR CLASS %1$s_ops DEFAULT FOR TYPE %1$s USING btree AS
            OPERATOR 1 <, OPERATOR 2 <=, OPERATOR 3 =, OPERATOR 4 >=, OPERATOR 5 >, FUNCTION 1 %1$s_cmp(%1$s, %1$s);
        COMMENT ON OPERATOR CLASS %1$s_ops USING btree IS 'orders sketches by their bytes, for DISTINCT and GROUP BY';
        CREATE OPERATOR CLASS %1$s_ops DEFAULT FOR TYPE %1$s USING hash AS OPERATOR 1 =, FUNCTION 1 %1$s_hashcode(%1$s);
        COMMENT ON OPERATOR CLASS %1$s_ops USING hash IS 'hashes sketches by their bytes, for DISTINCT and GROUP BY';

        CREATE CAST (bytea AS %1$s) WITH FUNCTION %1$s_from_bytea(bytea);
        COMMENT ON CAST (bytea AS %1$s) IS 'checks the bytes';
        CREATE CAST (%1$s AS bytea) WITHOUT FUNCTION;
        COMMENT ON CAST (%1$s AS bytea) IS 'the stored bytes, unchecked';

        CREATE FUNCTION %1$s_merge(a %1$s, b %1$s) RETURNS %1$s
            AS 'MODULE_PATHNAME', 'pg_sketch_%1$s_merge' LANGUAGE C IMMUTABLE PARALLEL SAFE COST 100;
        COMMENT ON FUNCTION %1$s_merge IS 'the sketch of the values in either; a NULL side is skipped';
        CREATE OPERATOR || (LEFTARG = %1$s, RIGHTARG = %1$s, FUNCTION = %1$s_merge);
        COMMENT ON OPERATOR || (%1$s, %1$s) IS 'merges two sketches';

        -- Without these, PostgreSQL would join the sketch's hex to the text.
        CREATE OPERATOR || (LEFTARG = %1$s, RIGHTARG = text, FUNCTION = %1$s_concatenate);
        COMMENT ON OPERATOR || (%1$s, text) IS 'raises an error; use %1$s_add';
        CREATE OPERATOR || (LEFTARG = text, RIGHTARG = %1$s, FUNCTION = %1$s_concatenate);
        COMMENT ON OPERATOR || (text, %1$s) IS 'raises an error; use %1$s_add';

        CREATE FUNCTION sketch_info(sketch %1$s, OUT type text, OUT version integer, OUT parameters jsonb,
                OUT encoding text, OUT hash text, OUT value_class text, OUT bytes integer)
            AS 'MODULE_PATHNAME', 'pg_sketch_info' LANGUAGE C IMMUTABLE STRICT PARALLEL SAFE;
        COMMENT ON FUNCTION sketch_info(%1$s) IS 'what a sketch records about itself';
    $sql$, sketch);
END
$$;

-- Declares an aggregate over the state of one sketch type.
CREATE PROCEDURE sketch.declare_aggregate(
    signature text, sketch text, step text, finish text, description text)
LANGUAGE plpgsql AS $$
DECLARE
    moving text := CASE WHEN (sketch, step) = ('hll', 'merge_step') THEN
        ', MSTYPE = internal, MSFUNC = hll_window_push, MINVFUNC = hll_window_pop, MFINALFUNC = hll_window_' || finish END;
BEGIN
    -- SSPACE caps the groups that hash aggregation holds at once. A bloom takes its full size early, so it counts that;
    -- the others count something between a small state and a full one.
    EXECUTE format($sql$
        CREATE AGGREGATE %1$s (STYPE = internal, SSPACE = %2$s, SFUNC = %3$s_%4$s, FINALFUNC = %3$s_%5$s,
            COMBINEFUNC = %3$s_combine, SERIALFUNC = %3$s_serialize, DESERIALFUNC = %3$s_deserialize, PARALLEL = SAFE %6$s);
        COMMENT ON AGGREGATE %1$s IS %7$L;
    $sql$, signature, CASE sketch WHEN 'hll' THEN 2048 WHEN 'topk' THEN 65536 ELSE 1300000 END, sketch, step, finish, moving, description);
END
$$;
