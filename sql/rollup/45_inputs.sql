-- Changing what a rollup takes from its source.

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

CREATE OR REPLACE FUNCTION sketch_internal.survives_type(
  r sketch_internal.rollup, i sketch_internal.input, was oid, becomes oid, changes_scale boolean
) RETURNS boolean STABLE LANGUAGE plpgsql AS $$
DECLARE
  types oid[] := ARRAY[sketch_internal.base_type(was), sketch_internal.base_type(becomes)];
  is_same_family boolean := types[1] = types[2] OR types <@ '{int2,int4,int8}'::regtype[]::oid[]
                            OR types <@ '{varchar,text}'::regtype[]::oid[];
BEGIN
  IF i.expression IS NULL THEN
    RETURN is_same_family OR NOT sketch_internal.is_stored_as_given(i.kind);
  END IF;
  -- An integer divides otherwise than a numeric, whose scale shows in its text.
  RETURN is_same_family AND (NOT changes_scale OR i.type = 'numeric'::regtype OR i.kind = 'predicate')
    -- Such a function, as hll_hash_any is, can tell the types apart.
    AND (was = becomes OR NOT EXISTS (
      SELECT FROM pg_depend JOIN pg_proc f ON (f.tableoid, f.oid) = (refclassid, refobjid)
      JOIN pg_proc namesake USING (proname, pronamespace) JOIN pg_type t ON t.oid = ANY (namesake.proargtypes)
      WHERE (classid, objid) = ('pg_rewrite'::regclass, (
              SELECT oid FROM pg_rewrite WHERE ev_class = sketch_internal.store(r, 'late_rows')::regclass))
        AND strpos(i.formula, quote_ident(proname) || '(') > 0
        AND (t.typtype = 'p' OR namesake.oid <> f.oid AND t.oid = ANY (types))));
END $$;
COMMENT ON FUNCTION sketch_internal.survives_type IS
  'whether an input is sure to have the same values once a column that it reads is widened';

CREATE OR REPLACE FUNCTION sketch_internal.effects(
  r sketch_internal.rollup, was sketch_internal.input, becomes sketch_internal.input, changes_key boolean
) RETURNS text[] STABLE LANGUAGE plpgsql AS $$
DECLARE
  k sketch_internal.measure_kind := sketch_internal.kind_named(was.kind);
  is_wider boolean := sketch_internal.widens(was.type, -1, becomes.type, -1);
  is_lowered boolean := k.lower_sql IS NOT NULL AND becomes.parameter::integer < was.parameter::integer;
BEGIN
  IF was.kind IS NULL OR becomes.kind IS NULL THEN
    RETURN ARRAY[CASE WHEN was.kind IS NULL THEN 'added' ELSE 'dropped' END];
  ELSIF was.parameter <> becomes.parameter AND NOT is_lowered OR changes_key AND k.is_keyed
     OR k.is_sketch AND NOT (is_wider OR sketch_internal.widens(becomes.type, -1, was.type, -1))
     OR sketch_internal.is_stored_as_given(was.kind) AND NOT (is_wider AND was.collated_by = becomes.collated_by
          AND (was.type = becomes.type OR becomes.type <> 'numeric'::regtype)) THEN
    RETURN '{replaced}';
  END IF;
  RETURN array_remove(ARRAY[
    CASE WHEN is_lowered THEN 'lowered' END,
    CASE WHEN was.type <> becomes.type AND sketch_internal.is_stored_as_given(was.kind) THEN 'widened' END,
    CASE WHEN was.formula IS NULL OR was.formula <> becomes.formula
                AND (was.expression, was.parsed_by) IS DISTINCT FROM (becomes.expression, becomes.parsed_by)
           OR was.expression IS NOT NULL AND EXISTS (
             SELECT FROM unnest(was.reads) name
             JOIN pg_attribute present ON (present.attrelid, present.attname) = (r.source, name::pg_catalog.name)
             JOIN pg_attribute logged ON logged.attrelid = sketch_internal.store(r, 'late')::regclass
               AND logged.attnum = array_position(sketch_internal.names_in(r, r.source), name)
             WHERE logged.atttypid <> present.atttypid
               AND NOT sketch_internal.survives_type(r, was, logged.atttypid, present.atttypid, false))
         THEN 'redefined' END], NULL);
END $$;
COMMENT ON FUNCTION sketch_internal.effects IS 'what it does to the history of an input that another takes its place';

