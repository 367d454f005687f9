-- pg_dump copies an extension's tables with its user's rights, so a private one would fail every ordinary role's dump.
-- It is given this table instead, which is always empty: reading adds the catalog's rows, and writing puts them back.

CREATE TABLE sketch_store.catalog (
  relation          text,
  entry             json,
  -- Dumps of 0.1.0 lack this column.
  pg_sketch_version text DEFAULT '0.1.0',
  CONSTRAINT stays_empty CHECK (false)
);
COMMENT ON TABLE sketch_store.catalog IS 'how the rows of schema sketch_internal pass through a dump';
SELECT pg_catalog.pg_extension_config_dump('sketch_store.catalog',
                                           'WHERE false UNION ALL SELECT * FROM sketch_store.dump_catalog()');
