-- What pg_dump reads through the table sketch_store.catalog.

CREATE OR REPLACE FUNCTION sketch_internal.require_dumpable() RETURNS void STABLE LANGUAGE plpgsql AS $$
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

CREATE OR REPLACE FUNCTION sketch_internal.rows_to_await(r sketch_internal.rollup) RETURNS jsonb
  STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN coalesce(r.awaited_rows, (
    SELECT jsonb_object_agg(relation, rows) FILTER (WHERE rows > 0) FROM (
      -- Totals are few, and a bucket that had only some of them would pass for whole.
      SELECT identity::regclass, CASE WHEN identity = sketch_internal.store(r, 'totals') THEN 1e18::bigint ELSE 1000 END
      FROM sketch_internal.stored_parts(r.id) WHERE kind = 'TABLE'
      UNION ALL SELECT unnest(sketch_internal.descendants(ARRAY[r.source])), 1
    ) tables(relation, most), sketch_internal.rows_up_to(relation, most) rows));
END $$;
COMMENT ON FUNCTION sketch_internal.rows_to_await IS 'how a restore can tell that a dump left out the rows of a table';

CREATE OR REPLACE FUNCTION sketch_store.dump_catalog() RETURNS TABLE (relation text, entry json, version text)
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
    WHERE relnamespace = 'sketch_internal'::regnamespace AND relkind = 'r' AND relname <> 'measure_kind'
    -- A restore begins a rollup at the one, and completes it at the other.
    ORDER BY relname <> 'rollup', relname = 'source_tree', relname
  LOOP
    RETURN QUERY EXECUTE format(
      'SELECT %1$L::text, %2$s, text ''@version@'' FROM sketch_internal.%1$I t WHERE %3$s', catalog,
      CASE catalog
        WHEN 'rollup' THEN $sql$ (to_jsonb(t) || jsonb_build_object(
                                    'awaited_rows', sketch_internal.rows_to_await(t)))::json $sql$
        ELSE 'to_json(t)' END,
      CASE catalog
        WHEN 'reader' THEN 'role IN (SELECT oid FROM pg_roles)'
        WHEN 'member' THEN 'relation IN (SELECT oid FROM pg_class)'
        WHEN 'renamed_enum' THEN $sql$ type IN (SELECT oid FROM pg_type WHERE typtype = 'e'
                                                AND NOT pg_is_other_temp_schema(typnamespace)) $sql$
        WHEN 'damage' THEN $sql$ relation IN (SELECT oid FROM pg_class WHERE relpersistence <> 't')
                                 AND ($1 OR sketch_internal.caller_owns(relation)) $sql$
        ELSE 'true' END) USING reads_all;
    has_entries := has_entries OR FOUND;
  END LOOP;
  RETURN QUERY SELECT sequencename::text COLLATE "default", to_json(last_value), text '@version@' FROM pg_sequences
               WHERE has_entries AND schemaname = 'sketch_internal' AND last_value IS NOT NULL;
END $$;
COMMENT ON FUNCTION sketch_store.dump_catalog IS 'the rows and sequence values of schema sketch_internal, for pg_dump';
