//! CREATE INDEX and REINDEX: one scan of the table, then a filter sized for what it found.

use std::ffi::{c_char, c_void};

use pgrx::{PgSqlErrorCode, pg_guard, pg_sys};
use sketch_core::Vec;
use sketch_core::bloom::block::{self, BLOCK_BYTES};
use sketch_core::class::{Class, Symbol};
use sketch_core::hash::{Hashed, Identity};
use sketch_core::hll::Hll;

use super::keys::{KeyHasher, refuse_unstable_types};
use super::layout::{PAGE_BYTES, SLOTS};
use super::meta::{Meta, Stage, scramble};
use super::options::Options;
use super::spool::Spool;
use super::storage::Storage;
use super::sys::next_full_xid;
use crate::pg::error::raise_with;
use crate::pg::memory::Context;

/// Room for the table to grow before the filter needs a second stage.
const HEADROOM: f64 = 1.1;
/// Phase 1 is PostgreSQL's own, "initializing".
const PHASE_SCAN: i64 = 2;
const PHASE_WRITE: i64 = 3;

struct Scan {
    hasher: KeyHasher,
    seed: u64,
    spool: Spool,
    /// Sizes the filter, since many rows may share a key.
    distinct: Hll<Context>,
    identity: Identity,
    rows: u64,
}

#[pg_guard]
pub unsafe extern "C-unwind" fn build(
    table: pg_sys::Relation,
    index: pg_sys::Relation,
    info: *mut pg_sys::IndexInfo,
) -> *mut pg_sys::IndexBuildResult {
    // SAFETY: PostgreSQL passes an open table and its new, empty index.
    let (storage, options, hasher, budget) = unsafe {
        refuse_unstable_types(index);
        let hasher = KeyHasher::new(index, Context::current());
        let budget = pg_sys::maintenance_work_mem as usize * 1024;
        (Storage::new(index), Options::of(index), hasher, budget)
    };
    let mut meta = Meta::new(random_seed(), options.fp_rate);
    let mut scan = Scan {
        hasher,
        seed: meta.next_seed(),
        spool: Spool::new(budget / 2),
        distinct: Hll::new(14, Context::current()),
        identity: Identity::plain(Class::of(Symbol::Row)),
        rows: 0,
    };
    report(pg_sys::PROGRESS_CREATEIDX_SUBPHASE, PHASE_SCAN);
    // SAFETY: as above.
    let table_rows = unsafe { scan_table(table, index, info, &mut scan) };

    // The scan left out rows that only older snapshots see, such as those of a standby.
    meta.trusted_from = next_full_xid();
    // Chosen keys can inflate an estimate, but not the number of rows.
    let keys = scan.rows.min(scan.distinct.summary().estimate() as u64);
    let capacity = options.capacity.max(keys as f64 * HEADROOM);
    let stage = start(storage, &mut meta, capacity as u64);
    report(pg_sys::PROGRESS_CREATEIDX_SUBPHASE, PHASE_WRITE);
    report(pg_sys::PROGRESS_CREATEIDX_TUPLES_TOTAL, scan.rows as i64);
    fill(storage, &meta, &stage, &scan.spool, budget / 2);
    scan.spool.close();

    Context::current().keep(pg_sys::IndexBuildResult { heap_tuples: table_rows, index_tuples: scan.rows as f64 })
}

/// Writes what an unlogged index becomes after a crash, when its table is empty too.
#[pg_guard]
pub unsafe extern "C-unwind" fn build_empty(index: pg_sys::Relation) {
    // SAFETY: PostgreSQL passes an open index whose init fork is empty.
    let (storage, options) = unsafe { (Storage::new(index).init_fork(), Options::of(index)) };
    let mut meta = Meta::new(random_seed(), options.fp_rate);
    let stage = start(storage, &mut meta, 1);
    storage.put_empty_page(meta.seal(stage.first_block));
}

pub extern "C-unwind" fn phase_name(phase: i64) -> *mut c_char {
    match phase {
        1 => c"initializing".as_ptr().cast_mut(),
        PHASE_SCAN => c"scanning table".as_ptr().cast_mut(),
        PHASE_WRITE => c"writing filter".as_ptr().cast_mut(),
        _ => std::ptr::null_mut(),
    }
}

