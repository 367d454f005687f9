//! The access method. It has no scan functions, so the planner never chooses it.

use std::ffi::c_void;

use pgrx::{PgBox, pg_guard, pg_sys};

use super::storage::Storage;
use super::sys::next_full_xid;
use super::{build, insert, options};

sql_function! {
    fn bloom_filter_handler(_call) {
        // SAFETY: a routine that is all zeroes claims no ability.
        let mut routine = unsafe {
            PgBox::<pg_sys::IndexAmRoutine>::alloc_node(pg_sys::NodeTag::T_IndexAmRoutine)
        };
        routine.amcanmulticol = true;
        routine.ambuild = Some(build::build);
        routine.ambuildempty = Some(build::build_empty);
        routine.ambuildphasename = Some(build::phase_name);
        routine.aminsert = Some(insert::insert);
        routine.ambulkdelete = Some(bulk_delete);
        routine.amvacuumcleanup = Some(vacuum_cleanup);
        routine.amcostestimate = Some(estimate_cost);
        routine.amoptions = Some(options::parse);
        routine.amvalidate = Some(validate_operator_class);
        Ok(Some(routine.into_pg().into()))
    }
}

/// Keys are never deleted, so VACUUM has nothing to do here.
///
/// A concurrent build calls this too, after taking the snapshot by which it adds the rows that it
/// missed. A row deleted before then is never added, though a standby's snapshot may still see it.
#[pg_guard]
unsafe extern "C-unwind" fn bulk_delete(
    info: *mut pg_sys::IndexVacuumInfo,
    stats: *mut pg_sys::IndexBulkDeleteResult,
    _is_dead: pg_sys::IndexBulkDeleteCallback,
    _state: *mut c_void,
) -> *mut pg_sys::IndexBulkDeleteResult {
    // SAFETY: PostgreSQL passes an open index.
    unsafe {
        let index = (*info).index;
        let in_vacuum = (*pg_sys::MyProc).statusFlags & pg_sys::PROC_IN_VACUUM as u8 != 0;
        if !(*(*index).rd_index).indisvalid && !in_vacuum {
            Storage::new(index).revise(|meta| meta.trusted_from = next_full_xid());
        }
    }
    stats
}

extern "C-unwind" fn vacuum_cleanup(
    _info: *mut pg_sys::IndexVacuumInfo,
    stats: *mut pg_sys::IndexBulkDeleteResult,
) -> *mut pg_sys::IndexBulkDeleteResult {
    stats
}

/// The planner requires this, though it has no use for a path that cannot be scanned.
unsafe extern "C-unwind" fn estimate_cost(
    _planner: *mut pg_sys::PlannerInfo,
    _path: *mut pg_sys::IndexPath,
    _loops: f64,
    startup_cost: *mut f64,
    total_cost: *mut f64,
    selectivity: *mut f64,
    correlation: *mut f64,
    pages: *mut f64,
) {
    // SAFETY: PostgreSQL passes a place for each.
    unsafe { (*startup_cost, *total_cost, *selectivity, *correlation, *pages) = (1e10, 1e10, 1.0, 0.0, 1.0) }
}

/// An operator class supplies nothing to this method, so none can be wrong.
extern "C-unwind" fn validate_operator_class(_class: pg_sys::Oid) -> bool {
    true
}