CREATE OR REPLACE FUNCTION sketch_internal.changes(
  r sketch_internal.rollup, earlier sketch_internal.input[], wanted sketch_internal.input[], changes_key boolean
) RETURNS sketch_internal.change[] STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN ARRAY(SELECT (was, becomes, sketch_internal.effects(r, was, becomes, changes_key))::sketch_internal.change
               FROM unnest(earlier) was FULL JOIN unnest(wanted) becomes USING (kind, name));
END $$;
COMMENT ON FUNCTION sketch_internal.changes IS 'pairs the inputs of two definitions by their kinds and names';

CREATE OR REPLACE FUNCTION sketch_internal.column_moves(changes sketch_internal.change[]) RETURNS jsonb
  IMMUTABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN (SELECT coalesce(jsonb_object_agg((was).stored_as, (becomes).stored_as), '{}') FROM unnest(changes)
          WHERE (was).stored_as IS NOT NULL);
END $$;
COMMENT ON FUNCTION sketch_internal.column_moves IS 'the name that each stored column gets, or null';

CREATE OR REPLACE FUNCTION sketch_internal.column_holders(r sketch_internal.rollup, kind text) RETURNS SETOF text
  STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN QUERY SELECT sketch_internal.level_table(r, level) FROM unnest(sketch_internal.levels_dividing(r, NULL)) level
  WHERE kind <> 'predicate' UNION ALL SELECT sketch_internal.store(r, 'grants') WHERE kind = 'dimension';
END $$;
COMMENT ON FUNCTION sketch_internal.column_holders IS 'the tables that keep their rows, and have a column for an input';

CREATE OR REPLACE FUNCTION sketch_internal.widen_columns(r sketch_internal.rollup, changes sketch_internal.change[])
  RETURNS void LANGUAGE plpgsql AS $$
BEGIN
  -- As the owner, since a domain's check runs.
  PERFORM sketch_internal.execute_as(sketch_internal.owner_of(r.source), format('ALTER TABLE %s %s', holder, string_agg(
    format('ALTER %s TYPE %s%s', (was).stored_as, format_type((becomes).type, -1),
           ' COLLATE ' || nullif((becomes).collated_by, 0)::regcollation), ', ')))
  FROM unnest(changes), sketch_internal.column_holders(r, (was).kind) holder
  WHERE 'widened' = ANY (effects) GROUP BY holder;
END $$;
COMMENT ON FUNCTION sketch_internal.widen_columns IS 'gives stored columns the wider types of their inputs';

CREATE OR REPLACE FUNCTION sketch_internal.reshape_tables(r sketch_internal.rollup, changes sketch_internal.change[])
  RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  statement text;
BEGIN
  FOR statement IN
    SELECT format('ALTER TABLE %s %s', holder, action)
    FROM unnest(changes) c, sketch_internal.column_holders(r, coalesce((was).kind, (becomes).kind)) holder, LATERAL (
      SELECT 1, 'DROP ' || (was).stored_as WHERE effects && '{dropped,replaced}'
      UNION ALL SELECT step, 'RENAME ' || renaming FROM (VALUES
        (2, format('%1$s TO moving_%1$s', (was).stored_as)),
        (3, format('moving_%s TO %s', (was).stored_as, (becomes).stored_as))) steps(step, renaming)
      WHERE (was).stored_as <> (becomes).stored_as AND 'replaced' <> ALL (effects)
      UNION ALL SELECT 4, 'ADD ' || CASE WHEN sketch_internal.is_stored_as_given((becomes).kind)
        THEN sketch_internal.column_sql(a)
          ELSE attname || ' ' || (sketch_internal.kind_named((becomes).kind)).stored_type END
      FROM pg_attribute a WHERE effects && '{added,replaced}' AND attrelid = sketch_internal.store(r, 'rows')::regclass
        AND attname = (becomes).stored_as) actions(step, action)
    ORDER BY step, (becomes).number
  LOOP
    EXECUTE statement;
  END LOOP;
END $$;
COMMENT ON FUNCTION sketch_internal.reshape_tables IS 'drops, renames and adds stored columns; it touches no row';

CREATE OR REPLACE FUNCTION sketch_internal.unbind(r sketch_internal.rollup) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
  EXECUTE format('DROP VIEW %1$srows, %1$stimes, %1$scolumns', sketch_internal.store(r, ''));
END $$;
COMMENT ON FUNCTION sketch_internal.unbind IS
  'drops the views that hold on to the source; late_rows keeps the formulas';