unsafe fn scan_table(
    table: pg_sys::Relation,
    index: pg_sys::Relation,
    info: *mut pg_sys::IndexInfo,
    scan: &mut Scan,
) -> f64 {
    let (state, no_scan) = (std::ptr::from_mut(scan).cast(), std::ptr::null_mut());
    // SAFETY: this is table_index_build_scan, which is inline in C: all blocks, with progress.
    unsafe {
        let run = (*(*table).rd_tableam).index_build_range_scan.expect("every table can be scanned");
        let all = pg_sys::InvalidBlockNumber;
        pg_sys::ffi::pg_guard_ffi_boundary(|| {
            run(table, index, info, true, false, true, 0, all, Some(take_row), state, no_scan)
        })
    }
}

#[pg_guard]
unsafe extern "C-unwind" fn take_row(
    _index: pg_sys::Relation,
    _row: pg_sys::ItemPointer,
    values: *mut pg_sys::Datum,
    nulls: *mut bool,
    _is_alive: bool,
    state: *mut c_void,
) {
    // SAFETY: `state` is the scan.
    let scan = unsafe { &mut *state.cast::<Scan>() };
    // SAFETY: the arrays hold the index's keys.
    if let Some(key) = unsafe { scan.hasher.hash(values, nulls) } {
        scan.spool.push(scramble(key, scan.seed));
        scan.distinct.add(Hashed { hash: key, identity: scan.identity }).expect("all keys have one identity");
        scan.rows += 1;
    }
}

/// Writes the meta page of a filter whose one stage holds `capacity` keys.
fn start(storage: Storage, meta: &mut Meta, capacity: u64) -> Stage {
    let stage = meta.stage_holding(capacity).unwrap_or_else(|| {
        raise_with(
            PgSqlErrorCode::ERRCODE_PROGRAM_LIMIT_EXCEEDED,
            format!("a bloom_filter index cannot hold {capacity} keys"),
            "Partition the table, or raise fp_rate.",
        )
    });
    meta.push(stage);
    storage.create(meta);
    stage
}

/// Writes the stage in order, as many pages at a time as the budget holds.
fn fill(storage: Storage, meta: &Meta, stage: &Stage, spool: &Spool, budget_bytes: usize) {
    let run_pages = (budget_bytes / PAGE_BYTES).clamp(1, stage.pages as usize);
    let mut rows_done = 0;
    for first in (0..stage.pages).step_by(run_pages) {
        let pages = run_pages.min((stage.pages - first) as usize);
        let run = first..first + pages as u32;
        let (mut slots, mut keys) = (Vec::new_in(Context::current()), Vec::new_in(Context::current()));
        slots.resize(pages * SLOTS, [0; BLOCK_BYTES]);
        keys.resize(pages, 0);
        let overlaps =
            |least, greatest| stage.spot_of(least).page < run.end && stage.spot_of(greatest).page >= run.start;
        spool.visit(overlaps, |hashes| {
            let spots = hashes.iter().map(|&hash| stage.spot_of(hash));
            for spot in spots.filter(|spot| run.contains(&spot.page)) {
                let page = (spot.page - first) as usize;
                let slot = &mut slots[page * SLOTS + spot.slot];
                keys[page] += u32::from(block::insert(slot, spot.hash, stage.probes));
                rows_done += 1;
            }
            report(pg_sys::PROGRESS_CREATEIDX_TUPLES_DONE, rows_done);
        });
        for ((page, slots), keys) in run.zip(slots.chunks(SLOTS)).zip(keys) {
            storage.put_filter_page(meta.seal(stage.first_block + page), slots, keys);
        }
    }
}

fn report(column: u32, value: i64) {
    // SAFETY: the column is one of pg_stat_progress_create_index.
    unsafe { pg_sys::pgstat_progress_update_param(column as i32, value) }
}

fn random_seed() -> u64 {
    let mut seed = 0_u64;
    // SAFETY: the length is that of `seed`.
    let filled = unsafe { pg_sys::pg_strong_random((&raw mut seed).cast(), size_of::<u64>()) };
    assert!(filled, "could not generate a random seed");
    seed
}
