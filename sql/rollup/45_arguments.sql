-- Checking what a user gives as the definition of a rollup.

CREATE OR REPLACE FUNCTION sketch_internal.zone_name(given text) RETURNS text STABLE LANGUAGE plpgsql AS $$
DECLARE
  zone text := CASE WHEN upper(given) = 'UTC' THEN 'UTC' END;
BEGIN
  IF zone IS NULL THEN
    SELECT name INTO zone FROM pg_timezone_names
    WHERE lower(name) = lower(given) AND name NOT IN ('localtime', 'posixrules');
  END IF;
  IF zone IS NULL THEN
    RAISE invalid_parameter_value USING MESSAGE = format('time zone "%s" is not the name of a zone', given),
      HINT = 'Use a name from pg_timezone_names, such as Asia/Kolkata. Offsets and abbreviations are ambiguous.';
  END IF;
  RETURN zone;
END $$;
COMMENT ON FUNCTION sketch_internal.zone_name IS 'the proper spelling of a time zone, or an error';

CREATE OR REPLACE FUNCTION sketch_internal.checked_time_unit(column_name name, type regtype, given text)
  RETURNS text STABLE LANGUAGE plpgsql AS $$
DECLARE
  is_integer boolean := type = ANY ('{int2,int4,int8}'::regtype[]);
  spelled text := lower(btrim(given));
  unit text := CASE WHEN spelled ~ '^(s|secs?|seconds?)$' THEN 'seconds'
                    WHEN spelled ~ '^(m|milli)(s|secs?|seconds?)$' THEN 'milliseconds'
                    WHEN spelled ~ '^(u|micro)(s|secs?|seconds?)$' THEN 'microseconds' END;
BEGIN
  IF NOT is_integer AND type <> ALL ('{timestamptz,timestamp,date}'::regtype[]) THEN
    RAISE datatype_mismatch USING MESSAGE = format('time column "%s" is of type %s', column_name, type),
      HINT = 'Use a column of type timestamptz, timestamp or date, or an integer with time_unit.';
  ELSIF is_integer AND given IS NULL THEN
    RAISE datatype_mismatch USING
      MESSAGE = format('time column "%s" is of type %s, and so needs a time_unit', column_name, type),
      HINT = 'If it counts from 1970, pass time_unit => ''seconds'', ''milliseconds'' or ''microseconds''.';
  ELSIF NOT is_integer AND given IS NOT NULL THEN
    RAISE datatype_mismatch USING
      MESSAGE = format('time_unit is for integers, and time column "%s" is of type %s', column_name, type),
      HINT = 'Leave it out. The widths of buckets go in levels.';
  ELSIF is_integer AND unit IS NULL THEN
    RAISE invalid_parameter_value USING MESSAGE = format('time_unit "%s" is not recognized', given),
      HINT = 'Use seconds, milliseconds or microseconds.';
  END IF;
  RETURN unit;
END $$;
COMMENT ON FUNCTION sketch_internal.checked_time_unit IS
  'the proper spelling of the unit of a time column, NULL if its type needs none, or an error';

CREATE OR REPLACE FUNCTION sketch_internal.checked_age(setting text, age interval)
  RETURNS interval IMMUTABLE LANGUAGE plpgsql AS $$
BEGIN
  IF age NOT BETWEEN '0' AND '1000 years' THEN
    RAISE invalid_parameter_value USING MESSAGE = format('%s must be between 0 and 1000 years, not %s', setting, age),
      HINT = 'Give an age, such as ''30 days''.';
  -- PostgreSQL reads '30' as seconds, and a horizon that has moved too far cannot move back.
  ELSIF setting = 'source_retention' AND age > '0' AND age < '1 day'
        AND (age < '10 minutes' OR extract(second FROM age) <> 0) THEN
    RAISE invalid_parameter_value USING
      MESSAGE = format('source_retention of %s seconds looks like a number with no unit',
                       extract(epoch FROM age)::real),
      HINT = 'Give an age, such as ''30 days''. Under a day, it must be 0, or whole minutes from 10 up.';
  END IF;
  RETURN age;
END $$;
COMMENT ON FUNCTION sketch_internal.checked_age IS 'a lateness or retention, or an error';

CREATE OR REPLACE FUNCTION sketch_internal.checked_max_groups(max_groups integer)
  RETURNS integer IMMUTABLE LANGUAGE plpgsql AS $$
BEGIN
  IF max_groups < 1 THEN
    RAISE invalid_parameter_value USING MESSAGE = format('max_groups must be at least 1, not %s', max_groups),
      HINT = 'Set it well above the groups that one tenant has in a bucket of the coarsest level.';
  END IF;
  RETURN max_groups;
END $$;
COMMENT ON FUNCTION sketch_internal.checked_max_groups IS 'a limit on groups, or an error';

