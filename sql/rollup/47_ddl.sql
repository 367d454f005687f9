-- Event triggers. They ignore the extension's own DDL.

CREATE OR REPLACE FUNCTION sketch_store.check_removal(relation regclass, parent regclass, concurrent boolean)
  RETURNS void LANGUAGE sketch_definer AS $$
DECLARE
  leaving regclass[] := sketch_internal.descendants(ARRAY[relation]);
  r sketch_internal.rollup;
  counted regclass[];
BEGIN
  -- PostgreSQL is about to refuse anyone else, who must not get to take locks here.
  IF sketch_internal.called_by_extension() OR NOT EXISTS (
    SELECT FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
    WHERE (c.oid = relation AND (pg_has_role(sketch_internal.caller(), c.relowner, 'USAGE')
                                 OR pg_has_role(sketch_internal.caller(), n.nspowner, 'USAGE')))
       OR (c.oid = parent AND pg_has_role(sketch_internal.caller(), c.relowner, 'USAGE')
           AND EXISTS (SELECT FROM pg_inherits WHERE (inhrelid, inhparent) = (relation, parent)))) THEN
    RETURN;
  END IF;
  PERFORM sketch_internal.drop_parts_unknown_to_dump(relation) WHERE sketch_internal.is_restoring();
  FOR r IN SELECT * FROM sketch_internal.rollups_over(leaving) WHERE source <> ALL (leaving) LOOP
    IF sketch_internal.is_being_replaced(r) THEN
      PERFORM sketch_internal.request_rebuild(r, sketch_internal.span('-infinity', 'infinity'));
      CONTINUE;
    END IF;
    IF concurrent THEN
      EXECUTE format('LOCK ONLY %s, %s IN SHARE UPDATE EXCLUSIVE MODE', parent, relation);
    ELSE
      -- In the order of DROP TABLE: the parent of a partition first.
      EXECUTE format('LOCK %s', concat((
        SELECT format('ONLY %s, ', inhparent::regclass) FROM pg_inherits JOIN pg_class c ON c.oid = inhrelid
        WHERE inhrelid = relation AND c.relispartition), relation));
    END IF;
    counted := ARRAY(SELECT unnest(leaving) INTERSECT SELECT unnest(sketch_internal.descendants(ARRAY[r.source])));
    PERFORM sketch_internal.require_no_counted_rows(r, counted);
    -- A detached table is still there when its statement ends.
    PERFORM sketch_internal.let_go(r, counted) WHERE parent = 0;
  END LOOP;
END $$;
COMMENT ON FUNCTION sketch_store.check_removal IS 'refuses to drop or detach a table whose rows a rollup counts';

CREATE OR REPLACE FUNCTION sketch_internal.before_ddl()
  RETURNS event_trigger LANGUAGE c AS 'MODULE_PATHNAME', 'pg_sketch_before_ddl';
COMMENT ON FUNCTION sketch_internal.before_ddl IS
  'calls check_removal for each table that a statement drops or detaches, and before_retype for each column it retypes';

CREATE OR REPLACE FUNCTION sketch_internal.after_ddl() RETURNS event_trigger LANGUAGE sketch_definer AS $$
DECLARE
  touched regclass[] := ARRAY(
    SELECT DISTINCT objid::regclass FROM pg_event_trigger_ddl_commands() WHERE classid = 'pg_class'::regclass);
  r sketch_internal.rollup;
  present regclass[];
