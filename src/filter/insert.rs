//! Adding a key, and growing the filter when its last stage is full.

use pgrx::{pg_guard, pg_sys};
use sketch_core::bloom::block;

use super::keys::KeyHasher;
use super::layout::Place;
use super::meta::Meta;
use super::storage::Storage;
use super::watch;
use crate::pg::memory::Context;

/// A new stage is written this many pages at a time, each by an insert that finds its page full.
/// So no sign-up waits for a whole stage, and one that is cancelled loses little work.
const GROWTH_STEP_PAGES: u32 = 128;

/// Kept for a statement. Its list of stages may fall behind, which is harmless: readers probe all.
struct Inserter {
    hasher: KeyHasher,
    meta: Meta,
}

#[pg_guard]
#[expect(clippy::too_many_arguments, reason = "PostgreSQL fixes the signature")]
pub unsafe extern "C-unwind" fn insert(
    index: pg_sys::Relation,
    values: *mut pg_sys::Datum,
    nulls: *mut bool,
    _row: pg_sys::ItemPointer,
    _table: pg_sys::Relation,
    _unique: pg_sys::IndexUniqueCheck::Type,
    _unchanged: bool,
    info: *mut pg_sys::IndexInfo,
) -> bool {
    watch::note_activity();
    // SAFETY: PostgreSQL passes an open index and its keys. `ii_AmCache` is ours, and lives
    // in `ii_Context`.
    unsafe {
        let storage = Storage::new(index);
        if (*info).ii_AmCache.is_null() {
            let memory = Context::from_raw((*info).ii_Context);
            let fresh = Inserter { hasher: KeyHasher::new(index, memory), meta: storage.meta() };
            (*info).ii_AmCache = memory.keep(fresh).cast();
        }
        let inserter = &mut *(*info).ii_AmCache.cast::<Inserter>();
        if let Some(key) = inserter.hasher.hash(values, nulls) {
            add(storage, &mut inserter.meta, key);
        }
    }
    false
}

/// A key that is present is not written. Whoever set its bits logged them before unlocking the
/// page, so they reach the disk and any standby ahead of this transaction's commit.
fn add(storage: Storage, meta: &mut Meta, key: u64) {
    let (last, earlier) = meta.stages().split_last().expect("a filter has a stage");
    if earlier.iter().any(|stage| storage.contains(meta, stage, key)) {
        return;
    }
    let spot = last.locate(key);
    let mut page = storage.exclusive(meta.seal(last.first_block + spot.page));
    let mut slot = *page.slot(spot.slot);
    if !block::insert(&mut slot, spot.hash, last.probes) {
        return;
    }
    let keys = page.keys().saturating_add(1);
    page.write(&[(Place::Slot(spot.slot), &slot), (Place::Count, &keys.to_le_bytes())]);
    drop(page);
    if keys > last.page_limit {
        let full_stages = meta.stages().len();
        *meta = storage.revise(|meta| {
            if meta.stages().len() == full_stages {
                grow(storage, meta);
            }
        });
    }
}

/// Writes some pages of the next stage, and puts the stage to use once all are written.
fn grow(storage: Storage, meta: &mut Meta) {
    let Some(stage) = meta.growth() else { return };
    let end = stage.end_block().min(meta.prepared.saturating_add(GROWTH_STEP_PAGES));
    for block in meta.prepared..end {
        storage.put_empty_page(meta.seal(block));
    }
    meta.prepared = meta.prepared.max(end);
    if end == stage.end_block() {
        meta.push(stage);
    }
}
