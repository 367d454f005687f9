-- The evidence of erasures.

CREATE TABLE sketch_internal.erasure (
  id                bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
  of_rollup         integer NOT NULL,
  owner             text NOT NULL,
  rollup            text NOT NULL,
  column_name       text NOT NULL,
  reference         text,
  erased_at         timestamptz NOT NULL,
  erased_by         text NOT NULL,
  rollups           text[] NOT NULL,
  rows_deleted      bigint NOT NULL,
  buckets_rebuilt   bigint NOT NULL,
  buckets_replayed  bigint NOT NULL,
  buckets_dropped   bigint NOT NULL,
  rows_left         bigint NOT NULL,
  buckets_left      bigint NOT NULL,
  ledger_entries    bigint NOT NULL
);
COMMENT ON TABLE sketch_internal.erasure IS 'the evidence of each erasure, without its subject; it outlives its rollup';

CREATE TABLE sketch_internal.erasure_bucket (
  erasure   bigint,
  of_rollup integer,
  owner     text NOT NULL,
  rollup    text NOT NULL,
  level     text,
  bucket    timestamptz,
  outcome   text NOT NULL,
  PRIMARY KEY (erasure, of_rollup, level, bucket)
);
COMMENT ON TABLE sketch_internal.erasure_bucket IS 'the buckets that an erasure could not rebuild';

CREATE TYPE sketch_internal.subject AS (name text, formula text, equals text, literal text);
COMMENT ON TYPE sketch_internal.subject IS
  'whom to erase: the rows in which a formula over the source equals a typed literal';
