-- Making a rollup.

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

CREATE OR REPLACE FUNCTION sketch_internal.make_rollup(d sketch_internal.definition) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  r sketch_internal.rollup;
  time_column pg_attribute;
  inputs sketch_internal.input[];
BEGIN
  EXECUTE format('LOCK ONLY %s IN SHARE ROW EXCLUSIVE MODE', d.source);
  PERFORM sketch_internal.hold_source(d.source, 'SHARE ROW EXCLUSIVE');
  -- No horizon may move until the new rollup can follow it.
  PERFORM sketch_internal.lock_family(d.source);
  time_column := sketch_internal.source_column(d.source, d.time_column);
  r := sketch_internal.defined(r, d, time_column);
  INSERT INTO sketch_internal.rollup
    (id, name, source, time_type, time_unit, time_zone, predicate, lateness, source_retention, max_groups)
  VALUES (sketch_internal.new_rollup_id(r.name), r.name, r.source, r.time_type, r.time_unit, r.time_zone, r.predicate,
          r.lateness, r.source_retention, r.max_groups)
  ON CONFLICT DO NOTHING RETURNING * INTO r;
  IF NOT FOUND THEN
    RAISE duplicate_object USING
      MESSAGE = format('rollup "%s" already exists', d.name),
      HINT = 'Choose another name, pass or_replace => true, or use sketch.drop_rollup.';
  END IF;
  INSERT INTO sketch_internal.level (rollup_id, number, name, width) SELECT r.id, number, name, name::interval
  FROM unnest(sketch_internal.checked_levels(d.levels)) WITH ORDINALITY levels(name, number);
  PERFORM sketch_internal.set_retention(r, d.retention);
  inputs := sketch_internal.wanted_inputs(r, d, '{}', d.expressions);
  PERFORM sketch_internal.enter_inputs(r, inputs);
  PERFORM sketch_internal.set_key(r, '-infinity', NULL) WHERE d.keyed;
  PERFORM sketch_internal.create_inputs(r, time_column.attname, inputs);
  PERFORM sketch_internal.create_tables(r);
  PERFORM sketch_internal.seal_parts(r), sketch_internal.regenerate(r), sketch_internal.create_fronts(r);
  INSERT INTO sketch_internal.source_tree VALUES (r.id);
  PERFORM sketch_internal.follow_tree(r, is_new => true), sketch_internal.bar_hypertable(r);
  PERFORM sketch_internal.request_rebuild(r, sketch_internal.span('-infinity', 'infinity'));
  PERFORM sketch_internal.require_buildable(r), sketch_internal.inherit_expiry(r), sketch_internal.ask_for_index(r);
END $$;
COMMENT ON FUNCTION sketch_internal.make_rollup IS 'enters a new rollup, and makes its tables, views and triggers';

CREATE OR REPLACE FUNCTION sketch.create_rollup(
  name text, source regclass, time_column text, distinct_columns text[] DEFAULT '{}', dimensions text[] DEFAULT '{}',
  sum_columns text[] DEFAULT '{}', expressions jsonb DEFAULT '{}', predicate text DEFAULT NULL,
  levels interval[] DEFAULT NULL, lateness interval DEFAULT '15 minutes', time_zone text DEFAULT 'UTC',
  retention jsonb DEFAULT '{}', source_retention interval DEFAULT NULL, max_groups integer DEFAULT 10000,
  log2m integer DEFAULT 14, keyed boolean DEFAULT false, topk_columns text[] DEFAULT '{}',
  keyword_columns text[] DEFAULT '{}', text_search_config regconfig DEFAULT NULL, k integer DEFAULT 1000,
  min_columns text[] DEFAULT '{}', max_columns text[] DEFAULT '{}',
  time_unit text DEFAULT NULL, week_start text DEFAULT 'monday',
  or_replace boolean DEFAULT false, drop_history boolean DEFAULT false
) RETURNS text LANGUAGE sketch_definer AS $$
DECLARE
  d sketch_internal.definition := (
    name, source, time_column, distinct_columns, dimensions, sum_columns, expressions, predicate, levels, lateness,
    time_zone, retention, source_retention, max_groups, log2m, keyed IS TRUE, topk_columns, keyword_columns,
    text_search_config, k, min_columns, max_columns, time_unit, week_start);
BEGIN
  IF num_nulls(nullif(name, ''), source, time_column, lateness, time_zone, max_groups, log2m) > 0 THEN
    RAISE null_value_not_allowed USING
      MESSAGE = 'name, source, time_column, lateness, time_zone, max_groups and log2m must not be null or empty',
      HINT = 'The first three are required. Leave the others out for their defaults.';
  END IF;
  PERFORM sketch_internal.require_source_owner(source);
  d.name := sketch_internal.new_rollup_name(name, source);
  IF levels IS NULL THEN
    d.levels := CASE WHEN EXISTS (
      SELECT FROM pg_attribute WHERE attrelid = source AND attnum > 0 AND lower(attname) = lower(time_column)
        AND sketch_internal.base_type(atttypid) = 'date'::regtype) THEN '{1 day}' ELSE '{1 hour,1 day}' END;
  END IF;
  IF or_replace THEN
    -- Two migrations that run at once must not both find that there is none.
    PERFORM pg_advisory_xact_lock('sketch_internal.rollup'::regclass::integer, hashtext(d.name));
  END IF;
  IF or_replace AND EXISTS (SELECT FROM sketch_internal.rollup r WHERE r.name = d.name) THEN
    PERFORM sketch_internal.change_rollup(
      sketch_internal.hold_for_change(d.name, source), d, d.expressions, true, drop_history IS TRUE, false);
  ELSE
    PERFORM sketch_internal.make_rollup(d);
  END IF;
  RETURN d.name;
END $$;
COMMENT ON FUNCTION sketch.create_rollup IS
  'turns an event table into maintained sketch tables; reads are right at once, and fast after a refresh';
