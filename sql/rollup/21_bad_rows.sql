-- Finding and recording the rows on which an expression raises.

CREATE OR REPLACE FUNCTION sketch_store.digest(given anyelement) RETURNS text
  STABLE SET timezone = 'UTC' LANGUAGE sketch_definer AS $$
BEGIN
  RETURN encode(sha256(textsend(concat(given))), 'base64');
END $$;
COMMENT ON FUNCTION sketch_store.digest IS 'what tells one row from another, in any connection and after a dump';

CREATE OR REPLACE FUNCTION sketch_internal.bad_late_rows_sql(r sketch_internal.rollup, ranges tstzmultirange)
  RETURNS text STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN format(
    'SELECT json_agg(bad) FROM (SELECT at, sketch_store.digest(source_row) FROM %s WHERE error IS NOT NULL) bad',
    sketch_internal.evaluated_sql(r, sketch_internal.timed_sql(r, sketch_internal.store(r, 'late'),
      CASE WHEN sketch_internal.has_formulas(r) AND sketch_internal.is_careful() THEN ranges ELSE '{}' END)));
END $$;
COMMENT ON FUNCTION sketch_internal.bad_late_rows_sql IS
  'a query for the time and digest of each logged row that is left out';

CREATE OR REPLACE FUNCTION sketch_internal.doubted_times(r sketch_internal.rollup, ranges tstzmultirange)
  RETURNS tstzmultirange STABLE LANGUAGE plpgsql AS $$
DECLARE
  suspect tstzmultirange;
  dismissed tstzmultirange;
BEGIN
  IF NOT sketch_internal.has_formulas(r) THEN
    RETURN '{}';
  END IF;
  suspect := sketch_internal.rejected_times(r, ranges, are_dismissed => false);
  dismissed := sketch_internal.rejected_times(r, ranges, are_dismissed => true);
  IF NOT isempty(dismissed) THEN
    suspect := suspect + dismissed * (sketch_internal.noted(r) + sketch_internal.late_buckets(r));
  END IF;
  -- Unless a query has failed, it has met no bad row that a refresh has not.
  IF sketch_internal.is_careful() THEN
    SELECT suspect + ranges * sketch_internal.noted(r) + coalesce(range_agg(sketch_internal.instant(at)), '{}')
    INTO suspect FROM sketch_internal.query_as(sketch_internal.owner_of(r.source), sketch_internal.bad_late_rows_sql(
      r, ranges * sketch_internal.expired(r))) late(bad json), json_populate_recordset(NULL::sketch_internal.reject,
        bad);
  END IF;
  RETURN suspect;
END $$;
COMMENT ON FUNCTION sketch_internal.doubted_times IS 'where, in a set of times, the running call may leave out rows';

CREATE OR REPLACE FUNCTION sketch_internal.left_out_sql(
  r sketch_internal.rollup, times tstzmultirange, recounted tstzmultirange
) RETURNS text STABLE LANGUAGE plpgsql AS $$
BEGIN
  -- A row that has stopped raising is still missing from its bucket, until that is counted again.
  -- One that an earlier definition has counted may raise under this one, and is not missing.
  RETURN format($sql$
    (SELECT *, count(*) OVER (PARTITION BY digest) AS copies FROM (SELECT *, %1$s AS digest FROM %2$s
     WHERE error IS NOT NULL AND (at >= %5$L OR at <@ %3$L::tstzmultirange
                                  OR %1$s IN (SELECT sketch_store.digest(ROW(logged.*)) FROM %6$s logged))
        OR NOT at <@ %3$L::tstzmultirange AND %1$s = ANY (%4$L::text[])) bad) counted $sql$,
    'sketch_store.digest(source_row)',
    sketch_internal.evaluated_sql(r, sketch_internal.timed_sql(r, sketch_internal.store(r, 'columns'), times)),
    recounted, ARRAY(SELECT digest FROM sketch_internal.reject WHERE rollup_id = r.id AND at <@ (times - recounted)),
    sketch_internal.unchanged_since(r.id), sketch_internal.store(r, 'late'));
END $$;
COMMENT ON FUNCTION sketch_internal.left_out_sql IS
  'what follows FROM to read the rows of the source that are not counted because an expression raises, or did';

CREATE OR REPLACE FUNCTION sketch_internal.bad_rows_sql(r sketch_internal.rollup, times tstzmultirange)
  RETURNS text STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN format('%s WHERE copies > coalesce((%L::jsonb ->> digest)::bigint, 0)',
    sketch_internal.left_out_sql(r, times, sketch_internal.noted(r) - sketch_internal.expired(r)),
    (SELECT jsonb_object_agg(digest, copies) FROM sketch_internal.reject
     WHERE rollup_id = r.id AND is_dismissed AND at <@ times));
