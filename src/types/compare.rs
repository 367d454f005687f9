//! Comparing and hashing sketches by their bytes, for `=`, DISTINCT, GROUP BY and ORDER BY.

use super::generic::with_stored;
use crate::pg::call::Returned;
use crate::pg::varlena::Bytes;
use pgrx::IntoDatum;
use sketch_core::envelope::Stored;
use sketch_core::hash::xxh3;
use std::cmp::Ordering;

fn compare<R: IntoDatum>(a: Bytes, b: Bytes, answer: fn(Ordering) -> R) -> Returned {
    Ok(answer(with_stored(a, |a| with_stored(b, |b| Ok(a.bytes.cmp(b.bytes))))?).into_datum())
}

/// A sketch of 0.1.0 records no folding, so it differs in its header from one that is built again.
fn agree(a: &Stored, b: &Stored) -> bool {
    if a.bytes == b.bytes {
        return true;
    }
    let (mut ours, theirs) = (a.head.header, b.head.header);
    ours.layout == theirs.layout
        && ours.identity.admit(theirs.identity).is_ok()
        && a.pieces().flatten().eq(b.pieces().flatten())
}

sql_function! {
    fn agree(_, a: Bytes, b: Bytes) { Ok(with_stored(a, |a| with_stored(b, |b| Ok(agree(a, b))))?.into_datum()) }
    fn eq(_, a: Bytes, b: Bytes) { compare(a, b, Ordering::is_eq) }
    fn ne(_, a: Bytes, b: Bytes) { compare(a, b, Ordering::is_ne) }
    fn lt(_, a: Bytes, b: Bytes) { compare(a, b, Ordering::is_lt) }
    fn le(_, a: Bytes, b: Bytes) { compare(a, b, Ordering::is_le) }
    fn gt(_, a: Bytes, b: Bytes) { compare(a, b, Ordering::is_gt) }
    fn ge(_, a: Bytes, b: Bytes) { compare(a, b, Ordering::is_ge) }
    fn cmp(_, a: Bytes, b: Bytes) { compare(a, b, |ordering| ordering as i32) }
    fn hashcode(_, sketch: Bytes) { Ok(with_stored(sketch, |stored| Ok(xxh3(stored.bytes) as i32))?.into_datum()) }
}
