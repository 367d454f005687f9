-- Keyed rollups. Queries fetch the key through a function, so that it is in no statement, plan or error.

CREATE OR REPLACE FUNCTION sketch_store.hash_key(rollup_id integer, starts timestamptz) RETURNS text
  STABLE PARALLEL RESTRICTED LANGUAGE sketch_definer AS $$
BEGIN
  IF NOT EXISTS (SELECT FROM sketch_internal.rollup r
    WHERE r.id = hash_key.rollup_id AND sketch_internal.may_manage(r)) THEN
    RAISE insufficient_privilege USING MESSAGE = 'permission denied for the key of a rollup',
      HINT = 'Only the rollup''s owner can read it.';
  END IF;
  RETURN (SELECT secret FROM sketch_internal.hash_key k
    WHERE (k.rollup_id, k.starts) = (hash_key.rollup_id, hash_key.starts));
END $$;
COMMENT ON FUNCTION sketch_store.hash_key IS 'a key of a rollup, for the queries that run as its owner';

CREATE OR REPLACE FUNCTION sketch_internal.key_periods(r sketch_internal.rollup, value text)
  RETURNS TABLE (starts timestamptz, ends timestamptz, hashed text) STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN QUERY
  SELECT k.starts, lead(k.starts, 1, 'infinity') OVER (ORDER BY k.starts), k.hashed FROM (
    SELECT h.starts, format('sketch_store.sketch_keyed(%s, (SELECT sketch_store.hash_key(%s, %L)))',
                            value, r.id, h.starts)
    FROM sketch_internal.hash_key h WHERE h.rollup_id = r.id
    UNION ALL SELECT '-infinity', value
    WHERE NOT EXISTS (SELECT FROM sketch_internal.hash_key h WHERE h.rollup_id = r.id AND h.starts = '-infinity')
  ) k(starts, hashed);
END $$;
COMMENT ON FUNCTION sketch_internal.key_periods IS
  'each span of time under one key, with the SQL that hashes a value for it';

CREATE OR REPLACE FUNCTION sketch_internal.set_key(r sketch_internal.rollup, starts timestamptz, secret text)
  RETURNS void LANGUAGE plpgsql AS $$
BEGIN
  IF NOT EXISTS (SELECT FROM sketch_internal.measure_names(r) WHERE (declared).is_keyed) THEN
    RAISE invalid_parameter_value USING MESSAGE = format('rollup "%s" has no column for a key to cover', r.name),
      HINT = 'A key covers only distinct_columns.';
  END IF;
  secret := coalesce(secret, gen_random_uuid()::text || gen_random_uuid()::text);
  -- Raises if the key is too short.
  PERFORM sketch_store.sketch_keyed(0, secret);
  DELETE FROM sketch_internal.hash_key k WHERE k.rollup_id = r.id AND k.starts >= set_key.starts;
  INSERT INTO sketch_internal.hash_key VALUES (r.id, starts, secret);
END $$;
COMMENT ON FUNCTION sketch_internal.set_key IS 'enters the key, or a random one, for events from a time on';
