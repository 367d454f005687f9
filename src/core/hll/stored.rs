//! A stored hll, checked but not decoded.

use super::dense::Dense;
use super::{Hll, PRECISIONS, Summary, UNSET, list, max_rank, most_tokens, token};
use crate::cpu::vectorized;
use crate::envelope::{Stored, seal};
use crate::hash::{Hashed, Identity};
use crate::header::{Header, Layout};
use crate::{Append, Error, Memory, Result, Sketch, Vec};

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

/// Appends the sketch with one more value to `out`, unless that is known to change nothing. Returns whether it did.
pub fn add<M: Memory>(stored: &Stored, value: Hashed, out: &mut Vec<u8, M>) -> Result<bool> {
    let header = &stored.head.header;
    match (precision(header)?, header.layout) {
        (precision, Layout::HllList { tokens, .. })
            if header.identity == value.identity && (tokens as usize) < most_tokens(precision) =>
        {
            add_to_list(stored, precision, tokens, value, out)
        }
        _ => {
            let mut sketch = Hll::unset(*out.allocator());
            sketch.merge_stored(stored)?;
            sketch.add(value)?;
            sketch.encode(out).map(|()| true)
        }
    }
}

/// For a list that has room: no set is built, and nothing is sorted.
fn add_to_list<M: Memory>(
    stored: &Stored,
    precision: u8,
    tokens: u32,
    value: Hashed,
    out: &mut Vec<u8, M>,
) -> Result<bool> {
    let memory = *out.allocator();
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
        return Ok(false);
    }
    let payload = vectorized(
        #[inline(always)]
        || list::encode(&longer, memory),
    );
    seal(Layout::HllList { precision, tokens: tokens + 1 }, value.identity, &payload, out).map(|()| true)
}
