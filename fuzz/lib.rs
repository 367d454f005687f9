//! What the targets share: the forms in which an input is tried, and what must hold for every sketch type.

#[path = "../tests/support.rs"]
#[allow(unused)]
pub mod support;

use sketch_core::envelope::{Head, Stored, seal};
use sketch_core::verify::{self, Likeness};
use sketch_core::{Heap, Vec};
use support::{Subject, reseal};

/// Writes real sketches into the directory that `make fuzz` names, for the fuzzer to start from.
pub fn seed(values: impl Iterator<Item = std::vec::Vec<u8>>) {
    let Some(corpus) = std::env::var_os("SEED_CORPUS") else { return };
    for (number, bytes) in values.enumerate() {
        std::fs::write(std::path::Path::new(&corpus).join(format!("seed-{number}")), bytes).unwrap();
    }
}

pub fn samples<S: Subject>() -> impl Iterator<Item = std::vec::Vec<u8>> {
    S::each_size().map(|(case, size)| S::of(case, 0..size).bytes())
}

/// Reads the input as it is, with its CRCs made valid, and with its length made valid too.
/// `read` takes each value whose envelope holds, and whether scrub would pass it.
pub fn try_each_form<S: Subject>(input: &[u8], read: fn(&Stored, bool)) {
    let mut resealed = input.to_vec();
    reseal(&mut resealed);
    try_form::<S>(input, read);
    if resealed != input {
        try_form::<S>(&resealed, read);
    }
    if Head::read(&resealed, resealed.len()).is_err() {
        with_own_length(input).inspect(|bytes| try_form::<S>(bytes, read));
    }
    verify::likeness(input, &resealed);
}

/// The input's header, around whatever follows it.
fn with_own_length(input: &[u8]) -> Option<Vec<u8>> {
    let (header, len) = sketch_core::header::Header::read(input.get(3..)?).ok()?;
    let mut sealed = Vec::new();
    seal(header.layout, header.identity, input.get(3 + len..input.len().checked_sub(4)?)?, &mut sealed).ok()?;
    Some(sealed)
}

fn try_form<S: Subject>(bytes: &[u8], read: fn(&Stored, bool)) {
    let is_readable = verify::readable(bytes, S::KIND, Heap).is_ok();
    let is_valid = S::validate(bytes, Heap).is_ok();
    assert_eq!(is_valid, verify::acceptable(bytes, Heap).is_ok() && is_readable);
    let _ = S::decode_partial(bytes, Heap);
    match S::decode(bytes, Heap) {
        Err(_) => assert!(!is_readable, "scrub passed a value that does not decode"),
        Ok(mut sketch) => {
            let stored = Stored::open::<Heap>(bytes).unwrap();
            let mut merged = Vec::new();
            if sketch.merge_stored(&stored).and_then(|()| sketch.encode(&mut merged)).is_ok() && is_valid {
                S::validate(&merged, Heap).expect("a merge of valid values is valid");
                assert_eq!(verify::likeness(bytes, bytes), Likeness::Same);
            }
        }
    }
    if let Ok(stored) = Stored::open::<Heap>(bytes) {
        let identity = stored.head.header.identity;
        let _ = format!("{} {}", identity.algorithm, identity.class);
        read(&stored, is_readable);
    }
}
