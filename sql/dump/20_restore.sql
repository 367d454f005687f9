-- A dump brings a rollup in three ways: its catalog as data, its definition as schema, or only its triggers.

CREATE OR REPLACE FUNCTION sketch_internal.require_restorable(version text) RETURNS void STABLE LANGUAGE plpgsql AS $$
BEGIN
  IF NOT sketch_internal.caller_owns('sketch_internal.rollup') THEN
    RAISE insufficient_privilege USING MESSAGE = 'permission denied to restore the catalog of pg_sketch',
      HINT = 'Restore as a superuser.';
  ELSIF version IS NULL OR version !~ '^\d{1,9}(\.\d{1,9})*$'
        OR string_to_array(version, '.')::integer[] > string_to_array('@version@', '.')::integer[] THEN
    RAISE feature_not_supported USING
      MESSAGE = format('this dump was made by pg_sketch %s, which is newer than the @version@ here', version),
      HINT = 'Install that release or a later one, and restore into a new database.';
  END IF;
END $$;
COMMENT ON FUNCTION sketch_internal.require_restorable IS 'refuses a dump of a newer release, and an ordinary role';

CREATE OR REPLACE FUNCTION sketch_internal.enter_row(target regclass, entry json) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
  EXECUTE format(
    'INSERT INTO %1$s (%2$s) OVERRIDING SYSTEM VALUE SELECT %2$s FROM json_populate_record(NULL::%1$s, $1)',
    target, (SELECT string_agg(quote_ident(name), ', ') FROM json_object_keys(entry) name)) USING entry;
END $$;
COMMENT ON FUNCTION sketch_internal.enter_row IS
  'inserts a row of the catalog; columns that it lacks get their defaults';

CREATE OR REPLACE FUNCTION sketch_internal.begin_arrival(entry jsonb) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  earlier sketch_internal.rollup;
BEGIN
  SELECT * INTO earlier FROM sketch_internal.rollup WHERE id = (entry ->> 'id')::integer OR name = entry ->> 'name';
  IF FOUND THEN
    -- The schema of the same dump has made it, empty.
    IF (earlier.id::text, earlier.name, earlier.source) <> (entry ->> 'id', entry ->> 'name',
    (entry ->> 'source')::regclass)
       OR EXISTS (SELECT FROM sketch_internal.bucket WHERE rollup_id = earlier.id) THEN
      RAISE duplicate_object USING
        MESSAGE = format('cannot restore rollup "%s" over rollup "%s"', entry ->> 'name', earlier.name),
        HINT = 'Restore into a new database, or with --clean.';
    END IF;
    PERFORM sketch_internal.delete_from_catalog(earlier.id);
    -- The rows that were loaded in between are not corrections.
    PERFORM sketch_internal.execute_as(sketch_internal.owner_of(earlier.source),
      format('UPDATE %s SET is_change = false', sketch_internal.store(earlier, 'notes')));
  END IF;
  PERFORM sketch_internal.enter_row('sketch_internal.rollup', (entry || '{"is_arriving": true}')::json);
END $$;
COMMENT ON FUNCTION sketch_internal.begin_arrival IS
  'enters the row of a rollup, which answers nothing until it is whole';

CREATE OR REPLACE FUNCTION sketch_internal.adapt_arrival(rollup_id integer, version text) RETURNS void
  LANGUAGE plpgsql AS $$
DECLARE
  r sketch_internal.rollup := (SELECT known FROM sketch_internal.rollup known WHERE id = rollup_id);
BEGIN
  PERFORM sketch_internal.regenerate(r) WHERE version <> '@version@';
  PERFORM sketch_internal.record_names(r);
  -- Whether the dump will bring the totals that it had is not known yet.
  PERFORM sketch_internal.owe_totals(r) WHERE r.awaited_rows ? sketch_internal.store(r, 'totals');
  -- After --disable-triggers, they would no longer fire in logical replication.
  PERFORM sketch_internal.enable_triggers(r, sketch_internal.descendants(ARRAY[r.source]));
  PERFORM sketch_internal.finish_arrival(r, expects_more => true);
END $$;
COMMENT ON FUNCTION sketch_internal.adapt_arrival IS 'once the catalog has a rollup, brings its parts to this release';

CREATE OR REPLACE FUNCTION sketch_internal.enter_member(rollup_id integer, name text, has_left boolean) RETURNS void
  LANGUAGE plpgsql AS $$
BEGIN
  IF to_regclass(name) IS NOT NULL THEN
    INSERT INTO sketch_internal.member VALUES (rollup_id, to_regclass(name), has_left);
  ELSIF NOT has_left THEN
    -- The rows of a partition that was left out are counted no more.
    PERFORM sketch_internal.request_rebuild(r, sketch_internal.span('-infinity', 'infinity'))
    FROM sketch_internal.rollup r WHERE id = rollup_id;
  END IF;
