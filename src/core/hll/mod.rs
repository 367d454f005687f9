//! HyperLogLog: a count of distinct values in a few kilobytes.

mod body;
mod dense;
mod estimate;
pub mod foreign;
mod likelihood;
mod list;
mod overlap;
mod plausible;
pub mod stored;
mod token;

pub use estimate::{Bounds, Histogram, Summary, nominal_error};
pub use overlap::Overlap;

use crate::cpu::vectorized;
use crate::envelope::{Stored, seal};
use crate::hash::{Hashed, Identity};
use crate::header::Layout;
use crate::set::{Pending, Set};
use crate::{Error, Fault, Memory, Result, Sketch, Vec};
use body::{Body, Rule};
use dense::Dense;
use std::ops::RangeInclusive;
use token::Token;

pub const PRECISIONS: RangeInclusive<u8> = 4..=18;
pub const DEFAULT_PRECISION: u8 = 14;
/// The precision of an empty sketch that was never given one.
pub const UNSET: u8 = 0;

pub fn check_precision(log2m: i32) -> Result<u8> {
    u8::try_from(log2m).ok().filter(|precision| PRECISIONS.contains(precision)).ok_or_else(|| {
        let (lowest, highest) = PRECISIONS.into_inner();
        Error::new(Fault::BadParameter, format!("hll precision must be from {lowest} to {highest}, not {log2m}"))
            .hint("It is the base-2 logarithm of the number of registers. The default, 14, gives 0.81% standard error.")
    })
}

#[inline(always)]
pub const fn max_rank(precision: u8) -> u8 {
    64 - precision + 1
}

/// A longer list would be about as large as the registers.
#[inline(always)]
pub const fn most_tokens(precision: u8) -> usize {
    (1 << precision) / 8
}

/// What each add reads comes first, in one cache line.
#[repr(C)]
pub struct Hll<M: Memory> {
    identity: Identity,
    precision: u8,
    /// The most that the narrow registers of an imported sketch could hold. One that high stands for any higher rank.
    ceiling: Option<u8>,
    pending: Pending<Token, 48>,
    body: Body<M>,
}

impl<M: Memory> Hll<M> {
    pub fn new(precision: u8, memory: M) -> Self {
        Self {
            identity: Identity::NONE,
            precision,
            ceiling: None,
            pending: Pending::new(),
            body: Body::List(Set::new(memory)),
        }
    }

    /// A dense sketch with the given registers, none of which is above `max_rank`.
    pub fn from_registers(registers: Vec<u8, M>, identity: Identity) -> Self {
        let empty = Self::new(registers.len().trailing_zeros() as u8, *registers.allocator());
        Self { identity, body: Body::Dense(registers), ..empty }
    }

    #[inline(always)]
    pub fn precision(&self) -> u8 {
        self.precision
    }

    #[inline(always)]
    pub fn add(&mut self, value: Hashed) -> Result<()> {
        if self.try_buffer(value) { Ok(()) } else { self.make_room_for(value) }
    }

    /// Adds the value if that needs no allocation and cannot fail, as for most values. Returns whether it did.
    #[inline(always)]
    pub fn try_buffer(&mut self, value: Hashed) -> bool {
        self.identity == value.identity && self.pending.try_push(token::of_hash(value.hash))
    }

    /// As `add`, for many values of one identity.
    pub fn add_all(&mut self, identity: Identity, hashes: &[u64]) -> Result<()> {
        let Some((&hash, rest)) = hashes.split_first() else { return Ok(()) };
        self.add(Hashed { hash, identity })?;
        let (rule, mut tokens) = (self.rule(), [0; 64]);
        vectorized(
            #[inline(always)]
            || {
                for batch in rest.chunks(tokens.len()) {
                    tokens.iter_mut().zip(batch).for_each(|(token, &hash)| *token = token::of_hash(hash));
                    self.body.add(&tokens[..batch.len()], rule);
                }
            },
        );
        Ok(())
    }

    #[inline(never)]
    fn make_room_for(&mut self, value: Hashed) -> Result<()> {
        if self.precision == UNSET {
            self.precision =
                if value.identity == foreign::IDENTITY { foreign::DEFAULT_PRECISION } else { DEFAULT_PRECISION };
        }
        self.identity.admit(value.identity)?;
        while !self.pending.try_push(token::of_hash(value.hash)) {
            self.flush();
        }
        Ok(())
    }

    #[inline(always)]
    fn rule(&self) -> Rule {
        Rule::new(self.precision, self.identity.algorithm)
    }

