//! What every sketch type must do, whatever the order of its values and the shape of its merges.

use crate::support::{Bloom, Hll, Subject, Topk, for_types, number, open, simulated};
use fastrand::Rng;
use sketch_core::class::{Class, Symbol};
use sketch_core::hash::{Hashed, Identity, Key};
use sketch_core::hll::Summary;
use sketch_core::{Fault, Heap, Sketch, cpu};

/// Splits the values at random, and merges the parts by a random tree, in memory or through their bytes.
fn merge_tree<S: Subject>(case: u32, values: &[u64], depth: u32, random: &mut Rng) -> S {
    if depth == 0 {
        return S::of(case, values.iter().copied());
    }
    let (left, right) = values.split_at(random.usize(..=values.len()));
    let mut merged = merge_tree::<S>(case, left, depth - 1, random);
    let mut part = merge_tree::<S>(case, right, depth - 1, random);
    match random.u8(..3) {
        0 => {
            part.before_encoding();
            merged.merge(&mut part).unwrap();
        }
        1 => merged.merge_stored(&open(&part.bytes())).unwrap(),
        _ => {
            let mut partial = sketch_core::Vec::new();
            part.before_encoding();
            part.encode_partial(&mut partial).unwrap();
            merged.merge(&mut S::decode_partial(&partial, Heap).unwrap()).unwrap();
        }
    }
    merged
}

fn any_order_and_merge_tree_gives_the_same_bytes<S: Subject>() {
    let mut random = Rng::with_seed(1);
    for (case, size) in S::each_size() {
        let mut values: Vec<u64> = (0..size).map(|_| random.u64(..)).collect();
        let expected = S::of(case, values.clone()).bytes();
        for depth in 0..7 {
            random.shuffle(&mut values);
            assert_eq!(merge_tree::<S>(case, &values, depth, &mut random).bytes(), expected, "{case}, {size}");
        }
    }
}

fn bytes_survive_decoding<S: Subject>() {
    for (case, size) in S::each_size() {
        let bytes = S::of(case, 0..size).bytes();
        assert_eq!(S::validate(&bytes, Heap).unwrap().bytes(), bytes, "{case}, {size}");
    }
}

fn an_empty_sketch_of_any_parameters_changes_nothing<S: Subject>() {
    for (case, size) in S::each_size().filter(|&(_, size)| size > 0) {
        let bytes = S::of(case, 0..size).bytes();
        for mut empty in [S::unset(Heap), S::empty(S::CASES[0].0), S::empty(S::CASES[2].0)] {
            let mut merged = S::decode(&bytes, Heap).unwrap();
            merged.merge(&mut empty).unwrap();
            empty.merge_stored(&open(&bytes)).unwrap();
            assert_eq!((merged.bytes(), empty.bytes()), (bytes.clone(), bytes.clone()));
        }
    }
    let [mut forward, mut backward] = [0, 2].map(|case| S::empty(S::CASES[case].0));
    forward.merge(&mut S::empty(S::CASES[2].0)).unwrap();
    backward.merge(&mut S::empty(S::CASES[0].0)).unwrap();
    assert_eq!(forward.bytes(), backward.bytes());
}

fn different_parameters_refuse_to_merge<S: Subject>() {
    let error = S::of(S::CASES[0].0, [1]).merge(&mut S::of(S::CASES[1].0, [1])).unwrap_err();
    assert!(error.fault == Fault::Mismatch && !error.hint.is_empty());
}

fn the_portable_path_equals_the_vector_path<S: Subject>() {
    for (case, size) in S::each_size() {
        let values: Vec<u64> = (0..size).collect();
        let build = || merge_tree::<S>(case, &values, 4, &mut Rng::with_seed(size)).bytes();
        assert_eq!(cpu::portably(build), build(), "{case}, {size}");
    }
}

