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

#[inline(always)]
pub fn encode<M: Memory>(sorted: &[Token], memory: M) -> Vec<u8, M> {
    let Sections { low_width, low_bytes, high_bytes } = Sections::of(sorted.len());
    let rank_bits: u32 = sorted.iter().map(|&token| token::rank(token)).sum();
    let mut payload = filled(0, low_bytes + high_bytes + rank_bits.div_ceil(8) as usize, memory);
    let (lows, rest) = payload.split_at_mut(low_bytes);
    let (highs, ranks) = rest.split_at_mut(high_bytes);
    let (mut lows, mut rank_end) = (Writer::new(lows), 0);
    for (index, &token) in sorted.iter().enumerate() {
        lows.push(token::key(token) & ((1 << low_width) - 1), low_width as usize);
        bits::set(highs, index + (token::key(token) >> low_width) as usize);
        rank_end += token::rank(token) as usize;
        bits::set(ranks, rank_end - 1);
    }
    lows.finish();
    payload
}

/// Lends the `count` tokens, in order, to `read`.
#[inline(always)]
pub fn decode(payload: &[u8], count: usize, read: impl FnOnce(&[Token])) -> Result<()> {
    let Sections { low_width, low_bytes, high_bytes } = Sections::of(count);
    let mut ones = Ones::with_room(2 * count);
    for offset in (low_bytes..payload.len()).step_by(8) {
        ones.push::<8>((offset - low_bytes) * 8, bits::word_at(payload, offset));
    }
    let (tokens, rank_ends) = ones.exactly(2 * count).ok_or_else(damaged)?.split_at_mut(count);

    let (mut previous_end, mut any_high, mut highest_rank) = ((high_bytes as u32 * 8).wrapping_sub(1), 0, 0);
    for (index, (token, &rank_end)) in tokens.iter_mut().zip(&*rank_ends).enumerate() {
        let high = *token - index as u32;
        let rank = rank_end.wrapping_sub(std::mem::replace(&mut previous_end, rank_end));
        any_high |= high;
        highest_rank = highest_rank.max(rank.wrapping_sub(1));
        *token = token::new(high << low_width, rank);
    }
    if any_high >> (KEY_BITS - low_width) != 0 || highest_rank >= MAX_RANK {
        return Err(damaged());
    }
    for (index, token) in tokens.iter_mut().enumerate() {
        *token |= token::new(bits::read(payload, index * low_width as usize, low_width), 0);
    }
    read(tokens);
    Ok(())
}

/// Fails if `decode` would. Counting bits nearly always shows that it would not.
#[inline(always)]
pub fn check(payload: &[u8], count: usize) -> Result<()> {
    let Sections { low_bytes, high_bytes, .. } = Sections::of(count);
    let ones = |bytes: &[u8]| {
        (0..bytes.len()).step_by(8).map(|offset| bits::word_at(bytes, offset).count_ones() as usize).sum::<usize>()
    };
    let high_bits = count + count.next_power_of_two() - 1;
    let is_plain = payload.get(low_bytes..).and_then(|rest| rest.split_at_checked(high_bytes)).is_some_and(
        #[inline(always)]
        |(highs, ranks)| {
            // A rank that is too high spans two whole bytes of zeros.
            (ones(highs), ones(ranks)) == (count, count)
                && highs.get(high_bits / 8).is_none_or(|last| last >> (high_bits % 8) == 0)
                && !ranks.as_chunks().0.contains(&[0, 0])
        },
    );
    if is_plain { Ok(()) } else { decode(payload, count, |_| {}) }
}

/// Applies the `count` tokens to `registers`.
#[inline(always)]
pub fn apply(payload: &[u8], count: usize, registers: &mut [u8], top_rank: u8) -> Result<()> {
    if try_apply_from_low_bits(payload, count, registers).is_some() {
        return Ok(());
    }
    decode(
        payload,
        count,
        #[inline(always)]
        |tokens| token::apply(tokens, registers, top_rank),
    )
}

/// In a short list a token's low bits nearly always settle its rank, so the other sections can mostly stay unread.
/// It may give up part way; applying a token twice does no harm.
#[inline(always)]
fn try_apply_from_low_bits(payload: &[u8], count: usize, registers: &mut [u8]) -> Option<()> {
    let Sections { low_width, low_bytes, .. } = Sections::of(count);
    let (precision, index_mask) = (registers.len().trailing_zeros() % 32, registers.len().checked_sub(1)?);
    if low_width < precision + 5 || count > 256 {
        return None;
    }
    let highs = payload.get(low_bytes..)?;
    for index in 0..count {
        let mut key = bits::read(payload, index * low_width as usize, low_width);
        if key >> precision == 0 {
            let high = bits::select(highs, index as u32)? - index as u32;
            key |= Some(high).filter(|high| (1..1 << (KEY_BITS - low_width)).contains(high))? << low_width;
        }
        let register = &mut registers[key as usize & index_mask];
        *register = ((key >> precision).trailing_zeros() as u8 + 1).max(*register);
    }
    Some(())
}

#[cold]
fn damaged() -> Error {
    Error::malformed("the token list does not decode")
}
