-- Dropping a rollup.

CREATE OR REPLACE FUNCTION sketch_internal.delete_from_catalog(rollup_id integer) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  catalog regclass;
BEGIN
  DELETE FROM sketch_internal.rollup WHERE id = rollup_id;
  FOR catalog IN
    SELECT c.oid FROM pg_class c JOIN pg_attribute a ON a.attrelid = c.oid AND a.attname = 'rollup_id'
    WHERE c.relnamespace = 'sketch_internal'::regnamespace AND c.relkind = 'r'
  LOOP
    EXECUTE format('DELETE FROM %s WHERE rollup_id = %s', catalog, rollup_id);
  END LOOP;
END $$;
COMMENT ON FUNCTION sketch_internal.delete_from_catalog IS 'deletes the rows of a rollup from every table here';

CREATE OR REPLACE FUNCTION sketch_internal.leave_source(r sketch_internal.rollup) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
  PERFORM sketch_internal.drop_triggers(r, sketch_internal.members(r));
  IF EXISTS (SELECT FROM pg_constraint WHERE conrelid = r.source AND conname = sketch_internal.hypertable_bar(r)) THEN
    EXECUTE format('ALTER TABLE %s DROP CONSTRAINT %I', r.source, sketch_internal.hypertable_bar(r));
  END IF;
END $$;
COMMENT ON FUNCTION sketch_internal.leave_source IS 'takes what a rollup has put on its source off again';

CREATE OR REPLACE FUNCTION sketch_internal.forget_rollup(r sketch_internal.rollup) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
  PERFORM sketch_internal.leave_source(r), sketch_internal.delete_from_catalog(r.id);
END $$;
COMMENT ON FUNCTION sketch_internal.forget_rollup IS 'takes a rollup off its source and out of the catalog';

CREATE OR REPLACE FUNCTION sketch_internal.drop_objects(kinds text[], identities text[], cascade boolean)
  RETURNS void LANGUAGE plpgsql SET client_min_messages = warning AS $$
DECLARE
  dropping text;
BEGIN
  FOR dropping IN
    SELECT format('DROP %s IF EXISTS %s', kind, string_agg(identity, ', ')) FROM unnest(kinds, identities) o(kind,
    identity)
    GROUP BY kind ORDER BY array_position('{FUNCTION,VIEW,TABLE}', kind)
  LOOP
    EXECUTE dropping || CASE WHEN cascade THEN ' CASCADE' ELSE '' END;
  END LOOP;
END $$;
COMMENT ON FUNCTION sketch_internal.drop_objects IS 'drops functions, views and tables that may stand on each other';

CREATE OR REPLACE FUNCTION sketch_internal.remove_rollup(r sketch_internal.rollup, cascade boolean) RETURNS void
  LANGUAGE plpgsql AS $$
DECLARE
  parts record;
BEGIN
  SELECT array_agg(kind) AS kinds, array_agg(identity) AS identities INTO parts FROM sketch_internal.objects(r);
  PERFORM sketch_internal.forget_rollup(r);
  PERFORM sketch_internal.drop_objects(parts.kinds, parts.identities, cascade);
END $$;
COMMENT ON FUNCTION sketch_internal.remove_rollup IS 'drops whatever is left of a rollup';

CREATE OR REPLACE FUNCTION sketch_internal.remove_remains(name text, cascade boolean) RETURNS boolean
  LANGUAGE plpgsql AS $$
DECLARE
  r sketch_internal.rollup;
  kinds text[];
  identities text[];
BEGIN
  SELECT array_agg(kind), array_agg(identity) INTO kinds, identities FROM (
    SELECT p.* FROM unnest(sketch_internal.remains(name)) id, sketch_internal.stored_parts(id) p
    UNION SELECT kind, identity, owner FROM sketch_internal.fronts_named('') WHERE rollup = name) parts
  WHERE pg_has_role(sketch_internal.caller(), owner, 'USAGE');
  FOREACH r.id IN ARRAY sketch_internal.remains(name) LOOP
    PERFORM sketch_internal.drop_triggers(r, sketch_internal.descendants(ARRAY[sketch_internal.source_of(r.id)]))
    WHERE sketch_internal.caller_owns(sketch_internal.source_of(r.id));
  END LOOP;
  PERFORM sketch_internal.drop_objects(kinds, identities, cascade);
  RETURN kinds IS NOT NULL;
END $$;
COMMENT ON FUNCTION sketch_internal.remove_remains IS
  'drops the caller''s parts of a rollup that the catalog does not know, and says whether there were any';

CREATE OR REPLACE FUNCTION sketch.drop_rollup(
  rollup text, if_exists boolean DEFAULT false, cascade boolean DEFAULT false
) RETURNS void LANGUAGE sketch_definer AS $$
DECLARE
  r sketch_internal.rollup;
  dependents text;
BEGIN
  IF sketch_internal.rollup_named(rollup) IS NULL THEN
    IF sketch_internal.remove_remains(rollup, cascade) OR if_exists THEN
      RETURN;
    END IF;
  END IF;
  r := sketch_internal.owned_rollup(rollup, must_be_whole => false);
  EXECUTE format('LOCK ONLY %s', r.source);
  PERFORM sketch_internal.hold_source(r.source, 'ACCESS EXCLUSIVE');
  PERFORM FROM sketch_internal.rollup WHERE id = r.id FOR UPDATE;
  PERFORM sketch_internal.remove_rollup(r, cascade);
EXCEPTION WHEN dependent_objects_still_exist THEN
  GET STACKED DIAGNOSTICS dependents = PG_EXCEPTION_DETAIL;
  RAISE dependent_objects_still_exist USING
    MESSAGE = format('cannot drop rollup "%s" because other objects depend on it', coalesce(r.name, rollup)),
    DETAIL = dependents,
    HINT = 'Pass cascade => true to drop them too.';
END $$;
COMMENT ON FUNCTION sketch.drop_rollup IS
  'drops a rollup with its sketches, views and triggers; the source keeps its rows';
