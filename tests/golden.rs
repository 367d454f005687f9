//! Bytes that must never change: stored sketches depend on them.

use crate::support::{Bloom, Hll, Subject, Topk, number};
use sketch_core::class::{Class, Symbol};
use sketch_core::hash::{Key, xxh3};
use sketch_core::{Heap, Sketch};

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

#[test]
fn small_values() {
    let values = [
        Hll::unset(Heap).bytes(),
        Hll::of(14, 1..=3).bytes(),
        Hll::of(4, 1..=1000).bytes(),
        Bloom::unset(Heap).bytes(),
        Bloom::of(100, 1..=2).bytes(),
        Topk::of(2, [1, 1, 1, 2, 2, 3]).bytes(),
    ];
    assert_eq!(
        values.map(|bytes| hex(&bytes)),
        [
            "e5010d00000000000054b1d53b",
            "e5010d000e0301010c2e79db43e2ee7d2ef40d0901e015ecd1",
            "e5010d0104040001010742579e6b39820584c1e918",
            "e5010a020000000000000000000000000000000000000000d4c4f536",
            "e5010a02647b14ae47e17a843f030601011000000000000043e2ee915cc686202e79db643559bc2f889ba5a8",
            "e5010d040206010101182e79db643559bc2f0300013143e2ee915cc6862002000132b02aff7e"
        ]
    );
}

#[test]
fn large_values_by_length_and_digest() {
    let values = [
        Hll::of(14, 0..2048).bytes(),
        Hll::of(14, 0..1_000_000).bytes(),
        Hll::of(18, 0..1_000_000).bytes(),
        Bloom::of(1_000_000, 0..4096).bytes(),
        Bloom::of(1_000_000, 0..1_000_000).bytes(),
    ];
    assert_eq!(
        values.map(|bytes| (bytes.len(), xxh3(&bytes))),
        [
            (4884, 5943095656049557174),
            (6570, 6384670875451202236),
            (105143, 409625728475154090),
            (32932, 2097782624076878829),
            (1281984, 11805672316114037396)
        ]
    );
}

#[test]
fn hashes() {
    let keyed = Key::new(b"0123456789abcdef").unwrap().hash(b"john", Class::of(Symbol::Text));
    assert_eq!((xxh3(b""), number(1).hash), (0x2d06800538d394c2, 0x2fbc593564db792e));
    assert_eq!(hex(&keyed.to_bytes()), "733fc602d267c5654f4c3b7f49e646f50300000000000000");
}
