//! The SQL functions of `hll`.

use super::generic::{SqlSketch, add, add_step, aggregated, decoded, encoded, with_stored};
use crate::pg::any::Any;
use crate::pg::call::{Call, Returned};
use crate::pg::function::Modifiers;
use crate::pg::memory::Context;
use crate::pg::varlena::{self, Bytes};
use pgrx::IntoDatum;
use pgrx::pg_sys::Datum;
use sketch_core::hll::{self, Overlap, Summary, UNSET, check_precision, foreign};
use sketch_core::{Error, Fault, Result, Sketch};

pub type Hll = hll::Hll<Context>;

#[inline(always)]
fn log2m(call: Call, index: usize) -> Result<Option<i32>> {
    call.parameter(index, "log2m")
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
    fn add_argument(&mut self, value: Any, _: Call, _: usize) -> Result<bool> {
        value.hashed()?.map_or(Ok(false), |value| self.add(value).map(|()| true))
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

fn summary(sketch: Bytes) -> Result<Summary> {
    with_stored(sketch, |stored| Summary::of(stored, Context::current())?.countable())
}

fn fold(sketch: Bytes, precision: u8) -> Returned {
    // Most assignments to an hll(p) column change nothing.
    if with_stored(sketch, |stored| hll::stored::precision(&stored.head.header))? == precision {
        return Ok(Some(sketch.datum()));
    }
    let mut sketch = decoded::<Hll>(sketch)?;
    sketch.fold(precision)?;
    encoded(&mut sketch)
}

#[inline(always)]
fn buffer_value(call: Call, state: Option<&mut Hll>, value: Any) -> Option<Datum> {
    let sketch = state?;
    let has_precision = call.arity() == 2 || call.get::<i32>(2)? == i32::from(sketch.precision());
    (has_precision && sketch.try_buffer(value.hashed_in_place()?)).then(|| std::ptr::from_mut(sketch).into())
}

sql_function! {
    fn hll_add(call, sketch: Option<Bytes>, value: Any) {
        let (Some(sketch), Some(_)) = (sketch, value.datum()) else { return add::<Hll>(call, sketch, value) };
        let (value, mut is_written) = (value.hashed()?.expect("the value is not NULL"), false);
        let written = varlena::build(|out| {
            is_written = with_stored(sketch, |stored| hll::stored::add(stored, value, out))?;
            Ok(())
        })?;
        Ok(Some(if is_written { written } else { sketch.datum() }))
    }

    fn hll_add_step(call, state: Option<&mut Hll>, value: Any) unless [buffer_value] {
        add_step(call, state, value)
    }

    fn hll_typmod_in(_, modifiers: Modifiers) {
        let Modifiers(modifiers) = modifiers;
        if modifiers.len() > 4 {
            return Err(Error::new(Fault::BadParameter, format!("hll does not take {} modifiers", modifiers.len()))
                .hint("Write the precision alone, as in hll(14)."));
        }
        // The other three are postgresql-hll's, so that its tables restore.
        let modifier = |index: usize, default| modifiers.get(index).copied().unwrap_or(default);
        foreign::Options::new(modifier(1, 5).into(), modifier(2, -1).into(), modifier(3, 1).into())?;
        Ok(i32::from(check_precision(modifier(0, 0))?).into_datum())
    }

    fn hll_typmod_out(_, typmod: i32) {
        Ok(Some(Datum::from(pgrx::pg_sys::AsPgCStr::as_pg_cstr(&format!("({typmod})")))))
    }

    fn hll_apply_typmod(_, sketch: Bytes, typmod: i32) {
        if typmod < 0 { Ok(Some(sketch.datum())) } else { fold(sketch, check_precision(typmod)?) }
    }

    fn hll_fold(call, sketch: Option<Bytes>) {
        let precision = check_precision(log2m(call, 1)?.expect("log2m is required"))?;
        sketch.map_or(Ok(None), |sketch| fold(sketch, precision))
    }

    fn hll_estimate(_, sketch: Bytes) {
        Ok(summary(sketch)?.estimate().into_datum())
    }

    fn hll_finish_estimate(_, state: Option<&mut Hll>) {
        Ok(aggregated(state, Hll::summary).countable()?.estimate().into_datum())
    }

    fn hll_bounds(call, sketch: Bytes, confidence: f64) {
        let bounds = summary(sketch)?.bounds(confidence)?;
        call.row([bounds.estimate, bounds.lower, bounds.upper].map(i64::into_datum))
    }

    fn hll_overlap(call, first: Bytes, second: Bytes, confidence: f64) {
        let overlap = Overlap::of::<Context>(decoded(first)?, decoded(second)?, confidence)?;
        call.row([
            overlap.only_first.into_datum(),
            overlap.only_second.into_datum(),
            overlap.common.into_datum(),
            overlap.jaccard().into_datum(),
            overlap.common_lower.into_datum(),
            overlap.common_upper.into_datum(),
        ])
    }

    fn hll_compare(call, sketch: Bytes, exact: i64, confidence: f64) {
        let summary = summary(sketch)?;
        if exact < 0 {
            return Err(Error::new(Fault::BadParameter, format!("an exact count cannot be {exact}"))
                .hint("Pass the result of count(DISTINCT ...)."));
        }
        let bounds = summary.bounds(confidence)?;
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
