
-- Keyed rollups. Queries fetch the key through a function, so that it is in no statement, plan or error.

CREATE TABLE sketch_internal.hash_key (
  rollup_id integer,
  starts    timestamptz,
  secret    text NOT NULL,
  PRIMARY KEY (rollup_id, starts)
);
COMMENT ON TABLE sketch_internal.hash_key IS
  'the key for the events from a time up to that of the next key; events before the first are hashed without one';

CREATE FUNCTION sketch_store.hash_key(rollup_id integer, starts timestamptz) RETURNS text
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

CREATE FUNCTION sketch_internal.key_periods(r sketch_internal.rollup, value text)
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

CREATE FUNCTION sketch_internal.keyed_template(r sketch_internal.rollup, template text) RETURNS text
  STABLE LANGUAGE plpgsql AS $$
BEGIN
  IF NOT EXISTS (SELECT FROM sketch_internal.hash_key WHERE rollup_id = r.id) THEN
    RETURN template;
  END IF;
  RETURN (SELECT string_agg(replace(template, '%1$s', hashed) || CASE WHEN isfinite(starts) OR isfinite(ends)
                   THEN format(' FILTER (WHERE at >= %L AND at < %L)', starts, ends) ELSE '' END, ' OPERATOR(%3$s.||) ')
          FROM sketch_internal.key_periods(r, '%1$s'));
END $$;
COMMENT ON FUNCTION sketch_internal.keyed_template IS
  'the template that builds an hll, made to hash each row under the key of its time';

CREATE FUNCTION sketch_internal.require_one_key(r sketch_internal.rollup, ranges tstzmultirange) RETURNS void
  STABLE LANGUAGE plpgsql AS $$
DECLARE
  changed_at timestamptz := (SELECT max(starts) FROM sketch_internal.hash_key
                             WHERE rollup_id = r.id AND starts > lower(ranges) AND starts < upper(ranges));
BEGIN
  IF changed_at IS NOT NULL THEN
    PERFORM sketch_internal.authorize(r, false);
    RAISE data_exception USING
      MESSAGE = format('rollup "%s" cannot count across %s, where its key changed', r.name, changed_at),
      DETAIL = 'Sketches under different keys do not merge, and the raw rows before that time had expired.',
      HINT = 'Ask for a range that lies on one side of it.';
  END IF;
END $$;
COMMENT ON FUNCTION sketch_internal.require_one_key IS 'refuses a range whose sketches could not be merged';

CREATE FUNCTION sketch_internal.set_key(r sketch_internal.rollup, starts timestamptz, secret text) RETURNS void
  LANGUAGE plpgsql AS $$
BEGIN
  secret := coalesce(secret, gen_random_uuid()::text || gen_random_uuid()::text);
  -- Raises if the key is too short.
  PERFORM sketch_store.sketch_keyed(0, secret);
  DELETE FROM sketch_internal.hash_key k WHERE k.rollup_id = r.id AND k.starts >= set_key.starts;
  INSERT INTO sketch_internal.hash_key VALUES (r.id, starts, secret);
END $$;
COMMENT ON FUNCTION sketch_internal.set_key IS 'enters the key, or a random one, for events from a time on';

CREATE FUNCTION sketch.rotate_key(rollup text, new_key text DEFAULT NULL, drop_expired boolean DEFAULT false)
  RETURNS TABLE (level text, outcome text, starts timestamptz, ends timestamptz, buckets bigint)
    LANGUAGE sketch_definer AS $$
DECLARE
  r sketch_internal.rollup := sketch_internal.lock_rollup(rollup);
  boundary timestamptz := '-infinity';
  dropped tstzmultirange;
  l sketch_internal.level;
BEGIN
  PERFORM sketch_internal.use_maintenance_memory();
  r := sketch_internal.catch_up(r);
  -- A bucket has one key. So that the coarsest level loses nothing, the new key starts with one of its buckets.
  IF drop_expired IS NOT TRUE AND EXISTS (
    SELECT FROM sketch_internal.bucket b WHERE b.rollup_id = r.id AND b.starts < r.horizon AND b.events > 0) THEN
    SELECT sketch_internal.bucket_ceiling(r.horizon, width, r.time_zone) INTO boundary
    FROM sketch_internal.level WHERE rollup_id = r.id ORDER BY number DESC LIMIT 1;
    RAISE WARNING 'the buckets of rollup "%" before % keep their old key, because raw rows have expired', r.name,
      boundary
      USING HINT = 'No count can span that time. To drop those buckets, rotate with drop_expired => true.';
  END IF;
  PERFORM sketch_internal.set_key(r, boundary, new_key);

  FOR l IN SELECT * FROM sketch_internal.level WHERE rollup_id = r.id ORDER BY number LOOP
    dropped := CASE WHEN drop_expired
      THEN sketch_internal.buckets_around(sketch_internal.expired(r), l.width, r.time_zone)
                    ELSE sketch_internal.span(sketch.bucket_start(boundary, l.width, r.time_zone),
                                              sketch_internal.bucket_ceiling(boundary, l.width, r.time_zone)) END;
    RETURN QUERY
    SELECT l.name, CASE WHEN b.starts <@ dropped THEN 'dropped' WHEN b.starts < boundary THEN 'old key'
      ELSE 'rebuilt' END,
           min(b.starts), max(b.ends), count(*)
    FROM sketch_internal.bucket b WHERE (b.rollup_id, b.level) = (r.id, l.number) AND b.events > 0 GROUP BY 2
    ORDER BY 3;
    PERFORM sketch_internal.keep_only(r, l, l.kept - dropped);
  END LOOP;
  -- In batches, a coarse bucket would meet finer ones under both keys.
  PERFORM sketch_internal.rebuild_buckets(r, sketch_internal.span(boundary, 'infinity'));
END $$;
COMMENT ON FUNCTION sketch.rotate_key IS
  'gives a rollup a new key, rebuilds what the source still covers, and says what became of each level';
