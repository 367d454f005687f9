-- The record of damage, and the views of it. A role sees the entries of the tables that it owns.

CREATE OR REPLACE FUNCTION sketch_internal.shown_damage(d sketch_internal.damage) RETURNS sketch.damage
  STABLE LANGUAGE plpgsql AS $$
BEGIN
  IF d.rollup_id IS NOT NULL THEN
    d.column_name := (
      SELECT name FROM sketch_internal.measure WHERE rollup_id = d.rollup_id AND 'm' || number = d.column_name);
    d.key := (SELECT jsonb_object_agg(coalesce(named.name, stored.key), stored.value) FROM jsonb_each(d.key) stored
              LEFT JOIN sketch_internal.dimension named
                ON named.rollup_id = d.rollup_id AND 'd' || named.number = stored.key);
  END IF;
  RETURN (d.relation, d.index_name, (SELECT name FROM sketch_internal.rollup WHERE id = d.rollup_id),
          (SELECT name FROM sketch_internal.level WHERE (rollup_id, number) = (d.rollup_id, d.level)), d.key, d.row_id,
          d.row_version, d.column_name, d.failure, d.page, d.stored_crc, d.computed_crc, d.detail);
END $$;
COMMENT ON FUNCTION sketch_internal.shown_damage IS
  'an entry, with a rollup''s columns under the names that users know';

CREATE OR REPLACE FUNCTION sketch_internal.quarantine_status() RETURNS TABLE (
  id bigint, damage sketch.damage, state text, attempts integer, problem text, found_at timestamptz,
  closed_at timestamptz, bytes bytea
) STABLE LANGUAGE sketch_definer AS $$
BEGIN
  RETURN QUERY
  SELECT d.id, sketch_internal.shown_damage(d), d.state, d.attempts, d.problem, d.found_at, d.closed_at, d.bytes
  FROM sketch_internal.damage d WHERE sketch_internal.caller_owns(d.relation) ORDER BY d.id;
END $$;
COMMENT ON FUNCTION sketch_internal.quarantine_status IS 'the rows of sketch.quarantine';

CREATE OR REPLACE VIEW sketch.quarantine AS
  SELECT id, (damage).*, state, attempts, problem, found_at, closed_at, bytes FROM sketch_internal.quarantine_status();
COMMENT ON VIEW sketch.quarantine IS 'each damaged value that a scrub has found, its bytes, and what became of it';

CREATE OR REPLACE FUNCTION sketch_internal.damage_status() RETURNS TABLE (
  relation regclass, rollup text, unrepaired bigint, abandoned bigint, checksum_failures bigint,
  decode_failures bigint, version_failures bigint, retries bigint, repairs bigint, unrepaired_since timestamptz,
  mean_time_to_repair interval, max_time_to_repair interval
) STABLE LANGUAGE sketch_definer AS $$
BEGIN
  RETURN QUERY
  SELECT d.relation, r.name, count(*) FILTER (WHERE closed_at IS NULL), count(*) FILTER (WHERE state = 'abandoned'),
         count(*) FILTER (WHERE failure = 'checksum'), count(*) FILTER (WHERE failure = 'decode'),
         count(*) FILTER (WHERE failure = 'version'), sum(greatest(attempts - 1, 0)),
         count(*) FILTER (WHERE state = 'repaired'), min(found_at) FILTER (WHERE closed_at IS NULL),
         avg(closed_at - found_at) FILTER (WHERE state = 'repaired'),
         max(closed_at - found_at) FILTER (WHERE state = 'repaired')
  FROM sketch_internal.damage d JOIN pg_class c ON c.oid = d.relation
  LEFT JOIN sketch_internal.rollup r ON r.id = d.rollup_id
  WHERE sketch_internal.caller_owns(d.relation) OR sketch_internal.caller_monitors()
  GROUP BY d.relation, r.name;
END $$;
COMMENT ON FUNCTION sketch_internal.damage_status IS 'the rows of sketch.damage_counts';

CREATE OR REPLACE VIEW sketch.damage_counts AS SELECT * FROM sketch_internal.damage_status();
COMMENT ON VIEW sketch.damage_counts IS 'for each table with entries in quarantine, the counts to alert on';

CREATE OR REPLACE FUNCTION sketch.purge_quarantine(before timestamptz) RETURNS bigint LANGUAGE sketch_definer AS $$
DECLARE
  purged bigint;
BEGIN
  DELETE FROM sketch_internal.damage WHERE closed_at < before AND sketch_internal.caller_owns(relation);
  GET DIAGNOSTICS purged = ROW_COUNT;
  RETURN purged;
END $$;
COMMENT ON FUNCTION sketch.purge_quarantine IS 'deletes your entries that were closed before a time, and counts them';
