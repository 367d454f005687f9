//! The groups that a SketchScan has seen since it last handed them on, each with its count and its sketches.

use super::job::MOST_KEYS;
use crate::pg::memory::{Arena, Context};
use sketch_core::Vec;
use sketch_core::cpu::prefetch;
use sketch_core::hash::xxh3;
use sketch_core::hll::Hll;
use std::mem::ManuallyDrop;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Key {
    values: [i64; MOST_KEYS],
    is_null: [bool; MOST_KEYS],
}

impl Key {
    #[inline(always)]
    pub fn set(&mut self, part: usize, value: Option<i64>) {
        (self.values[part], self.is_null[part]) = (value.unwrap_or(0), value.is_none());
    }

    pub fn parts(self) -> impl Iterator<Item = Option<i64>> {
        self.values.into_iter().zip(self.is_null).map(|(value, is_null)| (!is_null).then_some(value))
    }

    #[inline(always)]
    fn hash(&self) -> u32 {
        xxh3(self.values.map(i64::to_ne_bytes).as_flattened()) as u32
    }
}

/// A count of zero marks a free slot.
#[derive(Clone, Copy, Default)]
struct Slot {
    key: Key,
    count: u64,
    group: u32,
}

/// In blocks, so that making room never copies them.
const SKETCHES_A_BLOCK: usize = 32;

/// Open addressing, so that a page's slots can be prefetched, which a library's table does not allow.
pub struct Groups {
    slots: Vec<Slot, Context>,
    slot_of_group: Vec<u32, Context>,
    /// They go with `memory` all at once.
    sketches: ManuallyDrop<Vec<Vec<Hll<Context>, Context>, Context>>,
    precisions: Vec<u8, Context>,
    /// Holds all of the above, so it is dropped last.
    memory: Arena,
}

impl Groups {
    /// Each group has a sketch of each precision.
    ///
    /// # Safety
    /// `parent` is not reset while the result is used or dropped.
    pub unsafe fn new(precisions: impl Iterator<Item = u8>, parent: Context) -> Self {
        // SAFETY: by this function's contract. What is allocated in it is dropped first.
        let arena = unsafe { Arena::under(parent) };
        let memory = arena.memory();
        let (slots, slot_of_group) = (Vec::new_in(memory), Vec::new_in(memory));
        let sketches = ManuallyDrop::new(Vec::new_in(memory));
        let mut groups = Self { slots, slot_of_group, sketches, precisions: Vec::new_in(memory), memory: arena };
        groups.precisions.extend(precisions);
        groups.slots.resize(16, Slot::default());
        groups
    }

    pub fn len(&self) -> usize {
        self.slot_of_group.len()
    }

    pub fn bytes(&self) -> usize {
        self.memory.memory().bytes()
    }

    /// Counts a row for each key, and puts its group's number in `groups`.
    pub fn count_all(&mut self, keys: &[Key], groups: &mut [u32]) {
        for (key, hash) in keys.iter().zip(&mut *groups) {
            *hash = key.hash();
            prefetch(&self.slots[*hash as usize & (self.slots.len() - 1)]);
        }
        for (key, group) in keys.iter().zip(groups) {
            *group = self.count_hashed(key, *group, 1);
            prefetch(self.sketch(*group, 0));
        }
    }

    /// Counts rows, at least one, and returns their group's number.
    pub fn count(&mut self, key: &Key, rows: usize) -> u32 {
        self.count_hashed(key, key.hash(), rows as u64)
    }

    #[inline(always)]
    fn count_hashed(&mut self, key: &Key, hash: u32, rows: u64) -> u32 {
        let place = self.place_for(key, hash);
        let slot = &mut self.slots[place];
        slot.count += rows;
        if slot.count == rows { self.start(key, place) } else { slot.group }
    }

    #[inline(always)]
    fn place_for(&self, key: &Key, hash: u32) -> usize {
        let mut place = hash as usize & (self.slots.len() - 1);
        while self.slots[place].count != 0 && self.slots[place].key != *key {
            place = (place + 1) & (self.slots.len() - 1);
        }
        place
    }

    #[inline(never)]
    fn start(&mut self, key: &Key, place: usize) -> u32 {
        let (group, memory) = (self.len() as u32, self.memory.memory());
        (self.slots[place].key, self.slots[place].group) = (*key, group);
        self.slot_of_group.push(place as u32);
        for &precision in &self.precisions {
            if self.sketches.last().is_none_or(|block| block.len() == SKETCHES_A_BLOCK) {
                // The first block is small, so that one group takes little of a small work_mem.
                self.sketches.push(Vec::with_capacity_in(if group == 0 { 1 } else { SKETCHES_A_BLOCK }, memory));
            }
            self.sketches.last_mut().expect("there is a block with room").push(Hll::new(precision, memory));
        }
        if self.len() * 2 > self.slots.len() {
            let before = std::mem::replace(&mut self.slots, Vec::new_in(memory));
            self.slots.resize(before.len() * 2, Slot::default());
            for slot in before.iter().filter(|slot| slot.count != 0) {
                let place = self.place_for(&slot.key, slot.key.hash());
                (self.slots[place], self.slot_of_group[slot.group as usize]) = (*slot, place as u32);
            }
        }
        group
    }

    pub fn key_and_count(&self, group: usize) -> (Key, u64) {
        let slot = &self.slots[self.slot_of_group[group] as usize];
        (slot.key, slot.count)
    }

    #[inline(always)]
    pub fn sketch(&mut self, group: u32, which: usize) -> &mut Hll<Context> {
        let place = group as usize * self.precisions.len() + which;
        &mut self.sketches[place / SKETCHES_A_BLOCK][place % SKETCHES_A_BLOCK]
    }
}