CREATE OR REPLACE FUNCTION sketch_internal.is_unbound(r sketch_internal.rollup) RETURNS boolean
  STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN to_regclass(sketch_internal.store(r, 'late_rows')) IS NOT NULL AND NOT EXISTS (
    SELECT FROM unnest('{rows,times,columns}'::text[]) part
    WHERE to_regclass(sketch_internal.store(r, part)) IS NOT NULL);
END $$;
COMMENT ON FUNCTION sketch_internal.is_unbound IS 'whether those views are yet to be made again';

CREATE OR REPLACE FUNCTION sketch_internal.carry_rejects(r sketch_internal.rollup, logged text[]) RETURNS void
  LANGUAGE plpgsql AS $$
DECLARE
  times tstzmultirange := sketch_internal.rejected_times(r, sketch_internal.span('-infinity', 'infinity'));
  present text[] := sketch_internal.logged_names(r);
BEGIN
  IF isempty(times) OR logged = present THEN
    RETURN;
  ELSIF array_position(logged, NULL) IS NOT NULL OR logged[1] <> present[1] THEN
    -- Ahead of the horizon, a refresh finds them again.
    IF NOT isempty(sketch_internal.rejected_times(r, sketch_internal.expired(r), are_dismissed => false)) THEN
      RAISE object_not_in_prerequisite_state USING
        MESSAGE = format('after this change, rollup "%s" could not find the expired rows that it has left out', r.name),
        HINT = format('Fix those in sketch.rejects and refresh, or call sketch.dismiss_rejects(%L).', r.name);
    END IF;
    RETURN;
  END IF;
  WITH known AS (DELETE FROM sketch_internal.reject WHERE rollup_id = r.id RETURNING *)
  INSERT INTO sketch_internal.reject
  SELECT r.id, at, becomes, bool_and(is_dismissed), least(sum(copies), sum(rows))
  FROM known JOIN sketch_internal.query_as(sketch_internal.owner_of(r.source), format(
    'SELECT was, becomes, count(*) FROM (SELECT %s AS counted, sketch_store.digest(ROW(%s)) AS was, '
    'sketch_store.digest(ROW(%s)) AS becomes FROM %s) digests WHERE counted AND %s GROUP BY 1, 2',
    sketch_internal.times_sql(r, quote_ident(present[1])),
    (SELECT string_agg(quote_ident(name), ', ') FROM unnest(logged) name), sketch_internal.logged_columns_sql(r),
    r.source, sketch_internal.times_in_sql(r, times))) found(digest text, becomes text, rows bigint) USING (digest)
  GROUP BY at, becomes;
END $$;
COMMENT ON FUNCTION sketch_internal.carry_rejects IS
  'a left-out row is known by a digest of the columns that the rollup reads; this follows a change of those';

