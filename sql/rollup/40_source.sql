-- Keeping every table of a source under watch, whatever DDL does to it.

CREATE OR REPLACE FUNCTION sketch_internal.capture()
  RETURNS trigger LANGUAGE c AS 'MODULE_PATHNAME', 'pg_sketch_capture';
COMMENT ON FUNCTION sketch_internal.capture IS
  'notes the buckets that a write touches; takes a rollup''s id, finest level in months and seconds, and zone';

CREATE OR REPLACE FUNCTION sketch_internal.capture_table(relation regclass, arguments text[]) RETURNS timestamptz
  STRICT LANGUAGE c AS 'MODULE_PATHNAME', 'pg_sketch_capture_table';
COMMENT ON FUNCTION sketch_internal.capture_table IS
  'treats every row of a table as just inserted, and returns the newest time among those logged as late';

CREATE OR REPLACE FUNCTION sketch_internal.capture_arguments(r sketch_internal.rollup)
  RETURNS text[] STABLE LANGUAGE plpgsql AS $$
DECLARE
  width interval := (sketch_internal.level_of(r, 1)).width;
  zone text := sketch_internal.zone_of(r.time_zone);
BEGIN
  -- The library of 0.1.0 would ignore a write if there were a fifth argument, or if the time is an integer. So what it
  -- cannot follow goes into the fourth, which it then quotes in an error as an unknown zone.
  IF r.time_unit IS NOT NULL OR (zone <> r.time_zone AND sketch_internal.seconds_of(width) > 86400) THEN
    zone := format('connect again to load the new pg_sketch,%s,%s', r.time_unit, r.time_zone);
  END IF;
  RETURN ARRAY[r.id::text, sketch_internal.months_of(width)::text, sketch_internal.seconds_of(width)::bigint::text,
               zone];
END $$;
COMMENT ON FUNCTION sketch_internal.capture_arguments IS 'the arguments of a rollup''s triggers';

CREATE OR REPLACE FUNCTION sketch_internal.citus_table_among(relations regclass[])
  RETURNS regclass STABLE LANGUAGE plpgsql AS $$
BEGIN
  IF to_regclass('pg_catalog.pg_dist_partition') IS NULL THEN
    RETURN NULL;
  END IF;
  RETURN (SELECT min(logicalrelid::oid) FROM pg_catalog.pg_dist_partition WHERE logicalrelid = ANY (relations));
END $$;
COMMENT ON FUNCTION sketch_internal.citus_table_among IS 'one of some tables whose rows Citus keeps in shards, or NULL';

CREATE OR REPLACE FUNCTION sketch_internal.require_trackable(relations regclass[])
  RETURNS void STABLE LANGUAGE plpgsql AS $$
DECLARE
  culprit regclass;
BEGIN
  SELECT oid INTO culprit FROM pg_class
  WHERE oid = ANY (relations::oid[]) AND (relkind NOT IN ('r', 'p') OR relpersistence <> 'p'
    OR relnamespace::regnamespace::text IN ('pg_catalog', 'sketch', 'sketch_internal', 'sketch_store'));
  IF FOUND THEN
    RAISE wrong_object_type USING MESSAGE = format('%s cannot be the source of a rollup, or part of one', culprit),
      DETAIL = 'The rows of a view, or of a foreign, temporary or unlogged table, can change with no trigger fired.',
      HINT = 'Use an ordinary or partitioned table that is logged.';
  END IF;
  culprit := sketch_internal.citus_table_among(relations);
  IF culprit IS NOT NULL THEN
    RAISE feature_not_supported USING MESSAGE = format('Citus table %s cannot be the source of a rollup', culprit),
      DETAIL = 'Its rows are written to shards, where the rollup would not see them.',
      HINT = 'Fill a distributed table with hll_add_agg, and read it with hll_union_agg.';
  END IF;
  PERFORM sketch_internal.require_no_hypertable(relations);
END $$;
COMMENT ON FUNCTION sketch_internal.require_trackable IS 'refuses relations whose changes triggers cannot see';

CREATE OR REPLACE FUNCTION sketch_internal.drop_triggers(r sketch_internal.rollup, relations regclass[])
  RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  t pg_trigger;
BEGIN
  FOR t IN SELECT * FROM sketch_internal.triggers(r, relations) LOOP
    EXECUTE format('DROP TRIGGER %I ON %s', t.tgname, t.tgrelid::regclass);
  END LOOP;
END $$;
COMMENT ON FUNCTION sketch_internal.drop_triggers IS 'drops the triggers of a rollup from some tables';

CREATE OR REPLACE FUNCTION sketch_internal.enable_triggers(r sketch_internal.rollup, relations regclass[])
  RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  t pg_trigger;
BEGIN
  FOR t IN SELECT * FROM sketch_internal.triggers(r, relations) WHERE tgenabled <> 'A' LOOP
    EXECUTE format('ALTER TABLE ONLY %s ENABLE ALWAYS TRIGGER %I', t.tgrelid::regclass, t.tgname);
    IF t.tgenabled = 'D' THEN
      RAISE NOTICE 'trigger % on % stays enabled, since rollup "%" would go stale without it',
        t.tgname, t.tgrelid::regclass, r.name;
    END IF;
  END LOOP;
