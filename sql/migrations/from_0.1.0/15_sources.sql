CREATE TABLE sketch_internal.member (
  rollup_id integer,
  relation  regclass,
  has_left  boolean NOT NULL,
  PRIMARY KEY (rollup_id, relation)
);
COMMENT ON TABLE sketch_internal.member IS 'a source with its descendants, and the tables that were detached from it';

CREATE TABLE sketch_internal.barrier (rollup_id integer NOT NULL) USING heap;
COMMENT ON TABLE sketch_internal.barrier IS
  'DDL that snapshots do not hide has changed a rollup or its source, which an older snapshot must not read';

CREATE TABLE sketch_internal.reject (
  rollup_id    integer,
  at           timestamptz,
  digest       text,
  is_dismissed boolean NOT NULL,
  copies       bigint NOT NULL,
  PRIMARY KEY (rollup_id, at, digest)
);
COMMENT ON TABLE sketch_internal.reject IS
  'where a refresh has left out a row on which an expression raised; the row itself is read from the source';

CREATE TABLE sketch_internal.restated (rollup_id integer NOT NULL, at timestamptz NOT NULL);
CREATE INDEX restated_at ON sketch_internal.restated (rollup_id, at);
COMMENT ON TABLE sketch_internal.restated IS
  'the times of expired rows that an update has given another group, sum or time than they are counted with';

CREATE TABLE sketch_internal.dismissal (
  rollup_id    integer NOT NULL,
  first_at     timestamptz NOT NULL,
  last_at      timestamptz NOT NULL,
  rows         bigint NOT NULL,
  dismissed_at timestamptz NOT NULL,
  dismissed_by text NOT NULL
);
COMMENT ON TABLE sketch_internal.dismissal IS 'each call of sketch.dismiss_rejects that found some';

CREATE TABLE sketch_internal.late_change (
  rollup_id  integer NOT NULL,
  starts     timestamptz NOT NULL,
  rows       bigint NOT NULL,
  has_moved  boolean NOT NULL,
  changed_at timestamptz NOT NULL
);
COMMENT ON TABLE sketch_internal.late_change IS 'updates behind the horizon that were let through, by finest bucket';

INSERT INTO sketch_internal.member
SELECT rollup_id, unnest(members), false FROM sketch_internal.source_tree
UNION SELECT rollup_id, unnest(departed), true FROM sketch_internal.source_tree;

ALTER TABLE sketch_internal.source_tree ADD dropped text[] NOT NULL DEFAULT '{}';
COMMENT ON TABLE sketch_internal.source_tree IS
  'what a restore has dropped of a rollup; a dump ends each with this row';
