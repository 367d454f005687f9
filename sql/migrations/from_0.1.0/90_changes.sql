CREATE TABLE sketch_internal.coverage (
  rollup_id integer,
  kind      text,
  name      text,
  missing   tstzmultirange NOT NULL,
  seams     timestamptz[] NOT NULL,
  PRIMARY KEY (rollup_id, kind, name)
);
COMMENT ON TABLE sketch_internal.coverage IS
  'the times that were counted without a column, and those at which its meaning changes; '
  'a seam of the row count is one of every column';

CREATE TABLE sketch_internal.owed_buckets (
  rollup_id integer,
  level     integer,
  times     tstzmultirange NOT NULL,
  PRIMARY KEY (rollup_id, level)
);
COMMENT ON TABLE sketch_internal.owed_buckets IS
  'what a refresh has yet to make of stored buckets: of the level''s own where it keeps them, and else of finer ones';

CREATE TABLE sketch_internal.known_name (
  rollup_id integer,
  place     integer,
  names     text[] NOT NULL,
  PRIMARY KEY (rollup_id, place)
);
COMMENT ON TABLE sketch_internal.known_name IS
  'the names that a rollup (place -1), its source (0) and each column of its late log have had, oldest first';

CREATE TYPE sketch_internal.definition AS (
  name text, source regclass, time_column text, distinct_columns text[], dimensions text[], sum_columns text[],
  expressions jsonb, predicate text, levels interval[], lateness interval, time_zone text, retention jsonb,
  source_retention interval, max_groups integer, log2m integer, keyed boolean, topk_columns text[],
  keyword_columns text[], text_search_config text, k integer, min_columns text[], max_columns text[], time_unit text,
  week_start text
);
COMMENT ON TYPE sketch_internal.definition IS 'the arguments of sketch.create_rollup';

CREATE TYPE sketch_internal.input AS (
  kind text, number integer, stored_as text, name text, expression text, parameter text, parsed_by text, formula text,
  reads text[], type oid, collated_by oid
);
COMMENT ON TYPE sketch_internal.input IS
  'what a rollup takes from each row: a dimension, a measure or the predicate; '
  'expression is as the user wrote it, while formula and reads have the present names';

CREATE TYPE sketch_internal.change AS (was sketch_internal.input, becomes sketch_internal.input, effects text[]);
COMMENT ON TYPE sketch_internal.change IS
  'what becomes of an input: it is added, dropped or replaced, or else any of redefined, lowered and widened';

ALTER TABLE sketch_internal.measure_kind ADD lower_sql text;

SELECT sketch_internal.add_arguments('sketch.create_rollup'::regproc,
                                     'or_replace boolean DEFAULT false, drop_history boolean DEFAULT false');
SELECT sketch_internal.add_arguments('sketch.alter_rollup'::regproc, $$
  new_name text DEFAULT NULL, source regclass DEFAULT NULL, time_column text DEFAULT NULL,
  distinct_columns text[] DEFAULT NULL, dimensions text[] DEFAULT NULL, sum_columns text[] DEFAULT NULL,
  expressions jsonb DEFAULT NULL, predicate text DEFAULT NULL, levels interval[] DEFAULT NULL,
  time_zone text DEFAULT NULL, log2m integer DEFAULT NULL, keyed boolean DEFAULT NULL, topk_columns text[] DEFAULT NULL,
  keyword_columns text[] DEFAULT NULL, text_search_config regconfig DEFAULT NULL, k integer DEFAULT NULL,
  min_columns text[] DEFAULT NULL, max_columns text[] DEFAULT NULL, time_unit text DEFAULT NULL,
  week_start text DEFAULT NULL, keep_renamed boolean DEFAULT false, drop_history boolean DEFAULT false,
  cascade boolean DEFAULT false$$);

DROP FUNCTION sketch_internal.add_levels, sketch_internal.check_names, sketch_internal.column_comments,
  sketch_internal.comparison, sketch_internal.move_horizon, sketch_internal.create_input_view,
  sketch_internal.create_inputs, sketch_internal.inputs, sketch_internal.install_rollup,
  sketch_internal.require_immutable, sketch_internal.rebuild_without, sketch_internal.resolve_inputs,
    sketch_internal.seam,
  sketch_internal.usable_horizon;
