//! The stored form of a large hll: three bits a register, for the seven commonest ranks and an escape.
//!
//! The bits lie in three planes. Bit `b` of a plane's byte `j` belongs to register `b * plane length + j`, so whole
//! vectors of registers decode with no shuffling, and population counts give the histogram with no decoding at all.

use super::estimate::Histogram;
use super::max_rank;
use crate::bits::{Ones, word_at};
use crate::cpu::vectorized;
use crate::memory::filled;
use crate::{Append, Error, Memory, Result, Vec};

/// Codes below this stand for `base + code`.
const ESCAPE: u8 = 7;
/// An escaped rank is a nibble: the three ranks below the window, the twelve above it, or "see the next whole byte".
const RANKS_BELOW: u8 = 3;
const WHOLE_BYTE: u8 = 15;

pub fn histogram(registers: &[u8]) -> Histogram {
    vectorized(
        #[inline(always)]
        || {
            let (lowest, highest) = registers.iter().fold((u8::MAX, 0), |(low, high), &r| (low.min(r), high.max(r)));
            let mut histogram = Histogram::default();
            for rank in lowest..=highest {
                histogram.0[usize::from(rank)] = count_equal(registers, rank);
            }
            histogram
        },
    )
}

#[inline(always)]
fn count_equal(registers: &[u8], rank: u8) -> u32 {
    const LANES: usize = 64;
    let (rows, rest) = registers.as_chunks::<LANES>();
    let mut count = rest.iter().filter(|&&register| register == rank).count() as u32;
    // Byte-wide counters, summed before they can overflow.
    for rows in rows.chunks(usize::from(u8::MAX)) {
        let mut lanes = [0u8; LANES];
        for row in rows {
            lanes.iter_mut().zip(row).for_each(|(lane, &register)| *lane += u8::from(register == rank));
        }
        count += lanes.iter().map(|&lane| u32::from(lane)).sum::<u32>();
    }
    count
}

/// The base of the window, and the payload.
pub fn encode<M: Memory>(registers: &[u8], memory: M) -> (u8, Vec<u8, M>) {
    let histogram = histogram(registers);
    let highest = histogram.0.iter().rposition(|&count| count > 0).unwrap_or(0).max(usize::from(ESCAPE));
    let windows = histogram.0[..=highest].windows(usize::from(ESCAPE)).map(|window| window.iter().sum::<u32>());
    let (escapes, base) = windows.zip(0u8..).map(|(held, base)| (registers.len() - held as usize, base)).min().unwrap();

    let plane_len = registers.len() / 8;
    let mut payload = filled(0, 3 * plane_len + escapes.div_ceil(2), memory);
    let mut whole_bytes = Vec::new_in(memory);
    let (planes, nibbles) = payload.split_at_mut(3 * plane_len);
    vectorized(
        #[inline(always)]
        || {
            write_planes(registers, base, planes);
            Planes::of(planes).with_escapes(
                escapes,
                #[inline(always)]
                |escaped| {
                    for (written, &register) in escaped.iter().enumerate() {
                        let rank = registers[register as usize];
                        let offset = (rank + RANKS_BELOW).wrapping_sub(base);
                        let nibble = if offset < RANKS_BELOW { offset } else { (offset - ESCAPE).min(WHOLE_BYTE) };
                        if nibble == WHOLE_BYTE {
                            whole_bytes.push(rank);
                        }
                        nibbles[written / 2] |= nibble << (written % 2 * 4);
                    }
                },
            );
        },
    );
    payload.append_slice(&whole_bytes);
    (base, payload)
}

#[inline(always)]
fn write_planes(registers: &[u8], base: u8, planes: &mut [u8]) {
    let len = registers.len() / 8;
    let (ones, rest) = planes.split_at_mut(len);
    let (twos, fours) = rest.split_at_mut(len);
    for (bit, stripe) in registers.chunks_exact(len).enumerate() {
        let mask = 1u8 << bit;
        for (((&rank, one), two), four) in stripe.iter().zip(&mut *ones).zip(&mut *twos).zip(&mut *fours) {
            let code = rank.wrapping_sub(base).min(ESCAPE);
            *one |= if code & 1 != 0 { mask } else { 0 };
            *two |= if code & 2 != 0 { mask } else { 0 };
            *four |= if code & 4 != 0 { mask } else { 0 };
        }
    }
}

#[derive(Clone, Copy)]
struct Planes<'a>([&'a [u8]; 3]);

impl<'a> Planes<'a> {
    #[inline(always)]
    fn of(bytes: &'a [u8]) -> Self {
        let len = bytes.len() / 3;
        Self([&bytes[..len], &bytes[len..2 * len], &bytes[2 * len..3 * len]])
    }

    /// Calls `visit` with each offset and the word of each plane there.
    #[inline(always)]
    fn for_each_word(self, mut visit: impl FnMut(usize, [u64; 3])) {
        let [ones, twos, fours] = self.0;
        if ones.len() < 8 {
            return visit(0, [word_at(ones, 0), word_at(twos, 0), word_at(fours, 0)]);
        }
        let words = ones.as_chunks().0.iter().zip(twos.as_chunks().0).zip(fours.as_chunks().0);
        for (index, ((&one, &two), &four)) in words.enumerate() {
            visit(index * 8, [u64::from_le_bytes(one), u64::from_le_bytes(two), u64::from_le_bytes(four)]);
        }
    }

