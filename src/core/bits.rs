//! Bit strings. Bit `i` is bit `i % 8` of byte `i / 8`.

use std::cell::Cell;

/// The eight bytes at `offset`, with zeros past the end.
#[inline(always)]
pub fn word_at(bytes: &[u8], offset: usize) -> u64 {
    if let Some(word) = bytes.get(offset..offset + 8) {
        return u64::from_le_bytes(word.try_into().unwrap());
    }
    match bytes.last_chunk() {
        Some(last) => u64::from_le_bytes(*last).unbounded_shr(8 * (offset + 8 - bytes.len()) as u32),
        None => bytes.iter().skip(offset).rfold(0, |word, &byte| word << 8 | u64::from(byte)),
    }
}

/// The `width` bits at `position`, for a width up to 32.
#[inline(always)]
pub fn read(bytes: &[u8], position: usize, width: u32) -> u32 {
    (word_at(bytes, position / 8) >> (position % 8) & ((1 << width) - 1)) as u32
}

/// The position of the set bit that has `earlier` set bits before it.
#[inline(always)]
pub fn select(bytes: &[u8], mut earlier: u32) -> Option<u32> {
    for offset in (0..bytes.len()).step_by(8) {
        let word = word_at(bytes, offset);
        if earlier < word.count_ones() {
            // Halving has no branch to mispredict, as clearing one bit at a time would.
            let position = [32, 16, 8, 4, 2, 1].into_iter().fold(0, |position, step| {
                let before = (word & ((1 << (position + step)) - 1)).count_ones();
                position + if before <= earlier { step } else { 0 }
            });
            return Some(offset as u32 * 8 + position);
        }
        earlier -= word.count_ones();
    }
    None
}

#[inline(always)]
pub fn set(bytes: &mut [u8], position: usize) {
    bytes[position / 8] |= 1 << (position % 8);
}

/// Packs fields, in order, into a buffer that has room for them.
pub struct Writer<'a> {
    bytes: &'a mut [u8],
    written: usize,
    word: u64,
    used: usize,
}

impl<'a> Writer<'a> {
    #[inline(always)]
    pub fn new(bytes: &'a mut [u8]) -> Self {
        Self { bytes, written: 0, word: 0, used: 0 }
    }

    /// `width` is at most 32.
    #[inline(always)]
    pub fn push(&mut self, value: u32, width: usize) {
        self.word |= u64::from(value) << self.used;
        self.used += width;
        if self.used >= 32 {
            self.bytes[self.written..self.written + 4].copy_from_slice(&(self.word as u32).to_le_bytes());
            self.written += 4;
            self.word >>= 32;
            self.used -= 32;
        }
    }

    #[inline(always)]
    pub fn finish(self) {
        for (byte, value) in self.bytes[self.written..].iter_mut().zip(self.word.to_le_bytes()) {
            *byte = value;
        }
    }
}

/// Collects the positions of set bits, with few branches on how many there are.
/// The buffer is kept between uses, and its size is bounded by that of a sketch.
pub struct Ones {
    positions: Vec<u32>,
    len: usize,
}

thread_local! {
    static SPARE: Cell<Vec<u32>> = const { Cell::new(Vec::new()) };
}

impl Ones {
    /// With room for `expected` positions.
    #[inline(always)]
    pub fn with_room(expected: usize) -> Self {
        let mut positions = SPARE.take();
        if positions.len() < expected + 128 {
            positions.resize(expected + 128, 0);
        }
        Self { positions, len: 0 }
    }

    /// Adds the set bits of a word that starts at position `start`. `STEP` is about as many as a word usually has.
    /// Words that come once the room is used up are dropped.
    #[inline(always)]
    pub fn push<const STEP: usize>(&mut self, start: usize, mut word: u64) {
        if let Some(room) = self.positions.get_mut(self.len..self.len + 64 + STEP) {
            self.len += word.count_ones() as usize;
            for step in room.as_chunks_mut::<STEP>().0 {
                for position in step {
                    *position = start as u32 + word.trailing_zeros();
                    word &= word.wrapping_sub(1);
                }
                if word == 0 {
                    break;
                }
            }
        }
    }

    /// The positions, if there are just as many as there was room for.
    #[inline(always)]
    pub fn exactly(&mut self, expected: usize) -> Option<&mut [u32]> {
        (self.len == expected).then(|| &mut self.positions[..expected])
    }
}

impl Drop for Ones {
    #[inline(always)]
    fn drop(&mut self) {
        SPARE.set(std::mem::take(&mut self.positions));
    }
}