END $$;
COMMENT ON FUNCTION sketch_internal.enter_member IS 'enters a table of a source, if the dump has brought it';

CREATE OR REPLACE FUNCTION sketch_internal.restore_entry() RETURNS trigger LANGUAGE sketch_definer AS $$
DECLARE
  target regclass;
  rollup_id integer := NEW.entry ->> 'rollup_id';
BEGIN
  PERFORM sketch_internal.require_restorable(NEW.pg_sketch_version);
  target := format('sketch_internal.%I', NEW.relation);
  -- The whole catalog loads in one statement, which a role or table that was left out of the dump must not fail.
  IF json_typeof(NEW.entry) = 'number' THEN
    PERFORM setval(target, greatest(NEW.entry::text::bigint, pg_sequence_last_value(target)));
  ELSIF NEW.relation = 'reader' AND to_regrole(NEW.entry ->> 'role') IS NULL THEN
    RAISE WARNING 'role % does not exist, so its grant on a rollup is not restored', NEW.entry ->> 'role';
  ELSIF NEW.relation = 'damage' AND to_regclass(NEW.entry ->> 'relation') IS NULL
        OR NEW.relation = 'renamed_enum' AND to_regtype(NEW.entry ->> 'type') IS NULL THEN
    RETURN NULL;
  ELSIF NEW.relation = 'rollup' AND to_regclass(NEW.entry ->> 'source') IS NULL THEN
    RAISE WARNING 'table % does not exist, so rollup "%" is not restored', NEW.entry ->> 'source', NEW.entry ->> 'name'
      USING HINT = format('sketch.drop_rollup(%L) drops the parts that did come.', NEW.entry ->> 'name');
  ELSIF NEW.relation = 'rollup' THEN
    PERFORM sketch_internal.begin_arrival(NEW.entry::jsonb);
  ELSIF NEW.relation = 'member' THEN
    PERFORM sketch_internal.enter_member(rollup_id, NEW.entry ->> 'relation', NEW.entry ->> 'has_left' = 'true');
  ELSIF NEW.relation = 'source_tree' AND NOT EXISTS (SELECT FROM sketch_internal.rollup WHERE id = rollup_id) THEN
    PERFORM sketch_internal.delete_from_catalog(rollup_id);
  ELSIF NEW.relation = 'source_tree' THEN
    INSERT INTO sketch_internal.source_tree VALUES (rollup_id);
    -- Dumps of 0.1.0 list the members here.
    PERFORM sketch_internal.enter_member(rollup_id, name, list = 'departed')
    FROM unnest('{members,departed}'::text[]) list, json_array_elements_text(NEW.entry -> list) name
    WHERE NEW.entry -> 'dropped' IS NULL;
    PERFORM sketch_internal.adapt_arrival(rollup_id, NEW.pg_sketch_version);
  ELSE
    PERFORM sketch_internal.enter_row(target, NEW.entry);
  END IF;
  RETURN NULL;
END $$;
COMMENT ON FUNCTION sketch_internal.restore_entry IS 'puts a row of dump_catalog back where it came from';

CREATE OR REPLACE TRIGGER restore_entry BEFORE INSERT ON sketch_store.catalog
  FOR EACH ROW EXECUTE FUNCTION sketch_internal.restore_entry();
ALTER TABLE sketch_store.catalog ENABLE ALWAYS TRIGGER restore_entry;
COMMENT ON TRIGGER restore_entry ON sketch_store.catalog IS 'restores the catalog';

CREATE OR REPLACE FUNCTION sketch_internal.adopt(rollup_id integer) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  source regclass := sketch_internal.source_of(rollup_id);
  definition jsonb;
BEGIN
  -- In a parallel restore, the catalog may be loading, and other triggers arriving.
  LOCK sketch_store.catalog IN SHARE ROW EXCLUSIVE MODE;
  IF EXISTS (SELECT FROM sketch_internal.rollup WHERE id = rollup_id) THEN
    RETURN;
  END IF;
  definition := sketch_internal.published_definition(rollup_id, sketch_internal.owner_of(source));
  PERFORM sketch_internal.require_restorable(definition ->> 'version');
  PERFORM sketch_internal.begin_arrival(definition -> 'rollup' || jsonb_build_object('id', rollup_id, 'source',
  source));
  PERFORM sketch_internal.enter_row(format('sketch_internal.%I', part)::regclass,
                                    (entry || jsonb_build_object('rollup_id', rollup_id))::json)
  FROM unnest('{level,dimension,measure}'::text[]) part, jsonb_array_elements(definition -> part) entry;
  INSERT INTO sketch_internal.source_tree VALUES (rollup_id);
  INSERT INTO sketch_internal.member SELECT rollup_id, unnest(sketch_internal.descendants(ARRAY[source])), false;
  PERFORM sketch_internal.set_key(r, '-infinity', NULL) FROM sketch_internal.rollup r
  WHERE id = rollup_id AND definition -> 'keyed' = 'true';
  PERFORM sketch_internal.adapt_arrival(rollup_id, definition ->> 'version');
