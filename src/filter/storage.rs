//! A filter's pages in PostgreSQL's buffers: checked reads and WAL-logged writes.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use pgrx::PgSqlErrorCode;
use pgrx::pg_sys::panic::CaughtError;
use pgrx::pg_sys::{self, ForkNumber};
use sketch_core::bloom::block::{self, BLOCK_BYTES, Block};

use super::layout::{META_BYTES, PAGE_BYTES, Page, Place, SLOTS, Seal, array};
use super::meta::{FORMAT_VERSION, Meta, Stage, Unreadable};
use super::recent;
use crate::pg::error::raise_with;
use crate::pg::relation::Relation;

/// One fork of an open `bloom_filter` index.
#[derive(Clone, Copy)]
pub struct Storage {
    index: pg_sys::Relation,
    fork: ForkNumber::Type,
}

impl Storage {
    /// # Safety
    /// `index` is a `bloom_filter` index with storage, and stays open while the result is used.
    pub unsafe fn new(index: pg_sys::Relation) -> Storage {
        Storage { index, fork: ForkNumber::MAIN_FORKNUM }
    }

    /// The fork that an unlogged index is reset to after a crash.
    pub fn init_fork(self) -> Storage {
        Storage { fork: ForkNumber::INIT_FORKNUM, ..self }
    }

    pub fn meta(self) -> Meta {
        match Meta::decode(self.share(Seal::META).read(Place::Meta)) {
            Ok(meta) => meta,
            Err(Unreadable::Nonsense) => self.damaged("its meta page does not decode".into()),
            Err(Unreadable::Version(version)) => self.refuse(
                PgSqlErrorCode::ERRCODE_FEATURE_NOT_SUPPORTED,
                format!("has format version {version}, but this build reads {FORMAT_VERSION}"),
            ),
        }
    }

    /// Changes the meta page, and what `change` likes past the last stage, one session at a time.
    pub fn revise(self, change: impl FnOnce(&mut Meta)) -> Meta {
        let exclusive = pg_sys::ExclusiveLock as pg_sys::LOCKMODE;
        // SAFETY: the index is open. An error releases the lock with its transaction.
        unsafe { pg_sys::LockPage(self.index, 0, exclusive) };
        let mut meta = self.meta();
        let before = meta.encode();
        change(&mut meta);
        let after = meta.encode();
        if after != before {
            self.exclusive(Seal::META).write(&[(Place::Meta, &after)]);
        }
        // SAFETY: locked above.
        unsafe { pg_sys::UnlockPage(self.index, 0, exclusive) };
        meta
    }

    pub fn contains(self, meta: &Meta, stage: &Stage, key: u64) -> bool {
        let spot = stage.locate(key);
        let page = self.share(meta.seal(stage.first_block + spot.page));
        block::contains(page.slot(spot.slot), spot.hash, stage.probes)
    }

    pub fn share(self, seal: Seal) -> Locked {
        self.lock(seal, self.pin(seal.block), pg_sys::BUFFER_LOCK_SHARE)
    }

    pub fn exclusive(self, seal: Seal) -> Locked {
        self.lock(seal, self.pin(seal.block), pg_sys::BUFFER_LOCK_EXCLUSIVE)
    }

    fn pin(self, block: u32) -> pg_sys::Buffer {
        debug_assert_eq!(self.fork, ForkNumber::MAIN_FORKNUM, "the init fork is only written");
        // SAFETY: the index is open.
        unsafe { recent::pin(self.index, block, || self.read(block)) }
    }

    fn read(self, block: u32) -> pg_sys::Buffer {
        let normal = pg_sys::ReadBufferMode::RBM_NORMAL;
        // SAFETY: the index is open; a block past its end is an error.
        let pinned = catch_unwind(AssertUnwindSafe(|| unsafe {
            pg_sys::ReadBufferExtended(self.index, self.fork, block, normal, std::ptr::null_mut())
        }));
        // PostgreSQL finds a bad page header or a short file itself, but gives no hint.
        pinned.unwrap_or_else(|error| match error.downcast_ref() {
            Some(CaughtError::PostgresError(report))
                if report.sql_error_code() == PgSqlErrorCode::ERRCODE_DATA_CORRUPTED =>
            {
                self.damaged(report.message().into())
            }
            _ => resume_unwind(error),
        })
    }

