//! Questions about one value.

use super::holder::Holder;
use super::layout::broken;
use crate::pg::attempt::attempt;
use crate::pg::memory::Context;
use crate::pg::varlena;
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
    fn verify(call) {
        let check = || call.with_bytes(0, |bytes| verify::acceptable(bytes, Context::current()));
        // SAFETY: the argument is declared as bytea.
        let verdict = match unsafe { varlena::in_place(call.required(0)) } {
            Some(_) => check(),
            None => attempt(check).map_err(broken).flatten(),
        };
        let [failure, page, _, _, detail] = verdict.as_ref().err().map(describe).unwrap_or_default();
        call.row([verdict.is_ok().into_datum(), failure, page, detail])
    }

    fn likeness(call) {
        let holder = Holder::of(call.arg_type(1));
        let holder = holder.ok_or_else(|| Error::new(Fault::BadParameter, "the copy's type holds no sketch"))?;
        let verdict = call.with_bytes(1, |whole| {
            holder.check(whole)?;
            call.with_bytes(0, |damaged| Ok(holder.likeness(damaged, whole)))
        })?;
        Ok(verdict.and_then(|verdict| match verdict.unwrap_or(Likeness::Unknown) {
            Likeness::Same => "same".into_datum(),
            Likeness::Unknown => "unknown".into_datum(),
            Likeness::Different => "different".into_datum(),
        }))
    }
}
