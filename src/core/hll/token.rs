//! A token is what an hll keeps of a hash: its low 26 bits (the key), and the rank of the other 38.
//! It updates a register of any precision just as the hash would.

pub const KEY_BITS: u32 = 26;
pub const MAX_RANK: u32 = 64 - KEY_BITS + 1;
const RANK_BITS: u32 = 32 - KEY_BITS;

/// Tokens sort by key, then rank. None is zero.
pub type Token = u32;

#[inline(always)]
pub fn of_hash(hash: u64) -> Token {
    let rest = hash >> KEY_BITS | 1 << (MAX_RANK - 1);
    new(hash as u32, rest.trailing_zeros() + 1)
}

#[inline(always)]
pub fn new(key: u32, rank: u32) -> Token {
    key << RANK_BITS | rank
}

#[inline(always)]
pub fn key(token: Token) -> u32 {
    token >> RANK_BITS
}

#[inline(always)]
pub fn rank(token: Token) -> u32 {
    token & ((1 << RANK_BITS) - 1)
}

/// Raises the register that each token falls in. `top_rank` stands for a hash with no bit set above the index.
#[inline(always)]
pub fn apply(tokens: &[Token], registers: &mut [u8], top_rank: u8) {
    let Some(index_mask) = registers.len().checked_sub(1) else { return };
    let precision = registers.len().trailing_zeros() % 32;
    for &token in tokens {
        let rank = match (key(token) >> precision, rank(token)) {
            (0, rank) => rank_past_key(rank, precision, top_rank),
            (above_index, _) => above_index.trailing_zeros() as u8 + 1,
        };
        let register = &mut registers[key(token) as usize & index_mask];
        *register = rank.max(*register);
    }
}

#[cold]
fn rank_past_key(rank: u32, precision: u32, top_rank: u8) -> u8 {
    if rank == MAX_RANK { top_rank } else { (KEY_BITS - precision + rank) as u8 }
}

/// How many of `values` distinct values are expected to share a token with another.
pub fn expected_collisions(values: f64) -> f64 {
    values * (values - 1.0).max(0.0) / 2.0 / 3.0 / f64::from(1 << KEY_BITS)
}
