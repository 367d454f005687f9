-- The parts of a rollup that hold no data, and can be made again from its catalog at any time.

CREATE OR REPLACE FUNCTION sketch_internal.definition_name(rollup_id integer) RETURNS text IMMUTABLE LANGUAGE sql
  RETURN 'sketch_store.rollup_' || rollup_id::text || '_definition';
COMMENT ON FUNCTION sketch_internal.definition_name IS 'the name of the function that holds a rollup''s definition';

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
      'rollup', to_jsonb(r) - '{source,watermark,horizon,refreshed_at,refresh_duration,is_arriving}'::text[],
      'level', ARRAY(SELECT to_jsonb(l) - 'kept' FROM sketch_internal.level l WHERE l.rollup_id = r.id ORDER BY number),
      'dimension', ARRAY(SELECT d FROM sketch_internal.dimension d WHERE d.rollup_id = r.id ORDER BY number),
      'measure', ARRAY(SELECT m FROM sketch_internal.measure m WHERE m.rollup_id = r.id ORDER BY number)),
    sketch_internal.owner_of(r.source)::regrole, 'pg_sketch: part of rollup ' || r.name);
END $$;
COMMENT ON FUNCTION sketch_internal.publish_definition IS
  'writes the definition of a rollup into the schema, where a dump without data finds it; call it after any change';

-- In 0.1.0 the view of grants was also the row type of the _between function. Users' views hold that type by its OID,
-- so the view moves beside the function, and a new one takes over its name and its grants.
CREATE OR REPLACE FUNCTION sketch_internal.row_view_of(r sketch_internal.rollup, f pg_proc) RETURNS regclass
  LANGUAGE plpgsql AS $$
DECLARE
  v pg_class := (SELECT c FROM pg_class c WHERE reltype = f.prorettype);
BEGIN
  IF v.relnamespace = 'sketch_store'::regnamespace THEN
    EXECUTE format('ALTER VIEW %s RENAME TO %I', v.oid::regclass,
                   (parse_ident(sketch_internal.free_name(f.pronamespace, (r.name || '_between')::name)))[2]);
    EXECUTE format('ALTER VIEW %s SET SCHEMA %s', v.oid::regclass, f.pronamespace::regnamespace);
    PERFORM sketch_internal.create_grants_view(r), sketch_internal.revoke_all(v.oid);
    EXECUTE coalesce((
      SELECT string_agg(format('GRANT SELECT ON %s TO %s', sketch_internal.store(r, 'group'), grantee::regrole), '; ')
      FROM aclexplode(v.relacl) WHERE privilege_type = 'SELECT' AND grantee NOT IN (0, v.relowner)), 'SELECT');
  END IF;
  RETURN v.oid;
END $$;
COMMENT ON FUNCTION sketch_internal.row_view_of IS 'the view whose rows a _between function returns';

CREATE OR REPLACE FUNCTION sketch_internal.regenerate(r sketch_internal.rollup) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  fronts sketch_internal.front[] := ARRAY(SELECT sketch_internal.fronts(r));
BEGIN
  PERFORM sketch_internal.make_level_reader(r, l, wants_sketches)
  FROM sketch_internal.level l, unnest('{t,f}'::boolean[]) wants_sketches WHERE l.rollup_id = r.id;
  PERFORM sketch_internal.make_level_view(r, level, wants_sketches, identity)
  FROM unnest(fronts) WHERE level IS NOT NULL;
  PERFORM sketch_internal.make_between(r, format('%s.%I', pronamespace::regnamespace, proname),
                                       sketch_internal.row_view_of(r, f)::text)
  FROM pg_proc f WHERE oid = (SELECT id FROM unnest(fronts) WHERE kind = 'FUNCTION');
  PERFORM sketch_internal.publish_definition(r.id);
  PERFORM sketch_internal.record_meaning(r);
  PERFORM sketch_internal.hand_to_owner(r);
  PERFORM sketch_internal.open_level_readers(r);
END $$;
COMMENT ON FUNCTION sketch_internal.regenerate IS
  'brings the views and functions of a rollup from any release to this one; it reads no row, and can run twice';
