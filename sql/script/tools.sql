-- What the scripts themselves use. end.sql drops all of it that is in schema sketch.

CREATE TABLE sketch.earlier_members AS
  SELECT classid, objid FROM pg_depend
  WHERE (refclassid, refobjid, deptype)
      = ('pg_extension'::regclass, (SELECT oid FROM pg_extension WHERE extname = 'pg_sketch'), 'e');

CREATE VIEW sketch.new_members AS
  SELECT classid, objid FROM pg_depend
  WHERE (refclassid, refobjid, deptype)
      = ('pg_extension'::regclass, (SELECT oid FROM pg_extension WHERE extname = 'pg_sketch'), 'e')
  EXCEPT TABLE sketch.earlier_members;

-- A connection keeps the library that it first loaded, whatever is installed later.
DO $$
BEGIN
  CREATE FUNCTION sketch.library_version() RETURNS text LANGUAGE c AS 'MODULE_PATHNAME', 'pg_sketch_library_version';
  IF sketch.library_version() <> '@version@' THEN
    RAISE undefined_function;
  END IF;
  DROP FUNCTION sketch.library_version;
EXCEPTION WHEN undefined_function THEN
  RAISE object_not_in_prerequisite_state USING
    MESSAGE = 'this connection has loaded the library of another release of pg_sketch than @version@',
    HINT = 'Connect again and repeat the command. If the library is preloaded, restart the server first.';
END $$;

-- Declares the C function <sketch>_<suffix>, which only operators, casts and aggregates call.
-- In the other arguments, % stands for the sketch type.
CREATE PROCEDURE sketch.declare_support(
    sketch text, suffix text, arguments text, result text, symbol text DEFAULT NULL, is_strict boolean DEFAULT true)
LANGUAGE plpgsql AS $$
DECLARE
    type text := '@extschema@.' || sketch;
    signature text := format('%s_%s(%s)', type, suffix, replace(arguments, '%', type));
BEGIN
    EXECUTE format('CREATE OR REPLACE FUNCTION %s RETURNS %s AS %L, %L LANGUAGE C IMMUTABLE PARALLEL SAFE %s',
        signature, replace(result, '%', type), 'MODULE_PATHNAME',
        'pg_sketch_' || coalesce(symbol, sketch || '_' || suffix), CASE WHEN is_strict THEN 'STRICT' END);
    EXECUTE format('COMMENT ON FUNCTION %s IS %L', signature, 'internal: supports type ' || sketch);
END
$$;

-- Declares an operator, unless an earlier release has. One that someone else made is an error.
CREATE PROCEDURE sketch.declare_operator(
    name text, left_type regtype, right_type regtype, function text, description text, options text DEFAULT '')
LANGUAGE plpgsql AS $$
DECLARE
    signature text := format('%s.%s (%s, %s)', '@extschema@', name, coalesce(left_type::text, 'NONE'), right_type);
BEGIN
    IF NOT EXISTS (SELECT FROM sketch.earlier_members
                   WHERE (classid, objid) = ('pg_operator'::regclass, to_regoperator(signature))) THEN
        EXECUTE format('CREATE OPERATOR %1$s.%2$s (%3$s RIGHTARG = %4$s, FUNCTION = %1$s.%5$s %6$s)',
            '@extschema@', name, 'LEFTARG = ' || left_type::text || ',', right_type, function, options);
    END IF;
    EXECUTE format('COMMENT ON OPERATOR %s IS %L', signature, description);
END
$$;

-- Makes a sketch type, with its input and output, casts and comparisons.
CREATE PROCEDURE sketch.create_type(sketch text, storage text)
LANGUAGE plpgsql AS $$
DECLARE
    type text := '@extschema@.' || sketch;
    comparison record;
