CREATE TABLE sketch_internal.owed_totals (
  rollup_id integer,
  level     integer,
  ends      timestamptz NOT NULL,
  PRIMARY KEY (rollup_id, level)
);
COMMENT ON TABLE sketch_internal.owed_totals IS
  'the time before which refreshes have yet to make the totals of a level';

CREATE INDEX damage_unsound ON sketch_internal.damage (rollup_id) WHERE closed_at IS NULL AND NOT is_row_sound;
DROP FUNCTION sketch_internal.events_in, sketch_internal.mend_from_copy;
