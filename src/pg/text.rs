//! Text in the server's encoding, which need not be UTF-8. Each byte is held as one `char`, so none is lost, and every
//! server encoding leaves ASCII as it is.

use super::varlena;
use pgrx::pg_sys::{self, Datum, Oid};
use std::ffi::{CStr, CString, c_char};

pub fn held(bytes: &[u8]) -> String {
    bytes.iter().copied().map(char::from).collect()
}

/// # Safety
/// `text` is a C string.
pub unsafe fn held_c(text: *const c_char) -> String {
    // SAFETY: by this function's contract.
    held(unsafe { CStr::from_ptr(text) }.to_bytes())
}

pub fn c_string(text: &str) -> CString {
    CString::new(text.chars().map(|byte| byte as u8).collect::<Vec<_>>()).expect("text holds no NUL")
}

pub fn datum(text: &str) -> super::call::Returned {
    varlena::copy_of(c_string(text).as_bytes()).map(Some)
}

/// The value that a type's input function reads from some text.
pub fn parse(type_oid: Oid, text: &str) -> Datum {
    let (mut function, mut parameter) = (Oid::INVALID, Oid::INVALID);
    // SAFETY: an input function takes a C string, which it may keep a pointer into.
    unsafe {
        pg_sys::getTypeInputInfo(type_oid, &mut function, &mut parameter);
        pg_sys::OidInputFunctionCall(function, pg_sys::pstrdup(c_string(text).as_ptr()), parameter, -1)
    }
}

/// # Safety
/// `value` is of the type.
pub unsafe fn spell(type_oid: Oid, value: Datum) -> String {
    let (mut function, mut is_varlena) = (Oid::INVALID, false);
    // SAFETY: by this function's contract.
    unsafe {
        pg_sys::getTypeOutputInfo(type_oid, &mut function, &mut is_varlena);
        held_c(pg_sys::OidOutputFunctionCall(function, value))
    }
}

/// The name of a type as SQL, under any search_path and with no length implied.
pub fn type_sql(type_oid: Oid) -> String {
    let flags = pg_sys::FORMAT_TYPE_TYPEMOD_GIVEN | pg_sys::FORMAT_TYPE_FORCE_QUALIFY;
    // SAFETY: it returns a C string or raises.
    unsafe { held_c(pg_sys::format_type_extended(type_oid, -1, flags as u16)) }
}

/// # Safety
/// `name` is a C string, and `schema` exists.
pub unsafe fn qualified(schema: Oid, name: *const c_char) -> String {
    // SAFETY: by this function's contract.
    unsafe { held_c(pg_sys::quote_qualified_identifier(pg_sys::get_namespace_name(schema), name)) }
}

/// An operator as SQL, under any search_path.
pub fn operator_sql(operator: Oid) -> String {
    let row = super::names::cached::<pg_sys::FormData_pg_operator>(operator);
    let row = row.expect("the operator exists");
    // SAFETY: both names are C strings.
    unsafe {
        let schema = held_c(pg_sys::quote_identifier(pg_sys::get_namespace_name(row.oprnamespace)));
        format!("OPERATOR({schema}.{})", held_c(row.oprname.data.as_ptr()))
    }
}
