//! The hashes of a build, kept until their number is known, within a memory budget.
//!
//! They are grouped by their top bits. A hash's page rises with those bits, so the filter can be
//! filled a run of pages at a time, reading each group about once.

use pgrx::pg_sys;
use sketch_core::Vec;

use super::layout::PAGE_BYTES;
use crate::pg::memory::Context;

const GROUP_BITS: u32 = 6;
const GROUPS: usize = 1 << GROUP_BITS;
const HASH_BYTES: usize = size_of::<u64>();
const NO_CHUNK: u64 = u64::MAX;

struct Group {
    hashes: Vec<u64, Context>,
    /// The file block of the group's latest chunk. Each chunk ends with that of the one before.
    last_chunk: u64,
}

pub struct Spool {
    groups: [Group; GROUPS],
    chunk_blocks: usize,
    file: Option<*mut pg_sys::BufFile>,
    file_blocks: u64,
}

impl Spool {
    pub fn new(budget_bytes: usize) -> Spool {
        // A power of two is what a growing vector comes to hold.
        let chunk_blocks = 1 << (budget_bytes / (GROUPS + 1) / PAGE_BYTES).clamp(1, 4096).ilog2();
        // In PostgreSQL's memory, running out is an error; on Rust's heap it would end the process.
        let groups = std::array::from_fn(|_| Group { hashes: Vec::new_in(Context::current()), last_chunk: NO_CHUNK });
        Spool { groups, chunk_blocks, file: None, file_blocks: 0 }
    }

    fn chunk_words(&self) -> usize {
        self.chunk_blocks * PAGE_BYTES / HASH_BYTES
    }

    pub fn push(&mut self, hash: u64) {
        let chunk_words = self.chunk_words();
        let group = &mut self.groups[(hash >> (u64::BITS - GROUP_BITS)) as usize];
        group.hashes.push(hash);
        if group.hashes.len() + 1 < chunk_words {
            return;
        }
        group.hashes.push(group.last_chunk);
        // SAFETY: the file is open until `close` or an abort, and the vector is a chunk long.
        unsafe {
            let file = *self.file.get_or_insert_with(|| pg_sys::BufFileCreateTemp(false));
            pg_sys::BufFileWrite(file, group.hashes.as_mut_ptr().cast(), chunk_words * HASH_BYTES);
        }
        group.hashes.clear();
        group.last_chunk = self.file_blocks;
        self.file_blocks += self.chunk_blocks as u64;
    }

    /// Visits the hashes of each group that is `wanted`, given its least and greatest possible hash.
    pub fn visit(&self, wanted: impl Fn(u64, u64) -> bool, mut visit: impl FnMut(&[u64])) {
        let mut chunk = Vec::new_in(Context::current());
        for (number, group) in self.groups.iter().enumerate() {
            let least = (number as u64) << (u64::BITS - GROUP_BITS);
            if !wanted(least, least | (u64::MAX >> GROUP_BITS)) {
                continue;
            }
            visit(&group.hashes);
            let mut block = group.last_chunk;
            while block != NO_CHUNK {
                pgrx::check_for_interrupts!();
                self.read(block, &mut chunk);
                block = chunk.pop().expect("a chunk ends with its link");
                visit(&chunk);
            }
        }
    }

    fn read(&self, block: u64, chunk: &mut Vec<u64, Context>) {
        chunk.resize(self.chunk_words(), 0);
        let (file, bytes) = (self.file.expect("a chunk was written"), chunk.len() * HASH_BYTES);
        // SAFETY: the file is open, and the vector has room for `bytes`.
        let whole = unsafe {
            pg_sys::BufFileSeekBlock(file, block as _) == 0
                && pg_sys::BufFileRead(file, chunk.as_mut_ptr().cast(), bytes) == bytes
        };
        assert!(whole, "the temporary file of a bloom_filter build was cut short");
    }

    pub fn close(self) {
        if let Some(file) = self.file {
            // SAFETY: the file is open, and `self` is consumed.
            unsafe { pg_sys::BufFileClose(file) }
        }
    }
}
