-- Exact counts, for quotas and bills. They come from the source and PostgreSQL's own equality, never from a sketch.

CREATE OR REPLACE TRIGGER append_only BEFORE UPDATE OR DELETE OR TRUNCATE ON sketch_internal.ledger
  EXECUTE FUNCTION sketch_internal.refuse_change();
COMMENT ON TRIGGER append_only ON sketch_internal.ledger IS 'entries are never changed or removed';

CREATE OR REPLACE FUNCTION sketch_internal.exact_counts(
  r sketch_internal.rollup, measure integer, ranges tstzmultirange, grouped integer[], filter jsonb
) RETURNS TABLE (dimensions jsonb, exact bigint, events bigint) STABLE LANGUAGE plpgsql SET timezone = 'UTC' AS $$
DECLARE
  keys text := sketch_internal.columns_sql(', d%s', grouped);
  -- A JSON null and an SQL NULL have one spelling in the result, so they must be one group.
  labels text := (
    SELECT string_agg(format(CASE a.atttypid WHEN 'jsonb'::regtype THEN ', nullif(%s, ''null'')' ELSE ', %s' END,
                             a.attname), '' ORDER BY place)
    FROM unnest(grouped) WITH ORDINALITY asked(number, place) JOIN pg_attribute a
      ON (a.attrelid, a.attname) = (sketch_internal.level_table(r, 1)::regclass, ('d' || number)::name));
BEGIN
  IF ranges && sketch_internal.expired(r) THEN
    RAISE object_not_in_prerequisite_state USING
      MESSAGE = format('the raw rows of rollup "%s" before %s have expired', r.name, r.horizon),
      HINT = 'Count exactly from the horizon on. Certify each period before you expire it.';
  END IF;
  PERFORM sketch_internal.watch(r.id),
    sketch_internal.require_no_rejects(r, ranges, sketch_internal.filters_sql(r, ARRAY[filter], on_bad_rows => true));
  -- Unlike count(DISTINCT), a GROUP BY can hash and run in parallel.
  RETURN QUERY SELECT * FROM sketch_internal.query_as(sketch_internal.owner_of(r.source), format(
    'SELECT %1$s, count(m%2$s), coalesce(sum(events), 0)::bigint
     FROM (SELECT %6$s%5$s, count(*) FROM %4$s GROUP BY 1%5$s) seen(m%2$s%3$s, events) GROUP BY ()%3$s',
    sketch_internal.dimensions_json_sql(r, grouped), measure, keys, sketch_internal.rows_sql(r, ranges, ARRAY[filter]),
    labels, sketch_internal.comparable_sql(r, measure)
  )) counts(dimensions jsonb, exact bigint, events bigint);
END $$;
COMMENT ON FUNCTION sketch_internal.exact_counts IS
  'the distinct values and rows of each group, or an error if rows have expired';

CREATE OR REPLACE FUNCTION sketch.count_exact(
  rollup text, column_name text, starts timestamptz DEFAULT '-infinity', ends timestamptz DEFAULT 'infinity',
  filter jsonb DEFAULT NULL
) RETURNS bigint STABLE LANGUAGE sketch_definer AS $$
DECLARE
  r sketch_internal.rollup := sketch_internal.find_rollup(rollup);
BEGIN
  PERFORM sketch_internal.require_full_reader(r);
  RETURN (SELECT exact FROM sketch_internal.exact_counts(r, sketch_internal.measure_number(r, column_name, 'distinct'),
    sketch_internal.asked_range(starts, ends), '{}', sketch_internal.checked_filter(r, filter)));
END $$;
COMMENT ON FUNCTION sketch.count_exact IS 'the exact number of distinct values of a column from starts up to ends';

CREATE OR REPLACE FUNCTION sketch_internal.require_final_period(
  r sketch_internal.rollup, starts timestamptz, ends timestamptz, level interval
) RETURNS void STABLE LANGUAGE plpgsql AS $$
DECLARE
  width interval := coalesce(level, (sketch_internal.level_of(r, 1)).width);
  bound timestamptz;
