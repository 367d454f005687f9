-- Holding stored buckets against the source.

CREATE OR REPLACE FUNCTION sketch_internal.open_mismatches(r sketch_internal.rollup)
  RETURNS TABLE (level integer, starts timestamptz, ends timestamptz, found_at timestamptz)
  STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN QUERY
  SELECT c.level, c.starts, sketch.bucket_end(c.starts, l.width, r.time_zone), c.checked_at
  FROM sketch_internal.level l, LATERAL (
    SELECT * FROM sketch_internal.bucket_check b WHERE (b.rollup_id, b.level) = (r.id, l.number) AND b.is_mismatch
      -- Erasure can leave thousands of parts. The subquery unpacks them once, and not for each row.
      AND b.starts <@ (SELECT l.kept + '{}') OFFSET 0) c
  WHERE l.rollup_id = r.id ORDER BY c.level, c.starts;
END $$;
COMMENT ON FUNCTION sketch_internal.open_mismatches IS 'the kept buckets that failed their last check, finest first';

CREATE OR REPLACE FUNCTION sketch_internal.checks_in(r sketch_internal.rollup, level integer, ranges tstzmultirange)
  RETURNS SETOF sketch_internal.bucket_check STABLE LANGUAGE plpgsql SET enable_seqscan = off AS $$
BEGIN
  RETURN QUERY SELECT found.* FROM unnest(ranges) part, LATERAL (
    SELECT * FROM sketch_internal.bucket_check c WHERE (c.rollup_id, c.level) = (r.id, checks_in.level)
      AND c.starts >= lower(part) AND c.starts < upper(part) OFFSET 0) found;
END $$;
COMMENT ON FUNCTION sketch_internal.checks_in IS 'the last checks of some buckets';

CREATE OR REPLACE FUNCTION sketch_internal.findings_of(r sketch_internal.rollup, level integer, starts timestamptz)
  RETURNS SETOF sketch_internal.group_check STABLE LANGUAGE plpgsql SET enable_seqscan = off AS $$
BEGIN
  RETURN QUERY SELECT * FROM sketch_internal.group_check f
  WHERE (f.rollup_id, f.level, f.starts) = (r.id, findings_of.level, findings_of.starts);
END $$;
COMMENT ON FUNCTION sketch_internal.findings_of IS 'the findings about one bucket, by index whatever statistics say';

CREATE OR REPLACE FUNCTION sketch_internal.relative_error(f sketch_internal.group_check)
  RETURNS double precision IMMUTABLE LANGUAGE sql
  RETURN CASE WHEN (f).exact = (f).estimate THEN 0
              ELSE (coalesce((f).estimate, CASE (f).problem WHEN 'missing group' THEN 0 END) - (f).exact)::float8
                   / nullif(abs((f).exact), 0)::float8 END;
COMMENT ON FUNCTION sketch_internal.relative_error IS 'by what fraction an estimate is too high';

CREATE OR REPLACE FUNCTION sketch_store.exact_count_step(internal, anycompatible) RETURNS internal
  IMMUTABLE PARALLEL SAFE LANGUAGE c AS 'MODULE_PATHNAME', 'pg_sketch_exact_count_step';
COMMENT ON FUNCTION sketch_store.exact_count_step IS 'internal: supports exact_count';

CREATE OR REPLACE FUNCTION sketch_store.exact_count_finish(internal) RETURNS bigint
  IMMUTABLE PARALLEL SAFE LANGUAGE c AS 'MODULE_PATHNAME', 'pg_sketch_exact_count_finish';
COMMENT ON FUNCTION sketch_store.exact_count_finish IS 'internal: supports exact_count';

CREATE OR REPLACE AGGREGATE sketch_store.exact_count(anycompatible) (
  STYPE = internal, SFUNC = sketch_store.exact_count_step, FINALFUNC = sketch_store.exact_count_finish,
    PARALLEL = SAFE);
COMMENT ON AGGREGATE sketch_store.exact_count(anycompatible) IS
  'count(DISTINCT value) without a sort; it raises 54000 rather than pass twice the memory of a hash aggregate';

CREATE OR REPLACE FUNCTION sketch_internal.replayed_rows_sql(
  r sketch_internal.rollup, l sketch_internal.level, ranges tstzmultirange
) RETURNS text STABLE LANGUAGE plpgsql AS $$
DECLARE
  source_rows text := sketch_internal.rows_sql(r, ranges);
  overflowing tstzmultirange := (
    SELECT range_agg(tstzrange(starts, ends)) FROM sketch_internal.buckets_in(r, l.number, ranges) WHERE overflows);
  labels integer[] := (sketch_internal.all_dimensions(r))[2:];
  measures integer[] := array_remove(sketch_internal.all_measures(r), 0);
