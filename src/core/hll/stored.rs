//! A stored hll, checked but not decoded.

use super::dense::Dense;
use super::{PRECISIONS, Summary, UNSET, list, max_rank, most_tokens, token};
use crate::cpu::vectorized;
use crate::envelope::{Stored, seal};
use crate::hash::{Hashed, Identity};
use crate::header::{Header, Layout};
use crate::{Append, Error, Memory, Result, Vec};

/// The precision of a stored hll whose header makes sense.
#[inline(always)]
pub fn precision(header: &Header) -> Result<u8> {
    let is_empty = header.identity == Identity::NONE;
    match header.layout {
        Layout::HllList { precision: UNSET, tokens: 0 } if is_empty => Ok(UNSET),
        Layout::HllList { precision, tokens }
            if PRECISIONS.contains(&precision)
                && tokens as usize <= most_tokens(precision)
                && is_empty == (tokens == 0) =>
        {
            Ok(precision)
        }
        Layout::HllDense { precision, ceiling, .. }
            if PRECISIONS.contains(&precision)
                && !is_empty
                && ceiling.is_none_or(|ceiling| (1..max_rank(precision)).contains(&ceiling)) =>
        {
            Ok(precision)
        }
        Layout::HllList { .. } | Layout::HllDense { .. } => {
            Err(Error::malformed("the hll parameters are out of range"))
        }
        other => Err(other.is_not("hll")),
    }
}

/// Fails if the payload does not decode.
#[inline]
pub fn check<M: Memory>(stored: &Stored, memory: M) -> Result<()> {
    let (precision, payload) = (precision(&stored.head.header)?, stored.payload(memory));
    vectorized(
        #[inline(always)]
        || match stored.head.header.layout {
            Layout::HllDense { base, .. } => Dense::open(&payload, precision, base)?.escaped_ranks(memory).map(drop),
            Layout::HllList { tokens, .. } => list::check(&payload, tokens as usize),
            other => Err(other.is_not("hll")),
        },
    )
}

impl Summary {
    /// With no register decoded.
    pub fn of<M: Memory>(stored: &Stored, memory: M) -> Result<Self> {
        let precision = precision(&stored.head.header)?;
        match stored.head.header.layout {
            Layout::HllDense { base, ceiling, .. } => Ok(Self::Dense {
                precision,
                top_rank: ceiling.unwrap_or(max_rank(precision)),
                histogram: Dense::open(&stored.payload(memory), precision, base)?.histogram(memory)?,
            }),
            Layout::HllList { tokens, .. } => Ok(Self::List { tokens: tokens as usize }),
            other => Err(other.is_not("hll")),
        }
    }
}

/// What came of adding a value to a stored list.
#[derive(Debug, PartialEq, Eq)]
pub enum Added {
    AlreadyThere,
    Written,
    /// The sketch is not a list with room for this kind of value, so it must be decoded.
    Declined,
}

/// Adds one value with no set built and nothing sorted, and appends the new sketch to `out`.
pub fn add_to_list<M: Memory>(stored: &Stored, value: Hashed, out: &mut Vec<u8, M>) -> Result<Added> {
    let (header, memory) = (&stored.head.header, *out.allocator());
    let (precision, Layout::HllList { tokens, .. }) = (precision(header)?, header.layout) else {
        return Ok(Added::Declined);
    };
    if header.identity != value.identity || tokens as usize == most_tokens(precision) {
        return Ok(Added::Declined);
    }
    let (new, mut longer) = (token::of_hash(value.hash), Vec::new_in(memory));
    let insert = |sorted: &[token::Token]| {
        if let Err(place) = sorted.binary_search(&new) {
            longer.reserve_exact(sorted.len() + 1);
            [&sorted[..place], &[new], &sorted[place..]].into_iter().for_each(|part| longer.append_slice(part));
        }
    };
    vectorized(
        #[inline(always)]
        || list::decode(&stored.payload(memory), tokens as usize, insert),
    )?;
    if longer.is_empty() {
        return Ok(Added::AlreadyThere);
    }
    let payload = vectorized(
        #[inline(always)]
        || list::encode(&longer, memory),
    );
    seal(Layout::HllList { precision, tokens: tokens + 1 }, header.identity, &payload, out).map(|()| Added::Written)
}
