//! Whether a sketch's registers could have come from an evenly spread hash.

use super::Summary;

/// By Chernoff's bound, an honest sketch passes this at one rank with a chance below `2 * exp(-25)`, or 3e-11.
const MOST_SURPRISE: f64 = 25.0;

impl Summary {
    /// With `load` values for each register, a register is at most `rank` with chance `exp(-load / 2^rank)`. This holds
    /// that law against the histogram at each rank. A token list shows no such pattern, and always passes.
    pub fn is_plausible(&self) -> bool {
        let Self::Dense { precision, top_rank, ref histogram } = *self else { return true };
        let registers = f64::from(1u32 << precision);
        let load = self.unrounded() / registers;
        let mut at_most = 0.0;
        load.is_finite()
            && (0..top_rank).all(|rank| {
                at_most += f64::from(histogram.0[usize::from(rank)]);
                let log_chance = -load / f64::from(rank).exp2();
                let log_other_chance = (-log_chance.exp_m1()).ln();
                let surprise = |count: f64, log_chance: f64| {
                    if count == 0.0 { 0.0 } else { count * ((count / registers).ln() - log_chance) }
                };
                surprise(at_most, log_chance) + surprise(registers - at_most, log_other_chance) <= MOST_SURPRISE
            })
    }
}
