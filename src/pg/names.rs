//! Names from the catalogs, for messages.

use std::ffi::{CStr, c_char};

use pgrx::pg_sys::{self, Oid};

/// # Safety
/// `text` is a C string, or null for an empty one.
pub unsafe fn string(text: *const c_char) -> String {
    // SAFETY: the caller's promise.
    if text.is_null() { String::new() } else { unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned() }
}

pub fn type_name(oid: Oid) -> String {
    // SAFETY: it returns a C string or raises.
    unsafe { string(pg_sys::format_type_be(oid)) }
}