BEGIN
  IF overflowing IS NULL THEN
    RETURN source_rows;
  END IF;
  -- A sort brings each tenant's rows to its mark. A lookup that matches NULL would read every mark for every row.
  RETURN format($sql$
    (SELECT at, d1%1$s%2$s FROM (
       SELECT *, bool_or(is_mark) OVER (PARTITION BY %3$s, d1) AS is_total FROM (
         SELECT false AS is_mark, at, d1%4$s%2$s FROM %5$s
         UNION ALL SELECT true, bucket, d1%4$s%6$s FROM %7$s WHERE overflow IS NOT NULL AND %8$s) mixed) marked
     WHERE NOT is_mark) relabelled $sql$,
    sketch_internal.columns_sql(', CASE WHEN NOT is_total THEN d%1$s END AS d%1$s', labels),
    sketch_internal.columns_sql(', m%s', measures), sketch_internal.bucket_sql(r, 'at', l.width),
    sketch_internal.columns_sql(', d%s', labels), source_rows, sketch_internal.columns_sql(', NULL', measures),
    sketch_internal.level_table(r, l.number), sketch_internal.ranges_sql('bucket', overflowing));
END $$;
COMMENT ON FUNCTION sketch_internal.replayed_rows_sql IS
  'what follows FROM to read raw rows, without the labels of tenants that a level stores as totals only';

CREATE OR REPLACE FUNCTION sketch_store.first_step(anyelement, anyelement) RETURNS anyelement
  IMMUTABLE STRICT PARALLEL SAFE LANGUAGE c AS 'MODULE_PATHNAME', 'pg_sketch_first_step';
COMMENT ON FUNCTION sketch_store.first_step IS 'internal: supports first_of';

CREATE OR REPLACE AGGREGATE sketch_store.first_of(anyelement) (
  STYPE = anyelement, SFUNC = sketch_store.first_step, PARALLEL = SAFE);
COMMENT ON AGGREGATE sketch_store.first_of(anyelement) IS 'the first value that is not NULL';

CREATE OR REPLACE FUNCTION sketch_internal.comparison(
  r sketch_internal.rollup, m sketch_internal.measure, width interval, spills boolean, OUT replayed text,
  OUT stored text, OUT judged text
) STABLE LANGUAGE plpgsql AS $$
DECLARE
  k sketch_internal.measure_kind := sketch_internal.kind_named(m.kind);
  counted text := CASE WHEN NOT k.counts_distinct THEN 'NULL::bigint' WHEN spills THEN 'count(DISTINCT %1$s)'
                       ELSE 'sketch_store.exact_count(%1$s)' END;
BEGIN
  replayed := coalesce(format(', ' || k.replay_sql || ' AS %1$s', 'm' || m.number, m.parameter, '@extschema@'),
                       sketch_internal.measures_sql(r, ARRAY[m.number], 'build'))
              || format(', ' || counted || ' AS x%2$s', sketch_internal.comparable_sql(r, m.number), m.number);
  stored := format(CASE WHEN k.is_sketch THEN ', CASE WHEN (%2$s.sketch_verify(m%1$s::bytea)).ok THEN m%1$s END, NULL'
                        ELSE ', m%1$s, NULL' END, m.number, '@extschema@');
  judged := format('(%1$s, %4$L::boolean, %5$L::boolean AND s%1$s IS NULL AND NOT bucket <@ %6$L::tstzmultirange, '
                   || k.judge_sql || ')',
                   m.number, m.parameter, '@extschema@',
                   (SELECT is_reported FROM sketch_internal.measure_names(r) WHERE number = m.number), k.is_sketch,
                   sketch_internal.buckets_around(sketch_internal.missing_times(r, m.kind, m.name), width,
                     r.time_zone));
END $$;
COMMENT ON FUNCTION sketch_internal.comparison IS
  'the SQL that replays a measure, reads it as stored, and judges the two as its kind says';

CREATE OR REPLACE FUNCTION sketch_internal.comparison_sql(
  r sketch_internal.rollup, l sketch_internal.level, ranges tstzmultirange, spills boolean
) RETURNS text STABLE LANGUAGE plpgsql AS $$
DECLARE
  dimensions integer[] := sketch_internal.all_dimensions(r);
  measures integer[] := sketch_internal.all_measures(r);
  has_source boolean := NOT ranges && sketch_internal.expired(r);
  lists record;