CREATE OR REPLACE FUNCTION sketch_internal.set_retention(r sketch_internal.rollup, ages jsonb)
  RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  given record;
BEGIN
  IF jsonb_typeof(ages) <> 'object' THEN
    RAISE invalid_parameter_value USING MESSAGE = format('retention must be a JSON object, not %s', ages),
      HINT = 'Write it as {"1 minute": "2 days", "1 hour": "90 days"}.';
  END IF;
  UPDATE sketch_internal.level SET retention = NULL WHERE rollup_id = r.id;
  FOR given IN SELECT key, value FROM jsonb_each_text(ages) LOOP
    IF given.value ~ '^[\s\d.+-]*$' THEN
      RAISE invalid_parameter_value USING
        MESSAGE = format('retention "%s" has no unit', given.value),
        HINT = 'Give an age, such as "30 days".';
    END IF;
    UPDATE sketch_internal.level SET retention = sketch_internal.checked_age('retention', given.value::interval)
    WHERE rollup_id = r.id AND name = sketch_internal.width_name(given.key::interval);
    IF NOT FOUND THEN
      RAISE invalid_parameter_value USING
        MESSAGE = format('rollup "%s" has no level "%s"', r.name, given.key),
        HINT = format('Its levels are %s.',
                      ARRAY(SELECT name FROM sketch_internal.level WHERE rollup_id = r.id ORDER BY number));
    END IF;
  END LOOP;
END $$;
COMMENT ON FUNCTION sketch_internal.set_retention IS
  'sets the retention of the levels that a JSON object names, and keeps the others for ever';

CREATE OR REPLACE FUNCTION sketch_internal.checked_levels(widths interval[]) RETURNS text[]
  STABLE LANGUAGE plpgsql AS $$
DECLARE
  names text[] := ARRAY(SELECT name FROM (SELECT DISTINCT sketch_internal.width_name(width) FROM unnest(widths) width
                                          WHERE width IS NOT NULL) named(name) ORDER BY name::interval, name DESC);
  misfit text := (SELECT name FROM unnest(names) name
                  WHERE NOT sketch_internal.divides(names[1]::interval, name::interval) LIMIT 1);
BEGIN
  IF names = '{}' THEN
    RAISE invalid_parameter_value USING
      MESSAGE = 'a rollup needs at least one level',
      HINT = 'Give levels such as ''{1 hour,1 day}''.';
  ELSIF misfit IS NOT NULL THEN
    RAISE invalid_parameter_value USING
      MESSAGE = format('level "%s" cannot be built from level "%s"', misfit, names[1]),
      HINT = 'Add a finer level that divides both, as 1 day does weeks and months.';
  END IF;
  RETURN names;
END $$;
COMMENT ON FUNCTION sketch_internal.checked_levels IS 'the names of some levels, finest first, or an error';

CREATE OR REPLACE FUNCTION sketch_internal.require_source_owner(source regclass) RETURNS void
  STABLE LANGUAGE plpgsql AS $$
BEGIN
  IF NOT sketch_internal.caller_owns(source) THEN
    RAISE insufficient_privilege USING
      MESSAGE = format('must be owner of table %s', source),
      HINT = 'Only its owner can make a rollup of a table.';
  END IF;
  PERFORM sketch_internal.require_trackable(ARRAY[source]);
END $$;
COMMENT ON FUNCTION sketch_internal.require_source_owner IS 'refuses a table of which the caller can have no rollup';

CREATE OR REPLACE FUNCTION sketch_internal.defined(
  r sketch_internal.rollup, d sketch_internal.definition, t pg_attribute
) RETURNS sketch_internal.rollup STABLE LANGUAGE plpgsql AS $$
BEGIN
  IF jsonb_typeof(d.expressions) <> 'object' THEN
    RAISE invalid_parameter_value USING MESSAGE = format('expressions must be a JSON object, not %s', d.expressions),
      HINT = 'Write it as {"amount": "quantity * price"}.';
  END IF;
  PERFORM @extschema@.hll_empty(d.log2m), @extschema@.topk_empty(d.k);
  r.name := d.name;
  r.source := d.source;
  r.time_type := sketch_internal.base_type(t.atttypid);
  r.time_unit := sketch_internal.checked_time_unit(t.attname, r.time_type, d.time_unit);
  r.time_zone := sketch_internal.calendar(
    CASE WHEN d.time_zone = sketch_internal.zone_of(r.time_zone) THEN d.time_zone
         ELSE sketch_internal.zone_name(d.time_zone) END, coalesce(d.week_start, 'monday'));
  r.predicate := CASE WHEN d.predicate ~ '\S' THEN d.predicate END;
  r.lateness := sketch_internal.checked_age('lateness', d.lateness);
  r.source_retention := sketch_internal.checked_age('source_retention', d.source_retention);
  r.max_groups := sketch_internal.checked_max_groups(d.max_groups);
  RETURN r;
