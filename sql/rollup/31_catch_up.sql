-- Turning notes into buckets, a batch at a time.

CREATE OR REPLACE FUNCTION sketch_internal.has_time_index(r sketch_internal.rollup)
  RETURNS boolean STABLE LANGUAGE plpgsql AS $$
DECLARE
  time_column name := (sketch_internal.time_column(r)).attname;
BEGIN
  RETURN EXISTS (
    SELECT FROM sketch_internal.member t JOIN pg_index i ON i.indrelid = t.relation AND i.indisvalid
    JOIN pg_class c ON c.oid = i.indexrelid JOIN pg_am am ON am.oid = c.relam AND am.amname = 'btree'
    JOIN pg_attribute a ON (a.attrelid, a.attnum) = (i.indrelid, i.indkey[0]) AND a.attname = time_column
    WHERE t.rollup_id = r.id AND NOT t.has_left);
END $$;
COMMENT ON FUNCTION sketch_internal.has_time_index IS
  'whether the source has a B-tree that starts with the time column';

CREATE OR REPLACE FUNCTION sketch_internal.batch_end(
  r sketch_internal.rollup, pending tstzmultirange, batch_rows bigint
) RETURNS timestamptz STABLE LANGUAGE plpgsql AS $$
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
      SELECT sum(c.reltuples)::bigint / 4 FROM pg_class c
      WHERE c.oid IN (SELECT unnest(sketch_internal.members(r))) AND c.relkind = 'r'));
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

CREATE OR REPLACE FUNCTION sketch_internal.consume_notes(r sketch_internal.rollup, starts timestamptz, ends timestamptz)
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
  PERFORM sketch_internal.forget_notes(), sketch_internal.adopt_meaning(r);
  IF taken.noted IS NOT NULL THEN
    PERFORM sketch_internal.rebuild_buckets(
      r, sketch_internal.widened(taken.noted * batch, (sketch_internal.meaning_of(r, 'zone', false)).slack),
      coalesce(taken.changed * batch, '{}') - sketch_internal.expired(r));
    PERFORM sketch_internal.record_rebuilt_rejects(
      r, taken.noted * batch, taken.noted * batch - sketch_internal.expired(r));
  END IF;
END $$;
COMMENT ON FUNCTION sketch_internal.consume_notes IS 'rebuilds the noted buckets of a range, and removes their notes';

CREATE OR REPLACE FUNCTION sketch_internal.use_maintenance_memory() RETURNS void LANGUAGE plpgsql AS $$
BEGIN
  PERFORM set_config('work_mem', max(pg_size_bytes(current_setting(name)) / 1024)::text, true)
  FROM unnest('{work_mem,maintenance_work_mem}'::text[]) name;
END $$;
COMMENT ON FUNCTION sketch_internal.use_maintenance_memory IS 'raises work_mem until the user''s call returns';

CREATE OR REPLACE FUNCTION sketch_internal.finish_arrival(r sketch_internal.rollup, expects_more boolean DEFAULT false)
  RETURNS void LANGUAGE plpgsql AS $$
BEGIN
  IF sketch_internal.missing_from_restore(r) IS NOT NULL THEN
    RETURN;
  ELSIF sketch_internal.arrived_short(r) THEN
    PERFORM sketch_internal.request_rebuild(r, sketch_internal.span('-infinity', 'infinity'));
    IF expects_more THEN
      RETURN;
    END IF;
    PERFORM sketch_internal.execute_as(sketch_internal.owner_of(r.source), format(
      'INSERT INTO %1$s SELECT ''-infinity'' WHERE NOT EXISTS (TABLE %1$s)', sketch_internal.store(r, 'fence')));
  END IF;
  UPDATE sketch_internal.rollup SET is_arriving = false, awaited_rows = NULL WHERE id = r.id;
  PERFORM sketch_internal.record_meaning(r);
END $$;
COMMENT ON FUNCTION sketch_internal.finish_arrival IS
  'once a restore has brought all that it will, makes the rollup one like any other';

CREATE OR REPLACE FUNCTION sketch_internal.lock_rollup(given text) RETURNS sketch_internal.rollup LANGUAGE plpgsql AS $$
DECLARE
  r sketch_internal.rollup := sketch_internal.owned_rollup(given);
