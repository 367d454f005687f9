-- Making and altering a rollup.

CREATE OR REPLACE FUNCTION sketch_internal.source_column(source regclass, given text)
  RETURNS pg_attribute STABLE LANGUAGE plpgsql AS $$
DECLARE
  names text[] := ARRAY(SELECT attname::text FROM pg_attribute
                        WHERE attrelid = source AND attnum > 0 AND NOT attisdropped ORDER BY attnum);
  matched text := names[sketch_internal.match_name(given, names)];
BEGIN
  IF matched IS NULL THEN
    RAISE undefined_column USING MESSAGE = format('table %s has no column "%s"', source, given),
      HINT = format('Its columns are %s. Name a derived column in expressions.', names);
  END IF;
  RETURN (SELECT a FROM pg_attribute a WHERE attrelid = source AND attname = matched);
END $$;
COMMENT ON FUNCTION sketch_internal.source_column IS 'a column of a table by the name that a user gave, or an error';

CREATE OR REPLACE FUNCTION sketch_internal.resolve_inputs(source regclass, given text[], expressions jsonb)
  RETURNS TABLE (number integer, name text, expression text) STABLE LANGUAGE plpgsql AS $$
DECLARE
  derived text[] := ARRAY(SELECT jsonb_object_keys(expressions));
BEGIN
  RETURN QUERY
  SELECT place::integer, coalesce(key, (sketch_internal.source_column(source, asked)).attname::text),
         expressions ->> key
  FROM unnest(given) WITH ORDINALITY list(asked, place),
       LATERAL (SELECT derived[sketch_internal.match_name(asked, derived)]) found(key);
END $$;
COMMENT ON FUNCTION sketch_internal.resolve_inputs IS
  'each name in a list as a derived column or else a column of the source';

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

CREATE OR REPLACE FUNCTION sketch_internal.add_levels(r sketch_internal.rollup, widths interval[])
  RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  finest sketch_internal.level;
  misfit text;
BEGIN
  INSERT INTO sketch_internal.level (rollup_id, number, name, width)
  SELECT r.id, row_number() OVER (ORDER BY name::interval, name DESC), name, name::interval
  FROM (SELECT DISTINCT sketch_internal.width_name(width)
        FROM unnest(widths) width WHERE width IS NOT NULL) named(name);
  IF NOT FOUND THEN
    RAISE invalid_parameter_value USING
      MESSAGE = 'a rollup needs at least one level',
      HINT = 'Give levels such as ''{1 hour,1 day}''.';
  END IF;
  finest := sketch_internal.level_of(r, 1);
  SELECT name INTO misfit FROM sketch_internal.level
  WHERE rollup_id = r.id AND NOT sketch_internal.divides(finest.width, width);
  IF FOUND THEN
    RAISE invalid_parameter_value USING
      MESSAGE = format('level "%s" cannot be built from level "%s"', misfit, finest.name),
      HINT = 'Add a finer level that divides both, as 1 day does weeks and months.';
  END IF;
END $$;
COMMENT ON FUNCTION sketch_internal.add_levels IS 'enters the levels of a new rollup';

CREATE OR REPLACE FUNCTION sketch_internal.set_retention(r sketch_internal.rollup, ages jsonb)
  RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  given record;
BEGIN
  IF jsonb_typeof(ages) <> 'object' THEN
    RAISE invalid_parameter_value USING MESSAGE = format('retention must be a JSON object, not %s', ages),
      HINT = 'Write it as {"1 minute": "2 days", "1 hour": "90 days"}.';
  END IF;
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
  'sets the retention of the levels that a JSON object names; null keeps one for ever';

CREATE OR REPLACE FUNCTION sketch_internal.check_names(r sketch_internal.rollup, expressions jsonb)
  RETURNS void STABLE LANGUAGE plpgsql AS $$
DECLARE
  culprit text;
BEGIN
  SELECT name INTO culprit FROM unnest('{true,false}'::boolean[]) wants_sketches,
    unnest(sketch_internal.shown_names(r, wants_sketches) || '{bucket,is_final}') name
  GROUP BY wants_sketches, name HAVING count(*) > 1 OR name::name::text <> name OR name = '';
  IF FOUND THEN
    RAISE duplicate_column USING
      MESSAGE = format('column name "%s" is taken, empty or too long in the views of rollup "%s"', culprit, r.name),
      HINT = 'Give the column another name in expressions: {"new_name": "old_name"}.';
  END IF;
  SELECT key INTO culprit FROM jsonb_each(expressions)
  WHERE jsonb_typeof(value) <> 'string' OR key NOT IN (SELECT name FROM sketch_internal.inputs(r));
  IF FOUND THEN
    RAISE invalid_parameter_value USING
      MESSAGE = format('expression "%s" is not used, or is not a string of SQL', culprit),
      HINT = 'List each derived column among the dimensions or the measured columns.';
  END IF;
END $$;
COMMENT ON FUNCTION sketch_internal.check_names IS 'refuses column names that clash, and expressions that nothing uses';

