-- The bloom_filter index, and exact look-ups that it speeds up.

CREATE FUNCTION bloom_filter_handler(internal) RETURNS index_am_handler
    AS 'MODULE_PATHNAME', 'pg_sketch_bloom_filter_handler' LANGUAGE c;
COMMENT ON FUNCTION bloom_filter_handler(internal) IS 'handler of the bloom_filter access method';

CREATE ACCESS METHOD bloom_filter TYPE INDEX HANDLER bloom_filter_handler;
COMMENT ON ACCESS METHOD bloom_filter IS
    'a growing Bloom filter of a table''s keys, read by username_exists and key_exists';

CREATE OPERATOR CLASS bloom_filter_ops DEFAULT FOR TYPE anyelement USING bloom_filter AS STORAGE anyelement;
COMMENT ON OPERATOR CLASS bloom_filter_ops USING bloom_filter IS 'keys of any type that can be hashed';
COMMENT ON OPERATOR FAMILY bloom_filter_ops USING bloom_filter IS 'keys of any type that can be hashed';

-- These are not strict, since EXISTS is never NULL. A parallel worker cannot read a temporary table.
-- An index given as text is found anew by each statement, so that a view outlasts REINDEX CONCURRENTLY.

CREATE FUNCTION username_exists(name text) RETURNS boolean
    AS 'MODULE_PATHNAME', 'pg_sketch_key_exists' LANGUAGE c STABLE PARALLEL RESTRICTED COST 10;
COMMENT ON FUNCTION username_exists(text) IS
    'EXISTS (SELECT FROM users WHERE username = name), sped up by any bloom_filter index on that column';

CREATE FUNCTION username_exists(name text, index_name text) RETURNS boolean
    AS 'MODULE_PATHNAME', 'pg_sketch_key_exists' LANGUAGE c STABLE PARALLEL RESTRICTED COST 10;
COMMENT ON FUNCTION username_exists(text, text) IS
    'whether a row has this name, by the table, expression and predicate of a bloom_filter index';

CREATE FUNCTION username_exists(name text, index_name regclass) RETURNS boolean
    AS 'MODULE_PATHNAME', 'pg_sketch_key_exists' LANGUAGE c STABLE PARALLEL RESTRICTED COST 10;
COMMENT ON FUNCTION username_exists(text, regclass) IS
    'whether a row has this name, by the table, expression and predicate of a bloom_filter index';

CREATE FUNCTION key_exists(key anycompatible, index_name text) RETURNS boolean
    AS 'MODULE_PATHNAME', 'pg_sketch_key_exists' LANGUAGE c STABLE PARALLEL RESTRICTED COST 10;
COMMENT ON FUNCTION key_exists(anycompatible, text) IS
    'whether a row has this key of a bloom_filter index; for several columns, the key is a row';

CREATE FUNCTION key_exists(key anycompatible, index_name regclass) RETURNS boolean
    AS 'MODULE_PATHNAME', 'pg_sketch_key_exists' LANGUAGE c STABLE PARALLEL RESTRICTED COST 10;
COMMENT ON FUNCTION key_exists(anycompatible, regclass) IS
    'whether a row has this key of a bloom_filter index; for several columns, the key is a row';

CREATE FUNCTION bloom_filter_info(index_name regclass)
    RETURNS TABLE (
        index regclass, keys bigint, stale_keys bigint, capacity bigint, stages integer, bytes bigint,
        fp_rate double precision, target_fp_rate double precision, format_version integer,
        is_trusted boolean, needs_reindex boolean, reindex_reason text)
    AS 'MODULE_PATHNAME', 'pg_sketch_bloom_filter_info' LANGUAGE c STRICT PARALLEL RESTRICTED ROWS 1;
COMMENT ON FUNCTION bloom_filter_info(regclass) IS
    'size, load and false positive rate of a bloom_filter index or each of its partitions, and whether to REINDEX';

CREATE FUNCTION bloom_filter_verify(index_name regclass)
    RETURNS TABLE (
        index regclass, block bigint, slot integer, failure text,
        stored_crc bigint, computed_crc bigint, detail text)
    AS 'MODULE_PATHNAME', 'pg_sketch_bloom_filter_verify' LANGUAGE c STRICT ROWS 1;
COMMENT ON FUNCTION bloom_filter_verify(regclass) IS
    'checks every page of a bloom_filter index, and gives a row for each damaged place';
