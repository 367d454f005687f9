#![no_main]

use sketch_core::envelope::Stored;
use sketch_core::hash::{Hashed, Identity};
use sketch_core::topk::stored::{for_each_item, totals};
use sketch_core::{Heap, Sketch};
use sketch_fuzz::support::{Subject, Topk, number};
use sketch_fuzz::{samples, seed, try_each_form};

libfuzzer_sys::fuzz_target!(
    init: seed(samples::<Topk>().chain([Topk::of(5, (0..2000).map(|value: u64| value.isqrt() % (value % 9 + 1))).bytes()])),
    |input: &[u8]| try_each_form::<Topk>(input, read)
);

fn read(value: &Stored, is_readable: bool) {
    let Ok(totals) = totals(&value.head.header) else { return assert!(!is_readable) };
    let items = for_each_item(totals, &value.payload(Heap), |item| {
        assert!(item.lower <= item.upper && item.upper <= totals.weight, "{item:?} of {totals:?}");
    });
    assert_eq!(items.is_ok(), is_readable);
    let identity = value.head.header.identity;
    if identity == Identity::NONE {
        return;
    }
    for values in [1, 300] {
        let mut state = Topk::new(totals.k, Heap);
        (0..values).for_each(|seed| state.add(Hashed { identity, ..number(seed) }, 1 + seed as i64, b"x").unwrap());
        if state.merge_stored(value).is_ok() && Topk::validate(value.bytes, Heap).is_ok() {
            Topk::validate(&state.bytes(), Heap).unwrap();
        }
    }
}
