-- The parts of a rollup that hold no data, and can be made again from its catalog at any time.

-- Its argument only gives the function its place in a dump: made after the first level, and dropped before it.
CREATE OR REPLACE FUNCTION sketch_internal.publish_definition(rollup_id integer) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  r sketch_internal.rollup := (SELECT known FROM sketch_internal.rollup known WHERE id = rollup_id);
BEGIN
  EXECUTE format($sql$
    CREATE OR REPLACE FUNCTION %1$s(%2$s) RETURNS json IMMUTABLE LANGUAGE sql RETURN %3$L::json;
    ALTER FUNCTION %1$s(%2$s) OWNER TO %4$s; COMMENT ON FUNCTION %1$s(%2$s) IS %5$L $sql$,
    sketch_internal.definition_name(r.id), sketch_internal.level_table(r, 1), jsonb_build_object(
      'version', '@version@',
      'keyed', EXISTS (SELECT FROM sketch_internal.hash_key k WHERE k.rollup_id = r.id),
      'rollup', to_jsonb(r) - '{source,watermark,horizon,refreshed_at,refresh_duration}'::text[]
                - '{is_arriving,awaited_rows}'::text[],
      'level', ARRAY(SELECT to_jsonb(l) - 'kept' FROM sketch_internal.level l WHERE l.rollup_id = r.id ORDER BY number),
      'dimension', ARRAY(SELECT d FROM sketch_internal.dimension d WHERE d.rollup_id = r.id ORDER BY number),
      'measure', ARRAY(SELECT m FROM sketch_internal.measure m WHERE m.rollup_id = r.id ORDER BY number)),
    sketch_internal.owner_of(r.source)::regrole, 'pg_sketch: part of rollup ' || r.name);
END $$;
COMMENT ON FUNCTION sketch_internal.publish_definition IS
  'writes the definition of a rollup into the schema, where a dump without data finds it; call it after any change';

CREATE OR REPLACE FUNCTION sketch_internal.add_change_log(r sketch_internal.rollup) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  log text := sketch_internal.store(r, 'changed');
BEGIN
  IF to_regclass(log) IS NULL THEN
    EXECUTE format($sql$
      CREATE TABLE %1$s (LIKE %2$s, pg_sketch_has_moved boolean, pg_sketch_changed_at timestamptz) USING heap;
      COMMENT ON TABLE %1$s IS %3$L $sql$,
      log, sketch_internal.store(r, 'late'), 'pg_sketch: part of rollup ' || r.name);
    PERFORM sketch_internal.protect_table(log::regclass);
  END IF;
END $$;
COMMENT ON FUNCTION sketch_internal.add_change_log IS 'makes the log of updates behind the horizon, unless it is there';

-- Connections with the library of 0.1.0 write to the parent, and would neither fill a new column nor keep an index.
CREATE OR REPLACE FUNCTION sketch_internal.add_tenant_notes(r sketch_internal.rollup) RETURNS void
  LANGUAGE plpgsql AS $$
DECLARE
  notes text := sketch_internal.store(r, 'tenant_notes');
  tenant text := (SELECT sketch_internal.column_sql(a) FROM pg_attribute a
                  WHERE attrelid = sketch_internal.level_table(r, 1)::regclass AND attname = 'd1');
BEGIN
  IF to_regclass(notes) IS NULL THEN
    EXECUTE format($sql$
      CREATE TABLE %1$s (%2$s) INHERITS (%3$s) USING heap; CREATE INDEX ON %1$s (starts%4$s);
      COMMENT ON TABLE %1$s IS %5$L $sql$,
      notes, tenant, sketch_internal.store(r, 'notes'), CASE WHEN tenant IS NOT NULL THEN ', d1' END,
      'pg_sketch: part of rollup ' || r.name);
    PERFORM sketch_internal.protect_table(notes::regclass);
  END IF;
END $$;
COMMENT ON FUNCTION sketch_internal.add_tenant_notes IS
  'makes the table of notes that are for one finest bucket, and for one tenant unless d1 is NULL';

CREATE OR REPLACE FUNCTION sketch_internal.refuse_restored_rows() RETURNS trigger LANGUAGE sketch_definer AS $$
DECLARE
  holder text := (SELECT name FROM sketch_internal.rollup
                  WHERE id = sketch_internal.rollup_of_part(tg_relid::regclass::text) AND NOT is_arriving);
