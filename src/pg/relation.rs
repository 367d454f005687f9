//! Open tables and indexes.

use super::names::string;
use super::tuple::Tuple;
use pgrx::PgTupleDesc;
use pgrx::pg_sys::{self, Datum, Oid};
use std::ffi::CStr;
use std::ops::ControlFlow;

pub const ACCESS_SHARE: pg_sys::LOCKMODE = pg_sys::AccessShareLock as pg_sys::LOCKMODE;

/// A B-tree strategy, the function that tests it, and a value.
pub type Key = (u32, u32, Datum);

/// A reference to an open relation. Its lock is kept until the transaction ends.
pub struct Relation(pg_sys::Relation);

impl Relation {
    pub fn open(oid: Oid, lock: u32) -> Self {
        // SAFETY: it raises an error if there is no such relation.
        Self(unsafe { pg_sys::relation_open(oid, lock as pg_sys::LOCKMODE) })
    }

    /// Locks a relation for reading and opens it, unless it has been dropped.
    pub fn try_open(oid: Oid) -> Option<Self> {
        // SAFETY: any OID may be tried.
        let relation = unsafe { pg_sys::try_relation_open(oid, ACCESS_SHARE) };
        (!relation.is_null()).then(|| Self(relation))
    }

    /// Locks a table for writing and opens it, unless it has been dropped.
    pub fn try_open_to_write(oid: Oid) -> Option<Self> {
        // SAFETY: any OID may be tried.
        let relation = unsafe { pg_sys::try_relation_open(oid, pg_sys::RowExclusiveLock as pg_sys::LOCKMODE) };
        (!relation.is_null()).then(|| Self(relation))
    }

    /// Opens a relation that this transaction has locked.
    pub fn locked(oid: Oid) -> Self {
        // SAFETY: any OID may be tried.
        let relation = unsafe { pg_sys::RelationIdGetRelation(oid) };
        assert!(!relation.is_null(), "a locked relation cannot be dropped");
        Self(relation)
    }

    pub fn raw(&self) -> pg_sys::Relation {
        self.0
    }

    pub fn class(&self) -> &pg_sys::FormData_pg_class {
        // SAFETY: an open relation has its pg_class row.
        unsafe { &*(*self.0).rd_rel }
    }

    /// The pg_index row, if this is an index.
    pub fn index_row(&self) -> Option<&pg_sys::FormData_pg_index> {
        // SAFETY: the relation is open, and the pointer is null for all but indexes.
        unsafe { (*self.0).rd_index.as_ref() }
    }

    pub fn oid(&self) -> Oid {
        self.class().oid
    }

    pub fn kind(&self) -> u8 {
        self.class().relkind as u8
    }

    pub fn name(&self) -> String {
        // SAFETY: a name is a C string.
        unsafe { string(self.class().relname.data.as_ptr()) }
    }

    /// The name as SQL, with its schema, in the server's encoding.
    pub fn qualified_name(&self) -> Vec<u8> {
        // SAFETY: the schema of an open relation exists, and the result is a C string.
        unsafe {
            let schema = pg_sys::get_namespace_name(self.class().relnamespace);
            let name = self.class().relname.data.as_ptr();
            CStr::from_ptr(pg_sys::quote_qualified_identifier(schema, name)).to_bytes().into()
        }
    }

