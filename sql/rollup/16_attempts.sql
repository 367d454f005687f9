-- A call into schema sketch is started again, with what it did rolled back, for the reasons that these give it.

CREATE OR REPLACE FUNCTION sketch_internal.brief_wait() RETURNS integer
  LANGUAGE c AS 'MODULE_PATHNAME', 'pg_sketch_give_way';
COMMENT ON FUNCTION sketch_internal.brief_wait IS
  'has the running call started again if it cannot get a lock, and gives the milliseconds to wait for one';

CREATE OR REPLACE FUNCTION sketch_internal.may_wait() RETURNS boolean
  LANGUAGE c AS 'MODULE_PATHNAME', 'pg_sketch_may_wait';
COMMENT ON FUNCTION sketch_internal.may_wait IS 'whether the running call is within its caller''s lock_timeout';

-- A deadlock's victim is whoever finds it, after waiting for deadlock_timeout. So a call waits long for its first lock
-- only. From then on, it gives back all that it holds rather than keep anyone waiting while it waits itself.
CREATE OR REPLACE FUNCTION sketch_internal.hold_source(source regclass, mode text DEFAULT 'ACCESS SHARE') RETURNS void
  LANGUAGE plpgsql AS $$
BEGIN
  PERFORM set_config('lock_timeout', sketch_internal.brief_wait()::text, true);
  EXECUTE format('LOCK %s IN %s MODE', source, mode);
END $$;
COMMENT ON FUNCTION sketch_internal.hold_source IS
  'locks every table of a source before any work, so that later statements neither wait for DDL nor miss it';

CREATE OR REPLACE FUNCTION sketch_internal.give_way_to_writers(notes regclass) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
  IF sketch_internal.holds_up(ARRAY(SELECT pid FROM sketch_internal.locks_on(ARRAY[notes]))) THEN
    RAISE lock_not_available USING MESSAGE = 'a transaction that writes to the source is waiting for this one',
      HINT = 'Try again when it has ended.';
  END IF;
END $$;
COMMENT ON FUNCTION sketch_internal.give_way_to_writers IS 'raises if waiting for a source''s writers would deadlock';

CREATE OR REPLACE FUNCTION sketch_internal.raise_barrier(rollup_id integer) RETURNS void LANGUAGE sketch_definer AS $$
BEGIN
  -- Whoever cannot see one that has committed by now cannot see this one either.
  DELETE FROM sketch_internal.barrier WHERE current_setting('transaction_isolation') = 'read committed' AND ctid IN (
    SELECT ctid FROM sketch_internal.barrier b WHERE b.rollup_id = raise_barrier.rollup_id FOR UPDATE SKIP LOCKED);
  INSERT INTO sketch_internal.barrier VALUES (rollup_id);
END $$;
COMMENT ON FUNCTION sketch_internal.raise_barrier IS
  'tells older snapshots that a rollup or its source has changed in a way that they do not hide';

CREATE OR REPLACE FUNCTION sketch_internal.watch(rollup_id integer) RETURNS void
  STRICT LANGUAGE c AS 'MODULE_PATHNAME', 'pg_sketch_watch';
COMMENT ON FUNCTION sketch_internal.watch IS
  'has the running call repeated under a new snapshot if a barrier overtakes it';

CREATE OR REPLACE FUNCTION sketch_internal.is_careful() RETURNS boolean
  LANGUAGE c AS 'MODULE_PATHNAME', 'pg_sketch_is_careful';
COMMENT ON FUNCTION sketch_internal.is_careful IS
  'has the running call repeated if a row may have made it fail, and says whether it has';

CREATE OR REPLACE FUNCTION sketch_internal.may_pass(sqlstate text) RETURNS boolean
  STRICT LANGUAGE c AS 'MODULE_PATHNAME', 'pg_sketch_may_pass';
COMMENT ON FUNCTION sketch_internal.may_pass IS
  'whether another attempt may get past an error, which a handler must then raise again';
