-- Reading a rollup. Reads are STABLE, so that notes, buckets and source are all seen under the statement's snapshot.

CREATE OR REPLACE FUNCTION sketch.count_distinct(
  rollup text, column_name text, starts timestamptz DEFAULT '-infinity', ends timestamptz DEFAULT 'infinity',
  filter jsonb DEFAULT NULL, snap boolean DEFAULT false
) RETURNS bigint STABLE COST 100 LANGUAGE c AS 'MODULE_PATHNAME', 'pg_sketch_count_distinct';
COMMENT ON FUNCTION sketch.count_distinct IS
  'the estimated number of distinct values of a column from starts up to ends';

CREATE OR REPLACE FUNCTION sketch.series(
  rollup text, column_name text, starts timestamptz, ends timestamptz, step interval DEFAULT '1 day',
  lookback interval DEFAULT NULL, group_by text[] DEFAULT '{}', filter jsonb DEFAULT NULL, snap boolean DEFAULT false,
  time_zone text DEFAULT NULL, week_start text DEFAULT NULL
) RETURNS TABLE (bucket timestamptz, dimensions jsonb, estimate bigint)
  STABLE COST 100 LANGUAGE c AS 'MODULE_PATHNAME', 'pg_sketch_series';
COMMENT ON FUNCTION sketch.series IS
  'distinct values for each step and group, over the step or over the lookback that ends with it';

CREATE OR REPLACE FUNCTION sketch.plan(rollup text, starts timestamptz, ends timestamptz)
  RETURNS SETOF sketch.plan_piece STABLE LANGUAGE sketch_definer AS $$
DECLARE
  r sketch_internal.rollup := sketch_internal.find_rollup(rollup);
  ranges tstzmultirange;
  pieces tstzmultirange[];
BEGIN
  PERFORM sketch_internal.require_full_reader(r);
  ranges := sketch_internal.asked_range(starts, ends);
  pieces := sketch_internal.cover(r, ranges, sketch_internal.levels_dividing(r, NULL),
                                  sketch_internal.unusable_times(r, ranges), must_succeed => true);
  RETURN QUERY
  SELECT coalesce((sketch_internal.level_of(r, number)).name, 'source'), lower(part), upper(part)
  FROM generate_subscripts(pieces, 1) number, unnest(pieces[number]) part ORDER BY 2;
END $$;
COMMENT ON FUNCTION sketch.plan IS 'the level, or the source, that each part of a range is read from';

CREATE OR REPLACE FUNCTION sketch_internal.plan_scan(internal) RETURNS internal
  STRICT LANGUAGE c AS 'MODULE_PATHNAME', 'pg_sketch_load_for_planning';
COMMENT ON FUNCTION sketch_internal.plan_scan IS 'internal: loads the library, which plans the next two';

CREATE OR REPLACE FUNCTION sketch_internal.refuse_call() RETURNS void STABLE LANGUAGE plpgsql AS $$
BEGIN
  RAISE feature_not_supported USING MESSAGE = 'this function only stands in the views of a rollup',
    HINT = 'Read a rollup through its views. If those are from a dump of 0.1.0, restore the rest of it.';
END $$;
COMMENT ON FUNCTION sketch_internal.refuse_call IS 'the body of the functions that are named and never run';

CREATE OR REPLACE FUNCTION sketch_internal.level_rows(rollup text, level integer, wants_sketches boolean)
  RETURNS SETOF record STABLE ROWS 100000 SUPPORT sketch_internal.plan_scan
  LANGUAGE sketch_definer AS 'BEGIN PERFORM sketch_internal.refuse_call(); END';
COMMENT ON FUNCTION sketch_internal.level_rows IS 'the rows of a level; the planner puts a RollupScan in its place';

CREATE OR REPLACE FUNCTION sketch_store.range_rows(
  rollup text, starts timestamptz, ends timestamptz, filter jsonb, snap boolean, columns text[] DEFAULT NULL
) RETURNS SETOF record STABLE SUPPORT sketch_internal.plan_scan
  LANGUAGE sketch_definer AS 'BEGIN PERFORM sketch_internal.refuse_call(); END';
COMMENT ON FUNCTION sketch_store.range_rows IS
  'the sketches of each group over a range; the planner puts a RollupScan in its place';
