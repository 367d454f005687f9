//! A filter never misses, and keeps the rate that it was asked for.

use crate::support::{Bloom, Subject, number, open};
use sketch_core::bloom::{Fill, Filter, Parameters};
use sketch_core::{Fault, Heap, Sketch};
use std::ops::Range;

fn filled(capacity: u64, fp_rate: f64, keys: Range<u64>) -> Bloom {
    let mut bloom = Bloom::new(Parameters::new(capacity as f64, fp_rate).unwrap(), Heap);
    keys.for_each(|key| bloom.put(key));
    bloom
}

fn hits(bytes: &[u8], keys: Range<u64>) -> u64 {
    let mut stored = open(bytes);
    let filter = Filter::new(stored.head).unwrap();
    keys.filter(|&key| filter.contains(number(key), &mut stored).unwrap()).count() as u64
}

#[test]
fn at_capacity_nothing_is_missed_and_the_measured_rate_is_kept() {
    const KEYS: u64 = 100_000;
    for (fp_rate, probes) in [(0.1, 1e6), (0.01, 1e6), (1e-3, 1e7), (1e-4, 2e7), (1e-5, 1e8), (1e-6, 2e8)] {
        let bytes = filled(KEYS, fp_rate, 0..KEYS).bytes();
        assert_eq!(hits(&bytes, 0..KEYS), KEYS);
        let (measured, fill) =
            (hits(&bytes, KEYS..KEYS + probes as u64) as f64, Fill::of::<Heap>(&open(&bytes)).unwrap());
        assert!(measured / probes <= fp_rate, "measured {} for {fp_rate}", measured / probes);
        assert!((measured - fill.fp_rate * probes).abs() < 4.0 * measured.sqrt(), "it reports {}", fill.fp_rate);
        assert!((fill.keys / KEYS as f64 - 1.0).abs() < 0.005);
    }
}

#[test]
fn a_list_of_any_length_is_exact() {
    for keys in [0, 1, 2, 63, 125, 126, 1000, 4096] {
        let bytes = filled(1_000_000, 0.01, 0..keys).bytes();
        assert_eq!((hits(&bytes, 0..keys), hits(&bytes, keys..keys + 20_000)), (keys, 0));
    }
}

#[test]
fn small_filters_keep_their_rate_however_the_keys_fall() {
    for fp_rate in [0.5, 0.1, 0.01, 1e-4, 1e-6, 1e-9] {
        for capacity in [1, 9, 30, 100, 400, 2000, 10_000] {
            let rate =
                |trial: u64| filled(capacity, fp_rate, trial << 32..(trial << 32) + capacity).fill().unwrap().fp_rate;
            let over = (0..300).filter(|&trial| rate(trial) > fp_rate).count();
            assert!(over <= 1, "{over} of 300 filters of {capacity} keys are over {fp_rate}");
        }
    }
}

#[test]
fn a_hundred_million_keys_fit_at_every_rate() {
    let bits_a_key = |fp_rate| Parameters::new(1e8, fp_rate).unwrap().shape.blocks as f64 * 514.0 / 1e8;
    assert!(bits_a_key(0.01) <= 10.6 && bits_a_key(1e-6) <= 40.0);
    assert_eq!(Parameters::new(1e9, 0.01).unwrap_err().fault, Fault::Limit);
}

#[test]
fn an_overfull_filter_names_a_capacity_that_fits() {
    for fp_rate in [0.5, 0.01, 1e-6] {
        for keys in [30_000, 100_000, 2_000_000] {
            let error = filled(1000, fp_rate, 0..keys).encode(&mut sketch_core::Vec::new()).unwrap_err();
            let capacity: u64 = error.hint.trim_end_matches('.').rsplit(' ').next().unwrap().parse().unwrap();
            assert!(error.fault == Fault::Limit && (keys..2 * keys).contains(&capacity), "{keys}: {}", error.hint);
        }
    }
}
