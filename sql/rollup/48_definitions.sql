-- Event triggers for DDL that can change what a row counts as.

CREATE OR REPLACE FUNCTION sketch_internal.around_definition() RETURNS event_trigger LANGUAGE sketch_definer AS $$
DECLARE
  r sketch_internal.rollup;
BEGIN
  IF sketch_internal.called_by_extension() THEN
    RETURN;
  END IF;
  FOR r IN
    SELECT known.* FROM sketch_internal.rollup known JOIN sketch_internal.meaning m ON m.rollup_id = known.id
    WHERE m.subject = 'definitions' AND NOT m.is_history
      AND NOT (known.is_arriving AND sketch_internal.is_restoring())
      -- A table is also a composite type.
      AND (tg_tag <> 'ALTER TABLE' OR m.detail @? '$.*[0] ? (@ starts with "type ")') ORDER BY known.id
  LOOP
    IF tg_event = 'ddl_command_start' THEN
      PERFORM sketch_internal.retake_definitions(r);
    ELSE
      PERFORM sketch_internal.follow_definitions(r);
    END IF;
  END LOOP;
END $$;
COMMENT ON FUNCTION sketch_internal.around_definition IS 'holds the fingerprints of rollups against the catalogs';

DO $$
BEGIN
  FOR is_after IN 0 .. 1 LOOP
    EXECUTE format($sql$
      CREATE EVENT TRIGGER %1$I ON %2$I WHEN tag IN (
        'CREATE FUNCTION', 'ALTER FUNCTION', 'DROP FUNCTION', 'ALTER ROUTINE', 'DROP ROUTINE', 'ALTER SCHEMA',
        'CREATE OPERATOR', 'ALTER OPERATOR', 'DROP OPERATOR', 'CREATE CAST', 'DROP CAST',
        'CREATE TYPE', 'ALTER TYPE', 'DROP TYPE', 'ALTER TABLE', 'ALTER EXTENSION',
        'CREATE TEXT SEARCH CONFIGURATION', 'ALTER TEXT SEARCH CONFIGURATION', 'DROP TEXT SEARCH CONFIGURATION',
        'CREATE TEXT SEARCH DICTIONARY', 'ALTER TEXT SEARCH DICTIONARY', 'DROP TEXT SEARCH DICTIONARY')
        EXECUTE FUNCTION sketch_internal.around_definition();
      ALTER EVENT TRIGGER %1$I ENABLE ALWAYS;
      COMMENT ON EVENT TRIGGER %1$I IS 'tells rollups of changes to the functions and types they use' $sql$,
      VARIADIC CASE is_after WHEN 0 THEN ARRAY['pg_sketch_before_definition', 'ddl_command_start']
                             ELSE ARRAY['pg_sketch_after_definition', 'ddl_command_end'] END);
  END LOOP;
END $$;
