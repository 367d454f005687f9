-- Who may manage a rollup, and who may read all of it.

CREATE OR REPLACE FUNCTION sketch_internal.may_manage(r sketch_internal.rollup)
  RETURNS boolean STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN pg_has_role(sketch_internal.caller(), sketch_internal.owner_of(r.source), 'USAGE');
END $$;
COMMENT ON FUNCTION sketch_internal.may_manage IS 'whether the caller has the rights of a rollup''s owner';

CREATE OR REPLACE FUNCTION sketch_internal.may_read_source(r sketch_internal.rollup) RETURNS boolean
  STABLE STRICT LANGUAGE c AS 'MODULE_PATHNAME', 'pg_sketch_may_read_source';
COMMENT ON FUNCTION sketch_internal.may_read_source IS
  'whether the caller can read every row and column that a rollup counts';

CREATE OR REPLACE FUNCTION sketch_internal.find_rollup(given text, must_be_whole boolean DEFAULT true)
  RETURNS sketch_internal.rollup STABLE LANGUAGE plpgsql AS $$
DECLARE
  r sketch_internal.rollup;
  missing text;
BEGIN
  SELECT * INTO r FROM sketch_internal.rollup WHERE name = given;
  IF NOT FOUND THEN
    SELECT * INTO r FROM sketch_internal.rollup WHERE name = (SELECT sketch_internal.rollup_named(given));
  END IF;
  IF NOT FOUND THEN
    RAISE undefined_object USING MESSAGE = format('rollup "%s" does not exist', given),
      HINT = 'The view sketch.rollups lists the rollups that you can read.';
  ELSIF r.is_arriving AND must_be_whole THEN
    missing := sketch_internal.missing_from_restore(r);
  END IF;
  IF missing IS NOT NULL THEN
    RAISE object_not_in_prerequisite_state USING
      MESSAGE = format('rollup "%s" is not fully restored: it lacks %s', r.name, missing),
      HINT = format('Let the restore finish, or restore what it left out. sketch.drop_rollup(%L) drops it.', r.name);
  ELSIF must_be_whole THEN
    PERFORM sketch_internal.require_no_hypertable(ARRAY[r.source]), sketch_internal.require_own_names(r);
  END IF;
  RETURN r;
END $$;
COMMENT ON FUNCTION sketch_internal.find_rollup IS 'a rollup by its name, or an error; it checks no rights';

CREATE OR REPLACE FUNCTION sketch_internal.owned_rollup(given text, must_be_whole boolean DEFAULT true)
  RETURNS sketch_internal.rollup STABLE LANGUAGE plpgsql AS $$
DECLARE
  r sketch_internal.rollup := sketch_internal.find_rollup(given, must_be_whole);
BEGIN
  IF sketch_internal.may_manage(r) IS NOT TRUE THEN
    RAISE insufficient_privilege USING MESSAGE = format('must be owner of rollup "%s"', r.name),
      HINT = 'A rollup belongs to the owner of its source.';
  ELSIF sketch_internal.has_given_way() THEN
    PERFORM sketch_internal.require_no_deadlock(r);
  END IF;
  RETURN r;
END $$;
COMMENT ON FUNCTION sketch_internal.owned_rollup IS 'a rollup that the caller may manage, or an error';

CREATE OR REPLACE FUNCTION sketch_internal.require_read_committed(r sketch_internal.rollup)
  RETURNS void LANGUAGE plpgsql AS $$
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

-- Each reader also holds a grant on an empty view. So DROP ROLE is refused and DROP OWNED revokes, as for any grant,
-- and a role that later gets the same OID inherits nothing.
CREATE OR REPLACE FUNCTION sketch_internal.readers(r sketch_internal.rollup) RETURNS SETOF sketch_internal.reader
  STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN QUERY SELECT * FROM sketch_internal.reader WHERE rollup_id = r.id AND role::oid IN (
    SELECT a.grantee FROM pg_class c, aclexplode(c.relacl) a WHERE c.oid = sketch_internal.store(r, 'group')::regclass);
END $$;
COMMENT ON FUNCTION sketch_internal.readers IS 'the grants of a rollup that are in force';

CREATE OR REPLACE FUNCTION sketch_internal.require_full_reader(r sketch_internal.rollup)
  RETURNS void STABLE LANGUAGE plpgsql AS $$
BEGIN
  IF NOT sketch_internal.may_read_source(r) THEN
    RAISE insufficient_privilege USING MESSAGE = format('permission denied for the source of rollup "%s"', r.name),
      HINT = 'This call needs SELECT on the source, without being subject to its row-level security.';
  END IF;
END $$;
COMMENT ON FUNCTION sketch_internal.require_full_reader IS
  'refuses a caller who cannot read every row that a rollup counts';

CREATE OR REPLACE FUNCTION sketch_internal.may_read_record(of_rollup integer, owner text)
  RETURNS boolean STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN coalesce((SELECT sketch_internal.may_read_source(r) FROM sketch_internal.rollup r WHERE r.id = of_rollup),
                  pg_has_role(sketch_internal.caller(), to_regrole(quote_ident(owner)), 'USAGE'),
                  (SELECT rolsuper FROM pg_roles WHERE oid = sketch_internal.caller()));
END $$;
COMMENT ON FUNCTION sketch_internal.may_read_record IS
  'whether the caller can read the source of a record''s rollup or, once that is dropped, was its owner';
