-- The calls that refresh a rollup.

CREATE OR REPLACE FUNCTION sketch_store.can_commit()
  RETURNS boolean LANGUAGE c AS 'MODULE_PATHNAME', 'pg_sketch_can_commit';
COMMENT ON FUNCTION sketch_store.can_commit IS 'whether the calling procedure may COMMIT';

CREATE OR REPLACE FUNCTION sketch_store.refresh_step(
  rollup text, starts timestamptz, batch_rows bigint, began_at timestamptz
) RETURNS timestamptz LANGUAGE sketch_definer AS $$
DECLARE
  r sketch_internal.rollup := sketch_internal.owned_rollup(rollup);
  reached timestamptz;
BEGIN
  PERFORM sketch_internal.lock_family(r.source) WHERE sketch_internal.due_horizon(r) IS NOT NULL;
  r := sketch_internal.lock_rollup(r.name);
  IF batch_rows IS NULL OR batch_rows < 1 THEN
    RAISE invalid_parameter_value USING
      MESSAGE = format('batch_rows must be at least 1, not %s', coalesce(batch_rows::text, 'null')),
      HINT = 'Leave it out for batches of two million rows.';
  END IF;
  -- The finest level may have changed since the last batch.
  starts := sketch.bucket_start(coalesce(starts, '-infinity'), (sketch_internal.level_of(r, 1)).width, r.time_zone);
  reached := sketch_internal.refresh_batch(r, starts, batch_rows);
  IF reached = 'infinity' THEN
    PERFORM sketch_internal.apply_retention(sketch_internal.advance_watermark(r));
    PERFORM sketch_internal.add_owed_totals(r, batch_rows);
    -- A restore has left it as 0.1.0 made it.
    PERFORM sketch_internal.regenerate_between(r, ARRAY(SELECT sketch_internal.fronts(r))) FROM pg_proc
    WHERE proname = (r.name || '_between')::name AND pronargs = 3 AND prosqlbody IS NOT NULL LIMIT 1;
    UPDATE sketch_internal.rollup SET refreshed_at = clock_timestamp(), refresh_duration = clock_timestamp() - began_at
    WHERE id = r.id;
    DELETE FROM sketch_internal.refresh_failure WHERE rollup_id = r.id;
  ELSIF reached = '-infinity' THEN
    RAISE NOTICE 'rollup "%" has made a batch of buckets for its new definition', r.name;
  ELSE
    RAISE NOTICE 'rollup "%" is refreshed up to %', r.name, reached;
  END IF;
  RETURN reached;
END $$;
COMMENT ON FUNCTION sketch_store.refresh_step IS 'one transaction of sketch.refresh';

CREATE OR REPLACE FUNCTION sketch_store.record_failure(rollup text, code text, error text) RETURNS void
  LANGUAGE sketch_definer AS $$
BEGIN
  IF NOT current_setting('transaction_read_only')::boolean THEN
    INSERT INTO sketch_internal.refresh_failure SELECT r.id, code, error FROM sketch_internal.rollup r
    WHERE r.name = sketch_internal.rollup_named(record_failure.rollup) AND sketch_internal.may_manage(r) FOR KEY SHARE
    ON CONFLICT (rollup_id) DO UPDATE SET (error_code, message) = (excluded.error_code, excluded.message);
  END IF;
END $$;
COMMENT ON FUNCTION sketch_store.record_failure IS 'keeps the error of a refresh, if the rollup is the caller''s';

CREATE OR REPLACE FUNCTION sketch_internal.owned_names() RETURNS text[] STABLE LANGUAGE plpgsql AS $$
DECLARE
  names text[] := ARRAY(SELECT r.name FROM sketch_internal.rollup r WHERE sketch_internal.may_manage(r) ORDER BY r.id);
BEGIN
  -- A job that runs as the wrong role would otherwise report success for ever.
  IF names = '{}' AND EXISTS (SELECT FROM sketch_internal.rollup) THEN
    RAISE insufficient_privilege USING
      MESSAGE = format('role %s owns none of the rollups in this database', sketch_internal.caller()::regrole),
      HINT = 'Make the call as the owner of their sources, or as a member of that role.';
  END IF;
  RETURN names;
END $$;
COMMENT ON FUNCTION sketch_internal.owned_names IS
  'the names of the rollups that the caller may manage; an error if there are only others';

CREATE OR REPLACE FUNCTION sketch_store.owned_rollups() RETURNS text[] STABLE LANGUAGE sketch_definer AS $$
BEGIN
  RETURN sketch_internal.owned_names();
END $$;
COMMENT ON FUNCTION sketch_store.owned_rollups IS 'the rollups that sketch.refresh does when it is given none';

-- A procedure that commits can neither change role nor pin its search_path. It runs as its caller and qualifies every
-- name.
CREATE OR REPLACE PROCEDURE sketch.refresh(rollup text DEFAULT NULL, batch_rows bigint DEFAULT 2000000)
  LANGUAGE plpgsql AS $$
DECLARE
  commits pg_catalog.bool := sketch_store.can_commit();
  name pg_catalog.text;
  began_at pg_catalog.timestamptz;
  reached pg_catalog.timestamptz;
  failed pg_catalog.text[];
  failure pg_catalog.text;
BEGIN
  FOREACH name IN ARRAY CASE WHEN rollup IS NULL THEN sketch_store.owned_rollups() ELSE ARRAY[rollup] END LOOP
    began_at := pg_catalog.clock_timestamp();
    reached := '-infinity';
    WHILE reached OPERATOR(pg_catalog.<) 'infinity' LOOP
      IF commits THEN
        COMMIT;
        SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
      END IF;
      BEGIN
        reached := sketch_store.refresh_step(name, reached, batch_rows, began_at);
      EXCEPTION WHEN OTHERS OR query_canceled THEN
        IF commits AND batch_rows OPERATOR(pg_catalog.>) 0 THEN
          PERFORM sketch_store.record_failure(name, SQLSTATE, SQLERRM);
          COMMIT;
        END IF;
        IF rollup IS NOT NULL OR NOT commits OR SQLSTATE OPERATOR(pg_catalog.=) '57014' THEN
          RAISE;
        END IF;
        -- One broken rollup must not hold up the rest.
        RAISE WARNING 'could not refresh rollup "%": %', name, SQLERRM;
        failed := pg_catalog.array_append(failed, name);
        failure := SQLSTATE;
        EXIT;
      END;
    END LOOP;
  END LOOP;
  IF failed IS NOT NULL THEN
    COMMIT;
    RAISE 'could not refresh rollups %', failed USING ERRCODE = failure,
        HINT = 'Refresh each by name to see its error. The others are refreshed.';
  END IF;
END $$;
COMMENT ON PROCEDURE sketch.refresh IS
  'brings the stored buckets of a rollup, or of all yours, up to date, committing after each batch';

CREATE OR REPLACE FUNCTION sketch.close(rollup text, before timestamptz)
  RETURNS timestamptz LANGUAGE sketch_definer AS $$
BEGIN
  before := sketch_internal.past_moment(before);
  RETURN nullif((sketch_internal.advance_watermark(
    sketch_internal.catch_up(sketch_internal.lock_rollup(rollup)), before)).watermark, '-infinity');
END $$;
COMMENT ON FUNCTION sketch.close IS 'refreshes, makes the buckets before a time final, and returns the watermark';