    #[inline(never)]
    fn flush(&mut self) {
        let rule = self.rule();
        let tokens = self.pending.take();
        if !tokens.is_empty() {
            self.body.add(tokens, rule);
        }
    }

    /// Makes the body ready to read.
    fn settle(&mut self) {
        self.flush();
        if let (Some(ceiling), Body::Dense(registers)) = (self.ceiling, &mut self.body) {
            registers.iter_mut().for_each(|rank| *rank = ceiling.min(*rank));
        }
    }

    /// The rank that stands for itself and all above it.
    fn top_rank(&self) -> u8 {
        self.ceiling.unwrap_or(max_rank(self.precision))
    }

    fn limit_to(&mut self, ceiling: Option<u8>) {
        self.ceiling = self.ceiling.into_iter().chain(ceiling).min();
    }

    pub fn summary(&mut self) -> Summary {
        self.settle();
        match &self.body {
            Body::List(set) => Summary::List { tokens: set.len() },
            Body::Dense(registers) => Summary::Dense {
                precision: self.precision,
                top_rank: self.top_rank(),
                histogram: dense::histogram(registers),
            },
        }
    }

    /// Changes the precision. The result is what the same values would have given at that precision.
    pub fn fold(&mut self, precision: u8) -> Result<()> {
        self.settle();
        if let Body::Dense(registers) = &mut self.body {
            if precision > self.precision {
                let message =
                    format!("cannot raise the precision of a dense hll from {} to {precision}", self.precision);
                return Err(Error::new(Fault::Mismatch, message)
                    .hint(format!("Rebuild it from its values, or keep it at hll({}).", self.precision)));
            }
            *registers = body::fold(registers, precision);
            self.ceiling = self.ceiling.map(|ceiling| ceiling + self.precision - precision);
        }
        self.precision = precision;
        self.body.settle(self.rule());
        Ok(())
    }

    /// Prepares to take in another sketch's contents. Returns whether it has any.
    #[inline]
    fn admit(&mut self, precision: u8, identity: Identity) -> Result<bool> {
        if identity == Identity::NONE {
            // Of two empty sketches the finer wins, so that the order of a merge does not matter.
            if self.identity == Identity::NONE {
                self.precision = self.precision.max(precision);
            }
            return Ok(false);
        }
        if self.identity == Identity::NONE {
            self.precision = precision;
        }
        self.identity.admit(identity)?;
        if self.precision != precision {
            return Err(precisions_differ(self.precision, precision));
        }
        Ok(true)
    }
}

impl<M: Memory> Sketch<M> for Hll<M> {
    fn unset(memory: M) -> Self {
        Self::new(UNSET, memory)
    }

    fn merge(&mut self, other: &mut Self) -> Result<()> {
        if self.admit(other.precision, other.identity)? {
            other.flush();
            self.limit_to(other.ceiling);
            self.body.merge(&other.body, self.rule());
        }
        Ok(())
    }

    #[inline]
    fn merge_stored(&mut self, stored: &Stored) -> Result<()> {
        let header = &stored.head.header;
        if !self.admit(stored::precision(header)?, header.identity)? {
            return Ok(());
        }
        let (memory, rule) = (self.body.memory(), self.rule());
        let payload = stored.payload(memory);
        match header.layout {
            Layout::HllList { tokens, .. } => self.body.add_stored(&payload, tokens as usize, rule),
            Layout::HllDense { precision, base, ceiling } => {
                self.limit_to(ceiling);
                Dense::open(&payload, precision, base)?.merge_into(self.body.registers(rule), memory)
            }
            other => Err(other.is_not("hll")),
        }
    }

    fn encode(&mut self, out: &mut Vec<u8, M>) -> Result<()> {
        self.settle();
        let (precision, scratch) = (self.precision, *out.allocator());
        let (layout, payload) = match &self.body {
            Body::List(set) => {
                (Layout::HllList { precision, tokens: set.len() as u32 }, list::encode(&set.sorted(scratch), scratch))
            }
            Body::Dense(registers) => {
                let (base, payload) = dense::encode(registers, scratch);
                (Layout::HllDense { precision, base, ceiling: self.ceiling }, payload)
            }
        };
        seal(layout, self.identity, &payload, out)
    }
}

#[cold]
fn precisions_differ(first: u8, second: u8) -> Error {
    let (which, lower) = if first > second { ("first", second) } else { ("second", first) };
    let error = 100.0 * nominal_error(lower);
    Error::new(Fault::Mismatch, format!("cannot merge hll sketches of precision {first} and {second}"))
        .hint(format!("Lower the {which} with hll_fold(sketch, {lower}); its standard error becomes {error:.1}%."))
}
