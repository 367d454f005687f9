-- The diagnosis of any column of sketches.

CREATE OR REPLACE FUNCTION sketch_store.sketch_column(relation regclass, given text, OUT name text, OUT type text)
  STABLE LANGUAGE sketch_definer AS $$
DECLARE
  a pg_attribute := sketch_internal.source_column(relation, given);
BEGIN
  SELECT a.attname, typname INTO name, type FROM pg_type WHERE oid = sketch_internal.base_type(a.atttypid)
    AND oid = ANY (ARRAY['@extschema@.hll', '@extschema@.bloom', '@extschema@.topk']::regtype[]);
  IF NOT FOUND THEN
    RAISE datatype_mismatch USING MESSAGE = format('column "%s" is of type %s', a.attname, a.atttypid::regtype),
      HINT = 'Name a column of type hll, bloom or topk.';
  END IF;
END $$;
COMMENT ON FUNCTION sketch_store.sketch_column IS 'the proper name and the type of a column of sketches, or an error';

-- It runs as its caller, under that role's rights, row security and search_path.
CREATE OR REPLACE FUNCTION sketch.diagnose(relation regclass, column_name text) RETURNS TABLE (
  version integer, parameters jsonb, hash text, value_class text, failure text, sketches bigint, dense bigint,
  implausible bigint, standard_error double precision, bytes bigint
) STABLE LANGUAGE plpgsql AS $$
DECLARE
  c record := sketch_store.sketch_column(relation, column_name);
BEGIN
  RETURN QUERY EXECUTE pg_catalog.format($sql$
    SELECT coalesce(version, CASE WHEN failure = 'version' THEN get_byte(bytes_read, 1) END), parameters, hash,
      value_class,
           failure, count(*), count(*) FILTER (WHERE encoding = 'dense'), count(*) FILTER (WHERE NOT %3$s),
           1.04 / sqrt(2 ^ (parameters ->> 'log2m')::float8), sum(bytes)
    FROM (SELECT stored::bytea AS bytes_read, failure, CASE WHEN ok THEN stored END AS sketch
          FROM (SELECT %1$I FROM %2$s) sketches(stored), %4$s.sketch_verify(stored::bytea)
          WHERE stored IS NOT NULL) verified
    LEFT JOIN %4$s.sketch_info(sketch) ON true
    GROUP BY 1, 2, 3, 4, 5 ORDER BY 6 DESC, 1, 2, 3, 4, 5 $sql$,
    c.name, relation, CASE c.type WHEN 'hll' THEN '@extschema@.hll_is_plausible(sketch)'
      ELSE 'true' END, '@extschema@');
END $$;
COMMENT ON FUNCTION sketch.diagnose IS
  'the mix of versions, parameters, hashes and value classes in a column, and its damaged and implausible sketches';
