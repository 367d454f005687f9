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
  -- What an update makes becomes a member of the extension, which pg_dump would leave out.
  IF EXISTS (SELECT FROM pg_depend WHERE (classid, objid, deptype) = ('pg_class'::regclass, name::regclass, 'e')) THEN
    EXECUTE format('ALTER EXTENSION pg_sketch DROP TABLE %s', name);
  END IF;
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

CREATE OR REPLACE FUNCTION sketch_internal.filter_read_in(
  r sketch_internal.rollup, filter jsonb, zone text, date_order text, abbreviations text
) RETURNS jsonb LANGUAGE plpgsql SET timezone = 'UTC' SET datestyle = 'ISO' SET timezone_abbreviations = 'Default' AS $$
BEGIN
  PERFORM set_config('timezone', zone, true), set_config('datestyle', date_order, true),
          set_config('timezone_abbreviations', abbreviations, true);
  SELECT jsonb_object_agg(key, sketch_internal.checked_choices(r, key, value)) INTO filter FROM jsonb_each(filter);
  PERFORM set_config('timezone', 'UTC', true);
  RETURN (SELECT jsonb_object_agg(key, sketch_internal.checked_choices(r, key, value)) FROM jsonb_each(filter));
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
