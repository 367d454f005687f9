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

pub fn may_use_schema(schema: Oid, role: Oid) -> bool {
    let usage = pg_sys::ACL_USAGE as pg_sys::AclMode;
    // SAFETY: a catalog look-up by value.
    #[cfg(feature = "pg15")]
    let verdict = unsafe { pg_sys::pg_namespace_aclcheck(schema, role, usage) };
    // SAFETY: a catalog look-up by value.
    #[cfg(not(feature = "pg15"))]
    let verdict = unsafe { pg_sys::object_aclcheck(pg_sys::NamespaceRelationId, schema, role, usage) };
    verdict == pg_sys::AclResult::ACLCHECK_OK
}

pub fn is_built_in(object: Oid) -> bool {
    object.to_u32() < pg_sys::FirstNormalObjectId
}

/// A struct of the fixed columns of a system catalog.
pub trait Cached {
    const CACHE: pg_sys::SysCacheIdentifier::Type;
}

impl Cached for pg_sys::FormData_pg_class {
    const CACHE: pg_sys::SysCacheIdentifier::Type = pg_sys::SysCacheIdentifier::RELOID;
}

impl Cached for pg_sys::FormData_pg_operator {
    const CACHE: pg_sys::SysCacheIdentifier::Type = pg_sys::SysCacheIdentifier::OPEROID;
}

impl Cached for pg_sys::FormData_pg_proc {
    const CACHE: pg_sys::SysCacheIdentifier::Type = pg_sys::SysCacheIdentifier::PROCOID;
}

/// A row of a system catalog, as it is now.
pub fn cached<T: Cached>(key: Oid) -> Option<T> {
    // SAFETY: the row is released after it is copied. The copy is cut to it, since `T` may end in padding.
    unsafe {
        let row = pg_sys::SearchSysCache1(T::CACHE as i32, key.into()).as_mut()?;
        let columns = pg_sys::heap_tuple_get_struct::<u8>(row);
        let (mut copy, len) = (std::mem::zeroed::<T>(), row.t_len as usize - usize::from((*row.t_data).t_hoff));
        columns.copy_to_nonoverlapping((&raw mut copy).cast(), len.min(size_of::<T>()));
        pg_sys::ReleaseSysCache(row);
        Some(copy)
    }
}

/// The roles that a relation's list of privileges names as their holders.
pub fn grantees(relation: Oid) -> Vec<Oid> {
    let (cache, mut is_null) = (pg_sys::SysCacheIdentifier::RELOID as i32, false);
    // SAFETY: the column is an array of aclitem, which is read before the row is released.
    unsafe {
        let Some(row) = pg_sys::SearchSysCache1(cache, relation.into()).as_mut() else { return Vec::new() };
        let list = pg_sys::SysCacheGetAttr(cache, row, pg_sys::Anum_pg_class_relacl as i16, &mut is_null);
        let items = if is_null { Vec::new() } else { super::field::elements(list).1 };
        let roles = items.iter().flatten().map(|item| (*item.cast_mut_ptr::<pg_sys::AclItem>()).ai_grantee).collect();
        pg_sys::ReleaseSysCache(row);
        roles
    }
}