END $$;
COMMENT ON FUNCTION sketch_internal.defined IS
  'the row of a rollup as a definition would have it, with t as its time column, or an error';

CREATE OR REPLACE FUNCTION sketch_internal.require_own_columns(
  r sketch_internal.rollup, inputs sketch_internal.input[], expressions jsonb
) RETURNS void STABLE LANGUAGE plpgsql AS $$
DECLARE
  culprit text;
BEGIN
  SELECT shown INTO culprit FROM unnest('{true,false}'::boolean[]) wants_sketches, LATERAL (
    SELECT concat(CASE WHEN wants_sketches THEN sketch_prefix ELSE number_prefix END, name)
    FROM unnest(inputs) LEFT JOIN sketch_internal.measure_kind USING (kind) WHERE kind <> 'predicate'
    UNION ALL SELECT unnest('{bucket,events,is_final}'::text[])) names(shown)
  GROUP BY wants_sketches, shown HAVING count(*) > 1 OR shown::name::text <> shown OR shown = '';
  IF FOUND THEN
    RAISE duplicate_column USING
      MESSAGE = format('column name "%s" is taken, empty or too long in the views of rollup "%s"', culprit, r.name),
      HINT = 'Give the column another name in expressions: {"new_name": "old_name"}.';
  END IF;
  SELECT key INTO culprit FROM jsonb_each(expressions)
  WHERE jsonb_typeof(value) <> 'string' OR key NOT IN (SELECT name FROM unnest(inputs) WHERE kind <> 'predicate');
  IF FOUND THEN
    RAISE invalid_parameter_value USING
      MESSAGE = format('expression "%s" is not used, or is not a string of SQL', culprit),
      HINT = 'List each derived column among the dimensions or the measured columns.';
  END IF;
END $$;
COMMENT ON FUNCTION sketch_internal.require_own_columns IS
  'refuses column names that clash, and expressions that nothing uses';

CREATE OR REPLACE FUNCTION sketch_internal.wanted_inputs(
  r sketch_internal.rollup, d sketch_internal.definition, earlier sketch_internal.input[], given_expressions jsonb
) RETURNS sketch_internal.input[] LANGUAGE plpgsql AS $$
DECLARE
  derived text[] := ARRAY(SELECT jsonb_object_keys(d.expressions));
  plain text[] := ARRAY(SELECT name FROM unnest(earlier) WHERE expression IS NULL AND formula IS NOT NULL);
  last_number integer := (SELECT coalesce(max(number), 0) FROM unnest(earlier) WHERE stored_as ^@ 'm');
  asked record;
  i sketch_internal.input;
  wanted sketch_internal.input[] := '{}';
BEGIN
  FOR asked IN
    SELECT * FROM (VALUES
      (0, 'dimension', d.dimensions, NULL, NULL), (1, 'distinct', d.distinct_columns, d.log2m::text, NULL),
      (2, 'sum', d.sum_columns, NULL, NULL), (3, 'topk', d.topk_columns, d.k::text, NULL),
      (4, 'keywords', d.keyword_columns, d.k::text, d.text_search_config), (5, 'min', d.min_columns, NULL, NULL),
      (6, 'max', d.max_columns, NULL, NULL)
    ) kinds(turn, kind, names, parameter, parsed_by), unnest(names) WITH ORDINALITY list(name, place)
    ORDER BY turn, place
  LOOP
    i.kind := asked.kind;
    i.parameter := asked.parameter;
    i.parsed_by := asked.parsed_by;
    i.name := derived[sketch_internal.match_name(asked.name, derived)];
    i.expression := d.expressions ->> i.name;
    i.name := coalesce(i.name, CASE WHEN asked.name <> ALL (sketch_internal.column_names(r.source))
                                    THEN plain[sketch_internal.match_name(asked.name, plain)] END,
                       (sketch_internal.source_column(r.source, asked.name)).attname);
    -- A dimension's number is its place, since the first is the tenant. A measure keeps its own.
    i.number := CASE i.kind WHEN 'dimension' THEN asked.place ELSE coalesce(
      (SELECT number FROM unnest(earlier) WHERE (kind, name) = (i.kind, i.name)), last_number + 1) END;
    last_number := greatest(last_number, CASE WHEN i.kind <> 'dimension' THEN i.number END);
    i.stored_as := CASE i.kind WHEN 'dimension' THEN 'd' ELSE 'm' END || i.number;
    wanted := wanted || i;
  END LOOP;
  IF r.predicate IS NOT NULL THEN
    wanted := wanted || ('predicate', 0, 'counted', 'predicate', r.predicate,
                         NULL, NULL, NULL, NULL, NULL, NULL)::sketch_internal.input;
  END IF;
  PERFORM sketch_internal.require_own_columns(r, wanted, given_expressions);
  RETURN ARRAY(SELECT sketch_internal.taken_input(r, w, (
    SELECT e FROM unnest(earlier) e WHERE (e.name, e.expression) IS NOT DISTINCT FROM (w.name, w.expression)
    ORDER BY e.kind <> w.kind LIMIT 1)) FROM unnest(wanted) w);
