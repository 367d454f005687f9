//! The contents of a small sketch: a set of hashes that is nearly sorted as it stands.

use crate::memory::{Append, Memory, Vec, filled};

/// An evenly spread number. Zero marks an empty slot, and is never a member.
pub trait Key: Copy + Ord + Default + Into<u64> {}
impl Key for u32 {}
impl Key for u64 {}

/// Open addressing, with a key's top bits as its slot.
pub struct Set<K, M: Memory> {
    slots: Vec<K, M>,
    len: usize,
}

impl<K: Key, M: Memory> Set<K, M> {
    const FEWEST_SLOTS: usize = 32;

    pub fn new(memory: M) -> Self {
        Self { slots: Vec::new_in(memory), len: 0 }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn memory(&self) -> M {
        *self.slots.allocator()
    }

    /// Makes room for `more` keys, of which some may be duplicates.
    #[inline]
    pub fn reserve(&mut self, more: usize) {
        if (self.len + more) * 8 > self.slots.len() * 5 {
            self.grow(self.len + more);
        }
    }

    #[inline(never)]
    fn grow(&mut self, keys: usize) {
        let slots = (keys * 2).next_power_of_two().max(Self::FEWEST_SLOTS);
        let mut old = std::mem::replace(self, Self { slots: filled(K::default(), slots, self.memory()), len: 0 });
        let len = pack(&mut old.slots);
        old.slots[..len].iter().for_each(|&key| self.insert(key));
    }

    /// The caller has reserved room.
    #[inline(always)]
    pub fn insert(&mut self, key: K) {
        let shift = size_of::<K>() as u32 * 8 - self.slots.len().trailing_zeros();
        let mut slot = (key.into() >> shift) as usize;
        while self.slots[slot] != key {
            if self.slots[slot] == K::default() {
                self.slots[slot] = key;
                self.len += 1;
                return;
            }
            slot = (slot + 1) & (self.slots.len() - 1);
        }
    }

    /// The keys, nearly in order.
    pub fn keys(&self, memory: M) -> Vec<K, M> {
        let mut keys = Vec::with_capacity_in(self.slots.len(), memory);
        keys.append_slice(&self.slots);
        let len = pack(&mut keys);
        keys.truncate(len);
        keys
    }

    pub fn sorted(&self, memory: M) -> Vec<K, M> {
        let mut keys = self.keys(memory);
        // Each key is a step or two from its place, where insertion is the fastest sort.
        for next in 1..keys.len() {
            let key = keys[next];
            let mut place = next;
            while place > 0 && keys[place - 1] > key {
                keys[place] = keys[place - 1];
                place -= 1;
            }
            keys[place] = key;
        }
        keys
    }
}

/// Moves the keys to the front, with no branch on whether a slot is empty, and counts them.
fn pack<K: Key>(slots: &mut [K]) -> usize {
    let mut len = 0;
    for index in 0..slots.len() {
        let key = slots[index];
        slots[len] = key;
        len += usize::from(key != K::default());
    }
    len
}

/// Hashes that wait to be applied together, so that their cache misses overlap.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Pending<K, const N: usize> {
    len: u8,
    keys: [K; N],
}

impl<K: Key, const N: usize> Pending<K, N> {
    pub fn new() -> Self {
        Self { keys: [K::default(); N], len: 0 }
    }

    /// Returns whether there was room.
    #[inline(always)]
    pub fn try_push(&mut self, key: K) -> bool {
        let Some(slot) = self.keys.get_mut(usize::from(self.len)) else { return false };
        *slot = key;
        self.len += 1;
        true
    }

    #[inline(always)]
    pub fn take(&mut self) -> &[K] {
        &self.keys[..usize::from(std::mem::take(&mut self.len))]
    }
}
