//! SketchScan: a scan of a heap table that filters rows and adds them to hll sketches in one loop.
//!
//! It stands where a partial aggregate over a sequential scan would, and gives the same partial states. PostgreSQL's
//! own nodes above it combine those across partitions and workers, and finish them.

mod executor;
mod groups;
mod heap;
mod job;
mod planner;
mod work;

use pgrx::{GucContext, GucFlags, GucRegistry, GucSetting};

static IS_ENABLED: GucSetting<bool> = GucSetting::<bool>::new(true);

pub fn install() {
    GucRegistry::define_bool_guc(
        c"pg_sketch.enable_scan",
        c"Lets the planner use SketchScan for hll aggregates over a table.",
        c"The results are the same either way.",
        &IS_ENABLED,
        GucContext::Userset,
        GucFlags::EXPLAIN,
    );
    planner::install();
}

sql_function! {
    /// The planner asks this for the cost of an add before it plans the aggregate. It has no answer, but the asking
    /// loads the library, so a connection's first query finds the hook in place.
    fn load_for_planning(_) {
        Ok(Some(pgrx::pg_sys::Datum::null()))
    }
}
