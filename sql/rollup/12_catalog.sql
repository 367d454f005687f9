-- Looking up the levels, dimensions and measures of a rollup.

CREATE OR REPLACE FUNCTION sketch_internal.store(r sketch_internal.rollup, part text)
  RETURNS text IMMUTABLE LANGUAGE sql
  RETURN 'sketch_store.rollup_' || (r).id::text || '_' || part;
COMMENT ON FUNCTION sketch_internal.store IS 'the name of one of a rollup''s own tables or views';

CREATE OR REPLACE FUNCTION sketch_internal.level_table(r sketch_internal.rollup, level integer)
  RETURNS text IMMUTABLE LANGUAGE sql
  RETURN sketch_internal.store(r, 'level_' || level::text);
COMMENT ON FUNCTION sketch_internal.level_table IS 'the name of the table that stores a level';

CREATE OR REPLACE FUNCTION sketch_internal.level_of(r sketch_internal.rollup, level integer)
  RETURNS sketch_internal.level STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN (SELECT l FROM sketch_internal.level l WHERE l.rollup_id = r.id AND l.number = level_of.level);
END $$;
COMMENT ON FUNCTION sketch_internal.level_of IS 'a level by its number';

CREATE OR REPLACE FUNCTION sketch_internal.levels_dividing(
  r sketch_internal.rollup, whole interval, finer_than integer DEFAULT NULL
) RETURNS integer[] STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN ARRAY(SELECT number FROM sketch_internal.level
               WHERE rollup_id = r.id AND (finer_than IS NULL OR number < finer_than)
                 AND (whole IS NULL OR sketch_internal.divides(width, whole)) ORDER BY number);
END $$;
COMMENT ON FUNCTION sketch_internal.levels_dividing IS
  'the levels from which buckets of a width can be made; all for NULL';

CREATE OR REPLACE FUNCTION sketch_internal.all_dimensions(r sketch_internal.rollup)
  RETURNS integer[] STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN ARRAY(SELECT number FROM sketch_internal.dimension WHERE rollup_id = r.id ORDER BY number);
END $$;
COMMENT ON FUNCTION sketch_internal.all_dimensions IS 'the numbers of a rollup''s dimensions';

CREATE OR REPLACE FUNCTION sketch_internal.all_measures(r sketch_internal.rollup)
  RETURNS integer[] STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN ARRAY(SELECT number FROM sketch_internal.measure WHERE rollup_id = r.id ORDER BY number = 0, number);
END $$;
COMMENT ON FUNCTION sketch_internal.all_measures IS
  'the numbers of a rollup''s measures, in the order of their columns';

CREATE OR REPLACE FUNCTION sketch_internal.match_name(given text, names text[])
  RETURNS integer IMMUTABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN coalesce(array_position(names, given),
                  (SELECT min(place) FROM unnest(names) WITH ORDINALITY known(name, place)
                   WHERE lower(name) = lower(given) HAVING count(DISTINCT name) = 1));
END $$;
COMMENT ON FUNCTION sketch_internal.match_name IS
  'the place of a name in a list: as spelled, or else in any letter case if only one fits';

CREATE OR REPLACE FUNCTION sketch_internal.dimension_number(r sketch_internal.rollup, given text) RETURNS integer
  STABLE LANGUAGE plpgsql AS $$
DECLARE
  names text[] := ARRAY(SELECT name FROM sketch_internal.dimension WHERE rollup_id = r.id ORDER BY number);
  place integer := sketch_internal.match_name(given, names);
BEGIN
  IF place IS NULL THEN
    RAISE undefined_column USING MESSAGE = format('rollup "%s" has no dimension "%s"', r.name, given),
      HINT = format('Its dimensions are %s.', names);
  END IF;
  RETURN place;
END $$;
COMMENT ON FUNCTION sketch_internal.dimension_number IS 'the number of a dimension, or an error';

CREATE OR REPLACE FUNCTION sketch_internal.dimension_numbers(r sketch_internal.rollup, given text[]) RETURNS integer[]
  STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN ARRAY(SELECT DISTINCT sketch_internal.dimension_number(r, name) FROM unnest(given) name ORDER BY 1);
END $$;
COMMENT ON FUNCTION sketch_internal.dimension_numbers IS 'the numbers of some dimensions, in order, each once';

CREATE OR REPLACE FUNCTION sketch_internal.measure_number(r sketch_internal.rollup, given text, of_kind text)
  RETURNS integer STABLE LANGUAGE plpgsql AS $$
DECLARE
  names text[];
  numbers integer[];
  place integer;
BEGIN
  SELECT array_agg(name), array_agg(number) INTO names, numbers
  FROM sketch_internal.measure WHERE rollup_id = r.id AND kind = of_kind;
  place := sketch_internal.match_name(given, names);
  IF place IS NULL THEN
    RAISE undefined_column USING MESSAGE = format('rollup "%s" has no %s column "%s"', r.name, of_kind, given),
      HINT = format('Its %s columns are %s.', of_kind, coalesce(names, '{}'));
  END IF;
  RETURN numbers[place];
END $$;
COMMENT ON FUNCTION sketch_internal.measure_number IS 'the number of a measure of some kind, or an error';

CREATE OR REPLACE FUNCTION sketch_internal.source_columns(r sketch_internal.rollup, part text DEFAULT 'rows')
  RETURNS SETOF pg_attribute STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN QUERY
  SELECT a.* FROM pg_attribute a WHERE a.attrelid = r.source AND a.attnum IN (
    SELECT d.refobjsubid FROM pg_rewrite w JOIN pg_depend d ON d.classid = 'pg_rewrite'::regclass AND d.objid = w.oid
    WHERE w.ev_class = sketch_internal.store(r, part)::regclass
      AND d.refclassid = 'pg_class'::regclass AND d.refobjid = r.source);
END $$;
COMMENT ON FUNCTION sketch_internal.source_columns IS
  'the columns of the source that a rollup reads, under their present names';

CREATE OR REPLACE FUNCTION sketch_internal.time_column(r sketch_internal.rollup)
  RETURNS pg_attribute STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN (SELECT a FROM sketch_internal.source_columns(r, 'times') a);
END $$;
COMMENT ON FUNCTION sketch_internal.time_column IS 'the time column of the source, under its present name';

CREATE OR REPLACE FUNCTION sketch_internal.kind_named(name text) RETURNS sketch_internal.measure_kind
  STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN (SELECT k FROM sketch_internal.measure_kind k WHERE kind = name);
END $$;
COMMENT ON FUNCTION sketch_internal.kind_named IS 'what a kind of measure declares';

CREATE OR REPLACE FUNCTION sketch_internal.measure_names(r sketch_internal.rollup) RETURNS TABLE (
  number integer, kind text, is_sketch boolean, name text, shown_as text, is_reported boolean,
  declared sketch_internal.measure_kind
) STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN QUERY SELECT m.number, m.kind, k.is_sketch, m.name, k.sketch_prefix || m.name,
                      k.is_sketch OR (m.number = 0 AND NOT bool_or(k.is_sketch) OVER ()), k
  FROM sketch_internal.measure m JOIN sketch_internal.measure_kind k USING (kind) WHERE m.rollup_id = r.id;
END $$;
COMMENT ON FUNCTION sketch_internal.measure_names IS
  'the measures of a rollup, named as in its views of sketches; a check reports on each sketch, or else on the rows';