END $$;
COMMENT ON FUNCTION sketch_internal.adopt IS 'enters an empty rollup from the definition that came with its tables';

CREATE OR REPLACE FUNCTION sketch_internal.bears_more_than_views(fronts sketch_internal.front[]) RETURNS boolean
  STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN EXISTS (
    WITH RECURSIVE borne(classid, objid) AS (
      SELECT CASE kind WHEN 'VIEW' THEN 'pg_class' ELSE 'pg_proc' END::regclass::oid, id FROM unnest(fronts)
      -- A view depends on what it reads through its rule.
      UNION SELECT CASE WHEN w.oid IS NULL THEN d.classid ELSE 'pg_class'::regclass END, coalesce(w.ev_class, d.objid)
      FROM borne b JOIN pg_depend d ON (d.refclassid, d.refobjid) = (b.classid, b.objid)
      LEFT JOIN pg_rewrite w ON (w.tableoid, w.oid) = (d.classid, d.objid))
    SELECT FROM borne, pg_identify_object(classid, objid, 0) o
    WHERE o.type NOT IN ('view', 'type') AND objid NOT IN (SELECT id FROM unnest(fronts)));
END $$;
COMMENT ON FUNCTION sketch_internal.bears_more_than_views IS
  'whether dropping some fronts would take along a policy, a column or anything else but plain views';

-- The dump still has statements about them to come, so they go when the session ends, with its temporary tables.
CREATE OR REPLACE FUNCTION sketch_internal.doom_fronts(schema oid) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  stray record;
BEGIN
  LOCK sketch_store.catalog IN SHARE ROW EXCLUSIVE MODE;
  FOR stray IN
    SELECT rollup, array_agg(f) AS fronts FROM sketch_internal.fronts_named('') f
    WHERE namespace = schema AND pg_has_role(sketch_internal.caller(), owner, 'USAGE')
      AND NOT EXISTS (SELECT FROM pg_depend d JOIN pg_class c ON (c.tableoid, c.oid) = (d.refclassid, d.refobjid)
                      WHERE d.objid = f.id AND d.classid IN ('pg_class'::regclass, 'pg_proc'::regclass)
                        AND c.relpersistence = 't')
      AND NOT EXISTS (SELECT FROM sketch_internal.rollup r JOIN pg_class s ON s.oid = r.source
                      WHERE r.name = f.rollup AND s.relnamespace = schema)
      AND id NOT IN (SELECT own.id FROM sketch_internal.rollup r, sketch_internal.fronts(r) own WHERE r.name = f.rollup)
    GROUP BY rollup HAVING sketch_internal.remains(rollup) = '{}'
  LOOP
    IF sketch_internal.bears_more_than_views(stray.fronts) THEN
      RAISE WARNING 'the views of rollup "%" in schema % cannot be read, because the dump does not hold the rollup',
        stray.rollup, schema::regnamespace
        USING HINT = format('Other objects use them. sketch.drop_rollup(%L) lists those.', stray.rollup);
      CONTINUE;
    ELSIF to_regclass('pg_temp.pg_sketch_restore') IS NULL THEN
      CREATE TEMPORARY TABLE pg_sketch_restore ();
    END IF;
    INSERT INTO pg_depend
    SELECT CASE kind WHEN 'VIEW' THEN 'pg_class' ELSE 'pg_proc' END::regclass, id, 0,
           'pg_class'::regclass, to_regclass('pg_temp.pg_sketch_restore'), 0, 'a'
    FROM unnest(stray.fronts);
    RAISE WARNING 'the views of rollup "%" in schema %, and any views on them, are dropped when this restore ends',
      stray.rollup, schema::regnamespace
      USING DETAIL = 'The dump does not hold the rollup itself. They stay if a policy or a rule comes to use them.';
  END LOOP;
END $$;
COMMENT ON FUNCTION sketch_internal.doom_fronts IS
  'has the fronts dropped that came into a schema without their rollup';

