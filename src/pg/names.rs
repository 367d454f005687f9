//! Names from the catalogs.

use std::ffi::{CStr, c_char};

use pgrx::pg_sys::{self, Oid};

use super::relation::catalog_row;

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

/// The extension that a type belongs to, or "", and its bare name. Unlike `type_name`, no setting changes them.
pub fn extension_and_name(type_oid: Oid) -> (String, String) {
    // SAFETY: catalog look-ups, and the row is pg_type's. A type in no extension gives a null name.
    unsafe {
        let extension = pg_sys::get_extension_name(pg_sys::getExtensionOfObject(pg_sys::TypeRelationId, type_oid));
        let (catalog, index) = (pg_sys::TypeRelationId, pg_sys::TypeOidIndexId.into());
        let name = catalog_row(catalog, index, type_oid, std::ptr::null_mut(), |row| {
            string(row.fixed_columns::<pg_sys::FormData_pg_type>().typname.data.as_ptr())
        });
        (string(extension), name.unwrap_or_default())
    }
}
