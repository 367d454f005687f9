//! Whether two summaries can both be true of the same values. Their bytes cannot tell: they depend on order.

use super::stored::{for_each_item, totals};
use crate::envelope::Stored;
use crate::{Memory, Result, Vec};

/// Their totals are equal, and for every value, listed or not, their bounds overlap.
pub fn agree<M: Memory>(first: &Stored, second: &Stored, memory: M) -> Result<bool> {
    let sides = [(first, totals(&first.head.header)?), (second, totals(&second.head.header)?)];
    let mut items = Vec::new_in(memory);
    for (side, (stored, totals)) in sides.iter().enumerate() {
        for_each_item(*totals, &stored.payload(memory), |item| items.push((item.hash, side, item.lower, item.upper)))?;
    }
    items.sort_unstable();
    let bounds_overlap = items.chunk_by(|one, other| one.0 == other.0).all(|listings| match *listings {
        [(_, side, lower, _)] => lower <= sides[1 - side].1.unlisted,
        [(_, 0, lower, upper), (_, 1, other_lower, other_upper)] => lower.max(other_lower) <= upper.min(other_upper),
        _ => false,
    });
    let has_same_identity = { first.head.header.identity }.admit(second.head.header.identity).is_ok();
    Ok(has_same_identity && sides[0].1.weight == sides[1].1.weight && bounds_overlap)
}
