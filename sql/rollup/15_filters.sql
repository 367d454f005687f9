-- A user's filter is checked once, as it comes in. From there on each of its choices is a value's text, or null.

CREATE OR REPLACE FUNCTION sketch_internal.dimension_type(r sketch_internal.rollup, name text) RETURNS oid
  STABLE LANGUAGE plpgsql AS $$
DECLARE
  stored_as pg_catalog.name := 'd' || sketch_internal.dimension_number(r, name);
BEGIN
  RETURN (SELECT atttypid FROM pg_attribute
          WHERE attrelid = sketch_internal.level_table(r, 1)::regclass AND attname = stored_as);
END $$;
COMMENT ON FUNCTION sketch_internal.dimension_type IS 'the type in which a dimension is stored, or an error';

CREATE OR REPLACE FUNCTION sketch_internal.choices(wanted jsonb) RETURNS jsonb STABLE LANGUAGE sql
  RETURN CASE jsonb_typeof(wanted) WHEN 'array' THEN wanted ELSE jsonb_build_array(wanted) END;
COMMENT ON FUNCTION sketch_internal.choices IS 'what a filter asks of one dimension, as a list';

CREATE OR REPLACE FUNCTION sketch_internal.checked_filter(r sketch_internal.rollup, filter jsonb) RETURNS jsonb
  STABLE STRICT LANGUAGE c AS 'MODULE_PATHNAME', 'pg_sketch_checked_filter';
COMMENT ON FUNCTION sketch_internal.checked_filter IS 'a user''s filter as queries take it, or an error';