END $$;
COMMENT ON FUNCTION sketch_internal.enable_triggers IS
  'makes the triggers of a rollup fire always, in logical replication too';

CREATE OR REPLACE FUNCTION sketch_internal.create_triggers(r sketch_internal.rollup, relations regclass[])
  RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  call text := format('EXECUTE FUNCTION sketch_internal.capture(%L, %L, %L, %L)',
      VARIADIC sketch_internal.capture_arguments(r));
  t record;
BEGIN
  -- A row trigger on a partitioned table would, in a parallel restore, reach partitions whose rows are yet to load.
  FOR t IN
    SELECT c.oid::regclass AS member, format('pg_sketch_%s_%s', r.id, suffix) AS name, events, scope
    FROM pg_class c, (VALUES ('rows', 'AFTER INSERT OR UPDATE OR DELETE', 'ROW'),
                             ('truncate', 'BEFORE TRUNCATE', 'STATEMENT')) kinds(suffix, events, scope)
    WHERE c.oid = ANY (relations::oid[]) AND (c.relkind = 'r' OR c.oid = r.source AND scope = 'STATEMENT')
  LOOP
    EXECUTE format('CREATE OR REPLACE TRIGGER %I %s ON %s FOR EACH %s %s', t.name, t.events, t.member, t.scope, call);
    -- Citus will not move a table with such a trigger into shards, where the rollup would miss its writes.
    -- ALTER TRIGGER ... DEPENDS would lock the extension, and so have each new partition wait for all others.
    INSERT INTO pg_depend
    SELECT g.tableoid, g.oid, 0, e.tableoid, e.oid, 0, 'x' FROM pg_trigger g, pg_extension e
    WHERE (tgrelid, tgname, extname) = (t.member, t.name::name, 'pg_sketch')
      AND NOT EXISTS (SELECT FROM pg_depend WHERE (classid, objid, refobjid) = (g.tableoid, g.oid, e.oid));
  END LOOP;
  PERFORM sketch_internal.enable_triggers(r, relations);
END $$;
COMMENT ON FUNCTION sketch_internal.create_triggers IS 'puts the triggers of a rollup on some tables';

CREATE OR REPLACE FUNCTION sketch_internal.holder_of_counted_rows(r sketch_internal.rollup, relations regclass[])
  RETURNS regclass LANGUAGE plpgsql AS $$
DECLARE
  c pg_class;
BEGIN
  FOR c IN SELECT * FROM pg_class WHERE oid = ANY (relations::oid[]) AND relkind = 'r' LOOP
    IF EXISTS (SELECT FROM sketch_internal.query_as(c.relowner, format(
      'SELECT true FROM (SELECT %s FROM ONLY %s) times WHERE counted AND %s LIMIT 1',
      sketch_internal.times_sql(r, quote_ident((sketch_internal.time_column(r)).attname)) || ' AS counted',
      c.oid::regclass, sketch_internal.times_in_sql(r, sketch_internal.span(r.horizon, 'infinity'))
    ), latest => true) counted(found boolean)) THEN
      RETURN c.oid;
    END IF;
  END LOOP;
  RETURN NULL;
END $$;
COMMENT ON FUNCTION sketch_internal.holder_of_counted_rows IS
  'one of some tables with rows ahead of the horizon, if any';

CREATE OR REPLACE FUNCTION sketch_internal.require_no_counted_rows(r sketch_internal.rollup, relations regclass[])
  RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  holder regclass := sketch_internal.holder_of_counted_rows(r, relations);
BEGIN
  IF holder IS NOT NULL THEN
    RAISE dependent_objects_still_exist USING
      MESSAGE = format('cannot remove table %s from %s, because rollup "%s" counts its rows', holder, r.source, r.name),
      HINT = format('To keep the counts, first call sketch.expire(%L, before) with a time after its last row. '
                    'To lose them, TRUNCATE it first.', r.name);
  END IF;
END $$;
COMMENT ON FUNCTION sketch_internal.require_no_counted_rows IS
  'refuses to let go of tables that hold rows ahead of the horizon';

CREATE OR REPLACE FUNCTION sketch_internal.release_table(relation regclass, arguments text[]) RETURNS void
  STRICT LANGUAGE c AS 'MODULE_PATHNAME', 'pg_sketch_release_table';
COMMENT ON FUNCTION sketch_internal.release_table IS 'treats the rows of a table as just deleted';

CREATE OR REPLACE FUNCTION sketch_internal.let_go(r sketch_internal.rollup, relations regclass[]) RETURNS void
  LANGUAGE plpgsql AS $$
BEGIN
  -- A connection with the library of 0.1.0 can add a table, but cannot even plan the next statement.
  IF relations = '{}' THEN
    RETURN;
  END IF;
  PERFORM sketch_internal.release_table(c.oid, sketch_internal.capture_arguments(r))
  FROM pg_class c JOIN pg_am am ON am.oid = c.relam
  WHERE c.oid = ANY (relations::oid[]) AND c.relkind = 'r' AND am.amname = 'heap' AND r.horizon > '-infinity';
  -- An older snapshot may have an earlier horizon, or see rows that were deleted since.
  PERFORM sketch_internal.raise_barrier(r.id) FROM pg_class
  WHERE oid = ANY (relations::oid[]) AND relkind = 'r' HAVING sum(pg_relation_size(oid)) > 0;
