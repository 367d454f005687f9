CREATE FUNCTION @extschema@.bloom_filter_handler(internal) RETURNS index_am_handler
    AS 'MODULE_PATHNAME', 'pg_sketch_bloom_filter_handler' LANGUAGE c;
COMMENT ON FUNCTION @extschema@.bloom_filter_handler(internal) IS 'handler of the bloom_filter access method';

CREATE ACCESS METHOD bloom_filter TYPE INDEX HANDLER @extschema@.bloom_filter_handler;
COMMENT ON ACCESS METHOD bloom_filter IS
    'a growing Bloom filter of a table''s keys, read by username_exists and key_exists';

CREATE OPERATOR CLASS @extschema@.bloom_filter_ops DEFAULT FOR TYPE anyelement USING bloom_filter AS STORAGE anyelement;
COMMENT ON OPERATOR CLASS @extschema@.bloom_filter_ops USING bloom_filter IS 'keys of any type that can be hashed';
COMMENT ON OPERATOR FAMILY @extschema@.bloom_filter_ops USING bloom_filter IS 'keys of any type that can be hashed';
