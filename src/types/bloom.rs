//! The SQL functions of `bloom`, other than the probe.

use super::generic::{SqlSketch, aggregated, with_stored};
use crate::pg::any::Any;
use crate::pg::call::Call;
use crate::pg::memory::Context;
use crate::pg::varlena::Bytes;
use pgrx::IntoDatum;
use sketch_core::Result;
use sketch_core::bloom::{self, DEFAULT_CAPACITY, DEFAULT_FP_RATE, Fill, Parameters};

type Bloom = bloom::Bloom<Context>;

#[inline(always)]
fn asked(call: Call, first: usize) -> Result<(f64, f64)> {
    let capacity = call.parameter(first, "capacity")?.unwrap_or(DEFAULT_CAPACITY);
    Ok((capacity, call.parameter(first + 1, "fp_rate")?.unwrap_or(DEFAULT_FP_RATE)))
}

impl SqlSketch for Bloom {
    const PARAMETERS: usize = 2;

    fn with_parameters(call: Call, first: usize, memory: Context) -> Result<Self> {
        let (capacity, fp_rate) = asked(call, first)?;
        Ok(Self::new(Parameters::new(capacity, fp_rate)?, memory))
    }

    #[inline(always)]
    fn has_parameters(&self, call: Call, first: usize) -> Result<bool> {
        let (capacity, fp_rate) = asked(call, first)?;
        Ok(self.parameters().were_asked_as(capacity, fp_rate))
    }

    #[inline(always)]
    fn add_argument(&mut self, value: Any, _: Call, _: usize) -> Result<bool> {
        value.hashed()?.map_or(Ok(false), |value| self.add(value).map(|()| true))
    }
}

sketch_functions! { Bloom:
    bloom_in = input,
    bloom_recv = receive,
    bloom_from_bytea = from_bytea,
    bloom_empty = empty,
    bloom_add = add,
    bloom_merge = merge,
    bloom_add_step = add_step,
    bloom_merge_step = merge_step,
    bloom_combine = combine,
    bloom_serialize = serialize,
    bloom_deserialize = deserialize,
    bloom_finish = finish,
}

sql_function! {
    fn bloom_estimate(_, sketch: Bytes) {
        Ok(with_stored(sketch, Fill::of::<Context>)?.estimate().into_datum())
    }

    fn bloom_fp_rate(_, sketch: Bytes) {
        Ok(with_stored(sketch, Fill::of::<Context>)?.fp_rate.into_datum())
    }

    fn bloom_finish_estimate(_, state: Option<&mut Bloom>) {
        Ok(aggregated(state, Bloom::fill)?.estimate().into_datum())
    }
}
