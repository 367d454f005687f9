-- Every table in this schema is dumped, in no order that a foreign key to rollup could rely on. A rollup that is
-- dropped takes its rows from every table here that has a column rollup_id. Rows from an older dump lack the columns
-- added since, so each of those needs a default.

CREATE TABLE sketch_internal.rollup (
  id               serial PRIMARY KEY,
  name             text NOT NULL UNIQUE,
  source           regclass NOT NULL,
  time_type        regtype NOT NULL,
  -- The name of its calendar, which carries the start of the week wherever the zone goes.
  time_zone        text NOT NULL,
  predicate        text,
  lateness         interval NOT NULL,
  source_retention interval,
  max_groups       integer NOT NULL,
  watermark        timestamptz NOT NULL DEFAULT '-infinity',
  horizon          timestamptz NOT NULL DEFAULT '-infinity',
  refreshed_at     timestamptz,
  refresh_duration interval,
  -- It came from a dump, and may not be whole yet.
  is_arriving      boolean NOT NULL DEFAULT false,
  -- Until it is, some of its tables and those of its source, each with a number of rows that it must have.
  awaited_rows     jsonb,
  -- What an integer time column counts.
  time_unit        text
);
COMMENT ON TABLE sketch_internal.rollup IS
  'a row for each rollup; whoever changes a rollup''s buckets holds the lock on it';

CREATE TABLE sketch_internal.level (
  rollup_id integer,
  number    integer,
  name      text NOT NULL,
  width     interval NOT NULL,
  retention interval,
  kept      tstzmultirange NOT NULL DEFAULT '{[-infinity,infinity)}',
  PRIMARY KEY (rollup_id, number)
);
COMMENT ON TABLE sketch_internal.level IS
  'the levels of a rollup, finest first, and the times that retention has left in each';

CREATE TABLE sketch_internal.dimension (
  rollup_id  integer,
  number     integer,
  name       text NOT NULL,
  expression text,
  PRIMARY KEY (rollup_id, number)
);
COMMENT ON TABLE sketch_internal.dimension IS 'the dimensions of a rollup; number n is stored as column dn';

-- Its rows are code, in rollup/42_kinds.sql. No column has a default, and a NULL only withholds something.
-- In the templates, %1$s is a column, %2$L the measure's parameter and %3$s the extension's schema.
CREATE TABLE sketch_internal.measure_kind (
  kind                text PRIMARY KEY,
  -- It is stored with a checksum.
  is_sketch           boolean NOT NULL,
  -- A type of anyelement is that of the input, with its collation.
  stored_type         text NOT NULL,
  build_sql           text NOT NULL,
  merge_sql           text NOT NULL,
  -- The column in the views of numbers, and in those of sketches.
  number_prefix       text NOT NULL,
  number_type         text NOT NULL,
  number_sql          text NOT NULL,
  sketch_prefix       text NOT NULL,
  number_comment      text NOT NULL,
  sketch_comment      text NOT NULL,
  -- It has values of rows in the clear, and so is NULL under a grant without top_values.
  number_shows_values boolean NOT NULL,
  sketch_shows_values boolean NOT NULL,
  is_keyed            boolean NOT NULL,
  -- Its number counts distinct values, and so can size a group.
  counts_distinct     boolean NOT NULL,
  -- So a row that moves can be taken back.
  adds_up             boolean NOT NULL,
  -- Whether %1$s and %2$s, both stored, can stand for the same rows.
  agree_sql           text NOT NULL,
  -- A list of exact, estimate, z_score, bytes, is_outlier and what differs. %1$s is the measure's number: of one group,
  -- mN is the value from the source, xN the exact distinct count, and sN the stored value, or NULL if that is damaged.
  judge_sql           text NOT NULL,
  -- An erasure can name its subject by the input.
  names_subject       boolean NOT NULL,
  -- False only if the subject %2$s is not in the sketch %1$s. Without it, no one is ruled out.
  may_hold_sql        text,
  -- How a check builds it, if not as a refresh does.
  replay_sql          text,
  -- The built-in aggregate with which a query merges it, and so can read totals.
  merged_by           text,
  -- A function of sketch_internal that gives the expression for a column, or refuses its type.
  input_function      text,
  -- Brings a stored value to a lower parameter. Without it, a change of the parameter starts the measure anew.
  lower_sql           text
);
COMMENT ON TABLE sketch_internal.measure_kind IS 'all that differs between kinds of measure';