    fn lock(self, seal: Seal, buffer: pg_sys::Buffer, mode: u32) -> Locked {
        // SAFETY: the buffer is pinned.
        let page = unsafe {
            pg_sys::LockBuffer(buffer, mode as i32);
            pg_sys::BufferGetPage(buffer).cast()
        };
        Locked { storage: self, seal, buffer, page }
    }

    /// Writes the meta page of a new index.
    pub fn create(self, meta: &Meta) {
        self.put(Seal::META, |page| {
            page[Place::Meta.bytes()].copy_from_slice(&meta.encode());
            Seal::META.stamp(page, Place::Meta);
        });
    }

    /// Writes a whole filter page that no stage in use holds yet.
    pub fn put_filter_page(self, seal: Seal, slots: &[Block], keys: u32) {
        self.put(seal, |page| {
            page[Place::Count.bytes()].copy_from_slice(&keys.to_le_bytes());
            for (number, slot) in slots.iter().enumerate() {
                page[Place::Slot(number).bytes()].copy_from_slice(slot);
            }
            Place::on_filter_page().for_each(|place| seal.stamp(page, place));
        });
    }

    pub fn put_empty_page(self, seal: Seal) {
        self.put_filter_page(seal, &[[0; BLOCK_BYTES]; SLOTS], 0);
    }

    /// Pages are put in order, by one session at a time. One that an interrupted
    /// growth left behind is written over.
    fn put(self, seal: Seal, fill: impl FnOnce(&mut Page)) {
        pgrx::check_for_interrupts!();
        let mut image = [0; PAGE_BYTES];
        fill(&mut image);
        // SAFETY: the index is open.
        let length = unsafe { pg_sys::RelationGetNumberOfBlocksInFork(self.index, self.fork) };
        if length < seal.block {
            self.damaged(format!("it ends at block {length}, short of block {}", seal.block));
        }
        let block = if length == seal.block { pg_sys::InvalidBlockNumber } else { seal.block };
        let locked = self.lock(seal, self.read(block), pg_sys::BUFFER_LOCK_EXCLUSIVE);
        let header = locked.page.cast::<pg_sys::PageHeaderData>();
        // SAFETY: the buffer is locked exclusively, and is logged in the same critical section.
        locked.change(|| unsafe {
            let start = size_of::<pg_sys::PageHeaderData>();
            pg_sys::PageInit(locked.page.cast(), PAGE_BYTES, 0);
            (&mut *locked.page)[start..].copy_from_slice(&image[start..]);
            // Replay zeroes whatever lies between pd_lower and pd_upper.
            (*header).pd_lower = (*header).pd_upper;
            if self.is_logged() {
                pg_sys::log_newpage_buffer(locked.buffer, true);
            }
        });
    }

    fn is_logged(self) -> bool {
        // SAFETY: the index is open.
        let persistence = unsafe { (*(*self.index).rd_rel).relpersistence } as u8;
        persistence == pg_sys::RELPERSISTENCE_PERMANENT || self.fork == ForkNumber::INIT_FORKNUM
    }

    #[cold]
    fn damaged(self, how: String) -> ! {
        self.refuse(PgSqlErrorCode::ERRCODE_DATA_CORRUPTED, format!("is damaged: {how}"))
    }

    fn refuse(self, code: PgSqlErrorCode, why: String) -> ! {
        // A page may be locked, so this names the index without reading any catalog.
        // SAFETY: the index is open.
        let name = Relation::locked(unsafe { (*self.index).rd_id }).name();
        raise_with(
            code,
            format!("bloom_filter index \"{name}\" {why}"),
            format!("Rebuild it with REINDEX INDEX \"{}\".", name.replace('"', "\"\"")),
        )
    }
}

