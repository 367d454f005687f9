//! The meta page: a filter's stages, how they are sized, and where a key falls in each.

use sketch_core::bloom::{Shape, block};

use super::layout::{META_BYTES, SLOTS, Seal, array};

pub const FORMAT_VERSION: u32 = 1;
const MAGIC: [u8; 8] = *b"PGSKBLOM";
const MAX_STAGES: usize = 32;
const STAGES_AT: usize = 44;
const STAGE_BYTES: usize = 12;
const _: () = assert!(STAGES_AT + MAX_STAGES * STAGE_BYTES == META_BYTES);

/// The lowest rate that one stage can be sized for.
const MIN_STAGE_RATE: f64 = 1e-9;
/// A small filter grows sixteenfold, to keep its stages few, but by no more keys than this;
/// a large one doubles.
const MAX_LEAP_KEYS: u64 = 4_000_000;

/// A fixed-size Bloom filter on consecutive pages.
#[derive(Clone, Copy, Default)]
pub struct Stage {
    pub first_block: u32,
    pub pages: u32,
    /// The most keys with which a page keeps the stage's false positive rate.
    pub page_limit: u32,
    pub probes: u8,
    seed: u64,
}

/// Where a key's bits lie in a stage.
#[derive(Clone, Copy)]
pub struct Spot {
    /// Counted from the stage's first page.
    pub page: u32,
    pub slot: usize,
    pub hash: u64,
}

impl Stage {
    pub fn end_block(&self) -> u32 {
        self.first_block + self.pages
    }

    pub fn capacity(&self) -> u64 {
        u64::from(self.pages) * mean_load(self.page_limit)
    }

    pub fn locate(&self, key: u64) -> Spot {
        self.spot_of(scramble(key, self.seed))
    }

    /// The spot of a key that is already scrambled with this stage's seed.
    pub fn spot_of(&self, hash: u64) -> Spot {
        let index = block::index_of(hash, u64::from(self.pages) * SLOTS as u64);
        Spot { page: (index / SLOTS as u64) as u32, slot: (index % SLOTS as u64) as usize, hash }
    }
}

/// The mean keys a page at which, by five standard deviations, none has passed its limit.
fn mean_load(page_limit: u32) -> u64 {
    let limit = f64::from(page_limit);
    (limit - 5.0 * limit.sqrt()).max(1.0) as u64
}

