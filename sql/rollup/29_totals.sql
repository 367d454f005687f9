-- Totals over all tenants. A bucket has none, or the merge of all its rows in the level. Callers hold the lock.

-- A join, or a condition on the whole set, would read every bucket of the level for each part or each call.
CREATE OR REPLACE FUNCTION sketch_internal.buckets_in(r sketch_internal.rollup, level integer, ranges tstzmultirange)
  RETURNS SETOF sketch_internal.bucket STABLE LANGUAGE plpgsql SET enable_seqscan = off AS $$
BEGIN
  RETURN QUERY SELECT found.* FROM unnest(ranges) part, LATERAL (
    SELECT * FROM sketch_internal.bucket b WHERE (b.rollup_id, b.level) = (r.id, buckets_in.level)
      AND b.starts >= lower(part) AND b.starts < upper(part) OFFSET 0) found;
END $$;
COMMENT ON FUNCTION sketch_internal.buckets_in IS 'the entries of the buckets of a level that start in a set of times';

CREATE OR REPLACE FUNCTION sketch_internal.owe_totals(r sketch_internal.rollup) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
  INSERT INTO sketch_internal.owed_totals
  SELECT r.id, l.number, 'infinity' FROM sketch_internal.level l
  WHERE l.rollup_id = r.id AND sketch_internal.all_dimensions(r) <> '{}'
    AND EXISTS (SELECT FROM sketch_internal.bucket b WHERE (b.rollup_id, b.level) = (r.id, l.number))
  ON CONFLICT (rollup_id, level) DO UPDATE SET ends = excluded.ends;
END $$;
COMMENT ON FUNCTION sketch_internal.owe_totals IS 'has the next refreshes make the totals of every stored bucket';

CREATE OR REPLACE FUNCTION sketch_internal.create_totals_table(r sketch_internal.rollup) RETURNS void
  LANGUAGE plpgsql AS $$
DECLARE
  name text := sketch_internal.store(r, 'totals');
BEGIN
  IF to_regclass(name) IS NOT NULL OR sketch_internal.all_dimensions(r) = '{}' THEN
    RETURN;
  END IF;
  EXECUTE format($sql$
    CREATE TABLE %1$s (%2$s, overflow integer, level integer NOT NULL) USING heap WITH (toast_tuple_target = 8160);
    CREATE INDEX ON %1$s (level, bucket); COMMENT ON TABLE %1$s IS %3$L $sql$,
    name, sketch_internal.column_types_sql(r, true), 'pg_sketch: part of rollup ' || r.name);
  PERFORM sketch_internal.protect_table(name::regclass), sketch_internal.owe_totals(r);
END $$;
COMMENT ON FUNCTION sketch_internal.create_totals_table IS 'makes the table of totals of a rollup with dimensions';

CREATE OR REPLACE FUNCTION sketch_internal.fewest_rows_to_total() RETURNS integer IMMUTABLE LANGUAGE sql RETURN 32;
COMMENT ON FUNCTION sketch_internal.fewest_rows_to_total IS 'how many rows a bucket needs for its totals to pay';

CREATE OR REPLACE FUNCTION sketch_internal.totals_sql(r sketch_internal.rollup, level integer, buckets timestamptz[])
  RETURNS text STABLE LANGUAGE plpgsql AS $$
DECLARE
  labels integer[] := (sketch_internal.all_dimensions(r))[2:];
  listed text := sketch_internal.columns_sql(', d%s', labels);
BEGIN
  RETURN format($sql$
    SELECT starts AS bucket%2$s, CASE WHEN is_single THEN 0 END AS overflow%3$s
    FROM unnest(%4$L::timestamptz[]) starts,
      LATERAL (SELECT bool_or(overflows) OR count(*) * 8 > sum(rows) AS is_single
               FROM (SELECT count(*) AS rows, count(overflow) > 0 AS overflows FROM %1$s WHERE bucket = starts
                     GROUP BY ()%2$s) labels
               HAVING sum(rows) >= %5$s) form,
      LATERAL (SELECT true%2$s%6$s FROM (SELECT true%7$s%3$s FROM %1$s WHERE bucket = starts) tenants
               GROUP BY ()%2$s) merged $sql$,
    sketch_internal.level_table(r, level), listed,
    sketch_internal.columns_sql(', m%s', sketch_internal.all_measures(r)), buckets,
    sketch_internal.fewest_rows_to_total(), sketch_internal.measures_sql(r, sketch_internal.all_measures(r), 'merge'),
    sketch_internal.columns_sql(', CASE WHEN NOT is_single THEN d%1$s END AS d%1$s', labels));
END $$;
COMMENT ON FUNCTION sketch_internal.totals_sql IS
  'a query for the totals of some buckets, one at a time: by label, or in one row where labels are lost or too many';

CREATE OR REPLACE FUNCTION sketch_internal.add_totals(r sketch_internal.rollup, level integer, buckets timestamptz[])
  RETURNS void LANGUAGE plpgsql
  -- Statistics may be from when the level had one bucket. A hash table would hold the sketches of every label at once.
  SET enable_seqscan = off SET enable_hashagg = off SET enable_sort = on AS $$
