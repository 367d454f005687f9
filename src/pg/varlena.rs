//! Reading and making variable-length values.

use super::memory::Context;
use pgrx::pg_sys::{self, Datum};
use pgrx::varlena::{set_varsize_4b, varatt_is_1b, varatt_is_1b_e, varatt_is_4b_u, varlena_to_byte_slice};
use sketch_core::{Append, Result, Vec};

/// The bytes of a value that is neither compressed nor out of line.
///
/// # Safety
/// `datum` is a varlena that outlives `'a`.
#[inline(always)]
pub unsafe fn in_place<'a>(datum: Datum) -> Option<&'a [u8]> {
    let value = datum.cast_mut_ptr::<pg_sys::varlena>();
    // SAFETY: by this function's contract. The header says which form the value has.
    unsafe {
        let plain = if varatt_is_1b(value) { !varatt_is_1b_e(value) } else { varatt_is_4b_u(value) };
        plain.then(|| varlena_to_byte_slice(value))
    }
}

/// The bytes of any value, detoasted into the current context if need be.
///
/// # Safety
/// `datum` is a varlena, and it and the current context outlive `'a`.
#[inline(always)]
pub unsafe fn bytes<'a>(datum: Datum) -> &'a [u8] {
    // SAFETY: by this function's contract.
    unsafe { in_place(datum).unwrap_or_else(|| detoasted(datum)) }
}

#[inline(never)]
unsafe fn detoasted<'a>(datum: Datum) -> &'a [u8] {
    // SAFETY: as for `bytes`.
    unsafe { varlena_to_byte_slice(pg_sys::pg_detoast_datum_packed(datum.cast_mut_ptr())) }
}

/// Lends the bytes of a value to `read`, and frees the detoasted copy after it. Sorts and hash tables call
/// comparisons many times between resets of their context.
///
/// # Safety
/// `datum` is a varlena.
#[inline(always)]
pub unsafe fn lend<R>(datum: Datum, read: impl FnOnce(&[u8]) -> R) -> R {
    // SAFETY: by this function's contract. A value that is not in place is always copied, and `R` cannot borrow it.
    unsafe {
        let copy = in_place(datum).is_none().then(|| pg_sys::pg_detoast_datum_packed(datum.cast_mut_ptr()));
        let result = read(varlena_to_byte_slice(copy.unwrap_or(datum.cast_mut_ptr())));
        if let Some(copy) = copy {
            pg_sys::pfree(copy.cast());
        }
        result
    }
}

/// A new varlena in the current context, holding what `write` appends.
pub fn build(write: impl FnOnce(&mut Vec<u8, Context>) -> Result<()>) -> Result<Datum> {
    let mut value = Vec::with_capacity_in(256, Context::current());
    value.append_slice(&[0; pg_sys::VARHDRSZ]);
    write(&mut value)?;
    let value = value.leak();
    // SAFETY: the buffer is an aligned chunk that starts with room for the header. Sketches stay under 1 GB.
    unsafe { set_varsize_4b(value.as_mut_ptr().cast(), value.len() as i32) };
    Ok(Datum::from(value.as_mut_ptr()))
}

pub fn copy_of(bytes: &[u8]) -> Result<Datum> {
    build(|value| {
        value.append_slice(bytes);
        Ok(())
    })
}
