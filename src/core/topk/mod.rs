//! The most frequent values, in `k` counters: the Misra-Gries summary, cut in batches.
//!
//! A cut takes the same amount from more than `k` counters, so all cuts together come to at most `weight / (k + 1)`.
//! That sum bounds the count of every unlisted value, and the error of every listed one, after any merges.

pub mod agreement;
mod counters;
pub mod stored;

use crate::envelope::{MOST_BYTES, Stored, seal};
use crate::hash::{Hashed, Identity};
use crate::header::Layout;
use crate::{Error, Fault, Memory, Result, Sketch, Vec};
use counters::Counters;
use serde::{Deserialize, Serialize};
use std::cmp::Reverse;
use std::ops::RangeInclusive;
use stored::Item;

pub const COUNTERS: RangeInclusive<u32> = 1..=100_000;
pub const DEFAULT_K: u32 = 1000;
/// The `k` of an empty summary that was never given one.
pub const UNSET: u32 = 0;
pub const LONGEST_VALUE: usize = 1 << 20;
/// So short that even the largest `k` cannot pass the limit on the size of a summary.
pub const LONGEST_UNABRIDGED: usize = 2000;
/// Memory holds this many times `k` counters between cuts.
const HEADROOM: usize = 4;
/// Past this, cuts come sooner, so that long values take little more memory than they will stored.
const MANY_LABEL_BYTES: usize = 16 << 20;

