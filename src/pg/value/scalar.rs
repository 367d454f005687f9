//! Canonical encodings of the types whose stored bytes differ where their values are equal.

use super::{Buffer, jsonb, numeric};
use crate::pg::varlena::bytes;
use pgrx::pg_sys::{self, Datum};
use sketch_core::{Append, Result};
use std::ffi::CStr;

#[derive(Clone, Copy)]
pub enum Scalar {
    Numeric,
    Float4,
    Float8,
    Text,
    PaddedText,
    CString,
    Timetz,
    Interval,
    Inet,
    Bits,
    Octets(usize),
    Jsonb,
}

impl Scalar {
    /// # Safety
    /// `datum` is a value of this type.
    pub unsafe fn encode(self, datum: Datum, out: &mut Buffer, depth: usize) -> Result<()> {
        // SAFETY: each arm reads the datum as PostgreSQL lays its type out.
        unsafe {
            match self {
                Self::Numeric => numeric::encode(bytes(datum), out),
                Self::Float4 => float(f32::from_bits(datum.value() as u32).into(), out),
                Self::Float8 => float(f64::from_bits(datum.value() as u64), out),
                Self::Text => append_text(bytes(datum), out),
                Self::PaddedText => append_text(unpadded(bytes(datum)), out),
                Self::CString => append_text(CStr::from_ptr(datum.cast_mut_ptr()).to_bytes(), out),
                Self::Timetz => {
                    // The value is 12 bytes long, without the padding of its C struct.
                    let time = datum.cast_mut_ptr::<i64>();
                    out.append_slice(&time.read_unaligned().to_le_bytes());
                    out.append_slice(&time.add(1).cast::<i32>().read_unaligned().to_le_bytes());
                }
                Self::Interval => {
                    let interval = datum.cast_mut_ptr::<pg_sys::Interval>().read_unaligned();
                    let days = i128::from(interval.month) * 30 + i128::from(interval.day);
                    out.append_slice(&(days * 86_400_000_000 + i128::from(interval.time)).to_le_bytes());
                }
                // After the family, which the address's length implies, come the mask's length and the address.
                Self::Inet => out.append_slice(&bytes(datum)[1..]),
                Self::Bits => {
                    let (len, bits) = bytes(datum).split_first_chunk().expect("a bit string starts with its length");
                    out.append_slice(&i32::from_ne_bytes(*len).to_le_bytes());
                    out.append_slice(bits);
                }
                Self::Octets(len) => out.append_slice(std::slice::from_raw_parts(datum.cast_mut_ptr(), len)),
                Self::Jsonb => jsonb::encode(bytes(datum), out, depth)?,
            }
        }
        Ok(())
    }
}

fn float(value: f64, out: &mut Buffer) {
    const NAN: u64 = 0x7FF8_0000_0000_0000;
    // Adding zero turns -0 into 0.
    out.append_slice(&if value.is_nan() { NAN } else { (value + 0.0).to_bits() }.to_le_bytes());
}

/// SQL_ASCII names no encoding, so its bytes are taken as they are.
#[inline]
pub fn server_text_is_utf8() -> bool {
    unsafe extern "C" {
        // It only reads a global, so it needs no guard.
        safe fn GetDatabaseEncoding() -> u32;
    }
    matches!(GetDatabaseEncoding(), pg_sys::pg_enc::PG_UTF8 | pg_sys::pg_enc::PG_SQL_ASCII)
}

/// Appends text in the server's encoding as UTF-8.
pub fn append_utf8(text: &[u8], out: &mut Buffer) {
    if server_text_is_utf8() || text.is_ascii() {
        return out.append_slice(text);
    }
    // SAFETY: the encodings differ and the text is not empty, so the result is a new C string.
    let utf8 = unsafe {
        let len = text.len() as i32;
        CStr::from_ptr(pg_sys::pg_server_to_any(text.as_ptr().cast(), len, pg_sys::pg_enc::PG_UTF8 as i32))
    };
    out.append_slice(utf8.to_bytes());
}

/// Appends the canonical encoding of text in the server's encoding.
pub fn append_text(text: &[u8], out: &mut Buffer) {
    if server_text_is_utf8() {
        return out.append_slice(text);
    }
    let start = out.len();
    append_utf8(text, out);
    // EUC_JP has two codes for some characters, and `=` tells them apart. No UTF-8 holds the byte 0xFF.
    if in_server_encoding(&out[start..]) != text {
        out.push(0xFF);
        out.append_slice(text);
    }
}

pub fn unpadded(text: &[u8]) -> &[u8] {
    &text[..text.iter().rposition(|&byte| byte != b' ').map_or(0, |last| last + 1)]
}

/// A text datum in the server's encoding.
pub fn server_text(utf8: &[u8]) -> Datum {
    crate::pg::varlena::copy_of(in_server_encoding(utf8)).expect("a copy cannot fail")
}

fn in_server_encoding(utf8: &[u8]) -> &[u8] {
    if utf8.is_ascii() || server_text_is_utf8() {
        return utf8;
    }
    // SAFETY: the encodings differ and the text is not empty, so the result is a new C string.
    unsafe {
        let converted =
            pg_sys::pg_any_to_server(utf8.as_ptr().cast(), utf8.len() as i32, pg_sys::pg_enc::PG_UTF8 as i32);
        CStr::from_ptr(converted).to_bytes()
    }
}
