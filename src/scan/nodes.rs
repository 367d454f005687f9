//! Reading PostgreSQL's node trees.

use pgrx::pg_sys::{self, List, Node, NodeTag};

pub fn list_of<T>(items: impl IntoIterator<Item = *mut T>) -> *mut List {
    // SAFETY: null is the empty list.
    items.into_iter().fold(std::ptr::null_mut(), |list, item| unsafe { pg_sys::lappend(list, item.cast()) })
}

/// The node as a `T`, if it has this tag.
///
/// # Safety
/// `node` is a node that outlives `'a`, and `tag` is that of `T`.
pub unsafe fn downcast<'a, T>(node: *mut Node, tag: NodeTag) -> Option<&'a mut T> {
    // SAFETY: by this function's contract.
    unsafe { ((*node).type_ == tag).then(|| &mut *node.cast()) }
}
