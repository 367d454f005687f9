//! One cache line of a filter. All of a key's bits lie in one block, so a probe touches one line and one page.

pub const BLOCK_BYTES: usize = 64;
pub const BLOCK_BITS: usize = BLOCK_BYTES * 8;

pub type Block = [u8; BLOCK_BYTES];

/// Which of `blocks` blocks holds `hash`. It never falls as the hash rises.
#[inline(always)]
pub fn index_of(hash: u64, blocks: u64) -> u64 {
    ((u128::from(hash) * u128::from(blocks)) >> 64) as u64
}

/// Calls `visit` with the word and the bit of each of a key's bits.
/// They come from all 64 bits of the hash, mixed anew for every seven, so that they are independent of the block.
#[inline(always)]
fn for_each_bit(hash: u64, probes: u8, mut visit: impl FnMut(usize, u32)) {
    const STEP: u64 = 0x9E37_79B9_7F4A_7C15;
    const MULTIPLIER: u64 = 0xD6E8_FEB8_6659_FD93;
    let (mut seed, mut remaining) = (hash, probes);
    while remaining > 0 {
        seed = seed.wrapping_add(STEP);
        let product = u128::from(seed ^ seed >> 32) * u128::from(MULTIPLIER);
        let mut bits = product as u64 ^ (product >> 64) as u64;
        // A fixed count, so that the loop is unrolled wherever it is inlined.
        for done in 0..7 {
            if done == remaining {
                return;
            }
            visit(bits as usize % BLOCK_BITS / 64, bits as u32 % 64);
            bits >>= 9;
        }
        remaining -= 7;
    }
}

/// Returns whether a bit changed.
#[inline(always)]
pub fn insert(block: &mut Block, hash: u64, probes: u8) -> bool {
    let (words, mut all_set) = (block.as_chunks_mut().0, 1);
    for_each_bit(hash, probes, |word, bit| {
        let before = u64::from_le_bytes(words[word]);
        all_set &= before >> bit;
        words[word] = (before | 1 << bit).to_le_bytes();
    });
    all_set == 0
}

#[inline(always)]
pub fn contains(block: &Block, hash: u64, probes: u8) -> bool {
    let (words, mut all_set) = (block.as_chunks().0, 1);
    for_each_bit(hash, probes, |word, bit| all_set &= u64::from_le_bytes(words[word]) >> bit);
    all_set == 1
}

#[inline(always)]
pub fn set_bits(block: &Block) -> u32 {
    block.as_chunks().0.iter().map(|&word| u64::from_le_bytes(word).count_ones()).sum()
}

/// The chance that a new key which falls in this block finds all its bits set.
#[inline(always)]
pub fn fp_rate(block: &Block, probes: u8) -> f64 {
    power(f64::from(set_bits(block)) / BLOCK_BITS as f64, probes)
}

/// Unlike `powi`, it gives the same result on every machine.
#[inline(always)]
pub(super) fn power(base: f64, exponent: u8) -> f64 {
    (0..exponent).fold(1.0, |product, _| product * base)
}
