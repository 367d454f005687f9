//! Probing a table's filters under one snapshot.
//!
//! Every key that the snapshot sees was in the filter before the snapshot was taken. So the list
//! of stages, or a whole stage, can be read once and used for as long as the snapshot is.

use pgrx::pg_sys::{self, Oid};
use sketch_core::bloom::block::{self, Block};

use crate::filter::layout::{PAGE_BYTES, SLOTS};
use crate::filter::meta::{Meta, Stage};
use crate::filter::storage::Storage;
use crate::pg::relation::Relation;

/// Checking and copying a page costs about as much as this many probes of shared buffers.
const PROBES_PER_COPY: u64 = 16;

struct Filter {
    index: Oid,
    meta: Meta,
    /// For each stage, the slots of as many of its first pages as have been copied.
    copies: Vec<Vec<Block>>,
}

pub struct Reader {
    filters: Vec<Filter>,
    probes: u64,
    /// What is left of work_mem for copies.
    spare_pages: usize,
}

impl Reader {
    /// Reads the meta page of each locked index, unless one may lack rows that `xmin` sees.
    pub fn open(indexes: &[Oid], xmin: u64) -> Option<Reader> {
        let open = |&index: &Oid| {
            // SAFETY: it only reads the state of this session.
            if unsafe { pg_sys::ReindexIsProcessingIndex(index) } {
                return None;
            }
            let meta = with_storage(index, Storage::meta);
            (meta.trusted_from <= xmin).then(|| Filter { index, meta, copies: Vec::new() })
        };
        let filters = indexes.iter().map(open).collect::<Option<_>>()?;
        // SAFETY: a backend has one thread.
        let spare_pages = unsafe { pg_sys::work_mem } as usize * 1024 / PAGE_BYTES;
        Some(Reader { filters, probes: 0, spare_pages })
    }

    pub fn may_contain(&mut self, key: u64) -> bool {
        self.probes += 1;
        if self.probes.is_power_of_two() && self.probes >= PROBES_PER_COPY {
            self.copy_busy_stages();
        }
        self.filters.iter().any(|filter| filter.may_contain(key))
    }

    /// Earlier stages are smaller, so they repay their memory best, and come first.
    fn copy_busy_stages(&mut self) {
        for filter in &mut self.filters {
            for stage in &filter.meta.stages()[filter.copies.len()..] {
                let pages = self.spare_pages.min(stage.pages as usize);
                if pages == 0 || self.probes < u64::from(stage.pages) * PROBES_PER_COPY {
                    break;
                }
                // A failed allocation would end the process, and the copy is only for speed.
                let mut slots = Vec::new();
                if slots.try_reserve_exact(pages * SLOTS).is_ok() {
                    with_storage(filter.index, |storage| copy(storage, &filter.meta, stage, pages, &mut slots));
                }
                filter.copies.push(slots);
                self.spare_pages -= pages;
            }
        }
    }
}

impl Filter {
    fn may_contain(&self, key: u64) -> bool {
        self.meta.stages().iter().enumerate().rev().any(|(number, stage)| {
            let spot = stage.locate(key);
            let at = spot.page as usize * SLOTS + spot.slot;
            match self.copies.get(number).and_then(|slots| slots.get(at)) {
                Some(slot) => block::contains(slot, spot.hash, stage.probes),
                None => with_storage(self.index, |storage| storage.contains(&self.meta, stage, key)),
            }
        })
    }
}

fn copy(storage: Storage, meta: &Meta, stage: &Stage, pages: usize, slots: &mut Vec<Block>) {
    for block in (stage.first_block..).take(pages) {
        pgrx::check_for_interrupts!();
        let page = storage.share(meta.seal(block));
        slots.extend((0..SLOTS).map(|slot| *page.slot(slot)));
    }
}

/// A function is not told when its query ends, so it cannot keep a relation open between calls.
fn with_storage<T>(index: Oid, work: impl FnOnce(Storage) -> T) -> T {
    let index = Relation::locked(index);
    // SAFETY: the index is a filter, and is open until `work` returns.
    work(unsafe { Storage::new(index.raw()) })
}
