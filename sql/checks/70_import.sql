-- Loading buckets from elsewhere, behind the horizon. The caller copies them to a temporary table, and the owner takes
-- them from there: sketch_as_role would lift FORCE ROW LEVEL SECURITY from the relation.

CREATE OR REPLACE FUNCTION sketch_internal.import_level(r sketch_internal.rollup, width interval)
  RETURNS sketch_internal.level STABLE LANGUAGE plpgsql AS $$
DECLARE
  l sketch_internal.level := (SELECT known FROM sketch_internal.level known
    WHERE rollup_id = r.id AND name = sketch_internal.width_name(import_level.width));
BEGIN
  IF l.number IS NULL THEN
    RAISE invalid_parameter_value USING MESSAGE = format('rollup "%s" has no level "%s"', r.name, width),
      HINT = 'The view sketch.rollups lists its levels.';
  ELSIF r.horizon = '-infinity' THEN
    RAISE object_not_in_prerequisite_state USING MESSAGE = format('rollup "%s" has no horizon', r.name),
      DETAIL = 'Ahead of the horizon, buckets are built from the source alone.',
      HINT = format('Call sketch.expire(%L, before), with the time at which the history ends.', r.name);
  END IF;
  RETURN l;
END $$;
COMMENT ON FUNCTION sketch_internal.import_level IS 'the level that history is to be loaded into, or an error';

CREATE OR REPLACE FUNCTION sketch_internal.imported_column_sql(
  r sketch_internal.rollup, relation regclass, wanted text, stored pg_attribute
) RETURNS text STABLE LANGUAGE plpgsql AS $$
DECLARE
  names text[] := sketch_internal.column_names(relation);
  name text := names[sketch_internal.match_name(wanted, names)];
  given pg_type := (SELECT t FROM pg_attribute a JOIN pg_type t ON t.oid = sketch_internal.base_type(a.atttypid)
                    WHERE a.attrelid = relation AND a.attname = name);
BEGIN
  IF name IS NULL THEN
    RAISE undefined_column USING MESSAGE = format('relation %s has no column "%s"', relation, wanted),
      HINT = format('Import from a view that has each of %s.', text 'bucket' || sketch_internal.shown_names(r, true));
  ELSIF given.oid = stored.atttypid THEN
    RETURN quote_ident(name);
  ELSIF stored.attname = 'bucket' AND given.oid = ANY ('{timestamp,date}'::regtype[]) THEN
    RETURN format('sketch_store.instant(%I, %L)', name, r.time_zone);
  ELSIF stored.attname = 'bucket' THEN
    RAISE datatype_mismatch USING MESSAGE = format('column "%s" is of type %s', name, given.oid::regtype),
      HINT = 'Give the start of each bucket as a timestamptz, timestamp or date.';
  -- A cast would round.
  ELSIF stored.atttypid = ANY ('{int2,int4,int8}'::regtype[])
        AND given.oid = ANY ('{numeric,float4,float8}'::regtype[]) THEN
    RETURN format('pg_catalog.trim_scale(%s)::pg_catalog.text::%s',
                  sketch_internal.summand_sql(quote_ident(name), given.oid), stored.atttypid::regtype);
  ELSIF stored.attname ^@ 'd' THEN
    RETURN quote_ident(name);
  ELSIF stored.atttypid = 'numeric'::regtype THEN
    RETURN sketch_internal.summand_sql(quote_ident(name), given.oid);
  END IF;
  -- That of postgresql-hll has no cast to ours.
  RETURN format(CASE given.typname WHEN 'hll' THEN '%3$s(%1$I)::%2$s' ELSE '%1$I::%2$s' END,
                name, format_type(stored.atttypid, -1), given.typsend);
END $$;
COMMENT ON FUNCTION sketch_internal.imported_column_sql IS 'an expression for a stored column, from a user''s relation';

CREATE OR REPLACE FUNCTION sketch_store.begin_import(rollup text, level interval, relation regclass) RETURNS text
  LANGUAGE sketch_definer AS $$
DECLARE
  r sketch_internal.rollup := sketch_internal.owned_rollup(rollup);
  names text[] := text 'bucket' || sketch_internal.shown_names(r, true);
