//! What reconciliation and diagnosis ask of values and sketches.

use super::generic::with_stored;
use crate::pg::any::Any;
use crate::pg::call::pointer;
use crate::pg::memory::Context;
use crate::pg::varlena::Bytes;
use pgrx::IntoDatum;
use sketch_core::exact::ExactSet;
use sketch_core::hll::Summary;
use sketch_core::topk::agreement::agree;
use sketch_core::{Error, Fault};

struct ExactCount {
    values: ExactSet<Context>,
    /// Shared by all the groups of the aggregation.
    memory: Context,
}

#[cold]
fn out_of_room() -> Error {
    Error::new(Fault::Limit, "the distinct values do not fit in memory").hint("Use count(DISTINCT ...), which spills.")
}

sql_function! {
    fn exact_count_step(call, state: Option<&mut ExactCount>, value: Any) {
        let state = call.state_or(state, |memory| Ok(ExactCount { values: ExactSet::new(memory), memory }))?;
        let memory = state.memory;
        match value.with_canonical(|value| state.values.insert(value, |bytes| memory.has_hash_room(bytes)))? {
            Some(false) => Err(out_of_room()),
            _ => pointer(state),
        }
    }

    fn exact_count_finish(_, state: Option<&mut ExactCount>) {
        Ok(state.map_or(0, |state| state.values.count() as i64).into_datum())
    }

    fn hll_is_plausible(_, sketch: Bytes) {
        Ok(with_stored(sketch, |stored| Summary::of(stored, Context::current()))?.is_plausible().into_datum())
    }

    fn topk_agree(_, a: Bytes, b: Bytes) {
        Ok(with_stored(a, |a| with_stored(b, |b| agree(a, b, Context::current())))?.into_datum())
    }
}
