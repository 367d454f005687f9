//! What a filter's set bits say of it: how many keys it holds, and how often it errs.

use super::Parameters;
use super::block::{self, BLOCK_BITS, Block, power};
use crate::cpu::vectorized;
use crate::{Error, Fault, Memory, Result};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Fill {
    /// Infinite once every bit is set.
    pub keys: f64,
    pub fp_rate: f64,
}

impl Fill {
    pub fn of_list(hashes: usize) -> Self {
        Self { keys: hashes as f64, fp_rate: hashes as f64 / u64::MAX as f64 }
    }

    pub fn of_blocks<'a, M: Memory>(pieces: impl Iterator<Item = &'a [Block]>, probes: u8) -> Self {
        let mut blocks_with = [0u32; BLOCK_BITS + 1];
        for piece in pieces {
            M::allow_cancel();
            vectorized(
                #[inline(always)]
                || piece.iter().for_each(|block| blocks_with[block::set_bits(block) as usize] += 1),
            );
        }
        let (mut blocks, mut fill, mut fp_rate) = (0.0, 0.0, 0.0);
        for (bits, &count) in blocks_with.iter().enumerate().filter(|(_, count)| **count > 0) {
            let share = bits as f64 / BLOCK_BITS as f64;
            blocks += f64::from(count);
            fill += f64::from(count) * share;
            fp_rate += f64::from(count) * power(share, probes);
        }
        let set_by_a_key = (1.0 - power(1.0 - 1.0 / BLOCK_BITS as f64, probes)) / blocks;
        Self { keys: (-fill / blocks).ln_1p() / (-set_by_a_key).ln_1p(), fp_rate: fp_rate / blocks }
    }

    pub fn estimate(self) -> i64 {
        self.keys.round() as i64
    }

    /// Refuses a filter that errs more than twice as often as it promised. It holds at most `most_keys` keys.
    pub fn check(self, parameters: Parameters, most_keys: u64) -> Result<Self> {
        if self.fp_rate <= 2.0 * parameters.fp_rate && self.keys.is_finite() {
            return Ok(self);
        }
        // When few bits are clear, they say little about the keys.
        let keys = if self.fp_rate < 0.9 { self.keys.min(most_keys as f64) } else { most_keys as f64 };
        let keys = 1.2 * keys.max(parameters.capacity as f64);
        let step = 10f64.powf((keys.log10().floor() - 1.0).max(0.0));
        let message = format!("bloom of {parameters} is full: its false-positive rate would be {:.2e}", self.fp_rate);
        Err(Error::new(Fault::Limit, message)
            .hint(format!("Rebuild it from its values with a capacity of {}.", (keys / step).ceil() * step)))
    }
}