BEGIN
  IF num_nulls(level, relation) > 0 THEN
    RAISE null_value_not_allowed USING MESSAGE = 'level and relation must not be null',
      HINT = 'Name a level of the rollup, and the table or view that has its buckets.';
  END IF;
  PERFORM sketch_internal.import_level(r, level);
  EXECUTE format($sql$
    CREATE TEMPORARY TABLE pg_sketch_import (%s) USING heap WITH (toast_tuple_target = 8160) ON COMMIT DROP;
    GRANT INSERT ON pg_temp.pg_sketch_import TO %s; GRANT SELECT ON pg_temp.pg_sketch_import TO %s $sql$,
    sketch_internal.column_types_sql(r, true), sketch_internal.caller()::regrole,
    sketch_internal.owner_of(r.source)::regrole);
  RETURN (
    SELECT format('INSERT INTO pg_temp.pg_sketch_import SELECT %s FROM %s',
      string_agg(sketch_internal.imported_column_sql(r, relation, names[attnum], a), ', ' ORDER BY attnum), relation)
    FROM pg_attribute a WHERE attrelid = to_regclass('pg_temp.pg_sketch_import') AND attnum > 0);
END $$;
COMMENT ON FUNCTION sketch_store.begin_import IS 'makes that temporary table, and returns the statement that fills it';

CREATE OR REPLACE FUNCTION sketch_internal.imported_buckets(
  r sketch_internal.rollup, l sketch_internal.level, OUT entries sketch_internal.bucket[], OUT is_in_order boolean
) STABLE LANGUAGE plpgsql AS $$
DECLARE
  dimensions integer[] := sketch_internal.all_dimensions(r);
  problem text[];
BEGIN
  SELECT array_agg((r.id, l.number, bucket, ends, 1, events, false, now())::sketch_internal.bucket),
         bool_or(is_astray) IS NOT TRUE, min(CASE
    WHEN bucket IS NULL OR NOT isfinite(bucket) OR bucket <> sketch.bucket_start(bucket, l.width, r.time_zone) THEN
      ARRAY[shown, format('it does not start a bucket of %s in time zone %s', l.name,
                          sketch_internal.zone_of(r.time_zone)),
            'Give each bucket by its start. A date or timestamp is read in the time zone of the rollup.']
    WHEN ends > r.horizon THEN ARRAY[shown, format('it ends after the horizon, which is at %s', r.horizon),
      'Leave out the buckets that the source has, or move the horizon with sketch.expire.']
    WHEN repeats THEN ARRAY[shown, 'it has a group more than once',
      'Remove the copies. If they are parts of one group, merge them in a view with GROUP BY.']
    WHEN lacks_events THEN ARRAY[shown, 'a group''s events is null or under 1',
      'Leave out empty groups. If the number of rows is unknown, give a stand-in, such as the distinct count.']
    WHEN lacks_sketch THEN ARRAY[shown, 'a sketch is null', 'If the group had no values, give an empty sketch.']
    WHEN overflows THEN ARRAY[shown, format('one tenant has over %s groups in it', r.max_groups),
      'Raise max_groups with sketch.alter_rollup.'] END)
  INTO entries, is_in_order, problem
  FROM sketch_internal.query_as(sketch_internal.owner_of(r.source), format($sql$
    SELECT bucket, sum(m0)::bigint, min(ctid) < lag(max(ctid)) OVER (ORDER BY bucket),
           bool_or((m0 > 0) IS NOT TRUE), bool_or(false%3$s),
           bucket IN (SELECT bucket FROM %4$s GROUP BY bucket%1$s HAVING count(*) > 1),
           count(*) > %5$s AND bucket IN (SELECT bucket FROM %4$s GROUP BY bucket%2$s HAVING count(*) > %5$s)
    FROM %4$s GROUP BY bucket $sql$,
    sketch_internal.columns_sql(', d%s', dimensions), sketch_internal.columns_sql(', d%s', dimensions[:1]),
    (SELECT string_agg(format(' OR m%s IS NULL', number), '') FROM sketch_internal.measure_names(r) WHERE is_sketch),
    'pg_temp.pg_sketch_import', r.max_groups
  )) given(bucket timestamptz, events bigint, is_astray boolean, lacks_events boolean, lacks_sketch boolean,
           repeats boolean, overflows boolean), sketch.bucket_end(bucket, l.width, r.time_zone) ends,
    coalesce(bucket::text, 'null') shown;
  IF problem IS NOT NULL THEN
    RAISE invalid_parameter_value USING HINT = problem[3],
      MESSAGE = format('cannot import bucket %s into rollup "%s": %s', problem[1], r.name, problem[2]);
  END IF;
