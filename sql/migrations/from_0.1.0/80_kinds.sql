-- The defaults last only until the rows are replaced.
ALTER TABLE sketch_internal.measure_kind
  ADD number_comment text NOT NULL DEFAULT '', ADD sketch_comment text NOT NULL DEFAULT '',
  ADD number_shows_values boolean NOT NULL DEFAULT true, ADD sketch_shows_values boolean NOT NULL DEFAULT true,
  ADD is_keyed boolean NOT NULL DEFAULT false, ADD counts_distinct boolean NOT NULL DEFAULT false,
  ADD adds_up boolean NOT NULL DEFAULT false, ADD agree_sql text NOT NULL DEFAULT '',
  ADD judge_sql text NOT NULL DEFAULT '', ADD names_subject boolean NOT NULL DEFAULT false,
  ADD may_hold_sql text, ADD replay_sql text, ADD merged_by text, ADD input_function text;
ALTER TABLE sketch_internal.measure_kind
  ALTER sketch_prefix DROP DEFAULT, ALTER number_comment DROP DEFAULT, ALTER sketch_comment DROP DEFAULT,
  ALTER number_shows_values DROP DEFAULT, ALTER sketch_shows_values DROP DEFAULT, ALTER is_keyed DROP DEFAULT,
  ALTER counts_distinct DROP DEFAULT, ALTER adds_up DROP DEFAULT, ALTER agree_sql DROP DEFAULT,
  ALTER judge_sql DROP DEFAULT, ALTER names_subject DROP DEFAULT;
COMMENT ON TABLE sketch_internal.measure_kind IS 'all that differs between kinds of measure';

SELECT sketch_internal.add_arguments('sketch.create_rollup'::regproc,
  $$min_columns text[] DEFAULT '{}', max_columns text[] DEFAULT '{}'$$);

DROP FUNCTION sketch_internal.keywords_sql, sketch_internal.measure_names;
