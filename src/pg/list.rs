//! PostgreSQL's nodes, and its lists, in which null is the empty one.

use pgrx::pg_sys::{self, List, ListCell, Node, NodeTag, Oid};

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

/// # Safety
/// `list` is a list of integers.
pub unsafe fn integers(list: *const List) -> Vec<i32> {
    // SAFETY: the caller's promise.
    unsafe { cells(list).iter().map(|cell| cell.int_value).collect() }
}

pub fn list_of_integers(items: impl IntoIterator<Item = i32>) -> *mut List {
    // SAFETY: null is the empty list.
    items.into_iter().fold(std::ptr::null_mut(), |list, item| unsafe { pg_sys::lappend_int(list, item) })
}

pub fn list_of<T>(items: impl IntoIterator<Item = *mut T>) -> *mut List {
    // SAFETY: null is the empty list.
    items.into_iter().fold(std::ptr::null_mut(), |list, item| unsafe { pg_sys::lappend(list, item.cast()) })
}

/// The node as a `T`, if it has this tag.
///
/// # Safety
/// `node` is a node that outlives `'a`, and `tag` is that of `T`.
pub unsafe fn downcast<'a, T>(node: *mut Node, tag: NodeTag) -> Option<&'a T> {
    // SAFETY: by this function's contract.
    unsafe { ((*node).type_ == tag).then(|| &*node.cast()) }
}

/// A C array, which may be null when it is empty.
///
/// # Safety
/// `start` points to `length` values that outlive the slice.
pub unsafe fn slice<'a, T>(start: *const T, length: usize) -> &'a [T] {
    // SAFETY: the caller's promise.
    if length == 0 { &[] } else { unsafe { std::slice::from_raw_parts(start, length) } }
}