BEGIN
  SELECT string_agg(c.replayed, '' ORDER BY m.number) AS replayed, string_agg(c.stored, '' ORDER BY m.number) AS stored,
         string_agg(c.judged, ', ' ORDER BY m.number) AS judged
  INTO lists FROM sketch_internal.measure m, sketch_internal.comparison(r, m, l.width, spills) c
  WHERE m.rollup_id = r.id;
  -- Grouping pairs the two sides, since a join would not match NULL with NULL.
  RETURN format($sql$
    WITH sides AS (
      SELECT %1$s AS bucket%2$s, false AS is_stored, false AS is_total%3$s FROM %4$s %5$s
      UNION ALL SELECT bucket%2$s, true, overflow IS NOT NULL%6$s FROM %7$s WHERE %8$s),
    pairs AS (
      SELECT bucket, CASE WHEN bool_or(is_total) THEN %9$s ELSE %10$s END AS dimensions,
             count(*) FILTER (WHERE is_stored) AS copies, bool_and(is_stored) AS is_surplus%11$s
      FROM sides %5$s),
    judged AS (
      SELECT bucket, dimensions, number, is_reported, exact, estimate, z_score, m0, bytes, is_outlier, difference,
             CASE WHEN copies = 0 THEN 'missing group' WHEN copies > 1 THEN 'duplicate group'
                  WHEN is_damaged THEN 'damaged' WHEN NOT %13$L::boolean THEN NULL
                  WHEN is_surplus THEN 'surplus group' ELSE difference END AS problem
      FROM pairs, LATERAL (VALUES %12$s)
        columns(number, is_reported, is_damaged, exact, estimate, z_score, bytes, is_outlier, difference))
    SELECT bucket, dimensions, number, CASE WHEN %13$L THEN exact END::numeric, estimate::numeric, z_score, m0, bytes,
           CASE WHEN problem IS NOT NULL THEN 'mismatch' WHEN NOT %13$L::boolean THEN 'no_source'
                WHEN is_outlier THEN 'outlier' ELSE 'ok' END, problem
    FROM judged WHERE is_reported OR problem = difference $sql$,
    sketch_internal.bucket_sql(r, 'at', l.width), sketch_internal.columns_sql(', d%s', dimensions),
      lists.replayed,
    sketch_internal.replayed_rows_sql(r, l, CASE WHEN has_source THEN ranges ELSE '{}' END),
    'GROUP BY 1' || sketch_internal.columns_sql(', d%s', dimensions), lists.stored,
    sketch_internal.level_table(r, l.number),
    sketch_internal.ranges_sql('bucket', ranges), sketch_internal.dimensions_json_sql(r, dimensions[:1]),
    sketch_internal.dimensions_json_sql(r, dimensions),
    sketch_internal.columns_sql(', sketch_store.first_of(m%1$s) FILTER (WHERE is_stored) AS s%1$s, max(x%1$s) AS x%1$s'
                                ', sketch_store.first_of(m%1$s) FILTER (WHERE NOT is_stored) AS m%1$s', measures),
    lists.judged, has_source);
END $$;
COMMENT ON FUNCTION sketch_internal.comparison_sql IS
  'a query that judges each group of some buckets, which all have their raw rows or all lack some';

CREATE OR REPLACE FUNCTION sketch_internal.check_batches(
  r sketch_internal.rollup, l sketch_internal.level, ranges tstzmultirange
) RETURNS SETOF tstzmultirange STABLE LANGUAGE plpgsql AS $$
DECLARE
  is_indexed boolean := sketch_internal.has_time_index(r);
BEGIN
  RETURN QUERY
  WITH sizes AS (
    SELECT starts, sum(events) OVER (ORDER BY starts) - events AS events_before,
           -- Without an index each batch reads the whole source, so there must be few.
           greatest(200000, CASE WHEN NOT is_indexed THEN sum(events) OVER () / 4 END) AS batch_rows
    FROM sketch_internal.buckets_in(r, l.number, ranges)),
  cuts(starts) AS (
    VALUES (lower(ranges)), (sketch_internal.bucket_ceiling(r.horizon, l.width, r.time_zone))
    UNION SELECT min(starts) FROM sizes WHERE events_before >= batch_rows GROUP BY div(events_before, batch_rows)),
  spans(span) AS (
    SELECT sketch_internal.span(starts, lead(starts, 1, 'infinity') OVER (ORDER BY starts)) FROM cuts
    WHERE starts IS NOT NULL),
  runs(run) AS MATERIALIZED (
    SELECT range_agg(part) FROM unnest(ranges) WITH ORDINALITY parts(part, place)
    GROUP BY CASE WHEN is_indexed THEN place / sketch_internal.max_ranges() END)
  SELECT run * span FROM runs JOIN spans ON run && span ORDER BY 1;