CREATE OR REPLACE FUNCTION sketch_internal.bind(
  r sketch_internal.rollup, time_column text, changes sketch_internal.change[], logged text[]
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  owner oid := sketch_internal.owner_of(r.source);
  inputs sketch_internal.input[] := ARRAY(SELECT becomes FROM unnest(changes) WHERE (becomes).kind IS NOT NULL);
  width interval := (sketch_internal.level_of(r, 1)).width;
  log text;
BEGIN
  -- Every note becomes one for all tenants, in the buckets that the triggers will now note.
  PERFORM sketch_internal.execute_as(owner, format($sql$
    WITH ranges AS (DELETE FROM ONLY %1$snotes RETURNING *)
    INSERT INTO %1$snotes SELECT DISTINCT %2$s, CASE WHEN ends = %3$s
      THEN ends ELSE sketch.bucket_end(ends, %4$L, %5$L) END,
                                 is_change
    FROM (TABLE ranges UNION SELECT starts, ends, is_change FROM %1$stenant_notes) notes $sql$,
    sketch_internal.store(r, ''), sketch_internal.bucket_sql(r, 'starts', width),
    sketch_internal.bucket_sql(r, 'ends', width), width, r.time_zone));
  EXECUTE format($sql$
    DROP TABLE %1$stenant_notes; DROP VIEW %1$slate_rows;
    ALTER TABLE %1$slate RENAME TO %2$sformer_late; ALTER TABLE %1$schanged RENAME TO %2$sformer_changed $sql$,
    sketch_internal.store(r, ''), split_part(sketch_internal.store(r, ''), '.', 2));
  PERFORM sketch_internal.enter_inputs(r, inputs), sketch_internal.create_inputs(r, time_column, inputs);
  PERFORM sketch_internal.add_change_log(r), sketch_internal.hand_to_owner(r);
  -- The caller has emptied the logs, unless their columns stay the same.
  FOREACH log IN ARRAY '{late,changed}'::text[] LOOP
    PERFORM sketch_internal.execute_as(owner, format('INSERT INTO %1$s%2$s TABLE %1$sformer_%2$s',
                                                     sketch_internal.store(r, ''), log))
    WHERE sketch_internal.rows_up_to(sketch_internal.store(r, 'former_' || log)::regclass, 1) > 0;
    EXECUTE format('DROP TABLE %s', sketch_internal.store(r, 'former_' || log));
  END LOOP;
  PERFORM sketch_internal.reshape_tables(r, changes);
  PERFORM sketch_internal.renew_totals_table(r) WHERE EXISTS (
    SELECT FROM unnest(changes) WHERE coalesce((was).kind, (becomes).kind) <> 'predicate'
      AND (effects NOT IN ('{}', '{redefined}') OR (was).stored_as <> (becomes).stored_as));

  WITH known AS (DELETE FROM sketch_internal.known_name WHERE rollup_id = r.id AND place > 0 RETURNING *)
  INSERT INTO sketch_internal.known_name
  SELECT r.id, listed.place, coalesce(names[:array_position(names, name)], ARRAY[name])
  FROM unnest(sketch_internal.logged_names(r)) WITH ORDINALITY listed(name, place)
  LEFT JOIN known ON known.place = array_position(logged, name);
  PERFORM sketch_internal.carry_rejects(r, logged);
  -- To replace a trigger makes every connection forget what it knew of the table.
  PERFORM sketch_internal.drop_triggers(r, ARRAY(
            SELECT tgrelid::regclass FROM sketch_internal.triggers(r, sketch_internal.members(r))
            WHERE tgname !~ '^pg_sketch_\d+_(rows|truncate)$'));
  PERFORM sketch_internal.create_triggers(r, sketch_internal.members(r));
  PERFORM sketch_internal.doubt_deleted_rows(r.id), sketch_internal.forget_notes();
END $$;
COMMENT ON FUNCTION sketch_internal.bind IS
  'with no writer about, gives an unbound rollup its new inputs; logged has the names of the columns that it read';

CREATE OR REPLACE FUNCTION sketch_internal.hold_parts(r sketch_internal.rollup, parts text) RETURNS void
  LANGUAGE plpgsql AS $$
DECLARE
  o record;
BEGIN
  -- In the order of a read: a front, the table of grants, and then the rest.
  FOR o IN
    SELECT * FROM sketch_internal.objects(r)
    WHERE kind <> 'FUNCTION' AND coalesce(substring(identity FROM '^sketch_store\.rollup_\d+_(.*)'), 'front') ~ parts
    ORDER BY identity ^@ 'sketch_store.', identity !~ '_grants$', identity
  LOOP
    -- LOCK would go on to the tables under a view.
    EXECUTE format(CASE o.kind WHEN 'VIEW' THEN 'ALTER VIEW %s OWNER TO %s' ELSE 'LOCK ONLY %s' END,
                   o.identity, o.owner::regrole);
  END LOOP;
END $$;
COMMENT ON FUNCTION sketch_internal.hold_parts IS 'locks those parts of a rollup, or "front", that match a pattern';

CREATE OR REPLACE FUNCTION sketch_internal.open_for_change(r sketch_internal.rollup) RETURNS text
  LANGUAGE plpgsql AS $$
DECLARE
  view text := sketch_internal.store(r, 'group');
  grants text := (SELECT sketch_internal.grants_sql(relacl, relowner, view) FROM pg_class WHERE oid = view::regclass);
BEGIN
  EXECUTE format('DROP VIEW %s; DROP FUNCTION %s', view, sketch_internal.definition_name(r.id));
  RETURN coalesce(grants, 'SELECT');
END $$;
COMMENT ON FUNCTION sketch_internal.open_for_change IS
  'drops the parts that stand on the table of the finest level, and returns the SQL that gives back their grants';

CREATE OR REPLACE FUNCTION sketch_internal.close_change(
  r sketch_internal.rollup, grants text, fronts sketch_internal.front[], moves jsonb
) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
  PERFORM sketch_internal.create_grants_view(r);
  EXECUTE grants;
  PERFORM sketch_internal.seal_parts(r), sketch_internal.regenerate(r, fronts, moves);
  PERFORM sketch_internal.require_buildable(r), sketch_internal.raise_barrier(r.id);
END $$;
COMMENT ON FUNCTION sketch_internal.close_change IS 'makes those parts again, and brings some fronts up to date';
