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

/// Raises the register that `token` falls in. `top_rank` stands for a hash whose bits above the index are all zero.
#[inline(always)]
pub fn apply(token: Token, registers: &mut [u8], top_rank: u8) {
    let precision = registers.len().trailing_zeros();
    let above_index = key(token) >> precision;
    let rank = match (above_index, rank(token)) {
        (0, MAX_RANK) => top_rank,
        (0, rank) => (KEY_BITS - precision + rank) as u8,
        _ => above_index.trailing_zeros() as u8 + 1,
    };
    let register = &mut registers[key(token) as usize & (registers.len() - 1)];
    *register = rank.max(*register);
}

/// How many of `values` distinct values are expected to share a token with another.
pub fn expected_collisions(values: f64) -> f64 {
    values * (values - 1.0).max(0.0) / 2.0 / 3.0 / f64::from(1 << KEY_BITS)
}