END $$;
COMMENT ON FUNCTION sketch_internal.wanted_inputs IS 'the inputs of a definition, given those of the one before';

CREATE OR REPLACE FUNCTION sketch_internal.enter_inputs(r sketch_internal.rollup, inputs sketch_internal.input[])
  RETURNS void LANGUAGE plpgsql AS $$
BEGIN
  DELETE FROM sketch_internal.dimension WHERE rollup_id = r.id;
  DELETE FROM sketch_internal.measure WHERE rollup_id = r.id;
  INSERT INTO sketch_internal.dimension SELECT r.id, number, name, expression FROM unnest(inputs)
  WHERE stored_as ^@ 'd';
  INSERT INTO sketch_internal.measure SELECT r.id, 0, 'events', 'count', NULL, NULL, NULL
  UNION ALL SELECT r.id, number, name, kind, expression, parameter, parsed_by FROM unnest(inputs)
  WHERE stored_as ^@ 'm';
END $$;
COMMENT ON FUNCTION sketch_internal.enter_inputs IS 'replaces the dimensions and measures of a rollup in the catalog';

CREATE OR REPLACE FUNCTION sketch_internal.require_buildable(r sketch_internal.rollup) RETURNS void
  LANGUAGE plpgsql AS $$
BEGIN
  PERFORM sketch_internal.require_keyable(r);
  PERFORM sketch_internal.execute_as(sketch_internal.owner_of(r.source), format(
    'SELECT 1%s FROM (SELECT) one LEFT JOIN %s ON false GROUP BY ()%s',
    sketch_internal.measures_sql(r, sketch_internal.all_measures(r), 'build'), sketch_internal.store(r, 'rows'),
    sketch_internal.columns_sql(', d%s', sketch_internal.all_dimensions(r))));
END $$;
COMMENT ON FUNCTION sketch_internal.require_buildable IS
  'has types that cannot be grouped or hashed fail now, and not at the next refresh';

CREATE OR REPLACE FUNCTION sketch_internal.definition_of(r sketch_internal.rollup, OUT d sketch_internal.definition)
  STABLE LANGUAGE plpgsql AS $$
BEGIN
  SELECT r.name, r.source, NULL, coalesce(array_agg(name) FILTER (WHERE kind = 'distinct'), '{}'),
    coalesce(array_agg(name) FILTER (WHERE kind = 'dimension'), '{}'),
    coalesce(array_agg(name) FILTER (WHERE kind = 'sum'), '{}'),
    coalesce(jsonb_object_agg(name, expression) FILTER (WHERE expression IS NOT NULL), '{}'), r.predicate,
    ARRAY(SELECT width FROM sketch_internal.level WHERE rollup_id = r.id ORDER BY number), r.lateness,
    sketch_internal.zone_of(r.time_zone),
    (SELECT jsonb_strip_nulls(jsonb_object_agg(l.name, retention)) FROM sketch_internal.level l WHERE rollup_id = r.id),
    r.source_retention, r.max_groups, coalesce(min(parameter) FILTER (WHERE kind = 'distinct'), '14'),
    EXISTS (SELECT FROM sketch_internal.hash_key WHERE rollup_id = r.id),
    coalesce(array_agg(name) FILTER (WHERE kind = 'topk'), '{}'),
    coalesce(array_agg(name) FILTER (WHERE kind = 'keywords'), '{}'), min(parsed_by),
    coalesce(min(parameter) FILTER (WHERE kind IN ('topk', 'keywords')), '1000'),
    coalesce(array_agg(name) FILTER (WHERE kind = 'min'), '{}'),
    coalesce(array_agg(name) FILTER (WHERE kind = 'max'), '{}'), r.time_unit, sketch_internal.week_start_of(r.time_zone)
  INTO d FROM (
    SELECT 'dimension', number, name, expression, NULL, NULL FROM sketch_internal.dimension WHERE rollup_id = r.id
    UNION ALL SELECT kind, number, name, expression, parameter, parsed_by FROM sketch_internal.measure
    WHERE rollup_id = r.id ORDER BY 2) columns(kind, number, name, expression, parameter, parsed_by);
END $$;
COMMENT ON FUNCTION sketch_internal.definition_of IS
  'the arguments that would make a rollup as it is, but for its time column; it reads only the catalog';
