//! The values of postgresql-hll, which have no checksum.
#![no_main]

use sketch_core::hash::Hashed;
use sketch_core::hll::foreign::{IDENTITY, Options, read, write};
use sketch_core::{Heap, Sketch};
use sketch_fuzz::support::{Hll, Subject, number};

fn exported(sketch: Hll, width: u8) -> Option<Vec<u8>> {
    let mut bytes = sketch_core::Vec::new();
    write(sketch, Options::new(width.into(), -1, 1).ok()?, &mut bytes).ok().map(|()| bytes.to_vec())
}

fn samples() -> impl Iterator<Item = Vec<u8>> {
    let explicit = [&[0x12, 0x8B, 0x7F][..], &(-5i64).to_be_bytes(), &7i64.to_be_bytes()].concat();
    let written = Hll::each_size().flat_map(|case| [2, 5, 6].map(|width| (case, width)));
    let written = written.filter_map(|((precision, size), width)| {
        let mut sketch = Hll::empty(precision);
        (0..size).for_each(|value| sketch.add(Hashed { identity: IDENTITY, ..number(value) }).unwrap());
        exported(sketch, width)
    });
    written.chain([explicit])
}

libfuzzer_sys::fuzz_target!(init: sketch_fuzz::seed(samples()), |input: &[u8]| {
    let Ok(mut sketch) = read(input, Heap) else { return };
    let bounds = sketch.summary().bounds(0.95).unwrap();
    assert!(bounds.lower <= bounds.estimate && bounds.estimate <= bounds.upper, "{bounds:?}");
    Hll::validate(&sketch.bytes(), Heap).expect("an imported value can be stored");
    let width = (input[1] >> 5) + 1;
    if let Some(bytes) = exported(sketch, width) {
        let again = read(&bytes, Heap).expect("an exported value can be imported");
        // A list whose hashes change no register comes back empty.
        assert!(again.precision() == input[1] & 31 && exported(again, width).is_some_and(|it| it.len() == 3 || it == bytes));
    }
});