BEGIN
  IF holder IS NOT NULL AND sketch_internal.is_restoring() AND NOT sketch_internal.called_by_extension() THEN
    RAISE duplicate_object USING MESSAGE = format('cannot restore counts into rollup "%s", which has its own', holder),
      HINT = 'Restore into a new database, or with --clean.';
  END IF;
  RETURN NULL;
END $$;
COMMENT ON FUNCTION sketch_internal.refuse_restored_rows IS
  'keeps a restore that carries on after errors from adding to a rollup that was here before';

CREATE OR REPLACE FUNCTION sketch_internal.guard_tables(r sketch_internal.rollup) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  stored text;
BEGIN
  FOR stored IN
    SELECT identity FROM sketch_internal.stored_parts(r.id)
    WHERE kind = 'TABLE' AND identity !~ '_notes$' AND NOT EXISTS (
      SELECT FROM pg_trigger WHERE tgrelid = to_regclass(identity) AND tgname = 'refuse_restored_rows')
  LOOP
    EXECUTE format($sql$
      CREATE TRIGGER refuse_restored_rows BEFORE INSERT ON %1$s WHEN (current_setting('check_function_bodies') = 'off')
        EXECUTE FUNCTION sketch_internal.refuse_restored_rows();
      ALTER TABLE %1$s ENABLE ALWAYS TRIGGER refuse_restored_rows $sql$, stored);
  END LOOP;
END $$;
COMMENT ON FUNCTION sketch_internal.guard_tables IS
  'puts refuse_restored_rows on the tables of a rollup; a note is harmless';

CREATE OR REPLACE FUNCTION sketch_internal.regenerate_between(
  r sketch_internal.rollup, fronts sketch_internal.front[], moves jsonb DEFAULT '{}'
) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
  PERFORM sketch_internal.make_between(r, format('%s.%I', pronamespace::regnamespace, proname),
                                       sketch_internal.row_view_of(r, f)::text, moves)
  FROM pg_proc f WHERE oid = (SELECT id FROM unnest(fronts) WHERE kind = 'FUNCTION' AND NOT is_former)
    AND oidvectortypes(proargtypes) ~ '^timestamp with time zone, timestamp with time zone, jsonb(, boolean)?$'
    -- Whatever else it may have been made to return is not ours to replace.
    AND prorettype IN (SELECT reltype FROM pg_class WHERE oid = to_regclass(sketch_internal.store(r, 'group'))
                         OR oid IN (SELECT id FROM unnest(fronts) WHERE kind = 'VIEW' AND level IS NULL));
END $$;
COMMENT ON FUNCTION sketch_internal.regenerate_between IS 'brings the _between function of a rollup to this release';

CREATE OR REPLACE FUNCTION sketch_internal.regenerate(
  r sketch_internal.rollup, fronts sketch_internal.front[] DEFAULT NULL, moves jsonb DEFAULT '{}'
) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
  fronts := coalesce(fronts, ARRAY(SELECT sketch_internal.fronts(r)));
  PERFORM sketch_internal.add_change_log(r), sketch_internal.create_totals_table(r);
  PERFORM sketch_internal.add_tenant_notes(r);
  PERFORM sketch_internal.keep_formers(r, fronts, moves);
  PERFORM sketch_internal.make_view(r, level, wants_sketches, identity, moves)
  FROM unnest(fronts) WHERE level IS NOT NULL AND NOT is_former;
  PERFORM sketch_internal.regenerate_between(r, fronts, moves);
  PERFORM sketch_internal.publish_definition(r.id), sketch_internal.create_grants_table(r);
  PERFORM sketch_internal.guard_tables(r);
  PERFORM sketch_internal.record_meaning(r), sketch_internal.record_names(r);
  PERFORM sketch_internal.hand_to_owner(r);
  PERFORM sketch_internal.hide_statistics(identity::regclass) FROM sketch_internal.stored_parts(r.id)
  WHERE kind = 'TABLE';
  PERFORM sketch_internal.fix_old_grants(r), sketch_internal.mend_old_sums(r);
END $$;
COMMENT ON FUNCTION sketch_internal.regenerate IS
  'brings the views and functions of a rollup to this release and to its catalog; it reads no row, and can run twice';
