//! The SQL functions of `bloom`, other than the probe.

use super::generic::{SqlSketch, aggregated, with_stored};
use crate::pg::call::{Call, float8};
use crate::pg::memory::Context;
use pgrx::IntoDatum;
use sketch_core::Result;
use sketch_core::bloom::{self, DEFAULT_CAPACITY, DEFAULT_FP_RATE, Fill, Parameters};

type Bloom = bloom::Bloom<Context>;

#[inline(always)]
fn asked(call: Call, first: usize) -> Result<(f64, f64)> {
    let capacity = call.parameter(first, "capacity")?.map_or(DEFAULT_CAPACITY, float8);
    Ok((capacity, call.parameter(first + 1, "fp_rate")?.map_or(DEFAULT_FP_RATE, float8)))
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
    fn add_argument(&mut self, call: Call, _: usize) -> Result<bool> {
        call.hashed(1)?.map_or(Ok(false), |value| self.add(value).map(|()| true))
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
    fn bloom_estimate(call) {
        Ok(with_stored(call, 0, Fill::of::<Context>)?.map(Fill::estimate).into_datum())
    }

    fn bloom_fp_rate(call) {
        Ok(with_stored(call, 0, Fill::of::<Context>)?.map(|fill| fill.fp_rate).into_datum())
    }

    fn bloom_finish_estimate(call) {
        Ok(aggregated::<Bloom>(call).fill()?.estimate().into_datum())
    }
}
