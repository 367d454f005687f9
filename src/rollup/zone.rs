//! A zone's rules as this backend has read them. A rollup keeps a copy, to notice an update of the zone data.

use super::time::TimeZone;
use crate::pg::call::jsonb;
use sketch_core::Result;
use sketch_core::calendar::Zone;
use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::Range;

/// From 1800 to 2100, in seconds since 2000. No clocks changed before, and the same rules repeat after.
const LISTED: Range<i64> = -6_311_347_200..3_155_760_000;

thread_local! {
    /// A backend never reads a zone twice.
    static HASHES: RefCell<BTreeMap<Vec<u8>, i64>> = const { RefCell::new(BTreeMap::new()) };
}

/// A JSON array of `[starts, ends, offset]`, where null is an open end.
fn stretches(name: &[u8]) -> Result<String> {
    let zone = TimeZone::named(name)?;
    let bound = |moment| if LISTED.contains(&moment) { format!("{moment}") } else { "null".into() };
    let (mut starts, mut listed) = (LISTED.start - 1, Vec::new());
    while starts < LISTED.end {
        let stretch = zone.stretch_at(starts);
        listed.push(format!("[{},{},{}]", bound(starts), bound(stretch.until), stretch.offset));
        starts = stretch.until;
    }
    Ok(format!("[{}]", listed.join(",")))
}

pub fn hash(name: &[u8]) -> Result<i64> {
    if let Some(hash) = HASHES.with_borrow(|hashes| hashes.get(name).copied()) {
        return Ok(hash);
    }
    let fnv = |hash: u64, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    let hash = stretches(name)?.bytes().fold(0xcbf2_9ce4_8422_2325, fnv) as i64;
    HASHES.with_borrow_mut(|hashes| hashes.insert(name.into(), hash));
    Ok(hash)
}

sql_function! {
    fn zone_stretches(_, name: &[u8]) {
        Ok(jsonb(&stretches(name)?))
    }

    fn zone_hash(_, name: &[u8]) {
        Ok(Some(hash(name)?.into()))
    }
}
