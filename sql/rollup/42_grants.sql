-- The values of a grant's filter are rows of the dimensions' own types. So no setting reads them another way, and they
-- follow a renamed label and pass through a dump just as the source's rows do.

CREATE OR REPLACE FUNCTION sketch_internal.create_grants_table(r sketch_internal.rollup) RETURNS void
  LANGUAGE plpgsql AS $$
DECLARE
  name text := sketch_internal.store(r, 'grants');
BEGIN
  IF to_regclass(name) IS NOT NULL THEN
    RETURN;
  END IF;
  EXECUTE format('CREATE TABLE %1$s (id uuid NOT NULL, name text%2$s) USING heap; CREATE INDEX ON %1$s (id);
                  COMMENT ON TABLE %1$s IS %3$L', name,
    (SELECT string_agg(', ' || sketch_internal.column_sql(a), '' ORDER BY attnum) FROM pg_attribute a
     WHERE attrelid = sketch_internal.level_table(r, 1)::regclass AND attname ~ '^d[0-9]+$'),
    'pg_sketch: part of rollup ' || r.name);
  PERFORM sketch_internal.protect_table(name::regclass);
END $$;
COMMENT ON FUNCTION sketch_internal.create_grants_table IS 'makes the table of the values that grants confine roles to';

CREATE OR REPLACE FUNCTION sketch_internal.store_filter(r sketch_internal.rollup, filter jsonb) RETURNS uuid
  LANGUAGE plpgsql AS $$
DECLARE
  id uuid := gen_random_uuid();
BEGIN
  -- The row without a name tells a filter with no choices from one whose rows a restore has left out.
  PERFORM sketch_internal.execute_as(sketch_internal.owner_of(r.source), format('INSERT INTO %s VALUES (%L)%s',
    sketch_internal.store(r, 'grants'), id, string_agg(format(
      '; INSERT INTO %s (id, name, d%s) SELECT %L, %L, choice::%s FROM jsonb_array_elements_text(%L) choice',
      sketch_internal.store(r, 'grants'), sketch_internal.dimension_number(r, key), id, key,
      format_type(sketch_internal.dimension_type(r, key), -1), sketch_internal.choices(value)), '')))
  FROM jsonb_each(filter);
  RETURN id;
END $$;
COMMENT ON FUNCTION sketch_internal.store_filter IS 'stores the values of a checked filter, and returns their id';

CREATE OR REPLACE FUNCTION sketch_internal.forget_reader(r sketch_internal.rollup, holder regrole) RETURNS void
  LANGUAGE plpgsql AS $$
DECLARE
  forgotten uuid;
BEGIN
  DELETE FROM sketch_internal.reader WHERE (rollup_id, role) = (r.id, holder) RETURNING values_id INTO forgotten;
  PERFORM sketch_internal.execute_as(sketch_internal.owner_of(r.source),
    format('DELETE FROM %s WHERE id = %L', sketch_internal.store(r, 'grants'), forgotten));
END $$;
COMMENT ON FUNCTION sketch_internal.forget_reader IS 'deletes the grant of a role, with the values of its filter';
