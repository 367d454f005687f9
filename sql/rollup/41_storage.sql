-- A rollup's own tables and views in sketch_store. Views hold every reference to the source, so renames, dumps and
-- dependencies need no help.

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

CREATE OR REPLACE FUNCTION sketch_internal.inputs(r sketch_internal.rollup)
  RETURNS TABLE (stored_as text, name text, kind text, expression text) STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN QUERY SELECT 'd' || d.number, d.name, 'dimension', coalesce(d.expression || E'\n', quote_ident(d.name))
               FROM sketch_internal.dimension d WHERE d.rollup_id = r.id ORDER BY d.number;
  RETURN QUERY SELECT 'm' || m.number, m.name, m.kind, coalesce(m.expression || E'\n', quote_ident(m.name))
               FROM sketch_internal.measure m WHERE m.rollup_id = r.id AND m.number > 0 ORDER BY m.number;
END $$;
COMMENT ON FUNCTION sketch_internal.inputs IS
  'what a new rollup takes from each row; a line break ends any comment in a user''s SQL';

CREATE OR REPLACE FUNCTION sketch_internal.execute_users_sql(r sketch_internal.rollup, statement text)
  RETURNS void LANGUAGE plpgsql AS $$
BEGIN
  PERFORM sketch_internal.execute_as(sketch_internal.owner_of(r.source),
    format('SELECT set_config(''search_path'', %L, true); %s', sketch_internal.caller_search_path(), statement));
END $$;
COMMENT ON FUNCTION sketch_internal.execute_users_sql IS
  'runs a statement that holds a user''s SQL as the owner, with the caller''s search_path';

CREATE OR REPLACE FUNCTION sketch_internal.require_immutable(r sketch_internal.rollup)
  RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  probe text := sketch_internal.store(r, 'probe');
  expression text;
BEGIN
  EXECUTE format('CREATE TABLE %1$s (LIKE %2$s); ALTER TABLE %1$s OWNER TO %3$s',
                 probe, r.source, sketch_internal.owner_of(r.source)::regrole);
  FOR expression IN SELECT i.expression FROM sketch_internal.inputs(r) i WHERE i.expression LIKE E'%\n'
                    UNION ALL SELECT r.predicate || E'\n' WHERE r.predicate IS NOT NULL LOOP
    BEGIN
      PERFORM sketch_internal.execute_users_sql(r, format(
        'ALTER TABLE %s ADD %I integer GENERATED ALWAYS AS (pg_catalog.num_nulls((%s))) STORED',
        probe, gen_random_uuid(), expression));
    EXCEPTION WHEN invalid_object_definition OR feature_not_supported OR grouping_error OR windowing_error
        OR invalid_column_reference THEN
      RAISE invalid_object_definition USING
        MESSAGE = format('expression "%s" must depend on nothing but the columns of its row', rtrim(expression, E'\n')),
        HINT = 'As in an index, use immutable functions only, and no subquery or aggregate. '
               'For parts of a timestamptz, use AT TIME ZONE.';
    END;
  END LOOP;
  EXECUTE format('DROP TABLE %s', probe);
END $$;
COMMENT ON FUNCTION sketch_internal.require_immutable IS
  'refuses expressions whose value could change with no change to the row';

