-- Counts behind the horizon are in no other table, so no drop may take them along in passing.

CREATE OR REPLACE FUNCTION sketch_internal.holds_history(r sketch_internal.rollup) RETURNS boolean
  STABLE LANGUAGE plpgsql AS $$
DECLARE
  late regclass := to_regclass(sketch_internal.store(r, 'late'));
BEGIN
  IF EXISTS (SELECT FROM sketch_internal.bucket WHERE rollup_id = r.id AND ends <= r.horizon AND events > 0) THEN
    RETURN true;
  END IF;
  RETURN r.horizon > '-infinity' AND EXISTS (
    SELECT FROM sketch_internal.query_as(sketch_internal.owner_of(late), format('SELECT true FROM %s LIMIT 1', late))
      logged(found boolean));
END $$;
COMMENT ON FUNCTION sketch_internal.holds_history IS 'whether a rollup has counts behind its horizon';

CREATE OR REPLACE FUNCTION sketch_internal.refusal_to_drop(r sketch_internal.rollup, OUT message text, OUT hint text)
  STABLE LANGUAGE plpgsql AS $$
BEGIN
  message := format('cannot drop rollup "%s" along with other objects, because its counts from before %s '
                    'could not be built again', r.name, r.horizon);
  hint := format('To keep them, first have the rollup do without that column or table: see sketch.alter_rollup. '
                 'To lose them, first call sketch.drop_rollup(%L).', r.name);
END $$;
COMMENT ON FUNCTION sketch_internal.refusal_to_drop IS 'the error for a drop that cascades to history';

CREATE OR REPLACE FUNCTION sketch_internal.require_no_history(r sketch_internal.rollup) RETURNS void
  STABLE LANGUAGE plpgsql AS $$
DECLARE
  refusal record := sketch_internal.refusal_to_drop(r);
BEGIN
  IF sketch_internal.holds_history(r) THEN
    RAISE dependent_objects_still_exist USING MESSAGE = refusal.message, HINT = refusal.hint;
  END IF;
END $$;
COMMENT ON FUNCTION sketch_internal.require_no_history IS 'refuses a drop that cascades to a rollup with history';

-- A drop that cascades to the extension takes its event triggers before they can fire, and one that fires earlier is
-- not told what will go. So for the length of the statement there is a trigger that is no part of the extension.
CREATE OR REPLACE FUNCTION sketch_internal.guard_extension() RETURNS event_trigger LANGUAGE sketch_definer AS $$
DECLARE
  guard text := 'pg_sketch_guard_' || pg_backend_pid();
  refusal record;
BEGIN
  IF NOT EXISTS (
    SELECT FROM pg_extension e JOIN pg_namespace n ON n.oid = e.extnamespace, unnest(ARRAY[extowner, nspowner]) owner
    WHERE e.extname = 'pg_sketch' AND pg_has_role(sketch_internal.caller(), owner, 'USAGE')
  ) OR EXISTS (SELECT FROM pg_event_trigger WHERE evtname = guard) THEN
    RETURN;
  END IF;
  SELECT (sketch_internal.refusal_to_drop(r)).* INTO refusal FROM sketch_internal.rollup r
  WHERE sketch_internal.holds_history(r) ORDER BY r.id LIMIT 1;
  IF NOT FOUND THEN
    RETURN;
  END IF;
  -- The bootstrap superuser owns it, since DROP OWNED spares that role alone.
  EXECUTE format($sql$
    CREATE FUNCTION pg_temp.%1$I() RETURNS event_trigger SECURITY DEFINER SET search_path = pg_catalog, pg_temp
      SET client_min_messages = warning LANGUAGE plpgsql AS %2$L;
    CREATE EVENT TRIGGER %1$I ON ddl_command_end WHEN tag IN (%3$L) EXECUTE FUNCTION pg_temp.%1$I();
    ALTER EVENT TRIGGER %1$I ENABLE ALWAYS;
    ALTER EVENT TRIGGER %1$I OWNER TO %4$s; ALTER FUNCTION pg_temp.%1$I() OWNER TO %4$s $sql$,
    guard, format($body$
      BEGIN
        IF NOT EXISTS (SELECT FROM pg_extension WHERE extname = 'pg_sketch') THEN
          RAISE dependent_objects_still_exist USING MESSAGE = %L, HINT = %L;
        END IF;
        DROP FUNCTION pg_temp.%I() CASCADE;
      END $body$, refusal.message, refusal.hint, guard),
    tg_tag, (SELECT nspowner::regrole FROM pg_namespace WHERE nspname = 'pg_catalog'));
END $$;
COMMENT ON FUNCTION sketch_internal.guard_extension IS
  'has the running statement fail if it drops the extension while a rollup holds history';

CREATE EVENT TRIGGER pg_sketch_guard_extension ON ddl_command_start WHEN tag IN ('DROP SCHEMA', 'DROP OWNED')
  EXECUTE FUNCTION sketch_internal.guard_extension();
ALTER EVENT TRIGGER pg_sketch_guard_extension ENABLE ALWAYS;
COMMENT ON EVENT TRIGGER pg_sketch_guard_extension IS 'keeps a drop from cascading to the extension and its history';
