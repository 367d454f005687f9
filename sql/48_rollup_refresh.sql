
CREATE FUNCTION sketch_internal.forget_notes() RETURNS void LANGUAGE c AS 'MODULE_PATHNAME', 'pg_sketch_forget_notes';
COMMENT ON FUNCTION sketch_internal.forget_notes IS
  'makes this transaction''s triggers note buckets and read the horizon anew';

CREATE FUNCTION sketch_store.can_commit() RETURNS boolean LANGUAGE c AS 'MODULE_PATHNAME', 'pg_sketch_can_commit';
COMMENT ON FUNCTION sketch_store.can_commit IS 'whether the calling procedure may COMMIT';

CREATE FUNCTION sketch_internal.has_time_index(r sketch_internal.rollup) RETURNS boolean STABLE LANGUAGE plpgsql AS $$
DECLARE
  time_column name := (sketch_internal.time_column(r)).attname;
BEGIN
  RETURN EXISTS (
    SELECT FROM sketch_internal.source_tree t
    JOIN pg_index i ON i.indrelid = ANY (t.members::oid[]) AND i.indisvalid
    JOIN pg_class c ON c.oid = i.indexrelid JOIN pg_am am ON am.oid = c.relam AND am.amname = 'btree'
    JOIN pg_attribute a ON (a.attrelid, a.attnum) = (i.indrelid, i.indkey[0]) AND a.attname = time_column
    WHERE t.rollup_id = r.id);
END $$;
COMMENT ON FUNCTION sketch_internal.has_time_index IS
  'whether the source has a B-tree that starts with the time column';

CREATE FUNCTION sketch_internal.batch_end(r sketch_internal.rollup, pending tstzmultirange, batch_rows bigint)
  RETURNS timestamptz STABLE LANGUAGE plpgsql AS $$
DECLARE
  ends timestamptz := 'infinity';
BEGIN
  IF isempty(pending) THEN
    RETURN ends;
  ELSIF sketch_internal.has_time_index(r) THEN
    ends := coalesce((SELECT lower(part) FROM unnest(pending) part OFFSET sketch_internal.max_ranges() LIMIT 1), ends);
  ELSE
    -- Each batch reads the whole source, so there must be few.
    batch_rows := greatest(batch_rows, (
      SELECT sum(c.reltuples)::bigint / 4 FROM sketch_internal.source_tree t, pg_class c
      WHERE t.rollup_id = r.id AND c.oid = ANY (t.members::oid[]) AND c.relkind = 'r'));
  END IF;
  RETURN least(ends, (
    SELECT sketch.bucket_end(at, (sketch_internal.level_of(r, 1)).width, r.time_zone)
    FROM sketch_internal.query_as(sketch_internal.owner_of(r.source), format(
      'SELECT at FROM %s ORDER BY t OFFSET %s LIMIT 1',
      sketch_internal.rows_sql(r, pending * sketch_internal.span('-infinity', ends), part => 'times'), batch_rows
    )) last(at timestamptz)
    WHERE at <@ pending));
END $$;
COMMENT ON FUNCTION sketch_internal.batch_end IS 'the bucket boundary that ends a batch of about so many pending rows';

CREATE FUNCTION sketch_internal.consume_notes(r sketch_internal.rollup, starts timestamptz, ends timestamptz)
  RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  batch tstzmultirange := sketch_internal.span(starts, ends);
  taken record;
BEGIN
  -- Notes go first. The rebuild then sees every row that they stood for, and any later row leaves a note of its own.
  SELECT * INTO taken FROM sketch_internal.change_as(sketch_internal.owner_of(r.source), format($sql$
    WITH removed AS (DELETE FROM %1$s WHERE starts < %3$L AND ends > %2$L RETURNING *),
    taken AS (SELECT tstzrange(starts, ends) AS part, is_change FROM removed GROUP BY starts, ends, is_change),
    put_back AS (
      INSERT INTO %1$s SELECT lower(rest), upper(rest), is_change FROM taken, unnest(multirange(part) - %4$L) rest)
    SELECT range_agg(part), range_agg(part) FILTER (WHERE is_change) FROM taken $sql$,
    sketch_internal.store(r, 'notes'), starts, ends, batch)) notes(noted tstzmultirange, changed tstzmultirange);
  PERFORM sketch_internal.forget_notes();
  IF taken.noted IS NOT NULL THEN
    PERFORM sketch_internal.rebuild_buckets(
      r, taken.noted * batch, coalesce(taken.changed * batch, '{}') - sketch_internal.expired(r));
  END IF;
