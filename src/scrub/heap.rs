//! The pages of a heap, read with no trust in their line pointers.

use pgrx::PgSqlErrorCode;
use pgrx::pg_sys::{self, Buffer};
use std::ops::Range;

use crate::pg::error::raise_with;
use crate::pg::relation::Relation;

const PAGE_BYTES: usize = pg_sys::BLCKSZ as usize;
const PAGE_HEADER_BYTES: usize = 24;
const ROW_HEADER_BYTES: usize = 23;

pub struct Heap {
    pub table: Relation,
    strategy: pg_sys::BufferAccessStrategy,
}

/// A line pointer that is in use.
#[derive(Clone)]
pub struct Item {
    pub number: u16,
    /// `None` if it points outside the page's rows.
    pub bytes: Option<Range<usize>>,
}

/// A pinned page, whose rows therefore stay where they are.
pub struct Page<'a> {
    heap: &'a Heap,
    pub block: u32,
    pub buffer: Buffer,
    start: *mut u8,
}

impl Heap {
    pub fn open(oid: pg_sys::Oid) -> Self {
        let table = Relation::open(oid, pg_sys::AccessShareLock);
        if !table.is_heap() {
            raise_with(
                PgSqlErrorCode::ERRCODE_WRONG_OBJECT_TYPE,
                format!("cannot scrub \"{}\", which is not stored as a heap", table.name()),
                "Check its values in a query, with sketch_verify(column::bytea).",
            );
        }
        // SAFETY: it only allocates.
        Self { table, strategy: unsafe { pg_sys::GetAccessStrategy(pg_sys::BufferAccessStrategyType::BAS_BULKREAD) } }
    }

    /// Lends a page to `read`. After an error, the abort releases it.
    pub fn with_page<R>(&self, block: u32, read: impl FnOnce(&Page) -> R) -> R {
        let (fork, mode) = (pg_sys::ForkNumber::MAIN_FORKNUM, pg_sys::ReadBufferMode::RBM_NORMAL);
        // SAFETY: the table is open, and `R` cannot borrow the page.
        unsafe {
            let buffer = pg_sys::ReadBufferExtended(self.table.raw(), fork, block, mode, self.strategy);
            let result = read(&Page { heap: self, block, buffer, start: pg_sys::BufferGetPage(buffer).cast() });
            pg_sys::ReleaseBuffer(buffer);
            result
        }
    }
}

impl Page<'_> {
    /// After an error, the abort releases the lock.
    pub fn locked<R>(&self, mode: u32, work: impl FnOnce() -> R) -> R {
        // SAFETY: the page is pinned.
        unsafe { pg_sys::LockBuffer(self.buffer, mode as i32) };
        let result = work();
        // SAFETY: it was locked above.
        unsafe { pg_sys::LockBuffer(self.buffer, pg_sys::BUFFER_LOCK_UNLOCK as i32) };
        result
    }

    /// Lists the page's rows, and says whether the active snapshot is known to see them all. The page is locked.
    pub fn list(&self, items: &mut Vec<Item>) -> bool {
        // SAFETY: the page is pinned, and a statement has an active snapshot.
        let (header, page, on_standby) = unsafe {
            let page = std::slice::from_raw_parts(self.start, PAGE_BYTES);
            (&*self.start.cast::<pg_sys::PageHeaderData>(), page, pg_sys::RecoveryInProgress())
        };
        let pointers = page.get(PAGE_HEADER_BYTES..header.pd_lower.into()).unwrap_or_default();
        items.clear();
        items.extend((1..).zip(pointers.as_chunks().0).filter_map(|(number, pointer)| {
            let pointer = u32::from_le_bytes(*pointer) as usize;
            let (start, state, len) = (pointer & 0x7FFF, pointer >> 15 & 3, pointer >> 17);
            let fits = start >= header.pd_upper.into()
                && start.is_multiple_of(pg_sys::MAXIMUM_ALIGNOF as usize)
                && len >= ROW_HEADER_BYTES
                && start + len <= PAGE_BYTES;
            (state == pg_sys::LP_NORMAL as usize).then(|| Item { number, bytes: fits.then_some(start..start + len) })
        }));
        u32::from(header.pd_flags) & pg_sys::PD_ALL_VISIBLE != 0 && !on_standby
    }

    pub fn row_id(&self, number: u16) -> pg_sys::ItemPointerData {
        row_id(self.block, number)
    }

    /// The page is locked. An item that points nowhere may have been a visible row.
    pub fn may_be_visible(&self, item: &Item) -> bool {
        let Some(bytes) = &item.bytes else { return true };
        // SAFETY: the item's header lies within the page, aligned.
        unsafe {
            let mut row = pg_sys::HeapTupleData {
                t_len: bytes.len() as u32,
                t_self: self.row_id(item.number),
                t_tableOid: self.heap.table.oid(),
                t_data: self.start.add(bytes.start).cast(),
            };
            pg_sys::HeapTupleSatisfiesVisibility(&mut row, pg_sys::GetActiveSnapshot(), self.buffer)
        }
    }

    /// A visible row's xmin, and the rest of its bytes.
    #[inline(always)]
    pub fn row(&self, item: &Item) -> Option<(u32, &[u8])> {
        let bytes = item.bytes.as_ref()?;
        // SAFETY: the item lies within the page, which is pinned.
        let row = unsafe { std::slice::from_raw_parts(self.start.add(bytes.start), bytes.len()) };
        row.split_first_chunk().map(|(xmin, rest)| (u32::from_le_bytes(*xmin), rest))
    }
}

pub fn row_id(block: u32, number: u16) -> pg_sys::ItemPointerData {
    let ip_blkid = pg_sys::BlockIdData { bi_hi: (block >> 16) as u16, bi_lo: block as u16 };
    pg_sys::ItemPointerData { ip_blkid, ip_posid: number }
}