DECLARE
  half integer := cardinality(buckets) / 2;
BEGIN
  PERFORM sketch_internal.execute_as(sketch_internal.owner_of(r.source), format(
    'INSERT INTO %s (level, bucket%s, overflow%s) SELECT %s, * FROM (%s) totals', sketch_internal.store(r, 'totals'),
    sketch_internal.columns_sql(', d%s', (sketch_internal.all_dimensions(r))[2:]),
    sketch_internal.columns_sql(', m%s', sketch_internal.all_measures(r)), level,
    sketch_internal.totals_sql(r, level, buckets)));
EXCEPTION WHEN OTHERS THEN
  IF sketch_internal.may_pass(SQLSTATE) THEN RAISE; END IF;
  -- One tenant's sketch must not stop the refresh of the others. Whoever reads it gets the error.
  IF half > 0 THEN
    PERFORM sketch_internal.add_totals(r, level, buckets[:half]);
    PERFORM sketch_internal.add_totals(r, level, buckets[half + 1:]);
  END IF;
END $$;
COMMENT ON FUNCTION sketch_internal.add_totals IS 'stores the totals of those of some buckets whose rows will merge';

CREATE OR REPLACE FUNCTION sketch_internal.drop_totals(r sketch_internal.rollup, level integer, condition text)
  RETURNS void LANGUAGE plpgsql AS $$
BEGIN
  PERFORM sketch_internal.execute_as(sketch_internal.owner_of(r.source),
    format('DELETE FROM %s WHERE level = %s AND %s', sketch_internal.store(r, 'totals'), level, condition))
  WHERE sketch_internal.all_dimensions(r) <> '{}';
END $$;
COMMENT ON FUNCTION sketch_internal.drop_totals IS 'deletes the totals of the buckets that meet a condition';

CREATE OR REPLACE FUNCTION sketch_internal.delete_buckets(r sketch_internal.rollup, level integer, condition text)
  RETURNS void LANGUAGE plpgsql AS $$
BEGIN
  PERFORM sketch_internal.execute_as(sketch_internal.owner_of(r.source),
    format('DELETE FROM %s WHERE %s', sketch_internal.level_table(r, level), condition));
  PERFORM sketch_internal.drop_totals(r, level, condition);
END $$;
COMMENT ON FUNCTION sketch_internal.delete_buckets IS 'deletes the rows and totals of buckets that meet a condition';

CREATE OR REPLACE FUNCTION sketch_internal.store_totals(r sketch_internal.rollup, level integer, ranges tstzmultirange)
  RETURNS void LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE
  buckets timestamptz[];
BEGIN
  IF sketch_internal.all_dimensions(r) = '{}' THEN
    RETURN;
  END IF;
  PERFORM sketch_internal.drop_totals(r, level, sketch_internal.ranges_sql('bucket', ranges));
  buckets := ARRAY(SELECT starts
  FROM sketch_internal.buckets_in(r, level, ranges - sketch_internal.owed_times(r, level))
                   WHERE events >= sketch_internal.fewest_rows_to_total());
  PERFORM sketch_internal.add_totals(r, level, buckets) WHERE buckets <> '{}';
END $$;
COMMENT ON FUNCTION sketch_internal.store_totals IS 'replaces the totals of some buckets, from the rows of their level';

CREATE OR REPLACE FUNCTION sketch_internal.add_owed_totals(r sketch_internal.rollup, batch_rows bigint) RETURNS void
  LANGUAGE plpgsql AS $$
DECLARE
  owed record;
  reached timestamptz;
BEGIN
  FOR owed IN SELECT *, count(*) OVER () AS levels FROM sketch_internal.owed_totals WHERE rollup_id = r.id LOOP
    BEGIN
      SELECT coalesce(min(bucket), '-infinity') INTO reached
      FROM sketch_internal.query_as(sketch_internal.owner_of(r.source), format(
        'SELECT bucket FROM %s WHERE bucket < %L ORDER BY bucket DESC OFFSET %s LIMIT 1',
        sketch_internal.level_table(r, owed.level), owed.ends, batch_rows / owed.levels)) last(bucket timestamptz);
    EXCEPTION WHEN internal_error OR system_error THEN
      -- A page that cannot be read waits for a repair.
      CONTINUE;
    END;
    PERFORM sketch_internal.store_totals(r, owed.level, sketch_internal.span(reached, owed.ends));
    UPDATE sketch_internal.owed_totals SET ends = reached WHERE (rollup_id, level) = (r.id, owed.level);
    DELETE FROM sketch_internal.owed_totals WHERE (rollup_id, ends) = (r.id, '-infinity');
  END LOOP;
END $$;
COMMENT ON FUNCTION sketch_internal.add_owed_totals IS
  'makes the newest of the totals that are owed, from about so many rows of the levels';
