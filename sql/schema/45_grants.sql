ALTER TABLE sketch_internal.reader ADD values_id uuid;
COMMENT ON COLUMN sketch_internal.reader.values_id IS
  'finds the values of the filter in the rollup''s table of grants; column filter only says how they were written';

CREATE TABLE sketch_internal.owed_rebuild (rollup_id integer PRIMARY KEY);
COMMENT ON TABLE sketch_internal.owed_rebuild IS
  'rollups that the next refresh rebuilds whole; a parallel restore may empty the notes that say so';
