//! A blocked Bloom filter: "certainly not there" or "probably there", in about ten bits a key.

pub mod block;
mod fill;
mod shape;
mod stored;

pub use fill::Fill;
pub use shape::{DEFAULT_CAPACITY, DEFAULT_FP_RATE, FP_RATES, Parameters, Shape, check_fp_rate};
pub use stored::{Filter, Pages};

use crate::cpu::{prefetch, vectorized};
use crate::envelope::{Stored, seal};
use crate::hash::{Hashed, Identity};
use crate::header::Layout;
use crate::memory::filled;
use crate::set::{Pending, Set};
use crate::{Append, Error, Fault, Memory, Result, Sketch, Vec};
use block::BLOCK_BYTES;

/// A filter is probed a page at a time, so its pages are small.
pub const PAGE_BYTES: usize = 1024;
/// How much a long loop does between chances to cancel.
const STEP_BYTES: usize = 1 << 20;

enum Body<M: Memory> {
    List(Set<u64, M>),
    Dense(Vec<u8, M>),
}

pub struct Bloom<M: Memory> {
    identity: Identity,
    parameters: Parameters,
    /// A bound on the keys it holds. Once every bit is set, nothing else can tell the user what capacity would fit.
    offered: u64,
    pending: Pending<u64, 16>,
    body: Body<M>,
}

/// A set has no room for zero.
#[inline(always)]
fn key(value: Hashed) -> u64 {
    value.hash.max(1)
}

impl<M: Memory> Body<M> {
    fn add(&mut self, keys: &[u64], parameters: &Parameters) {
        let Shape { blocks: count, probes } = parameters.shape;
        match self {
            Self::Dense(bytes) => {
                let blocks = bytes.as_chunks_mut().0;
                let index = |key| block::index_of(key, count) as usize;
                for &key in keys {
                    prefetch(&blocks[index(key)][0]);
                    prefetch(&blocks[index(key)][BLOCK_BYTES - 1]);
                }
                for &key in keys {
                    block::insert(&mut blocks[index(key)], key, probes);
                }
            }
            Self::List(set) => {
                set.reserve(keys.len());
                keys.iter().for_each(|&key| set.insert(key));
                if set.len() > parameters.most_listed() {
                    self.blocks(parameters);
                }
            }
        }
    }

    /// Turns dense now.
    fn blocks(&mut self, parameters: &Parameters) -> &mut [u8] {
        if let Self::List(set) = self {
            let keys = set.keys(set.memory());
            *self = Self::Dense(filled(0, parameters.shape.blocks as usize * BLOCK_BYTES, set.memory()));
            self.add(&keys, parameters);
        }
        match self {
            Self::Dense(bytes) => bytes,
            Self::List(_) => unreachable!("the list has just turned dense"),
        }
    }

    fn merge_blocks<'a>(&mut self, pieces: impl Iterator<Item = &'a [u8]>, parameters: &Parameters) {
        let mut rest = self.blocks(parameters);
        for theirs in pieces {
            M::allow_cancel();
            let ours = rest.split_off_mut(..theirs.len()).expect("both filters have one shape");
            vectorized(
                #[inline(always)]
                || ours.iter_mut().zip(theirs).for_each(|(ours, theirs)| *ours |= theirs),
            );
        }
    }
}

impl<M: Memory> Bloom<M> {
    pub fn new(parameters: Parameters, memory: M) -> Self {
        Self {
            identity: Identity::NONE,
            parameters,
            offered: 0,
            pending: Pending::new(),
            body: Body::List(Set::new(memory)),
        }
    }

    #[inline(always)]
    pub fn parameters(&self) -> &Parameters {
        &self.parameters
    }

    #[inline(always)]
    pub fn add(&mut self, value: Hashed) -> Result<()> {
        if self.parameters.capacity == 0 {
            return Err(Error::new(Fault::Mismatch, "cannot add to a bloom whose capacity and fp_rate are unset")
                .hint("It came from an aggregate over no rows. Merge it into bloom_empty(capacity, fp_rate) first."));
        }
        self.identity.admit(value.identity)?;
        while !self.pending.try_push(key(value)) {
            self.flush();
        }
        Ok(())
    }