END $$;
COMMENT ON FUNCTION sketch_internal.consume_notes IS 'rebuilds the noted buckets of a range, and removes their notes';

CREATE FUNCTION sketch_internal.use_maintenance_memory() RETURNS void LANGUAGE plpgsql AS $$
BEGIN
  PERFORM set_config('work_mem', max(pg_size_bytes(current_setting(name)) / 1024)::text, true)
  FROM unnest('{work_mem,maintenance_work_mem}'::text[]) name;
END $$;
COMMENT ON FUNCTION sketch_internal.use_maintenance_memory IS 'raises work_mem until the user''s call returns';

CREATE FUNCTION sketch_internal.refresh_batch(r sketch_internal.rollup, starts timestamptz, batch_rows bigint)
  RETURNS timestamptz LANGUAGE plpgsql AS $$
DECLARE
  ends timestamptz := sketch_internal.batch_end(
    r, sketch_internal.noted(r) * sketch_internal.span(starts, 'infinity'), batch_rows);
BEGIN
  PERFORM sketch_internal.use_maintenance_memory();
  IF starts = '-infinity' AND r.horizon > '-infinity' THEN
    PERFORM sketch_internal.add_late_rows(r);
  END IF;
  PERFORM sketch_internal.consume_notes(r, starts, ends);
  RETURN ends;
END $$;
COMMENT ON FUNCTION sketch_internal.refresh_batch IS
  'does one batch of a refresh, and returns where the next starts: infinity after the last';

CREATE FUNCTION sketch_internal.advance_watermark(r sketch_internal.rollup, at_least timestamptz DEFAULT NULL)
  RETURNS sketch_internal.rollup LANGUAGE plpgsql AS $$
DECLARE
  present timestamptz := clock_timestamp();
  searched_from timestamptz;
  newest timestamptz;
BEGIN
  -- The last bucket may hold future events only, so look in the last two.
  SELECT min(starts) INTO searched_from FROM sketch_internal.level l, LATERAL (
    SELECT starts FROM sketch_internal.bucket
    WHERE rollup_id = r.id AND level = l.number AND starts <= present AND events > 0 ORDER BY starts DESC LIMIT 2) last
  WHERE l.rollup_id = r.id GROUP BY l.number ORDER BY l.number LIMIT 1;
  SELECT at INTO newest FROM sketch_internal.query_as(sketch_internal.owner_of(r.source), format(
    'SELECT at FROM %s ORDER BY t DESC LIMIT 1',
    sketch_internal.rows_sql(r, sketch_internal.span(searched_from, present)))) last(at timestamptz);
  UPDATE sketch_internal.rollup SET watermark = greatest(watermark, at_least, sketch_internal.minus(newest, lateness))
  WHERE id = r.id RETURNING * INTO r;
  RETURN r;
END $$;
COMMENT ON FUNCTION sketch_internal.advance_watermark IS
  'moves the watermark after the newest event that is not in the future';

CREATE FUNCTION sketch_internal.catch_up(r sketch_internal.rollup) RETURNS sketch_internal.rollup LANGUAGE plpgsql AS $$
DECLARE
  reached timestamptz := '-infinity';
BEGIN
  WHILE reached < 'infinity' LOOP
    reached := sketch_internal.refresh_batch(r, reached, 2000000);
  END LOOP;
  RETURN sketch_internal.advance_watermark(r);
END $$;
COMMENT ON FUNCTION sketch_internal.catch_up IS 'brings every bucket up to date within this transaction';

CREATE FUNCTION sketch_store.refresh_step(rollup text, starts timestamptz, batch_rows bigint, began_at timestamptz)
  RETURNS timestamptz LANGUAGE sketch_definer AS $$
DECLARE
  r sketch_internal.rollup := sketch_internal.lock_rollup(rollup);
  reached timestamptz;