    pub fn columns(&self) -> PgTupleDesc<'_> {
        // SAFETY: an open relation keeps its descriptor.
        unsafe { PgTupleDesc::from_pg_unchecked((*self.0).rd_att) }
    }

    pub fn is_heap(&self) -> bool {
        // SAFETY: the relation is open.
        unsafe { (*self.0).rd_tableam == pg_sys::GetHeapamTableAmRoutine() }
    }

    /// Whether this session can read the relation's pages.
    pub fn is_within_reach(&self) -> bool {
        // SAFETY: the relation is open.
        unsafe {
            match self.class().relpersistence as u8 {
                pg_sys::RELPERSISTENCE_TEMP => (*self.0).rd_islocaltemp,
                pg_sys::RELPERSISTENCE_UNLOGGED => !pg_sys::RecoveryInProgress(),
                _ => true,
            }
        }
    }

    pub fn pages(&self) -> u32 {
        // SAFETY: the relation is open.
        unsafe { pg_sys::RelationGetNumberOfBlocksInFork(self.0, pg_sys::ForkNumber::MAIN_FORKNUM) }
    }

    /// Like the scans below, this checks no privilege and runs no user's code. It updates no index.
    ///
    /// # Safety
    /// This is a heap table, and there is a value of the right type for each of its columns.
    pub unsafe fn append(&self, values: impl Iterator<Item = Option<Datum>>) -> pg_sys::ItemPointerData {
        let (mut values, mut nulls): (Vec<_>, Vec<_>) =
            values.map(|value| (value.unwrap_or(Datum::null()), value.is_none())).unzip();
        // SAFETY: by this function's contract.
        unsafe {
            let tuple = pg_sys::heap_form_tuple((*self.0).rd_att, values.as_mut_ptr(), nulls.as_mut_ptr());
            pg_sys::simple_heap_insert(self.0, tuple);
            let place = (*tuple).t_self;
            pg_sys::heap_freetuple(tuple);
            place
        }
    }

    /// Lends `read` the row at a place of this heap table, if the active snapshot sees one there.
    pub fn with_row<R>(&self, place: pg_sys::ItemPointerData, read: impl FnOnce(Tuple) -> R) -> Option<R> {
        let (mut tuple, mut buffer) = (pg_sys::HeapTupleData { t_self: place, ..Default::default() }, 0);
        // SAFETY: the block is checked to exist, and the row is read while its buffer is pinned.
        unsafe {
            let exists = self.is_heap() && pgrx::itemptr::item_pointer_get_both(place).0 < self.pages();
            (exists && pg_sys::heap_fetch(self.0, pg_sys::GetActiveSnapshot(), &mut tuple, &mut buffer, false)).then(
                || {
                    let result = read(Tuple::new(tuple.t_data, (*self.0).rd_att));
                    pg_sys::ReleaseBuffer(buffer);
                    result
                },
            )
        }
    }

    /// As `find_by`, with keys on the first column.
    ///
    /// # Safety
    /// As for `find_by`.
    pub unsafe fn find<T>(&self, index: &CStr, keys: &[Key], most: usize, read: impl FnMut(Tuple) -> T) -> Vec<T> {
        // SAFETY: by this function's contract.
        unsafe { self.find_by(1, index, keys, most, read) }
    }

    /// Reads at most so many of the rows that the active snapshot sees, and whose column passes every key. It uses
    /// the B-tree of that name, if the table has it and it starts with the column. A partial one is always used.
    ///
    /// # Safety
    /// Each key's function compares the type of the column with that of its value.
    pub unsafe fn find_by<T>(
        &self,
        column: i16,
        index: &CStr,
        keys: &[Key],
        most: usize,
        mut read: impl FnMut(Tuple) -> T,
    ) -> Vec<T> {
        let (mut found, mut tests) = (Vec::new(), vec![pg_sys::ScanKeyData::default(); keys.len()]);
        if self.pages() == 0 {
            return found;
        }
        // SAFETY: by this function's contract. Each row is read before the next is fetched.
        unsafe {
            for (test, &(strategy, function, value)) in tests.iter_mut().zip(keys) {
                pg_sys::ScanKeyInit(test, column, strategy as u16, function.into(), value);
            }
            // Opening an index for the first time takes longer than reading a page or two.
            let is_worth_it = !keys.is_empty() && (self.pages() > 2 || most == 1);
            let index = is_worth_it.then(|| pg_sys::get_relname_relid(index.as_ptr(), self.class().relnamespace));
            let index = index.filter(|&index| index != Oid::INVALID).and_then(Self::try_open).filter(|index| {
                let fits = |row: &pg_sys::FormData_pg_index| {
                    row.indrelid == self.oid() && row.indisvalid && *row.indkey.values.as_ptr() == column
                };
                index.class().relam == pg_sys::BTREE_AM_OID && index.index_row().is_some_and(fits)
            });
            let (id, snapshot) = (index.as_ref().map_or(Oid::INVALID, Self::oid), pg_sys::GetActiveSnapshot());
            let scan = pg_sys::systable_beginscan(
                self.0,
                id,
                index.is_some(),
                snapshot,
                keys.len() as i32,
                tests.as_mut_ptr(),
            );
            while found.len() < most
                && let Some(row) = pg_sys::systable_getnext(scan).as_ref()
            {
                found.push(read(Tuple::new(row.t_data, (*self.0).rd_att)));
            }
            pg_sys::systable_endscan(scan);
        }
        found
    }

    /// Visits every row that is committed by now, whatever the isolation level, and this transaction's own.
    pub fn scan_latest(&self, visit: impl FnMut(Tuple) -> ControlFlow<()>) {
        // SAFETY: the snapshot is registered for as long as it is used.
        unsafe {
            let snapshot = pg_sys::RegisterSnapshot(pg_sys::GetLatestSnapshot());
            let bulk = pg_sys::ScanOptions::SO_ALLOW_PAGEMODE | pg_sys::ScanOptions::SO_ALLOW_STRAT;
            self.scan(snapshot, bulk, visit);
            pg_sys::UnregisterSnapshot(snapshot);
        }
    }

    /// As `scan_latest`, but it takes no snapshot, and so no predicate lock.
    pub fn scan_committed(&self, visit: impl FnMut(Tuple) -> ControlFlow<()>) {
        self.scan_as(pg_sys::SnapshotType::SNAPSHOT_SELF, visit);
    }

    /// Also visits the rows of transactions in progress.
    pub fn scan_dirty(&self, visit: impl FnMut(Tuple) -> ControlFlow<()>) {
        self.scan_as(pg_sys::SnapshotType::SNAPSHOT_DIRTY, visit);
    }

    fn scan_as(&self, snapshot_type: pg_sys::SnapshotType::Type, visit: impl FnMut(Tuple) -> ControlFlow<()>) {
        // SAFETY: the snapshot outlives the scan.
        unsafe { self.scan(&mut pg_sys::SnapshotData { snapshot_type, ..Default::default() }, 0, visit) }
    }

    unsafe fn scan(&self, snapshot: pg_sys::Snapshot, options: u32, mut visit: impl FnMut(Tuple) -> ControlFlow<()>) {
        assert!(self.is_heap());
        let (options, no_keys) = (options | pg_sys::ScanOptions::SO_TYPE_SEQSCAN, std::ptr::null_mut());
        // SAFETY: the table is an open heap, and each tuple stays pinned until the next is fetched.
        unsafe {
            let scan = pg_sys::heap_beginscan(self.0, snapshot, 0, no_keys, std::ptr::null_mut(), options);
            loop {
                let tuple = pg_sys::heap_getnext(scan, pg_sys::ScanDirection::ForwardScanDirection);
                if tuple.is_null() || visit(Tuple::new((*tuple).t_data, (*self.0).rd_att)).is_break() {
                    break;
                }
            }
            pg_sys::heap_endscan(scan);
        }
    }
}

