//! Bit strings. Bit `i` is bit `i % 8` of byte `i / 8`.

/// The eight bytes at `offset`, with zeros past the end.
#[inline(always)]
pub fn word_at(bytes: &[u8], offset: usize) -> u64 {
    let rest = bytes.get(offset..).unwrap_or_default();
    match rest.first_chunk() {
        Some(word) => u64::from_le_bytes(*word),
        None => rest.iter().rfold(0, |word, &byte| word << 8 | u64::from(byte)),
    }
}

/// The `width` bits at `position`, for a width up to 32.
#[inline(always)]
pub fn read(bytes: &[u8], position: usize, width: u32) -> u32 {
    (word_at(bytes, position / 8) >> (position % 8) & ((1 << width) - 1)) as u32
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

    /// `width` may be any length; the bits above `value` are zeros.
    #[inline(always)]
    pub fn push(&mut self, value: u32, width: usize) {
        self.word |= u64::from(value) << self.used;
        self.used += width;
        while self.used >= 32 {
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

/// The positions of the set bits, in order.
pub struct Ones<'a> {
    bytes: &'a [u8],
    offset: usize,
    word: u64,
}

impl<'a> Ones<'a> {
    #[inline(always)]
    pub fn of(bytes: &'a [u8]) -> Self {
        Self { bytes, offset: 0, word: word_at(bytes, 0) }
    }
}

impl Iterator for Ones<'_> {
    type Item = usize;

    #[inline(always)]
    fn next(&mut self) -> Option<usize> {
        while self.word == 0 {
            self.offset += 8;
            if self.offset >= self.bytes.len() {
                return None;
            }
            self.word = word_at(self.bytes, self.offset);
        }
        let position = self.offset * 8 + self.word.trailing_zeros() as usize;
        self.word &= self.word - 1;
        Some(position)
    }
}