BEGIN
  IF isempty(sketch_internal.asked_range(starts, ends)) OR NOT isfinite(starts) OR NOT isfinite(ends) THEN
    RAISE invalid_parameter_value USING MESSAGE = format('cannot certify the period from %s to %s', starts, ends),
      HINT = 'Give finite bounds, with the end after the start. The end is not part of the period.';
  ELSIF NOT EXISTS (SELECT FROM sketch_internal.level l
    WHERE l.rollup_id = r.id AND l.name = sketch_internal.width_name(
                    coalesce(level, l.width))) THEN
    RAISE invalid_parameter_value USING MESSAGE = format('rollup "%s" has no level "%s"', r.name, level),
      HINT = 'The view sketch.rollups lists its levels.';
  END IF;
  -- Midnight in another zone is on the hour in most. A day there has at least 23 hours.
  IF level IS NULL AND width < '1 day' AND ends - starts >= '23 hours' THEN
    width := '1 day';
  END IF;
  FOREACH bound IN ARRAY ARRAY[starts, ends] LOOP
    IF bound <> sketch.bucket_start(bound, width, r.time_zone) THEN
      RAISE invalid_parameter_value USING
        MESSAGE = format('%s does not start a bucket of %s in rollup "%s": it is %s in time zone %s', bound,
                         sketch_internal.width_name(width), r.name, sketch_internal.wall_clock(bound, r.time_zone),
                           sketch_internal.zone_of(r.time_zone)),
        HINT = format('Write the zone into each bound, as in ''%s %s''. '
                      'To certify other bounds on purpose, pass the level that they fit.',
                      sketch_internal.wall_clock(sketch.bucket_start(bound, width, r.time_zone), r.time_zone),
                        sketch_internal.zone_of(r.time_zone));
    END IF;
  END LOOP;
  IF ends > r.watermark THEN
    RAISE object_not_in_prerequisite_state USING
      MESSAGE = format('the period up to %s is still open: the watermark of rollup "%s" is at %s', ends, r.name,
        r.watermark),
      HINT = 'Wait for later events and a refresh, or close the period with sketch.close.';
  END IF;
END $$;
COMMENT ON FUNCTION sketch_internal.require_final_period IS
  'refuses a period that is open, or whose bounds are off the buckets';

CREATE OR REPLACE FUNCTION sketch_internal.ledger_status() RETURNS TABLE (
  id bigint, rollup text, column_name text, starts timestamptz, ends timestamptz, group_by text[], dimensions jsonb,
  exact bigint, events bigint, revision integer, supersedes bigint, certified_at timestamptz, certified_by text,
  is_current boolean
) STABLE LANGUAGE sketch_definer AS $$
BEGIN
  RETURN QUERY
  WITH readable AS MATERIALIZED (
    SELECT * FROM (SELECT DISTINCT of_rollup, owner FROM sketch_internal.ledger OFFSET 0) owners
    WHERE sketch_internal.may_read_record(of_rollup, owner))
  SELECT e.id, e.rollup, e.column_name, e.starts, e.ends, e.group_by, e.dimensions, e.exact, e.events, e.revision,
         e.supersedes, e.certified_at, e.certified_by, later.id IS NULL
  FROM readable JOIN sketch_internal.ledger e USING (of_rollup, owner)
  LEFT JOIN sketch_internal.ledger later ON later.supersedes = e.id ORDER BY e.id;
END $$;
COMMENT ON FUNCTION sketch_internal.ledger_status IS 'the rows of sketch.ledger';

CREATE OR REPLACE VIEW sketch.ledger AS SELECT * FROM sketch_internal.ledger_status();
COMMENT ON VIEW sketch.ledger IS 'every certified count; is_current is false once a later entry has replaced it';

CREATE OR REPLACE FUNCTION sketch_internal.first_spellings(
  r sketch_internal.rollup, grouped integer[], spellings jsonb[]
) RETURNS TABLE (spelling jsonb, first jsonb) STABLE LANGUAGE plpgsql AS $$
DECLARE
  readable jsonb[];
