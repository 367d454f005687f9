
-- pg_dump copies an extension's tables with its user's rights, so a private one would fail every ordinary role's dump.
-- It is given this table instead, which is always empty: reading adds the catalog's rows, and writing puts them back.

CREATE TABLE sketch_store.catalog (relation text, entry json, CONSTRAINT stays_empty CHECK (false));
COMMENT ON TABLE sketch_store.catalog IS 'how the rows of schema sketch_internal pass through a dump';
SELECT sketch_internal.revoke_all('sketch_store.catalog');
GRANT SELECT, INSERT ON sketch_store.catalog TO PUBLIC;
SELECT pg_catalog.pg_extension_config_dump('sketch_store.catalog',
                                           'WHERE false UNION ALL SELECT * FROM sketch_store.dump_catalog()');

CREATE FUNCTION sketch_internal.require_dumpable() RETURNS void STABLE LANGUAGE plpgsql AS $$
BEGIN
  IF EXISTS (SELECT FROM sketch_internal.rollup r WHERE sketch_internal.may_manage(r) IS NOT TRUE) OR EXISTS (
    SELECT FROM (SELECT of_rollup, owner FROM sketch_internal.ledger
                 UNION SELECT of_rollup, owner FROM sketch_internal.erasure
                 UNION SELECT of_rollup, owner FROM sketch_internal.erasure_bucket OFFSET 0) records
    WHERE sketch_internal.may_read_record(of_rollup, owner) IS NOT TRUE
  ) THEN
    RAISE insufficient_privilege USING
      MESSAGE = 'permission denied to dump the rollups, ledger entries or erasures of other roles',
      HINT = 'Dump as a member of their owners, or as a role with pg_read_all_data and BYPASSRLS.';
  END IF;
END $$;
COMMENT ON FUNCTION sketch_internal.require_dumpable IS 'refuses a dump that would have to leave something out';

CREATE FUNCTION sketch_store.dump_catalog() RETURNS TABLE (relation text, entry json)
  STABLE LANGUAGE sketch_definer AS $$
DECLARE
  reads_all boolean := pg_has_role(sketch_internal.caller(), 'pg_read_all_data', 'USAGE')
    AND (SELECT rolsuper OR rolbypassrls FROM pg_roles WHERE oid = sketch_internal.caller());
  catalog name;
  has_entries boolean := false;
BEGIN
  PERFORM sketch_internal.require_dumpable() WHERE NOT reads_all;
  FOR catalog IN
    SELECT relname FROM pg_class
    WHERE relnamespace = 'sketch_internal'::regnamespace AND relkind = 'r' AND relname <> 'measure_kind' ORDER BY 1
  LOOP
    RETURN QUERY EXECUTE format('SELECT %1$L::text, to_json(t) FROM sketch_internal.%1$I t WHERE %2$s', catalog,
      CASE catalog
        WHEN 'reader' THEN 'role IN (SELECT oid FROM pg_roles)'
        WHEN 'damage' THEN $sql$ relation IN (SELECT oid FROM pg_class WHERE relpersistence <> 't')
                                 AND ($1 OR sketch_internal.caller_owns(relation)) $sql$
        ELSE 'true' END) USING reads_all;
    has_entries := has_entries OR FOUND;
  END LOOP;
  RETURN QUERY SELECT sequencename::text COLLATE "default", to_json(last_value) FROM pg_sequences
               WHERE has_entries AND schemaname = 'sketch_internal' AND last_value IS NOT NULL;
END $$;
COMMENT ON FUNCTION sketch_store.dump_catalog IS 'the rows and sequence values of schema sketch_internal, for pg_dump';
GRANT EXECUTE ON FUNCTION sketch_store.dump_catalog TO PUBLIC;

CREATE FUNCTION sketch_internal.restore_entry() RETURNS trigger LANGUAGE sketch_definer AS $$
DECLARE
  target regclass := format('sketch_internal.%I', NEW.relation);
BEGIN
  IF NOT pg_has_role(sketch_internal.caller(), sketch_internal.owner_of(target), 'USAGE') THEN
    RAISE insufficient_privilege USING MESSAGE = 'permission denied to restore the catalog of pg_sketch',
      HINT = 'Restore as a superuser.';
  ELSIF json_typeof(NEW.entry) = 'number' THEN
    PERFORM setval(target, greatest(NEW.entry::text::bigint, pg_sequence_last_value(target)));
    RETURN NULL;
  END IF;

  -- The whole catalog loads in one statement, which a role or table that was left out of the dump must not fail.
  IF NEW.relation = 'reader' AND to_regrole(NEW.entry ->> 'role') IS NULL THEN
    RAISE WARNING 'role % does not exist, so its grant on a rollup is not restored', NEW.entry ->> 'role';
    RETURN NULL;
  ELSIF NEW.relation = 'damage' AND to_regclass(NEW.entry ->> 'relation') IS NULL THEN
    RETURN NULL;
  ELSIF NEW.relation = 'source_tree' THEN
    NEW.entry := NEW.entry::jsonb || jsonb_build_object('departed', ARRAY(
      SELECT name FROM json_array_elements_text(NEW.entry -> 'departed') name WHERE to_regclass(name) IS NOT NULL));
  END IF;
  EXECUTE format('INSERT INTO %1$s OVERRIDING SYSTEM VALUE SELECT * FROM json_populate_record(NULL::%1$s, $1)', target)
  USING NEW.entry;

  -- After --disable-triggers they would no longer fire in logical replication.
  IF NEW.relation = 'source_tree' THEN
    PERFORM sketch_internal.enable_triggers(r, sketch_internal.descendants(ARRAY[r.source]))
    FROM sketch_internal.rollup r WHERE r.id = (NEW.entry ->> 'rollup_id')::integer;
  END IF;
  RETURN NULL;
END $$;
COMMENT ON FUNCTION sketch_internal.restore_entry IS 'puts a row of dump_catalog back where it came from';

CREATE TRIGGER restore_entry BEFORE INSERT ON sketch_store.catalog
  FOR EACH ROW EXECUTE FUNCTION sketch_internal.restore_entry();
ALTER TABLE sketch_store.catalog ENABLE ALWAYS TRIGGER restore_entry;
COMMENT ON TRIGGER restore_entry ON sketch_store.catalog IS 'restores the catalog';
