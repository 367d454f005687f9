//! Damaged and forged bytes are refused, and never cause a panic.

use crate::support::{Bloom, Hll, NUMBERS, Subject, Topk, for_types, reseal};
use fastrand::Rng;
use sketch_core::envelope::{MAGIC, Paging, VERSION, seal};
use sketch_core::header::Layout;
use sketch_core::topk::Totals;
use sketch_core::verify::{self, Kind, Likeness};
use sketch_core::{Fault, Heap, Sketch};

fn samples<S: Subject>() -> impl Iterator<Item = Vec<u8>> {
    S::each_size().map(|(case, size)| S::of(case, 0..size).bytes())
}

fn fault<S: Subject>(bytes: &[u8]) -> Fault {
    S::decode(bytes, Heap).err().expect("damage went unnoticed").fault
}

fn every_flipped_bit_is_refused<S: Subject>() {
    for mut bytes in samples::<S>().filter(|bytes| bytes.len() < 40_000) {
        let paging = Paging::of(&bytes, bytes.len()).unwrap();
        for bit in 0..bytes.len() * 8 {
            bytes[bit / 8] ^= 1 << (bit % 8);
            match fault::<S>(&bytes) {
                Fault::Checksum { page, .. } => assert!(paging.range(page).contains(&(bit / 8))),
                other => assert!(other == Fault::Malformed && bit / 8 < 64, "{other:?} for bit {bit}"),
            }
            bytes[bit / 8] ^= 1 << (bit % 8);
        }
    }
}

fn every_truncation_is_refused_as_cut_short<S: Subject>() {
    for bytes in samples::<S>() {
        for len in 0..bytes.len() {
            assert_eq!(fault::<S>(&bytes[..len]), Fault::Malformed, "{len} of {} bytes", bytes.len());
        }
    }
}

fn a_forgery_is_refused_or_is_a_canonical_sketch<S: Subject>() {
    let mut random = Rng::with_seed(3);
    for original in samples::<S>().filter(|bytes| bytes.len() < 40_000) {
        for _ in 0..1000 {
            let mut bytes = original.clone();
            for _ in 0..random.u8(1..4) {
                let reach = if random.bool() { 32 } else { bytes.len() };
                let place = random.usize(..reach.min(bytes.len()));
                bytes[place] = [0, 255, random.u8(..), bytes[place] ^ 1 << random.u8(..8)][random.usize(..4)];
            }
            reseal(&mut bytes);
            if verify::readable(&bytes, S::KIND, Heap).is_ok() {
                assert!(S::decode(&bytes, Heap).is_ok(), "scrub would pass what a query refuses");
            }
            if let Ok(mut sketch) = S::validate(&bytes, Heap) {
                assert!(verify::acceptable(&bytes, Heap).is_ok());
                assert_eq!(sketch.bytes(), bytes);
            }
        }
    }
}

fn a_newer_version_is_told_from_damage<S: Subject>() {
    let mut bytes = samples::<S>().last().unwrap();
    bytes[1] = VERSION + 1;
    assert!(matches!(fault::<S>(&bytes), Fault::Checksum { page: 0, .. }));
    reseal(&mut bytes);
    assert_eq!(fault::<S>(&bytes), Fault::NewerVersion);
}

fn only_the_same_version_passes_for_a_copy<S: Subject>() {
    for (case, size) in S::each_size().filter(|&(_, size)| size <= 5000) {
        let [mut bytes, older] = [size, size.saturating_sub(1)].map(|size| S::of(case, 0..size).bytes());
        let whole = bytes.clone();
        for place in (0..bytes.len()).step_by(1 + bytes.len() / 300) {
            bytes[place] ^= 0x41;
            assert_eq!(verify::likeness(&bytes, &whole), Likeness::Same);
            assert!(older == whole || verify::likeness(&bytes, &older) != Likeness::Same);
            bytes[place] ^= 0x41;
        }
    }
}

for_types!([
    only_the_same_version_passes_for_a_copy,
    every_flipped_bit_is_refused,
    every_truncation_is_refused_as_cut_short,
    a_forgery_is_refused_or_is_a_canonical_sketch,
    a_newer_version_is_told_from_damage
]: hll = crate::damage::Hll, bloom = crate::damage::Bloom, topk = crate::damage::Topk);

#[test]
fn pages_in_the_wrong_place_are_refused() {
    let mut bytes = Bloom::of(30_000, 0..30_000).bytes();
    let paging = Paging::of(&bytes, bytes.len()).unwrap();
    bytes.copy_within(paging.range(2), paging.range(3).start);
    assert!(matches!(fault::<Bloom>(&bytes), Fault::Checksum { page: 3, .. }));
}

#[test]
fn one_type_does_not_pass_for_another() {
    let error = Hll::decode(&Topk::of(10, [1]).bytes(), Heap).err().unwrap();
    assert_eq!(error.message, "invalid sketch: expected type hll, but the bytes are of type topk");
}

#[test]
fn one_flipped_bit_cannot_make_a_value_look_like_postgresql_hlls() {
    assert!((0x10..=0x14u8).all(|first| (first ^ MAGIC).count_ones() >= 2));
}

#[test]
fn damage_that_undoes_an_addition_does_not_let_the_older_filter_pass() {
    let [older, newer] = [20_000, 20_001].map(|size| Bloom::of(30_000, 0..size).bytes());
    let paging = Paging::of(&newer, newer.len()).unwrap();
    let mut damaged = older.clone();
    for end in (0..paging.pages()).map(|page| paging.range(page).end) {
        damaged[end - 4..end].copy_from_slice(&newer[end - 4..end]);
    }
    assert_eq!([&older, &newer].map(|copy| verify::likeness(&damaged, copy)), [Likeness::Unknown, Likeness::Same]);
}

#[test]
fn a_list_that_a_probe_would_misread_is_not_readable() {
    for first_hash in [0, u64::MAX] {
        let mut bytes = Bloom::of(300, 0..3).bytes();
        let start = bytes.len() - 4 - 3 * 8;
        bytes[start..start + 8].copy_from_slice(&first_hash.to_le_bytes());
        reseal(&mut bytes);
        assert_eq!(verify::readable(&bytes, Kind::Bloom, Heap).unwrap_err().fault, Fault::Malformed);
    }
}

#[test]
fn a_topk_that_lists_a_value_twice_is_refused() {
    // The hash, the lower bound, no uncertainty, and an empty label.
    let item = [&7u64.to_le_bytes()[..], &[5, 0, 0]].concat();
    let mut bytes = sketch_core::Vec::new();
    seal(Layout::Topk(Totals { k: 2, weight: 100, unlisted: 4 }), NUMBERS, &item.repeat(2), &mut bytes).unwrap();
    let error = Topk::validate(&bytes, Heap).err().unwrap();
    assert!(error.fault == Fault::Malformed && error.message.ends_with("listed twice"), "{}", error.message);
}
