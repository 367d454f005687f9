-- Which changes of a column's type leave the values that a rollup takes from it as they are.

CREATE OR REPLACE FUNCTION sketch_internal.widens(was oid, was_modifier integer, becomes oid, modifier integer)
  RETURNS boolean STABLE LANGUAGE plpgsql AS $$
DECLARE
  integers constant oid[] := '{int2,int4,int8}'::regtype[];
  digits constant integer[] := '{5,10,19}';
  texts constant oid[] := '{varchar,text}'::regtype[];
BEGIN
  IF (was, was_modifier) = (becomes, modifier) THEN
    RETURN true;
  END IF;
  -- What a domain's base type has in brackets applies to the domain.
  SELECT typbasetype, typtypmod INTO becomes, modifier FROM pg_type WHERE oid = becomes AND typtype = 'd'
  UNION ALL SELECT becomes, modifier LIMIT 1;
  SELECT typbasetype, typtypmod INTO was, was_modifier FROM pg_type WHERE oid = was AND typtype = 'd'
  UNION ALL SELECT was, was_modifier LIMIT 1;
  RETURN (CASE
    WHEN becomes = ANY (integers) THEN array_position(integers, was) <= array_position(integers, becomes)
    WHEN becomes = 'numeric'::regtype AND was = ANY (integers || becomes) THEN modifier < 0 OR (
      -- Its digits before the point, and after.
      SELECT coalesce(digits[array_position(integers, was)], a[1]::integer - a[2]::integer)
               <= b[1]::integer - b[2]::integer AND coalesce(a[2]::integer, 0) <= b[2]::integer
      FROM regexp_match(format_type(was, was_modifier), '(\d+),(-?\d+)') a,
           regexp_match(format_type(becomes, modifier), '(\d+),(-?\d+)') b)
    WHEN ARRAY[was, becomes] <@ texts OR was = becomes AND was = ANY (
      '{timestamp,timestamptz,time,timetz,varbit,varchar[]}'::regtype[])
      THEN modifier < 0 OR was_modifier BETWEEN 0 AND modifier
    ELSE (was, was_modifier) = (becomes, modifier) END) IS TRUE;
END $$;
COMMENT ON FUNCTION sketch_internal.widens IS
  'whether one type holds every value of another as it is, in the same class';

CREATE OR REPLACE FUNCTION sketch_internal.is_stored_as_given(kind text) RETURNS boolean STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN kind = 'dimension' OR (sketch_internal.kind_named(kind)).stored_type IS NOT DISTINCT FROM 'anyelement';
END $$;
COMMENT ON FUNCTION sketch_internal.is_stored_as_given IS 'whether the stored column of an input has the input''s type';

CREATE OR REPLACE FUNCTION sketch_internal.functions_over(view regclass, number integer, column_number integer)
  RETURNS bigint[] STABLE STRICT LANGUAGE c AS 'MODULE_PATHNAME', 'pg_sketch_functions_over';
COMMENT ON FUNCTION sketch_internal.functions_over IS
  'the functions through which a column of a table passes on its way to one of a view; 0 is a cast by way of text';

CREATE OR REPLACE FUNCTION sketch_internal.tells_apart(function oid, was oid, becomes oid, changes_scale boolean)
  RETURNS boolean STABLE LANGUAGE plpgsql AS $$
DECLARE
  f pg_proc := (SELECT p FROM pg_proc p WHERE oid = function);
  operator name := (SELECT min(oprname) FROM pg_operator WHERE oprcode = function);
  name text := coalesce(operator, f.proname);
  is_built_in boolean := f.pronamespace = 'pg_catalog'::regnamespace;
BEGIN
  IF is_built_in AND (name = ANY ('{+,-,*,/,%,=,<>,<,<=,>,>=,&,|,#,abs,mod,round,trunc,ceil,floor,sign}')
       OR function IN (SELECT castfunc FROM pg_cast WHERE casttarget <> 'bytea'::regtype)) THEN
    RETURN false;
  -- The scale of a numeric shows in its text, and the width of an integer or a varchar does not.
  ELSIF changes_scale OR was = becomes OR function = 0 OR is_built_in AND name = ANY ('{||,concat,concat_ws}') THEN
    RETURN changes_scale;
  END IF;
  -- It takes any type, as hll_hash_any does, or the new one has a function of its own, as for to_hex.
  RETURN EXISTS (SELECT FROM pg_type WHERE oid = ANY (f.proargtypes) AND typtype = 'p')
    OR NOT (is_built_in AND becomes = ANY ('{varchar,text}'::regtype[])) AND EXISTS (
      SELECT FROM pg_proc other WHERE oid <> function AND becomes = ANY (proargtypes)
        AND (proname = f.proname OR oid IN (SELECT oprcode FROM pg_operator WHERE oprname = operator)));
END $$;
COMMENT ON FUNCTION sketch_internal.tells_apart IS 'whether a call may have another result once a value is widened';

CREATE OR REPLACE FUNCTION sketch_internal.survives_type(
  r sketch_internal.rollup, i sketch_internal.input, place integer, was oid, becomes oid, changes_scale boolean
) RETURNS boolean STABLE LANGUAGE plpgsql AS $$
DECLARE
  view regclass := sketch_internal.store(r, 'late_rows');
  types oid[] := ARRAY[sketch_internal.base_type(was), sketch_internal.base_type(becomes)];
  is_same_family boolean := types[1] = types[2] OR types <@ '{int2,int4,int8}'::regtype[]::oid[]
                            OR types <@ '{varchar,text}'::regtype[]::oid[];
BEGIN
  IF i.expression IS NULL THEN
    RETURN is_same_family OR NOT sketch_internal.is_stored_as_given(i.kind);
  END IF;
  -- An integer divides otherwise than a numeric.
  RETURN is_same_family AND NOT EXISTS (
    SELECT FROM pg_attribute, unnest(sketch_internal.functions_over(view, attnum, place)) function
    WHERE (attrelid, attname) = (view, i.stored_as::name)
      AND sketch_internal.tells_apart(function, types[1], types[2], changes_scale));
END $$;
COMMENT ON FUNCTION sketch_internal.survives_type IS
  'whether an input is sure to have the same values once the logged column in some place is widened';

CREATE OR REPLACE FUNCTION sketch_internal.changes_scale(was pg_attribute, type oid, modifier integer) RETURNS boolean
  STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN (SELECT min(scale) FILTER (WHERE is_new) <> coalesce(min(scale) FILTER (WHERE NOT is_new), -1)
          FROM (VALUES (false, was.atttypid, was.atttypmod), (true, type, modifier)) given(is_new, id, stated)
          JOIN pg_type t ON t.oid = id, information_schema._pg_numeric_scale(
            sketch_internal.base_type(id), CASE typtype WHEN 'd' THEN typtypmod ELSE stated END) scale) IS TRUE;
END $$;
COMMENT ON FUNCTION sketch_internal.changes_scale IS 'whether a type gives the values of a column other decimal places';
