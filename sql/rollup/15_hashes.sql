-- Distinct columns whose values are hashes already, as those of hll_hash_* are. Their types cannot be grouped.

CREATE OR REPLACE FUNCTION sketch_internal.is_hash(type oid) RETURNS boolean STABLE LANGUAGE plpgsql AS $$
BEGIN
  -- postgresql-hll, in another schema, has an hll_hashval too.
  RETURN EXISTS (SELECT FROM pg_type WHERE oid = type AND typtype = 'b' AND typname IN ('hll_hashval', 'sketch_hash'));
END $$;
COMMENT ON FUNCTION sketch_internal.is_hash IS 'whether sketches take the values of a type as their own hashes';

CREATE OR REPLACE FUNCTION sketch_internal.input_type(r sketch_internal.rollup, measure integer) RETURNS oid
  STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN (SELECT atttypid FROM pg_attribute
          WHERE attrelid = sketch_internal.store(r, 'rows')::regclass AND attname = ('m' || measure)::name);
END $$;
COMMENT ON FUNCTION sketch_internal.input_type IS 'the type of the values that a measure takes from each row';

CREATE OR REPLACE FUNCTION sketch_internal.comparable_sql(r sketch_internal.rollup, measure integer) RETURNS text
  STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN format(CASE WHEN sketch_internal.is_hash(sketch_internal.input_type(r, measure)) THEN 'm%s::text COLLATE "C"'
                     ELSE 'm%s' END, measure);
END $$;
COMMENT ON FUNCTION sketch_internal.comparable_sql IS 'an expression for those values that can be grouped and sorted';

CREATE OR REPLACE FUNCTION sketch_internal.require_hashed(name text, formula text, type oid, given oid) RETURNS void
  STABLE LANGUAGE plpgsql AS $$
BEGIN
  -- A plain id would be read as a hash, match no row, and pass for erased.
  IF sketch_internal.is_hash(type) AND NOT sketch_internal.is_hash(given) THEN
    RAISE datatype_mismatch USING
      MESSAGE = format('column "%s" holds hashes, but the value is of type %s', name, given::regtype),
      HINT = format('Hash the value as the column is hashed: %s.', formula);
  END IF;
END $$;
COMMENT ON FUNCTION sketch_internal.require_hashed IS 'refuses a plain value for a column of hashes';

CREATE OR REPLACE FUNCTION sketch_internal.require_keyable(r sketch_internal.rollup) RETURNS void
  STABLE LANGUAGE plpgsql AS $$
DECLARE
  hashed text := (
    SELECT min(name) FROM sketch_internal.measure
    WHERE rollup_id = r.id AND kind = 'distinct' AND sketch_internal.is_hash(sketch_internal.input_type(r, number)));
BEGIN
  IF hashed IS NOT NULL AND EXISTS (SELECT FROM sketch_internal.hash_key WHERE rollup_id = r.id) THEN
    RAISE feature_not_supported USING
      MESSAGE = format('rollup "%s" cannot have a key, because column "%s" is hashed already', r.name, hashed),
      HINT = 'Count the plain value under a key, or keep the hash and do without one.';
  END IF;
END $$;
COMMENT ON FUNCTION sketch_internal.require_keyable IS 'refuses a key for a rollup that counts hashes';
