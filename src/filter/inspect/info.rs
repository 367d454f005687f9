//! `bloom_filter_info`: how full a filter is, and whether a rebuild would pay.

use pgrx::{IntoDatum, pg_sys};
use sketch_core::bloom::block;

use super::{Filter, each_filter};
use crate::filter::layout::{PAGE_BYTES, SLOTS};
use crate::filter::lookup::snapshot::{after_locks, full_xmin};
use crate::filter::meta::{FORMAT_VERSION, Meta};
use crate::filter::storage::Storage;
use crate::pg::rows::Rows;

/// Each stage is one more page for a look-up to read.
const MAX_QUICK_STAGES: usize = 3;
/// Fewer stale keys than this cost nothing worth a rebuild.
const MIN_STALE_KEYS: i64 = 1000;

sql_function! {
    fn bloom_filter_info(call, index: pg_sys::Oid) {
        each_filter(call, index, report);
        Ok(None)
    }
}

fn report(filter: &Filter, rows: &mut Rows) {
    let is_valid = filter.index.index_row().is_some_and(|row| row.indisvalid);
    // A concurrent build that is under way, or failed, may have written nothing.
    let meta = is_valid.then(|| filter.storage().meta());
    let load = meta.map(|meta| measure(filter.storage(), &meta));
    let keys = load.map(|(keys, _)| keys);
    let stages = meta.map(|meta| meta.stages().len());
    let stale = keys.zip(live_rows(filter)).map(|(keys, live)| (keys - live as i64).max(0));
    let reason = if !is_valid {
        Some("the index is invalid")
    } else if stale.zip(keys).is_some_and(|(stale, keys)| stale >= MIN_STALE_KEYS.max(keys / 3)) {
        Some("a third or more of the keys are stale")
    } else if stages > Some(MAX_QUICK_STAGES) {
        Some("the filter has grown by many stages")
    } else {
        None
    };
    let is_trusted = meta.zip(after_locks(full_xmin)).is_some_and(|(meta, xmin)| meta.trusted_from <= xmin);
    rows.push([
        filter.index.oid().into_datum(),
        keys.into_datum(),
        stale.into_datum(),
        meta.map(|meta| meta.capacity() as i64).into_datum(),
        stages.map(|stages| stages as i32).into_datum(),
        (i64::from(filter.index.pages()) * PAGE_BYTES as i64).into_datum(),
        load.map(|(_, fp_rate)| fp_rate).into_datum(),
        meta.map(|meta| meta.fp_rate).into_datum(),
        meta.map(|_| FORMAT_VERSION as i32).into_datum(),
        is_trusted.into_datum(),
        reason.is_some().into_datum(),
        reason.into_datum(),
    ]);
}

/// The number of keys, and the chance that a key never added passes some stage.
fn measure(storage: Storage, meta: &Meta) -> (i64, f64) {
    let (mut keys, mut fp_rate) = (0, 0.0);
    for stage in meta.stages() {
        let mut sum = 0.0;
        for number in stage.first_block..stage.end_block() {
            pgrx::check_for_interrupts!();
            let page = storage.share(meta.seal(number));
            keys += i64::from(page.keys());
            sum += (0..SLOTS).map(|slot| block::fp_rate(page.slot(slot), stage.probes)).sum::<f64>();
        }
        fp_rate += (1.0 - fp_rate) * sum / (f64::from(stage.pages) * SLOTS as f64);
    }
    (keys, fp_rate)
}

/// The rows that the index is for, as the planner reckons: the density at the last VACUUM or
/// ANALYZE, times the table's present size.
fn live_rows(filter: &Filter) -> Option<f64> {
    // SAFETY: the index is open.
    let is_partial = !unsafe { pg_sys::RelationGetIndexPredicate(filter.index.raw()) }.is_null();
    let counted = if is_partial { &filter.index } else { &filter.table };
    let (rows, pages_then) = (counted.class().reltuples, filter.table.class().relpages);
    match filter.table.pages() {
        0 => Some(0.0),
        pages => (rows >= 0.0 && pages_then > 0).then(|| f64::from(rows) * f64::from(pages) / f64::from(pages_then)),
    }
}
