//! Aggregates that keep one value of any type: the first, or the least or greatest in that type's own order.

use crate::pg::call::{Call, Word};
use crate::pg::error::Refusal;
use crate::pg::names::type_name;
use pgrx::PgSqlErrorCode::ERRCODE_UNDEFINED_FUNCTION;
use pgrx::pg_sys::{self, Datum, Oid};

/// Of the two arguments of a call.
fn is_less(call: Call, a: Datum, b: Datum) -> bool {
    let of_type = call.arg_type(0);
    // SAFETY: an entry of the type cache is never freed, and both values are of its type.
    unsafe {
        let compare =
            &mut (*pg_sys::lookup_type_cache(of_type, pg_sys::TYPECACHE_CMP_PROC_FINFO as i32)).cmp_proc_finfo;
        if compare.fn_oid == Oid::INVALID {
            Refusal::new(ERRCODE_UNDEFINED_FUNCTION, format!("type {} has no order", type_name(of_type))).raise();
        }
        i32::of(pg_sys::FunctionCall2Coll(compare, call.collation(), a, b)) < 0
    }
}

sql_function! {
    fn first_step(_, kept: Datum) {
        Ok(Some(kept))
    }

    fn min_step(call, kept: Datum, value: Datum) {
        Ok(Some(if is_less(call, value, kept) { value } else { kept }))
    }

    fn max_step(call, kept: Datum, value: Datum) {
        Ok(Some(if is_less(call, kept, value) { value } else { kept }))
    }
}
