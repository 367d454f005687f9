\echo Use "CREATE EXTENSION pg_sketch" or "ALTER EXTENSION pg_sketch UPDATE" to load this file. \quit

-- Other roles may be able to create in the extension's schema, and this script runs as a superuser. So that schema is
-- off the path, and whatever is named in it is given with its exact argument types.
SET LOCAL search_path = pg_catalog, pg_temp;
