//! From a sketch to a count and its error. The estimator is Ertl's (arXiv 1702.01284): one formula for every size.

use super::token::expected_collisions;
use crate::{Error, Fault, Result};
use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, LN_2, SQRT_2};

/// How many registers hold each rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Histogram(pub [u32; 64]);

impl Default for Histogram {
    fn default() -> Self {
        Self([0; 64])
    }
}

/// All that an estimate depends on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(clippy::large_enum_variant, reason = "it lives on the stack, for one call")]
pub enum Summary {
    List {
        tokens: usize,
    },
    /// `top_rank` stands for itself and any higher.
    Dense {
        precision: u8,
        top_rank: u8,
        histogram: Histogram,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bounds {
    pub estimate: i64,
    pub lower: i64,
    pub upper: i64,
}

/// The standard error of a large count, as a fraction of it.
pub fn nominal_error(precision: u8) -> f64 {
    1.039 / f64::from(1u32 << precision).sqrt()
}

impl Summary {
    /// Refuses registers so full that their error would be over twice the usual, or their count infinite.
    pub fn countable(self) -> Result<Self> {
        match self {
            Self::Dense { precision, top_rank, ref histogram } if f64::from(histogram.0[usize::from(top_rank)]) > 0.98 * f64::from(1u32 << precision) => {
                Err(Error::new(Fault::Limit, format!("hll is full: nearly every register is at its limit of {top_rank}"))
                    .hint("It holds a postgresql-hll value whose regwidth is too small for so many values. Count fewer at once, or leave that value out."))
            }
            _ => Ok(self),
        }
    }

    pub fn estimate(&self) -> i64 {
        self.unrounded().round() as i64
    }

    pub fn unrounded(&self) -> f64 {
        match *self {
            Self::List { tokens } => tokens as f64 + expected_collisions(tokens as f64),
            Self::Dense { precision, top_rank, ref histogram } => {
                let registers = f64::from(1u32 << precision);
                let top = usize::from(top_rank);
                let share = |rank: usize| f64::from(histogram.0[rank]) / registers;
                let highest = histogram.0[..=top].iter().rposition(|&count| count > 0).unwrap_or(0);
                let above_zero =
                    (1..top.min(highest + 1)).rfold(tau(1.0 - share(top)), |sum, rank| (sum + share(rank)) / 2.0);
                let small_sample_bias = 1.0 + (3.0 * LN_2 - 1.0) / registers;
                registers / (2.0 * LN_2) / (sigma(share(0)) + above_zero) / small_sample_bias
            }
        }
    }

    /// The standard error of the estimate, in values, if the true count is `count`.
    pub fn standard_error(&self, count: f64) -> f64 {
        match *self {
            // Half a value is the least that whole numbers can show.
            Self::List { .. } => expected_collisions(count).sqrt().max(0.5),
            Self::Dense { precision, top_rank, .. } => (count * relative_error(precision, top_rank, count)).max(0.5),
        }
    }

    pub fn bounds(&self, confidence: f64) -> Result<Bounds> {
        let z = normal_quantile(confidence)?;
        let (estimate, unrounded) = (self.estimate(), self.unrounded());
        let (lower, upper) = match *self {
            Self::List { tokens } => {
                let collisions = poisson_quantile(expected_collisions(unrounded), confidence);
                (tokens as i64, estimate.max(tokens as i64 + collisions))
            }
            Self::Dense { precision, top_rank, .. } => {
                let factor = (z * relative_error(precision, top_rank, unrounded)).exp();
                ((unrounded / factor).round() as i64, (unrounded * factor).round() as i64)
            }
        };
        Ok(Bounds { estimate, lower, upper })
    }
}

/// It climbs from linear counting's 0.707 / sqrt(m) to 1.039 / sqrt(m) as the registers fill. The curve is a fit.
/// Once many reach the top rank, the few that have not are all there is to go by, as in linear counting.
fn relative_error(precision: u8, top_rank: u8, count: f64) -> f64 {
    let registers = f64::from(1u32 << precision);
    let (lowest, highest) = (FRAC_1_SQRT_2 / registers.sqrt(), nominal_error(precision));
    let usual = lowest + (highest - lowest) / (1.0 + 4.1 * (count / registers).powf(-1.35));
    let top_load = (count / registers / 2f64.powi(i32::from(top_rank) - 1)).min(100.0);
    let near_the_top = if top_load > 1.0 { top_load.exp_m1().sqrt() / top_load / registers.sqrt() } else { 0.0 };
    usual.max(near_the_top)
}

fn sigma(mut x: f64) -> f64 {
    if x == 1.0 {
        return f64::INFINITY;
    }
    let (mut sum, mut weight) = (x, 1.0);
    loop {
        x *= x;
        if sum + x * weight == sum {
            return sum;
        }
        sum += x * weight;
        weight *= 2.0;
    }
}

fn tau(mut x: f64) -> f64 {
    if x == 0.0 || x == 1.0 {
        return 0.0;
    }
    let (mut sum, mut weight) = (1.0 - x, 1.0);
    loop {
        x = x.sqrt();
        weight /= 2.0;
        let term = (1.0 - x) * (1.0 - x) * weight;
        if sum - term == sum {
            return sum / 3.0;
        }
        sum -= term;
    }
}

/// The z within which a standard normal variable falls with probability `confidence`.
pub(super) fn normal_quantile(confidence: f64) -> Result<f64> {
    if !(confidence > 0.0 && confidence < 1.0) {
        return Err(Error::new(Fault::BadParameter, format!("confidence must be between 0 and 1, not {confidence:?}"))
            .hint("For 95%, write 0.95."));
    }
    // Newton's method climbs to the root from below, since erfc is convex here.
    let mut x = 0.0;
    loop {
        let step = (libm::erfc(x) - (1.0 - confidence)) / (FRAC_2_SQRT_PI * f64::exp(-x * x));
        if step < 1e-12 {
            return Ok(x * SQRT_2);
        }
        x += step;
    }
}

/// The least count that a Poisson variable stays within with probability `confidence`.
pub(super) fn poisson_quantile(mean: f64, confidence: f64) -> i64 {
    let mut term = (-mean).exp();
    let (mut count, mut covered) = (0, term);
    while covered < confidence && term > 0.0 {
        count += 1;
        term *= mean / count as f64;
        covered += term;
    }
    count
}
