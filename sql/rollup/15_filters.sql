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

CREATE OR REPLACE FUNCTION sketch_internal.checked_choices(r sketch_internal.rollup, name text, wanted jsonb)
  RETURNS jsonb STABLE LANGUAGE plpgsql AS $$
DECLARE
  type regtype := sketch_internal.dimension_type(r, name);
  read record;
  failure text := '22023';
  cause text;
BEGIN
  BEGIN
    -- Reading a value can run a domain's check, which is the owner's code. A list or an object is a value only if it
    -- reads back the same: as text, anything would pass.
    SELECT * INTO read FROM sketch_internal.query_as(sketch_internal.owner_of(r.source), format($sql$
      SELECT jsonb_agg(CASE WHEN num_nulls(value) = 0 THEN concat(value) END),
             min(choice::text) FILTER (WHERE jsonb_typeof(choice) IN ('array', 'object') AND to_jsonb(value) <> choice)
      FROM jsonb_array_elements(%L) choices(choice), jsonb_to_record(jsonb_build_object('value',
        CASE WHEN %L AND jsonb_typeof(choice) = 'number' THEN to_jsonb(trim_scale(choice::numeric)) ELSE choice END
      )) typed(value %s) $sql$,
      sketch_internal.choices(wanted), type = ANY ('{int2,int4,int8}'::regtype[]), format_type(type, -1)
    )) checked(spelled jsonb, misfit text);
    IF read.misfit IS NULL THEN
      -- Results show a JSON null as they show NULL.
      RETURN coalesce(read.spelled, '[]')
        || CASE WHEN type = 'jsonb'::regtype AND read.spelled @> '[null]' THEN '["null"]' ELSE '[]' END::jsonb;
    END IF;
    cause := format('%s is not a value of that type.', read.misfit);
  EXCEPTION WHEN lock_not_available THEN
    RAISE;
  WHEN OTHERS THEN
    failure := SQLSTATE;
    cause := SQLERRM;
  END;
  RAISE 'invalid filter for dimension "%" of rollup "%", which is of type %', name, r.name, type
    USING ERRCODE = failure, DETAIL = cause,
    HINT = CASE WHEN (SELECT typcategory FROM pg_type WHERE oid = type) = 'A'
                THEN 'Give a list of whole arrays, as in {"tags": [["a", "b"]]}.'
                ELSE 'Give a value or a list of values, as in {"tenant": 7, "region": ["eu", "us"]}. '
                     'A filter has no operators.' END;
END $$;
COMMENT ON FUNCTION sketch_internal.checked_choices IS 'the text of each value that a filter asks of a dimension';

CREATE OR REPLACE FUNCTION sketch_internal.checked_filter(r sketch_internal.rollup, filter jsonb) RETURNS jsonb
  STABLE LANGUAGE plpgsql AS $$
BEGIN
  IF filter IS NULL THEN
    RETURN NULL;
  ELSIF NOT sketch_internal.may_manage(r) THEN
    PERFORM sketch_internal.callers_grant(r);
  END IF;
  IF jsonb_typeof(filter) <> 'object' THEN
    RAISE invalid_parameter_value USING MESSAGE = format('filter must be a JSON object, not %s', filter),
      HINT = 'Write it as {"tenant": 7, "region": ["eu", "us"]}. For all rows, pass {} or leave it out.';
  END IF;
  RETURN (SELECT coalesce(jsonb_object_agg(key, sketch_internal.checked_choices(r, key, value)), '{}')
          FROM jsonb_each(filter));
END $$;
COMMENT ON FUNCTION sketch_internal.checked_filter IS 'a user''s filter as queries take it, or an error';
