//! What the filter needs of PostgreSQL that pgrx leaves unbound or that differs between versions.

use std::collections::BTreeSet;
use std::ffi::c_void;

use pgrx::pg_guard;
use pgrx::pg_sys::{self, Node, Oid};

use crate::pg::list::oids;
use crate::pg::relation::{ACCESS_SHARE, Relation};

type Mutator = unsafe extern "C-unwind" fn(*mut Node, *mut c_void) -> *mut Node;

unsafe extern "C-unwind" {
    #[cfg_attr(not(feature = "pg15"), link_name = "expression_tree_mutator_impl")]
    fn expression_tree_mutator(node: *mut Node, mutator: Mutator, state: *mut c_void) -> *mut Node;

    fn find_inheritance_children_extended(
        parent: Oid,
        omit_detached: bool,
        lock: pg_sys::LOCKMODE,
        detached_exist: *mut bool,
        detached_xmin: *mut pg_sys::TransactionId,
    ) -> *mut pg_sys::List;
}

type Visitor<'a> = &'a mut dyn FnMut(*mut Node) -> Option<*mut Node>;

/// Copies an expression, outermost node first, putting what `visit` returns in a node's place.
///
/// # Safety
/// `tree` is an expression or null, and so is whatever `visit` returns.
pub unsafe fn rewrite(tree: *mut Node, mut visit: Visitor) -> *mut Node {
    #[pg_guard]
    unsafe extern "C-unwind" fn step(node: *mut Node, state: *mut c_void) -> *mut Node {
        // SAFETY: `state` is the visitor, which outlives the walk.
        unsafe { rewrite(node, *state.cast::<Visitor>()) }
    }
    if tree.is_null() {
        return tree;
    }
    visit(tree).unwrap_or_else(|| {
        let state = (&raw mut visit).cast();
        // SAFETY: the closure only calls PostgreSQL.
        unsafe { pg_sys::ffi::pg_guard_ffi_boundary(|| expression_tree_mutator(tree, step, state)) }
    })
}

pub struct Children {
    pub oids: Vec<Oid>,
    /// One of them is a partition that only older snapshots still see.
    pub is_one_detaching: bool,
}

/// Locks and lists a relation's children, as any snapshot may see them.
pub fn children(parent: Oid) -> Children {
    let mut is_one_detaching = false;
    let (flag, no_xid) = (&raw mut is_one_detaching, std::ptr::null_mut());
    // SAFETY: the last output is optional, and the result is a list of OIDs.
    let oids = unsafe {
        oids(pg_sys::ffi::pg_guard_ffi_boundary(|| {
            find_inheritance_children_extended(parent, false, ACCESS_SHARE, flag, no_xid)
        }))
    };
    Children { oids, is_one_detaching }
}

/// The children that a snapshot sees in pg_inherits, or with none, those that are there now.
pub fn children_seen_by(snapshot: Option<&pg_sys::SnapshotData>, parent: Oid) -> BTreeSet<u32> {
    const PG_INHERITS: u32 = 2611;
    const BY_PARENT: u32 = 2187;
    let catalog = Relation::open(PG_INHERITS.into(), pg_sys::AccessShareLock);
    let snapshot = snapshot.map_or(std::ptr::null_mut(), |snapshot| std::ptr::from_ref(snapshot).cast_mut());
    let (mut test, mut children) = (pg_sys::ScanKeyData::default(), BTreeSet::new());
    // SAFETY: the catalog's first two columns are the OIDs of the child and the parent.
    unsafe {
        let equal = pg_sys::BTEqualStrategyNumber as u16;
        pg_sys::ScanKeyInit(&mut test, 2, equal, pg_sys::F_OIDEQ.into(), parent.into());
        let scan = pg_sys::systable_beginscan(catalog.raw(), BY_PARENT.into(), true, snapshot, 1, &mut test);
        while let Some(row) = pg_sys::systable_getnext(scan).as_mut() {
            children.insert(*pg_sys::heap_tuple_get_struct::<u32>(row));
        }
        pg_sys::systable_endscan(scan);
    }
    children
}

/// A C array, which may be null when it is empty.
///
/// # Safety
/// `start` points to `length` values that outlive the slice.
pub unsafe fn slice<'a, T>(start: *const T, length: usize) -> &'a [T] {
    // SAFETY: the caller's promise.
    if length == 0 { &[] } else { unsafe { std::slice::from_raw_parts(start, length) } }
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

pub fn next_full_xid() -> u64 {
    // SAFETY: it only reads shared state, in recovery too.
    unsafe { pg_sys::ReadNextFullTransactionId().value }
}