BEGIN
  IF sketch_internal.called_by_extension() THEN
    RETURN;
  END IF;
  FOR r IN SELECT * FROM sketch_internal.rollups_over(
    sketch_internal.descendants(touched)
    || ARRAY(SELECT inhparent::regclass FROM pg_inherits WHERE inhrelid = ANY (touched::oid[]))
  ) LOOP
    PERFORM sketch_internal.after_retype(r) WHERE sketch_internal.is_unbound(r);
    PERFORM sketch_internal.record_names(r) WHERE r.source = ANY (sketch_internal.descendants(touched));
    present := sketch_internal.descendants(ARRAY[r.source]);
    IF sketch_internal.members(r) <> present THEN
      PERFORM sketch_internal.follow_tree(r);
    ELSE
      -- After a rewrite every row looks like one that this transaction has inserted.
      PERFORM sketch_internal.forget_notes();
    END IF;
    PERFORM sketch_internal.require_trackable(present),
        sketch_internal.enable_triggers(r, sketch_internal.descendants(touched));
    IF sketch_internal.owner_of(r.source) <> sketch_internal.owner_of(sketch_internal.store(r, 'notes')::regclass) THEN
      PERFORM sketch_internal.hand_to_owner(r);
    END IF;
  END LOOP;
END $$;
COMMENT ON FUNCTION sketch_internal.after_ddl IS
  'follows new and detached partitions, new names and types, disabled triggers and changes of owner';

CREATE OR REPLACE FUNCTION sketch_internal.after_trigger() RETURNS event_trigger LANGUAGE sketch_definer AS $$
DECLARE
  replaced pg_trigger;
BEGIN
  SELECT t.* INTO replaced
  FROM pg_event_trigger_ddl_commands() c JOIN pg_trigger t ON (t.tableoid, t.oid) = (c.classid, c.objid)
  WHERE t.tgname ~ '^pg_sketch_\d+_(rows|truncate)$' AND t.tgfoid <> 'sketch_internal.capture'::regproc;
  IF FOUND THEN
    RAISE reserved_name USING MESSAGE = format('trigger name "%s" is reserved for rollups', replaced.tgname),
      HINT = 'Choose another name: a rollup whose trigger is replaced would go stale.';
  END IF;
  -- One that was renamed is known only by its absence.
  PERFORM sketch_internal.keep_triggers(r, tables)
  FROM sketch_internal.descendants(ARRAY(
         SELECT tgrelid FROM pg_event_trigger_ddl_commands() JOIN pg_trigger ON oid = objid)::regclass[]) tables,
       sketch_internal.rollups_over(tables) r
  WHERE NOT sketch_internal.called_by_extension() AND NOT r.is_arriving;
END $$;
COMMENT ON FUNCTION sketch_internal.after_trigger IS 'refuses to replace the trigger of a rollup';

CREATE OR REPLACE FUNCTION sketch_internal.before_rewrite() RETURNS event_trigger LANGUAGE sketch_definer AS $$
DECLARE
  new_default_or_new_type constant integer := 2 | 4;
BEGIN
  PERFORM sketch_internal.raise_barrier(id)
  FROM sketch_internal.rollups_over(ARRAY[pg_event_trigger_table_rewrite_oid()::regclass]);
  -- A counted column is retyped only if it keeps its values, but a generated one can get a new formula.
  PERFORM sketch_internal.request_rebuild(r, sketch_internal.span('-infinity', 'infinity'))
  FROM sketch_internal.rollups_over(ARRAY[pg_event_trigger_table_rewrite_oid()::regclass]) r
  WHERE pg_event_trigger_table_rewrite_reason() & new_default_or_new_type <> 0
    AND EXISTS (SELECT FROM pg_attribute WHERE attrelid = pg_event_trigger_table_rewrite_oid() AND attgenerated <> ''
                  AND attname = ANY (sketch_internal.logged_names(r)));
END $$;
COMMENT ON FUNCTION sketch_internal.before_rewrite IS 'notes every bucket when a rewrite may change a counted column';

CREATE OR REPLACE FUNCTION sketch_internal.keep_triggers(r sketch_internal.rollup, stripped regclass[])
  RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  unwatched regclass[] := ARRAY(
    SELECT c.oid::regclass FROM pg_class c
    WHERE c.oid = ANY (stripped::oid[]) AND c.oid = ANY (sketch_internal.descendants(ARRAY[r.source])::oid[])
      AND c.relkind = 'r' AND (SELECT count(*) FROM sketch_internal.triggers(r, ARRAY[c.oid::regclass])) < 2);
