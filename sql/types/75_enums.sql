-- An enum is hashed by its label. Counting renames lets a sketch from before one refuse the values from after it.

CREATE OR REPLACE FUNCTION sketch_internal.count_rename(enum_type oid, earlier_labels name[]) RETURNS void
  LANGUAGE plpgsql AS $$
BEGIN
  INSERT INTO sketch_internal.renamed_enum AS known
  SELECT enum_type, 1 WHERE NOT earlier_labels <@ ARRAY(SELECT enumlabel FROM pg_enum WHERE enumtypid = enum_type)
  ON CONFLICT (type) DO UPDATE SET renames = known.renames + 1;
END $$;
COMMENT ON FUNCTION sketch_internal.count_rename IS 'counts a rename if an enum no longer has all of those labels';

-- Being STABLE, it sees pg_enum as it was when the command began.
CREATE OR REPLACE FUNCTION sketch_internal.after_alter_type() RETURNS event_trigger
  STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp LANGUAGE plpgsql AS $$
BEGIN
  PERFORM sketch_internal.count_rename(enumtypid, array_agg(enumlabel)) FROM pg_enum
  WHERE enumtypid = ANY (ARRAY(SELECT objid FROM pg_event_trigger_ddl_commands() WHERE classid = 'pg_type'::regclass))
  GROUP BY enumtypid;
END $$;
COMMENT ON FUNCTION sketch_internal.after_alter_type IS 'notes that a label of an enum was renamed';

CREATE EVENT TRIGGER pg_sketch_after_alter_type ON ddl_command_end WHEN tag IN ('ALTER TYPE')
  EXECUTE FUNCTION sketch_internal.after_alter_type();
ALTER EVENT TRIGGER pg_sketch_after_alter_type ENABLE ALWAYS;
COMMENT ON EVENT TRIGGER pg_sketch_after_alter_type IS 'keeps sketches from mixing the old and new labels of an enum';
