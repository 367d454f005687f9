//! How many values two sketches share.

use super::body::Body;
use super::estimate::{normal_quantile, poisson_quantile};
use super::likelihood::{COMMON, Counts, LEAST_COUNT, Likelihood};
use super::token::{Token, expected_collisions};
use super::{Hll, Summary};
use crate::{Memory, Result, Sketch};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Overlap {
    pub only_first: i64,
    pub only_second: i64,
    pub common: i64,
    pub common_lower: i64,
    pub common_upper: i64,
}

impl Overlap {
    /// `None` if both sets are empty.
    pub fn jaccard(&self) -> Option<f64> {
        let union = self.only_first as f64 + self.only_second as f64 + self.common as f64;
        (union > 0.0).then(|| self.common as f64 / union)
    }

    pub fn of<M: Memory>(mut first: Hll<M>, mut second: Hll<M>, confidence: f64) -> Result<Self> {
        let z = normal_quantile(confidence)?;
        let memory = first.body.memory();
        let mut union = Hll::unset(memory);
        union.merge(&mut first)?;
        union.merge(&mut second)?;
        let sizes = [first.summary(), second.summary()];
        if let (Body::List(first), Body::List(second)) = (&first.body, &second.body) {
            return Ok(of_lists(&first.sorted(memory), &second.sorted(memory), confidence));
        }
        if sizes.contains(&Summary::List { tokens: 0 }) {
            let [only_first, only_second] = sizes.map(|size| size.estimate());
            return Ok(Self { only_first, only_second, common: 0, common_lower: 0, common_upper: 0 });
        }

        let [a, b, both] =
            [sizes[0], sizes[1], union.summary().countable()?].map(|size| size.unrounded().clamp(1.0, i64::MAX as f64));
        let rule = union.rule();
        let likelihood = Likelihood::of(first.body.registers(rule), second.body.registers(rule), union.top_rank());
        let common = (a + b - both).clamp(a.min(b) / 1000.0, a.min(b));
        let (counts, height) = likelihood.peak(with_common([a, b], common), 3);
        let profile = Profile { likelihood, counts, height, z };

        // Each sketch knows its own size, a list exactly; the model says how that size is split.
        let scale = [a / (counts[0] + counts[COMMON]), b / (counts[1] + counts[COMMON])];
        let uppers = [sizes[0].bounds(confidence)?.upper, sizes[1].bounds(confidence)?.upper];
        let smaller = usize::from(uppers[1] < uppers[0]);
        let (common, most) = (counts[COMMON] * scale[smaller], uppers[smaller]);
        let bound = |limit: f64| profile.bound(limit / scale[smaller]) * scale[smaller];
        Ok(Self {
            only_first: (counts[0] * scale[0]).round() as i64,
            only_second: (counts[1] * scale[1]).round() as i64,
            common: common.round() as i64,
            common_lower: bound(LEAST_COUNT).floor() as i64,
            common_upper: (bound(most as f64).ceil() as i64).min(most).max(common.round() as i64),
        })
    }
}

fn of_lists(first: &[Token], second: &[Token], confidence: f64) -> Overlap {
    let (mut i, mut j, mut common) = (0, 0, 0);
    while let (Some(a), Some(b)) = (first.get(i), second.get(j)) {
        (i, j, common) = (i + usize::from(a <= b), j + usize::from(b <= a), common + i64::from(a == b));
    }
    let [only_first, only_second] = [first, second].map(|tokens| tokens.len() as i64 - common);
    let collisions = |values: i64| expected_collisions(values as f64);
    let by_chance = collisions(only_first + only_second) - collisions(only_first) - collisions(only_second);
    let tail = f64::midpoint(confidence, 1.0);
    Overlap {
        only_first,
        only_second,
        common,
        common_lower: (common - poisson_quantile(by_chance, tail)).max(0),
        common_upper: common + poisson_quantile(collisions(common), tail),
    }
}

/// A place to start climbing, for sets of these sizes.
fn with_common(sizes: [f64; 2], common: f64) -> Counts {
    let [a, b] = sizes.map(|size| (size - common).max(size / 1e4).max(LEAST_COUNT));
    [a, b, common]
}

/// The likelihood of each overlap, with the other two counts at their best.
struct Profile {
    likelihood: Likelihood,
    counts: Counts,
    height: f64,
    z: f64,
}

impl Profile {
    /// How many standard errors from the peak an overlap lies, less the `z` that is allowed.
    fn excess(&self, common: f64) -> f64 {
        let sizes = [self.counts[0], self.counts[1]].map(|only| only + self.counts[COMMON]);
        (2.0 * (self.height - self.likelihood.peak(with_common(sizes, common), 2).1)).max(0.0).sqrt() - self.z
    }

    /// The farthest overlap, from the peak towards `limit`, that the registers do not rule out.
    fn bound(&self, limit: f64) -> f64 {
        let peak = self.counts[COMMON];
        // The model lets the count itself vary as a Poisson variable, which a given set does not.
        let poisson_variance = |common: f64| self.z * self.z * common.min(peak);
        let widened = limit + (limit - peak).signum() * poisson_variance(limit).sqrt();
        let (mut near, mut far) = ((peak, -self.z), (widened.max(LEAST_COUNT), 0.0));
        far.1 = self.excess(far.0);
        if far.1 <= 0.0 {
            return limit;
        }
        // False position, with the stale end halved so that it cannot stall.
        let mut bound = far.0;
        for _ in 0..30 {
            bound = near.0 + (far.0 - near.0) * near.1 / (near.1 - far.1);
            let excess = self.excess(bound);
            if excess.abs() < 0.02 || (far.0 - near.0).abs() < 0.5 {
                break;
            }
            (near, far) = if excess < 0.0 {
                ((bound, excess), (far.0, far.1 / 2.0))
            } else {
                ((near.0, near.1 / 2.0), (bound, excess))
            };
        }
        let distance = bound - peak;
        peak + distance.signum() * (distance * distance - poisson_variance(bound)).max(0.0).sqrt()
    }
}
