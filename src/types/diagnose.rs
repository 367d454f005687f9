//! What reconciliation and diagnosis ask of values and sketches.

use super::generic::with_stored;
use crate::pg::call::pointer;
use crate::pg::memory::Context;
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
    fn exact_count_step(call) {
        let state = call.state_or(|memory| Ok(ExactCount { values: ExactSet::new(memory), memory }))?;
        let memory = state.memory;
        match call.canonical(1)? {
            Some(value) if !state.values.insert(value, |bytes| memory.has_hash_room(bytes)) => Err(out_of_room()),
            _ => pointer(state),
        }
    }

    fn exact_count_finish(call) {
        Ok(call.state::<ExactCount>(0).map_or(0, |state| state.values.count() as i64).into_datum())
    }

    fn hll_is_plausible(call) {
        Ok(with_stored(call, 0, |stored| Ok(Summary::of(stored, Context::current())?.is_plausible()))?.into_datum())
    }

    fn topk_agree(call) {
        let agrees = with_stored(call, 0, |first| with_stored(call, 1, |second| agree(first, second, Context::current())))?;
        Ok(agrees.flatten().into_datum())
    }
}
