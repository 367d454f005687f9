//! Comparing and hashing sketches by their bytes, for `=`, DISTINCT, GROUP BY and ORDER BY.

use super::generic::with_stored;
use crate::pg::call::{Call, Returned};
use pgrx::IntoDatum;
use sketch_core::hash::xxh3;
use std::cmp::Ordering;

fn compare<R: IntoDatum>(call: Call, answer: fn(Ordering) -> R) -> Returned {
    let ordering = with_stored(call, 0, |first| with_stored(call, 1, |second| Ok(first.bytes.cmp(second.bytes))))?;
    Ok(ordering.flatten().map(answer).into_datum())
}

sql_function! {
    fn eq(call) { compare(call, Ordering::is_eq) }
    fn ne(call) { compare(call, Ordering::is_ne) }
    fn lt(call) { compare(call, Ordering::is_lt) }
    fn le(call) { compare(call, Ordering::is_le) }
    fn gt(call) { compare(call, Ordering::is_gt) }
    fn ge(call) { compare(call, Ordering::is_ge) }
    fn cmp(call) { compare(call, |ordering| ordering as i32) }
    fn hashcode(call) { Ok(with_stored(call, 0, |stored| Ok(xxh3(stored.bytes) as i32))?.into_datum()) }
}
