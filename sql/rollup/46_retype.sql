-- ALTER TABLE ... ALTER COLUMN ... TYPE. PostgreSQL refuses it for a column that a view reads, so for the length of a
-- statement that only widens, a rollup lets go of its source.

CREATE OR REPLACE FUNCTION sketch_internal.hold_for_retype(r sketch_internal.rollup, parts text) RETURNS void
  LANGUAGE plpgsql AS $$
DECLARE
  own_timeout text := current_setting('lock_timeout');
  deadline timestamptz := clock_timestamp() + nullif(own_timeout, '0')::interval;
  brief integer := (SELECT greatest(1, least(500, setting::integer / 3)) FROM pg_settings
  WHERE name = 'deadlock_timeout');
  sources oid[] := sketch_internal.members(r);
  ours oid[] := ARRAY(SELECT identity::regclass FROM sketch_internal.objects(r) WHERE kind <> 'FUNCTION');
  attempts integer := 0;
  holder record;
BEGIN
  -- After the rewrite, the readers that have piled up behind it would make the migration the victim of a deadlock.
  LOOP
    BEGIN
      PERFORM set_config('lock_timeout', brief::text, true);
      PERFORM FROM sketch_internal.rollup WHERE id = r.id FOR NO KEY UPDATE;
      PERFORM sketch_internal.hold_parts(r, parts);
      EXECUTE format('LOCK %s', r.source);
      PERFORM sketch_internal.hold_parts(r, '^(?!front)');
      EXIT;
    EXCEPTION WHEN lock_not_available THEN
      IF clock_timestamp() > deadline THEN
        RAISE;
      END IF;
    END;
    -- Long queries that overlap leave no gap, so in the end it queues for the source as any ALTER TABLE does.
    attempts := attempts + 1;
    IF attempts = 5 THEN
      EXECUTE format('LOCK %s', r.source);
    END IF;
    -- These wait for what the transaction locked earlier, so one side must give up.
    FOR holder IN
      SELECT pid, bool_or(NOT granted AND mode = 'AccessShareLock')
                  AND NOT bool_or(granted AND relation = ANY (sources)) AS only_reads FROM pg_locks
      WHERE relation = ANY (sources || ours) AND pid <> pg_backend_pid()
        AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
      GROUP BY pid HAVING bool_or(granted) AND sketch_internal.holds_up(ARRAY[pid])
    LOOP
      IF NOT holder.only_reads THEN
        RAISE deadlock_detected USING
          MESSAGE = format('table %s or its rollup is used by a transaction that is waiting for this one', r.source),
          HINT = 'Run the migration again.';
      END IF;
      PERFORM pg_cancel_backend(holder.pid);
    END LOOP;
    PERFORM pg_sleep(0.02 + random() / 10);
  END LOOP;
  PERFORM set_config('lock_timeout', own_timeout, true);
END $$;
COMMENT ON FUNCTION sketch_internal.hold_for_retype IS
  'locks a rollup and its source, and cancels a read of it that could only deadlock with the migration';

CREATE OR REPLACE FUNCTION sketch_internal.before_retype(
  relation regclass, column_name text, type oid, modifier integer, collated_by oid, only_casts boolean
) RETURNS void LANGUAGE sketch_definer AS $$
#variable_conflict use_variable
DECLARE
  tables regclass[] := sketch_internal.descendants(ARRAY[relation]);
  r sketch_internal.rollup;
  a pg_attribute;
  cause text;