CREATE OR REPLACE FUNCTION sketch_internal.create_input_view(
  r sketch_internal.rollup, part text, select_list text, relation text
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  -- The owner parses the user's SQL, and cannot create in sketch_store.
  draft text := format('%s.rollup_%s_%s',
                       (SELECT relnamespace::regnamespace FROM pg_class WHERE oid = r.source), r.id, part);
BEGIN
  PERFORM sketch_internal.execute_users_sql(r,
      format('CREATE VIEW %s WITH (security_invoker) AS SELECT %s FROM %s', draft, select_list, relation));
  EXECUTE format('ALTER VIEW %s SET SCHEMA sketch_store', draft);
EXCEPTION WHEN invalid_table_definition THEN
  RAISE datatype_mismatch USING MESSAGE = format('an expression of rollup "%s" gives a row of no named type', r.name),
    HINT = 'Cast the row to a composite type, or use an array: ARRAY[user_id::text, sku].';
END $$;
COMMENT ON FUNCTION sketch_internal.create_input_view IS
  'makes a view in sketch_store that shows nothing its reader could not read directly';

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

CREATE OR REPLACE FUNCTION sketch_internal.input_sql(
  r sketch_internal.rollup, name text, kind text, expression text, a pg_attribute
) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
  type oid := sketch_internal.base_type(a.atttypid);
  input_function text := (sketch_internal.kind_named(kind)).input_function;
  taken text;
BEGIN
  IF input_function IS NOT NULL THEN
    EXECUTE format('SELECT sketch_internal.%I($1, $2, $3, $4, $5)', input_function)
    INTO taken USING r, name, expression, type, a.attcollation;
    RETURN taken;
  ELSIF kind <> 'dimension' THEN
    RAISE feature_not_supported USING MESSAGE = format('a measure of kind "%s" cannot take column "%s"', kind, name),
      HINT = 'That kind declares no input.';
  END IF;
  BEGIN
    EXECUTE format('SELECT NULL::%s ORDER BY 1', format_type(type, -1));
  EXCEPTION WHEN undefined_function THEN
    RAISE datatype_mismatch USING MESSAGE = format('cannot group by column "%s" of type %s', name, type::regtype),
      HINT = 'Cast it in expressions to a type that can be sorted.';
  END;
  RETURN format('(%s)::%s', expression, format_type(type, -1));
END $$;
COMMENT ON FUNCTION sketch_internal.input_sql IS 'an expression for a column as a rollup takes it, or an error';

CREATE OR REPLACE FUNCTION sketch_internal.create_inputs(r sketch_internal.rollup, time_column name)
  RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  times text := sketch_internal.times_sql(r, quote_ident(time_column));
  select_list text;
  copied pg_attribute[];
  virtual name;
BEGIN
  PERFORM sketch_internal.require_immutable(r);
  PERFORM sketch_internal.create_input_view(r, 'times', times || ' AS counted', r.source::text);
  PERFORM sketch_internal.create_input_view(r, 'probe',
    (SELECT string_agg(format('(%s) AS %s', expression, stored_as), ', ') FROM sketch_internal.inputs(r)),
    r.source::text);
  SELECT format('%s%s AS counted%s', times, ' AND (' || r.predicate || E'\n)', string_agg(
      format(', %s AS %s', sketch_internal.input_sql(r, i.name, i.kind, i.expression, a), i.stored_as),
      '' ORDER BY a.attnum))
  INTO select_list
  FROM sketch_internal.inputs(r) i
  JOIN pg_attribute a ON a.attrelid = sketch_internal.store(r, 'probe')::regclass AND a.attname = i.stored_as;
  EXECUTE format('DROP VIEW %s', sketch_internal.store(r, 'probe'));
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

CREATE OR REPLACE FUNCTION sketch_internal.create_grants_view(r sketch_internal.rollup) RETURNS void
  LANGUAGE plpgsql AS $$
BEGIN
  EXECUTE format('CREATE VIEW %1$s (%2$s) AS SELECT %3$s FROM %4$s WHERE false; COMMENT ON VIEW %1$s IS %5$L',
    sketch_internal.store(r, 'group'),
    (SELECT string_agg(quote_ident(name), ', ') FROM unnest(sketch_internal.shown_names(r, true)) name),
    sketch_internal.group_columns_sql(r), sketch_internal.level_table(r, 1), 'pg_sketch: part of rollup ' || r.name);
  PERFORM sketch_internal.revoke_all(sketch_internal.store(r, 'group')::regclass);
END $$;
COMMENT ON FUNCTION sketch_internal.create_grants_view IS 'makes the empty view on which readers hold their grants';

CREATE OR REPLACE FUNCTION sketch_internal.create_tables(r sketch_internal.rollup) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  level integer;
BEGIN
  EXECUTE format(
    'CREATE TABLE %s (starts timestamptz NOT NULL, ends timestamptz NOT NULL, is_change boolean NOT NULL) USING heap',
    sketch_internal.store(r, 'notes'));
  EXECUTE format('CREATE TABLE %1$s (horizon timestamptz NOT NULL) USING heap; INSERT INTO %1$s VALUES (''-infinity'')',
    sketch_internal.store(r, 'fence'));
  FOREACH level IN ARRAY sketch_internal.levels_dividing(r, NULL) LOOP
    -- At the default target, a dense sketch would push the text dimensions of its row out to TOAST.
    EXECUTE format('CREATE TABLE %1$s (%2$s, overflow integer, wide boolean NOT NULL) WITH (toast_tuple_target = 8160);
                    CREATE INDEX ON %1$s (bucket)',
      sketch_internal.level_table(r, level), sketch_internal.column_types_sql(r, true));
    -- A wide row is one whose tenant may be too long for a B-tree.
    IF sketch_internal.all_dimensions(r) <> '{}' THEN
      EXECUTE format('CREATE INDEX ON %1$s (d1, bucket) WHERE NOT wide; '
                     'CREATE INDEX ON %1$s (bucket) WHERE wide OR overflow IS NOT NULL',
                     sketch_internal.level_table(r, level));
    END IF;
  END LOOP;
  PERFORM sketch_internal.create_grants_view(r);
END $$;
COMMENT ON FUNCTION sketch_internal.create_tables IS 'makes the tables of a rollup''s levels, its notes and its fence';

CREATE OR REPLACE FUNCTION sketch_internal.hand_to_owner(r sketch_internal.rollup) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  heir regrole := sketch_internal.owner_of(r.source);
  o record;
BEGIN
  -- Another role's view must never be handed to a new owner, with whose rights it would then run.
  FOR o IN
    SELECT * FROM sketch_internal.objects(r) WHERE owner <> heir
      AND (owner = sketch_internal.owner_of(sketch_internal.store(r, 'notes')::regclass)
           OR sketch_internal.rollup_of_part(identity) = r.id)
  LOOP
    EXECUTE format('ALTER %s %s OWNER TO %s', o.kind, o.identity, heir);
  END LOOP;
END $$;
COMMENT ON FUNCTION sketch_internal.hand_to_owner IS 'gives every object of a rollup to the owner of its source';
