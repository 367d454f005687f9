//! How likely two sets of registers are, given how many values lie in the first only, the second only, and both.
//! This is Ertl's joint model (arXiv 1702.01284), with its derivatives, and a search for its peak.

/// Values only in the first set, only in the second, and in both.
pub type Counts = [f64; 3];
pub const COMMON: usize = 2;

/// No count is put below this, so that its logarithm stays finite.
pub const LEAST_COUNT: f64 = 1e-3;

/// The pairs of registers that involve one rank.
#[derive(Clone, Copy, Default)]
struct Pairs {
    /// By side: how often its register has this rank and the other's is higher, and how often it is lower.
    below: [f64; 2],
    above: [f64; 2],
    equal: f64,
}

pub struct Likelihood {
    /// For each rank above zero that occurs, the chance that one value raises a given register past the rank before it.
    ranks: Vec<(f64, Pairs)>,
    /// What each count costs the log-likelihood, for the ranks that were not reached.
    cost: Counts,
}

#[derive(Clone, Copy, Default)]
struct Evaluation {
    value: f64,
    gradient: [f64; 3],
    hessian: [[f64; 3]; 3],
}

impl Evaluation {
    /// Adds `times * ln(chance)`, where `chance` has the given first and second derivatives.
    fn add_log(&mut self, times: f64, chance: f64, first: [f64; 3], second: impl Fn(usize, usize) -> f64) {
        if times == 0.0 {
            return;
        }
        self.value += times * chance.ln();
        let inverse = 1.0 / chance;
        for i in 0..3 {
            self.gradient[i] += times * first[i] * inverse;
            for j in 0..3 {
                self.hessian[i][j] += times * inverse * (second(i, j) - first[i] * first[j] * inverse);
            }
        }
    }
}

impl Likelihood {
    /// `top_rank` stands for itself and any higher.
    pub fn of(first: &[u8], second: &[u8], top_rank: u8) -> Self {
        let mut joint = [[0u32; 64]; 64];
        first
            .iter()
            .zip(second)
            .for_each(|(&a, &b)| joint[usize::from(a.min(top_rank)) % 64][usize::from(b.min(top_rank)) % 64] += 1);

        let top = usize::from(top_rank);
        let mut likelihood = Self { ranks: Vec::new(), cost: [0.0; 3] };
        for (rank, row) in joint.iter().enumerate().take(top + 1) {
            let column = joint.each_ref().map(|row| row[rank]);
            let sum = |counts: &[u32]| f64::from(counts.iter().sum::<u32>());
            let pairs = Pairs {
                below: [sum(&row[rank + 1..]), sum(&column[rank + 1..])],
                above: [sum(&row[..rank]), sum(&column[..rank])],
                equal: f64::from(row[rank]),
            };
            let chance = 0.5f64.powi(rank.min(top - 1) as i32) / first.len() as f64;
            let at_rank = [sum(row), sum(&column), pairs.below[0] + pairs.below[1] + pairs.equal];
            if rank < top {
                likelihood.cost.iter_mut().zip(at_rank).for_each(|(cost, registers)| *cost += chance * registers);
            }
            if rank > 0 && at_rank[0] + at_rank[1] > 0.0 {
                likelihood.ranks.push((chance, pairs));
            }
        }
        likelihood
    }

    fn evaluate(&self, counts: Counts) -> Evaluation {
        let mut sum = Evaluation { gradient: self.cost.map(|cost| -cost), ..Default::default() };
        sum.value = (0..3).map(|i| -self.cost[i] * counts[i]).sum();
        for &(chance, pairs) in &self.ranks {
            let hit = counts.map(|count| -(-count * chance).exp_m1());
            let miss = hit.map(|hit| 1.0 - hit);
            for side in 0..2 {
                let own = |slope: f64| std::array::from_fn(|i| if i == side { slope } else { 0.0 });
                let first: [f64; 3] = own(chance * miss[side]);
                sum.add_log(pairs.above[side], hit[side], first, |i, j| if i == j { -chance * first[i] } else { 0.0 });

                let slope = chance * miss[side] * miss[COMMON];
                let mut first: [f64; 3] = own(slope);
                first[COMMON] = slope;
                let either = hit[COMMON] + miss[COMMON] * hit[side];
                sum.add_log(pairs.below[side], either, first, |i, j| -chance * first[i].min(first[j]));
            }
            let first = [miss[0] * hit[1], miss[1] * hit[0], 1.0 - hit[0] * hit[1]].map(|x| x * chance * miss[COMMON]);
            sum.add_log(pairs.equal, hit[COMMON] + miss[COMMON] * hit[0] * hit[1], first, |i, j| match (i, j) {
                (0, 1) | (1, 0) => chance * chance * miss[0] * miss[1] * miss[COMMON],
                _ => -chance * first[i.min(j)],
            });
        }
        sum
    }

    /// Climbs from `counts` by changing the first `free` of them. Returns the peak and its log-likelihood.
    /// This is Newton's method, damped where it overshoots, with each count kept from falling too fast.
    pub fn peak(&self, mut counts: Counts, free: usize) -> (Counts, f64) {
        const CLOSE_ENOUGH: f64 = 1e-4;
        let (mut here, mut damping) = (self.evaluate(counts), 1e-6);
        for _ in 0..100 {
            let next = newton_step(&here, counts, free, damping);
            let promised: f64 = (0..3).map(|i| (here.gradient[i] * (next[i] - counts[i])).abs()).sum();
            if promised < CLOSE_ENOUGH {
                break;
            }
            let there = self.evaluate(next);
            if there.value > here.value {
                let gain = there.value - here.value;
                (counts, here, damping) = (next, there, (damping / 10.0).max(1e-6));
                if gain < CLOSE_ENOUGH {
                    break;
                }
            } else {
                damping = (damping * 10.0).max(0.01);
            }
        }
        (counts, here.value)
    }
}

/// A count that the step would take near or below zero is held at a tenth of its size, and the rest solved again.
fn newton_step(at: &Evaluation, counts: Counts, free: usize, damping: f64) -> Counts {
    let mut held: [Option<f64>; 3] = std::array::from_fn(|i| (i >= free).then_some(0.0));
    loop {
        let step = solve(std::array::from_fn(|i| {
            let mut row = [0.0; 4];
            if let Some(step) = held[i] {
                (row[i], row[3]) = (1.0, step);
            } else {
                row[..3].copy_from_slice(&at.hessian[i].map(|curvature| -curvature));
                row[i] =
                    row[i].abs() * (1.0 + damping) + damping * at.gradient[i].abs() / counts[i] + f64::MIN_POSITIVE;
                row[3] = at.gradient[i];
            }
            row
        }));
        let lowest = |i: usize| (counts[i] / 10.0).max(LEAST_COUNT);
        match (0..3).find(|&i| held[i].is_none() && (step[i].is_nan() || counts[i] + step[i] < lowest(i))) {
            Some(i) => held[i] = Some(lowest(i) - counts[i]),
            None => return std::array::from_fn(|i| counts[i] + step[i]),
        }
    }
}

/// Gauss-Jordan elimination of three equations, each a row with its right-hand side.
fn solve(mut rows: [[f64; 4]; 3]) -> [f64; 3] {
    for pivot in 0..3 {
        let unit = rows[pivot].map(|entry| entry / rows[pivot][pivot]);
        rows = rows
            .map(|row| if row[pivot] == 0.0 { row } else { std::array::from_fn(|j| row[j] - row[pivot] * unit[j]) });
        rows[pivot] = unit;
    }
    rows.map(|row| row[3])
}
