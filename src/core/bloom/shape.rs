//! How large a filter must be. Only exactly rounded arithmetic is used, so every machine picks the same size.

use super::block::{BLOCK_BITS, BLOCK_BYTES, power};
use crate::envelope::MOST_BYTES;
use crate::{Error, Fault, Result};
use serde::{Deserialize, Serialize};
use std::cell::Cell;
use std::fmt;
use std::ops::RangeInclusive;

pub const DEFAULT_CAPACITY: f64 = 1e6;
pub const DEFAULT_FP_RATE: f64 = 0.01;
pub const FP_RATES: RangeInclusive<f64> = 1e-9..=0.5;
const MOST_PROBES: u8 = 32;
/// A sixteenth of a block in each page goes to its CRC, and one block to the header.
const MOST_BLOCKS: u64 = (MOST_BYTES * 256 / 257 / BLOCK_BYTES - 2) as u64;
/// The share of the asked rate that a filter is sized for, so that a measured rate stays below it too.
const AIM: f64 = 0.9;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Serialize, Deserialize)]
pub struct Shape {
    pub blocks: u64,
    /// The bits that each key sets.
    pub probes: u8,
}

impl Shape {
    /// The smallest shape that keeps `fp_rate` with `capacity` keys, however they happen to fall.
    pub fn holding(capacity: u64, fp_rate: f64) -> Self {
        let halvings = (1..64).find(|&count| power(0.5, count) <= fp_rate).unwrap_or(64);
        let probes = (4 * u32::from(halvings)).div_ceil(5).min(MOST_PROBES.into()) as u8;
        let keeps = |blocks| Self { blocks, probes }.keeps(capacity, fp_rate);
        // No block holds as many keys as it has bits.
        let mut too_few = capacity / BLOCK_BITS as u64;
        let mut enough = too_few + 1;
        while !keeps(enough) {
            (too_few, enough) = (enough, enough * 2);
        }
        while enough - too_few > 1 {
            let middle = too_few.midpoint(enough);
            if keeps(middle) { enough = middle } else { too_few = middle }
        }
        Self { blocks: enough, probes }
    }

    /// Sums over the Poisson distribution of the number of keys in a block.
    fn keeps(self, capacity: u64, fp_rate: f64) -> bool {
        const BITS: f64 = BLOCK_BITS as f64;
        let (blocks, probes) = (self.blocks as f64, f64::from(self.probes));
        let load = capacity as f64 / blocks;
        let (one_stays_clear, two_stay_clear) =
            (power(1.0 - 1.0 / BITS, self.probes), power(1.0 - 2.0 / BITS, self.probes));
        let (mut clear, mut pair_clear, mut weight) = (1.0, 1.0, 1.0);
        let (mut total, mut sum, mut squares, mut fullest) = (1.0, 0.0, 0.0, 0.0);
        for keys in 1.. {
            weight *= load / f64::from(keys);
            clear *= one_stays_clear;
            pair_clear *= two_stay_clear;
            if f64::from(keys) > load && weight * blocks < total * 1e-9 {
                break;
            }
            // The fill of a block varies even for a given number of keys, which raises its mean rate.
            let fill_variance = (clear - pair_clear) / BITS + pair_clear - clear * clear;
            let spread = probes * (probes - 1.0) / 2.0 * fill_variance / ((1.0 - clear) * (1.0 - clear));
            fullest = power(1.0 - clear, self.probes) * (1.0 + spread);
            total += weight;
            sum += weight * fullest;
            squares += weight * fullest * fullest;
        }
        let mean = sum / total;
        let deviation = ((squares / total - mean * mean).max(0.0) / blocks).sqrt();
        mean + 4.0 * deviation <= AIM * fp_rate && mean + fullest / blocks <= 1.5 * fp_rate
    }
}

/// What a filter promises, and the shape that keeps it. The shape is stored, so readers need not work it out.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd, Serialize, Deserialize)]
pub struct Parameters {
    pub capacity: u64,
    pub fp_rate: f64,
    pub shape: Shape,
}

thread_local! {
    /// Each group of an aggregate asks for the same parameters.
    static LAST_SIZED: Cell<Parameters> = const { Cell::new(Parameters::UNSET) };
}

impl Parameters {
    pub const UNSET: Self = Self { capacity: 0, fp_rate: 0.0, shape: Shape { blocks: 0, probes: 0 } };

    pub fn new(capacity: f64, fp_rate: f64) -> Result<Self> {
        check_fp_rate(fp_rate)?;
        if capacity.is_nan() || capacity < 1.0 {
            return Err(Error::new(
                Fault::BadParameter,
                format!("bloom capacity must be at least 1, not {capacity:?}"),
            )
            .hint("Give the number of distinct values that the filter must hold, such as 1e6."));
        }
        if LAST_SIZED.get().were_asked_as(capacity, fp_rate) {
            return Ok(LAST_SIZED.get());
        }
        // Past this, even one bit a key is too much.
        let keys = capacity.ceil().min(MOST_BYTES as f64 * 8.0) as u64;
        let parameters = Self { capacity: keys, fp_rate, shape: Shape::holding(keys, fp_rate) };
        if parameters.shape.blocks > MOST_BLOCKS {
            let fits = (keys as f64 * MOST_BLOCKS as f64 / parameters.shape.blocks as f64 / 1e6 * 0.999) as u64;
            let message = format!("a bloom of capacity {capacity:e} at fp_rate {fp_rate} is past the limit of 500 MB");
            return Err(Error::new(Fault::Limit, message).hint(format!(
                "At this rate the capacity can be {fits}e6. Raise fp_rate, split the keys, or use a bloom_filter index."
            )));
        }
        LAST_SIZED.set(parameters);
        Ok(parameters)
    }

    #[inline(always)]
    pub fn were_asked_as(&self, capacity: f64, fp_rate: f64) -> bool {
        let held = self.capacity as f64;
        self.fp_rate == fp_rate && capacity <= held && capacity > held - 1.0
    }

    pub(super) fn are_valid(&self) -> bool {
        self.capacity > 0
            && self.capacity <= MOST_BYTES as u64 * 8
            && FP_RATES.contains(&self.fp_rate)
            && (1..=MOST_BLOCKS).contains(&self.shape.blocks)
            && (1..=MOST_PROBES).contains(&self.shape.probes)
    }

    /// A longer list would be larger than the blocks, or slow to read whole.
    #[inline(always)]
    pub fn most_listed(&self) -> usize {
        (self.shape.blocks as usize * BLOCK_BYTES / size_of::<u64>()).min(4096)
    }
}

impl fmt::Display for Parameters {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "capacity {} at fp_rate {}", self.capacity, self.fp_rate)
    }
}

pub fn check_fp_rate(fp_rate: f64) -> Result<()> {
    if FP_RATES.contains(&fp_rate) {
        return Ok(());
    }
    let (lowest, highest) = FP_RATES.into_inner();
    Err(Error::new(Fault::BadParameter, format!("fp_rate must be from {lowest:e} to {highest}, not {fp_rate:?}"))
        .hint("For 1%, write 0.01."))
}