fn duplicates_change_nothing<S: Subject>() {
    for (case, size) in S::each_size() {
        let bytes = S::of(case, 0..size).bytes();
        let mut repeated = S::of(case, (0..size).chain(0..size / 2).chain((0..size).rev()));
        repeated.merge_stored(&open(&bytes)).unwrap();
        assert_eq!(repeated.bytes(), bytes, "{case}, {size}");
    }
}

for_types!([
    any_order_and_merge_tree_gives_the_same_bytes,
    bytes_survive_decoding,
    an_empty_sketch_of_any_parameters_changes_nothing,
    different_parameters_refuse_to_merge,
    the_portable_path_equals_the_vector_path
]: hll = crate::laws::Hll, bloom = crate::laws::Bloom, topk = crate::laws::Topk);
for_types!([duplicates_change_nothing]: hll_as_set = crate::laws::Hll, bloom_as_set = crate::laws::Bloom);

#[test]
fn folding_equals_building_at_that_precision() {
    for (precision, size) in Hll::each_size() {
        for lower in 4..=precision {
            let mut folded = Hll::of(precision, 0..size);
            folded.fold(lower as u8).unwrap();
            assert_eq!(folded.bytes(), Hll::of(lower, 0..size).bytes(), "{precision} to {lower}, {size}");
        }
    }
}

#[test]
fn only_a_list_can_gain_precision() {
    let mut list = Hll::of(11, 0..256);
    list.fold(16).unwrap();
    assert_eq!(list.bytes(), Hll::of(16, 0..256).bytes());
    assert_eq!(Hll::of(11, 0..257).fold(12).unwrap_err().fault, Fault::Mismatch);
}

#[test]
fn hashes_with_long_runs_of_zeros_take_the_same_rank_on_every_path() {
    for precision in [4, 11, 14, 18] {
        for hash in (0..64).map(|bit| 1 << bit).chain([0, u64::MAX]) {
            let mut single = Hll::empty(precision);
            single.add(Hashed { hash, ..number(0) }).unwrap();
            let mut expected = sketch_core::Vec::new();
            expected.resize(1 << precision, 0u8);
            let mut dense = Hll::from_registers(expected.clone(), number(0).identity);
            expected[hash as usize % (1 << precision)] =
                (hash >> precision).trailing_zeros().min(64 - precision) as u8 + 1;

            dense.merge_stored(&open(&single.bytes())).unwrap();
            let bytes = dense.bytes();
            assert_eq!(bytes, Hll::from_registers(expected, number(0).identity).bytes(), "{precision}, {hash:x}");
            assert_eq!(Summary::of(&open(&bytes), Heap).unwrap(), Hll::validate(&bytes, Heap).unwrap().summary());
        }
    }
}

#[test]
fn stored_registers_summarise_as_decoded_ones_do_and_stay_small() {
    let mut random = Rng::with_seed(2);
    for step in 0..200 {
        let mut sketch = simulated(14, 3000.0 * 1.2f64.powi(step), &mut random);
        let bytes = sketch.bytes();
        assert!(bytes.len() <= 6700, "{} bytes at step {step}", bytes.len());
        assert_eq!(Summary::of(&open(&bytes), Heap).unwrap(), sketch.summary());
        assert_eq!(cpu::portably(|| Summary::of(&open(&bytes), Heap)).unwrap(), sketch.summary());
        assert_eq!(Hll::validate(&bytes, Heap).unwrap().summary(), sketch.summary());
    }
}

#[test]
fn another_class_or_key_is_refused_by_name() {
    let text = Hashed { identity: Identity::plain(Class::of(Symbol::Text)), ..number(1) };
    let message = &Hll::of(14, [1]).add(text).unwrap_err().message;
    assert_eq!(message, "cannot mix text values with a sketch of number values");

    let keyed = |secret: &[u8]| Key::new(secret).unwrap().hash(b"john", Class::of(Symbol::Text));
    let mut sketch = Bloom::empty(10);
    sketch.add(keyed(b"0123456789abcdef")).unwrap();
    assert_eq!(sketch.add(keyed(b"0123456789abcdeg")).unwrap_err().fault, Fault::Mismatch);
}