CREATE OR REPLACE FUNCTION sketch_internal.new_rollup_id(name text) RETURNS integer LANGUAGE plpgsql AS $$
DECLARE
  id integer;
BEGIN
  -- Views that a restore left without their rollup hold nothing, but tables may hold its history.
  IF NOT EXISTS (SELECT FROM sketch_internal.rollup known WHERE known.name = new_rollup_id.name)
     AND EXISTS (SELECT FROM sketch_internal.fronts_named(name || '_') WHERE rollup = name) THEN
    IF sketch_internal.remains(name) <> '{}' THEN
      RAISE duplicate_object USING MESSAGE = format('a restore has left parts of rollup "%s"', name),
        HINT = format('Restore the data of that dump too, or drop them with sketch.drop_rollup(%L).', name);
    END IF;
    PERFORM sketch_internal.remove_remains(name, cascade => false);
  END IF;
  LOOP
    id := nextval('sketch_internal.rollup_id_seq');
    EXIT WHEN NOT EXISTS (SELECT FROM sketch_internal.stored_parts(id));
  END LOOP;
  RETURN id;
END $$;
COMMENT ON FUNCTION sketch_internal.new_rollup_id IS 'an id for a rollup, clear of whatever a restore has left';

CREATE OR REPLACE FUNCTION sketch_internal.install_rollup(r sketch_internal.rollup, time_column name)
  RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  o record;
BEGIN
  PERFORM sketch_internal.create_inputs(r, time_column);
  PERFORM sketch_internal.require_keyable(r);
  PERFORM sketch_internal.create_tables(r);
  FOR o IN SELECT * FROM sketch_internal.stored_parts(r.id) LOOP
    PERFORM CASE o.kind WHEN 'TABLE' THEN sketch_internal.protect_table(o.identity::regclass)
        ELSE sketch_internal.revoke_all(o.identity::regclass) END;
    EXECUTE format('COMMENT ON %s %s IS %L', o.kind, o.identity, format('pg_sketch: part of rollup %s', r.name));
  END LOOP;
  PERFORM sketch_internal.regenerate(r);
  PERFORM sketch_internal.create_fronts(r);
  INSERT INTO sketch_internal.source_tree VALUES (r.id);
  PERFORM sketch_internal.follow_tree(r, is_new => true), sketch_internal.bar_hypertable(r);
  PERFORM sketch_internal.request_rebuild(r, sketch_internal.span('-infinity', 'infinity'));

  -- Types that cannot be grouped or hashed fail here, and not at the first refresh.
  PERFORM sketch_internal.execute_as(sketch_internal.owner_of(r.source), format(
    'SELECT 1%s FROM (SELECT) one LEFT JOIN %s ON false GROUP BY ()%s',
    sketch_internal.measures_sql(r, sketch_internal.all_measures(r), 'build'), sketch_internal.store(r, 'rows'),
    sketch_internal.columns_sql(', d%s', sketch_internal.all_dimensions(r))));
END $$;
COMMENT ON FUNCTION sketch_internal.install_rollup IS
  'makes the tables, views and triggers of a rollup that is in the catalog';

CREATE OR REPLACE FUNCTION sketch.create_rollup(
  name text, source regclass, time_column text, distinct_columns text[] DEFAULT '{}', dimensions text[] DEFAULT '{}',
  sum_columns text[] DEFAULT '{}', expressions jsonb DEFAULT '{}', predicate text DEFAULT NULL,
  levels interval[] DEFAULT NULL, lateness interval DEFAULT '15 minutes', time_zone text DEFAULT 'UTC',
  retention jsonb DEFAULT '{}', source_retention interval DEFAULT NULL, max_groups integer DEFAULT 10000,
  log2m integer DEFAULT 14, keyed boolean DEFAULT false, topk_columns text[] DEFAULT '{}',
  keyword_columns text[] DEFAULT '{}', text_search_config regconfig DEFAULT NULL, k integer DEFAULT 1000,
  min_columns text[] DEFAULT '{}', max_columns text[] DEFAULT '{}',
  time_unit text DEFAULT NULL, week_start text DEFAULT 'monday'
) RETURNS text LANGUAGE sketch_definer AS $$
DECLARE
  r sketch_internal.rollup;
  time_attribute pg_attribute;
  time_type regtype;