BEGIN
    EXECUTE format('CREATE TYPE %s', type);
    CALL sketch.declare_support(sketch, 'in', 'cstring, oid, integer', '%');
    CALL sketch.declare_support(sketch, 'out', '%', 'cstring', 'out');
    CALL sketch.declare_support(sketch, 'recv', 'internal, oid, integer', '%');
    CALL sketch.declare_support(sketch, 'send', '%', 'bytea', 'send');
    EXECUTE format(
        'CREATE TYPE %1$s (INPUT = %1$s_in, OUTPUT = %1$s_out, RECEIVE = %1$s_recv, SEND = %1$s_send, STORAGE = %2$s)',
        type, storage);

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
        CALL sketch.declare_operator(comparison.operator, type::regtype, type::regtype,
            sketch || '_' || comparison.suffix, 'compares the bytes of two sketches, not their counts',
            format(', COMMUTATOR = OPERATOR(%1$s.%2$s), NEGATOR = OPERATOR(%1$s.%3$s), %4$s',
                '@extschema@', comparison.commutator, comparison.negator, comparison.planning));
    END LOOP;

    CALL sketch.declare_support(sketch, 'from_bytea', 'bytea', '%');
    CALL sketch.declare_support(sketch, 'cmp', '%, %', 'integer', 'cmp');
    CALL sketch.declare_support(sketch, 'hashcode', '%', 'integer', 'hashcode');
    EXECUTE format($sql$
        CREATE OPERATOR CLASS %1$s_ops DEFAULT FOR TYPE %1$s USING btree AS
            OPERATOR 1 %2$s.<, OPERATOR 2 %2$s.<=, OPERATOR 3 %2$s.=, OPERATOR 4 %2$s.>=, OPERATOR 5 %2$s.>,
            FUNCTION 1 %1$s_cmp(%1$s, %1$s);
        COMMENT ON OPERATOR CLASS %1$s_ops USING btree IS 'orders sketches by their bytes, for DISTINCT and GROUP BY';
        CREATE OPERATOR CLASS %1$s_ops DEFAULT FOR TYPE %1$s USING hash AS
            OPERATOR 1 %2$s.=, FUNCTION 1 %1$s_hashcode(%1$s);
        COMMENT ON OPERATOR CLASS %1$s_ops USING hash IS 'hashes sketches by their bytes, for DISTINCT and GROUP BY';

        CREATE CAST (bytea AS %1$s) WITH FUNCTION %1$s_from_bytea(bytea);
        COMMENT ON CAST (bytea AS %1$s) IS 'checks the bytes';
        CREATE CAST (%1$s AS bytea) WITHOUT FUNCTION;
        COMMENT ON CAST (%1$s AS bytea) IS 'the stored bytes, unchecked';
    $sql$, type, '@extschema@');
END
$$;

-- Declares the code that every sketch type has: merging, sketch_info, and the steps of its aggregates.
CREATE PROCEDURE sketch.declare_basics(sketch text)
LANGUAGE plpgsql AS $$
DECLARE
    type regtype := '@extschema@.' || sketch;
    use_add text := format('raises an error; use %s_add', sketch);
BEGIN
    CALL sketch.declare_support(sketch, 'add_step', 'internal, anycompatible', 'internal', is_strict => false);
    CALL sketch.declare_support(sketch, 'merge_step', 'internal, %', 'internal', is_strict => false);
    CALL sketch.declare_support(sketch, 'combine', 'internal, internal', 'internal', is_strict => false);
    CALL sketch.declare_support(sketch, 'serialize', 'internal', 'bytea');
    CALL sketch.declare_support(sketch, 'deserialize', 'bytea, internal', 'internal');
    CALL sketch.declare_support(sketch, 'finish', 'internal', '%', is_strict => false);

    EXECUTE format($sql$
        CREATE OR REPLACE FUNCTION %1$s_merge(a %1$s, b %1$s) RETURNS %1$s
            AS 'MODULE_PATHNAME', 'pg_sketch_%2$s_merge' LANGUAGE C IMMUTABLE PARALLEL SAFE COST 100;
        COMMENT ON FUNCTION %1$s_merge(%1$s, %1$s) IS 'the sketch of the values in either; a NULL side is skipped';

        CREATE OR REPLACE FUNCTION %3$s.sketch_info(sketch %1$s, OUT type text, OUT version integer,
                OUT parameters jsonb, OUT encoding text, OUT hash text, OUT value_class text, OUT bytes integer)
            AS 'MODULE_PATHNAME', 'pg_sketch_info' LANGUAGE C IMMUTABLE STRICT PARALLEL SAFE;
        COMMENT ON FUNCTION %3$s.sketch_info(%1$s) IS 'what a sketch records about itself';
    $sql$, type, sketch, '@extschema@');
    CALL sketch.declare_operator('||', type, type, sketch || '_merge', 'merges two sketches');

    -- Without these, PostgreSQL would join the sketch's hex to the text.
    CALL sketch.declare_support(sketch, 'concatenate', '%, text', '%', 'refuse_concatenation', false);
    CALL sketch.declare_support(sketch, 'concatenate', 'text, %', '%', 'refuse_concatenation', false);
    CALL sketch.declare_operator('||', type, 'text', sketch || '_concatenate', use_add);
    CALL sketch.declare_operator('||', 'text', type, sketch || '_concatenate', use_add);
