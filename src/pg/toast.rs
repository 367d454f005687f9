//! Reading parts of a value that is stored out of line.

use super::memory::{Arena, Context};
use super::varlena::Bytes;
use pgrx::pg_sys;
use pgrx::varlena::{varatt_is_1b_e, vardata_1b_e, varlena_to_byte_slice, vartag_external};
use sketch_core::{Append, Vec};
use std::ops::Range;

/// A value in a TOAST table.
#[derive(Clone, Copy)]
pub struct Toasted<'a> {
    pointer: Bytes<'a>,
    /// The table and the value's id, which never stands for other bytes.
    pub id: u64,
    pub len: usize,
    /// A part of a compressed value costs as much as the whole.
    pub is_compressed: bool,
}

impl<'a> Toasted<'a> {
    #[inline(always)]
    pub fn of(bytes: Bytes<'a>) -> Option<Self> {
        let value = bytes.datum().cast_mut_ptr::<pg_sys::varlena>();
        // SAFETY: the header and tag say that an unaligned TOAST pointer follows.
        let pointer = unsafe {
            if !varatt_is_1b_e(value) || u32::from(vartag_external(value)) != pg_sys::vartag_external::VARTAG_ONDISK {
                return None;
            }
            vardata_1b_e(value).cast::<pg_sys::varatt_external>().read_unaligned()
        };
        let len = (pointer.va_rawsize as usize).saturating_sub(pg_sys::VARHDRSZ);
        Some(Self {
            pointer: bytes,
            id: u64::from(pointer.va_toastrelid.to_u32()) << 32 | u64::from(pointer.va_valueid.to_u32()),
            len,
            is_compressed: ((pointer.va_extinfo & pg_sys::VARLENA_EXTSIZE_MASK) as usize) < len,
        })
    }

    /// Fetches the whole value into `memory`, a part at a time so that it is held only once.
    pub fn load(&self, memory: Context) -> Vec<u8, Context> {
        let step = if self.is_compressed { self.len } else { 128 << 10 };
        let mut whole = Vec::with_capacity_in(self.len, memory);
        // SAFETY: each part is copied before the arena is reset.
        unsafe {
            let scratch = Arena::under(Context::current());
            for start in (0..self.len).step_by(step) {
                whole.append_slice(scratch.enter(|| self.fetch(start..start + step)));
                scratch.reset();
            }
        }
        whole
    }

    /// Fetches into the current context.
    pub fn fetch(&self, range: Range<usize>) -> &'a [u8] {
        // SAFETY: the datum is a TOAST pointer. PostgreSQL trims a range that runs past the end.
        unsafe {
            let part = pg_sys::pg_detoast_datum_slice(
                self.pointer.datum().cast_mut_ptr(),
                range.start as i32,
                range.len() as i32,
            );
            varlena_to_byte_slice(part)
        }
    }
}
