-- The library reads this table, by the names of it and its key, and by the order of its columns.
CREATE TABLE sketch_internal.renamed_enum (
  type    regtype PRIMARY KEY,
  renames integer NOT NULL
);
COMMENT ON TABLE sketch_internal.renamed_enum IS
  'how often a label of an enum has been renamed, which is part of the class of its values';
