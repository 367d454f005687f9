-- Turning notes into buckets, a batch at a time.

CREATE OR REPLACE FUNCTION sketch_internal.noted_tenant_sql(r sketch_internal.rollup) RETURNS text
  STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN CASE WHEN sketch_internal.all_dimensions(r) = '{}' THEN 'NULL::integer' ELSE 'd1' END;
END $$;
COMMENT ON FUNCTION sketch_internal.noted_tenant_sql IS 'an expression for the tenant of a row of tenant_notes';

CREATE OR REPLACE FUNCTION sketch_internal.batch_end(r sketch_internal.rollup, starts timestamptz, batch_rows bigint)
  RETURNS timestamptz STABLE LANGUAGE plpgsql AS $$
<<batch>>
DECLARE
  owner oid := sketch_internal.owner_of(r.source);
  width interval := (sketch_internal.level_of(r, 1)).width;
  is_indexed boolean := sketch_internal.has_time_index(r);
  batch_notes constant integer := 100000;
  ends timestamptz := 'infinity';
  pending tstzmultirange;
  for_tenants tstzmultirange;
  slice tstzmultirange;
  seen record;
BEGIN
  IF is_indexed THEN
    -- So that no batch reads the notes of all that follow it.
    SELECT coalesce(sketch.bucket_end(min(at), width, r.time_zone), ends) INTO ends
    FROM sketch_internal.query_as(owner, format(
      'SELECT starts FROM %s WHERE starts >= %L ORDER BY starts OFFSET %s LIMIT 1',
      sketch_internal.store(r, 'tenant_notes'), starts, batch_notes)) last(at timestamptz);
  ELSE
    -- Each batch reads the whole source, so there must be few.
    batch_rows := greatest(batch_rows, (
      SELECT sum(c.reltuples)::bigint / 4 FROM pg_class c
      WHERE c.oid IN (SELECT unnest(sketch_internal.members(r))) AND c.relkind = 'r'));
  END IF;
  SELECT times * sketch_internal.span(greatest(starts, r.horizon), ends), times - coalesce(for_all, '{}')
  INTO pending, for_tenants FROM sketch_internal.query_as(owner, format($sql$
    SELECT range_agg(tstzrange(starts, ends)), range_agg(tstzrange(starts, ends)) FILTER (WHERE is_for_all)
    FROM (SELECT starts, ends, true FROM ONLY %1$s WHERE %3$s
          UNION SELECT starts, ends, num_nulls(%4$s) > 0 FROM %2$s WHERE %3$s) notes(starts, ends, is_for_all) $sql$,
    sketch_internal.store(r, 'notes'), sketch_internal.store(r, 'tenant_notes'),
    format('starts < %L AND ends > %L', ends, starts), sketch_internal.noted_tenant_sql(r)
  )) notes(times tstzmultirange, for_all tstzmultirange);
  -- To count a bucket's rows would take longer than to rebuild a few of its tenants, so its stored size has to do.
  SELECT least(batch.ends, min(b.ends) FILTER (WHERE so_far > batch_rows)),
         pending - coalesce(range_agg(tstzrange(b.starts, b.ends)), '{}')
  INTO ends, pending FROM (SELECT *, sum(events) OVER (ORDER BY stored.starts) AS so_far
                           FROM sketch_internal.buckets_in(r, 1, for_tenants * pending) stored WHERE events > 0) b;
  FOR slice IN
    SELECT range_agg(part) FROM unnest(pending * sketch_internal.span(starts, ends)) WITH ORDINALITY parts(part, place)
    GROUP BY CASE WHEN is_indexed THEN (place - 1) / sketch_internal.max_ranges() END ORDER BY 1
  LOOP
    SELECT * INTO seen FROM sketch_internal.query_as(owner, format(
      'SELECT count(*), max(at) FROM (SELECT at FROM %s ORDER BY t LIMIT %s) first',
      sketch_internal.rows_sql(r, slice, part => 'times'), least(batch_rows, 1e18) + 1
    )) counted(rows bigint, last timestamptz);
    IF seen.rows > batch_rows THEN
      RETURN least(ends, sketch.bucket_end(seen.last, width, r.time_zone));
    END IF;
    batch_rows := batch_rows - seen.rows;
  END LOOP;
  RETURN ends;
END $$;
COMMENT ON FUNCTION sketch_internal.batch_end IS 'the bucket boundary that ends a batch of about so many pending rows';

CREATE OR REPLACE FUNCTION sketch_internal.doubted_for_all(r sketch_internal.rollup, noted tstzmultirange)
  RETURNS tstzmultirange STABLE LANGUAGE plpgsql AS $$
DECLARE
  slack interval := (sketch_internal.meaning_of(r, 'zone', false)).slack;
BEGIN
  IF slack IS NOT NULL THEN
    RETURN sketch_internal.widened(noted, slack);
  END IF;
  RETURN noted * (
    SELECT coalesce(range_agg(tstzrange(c.starts, sketch.bucket_end(c.starts, l.width, r.time_zone))), '{}')
           + sketch_internal.rejected_times(r, noted)
    FROM sketch_internal.bucket_check c JOIN sketch_internal.level l ON (l.rollup_id, l.number) = (c.rollup_id, c.level)
    WHERE c.rollup_id = r.id AND c.is_mismatch);
