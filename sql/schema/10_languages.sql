-- Who runs what. A call into schema sketch runs as the extension's owner, who alone can touch the catalog. Every
-- statement on a user's table, or on a rollup's own, is handed down to that table's owner.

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
