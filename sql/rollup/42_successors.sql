-- PostgreSQL can neither take a column from a view nor retype one. So a new view takes over its name and its grants,
-- and the views that stand on it move across.

CREATE OR REPLACE FUNCTION sketch_internal.free_name(schema oid, wanted name, prefix text DEFAULT 'row') RETURNS text
  STABLE LANGUAGE plpgsql AS $$
DECLARE
  free name := wanted;
  tries integer := 0;
BEGIN
  WHILE EXISTS (SELECT FROM pg_type WHERE (typname, typnamespace) = (free, schema)
                UNION ALL SELECT FROM pg_class WHERE (relname, relnamespace) = (free, schema)
                UNION ALL SELECT FROM pg_proc WHERE (proname, pronamespace) = (free, schema) AND prefix <> 'row') LOOP
    tries := tries + 1;
    free := format('%s_%s_%s', prefix, tries, wanted);
  END LOOP;
  RETURN format('%s.%I', schema::regnamespace, free);
END $$;
COMMENT ON FUNCTION sketch_internal.free_name IS 'a qualified name for a new view, as near as can be to one wanted';

CREATE OR REPLACE FUNCTION sketch_internal.grants_sql(
  acl aclitem[], owner oid, target text, column_name name DEFAULT NULL
) RETURNS text STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN (SELECT string_agg(format('GRANT %s%s ON %s TO %s%s;', privilege_type, ' (' || quote_ident(column_name) || ')',
                                   target, CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END,
                                   CASE WHEN is_grantable THEN ' WITH GRANT OPTION' END), ' ')
          FROM aclexplode(acl) WHERE grantee <> owner);
END $$;
COMMENT ON FUNCTION sketch_internal.grants_sql IS 'the statements that give on one object what another has granted';

CREATE OR REPLACE FUNCTION sketch_internal.columns_used_by(view regclass) RETURNS name[] STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN ARRAY(SELECT DISTINCT attname FROM pg_rewrite w JOIN pg_depend d ON (d.classid, d.objid) = (w.tableoid, w.oid)
               JOIN pg_attribute ON (refclassid, refobjid, refobjsubid) = ('pg_class'::regclass, attrelid, attnum)
               WHERE ev_class = view ORDER BY 1);
END $$;
COMMENT ON FUNCTION sketch_internal.columns_used_by IS 'the names of the columns that a view reads';

CREATE OR REPLACE FUNCTION sketch_internal.views_on(class regclass, id oid) RETURNS jsonb STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN (SELECT jsonb_agg(jsonb_build_object('name', v.oid::regclass, 'query', rtrim(pg_get_viewdef(v.oid), ';'),
                                              'used', sketch_internal.columns_used_by(v.oid)) ORDER BY v.oid)
          FROM pg_class v WHERE relkind = 'v' AND relpersistence = 'p' AND (class, id) <> (v.tableoid, v.oid)
            AND v.oid IN (SELECT ev_class FROM pg_depend d JOIN pg_rewrite w ON (w.tableoid, w.oid) = (classid, objid)
                          WHERE (refclassid, refobjid) = (class, id)));
END $$;
COMMENT ON FUNCTION sketch_internal.views_on IS 'the name, query and used columns of each view that reads an object';

