-- What a rollup takes from each row. Views hold every reference to the source, so renames, dumps and dependencies need
-- no help.

CREATE OR REPLACE FUNCTION sketch_internal.base_type(type oid) RETURNS oid STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN (SELECT CASE typtype WHEN 'd' THEN sketch_internal.base_type(typbasetype) ELSE oid END
          FROM pg_type WHERE oid = type);
END $$;
COMMENT ON FUNCTION sketch_internal.base_type IS 'a type without its domains';

CREATE OR REPLACE FUNCTION sketch_internal.holds_enum(type oid, collated_by oid) RETURNS boolean
  STABLE STRICT LANGUAGE c AS 'MODULE_PATHNAME', 'pg_sketch_holds_enum';
COMMENT ON FUNCTION sketch_internal.holds_enum IS
  'whether a type is an enum or has one inside; an error if it cannot be hashed';

CREATE OR REPLACE FUNCTION sketch_internal.source_column(source regclass, given text)
  RETURNS pg_attribute STABLE LANGUAGE plpgsql AS $$
DECLARE
  names text[] := sketch_internal.column_names(source);
  matched text := names[sketch_internal.match_name(given, names)];
BEGIN
  IF matched IS NULL THEN
    RAISE undefined_column USING MESSAGE = format('table %s has no column "%s"', source, given),
      HINT = format('Its columns are %s. Name a derived column in expressions.', names);
  END IF;
  RETURN (SELECT a FROM pg_attribute a WHERE attrelid = source AND attname = matched);
END $$;
COMMENT ON FUNCTION sketch_internal.source_column IS 'a column of a table by the name that a user gave, or an error';

CREATE OR REPLACE FUNCTION sketch_internal.formula(view regclass, number integer, source regclass, moves integer[])
  RETURNS text STABLE LANGUAGE c AS 'MODULE_PATHNAME', 'pg_sketch_formula';
COMMENT ON FUNCTION sketch_internal.formula IS
  'a column of a view as SQL over a table, whose column moves[n] stands for column n; NULL if one has no such column';

CREATE OR REPLACE FUNCTION sketch_internal.inputs(r sketch_internal.rollup, source regclass, names text[])
  RETURNS SETOF sketch_internal.input STABLE LANGUAGE plpgsql AS $$
DECLARE
  view regclass := sketch_internal.store(r, 'late_rows');
  logged text[] := sketch_internal.column_names(sketch_internal.store(r, 'late')::regclass);
  moves integer[] := ARRAY(SELECT attnum FROM unnest(names) WITH ORDINALITY listed(name, place)
                           LEFT JOIN pg_attribute ON (attrelid, attname) = (source, name::pg_catalog.name)
                           ORDER BY place);
BEGIN
  RETURN QUERY
  SELECT i.*, sketch_internal.formula(view, attnum, source, moves),
         ARRAY(SELECT names[array_position(logged, first)]
         FROM unnest(sketch_internal.columns_read(view, attnum)) first),
         atttypid, attcollation
  FROM (SELECT 'dimension', number, 'd' || number, name, expression, NULL, NULL
        FROM sketch_internal.dimension WHERE rollup_id = r.id
        UNION ALL SELECT kind, number, 'm' || number, name, expression, parameter, parsed_by
        FROM sketch_internal.measure WHERE rollup_id = r.id
        UNION ALL SELECT 'predicate', 0, 'counted', 'predicate', r.predicate, NULL, NULL WHERE r.predicate IS NOT NULL
       ) i(kind, number, stored_as, name, expression, parameter, parsed_by)
  JOIN pg_attribute ON (attrelid, attname) = (view, stored_as::pg_catalog.name) ORDER BY attnum;
END $$;
COMMENT ON FUNCTION sketch_internal.inputs IS
  'the inputs of a rollup, as they would be with some columns of a table in the places of the logged ones';

CREATE OR REPLACE FUNCTION sketch_internal.execute_users_sql(r sketch_internal.rollup, statement text)
  RETURNS void LANGUAGE plpgsql AS $$
BEGIN
  PERFORM sketch_internal.execute_as(sketch_internal.owner_of(r.source),
    format('SELECT set_config(''search_path'', %L, true); %s', sketch_internal.caller_search_path(), statement));
END $$;
COMMENT ON FUNCTION sketch_internal.execute_users_sql IS
  'runs a statement that holds a user''s SQL as the owner, with the caller''s search_path';

CREATE OR REPLACE FUNCTION sketch_internal.require_immutable(r sketch_internal.rollup, expression text)
  RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  probe text := sketch_internal.store(r, 'probe');