    #[inline(never)]
    fn flush(&mut self) {
        let keys = self.pending.take();
        self.offered += keys.len() as u64;
        self.body.add(keys, &self.parameters);
    }

    /// Fails if the filter is too full.
    pub fn fill(&mut self) -> Result<Fill> {
        self.flush();
        match &self.body {
            Body::List(set) => Ok(Fill::of_list(set.len())),
            Body::Dense(bytes) => {
                let pieces = bytes.chunks(STEP_BYTES).map(|piece| piece.as_chunks().0);
                Fill::of_blocks::<M>(pieces, self.parameters.shape.probes).check(self.parameters, self.offered)
            }
        }
    }

    /// Prepares to take in another filter's contents. Returns whether it has any.
    fn admit(&mut self, parameters: Parameters, identity: Identity) -> Result<bool> {
        // Of two empty filters the larger wins, so that the order of a merge does not matter.
        if self.identity == Identity::NONE && (identity != Identity::NONE || parameters > self.parameters) {
            self.parameters = parameters;
        }
        self.identity.admit(identity)?;
        if identity != Identity::NONE && parameters != self.parameters {
            let message = format!("cannot merge a bloom of {} with one of {parameters}", self.parameters);
            return Err(Error::new(Fault::Mismatch, message)
                .hint("Build both with the same fp_rate, and the same capacity: enough for their union."));
        }
        Ok(identity != Identity::NONE)
    }

    fn write(&self, out: &mut Vec<u8, M>) -> Result<()> {
        match &self.body {
            Body::Dense(bytes) => seal(Layout::BloomDense(self.parameters), self.identity, bytes, out),
            Body::List(set) => {
                let mut payload = Vec::with_capacity_in(set.len() * 8, *out.allocator());
                set.sorted(*out.allocator()).iter().for_each(|key| payload.append_slice(&key.to_le_bytes()));
                seal(Layout::BloomList(self.parameters), self.identity, &payload, out)
            }
        }
    }
}

impl<M: Memory> Sketch<M> for Bloom<M> {
    fn unset(memory: M) -> Self {
        Self::new(Parameters::UNSET, memory)
    }

    fn merge(&mut self, other: &mut Self) -> Result<()> {
        if self.admit(other.parameters, other.identity)? {
            other.flush();
            self.offered += other.offered;
            match &other.body {
                Body::List(set) => self.body.add(&set.keys(set.memory()), &self.parameters),
                Body::Dense(bytes) => self.body.merge_blocks(bytes.chunks(STEP_BYTES), &self.parameters),
            }
        }
        Ok(())
    }

    fn merge_stored(&mut self, stored: &Stored) -> Result<()> {
        let filter = Filter::new(stored.head)?;
        if !self.admit(filter.parameters, stored.head.header.identity)? {
            return Ok(());
        }
        let Some(listed) = filter.listed else {
            // A stored filter errs at most twice as often as it promised, so it holds less than this.
            self.offered += 2 * filter.parameters.capacity + filter.parameters.shape.blocks * 64;
            self.body.merge_blocks(stored.pieces(), &self.parameters);
            return Ok(());
        };
        self.offered += listed as u64;
        if let Body::List(set) = &mut self.body {
            set.reserve(listed);
        }
        for batch in stored.pieces().flat_map(|piece| piece.as_chunks().0.chunks(16)) {
            let mut keys = [0; 16];
            keys.iter_mut().zip(batch).for_each(|(key, bytes)| *key = u64::from_le_bytes(*bytes).max(1));
            self.body.add(&keys[..batch.len()], &self.parameters);
        }
        Ok(())
    }

    fn encode(&mut self, out: &mut Vec<u8, M>) -> Result<()> {
        self.fill()?;
        self.write(out)
    }

    /// A worker's part is not checked: only the leader can say what capacity the whole needs.
    fn encode_partial(&mut self, out: &mut Vec<u8, M>) -> Result<()> {
        self.flush();
        out.append_slice(&self.offered.to_le_bytes());
        self.write(out)
    }

    fn decode_partial(bytes: &[u8], memory: M) -> Result<Self> {
        let (offered, stored) = bytes.split_first_chunk().ok_or_else(|| Error::malformed("cut short"))?;
        Ok(Self { offered: u64::from_le_bytes(*offered), ..Self::decode(stored, memory)? })
    }
}
