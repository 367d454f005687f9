//! Enums. A label is all that a value keeps through a dump, so a rename makes its type a new class.

use crate::pg::relation::catalog_row;
use pgrx::pg_sys::{self, Datum, Oid};
use std::num::NonZeroUsize;
use std::sync::Once;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// Rises when any enum changes.
static CHANGES: AtomicU64 = AtomicU64::new(0);

pub struct Enum {
    type_oid: Oid,
    /// How many times a label has been renamed.
    pub renames: u32,
    read_at: u64,
}

impl Enum {
    pub fn new(type_oid: Oid) -> Self {
        extern "C-unwind" fn changed(_: Datum, _cache: i32, _hash: u32) {
            CHANGES.fetch_add(1, Relaxed);
        }
        static REGISTER: Once = Once::new();
        // SAFETY: the callback raises no error. The table's columns are a regtype and an integer.
        unsafe {
            let labels = pg_sys::SysCacheIdentifier::ENUMOID as i32;
            REGISTER.call_once(|| pg_sys::CacheRegisterSyscacheCallback(labels, Some(changed), Datum::null()));
            let read_at = CHANGES.load(Relaxed);
            let schema = pg_sys::get_namespace_oid(c"sketch_internal".as_ptr(), true);
            let [table, index] =
                [c"renamed_enum", c"renamed_enum_pkey"].map(|name| pg_sys::get_relname_relid(name.as_ptr(), schema));
            let second = NonZeroUsize::MIN.saturating_add(1);
            let renames = catalog_row(table, index, type_oid, std::ptr::null_mut(), |row| row.get(second)).flatten();
            Self { type_oid, renames: renames.map_or(0, |count| count.value() as u32), read_at }
        }
    }

    /// Tells whether a label has been renamed since the last call.
    pub fn catch_up(&mut self) -> bool {
        self.read_at != CHANGES.load(Relaxed)
            && std::mem::replace(self, Self::new(self.type_oid)).renames != self.renames
    }
}
