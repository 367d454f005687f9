-- A subject that is a value of a dimension has groups of its own, which can go with no raw row to rebuild from.

CREATE OR REPLACE FUNCTION sketch_internal.narrow_grants(
  r sketch_internal.rollup, s sketch_internal.subject, stored_as text, name text
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  subject jsonb := sketch_internal.subject_json(r, s);
  narrowed uuid[] := ARRAY(SELECT id FROM sketch_internal.change_as(sketch_internal.owner_of(r.source), format(
    'DELETE FROM %s WHERE %s RETURNING id', sketch_internal.store(r, 'grants'),
    sketch_internal.is_subject_sql(s, stored_as))) removed(id uuid));
BEGIN
  -- The dimension stays in the filter, even with no choice left: without it the role would read every value.
  UPDATE sketch_internal.reader g SET filter = jsonb_set(filter, ARRAY[key], coalesce(
    sketch_internal.granted_filter(r, g) -> key,
    (SELECT coalesce(jsonb_agg(choice), '[]') FROM jsonb_array_elements(sketch_internal.choices(filter -> key)) choice
     WHERE sketch_internal.is_spelling_of(choice, subject) IS NOT TRUE)))
  FROM (SELECT DISTINCT jsonb_object_keys(filter) FROM sketch_internal.reader WHERE rollup_id = r.id) written(key)
  WHERE g.rollup_id = r.id AND g.filter ? key AND (g.values_id = ANY (narrowed) OR g.values_id IS NULL)
    AND sketch_internal.dimension_number(r, key) = sketch_internal.dimension_number(r, name);
END $$;
COMMENT ON FUNCTION sketch_internal.narrow_grants IS 'takes the subject out of the choices that grants have for it';

CREATE OR REPLACE FUNCTION sketch_internal.expired_buckets_where(
  r sketch_internal.rollup, l sketch_internal.level, condition text
) RETURNS tstzmultirange STABLE LANGUAGE plpgsql AS $$
BEGIN
  -- Naming wide lets it use the partial indexes.
  RETURN (SELECT coalesce(buckets, '{}') FROM sketch_internal.query_as(sketch_internal.owner_of(r.source), format(
    'SELECT range_agg(tstzrange(bucket, sketch.bucket_end(bucket, %L, %L))) FROM %s '
    'WHERE bucket < %L AND (wide OR NOT wide) AND %s',
    l.width, r.time_zone, sketch_internal.level_table(r, l.number), r.horizon, condition
  )) found(buckets tstzmultirange));
END $$;
COMMENT ON FUNCTION sketch_internal.expired_buckets_where IS
  'the buckets of a level that start behind the horizon, and have a row that meets a condition';

CREATE OR REPLACE FUNCTION sketch_internal.clear_history(
  r sketch_internal.rollup, s sketch_internal.subject, relabelled tstzmultirange, OUT cleared tstzmultirange[],
  OUT suspect tstzmultirange[]
) LANGUAGE plpgsql AS $$
DECLARE
  dimensions text[];
  l sketch_internal.level;
  seam timestamptz;
  held tstzmultirange;
  mixed tstzmultirange;
  collapsed tstzmultirange;
  remade tstzmultirange;
  doubted tstzmultirange;
BEGIN
  PERFORM sketch_internal.narrow_grants(r, s, i.stored_as, i.name) FROM sketch_internal.input_formulas(r) i
  WHERE i.kind = 'dimension' AND i.formula = s.formula;
  dimensions := ARRAY(SELECT i.stored_as FROM sketch_internal.input_formulas(r) i
                      WHERE i.kind = 'dimension' AND i.formula = s.formula);
  IF dimensions = '{}' THEN
    SELECT array_agg(tstzmultirange()), array_agg(times) INTO cleared, suspect
    FROM sketch_internal.suspect_times(r, s, sketch_internal.expired(r)) times,
         unnest(sketch_internal.levels_dividing(r, NULL));
    RETURN;
  END IF;
  -- Its rows can be counted under another label: before the dimension was as it is, or before an update of theirs.
  SELECT sketch_internal.span('-infinity', sketch_internal.unchanged_since(r.id, i.kind, i.name)) + relabelled,
         coalesce((SELECT max(edge) FROM sketch_internal.coverage c, unnest(seams) edge
                   WHERE (c.rollup_id, c.kind, c.name) = (r.id, i.kind, i.name)), '-infinity')
  INTO doubted, seam FROM sketch_internal.input_formulas(r) i WHERE i.stored_as = dimensions[1];
  PERFORM sketch_internal.doubt_deleted_rows(r.id);
  FOR l IN SELECT * FROM sketch_internal.level WHERE rollup_id = r.id ORDER BY number LOOP
    held := sketch_internal.expired_buckets_where(r, l, sketch_internal.is_subject_sql(s, dimensions[1]));
    -- Before a seam, its label may be someone else's.
    mixed := held * sketch_internal.buckets_around(sketch_internal.span('-infinity', seam), l.width, r.time_zone);
    held := held - mixed;
    IF NOT isempty(held) THEN
      PERFORM sketch_internal.carry_mismatches(r, l.number, held);
      PERFORM sketch_internal.store_buckets(r, l.number, held,
        format('SELECT * FROM %s WHERE false', sketch_internal.level_table(r, l.number)), changed => held,
        only_rows => format('%s AND (wide OR NOT wide) AND %s', sketch_internal.ranges_sql('bucket', held),
                            sketch_internal.is_subject_sql(s, dimensions[1])));
    END IF;
    -- A tenant's total has lost its labels, and gives the subject up only by being made again of finer buckets.
    -- So is a bucket across a seam, and one across the horizon, where a trigger may have kept rows ahead of it.
    collapsed := sketch_internal.expired_buckets_where(
      r, l, 'overflow IS NOT NULL AND ' || sketch_internal.may_hold_sql(r, s));
    SELECT coalesce(range_agg(times), '{}') INTO remade
    FROM sketch_internal.buckets_in(r, l.number, collapsed + held + mixed) b,
         sketch_internal.span(b.starts, b.ends) times
    WHERE CASE WHEN b.starts <@ collapsed OR b.ends > r.horizon OR b.starts < seam AND b.ends > seam
          THEN sketch_internal.cover(r, times, sketch_internal.levels_dividing(r, l.width, l.number)) IS NOT NULL END;
    PERFORM sketch_internal.rebuild_level(r, l.number, remade);
    doubted := doubted + (collapsed - remade);
    cleared := array_append(cleared, held + remade);
    suspect := array_append(suspect, doubted);
  END LOOP;
  -- A mismatch may have been in the subject's groups alone.
  PERFORM sketch_internal.forget_mentions(r, s);
  PERFORM sketch_internal.recheck(r, m.level, m.buckets) FROM (
    SELECT o.level, range_agg(tstzrange(o.starts, o.ends)) FROM sketch_internal.open_mismatches(r) o
    WHERE o.starts <@ cleared[o.level] GROUP BY 1) m(level, buckets);
END $$;
COMMENT ON FUNCTION sketch_internal.clear_history IS
  'removes the subject''s own groups behind the horizon; by level, the times that it wrote and that may still hold it';
