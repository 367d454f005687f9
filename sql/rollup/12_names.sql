-- The name of a rollup is read as SQL reads that of a table, since its views are named after it.

CREATE OR REPLACE FUNCTION sketch_internal.name_parts(given text) RETURNS text[] IMMUTABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN parse_ident(given);
EXCEPTION WHEN invalid_parameter_value THEN
  RETURN ARRAY[given];
END $$;
COMMENT ON FUNCTION sketch_internal.name_parts IS 'the parts of an SQL name; any other text is one part, as it stands';

CREATE OR REPLACE FUNCTION sketch_internal.schema_of(relation regclass) RETURNS text STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN (SELECT nspname FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace WHERE c.oid = relation);
END $$;
COMMENT ON FUNCTION sketch_internal.schema_of IS 'the name of the schema of a relation, unquoted';

CREATE OR REPLACE FUNCTION sketch_internal.rollup_named(given text) RETURNS text STABLE LANGUAGE plpgsql AS $$
DECLARE
  parts text[] := sketch_internal.name_parts(given);
  wanted text := parts[cardinality(parts)];
  names text[] := ARRAY(SELECT name FROM sketch_internal.rollup);
  in_schema text[] := ARRAY(
    SELECT name FROM sketch_internal.rollup
    WHERE lower(name) = lower(wanted)
      AND parts[:cardinality(parts) - 1] IN ('{}', ARRAY[sketch_internal.schema_of(source)]));
BEGIN
  -- The name as it is stored comes first, whatever dots, quotes or capitals it holds.
  RETURN coalesce(
    names[array_position(names, given)], in_schema[array_position(in_schema, wanted)],
    names[sketch_internal.match_name(given, names)],
    CASE WHEN given NOT LIKE '%"' THEN in_schema[sketch_internal.match_name(wanted, in_schema)] END);
END $$;
COMMENT ON FUNCTION sketch_internal.rollup_named IS 'the stored name of the rollup that a user means, or NULL';

CREATE OR REPLACE FUNCTION sketch_internal.new_rollup_name(given text, source regclass) RETURNS text
  STABLE LANGUAGE plpgsql AS $$
DECLARE
  parts text[] := sketch_internal.name_parts(given);
  home text := sketch_internal.schema_of(source);
BEGIN
  -- Such a name would go on meaning the rollup that has it.
  IF EXISTS (SELECT FROM sketch_internal.rollup WHERE name = given) THEN
    RETURN given;
  ELSIF parts = ARRAY[given] AND given LIKE '%.%' THEN
    RAISE invalid_name USING MESSAGE = format('rollup name "%s" has a dot, but is not a valid qualified name', given),
      HINT = 'Put double quotes around each part that needs them, or leave out the dot.';
  ELSIF parts[:cardinality(parts) - 1] NOT IN ('{}', ARRAY[home]) THEN
    RAISE invalid_name USING
      MESSAGE = format('rollup %s must be in schema %I, with its source %s', given, home, source),
      HINT = 'Leave out the schema. ALTER VIEW ... SET SCHEMA can move its views afterwards.';
  END IF;
  RETURN parts[cardinality(parts)];
END $$;
COMMENT ON FUNCTION sketch_internal.new_rollup_name IS 'the name to store for a new rollup, or an error';

CREATE OR REPLACE FUNCTION sketch_internal.names_sql(names text[]) RETURNS text STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN (SELECT string_agg(quote_ident(name), ', ') FROM unnest(names) name);
END $$;
COMMENT ON FUNCTION sketch_internal.names_sql IS 'a list of some names, each quoted';