BEGIN
  PERFORM sketch_internal.require_read_committed(r);
  PERFORM FROM sketch_internal.rollup WHERE id = r.id FOR NO KEY UPDATE;
  PERFORM sketch_internal.hold_source(source) FROM sketch_internal.rollup WHERE id = r.id;
  r := sketch_internal.owned_rollup(r.name);
  PERFORM sketch_internal.note_owed_rebuild(r);
  IF r.is_arriving THEN
    PERFORM sketch_internal.finish_arrival(r);
    r.is_arriving := false;
  END IF;
  PERFORM sketch_internal.follow_meaning(r);
  RETURN r;
END $$;
COMMENT ON FUNCTION sketch_internal.lock_rollup IS
  'a rollup that the caller may manage, once no one else is changing its buckets; '
  'readers and writers do not wait for it';

CREATE OR REPLACE FUNCTION sketch_internal.readmit_rejects(r sketch_internal.rollup) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  times tstzmultirange := sketch_internal.rejected_times(
    r, sketch_internal.span('-infinity', 'infinity'), are_dismissed => false);
BEGIN
  IF isempty(times) THEN
    RETURN;
  END IF;
  WITH sound AS (
    SELECT * FROM sketch_internal.change_as(sketch_internal.owner_of(r.source), format(
      'WITH sound AS (SELECT * FROM %s AND error IS NULL), '
      'logged AS (INSERT INTO %s SELECT (source_row).* FROM sound WHERE at < %L) SELECT DISTINCT at, digest FROM sound',
      sketch_internal.bad_rows_sql(r, times, '{}'), sketch_internal.store(r, 'late'), r.horizon
    )) found(at timestamptz, digest text)),
  cured AS (DELETE FROM sketch_internal.reject WHERE rollup_id = r.id AND (at, digest) IN (TABLE sound))
  SELECT range_agg(sketch_internal.instant(at)) INTO times FROM sound WHERE at >= r.horizon;
  PERFORM sketch_internal.request_rebuild(r, times) WHERE times IS NOT NULL;
END $$;
COMMENT ON FUNCTION sketch_internal.readmit_rejects IS 'has rows that have stopped raising counted like new ones';

CREATE OR REPLACE FUNCTION sketch_internal.refresh_batch(
  r sketch_internal.rollup, starts timestamptz, batch_rows bigint
) RETURNS timestamptz LANGUAGE plpgsql AS $$
DECLARE
  ends timestamptz;
BEGIN
  PERFORM sketch_internal.use_maintenance_memory();
  IF starts = '-infinity' AND sketch_internal.changed_meaning(r) IS NOT NULL THEN
    RAISE WARNING 'rollup "%" leaves its history as it is: %', r.name, sketch_internal.changed_meaning(r)
      USING ERRCODE = 'object_not_in_prerequisite_state', HINT = sketch_internal.settling_hint(r),
            DETAIL = 'Until that is settled, late rows wait, and neither the horizon nor retention moves on.';
  ELSIF starts = '-infinity' THEN
    PERFORM sketch_internal.readmit_rejects(r);
    PERFORM sketch_internal.add_late_rows(r) WHERE r.horizon > '-infinity';
  END IF;
  ends := sketch_internal.batch_end(r, sketch_internal.noted(r) * sketch_internal.span(starts, 'infinity'), batch_rows);
  PERFORM sketch_internal.consume_notes(r, starts, ends);
  RETURN ends;
END $$;
COMMENT ON FUNCTION sketch_internal.refresh_batch IS
  'does one batch of a refresh, and returns where the next starts: infinity after the last';

CREATE OR REPLACE FUNCTION sketch_internal.advance_watermark(
  r sketch_internal.rollup, at_least timestamptz DEFAULT NULL
) RETURNS sketch_internal.rollup LANGUAGE plpgsql AS $$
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

CREATE OR REPLACE FUNCTION sketch_internal.catch_up(r sketch_internal.rollup)
  RETURNS sketch_internal.rollup LANGUAGE plpgsql AS $$
DECLARE
  reached timestamptz := '-infinity';
BEGIN
  WHILE reached < 'infinity' LOOP
    reached := sketch_internal.refresh_batch(r, reached, 2000000);
  END LOOP;
  RETURN sketch_internal.advance_watermark(r);
END $$;
COMMENT ON FUNCTION sketch_internal.catch_up IS 'brings every bucket up to date within this transaction';
