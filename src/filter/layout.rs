//! Where things lie on a page, and the CRC that guards each. docs/usernames.md specifies it.

use std::ops::Range;

use pgrx::pg_sys;
use sketch_core::bloom::block::BLOCK_BYTES;

pub const PAGE_BYTES: usize = pg_sys::BLCKSZ as usize;
pub const META_BYTES: usize = 428;
/// Bloom blocks on a page. They are called slots here, since PostgreSQL calls pages blocks.
pub const SLOTS: usize = (PAGE_BYTES - SLOT_CRCS_AT) / (BLOCK_BYTES + CRC_BYTES);

const HEADER_BYTES: usize = 24;
const CRC_BYTES: usize = 4;
const COUNT_BYTES: usize = 4;
const SLOT_CRCS_AT: usize = HEADER_BYTES + CRC_BYTES + COUNT_BYTES;
/// Slots end with the page, so that each is one cache line.
const SLOTS_AT: usize = PAGE_BYTES - SLOTS * BLOCK_BYTES;

pub type Page = [u8; PAGE_BYTES];

/// A run of bytes with a CRC of its own.
#[derive(Clone, Copy, PartialEq)]
pub enum Place {
    Meta,
    /// The number of keys on a filter page.
    Count,
    Slot(usize),
}

impl Place {
    pub fn on_filter_page() -> impl Iterator<Item = Place> {
        std::iter::once(Place::Count).chain((0..SLOTS).map(Place::Slot))
    }

    pub fn bytes(self) -> Range<usize> {
        let (start, length) = match self {
            Place::Meta => (HEADER_BYTES + CRC_BYTES, META_BYTES),
            Place::Count => (HEADER_BYTES + CRC_BYTES, COUNT_BYTES),
            Place::Slot(slot) => (SLOTS_AT + slot * BLOCK_BYTES, BLOCK_BYTES),
        };
        start..start + length
    }

    pub fn crc(self) -> Range<usize> {
        let start = match self {
            Place::Meta | Place::Count => HEADER_BYTES,
            Place::Slot(slot) => SLOT_CRCS_AT + slot * CRC_BYTES,
        };
        start..start + CRC_BYTES
    }

    fn number(self) -> u32 {
        match self {
            Place::Meta | Place::Count => 0,
            Place::Slot(slot) => slot as u32 + 1,
        }
    }
}

impl std::fmt::Display for Place {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Place::Meta => write!(out, "the list of stages"),
            Place::Count => write!(out, "the key count"),
            Place::Slot(slot) => write!(out, "slot {slot}"),
        }
    }
}

pub struct Mismatch {
    pub place: Place,
    pub stored: u32,
    pub computed: u32,
}

/// What ties a page's CRCs to its position and to one build of one index.
#[derive(Clone, Copy)]
pub struct Seal {
    pub block: u32,
    pub salt: u32,
}

impl Seal {
    /// The meta page holds the salt, so it has none itself.
    pub const META: Seal = Seal { block: 0, salt: 0 };

    pub fn crc(self, place: Place, bytes: &[u8]) -> u32 {
        let position = self.block.wrapping_mul(SLOTS as u32 + 1).wrapping_add(place.number());
        let mut hasher = crc32fast::Hasher::new_with_initial(position);
        hasher.update(bytes);
        hasher.finalize() ^ self.salt
    }

    pub fn read(self, page: &Page, place: Place) -> Result<&[u8], Mismatch> {
        let bytes = &page[place.bytes()];
        let (stored, computed) = (stored_crc(page, place), self.crc(place, bytes));
        if stored == computed { Ok(bytes) } else { Err(Mismatch { place, stored, computed }) }
    }

    pub fn stamp(self, page: &mut Page, place: Place) {
        let crc = self.crc(place, &page[place.bytes()]);
        page[place.crc()].copy_from_slice(&crc.to_le_bytes());
    }
}

pub fn stored_crc(page: &Page, place: Place) -> u32 {
    u32::from_le_bytes(array(&page[place.crc()]))
}

/// Copies bytes whose length the layout fixes.
pub fn array<const N: usize>(bytes: &[u8]) -> [u8; N] {
    bytes.try_into().expect("the layout fixes this length")
}