impl Drop for Relation {
    fn drop(&mut self) {
        // On an error, the abort of the transaction releases the reference.
        if !std::thread::panicking() {
            // SAFETY: this value holds one reference.
            unsafe { pg_sys::RelationClose(self.0) }
        }
    }
}

/// Lends `read` the row of a catalog whose first column is `key`. A null snapshot sees the catalog as it is now.
///
/// # Safety
/// That column is an OID, and the first of `index` unless that is invalid. `snapshot` is null or live.
pub unsafe fn catalog_row<R>(
    catalog: Oid,
    index: Oid,
    key: Oid,
    snapshot: pg_sys::Snapshot,
    read: impl FnOnce(Tuple) -> R,
) -> Option<R> {
    let (catalog, mut test) = (Relation::try_open(catalog)?, pg_sys::ScanKeyData::default());
    // SAFETY: by this function's contract. The row is read before the scan ends.
    unsafe {
        pg_sys::ScanKeyInit(&mut test, 1, pg_sys::BTEqualStrategyNumber as u16, pg_sys::F_OIDEQ.into(), key.into());
        let scan = pg_sys::systable_beginscan(catalog.0, index, index != Oid::INVALID, snapshot, 1, &mut test);
        let row = pg_sys::systable_getnext(scan).as_ref();
        let result = row.map(|row| read(Tuple::new(row.t_data, (*catalog.0).rd_att)));
        pg_sys::systable_endscan(scan);
        // A catalog's lock is not kept.
        pg_sys::relation_close(std::mem::ManuallyDrop::new(catalog).0, ACCESS_SHARE);
        result
    }
}