END $$;
COMMENT ON FUNCTION sketch_internal.bad_rows_sql IS 'those of them that were not dismissed';

CREATE OR REPLACE FUNCTION sketch_internal.bad_rows(
  r sketch_internal.rollup, times tstzmultirange, conditions text DEFAULT '', most integer DEFAULT NULL
) RETURNS TABLE (at timestamptz, tenant jsonb, source_row jsonb, error text) STABLE LANGUAGE plpgsql AS $$
BEGIN
  IF NOT isempty(times) THEN
    RETURN QUERY SELECT * FROM sketch_internal.query_as(sketch_internal.owner_of(r.source), format(
      'SELECT at, CASE WHEN 3 <> ALL (coalesce(unknown, ''{}'')) THEN nullif(%s, ''{}'') END, to_jsonb(source_row), '
      'coalesce(error, ''it raised an error until lately, and awaits a refresh'') FROM %s LIMIT %L',
      sketch_internal.dimensions_json_sql(r, '{1}'), sketch_internal.bad_rows_sql(r, times) || conditions, most
    )) bad(at timestamptz, tenant jsonb, source_row jsonb, error text);
  END IF;
END $$;
COMMENT ON FUNCTION sketch_internal.bad_rows IS 'those rows, with the tenant of each if it is known';

CREATE OR REPLACE FUNCTION sketch_internal.require_no_rejects(
  r sketch_internal.rollup, ranges tstzmultirange, conditions text
) RETURNS void STABLE LANGUAGE plpgsql AS $$
DECLARE
  suspect tstzmultirange := sketch_internal.doubted_times(r, ranges);
  bad record;
BEGIN
  IF isempty(suspect) THEN
    RETURN;
  END IF;
  SELECT * INTO bad FROM sketch_internal.bad_rows(r, suspect, conditions, most => 1);
  IF FOUND THEN
    RAISE data_exception USING
      MESSAGE = format('rollup "%s" cannot count %s', r.name, CASE WHEN sketch_internal.may_read_source(r)
        THEN format('the row at %s%s: %s', bad.at, ' of ' || bad.tenant::text, bad.error)
        ELSE 'a row in this range, on which one of its expressions raises an error' END),
      HINT = format('The view sketch.rejects lists such rows. Fix or delete them, or leave them uncounted with '
                    'sketch.dismiss_rejects(%L).', r.name);
  END IF;
END $$;
COMMENT ON FUNCTION sketch_internal.require_no_rejects IS 'refuses a question that a row which is left out bears on';

CREATE OR REPLACE FUNCTION sketch_internal.record_rejects(
  r sketch_internal.rollup, times tstzmultirange, rebuilt tstzmultirange DEFAULT '{}'
) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
  IF isempty(times) THEN
    RETURN;
  END IF;
  WITH bad AS (
    SELECT * FROM sketch_internal.query_as(sketch_internal.owner_of(r.source),
      'SELECT DISTINCT at, digest, copies FROM ' || sketch_internal.left_out_sql(r, times, rebuilt)
    ) found(at timestamptz, digest text, copies bigint)),
  cured AS (
    DELETE FROM sketch_internal.reject k
    WHERE rollup_id = r.id AND at <@ times AND NOT EXISTS (SELECT FROM bad WHERE (at, digest) = (k.at, k.digest)))
  INSERT INTO sketch_internal.reject AS k SELECT r.id, at, digest, false, copies FROM bad
  ON CONFLICT ON CONSTRAINT reject_pkey DO UPDATE
  SET copies = excluded.copies, is_dismissed = k.is_dismissed AND excluded.copies <= k.copies;
END $$;
COMMENT ON FUNCTION sketch_internal.record_rejects IS 'brings the record of bad rows up to date in a set of times';

CREATE OR REPLACE FUNCTION sketch_internal.record_rebuilt_rejects(
  r sketch_internal.rollup, touched tstzmultirange, rebuilt tstzmultirange
) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
  IF sketch_internal.has_formulas(r) THEN
    PERFORM sketch_internal.record_rejects(r, sketch_internal.rejected_times(r, touched)
                                              + CASE WHEN sketch_internal.is_careful() THEN rebuilt ELSE '{}' END,
                                           rebuilt);
  END IF;
END $$;
COMMENT ON FUNCTION sketch_internal.record_rebuilt_rejects IS
  'after rows have changed at some times, and some buckets were rebuilt, records what those leave out';