END $$;
COMMENT ON FUNCTION sketch_internal.check_batches IS
  'splits some buckets into sets whose distinct values should fit in memory, and that do not span the horizon';

CREATE OR REPLACE FUNCTION sketch_internal.compare_groups(
  r sketch_internal.rollup, l sketch_internal.level, ranges tstzmultirange, spills boolean
) RETURNS SETOF sketch_internal.group_check STABLE LANGUAGE plpgsql
  SET enable_sort = off SET enable_seqscan = on SET timezone = 'UTC' AS $$
BEGIN
  -- Without statistics, many short ranges pass for much of a table, and each batch would read all of it.
  PERFORM set_config('enable_seqscan', 'off', true)
  WHERE ranges <> multirange(range_merge(ranges)) AND sketch_internal.has_time_index(r);
  RETURN QUERY SELECT r.id, l.number, compared.*, NULL::bigint, NULL::timestamptz
  FROM sketch_internal.query_as(sketch_internal.owner_of(r.source),
    sketch_internal.comparison_sql(r, l, ranges, spills))
    compared(starts timestamptz, dimensions jsonb, measure integer, exact numeric, estimate numeric, z_score float8,
             events bigint, bytes integer, verdict text, problem text);
END $$;
COMMENT ON FUNCTION sketch_internal.compare_groups IS 'runs comparison_sql';

CREATE OR REPLACE FUNCTION sketch_internal.compare_batches(
  r sketch_internal.rollup, l sketch_internal.level, ranges tstzmultirange
) RETURNS SETOF sketch_internal.group_check STABLE LANGUAGE plpgsql AS $$
DECLARE
  batch tstzmultirange;
BEGIN
  PERFORM sketch_internal.use_maintenance_memory();
  FOR batch IN SELECT * FROM sketch_internal.check_batches(r, l, ranges) LOOP
    BEGIN
      RETURN QUERY SELECT * FROM sketch_internal.compare_groups(r, l, batch, spills => false);
    EXCEPTION WHEN program_limit_exceeded THEN
      RETURN QUERY SELECT * FROM sketch_internal.compare_groups(r, l, batch, spills => true);
    END;
  END LOOP;
END $$;
COMMENT ON FUNCTION sketch_internal.compare_batches IS 'compares in memory where that fits, and else by sorting';

CREATE OR REPLACE FUNCTION sketch_internal.wrong_totals(r sketch_internal.rollup, level integer, ranges tstzmultirange)
  RETURNS SETOF timestamptz STABLE LANGUAGE plpgsql
  SET enable_seqscan = off SET enable_hashagg = off SET enable_sort = on AS $$
DECLARE
  owner oid := sketch_internal.owner_of(r.source);
  stored text := format('%s WHERE level = %s', sketch_internal.store(r, 'totals'), level);
  keys text := 'overflow' || sketch_internal.columns_sql(', d%s', (sketch_internal.all_dimensions(r))[2:]);
  listed text := keys || sketch_internal.columns_sql(', m%s', sketch_internal.all_measures(r));
  agreement text;
  starts timestamptz;
BEGIN
  IF sketch_internal.all_dimensions(r) = '{}' THEN
    RETURN;
  END IF;
  SELECT string_agg(format(' AND (num_nulls(%1$s, %2$s) = 2 OR ' || (declared).agree_sql || ')',
    format('sketch_store.first_of(m%s) FILTER (WHERE side = 0)', number),
    format('sketch_store.first_of(m%s) FILTER (WHERE side > 0)', number), '@extschema@'), '')
  INTO agreement FROM sketch_internal.measure_names(r);
  FOR starts IN SELECT * FROM sketch_internal.query_as(owner, format(
    'SELECT DISTINCT bucket FROM %s AND %s', stored, sketch_internal.ranges_sql('bucket', ranges)
  )) totalled(bucket timestamptz) LOOP
    BEGIN
      CONTINUE WHEN NOT EXISTS (SELECT FROM sketch_internal.query_as(owner, format($sql$
        SELECT true FROM (SELECT 1 + num_nonnulls(d1) AS side, %1$s FROM %2$s AND bucket = %3$L
                          UNION ALL SELECT 0, %1$s FROM (%4$s) merged) sides
        GROUP BY %5$s HAVING (count(*) = 2 AND sum(side) = 1%6$s) IS NOT TRUE LIMIT 1 $sql$,
        listed, stored, starts, sketch_internal.totals_sql(r, level, ARRAY[starts]), keys, agreement
      )) differences(found boolean));
    EXCEPTION WHEN OTHERS THEN
      -- They are damaged, or the rows that they stand for no longer merge.
      IF sketch_internal.may_pass(SQLSTATE) THEN RAISE; END IF;
    END;
    RETURN NEXT starts;
  END LOOP;
