
-- Roles that may read a rollup though they cannot read its source.

CREATE TABLE sketch_internal.reader (
  rollup_id      integer,
  role           regrole,
  filter         jsonb NOT NULL,
  min_group_size integer,
  sized_by       integer[] NOT NULL,
  sketches       boolean NOT NULL,
  top_values     boolean NOT NULL,
  PRIMARY KEY (rollup_id, role)
);
COMMENT ON TABLE sketch_internal.reader IS
  'what sketch.grant_reader gave; sized_by lists the measures that min_group_size applies to';

-- Each reader also holds a grant on an empty view. So DROP ROLE is refused and DROP OWNED revokes, as for any grant,
-- and a role that later gets the same OID inherits nothing.
CREATE FUNCTION sketch_internal.readers(r sketch_internal.rollup) RETURNS SETOF sketch_internal.reader
  STABLE LANGUAGE plpgsql AS $$
BEGIN
  RETURN QUERY SELECT * FROM sketch_internal.reader WHERE rollup_id = r.id AND role::oid IN (
    SELECT a.grantee FROM pg_class c, aclexplode(c.relacl) a WHERE c.oid = sketch_internal.store(r, 'group')::regclass);
END $$;
COMMENT ON FUNCTION sketch_internal.readers IS 'the grants of a rollup that are in force';

CREATE FUNCTION sketch_internal.callers_grant(r sketch_internal.rollup) RETURNS sketch_internal.reader
  STABLE LANGUAGE plpgsql AS $$
DECLARE
  held sketch_internal.reader[];
BEGIN
  IF sketch_internal.may_read_source(r) THEN
    RETURN NULL;
  END IF;
  held := ARRAY(SELECT g FROM sketch_internal.readers(r) g WHERE pg_has_role(sketch_internal.caller(), g.role, 'USAGE')
                ORDER BY g.role <> sketch_internal.caller(), g.role::text);
  IF cardinality(held) = 0 THEN
    RAISE insufficient_privilege USING MESSAGE = format('permission denied for rollup "%s"', r.name),
      HINT = 'A reader needs sketch.grant_reader, or SELECT on the source free of its row-level security.';
  ELSIF held[1].role <> sketch_internal.caller() AND 1 < (
    SELECT count(DISTINCT (filter, min_group_size, sized_by, sketches, top_values)) FROM unnest(held)) THEN
    RAISE insufficient_privilege USING
      MESSAGE = format('roles %s give different access to rollup "%s"', ARRAY(SELECT role FROM unnest(held)), r.name),
      HINT = 'Choose one with SET ROLE, or have the owner grant access to your own role.';
  END IF;
  RETURN held[1];
END $$;
COMMENT ON FUNCTION sketch_internal.callers_grant IS
  'NULL for a caller who may see everything, else the caller''s grant, or an error';

CREATE FUNCTION sketch_internal.authorize(r sketch_internal.rollup, wants_sketches boolean) RETURNS jsonb
  STABLE LANGUAGE plpgsql AS $$
DECLARE
  g sketch_internal.reader := sketch_internal.callers_grant(r);
BEGIN
  IF wants_sketches AND NOT g.sketches THEN
    RAISE insufficient_privilege USING MESSAGE = format('permission denied for the sketches of rollup "%s"', r.name),
      HINT = 'Read the numbers, or have the owner pass sketches => true to sketch.grant_reader.';
  END IF;
  -- A grant that hides nothing lets a view use its indexes, and not work out a whole level for each query.
  IF g.filter = '{}' AND g.min_group_size IS NULL AND (g.top_values OR NOT wants_sketches OR NOT EXISTS (
      SELECT FROM sketch_internal.measure WHERE rollup_id = r.id AND kind IN ('topk', 'keywords'))) THEN
    RETURN NULL;
  END IF;
  RETURN g.filter;
END $$;
COMMENT ON FUNCTION sketch_internal.authorize IS
  'the gate of every read: an error, NULL for a caller who may see everything, or the filter that confines the caller';

CREATE FUNCTION sketch_internal.require_full_reader(r sketch_internal.rollup) RETURNS void STABLE LANGUAGE plpgsql AS $$
BEGIN
  IF NOT sketch_internal.may_read_source(r) THEN
    RAISE insufficient_privilege USING MESSAGE = format('permission denied for the source of rollup "%s"', r.name),
      HINT = 'This call needs SELECT on the source, without being subject to its row-level security.';
  END IF;
END $$;
COMMENT ON FUNCTION sketch_internal.require_full_reader IS
  'refuses a caller who cannot read every row that a rollup counts';

CREATE FUNCTION sketch_internal.sees_everything(rollup text) RETURNS boolean STABLE LANGUAGE sketch_definer AS $$
BEGIN
  RETURN sketch_internal.authorize(sketch_internal.find_rollup(rollup), false) IS NULL;
END $$;
COMMENT ON FUNCTION sketch_internal.sees_everything IS
  'whether a view may scan the table of a level for the caller at all';

CREATE FUNCTION sketch_internal.large_enough_sql(g sketch_internal.reader, size_template text) RETURNS text
  IMMUTABLE LANGUAGE sql
  RETURN sketch_internal.columns_sql(format(' AND %s >= %s', size_template, (g).min_group_size),
    coalesce((g).sized_by, '{}'));
COMMENT ON FUNCTION sketch_internal.large_enough_sql IS 'conditions, each after an AND, that a reader may see a group';

CREATE FUNCTION sketch_internal.with_sizes(measures integer[], g sketch_internal.reader) RETURNS integer[]
  IMMUTABLE LANGUAGE sql
  RETURN measures || ARRAY(SELECT unnest((g).sized_by) EXCEPT SELECT unnest(measures));
COMMENT ON FUNCTION sketch_internal.with_sizes IS 'some measures, and those that tell whether a reader may see a group';