END $$;
COMMENT ON FUNCTION sketch_internal.imported_buckets IS
  'the buckets that are to be loaded and whether their rows came in order, or what is wrong with one';

-- Only a sketch that holds a value has a hash and a class, and the source may have no row yet.
CREATE OR REPLACE FUNCTION sketch_internal.sample_sql(r sketch_internal.rollup, measure integer) RETURNS text
  STABLE LANGUAGE plpgsql AS $$
DECLARE
  type oid := sketch_internal.input_type(r, measure);
  spelling text;
  sample text;
BEGIN
  FOREACH spelling IN ARRAY
    ARRAY['{0}', '0', '{}', '2000-01-01 00:00', repeat('0', 32), repeat('0', 12), 'empty', '0/0', '::'] || ARRAY(
      SELECT '(' || repeat(',', count(*)::integer - 1) || ')' FROM pg_type t JOIN pg_attribute ON attrelid = typrelid
      WHERE t.oid = type AND attnum > 0 AND NOT attisdropped)
  LOOP
    sample := format('%L::%s', spelling, format_type(type, -1));
    BEGIN
      PERFORM FROM sketch_internal.query_as(sketch_internal.owner_of(r.source), 'SELECT num_nulls(' || sample || ')')
        tried(nulls integer);
      RETURN sample;
    EXCEPTION WHEN data_exception OR integrity_constraint_violation THEN
      NULL;
    END;
  END LOOP;
  RAISE feature_not_supported USING MESSAGE = format('cannot check imported sketches of type %s', type::regtype),
    HINT = 'Count a column of a built-in type.';
END $$;
COMMENT ON FUNCTION sketch_internal.sample_sql IS 'an expression for some value that a measure could take from a row';

CREATE OR REPLACE FUNCTION sketch_internal.require_like_sketches(
  r sketch_internal.rollup, level integer, buckets tstzmultirange
) RETURNS void STABLE LANGUAGE plpgsql AS $$
DECLARE
  totals text;
  totalled tstzmultirange := '{}';
  m record;
BEGIN
  -- Where a bucket has totals, its rows have merged already.
  IF sketch_internal.all_dimensions(r) <> '{}' THEN
    totals := format('%s WHERE level = %s AND ', sketch_internal.store(r, 'totals'), level);
    SELECT coalesce(range_agg(tstzrange(b.starts, b.ends)), '{}') INTO totalled
    FROM sketch_internal.buckets_in(r, level, buckets) b WHERE b.starts IN (
      SELECT * FROM sketch_internal.query_as(sketch_internal.owner_of(r.source),
        'SELECT DISTINCT bucket FROM ' || totals || sketch_internal.ranges_sql('bucket', buckets)) t(at timestamptz));
  END IF;
  FOR m IN
    SELECT n.number, n.shown_as, sketch_internal.sample_sql(r, n.number) AS sample,
           buckets * sketch_internal.span(p.starts, p.ends) AS times
    FROM sketch_internal.measure_names(r) n, sketch_internal.key_periods(r, '') p
    WHERE n.is_sketch AND buckets && tstzrange(p.starts, p.ends)
  LOOP
    BEGIN
      PERFORM FROM sketch_internal.query_as(sketch_internal.owner_of(r.source), format($sql$
        SELECT num_nulls(m%1$s) FROM (SELECT true%2$s FROM (
          SELECT true%3$s FROM (SELECT %4$s AS m%1$s, %5$L::timestamptz AS at) sample
          UNION ALL SELECT true, m%1$s FROM %6$s WHERE %7$s%8$s
        ) sketches) merged $sql$,
        m.number, sketch_internal.measures_sql(r, ARRAY[m.number], 'merge'),
        sketch_internal.measures_sql(r, ARRAY[m.number], 'build'), m.sample, lower(m.times),
        sketch_internal.level_table(r, level), sketch_internal.ranges_sql('bucket', m.times - totalled),
        ' UNION ALL SELECT true, m' || m.number || ' FROM ' || totals || sketch_internal.ranges_sql('bucket', m.times)
      )) tried(nulls integer);
    EXCEPTION WHEN data_exception THEN
      RAISE USING ERRCODE = SQLSTATE, DETAIL = SQLERRM,
        MESSAGE = format('the sketches in column "%s" are not like those of rollup "%s"', m.shown_as, r.name),
        HINT = 'Make the rollup with their precision, hash and key. For those of postgresql-hll, count an expression '
               'such as hll_hash_bigint(user_id). hll_fold lowers a precision that is too high.';
    END;
  END LOOP;
