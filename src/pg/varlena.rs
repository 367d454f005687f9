//! Reading and making variable-length values.

use super::memory::Context;
use pgrx::pg_sys::{self, Datum};
use pgrx::varlena::{set_varsize_4b, varlena_to_byte_slice};
use sketch_core::{Append, Result, Vec};
use std::marker::PhantomData;

/// A varlena that is detoasted only when it is read.
#[derive(Clone, Copy)]
pub struct Bytes<'a>(Datum, PhantomData<&'a [u8]>);

impl<'a> Bytes<'a> {
    /// # Safety
    /// `datum` is a varlena, and it and the current context outlive `'a`.
    #[inline(always)]
    pub unsafe fn new(datum: Datum) -> Self {
        Self(datum, PhantomData)
    }

    #[inline(always)]
    pub fn datum(self) -> Datum {
        self.0
    }

    #[inline(always)]
    pub fn in_place(self) -> Option<&'a [u8]> {
        // SAFETY: by the contract of `new`.
        unsafe { in_place(self.0) }
    }

    #[inline(always)]
    pub fn lend<R>(self, read: impl FnOnce(&[u8]) -> R) -> R {
        // SAFETY: by the contract of `new`.
        unsafe { lend(self.0, read) }
    }
}

/// The bytes of a value that is neither compressed nor out of line.
///
/// # Safety
/// `datum` is a varlena that outlives `'a`.
#[inline(always)]
pub unsafe fn in_place<'a>(datum: Datum) -> Option<&'a [u8]> {
    const { assert!(cfg!(target_endian = "little"), "varlena headers are read as little-endian") };
    let value = datum.cast_mut_ptr::<u8>();
    // SAFETY: by this function's contract. The low bits of the first byte say which form the value has.
    unsafe {
        let (header, total) = match *value {
            first if first & 1 == 1 && first != 1 => (1, usize::from(first >> 1)),
            first if first & 3 == 0 => (4, value.cast::<u32>().read_unaligned() as usize >> 2),
            _ => return None,
        };
        Some(std::slice::from_raw_parts(value.add(header), total.checked_sub(header)?))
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
    // SAFETY: by this function's contract. `R` cannot borrow the copy.
    unsafe {
        let (bytes, copy) = match in_place(datum) {
            Some(bytes) => (bytes, None),
            None => {
                let copy = pg_sys::pg_detoast_datum_packed(datum.cast_mut_ptr());
                (varlena_to_byte_slice(copy), Some(copy).filter(|&copy| copy != datum.cast_mut_ptr()))
            }
        };
        let result = read(bytes);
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

/// The bytes that a value takes in a row, with its header.
///
/// # Safety
/// `value` is a varlena.
#[inline(always)]
pub unsafe fn stored_len(value: *const u8) -> usize {
    // SAFETY: by this function's contract. The first byte says which form the value has.
    unsafe {
        match *value {
            1 => pgrx::varlena::varsize_external(value.cast()),
            first if first & 1 == 1 => usize::from(first >> 1),
            _ => value.cast::<u32>().read_unaligned() as usize >> 2,
        }
    }
}

/// The value with a full header, aligned, and detoasted into the current context if need be.
///
/// # Safety
/// `datum` is a varlena.
#[inline(always)]
pub unsafe fn flat(datum: Datum) -> *mut pg_sys::varlena {
    let value = datum.cast_mut_ptr::<pg_sys::varlena>();
    // SAFETY: by this function's contract.
    unsafe { if *value.cast::<u8>() & 3 == 0 { value } else { pg_sys::pg_detoast_datum(value) } }
}

/// The bytes that bytea's own input function reads from `text`.
pub fn parse_bytea(text: &std::ffi::CStr) -> Vec<u8, Context> {
    let mut parsed = Vec::new_in(Context::current());
    // SAFETY: byteain takes one cstring, and returns a bytea in the current context.
    parsed.append_slice(unsafe {
        bytes(
            pgrx::direct_function_call_as_datum(pg_sys::byteain, &[Some(text.as_ptr().into())])
                .expect("it is not NULL"),
        )
    });
    parsed
}
