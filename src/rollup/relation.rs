//! Reading and appending to heap tables directly, which needs no privilege and runs no user's code.

use crate::pg::error::raise_with;
use crate::pg::varlena;
use pgrx::pg_sys::{self, Datum, Oid};
use pgrx::{PgSqlErrorCode, PgTupleDesc};
use std::num::NonZeroUsize;

/// An open relation. Its lock lasts until the transaction ends.
pub struct Table(pg_sys::Relation);

impl Drop for Table {
    fn drop(&mut self) {
        // SAFETY: `open` opened it. After an error, the abort closes it.
        unsafe {
            if !std::thread::panicking() {
                pg_sys::relation_close(self.0, pg_sys::NoLock as i32);
            }
        }
    }
}

impl Table {
    pub fn open(oid: Oid, lock: u32) -> Self {
        // SAFETY: it raises an error if there is no such relation.
        Self(unsafe { pg_sys::relation_open(oid, lock as i32) })
    }

    /// A rollup's own table. Its owner could have altered it, so its columns are checked before each use.
    pub fn open_checked(oid: Oid, lock: u32, types: &[Oid]) -> Self {
        let table = Self::open(oid, lock);
        // SAFETY: the relation is open.
        let columns = unsafe { PgTupleDesc::from_pg_unchecked((*table.0).rd_att) };
        if !columns.iter().map(|column| column.atttypid).eq(types.iter().copied()) {
            table.refuse("its columns have changed");
        }
        table.require_heap();
        table
    }

    pub fn raw(&self) -> pg_sys::Relation {
        self.0
    }

    pub fn name(&self) -> String {
        // SAFETY: the relation is open, and a name ends in NUL.
        unsafe { std::ffi::CStr::from_ptr((*(*self.0).rd_rel).relname.data.as_ptr()) }.to_string_lossy().into_owned()
    }

    pub fn refuse(&self, reason: &str) -> ! {
        let message = format!("a rollup cannot use relation \"{}\", because {reason}", self.name());
        raise_with(PgSqlErrorCode::ERRCODE_WRONG_OBJECT_TYPE, message, "Undo the change, or drop the rollup.")
    }

    fn require_heap(&self) {
        // SAFETY: the relation is open.
        if unsafe { (*self.0).rd_tableam != pg_sys::GetHeapamTableAmRoutine() } {
            self.refuse("it is not a heap table");
        }
    }

    /// # Safety
    /// The table came from `open_checked`, and `values` are of those types.
    pub unsafe fn append(&self, values: impl Iterator<Item = Option<Datum>>) {
        let (mut values, mut nulls): (Vec<_>, Vec<_>) =
            values.map(|value| (value.unwrap_or(Datum::null()), value.is_none())).unzip();
        // SAFETY: by this function's contract.
        unsafe {
            let tuple = pg_sys::heap_form_tuple((*self.0).rd_att, values.as_mut_ptr(), nulls.as_mut_ptr());
            pg_sys::simple_heap_insert(self.0, tuple);
            pg_sys::heap_freetuple(tuple);
        }
    }

    /// Visits every row that is committed by now, whatever the isolation level, and this transaction's own.
    pub fn scan_latest(&self, visit: impl FnMut(Row)) {
        // SAFETY: the snapshot is registered for as long as it is used.
        unsafe {
            let snapshot = pg_sys::RegisterSnapshot(pg_sys::GetLatestSnapshot());
            let bulk = pg_sys::ScanOptions::SO_ALLOW_PAGEMODE | pg_sys::ScanOptions::SO_ALLOW_STRAT;
            self.scan(snapshot, bulk, visit);
            pg_sys::UnregisterSnapshot(snapshot);
        }
    }

    /// Also visits the rows of transactions in progress.
    pub fn scan_dirty(&self, visit: impl FnMut(Row)) {
        let mut dirty =
            pg_sys::SnapshotData { snapshot_type: pg_sys::SnapshotType::SNAPSHOT_DIRTY, ..Default::default() };
        // SAFETY: the snapshot outlives the scan.
        unsafe { self.scan(&mut dirty, 0, visit) }
    }

    unsafe fn scan(&self, snapshot: pg_sys::Snapshot, options: u32, mut visit: impl FnMut(Row)) {
        self.require_heap();
        let (options, no_keys) = (options | pg_sys::ScanOptions::SO_TYPE_SEQSCAN, std::ptr::null_mut());
        // SAFETY: the table is an open heap, and each tuple stays pinned until the next is fetched.
        unsafe {
            let scan = pg_sys::heap_beginscan(self.0, snapshot, 0, no_keys, std::ptr::null_mut(), options);
            loop {
                let tuple = pg_sys::heap_getnext(scan, pg_sys::ScanDirection::ForwardScanDirection);
                if tuple.is_null() {
                    break;
                }
                visit(Row::new(tuple, self.0));
            }
            pg_sys::heap_endscan(scan);
        }
    }
}

#[derive(Clone, Copy)]
pub struct Row {
    tuple: pg_sys::HeapTuple,
    columns: pg_sys::TupleDesc,
}

impl Row {
    /// # Safety
    /// The tuple is a row of the open relation, and both outlive the `Row`.
    pub unsafe fn new(tuple: pg_sys::HeapTuple, relation: pg_sys::Relation) -> Self {
        // SAFETY: by this function's contract.
        Self { tuple, columns: unsafe { (*relation).rd_att } }
    }

    #[inline]
    pub fn get(self, column: NonZeroUsize) -> Option<Datum> {
        // SAFETY: by the contract of `new`; a number past the last column is caught first.
        unsafe {
            assert!(column.get() <= (*self.columns).natts as usize);
            pgrx::heap_getattr_raw(self.tuple, column, self.columns)
        }
    }

    /// Whether a column has the same bytes in two rows of one table.
    pub fn agrees_with(self, other: Self, column: NonZeroUsize) -> bool {
        let (Some(ours), Some(theirs)) = (self.get(column), other.get(column)) else {
            return self.get(column) == other.get(column);
        };
        // SAFETY: both values are of the column's type, whose length says how to read them.
        ours == theirs
            || unsafe {
                let columns = PgTupleDesc::from_pg_unchecked(self.columns);
                let column = columns.get(column.get() - 1).expect("get has checked the number");
                let bytes =
                    |value: Datum| std::slice::from_raw_parts(value.cast_mut_ptr::<u8>(), column.attlen as usize);
                match column.attlen {
                    _ if column.attbyval => false,
                    -1 => varlena::lend(ours, |ours| varlena::lend(theirs, |theirs| ours == theirs)),
                    _ => bytes(ours) == bytes(theirs),
                }
            }
    }

    /// Whether this deleted row is the first half of an UPDATE that moved it to another partition.
    pub fn has_moved(self) -> bool {
        // SAFETY: by the contract of `new`.
        unsafe { u32::from((*(*self.tuple).t_data).t_ctid.ip_posid) == pg_sys::MovedPartitionsOffsetNumber }
    }
}
