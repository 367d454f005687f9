-- The columns of a rollup's tables and views.

CREATE OR REPLACE FUNCTION sketch_internal.column_sql(a pg_attribute) RETURNS text STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN format('%I %s%s', a.attname, format_type(a.atttypid, -1),
                ' COLLATE ' || nullif(a.attcollation, 0)::regcollation);
END $$;
COMMENT ON FUNCTION sketch_internal.column_sql IS 'the definition of a column like another';

CREATE OR REPLACE FUNCTION sketch_internal.column_types_sql(r sketch_internal.rollup, wants_sketches boolean)
  RETURNS text STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN concat('bucket timestamptz',
    (SELECT string_agg(', ' || sketch_internal.column_sql(a), '' ORDER BY a.attnum) FROM pg_attribute a
     WHERE a.attrelid = sketch_internal.store(r, 'rows')::regclass AND a.attname ~ '^d[0-9]+$'),
    (SELECT string_agg(', ' || CASE type WHEN 'anyelement' THEN sketch_internal.column_sql(a)
                               ELSE format('m%s %s', m.number, type) END, '' ORDER BY m.number = 0, m.number)
     FROM sketch_internal.measure m JOIN sketch_internal.measure_kind k USING (kind)
     LEFT JOIN pg_attribute a ON a.attrelid = sketch_internal.store(r, 'rows')::regclass AND attname = 'm' || m.number,
       LATERAL (SELECT CASE WHEN wants_sketches THEN k.stored_type ELSE k.number_type END) shown(type)
     WHERE m.rollup_id = r.id));
END $$;
COMMENT ON FUNCTION sketch_internal.column_types_sql IS 'the definitions of the bucket, dimension and measure columns';

CREATE OR REPLACE FUNCTION sketch_internal.shown_names(r sketch_internal.rollup, wants_sketches boolean) RETURNS text[]
  STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN ARRAY(SELECT name FROM sketch_internal.dimension WHERE rollup_id = r.id ORDER BY number)
      || ARRAY(SELECT CASE WHEN wants_sketches THEN k.sketch_prefix ELSE k.number_prefix END || m.name
               FROM sketch_internal.measure m JOIN sketch_internal.measure_kind k USING (kind)
               WHERE m.rollup_id = r.id ORDER BY m.number = 0, m.number);
END $$;
COMMENT ON FUNCTION sketch_internal.shown_names IS 'the names under which users see the dimensions and measures';

CREATE OR REPLACE FUNCTION sketch_internal.group_columns_sql(r sketch_internal.rollup) RETURNS text
  STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN substr(sketch_internal.columns_sql(', d%s', sketch_internal.all_dimensions(r))
                || sketch_internal.columns_sql(', m%s', sketch_internal.all_measures(r)), 2);
END $$;
COMMENT ON FUNCTION sketch_internal.group_columns_sql IS 'a select list of every dimension and measure, as stored';

CREATE OR REPLACE FUNCTION sketch_internal.columns_read(view regclass, number integer) RETURNS text[]
  STABLE STRICT LANGUAGE c AS 'MODULE_PATHNAME', 'pg_sketch_columns_read';
COMMENT ON FUNCTION sketch_internal.columns_read IS
  'the columns that one of a view is made of, if the view reads one table or function';
