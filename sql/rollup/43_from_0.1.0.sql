-- What a rollup made by 0.1.0 needs, whether it comes by an update or in a dump.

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

CREATE OR REPLACE FUNCTION sketch_internal.filter_read_in(
  r sketch_internal.rollup, filter jsonb, zone text, date_order text, abbreviations text
) RETURNS jsonb LANGUAGE plpgsql SET timezone = 'UTC' SET datestyle = 'ISO' SET timezone_abbreviations = 'Default' AS $$
BEGIN
  PERFORM set_config('timezone', zone, true), set_config('datestyle', date_order, true),
          set_config('timezone_abbreviations', abbreviations, true);
  filter := sketch_internal.checked_filter(r, filter);
  PERFORM set_config('timezone', 'UTC', true);
  RETURN sketch_internal.checked_filter(r, filter);
END $$;
COMMENT ON FUNCTION sketch_internal.filter_read_in IS 'what a filter means under some settings, written one way';

-- 0.1.0 kept only the text, and not the settings of whoever wrote it.
CREATE OR REPLACE FUNCTION sketch_internal.fix_old_grants(r sketch_internal.rollup) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  g sketch_internal.reader;
  spelled jsonb;
  stored uuid;
BEGIN
  FOR g IN SELECT * FROM sketch_internal.reader WHERE rollup_id = r.id AND filter <> '{}' AND values_id IS NULL LOOP
    BEGIN
      SELECT jsonb_object_agg(key, ARRAY(SELECT jsonb_array_elements_text(sketch_internal.choices(value))))
      INTO spelled FROM jsonb_each(g.filter);
      IF 1 < (SELECT count(DISTINCT sketch_internal.filter_read_in(r, spelled, zone, date_order, abbreviations))
              FROM (VALUES ('Etc/GMT+12', 'MDY', 'Default'), ('Etc/GMT-14', 'DMY', 'India'),
                           ('UTC', 'YMD', 'Australia')) settings(zone, date_order, abbreviations)) THEN
        RAISE 'its meaning depends on the time zone or the date style';
      END IF;
      stored := sketch_internal.store_filter(r, spelled);
    EXCEPTION WHEN lock_not_available THEN
      RAISE;
    WHEN OTHERS THEN
      -- An id with no rows, so that no later update gives the filter a meaning.
      stored := gen_random_uuid();
      RAISE WARNING 'role % cannot read rollup "%" until it is granted again', g.role, r.name
        USING DETAIL = format('Its filter %s cannot be kept: %s.', g.filter, SQLERRM),
        HINT = 'Call sketch.grant_reader again. The view sketch.readers shows the grant.';
    END;
    UPDATE sketch_internal.reader SET values_id = stored WHERE (rollup_id, role) = (r.id, g.role);
  END LOOP;
END $$;
COMMENT ON FUNCTION sketch_internal.fix_old_grants IS
  'stores the values of the filters from 0.1.0 that can mean only one thing; the other grants show nothing';

-- 0.1.0 took every summand with a plain cast to numeric.

CREATE OR REPLACE FUNCTION sketch_internal.late_type(r sketch_internal.rollup, expression text) RETURNS oid
  STABLE STRICT LANGUAGE plpgsql AS $$
BEGIN
  RETURN (SELECT sketch_internal.base_type(type) FROM sketch_internal.query_as(sketch_internal.owner_of(r.source),
    format(E'SELECT pg_typeof((SELECT (%s\n) FROM %s LIMIT 0))', expression, sketch_internal.store(r, 'late'))
  ) typed(type regtype));
EXCEPTION WHEN undefined_function OR undefined_object OR undefined_table OR undefined_column OR invalid_schema_name THEN
  RETURN NULL;
END $$;
COMMENT ON FUNCTION sketch_internal.late_type IS
  'the type of an expression over the log of late rows, whose columns keep their first names; NULL for unknown names';

CREATE OR REPLACE FUNCTION sketch_internal.mend_old_sums(r sketch_internal.rollup) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  m sketch_internal.measure;
  pattern text;
  type oid;
  view regclass;
  pieces text[];
  mended text[];