BEGIN
  -- A restore with --clean drops triggers first, before it is known whether the rollup will go too.
  IF unwatched = '{}' THEN
    RETURN;
  ELSIF sketch_internal.is_restoring() THEN
    PERFORM sketch_internal.create_triggers(r, unwatched), sketch_internal.note_restores_drop(r, 'trigger');
  ELSE
    RAISE dependent_objects_still_exist USING
      MESSAGE = format('cannot drop a trigger on %s that rollup "%s" needs', unwatched[1], r.name),
      HINT = format('Drop the rollup with sketch.drop_rollup(%L).', r.name);
  END IF;
END $$;
COMMENT ON FUNCTION sketch_internal.keep_triggers IS 'refuses or undoes the drop of a trigger that a rollup needs';

CREATE OR REPLACE FUNCTION sketch_internal.rollups_losing(parts text, only_by_name boolean DEFAULT false)
  RETURNS SETOF sketch_internal.rollup STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN QUERY SELECT * FROM sketch_internal.rollup WHERE id IN (
    SELECT sketch_internal.rollup_of_part(address_names[1] || '.' || address_names[2])
    FROM pg_event_trigger_dropped_objects()
    WHERE (original OR NOT only_by_name) AND parts = CASE
      WHEN object_type = 'index' THEN 'index'
      WHEN object_type IN ('function', 'trigger') THEN 'generated'
      WHEN object_type IN ('table', 'view', 'table column') THEN 'stored' END);
END $$;
COMMENT ON FUNCTION sketch_internal.rollups_losing IS 'the rollups of which the running statement drops such parts';

CREATE OR REPLACE FUNCTION sketch_internal.after_drop() RETURNS event_trigger LANGUAGE sketch_definer AS $$
DECLARE
  tables regclass[];
  stripped regclass[];
  r sketch_internal.rollup;
  culprit text;
BEGIN
  IF sketch_internal.called_by_extension() THEN
    RETURN;
  END IF;
  SELECT array_agg(objid::regclass) FILTER (WHERE object_type = 'table'),
         array_agg(to_regclass(quote_ident(address_names[1]) || '.' || quote_ident(address_names[2])))
           FILTER (WHERE object_type = 'trigger' AND original)
  INTO tables, stripped FROM pg_event_trigger_dropped_objects() WHERE NOT is_temporary;

  IF sketch_internal.is_restoring() THEN
    PERFORM sketch_internal.note_restores_drop(losing, 'index') FROM sketch_internal.rollups_losing('index') losing;
    PERFORM sketch_internal.give_way_to_restore(losing) FROM (
      SELECT sketch_internal.rollups_losing('stored', only_by_name => true)
      UNION SELECT sketch_internal.rollups_losing('generated', only_by_name => true) WHERE tg_tag <> 'DROP TRIGGER'
    ) named(losing);
  END IF;
  -- While another column is retyped, no view stands in the way.
  FOR r IN SELECT * FROM sketch_internal.rollup known WHERE tg_tag = 'ALTER TABLE' AND source::oid IN (
    SELECT objid FROM pg_event_trigger_dropped_objects() WHERE object_type = 'table column')
  LOOP
    SELECT address_names[3] INTO culprit FROM pg_event_trigger_dropped_objects()
    WHERE (object_type, objid) = ('table column', r.source)
      AND CASE WHEN sketch_internal.is_unbound(r) THEN address_names[3] = ANY (sketch_internal.logged_names(r)) END;
    IF FOUND THEN
      RAISE dependent_objects_still_exist USING
        MESSAGE = format('cannot drop column "%s", which rollup "%s" counts', culprit, r.name),
        HINT = 'Take it out of the rollup with sketch.alter_rollup first.';
    END IF;
  END LOOP;
  FOR r IN SELECT * FROM sketch_internal.rollups_losing('stored') LOOP
    PERFORM sketch_internal.require_no_history(r);
    RAISE NOTICE 'drop cascades to rollup "%"', r.name;
    PERFORM sketch_internal.remove_rollup(r, cascade => true);
  END LOOP;
  PERFORM sketch_internal.regenerate(losing) FROM sketch_internal.rollups_losing('generated') losing;

  FOR r IN
    SELECT * FROM sketch_internal.rollup
    WHERE id IN (SELECT rollup_id FROM sketch_internal.member WHERE relation = ANY (tables || stripped))
  LOOP
    -- Only DROP TABLE names its tables early enough to look inside them.
    SELECT object_identity INTO culprit FROM pg_event_trigger_dropped_objects()
    WHERE object_type = 'table' AND objid IN (SELECT unnest(sketch_internal.members(r))) AND tg_tag <> 'DROP TABLE';
    IF FOUND THEN
      RAISE dependent_objects_still_exist USING
        MESSAGE = format('cannot drop table %s along with other objects, because rollup "%s" may count its rows',
                         culprit, r.name),
        HINT = 'Drop or detach the table itself first.';
    END IF;
    PERFORM sketch_internal.keep_triggers(r, stripped);
    DELETE FROM sketch_internal.member WHERE rollup_id = r.id AND relation = ANY (tables);
  END LOOP;
