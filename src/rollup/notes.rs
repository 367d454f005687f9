//! Writing notes: which buckets a transaction has changed, and for which tenants.

use super::layout::{Layout, Tenant};
use super::relation::open_checked;
use super::time::ALL_TIME;
use crate::pg::list::oids;
use crate::pg::relation::Relation;
use crate::pg::tuple::Tuple;
use crate::pg::varlena;
use pgrx::pg_sys::{self, BOOLOID, Datum, Oid, TIMESTAMPTZOID};
use std::collections::BTreeMap;
use std::ops::Range;

const COLUMNS: [Oid; 3] = [TIMESTAMPTZOID, TIMESTAMPTZOID, BOOLOID];

/// With more in one bucket, a transaction is taken for a bulk load, which notes buckets for all tenants.
const MAX_TENANTS: usize = 16;

/// Two of these fit an entry of a B-tree.
const MAX_TENANT_BYTES: usize = 1000;

/// Past this, a transaction forgets what it has noted, which costs only repeated notes.
const MAX_REMEMBERED_BYTES: usize = 32 << 20;
const BYTES_PER_NOTE: usize = 64;

/// The notes of one subtransaction.
#[derive(Default)]
pub struct Noted {
    /// The bytes of each bucket's tenants, by its start. `None` is all of them.
    buckets: BTreeMap<i64, Option<Vec<Box<[u8]>>>>,
    bytes: usize,
    last: Range<i64>,
    is_last_for_all: bool,
    is_bulk: bool,
}

impl Noted {
    #[inline]
    pub fn note(&mut self, layout: &Layout, moment: i64, row: Tuple) {
        if !self.last.contains(&moment) {
            self.last = layout.bucket(moment);
        } else if self.is_last_for_all {
            return;
        }
        self.is_last_for_all = self.note_last(layout, row);
    }

    /// No row needs a note after this.
    pub fn note_all_time(&mut self, layout: &Layout) {
        append_range(layout, &ALL_TIME);
        (self.last, self.is_last_for_all) = (ALL_TIME, true);
    }

    /// Returns whether the bucket is now noted for all tenants.
    fn note_last(&mut self, layout: &Layout, row: Tuple) -> bool {
        if self.bytes > MAX_REMEMBERED_BYTES {
            (self.buckets, self.bytes) = Default::default();
        }
        let entry = self.buckets.entry(self.last.start).or_insert(Some(Vec::new()));
        let Some(known) = entry else { return true };
        let mut bytes = None;
        if let Some(tenant) = layout.tenant.filter(|&tenant| !(self.is_bulk && known.is_empty()) && fits(tenant, row)) {
            bytes = row.with_bytes(tenant.column, |bytes| {
                bytes.filter(|&bytes| known.iter().all(|other| **other != *bytes)).map(Box::<[u8]>::from)
            });
            if bytes.is_none() {
                return false;
            } else if known.len() == MAX_TENANTS {
                (self.is_bulk, bytes) = (true, None);
            }
        }
        self.bytes += BYTES_PER_NOTE + bytes.as_ref().map_or(0, |bytes| bytes.len());
        match (append_bucket(layout, &self.last, bytes.is_some().then_some(row)), bytes) {
            (true, Some(bytes)) => known.push(bytes),
            _ => *entry = None,
        }
        entry.is_none()
    }
}

/// Whether the row has a tenant that a note can name. It fetches no long value to find out.
fn fits(tenant: Tenant, row: Tuple) -> bool {
    row.get(tenant.column).is_some_and(|value| match usize::try_from(tenant.len) {
        Ok(len) => len <= MAX_TENANT_BYTES,
        // SAFETY: a column of no fixed length holds varlenas.
        Err(_) => unsafe { varlena::in_place(value).map_or_else(|| raw_size(value), <[u8]>::len) <= MAX_TENANT_BYTES },
    })
}

/// # Safety
/// `value` is a varlena.
unsafe fn raw_size(value: Datum) -> usize {
    // SAFETY: by this function's contract.
    unsafe { pg_sys::toast_raw_datum_size(value) - pg_sys::VARHDRSZ }
}

fn values_of(times: &Range<i64>) -> [Option<Datum>; 3] {
    [times.start.into(), times.end.into(), Datum::from(true)].map(Some)
}

fn append_range(layout: &Layout, times: &Range<i64>) {
    let notes = open_checked(layout.notes, pg_sys::NoLock, &COLUMNS);
    // SAFETY: these are the types just checked.
    unsafe { notes.append(values_of(times).into_iter()) };
}

