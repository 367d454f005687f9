
-- Who runs what. A call into schema sketch runs as the extension's owner, who alone can touch the catalog. Every
-- statement on a user's table, or on a rollup's own, is handed down to that table's owner.

CREATE SCHEMA sketch_internal;
COMMENT ON SCHEMA sketch_internal IS 'pg_sketch: the catalog of rollups and the code behind schema sketch';

CREATE SCHEMA sketch_store;
COMMENT ON SCHEMA sketch_store IS
  'pg_sketch: the tables of each rollup, and the helpers that any role must be able to name';
GRANT USAGE ON SCHEMA sketch_store TO PUBLIC;

-- pg_upgrade can carry a language over only if its validator is dumped with it, which PL/pgSQL's own is not.
CREATE FUNCTION sketch_internal.validator(function oid) RETURNS void
  STRICT LANGUAGE c AS '$libdir/plpgsql', 'plpgsql_validator';
COMMENT ON FUNCTION sketch_internal.validator IS 'validator of languages sketch_definer and sketch_as_role';

-- SECURITY DEFINER forgets who called, and session_user is the wrong answer inside another role's function.
CREATE FUNCTION sketch_internal.definer_handler() RETURNS language_handler
  LANGUAGE c AS 'MODULE_PATHNAME', 'pg_sketch_definer_handler';
COMMENT ON FUNCTION sketch_internal.definer_handler IS 'call handler of language sketch_definer';
CREATE LANGUAGE sketch_definer HANDLER sketch_internal.definer_handler VALIDATOR sketch_internal.validator;
COMMENT ON LANGUAGE sketch_definer IS
  'PL/pgSQL that runs as its owner, with a pinned search_path, and knows its caller';

CREATE FUNCTION sketch_internal.as_role_handler() RETURNS language_handler
  LANGUAGE c AS 'MODULE_PATHNAME', 'pg_sketch_as_role_handler';
COMMENT ON FUNCTION sketch_internal.as_role_handler IS 'call handler of language sketch_as_role';
CREATE LANGUAGE sketch_as_role HANDLER sketch_internal.as_role_handler VALIDATOR sketch_internal.validator;
COMMENT ON LANGUAGE sketch_as_role IS
  'PL/pgSQL that a superuser runs as the role in its first argument, as a restricted operation';

CREATE FUNCTION sketch_internal.caller() RETURNS oid
  STABLE LANGUAGE c AS 'MODULE_PATHNAME', 'pg_sketch_caller';
COMMENT ON FUNCTION sketch_internal.caller IS 'the role that called the innermost sketch_definer function';

CREATE FUNCTION sketch_internal.caller_search_path() RETURNS text
  STABLE LANGUAGE c AS 'MODULE_PATHNAME', 'pg_sketch_caller_search_path';
COMMENT ON FUNCTION sketch_internal.caller_search_path IS 'the search_path of that role';

CREATE FUNCTION sketch_internal.called_by_extension() RETURNS boolean
  STABLE LANGUAGE c AS 'MODULE_PATHNAME', 'pg_sketch_called_by_extension';
COMMENT ON FUNCTION sketch_internal.called_by_extension IS 'whether another sketch_definer function caused this call';

CREATE FUNCTION sketch_internal.query_as(runner oid, query text, latest boolean DEFAULT false,
                                         hides_errors boolean DEFAULT false) RETURNS SETOF record
  STABLE STRICT LANGUAGE sketch_as_role AS $$
BEGIN
  IF NOT hides_errors THEN
    RETURN QUERY EXECUTE query;
    RETURN;
  END IF;
  BEGIN
    RETURN QUERY EXECUTE query;
  EXCEPTION WHEN OTHERS THEN
    -- Sketches that are damaged or will not merge quote no row, and nor does a query that fails without reading any.
    IF SQLSTATE IN ('XX001', '22000') THEN
      RAISE;
    END IF;
    EXECUTE format('SELECT FROM (%s) unread WHERE false', query);
    RAISE 'could not read the rollup' USING ERRCODE = SQLSTATE,
      DETAIL = 'The cause is not shown, because it may quote a row of the source.',
      HINT = 'The rollup''s owner sees it by making the same call.';
  END;