BEGIN
  EXECUTE format('CREATE TABLE %1$s (LIKE %2$s); ALTER TABLE %1$s OWNER TO %3$s',
                 probe, r.source, sketch_internal.owner_of(r.source)::regrole);
  PERFORM sketch_internal.execute_users_sql(r, format(
    E'ALTER TABLE %s ADD %I integer GENERATED ALWAYS AS (pg_catalog.num_nulls((%s\n))) STORED',
    probe, gen_random_uuid(), expression));
  EXECUTE format('DROP TABLE %s', probe);
EXCEPTION WHEN invalid_object_definition OR feature_not_supported OR grouping_error OR windowing_error
    OR invalid_column_reference THEN
  RAISE invalid_object_definition USING
    MESSAGE = format('expression "%s" must depend on nothing but the columns of its row', expression),
    HINT = 'As in an index, use immutable functions only, and no subquery or aggregate. '
           'For parts of a timestamptz, use AT TIME ZONE.';
END $$;
COMMENT ON FUNCTION sketch_internal.require_immutable IS
  'refuses an expression whose value could change with no change to the row';

CREATE OR REPLACE FUNCTION sketch_internal.create_input_view(
  r sketch_internal.rollup, part text, select_list text, relation text, is_users boolean DEFAULT false
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  -- The owner parses the user's SQL, and may have no schema to create in.
  scratch text := quote_ident('sketch_' || gen_random_uuid());
  draft text := format('%s.rollup_%s_%s', scratch, r.id, part);
  statement text := format('CREATE VIEW %s WITH (security_invoker) AS SELECT %s FROM %s', draft, select_list, relation);
BEGIN
  EXECUTE format('CREATE SCHEMA %s AUTHORIZATION %s', scratch, sketch_internal.owner_of(r.source)::regrole);
  PERFORM CASE WHEN is_users THEN sketch_internal.execute_users_sql(r, statement)
               ELSE sketch_internal.execute_as(sketch_internal.owner_of(r.source), statement) END;
  EXECUTE format('ALTER VIEW %s SET SCHEMA sketch_store; DROP SCHEMA %s', draft, scratch);
EXCEPTION WHEN invalid_table_definition THEN
  RAISE datatype_mismatch USING MESSAGE = format('an expression of rollup "%s" gives a row of no named type', r.name),
    HINT = 'Cast the row to a composite type, or use an array: ARRAY[user_id::text, sku].';
END $$;
COMMENT ON FUNCTION sketch_internal.create_input_view IS
  'makes a view in sketch_store that shows nothing its reader could not read directly';

CREATE OR REPLACE FUNCTION sketch_internal.with_formula(
  r sketch_internal.rollup, INOUT i sketch_internal.input, formula text, is_users boolean DEFAULT false
) LANGUAGE plpgsql AS $$
DECLARE
  probe regclass;
BEGIN
  -- A line break ends any comment in a user's SQL.
  PERFORM sketch_internal.create_input_view(r, 'probe', format(
    CASE i.kind WHEN 'predicate' THEN E'true AND (%s\n) AS counted' ELSE E'(%s\n) AS value' END, formula
  ), r.source::text, is_users);
  probe := sketch_internal.store(r, 'probe');
  SELECT sketch_internal.formula(probe, 1, r.source, NULL), sketch_internal.columns_read(probe, 1),
         sketch_internal.base_type(atttypid), attcollation
  INTO i.formula, i.reads, i.type, i.collated_by FROM pg_attribute WHERE (attrelid, attnum) = (probe, 1);
  EXECUTE format('DROP VIEW %s', probe);
END $$;
COMMENT ON FUNCTION sketch_internal.with_formula IS
  'an input with some SQL over the source, spelled the one way in which PostgreSQL writes it, and with its type';

-- A plain cast would round a real to 6 digits and a double to 15, and scale money by each session's lc_monetary.
CREATE OR REPLACE FUNCTION sketch_internal.summand_sql(expression text, type oid) RETURNS text
  STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN format(CASE
    WHEN type = ANY ('{float4,float8}'::regtype[]) THEN '(%s)::%s::pg_catalog.text::numeric'
    WHEN type = 'money'::regtype THEN $sql$ pg_catalog.numeric_mul(pg_catalog.textcat('x',
      pg_catalog.encode(pg_catalog.cash_send((%s)::%s), 'hex'))::bit(64)::bigint::numeric, 1e-%s) $sql$
    ELSE '(%s)::%s' END, expression, format_type(type, -1), scale(0::money::numeric));
END $$;
COMMENT ON FUNCTION sketch_internal.summand_sql IS 'an expression for a number, to the last digit that it prints with';

CREATE OR REPLACE FUNCTION sketch_internal.input_sql(r sketch_internal.rollup, i sketch_internal.input) RETURNS text
  LANGUAGE plpgsql AS $$
DECLARE
  input_function text := (sketch_internal.kind_named(i.kind)).input_function;
  taken text;
BEGIN
  IF input_function IS NOT NULL THEN
    EXECUTE format('SELECT sketch_internal.%I($1, $2)', input_function) INTO taken USING r, i;
    RETURN taken;
  ELSIF i.kind NOT IN ('dimension', 'predicate') THEN
    RAISE feature_not_supported USING
      MESSAGE = format('a measure of kind "%s" cannot take column "%s"', i.kind, i.name),
      HINT = 'That kind declares no input.';
  END IF;
  BEGIN
    EXECUTE format('SELECT NULL::%s ORDER BY 1', format_type(i.type, -1));
  EXCEPTION WHEN undefined_function THEN
    RAISE datatype_mismatch USING MESSAGE = format('cannot group by column "%s" of type %s', i.name, i.type::regtype),
      HINT = 'Cast it in expressions to a type that can be sorted.';
  END;
  RETURN format('(%s)::%s', i.formula, format_type(i.type, -1));
END $$;
COMMENT ON FUNCTION sketch_internal.input_sql IS 'an expression for a value as its kind takes it, or an error';

CREATE OR REPLACE FUNCTION sketch_internal.taken_input(
  r sketch_internal.rollup, INOUT i sketch_internal.input, earlier sketch_internal.input
) LANGUAGE plpgsql AS $$
BEGIN
  -- The names in a user's text are those of the day it was written. The earlier formula has followed every rename.
  IF earlier.formula IS NOT NULL AND (earlier.kind, earlier.parsed_by) IS NOT DISTINCT FROM (i.kind, i.parsed_by)
     AND coalesce(i.expression, i.parsed_by) IS NOT NULL THEN
    i := sketch_internal.with_formula(r, i, earlier.formula);
    RETURN;
  ELSIF i.expression IS NULL THEN
    i := sketch_internal.with_formula(r, i, quote_ident(
      (sketch_internal.source_column(r.source, coalesce(earlier.reads[1], i.name))).attname));
  ELSE
    PERFORM sketch_internal.require_immutable(r, i.expression);
    i := sketch_internal.with_formula(r, i, i.expression, is_users => true);
  END IF;
  i := sketch_internal.with_formula(r, i, sketch_internal.input_sql(r, i));
END $$;
COMMENT ON FUNCTION sketch_internal.taken_input IS
  'an input with its formula and type, or an error; earlier is one of the same name and expression, if there is any';

CREATE OR REPLACE FUNCTION sketch_internal.create_inputs(
  r sketch_internal.rollup, time_column name, inputs sketch_internal.input[]
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  times text := sketch_internal.times_sql(r, quote_ident(time_column));
  select_list text;
  copied pg_attribute[];
  virtual name;
BEGIN
  PERFORM sketch_internal.create_input_view(r, 'times', times || ' AS counted', r.source::text);
  SELECT format('%s%s AS counted%s', times, ' AND (' || min(formula) FILTER (WHERE kind = 'predicate') || ')',
                string_agg(format(', %s AS %s', formula, stored_as), '' ORDER BY kind <> 'dimension', number)
                  FILTER (WHERE kind <> 'predicate'))
  INTO select_list FROM unnest(inputs);
  PERFORM sketch_internal.create_input_view(r, 'rows', select_list, r.source::text);

  -- The trigger copies the columns of view "columns", time first, into table "late".
  copied := ARRAY(SELECT a FROM sketch_internal.source_columns(r) a ORDER BY a.attname <> time_column, a.attnum);
  SELECT attname INTO virtual FROM unnest(copied) WHERE attgenerated = 'v' OR attnum < 0;
  IF FOUND THEN
    RAISE feature_not_supported USING
      MESSAGE = format('a rollup cannot read column "%s", which is not stored', virtual),
      HINT = 'Give its formula in expressions.';
  END IF;
  PERFORM sketch_internal.create_input_view(r, 'columns',
    (SELECT string_agg(quote_ident(attname), ', ') FROM unnest(copied)), r.source::text);
  EXECUTE format('CREATE TABLE %s (%s) USING heap', sketch_internal.store(r, 'late'),
    (SELECT string_agg(sketch_internal.column_sql(a), ', ') FROM unnest(copied) a));
  PERFORM sketch_internal.create_input_view(r, 'late_rows', select_list, sketch_internal.store(r, 'late'));
END $$;
COMMENT ON FUNCTION sketch_internal.create_inputs IS
  'makes the views through which a rollup reads its source, and the log of late rows';