/// A pinned and locked page.
pub struct Locked {
    storage: Storage,
    seal: Seal,
    buffer: pg_sys::Buffer,
    page: *mut Page,
}

impl Locked {
    /// The bytes as they are, with no CRC checked.
    pub fn unchecked(&self) -> &Page {
        // SAFETY: the lock keeps others from changing the page.
        unsafe { &*self.page }
    }

    fn read(&self, place: Place) -> &[u8] {
        self.seal.read(self.unchecked(), place).unwrap_or_else(|_| {
            self.storage.damaged(format!("checksum mismatch in {place} of block {}", self.seal.block))
        })
    }

    pub fn slot(&self, slot: usize) -> &Block {
        self.read(Place::Slot(slot)).try_into().expect("a slot is one block")
    }

    pub fn keys(&self) -> u32 {
        u32::from_le_bytes(array(self.read(Place::Count)))
    }

    /// Replaces places, and their CRCs, on a page that is locked exclusively.
    ///
    /// The WAL record is a generic one: runs of offset, length and bytes. It is put together here
    /// because GenericXLogFinish finds the runs by comparing whole pages, which costs several
    /// times the rest of an insert.
    pub fn write(&mut self, changes: &[(Place, &[u8])]) {
        const RUN_HEADER_BYTES: usize = 4;
        let mut record = [0; META_BYTES + 4 * RUN_HEADER_BYTES];
        let mut length = 0;
        self.change(|| {
            // SAFETY: the lock is exclusive, and `&mut self` rules out borrowed bytes.
            let page = unsafe { &mut *self.page };
            for &(place, bytes) in changes {
                page[place.bytes()].copy_from_slice(bytes);
                self.seal.stamp(page, place);
                for run in [place.crc(), place.bytes()] {
                    let header = [run.start, run.len()].map(|field| (field as u16).to_ne_bytes());
                    for part in [header.as_flattened(), &page[run]] {
                        record[length..length + part.len()].copy_from_slice(part);
                        length += part.len();
                    }
                }
            }
            if self.storage.is_logged() {
                // SAFETY: in a critical section, with the buffer dirty and locked exclusively.
                unsafe { self.log(&mut record[..length]) };
            }
        });
    }

    unsafe fn log(&self, record: &mut [u8]) {
        // SAFETY: the caller's promise; `record` lives until XLogInsert has copied it.
        unsafe {
            pg_sys::XLogBeginInsert();
            pg_sys::XLogRegisterBuffer(0, self.buffer, pg_sys::REGBUF_STANDARD as u8);
            pg_sys::XLogRegisterBufData(0, record.as_mut_ptr().cast(), record.len() as _);
            let lsn = pg_sys::XLogInsert(pg_sys::RmgrIds::RM_GENERIC_ID as pg_sys::RmgrId, 0);
            (*self.page.cast::<pg_sys::PageHeaderData>()).pd_lsn =
                pg_sys::PageXLogRecPtr { xlogid: (lsn >> 32) as u32, xrecoff: lsn as u32 };
        }
    }

    /// Marks the page dirty and runs `change` in a critical section.
    fn change(&self, change: impl FnOnce()) {
        // SAFETY: a backend has one thread, and the buffer is locked exclusively.
        unsafe {
            pg_sys::CritSectionCount += 1;
            pg_sys::MarkBufferDirty(self.buffer);
            change();
            pg_sys::CritSectionCount -= 1;
        }
    }
}

impl Drop for Locked {
    fn drop(&mut self) {
        // On an error, the abort of the transaction releases the buffer.
        if !std::thread::panicking() {
            // SAFETY: this value holds the pin and the lock.
            unsafe { pg_sys::UnlockReleaseBuffer(self.buffer) }
        }
    }
}
