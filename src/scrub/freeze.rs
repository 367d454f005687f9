//! To an older snapshot, a table that was truncated and filled again looks empty, unless its rows are frozen.
//! This does what REFRESH MATERIALIZED VIEW does about that.
//!
//! PostgreSQL freezes an uncommitted row only as it is inserted, under `TABLE_INSERT_FROZEN`, which INSERT cannot ask
//! for and COPY FREEZE refuses to a function's snapshots. In 15 to 18 all that the flag does to a row is set these
//! bits. TOAST rows need none, since no snapshot hides them.

use super::heap::Heap;
use crate::pg::relation::Relation;
use pgrx::pg_sys::{self, Oid};

fn was_just_truncated(table: &Relation) -> bool {
    // SAFETY: it reads the open table and the backend's state.
    unsafe {
        #[cfg(feature = "pg15")]
        let truncated_in = (*table.raw()).rd_newRelfilenodeSubid;
        #[cfg(not(feature = "pg15"))]
        let truncated_in = (*table.raw()).rd_newRelfilelocatorSubid;
        truncated_in == pg_sys::GetCurrentSubTransactionId()
    }
}

sql_function! {
    fn freeze_refilled(_, table: Oid) {
        let heap = Heap::open(table);
        // Only then does a rollback take the frozen rows away.
        assert!(was_just_truncated(&heap.table), "the table was not just truncated");

        let mut items = Vec::new();
        for block in 0..heap.table.pages() {
            pgrx::check_for_interrupts!();
            heap.with_page(block, |page| page.locked(pg_sys::BUFFER_LOCK_EXCLUSIVE, || {
                page.list(&mut items);
                items.retain(|item| page.may_be_visible(item));
                // SAFETY: the page is locked for writing, and its copy has the same rows in the same places.
                unsafe {
                    let record = pg_sys::GenericXLogStart(heap.table.raw());
                    let copy = pg_sys::GenericXLogRegisterBuffer(record, page.buffer, 0);
                    for bytes in items.iter().filter_map(|item| item.bytes.as_ref()) {
                        let row = copy.add(bytes.start).cast::<pg_sys::HeapTupleHeaderData>();
                        // An index finds such a row by matching its xmin with the xmax of the version before.
                        assert!((*row).t_infomask2 & pg_sys::HEAP_ONLY_TUPLE as u16 == 0, "a row was updated");
                        (*row).t_infomask |= pg_sys::HEAP_XMIN_FROZEN as u16;
                    }
                    pg_sys::GenericXLogFinish(record);
                }
            }));
        }
        Ok(None)
    }
}
