\echo 'A bloom filter of the usernames, probed with 100,000 that are taken and 100,000 that are free.'

CREATE TABLE taken_names AS SELECT bloom_add_agg(user_id, 1e6, 0.01) AS names FROM events;

SELECT bloom_estimate(names) AS names, (sketch_info(names)).bytes,
       (SELECT count(*) FROM (SELECT user_id FROM events LIMIT 100000) AS taken
        WHERE NOT bloom_contains(names, user_id)) AS taken_but_missed,
       (SELECT count(*) FROM generate_series(1, 100000) AS n
        WHERE bloom_contains(names, 'guest_' || n)) AS free_but_flagged
FROM taken_names;
