-- Each subject has two rows, so that DDL, which writes the present one, does not wait for a refresh.
CREATE TABLE sketch_internal.meaning (
  rollup_id  integer,
  subject    text CHECK (subject IN ('definitions', 'zone')),
  is_history boolean,
  hash       bigint NOT NULL,
  detail     jsonb NOT NULL,
  -- Definitions hold OIDs and parse trees, which a restore or pg_upgrade makes anew.
  taken_in   text,
  -- A connection keeps the rules that it first read, so it may note a wall-clock time this far from where it now lies.
  slack      interval,
  PRIMARY KEY (rollup_id, subject, is_history)
);
COMMENT ON TABLE sketch_internal.meaning IS
  'what the buckets of a rollup depend on besides its rows: behind the horizon (is_history), and ahead of it';
