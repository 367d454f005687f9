//! The state of the session that a look-up's preparations hold for.

use std::ffi::{CStr, CString};

use pgrx::pg_sys::{self, Oid};

use super::snapshot::{Seen, active};
use crate::filter::watch;

unsafe extern "C" {
    // It runs for each row, and only reads a variable, so it is called without pgrx's guard.
    safe fn GetUserId() -> Oid;
}

/// While this stays the same, so do the rows that the caller sees and the way to them.
pub struct Moment {
    pub role: Oid,
    activity: u64,
    search_path: CString,
    command: pg_sys::CommandId,
    seen: Seen,
}

impl Moment {
    pub fn now() -> Moment {
        // SAFETY: both are copied at once, and the setting is never null.
        let (snapshot, search_path) = unsafe { (active(), CStr::from_ptr(pg_sys::namespace_search_path)) };
        Moment {
            role: GetUserId(),
            activity: watch::activity(),
            search_path: search_path.to_owned(),
            command: snapshot.curcid,
            seen: Seen::by(snapshot),
        }
    }

    pub fn is_now(&self) -> bool {
        // SAFETY: the snapshot is compared at once, and the setting is never null.
        let (snapshot, has_same_path) =
            unsafe { (active(), libc::strcmp(self.search_path.as_ptr(), pg_sys::namespace_search_path) == 0) };
        self.activity == watch::activity()
            && self.command == snapshot.curcid
            && self.seen.is_that_of(snapshot)
            && self.role == GetUserId()
            && has_same_path
    }
}