CREATE OR REPLACE FUNCTION sketch_internal.set_query(view regclass, query text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
  -- The owner parses its own SQL, and unlike CREATE VIEW this keeps the options and takes no right on the schema.
  PERFORM sketch_internal.execute_as(sketch_internal.owner_of(view),
    format('CREATE OR REPLACE RULE "_RETURN" AS ON SELECT TO %s DO INSTEAD %s', view, query));
END $$;
COMMENT ON FUNCTION sketch_internal.set_query IS 'gives a view another query with the same columns';

CREATE OR REPLACE FUNCTION sketch_store.dropped_column(name text) RETURNS text STABLE LANGUAGE sketch_definer AS $$
BEGIN
  RAISE undefined_column USING MESSAGE = format('column "%s" has been dropped from its rollup', name),
    HINT = 'Leave it out of the query.';
END $$;
COMMENT ON FUNCTION sketch_store.dropped_column IS 'what a former view has in the place of such a column: an error';

CREATE OR REPLACE FUNCTION sketch_internal.as_before_sql(view regclass, sources text[]) RETURNS text
  STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN (SELECT string_agg(format('%s::%s%s AS %I',
            coalesce(quote_ident(sources[attnum]), format('sketch_store.dropped_column(%L)', attname)),
            format_type(atttypid, atttypmod), ' COLLATE ' || nullif(attcollation, 0)::regcollation, attname
          ), ', ' ORDER BY attnum) FROM pg_attribute WHERE attrelid = view AND attnum > 0);
END $$;
COMMENT ON FUNCTION sketch_internal.as_before_sql IS
  'a select list that gives some columns the form of those of a view';

CREATE OR REPLACE FUNCTION sketch_internal.drop_if_unused(kind text, identity text) RETURNS boolean
  LANGUAGE plpgsql AS $$
BEGIN
  EXECUTE format('DROP %s %s', kind, identity);
  RETURN true;
EXCEPTION WHEN dependent_objects_still_exist THEN
  RETURN false;
END $$;
COMMENT ON FUNCTION sketch_internal.drop_if_unused IS
  'drops an object unless another needs it, and says whether it has';

CREATE OR REPLACE FUNCTION sketch_internal.supersede(old regclass, columns text[], query text, maker oid)
  RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
  v pg_class := (SELECT c FROM pg_class c WHERE oid = old);
  name text := old;
  dependents jsonb := sketch_internal.views_on('pg_class', old);
BEGIN
  EXECUTE format('ALTER VIEW %s RENAME TO %I', old,
                 (parse_ident(sketch_internal.free_name(v.relnamespace, v.relname, 'former')))[2]);
  PERFORM sketch_internal.execute_as(maker, format('CREATE VIEW %s (%s) %s AS %s', name,
    sketch_internal.names_sql(columns),
    'WITH (' || array_to_string(v.reloptions, ', ') || ')', query));
  PERFORM sketch_internal.revoke_all(name::regclass);
  EXECUTE format('ALTER VIEW %1$s OWNER TO %2$s; COMMENT ON VIEW %1$s IS %3$L; %4$s %5$s', name, v.relowner::regrole,
    obj_description(old, 'pg_class'), sketch_internal.grants_sql(v.relacl, v.relowner, name), (
      SELECT string_agg(format('COMMENT ON COLUMN %s.%I IS %L; %s', name, attname, col_description(old, attnum),
                               sketch_internal.grants_sql(attacl, v.relowner, name, attname)), ' ')
      FROM pg_attribute WHERE attrelid = old AND attname = ANY (columns)));
  PERFORM sketch_internal.move_views(dependents);
  RETURN NOT sketch_internal.drop_if_unused('VIEW', old::text);
END $$;
COMMENT ON FUNCTION sketch_internal.supersede IS
  'puts a new view in the place of one; true if the old one stays, renamed, for what cannot move across';

CREATE OR REPLACE FUNCTION sketch_internal.move_views(views jsonb) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  v record;
  old regclass;
BEGIN
  FOR v IN SELECT * FROM jsonb_to_recordset(views) listed(name text, query text, used name[]) LOOP
    BEGIN
      old := v.name;
      BEGIN
        PERFORM sketch_internal.set_query(old, v.query);
      EXCEPTION WHEN invalid_object_definition THEN
        -- It shows a column whose type has changed. Its successor would lack its triggers, rules and defaults.
        IF EXISTS (SELECT FROM pg_trigger WHERE tgrelid = old
                   UNION ALL SELECT FROM pg_rewrite WHERE ev_class = old AND rulename <> '_RETURN'
                   UNION ALL SELECT FROM pg_attrdef WHERE adrelid = old) THEN
          RAISE;
        END IF;
        IF sketch_internal.supersede(old, sketch_internal.column_names(old), v.query,
          sketch_internal.owner_of(old)) THEN
          PERFORM sketch_internal.set_query(old, format(
            'SELECT %s FROM %s', sketch_internal.as_before_sql(old, sketch_internal.column_names(old)), v.name));
        END IF;
      END;
      -- A list of aliases goes by position, and so would now mean other columns.
      IF sketch_internal.columns_used_by(v.name::regclass) <> v.used THEN
        RAISE invalid_column_reference;
      END IF;
    EXCEPTION WHEN syntax_error_or_access_rule_violation OR feature_not_supported THEN
      CONTINUE;
    END;
  END LOOP;
END $$;
COMMENT ON FUNCTION sketch_internal.move_views IS
  'has those of some views that can do so read whatever now has the names in their queries';