    /// Lends `read` the index of each of the `count` escaped registers, in the order of the planes' bits.
    #[inline(always)]
    fn with_escapes<R>(self, count: usize, read: impl FnOnce(&[u32]) -> R) -> R {
        let mut ones = Ones::with_room(count);
        self.for_each_word(
            #[inline(always)]
            |offset, [one, two, four]| ones.push::<6>(offset * 8, one & two & four),
        );
        let escapes = ones.exactly(count).expect("the escapes were counted");
        let stripe_shift = self.0[0].len().trailing_zeros();
        escapes.iter_mut().for_each(|bit| *bit = (*bit % 8) << stripe_shift | (*bit / 8));
        read(escapes)
    }
}

/// A dense payload whose sections add up.
pub struct Dense<'a> {
    planes: Planes<'a>,
    base: u8,
    max_rank: u8,
    escapes: usize,
    nibbles: &'a [u8],
    whole_bytes: &'a [u8],
}

impl<'a> Dense<'a> {
    pub fn open(payload: &'a [u8], precision: u8, base: u8) -> Result<Self> {
        let max_rank = max_rank(precision);
        let (planes, rest) = payload.split_at_checked(3 << (precision - 3)).ok_or_else(damaged)?;
        let planes = Planes::of(planes);
        let mut escapes = 0;
        vectorized(
            #[inline(always)]
            || planes.for_each_word(|_, [one, two, four]| escapes += (one & two & four).count_ones() as usize),
        );
        let (nibbles, whole_bytes) = rest.split_at_checked(escapes.div_ceil(2)).ok_or_else(damaged)?;
        if base > max_rank + 1 - ESCAPE {
            return Err(damaged());
        }
        Ok(Self { planes, base, max_rank, escapes, nibbles, whole_bytes })
    }

    /// The escaped ranks, in order.
    #[inline(always)]
    pub fn escaped_ranks<M: Memory>(&self, memory: M) -> Result<Vec<u8, M>> {
        let lowest = self.base.wrapping_sub(RANKS_BELOW);
        let rank_of = |nibble: u8| lowest.wrapping_add(if nibble < RANKS_BELOW { nibble } else { nibble + ESCAPE });
        let mut ranks = filled(0, self.nibbles.len() * 2, memory);
        for (pair, &byte) in ranks.as_chunks_mut().0.iter_mut().zip(self.nibbles) {
            *pair = [rank_of(byte & 15), rank_of(byte >> 4)];
        }
        ranks.truncate(self.escapes);
        if !self.whole_bytes.is_empty() {
            let placeholders = ranks.iter_mut().filter(|rank| **rank == rank_of(WHOLE_BYTE));
            placeholders.zip(self.whole_bytes).for_each(|(rank, &whole)| *rank = whole);
        }
        if ranks.iter().fold(0, |highest, &rank| rank.max(highest)) > self.max_rank {
            return Err(damaged());
        }
        Ok(ranks)
    }

    /// Raises each of `registers` to the stored one.
    pub fn merge_into<M: Memory>(&self, registers: &mut [u8], memory: M) -> Result<()> {
        vectorized(
            #[inline(always)]
            || {
                let ([ones, twos, fours], base) = (self.planes.0, self.base);
                for (bit, stripe) in registers.chunks_exact_mut(ones.len()).enumerate() {
                    let mask = 1u8 << bit;
                    for (((register, one), two), four) in stripe.iter_mut().zip(ones).zip(twos).zip(fours) {
                        let worth = |plane: &u8, worth: u8| if plane & mask == mask { worth } else { 0 };
                        let code = worth(one, 1) | worth(two, 2) | worth(four, 4);
                        *register = (*register).max(if code == ESCAPE { 0 } else { base + code });
                    }
                }
                let ranks = self.escaped_ranks(memory)?;
                self.planes.with_escapes(
                    self.escapes,
                    #[inline(always)]
                    |escaped| {
                        for (&register, &rank) in escaped.iter().zip(&ranks) {
                            registers[register as usize] = registers[register as usize].max(rank);
                        }
                    },
                );
                Ok(())
            },
        )
    }

    pub fn histogram<M: Memory>(&self, memory: M) -> Result<Histogram> {
        let mut counts = [0; ESCAPE as usize];
        vectorized(
            #[inline(always)]
            || {
                self.planes.for_each_word(|_, [one, two, four]| {
                    for (code, count) in counts.iter_mut().enumerate().skip(1) {
                        let agreeing = |plane: u64, bit: usize| if code & bit != 0 { plane } else { !plane };
                        *count += (agreeing(one, 1) & agreeing(two, 2) & agreeing(four, 4)).count_ones();
                    }
                })
            },
        );
        counts[0] = (self.planes.0[0].len() * 8 - self.escapes) as u32 - counts.iter().sum::<u32>();

        let mut histogram = Histogram::default();
        histogram.0[usize::from(self.base)..][..counts.len()].copy_from_slice(&counts);
        self.escaped_ranks(memory)?.iter().for_each(|&rank| histogram.0[usize::from(rank)] += 1);
        Ok(histogram)
    }
}

#[cold]
fn damaged() -> Error {
    Error::malformed("the registers do not decode")
}
