#![no_main]

use sketch_core::bloom::{Fill, Filter};
use sketch_core::envelope::Stored;
use sketch_core::hash::{Hashed, Identity};
use sketch_core::{Heap, Sketch};
use sketch_fuzz::support::{Bloom, number};
use sketch_fuzz::{samples, seed, try_each_form};

/// A short list can claim 500 MB of blocks, which would take the fuzzer's time and find nothing more.
const MOST_BLOCKS: u64 = 1000;

libfuzzer_sys::fuzz_target!(init: seed(samples::<Bloom>()), |input: &[u8]| {
    try_each_form::<Bloom>(input, read)
});

fn read(value: &Stored, is_readable: bool) {
    let Ok(filter) = Filter::new(value.head) else { return assert!(!is_readable) };
    Fill::of::<Heap>(value).unwrap().estimate();
    let identity = value.head.header.identity;
    let key = |seed| Hashed { identity, ..number(seed) };
    for hash in [0, 1, u64::MAX, key(1).hash] {
        filter.contains(Hashed { hash, identity }, &mut { *value }).unwrap();
    }
    if filter.listed.is_some() && is_readable {
        for hash in value.payload(Heap).as_chunks().0.iter().step_by(7).map(|hash| u64::from_le_bytes(*hash)) {
            assert!(filter.contains(Hashed { hash, identity }, &mut { *value }).unwrap(), "a listed hash is missed");
        }
    }
    if identity == Identity::NONE || filter.parameters.shape.blocks > MOST_BLOCKS {
        return;
    }
    for keys in [1, filter.parameters.most_listed() as u64 + 17] {
        let mut state = Bloom::new(filter.parameters, Heap);
        (0..keys).for_each(|seed| state.add(key(seed)).unwrap());
        state.merge_stored(value).unwrap();
        let _ = state.fill();
    }
}