BEGIN
  -- PostgreSQL is about to refuse anyone else, who must not get to take locks here.
  IF sketch_internal.called_by_extension() OR NOT sketch_internal.caller_owns(relation) THEN
    RETURN;
  END IF;
  FOR r IN SELECT * FROM sketch_internal.rollups_over(tables) WHERE source = ANY (tables) LOOP
    CONTINUE WHEN column_name <> ALL (sketch_internal.logged_names(r)) OR NOT sketch_internal.may_manage(r);
    PERFORM sketch_internal.require_read_committed(r);
    SELECT * INTO a FROM pg_attribute WHERE (attrelid, attname) = (r.source, column_name::name);
    cause := CASE
      WHEN NOT only_casts THEN 'USING may change its values'
      WHEN NOT sketch_internal.widens(a.atttypid, a.atttypmod, type, modifier)
        THEN format('%s does not hold every %s as it is', format_type(type, modifier), format_type(a.atttypid,
          a.atttypmod))
      WHEN a.attcollation <> collated_by THEN 'its collation would change'
      WHEN column_name = (sketch_internal.logged_names(r))[1] AND type = 'numeric'::regtype THEN 'it holds the time'
      ELSE (SELECT format('that may change the values of %s', CASE kind WHEN 'predicate' THEN 'its predicate'
                                                                       ELSE format('its column "%s"', name) END)
            FROM sketch_internal.inputs(r, r.source, sketch_internal.logged_names(r)) i
            WHERE column_name = ANY (reads) AND NOT sketch_internal.survives_type(
              r, i, array_position(sketch_internal.logged_names(r), column_name), a.atttypid, type,
              sketch_internal.changes_scale(a, type, modifier)) LIMIT 1) END;
    IF cause IS NOT NULL THEN
      RAISE feature_not_supported USING
        MESSAGE = format('cannot change the type of column "%s", which rollup "%s" counts: %s', column_name, r.name,
          cause),
        DETAIL = 'It can only be widened: to a larger integer, a longer varchar, text or a wider numeric.',
        HINT = format('Add a column of the new type, fill it, and have the rollup read that instead with '
                      'sketch.alter_rollup(%L, expressions => ...). Then drop the old column.', r.name);
    END IF;
    PERFORM sketch_internal.hold_for_retype(r, '^(front|grants)');
    SELECT * INTO r FROM sketch_internal.rollup WHERE id = r.id;
    IF NOT sketch_internal.is_unbound(r) THEN
      PERFORM sketch_internal.finish_arrival(r) WHERE r.is_arriving;
      PERFORM sketch_internal.find_rollup(r.name) FROM sketch_internal.rollup WHERE id = r.id AND is_arriving;
      PERFORM sketch_internal.regenerate(r), sketch_internal.forget_purged_rejects(r), sketch_internal.unbind(r);
    END IF;
    PERFORM sketch_internal.require_no_expired_rejects(r) WHERE sketch_internal.changes_scale(a, type, modifier);
  END LOOP;
END $$;
COMMENT ON FUNCTION sketch_internal.before_retype IS 'unbinds each rollup that reads a column, or refuses its new type';

CREATE OR REPLACE FUNCTION sketch_internal.after_retype(r sketch_internal.rollup) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  logged text[] := sketch_internal.logged_names(r);
  inputs sketch_internal.input[] := ARRAY(SELECT sketch_internal.inputs(r, r.source, logged));
  fronts sketch_internal.front[] := ARRAY(SELECT sketch_internal.fronts(r));
  changes sketch_internal.change[];
  grants text;
BEGIN
  changes := sketch_internal.changes(
    r, inputs, ARRAY(SELECT sketch_internal.taken_input(r, i, i) FROM unnest(inputs) i), false);
  PERFORM FROM unnest(changes) WHERE 'replaced' = ANY (effects);
  IF FOUND THEN
    RAISE feature_not_supported USING
      MESSAGE = format('the new type would change the class of values that rollup "%s" counts', r.name),
      HINT = 'Add a column of the new type, fill it, and have the rollup read that instead with sketch.alter_rollup.';
  END IF;
  grants := sketch_internal.open_for_change(r);
  UPDATE sketch_internal.rollup SET time_type = sketch_internal.base_type(atttypid) FROM pg_attribute
  WHERE id = r.id AND (attrelid, attname) = (r.source, logged[1]::name) RETURNING rollup.* INTO r;
  PERFORM sketch_internal.widen_columns(r, changes), sketch_internal.bind(r, logged[1], changes, logged);
  PERFORM sketch_internal.close_change(r, grants, fronts, '{}');
END $$;
COMMENT ON FUNCTION sketch_internal.after_retype IS 'binds a rollup again, with the new types of its source''s columns';
