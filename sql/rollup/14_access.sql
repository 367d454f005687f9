-- Who may manage a rollup, and the gate that every read passes.

CREATE OR REPLACE FUNCTION sketch_internal.may_manage(r sketch_internal.rollup)
  RETURNS boolean STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN pg_has_role(sketch_internal.caller(), sketch_internal.owner_of(r.source), 'USAGE');
END $$;
COMMENT ON FUNCTION sketch_internal.may_manage IS 'whether the caller has the rights of a rollup''s owner';

CREATE OR REPLACE FUNCTION sketch_internal.may_read_source(r sketch_internal.rollup)
  RETURNS boolean STABLE LANGUAGE plpgsql AS $$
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
    PERFORM sketch_internal.require_no_hypertable(ARRAY[r.source]);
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

CREATE OR REPLACE FUNCTION sketch_internal.granted_filter(
  r sketch_internal.rollup, g sketch_internal.reader, spelling text DEFAULT 'concat'
) RETURNS jsonb STABLE LANGUAGE plpgsql AS $$
BEGIN
  IF g.filter = '{}' THEN
    RETURN g.filter;
  END IF;
  RETURN (SELECT granted FROM sketch_internal.query_as(sketch_internal.owner_of(r.source), (
    SELECT format('SELECT jsonb_build_object(%s) FROM %s WHERE id = %L LIMIT 1', string_agg(format(
      '%1$L, ARRAY(SELECT CASE WHEN num_nulls(d%2$s) = 0 THEN %3$I(d%2$s) END FROM %4$s '
      'WHERE id = %5$L AND name = %1$L ORDER BY d%2$s)',
      name, sketch_internal.dimension_number(r, name), spelling, sketch_internal.store(r, 'grants'), g.values_id
    ), ', '), sketch_internal.store(r, 'grants'), g.values_id)
    FROM jsonb_object_keys(g.filter) name)) stored(granted jsonb));
END $$;
COMMENT ON FUNCTION sketch_internal.granted_filter IS
  'the filter of a grant, with its values as a function spells them now; NULL if they are not stored';

CREATE OR REPLACE FUNCTION sketch_internal.callers_grant(r sketch_internal.rollup) RETURNS sketch_internal.reader
  STABLE LANGUAGE plpgsql AS $$
DECLARE
  held sketch_internal.reader[] := '{}';
  g sketch_internal.reader;
BEGIN
  IF sketch_internal.may_read_source(r) THEN
    RETURN NULL;
  END IF;
  FOR g IN SELECT * FROM sketch_internal.readers(r) WHERE pg_has_role(sketch_internal.caller(), role, 'USAGE')
           ORDER BY role <> sketch_internal.caller(), role::text LOOP
    g.filter := sketch_internal.granted_filter(r, g);
    IF g.filter IS NULL THEN
      RAISE insufficient_privilege USING
        MESSAGE = format('the grant of role %s on rollup "%s" must be made again', g.role, r.name),
        DETAIL = 'An update or a restore could not tell which values its filter stands for.',
        HINT = 'Have the owner call sketch.grant_reader.';
    ELSIF g.role = sketch_internal.caller() THEN
      RETURN g;
    END IF;
    held := held || g;
  END LOOP;
  IF cardinality(held) = 0 THEN
    RAISE insufficient_privilege USING MESSAGE = format('permission denied for rollup "%s"', r.name),
      HINT = 'A reader needs sketch.grant_reader, or SELECT on the source free of its row-level security.';
  ELSIF 1 < (SELECT count(DISTINCT (filter, min_group_size, sized_by, sketches, top_values)) FROM unnest(held)) THEN
    RAISE insufficient_privilege USING
      MESSAGE = format('roles %s give different access to rollup "%s"', ARRAY(SELECT role FROM unnest(held)), r.name),
      HINT = 'Choose one with SET ROLE, or have the owner grant access to your own role.';
  END IF;
  RETURN held[1];
END $$;
COMMENT ON FUNCTION sketch_internal.callers_grant IS
  'NULL for a caller who may see everything, else the caller''s grant with a checked filter, or an error';

CREATE OR REPLACE FUNCTION sketch_internal.authorize(r sketch_internal.rollup, wants_sketches boolean) RETURNS jsonb
  STABLE LANGUAGE plpgsql AS $$
DECLARE
  g sketch_internal.reader := sketch_internal.callers_grant(r);
BEGIN
  IF wants_sketches AND NOT g.sketches THEN
    RAISE insufficient_privilege USING MESSAGE = format('permission denied for the sketches of rollup "%s"', r.name),
      HINT = 'Read the numbers, or have the owner pass sketches => true to sketch.grant_reader.';
  END IF;
  -- A grant that hides nothing lets a view use its indexes, and not work out a whole level for each query.
  IF g.filter = '{}' AND g.min_group_size IS NULL AND (g.top_values OR NOT wants_sketches OR NOT EXISTS (
      SELECT FROM sketch_internal.measure WHERE rollup_id = r.id AND kind IN ('topk', 'keywords'))) THEN
    RETURN NULL;
  END IF;
  RETURN g.filter;
END $$;
COMMENT ON FUNCTION sketch_internal.authorize IS
  'the gate of every read: an error, NULL for a caller who may see everything, or the filter that confines the caller';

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

CREATE OR REPLACE FUNCTION sketch_internal.sees_everything(rollup text)
  RETURNS boolean STABLE LANGUAGE sketch_definer AS $$
BEGIN
  RETURN sketch_internal.authorize(sketch_internal.find_rollup(rollup), false) IS NULL;
END $$;
COMMENT ON FUNCTION sketch_internal.sees_everything IS 'named by the views in dumps of 0.1.0';

CREATE OR REPLACE FUNCTION sketch_internal.may_read_record(of_rollup integer, owner text)
  RETURNS boolean STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN coalesce((SELECT sketch_internal.may_read_source(r) FROM sketch_internal.rollup r WHERE r.id = of_rollup),
                  pg_has_role(sketch_internal.caller(), to_regrole(quote_ident(owner)), 'USAGE'),
                  (SELECT rolsuper FROM pg_roles WHERE oid = sketch_internal.caller()));
END $$;
COMMENT ON FUNCTION sketch_internal.may_read_record IS
  'whether the caller can read the source of a record''s rollup or, once that is dropped, was its owner';