END $$;
COMMENT ON FUNCTION sketch_internal.require_like_sketches IS
  'refuses buckets whose sketches would not merge with those that a rollup builds for the same times';

CREATE OR REPLACE FUNCTION sketch_internal.require_same_groups(
  r sketch_internal.rollup, l sketch_internal.level, buckets tstzmultirange
) RETURNS void STABLE LANGUAGE plpgsql AS $$
DECLARE
  listed text := 'bucket' || sketch_internal.columns_sql(', d%s', sketch_internal.all_dimensions(r)) || (
    SELECT string_agg(format(CASE WHEN is_sketch THEN ', sha256(m%s::bytea) AS m%1$s' ELSE ', m%s' END, number), '')
    FROM sketch_internal.measure_names(r));
  differing timestamptz := (SELECT bucket FROM sketch_internal.query_as(sketch_internal.owner_of(r.source), format(
    'WITH given AS (SELECT %1$s FROM pg_temp.pg_sketch_import WHERE %3$s), stored AS (SELECT %1$s FROM %2$s WHERE %3$s)
     SELECT min(bucket) FROM ((TABLE given EXCEPT TABLE stored) UNION ALL (TABLE stored EXCEPT TABLE given)) others',
    listed, sketch_internal.level_table(r, l.number), sketch_internal.ranges_sql('bucket', buckets)
  )) first(bucket timestamptz));
BEGIN
  IF differing IS NOT NULL THEN
    RAISE object_not_in_prerequisite_state USING
      MESSAGE = format('rollup "%s" already has other counts for the time of bucket %s', r.name, differing),
      HINT = format('Leave that bucket out. To replace it, delete its raw rows, empty it with '
                    'sketch.rebuild(%L, %L, %L, source_is_complete => true), and import again.',
                    r.name, differing, sketch.bucket_end(differing, l.width, r.time_zone));
  END IF;
END $$;
COMMENT ON FUNCTION sketch_internal.require_same_groups IS 'refuses to load buckets that differ from the stored ones';

