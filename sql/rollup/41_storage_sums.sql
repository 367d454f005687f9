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
      -- The owner parses its own SQL, and unlike CREATE VIEW this takes no right on the schema.
      PERFORM sketch_internal.execute_as(sketch_internal.owner_of(r.source), format(
        'CREATE OR REPLACE RULE "_RETURN" AS ON SELECT TO %s DO INSTEAD %s%s%s',
        view, pieces[1], sketch_internal.summand_sql(pieces[2], type), pieces[3]));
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