/// Notes a bucket for the tenant of a row, or for all. Returns false if that took a note of a range, which is for all.
fn append_bucket(layout: &Layout, bucket: &Range<i64>, row: Option<Tuple>) -> bool {
    let Some(notes) = TenantNotes::open(layout) else {
        append_range(layout, bucket);
        return false;
    };
    let stored = row.zip(layout.tenant).and_then(|(row, tenant)| Some((row.get(tenant.column)?, tenant.len < 0)));
    // SAFETY: the value is of the tenant's type, which `open` has checked. Only a copy is freed.
    unsafe {
        let flat = stored.map(|(value, is_varlena)| if is_varlena { varlena::flat(value).into() } else { value });
        let [starts, ends, is_change] = values_of(bucket);
        notes.append(&[starts, ends, is_change, flat][..notes.table.columns().len()]);
        if let Some(copy) = flat.filter(|&flat| stored.is_some_and(|(value, _)| value != flat)) {
            pg_sys::pfree(copy.cast_mut_ptr());
        }
    }
    true
}

struct TenantNotes {
    table: Relation,
    indexes: Vec<Relation>,
}

impl TenantNotes {
    /// `None` if the table awaits an update of the catalog, or its owner has altered it.
    fn open(layout: &Layout) -> Option<Self> {
        let table = Relation::try_open_to_write(layout.tenant_notes()?)?;
        let is_as_made = {
            let columns = table.columns();
            let inherited = columns.iter().take_while(|column| column.attinhcount > 0).map(|column| column.atttypid);
            let own: Vec<_> = columns.iter().skip(COLUMNS.len()).map(|column| column.atttypid).collect();
            inherited.eq(COLUMNS) && layout.tenant.map_or(own.len() <= 1, |tenant| own == [tenant.type_oid])
        };
        if !is_as_made || !table.is_heap() || table.class().relpersistence as u8 != pg_sys::RELPERSISTENCE_PERMANENT {
            return None;
        }
        // SAFETY: the table is open, and the list is a copy.
        let listed = unsafe {
            let list = pg_sys::RelationGetIndexList(table.raw());
            let listed = oids(list);
            pg_sys::list_free(list);
            listed
        };
        let indexes: Vec<_> = listed.into_iter().map(|index| Relation::open(index, pg_sys::RowExclusiveLock)).collect();
        indexes.iter().all(|index| plain_keys(index).is_some()).then_some(Self { table, indexes })
    }

    /// # Safety
    /// There is a value of the right type for each column.
    unsafe fn append(&self, values: &[Option<Datum>]) {
        // SAFETY: by this function's contract. A B-tree needs no `IndexInfo`.
        unsafe {
            let mut place = self.table.append(values.iter().copied());
            for index in self.indexes.iter().filter(|index| index.index_row().is_some_and(|row| row.indisready)) {
                let (mut keys, mut nulls) = ([Datum::null(); 2], [true; 2]);
                for (at, &column) in plain_keys(index).expect("open has checked it").iter().enumerate() {
                    if let Some(value) = values[column as usize - 1] {
                        (keys[at], nulls[at]) = (value, false);
                    }
                }
                pg_sys::index_insert(
                    index.raw(),
                    keys.as_mut_ptr(),
                    nulls.as_mut_ptr(),
                    &mut place,
                    self.table.raw(),
                    pg_sys::IndexUniqueCheck::UNIQUE_CHECK_NO,
                    false,
                    std::ptr::null_mut(),
                );
            }
        }
    }
}

/// The one or two columns of a B-tree that takes any row, and runs no expression for it.
fn plain_keys(index: &Relation) -> Option<&[i16]> {
    let row = index.index_row()?;
    // SAFETY: an open index has its whole pg_index row, with `indnatts` keys.
    let (keys, is_partial) = unsafe {
        let has_no_predicate = pg_sys::heap_attisnull(
            (*index.raw()).rd_indextuple,
            pg_sys::Anum_pg_index_indpred as i32,
            std::ptr::null_mut(),
        );
        (row.indkey.values.as_slice(row.indnatts as usize), !has_no_predicate)
    };
    let is_plain =
        index.class().relam == pg_sys::BTREE_AM_OID && !(is_partial || row.indisunique || row.indisexclusion);
    (is_plain && keys.len() <= 2 && keys.iter().all(|&column| column > 0)).then_some(keys)
}