/// A one-to-one mix of `key` that differs with `seed`: the finalizer of SplitMix64.
pub fn scramble(key: u64, seed: u64) -> u64 {
    let mut mixed = key.wrapping_add(seed);
    mixed = (mixed ^ (mixed >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    mixed ^ (mixed >> 31)
}

/// Why a meta page with a good CRC cannot be used.
pub enum Unreadable {
    Version(u32),
    Nonsense,
}

#[derive(Clone, Copy)]
pub struct Meta {
    /// Random for each build, so that no one can choose names that crowd one page and force growth.
    seed: u64,
    pub fp_rate: f64,
    /// The filter holds every row of a snapshot whose xmin has reached this full transaction id.
    pub trusted_from: u64,
    /// Pages before this block are written. Any past the last stage are the start of the next.
    pub prepared: u32,
    stage_count: usize,
    stages: [Stage; MAX_STAGES],
}

impl Meta {
    /// A filter that has no stage yet.
    pub fn new(seed: u64, fp_rate: f64) -> Meta {
        let stages = [Stage::default(); MAX_STAGES];
        Meta { seed, fp_rate, trusted_from: 0, prepared: 1, stage_count: 0, stages }
    }

    pub fn stages(&self) -> &[Stage] {
        &self.stages[..self.stage_count]
    }

    pub fn capacity(&self) -> u64 {
        self.stages().iter().map(Stage::capacity).sum()
    }

    pub fn salt(&self) -> u32 {
        self.seed as u32
    }

    pub fn seal(&self, block: u32) -> Seal {
        Seal { block, salt: self.salt() }
    }

    pub fn next_seed(&self) -> u64 {
        self.seed.wrapping_add((self.stage_count as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15))
    }

    fn next_block(&self) -> u32 {
        self.stages().last().map_or(1, Stage::end_block)
    }

    /// A further stage for `capacity` keys, unless it would pass the limits of an index.
    /// Each stage has half the rate of the one before, so their sum stays under `fp_rate`.
    pub fn stage_holding(&self, capacity: u64) -> Option<Stage> {
        const SAMPLE_KEYS: u64 = 100_000_000;
        let rate = self.fp_rate * 0.5_f64.powi(self.stage_count as i32 + 1);
        let shape = Shape::holding(SAMPLE_KEYS, rate.max(MIN_STAGE_RATE));
        let page_limit = (SAMPLE_KEYS * SLOTS as u64 / shape.blocks) as u32;
        let pages = u32::try_from(capacity.div_ceil(mean_load(page_limit)).max(1)).ok()?;
        self.stage_of(pages, page_limit, shape.probes)
    }

    /// The stage that the filter grows by when its last is full.
    pub fn growth(&self) -> Option<Stage> {
        let capacity = self.capacity();
        self.stage_holding(capacity.max((capacity * 15).min(MAX_LEAP_KEYS)))
    }

    fn stage_of(&self, pages: u32, page_limit: u32, probes: u8) -> Option<Stage> {
        let first_block = self.next_block();
        let fits = self.stage_count < MAX_STAGES && (1..u32::MAX - first_block).contains(&pages);
        fits.then(|| Stage { first_block, pages, page_limit, probes, seed: self.next_seed() })
    }

    pub fn push(&mut self, stage: Stage) {
        self.stages[self.stage_count] = stage;
        self.stage_count += 1;
        self.prepared = self.prepared.max(stage.end_block());
    }

    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(META_BYTES);
        bytes.extend(MAGIC);
        bytes.extend(FORMAT_VERSION.to_le_bytes());
        bytes.extend((self.stage_count as u32).to_le_bytes());
        bytes.extend(self.seed.to_le_bytes());
        bytes.extend(self.fp_rate.to_le_bytes());
        bytes.extend(self.trusted_from.to_le_bytes());
        bytes.extend(self.prepared.to_le_bytes());
        for stage in &self.stages {
            let fields = [stage.pages, stage.page_limit, stage.probes.into()];
            bytes.extend(fields.into_iter().flat_map(u32::to_le_bytes));
        }
        bytes
    }

    pub fn decode(bytes: &[u8]) -> Result<Meta, Unreadable> {
        let u32_at = |at: usize| u32::from_le_bytes(array(&bytes[at..at + 4]));
        let u64_at = |at: usize| u64::from_le_bytes(array(&bytes[at..at + 8]));
        let (version, stage_count) = (u32_at(8), u32_at(12) as usize);
        if bytes[..8] != MAGIC || version == 0 {
            return Err(Unreadable::Nonsense);
        }
        if version > FORMAT_VERSION {
            return Err(Unreadable::Version(version));
        }
        let mut meta = Meta::new(u64_at(16), f64::from_bits(u64_at(24)));
        meta.trusted_from = u64_at(32);
        meta.prepared = u32_at(40);
        if !(1..=MAX_STAGES).contains(&stage_count) || !(MIN_STAGE_RATE..1.0).contains(&meta.fp_rate) {
            return Err(Unreadable::Nonsense);
        }
        for at in (STAGES_AT..).step_by(STAGE_BYTES).take(stage_count) {
            let probes = u8::try_from(u32_at(at + 8)).ok().filter(|&probes| probes > 0);
            // No page holds more keys than it has bits.
            let page_limit = Some(u32_at(at + 4)).filter(|&limit| limit as usize <= SLOTS * block::BLOCK_BITS);
            let stage = page_limit.zip(probes).and_then(|(limit, probes)| meta.stage_of(u32_at(at), limit, probes));
            meta.push(stage.ok_or(Unreadable::Nonsense)?);
        }
        Ok(meta)
    }
}
