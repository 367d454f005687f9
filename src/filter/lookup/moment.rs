//! The state of the session that a look-up's preparations hold for.

use std::ffi::{CStr, CString};

use pgrx::PgSqlErrorCode;
use pgrx::pg_sys::{self, Oid, TransactionId};

use crate::filter::sys::{next_full_xid, slice};
use crate::filter::watch;
use crate::pg::error::raise_with;

// These run for each row, and cannot raise, so they are called without pgrx's guard.
unsafe extern "C" {
    fn ActiveSnapshotSet() -> bool;
    fn GetActiveSnapshot() -> pg_sys::Snapshot;
    fn GetUserId() -> Oid;
}

/// While this stays the same, so do the rows that the caller sees and the way to them.
pub struct Moment {
    pub role: Oid,
    activity: u64,
    search_path: CString,
    bounds: (TransactionId, TransactionId, pg_sys::CommandId),
    running: [Vec<TransactionId>; 2],
}

impl Moment {
    pub fn now() -> Moment {
        // SAFETY: both are copied at once, and the setting is never null.
        let (snapshot, search_path) = unsafe { (snapshot(), CStr::from_ptr(pg_sys::namespace_search_path)) };
        Moment {
            role: role(),
            activity: watch::activity(),
            search_path: search_path.to_owned(),
            bounds: (snapshot.xmin, snapshot.xmax, snapshot.curcid),
            running: running(snapshot).map(<[_]>::to_vec),
        }
    }

    pub fn is_now(&self) -> bool {
        // SAFETY: the snapshot is compared at once, and the setting is never null.
        let (snapshot, has_same_path) =
            unsafe { (snapshot(), libc::strcmp(self.search_path.as_ptr(), pg_sys::namespace_search_path) == 0) };
        self.activity == watch::activity()
            && self.bounds == (snapshot.xmin, snapshot.xmax, snapshot.curcid)
            && self.running == running(snapshot)
            && self.role == role()
            && has_same_path
    }
}

/// The active snapshot's xmin with its epoch, or none if only the table may answer:
/// under SERIALIZABLE a "no" must leave predicate locks for a later insert to conflict with.
pub fn full_xmin() -> Option<u64> {
    // SAFETY: a backend has one thread, and nothing here pops the snapshot.
    let (snapshot, is_serializable) = unsafe { (snapshot(), pg_sys::XactIsoLevel == pg_sys::XACT_SERIALIZABLE as i32) };
    if is_serializable || snapshot.snapshot_type != pg_sys::SnapshotType::SNAPSHOT_MVCC {
        return None;
    }
    let next = next_full_xid();
    next.checked_sub((next as u32).wrapping_sub(snapshot.xmin.into_inner()).into())
}

/// # Safety
/// The snapshot stays active for `'a`.
unsafe fn snapshot<'a>() -> &'a pg_sys::SnapshotData {
    // SAFETY: the snapshot is read only if there is one.
    unsafe {
        if !ActiveSnapshotSet() {
            raise_with(
                PgSqlErrorCode::ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
                "cannot look a key up without a snapshot",
                "Call the function from a query.",
            );
        }
        &*GetActiveSnapshot()
    }
}

fn running(snapshot: &pg_sys::SnapshotData) -> [&[TransactionId]; 2] {
    // SAFETY: a snapshot holds that many ids.
    unsafe { [slice(snapshot.xip, snapshot.xcnt as usize), slice(snapshot.subxip, snapshot.subxcnt as usize)] }
}

fn role() -> Oid {
    // SAFETY: it only reads a variable.
    unsafe { GetUserId() }
}