END $$;
COMMENT ON FUNCTION sketch_internal.query_as IS
  'reads as a role, under the snapshot of the calling statement or, if latest, under a new one at any isolation level';

CREATE FUNCTION sketch_internal.change_as(runner oid, query text) RETURNS SETOF record
  STRICT LANGUAGE sketch_as_role AS $$
BEGIN
  RETURN QUERY EXECUTE query;
END $$;
COMMENT ON FUNCTION sketch_internal.change_as IS 'runs, as a role, a statement that writes and returns rows';

CREATE FUNCTION sketch_internal.execute_as(runner oid, statements text) RETURNS void
  STRICT LANGUAGE sketch_as_role AS $$
BEGIN
  EXECUTE statements;
END $$;
COMMENT ON FUNCTION sketch_internal.execute_as IS 'runs statements as a role';

CREATE FUNCTION sketch_internal.owner_of(relation regclass) RETURNS oid STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN (SELECT relowner FROM pg_class WHERE oid = relation);
END $$;
COMMENT ON FUNCTION sketch_internal.owner_of IS 'the owner of a table; a rollup belongs to the owner of its source';

CREATE FUNCTION sketch_internal.revoke_all(relation regclass) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  holder text;
BEGIN
  FOR holder IN
    SELECT DISTINCT CASE a.grantee WHEN 0 THEN 'PUBLIC' ELSE a.grantee::regrole::text END
    FROM pg_class c, aclexplode(c.relacl) a WHERE c.oid = relation AND a.grantee <> c.relowner
  LOOP
    EXECUTE format('REVOKE ALL ON %s FROM %s', relation, holder);
  END LOOP;
END $$;
COMMENT ON FUNCTION sketch_internal.revoke_all IS 'takes back what default privileges granted on a new relation';

CREATE FUNCTION sketch_internal.protect_table(relation regclass) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
  PERFORM sketch_internal.revoke_all(relation);
  EXECUTE format('ALTER TABLE %s ENABLE ROW LEVEL SECURITY', relation);
  IF NOT EXISTS (SELECT FROM pg_index WHERE indrelid = relation AND indisprimary) THEN
    EXECUTE format('ALTER TABLE %s REPLICA IDENTITY FULL', relation);
  END IF;
END $$;
COMMENT ON FUNCTION sketch_internal.protect_table IS
  'hides a new table from default privileges and pg_read_all_data, and makes it fit for a publication';

-- A role that can create in the extension's schema could overload a call that takes any type, and so run as a
-- rollup's owner. Rollups call these twins; every other call into that schema gives its exact argument types.
CREATE AGGREGATE sketch_store.hll_add_agg(value anycompatible, log2m integer) (
  STYPE = internal, SSPACE = 2048, SFUNC = hll_add_step, FINALFUNC = hll_finish,
  COMBINEFUNC = hll_combine, SERIALFUNC = hll_serialize, DESERIALFUNC = hll_deserialize, PARALLEL = SAFE);
COMMENT ON AGGREGATE sketch_store.hll_add_agg(anycompatible, integer) IS 'hll_add_agg, where no one can overload it';

CREATE FUNCTION sketch_store.hll_add(sketch hll, value anycompatible) RETURNS hll
  IMMUTABLE PARALLEL SAFE COST 100 LANGUAGE c AS 'MODULE_PATHNAME', 'pg_sketch_hll_add';
COMMENT ON FUNCTION sketch_store.hll_add IS 'hll_add, where no one can overload it';

CREATE FUNCTION sketch_store.sketch_keyed(value anycompatible, key text) RETURNS sketch_hash
  IMMUTABLE PARALLEL SAFE LANGUAGE c AS 'MODULE_PATHNAME', 'pg_sketch_keyed';
COMMENT ON FUNCTION sketch_store.sketch_keyed IS 'sketch_keyed, where no one can overload it';
