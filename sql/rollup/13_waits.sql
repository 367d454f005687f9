-- Who waits for this transaction.

CREATE OR REPLACE FUNCTION sketch_internal.locks_on(relations regclass[]) RETURNS TABLE (pid integer, granted boolean)
  LANGUAGE plpgsql AS $$
BEGIN
  RETURN QUERY SELECT l.pid, l.granted FROM pg_locks l WHERE relation = ANY (relations) AND mode <> 'AccessShareLock'
    AND database = (SELECT oid FROM pg_database WHERE datname = current_database());
END $$;
COMMENT ON FUNCTION sketch_internal.locks_on IS 'the backends that are changing some tables, or waiting to';

CREATE OR REPLACE FUNCTION sketch_internal.holds_up(backends integer[]) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
  RETURN EXISTS (
    WITH RECURSIVE waited_for(pid) AS (
      SELECT unnest(pg_blocking_pids(pid)) FROM unnest(backends) pid
      UNION SELECT unnest(pg_blocking_pids(pid)) FROM waited_for)
    SELECT FROM waited_for WHERE pid = pg_backend_pid());
END $$;
COMMENT ON FUNCTION sketch_internal.holds_up IS 'whether any of some backends waits for this one, even through others';

CREATE OR REPLACE FUNCTION sketch_internal.has_given_way() RETURNS boolean
  LANGUAGE c AS 'MODULE_PATHNAME', 'pg_sketch_has_given_way';
COMMENT ON FUNCTION sketch_internal.has_given_way IS 'true once, after the running call has started again for a lock';

-- Starting again lets go of nothing that the transaction locked before the call.
CREATE OR REPLACE FUNCTION sketch_internal.require_no_deadlock(r sketch_internal.rollup) RETURNS void
  LANGUAGE plpgsql AS $$
BEGIN
  -- One that waits for a table of the source, and has written no row yet, holds nothing that the call needs.
  IF sketch_internal.holds_up(ARRAY(
    SELECT pid FROM sketch_internal.locks_on(sketch_internal.members(r)) GROUP BY pid HAVING bool_and(granted)
    UNION SELECT pid FROM sketch_internal.locks_on(ARRAY[to_regclass(sketch_internal.store(r, 'notes'))])
  )) THEN
    RAISE deadlock_detected USING
      MESSAGE = format('rollup "%s" must wait for a writer that is waiting for this transaction', r.name),
      HINT = 'Make the call in a transaction of its own.';
  END IF;
END $$;
COMMENT ON FUNCTION sketch_internal.require_no_deadlock IS 'makes the caller the victim, and not a writer';
