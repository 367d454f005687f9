-- Takes every lock before changing anything. It waits long for one only while it holds no other, and else gives them
-- all back, so that no one becomes the victim of a deadlock with it.
DO $$
DECLARE
  own_timeout text := current_setting('lock_timeout');
  deadline timestamptz := clock_timestamp() + nullif(own_timeout, '0')::interval;
  brief integer := (
    SELECT greatest(1, least(200, setting::integer / 5)) FROM pg_settings WHERE name = 'deadlock_timeout');
  patience integer := brief;
  wanted record;
  contested oid;
BEGIN
  LOOP
    BEGIN
      FOR wanted IN
        -- LOCK would go on to the tables under a view, with the rights of its owner.
        SELECT oid, format(CASE WHEN relkind = 'v' THEN 'ALTER VIEW %s OWNER TO %s'
                                WHEN relname ~ '^rollup_\d' THEN 'LOCK %s IN SHARE ROW EXCLUSIVE MODE'
                                ELSE 'LOCK %s' END, oid::regclass, relowner::regrole) AS locking
        FROM pg_class
        WHERE (relkind = 'r' AND relnamespace IN ('sketch_internal'::regnamespace, 'sketch_store'::regnamespace)
               -- Every writer to a source holds these.
               AND relname !~ '^rollup_\d+_(tenant_)?notes$')
           OR (relkind = 'v' AND relpersistence = 'p' AND oid IN (
                 SELECT w.ev_class FROM pg_rewrite w JOIN pg_depend d ON (d.classid, d.objid) = (w.tableoid, w.oid)
                 JOIN pg_proc p ON (p.tableoid, p.oid) = (d.refclassid, d.refobjid)
                 WHERE p.pronamespace = 'sketch_internal'::regnamespace
                   AND strpos(w.ev_action::text, format(':funcid %s ', p.oid)) > 0))
        ORDER BY oid IS DISTINCT FROM contested, relkind DESC, oid
      LOOP
        PERFORM set_config('lock_timeout', CASE wanted.oid WHEN contested THEN patience ELSE brief END::text, true);
        EXECUTE wanted.locking;
      END LOOP;
      EXIT;
    EXCEPTION WHEN lock_not_available OR deadlock_detected THEN
      IF clock_timestamp() > deadline THEN
        RAISE lock_not_available USING MESSAGE = 'could not update pg_sketch within lock_timeout',
          HINT = 'A long read, a refresh or a dump is using a rollup. Try again when it has ended.';
      END IF;
      -- Readers that overlap leave no gap, so they are held up for longer each time.
      contested := wanted.oid;
      patience := greatest(1, least(patience * 1.5, 10000, 1000 * extract(epoch FROM deadline - clock_timestamp())));
      PERFORM pg_sleep(0.1 + random() * 0.4);
    END;
  END LOOP;
  PERFORM set_config('lock_timeout', own_timeout, true);

  -- They cannot be replaced, and must not run while their code is half old and half new.
  FOR wanted IN
    SELECT evtname FROM sketch.earlier_members JOIN pg_event_trigger e ON (e.tableoid, e.oid) = (classid, objid)
  LOOP
    EXECUTE format('DROP EVENT TRIGGER %I', wanted.evtname);
  END LOOP;
END $$;
