//! The meta page of a bloom_filter index. Its decoder is given the bytes once their CRC holds.
#![no_main]

#[path = "../../src/filter/meta.rs"]
#[allow(unused)]
mod meta;

/// What `meta` takes from the index's layout, for 8 kB pages. The real module needs PostgreSQL's headers.
mod layout {
    pub const META_BYTES: usize = 428;
    pub const SLOTS: usize = 120;

    #[allow(unused)]
    pub struct Seal {
        pub block: u32,
        pub salt: u32,
    }

    pub fn array<const N: usize>(bytes: &[u8]) -> [u8; N] {
        bytes.try_into().unwrap()
    }
}

use layout::{META_BYTES, SLOTS};
use meta::Meta;

fn samples() -> impl Iterator<Item = Vec<u8>> {
    let mut meta = Meta::new(7, 0.01);
    meta.push(meta.stage_holding(1000).unwrap());
    (0..6).map(move |_| {
        let bytes = meta.encode();
        meta.push(meta.growth().unwrap());
        bytes
    })
}

libfuzzer_sys::fuzz_target!(init: sketch_fuzz::seed(samples()), |input: &[u8]| {
    let mut page = input.to_vec();
    page.resize(META_BYTES, 0);
    let Ok(mut meta) = Meta::decode(&page) else { return };
    for stage in meta.stages() {
        let spot = stage.locate(meta.trusted_from);
        assert!(spot.page < stage.pages && spot.slot < SLOTS && stage.end_block() <= meta.prepared);
        let mut block = [0; 64];
        sketch_core::bloom::block::insert(&mut block, spot.hash, stage.probes);
        assert!(sketch_core::bloom::block::contains(&block, spot.hash, stage.probes));
    }
    if let Some(stage) = meta.growth() {
        meta.push(stage);
    }
    assert!(Meta::decode(&meta.encode()).is_ok_and(|again| again.encode() == meta.encode()));
});
