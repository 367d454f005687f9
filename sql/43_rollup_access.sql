
CREATE FUNCTION sketch_internal.may_manage(r sketch_internal.rollup) RETURNS boolean STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN pg_has_role(sketch_internal.caller(), sketch_internal.owner_of(r.source), 'USAGE');
END $$;
COMMENT ON FUNCTION sketch_internal.may_manage IS 'whether the caller has the rights of a rollup''s owner';

CREATE FUNCTION sketch_internal.may_read_source(r sketch_internal.rollup) RETURNS boolean STABLE LANGUAGE plpgsql AS $$
DECLARE
  caller oid := sketch_internal.caller();
  source pg_class;
BEGIN
  SELECT * INTO source FROM pg_class WHERE oid = r.source;
  IF source.relrowsecurity AND (source.relforcerowsecurity OR NOT sketch_internal.may_manage(r))
     AND NOT (SELECT rolsuper OR rolbypassrls FROM pg_roles WHERE oid = caller) THEN
    RETURN false;
  END IF;
  IF NOT has_schema_privilege(caller, source.relnamespace, 'USAGE') THEN
    RETURN false;
  END IF;
  IF has_table_privilege(caller, r.source, 'SELECT') THEN
    RETURN true;
  END IF;
  RETURN (SELECT bool_and(has_column_privilege(caller, r.source, attnum, 'SELECT'))
          FROM sketch_internal.source_columns(r));
END $$;
COMMENT ON FUNCTION sketch_internal.may_read_source IS
  'whether the caller can read every row and column that a rollup counts';

CREATE FUNCTION sketch_internal.find_rollup(given text) RETURNS sketch_internal.rollup STABLE LANGUAGE plpgsql AS $$
DECLARE
  r sketch_internal.rollup;
BEGIN
  SELECT * INTO r FROM sketch_internal.rollup WHERE name = given;
  IF NOT FOUND THEN
    SELECT * INTO r FROM sketch_internal.rollup
    WHERE name = (SELECT min(name) FROM sketch_internal.rollup WHERE lower(name) = lower(given) HAVING count(*) = 1);
  END IF;
  IF NOT FOUND THEN
    RAISE undefined_object USING MESSAGE = format('rollup "%s" does not exist', given),
      HINT = 'The view sketch.rollups lists the rollups that you can read.';
  END IF;
  RETURN r;
END $$;
COMMENT ON FUNCTION sketch_internal.find_rollup IS 'a rollup by its name, or an error; it checks no rights';

CREATE FUNCTION sketch_internal.owned_rollup(given text) RETURNS sketch_internal.rollup STABLE LANGUAGE plpgsql AS $$
DECLARE
  r sketch_internal.rollup := sketch_internal.find_rollup(given);
BEGIN
  IF sketch_internal.may_manage(r) IS NOT TRUE THEN
    RAISE insufficient_privilege USING MESSAGE = format('must be owner of rollup "%s"', r.name),
      HINT = 'A rollup belongs to the owner of its source.';
  END IF;
  RETURN r;
END $$;
COMMENT ON FUNCTION sketch_internal.owned_rollup IS 'a rollup that the caller may manage, or an error';

CREATE FUNCTION sketch_internal.require_read_committed(r sketch_internal.rollup) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
  -- An older snapshot would build buckets without rows whose notes someone else has consumed.
  IF current_setting('transaction_isolation') NOT IN ('read committed', 'read uncommitted') THEN
    RAISE invalid_transaction_state USING
      MESSAGE = format('cannot change rollup "%s" in a %s transaction',
                       r.name, current_setting('transaction_isolation')),
      HINT = 'Use BEGIN ISOLATION LEVEL READ COMMITTED.';
  END IF;
END $$;
COMMENT ON FUNCTION sketch_internal.require_read_committed IS 'refuses a transaction that keeps one snapshot';

CREATE FUNCTION sketch_internal.lock_rollup(given text) RETURNS sketch_internal.rollup LANGUAGE plpgsql AS $$
DECLARE
  r sketch_internal.rollup := sketch_internal.owned_rollup(given);
BEGIN
  PERFORM sketch_internal.require_read_committed(r);
  PERFORM FROM sketch_internal.rollup WHERE id = r.id FOR NO KEY UPDATE;
  RETURN sketch_internal.owned_rollup(r.name);
END $$;
COMMENT ON FUNCTION sketch_internal.lock_rollup IS
  'a rollup that the caller may manage, once no one else is changing its buckets; '
  'readers and writers do not wait for it';
