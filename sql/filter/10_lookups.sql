-- Exact look-ups that a bloom_filter index speeds up, and what can be asked about the index.

-- These are not strict, since EXISTS is never NULL. A parallel worker cannot read a temporary table.
-- An index given as text is found anew by each statement, so that a view outlasts REINDEX CONCURRENTLY.

CREATE OR REPLACE FUNCTION @extschema@.username_exists(name text) RETURNS boolean
    AS 'MODULE_PATHNAME', 'pg_sketch_key_exists' LANGUAGE c STABLE PARALLEL RESTRICTED COST 10;
COMMENT ON FUNCTION @extschema@.username_exists(text) IS
    'EXISTS (SELECT FROM users WHERE username = name), sped up by any bloom_filter index on that column';

CREATE OR REPLACE FUNCTION @extschema@.username_exists(name text, index_name text) RETURNS boolean
    AS 'MODULE_PATHNAME', 'pg_sketch_key_exists' LANGUAGE c STABLE PARALLEL RESTRICTED COST 10;
COMMENT ON FUNCTION @extschema@.username_exists(text, text) IS
    'whether a row has this name, by the table, expression and predicate of a bloom_filter index';

CREATE OR REPLACE FUNCTION @extschema@.username_exists(name text, index_name regclass) RETURNS boolean
    AS 'MODULE_PATHNAME', 'pg_sketch_key_exists' LANGUAGE c STABLE PARALLEL RESTRICTED COST 10;
COMMENT ON FUNCTION @extschema@.username_exists(text, regclass) IS
    'whether a row has this name, by the table, expression and predicate of a bloom_filter index';

CREATE OR REPLACE FUNCTION @extschema@.key_exists(key anycompatible, index_name text) RETURNS boolean
    AS 'MODULE_PATHNAME', 'pg_sketch_key_exists' LANGUAGE c STABLE PARALLEL RESTRICTED COST 10;
COMMENT ON FUNCTION @extschema@.key_exists(anycompatible, text) IS
    'whether a row has this key of a bloom_filter index; for several columns, the key is a row';

CREATE OR REPLACE FUNCTION @extschema@.key_exists(key anycompatible, index_name regclass) RETURNS boolean
    AS 'MODULE_PATHNAME', 'pg_sketch_key_exists' LANGUAGE c STABLE PARALLEL RESTRICTED COST 10;
COMMENT ON FUNCTION @extschema@.key_exists(anycompatible, regclass) IS
    'whether a row has this key of a bloom_filter index; for several columns, the key is a row';

CREATE OR REPLACE FUNCTION @extschema@.bloom_filter_info(index_name regclass)
    RETURNS TABLE (
        index regclass, keys bigint, stale_keys bigint, capacity bigint, stages integer, bytes bigint,
        fp_rate double precision, target_fp_rate double precision, format_version integer,
        is_trusted boolean, needs_reindex boolean, reindex_reason text)
    AS 'MODULE_PATHNAME', 'pg_sketch_bloom_filter_info' LANGUAGE c STRICT PARALLEL RESTRICTED ROWS 1;
COMMENT ON FUNCTION @extschema@.bloom_filter_info(regclass) IS
    'size, load and false positive rate of a bloom_filter index or each of its partitions, and whether to REINDEX';

CREATE OR REPLACE FUNCTION @extschema@.bloom_filter_verify(index_name regclass)
    RETURNS TABLE (
        index regclass, block bigint, slot integer, failure text,
        stored_crc bigint, computed_crc bigint, detail text)
    AS 'MODULE_PATHNAME', 'pg_sketch_bloom_filter_verify' LANGUAGE c STRICT ROWS 1;
COMMENT ON FUNCTION @extschema@.bloom_filter_verify(regclass) IS
    'checks every page of a bloom_filter index, and gives a row for each damaged place';
