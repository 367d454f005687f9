//! Questions about one value.

use super::holder::Holder;
use super::layout::broken;
use crate::pg::any::Any;
use crate::pg::attempt::attempt;
use crate::pg::memory::Context;
use crate::pg::varlena::Bytes;
use pgrx::IntoDatum;
use pgrx::pg_sys::Datum;
use sketch_core::verify::{self, Likeness};
use sketch_core::{Error, Fault};

/// An error as the columns failure, page, stored_crc, computed_crc and detail.
pub fn describe(error: &Error) -> [Option<Datum>; 5] {
    let (failure, numbers) = match error.fault {
        Fault::Checksum { page, stored, computed } => ("checksum", Some([page as i64, stored.into(), computed.into()])),
        Fault::NewerVersion => ("version", None),
        _ => ("decode", None),
    };
    let number = |place: usize| numbers.map(|numbers| numbers[place]).into_datum();
    [failure.into_datum(), number(0), number(1), number(2), error.message.as_str().into_datum()]
}

sql_function! {
    fn verify(call, bytes: Bytes) {
        let check = || bytes.lend(|bytes| verify::acceptable(bytes, Context::current()));
        let verdict = match bytes.in_place() {
            Some(_) => check(),
            None => attempt(check).map_err(broken).flatten(),
        };
        let [failure, page, _, _, detail] = verdict.as_ref().err().map(describe).unwrap_or_default();
        call.row([verdict.is_ok().into_datum(), failure, page, detail])
    }

    fn likeness(_, damaged: Any, whole: Any) {
        let holder = Holder::of(whole.type_oid());
        let holder = holder.ok_or_else(|| Error::new(Fault::BadParameter, "the copy's type holds no sketch"))?;
        let Some(whole) = whole.bytes() else { return Ok(None) };
        let verdict = whole.lend(|whole| {
            holder.check(whole)?;
            Ok(damaged.bytes().map(|damaged| damaged.lend(|damaged| holder.likeness(damaged, whole))))
        })?;
        Ok(match verdict.unwrap_or(Likeness::Unknown) {
            Likeness::Same => "same".into_datum(),
            Likeness::Unknown => "unknown".into_datum(),
            Likeness::Different => "different".into_datum(),
        })
    }
}
