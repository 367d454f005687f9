//! The SQL functions of `hll`.

use super::generic::{SqlSketch, add, add_step, aggregated, decoded, encoded, with_stored};
use crate::pg::call::{Call, Returned, float8};
use crate::pg::memory::Context;
use crate::pg::varlena;
use pgrx::IntoDatum;
use pgrx::pg_sys::Datum;
use sketch_core::hll::{self, Overlap, Summary, UNSET, check_precision, foreign};
use sketch_core::{Error, Fault, Result, Sketch};

pub type Hll = hll::Hll<Context>;

#[inline(always)]
fn log2m(call: Call, index: usize) -> Result<Option<i32>> {
    Ok(call.parameter(index, "log2m")?.map(|datum| datum.value() as i32))
}

impl SqlSketch for Hll {
    const PARAMETERS: usize = 1;

    fn with_parameters(call: Call, first: usize, memory: Context) -> Result<Self> {
        Ok(Self::new(log2m(call, first)?.map_or(Ok(UNSET), check_precision)?, memory))
    }

    #[inline(always)]
    fn has_parameters(&self, call: Call, first: usize) -> Result<bool> {
        Ok(log2m(call, first)? == Some(self.precision().into()))
    }

    #[inline(always)]
    fn add_argument(&mut self, call: Call, _: usize) -> Result<bool> {
        call.hashed(1)?.map_or(Ok(false), |value| self.add(value).map(|()| true))
    }

    fn accept(bytes: &[u8], typmod: i32) -> Returned {
        let (memory, is_foreign) = (Context::current(), foreign::is_foreign(bytes));
        let mut sketch = if is_foreign { foreign::read(bytes, memory)? } else { Self::validate(bytes, memory)? };
        if typmod >= 0 && typmod != i32::from(sketch.precision()) {
            sketch.fold(check_precision(typmod)?)?;
        } else if !is_foreign {
            return varlena::copy_of(bytes).map(Some);
        }
        encoded(&mut sketch)
    }
}

sketch_functions! { Hll:
    hll_in = input,
    hll_recv = receive,
    hll_from_bytea = from_bytea,
    hll_empty = empty,
    hll_merge = merge,
    hll_merge_step = merge_step,
    hll_combine = combine,
    hll_serialize = serialize,
    hll_deserialize = deserialize,
    hll_finish = finish,
}

fn summary(call: Call) -> Result<Summary> {
    Ok(with_stored(call, 0, |stored| Summary::of(stored, Context::current())?.countable())?
        .expect("the function is declared STRICT"))
}

fn fold(call: Call, precision: u8) -> Returned {
    // Most assignments to an hll(p) column change nothing.
    if with_stored(call, 0, |stored| hll::stored::precision(&stored.head.header))? == Some(precision) {
        return Ok(call.datum(0));
    }
    decoded::<Hll>(call, 0)?.map_or(Ok(None), |mut sketch| {
        sketch.fold(precision)?;
        encoded(&mut sketch)
    })
}

#[inline(always)]
fn buffer_value(call: Call) -> Option<Datum> {
    let sketch = call.state::<Hll>(0)?;
    let has_precision = call.arity() == 2 || call.datum(2)?.value() as i32 == i32::from(sketch.precision());
    (has_precision && sketch.try_buffer(call.hashed_in_place(1)?)).then(|| call.datum(0))?
}

sql_function! {
    fn hll_add(call) {
        let (Some(sketch), Some(_)) = (call.datum(0), call.datum(1)) else { return add::<Hll>(call) };
        let (value, mut is_written) = (call.hashed(1)?.expect("the value is not NULL"), false);
        let written = varlena::build(|out| {
            is_written = with_stored(call, 0, |stored| hll::stored::add(stored, value, out))? == Some(true);
            Ok(())
        })?;
        Ok(Some(if is_written { written } else { sketch }))
    }

    fn hll_add_step(call) unless [buffer_value] {
        add_step::<Hll>(call)
    }

    fn hll_typmod_in(call) {
        let modifiers = call.type_modifiers();
        if modifiers.len() > 4 {
            return Err(Error::new(Fault::BadParameter, format!("hll does not take {} modifiers", modifiers.len()))
                .hint("Write the precision alone, as in hll(14)."));
        }
        // The other three are postgresql-hll's, so that its tables restore.
        let modifier = |index: usize, default| modifiers.get(index).copied().unwrap_or(default);
        foreign::Options::new(modifier(1, 5).into(), modifier(2, -1).into(), modifier(3, 1).into())?;
        Ok(i32::from(check_precision(modifier(0, 0))?).into_datum())
    }

    fn hll_typmod_out(call) {
        Ok(Some(Datum::from(pgrx::pg_sys::AsPgCStr::as_pg_cstr(&format!("({})", call.required(0).value() as i32)))))
    }

    fn hll_apply_typmod(call) {
        match call.required(1).value() as i32 {
            ..0 => Ok(call.datum(0)),
            typmod => fold(call, check_precision(typmod)?),
        }
    }

    fn hll_fold(call) {
        fold(call, check_precision(log2m(call, 1)?.expect("log2m is required"))?)
    }

    fn hll_estimate(call) {
        Ok(summary(call)?.estimate().into_datum())
    }

    fn hll_finish_estimate(call) {
        Ok(aggregated::<Hll>(call).summary().countable()?.estimate().into_datum())
    }

    fn hll_bounds(call) {
        let bounds = summary(call)?.bounds(float8(call.required(1)))?;
        call.row([bounds.estimate, bounds.lower, bounds.upper].map(i64::into_datum))
    }

    fn hll_overlap(call) {
        let (Some(first), Some(second)) = (decoded(call, 0)?, decoded(call, 1)?) else { return Ok(None) };
        let overlap = Overlap::of::<Context>(first, second, float8(call.required(2)))?;
        call.row([
            overlap.only_first.into_datum(),
            overlap.only_second.into_datum(),
            overlap.common.into_datum(),
            overlap.jaccard().into_datum(),
            overlap.common_lower.into_datum(),
            overlap.common_upper.into_datum(),
        ])
    }

    fn hll_compare(call) {
        let (summary, exact) = (summary(call)?, call.required(1).value() as i64);
        if exact < 0 {
            return Err(Error::new(Fault::BadParameter, format!("an exact count cannot be {exact}"))
                .hint("Pass the result of count(DISTINCT ...)."));
        }
        let bounds = summary.bounds(float8(call.required(2)))?;
        let error = bounds.estimate as f64 - exact as f64;
        call.row([
            exact.into_datum(),
            bounds.estimate.into_datum(),
            if error == 0.0 { 0.0 } else { error / exact as f64 }.into_datum(),
            (error / summary.standard_error(exact as f64)).into_datum(),
            (bounds.lower..=bounds.upper).contains(&exact).into_datum(),
        ])
    }
}
