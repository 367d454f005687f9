-- Handing a rollup over to the columns that have taken the names of those that it read.

CREATE OR REPLACE FUNCTION sketch_internal.remapped_columns(r sketch_internal.rollup, heirs text[]) RETURNS text[]
  STABLE LANGUAGE plpgsql AS $$
BEGIN
  -- A migration may be holding the table, so it reads only some rows.
  RETURN ARRAY(
    SELECT heir FROM unnest(sketch_internal.logged_names(r), heirs) names(own, heir)
    WHERE CASE WHEN own <> heir THEN (
      SELECT agree IS NOT TRUE FROM sketch_internal.query_as(sketch_internal.owner_of(r.source), format(
        'SELECT bool_and(agrees) FROM (SELECT to_jsonb(%1$I) IS NOT DISTINCT FROM to_jsonb(%2$I) AS agrees '
        'FROM %3$s WHERE num_nulls(%1$I) = 0 LIMIT 100000) sample', own, heir, r.source)) compared(agree boolean)) END);
END $$;
COMMENT ON FUNCTION sketch_internal.remapped_columns IS
  'those of the columns that take the places of the logged ones which are not seen to have their values';

CREATE OR REPLACE FUNCTION sketch_internal.withdraw_late_rows(r sketch_internal.rollup, heirs text[]) RETURNS text
  LANGUAGE plpgsql AS $$
DECLARE
  own text[] := sketch_internal.logged_names(r);
  late regclass := sketch_internal.store(r, 'late');
BEGIN
  RETURN (SELECT format('ctid = ANY (%L::tid[]) AND (tableoid, ctid) IN (SELECT * FROM unnest(%L::oid[], %1$L::tid[]))',
                        array_agg(place), array_agg(member))
    FROM sketch_internal.change_as(sketch_internal.owner_of(r.source), format($sql$
      WITH waiting AS (SELECT ctid AS entry, sketch_store.digest(ROW(l.*)) AS digest FROM %1$s l),
      written AS (SELECT tableoid AS member, ctid AS place, sketch_store.digest(ROW(%3$s)) AS digest,
                         num_nulls(%4$s) AS gaps
                  FROM %2$s WHERE %5$I IN (SELECT %6$I FROM %1$s) AND num_nulls(%4$s) <= num_nulls(%3$s)),
      withdrawn AS (
        DELETE FROM %1$s l
        USING (SELECT *, row_number() OVER (PARTITION BY digest) AS copy FROM waiting) w
        JOIN (SELECT *, row_number() OVER (PARTITION BY digest ORDER BY gaps, place DESC) AS copy FROM written) s
          USING (digest, copy)
        WHERE l.ctid = w.entry RETURNING s.member, s.place)
      -- A row with no time in the old column was never logged.
      TABLE withdrawn UNION ALL SELECT tableoid, ctid FROM %2$s WHERE %5$I IS NULL AND %7$I IS NOT NULL $sql$,
      late, r.source, sketch_internal.logged_columns_sql(r),
      sketch_internal.names_sql(heirs), own[1],
      (sketch_internal.column_names(late))[1], heirs[1])) withdrawn(member oid, place tid));
END $$;
COMMENT ON FUNCTION sketch_internal.withdraw_late_rows IS
  'with no writer about, takes from the late log the rows that have values in the columns that take its names; '
  'returns a condition that finds them in the source';
