//! What the filter needs of PostgreSQL that pgrx leaves unbound or that differs between versions.

use std::collections::BTreeSet;

use pgrx::pg_sys::{self, Oid};

use crate::pg::list::oids;
use crate::pg::relation::{ACCESS_SHARE, Relation};

unsafe extern "C-unwind" {
    fn find_inheritance_children_extended(
        parent: Oid,
        omit_detached: bool,
        lock: pg_sys::LOCKMODE,
        detached_exist: *mut bool,
        detached_xmin: *mut pg_sys::TransactionId,
    ) -> *mut pg_sys::List;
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

pub fn next_full_xid() -> u64 {
    // SAFETY: it only reads shared state, in recovery too.
    unsafe { pg_sys::ReadNextFullTransactionId().value }
}
