-- Reads are STABLE, so that notes, buckets and source are all seen under the snapshot of the user's statement.

CREATE OR REPLACE FUNCTION sketch_internal.asked_range(starts timestamptz, ends timestamptz) RETURNS tstzmultirange
  STABLE LANGUAGE plpgsql AS $$
BEGIN
  IF starts IS NULL OR ends IS NULL THEN
    RAISE null_value_not_allowed USING MESSAGE = 'starts and ends must not be null',
      HINT = 'Use ''-infinity'' or ''infinity'' for an open end.';
  ELSIF starts > ends THEN
    RAISE invalid_parameter_value USING MESSAGE = format('range starts at %s, after its end at %s', starts, ends),
      HINT = 'Give the earlier time first.';
  END IF;
  RETURN sketch_internal.span(starts, ends);
END $$;
COMMENT ON FUNCTION sketch_internal.asked_range IS 'a user''s half-open range, or an error';

CREATE OR REPLACE FUNCTION sketch.count_distinct(
  rollup text, column_name text, starts timestamptz DEFAULT '-infinity', ends timestamptz DEFAULT 'infinity',
  filter jsonb DEFAULT NULL
) RETURNS bigint STABLE LANGUAGE sketch_definer AS $$
DECLARE
  r sketch_internal.rollup := sketch_internal.find_rollup(rollup);
  measure integer := sketch_internal.measure_number(r, column_name, 'distinct');
BEGIN
  PERFORM sketch_internal.require_one_key(r, sketch_internal.asked_range(starts, ends));
  -- Where small groups are hidden, so is the difference between a small group and none.
  RETURN coalesce((SELECT estimate FROM sketch_internal.query_as(sketch_internal.owner_of(r.source), format(
    'SELECT %s.hll_estimate(m%s) FROM (%s) merged', '@extschema@', measure,
    sketch_internal.read_sql(r, sketch_internal.asked_range(starts, ends),
                             (NULL, '{}', ARRAY[measure], ARRAY[sketch_internal.checked_filter(r, filter)]), false)
  ), hides_errors => NOT sketch_internal.may_read_source(r)) answer(estimate bigint)),
  CASE WHEN (sketch_internal.callers_grant(r)).min_group_size IS NULL THEN 0 END);
END $$;
COMMENT ON FUNCTION sketch.count_distinct IS
  'the estimated number of distinct values of a column from starts up to ends';

CREATE OR REPLACE FUNCTION sketch.plan(rollup text, starts timestamptz, ends timestamptz)
  RETURNS SETOF sketch.plan_piece STABLE LANGUAGE sketch_definer AS $$
DECLARE
  r sketch_internal.rollup := sketch_internal.find_rollup(rollup);
  pieces tstzmultirange[];
BEGIN
  PERFORM sketch_internal.authorize(r, false), sketch_internal.require_full_reader(r);
  pieces := sketch_internal.cover_for_read(r, sketch_internal.asked_range(starts, ends),
                                           sketch_internal.levels_dividing(r, NULL));
  RETURN QUERY
  SELECT coalesce((sketch_internal.level_of(r, number)).name, 'source'), lower(part), upper(part)
  FROM generate_subscripts(pieces, 1) number, unnest(pieces[number]) part ORDER BY 2;
END $$;
COMMENT ON FUNCTION sketch.plan IS 'the level, or the source, that each part of a range is read from';

CREATE OR REPLACE FUNCTION sketch_internal.series_grain(step interval, lookback interval)
  RETURNS interval IMMUTABLE LANGUAGE plpgsql AS $$
BEGIN
  IF lookback IS NULL OR sketch_internal.divides(step, lookback) THEN
    RETURN step;
  ELSIF sketch_internal.months_of(step) > 0 AND sketch_internal.months_of(lookback) > 0 THEN
    RETURN make_interval(months => gcd(sketch_internal.months_of(step), sketch_internal.months_of(lookback))::integer);
  END IF;
  RETURN make_interval(secs => gcd(86400, gcd(sketch_internal.seconds_of(step), sketch_internal.seconds_of(lookback))));
END $$;
COMMENT ON FUNCTION sketch_internal.series_grain IS 'a width that divides both the step and the lookback of a series';

CREATE OR REPLACE FUNCTION sketch_internal.series_clock(moment timestamptz, grain interval, time_zone text)
  RETURNS timestamp IMMUTABLE LANGUAGE sql
  RETURN CASE WHEN grain <= interval '1 hour' THEN moment AT TIME ZONE 'UTC'
         ELSE date_bin(least(grain, interval '1 day'), sketch_internal.wall_clock(moment, time_zone),
                       timestamp '2000-01-01') END;
COMMENT ON FUNCTION sketch_internal.series_clock IS
  'the time by which a lookback is measured: elapsed for short buckets, local for long ones';

CREATE OR REPLACE FUNCTION sketch_internal.bucket_starts(
  starts timestamptz, ends timestamptz, width interval, time_zone text
) RETURNS timestamptz[] IMMUTABLE LANGUAGE plpgsql AS $$
DECLARE
  most constant integer := 1000000;
  bucket timestamptz := sketch.bucket_start(starts, width, time_zone);
  buckets timestamptz[] := '{}';
BEGIN
  IF extract(epoch FROM ends) - extract(epoch FROM starts) > most * extract(epoch FROM width) THEN
    RAISE program_limit_exceeded USING
      MESSAGE = format('a series from %s to %s has more than %s buckets of %s',
                       starts, ends, most, sketch_internal.width_name(width)),
      HINT = 'Ask for a shorter, finite range or a longer step.';
  END IF;
  WHILE bucket < ends LOOP
    buckets := buckets || bucket;
    bucket := sketch.bucket_end(bucket, width, time_zone);
  END LOOP;
  RETURN buckets;
