//! Text and binary forms, which are the same for every type.

use crate::pg::call::Returned;
use crate::pg::memory::Context;
use crate::pg::varlena::{self, Bytes};
use pgrx::pg_sys::Datum;
use sketch_core::envelope::Stored;
use sketch_core::{Error, Fault, Result, Vec};
use std::ffi::CStr;

pub fn from_hex(text: &CStr) -> Result<Vec<u8, Context>> {
    let bad = |problem: &str| {
        let start: String = text.to_bytes().escape_ascii().take(24).map(char::from).collect();
        Error::new(
            Fault::BadText,
            format!("invalid sketch text starting \"{}\": {problem}", start.replace(r"\\", r"\")),
        )
        .hint(r"A sketch is written as \x and pairs of hex digits. To put a value in one, use its add function.")
    };
    // postgresql-hll writes its values as bytea does, which under bytea_output = escape starts so.
    if text.to_bytes().starts_with(br"\02") {
        return Ok(varlena::parse_bytea(text));
    }
    let [b'\\', b'x' | b'X', digits @ ..] = text.to_bytes().trim_ascii() else {
        return Err(bad(r"it does not begin with \x"));
    };
    if !digits.len().is_multiple_of(2) {
        return Err(bad("it has an odd number of digits"));
    }
    let mut bytes = Vec::new_in(Context::current());
    bytes.resize(digits.len() / 2, 0);
    faster_hex::hex_decode(digits, &mut bytes).map_err(|_| bad("it holds a character that is not a hex digit"))?;
    Ok(bytes)
}

pub fn to_hex(bytes: &[u8]) -> Returned {
    let mut text = Vec::new_in(Context::current());
    text.resize(2 + 2 * bytes.len() + 1, 0);
    text[..2].copy_from_slice(br"\x");
    faster_hex::hex_encode(bytes, &mut text[2..2 + 2 * bytes.len()]).expect("there is room for every digit");
    Ok(Some(Datum::from(text.leak().as_mut_ptr())))
}

sql_function! {
    fn out(_, sketch: Bytes) {
        sketch.lend(|bytes| to_hex(Stored::open::<Context>(bytes)?.bytes))
    }

    fn send(_, sketch: Bytes) {
        sketch.lend(|bytes| varlena::copy_of(Stored::open::<Context>(bytes)?.bytes).map(Some))
    }

    fn refuse_concatenation(_) {
        Err(Error::new(Fault::Mismatch, "cannot concatenate a sketch and text")
            .hint("|| merges two sketches. To add a value, use hll_add(), bloom_add() or topk_add()."))
    }
}