END $$;
COMMENT ON FUNCTION sketch_internal.after_drop IS
  'drops rollups that lost what they stand on, and refuses drops that would leave one stale';

CREATE EVENT TRIGGER pg_sketch_before_ddl ON ddl_command_start WHEN tag IN ('DROP TABLE', 'ALTER TABLE')
  EXECUTE FUNCTION sketch_internal.before_ddl();
CREATE EVENT TRIGGER pg_sketch_after_ddl ON ddl_command_end
  WHEN tag IN ('CREATE TABLE', 'ALTER TABLE', 'CREATE FOREIGN TABLE', 'ALTER FOREIGN TABLE', 'CREATE SCHEMA',
      'IMPORT FOREIGN SCHEMA')
  EXECUTE FUNCTION sketch_internal.after_ddl();
CREATE EVENT TRIGGER pg_sketch_after_trigger ON ddl_command_end WHEN tag IN ('CREATE TRIGGER')
  EXECUTE FUNCTION sketch_internal.after_trigger();
CREATE EVENT TRIGGER pg_sketch_before_rewrite ON table_rewrite EXECUTE FUNCTION sketch_internal.before_rewrite();
CREATE EVENT TRIGGER pg_sketch_after_drop ON sql_drop EXECUTE FUNCTION sketch_internal.after_drop();
ALTER EVENT TRIGGER pg_sketch_before_ddl ENABLE ALWAYS;
ALTER EVENT TRIGGER pg_sketch_after_ddl ENABLE ALWAYS;
ALTER EVENT TRIGGER pg_sketch_after_trigger ENABLE ALWAYS;
ALTER EVENT TRIGGER pg_sketch_before_rewrite ENABLE ALWAYS;
ALTER EVENT TRIGGER pg_sketch_after_drop ENABLE ALWAYS;
COMMENT ON EVENT TRIGGER pg_sketch_before_ddl IS 'keeps counted partitions from being dropped or detached';
COMMENT ON EVENT TRIGGER pg_sketch_after_ddl IS 'keeps the triggers of rollups on every table of their sources';
COMMENT ON EVENT TRIGGER pg_sketch_after_trigger IS 'keeps the triggers of rollups from being replaced';
COMMENT ON EVENT TRIGGER pg_sketch_before_rewrite IS 'tells rollups of rewrites, which fire no row trigger';
COMMENT ON EVENT TRIGGER pg_sketch_after_drop IS 'cascades drops to rollups';
