//! The canonical encoding of a numeric, read from its stored form, which pg_upgrade keeps fixed.

use super::Buffer;
use sketch_core::Append;

const FORM_MASK: u16 = 0xC000;
const LONG_NEGATIVE: u16 = 0x4000;
const SHORT: u16 = 0x8000;
const SHORT_NEGATIVE: u16 = 0x2000;
const SPECIAL: u16 = 0xC000;
const DIGIT_BASE: i128 = 10_000;

/// A whole number that fits a bigint is encoded as one. Any other has an odd length, so the two never meet.
/// PostgreSQL stores no leading or trailing zero digit, so only the display scale is left to drop.
pub fn encode(stored: &[u8], out: &mut Buffer) {
    let words = stored.as_chunks().0;
    let header = u16::from_ne_bytes(words[0]);
    let (is_negative, weight, digits) = match header & FORM_MASK {
        // NaN, Infinity and -Infinity are 0xC, 0xD and 0xF.
        SPECIAL => return out.push((header >> 12) as u8),
        SHORT => (header & SHORT_NEGATIVE != 0, (header << 9) as i16 >> 9, &words[1..]),
        form => (form == LONG_NEGATIVE, i16::from_ne_bytes(words[1]), &words[2..]),
    };
    if let Some(whole) = as_bigint(is_negative, weight, digits) {
        return out.append_slice(&whole.to_le_bytes());
    }
    out.push(is_negative.into());
    out.append_slice(&weight.to_le_bytes());
    digits.iter().for_each(|&digit| out.append_slice(&u16::from_ne_bytes(digit).to_le_bytes()));
}

fn as_bigint(is_negative: bool, weight: i16, digits: &[[u8; 2]]) -> Option<i64> {
    if digits.is_empty() {
        return Some(0);
    }
    let whole_digits = usize::try_from(weight).ok()? + 1;
    if digits.len() > whole_digits || whole_digits > 5 {
        return None;
    }
    let digit = |index: usize| digits.get(index).map_or(0, |&digit| u16::from_ne_bytes(digit).into());
    let magnitude = (0..whole_digits).fold(0, |sum: i128, index| sum * DIGIT_BASE + digit(index));
    i64::try_from(if is_negative { -magnitude } else { magnitude }).ok()
}