BEGIN
  IF batch_rows IS NULL OR batch_rows < 1 THEN
    RAISE invalid_parameter_value USING
      MESSAGE = format('batch_rows must be at least 1, not %s', coalesce(batch_rows::text, 'null')),
      HINT = 'Leave it out for batches of two million rows.';
  END IF;
  IF starts IS DISTINCT FROM sketch.bucket_start(starts, (sketch_internal.level_of(r, 1)).width, r.time_zone)
      OR starts IS NULL THEN
    RAISE invalid_parameter_value USING
      MESSAGE = format('a batch cannot start at %s', starts),
      HINT = 'Use CALL sketch.refresh.';
  END IF;
  reached := sketch_internal.refresh_batch(r, starts, batch_rows);
  IF reached = 'infinity' THEN
    PERFORM sketch_internal.apply_retention(sketch_internal.advance_watermark(r));
    UPDATE sketch_internal.rollup SET refreshed_at = clock_timestamp(), refresh_duration = clock_timestamp() - began_at
    WHERE id = r.id;
  ELSE
    RAISE NOTICE 'rollup "%" is refreshed up to %', r.name, reached;
  END IF;
  RETURN reached;
END $$;
COMMENT ON FUNCTION sketch_store.refresh_step IS 'one transaction of sketch.refresh';

CREATE FUNCTION sketch_store.owned_rollups() RETURNS text[] STABLE LANGUAGE sketch_definer AS $$
BEGIN
  RETURN ARRAY(SELECT r.name FROM sketch_internal.rollup r WHERE sketch_internal.may_manage(r) ORDER BY r.id);
END $$;
COMMENT ON FUNCTION sketch_store.owned_rollups IS 'the names of the rollups that the caller may manage';

-- A procedure that commits can neither change role nor pin its search_path. It runs as its caller and qualifies every
-- name.
CREATE PROCEDURE sketch.refresh(rollup text DEFAULT NULL, batch_rows bigint DEFAULT 2000000) LANGUAGE plpgsql AS $$
DECLARE
  commits pg_catalog.bool := sketch_store.can_commit();
  name pg_catalog.text;
  began_at pg_catalog.timestamptz;
  reached pg_catalog.timestamptz;
  failed pg_catalog.text[];
  failure pg_catalog.text;
BEGIN
  FOREACH name IN ARRAY CASE WHEN rollup IS NULL THEN sketch_store.owned_rollups() ELSE ARRAY[rollup] END LOOP
    began_at := pg_catalog.clock_timestamp();
    reached := '-infinity';
    WHILE reached OPERATOR(pg_catalog.<) 'infinity' LOOP
      IF commits THEN
        COMMIT;
        SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
      END IF;
      BEGIN
        reached := sketch_store.refresh_step(name, reached, batch_rows, began_at);
      EXCEPTION WHEN OTHERS THEN
        IF rollup IS NOT NULL OR NOT commits THEN
          RAISE;
        END IF;
        -- One broken rollup must not hold up the rest.
        RAISE WARNING 'could not refresh rollup "%": %', name, SQLERRM;
        failed := pg_catalog.array_append(failed, name);
        failure := SQLSTATE;
        EXIT;
      END;
    END LOOP;
  END LOOP;
  IF failed IS NOT NULL THEN
    COMMIT;
    RAISE 'could not refresh rollups %', failed USING ERRCODE = failure,
        HINT = 'Refresh each by name to see its error. The others are refreshed.';
  END IF;
END $$;
COMMENT ON PROCEDURE sketch.refresh IS
  'brings the stored buckets of a rollup, or of all yours, up to date, committing after each batch';

CREATE FUNCTION sketch_internal.past_moment(before timestamptz) RETURNS timestamptz LANGUAGE plpgsql AS $$
BEGIN
  IF before IS NULL OR before > clock_timestamp() THEN
    RAISE invalid_parameter_value USING
      MESSAGE = format('before must be in the past, not %s', coalesce(before::text, 'null')),
      HINT = 'Neither the watermark nor the horizon can ever move back.';
  END IF;
  RETURN before;
END $$;
COMMENT ON FUNCTION sketch_internal.past_moment IS 'its argument, or an error if that is in the future';

CREATE FUNCTION sketch.close(rollup text, before timestamptz) RETURNS timestamptz LANGUAGE sketch_definer AS $$
BEGIN
  before := sketch_internal.past_moment(before);
  RETURN nullif((sketch_internal.advance_watermark(
    sketch_internal.catch_up(sketch_internal.lock_rollup(rollup)), before)).watermark, '-infinity');
END $$;
COMMENT ON FUNCTION sketch.close IS 'refreshes, makes the buckets before a time final, and returns the watermark';
