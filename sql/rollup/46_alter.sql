-- Altering a rollup. What takes long comes first, and writers are held up only for the last steps.

CREATE OR REPLACE FUNCTION sketch_internal.hold_for_change(given text, new_source regclass)
  RETURNS sketch_internal.rollup LANGUAGE plpgsql AS $$
DECLARE
  r sketch_internal.rollup := sketch_internal.owned_rollup(given, must_be_whole => false);
BEGIN
  PERFORM sketch_internal.require_read_committed(r), sketch_internal.lock_family(r.source);
  r := sketch_internal.owned_rollup(given, must_be_whole => false);
  IF new_source <> r.source THEN
    PERFORM sketch_internal.require_source_owner(new_source);
    IF sketch_internal.owner_of(new_source) <> sketch_internal.owner_of(r.source) THEN
      RAISE insufficient_privilege USING
        MESSAGE = format('cannot move rollup "%s" to table %s, which has another owner', r.name, new_source),
        HINT = format('Its history would pass to that role. Give both tables to one, as by ALTER TABLE %s OWNER TO %s.',
                      new_source, sketch_internal.owner_of(r.source)::regrole);
    END IF;
    PERFORM sketch_internal.hold_source(new_source), sketch_internal.lock_family(new_source);
  END IF;
  PERFORM sketch_internal.hold_source(r.source);
  RETURN r;
END $$;
COMMENT ON FUNCTION sketch_internal.hold_for_change IS
  'a rollup that the caller may manage, once its horizon and the names in its source can change no more';

CREATE OR REPLACE FUNCTION sketch_internal.require_kept_columns(
  r sketch_internal.rollup, changes sketch_internal.change[]
) RETURNS void STABLE LANGUAGE plpgsql AS $$
BEGIN
  PERFORM sketch_internal.refuse_loss(r, format('its %s "%s"', CASE (was).kind WHEN 'dimension' THEN 'dimension'
                                                               ELSE (was).kind || ' column' END, (was).name),
    CASE WHEN effects = '{dropped}' THEN 'Each list replaces the one before, so list all that are to stay.'
         ELSE 'What is stored does not fit its new type, collation, size or key. Give the new one another name.' END)
  FROM unnest(changes) WHERE effects && '{dropped,replaced}' AND (was).kind <> 'predicate'
    AND NOT sketch_internal.times_with_counts(r, sketch_internal.expired(r)) * sketch_internal.expired(r)
            <@ sketch_internal.missing_times(r, (was).kind, (was).name);
END $$;
COMMENT ON FUNCTION sketch_internal.require_kept_columns IS 'refuses changes after which a column has no history';