BEGIN
  IF num_nulls(nullif(name, ''), source, time_column, lateness, time_zone, max_groups, log2m) > 0 THEN
    RAISE null_value_not_allowed USING
      MESSAGE = 'name, source, time_column, lateness, time_zone, max_groups and log2m must not be null or empty',
      HINT = 'The first three are required. Leave the others out for their defaults.';
  ELSIF pg_has_role(sketch_internal.caller(), sketch_internal.owner_of(source), 'USAGE') IS NOT TRUE THEN
    RAISE insufficient_privilege USING
      MESSAGE = format('must be owner of table %s', source),
      HINT = 'Only its owner can make a rollup of a table.';
  ELSIF jsonb_typeof(expressions) <> 'object' THEN
    RAISE invalid_parameter_value USING MESSAGE = format('expressions must be a JSON object, not %s', expressions),
      HINT = 'Write it as {"amount": "quantity * price"}.';
  END IF;
  PERFORM sketch_internal.require_trackable(ARRAY[source]), @extschema@.hll_empty(log2m), @extschema@.topk_empty(k);
  name := sketch_internal.new_rollup_name(name, source);
  EXECUTE format('LOCK ONLY %s IN SHARE ROW EXCLUSIVE MODE', source);
  PERFORM sketch_internal.hold_source(source, 'SHARE ROW EXCLUSIVE');
  -- No horizon may move until the new rollup can follow it.
  PERFORM sketch_internal.lock_family(source);
  time_attribute := sketch_internal.source_column(source, time_column);
  time_type := sketch_internal.base_type(time_attribute.atttypid);
  time_unit := sketch_internal.checked_time_unit(time_attribute.attname, time_type, time_unit);
  time_zone := sketch_internal.calendar(sketch_internal.zone_name(time_zone), coalesce(week_start, 'monday'));

  INSERT INTO sketch_internal.rollup
    (id, name, source, time_type, time_unit, time_zone, predicate, lateness, source_retention, max_groups)
  VALUES (sketch_internal.new_rollup_id(name), name, source, time_type, time_unit, time_zone, predicate,
          sketch_internal.checked_age('lateness', lateness),
          sketch_internal.checked_age('source_retention', source_retention),
          sketch_internal.checked_max_groups(max_groups))
  ON CONFLICT DO NOTHING RETURNING * INTO r;
  IF NOT FOUND THEN
    RAISE duplicate_object USING
      MESSAGE = format('rollup "%s" already exists', name),
      HINT = 'Choose another name, or use sketch.drop_rollup.';
  END IF;
  PERFORM sketch_internal.add_levels(r,
      coalesce(levels, CASE time_type WHEN 'date'::regtype THEN '{1 day}' ELSE '{1 hour,1 day}' END::interval[]));
  PERFORM sketch_internal.set_retention(r, retention);
  INSERT INTO sketch_internal.dimension SELECT r.id, i.*
  FROM sketch_internal.resolve_inputs(source, dimensions, expressions) i;
  INSERT INTO sketch_internal.measure VALUES (r.id, 0, 'events', 'count');
  INSERT INTO sketch_internal.measure
  SELECT r.id, row_number() OVER (ORDER BY place, i.number), i.name, kind, i.expression, parameter, parsed_by
  FROM (VALUES (1, 'distinct', distinct_columns, log2m::text, NULL), (2, 'sum', sum_columns, NULL, NULL),
               (3, 'topk', topk_columns, k::text, NULL),
               (4, 'keywords', keyword_columns, k::text, text_search_config::text),
               (5, 'min', min_columns, NULL, NULL), (6, 'max', max_columns, NULL, NULL))
         kinds(place, kind, names, parameter, parsed_by),
       sketch_internal.resolve_inputs(source, names, expressions) i;
  PERFORM sketch_internal.set_key(r, '-infinity', NULL) WHERE keyed;
  PERFORM sketch_internal.check_names(r, expressions);
  PERFORM sketch_internal.install_rollup(r, time_attribute.attname);
  PERFORM sketch_internal.inherit_expiry(r);
  IF NOT sketch_internal.has_time_index(r) THEN
    RAISE NOTICE 'table % has no B-tree index on "%"', source, time_attribute.attname
      USING HINT = 'Without an index on the time column, each refresh and each ragged range reads the whole table.';
  END IF;
  RETURN name;
END $$;
COMMENT ON FUNCTION sketch.create_rollup IS
  'turns an event table into maintained sketch tables; reads are right at once, and fast after a refresh';

CREATE OR REPLACE FUNCTION sketch.alter_rollup(
  rollup text, lateness interval DEFAULT NULL, retention jsonb DEFAULT NULL, source_retention interval DEFAULT NULL,
  max_groups integer DEFAULT NULL, reset_source_retention boolean DEFAULT false
) RETURNS void LANGUAGE sketch_definer AS $$
#variable_conflict use_variable
DECLARE
  r sketch_internal.rollup := sketch_internal.lock_rollup(rollup);
BEGIN
  UPDATE sketch_internal.rollup SET
    lateness = coalesce(sketch_internal.checked_age('lateness', lateness), r.lateness),
    source_retention = coalesce(sketch_internal.checked_age('source_retention', source_retention),
                                CASE WHEN reset_source_retention IS NOT TRUE THEN r.source_retention END),
    max_groups = coalesce(sketch_internal.checked_max_groups(max_groups), r.max_groups)
  WHERE id = r.id;
  PERFORM sketch_internal.set_retention(r, retention);
  PERFORM sketch_internal.publish_definition(r.id);
  IF max_groups > r.max_groups THEN
    PERFORM sketch_internal.request_rebuild(r, range_agg(tstzrange(starts, ends))) FROM sketch_internal.bucket
    WHERE rollup_id = r.id AND overflows;
  END IF;
END $$;
COMMENT ON FUNCTION sketch.alter_rollup IS 'changes the settings that are given, from the next refresh on';
