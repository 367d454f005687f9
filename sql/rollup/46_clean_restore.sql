-- A restore with --clean takes a rollup apart one statement at a time: its triggers, then its indexes, then its views
-- and tables and those of its source, in any order. Nothing announces such a restore, and any session can have its
-- settings. So these only ever let through what a statement asks for by name.

CREATE OR REPLACE FUNCTION sketch_internal.note_restores_drop(r sketch_internal.rollup, kind text) RETURNS void
  LANGUAGE plpgsql AS $$
DECLARE
  backend text := pg_backend_pid() || ' ';
BEGIN
  UPDATE sketch_internal.source_tree
  SET dropped = ARRAY(SELECT mark FROM unnest(dropped) mark WHERE mark ^@ backend UNION SELECT backend || kind)
  WHERE rollup_id = r.id;
END $$;
COMMENT ON FUNCTION sketch_internal.note_restores_drop IS
  'remembers that this session, with the settings of a restore, dropped a trigger or an index of a rollup';

CREATE OR REPLACE FUNCTION sketch_internal.is_being_replaced(r sketch_internal.rollup) RETURNS boolean
  STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN sketch_internal.is_restoring() AND EXISTS (
    SELECT FROM sketch_internal.source_tree
    WHERE rollup_id = r.id AND dropped @> ARRAY[pg_backend_pid() || ' trigger', pg_backend_pid() || ' index']);
END $$;
COMMENT ON FUNCTION sketch_internal.is_being_replaced IS 'whether this session has begun to take a rollup apart';

CREATE OR REPLACE FUNCTION sketch_internal.give_way_to_restore(r sketch_internal.rollup) RETURNS void
  LANGUAGE plpgsql AS $$
BEGIN
  -- The parts of any two databases' first rollups have the same names, but their triggers are on different tables.
  IF NOT sketch_internal.is_being_replaced(r) THEN
    RAISE dependent_objects_still_exist USING
      MESSAGE = format('cannot drop a part of rollup "%s" for a dump that does not hold that rollup', r.name),
      HINT = format('Restore into a new database, or first call sketch.drop_rollup(%L).', r.name);
  END IF;
  -- Its next statements drop the other parts, and would fail to find them.
  PERFORM sketch_internal.forget_rollup(r);
END $$;
COMMENT ON FUNCTION sketch_internal.give_way_to_restore IS 'lets a restore drop the first view or table of a rollup';

CREATE OR REPLACE FUNCTION sketch_internal.drop_parts_unknown_to_dump(stored regclass) RETURNS void
  LANGUAGE plpgsql AS $$
DECLARE
  rollup_id integer := sketch_internal.rollup_of_part(stored::text);
  definition text := format('%s(%s)', sketch_internal.definition_name(rollup_id), stored);
BEGIN
  IF rollup_id IS NULL OR EXISTS (SELECT FROM sketch_internal.rollup WHERE id = rollup_id) THEN
    RETURN;
  END IF;
  IF stored::text ~ '\d_notes$' AND EXISTS (SELECT FROM pg_inherits WHERE inhparent = stored) THEN
    EXECUTE format('DROP TABLE IF EXISTS sketch_store.rollup_%s_tenant_notes', rollup_id);
  END IF;
  IF to_regprocedure(definition) IS NOT NULL THEN
    PERFORM sketch_internal.drop_objects(array_agg(kind) || text 'FUNCTION', array_agg(identity) || definition, false)
    FROM sketch_internal.fronts_named('') WHERE level IS NULL AND owner = sketch_internal.owner_of(stored)
      AND rollup = sketch_internal.published_definition(rollup_id, sketch_internal.owner_of(stored))
                   #>> '{rollup,name}';
    EXECUTE format('DROP TABLE IF EXISTS %1$s_changed, %1$s_grants, %1$s_totals', 'sketch_store.rollup_' || rollup_id);
  END IF;
END $$;
COMMENT ON FUNCTION sketch_internal.drop_parts_unknown_to_dump IS
  'before a table of a forgotten rollup is dropped, drops the parts on it that a dump of 0.1.0 does not name';

CREATE OR REPLACE FUNCTION sketch_internal.before_function_drop() RETURNS event_trigger LANGUAGE sketch_definer AS $$
DECLARE
  named text := substring(
    current_query() FROM '(?n)^DROP FUNCTION (.*)\(starts [a-z ]+, ends [a-z ]+, filter jsonb\);$');
BEGIN
  IF named IS NOT NULL AND sketch_internal.is_restoring() AND sketch_internal.caller_owns('sketch_internal.rollup') THEN
    EXECUTE coalesce((
      SELECT format('CREATE FUNCTION %s(timestamptz, timestamptz, jsonb) RETURNS integer RETURN 0', id::regproc)
      FROM sketch_internal.fronts_named('') JOIN pg_proc f ON f.oid = id
      WHERE kind = 'FUNCTION' AND f.pronargs = 4 AND id::regproc::text = named), 'SELECT');
  END IF;
END $$;
COMMENT ON FUNCTION sketch_internal.before_function_drop IS
  'gives a dump of 0.1.0 a function to drop, where it names one that has since gained an argument';

CREATE EVENT TRIGGER pg_sketch_before_function_drop ON ddl_command_start WHEN tag IN ('DROP FUNCTION')
  EXECUTE FUNCTION sketch_internal.before_function_drop();
COMMENT ON EVENT TRIGGER pg_sketch_before_function_drop IS 'lets a dump of 0.1.0 replace a rollup that was updated';
