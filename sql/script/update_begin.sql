-- Takes every lock before changing anything. It gives them all back rather than wait long for one, so that no reader
-- queues behind it for long or becomes the victim of a deadlock. Writers to a source need none of these.
DO $$
DECLARE
  patience interval := nullif(current_setting('lock_timeout'), '0');
  own_timeout text := current_setting('lock_timeout');
  began_at timestamptz := clock_timestamp();
  name text;
BEGIN
  PERFORM set_config('lock_timeout', greatest(1, least(200, setting::integer / 5))::text, true)
  FROM pg_settings s WHERE s.name = 'deadlock_timeout';
  LOOP
    BEGIN
      EXECUTE (SELECT format('LOCK %s', string_agg(oid::regclass::text, ', ' ORDER BY relkind DESC, oid)) FROM pg_class
        WHERE (relnamespace = 'sketch_internal'::regnamespace AND relkind = 'r')
           OR oid = 'sketch_store.catalog'::regclass
           OR (relkind = 'v' AND relpersistence = 'p' AND oid IN (
             SELECT w.ev_class FROM pg_rewrite w JOIN pg_depend d ON (d.classid, d.objid) = (w.tableoid, w.oid)
             JOIN pg_proc p ON (p.tableoid, p.oid) = (d.refclassid, d.refobjid)
             WHERE p.pronamespace = 'sketch_internal'::regnamespace)));
      EXIT;
    EXCEPTION WHEN lock_not_available OR deadlock_detected THEN
      IF clock_timestamp() - began_at > patience THEN
        RAISE lock_not_available USING MESSAGE = 'could not update pg_sketch within lock_timeout',
          HINT = 'A long read, a refresh or a dump is using a rollup. Try again when it has ended.';
      END IF;
      PERFORM pg_sleep(0.1 + random() * 0.4);
    END;
  END LOOP;
  PERFORM set_config('lock_timeout', own_timeout, true);

  -- They cannot be replaced, and must not run while their code is half old and half new.
  FOR name IN
    SELECT evtname FROM sketch.earlier_members JOIN pg_event_trigger e ON (e.tableoid, e.oid) = (classid, objid)
  LOOP
    EXECUTE format('DROP EVENT TRIGGER %I', name);
  END LOOP;
END $$;
