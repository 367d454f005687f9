-- Privileges of what this script has added. Older objects keep theirs, which an administrator may have changed.
DO $$
DECLARE
  c pg_class;
  routine record;
BEGIN
  FOR c IN SELECT k.* FROM sketch.new_members JOIN pg_class k ON (k.tableoid, k.oid) = (classid, objid) LOOP
    IF (c.relnamespace, c.relkind) = ('sketch_internal'::regnamespace, 'r') THEN
      PERFORM sketch_internal.protect_table(c.oid);
    ELSIF (c.relnamespace, c.relkind) = ('sketch'::regnamespace, 'v') THEN
      EXECUTE format('GRANT SELECT ON %s TO PUBLIC', c.oid::regclass);
    ELSIF c.oid = 'sketch_store.catalog'::regclass THEN
      PERFORM sketch_internal.revoke_all(c.oid);
      GRANT SELECT, INSERT ON sketch_store.catalog TO PUBLIC;
    END IF;
  END LOOP;

  PERFORM sketch_internal.hide_statistics(oid) FROM pg_class
  WHERE (relnamespace, relkind) = ('sketch_internal'::regnamespace, 'r');

  FOR routine IN
    SELECT p.oid::regprocedure AS signature, p.pronamespace = 'sketch_store'::regnamespace
             OR l.lanname = 'sketch_definer' AS is_public,
           ARRAY(SELECT DISTINCT CASE a.grantee WHEN 0 THEN 'PUBLIC' ELSE a.grantee::regrole::text END
                 FROM aclexplode(coalesce(p.proacl, acldefault('f', p.proowner))) a
                 WHERE a.grantee <> p.proowner) AS holders
    FROM sketch.new_members JOIN pg_proc p ON (p.tableoid, p.oid) = (classid, objid)
    JOIN pg_language l ON l.oid = p.prolang
    WHERE p.pronamespace IN ('sketch_internal'::regnamespace, 'sketch_store'::regnamespace)
  LOOP
    -- Views, dumps and the owners of rollups call these, which check their caller's rights or need none.
    IF routine.is_public AND 'PUBLIC' <> ALL (routine.holders) THEN
      EXECUTE format('GRANT EXECUTE ON ROUTINE %s TO PUBLIC', routine.signature);
    -- Roles such as pg_read_all_data can enter any schema, and a function first compiled under such a role's
    -- search_path would later run with the rights of the extension's owner.
    ELSIF NOT routine.is_public AND routine.holders <> '{}' THEN
      EXECUTE format('REVOKE ALL ON ROUTINE %s FROM %s', routine.signature, array_to_string(routine.holders, ', '));
    END IF;
  END LOOP;
END $$;

DROP PROCEDURE sketch.declare_aggregate, sketch.declare_basics, sketch.create_type, sketch.declare_operator,
  sketch.declare_support;
DROP VIEW sketch.new_members;
DROP TABLE sketch.earlier_members;
