//! The canonical encoding of jsonb: its brackets and scalars, in order.

use super::scalar::{append_text, server_text_is_utf8};
use super::{Buffer, FRAME_BYTES, NULL_MEMBER, deeper, framed, numeric};
use crate::pg::memory::Context;
use crate::pg::varlena::bytes;
use pgrx::pg_sys::{self, Datum, JsonbIteratorToken as Token, jbvType};
use sketch_core::class::Symbol;
use sketch_core::{Append, Memory, Result, Vec};

/// # Safety
/// `datum` is a jsonb.
pub unsafe fn encode(datum: Datum, out: &mut Buffer, mut depth: usize) -> Result<()> {
    // jsonb orders keys by their bytes in the server's encoding, so another encoding needs them sorted again.
    let must_sort = !server_text_is_utf8();
    let mut entry_starts = Vec::new_in(Context::current());
    let mut first_entries = Vec::new_in(Context::current());
    let mut value = pg_sys::JsonbValue::default();
    // SAFETY: the iterator runs over a detoasted copy, and each token says which part of `value` it has set.
    unsafe {
        let whole = pg_sys::pg_detoast_datum(datum.cast_mut_ptr()).cast::<pg_sys::Jsonb>();
        let mut iterator = pg_sys::JsonbIteratorInit(&raw mut (*whole).root);
        loop {
            Context::allow_cancel();
            match pg_sys::JsonbIteratorNext(&mut iterator, &mut value, false) {
                Token::WJB_DONE => return Ok(()),
                Token::WJB_BEGIN_ARRAY if value.val.array.rawScalar => {
                    pg_sys::JsonbIteratorNext(&mut iterator, &mut value, false);
                    return scalar(&value, out);
                }
                Token::WJB_BEGIN_ARRAY => {
                    depth = deeper(depth)?;
                    out.push(b'[');
                }
                Token::WJB_BEGIN_OBJECT => {
                    depth = deeper(depth)?;
                    if must_sort {
                        first_entries.push(entry_starts.len());
                    }
                    out.push(b'{');
                }
                Token::WJB_END_ARRAY => {
                    depth -= 1;
                    out.push(b']');
                }
                Token::WJB_END_OBJECT => {
                    depth -= 1;
                    if let Some(first) = first_entries.pop() {
                        sort_entries(&entry_starts[first..], out);
                        entry_starts.truncate(first);
                    }
                    out.push(b'}');
                }
                token => {
                    if must_sort && token == Token::WJB_KEY {
                        entry_starts.push(out.len());
                    }
                    scalar(&value, out)?;
                }
            }
        }
    }
}

/// `value` is a scalar from an iterator.
unsafe fn scalar(value: &pg_sys::JsonbValue, out: &mut Buffer) -> Result<()> {
    let symbol = match value.type_ {
        jbvType::jbvString => Symbol::Text,
        jbvType::jbvNumeric => Symbol::Number,
        jbvType::jbvBool => Symbol::Boolean,
        _ => {
            out.push(NULL_MEMBER);
            return Ok(());
        }
    };
    framed(symbol, out, |out| {
        // SAFETY: the type says which field of the union is set.
        unsafe {
            match symbol {
                Symbol::Text => {
                    append_text(
                        std::slice::from_raw_parts(value.val.string.val.cast(), value.val.string.len as usize),
                        out,
                    );
                }
                Symbol::Number => numeric::encode(bytes(value.val.numeric.into()), out),
                _ => out.append_slice(&i64::from(value.val.boolean).to_le_bytes()),
            }
        }
        Ok(())
    })
}

/// Sorts the entries at the end of `out` as a UTF-8 server holds them: by the key's length, then its bytes.
fn sort_entries(starts: &[usize], out: &mut Buffer) {
    let Some(&first) = starts.first() else { return };
    let ends = starts[1..].iter().copied().chain([out.len()]);
    let mut entries: std::vec::Vec<&[u8]> = starts.iter().zip(ends).map(|(&start, end)| &out[start..end]).collect();
    entries.sort_by_key(|entry| (u32::from_le_bytes([entry[1], entry[2], entry[3], entry[4]]), &entry[FRAME_BYTES..]));
    let sorted = entries.concat();
    out[first..].copy_from_slice(&sorted);
}
