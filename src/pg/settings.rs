//! Changing settings for the length of some work.

use pgrx::pg_sys;
use std::ffi::CStr;

/// Returns the level to pass to `AtEOXact_GUC` when the work is done. After an error, the abort undoes the changes.
pub fn pin(settings: &[(&CStr, &CStr)]) -> i32 {
    let (from, source) = (pg_sys::GucContext::PGC_USERSET, pg_sys::GucSource::PGC_S_SESSION);
    let action = pg_sys::GucAction::GUC_ACTION_SAVE;
    // SAFETY: this is what a function's SET clause does, which a parallel worker may do too.
    unsafe {
        let level = pg_sys::NewGUCNestLevel();
        for (name, value) in settings {
            pg_sys::set_config_option(name.as_ptr(), value.as_ptr(), from, source, action, true, 0, false);
        }
        level
    }
}
