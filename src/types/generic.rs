//! The functions and aggregates that every sketch type has.

use crate::pg::call::{Call, Returned, pointer};
use crate::pg::memory::Context;
use crate::pg::varlena;
use sketch_core::envelope::Stored;
use sketch_core::{Error, Fault, Result, Sketch};

/// What a type adds to its algorithm to be used from SQL.
pub trait SqlSketch: Sketch<Context> + 'static {
    /// How many parameters its add aggregate takes at most.
    const PARAMETERS: usize;

    /// An empty sketch with the parameters that start at argument `first`, or the defaults for any left out.
    fn with_parameters(call: Call, first: usize, memory: Context) -> Result<Self>;

    /// Whether this sketch has the parameters that start at argument `first`.
    fn has_parameters(&self, call: Call, first: usize) -> Result<bool>;

    /// Adds the value that is the second argument, with its weight if the type has one. Returns whether there was one.
    fn add_argument(&mut self, call: Call, weight_at: usize) -> Result<bool>;

    /// Makes a checked value from bytes that come from outside, for a column with this type modifier.
    fn accept(bytes: &[u8], _typmod: i32) -> Returned {
        Self::validate(bytes, Context::current())?;
        varlena::copy_of(bytes).map(Some)
    }
}

/// Exports the generic functions for one type, under the given names.
macro_rules! sketch_functions {
    ($sketch:ty: $($name:ident = $generic:ident,)*) => {
        sql_function! { $(fn $name(call) { $crate::types::generic::$generic::<$sketch>(call) })* }
    };
}

/// Lends a sketch argument, checked, to `read`, unless it is NULL.
#[inline(always)]
pub fn with_stored<R>(call: Call, index: usize, read: impl FnOnce(&Stored) -> Result<R>) -> Result<Option<R>> {
    call.with_bytes(index, |bytes| read(&Stored::open::<Context>(bytes)?))
}

pub fn decoded<S: SqlSketch>(call: Call, index: usize) -> Result<Option<S>> {
    call.with_bytes(index, |bytes| S::decode(bytes, Context::current()))
}

pub fn encoded(sketch: &mut impl SqlSketch) -> Returned {
    varlena::build(|out| sketch.encode(out)).map(Some)
}

fn typmod(call: Call) -> i32 {
    call.datum(2).map_or(-1, |typmod| typmod.value() as i32)
}

pub fn input<S: SqlSketch>(call: Call) -> Returned {
    S::accept(&super::io::from_hex(call.cstring(0))?, typmod(call))
}

pub fn receive<S: SqlSketch>(call: Call) -> Returned {
    S::accept(call.received(), typmod(call))
}

pub fn from_bytea<S: SqlSketch>(call: Call) -> Returned {
    Ok(call.with_bytes(0, |bytes| S::accept(bytes, -1))?.flatten())
}

pub fn empty<S: SqlSketch>(call: Call) -> Returned {
    encoded(&mut S::with_parameters(call, 0, Context::current())?)
}

pub fn add<S: SqlSketch>(call: Call) -> Returned {
    let mut sketch = match decoded::<S>(call, 0)? {
        Some(sketch) => sketch,
        None => S::with_parameters(call, call.arity(), Context::current())?,
    };
    if sketch.add_argument(call, 2)? { encoded(&mut sketch) } else { Ok(call.datum(0)) }
}

pub fn merge<S: SqlSketch>(call: Call) -> Returned {
    let mut merged = S::unset(Context::current());
    let first = with_stored(call, 0, |stored| merged.merge_stored(stored))?;
    let second = with_stored(call, 1, |stored| merged.merge_stored(stored))?;
    if first.or(second).is_some() { encoded(&mut merged) } else { Ok(None) }
}

#[inline(always)]
pub fn add_step<S: SqlSketch>(call: Call) -> Returned {
    let sketch = call.state_or(move |memory| S::with_parameters(call, 2, memory))?;
    if call.arity() > 2 && !sketch.has_parameters(call, 2)? {
        return Err(parameters_vary());
    }
    sketch.add_argument(call, 2 + S::PARAMETERS)?;
    pointer(sketch)
}

pub fn merge_step<S: SqlSketch>(call: Call) -> Returned {
    let sketch = call.state_or(|memory| Ok(S::unset(memory)))?;
    with_stored(call, 1, |stored| sketch.merge_stored(stored))?;
    pointer(sketch)
}

pub fn combine<S: SqlSketch>(call: Call) -> Returned {
    // The second state lives in short-lived memory, so even the first one is merged, not adopted.
    let Some(part) = call.state::<S>(1) else { return Ok(call.datum(0)) };
    let sketch = call.state_or(|memory| Ok(S::unset(memory)))?;
    sketch.merge(part)?;
    pointer(sketch)
}

pub fn serialize<S: SqlSketch>(call: Call) -> Returned {
    call.state::<S>(0).map(|sketch| varlena::build(|out| sketch.encode_partial(out))).transpose()
}

pub fn deserialize<S: SqlSketch>(call: Call) -> Returned {
    let memory = Context::current();
    call.with_bytes(0, |bytes| S::decode_partial(bytes, memory))?.map_or(Ok(None), |part| pointer(memory.keep(part)))
}

/// An aggregate's sketch. One that saw no rows has no state.
pub fn aggregated<S: SqlSketch>(call: Call) -> &'static mut S {
    call.state(0).unwrap_or_else(|| Context::current().keep(S::unset(Context::current())))
}

pub fn finish<S: SqlSketch>(call: Call) -> Returned {
    encoded(aggregated::<S>(call))
}

#[cold]
fn parameters_vary() -> Error {
    Error::new(Fault::BadParameter, "a sketch's parameters must be the same in every row of its group")
        .hint("Pass constants, or columns that the query groups by.")
}
