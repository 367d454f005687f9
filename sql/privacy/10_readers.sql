-- Roles that may read a rollup though they cannot read its source.

CREATE OR REPLACE FUNCTION sketch.grant_reader(
  rollup text, role regrole, filter jsonb DEFAULT NULL, min_group_size integer DEFAULT NULL,
    sketches boolean DEFAULT false,
  top_values boolean DEFAULT false, size_column text DEFAULT NULL
) RETURNS void LANGUAGE sketch_definer AS $$
DECLARE
  r sketch_internal.rollup := sketch_internal.owned_rollup(rollup);
  sized_by integer[] := ARRAY(
    SELECT number FROM sketch_internal.measure_names(r) WHERE (declared).counts_distinct AND min_group_size IS NOT NULL
    ORDER BY number);
  withheld text := (SELECT string_agg(shown_as, ', ' ORDER BY number) FROM sketch_internal.measure_names(r)
                    WHERE (declared).number_shows_values);
BEGIN
  IF NOT EXISTS (SELECT FROM pg_roles WHERE oid = role) THEN
    RAISE undefined_object USING MESSAGE = format('role %s does not exist', coalesce(role::text, 'null')),
      HINT = 'Name the role that is to read the rollup.';
  ELSIF min_group_size < 1 OR (min_group_size IS NULL AND size_column IS NOT NULL) THEN
    RAISE invalid_parameter_value USING
      MESSAGE = format('min_group_size must be at least 1, not %s', coalesce(min_group_size::text, 'null')),
      HINT = 'Leave it and size_column out to show every group.';
  ELSIF min_group_size IS NOT NULL AND sized_by = '{}' THEN
    RAISE invalid_parameter_value USING
      MESSAGE = format('rollup "%s" has no distinct column for min_group_size to apply to', r.name),
      DETAIL = 'Many rows can be of one person.',
      HINT = 'Leave min_group_size out, or grant a rollup that has the person among its distinct_columns.';
  ELSIF size_column IS NOT NULL THEN
    sized_by := ARRAY[sketch_internal.measure_number(r, size_column, 'distinct')];
  END IF;
  EXECUTE format('GRANT SELECT ON %s TO %s', sketch_internal.store(r, 'group'), role);
  PERFORM sketch_internal.forget_reader(r, role);
  INSERT INTO sketch_internal.reader
  VALUES (r.id, role, coalesce(filter, '{}'), min_group_size, sized_by, sketches IS TRUE, top_values IS TRUE,
          sketch_internal.store_filter(r, sketch_internal.checked_filter(r, filter)));
  IF top_values IS NOT TRUE AND withheld IS NOT NULL THEN
    RAISE NOTICE 'role % will read % as NULL', role, withheld
      USING HINT = 'Each is the value of one row. To show them, pass top_values => true.';
  END IF;
  IF has_table_privilege(role, r.source, 'SELECT') AND NOT (SELECT relrowsecurity FROM pg_class
    WHERE oid = r.source) THEN
    RAISE WARNING 'role % can read table %, so this grant does not confine it', role, r.source
      USING HINT = 'Revoke its SELECT on the table.';
  END IF;
END $$;
COMMENT ON FUNCTION sketch.grant_reader IS
  'lets a role read the numbers of a rollup without its source, replacing any earlier grant';

CREATE OR REPLACE FUNCTION sketch.revoke_reader(rollup text, role regrole)
  RETURNS void STRICT LANGUAGE sketch_definer AS $$
DECLARE
  r sketch_internal.rollup := sketch_internal.owned_rollup(rollup);
BEGIN
  PERFORM sketch_internal.forget_reader(r, role);
  EXECUTE format('REVOKE ALL ON %s FROM %s', sketch_internal.store(r, 'group'), role);
END $$;
COMMENT ON FUNCTION sketch.revoke_reader IS 'takes back what sketch.grant_reader gave';

CREATE OR REPLACE FUNCTION sketch_internal.granted_filter(r sketch_internal.rollup, g sketch_internal.reader)
  RETURNS jsonb STABLE LANGUAGE plpgsql AS $$
BEGIN
  IF g.filter = '{}' THEN
    RETURN g.filter;
  END IF;
  RETURN (SELECT granted FROM sketch_internal.query_as(sketch_internal.owner_of(r.source), (
    SELECT format('SELECT jsonb_build_object(%s) FROM %s WHERE id = %L LIMIT 1', string_agg(format(
      '%1$L, ARRAY(SELECT CASE WHEN num_nulls(d%2$s) = 0 THEN to_jsonb(d%2$s) END FROM %3$s '
      'WHERE id = %4$L AND name = %1$L ORDER BY d%2$s)',
      name, sketch_internal.dimension_number(r, name), sketch_internal.store(r, 'grants'), g.values_id
    ), ', '), sketch_internal.store(r, 'grants'), g.values_id)
    FROM jsonb_object_keys(g.filter) name)) stored(granted jsonb));
END $$;
COMMENT ON FUNCTION sketch_internal.granted_filter IS
  'the filter of a grant, with its values as they are spelled now; NULL if they are not stored';

CREATE OR REPLACE FUNCTION sketch_internal.reader_status() RETURNS TABLE (
  rollup text, role regrole, filter jsonb, min_group_size integer, size_columns text[], sketches boolean,
    top_values boolean
) STABLE LANGUAGE sketch_definer AS $$
BEGIN
  RETURN QUERY
  SELECT r.name, g.role, coalesce((
           SELECT jsonb_object_agg(key, CASE WHEN jsonb_array_length(value) = 1 AND jsonb_typeof(value -> 0) <> 'array'
                                             THEN value -> 0 ELSE value END)
           FROM jsonb_each(sketch_internal.granted_filter(r, g))), g.filter), g.min_group_size,
         ARRAY(SELECT m.shown_as FROM sketch_internal.measure_names(r) m WHERE m.number = ANY (g.sized_by)
           ORDER BY m.number),
         g.sketches, g.top_values
  FROM sketch_internal.rollup r, sketch_internal.readers(r) g
  WHERE sketch_internal.may_manage(r) OR pg_has_role(sketch_internal.caller(), g.role, 'USAGE')
  ORDER BY r.id, g.role::text;
END $$;
COMMENT ON FUNCTION sketch_internal.reader_status IS 'the rows of sketch.readers';

CREATE OR REPLACE VIEW sketch.readers AS SELECT * FROM sketch_internal.reader_status();
COMMENT ON VIEW sketch.readers IS 'the grants on your rollups, and those that you hold';