CREATE FUNCTION sketch_internal.granted_sql(r sketch_internal.rollup, ranges tstzmultirange,
  shape sketch_internal.shape, g sketch_internal.reader, wants_sketches boolean) RETURNS text
  STABLE LANGUAGE plpgsql AS $$
DECLARE
  shown text := (
    SELECT string_agg(format(CASE WHEN wants_sketches AND m.kind IN ('topk', 'keywords') AND NOT g.top_values
                                  THEN ', NULL::%2$s.topk AS m%1$s' ELSE ', m%s' END, m.number, '@extschema@'),
                      '' ORDER BY array_position(shape.measures, m.number))
    FROM sketch_internal.measure m WHERE m.rollup_id = r.id AND m.number = ANY (shape.measures));
BEGIN
  shape.measures := sketch_internal.with_sizes(shape.measures, g);
  RETURN format('SELECT bucket%s, overflow%s FROM (%s) whole WHERE true%s',
    sketch_internal.columns_sql(', d%s', shape.dimensions), shown, sketch_internal.current_sql(r, ranges, shape),
    sketch_internal.large_enough_sql(g, '%2$s.hll_estimate(m%1$s)'));
END $$;
COMMENT ON FUNCTION sketch_internal.granted_sql IS 'current_sql without the groups and the values that a grant hides';

CREATE FUNCTION sketch.grant_reader(
  rollup text, role regrole, filter jsonb DEFAULT NULL, min_group_size integer DEFAULT NULL,
    sketches boolean DEFAULT false,
  top_values boolean DEFAULT false, size_column text DEFAULT NULL
) RETURNS void LANGUAGE sketch_definer AS $$
DECLARE
  r sketch_internal.rollup := sketch_internal.owned_rollup(rollup);
  sized_by integer[] := ARRAY(
    SELECT number FROM sketch_internal.measure
    WHERE rollup_id = r.id AND kind = 'distinct' AND min_group_size IS NOT NULL
    ORDER BY number);
BEGIN
  IF NOT EXISTS (SELECT FROM pg_roles WHERE oid = role) THEN
    RAISE undefined_object USING MESSAGE = format('role %s does not exist', coalesce(role::text, 'null')),
      HINT = 'Name the role that is to read the rollup.';
  ELSIF min_group_size < 1 OR (min_group_size IS NULL AND size_column IS NOT NULL) THEN
    RAISE invalid_parameter_value USING
      MESSAGE = format('min_group_size must be at least 1, not %s', coalesce(min_group_size::text, 'null')),
      HINT = 'Leave it and size_column out to show every group.';
  ELSIF size_column IS NOT NULL THEN
    sized_by := ARRAY[sketch_internal.measure_number(r, size_column, 'distinct')];
  END IF;
  -- A bad filter fails here, and not at the reader's first query.
  PERFORM sketch_internal.execute_as(sketch_internal.owner_of(r.source),
    format('SELECT FROM %s LIMIT 0', sketch_internal.rows_sql(r, '{}', ARRAY[filter])));
  EXECUTE format('GRANT SELECT ON %s TO %s', sketch_internal.store(r, 'group'), role);
  DELETE FROM sketch_internal.reader g WHERE (g.rollup_id, g.role) = (r.id, grant_reader.role);
  INSERT INTO sketch_internal.reader
  VALUES (r.id, role, coalesce(filter, '{}'), min_group_size, sized_by, sketches IS TRUE, top_values IS TRUE);
  IF has_table_privilege(role, r.source, 'SELECT') AND NOT (SELECT relrowsecurity FROM pg_class
    WHERE oid = r.source) THEN
    RAISE WARNING 'role % can read table %, so this grant does not confine it', role, r.source
      USING HINT = 'Revoke its SELECT on the table.';
  END IF;
END $$;
COMMENT ON FUNCTION sketch.grant_reader IS
  'lets a role read the numbers of a rollup without its source, replacing any earlier grant';

CREATE FUNCTION sketch.revoke_reader(rollup text, role regrole) RETURNS void STRICT LANGUAGE sketch_definer AS $$
DECLARE
  r sketch_internal.rollup := sketch_internal.owned_rollup(rollup);
BEGIN
  DELETE FROM sketch_internal.reader g WHERE (g.rollup_id, g.role) = (r.id, revoke_reader.role);
  EXECUTE format('REVOKE ALL ON %s FROM %s', sketch_internal.store(r, 'group'), role);
END $$;
COMMENT ON FUNCTION sketch.revoke_reader IS 'takes back what sketch.grant_reader gave';

CREATE FUNCTION sketch_internal.reader_status() RETURNS TABLE (
  rollup text, role regrole, filter jsonb, min_group_size integer, size_columns text[], sketches boolean,
    top_values boolean
) STABLE LANGUAGE sketch_definer AS $$
BEGIN
  RETURN QUERY
  SELECT r.name, g.role, g.filter, g.min_group_size,
         ARRAY(SELECT m.shown_as FROM sketch_internal.measure_names(r) m WHERE m.number = ANY (g.sized_by)
           ORDER BY m.number),
         g.sketches, g.top_values
  FROM sketch_internal.rollup r, sketch_internal.readers(r) g
  WHERE sketch_internal.may_manage(r) OR pg_has_role(sketch_internal.caller(), g.role, 'USAGE')
  ORDER BY r.id, g.role::text;
END $$;
COMMENT ON FUNCTION sketch_internal.reader_status IS 'the rows of sketch.readers';

CREATE VIEW sketch.readers AS SELECT * FROM sketch_internal.reader_status();
COMMENT ON VIEW sketch.readers IS 'the grants on your rollups, and those that you hold';
GRANT SELECT ON sketch.readers TO PUBLIC;
