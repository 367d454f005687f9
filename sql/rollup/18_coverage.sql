-- Where the history of a rollup was counted without one of its columns, or under another definition.

CREATE OR REPLACE FUNCTION sketch_internal.missing_times(r sketch_internal.rollup, kind text, name text)
  RETURNS tstzmultirange STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN coalesce((SELECT missing FROM sketch_internal.coverage c
                   WHERE (c.rollup_id, c.kind, c.name) = (r.id, missing_times.kind, missing_times.name)), '{}');
END $$;
COMMENT ON FUNCTION sketch_internal.missing_times IS 'the times that were counted without a column';

CREATE OR REPLACE FUNCTION sketch_internal.unchanged_since(
  rollup_id integer, kind text DEFAULT NULL, name text DEFAULT NULL
) RETURNS timestamptz STABLE LANGUAGE plpgsql AS $$
#variable_conflict use_variable
BEGIN
  RETURN (SELECT coalesce(max(edge), '-infinity') FROM sketch_internal.coverage c, unnest(seams || upper(missing)) edge
          WHERE c.rollup_id = rollup_id AND (kind IS NULL OR (c.kind, c.name) = (kind, name)));
END $$;
COMMENT ON FUNCTION sketch_internal.unchanged_since IS
  'the time from which one column, or the whole rollup, was counted as it is now defined';

CREATE OR REPLACE FUNCTION sketch_internal.are_uncovered(rollup integer, moment timestamptz, inputs integer[])
  RETURNS boolean STABLE LANGUAGE sketch_definer AS $$
BEGIN
  RETURN moment < sketch_internal.unchanged_since(rollup) AND NOT EXISTS (
    SELECT FROM pg_attribute
    WHERE attrelid = format('sketch_store.rollup_%s_late_rows', rollup)::regclass AND attnum = ANY (inputs)
      AND attname NOT IN (
        SELECT stored_as FROM sketch_internal.coverage JOIN (
          SELECT rollup_id, 'dimension' AS kind, name, 'd' || number AS stored_as FROM sketch_internal.dimension
          UNION ALL SELECT rollup_id, kind, name, 'm' || number FROM sketch_internal.measure
        ) columns USING (rollup_id, kind, name) WHERE rollup_id = rollup AND moment <@ missing));
END $$;
COMMENT ON FUNCTION sketch_internal.are_uncovered IS
  'whether a time is from before a change of the rollup, and was counted without any of some inputs';

CREATE OR REPLACE FUNCTION sketch_internal.owed_times(r sketch_internal.rollup, level integer) RETURNS tstzmultirange
  STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN coalesce((SELECT times FROM sketch_internal.owed_buckets o
                   WHERE (o.rollup_id, o.level) = (r.id, owed_times.level)), '{}');
END $$;
COMMENT ON FUNCTION sketch_internal.owed_times IS 'the times of a level that a refresh has yet to adapt to a change';

CREATE OR REPLACE FUNCTION sketch_internal.holes(r sketch_internal.rollup, width interval, levels integer[])
  RETURNS tstzmultirange STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN sketch_internal.buckets_around(sketch_internal.span('-infinity', r.horizon) - (
    SELECT coalesce(range_agg(kept), '{}') FROM sketch_internal.level WHERE rollup_id = r.id AND number = ANY (levels)
  ), width, r.time_zone);
END $$;
COMMENT ON FUNCTION sketch_internal.holes IS 'the buckets of a width that neither some levels nor the source can give';
