//! pg_sketch: the part that runs inside PostgreSQL. The SQL that calls it is in `sql/`.

#[macro_use]
mod pg;
mod filter;
mod rollup;
mod scrub;
mod types;

pgrx::pg_module_magic!();
