//! The canonical encoding of jsonb: its brackets and scalars, in order.
//!
//! It is read from the stored form, which pg_upgrade keeps fixed: a container is a count, an entry for each child
//! (an object's keys, then its values), and the children's bytes.

use super::scalar::{append_text, server_text_is_utf8};
use super::{Buffer, FRAME_BYTES, NULL_MEMBER, deeper, framed, numeric};
use crate::pg::memory::Context;
use pgrx::pg_sys::{self, JENTRY_HAS_OFF, JENTRY_OFFLENMASK};
use sketch_core::class::Symbol;
use sketch_core::{Append, Memory, Result};

/// The children of a container, from some index on.
#[derive(Clone, Copy)]
struct Children<'a> {
    entries: &'a [[u8; 4]],
    bytes: &'a [u8],
    offset: usize,
}

impl<'a> Children<'a> {
    /// The next child's type and bytes.
    #[inline]
    fn next(&mut self) -> (u32, &'a [u8]) {
        let entry = u32::from_ne_bytes(*self.entries.split_off_first().expect("the container has this child"));
        let (kind, start) = (entry & pg_sys::JENTRY_TYPEMASK, self.offset);
        self.offset = (entry & JENTRY_OFFLENMASK) as usize + if entry & JENTRY_HAS_OFF == 0 { start } else { 0 };
        let is_aligned = matches!(kind, pg_sys::JENTRY_ISNUMERIC | pg_sys::JENTRY_ISCONTAINER);
        (kind, &self.bytes[if is_aligned { start.next_multiple_of(4) } else { start }..self.offset])
    }

    fn encode_next(&mut self, out: &mut Buffer, depth: usize) -> Result<()> {
        Context::allow_cancel();
        let (kind, bytes) = self.next();
        let symbol = match kind {
            pg_sys::JENTRY_ISCONTAINER => return encode(bytes, out, depth),
            pg_sys::JENTRY_ISNULL => {
                out.push(NULL_MEMBER);
                return Ok(());
            }
            pg_sys::JENTRY_ISSTRING => Symbol::Text,
            pg_sys::JENTRY_ISNUMERIC => Symbol::Number,
            _ => Symbol::Boolean,
        };
        framed(symbol, out, |out| {
            match symbol {
                Symbol::Text => append_text(bytes, out),
                // A number keeps its varlena header, which is short if its first bit is set.
                Symbol::Number => numeric::encode(&bytes[if bytes[0] & 1 == 1 { 1 } else { pg_sys::VARHDRSZ }..], out),
                _ => out.append_slice(&i64::from(kind == pg_sys::JENTRY_ISBOOL_TRUE).to_le_bytes()),
            }
            Ok(())
        })
    }
}

pub fn encode(container: &[u8], out: &mut Buffer, depth: usize) -> Result<()> {
    let (header, rest) = container.split_first_chunk().expect("a container starts with its count");
    let header = u32::from_ne_bytes(*header);
    let (count, is_object) = ((header & pg_sys::JB_CMASK) as usize, header & pg_sys::JB_FOBJECT != 0);
    let (entries, bytes) = rest.split_at(4 * count * if is_object { 2 } else { 1 });
    let mut children = Children { entries: entries.as_chunks().0, bytes, offset: 0 };
    if header & pg_sys::JB_FSCALAR != 0 {
        return children.encode_next(out, depth);
    }

    let depth = deeper(depth)?;
    if !is_object {
        out.push(b'[');
        (0..count).try_for_each(|_| children.encode_next(out, depth))?;
        out.push(b']');
        return Ok(());
    }

    let (mut keys, mut values, mut starts) = (children, children, Vec::new());
    for _ in 0..count {
        values.next();
    }
    out.push(b'{');
    for _ in 0..count {
        // jsonb orders keys by their bytes in the server's encoding, so another encoding needs them sorted again.
        if !server_text_is_utf8() {
            starts.push(out.len());
        }
        keys.encode_next(out, depth)?;
        values.encode_next(out, depth)?;
    }
    sort_entries(&starts, out);
    out.push(b'}');
    Ok(())
}

/// Sorts the entries at the end of `out` as a UTF-8 server holds them: by the key's length, then its bytes.
fn sort_entries(starts: &[usize], out: &mut Buffer) {
    let Some(&first) = starts.first() else { return };
    let ends = starts[1..].iter().copied().chain([out.len()]);
    let mut entries: Vec<&[u8]> = starts.iter().zip(ends).map(|(&start, end)| &out[start..end]).collect();
    entries.sort_by_key(|entry| (u32::from_le_bytes([entry[1], entry[2], entry[3], entry[4]]), &entry[FRAME_BYTES..]));
    let sorted = entries.concat();
    out[first..].copy_from_slice(&sorted);
}
