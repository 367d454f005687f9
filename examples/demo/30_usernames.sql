\echo 'Signing up 1,000,000 users, with a unique B-tree and a bloom_filter index on their names.'

CREATE TABLE users AS SELECT 'user_' || n AS username FROM generate_series(1, 1000000) AS n;
ALTER TABLE users ADD UNIQUE (username);
CREATE INDEX users_taken ON users USING bloom_filter (username);
VACUUM ANALYZE users;

SELECT username_exists('user_42') AS user_42, username_exists('john') AS john;
INSERT INTO users VALUES ('john');
SELECT username_exists('john') AS john_after_signing_up;

\echo 'Asking about 200,000 names, of which 1,000 are taken. Both ways are exact.'

CREATE TABLE wanted_names AS SELECT 'user_' || n AS name FROM generate_series(999001, 1199000) AS n;

SELECT asked_through, answer AS taken, ms, pg_size_pretty(pg_relation_size(index)) AS index_size
FROM (VALUES ('username_exists', 'username_exists(name)', 'users_taken'),
             -- OFFSET 0 makes it one probe of the B-tree for each name, as a sign-up form's would be.
             ('B-tree', 'EXISTS (SELECT FROM users WHERE username = name OFFSET 0)', 'users_username_key'))
         AS ways (asked_through, condition, index),
     timed('SELECT count(*) FROM wanted_names WHERE ' || condition);

SELECT keys, capacity, round(fp_rate::numeric, 4) AS fp_rate, needs_reindex FROM bloom_filter_info('users_taken');
