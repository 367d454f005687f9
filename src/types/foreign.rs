//! The functions that postgresql-hll's users need beside the native ones.

use super::generic::decoded;
use super::hll::Hll;
use crate::pg::call::Call;
use crate::pg::varlena;
use pgrx::pg_sys::Datum;
use sketch_core::hll::foreign::{self, Options};

#[inline(always)]
fn seed(call: Call) -> Option<i32> {
    Some(call.datum(1)?.value() as i32)
}

#[inline(always)]
fn hash_word<const LEN: usize>(call: Call) -> Option<Datum> {
    Some(foreign::hash(&call.datum(0)?.value().to_le_bytes()[..LEN], seed(call)?).into())
}

#[inline(always)]
fn hash_in_place(call: Call) -> Option<Datum> {
    Some(foreign::hash(call.bytes_in_place(0)?, seed(call)?).into())
}

sql_function! {
    fn hll_hash_1(call) unless [hash_word::<1>] { Ok(hash_word::<1>(call)) }
    fn hll_hash_2(call) unless [hash_word::<2>] { Ok(hash_word::<2>(call)) }
    fn hll_hash_4(call) unless [hash_word::<4>] { Ok(hash_word::<4>(call)) }
    fn hll_hash_8(call) unless [hash_word::<8>] { Ok(hash_word::<8>(call)) }

    fn hll_hash_bytes(call) unless [hash_in_place] {
        Ok(call.with_bytes(0, |bytes| Ok(seed(call).map(|seed| foreign::hash(bytes, seed).into())))?.flatten())
    }

    fn hll_hash_any(call) {
        seed(call).map(|seed| Ok(call.foreign_hash(0, seed)?.into())).transpose()
    }

    fn hll_export(call) {
        let integer = |index| i64::from(call.required(index).value() as i32);
        let options = Options::new(integer(1), call.required(2).value() as i64, integer(3))?;
        decoded::<Hll>(call, 0)?.map(|sketch| varlena::build(|out| foreign::write(sketch, options, out))).transpose()
    }
}