END
$$;

-- Declares an aggregate over the state of one sketch type, for which % stands in its signature.
CREATE PROCEDURE sketch.declare_aggregate(signature text, sketch text, step text, finish text, description text)
LANGUAGE plpgsql AS $$
DECLARE
    type text := '@extschema@.' || sketch;
    moving text := CASE WHEN (sketch, step) = ('hll', 'merge_step') THEN format(
        ', MSTYPE = internal, MSFUNC = %1$s_window_push, MINVFUNC = %1$s_window_pop, MFINALFUNC = %1$s_window_%2$s',
        type, finish) END;
BEGIN
    -- SSPACE caps the groups that hash aggregation holds at once. A bloom takes its full size early, so it counts that;
    -- the others count something between a small state and a full one.
    EXECUTE format($sql$
        CREATE OR REPLACE AGGREGATE %1$s (STYPE = internal, SSPACE = %2$s, SFUNC = %3$s_%4$s, FINALFUNC = %3$s_%5$s,
            COMBINEFUNC = %3$s_combine, SERIALFUNC = %3$s_serialize, DESERIALFUNC = %3$s_deserialize,
            PARALLEL = SAFE %6$s);
        COMMENT ON AGGREGATE %1$s IS %7$L;
    $sql$, '@extschema@.' || replace(signature, '%', type),
        CASE sketch WHEN 'hll' THEN 2048 WHEN 'topk' THEN 65536 ELSE 1300000 END,
        type, step, finish, moving, description);
END
$$;

-- For a migration, or for sketch_internal.regenerate, that appends arguments with defaults to a function. CREATE OR
-- REPLACE cannot, and DROP would take along the users' views that call it. They hold it by its OID, and the planner
-- fills in the defaults that they lack.
CREATE OR REPLACE FUNCTION sketch_internal.add_arguments(routine regprocedure, more text) RETURNS void
  LANGUAGE plpgsql AS $$
DECLARE
  draft name := 'draft_' || routine::oid;
BEGIN
  EXECUTE format('CREATE FUNCTION sketch_internal.%I(%s, %s) RETURNS %s LANGUAGE plpgsql AS ''BEGIN END''',
                 draft, pg_get_function_arguments(routine), more, pg_get_function_result(routine));
  UPDATE pg_proc SET (pronargs, pronargdefaults, proargtypes, proallargtypes, proargmodes, proargnames, proargdefaults)
    = (SELECT pronargs, pronargdefaults, proargtypes, proallargtypes, proargmodes, proargnames, proargdefaults
       FROM pg_proc WHERE (pronamespace, proname) = ('sketch_internal'::regnamespace, draft))
  WHERE oid = routine;
  EXECUTE format('DROP FUNCTION sketch_internal.%I', draft);
END $$;
COMMENT ON FUNCTION sketch_internal.add_arguments IS 'appends arguments to a function, which keeps its OID';
