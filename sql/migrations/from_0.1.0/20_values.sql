CREATE TABLE sketch_internal.renamed_enum (
  type    regtype PRIMARY KEY,
  renames integer NOT NULL
);
COMMENT ON TABLE sketch_internal.renamed_enum IS
  'how often a label of an enum has been renamed, which is part of the class of its values';
