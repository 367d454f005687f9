//! Keeping a copy of a value of any type, and writing it as text later.

use super::memory::Context;
use super::{value, varlena};
use pgrx::pg_sys::{self, Datum, Oid};
use sketch_core::{Append, Vec};
use std::ffi::CStr;

/// What the text of a value must not depend on.
const PINNED: [(&CStr, &CStr); 5] = [
    (c"DateStyle", c"ISO"),
    (c"IntervalStyle", c"postgres"),
    (c"TimeZone", c"UTC"),
    (c"extra_float_digits", c"1"),
    (c"bytea_output", c"hex"),
];

#[derive(Clone, Copy)]
pub struct Labeller {
    type_oid: Oid,
    len: i16,
    by_value: bool,
}

impl Labeller {
    pub fn new(declared: Oid) -> Self {
        let mut labeller = Self { type_oid: declared, len: 0, by_value: false };
        // SAFETY: catalog look-ups into live fields.
        unsafe {
            labeller.type_oid = pg_sys::getBaseType(declared);
            pg_sys::get_typlenbyval(declared, &mut labeller.len, &mut labeller.by_value);
        }
        labeller
    }

    /// Lends the bytes that `write_text` can later make text of.
    ///
    /// # Safety
    /// `datum` is a value of this type.
    #[inline(always)]
    pub unsafe fn with_raw<R>(&self, datum: Datum, read: impl FnOnce(&[u8]) -> R) -> R {
        let word = datum.value().to_ne_bytes();
        // SAFETY: the type's length says how it is laid out.
        read(unsafe {
            match usize::try_from(self.len) {
                _ if self.by_value => &word,
                Ok(len) => std::slice::from_raw_parts(datum.cast_mut_ptr(), len),
                Err(_) if self.len == -1 => varlena::bytes(datum),
                Err(_) => CStr::from_ptr(datum.cast_mut_ptr()).to_bytes_with_nul(),
            }
        })
    }

    /// Lends `work` a function that appends the UTF-8 text of a value, given the bytes that `with_raw` lent for it.
    ///
    /// # Safety
    /// `work` gives it no other bytes.
    pub unsafe fn with_writer<R>(&self, work: impl FnOnce(&dyn Fn(&[u8], &mut Vec<u8, Context>)) -> R) -> R {
        use pg_sys::{INT2OID, INT4OID, INT8OID, NUMERICOID, TEXTOID, UUIDOID, VARCHAROID};
        if matches!(self.type_oid, TEXTOID | VARCHAROID) {
            return work(&|raw, out| value::append_utf8(raw, out));
        }
        if self.type_oid == pg_sys::BPCHAROID {
            return work(&|raw, out| value::append_utf8(value::unpadded(raw), out));
        }
        let (mut output, mut is_varlena, mut function) = (Oid::INVALID, false, pg_sys::FmgrInfo::default());
        // SAFETY: by this function's contract, each datum is rebuilt from a value of this type.
        // An error's abort restores the settings.
        unsafe {
            pg_sys::getTypeOutputInfo(self.type_oid, &mut output, &mut is_varlena);
            pg_sys::fmgr_info(output, &mut function);
            let function = &raw mut function;
            let write = |raw: &[u8], out: &mut Vec<u8, Context>| {
                let text = pg_sys::OutputFunctionCall(function, self.rebuild(raw));
                value::append_utf8(CStr::from_ptr(text).to_bytes(), out);
            };
            if matches!(self.type_oid, INT2OID | INT4OID | INT8OID | NUMERICOID | UUIDOID) {
                return work(&write);
            }
            let level = super::settings::pin(&PINNED);
            let result = work(&write);
            pg_sys::AtEOXact_GUC(false, level);
            result
        }
    }

    fn rebuild(&self, raw: &[u8]) -> Datum {
        if self.by_value {
            return Datum::from(usize::from_ne_bytes(raw.try_into().expect("a datum is one word")));
        }
        if self.len == -1 {
            return varlena::copy_of(raw).expect("a copy cannot fail");
        }
        let mut copy = Vec::new_in(Context::current());
        copy.append_slice(raw);
        Datum::from(copy.leak().as_mut_ptr())
    }
}
