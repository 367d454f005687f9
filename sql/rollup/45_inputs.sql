-- Changing what a rollup takes from its source.

CREATE OR REPLACE FUNCTION sketch_internal.effects(
  r sketch_internal.rollup, was sketch_internal.input, becomes sketch_internal.input, changes_key boolean,
  remapped text[], rescaled text[]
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
    CASE WHEN was.formula IS NULL OR was.reads && remapped OR NOT was.reads <@ becomes.reads
           OR was.formula <> becomes.formula
              AND (was.expression, was.parsed_by) IS DISTINCT FROM (becomes.expression, becomes.parsed_by)
           OR was.expression IS NOT NULL AND EXISTS (
             SELECT FROM unnest(was.reads) name
             JOIN pg_attribute present ON (present.attrelid, present.attname) = (r.source, name::pg_catalog.name)
             JOIN pg_attribute logged ON logged.attrelid = sketch_internal.store(r, 'late')::regclass
               AND logged.attnum = array_position(sketch_internal.names_in(r, r.source), name)
             WHERE NOT sketch_internal.survives_type(r, was, logged.attnum, logged.atttypid, present.atttypid,
               name = ANY (rescaled)))
         THEN 'redefined' END], NULL);
END $$;
COMMENT ON FUNCTION sketch_internal.effects IS 'what it does to the history of an input that another takes its place';

CREATE OR REPLACE FUNCTION sketch_internal.changes(
  r sketch_internal.rollup, earlier sketch_internal.input[], wanted sketch_internal.input[], changes_key boolean,
  remapped text[] DEFAULT '{}', rescaled text[] DEFAULT '{}'
) RETURNS sketch_internal.change[] STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN ARRAY(
    SELECT (was, becomes,
            sketch_internal.effects(r, was, becomes, changes_key, remapped, rescaled))::sketch_internal.change
    FROM unnest(earlier) was FULL JOIN unnest(wanted) becomes USING (kind, name));
END $$;
COMMENT ON FUNCTION sketch_internal.changes IS 'pairs the inputs of two definitions by their kinds and names';

CREATE OR REPLACE FUNCTION sketch_internal.is_gone(c sketch_internal.change) RETURNS boolean
  STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN c.effects = '{dropped}' OR c.effects = '{replaced}' AND (c.was).type <> (c.becomes).type
                                    AND sketch_internal.is_stored_as_given((c.was).kind);
END $$;
COMMENT ON FUNCTION sketch_internal.is_gone IS 'whether the views lose a column, or get one of another type for it';

CREATE OR REPLACE FUNCTION sketch_internal.column_moves(changes sketch_internal.change[]) RETURNS jsonb
  STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN (SELECT coalesce(jsonb_object_agg(
            (was).stored_as, CASE WHEN NOT sketch_internal.is_gone(c) THEN (becomes).stored_as END), '{}')
          FROM unnest(changes) c WHERE (was).stored_as IS NOT NULL);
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

CREATE OR REPLACE FUNCTION sketch_internal.forget_purged_rejects(r sketch_internal.rollup) RETURNS void
  LANGUAGE plpgsql AS $$
BEGIN
  PERFORM sketch_internal.record_rejects(
    r, sketch_internal.rejected_times(r, sketch_internal.expired(r), are_dismissed => false));
END $$;
COMMENT ON FUNCTION sketch_internal.forget_purged_rejects IS 'removes the entries of expired rows that have since gone';

CREATE OR REPLACE FUNCTION sketch_internal.require_no_expired_rejects(r sketch_internal.rollup) RETURNS void
  STABLE LANGUAGE plpgsql AS $$
BEGIN
  -- Ahead of the horizon, a refresh finds them again.
  IF NOT isempty(sketch_internal.rejected_times(r, sketch_internal.expired(r), are_dismissed => false)) THEN
    RAISE object_not_in_prerequisite_state USING
      MESSAGE = format('after this change, rollup "%s" could not find the expired rows that it has left out', r.name),
      HINT = format('Fix those in sketch.rejects and refresh, or call sketch.dismiss_rejects(%L).', r.name);
  END IF;
END $$;
COMMENT ON FUNCTION sketch_internal.require_no_expired_rejects IS 'refuses a change that would alter their digests';

CREATE OR REPLACE FUNCTION sketch_internal.carry_rejects(r sketch_internal.rollup, logged text[]) RETURNS void
  LANGUAGE plpgsql AS $$
DECLARE
  times tstzmultirange := sketch_internal.rejected_times(r, sketch_internal.span('-infinity', 'infinity'));
  present text[] := sketch_internal.logged_names(r);
BEGIN
  IF isempty(times) OR logged = present THEN
    RETURN;
  ELSIF array_position(logged, NULL) IS NOT NULL OR logged[1] <> present[1] THEN
    PERFORM sketch_internal.require_no_expired_rejects(r);
    RETURN;
  END IF;
  WITH known AS (DELETE FROM sketch_internal.reject WHERE rollup_id = r.id RETURNING *)
  INSERT INTO sketch_internal.reject
  SELECT r.id, at, becomes, bool_and(is_dismissed), least(sum(copies), sum(rows))
  FROM known JOIN sketch_internal.query_as(sketch_internal.owner_of(r.source), format(
    'SELECT was, becomes, count(*) FROM (SELECT %s AS counted, sketch_store.digest(ROW(%s)) AS was, '
    'sketch_store.digest(ROW(%s)) AS becomes FROM %s) digests WHERE counted AND %s GROUP BY 1, 2',
    sketch_internal.times_sql(r, quote_ident(present[1])),
    sketch_internal.names_sql(logged), sketch_internal.logged_columns_sql(r),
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
  -- The digests are of the columns that it has read, where the source still has those.
  digested text[] := ARRAY(
    SELECT CASE WHEN own = ANY (sketch_internal.column_names(r.source)) THEN own ELSE heir END
    FROM unnest(sketch_internal.logged_names(r), logged) names(own, heir));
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
  -- The caller has emptied the logs, unless their columns stay the same. With no horizon, their rows mean nothing.
  FOREACH log IN ARRAY '{late,changed}'::text[] LOOP
    PERFORM sketch_internal.execute_as(owner, format('INSERT INTO %1$s%2$s TABLE %1$sformer_%2$s',
                                                     sketch_internal.store(r, ''), log))
    WHERE r.horizon > '-infinity'
      AND sketch_internal.rows_up_to(sketch_internal.store(r, 'former_' || log)::regclass, 1) > 0;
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
  PERFORM sketch_internal.carry_rejects(r, digested);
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
