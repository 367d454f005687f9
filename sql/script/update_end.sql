-- A script may replace only members of its extension, and what it makes becomes one, which pg_dump would leave out.
CREATE FUNCTION sketch.update_rollup(r sketch_internal.rollup) RETURNS void LANGUAGE sketch_definer AS $$
DECLARE
  tables text[] := ARRAY(SELECT identity FROM sketch_internal.stored_parts(r.id) WHERE kind = 'TABLE');
  o record;
BEGIN
  FOR o IN SELECT * FROM sketch_internal.objects(r) WHERE kind <> 'TABLE' LOOP
    EXECUTE format('ALTER EXTENSION pg_sketch ADD %s %s', o.kind, o.identity);
  END LOOP;
  PERFORM sketch_internal.regenerate(r);
  FOR o IN SELECT * FROM sketch_internal.objects(r) WHERE kind <> 'TABLE' OR identity <> ALL (tables) LOOP
    EXECUTE format('ALTER EXTENSION pg_sketch DROP %s %s', o.kind, o.identity);
  END LOOP;
END $$;
SELECT sketch.update_rollup(r) FROM sketch_internal.rollup r ORDER BY id;
DROP FUNCTION sketch.update_rollup;

DO $$
DECLARE
  older bigint := (
    SELECT count(*) FROM pg_stat_activity a, pg_config c
    WHERE c.name = 'PKGLIBDIR' AND a.datname = current_database() AND a.backend_type = 'client backend'
      AND a.pid <> pg_backend_pid()
      AND date_trunc('second', a.backend_start) <= (pg_stat_file(c.setting || '/pg_sketch.so', true)).change);
BEGIN
  IF older > 0 THEN
    RAISE WARNING '% connections to this database are older than the library of pg_sketch @version@', older
      USING HINT = 'Their writes are counted. If they have used pg_sketch before, they must connect again to read.';
  END IF;
END $$;
