
-- Last, so that it covers every object. Roles such as pg_read_all_data can enter any schema, and a function first
-- compiled under such a role's search_path would later run with the rights of the extension's owner.
DO $$
DECLARE
  routine record;
BEGIN
  PERFORM sketch_internal.protect_table(oid) FROM pg_class
  WHERE relnamespace = 'sketch_internal'::regnamespace AND relkind = 'r';
  FOR routine IN
    SELECT DISTINCT p.oid::regprocedure AS signature,
                    CASE a.grantee WHEN 0 THEN 'PUBLIC' ELSE a.grantee::regrole::text END AS holder
    FROM pg_proc p JOIN pg_language l ON l.oid = p.prolang,
         aclexplode(coalesce(p.proacl, acldefault('f', p.proowner))) a
    WHERE p.pronamespace = 'sketch_internal'::regnamespace AND a.grantee <> p.proowner
      -- Views call these, which check their caller's rights.
      AND l.lanname <> 'sketch_definer'
  LOOP
    EXECUTE format('REVOKE ALL ON ROUTINE %s FROM %s', routine.signature, routine.holder);
  END LOOP;
END $$;
