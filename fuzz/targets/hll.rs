#![no_main]

use sketch_core::envelope::Stored;
use sketch_core::hash::Hashed;
use sketch_core::hll::{Overlap, PRECISIONS, Summary, stored};
use sketch_core::{Fault, Heap, Sketch, Vec, cpu};
use sketch_fuzz::support::{Hll, Subject, number};
use sketch_fuzz::{samples, seed, try_each_form};

libfuzzer_sys::fuzz_target!(init: seed(samples::<Hll>()), |input: &[u8]| try_each_form::<Hll>(input, read));

fn read(value: &Stored, is_readable: bool) {
    match Summary::of(value, Heap) {
        Ok(summary) => {
            let bounds = summary.bounds(0.95).unwrap();
            assert!(bounds.lower <= bounds.estimate && bounds.estimate <= bounds.upper, "{bounds:?}");
        }
        Err(_) => assert!(!is_readable),
    }
    let (identity, precision) = (value.head.header.identity, stored::precision(&value.head.header).unwrap_or(0));
    if !PRECISIONS.contains(&precision) {
        return;
    }
    let list = || {
        let mut list = Hll::new(precision, Heap);
        list.add(Hashed { identity, ..number(1) }).unwrap();
        list
    };
    let dense = || {
        let mut registers = Vec::new();
        registers.resize(1 << precision, 1);
        Hll::from_registers(registers, identity)
    };
    if identity == sketch_core::hash::Identity::NONE {
        return;
    }
    for state in [&list as &dyn Fn() -> Hll, &dense] {
        let mut merged = state();
        if merged.merge_stored(value).is_err() {
            assert!(!is_readable);
            continue;
        }
        let mut portable = state();
        cpu::portably(|| portable.merge_stored(value)).unwrap();
        assert_eq!(merged.summary(), portable.summary());
        merged.fold(4).unwrap();
        Hll::validate(&merged.bytes(), Heap).unwrap();
        match Hll::decode(value.bytes, Heap).map(|sketch| Overlap::of(sketch, state(), 0.95)) {
            Ok(Ok(it)) => assert!(it.common_lower <= it.common && it.common <= it.common_upper, "{it:?}"),
            Ok(Err(full)) => assert_eq!(full.fault, Fault::Limit),
            Err(_) => assert!(!is_readable),
        }
    }
    let (new, mut longer) = (Hashed { identity, ..number(1) }, Vec::new());
    let added = stored::add(value, new, &mut longer);
    if let Ok(mut sketch) = Hll::validate(value.bytes, Heap) {
        sketch.add(new).unwrap();
        assert_eq!(sketch.bytes(), if added.unwrap() { &longer[..] } else { value.bytes });
    }
}