BEGIN
  FOR m IN SELECT * FROM sketch_internal.measure WHERE rollup_id = r.id AND kind = 'sum' ORDER BY number LOOP
    pattern := format('^(.* AS m%s,\s*)\((.*)\)::numeric( AS m%s\M.*)$', m.number - 1, m.number);
    type := sketch_internal.late_type(
      r, (regexp_match(pg_get_viewdef(sketch_internal.store(r, 'late_rows')::regclass), pattern))[2]);
    CONTINUE WHEN (type = ANY ('{float4,float8,money}'::regtype[])) IS NOT TRUE
      -- The cast is the user's own.
      OR sketch_internal.late_type(r, m.expression) = 'numeric'::regtype;
    FOREACH view IN ARRAY ARRAY[sketch_internal.store(r, 'rows'), sketch_internal.store(r, 'late_rows')] LOOP
      pieces := regexp_match(pg_get_viewdef(view), pattern);
      PERFORM sketch_internal.set_query(view, pieces[1] || sketch_internal.summand_sql(pieces[2], type) || pieces[3]);
    END LOOP;
    mended := mended || m.name;
  END LOOP;
  IF mended IS NULL THEN
    RETURN;
  END IF;
  PERFORM sketch_internal.request_rebuild(r, sketch_internal.span('-infinity', 'infinity'));
  INSERT INTO sketch_internal.owed_rebuild SELECT r.id WHERE r.is_arriving ON CONFLICT DO NOTHING;
  RAISE WARNING 'the sums of % in rollup "%" may have lost digits, and are read from the source until a refresh',
    array_to_string(mended, ', '), r.name
    USING HINT = format('CALL sketch.refresh(%L) rebuilds them.', r.name) || CASE WHEN isfinite(r.horizon)
      THEN format(' Those from before %s, where raw rows have expired, stay as they are.', r.horizon) ELSE '' END;
END $$;
COMMENT ON FUNCTION sketch_internal.mend_old_sums IS
  'makes a rollup from 0.1.0 take its summands exactly, and notes every bucket; it reads no row';

CREATE OR REPLACE FUNCTION sketch_internal.read_between(rollup text, starts timestamptz, ends timestamptz, filter jsonb)
  RETURNS SETOF record STABLE LANGUAGE sketch_definer AS $$
DECLARE
  columns text := sketch_internal.column_types_sql(sketch_internal.find_rollup(rollup), true);
BEGIN
  RETURN QUERY EXECUTE format('SELECT * FROM sketch_internal.query_as($1, $2) answer(%s)', columns)
  USING sketch_internal.caller(), format('SELECT * FROM sketch_store.range_rows(%L, %L, %L, %L, false) live(%s)',
                                         rollup, starts, ends, filter, columns);
END $$;
COMMENT ON FUNCTION sketch_internal.read_between IS
  'what a _between function of 0.1.0 calls, during an update or between a restore and a refresh';

-- The views in a dump of 0.1.0 name these, until its catalog arrives and they are made again.
DO $$
DECLARE
  signature text;
  result text;
BEGIN
  FOR signature, result IN VALUES
    ('sees_everything(rollup text)', 'boolean'), ('read_watermark(rollup text)', 'timestamptz'),
    ('direct_buckets(rollup text, level integer, wants_sketches boolean)', 'tstzmultirange'),
    ('read_level(rollup text, level integer, wants_sketches boolean)', 'SETOF record'),
    ('read_overflow(rollup text, level integer, wants_sketches boolean, bucket timestamptz, tenant anyelement)',
     'SETOF record')
  LOOP
    EXECUTE format($sql$
      CREATE OR REPLACE FUNCTION sketch_internal.%1$s RETURNS %2$s STABLE LANGUAGE sketch_definer
        AS 'BEGIN PERFORM sketch_internal.refuse_call(); END';
      COMMENT ON FUNCTION sketch_internal.%1$s IS 'named by the views in dumps of 0.1.0' $sql$, signature, result);
  END LOOP;
END $$;
