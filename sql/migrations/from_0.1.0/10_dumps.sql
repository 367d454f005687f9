-- PostgreSQL may refuse to do this in one step, since SQL functions take the table's rows.
ALTER TABLE sketch_internal.rollup ADD is_arriving boolean, ADD awaited_rows jsonb;
UPDATE sketch_internal.rollup SET is_arriving = false;
ALTER TABLE sketch_internal.rollup ALTER is_arriving SET DEFAULT false, ALTER is_arriving SET NOT NULL;
ALTER TABLE sketch_store.catalog ADD pg_sketch_version text DEFAULT '0.1.0';

CREATE TYPE sketch_internal.front AS (
  kind text, id oid, identity text, owner oid, namespace oid, rollup text, level integer, wants_sketches boolean,
  is_former boolean
);
COMMENT ON TYPE sketch_internal.front IS
  'a view or function through which users read a rollup; the _between function and its view have no level; '
  'a former one has the columns of before a change, for what could not move to its successor';

DROP FUNCTION sketch_internal.create_level_view, sketch_internal.create_views, sketch_internal.find_rollup,
  sketch_internal.objects, sketch_internal.owned_rollup, sketch_internal.rollups_losing, sketch_store.dump_catalog;
