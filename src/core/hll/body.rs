//! An hll's contents in memory: a set of tokens, until it would outgrow a byte for each register.

use super::token::{self, Token};
use super::{list, max_rank, most_tokens};
use crate::cpu::vectorized;
use crate::hash::Algorithm;
use crate::memory::filled;
use crate::set::Set;
use crate::{Memory, Result, Vec};

pub enum Body<M: Memory> {
    List(Set<Token, M>),
    Dense(Vec<u8, M>),
}

/// How tokens become registers.
#[derive(Clone, Copy)]
pub struct Rule {
    precision: u8,
    top_rank: u8,
}

impl Rule {
    #[inline(always)]
    pub fn new(precision: u8, algorithm: Algorithm) -> Self {
        // postgresql-hll ignores a hash with no bit set above the index, and its registers must match ours.
        Self { precision, top_rank: if algorithm == Algorithm::MURMUR3 { 0 } else { max_rank(precision) } }
    }
}

impl<M: Memory> Body<M> {
    pub fn memory(&self) -> M {
        match self {
            Self::List(set) => set.memory(),
            Self::Dense(registers) => *registers.allocator(),
        }
    }

    #[inline(always)]
    pub fn add(&mut self, tokens: &[Token], rule: Rule) {
        match self {
            Self::Dense(registers) => token::apply(tokens, registers, rule.top_rank),
            Self::List(set) => {
                set.reserve(tokens.len());
                tokens.iter().for_each(|&token| set.insert(token));
                self.settle(rule);
            }
        }
    }

    #[inline]
    pub fn add_stored(&mut self, payload: &[u8], count: usize, rule: Rule) -> Result<()> {
        vectorized(
            #[inline(always)]
            move || match self {
                Self::Dense(registers) => list::apply(payload, count, registers, rule.top_rank),
                Self::List(_) => list::decode(payload, count, |tokens| self.add(tokens, rule)),
            },
        )
    }

    /// Turns dense if the list is too long for the precision.
    #[inline]
    pub fn settle(&mut self, rule: Rule) {
        if matches!(self, Self::List(set) if set.len() > most_tokens(rule.precision)) {
            self.registers(rule);
        }
    }

    /// Turns dense now.
    pub fn registers(&mut self, rule: Rule) -> &mut [u8] {
        if let Self::List(set) = self {
            let tokens = set.keys(set.memory());
            *self = Self::Dense(filled(0, 1 << rule.precision, set.memory()));
            self.add(&tokens, rule);
        }
        match self {
            Self::Dense(registers) => registers,
            Self::List(_) => unreachable!("the list has just turned dense"),
        }
    }

    pub fn merge(&mut self, other: &Self, rule: Rule) {
        match other {
            Self::List(set) => self.add(&set.keys(self.memory()), rule),
            Self::Dense(theirs) => {
                let ours = self.registers(rule);
                vectorized(
                    #[inline(always)]
                    || ours.iter_mut().zip(theirs).for_each(|(ours, &theirs)| *ours = theirs.max(*ours)),
                );
            }
        }
    }
}

/// The registers that the same values would have given at a lower precision.
pub fn fold<M: Memory>(registers: &Vec<u8, M>, precision: u8) -> Vec<u8, M> {
    let dropped_bits = registers.len().trailing_zeros() as u8 - precision;
    let mut folded = filled(0u8, 1 << precision, *registers.allocator());
    for (dropped, part) in registers.chunks_exact(1 << precision).enumerate() {
        for (folded, &rank) in folded.iter_mut().zip(part) {
            let candidate = if dropped == 0 { rank + dropped_bits } else { dropped.trailing_zeros() as u8 + 1 };
            *folded = (*folded).max(if rank == 0 { 0 } else { candidate });
        }
    }
    folded
}
