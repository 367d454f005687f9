//! A TOAST pointer that rots can name a neighbour's value, whose checksums hold. Changing either row then deletes
//! the other's value. Two visible rows never share a value otherwise.

use std::collections::{HashMap, HashSet};

#[derive(Default)]
pub struct Pointers {
    /// A bitmap, in words, since a table's ids come in runs.
    seen: HashMap<u32, u64>,
    pub shared: HashSet<u32>,
}

impl Pointers {
    pub fn note(&mut self, ids: impl Iterator<Item = u32>) {
        for id in ids {
            let (word, bit) = (self.seen.entry(id / u64::BITS).or_default(), 1 << (id % u64::BITS));
            if *word & bit != 0 {
                self.shared.insert(id);
            }
            *word |= bit;
        }
    }
}
