//! Reading and writing the values of postgresql-hll. Its own answers are compared in pg_test.

use crate::support::{Hll, Subject};
use fastrand::Rng;
use sketch_core::hash::Hashed;
use sketch_core::hll::foreign::{self, IDENTITY, Options};
use sketch_core::{Heap, Sketch};
use std::ops::Range;

fn hashed(precision: u32, values: Range<u64>) -> Hll {
    let mut sketch = Hll::empty(precision);
    for value in values {
        sketch.add(Hashed { hash: foreign::hash(&value.to_le_bytes(), 0) as u64, identity: IDENTITY }).unwrap();
    }
    sketch
}

fn exported(sketch: Hll, width: i64) -> Vec<u8> {
    let mut out = sketch_core::Vec::new();
    foreign::write(sketch, Options::new(width, -1, 1).unwrap(), &mut out).unwrap();
    out.to_vec()
}

#[test]
fn the_hash_gives_its_check_values() {
    let hashes = [foreign::hash(b"", 0), foreign::hash(b"AB", 0), foreign::hash(&[0; 8], -1)];
    assert_eq!(hashes, [0, 5365230931951287672, -8352849679461500862]);
}

#[test]
fn narrow_registers_that_fill_up_still_give_honest_bounds() {
    for (width, size) in [(1, 500), (1, 3000), (2, 10_000), (3, 60_000), (3, 200_000), (4, 50_000)] {
        let holds = |trial: &u64| {
            let half = |start: u64| hashed(10, start..start + size / 2);
            let mut sketch = foreign::read(&exported(half(trial << 32), width), Heap).unwrap();
            sketch.merge(&mut half((trial << 32) + size)).unwrap();
            let bounds = Hll::validate(&sketch.bytes(), Heap).unwrap().summary().bounds(0.95).unwrap();
            (bounds.lower..=bounds.upper).contains(&(size as i64))
        };
        let covered = (0..200).filter(holds).count();
        assert!(covered >= 180, "width {width}, size {size}: {covered} of 200");
    }
}

#[test]
fn folding_narrow_registers_raises_their_ceiling() {
    let mut folded = foreign::read(&exported(hashed(12, 0..200_000), 2), Heap).unwrap();
    folded.fold(8).unwrap();
    assert_eq!(folded.bytes(), foreign::read(&exported(hashed(8, 0..200_000), 3), Heap).unwrap().bytes());
}

#[test]
fn any_bytes_are_refused_or_give_a_canonical_sketch() {
    let (mut random, mut accepted) = (Rng::with_seed(8), 0);
    for _ in 0..20_000 {
        let mut bytes = exported(hashed(random.u32(4..8), 0..random.u64(..60)), random.i64(1..8));
        let place = random.usize(..bytes.len());
        bytes[place] ^= 1 << random.u8(..8);
        bytes.truncate(bytes.len() - usize::from(random.u8(..4) == 0));
        if let Ok(mut sketch) = foreign::read(&bytes, Heap) {
            Hll::validate(&sketch.bytes(), Heap).unwrap();
            accepted += 1;
        }
    }
    assert!((1000..19_000).contains(&accepted));
}
