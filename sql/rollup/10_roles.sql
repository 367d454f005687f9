-- The caller of a function, and statements that run as another role.

CREATE OR REPLACE FUNCTION sketch_internal.caller() RETURNS oid
  STABLE LANGUAGE c AS 'MODULE_PATHNAME', 'pg_sketch_caller';
COMMENT ON FUNCTION sketch_internal.caller IS 'the role that called the innermost sketch_definer function';

CREATE OR REPLACE FUNCTION sketch_internal.caller_search_path() RETURNS text
  STABLE LANGUAGE c AS 'MODULE_PATHNAME', 'pg_sketch_caller_search_path';
COMMENT ON FUNCTION sketch_internal.caller_search_path IS 'the search_path of that role';

CREATE OR REPLACE FUNCTION sketch_internal.called_by_extension() RETURNS boolean
  STABLE LANGUAGE c AS 'MODULE_PATHNAME', 'pg_sketch_called_by_extension';
COMMENT ON FUNCTION sketch_internal.called_by_extension IS 'whether another sketch_definer function caused this call';

CREATE OR REPLACE FUNCTION sketch_internal.query_as(
  runner oid, query text, latest boolean DEFAULT false, hides_errors boolean DEFAULT false
) RETURNS SETOF record STABLE STRICT LANGUAGE sketch_as_role AS $$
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

CREATE OR REPLACE FUNCTION sketch_internal.change_as(runner oid, query text) RETURNS SETOF record
  STRICT LANGUAGE sketch_as_role AS $$
BEGIN
  RETURN QUERY EXECUTE query;
END $$;
COMMENT ON FUNCTION sketch_internal.change_as IS 'runs, as a role, a statement that writes and returns rows';

CREATE OR REPLACE FUNCTION sketch_internal.execute_as(runner oid, statements text) RETURNS void
  STRICT LANGUAGE sketch_as_role AS $$
BEGIN
  EXECUTE statements;
END $$;
COMMENT ON FUNCTION sketch_internal.execute_as IS 'runs statements as a role';

CREATE OR REPLACE FUNCTION sketch_internal.owner_of(relation regclass) RETURNS oid STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN (SELECT relowner FROM pg_class WHERE oid = relation);
END $$;
COMMENT ON FUNCTION sketch_internal.owner_of IS 'the owner of a table; a rollup belongs to the owner of its source';

CREATE OR REPLACE FUNCTION sketch_internal.revoke_all(relation regclass) RETURNS void LANGUAGE plpgsql AS $$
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

CREATE OR REPLACE FUNCTION sketch_internal.protect_table(relation regclass) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
  PERFORM sketch_internal.revoke_all(relation);
  EXECUTE format('ALTER TABLE %s ENABLE ROW LEVEL SECURITY', relation);
  IF NOT EXISTS (SELECT FROM pg_index WHERE indrelid = relation AND indisprimary) THEN
    EXECUTE format('ALTER TABLE %s REPLICA IDENTITY FULL', relation);
  END IF;
END $$;
COMMENT ON FUNCTION sketch_internal.protect_table IS
  'hides a new table from default privileges and pg_read_all_data, and makes it fit for a publication';

CREATE OR REPLACE FUNCTION sketch_internal.caller_owns(relation regclass) RETURNS boolean STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN pg_has_role(sketch_internal.caller(), sketch_internal.owner_of(relation), 'USAGE') IS TRUE;
END $$;
COMMENT ON FUNCTION sketch_internal.caller_owns IS 'whether the caller has the rights of a relation''s owner';

CREATE OR REPLACE FUNCTION sketch_internal.refuse_change() RETURNS trigger LANGUAGE sketch_definer AS $$
BEGIN
  RAISE insufficient_privilege USING MESSAGE = format('table %s is append-only', tg_relid::regclass),
    HINT = 'Make the call again: it adds a new entry and keeps the old.';
END $$;
COMMENT ON FUNCTION sketch_internal.refuse_change IS 'keeps even a superuser from changing a record by accident';

CREATE OR REPLACE FUNCTION sketch_internal.is_restoring() RETURNS boolean
  STABLE LANGUAGE c AS 'MODULE_PATHNAME', 'pg_sketch_is_restoring';
COMMENT ON FUNCTION sketch_internal.is_restoring IS 'whether the caller has the settings that a dump starts with';