pub fn check_k(k: i32) -> Result<u32> {
    u32::try_from(k).ok().filter(|k| COUNTERS.contains(k)).ok_or_else(|| {
        Error::new(Fault::BadParameter, format!("k must be from 1 to {}, not {k}", COUNTERS.end())).hint(
            "It is the number of counters. About ten times the number of values that you want to list works well.",
        )
    })
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Totals {
    pub k: u32,
    /// Of all the values that were added.
    pub weight: u64,
    /// The most that a value which is not listed can have.
    pub unlisted: u64,
}

pub struct Topk<M: Memory> {
    identity: Identity,
    totals: Totals,
    counters: Counters<M>,
}

impl<M: Memory> Topk<M> {
    pub fn new(k: u32, memory: M) -> Self {
        Self { identity: Identity::NONE, totals: Totals { k, weight: 0, unlisted: 0 }, counters: Counters::new(memory) }
    }

    #[inline(always)]
    pub fn k(&self) -> u32 {
        self.totals.k
    }

    /// Most values are cut before they are stored, so `raw_label` may be in any form that is cheap to get.
    /// `make_labels_text` must then be called before `encode`.
    #[inline(always)]
    pub fn add(&mut self, value: Hashed, weight: i64, raw_label: &[u8]) -> Result<()> {
        self.add_labelled(value, weight, raw_label, true)
    }

    /// Counts a value of any length once. If its UTF-8 `text` is long, only the start of that is listed.
    pub fn add_abridged(&mut self, value: Hashed, text: &[u8]) -> Result<()> {
        if text.len() <= LONGEST_UNABRIDGED {
            return self.add_labelled(value, 1, text, false);
        }
        let starts_character = |byte: &u8| byte & 0xC0 != 0x80;
        let end = text[..=LONGEST_UNABRIDGED].iter().rposition(starts_character).unwrap_or(0);
        let rest = format!("... [{} bytes, hash {:016x}]", text.len(), value.hash);
        self.add_labelled(value, 1, &[&text[..end], rest.as_bytes()].concat(), false)
    }

    #[inline(always)]
    fn add_labelled(&mut self, value: Hashed, weight: i64, label: &[u8], is_raw: bool) -> Result<()> {
        if weight < 0 || label.len() > LONGEST_VALUE {
            return Err(unfit(weight, label.len()));
        }
        if weight == 0 {
            return Ok(());
        }
        if self.totals.k == UNSET {
            self.totals.k = DEFAULT_K;
        }
        self.identity.admit(value.identity)?;
        self.add_weight(weight as u64)?;
        self.count(value.hash, weight as u64, weight as u64, label, is_raw);
        self.check_size()
    }

    /// Cuts down to `k` counters, and replaces each raw label that is left by the UTF-8 that `write_text` appends.
    pub fn make_labels_text(&mut self, write_text: impl FnMut(&[u8], &mut Vec<u8, M>)) {
        self.cut();
        self.counters.make_labels_text(write_text);
    }

    #[inline(always)]
    fn add_weight(&mut self, weight: u64) -> Result<()> {
        if self.totals.weight + weight > i64::MAX as u64 {
            return Err(Error::new(Fault::Limit, "the total weight of a topk is out of range for bigint")
                .hint("Give the weights in a larger unit."));
        }
        self.totals.weight += weight;
        Ok(())
    }

    #[inline(always)]
    fn count(&mut self, hash: u64, seen: u64, lead: u64, label: &[u8], is_raw: bool) {
        if !self.counters.raise(hash, seen, lead) {
            self.counters.insert(hash, seen, lead, label, is_raw);
            let k = self.totals.k as usize;
            let room = if self.counters.label_bytes() > MANY_LABEL_BYTES { k + k / 8 } else { (HEADROOM * k).max(256) };
            if self.counters.len() > room {
                self.cut();
            }
        }
    }

    #[inline(always)]
    fn check_size(&self) -> Result<()> {
        if self.counters.label_bytes() > MOST_BYTES {
            return Err(Error::new(Fault::Limit, "the values of a topk are past the limit of 500 MB")
                .hint("Lower k, or add a prefix or a digest of each value instead."));
        }
        Ok(())
    }

    fn cut(&mut self) {
        self.totals.unlisted += self.counters.keep(self.totals.k as usize);
    }

    /// Takes in another summary's totals. Returns whether it has any values.
    fn admit(&mut self, totals: Totals, identity: Identity) -> Result<bool> {
        // Of two empty summaries the larger wins, so that the order of a merge does not matter.
        if self.identity == Identity::NONE && (identity != Identity::NONE || totals.k > self.totals.k) {
            self.totals.k = totals.k;
        }
        self.identity.admit(identity)?;
        if identity != Identity::NONE && totals.k != self.totals.k {
            let message = format!("cannot merge topk summaries of {} and {} counters", self.totals.k, totals.k);
            return Err(Error::new(Fault::Mismatch, message).hint("Build both with the same k."));
        }
        self.add_weight(totals.weight)?;
        self.totals.unlisted += totals.unlisted;
        Ok(identity != Identity::NONE)
    }
}

impl<M: Memory> Sketch<M> for Topk<M> {
    fn unset(memory: M) -> Self {
        Self::new(UNSET, memory)
    }

    fn merge(&mut self, other: &mut Self) -> Result<()> {
        if self.admit(other.totals, other.identity)? {
            other.counters.iter().for_each(|(it, label)| self.count(it.hash, it.seen, it.lead, label, it.is_raw));
        }
        self.check_size()
    }

    fn merge_stored(&mut self, stored: &Stored) -> Result<()> {
        let totals = stored::totals(&stored.head.header)?;
        self.admit(totals, stored.head.header.identity)?;
        stored::for_each_item(totals, &stored.payload(self.counters.memory()), |item| {
            self.count(item.hash, item.lower, item.upper - totals.unlisted, item.label, false);
        })?;
        self.check_size()
    }

    fn encode(&mut self, out: &mut Vec<u8, M>) -> Result<()> {
        self.cut();
        let (mut items, mut payload) = (Vec::new_in(*out.allocator()), Vec::new_in(*out.allocator()));
        items.extend(self.counters.iter().map(|(counter, label)| {
            assert!(!counter.is_raw, "labels are made text before they are stored");
            Item { hash: counter.hash, lower: counter.seen, upper: counter.lead + self.totals.unlisted, label }
        }));
        // Only a forged input that lists one value twice can lead here.
        if items.iter().any(|item| item.lower > item.upper) {
            return Err(Error::malformed("a value is listed twice"));
        }
        if !items.iter().all(|item| stored::is_text(item.label)) {
            return Err(Error::new(Fault::Mismatch, "a topk cannot list text that is not valid UTF-8")
                .hint("This database's encoding is SQL_ASCII. Add the text as bytea."));
        }
        items.sort_unstable_by_key(|item| (Reverse(item.lower), Reverse(item.upper), item.label, item.hash));
        items.iter().for_each(|item| item.write(&mut payload));
        seal(Layout::Topk(self.totals), self.identity, &payload, out)
    }
}

#[cold]
fn unfit(weight: i64, len: usize) -> Error {
    if weight < 0 {
        return Error::new(Fault::BadParameter, format!("a weight cannot be negative, as {weight} is"))
            .hint("A topk cannot take anything back. Leave such rows out with FILTER, or count them in another topk.");
    }
    Error::new(Fault::Limit, format!("a value of {len} bytes is past the limit of {LONGEST_VALUE} for a topk"))
        .hint("Add a prefix or a digest of it instead.")
}
