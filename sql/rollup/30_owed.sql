-- After a change of its definition, making the buckets of a rollup from those that it has stored.

CREATE OR REPLACE FUNCTION sketch_internal.index_level(r sketch_internal.rollup, level integer) RETURNS void
  LANGUAGE plpgsql AS $$
DECLARE
  stored regclass := sketch_internal.level_table(r, level);
  wanted text;
BEGIN
  -- A wide row is one whose tenant may be too long for a B-tree.
  FOR wanted IN
    SELECT definition FROM (VALUES (2, '(d1, bucket) WHERE NOT wide'),
                                   (1, '(bucket) WHERE wide OR overflow IS NOT NULL')) indexes(keys, definition)
    WHERE sketch_internal.all_dimensions(r) <> '{}'
      AND NOT EXISTS (SELECT FROM pg_index WHERE (indrelid, indnatts) = (stored, keys) AND indpred IS NOT NULL)
  LOOP
    EXECUTE format('CREATE INDEX ON %s %s', stored, wanted);
  END LOOP;
END $$;
COMMENT ON FUNCTION sketch_internal.index_level IS 'makes those indexes by tenant that a level lacks';

CREATE OR REPLACE FUNCTION sketch_internal.owe_buckets(r sketch_internal.rollup, level integer, more tstzmultirange)
  RETURNS void LANGUAGE plpgsql AS $$
BEGIN
  INSERT INTO sketch_internal.owed_buckets AS o VALUES (r.id, level, more)
  ON CONFLICT ON CONSTRAINT owed_buckets_pkey DO UPDATE SET times = o.times + more;
END $$;
COMMENT ON FUNCTION sketch_internal.owe_buckets IS 'has the next refresh make some buckets of a level';

CREATE OR REPLACE FUNCTION sketch_internal.across_keys(r sketch_internal.rollup, width interval) RETURNS tstzmultirange
  STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN (SELECT coalesce(range_agg(sketch_internal.span(sketch.bucket_start(starts, width, r.time_zone),
                            sketch_internal.bucket_ceiling(starts, width, r.time_zone))), '{}')
          FROM sketch_internal.hash_key WHERE rollup_id = r.id);
END $$;
COMMENT ON FUNCTION sketch_internal.across_keys IS 'the buckets of a width in whose midst the key changes';

CREATE OR REPLACE FUNCTION sketch_internal.make_owed(r sketch_internal.rollup, level integer, batch tstzmultirange)
  RETURNS boolean LANGUAGE plpgsql
  -- The planner takes each row for a group of its own, and would sort them all.
  SET enable_sort = off AS $$
#variable_conflict use_variable
DECLARE
  l sketch_internal.level := sketch_internal.level_of(r, level);
  outdated tstzmultirange := batch * l.kept;
  -- It is written while the catalog still says that they are.
  query text := sketch_internal.stored_sql(r, level, outdated);
  middle timestamptz;
BEGIN
  UPDATE sketch_internal.owed_buckets o SET times = times - batch WHERE (o.rollup_id, o.level) = (r.id, level);
  UPDATE sketch_internal.level SET kept = kept + batch WHERE (rollup_id, number) = (r.id, level);
  PERFORM sketch_internal.carry_mismatches(r, level, outdated),
          sketch_internal.store_buckets(r, level, outdated, query) WHERE NOT isempty(outdated);
  PERFORM sketch_internal.rebuild_level(r, level, batch - outdated);
  RETURN true;
EXCEPTION WHEN data_corrupted OR data_exception THEN
  IF sketch_internal.may_pass(SQLSTATE) THEN RAISE; END IF;
  -- One damaged sketch must not stop every refresh. Its bucket waits for a repair, and whoever reads it gets the error.
  SELECT percentile_disc(0.5) WITHIN GROUP (ORDER BY edge) INTO middle
  FROM generate_series(1, level) finer, sketch_internal.buckets_in(r, finer, batch) b,
       sketch.bucket_start(b.starts, l.width, r.time_zone) bucket,
       unnest(ARRAY[bucket, sketch.bucket_end(bucket, l.width, r.time_zone)]) edge
  WHERE edge > lower(batch) AND edge < upper(batch);
  RETURN (SELECT bool_or(sketch_internal.make_owed(r, level, batch * half)) IS TRUE
          FROM unnest(ARRAY[sketch_internal.span('-infinity', middle), sketch_internal.span(middle, 'infinity')]) half
          WHERE batch && half);
END $$;
COMMENT ON FUNCTION sketch_internal.make_owed IS 'makes some of the buckets that are owed, and says whether it could';

CREATE OR REPLACE FUNCTION sketch_internal.make_owed_batch(r sketch_internal.rollup, level integer, batch_rows bigint)
  RETURNS boolean LANGUAGE plpgsql AS $$
#variable_conflict use_variable
DECLARE
  l sketch_internal.level := sketch_internal.level_of(r, level);
  finer integer[] := sketch_internal.levels_dividing(r, l.width, level);
  rest tstzmultirange;
  ends timestamptz;
BEGIN
  UPDATE sketch_internal.owed_buckets o
  SET times = times - (sketch_internal.holes(r, l.width, finer) + sketch_internal.across_keys(r, l.width) - l.kept)
  WHERE (o.rollup_id, o.level) = (r.id, level) RETURNING times INTO rest;
  WHILE NOT isempty(rest) LOOP
    -- The coarsest level that has any of these times tells how many events they hold.
    SELECT min(sketch.bucket_end(starts, l.width, r.time_zone)) FILTER (WHERE so_far > batch_rows) INTO ends FROM (
      SELECT starts, sum(events) OVER (ORDER BY starts) AS so_far FROM sketch_internal.buckets_in(r, (
        SELECT max(number) FROM sketch_internal.level k
        WHERE rollup_id = r.id AND number = ANY (finer || level) AND k.kept && rest), rest)) sizes;
    ends := coalesce(ends, 'infinity');
    IF sketch_internal.make_owed(r, level, rest * sketch_internal.span('-infinity', ends)) THEN
      RETURN true;
    END IF;
    rest := rest * sketch_internal.span(ends, 'infinity');
  END LOOP;
  DELETE FROM sketch_internal.owed_buckets o WHERE (o.rollup_id, o.level) = (r.id, level) AND isempty(times);
  PERFORM sketch_internal.index_level(r, level) WHERE FOUND;
  RETURN false;
END $$;
COMMENT ON FUNCTION sketch_internal.make_owed_batch IS
  'makes the oldest buckets that a level is owed, with about so many events; false if none is left that can be made';