CREATE OR REPLACE FUNCTION sketch_internal.release_columns(
  r sketch_internal.rollup, changes sketch_internal.change[], fronts sketch_internal.front[], cascade boolean
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  names text[] := ARRAY(SELECT (becomes).name FROM unnest(changes) WHERE (becomes).kind = 'dimension');
  needing record;
BEGIN
  PERFORM sketch_internal.release_front(r, f.id, ARRAY[attnum], format('column "%s"', (was).name), cascade)
  FROM unnest(changes) c, unnest(fronts) f, pg_attribute
  WHERE sketch_internal.is_gone(c) AND attrelid = f.id AND attnum > 0
    AND CASE WHEN f.kind = 'VIEW' THEN sketch_internal.columns_read(f.id, attnum) = ARRAY[(was).stored_as] END;
  -- Under another formula, the same filter or size could let more through. So could a name that a new dimension takes.
  FOR needing IN
    SELECT DISTINCT ON (role) role, (was).name, role IN (SELECT role FROM sketch_internal.readers(r)) AS is_in_force
    FROM sketch_internal.reader g, unnest(changes)
    WHERE rollup_id = r.id AND CASE (was).kind
      WHEN 'dimension' THEN EXISTS (
        SELECT FROM jsonb_object_keys(filter) key WHERE sketch_internal.dimension_number(r, key) = (was).number
          AND (effects && '{replaced,redefined}'
               OR names[sketch_internal.match_name(key, names)] IS DISTINCT FROM (was).name))
      ELSE (was).number = ANY (sized_by) AND effects && '{dropped,replaced,redefined}' END
  LOOP
    IF needing.is_in_force AND NOT cascade THEN
      RAISE dependent_objects_still_exist USING
        MESSAGE = format('cannot drop or change column "%s" of rollup "%s", because the grant of role %s rests on it',
                         needing.name, r.name, needing.role),
        HINT = 'Pass cascade => true to revoke such grants, and then call sketch.grant_reader again.';
    END IF;
    PERFORM sketch_internal.forget_reader(r, needing.role);
    CONTINUE WHEN NOT needing.is_in_force;
    EXECUTE format('REVOKE ALL ON %s FROM %s', sketch_internal.store(r, 'group'), needing.role);
    RAISE NOTICE 'role % can no longer read rollup "%"', needing.role, r.name;
  END LOOP;
END $$;
COMMENT ON FUNCTION sketch_internal.release_columns IS
  'refuses, or drops, the views and grants that need what is to go';

CREATE OR REPLACE FUNCTION sketch_internal.forget_columns(r sketch_internal.rollup, changes sketch_internal.change[])
  RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  moves jsonb := sketch_internal.column_moves(changes);
  gone record;
BEGIN
  SELECT array_agg((was).name) FILTER (WHERE (was).stored_as ^@ 'd') AS dimensions,
         array_agg((was).number) FILTER (WHERE (was).stored_as ^@ 'm') AS measures
  INTO gone FROM unnest(changes) WHERE effects && '{dropped,replaced}';
  -- A mismatch stays on record, as one of the row count.
  DELETE FROM sketch_internal.group_check
  WHERE rollup_id = r.id AND verdict <> 'mismatch' AND (measure = ANY (gone.measures) OR dimensions ?| gone.dimensions);
  UPDATE sketch_internal.group_check SET dimensions = dimensions - coalesce(gone.dimensions, '{}'),
                                         measure = CASE WHEN measure = ANY (gone.measures) THEN 0 ELSE measure END
  WHERE rollup_id = r.id AND (measure = ANY (gone.measures) OR dimensions ?| gone.dimensions);
  DELETE FROM sketch_internal.drift WHERE rollup_id = r.id AND measure = ANY (gone.measures);
  DELETE FROM sketch_internal.damage
  WHERE rollup_id = r.id AND is_row_sound AND column_name IN (SELECT 'm' || unnest(gone.measures));
  UPDATE sketch_internal.damage SET key = (
    SELECT jsonb_object_agg(coalesce(moves ->> name, name), value) FROM jsonb_each(key) stored(name, value)
    WHERE moves -> name IS DISTINCT FROM 'null')
  WHERE rollup_id = r.id;
END $$;
COMMENT ON FUNCTION sketch_internal.forget_columns IS 'takes the columns that are to go out of the records of a rollup';

CREATE OR REPLACE FUNCTION sketch_internal.mark_coverage(
  r sketch_internal.rollup, kind text, name text, missing tstzmultirange, seam timestamptz
) RETURNS void LANGUAGE plpgsql AS $$
#variable_conflict use_variable
BEGIN
  INSERT INTO sketch_internal.coverage AS c VALUES (r.id, kind, name, missing, array_remove(ARRAY[seam], NULL))
  ON CONFLICT ON CONSTRAINT coverage_pkey DO UPDATE
  SET missing = c.missing + missing, seams = array_remove(c.seams, seam) || excluded.seams;
END $$;
COMMENT ON FUNCTION sketch_internal.mark_coverage IS 'adds to the times without a column, or to its seams';

CREATE OR REPLACE FUNCTION sketch_internal.changes_tenant(changes sketch_internal.change[]) RETURNS boolean
  IMMUTABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN EXISTS (SELECT FROM unnest(changes) WHERE 'd1' IN ((was).stored_as, (becomes).stored_as)
                   AND (effects = '{replaced}' OR (was).stored_as IS DISTINCT FROM (becomes).stored_as));
END $$;
COMMENT ON FUNCTION sketch_internal.changes_tenant IS 'whether another dimension, or none, becomes the first';

CREATE OR REPLACE FUNCTION sketch_internal.rewrites_buckets(changes sketch_internal.change[]) RETURNS boolean
  IMMUTABLE LANGUAGE plpgsql AS $$
BEGIN
  -- Rewriting the rows also rids them of what a dropped column held.
  RETURN sketch_internal.changes_tenant(changes) OR EXISTS (
    SELECT FROM unnest(changes) WHERE effects && '{dropped,replaced,lowered}' AND (was).kind <> 'predicate');
END $$;
COMMENT ON FUNCTION sketch_internal.rewrites_buckets IS 'whether a refresh must make every stored bucket again';

CREATE OR REPLACE FUNCTION sketch_internal.require_room_for_groups(
  r sketch_internal.rollup, changes sketch_internal.change[], max_groups integer
) RETURNS void STABLE LANGUAGE plpgsql AS $$
DECLARE
  kept record;
  most bigint;
BEGIN
  SELECT string_agg(', ' || (was).stored_as, '') AS keys,
         min(', ' || (was).stored_as) FILTER (WHERE (becomes).number = 1) AS tenant
  INTO kept FROM unnest(changes) WHERE (becomes).kind = 'dimension' AND NOT effects && '{added,replaced}';
  SELECT max(groups) INTO most FROM unnest(sketch_internal.levels_dividing(r, NULL)) level,
    sketch_internal.query_as(sketch_internal.owner_of(r.source), format(
      'SELECT count(*) FROM (SELECT DISTINCT bucket%s FROM %s WHERE bucket < %L) groups GROUP BY bucket%s '
      'ORDER BY 1 DESC LIMIT 1', kept.keys, sketch_internal.level_table(r, level), r.horizon, kept.tenant
    )) largest(groups bigint);
  PERFORM sketch_internal.refuse_loss(r, 'the groups of each bucket that has too many for one tenant',
                                      format('Pass a max_groups of at least %s.', most)) WHERE most > max_groups;
END $$;
COMMENT ON FUNCTION sketch_internal.require_room_for_groups IS
  'refuses a limit, or a first dimension, under which expired groups would be collapsed into totals';

CREATE OR REPLACE FUNCTION sketch_internal.follow_overflows(
  r sketch_internal.rollup, changes sketch_internal.change[], drop_history boolean
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  overflowing tstzmultirange := (
    SELECT range_agg(tstzrange(starts, ends)) FROM sketch_internal.bucket WHERE rollup_id = r.id AND overflows);
  -- The total of a tenant cannot be split among the values of another first dimension.
  is_lost boolean := sketch_internal.changes_tenant(changes);
  are_labels_left boolean := EXISTS (SELECT FROM unnest(changes) WHERE (becomes).stored_as = 'd2');
BEGIN
  IF overflowing IS NULL THEN
    RETURN;
  ELSIF is_lost AND overflowing && sketch_internal.expired(r) THEN
    PERFORM sketch_internal.refuse_loss(r, 'its groups in each bucket where a tenant has only its total',
                                        'Keep the first dimension first. See the view sketch.overflows.')
    WHERE NOT drop_history;
    PERFORM sketch_internal.mark_coverage(r, 'dimension', (was).name, overflowing * sketch_internal.span(
      '-infinity', upper(overflowing * sketch_internal.buckets_around(sketch_internal.expired(r), (
        SELECT max(width) FROM sketch_internal.level WHERE rollup_id = r.id), r.time_zone))), NULL)
    FROM unnest(changes) WHERE (becomes).kind = 'dimension' AND (was).number > 1;
  END IF;
  PERFORM sketch_internal.execute_as(sketch_internal.owner_of(r.source), format(
    'UPDATE %s SET overflow = %s WHERE overflow IS NOT NULL', holder, CASE WHEN is_lost OR NOT are_labels_left
      THEN 'NULL'
      ELSE format('coalesce(substr(%L::jsonb ->> (''d'' || overflow), 2)::integer, 2)',
                  sketch_internal.column_moves(changes)) END))
  FROM sketch_internal.column_holders(r, 'count') holder;
  UPDATE sketch_internal.bucket SET overflows = false
  WHERE rollup_id = r.id AND overflows AND (is_lost OR NOT are_labels_left);
  PERFORM sketch_internal.request_rebuild(r, overflowing);
END $$;
COMMENT ON FUNCTION sketch_internal.follow_overflows IS 'adapts the tenants that have only a total to new dimensions';

CREATE OR REPLACE FUNCTION sketch_internal.move_source(r sketch_internal.rollup, new_source regclass)
  RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  tables regclass[] := sketch_internal.descendants(ARRAY[new_source]);
BEGIN
  PERFORM sketch_internal.require_trackable(tables), sketch_internal.leave_source(r);
  -- The rows of the old tables must not be counted again if they are attached, and an erasure must search them.
  UPDATE sketch_internal.member SET has_left = true WHERE rollup_id = r.id;
  INSERT INTO sketch_internal.member SELECT r.id, unnest(tables), false
  ON CONFLICT ON CONSTRAINT member_pkey DO UPDATE SET has_left = false;
  UPDATE sketch_internal.known_name SET names = ARRAY[sketch_internal.qualified_name(new_source)]
  WHERE (rollup_id, place) = (r.id, 0);
  r.source := new_source;
  PERFORM sketch_internal.bar_hypertable(r), sketch_internal.doubt_deleted_rows(r.id, forgets_inserted => true);
END $$;
COMMENT ON FUNCTION sketch_internal.move_source IS 'takes a rollup off its tables, and enters those of another';

CREATE OR REPLACE FUNCTION sketch_internal.rename_fronts(r sketch_internal.rollup, new_name text) RETURNS void
  LANGUAGE plpgsql AS $$
DECLARE
  renamed sketch_internal.rollup := r;
  f record;
BEGIN
  renamed.name := new_name;
  FOR f IN SELECT *, (parse_ident(identity, false))[2] AS name FROM sketch_internal.fronts(r) LOOP
    EXECUTE format('COMMENT ON %s %s IS %L', f.kind, f.identity, replace(
      obj_description(f.id, CASE f.kind WHEN 'VIEW' THEN 'pg_class' ELSE 'pg_proc' END),
      format('rollup %s ', r.name), format('rollup %s ', new_name)));
    CONTINUE WHEN NOT f.name ^@ (r.name || '_');
    EXECUTE format('ALTER %s %s RENAME TO %I', f.kind, f.identity,
                   (parse_ident(sketch_internal.public_name(renamed, substr(f.name, length(r.name) + 2))))[2]);
  END LOOP;
  INSERT INTO sketch_internal.known_name AS k VALUES (r.id, -1, ARRAY[r.name])
  ON CONFLICT ON CONSTRAINT known_name_pkey DO UPDATE SET names = k.names || r.name;
END $$;
COMMENT ON FUNCTION sketch_internal.rename_fronts IS 'renames those views and functions that are named after a rollup';

CREATE OR REPLACE FUNCTION sketch_internal.change_inputs(
  r sketch_internal.rollup, later sketch_internal.rollup, time_column text, changes sketch_internal.change[],
  logged text[], changes_time boolean, keyed boolean, drop_history boolean
) RETURNS sketch_internal.rollup LANGUAGE plpgsql AS $$
DECLARE
  always constant tstzmultirange := sketch_internal.span('-infinity', 'infinity');
  is_recounted boolean := changes_time OR later.source <> r.source OR logged <> sketch_internal.logged_names(r)
    OR EXISTS (SELECT FROM unnest(changes) WHERE effects && '{added,replaced,redefined}'
                                              OR (was).kind = 'predicate' AND effects <> '{}');
  are_dimensions_changed boolean := EXISTS (
    SELECT FROM unnest(changes) WHERE 'dimension' IN ((was).kind, (becomes).kind)
      AND (effects = '{replaced}' OR (was).number IS DISTINCT FROM (becomes).number));
  index regclass;
  withdrawn text;
BEGIN
  PERFORM sketch_internal.forget_columns(r, changes), sketch_internal.widen_columns(r, changes);
  PERFORM sketch_internal.hold_source(r.source, CASE later.source WHEN r.source THEN 'SHARE ROW EXCLUSIVE'
                                                ELSE 'ACCESS EXCLUSIVE' END),
          sketch_internal.hold_source(later.source, 'SHARE ROW EXCLUSIVE');
  -- Since a column has lost its name, the application has written to another than the one that is logged.
  IF later.source = r.source AND logged <> sketch_internal.logged_names(r) AND r.horizon > '-infinity' THEN
    withdrawn := sketch_internal.withdraw_late_rows(r, logged);
  END IF;
  PERFORM sketch_internal.add_late_rows(r) WHERE r.horizon > '-infinity';
  PERFORM sketch_internal.follow_overflows(r, changes, drop_history) WHERE are_dimensions_changed;
  PERFORM sketch_internal.require_kept_columns(r, changes) WHERE NOT drop_history;
  DELETE FROM sketch_internal.coverage c USING unnest(changes)
  WHERE (c.rollup_id, c.kind, c.name) = (r.id, (was).kind, (was).name) AND effects && '{dropped,replaced}';
  IF sketch_internal.holds_history(r) THEN
    PERFORM sketch_internal.mark_coverage(r, (becomes).kind, (becomes).name,
      CASE WHEN effects && '{added,replaced}' THEN sketch_internal.expired(r) ELSE '{}' END,
      CASE WHEN 'redefined' = ANY (effects) THEN r.horizon END)
    FROM unnest(changes) WHERE effects && '{added,replaced,redefined}' AND (becomes).kind <> 'predicate';
    PERFORM sketch_internal.mark_coverage(r, 'count', 'events', '{}', r.horizon) WHERE changes_time
      OR EXISTS (SELECT FROM unnest(changes) WHERE 'predicate' IN ((was).kind, (becomes).kind) AND effects <> '{}');
  END IF;
  IF sketch_internal.changes_tenant(changes) THEN
    -- A refresh makes it again.
    FOR index IN SELECT indexrelid FROM pg_index, sketch_internal.column_holders(r, 'count') holder
                 WHERE indrelid = holder::regclass AND indnatts = 2 AND indpred IS NOT NULL LOOP
      EXECUTE format('DROP INDEX %s', index);
    END LOOP;
  END IF;
  PERFORM sketch_internal.owe_buckets(r, number, kept) FROM sketch_internal.level
  WHERE rollup_id = r.id AND sketch_internal.rewrites_buckets(changes);

  PERFORM sketch_internal.unbind(r);
  PERFORM sketch_internal.move_source(r, later.source) WHERE later.source <> r.source;
  UPDATE sketch_internal.rollup
  SET (source, time_type, time_unit, predicate) = (later.source, later.time_type, later.time_unit, later.predicate)
  WHERE id = r.id RETURNING * INTO r;
  PERFORM sketch_internal.bind(r, time_column, changes, logged);
  PERFORM sketch_internal.execute_as(sketch_internal.owner_of(r.source), format(
    'INSERT INTO %s SELECT %s FROM %s WHERE %s; DELETE FROM %s WHERE at >= %L', sketch_internal.store(r, 'late'),
    sketch_internal.logged_columns_sql(r), r.source, withdrawn, sketch_internal.store(r, 'late_rows'), r.horizon))
  WHERE withdrawn IS NOT NULL;
  DELETE FROM sketch_internal.hash_key WHERE rollup_id = r.id AND NOT keyed;
  PERFORM sketch_internal.set_key(r, '-infinity', NULL)
  WHERE keyed AND NOT EXISTS (SELECT FROM sketch_internal.hash_key WHERE rollup_id = r.id);
  -- A row that was left out may count now.
  PERFORM sketch_internal.request_rebuild(r, CASE WHEN is_recounted THEN always
    ELSE sketch_internal.rejected_times(r, always - sketch_internal.expired(r)) END);
  RETURN r;
END $$;
COMMENT ON FUNCTION sketch_internal.change_inputs IS 'holds up the writers of a rollup, and gives it its new inputs';

CREATE OR REPLACE FUNCTION sketch_internal.change_rollup(
  r sketch_internal.rollup, d sketch_internal.definition, given_expressions jsonb, follows_names boolean,
  drop_history boolean, cascade boolean
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  logged_so_far text[] := sketch_internal.logged_names(r);
  logged text[] := CASE WHEN follows_names THEN sketch_internal.names_in(r, d.source) ELSE logged_so_far END;
  time_names text[] := (SELECT names FROM sketch_internal.known_name WHERE (rollup_id, place) = (r.id, 1));
  time_column pg_attribute := sketch_internal.source_column(d.source, CASE
    WHEN d.time_column IS NULL OR d.time_column = ANY (time_names)
         AND d.time_column <> ALL (sketch_internal.column_names(d.source))
    THEN coalesce(logged[1], time_names[cardinality(time_names)]) ELSE d.time_column END);
  levels text[] := sketch_internal.checked_levels(d.levels);
  earlier text[] := ARRAY(SELECT name FROM sketch_internal.level WHERE rollup_id = r.id ORDER BY number);
  later sketch_internal.rollup := sketch_internal.defined(r, d, time_column);
  inputs sketch_internal.input[] := ARRAY(SELECT sketch_internal.inputs(r, d.source, logged));
  changes_key boolean := d.keyed <> (sketch_internal.definition_of(r)).keyed;
  remapped text[] := CASE d.source WHEN r.source THEN sketch_internal.remapped_columns(r, logged) ELSE '{}' END;
  rescaled text[] := ARRAY(
    SELECT heir FROM unnest(logged_so_far, logged) names(own, heir)
    JOIN pg_attribute was ON (was.attrelid, was.attname) = (r.source, own::name)
    JOIN pg_attribute a ON (a.attrelid, a.attname) = (d.source, heir::name)
    WHERE sketch_internal.changes_scale(was, a.atttypid, a.atttypmod));
  -- By its name alone, a plain column is the one that has that name now.
  settled sketch_internal.input[] := ARRAY(
    SELECT CASE WHEN follows_names AND expression IS NULL AND name = ANY (sketch_internal.column_names(d.source))
                THEN jsonb_populate_record(i, '{"formula": null, "reads": null}') ELSE i END FROM unnest(inputs) i);
  changes sketch_internal.change[] := sketch_internal.changes(
    later, inputs, sketch_internal.wanted_inputs(later, d, settled, given_expressions), changes_key, remapped,
    rescaled);
  changes_time boolean := time_column.attname IS DISTINCT FROM logged[1] OR logged[1] = ANY (remapped)
    OR later.time_unit IS DISTINCT FROM r.time_unit OR later.time_unit IS NULL AND later.time_type <> r.time_type;
  changes_levels boolean := levels <> earlier OR later.time_zone <> r.time_zone;
  needs_writers boolean := changes_time OR changes_key OR levels[1] <> earlier[1] OR later.time_zone <> r.time_zone
    OR later.source <> r.source OR logged <> logged_so_far
    OR EXISTS (SELECT FROM unnest(changes) WHERE effects <> '{}' OR (was).stored_as <> (becomes).stored_as);
  purged timestamptz := (sketch_internal.expiry_of(later.source)).purged_before;
  fronts sketch_internal.front[];
  grants text;
BEGIN
  PERFORM sketch_internal.forget_taken_names(r) WHERE follows_names;
  r := sketch_internal.lock_rollup(r.name);
  IF later.source <> r.source AND purged > r.horizon THEN
    RAISE object_not_in_prerequisite_state USING
      MESSAGE = format('table %s may have lost rows from before %s, which rollup "%s" would count again from it',
                       later.source, purged, r.name),
      HINT = format('To keep the counts that it has of them, first call sketch.expire(%L, %L).', r.name, purged);
  END IF;
  PERFORM sketch_internal.forget_purged_rejects(r) WHERE needs_writers;
  PERFORM sketch_internal.require_no_expired_rejects(r) WHERE later.source <> r.source AND rescaled <> '{}';
  -- The rollups that it joins must not take its history for rows that their table has lost.
  PERFORM sketch_internal.move_horizons(later.source, joined.purged_before, true)
  FROM sketch_internal.expiry_of(r.source) joined WHERE later.source <> r.source AND joined.purged_before > purged;
  PERFORM sketch_internal.require_room_for_groups(r, changes, later.max_groups)
  WHERE NOT drop_history AND sketch_internal.holds_history(r)
    AND (later.max_groups < r.max_groups OR sketch_internal.rewrites_buckets(changes));
  PERFORM sketch_internal.request_rebuild(r, range_agg(tstzrange(starts, ends))) FROM sketch_internal.bucket
  WHERE rollup_id = r.id AND overflows AND later.max_groups > r.max_groups;
  UPDATE sketch_internal.rollup
  SET (lateness, source_retention, max_groups) = (later.lateness, later.source_retention, later.max_groups)
  WHERE id = r.id RETURNING * INTO r;

  IF needs_writers OR changes_levels OR later.name <> r.name THEN
    PERFORM sketch_internal.use_maintenance_memory();
    IF needs_writers OR changes_levels THEN
      PERFORM sketch_internal.adopt_meaning(r), sketch_internal.require_same_meaning(r);
      PERFORM sketch_internal.add_late_rows(r) WHERE r.horizon > '-infinity' AND logged = logged_so_far;
    END IF;
    PERFORM sketch_internal.require_kept_columns(r, changes) WHERE NOT drop_history;
    PERFORM sketch_internal.hold_parts(r, '^(front|grants|group|totals|level_)'), sketch_internal.regenerate(r);
    fronts := ARRAY(SELECT sketch_internal.fronts(r));
    PERFORM sketch_internal.rename_fronts(r, later.name) WHERE later.name <> r.name;
    PERFORM sketch_internal.release_columns(r, changes, fronts, cascade);
    PERFORM sketch_internal.release_front(r, id, NULL, format('level "%s"', earlier[level]), cascade),
            sketch_internal.drop_objects('{VIEW}', ARRAY[id::regclass::text], cascade)
    FROM unnest(fronts) WHERE earlier[level] <> ALL (levels);
    fronts := ARRAY(
      SELECT (kind, id, CASE kind WHEN 'VIEW' THEN id::regclass::text ELSE id::regprocedure::text END, owner, namespace,
              rollup, array_position(levels, earlier[level]), wants_sketches, is_former)::sketch_internal.front
      FROM unnest(fronts) WHERE (earlier[level] = ANY (levels)) IS NOT FALSE);
    grants := sketch_internal.open_for_change(r);
    IF changes_levels THEN
      r := sketch_internal.change_levels(r, levels, later.time_zone, d.retention, drop_history);
    END IF;
    IF needs_writers THEN
      r := sketch_internal.change_inputs(
        r, later, time_column.attname, changes, logged, changes_time, d.keyed, drop_history);
    END IF;
    UPDATE sketch_internal.rollup SET name = later.name WHERE id = r.id RETURNING * INTO r;
    PERFORM sketch_internal.close_change(r, grants, fronts, sketch_internal.column_moves(changes));
    PERFORM sketch_internal.readmit_rejects(r) WHERE needs_writers;
    PERFORM sketch_internal.create_level_views(r, l) FROM sketch_internal.level l
    WHERE rollup_id = r.id AND name <> ALL (earlier);
    PERFORM sketch_internal.ask_for_index(r) WHERE changes_time OR follows_names;
  END IF;
  -- Another spelling of the same formula changes nothing else.
  PERFORM sketch_internal.enter_inputs(r, ARRAY(SELECT becomes FROM unnest(changes) WHERE (becomes).kind IS NOT NULL));
  UPDATE sketch_internal.rollup SET predicate = later.predicate WHERE id = r.id;
  PERFORM sketch_internal.set_retention(r, d.retention), sketch_internal.publish_definition(r.id);
END $$;
COMMENT ON FUNCTION sketch_internal.change_rollup IS
  'gives a rollup a new definition; if it follows names, a column that has taken the name of one takes its place';

CREATE OR REPLACE FUNCTION sketch.alter_rollup(
  rollup text, lateness interval DEFAULT NULL, retention jsonb DEFAULT NULL, source_retention interval DEFAULT NULL,
  max_groups integer DEFAULT NULL, reset_source_retention boolean DEFAULT false,
  new_name text DEFAULT NULL, source regclass DEFAULT NULL, time_column text DEFAULT NULL,
  distinct_columns text[] DEFAULT NULL, dimensions text[] DEFAULT NULL, sum_columns text[] DEFAULT NULL,
  expressions jsonb DEFAULT NULL, predicate text DEFAULT NULL, levels interval[] DEFAULT NULL,
  time_zone text DEFAULT NULL, log2m integer DEFAULT NULL, keyed boolean DEFAULT NULL, topk_columns text[] DEFAULT NULL,
  keyword_columns text[] DEFAULT NULL, text_search_config regconfig DEFAULT NULL, k integer DEFAULT NULL,
  min_columns text[] DEFAULT NULL, max_columns text[] DEFAULT NULL, time_unit text DEFAULT NULL,
  week_start text DEFAULT NULL, keep_renamed boolean DEFAULT false, drop_history boolean DEFAULT false,
  cascade boolean DEFAULT false
) RETURNS void LANGUAGE sketch_definer AS $$
DECLARE
  r sketch_internal.rollup := sketch_internal.hold_for_change(rollup, source);
  d sketch_internal.definition := sketch_internal.definition_of(r);
  given sketch_internal.definition := (
    NULL, source, time_column, distinct_columns, dimensions, sum_columns, expressions, predicate, levels, lateness,
    time_zone, retention, source_retention, max_groups, log2m, keyed, topk_columns, keyword_columns, text_search_config,
    k, min_columns, max_columns, time_unit, week_start);
BEGIN
  PERFORM sketch_internal.forget_taken_names(r) WHERE keep_renamed;
  PERFORM sketch_internal.find_rollup(r.name) WHERE source IS NULL;
  IF reset_source_retention THEN
    d.source_retention := NULL;
  END IF;
  -- What belongs to a level or a time column goes with it.
  d.retention := (SELECT jsonb_object_agg(key, value) FROM jsonb_each(d.retention)
                  WHERE key = ANY (sketch_internal.checked_levels(coalesce(levels, d.levels))));
  IF time_column IS NOT NULL AND sketch_internal.base_type((sketch_internal.source_column(
       coalesce(source, r.source), time_column)).atttypid) <> ALL ('{int2,int4,int8}'::regtype[]) THEN
    d.time_unit := NULL;
  END IF;
  d := jsonb_populate_record(d, (SELECT coalesce(jsonb_object_agg(key, value), '{}') FROM jsonb_each(to_jsonb(given))
                                 WHERE value <> 'null'));
  IF new_name IS NOT NULL THEN
    d.name := sketch_internal.new_rollup_name(new_name, d.source);
    IF d.name = '' OR d.name IN (SELECT name FROM sketch_internal.rollup WHERE id <> r.id) THEN
      RAISE duplicate_object USING MESSAGE = format('rollup name "%s" is taken or empty', d.name),
        HINT = 'Choose another name.';
    END IF;
  END IF;
  PERFORM sketch_internal.change_rollup(r, d, expressions, source IS NOT NULL, drop_history IS TRUE, cascade IS TRUE);
END $$;
COMMENT ON FUNCTION sketch.alter_rollup IS
  'changes what is given of the definition of a rollup, and keeps its history; reads are right at once';