CREATE OR REPLACE FUNCTION sketch_internal.spare_fronts() RETURNS event_trigger LANGUAGE sketch_definer AS $$
BEGIN
  IF NOT sketch_internal.is_restoring() THEN
    RETURN;
  END IF;
  LOCK sketch_store.catalog IN ROW EXCLUSIVE MODE;
  IF EXISTS (SELECT FROM pg_class WHERE relname = 'pg_sketch_restore' AND relpersistence = 't') THEN
    DELETE FROM pg_depend d USING pg_class c
    WHERE (d.refclassid, d.refobjid) = (c.tableoid, c.oid) AND c.relname = 'pg_sketch_restore' AND d.objid IN (
      SELECT unnest(array_agg(id)) FROM sketch_internal.fronts_named('') f
      GROUP BY namespace, rollup HAVING sketch_internal.bears_more_than_views(array_agg(f)))
      AND d.classid IN ('pg_class'::regclass, 'pg_proc'::regclass) AND d.deptype = 'a';
  END IF;
END $$;
COMMENT ON FUNCTION sketch_internal.spare_fronts IS 'undoes doom_fronts for those that a later statement has built on';

CREATE EVENT TRIGGER pg_sketch_spare_fronts ON ddl_command_end WHEN tag IN ('CREATE POLICY', 'CREATE RULE')
  EXECUTE FUNCTION sketch_internal.spare_fronts();
COMMENT ON EVENT TRIGGER pg_sketch_spare_fronts IS 'keeps the end of a restore from dropping a policy or a rule';

-- A dump enables each trigger last of all, and by then has made every table.
CREATE OR REPLACE FUNCTION sketch_internal.after_restored_trigger() RETURNS event_trigger LANGUAGE sketch_definer AS $$
DECLARE
  touched oid[] := ARRAY(SELECT objid FROM pg_event_trigger_ddl_commands() WHERE classid = 'pg_class'::regclass);
  t record;
BEGIN
  IF sketch_internal.called_by_extension() THEN
    RETURN;
  END IF;
  -- A restore with --disable-triggers still has to fill the catalog, and to keep out of other rollups.
  FOR t IN
    SELECT * FROM pg_trigger WHERE tgrelid = ANY (touched) AND tgenabled <> 'A'
      AND tgfoid IN ('sketch_internal.restore_entry'::regproc, 'sketch_internal.refuse_restored_rows'::regproc)
  LOOP
    EXECUTE format('ALTER TABLE %s ENABLE ALWAYS TRIGGER %I', t.tgrelid::regclass, t.tgname);
  END LOOP;
  FOR t IN
    SELECT tgname AS name, tgrelid::regclass AS member, relnamespace, rollup_id, r
    FROM pg_trigger JOIN pg_class c ON c.oid = tgrelid
    CROSS JOIN CAST(substring(encode(tgargs, 'escape') FROM '^\d{1,9}') AS integer) rollup_id
    LEFT JOIN sketch_internal.rollup r ON r.id = rollup_id
    WHERE tgrelid = ANY (touched) AND tgfoid = 'sketch_internal.capture'::regproc AND tgenabled = 'A'
  LOOP
    IF t.member <> ALL (sketch_internal.descendants(array_remove(ARRAY[sketch_internal.source_of(t.rollup_id)], NULL)))
    THEN
      EXECUTE format('DROP TRIGGER %I ON %s', t.name, t.member);
      RAISE WARNING 'table % is restored without its rollup', t.member USING
        HINT = 'Make it again with sketch.create_rollup. Only a dump of the whole database holds its history.';
      PERFORM sketch_internal.doom_fronts(t.relnamespace);
    ELSIF (t.r).is_arriving THEN
      PERFORM sketch_internal.finish_arrival(t.r, expects_more => true);
    ELSIF (t.r).id IS NULL AND sketch_internal.caller_owns('sketch_internal.rollup')
          AND to_regproc(sketch_internal.definition_name(t.rollup_id)) IS NOT NULL THEN
      PERFORM sketch_internal.adopt(t.rollup_id);
    END IF;
  END LOOP;
END $$;
COMMENT ON FUNCTION sketch_internal.after_restored_trigger IS
  'completes the rollup of a trigger that a dump has brought, or drops the trigger if the rollup did not come';

CREATE EVENT TRIGGER pg_sketch_after_restored_trigger ON ddl_command_end WHEN tag IN ('ALTER TABLE')
  EXECUTE FUNCTION sketch_internal.after_restored_trigger();
ALTER EVENT TRIGGER pg_sketch_after_restored_trigger ENABLE ALWAYS;
COMMENT ON EVENT TRIGGER pg_sketch_after_restored_trigger IS 'leaves a restored rollup whole, or leaves none of it';
