//! The bytes that postgresql-hll hashes for a value: its stored form, whatever its equality.

use crate::pg::varlena;
use pgrx::pg_sys::{self, Datum, Oid};
use sketch_core::hll::foreign::hash;

pub enum ForeignHasher {
    ByValue {
        len: usize,
    },
    Varlena,
    /// Through the type's binary send function.
    Sent(pg_sys::FmgrInfo),
}

impl ForeignHasher {
    pub fn new(type_oid: Oid, memory: crate::pg::memory::Context) -> Self {
        let (mut len, mut by_value, mut send, mut is_varlena) = (0, false, Oid::INVALID, false);
        let mut function = pg_sys::FmgrInfo::default();
        // SAFETY: catalog look-ups into live variables.
        unsafe {
            pg_sys::get_typlenbyval(type_oid, &mut len, &mut by_value);
            if by_value {
                return Self::ByValue { len: len as usize };
            } else if len == -1 {
                return Self::Varlena;
            }
            pg_sys::getTypeBinaryOutputInfo(type_oid, &mut send, &mut is_varlena);
            pg_sys::fmgr_info_cxt(send, &mut function, memory.raw());
        }
        Self::Sent(function)
    }

    /// # Safety
    /// `datum` is a value of this hasher's type.
    #[inline(always)]
    pub unsafe fn hash(&mut self, datum: Datum, seed: i32) -> i64 {
        // SAFETY: by this function's contract. A send function returns a bytea.
        unsafe {
            match self {
                Self::ByValue { len } => hash(&datum.value().to_le_bytes()[..*len], seed),
                Self::Varlena => hash(varlena::bytes(datum), seed),
                Self::Sent(send) => hash(varlena::bytes(pg_sys::SendFunctionCall(send, datum).into()), seed),
            }
        }
    }
}
