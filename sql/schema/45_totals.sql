CREATE TABLE sketch_internal.owed_totals (
  rollup_id integer,
  level     integer,
  ends      timestamptz NOT NULL,
  PRIMARY KEY (rollup_id, level)
);
COMMENT ON TABLE sketch_internal.owed_totals IS
  'the time before which refreshes have yet to make the totals of a level';
