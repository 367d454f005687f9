//! An exact set of values, to hold sketches against.

use crate::hash::xxh3;
use crate::{Append, Memory, Vec};
use hashbrown::HashTable;
use std::ops::Range;

struct Entry {
    hash: u64,
    bytes: Range<u32>,
}

/// Members are compared by their bytes. The hash only finds them.
pub struct ExactSet<M: Memory> {
    entries: HashTable<Entry, M>,
    bytes: Vec<u8, M>,
}

impl<M: Memory> ExactSet<M> {
    pub fn new(memory: M) -> Self {
        Self { entries: HashTable::new_in(memory), bytes: Vec::new_in(memory) }
    }

    pub fn count(&self) -> usize {
        self.entries.len()
    }

    /// Asks `may_grow` before each allocation, with its size in bytes. Returns whether the value is now in the set.
    #[inline]
    pub fn insert(&mut self, value: &[u8], may_grow: impl FnOnce(usize) -> bool) -> bool {
        let hash = xxh3(value);
        let is_same = |entry: &Entry| {
            entry.hash == hash && self.bytes[entry.bytes.start as usize..entry.bytes.end as usize] == *value
        };
        if self.entries.find(hash, is_same).is_some() {
            return true;
        }
        let start = self.bytes.len();
        let Ok(end) = u32::try_from(start + value.len()) else { return false };
        let is_full = self.entries.len() == self.entries.capacity();
        let growth = usize::from(is_full) * 2 * self.entries.allocation_size()
            + usize::from(end as usize > self.bytes.capacity()) * 2 * end as usize;
        if growth > 0 && !may_grow(growth) {
            return false;
        }
        self.bytes.append_slice(value);
        self.entries.insert_unique(hash, Entry { hash, bytes: start as u32..end }, |entry| entry.hash);
        true
    }
}
