//! PostgreSQL's lists, in which null is the empty one.

use pgrx::pg_sys::{List, ListCell, Oid};

/// # Safety
/// `list` is a list that outlives `'a`.
unsafe fn cells<'a>(list: *const List) -> &'a [ListCell] {
    // SAFETY: a list that is not null has `length` elements.
    unsafe { list.as_ref().map_or(&[], |list| std::slice::from_raw_parts(list.elements, list.length as usize)) }
}

/// # Safety
/// `list` is a list of pointers to `T` that outlives `'a`.
pub unsafe fn pointers<'a, T>(list: *const List) -> &'a [*mut T] {
    // SAFETY: the caller's promise. A cell is a union as wide as a pointer.
    unsafe {
        let cells = cells(list);
        std::slice::from_raw_parts(cells.as_ptr().cast(), cells.len())
    }
}

/// # Safety
/// `list` is a list of OIDs.
pub unsafe fn oids(list: *const List) -> Vec<Oid> {
    // SAFETY: the caller's promise.
    unsafe { cells(list).iter().map(|cell| cell.oid_value).collect() }
}
