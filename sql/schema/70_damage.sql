-- The quarantine.

CREATE TABLE sketch_internal.damage (
  id            bigserial PRIMARY KEY,
  relation      regclass NOT NULL,
  index_name    text,
  key           jsonb,
  row_id        tid,
  row_version   xid,
  column_name   text,
  failure       text NOT NULL,
  page          bigint,
  stored_crc    bigint,
  computed_crc  bigint,
  detail        text NOT NULL,
  bytes         bytea,
  -- PostgreSQL itself cannot read the value.
  is_unreadable boolean NOT NULL,
  -- The row is safe to update or delete.
  is_row_sound  boolean NOT NULL,
  rollup_id     integer,
  level         integer,
  bucket        timestamptz,
  -- A digest of what tells this entry from the table's others, from one scrub to the next.
  place         bytea NOT NULL,
  found_at      timestamptz NOT NULL,
  seen_at       timestamptz NOT NULL,
  state         text NOT NULL CHECK (state IN ('open', 'abandoned', 'repaired', 'gone')),
  attempts      integer NOT NULL,
  problem       text,
  closed_at     timestamptz
);
CREATE UNIQUE INDEX damage_unrepaired ON sketch_internal.damage (relation, place) WHERE closed_at IS NULL;
CREATE INDEX damage_unsound ON sketch_internal.damage (rollup_id) WHERE closed_at IS NULL AND NOT is_row_sound;
COMMENT ON TABLE sketch_internal.damage IS 'each damaged value that a scrub has found, with its bytes and its fate';

CREATE TYPE sketch.damage AS (
  relation regclass, index_name text, rollup text, level text, key jsonb, row_id tid, row_version xid,
  column_name text, failure text, page bigint, stored_crc bigint, computed_crc bigint, detail text
);
COMMENT ON TYPE sketch.damage IS 'where a damaged value is, and what is wrong with it';

CREATE TYPE sketch_internal.finding AS (
  row_id tid, row_version xid, attnum integer, failure text, page bigint, stored_crc bigint, computed_crc bigint,
  detail text, bytes bytea, is_unreadable boolean, sound_columns integer
);
COMMENT ON TYPE sketch_internal.finding IS
  'a damaged value, row or page; if the row is unsafe to change, sound_columns says how many can be read';
