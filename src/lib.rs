//! pg_sketch: the part that runs inside PostgreSQL. The SQL that calls it is in `sql/`.

#[macro_use]
mod pg;
mod filter;
mod rollup;
mod scan;
mod scrub;
mod types;

pgrx::pg_module_magic!();

#[pgrx::pg_guard]
pub extern "C-unwind" fn _PG_init() {
    scan::install();
}
