//! A topk's bounds hold after any merges, and its frequent values are always listed.

use crate::support::{Subject, Topk, number, open};
use fastrand::Rng;
use sketch_core::topk::stored::{for_each_item, totals};
use sketch_core::{Fault, Heap, Sketch};
use std::collections::HashMap;

fn summarise(k: u32, rows: &[(u64, i64)], depth: u32, random: &mut Rng) -> Topk {
    if depth == 0 {
        let mut summary = Topk::empty(k);
        rows.iter()
            .for_each(|&(value, weight)| summary.add(number(value), weight, value.to_string().as_bytes()).unwrap());
        return summary;
    }
    let (left, right) = rows.split_at(random.usize(..=rows.len()));
    let (mut merged, mut part) = (summarise(k, left, depth - 1, random), summarise(k, right, depth - 1, random));
    if random.bool() { merged.merge(&mut part) } else { merged.merge_stored(&open(&part.bytes())) }.unwrap();
    merged
}

#[test]
fn bounds_hold_for_any_skew_order_weights_and_merge_tree() {
    let mut random = Rng::with_seed(5);
    for _ in 0..400 {
        let (k, distinct, skew) = ([1, 2, 10, 100][random.usize(..4)], random.u32(1..3000), random.i32(1..12));
        let heaviest = [1, 1000][random.usize(..2)];
        let mut rows: Vec<(u64, i64)> = (0..random.usize(..8000))
            .map(|_| ((random.f64().powi(skew) * f64::from(distinct)) as u64, random.i64(0..=heaviest)))
            .collect();
        if random.bool() {
            rows.sort_by_key(|&row| std::cmp::Reverse(row));
        }
        let mut exact = HashMap::<u64, u64>::new();
        rows.iter()
            .filter(|row| row.1 > 0)
            .for_each(|&(value, weight)| *exact.entry(value).or_default() += weight as u64);
        let (total, is_exact) = (exact.values().sum::<u64>(), exact.len() <= k as usize);

        let distinct = exact.len();
        let bytes = summarise(k, &rows, random.u32(..6), &mut random).bytes();
        Topk::validate(&bytes, Heap).unwrap();
        let (stored, mut previous) = (open(&bytes), u64::MAX);
        let totals = totals(&stored.head.header).unwrap();
        for_each_item(totals, &stored.payload(Heap), |item| {
            let count = exact.remove(&str::from_utf8(item.label).unwrap().parse().unwrap()).unwrap();
            assert!((item.lower..=item.upper).contains(&count) && item.upper - item.lower <= total / u64::from(k));
            assert!(item.lower <= std::mem::replace(&mut previous, item.lower));
            assert!(!is_exact || item.lower == item.upper);
        })
        .unwrap();
        assert_eq!((totals.weight, distinct - exact.len()), (total, distinct.min(k as usize)));
        assert!(exact.values().all(|&count| !is_exact && count <= totals.unlisted && count * u64::from(k) <= total));
    }
}

#[test]
fn negative_and_overflowing_weights_are_refused() {
    let mut summary = Topk::empty(10);
    assert_eq!(summary.add(number(1), -1, b"1").unwrap_err().fault, Fault::BadParameter);
    summary.add(number(1), i64::MAX, b"1").unwrap();
    assert_eq!(summary.add(number(2), 1, b"2").unwrap_err().fault, Fault::Limit);
    let bytes = summary.bytes();
    assert_eq!(summary.merge_stored(&open(&bytes)).unwrap_err().fault, Fault::Limit);
}
