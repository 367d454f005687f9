//! A stored topk: its items, most frequent first, each a hash, three varints and a label.

use super::{COUNTERS, Totals};
use crate::hash::Identity;
use crate::header::{Header, Layout};
use crate::{Append, Error, Memory, Result, Vec};

/// A listed value, whose true count lies from `lower` to `upper`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Item<'a> {
    pub hash: u64,
    pub lower: u64,
    pub upper: u64,
    pub label: &'a [u8],
}

impl Item<'_> {
    pub(super) fn write<M: Memory>(&self, out: &mut Vec<u8, M>) {
        out.append_slice(&self.hash.to_le_bytes());
        for mut number in [self.lower, self.upper - self.lower, self.label.len() as u64] {
            while number >= 0x80 {
                out.push(number as u8 | 0x80);
                number >>= 7;
            }
            out.push(number as u8);
        }
        out.append_slice(self.label);
    }
}

fn read_varint(rest: &mut &[u8]) -> Option<u64> {
    let bytes = rest.split_off(..=rest.iter().take(9).position(|byte| byte & 0x80 == 0)?)?;
    Some(bytes.iter().rfold(0, |number, byte| number << 7 | u64::from(byte & 0x7F)))
}

pub(super) fn is_text(label: &[u8]) -> bool {
    !label.contains(&0) && str::from_utf8(label).is_ok()
}

fn read_item<'a>(rest: &mut &'a [u8]) -> Option<Item<'a>> {
    let hash = u64::from_le_bytes(rest.split_off(..8)?.try_into().ok()?);
    let (lower, uncertainty, len) = (read_varint(rest)?, read_varint(rest)?, read_varint(rest)?);
    let label = rest.split_off(..usize::try_from(len).ok()?)?;
    is_text(label).then_some(Item { hash, lower, upper: lower + uncertainty, label })
}

/// The totals of a stored topk whose header makes sense.
pub fn totals(header: &Header) -> Result<Totals> {
    let Layout::Topk(totals) = header.layout else { return Err(header.layout.is_not("topk")) };
    let is_empty = header.identity == Identity::NONE;
    let makes_sense = (COUNTERS.contains(&totals.k) || totals.k == 0 && is_empty)
        && is_empty == (totals.weight == 0)
        && totals.weight <= i64::MAX as u64
        && totals.unlisted <= totals.weight / (u64::from(totals.k) + 1);
    if makes_sense { Ok(totals) } else { Err(Error::malformed("the topk parameters are out of range")) }
}

/// Calls `visit` with each item, in order. Counts that cannot have come from any values are refused.
pub fn for_each_item<'a>(totals: Totals, mut payload: &'a [u8], mut visit: impl FnMut(Item<'a>)) -> Result<()> {
    let damaged = || Error::malformed("the topk items do not decode");
    let mut unseen = totals.weight;
    let mut uncounted = totals.weight - totals.unlisted * (u64::from(totals.k) + 1);
    for _ in 0..totals.k {
        if payload.is_empty() {
            break;
        }
        let item = read_item(&mut payload).ok_or_else(damaged)?;
        let counter =
            item.upper.checked_sub(totals.unlisted).filter(|&counter| counter <= item.lower && item.lower > 0);
        uncounted = counter.and_then(|counter| uncounted.checked_sub(counter)).ok_or_else(damaged)?;
        unseen = unseen.checked_sub(item.lower).ok_or_else(damaged)?;
        visit(item);
    }
    if payload.is_empty() { Ok(()) } else { Err(damaged()) }
}