CREATE TABLE sketch_internal.measure (
  rollup_id  integer,
  number     integer,
  name       text NOT NULL,
  kind       text NOT NULL REFERENCES sketch_internal.measure_kind,
  expression text,
  parameter  text,
  parsed_by  text,
  PRIMARY KEY (rollup_id, number)
);
COMMENT ON TABLE sketch_internal.measure IS
  'the measures of a rollup; number n is stored as column mn, and m0 is the row count';

CREATE TABLE sketch_internal.bucket (
  rollup_id integer,
  level     integer,
  starts    timestamptz,
  ends      timestamptz NOT NULL,
  version   bigint NOT NULL,
  events    bigint NOT NULL,
  overflows boolean NOT NULL,
  built_at  timestamptz NOT NULL,
  PRIMARY KEY (rollup_id, level, starts)
);
CREATE INDEX bucket_overflows ON sketch_internal.bucket (rollup_id, level, starts) WHERE overflows;
COMMENT ON TABLE sketch_internal.bucket IS
  'each bucket that holds or once held events; its version rises whenever it is written';

CREATE TABLE sketch_internal.correction (
  rollup_id     integer,
  level         integer,
  starts        timestamptz,
  version       bigint,
  events_before bigint NOT NULL,
  events_after  bigint NOT NULL,
  mended_at     timestamptz NOT NULL,
  PRIMARY KEY (rollup_id, level, starts, version)
);
COMMENT ON TABLE sketch_internal.correction IS 'each change to a final bucket, at the finest level that keeps it';

CREATE TABLE sketch_internal.source_tree (
  rollup_id integer PRIMARY KEY,
  -- Only the update from 0.1.0 fills these, which DDL that waits behind it goes on to read.
  members   regclass[] NOT NULL DEFAULT '{}',
  departed  regclass[] NOT NULL DEFAULT '{}',
  -- The kinds of part that a backend has dropped as a restore does, each after its process id.
  dropped   text[] NOT NULL DEFAULT '{}'
);
COMMENT ON TABLE sketch_internal.source_tree IS
  'what a restore has dropped of a rollup; a dump ends each with this row';

CREATE TABLE sketch_internal.reader (
  rollup_id      integer,
  role           regrole,
  filter         jsonb NOT NULL,
  min_group_size integer,
  sized_by       integer[] NOT NULL,
  sketches       boolean NOT NULL,
  top_values     boolean NOT NULL,
  PRIMARY KEY (rollup_id, role)
);
COMMENT ON TABLE sketch_internal.reader IS
  'what sketch.grant_reader gave; sized_by lists the measures that min_group_size applies to';

CREATE TABLE sketch_internal.hash_key (
  rollup_id integer,
  starts    timestamptz,
  secret    text NOT NULL,
  PRIMARY KEY (rollup_id, starts)
);
COMMENT ON TABLE sketch_internal.hash_key IS
  'the key for the events from a time up to that of the next key; events before the first are hashed without one';

-- PL/pgSQL would not let a parameter and a result column share a name.
CREATE TYPE sketch.plan_piece AS (level text, starts timestamptz, ends timestamptz);
COMMENT ON TYPE sketch.plan_piece IS 'a row of sketch.plan';

CREATE TYPE sketch_internal.front AS (
  kind text, id oid, identity text, owner oid, namespace oid, rollup text, level integer, wants_sketches boolean,
  is_former boolean
);
COMMENT ON TYPE sketch_internal.front IS
  'a view or function through which users read a rollup; the _between function and its view have no level; '
  'a former one has the columns of before a change, for what could not move to its successor';
