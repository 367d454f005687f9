
-- Every table in this schema is dumped, and restored in the order of its name, so no foreign key points at rollup. A
-- rollup that is dropped takes its rows from every table here that has a column rollup_id.

CREATE TABLE sketch_internal.rollup (
  id               serial PRIMARY KEY,
  name             text NOT NULL UNIQUE,
  source           regclass NOT NULL,
  time_type        regtype NOT NULL,
  time_zone        text NOT NULL,
  predicate        text,
  lateness         interval NOT NULL,
  source_retention interval,
  max_groups       integer NOT NULL,
  watermark        timestamptz NOT NULL DEFAULT '-infinity',
  horizon          timestamptz NOT NULL DEFAULT '-infinity',
  refreshed_at     timestamptz,
  refresh_duration interval
);
COMMENT ON TABLE sketch_internal.rollup IS
  'a row for each rollup; whoever changes a rollup''s buckets holds the lock on it';

CREATE TABLE sketch_internal.level (
  rollup_id integer,
  number    integer,
  name      text NOT NULL,
  width     interval NOT NULL,
  retention interval,
  kept      tstzmultirange NOT NULL DEFAULT '{[-infinity,infinity)}',
  PRIMARY KEY (rollup_id, number)
);
COMMENT ON TABLE sketch_internal.level IS
  'the levels of a rollup, finest first, and the times that retention has left in each';

CREATE TABLE sketch_internal.dimension (
  rollup_id  integer,
  number     integer,
  name       text NOT NULL,
  expression text,
  PRIMARY KEY (rollup_id, number)
);
COMMENT ON TABLE sketch_internal.dimension IS 'the dimensions of a rollup; number n is stored as column dn';

-- In the templates, %1$s is a column, %2$L the measure's parameter and %3$s the extension's schema.
CREATE TABLE sketch_internal.measure_kind (
  kind          text PRIMARY KEY,
  is_sketch     boolean NOT NULL,
  stored_type   text NOT NULL,
  build_sql     text NOT NULL,
  merge_sql     text NOT NULL,
  number_prefix text NOT NULL,
  number_type   text NOT NULL,
  number_sql    text NOT NULL,
  sketch_prefix text NOT NULL DEFAULT ''
);
COMMENT ON TABLE sketch_internal.measure_kind IS
  'how each kind of measure is stored, built from rows, merged and shown as a number';
INSERT INTO sketch_internal.measure_kind VALUES
  ('count', false, 'bigint', 'count(*)', 'sum(%1$s)::bigint', '', 'bigint', '%1$s'),
  -- Exact sums do not depend on the order of the rows.
  ('sum', false, 'numeric', 'sum(%1$s)::numeric', 'sum(%1$s)', '', 'numeric', '%1$s'),
  ('distinct', true, '@extschema@.hll', 'sketch_store.hll_add_agg(%1$s, %2$L::integer)',
   '%3$s.hll_merge_agg(%1$s)', 'distinct_', 'bigint', '%3$s.hll_estimate(%1$s)');

CREATE TABLE sketch_internal.measure (
  rollup_id  integer,
  number     integer,
  name       text NOT NULL,
  kind       text NOT NULL REFERENCES sketch_internal.measure_kind,
  expression text,
  parameter  text,
  parsed_by  text,
  PRIMARY KEY (rollup_id, number)
);
COMMENT ON TABLE sketch_internal.measure IS
  'the measures of a rollup; number n is stored as column mn, and m0 is the row count';

CREATE TABLE sketch_internal.bucket (
  rollup_id integer,
  level     integer,
  starts    timestamptz,
  ends      timestamptz NOT NULL,
  version   bigint NOT NULL,
  events    bigint NOT NULL,
  overflows boolean NOT NULL,
  built_at  timestamptz NOT NULL,
  PRIMARY KEY (rollup_id, level, starts)
);
CREATE INDEX bucket_overflows ON sketch_internal.bucket (rollup_id, level, starts) WHERE overflows;
COMMENT ON TABLE sketch_internal.bucket IS
  'each bucket that holds or once held events; its version rises whenever it is written';

CREATE TABLE sketch_internal.correction (
  rollup_id     integer,
  level         integer,
  starts        timestamptz,
  version       bigint,
  events_before bigint NOT NULL,
  events_after  bigint NOT NULL,
  mended_at     timestamptz NOT NULL,
  PRIMARY KEY (rollup_id, level, starts, version)
);
COMMENT ON TABLE sketch_internal.correction IS 'each change to a final bucket, at the finest level that keeps it';

