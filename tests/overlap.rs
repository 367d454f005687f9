//! The overlap of two sketches, beside inclusion-exclusion.

use crate::support::{Hll, Subject, root_mean_square, simulated};
use fastrand::Rng;
use sketch_core::hll::Overlap;
use sketch_core::{Heap, Sketch};

const TRIALS: usize = 400;

fn union(parts: &mut [Hll]) -> Hll {
    let mut union = Hll::unset(Heap);
    parts.iter_mut().for_each(|part| union.merge(part).unwrap());
    union
}

struct Outcome {
    /// Inclusion-exclusion's error over ours.
    gain: f64,
    covered: f64,
}

/// For sets with these many values in the first only, in both, and in the second only.
fn trials(sizes: [u64; 3]) -> Outcome {
    let mut random = Rng::with_seed(sizes.iter().sum());
    let (mut ours, mut theirs, mut covered) = (Vec::new(), Vec::new(), 0);
    for _ in 0..TRIALS {
        let mut parts = sizes.map(|size| {
            let start = random.u64(..1 << 60);
            if size < 200_000 { Hll::of(14, start..start + size) } else { simulated(14, size as f64, &mut random) }
        });
        let (mut first, mut second) = (union(&mut parts[..2]), union(&mut parts[1..]));
        let [a, b, both] = [&mut first, &mut second, &mut union(&mut parts)].map(|sketch| sketch.summary().estimate());
        let overlap = Overlap::of(first, second, 0.95).unwrap();
        assert!(overlap.common_lower <= overlap.common && overlap.common <= overlap.common_upper, "{overlap:?}");
        ours.push(overlap.common as f64 - sizes[1] as f64);
        theirs.push((a + b - both).max(0) as f64 - sizes[1] as f64);
        covered += usize::from((overlap.common_lower..=overlap.common_upper).contains(&(sizes[1] as i64)));
    }
    let [ours, theirs] = [ours, theirs].map(|errors| root_mean_square(&errors).max(0.5));
    Outcome { gain: theirs / ours, covered: covered as f64 / TRIALS as f64 }
}

const M: u64 = 1_000_000;

/// 95% less three standard errors of a share of this many trials.
const LEAST_COVERED: f64 = 0.917;

#[test]
fn at_a_jaccard_index_of_one_percent_its_error_is_one_and_a_half_times_lower() {
    for sizes in [[3000, 60, 3000], [50_000, 1010, 50_000], [M, 20_202, M], [10 * M, 111_111, M]] {
        let Outcome { gain, covered } = trials(sizes);
        assert!(gain >= 1.5 && covered >= LEAST_COVERED, "{sizes:?}: {gain} times lower, {covered} covered");
    }
}

#[test]
fn its_error_is_never_worse_and_its_bounds_hold() {
    let apart = [[M, 0, M], [M, 222_000, M], [M, 2 * M, M], [10_000, M, 10_000], [3000, 3000, 3000]];
    let nested = [[0, M, 0], [0, 3000, 0], [0, 50_000, M], [0, 1000, 5000]];
    let uneven = [[500, 500, 5000], [500, 500, M], [30_000, 10_000, 5000], [10_000, 10_000, 100 * M]];
    for sizes in apart.into_iter().chain(nested).chain(uneven) {
        let Outcome { gain, covered } = trials(sizes);
        // Where one set holds the other, both methods give its own estimate, and differ only in rounding.
        assert!(gain >= 0.999 && covered >= LEAST_COVERED, "{sizes:?}: {gain} times lower, {covered} covered");
    }
}

#[test]
fn lists_overlap_exactly() {
    let overlap = Overlap::of(Hll::of(14, 0..700), Hll::of(14, 400..1000), 0.95).unwrap();
    let exact = Overlap { only_first: 400, only_second: 300, common: 300, common_lower: 300, common_upper: 300 };
    assert_eq!((overlap, overlap.jaccard()), (exact, Some(0.3)));
}

#[test]
fn a_set_hidden_under_a_far_larger_one_may_overlap_by_any_amount() {
    let large = simulated(14, 1e11, &mut Rng::with_seed(7));
    let overlap = Overlap::of(Hll::of(14, 0..100), large, 0.95).unwrap();
    assert_eq!((overlap.common_lower, overlap.common_upper), (0, 100));
}
