//! The visible rows of a heap table, a page at a time.

use crate::pg::memory::Context;
use pgrx::pg_sys::{self, HeapTupleHeader};
use sketch_core::Vec;
use sketch_core::cpu::prefetch_all;

/// Puts the next page's rows in `rows`, where they are valid until the scan moves on.
/// Returns false at the end of the table.
///
/// PostgreSQL's scan picks the page, prunes it, tests each row against the snapshot and notes conflicts for
/// SERIALIZABLE. This only takes all of the rows that it found visible at once, instead of one for each call.
///
/// No function hands out a page's rows, and a call for each row would add half to the cost of the whole scan. So this
/// moves heapam's cursor to the page's last row, as those calls would. In 15 to 18, `heapgettup_pagemode` goes on from
/// `rs_cindex + 1`, and keeps no other position within a page.
///
/// # Safety
/// `scan` is a live, forward heap scan with no keys.
pub unsafe fn next_page(scan: pg_sys::TableScanDesc, rows: &mut Vec<HeapTupleHeader, Context>) -> bool {
    rows.clear();
    // SAFETY: in page mode, `rs_vistuples` lists the visible items of the pinned page, from `rs_cindex` on.
    unsafe {
        let Some(first) = pg_sys::heap_getnext(scan, pg_sys::ScanDirection::ForwardScanDirection).as_ref() else {
            return false;
        };
        rows.push(first.t_data);
        if (*scan).rs_flags & pg_sys::ScanOptions::SO_ALLOW_PAGEMODE == 0 {
            return true;
        }
        let heap = &mut *scan.cast::<pg_sys::HeapScanDescData>();
        let page = pg_sys::BufferGetPage(heap.rs_cbuf);
        prefetch_all(std::slice::from_raw_parts(page.cast(), pg_sys::BLCKSZ as usize));
        let items = (&raw const (*page.cast::<pg_sys::PageHeaderData>()).pd_linp).cast::<pg_sys::ItemIdData>();
        let visible = &heap.rs_vistuples[heap.rs_cindex as usize..heap.rs_ntuples as usize];
        let rest = visible.strip_prefix(&[first.t_self.ip_posid]).expect("heapam's cursor is at the row that it gave");
        rows.resize(1 + rest.len(), first.t_data);
        for (row, &number) in rows[1..].iter_mut().zip(rest) {
            // The offset is an item's low 15 bits.
            let offset = items.add(usize::from(number) - 1).cast::<u32>().read() & 0x7FFF;
            *row = page.add(offset as usize).cast();
        }
        heap.rs_cindex = heap.rs_ntuples - 1;

        if let Some(statistics) = (*heap.rs_base.rs_rd).pgstat_info.as_mut() {
            #[cfg(feature = "pg15")]
            let returned = &mut statistics.t_counts.t_tuples_returned;
            #[cfg(not(feature = "pg15"))]
            let returned = &mut statistics.counts.tuples_returned;
            *returned += rest.len() as i64;
        }
    }
    true
}