CREATE TABLE sketch_internal.source_tree (
  rollup_id integer PRIMARY KEY,
  members   regclass[] NOT NULL DEFAULT '{}',
  departed  regclass[] NOT NULL DEFAULT '{}'
);
COMMENT ON TABLE sketch_internal.source_tree IS
  'a source with its descendants, and the tables that were detached from it';

CREATE FUNCTION sketch_internal.store(r sketch_internal.rollup, part text) RETURNS text IMMUTABLE LANGUAGE sql
  RETURN 'sketch_store.rollup_' || (r).id::text || '_' || part;
COMMENT ON FUNCTION sketch_internal.store IS 'the name of one of a rollup''s own tables or views';

CREATE FUNCTION sketch_internal.level_table(r sketch_internal.rollup, level integer) RETURNS text IMMUTABLE LANGUAGE sql
  RETURN sketch_internal.store(r, 'level_' || level::text);
COMMENT ON FUNCTION sketch_internal.level_table IS 'the name of the table that stores a level';

CREATE FUNCTION sketch_internal.level_of(r sketch_internal.rollup, level integer) RETURNS sketch_internal.level
  STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN (SELECT l FROM sketch_internal.level l WHERE l.rollup_id = r.id AND l.number = level_of.level);
END $$;
COMMENT ON FUNCTION sketch_internal.level_of IS 'a level by its number';

CREATE FUNCTION sketch_internal.levels_dividing(
  r sketch_internal.rollup, whole interval, finer_than integer DEFAULT NULL
) RETURNS integer[] STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN ARRAY(SELECT number FROM sketch_internal.level
               WHERE rollup_id = r.id AND (finer_than IS NULL OR number < finer_than)
                 AND (whole IS NULL OR sketch_internal.divides(width, whole)) ORDER BY number);
END $$;
COMMENT ON FUNCTION sketch_internal.levels_dividing IS
  'the levels from which buckets of a width can be made; all for NULL';

CREATE FUNCTION sketch_internal.all_dimensions(r sketch_internal.rollup) RETURNS integer[] STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN ARRAY(SELECT number FROM sketch_internal.dimension WHERE rollup_id = r.id ORDER BY number);
END $$;
COMMENT ON FUNCTION sketch_internal.all_dimensions IS 'the numbers of a rollup''s dimensions';

CREATE FUNCTION sketch_internal.all_measures(r sketch_internal.rollup) RETURNS integer[] STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN ARRAY(SELECT number FROM sketch_internal.measure WHERE rollup_id = r.id ORDER BY number = 0, number);
END $$;
COMMENT ON FUNCTION sketch_internal.all_measures IS
  'the numbers of a rollup''s measures, in the order of their columns';

CREATE FUNCTION sketch_internal.match_name(given text, names text[]) RETURNS integer IMMUTABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN coalesce(array_position(names, given),
                  (SELECT min(place) FROM unnest(names) WITH ORDINALITY known(name, place)
                   WHERE lower(name) = lower(given) HAVING count(*) = 1));
END $$;
COMMENT ON FUNCTION sketch_internal.match_name IS
  'the place of a name in a list: as spelled, or else in any letter case if only one fits';

CREATE FUNCTION sketch_internal.dimension_number(r sketch_internal.rollup, given text) RETURNS integer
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

CREATE FUNCTION sketch_internal.dimension_numbers(r sketch_internal.rollup, given text[]) RETURNS integer[]
  STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN ARRAY(SELECT DISTINCT sketch_internal.dimension_number(r, name) FROM unnest(given) name ORDER BY 1);
END $$;
COMMENT ON FUNCTION sketch_internal.dimension_numbers IS 'the numbers of some dimensions, in order, each once';

CREATE FUNCTION sketch_internal.measure_number(r sketch_internal.rollup, given text, of_kind text) RETURNS integer
  STABLE LANGUAGE plpgsql AS $$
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

CREATE FUNCTION sketch_internal.source_columns(r sketch_internal.rollup, part text DEFAULT 'rows')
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

CREATE FUNCTION sketch_internal.time_column(r sketch_internal.rollup) RETURNS pg_attribute STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN (SELECT a FROM sketch_internal.source_columns(r, 'times') a);
END $$;
COMMENT ON FUNCTION sketch_internal.time_column IS 'the time column of the source, under its present name';