END $$;
COMMENT ON FUNCTION sketch_internal.doubted_for_all IS
  'where, around some noted times, the rows of tenants without a note may be wrong too';

CREATE OR REPLACE FUNCTION sketch_internal.consume_notes(r sketch_internal.rollup, starts timestamptz, ends timestamptz)
  RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  batch tstzmultirange := sketch_internal.span(starts, ends);
  tenant text := (SELECT name FROM sketch_internal.dimension WHERE (rollup_id, number) = (r.id, 1));
  -- To list more costs more than it spares.
  most_tenants constant integer := 10000;
  taken record;
BEGIN
  -- Notes go first. The rebuild then sees every row that they stood for, and any later row leaves a note of its own.
  -- Tenants with about as many noted buckets form a class, and share their times. Each class is one scan of the source.
  SELECT range_agg(times) * batch AS noted, range_agg(changed) * batch AS changed,
         range_agg(times) FILTER (WHERE tenants IS NULL) * batch AS for_all,
         array_agg((jsonb_build_object(tenant, tenants), times * batch)::sketch_internal.share)
           FILTER (WHERE tenants IS NOT NULL) AS shares
  INTO taken FROM sketch_internal.change_as(sketch_internal.owner_of(r.source), format($sql$
    WITH ranges AS (DELETE FROM ONLY %1$s WHERE starts < %4$L AND ends > %3$L RETURNING starts, ends, is_change),
    buckets AS (DELETE FROM %2$s WHERE starts < %4$L AND ends > %3$L RETURNING starts, ends, is_change, %6$s AS d1),
    taken AS (
      SELECT tstzrange(starts, ends) AS part, is_change, d1
      FROM (TABLE buckets UNION ALL SELECT *, NULL FROM ranges) removed GROUP BY starts, ends, is_change, d1),
    put_back AS (
      INSERT INTO %1$s
      SELECT DISTINCT lower(rest), upper(rest), is_change FROM taken, unnest(multirange(part) - %5$L) rest
      WHERE NOT part <@ %5$L::tstzmultirange),
    tenants AS (
      SELECT d1, range_agg(part) AS times, range_agg(part) FILTER (WHERE is_change) AS changed,
             CASE WHEN num_nulls(d1) = 0 THEN floor(ln(count(*)) / ln(8)) END AS class
      FROM taken GROUP BY d1)
    SELECT CASE WHEN class IS NOT NULL AND count(*) <= %7$s THEN jsonb_agg(concat(d1)) END,
           range_agg(times), range_agg(changed)
    FROM tenants GROUP BY class $sql$,
    sketch_internal.store(r, 'notes'), sketch_internal.store(r, 'tenant_notes'), starts, ends, batch,
    sketch_internal.noted_tenant_sql(r), most_tenants
  )) classes(tenants jsonb, times tstzmultirange, changed tstzmultirange);
  PERFORM sketch_internal.forget_notes(), sketch_internal.adopt_meaning(r);
  IF taken.noted IS NOT NULL THEN
    PERFORM sketch_internal.rebuild_buckets(
      r, coalesce(taken.for_all, '{}') + sketch_internal.doubted_for_all(r, taken.noted),
      coalesce(taken.changed, '{}') - sketch_internal.expired(r), taken.shares);
    PERFORM sketch_internal.record_rebuilt_rejects(r, taken.noted, taken.noted - sketch_internal.expired(r));
  END IF;
END $$;
COMMENT ON FUNCTION sketch_internal.consume_notes IS
  'rebuilds what is noted in a range, for the noted tenants alone where it can, and removes the notes';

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
  -- A dump of 0.1.0 does not say which rows are to come, and another worker may still be loading some.
  ELSIF expects_more AND r.awaited_rows IS NULL THEN
    RETURN;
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
      sketch_internal.bad_rows_sql(r, times), sketch_internal.store(r, 'late'), r.horizon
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
  owed integer;
  ends timestamptz;
BEGIN
  PERFORM sketch_internal.use_maintenance_memory();
  IF starts = '-infinity' AND sketch_internal.changed_meaning(r) IS NOT NULL THEN
    RAISE WARNING 'rollup "%" leaves its history as it is: %', r.name, sketch_internal.changed_meaning(r)
      USING ERRCODE = 'object_not_in_prerequisite_state', HINT = sketch_internal.settling_hint(r),
            DETAIL = 'Until that is settled, late rows wait, and neither the horizon nor retention moves on.';
  ELSIF starts = '-infinity' THEN
    -- Finest first, since the others are made of it.
    FOR owed IN SELECT level FROM sketch_internal.owed_buckets WHERE rollup_id = r.id ORDER BY level LOOP
      IF sketch_internal.make_owed_batch(r, owed, batch_rows) THEN
        RETURN starts;
      END IF;
    END LOOP;
    PERFORM sketch_internal.readmit_rejects(r);
    PERFORM sketch_internal.add_late_rows(r) WHERE r.horizon > '-infinity';
  END IF;
  ends := sketch_internal.batch_end(r, starts, batch_rows);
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