CREATE OR REPLACE FUNCTION sketch_internal.give_up_times(
  r sketch_internal.rollup, l sketch_internal.level, added tstzmultirange
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  around tstzmultirange := sketch_internal.buckets_around(added, l.width, r.time_zone);
  counted tstzmultirange := sketch_internal.counted_times(r, l, added) - added;
BEGIN
  IF sketch_internal.cover(r, counted, sketch_internal.levels_dividing(r, l.width, l.number)) IS NULL THEN
    RAISE object_not_in_prerequisite_state USING
      MESSAGE = format('the import would cost rollup "%s" its counts of %s from %s', r.name, l.name, lower(counted)),
      DETAIL = 'They share a bucket with imported times that this level cannot take, and no finer level has them.',
      HINT = 'Import a finer level, or leave out those times.';
  END IF;
  PERFORM sketch_internal.keep_only(r, l, l.kept - around);
END $$;
COMMENT ON FUNCTION sketch_internal.give_up_times IS
  'has a level that cannot be made of imported buckets raise an error for their times, and not count less';

-- store_buckets would hold each row in memory twice more, which takes as long as to insert it.
CREATE OR REPLACE FUNCTION sketch_internal.store_imported(
  r sketch_internal.rollup, l sketch_internal.level, added tstzmultirange, entries sketch_internal.bucket[],
  is_in_order boolean
) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
  WITH entered AS (
    INSERT INTO sketch_internal.bucket AS b SELECT * FROM unnest(entries) WHERE starts <@ added
    ON CONFLICT (rollup_id, level, starts) DO UPDATE
    SET version = b.version + 1, events = excluded.events, overflows = false, built_at = now() RETURNING *)
  INSERT INTO sketch_internal.correction SELECT r.id, l.number, starts, version, 0, events, now() FROM entered;
  PERFORM sketch_internal.delete_buckets(r, l.number, sketch_internal.ranges_sql('bucket', added));
  PERFORM sketch_internal.execute_as(sketch_internal.owner_of(r.source), format(
    'INSERT INTO %s (bucket, %s, wide) SELECT bucket, %2$s, %s FROM pg_temp.pg_sketch_import WHERE %s%s',
    sketch_internal.level_table(r, l.number), sketch_internal.group_columns_sql(r), sketch_internal.wide_sql(r),
    sketch_internal.ranges_sql('bucket', added),
    CASE WHEN NOT is_in_order
         THEN ' ORDER BY bucket' || sketch_internal.columns_sql(', d%s', (sketch_internal.all_dimensions(r))[:1]) END));
  PERFORM sketch_internal.store_totals(r, l.number, added);
END $$;
COMMENT ON FUNCTION sketch_internal.store_imported IS 'stores imported buckets in their level, where it has no counts';

CREATE OR REPLACE FUNCTION sketch_internal.add_imported(
  r sketch_internal.rollup, l sketch_internal.level, added tstzmultirange
) RETURNS void LANGUAGE plpgsql
  -- The planner takes each row for a group of its own, and would sort them all.
  SET enable_sort = off AS $$
DECLARE
  buckets tstzmultirange := sketch_internal.buckets_around(added, l.width, r.time_zone) * l.kept;
  dimensions text := sketch_internal.columns_sql(', d%s', sketch_internal.all_dimensions(r));
BEGIN
  PERFORM sketch_internal.carry_mismatches(r, l.number, buckets);
  PERFORM sketch_internal.store_buckets(r, l.number, buckets, format($sql$
    SELECT bucket%1$s, overflow%2$s FROM (
      SELECT bucket, overflow, %3$s FROM %4$s WHERE %5$s
      UNION ALL SELECT %6$s, NULL, %3$s FROM pg_temp.pg_sketch_import WHERE %7$s) parts
    GROUP BY bucket%1$s, overflow $sql$,
    dimensions, sketch_internal.measures_sql(r, sketch_internal.all_measures(r), 'merge'),
    sketch_internal.group_columns_sql(r), sketch_internal.level_table(r, l.number),
    sketch_internal.ranges_sql('bucket', buckets), sketch_internal.bucket_sql(r, 'bucket', l.width),
    sketch_internal.ranges_sql('bucket', added * buckets))) WHERE NOT isempty(buckets);
END $$;
COMMENT ON FUNCTION sketch_internal.add_imported IS 'merges imported buckets into those that a coarser level keeps';

CREATE OR REPLACE FUNCTION sketch_internal.follow_import(
  r sketch_internal.rollup, l sketch_internal.level, added tstzmultirange, quiet tstzmultirange
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  other sketch_internal.level;
  gained tstzmultirange;
BEGIN
  -- Coarsest first, while the finer levels show what each can do without.
  FOR other IN SELECT * FROM sketch_internal.level
               WHERE rollup_id = r.id AND NOT sketch_internal.divides(l.width, width) ORDER BY number DESC LOOP
    PERFORM sketch_internal.give_up_times(r, other, added);
  END LOOP;
  UPDATE sketch_internal.level SET kept = kept + added + quiet WHERE (rollup_id, number) = (r.id, l.number)
  RETURNING * INTO l;
  FOR other IN SELECT * FROM sketch_internal.level
               WHERE rollup_id = r.id AND number > l.number AND sketch_internal.divides(l.width, width) ORDER BY number
  LOOP
    PERFORM sketch_internal.add_imported(r, other, added);
    -- It can now keep the buckets that the imported level has all of, under one key.
    SELECT sketch_internal.buckets_around(added + quiet, other.width, r.time_zone) * range_agg(
             sketch_internal.buckets_within(l.kept * sketch_internal.span(starts, least(ends, r.horizon)),
                                            other.width, r.time_zone)) - other.kept
    INTO gained FROM sketch_internal.key_periods(r, '');
    UPDATE sketch_internal.level SET kept = kept + gained WHERE (rollup_id, number) = (r.id, other.number);
    PERFORM sketch_internal.rebuild_level(r, other.number, gained);
  END LOOP;
  IF EXISTS (SELECT FROM sketch_internal.level k WHERE rollup_id = r.id AND sketch_internal.seam(r, k) IS NULL) THEN
    RAISE object_not_in_prerequisite_state USING
      MESSAGE = format('after this import, rollup "%s" could not refresh the bucket across its horizon', r.name),
      HINT = 'Import a finer level, or move the horizon on with sketch.expire.';
  END IF;
END $$;
COMMENT ON FUNCTION sketch_internal.follow_import IS 'has every level follow the buckets that one has imported';

CREATE OR REPLACE FUNCTION sketch_store.finish_import(rollup text, level interval) RETURNS bigint
  LANGUAGE sketch_definer AS $$
DECLARE
  r sketch_internal.rollup := sketch_internal.catch_up(sketch_internal.lock_rollup(rollup));
  l sketch_internal.level := sketch_internal.import_level(r, level);
  staged record := sketch_internal.imported_buckets(r, l);
  given tstzmultirange := (SELECT coalesce(range_agg(tstzrange(starts, ends)), '{}') FROM unnest(staged.entries));
  whole tstzmultirange := multirange(range_merge(given));
  taken tstzmultirange;
  dropped tstzmultirange;
  added tstzmultirange;
BEGIN
  PERFORM sketch_internal.require_same_meaning(r);
  taken := sketch_internal.buckets_around(sketch_internal.times_with_counts(r, whole), l.width, r.time_zone);
  PERFORM sketch_internal.require_same_groups(r, l, given * taken) WHERE given && taken;
  added := given - taken;
  -- A time between the first bucket and the last that has no row was quiet, unless it is known to have had counts.
  SELECT sketch_internal.buckets_around(coalesce(range_agg(tstzrange(
           e.bucket, sketch.bucket_end(e.bucket, e.level::interval, r.time_zone))), '{}'), l.width, r.time_zone)
  INTO dropped FROM sketch_internal.erasure_bucket e WHERE (e.of_rollup, e.outcome) = (r.id, 'dropped');
  IF NOT isempty(added) THEN
    PERFORM sketch_internal.store_imported(r, l, added, staged.entries, staged.is_in_order);
    PERFORM sketch_internal.require_like_sketches(r, l.number, added);
    PERFORM sketch_internal.follow_import(r, l, added, whole - taken - dropped);
    PERFORM sketch_internal.cover_again(r, whole - taken, false);
  END IF;
  DROP TABLE pg_temp.pg_sketch_import;
  RETURN (SELECT count(*) FROM sketch_internal.buckets_in(r, l.number, added));
END $$;
COMMENT ON FUNCTION sketch_store.finish_import IS 'checks and loads the rows of that temporary table';

CREATE OR REPLACE FUNCTION sketch.import_history(rollup text, level interval, relation regclass) RETURNS bigint
  LANGUAGE plpgsql AS $$
BEGIN
  EXECUTE sketch_store.begin_import(rollup, level, relation);
  RETURN sketch_store.finish_import(rollup, level);
END $$;
COMMENT ON FUNCTION sketch.import_history IS
  'loads buckets from behind the horizon out of a table or view, all or none, and returns how many were new';
