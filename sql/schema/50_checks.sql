-- What reconciliation has found, and the ledger.

CREATE TABLE sketch_internal.group_check (
  rollup_id  integer NOT NULL,
  level      integer NOT NULL,
  starts     timestamptz NOT NULL,
  dimensions jsonb,
  measure    integer NOT NULL,
  exact      numeric,
  estimate   numeric,
  z_score    double precision,
  events     bigint,
  bytes      integer,
  verdict    text NOT NULL,
  problem    text,
  version    bigint,
  checked_at timestamptz NOT NULL
);
CREATE INDEX group_check_bucket ON sketch_internal.group_check (rollup_id, level, starts);
COMMENT ON TABLE sketch_internal.group_check IS
  'what the last check of each bucket found, by group and measure; a row without dimensions is about the whole bucket';

CREATE TABLE sketch_internal.bucket_check (
  rollup_id   integer,
  level       integer,
  starts      timestamptz,
  checked_at  timestamptz NOT NULL,
  is_mismatch boolean NOT NULL,
  has_outlier boolean NOT NULL,
  PRIMARY KEY (rollup_id, level, starts)
);
CREATE INDEX bucket_check_mismatches ON sketch_internal.bucket_check (rollup_id) WHERE is_mismatch;
COMMENT ON TABLE sketch_internal.bucket_check IS
  'the last check of each bucket; a mismatch stays open until a later check passes';

CREATE TABLE sketch_internal.drift (
  rollup_id        integer,
  checked_at       timestamptz,
  level            integer,
  measure          integer,
  buckets          bigint NOT NULL,
  empty_buckets    bigint NOT NULL,
  groups           bigint NOT NULL,
  mismatches       bigint NOT NULL,
  outliers         bigint NOT NULL,
  mean_error       double precision,
  max_error        double precision,
  bias             double precision,
  duplicate_rate   double precision,
  mean_bytes       integer,
  refresh_duration interval,
  PRIMARY KEY (rollup_id, checked_at, level, measure)
);
COMMENT ON TABLE sketch_internal.drift IS 'a summary of each reconciliation, by level and sketch column';

CREATE TABLE sketch_internal.ledger (
  id           bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
  of_rollup    integer NOT NULL,
  rollup       text NOT NULL,
  owner        text NOT NULL,
  column_name  text NOT NULL,
  starts       timestamptz NOT NULL,
  ends         timestamptz NOT NULL,
  group_by     text[] NOT NULL,
  dimensions   jsonb NOT NULL,
  exact        bigint NOT NULL,
  events       bigint NOT NULL,
  revision     integer NOT NULL,
  supersedes   bigint UNIQUE,
  certified_at timestamptz NOT NULL,
  certified_by text NOT NULL
);
CREATE INDEX ledger_period ON sketch_internal.ledger (rollup, starts, ends);
COMMENT ON TABLE sketch_internal.ledger IS 'certified counts; they outlive their rollup';
