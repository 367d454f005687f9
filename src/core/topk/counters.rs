//! The counters of a topk in memory, found by hash, with their labels in one buffer.

use crate::memory::filled;
use crate::{Append, Memory, Vec};
use hashbrown::HashTable;
use std::ops::Range;

#[derive(Clone)]
pub struct Counter {
    pub hash: u64,
    /// The weight that was seen of this value while it had a counter.
    pub seen: u64,
    /// By how much its upper bound passes that of an unlisted value.
    pub lead: u64,
    /// Whether the label is still in its host's form, and not yet text.
    pub is_raw: bool,
    label: Range<usize>,
}

pub struct Counters<M: Memory> {
    counters: Vec<Counter, M>,
    index: HashTable<u32, M>,
    labels: Vec<u8, M>,
}

impl<M: Memory> Counters<M> {
    pub fn new(memory: M) -> Self {
        Self { counters: Vec::new_in(memory), index: HashTable::new_in(memory), labels: Vec::new_in(memory) }
    }

    pub fn memory(&self) -> M {
        *self.labels.allocator()
    }

    pub fn len(&self) -> usize {
        self.counters.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Counter, &[u8])> {
        self.counters.iter().map(|counter| (counter, &self.labels[counter.label.clone()]))
    }

    /// Adds to the value's counter, if it has one. Returns whether it has.
    #[inline(always)]
    pub fn raise(&mut self, hash: u64, seen: u64, lead: u64) -> bool {
        let Some(&place) = self.index.find(hash, |&place| self.counters[place as usize].hash == hash) else {
            return false;
        };
        let counter = &mut self.counters[place as usize];
        counter.seen += seen;
        counter.lead += lead;
        true
    }

    /// For a value that has no counter.
    #[inline(always)]
    pub fn insert(&mut self, hash: u64, seen: u64, lead: u64, label: &[u8], is_raw: bool) {
        let start = self.labels.len();
        self.labels.append_slice(label);
        self.counters.push(Counter { hash, seen, lead, is_raw, label: start..self.labels.len() });
        self.index_counter(self.counters.len() - 1);
    }

    #[inline(always)]
    fn index_counter(&mut self, place: usize) {
        let hash_at = |&place: &u32| self.counters[place as usize].hash;
        self.index.insert_unique(hash_at(&(place as u32)), place as u32, hash_at);
    }

    pub fn label_bytes(&self) -> usize {
        self.labels.len()
    }

    /// Keeps the `k` with the highest leads, and lowers those by the highest that is dropped. Returns that amount.
    #[inline(never)]
    pub fn keep(&mut self, k: usize) -> u64 {
        if self.counters.len() <= k {
            return 0;
        }
        let mut leads = filled(0, self.counters.len(), self.memory());
        leads.iter_mut().zip(&self.counters).for_each(|(lead, counter)| *lead = counter.lead);
        let (kept, &mut cut, _) = leads.select_nth_unstable_by(k, |a, b| b.cmp(a));
        // Without some of those that tie with the cut, evenly spread values would list nothing.
        let mut ties = kept.iter().filter(|&&lead| lead == cut).count();

        let mut labels = Vec::with_capacity_in(self.labels.len(), self.memory());
        self.counters.retain_mut(|counter| {
            let is_kept = counter.lead > cut || (counter.lead == cut && ties > 0);
            if is_kept {
                ties -= usize::from(counter.lead == cut);
                counter.lead -= cut;
                let start = labels.len();
                labels.append_slice(&self.labels[counter.label.clone()]);
                counter.label = start..labels.len();
            }
            is_kept
        });
        self.labels = labels;
        self.index.clear();
        (0..self.counters.len()).for_each(|place| self.index_counter(place));
        cut
    }

    /// Replaces each raw label by what `write_text` appends for it.
    pub fn make_labels_text(&mut self, mut write_text: impl FnMut(&[u8], &mut Vec<u8, M>)) {
        let mut labels = Vec::with_capacity_in(self.labels.len(), self.memory());
        for counter in &mut self.counters {
            let (start, label) = (labels.len(), &self.labels[counter.label.clone()]);
            if std::mem::take(&mut counter.is_raw) {
                write_text(label, &mut labels)
            } else {
                labels.append_slice(label)
            }
            counter.label = start..labels.len();
        }
        self.labels = labels;
    }
}