END $$;
COMMENT ON FUNCTION sketch_internal.wrong_totals IS
  'those of some buckets whose totals are not the merge of their rows: by bytes, or for a topk by bounds';

CREATE OR REPLACE FUNCTION sketch_internal.check_buckets(
  r sketch_internal.rollup, level integer, ranges tstzmultirange, checked_at timestamptz
) RETURNS SETOF sketch_internal.group_check STABLE LANGUAGE plpgsql AS $$
#variable_conflict use_variable
DECLARE
  l sketch_internal.level;
BEGIN
  -- The horizon too must be that of this snapshot.
  SELECT * INTO r FROM sketch_internal.rollup known WHERE known.id = r.id;
  l := sketch_internal.level_of(r, level);
  ranges := sketch_internal.buckets_around(ranges, l.width, r.time_zone) * l.kept - sketch_internal.stale_buckets(r,
    level);
  RETURN QUERY
  WITH groups AS (SELECT * FROM sketch_internal.compare_batches(r, l, ranges)),
  entered AS (SELECT * FROM sketch_internal.buckets_in(r, l.number, ranges)),
  -- Behind the horizon, the row count in the catalog is the one witness of a lost group.
  totals AS (
    SELECT starts, coalesce(entered.events, 0) AS events, coalesce(stored.events, 0) AS stored,
      starts < r.horizon AS is_expired, entered.version
    FROM entered FULL JOIN sketch_internal.query_as(sketch_internal.owner_of(r.source), format(
      'SELECT bucket, sum(m0) FROM %s WHERE %s GROUP BY 1', sketch_internal.level_table(r, l.number),
      sketch_internal.ranges_sql('bucket', ranges))) stored(starts timestamptz, events numeric) USING (starts)
    FULL JOIN (SELECT starts FROM sketch_internal.checks_in(r, l.number, ranges) WHERE is_mismatch) failed
      USING (starts)),
  judged AS (
    SELECT starts, dimensions, measure, exact, estimate, z_score, events, bytes, verdict, problem FROM groups
    -- Expiry takes away the proof of a mismatch, not the mismatch.
    UNION ALL SELECT old.starts, old.dimensions, measure, exact, estimate, z_score, old.events, bytes, verdict, problem
              FROM totals, sketch_internal.findings_of(r, l.number, totals.starts) old
              WHERE old.version IS NOT DISTINCT FROM totals.version
                AND is_expired AND old.dimensions IS NOT NULL
                AND (exact IS NOT NULL OR problem ^@ 'different') AND problem <> 'damaged'
    UNION ALL SELECT starts, NULL, 0, events, stored, NULL, NULL, NULL, 'mismatch', 'different total' FROM totals
              WHERE is_expired AND events <> stored
    UNION ALL SELECT starts, NULL, 0, 0, 0, NULL, 0, NULL, CASE WHEN is_expired THEN 'no_source' ELSE 'ok' END, NULL
              FROM totals WHERE NOT (is_expired AND events > 0) AND starts NOT IN (SELECT DISTINCT starts FROM groups))
  SELECT r.id, l.number, f.*, entered.version, checked_at FROM (
    TABLE judged
    -- Totals cannot be judged by rows that are wrong themselves.
    UNION ALL SELECT starts, NULL, 0, NULL, NULL, NULL, NULL, NULL, 'mismatch', 'different totals of all tenants'
              FROM sketch_internal.wrong_totals(r, l.number, ranges - (
                SELECT coalesce(range_agg(tstzrange(starts, sketch.bucket_end(starts, l.width, r.time_zone))), '{}')
                FROM (SELECT DISTINCT starts FROM judged WHERE verdict = 'mismatch') mismatched)) wrong(starts)
  ) f LEFT JOIN entered USING (starts);
END $$;
COMMENT ON FUNCTION sketch_internal.check_buckets IS
  'judges the buckets of a level around a set of times under one snapshot, except those that await a refresh';
