//! Honest sketches pass the test of their registers, and those of a broken hash do not.

use crate::support::{Hll, NUMBERS, Subject, number};
use sketch_core::Heap;
use sketch_core::hash::Hashed;

#[test]
fn honest_sketches_of_every_size_are_plausible() {
    for (precision, runs) in [(4, 3000), (6, 1000), (10, 100), (14, 10), (18, 1)] {
        for run in 0..runs {
            let mut sketch = Hll::empty(precision);
            let mut next_check = 1;
            for count in 1..=40u64 << precision {
                sketch.put(run << 32 | count);
                if count == next_check {
                    assert!(sketch.summary().is_plausible(), "precision {precision}, run {run}, {count} values");
                    next_check += count / 2 + 1;
                }
            }
        }
    }
}

#[test]
fn sketches_of_a_broken_hash_are_not() {
    type Hash = fn(u64) -> u64;
    let broken: [(&str, Hash); 5] = [
        ("no hash at all", |value| value),
        ("a stuck index bit", |value| number(value).hash | 1),
        ("a stuck rank bit", |value| number(value).hash & !(1 << 16)),
        ("20 bits only", |value| number(value).hash & 0xF_FFFF),
        ("a few crafted values", |value| if value < 20 { 1 << 55 | value } else { number(value).hash }),
    ];
    for (name, hash) in broken {
        let mut sketch = Hll::new(14, Heap);
        (0..200_000).for_each(|value| sketch.add(Hashed { hash: hash(value), identity: NUMBERS }).unwrap());
        assert!(!sketch.summary().is_plausible(), "{name}");
    }
}
