//! pg_sketch: the part that runs inside PostgreSQL. The SQL that calls it is in `sql/`.

#[macro_use]
mod pg;
mod filter;
mod rollup;
mod scan;
mod scrub;
mod types;

pgrx::pg_module_magic!();

sql_function! {
    fn library_version(_) {
        pg::varlena::copy_of(env!("CARGO_PKG_VERSION").as_bytes()).map(Some)
    }
}

#[pgrx::pg_guard]
pub extern "C-unwind" fn _PG_init() {
    pg::error::turn_off_backtraces();
    rollup::install();
    scan::install();
}
