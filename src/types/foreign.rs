//! The functions that postgresql-hll's users need beside the native ones.

use super::generic::decoded;
use super::hll::Hll;
use crate::pg::any::Any;
use crate::pg::call::Call;
use crate::pg::varlena::{self, Bytes};
use pgrx::pg_sys::Datum;
use sketch_core::hll::foreign::{self, Options};

/// The arguments are optional only because a shortcut that cannot panic needs no stack frame.
#[inline(always)]
fn hash_word<const LEN: usize>(_: Call, word: Option<i64>, seed: Option<i32>) -> Option<Datum> {
    Some(foreign::hash(&word?.to_le_bytes()[..LEN], seed?).into())
}

#[inline(always)]
fn hash_in_place(_: Call, value: Bytes, seed: i32) -> Option<Datum> {
    Some(foreign::hash(value.in_place()?, seed).into())
}

sql_function! {
    fn hll_hash_1(_) unless [hash_word::<1>] { Ok(None) }
    fn hll_hash_2(_) unless [hash_word::<2>] { Ok(None) }
    fn hll_hash_4(_) unless [hash_word::<4>] { Ok(None) }
    fn hll_hash_8(_) unless [hash_word::<8>] { Ok(None) }

    fn hll_hash_bytes(_, value: Bytes, seed: i32) unless [hash_in_place] {
        Ok(Some(value.lend(|bytes| foreign::hash(bytes, seed)).into()))
    }

    fn hll_hash_any(_, value: Any, seed: i32) {
        Ok(value.foreign_hash(seed)?.map(Datum::from))
    }

    fn hll_export(_, sketch: Bytes, regwidth: i32, expthresh: i64, sparseon: i32) {
        let options = Options::new(regwidth.into(), expthresh, sparseon.into())?;
        let sketch = decoded::<Hll>(sketch)?;
        varlena::build(|out| foreign::write(sketch, options, out)).map(Some)
    }
}