END $$;
COMMENT ON FUNCTION sketch_internal.bucket_starts IS 'the start of each bucket that overlaps a range';

CREATE OR REPLACE FUNCTION sketch.series(
  rollup text, column_name text, starts timestamptz, ends timestamptz, step interval DEFAULT '1 day',
  lookback interval DEFAULT NULL, group_by text[] DEFAULT '{}', filter jsonb DEFAULT NULL
) RETURNS TABLE (bucket timestamptz, dimensions jsonb, estimate bigint) STABLE LANGUAGE sketch_definer AS $$
DECLARE
  r sketch_internal.rollup := sketch_internal.find_rollup(rollup);
  measure integer := sketch_internal.measure_number(r, column_name, 'distinct');
  grouped integer[] := sketch_internal.dimension_numbers(r, group_by);
  ranges tstzmultirange := sketch_internal.asked_range(starts, ends);
  reader sketch_internal.reader := sketch_internal.callers_grant(r);
  measures integer[] := sketch_internal.with_sizes(ARRAY[measure], reader);
  grain interval;
  earliest timestamp;
  grid record;
BEGIN
  IF sketch_internal.width_name(step) IS NULL THEN
    RAISE null_value_not_allowed USING MESSAGE = 'step must not be null', HINT = 'Leave it out for a step of 1 day.';
  ELSIF sketch_internal.months_of(lookback) < 0 OR sketch_internal.seconds_of(lookback) < 0
        OR sketch_internal.seconds_of(lookback) % 1 <> 0
        OR (sketch_internal.months_of(lookback) > 0) = (sketch_internal.seconds_of(lookback) > 0) THEN
    RAISE invalid_parameter_value USING MESSAGE = format('invalid lookback "%s"', lookback),
      HINT = 'Give a positive number of months, or of whole days, hours, minutes and seconds.';
  END IF;
  grain := sketch_internal.series_grain(step, lookback);
  IF lookback IS NOT NULL AND NOT isempty(ranges) AND isfinite(starts) THEN
    earliest := sketch_internal.series_clock(sketch.bucket_end(starts, step, r.time_zone), grain, r.time_zone)
                - lookback;
    ranges := sketch_internal.span(sketch.bucket_start(
      sketch_store.instant(earliest, CASE WHEN grain <= '1 hour' THEN 'UTC' ELSE r.time_zone END), grain, r.time_zone
    ), ends);
  END IF;

  filter := sketch_internal.checked_filter(r, filter);
  PERFORM sketch_internal.require_no_rejects(r, ranges, ARRAY[filter, reader.filter]);

  -- Each grain that ends a step carries the start of that step; the others only feed the windows.
  SELECT array_agg(g.starts) AS starts, array_agg(sketch_internal.series_clock(g.ends, grain, r.time_zone)) AS clocks,
         array_agg(CASE WHEN g.ends > series.starts AND g.ends = sketch.bucket_end(g.starts, step, r.time_zone)
                        THEN sketch.bucket_start(g.starts, step, r.time_zone) END) AS steps
  INTO grid
  FROM (SELECT b, sketch.bucket_end(b, grain, r.time_zone)
        FROM unnest(sketch_internal.bucket_starts(
          least(lower(ranges), series.starts), sketch_internal.bucket_ceiling(series.ends, step, r.time_zone),
          grain, r.time_zone)) b
        WHERE series.starts < series.ends) g(starts, ends);

  RETURN QUERY SELECT * FROM sketch_internal.query_as(sketch_internal.owner_of(r.source), format($sql$
    WITH merged AS (%1$s),
    grid AS (
      SELECT * FROM unnest(%2$L::timestamptz[], %3$L::timestamp[], %4$L::timestamptz[]) grid(bucket, clock, step)),
    cells AS (
      SELECT clock, NULL AS step%11$s%6$s FROM merged JOIN grid USING (bucket)
      UNION ALL SELECT clock, step%12$s%6$s FROM grid, (SELECT %7$s) groups WHERE step IS NOT NULL),
    windows AS (
      SELECT step%6$s%13$s FROM cells WINDOW lookback AS (%8$s ORDER BY clock RANGE %9$L::interval PRECEDING))
    SELECT step, %10$s, m%5$s FROM windows WHERE step IS NOT NULL%14$s ORDER BY step%6$s $sql$,
    -- Small groups are hidden after the windows: hiding small grains would lower the counts.
    sketch_internal.current_sql(r, ranges, (grain, grouped, measures, ARRAY[filter, reader.filter])),
    grid.starts, grid.clocks, grid.steps, measure, sketch_internal.columns_sql(', d%s', grouped),
    CASE WHEN grouped <> '{}'
        THEN format('DISTINCT %s FROM merged', substr(sketch_internal.columns_sql(', d%s', grouped), 2)) END,
    'PARTITION BY' || nullif(substr(sketch_internal.columns_sql(', d%s', grouped), 2), ''),
    coalesce(lookback - interval '1 microsecond', '0'), sketch_internal.dimensions_json_sql(r, grouped),
    sketch_internal.columns_sql(', m%s', measures), sketch_internal.columns_sql(', NULL', measures),
    sketch_internal.columns_sql(', %2$s.hll_estimate_agg(m%1$s) OVER lookback AS m%1$s', measures),
    sketch_internal.large_enough_sql(reader, 'm%s')
  ), hides_errors => NOT sketch_internal.may_read_source(r))
  answer(bucket timestamptz, dimensions jsonb, estimate bigint);
END $$;
COMMENT ON FUNCTION sketch.series IS
  'distinct values for each step and group, over the step or over the lookback that ends with it';
