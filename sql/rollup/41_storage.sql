-- A rollup's own tables in sketch_store.

CREATE OR REPLACE FUNCTION sketch_internal.create_grants_view(r sketch_internal.rollup) RETURNS void
  LANGUAGE plpgsql AS $$
BEGIN
  EXECUTE format('CREATE VIEW %1$s (%2$s) AS SELECT %3$s FROM %4$s WHERE false; COMMENT ON VIEW %1$s IS %5$L',
    sketch_internal.store(r, 'group'),
    (SELECT string_agg(quote_ident(name), ', ') FROM unnest(sketch_internal.shown_names(r, true)) name),
    sketch_internal.group_columns_sql(r), sketch_internal.level_table(r, 1), 'pg_sketch: part of rollup ' || r.name);
  PERFORM sketch_internal.revoke_all(sketch_internal.store(r, 'group')::regclass);
END $$;
COMMENT ON FUNCTION sketch_internal.create_grants_view IS 'makes the empty view on which readers hold their grants';

CREATE OR REPLACE FUNCTION sketch_internal.create_level_table(r sketch_internal.rollup, level integer) RETURNS void
  LANGUAGE plpgsql AS $$
BEGIN
  -- At the default target, a dense sketch would push the text dimensions of its row out to TOAST.
  EXECUTE format('CREATE TABLE %1$s (%2$s, overflow integer, wide boolean NOT NULL) WITH (toast_tuple_target = 8160);
                  CREATE INDEX ON %1$s (bucket)',
    sketch_internal.level_table(r, level), sketch_internal.column_types_sql(r, true));
  PERFORM sketch_internal.index_level(r, level);
END $$;
COMMENT ON FUNCTION sketch_internal.create_level_table IS 'makes the table that stores a level';

CREATE OR REPLACE FUNCTION sketch_internal.create_tables(r sketch_internal.rollup) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
  EXECUTE format(
    'CREATE TABLE %s (starts timestamptz NOT NULL, ends timestamptz NOT NULL, is_change boolean NOT NULL) USING heap',
    sketch_internal.store(r, 'notes'));
  EXECUTE format('CREATE TABLE %1$s (horizon timestamptz NOT NULL) USING heap; INSERT INTO %1$s VALUES (''-infinity'')',
    sketch_internal.store(r, 'fence'));
  PERFORM sketch_internal.create_level_table(r, level) FROM unnest(sketch_internal.levels_dividing(r, NULL)) level;
  PERFORM sketch_internal.create_grants_view(r);
END $$;
COMMENT ON FUNCTION sketch_internal.create_tables IS 'makes the tables of a rollup''s levels, its notes and its fence';

CREATE OR REPLACE FUNCTION sketch_internal.seal_parts(r sketch_internal.rollup) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  comment text := 'pg_sketch: part of rollup ' || r.name;
  o record;
BEGIN
  FOR o IN SELECT * FROM sketch_internal.stored_parts(r.id) WHERE kind <> 'FUNCTION' LOOP
    IF obj_description(o.identity::regclass, 'pg_class') IS NULL THEN
      PERFORM CASE o.kind WHEN 'TABLE' THEN sketch_internal.protect_table(o.identity::regclass)
                          ELSE sketch_internal.revoke_all(o.identity::regclass) END;
    END IF;
    EXECUTE format('COMMENT ON %s %s IS %L', o.kind, o.identity, comment);
  END LOOP;
END $$;
COMMENT ON FUNCTION sketch_internal.seal_parts IS
  'makes the new parts of a rollup private, and says whose each part is';

CREATE OR REPLACE FUNCTION sketch_internal.hand_to_owner(r sketch_internal.rollup) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  heir regrole := sketch_internal.owner_of(r.source);
  o record;
BEGIN
  -- Another role's view must never be handed to a new owner, with whose rights it would then run.
  FOR o IN
    SELECT * FROM sketch_internal.objects(r) WHERE owner <> heir
      AND (owner = sketch_internal.owner_of(sketch_internal.store(r, 'notes')::regclass)
           OR sketch_internal.rollup_of_part(identity) = r.id)
  LOOP
    EXECUTE format('ALTER %s %s OWNER TO %s', o.kind, o.identity, heir);
  END LOOP;
END $$;
COMMENT ON FUNCTION sketch_internal.hand_to_owner IS 'gives every object of a rollup to the owner of its source';

CREATE OR REPLACE FUNCTION sketch_internal.renew_totals_table(r sketch_internal.rollup) RETURNS void
  LANGUAGE plpgsql SET client_min_messages = warning AS $$
BEGIN
  EXECUTE format('DROP TABLE IF EXISTS %s', sketch_internal.store(r, 'totals'));
  DELETE FROM sketch_internal.owed_totals WHERE rollup_id = r.id;
  DELETE FROM sketch_internal.damage WHERE rollup_id = r.id AND level IS NULL;
  PERFORM sketch_internal.create_totals_table(r), sketch_internal.hand_to_owner(r);
END $$;
COMMENT ON FUNCTION sketch_internal.renew_totals_table IS 'starts the totals of a rollup anew, for refreshes to fill';