END $$;
COMMENT ON FUNCTION sketch_internal.let_go IS 'deals with the rows of tables that leave a source';

CREATE OR REPLACE FUNCTION sketch_internal.capture_attached(
  r sketch_internal.rollup, relation regclass, was_member boolean
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  newest_late timestamptz := sketch_internal.capture_table(relation, sketch_internal.capture_arguments(r));
BEGIN
  PERFORM sketch_internal.raise_barrier(r.id) WHERE pg_relation_size(relation) > 0;
  -- Snapshots do not hide an attached table, so a move of the horizon could count these rows and their log entries
  -- both.
  IF newest_late >= r.horizon THEN
    RAISE serialization_failure USING
      MESSAGE = format('the horizon of rollup "%s" is moving past rows of table %s', r.name, relation),
      HINT = 'Attach it again in a moment.';
  ELSIF newest_late IS NOT NULL AND was_member THEN
    RAISE object_not_in_prerequisite_state USING
      MESSAGE = format('cannot attach table %s again, because rollup "%s" would count its expired rows twice',
                       relation, r.name),
      HINT = format('Query it on its own, or first delete its rows from before %s.', r.horizon);
  END IF;
END $$;
COMMENT ON FUNCTION sketch_internal.capture_attached IS 'counts the rows that a table brings into a source';

CREATE OR REPLACE FUNCTION sketch_internal.follow_tree(r sketch_internal.rollup, is_new boolean DEFAULT false)
  RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  tree record;
  joined regclass[];
  gone regclass[];
BEGIN
  SELECT * INTO tree FROM sketch_internal.query_as(sketch_internal.owner_of('sketch_internal.rollup'), format(
    'SELECT sketch_internal.descendants(ARRAY[source]), sketch_internal.members(r), sketch_internal.members(r, true) '
    'FROM sketch_internal.rollup r WHERE id = %s', r.id
  ), latest => true) found(present regclass[], members regclass[], departed regclass[]);
  joined := ARRAY(SELECT unnest(tree.present) EXCEPT SELECT unnest(tree.members));
  gone := ARRAY(SELECT unnest(tree.members) EXCEPT SELECT unnest(tree.present));
  PERFORM sketch_internal.require_trackable(joined);
  IF (SELECT relkind FROM pg_class WHERE oid = r.source) <> 'p' THEN
    PERFORM sketch_internal.require_no_counted_rows(r, gone);
  -- A DETACH was checked at its start. One that is concurrent cannot be undone now, though rows may have slipped in.
  ELSIF sketch_internal.holder_of_counted_rows(r, gone) IS NOT NULL THEN
    PERFORM sketch_internal.request_rebuild(r, sketch_internal.span('-infinity', 'infinity'));
    RAISE WARNING 'rows were written to % while it was being detached; rollup "%" counts them no more',
      sketch_internal.holder_of_counted_rows(r, gone), r.name;
  END IF;
  INSERT INTO sketch_internal.member SELECT r.id, relation, relation = ANY (gone) FROM unnest(joined || gone) relation
  ON CONFLICT ON CONSTRAINT member_pkey DO UPDATE SET has_left = excluded.has_left;
  PERFORM sketch_internal.let_go(r, gone), sketch_internal.drop_triggers(r, gone);
  PERFORM sketch_internal.create_triggers(r, joined);
  PERFORM sketch_internal.capture_attached(r, oid, oid = ANY (tree.departed::oid[]))
  FROM pg_class WHERE oid = ANY (joined::oid[]) AND relkind = 'r' AND NOT is_new;
END $$;
COMMENT ON FUNCTION sketch_internal.follow_tree IS 'deals with the tables that have joined or left a source';

CREATE OR REPLACE FUNCTION sketch_internal.rollups_over(relations regclass[])
  RETURNS SETOF sketch_internal.rollup LANGUAGE plpgsql AS $$
DECLARE
  wanted integer;
BEGIN
  FOR wanted IN SELECT id FROM sketch_internal.query_as(sketch_internal.owner_of('sketch_internal.rollup'), format(
    'SELECT DISTINCT id FROM sketch_internal.member JOIN sketch_internal.rollup ON id = rollup_id '
    'WHERE relation = ANY (%L::oid[]) AND NOT has_left ORDER BY id',
    relations::oid[]), latest => true) found(id integer)
  LOOP
    RETURN QUERY SELECT * FROM sketch_internal.rollup WHERE id = wanted;
    IF NOT FOUND THEN
      RAISE serialization_failure USING
        MESSAGE = 'a rollup of this table was made after the transaction began',
        HINT = 'Run the transaction again.';
    END IF;
  END LOOP;
END $$;
COMMENT ON FUNCTION sketch_internal.rollups_over IS 'the rollups that count any of some tables';
