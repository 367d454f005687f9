//! The stored form of a small hll: sorted tokens in an Elias-Fano code, with ranks in unary.
//! Three sections, so that decoding one token never waits for the one before.

use super::token::{self, KEY_BITS, MAX_RANK, Token};
use crate::bits::{self, Ones, Writer};
use crate::memory::filled;
use crate::{Error, Memory, Result, Vec};

struct Sections {
    low_width: u32,
    low_bytes: usize,
    high_bytes: usize,
}

impl Sections {
    #[inline(always)]
    fn of(count: usize) -> Self {
        let buckets = count.next_power_of_two();
        let low_width = KEY_BITS - buckets.trailing_zeros();
        Self {
            low_width,
            low_bytes: (count * low_width as usize).div_ceil(8),
            high_bytes: (count + buckets - 1).div_ceil(8),
        }
    }
}

pub fn encode<M: Memory>(sorted: &[Token], memory: M) -> Vec<u8, M> {
    let Sections { low_width, low_bytes, high_bytes } = Sections::of(sorted.len());
    let rank_bits: u32 = sorted.iter().map(|&token| token::rank(token)).sum();
    let mut payload = filled(0, low_bytes + high_bytes + rank_bits.div_ceil(8) as usize, memory);
    let (lows, rest) = payload.split_at_mut(low_bytes);
    let (highs, ranks) = rest.split_at_mut(high_bytes);
    let (mut lows, mut highs, mut ranks) = (Writer::new(lows), Writer::new(highs), Writer::new(ranks));
    let mut previous_high = 0;
    for &token in sorted {
        let high = token::key(token) >> low_width;
        lows.push(token::key(token) & ((1 << low_width) - 1), low_width as usize);
        highs.push(0, (high - previous_high) as usize);
        highs.push(1, 1);
        ranks.push(0, token::rank(token) as usize - 1);
        ranks.push(1, 1);
        previous_high = high;
    }
    lows.finish();
    highs.finish();
    ranks.finish();
    payload
}

/// Calls `visit` with each of `count` tokens, in order.
#[inline(always)]
pub fn decode(payload: &[u8], count: usize, mut visit: impl FnMut(Token)) -> Result<()> {
    let Sections { low_width, low_bytes, high_bytes } = Sections::of(count);
    let ranks = payload.get(low_bytes + high_bytes..).ok_or_else(damaged)?;
    let mut highs = Ones::of(&payload[low_bytes..]);
    let mut rank_ends = Ones::of(ranks);
    let mut rank_start = 0;
    for index in 0..count {
        let high = highs.next().ok_or_else(damaged)? - index;
        let rank_end = rank_ends.next().ok_or_else(damaged)? + 1;
        let rank = rank_end - std::mem::replace(&mut rank_start, rank_end);
        if high >> (KEY_BITS - low_width) != 0 || rank > MAX_RANK as usize {
            return Err(damaged());
        }
        let low = bits::read(payload, index * low_width as usize, low_width);
        visit(token::new((high as u32) << low_width | low, rank as u32));
    }
    Ok(())
}

#[cold]
fn damaged() -> Error {
    Error::malformed("the token list does not decode")
}
