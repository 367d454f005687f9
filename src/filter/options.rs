//! `WITH (capacity = ..., fp_rate = ...)`. Both take effect at a build.

use std::mem::offset_of;

use pgrx::{pg_guard, pg_sys};

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Options {
    varlena_header: i32,
    pub capacity: f64,
    pub fp_rate: f64,
}

const DEFAULT: Options = Options { varlena_header: 0, capacity: 1.0, fp_rate: 0.01 };

impl Options {
    /// # Safety
    /// `index` is an open `bloom_filter` index.
    pub unsafe fn of(index: pg_sys::Relation) -> Options {
        // SAFETY: `parse` made the options, if there are any.
        unsafe { (*index).rd_options.cast::<Options>().as_ref().copied().unwrap_or(DEFAULT) }
    }
}

#[pg_guard]
pub unsafe extern "C-unwind" fn parse(given: pg_sys::Datum, validate: bool) -> *mut pg_sys::bytea {
    let known = [
        (c"capacity", DEFAULT.capacity, 1.0, 1e11, offset_of!(Options, capacity)),
        (c"fp_rate", DEFAULT.fp_rate, 1e-6, 0.5, offset_of!(Options, fp_rate)),
    ];
    let mut options = pg_sys::local_relopts::default();
    // SAFETY: each offset is that of an f64 in `Options`.
    unsafe {
        pg_sys::init_local_reloptions(&mut options, size_of::<Options>());
        for (name, default, min, max, offset) in known {
            let (name, about, at) = (name.as_ptr(), std::ptr::null(), offset as i32);
            pg_sys::add_local_real_reloption(&mut options, name, about, default, min, max, at);
        }
        pg_sys::build_local_reloptions(&mut options, given, validate).cast()
    }
}
