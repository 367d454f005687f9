//! The error, bias and bounds of the estimate, at every size.

use crate::support::{Hll, NUMBERS, Subject, root_mean_square, simulated};
use fastrand::Rng;
use sketch_core::Heap;
use sketch_core::hll::Summary;

const TRIALS: u64 = 2000;

fn check(size: f64, summaries: &[Summary]) {
    let errors: Vec<f64> = summaries.iter().map(|summary| summary.estimate() as f64 / size - 1.0).collect();
    let (error, bias) = (root_mean_square(&errors), errors.iter().sum::<f64>() / errors.len() as f64);
    assert!(error <= 0.0085 && bias.abs() < 0.001, "at {size}: error {error}, bias {bias}");

    let share = |holds: &dyn Fn(&Summary) -> bool| summaries.iter().filter(|s| holds(s)).count() as f64 / TRIALS as f64;
    let covered = share(&|summary| summary.bounds(0.95).is_ok_and(|b| (b.lower..=b.upper).contains(&(size as i64))));
    let is_dense = share(&|summary| matches!(summary, Summary::Dense { .. })) == 1.0;
    assert!(covered >= 0.93 && (covered <= 0.97 || !is_dense), "at {size}: bounds cover {covered}");
    if size <= 1000.0 {
        assert!(share(&|summary| summary.estimate() == size as i64) >= 0.99, "at {size}: too often inexact");
    }
}

#[test]
fn hashed_values_up_to_two_hundred_thousand() {
    let sizes = [1, 2, 10, 100, 1000, 2040, 2048, 2049, 2060, 3000, 6000, 12_000, 25_000, 42_000, 80_000, 200_000];
    let mut summaries = vec![Vec::new(); sizes.len()];
    for trial in 0..TRIALS {
        let (mut sketch, mut added) = (Hll::empty(14), 0);
        for (&size, summaries) in sizes.iter().zip(&mut summaries) {
            (added..size).for_each(|value| sketch.put(trial << 32 | value));
            added = size;
            summaries.push(sketch.summary());
        }
    }
    sizes.iter().zip(&summaries).for_each(|(&size, summaries)| check(size as f64, summaries));
}

#[test]
fn simulated_registers_up_to_a_trillion() {
    let mut random = Rng::with_seed(4);
    for size in [1e6, 1e7, 1e8, 1e9, 1e10, 1e11, 1e12] {
        check(size, &(0..TRIALS).map(|_| simulated(14, size, &mut random).summary()).collect::<Vec<_>>());
    }
}

#[test]
fn bounds_hold_at_other_precisions() {
    for (precision, size) in [(4, 300), (6, 100), (8, 5000), (11, 300), (11, 5000), (12, 20_000)] {
        let holds = |trial: &u64| {
            let bounds = Hll::of(precision, trial << 32..(trial << 32) + size).summary().bounds(0.95).unwrap();
            (bounds.lower..=bounds.upper).contains(&(size as i64))
        };
        let covered = (0..TRIALS).filter(holds).count() as f64 / TRIALS as f64;
        assert!((0.93..=0.97).contains(&covered), "precision {precision} at {size}: bounds cover {covered}");
    }
}

#[test]
fn the_estimator_gives_its_check_value() {
    let mut registers = sketch_core::Vec::new_in(Heap);
    registers.extend([0, 1, 1, 2, 0, 3, 5, 2, 1, 4, 2, 2, 0, 1, 7, 3]);
    let expected = 26.55631848336767 / (1.0 + (3.0 * std::f64::consts::LN_2 - 1.0) / 16.0);
    assert!((Hll::from_registers(registers, NUMBERS).summary().unrounded() - expected).abs() < 1e-12);
}