BEGIN
  RETURN QUERY SELECT * FROM sketch_internal.query_as(sketch_internal.owner_of(r.source), format(
    'SELECT spelling, first_value(spelling) OVER (PARTITION BY true%s ORDER BY place)
     FROM (SELECT one::jsonb, place FROM unnest(%L::text[]) WITH ORDINALITY texts(one, place)) given(spelling, place),
       jsonb_populate_record(NULL::%s, %s)',
    sketch_internal.columns_sql(', d%s', grouped),
    -- To print or parse an array of jsonb takes kilobytes for each element, all at once.
    ARRAY(SELECT one::text FROM unnest(spellings) one), sketch_internal.level_table(r, 1),
    (SELECT format('jsonb_build_object(%s)', string_agg(format('''d%s'', spelling -> %L', number, name), ', '))
     FROM sketch_internal.dimension WHERE rollup_id = r.id AND number = ANY (grouped))
  )) matched(spelling jsonb, first jsonb);
EXCEPTION WHEN data_exception OR syntax_error OR internal_error THEN
  -- One that its type no longer takes, such as a renamed enum label, equals no other.
  IF cardinality(spellings) > 1 THEN
    readable := ARRAY(
      SELECT one FROM unnest(spellings) WITH ORDINALITY given(one, place)
      WHERE EXISTS (SELECT FROM sketch_internal.first_spellings(r, grouped, ARRAY[one])) ORDER BY place);
    IF readable = spellings THEN
      RAISE;
    END IF;
    RETURN QUERY SELECT * FROM sketch_internal.first_spellings(r, grouped, readable);
  END IF;
END $$;
COMMENT ON FUNCTION sketch_internal.first_spellings IS
  'for each group in a list, the first in it that is equal by the types of the dimensions, as citext ''a'' is to ''A''';

CREATE OR REPLACE FUNCTION sketch.certify(
  rollup text, column_name text, starts timestamptz, ends timestamptz, group_by text[] DEFAULT '{}',
  level interval DEFAULT NULL
) RETURNS SETOF sketch.ledger LANGUAGE sketch_definer AS $$
#variable_conflict use_variable
DECLARE
  r sketch_internal.rollup := sketch_internal.lock_rollup(rollup);
  measure integer := sketch_internal.measure_number(r, column_name, 'distinct');
  grouped integer[] := sketch_internal.dimension_numbers(r, group_by);
  owner_name text := pg_get_userbyid(sketch_internal.owner_of(r.source));
  names text[] := r.name || (SELECT k.names FROM sketch_internal.known_name k
  WHERE (k.rollup_id, k.place) = (r.id, -1));
BEGIN
  PERFORM sketch_internal.require_full_reader(r), sketch_internal.require_final_period(r, starts, ends, level);
  column_name := (SELECT m.name FROM sketch_internal.measure m WHERE (m.rollup_id, m.number) = (r.id, measure));
  group_by := ARRAY(SELECT d.name FROM sketch_internal.dimension d
                    WHERE d.rollup_id = r.id AND d.number = ANY (grouped) ORDER BY d.number);
  RETURN QUERY
  -- A rollup that its owner has made again takes over its entries, or the period would be billed twice.
  WITH standing AS (
    SELECT DISTINCT ON (e.dimensions) e.* FROM sketch_internal.ledger e
    WHERE (e.column_name, e.starts, e.ends) = (column_name, starts, ends) AND e.rollup = ANY (names)
      AND e.group_by @> group_by AND e.group_by <@ group_by AND (e.of_rollup = r.id OR e.owner = owner_name
        AND NOT EXISTS (SELECT FROM sketch_internal.rollup other WHERE other.id = e.of_rollup))
    ORDER BY e.dimensions, e.id DESC),
  fresh AS (SELECT * FROM sketch_internal.exact_counts(r, measure, sketch_internal.span(starts, ends), grouped, NULL)),
  -- Which of its equal spellings a group shows depends on the order of the rows. It keeps the one in the ledger.
  counted AS (
    SELECT coalesce(s.first, fresh.dimensions) AS dimensions, fresh.exact, fresh.events
    FROM fresh LEFT JOIN sketch_internal.first_spellings(r, grouped, ARRAY(
      SELECT dimensions FROM fresh f FULL JOIN standing e USING (dimensions)
      WHERE (f.events IS NULL OR coalesce(e.events, 0) = 0) AND EXISTS (TABLE standing)
      ORDER BY e.events DESC NULLS LAST, e.id DESC)) s ON s.spelling = fresh.dimensions),
  added AS (
    INSERT INTO sketch_internal.ledger (of_rollup, rollup, owner, column_name, starts, ends, group_by, dimensions,
                                        exact, events, revision, supersedes, certified_at, certified_by)
    SELECT r.id, r.name, owner_name, column_name, starts, ends, group_by, dimensions,
           coalesce(counted.exact, 0), coalesce(counted.events, 0), coalesce(standing.revision, 0) + 1, standing.id,
           statement_timestamp(), pg_get_userbyid(sketch_internal.caller())
    FROM counted FULL JOIN standing USING (dimensions)
    WHERE (r.id, coalesce(counted.exact, 0), coalesce(counted.events, 0))
          IS DISTINCT FROM (standing.of_rollup, standing.exact, standing.events)
    ORDER BY dimensions RETURNING *)
  SELECT DISTINCT ON (e.dimensions) e.id, e.rollup, e.column_name, e.starts, e.ends, e.group_by, e.dimensions, e.exact,
         e.events, e.revision, e.supersedes, e.certified_at, e.certified_by, true
  FROM (TABLE added UNION ALL TABLE standing) e ORDER BY e.dimensions, e.id DESC;
END $$;
COMMENT ON FUNCTION sketch.certify IS
  'enters the exact counts of a final period in sketch.ledger if they are new or changed, and returns them';
