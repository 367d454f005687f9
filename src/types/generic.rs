//! The functions and aggregates that every sketch type has.

use crate::pg::any::Any;
use crate::pg::call::{Call, Returned, boxed, pointer};
use crate::pg::function::Message;
use crate::pg::memory::Context;
use crate::pg::varlena::{self, Bytes};
use pgrx::pg_sys::Oid;
use sketch_core::envelope::Stored;
use sketch_core::{Error, Fault, Result, Sketch};
use std::ffi::CStr;

/// What a type adds to its algorithm to be used from SQL.
pub trait SqlSketch: Sketch<Context> + 'static {
    /// How many parameters its add aggregate takes at most.
    const PARAMETERS: usize;

    /// An empty sketch with the parameters that start at argument `first`, or the defaults for any left out.
    fn with_parameters(call: Call, first: usize, memory: Context) -> Result<Self>;

    /// Whether this sketch has the parameters that start at argument `first`.
    fn has_parameters(&self, call: Call, first: usize) -> Result<bool>;

    /// Adds a value, with the weight at argument `weight_at` if the type has one. Returns whether there was a value.
    fn add_argument(&mut self, value: Any, call: Call, weight_at: usize) -> Result<bool>;

    /// Makes a checked value from bytes that come from outside, for a column with this type modifier.
    fn accept(bytes: &[u8], _typmod: i32) -> Returned {
        Self::validate(bytes, Context::current())?;
        varlena::copy_of(bytes).map(Some)
    }
}

/// Exports the generic functions for one type, under the given names.
macro_rules! sketch_functions {
    ($sketch:ty: $($name:ident = $generic:ident,)*) => {
        sql_function! { $($name = $crate::types::generic::$generic::<$sketch>;)* }
    };
}

/// Lends a sketch, checked, to `read`.
#[inline(always)]
pub fn with_stored<R>(sketch: Bytes, read: impl FnOnce(&Stored) -> Result<R>) -> Result<R> {
    sketch.lend(|bytes| read(&Stored::open::<Context>(bytes)?))
}

pub fn decoded<S: SqlSketch>(sketch: Bytes) -> Result<S> {
    sketch.lend(|bytes| S::decode(bytes, Context::current()))
}

pub fn encoded(sketch: &mut impl SqlSketch) -> Returned {
    varlena::build(|out| sketch.encode(out)).map(Some)
}

pub fn input<S: SqlSketch>(_: Call, text: &CStr, _: Option<Oid>, typmod: Option<i32>) -> Returned {
    S::accept(&super::io::from_hex(text)?, typmod.unwrap_or(-1))
}

pub fn receive<S: SqlSketch>(_: Call, message: Message, _: Option<Oid>, typmod: Option<i32>) -> Returned {
    S::accept(message.0, typmod.unwrap_or(-1))
}

pub fn from_bytea<S: SqlSketch>(_: Call, bytes: Bytes) -> Returned {
    bytes.lend(|bytes| S::accept(bytes, -1))
}

pub fn empty<S: SqlSketch>(call: Call) -> Returned {
    encoded(&mut S::with_parameters(call, 0, Context::current())?)
}

pub fn add<S: SqlSketch>(call: Call, stored: Option<Bytes>, value: Any) -> Returned {
    let mut sketch = stored.map_or_else(|| S::with_parameters(call, call.arity(), Context::current()), decoded)?;
    if sketch.add_argument(value, call, 2)? { encoded(&mut sketch) } else { Ok(stored.map(Bytes::datum)) }
}

pub fn merge<S: SqlSketch>(_: Call, first: Option<Bytes>, second: Option<Bytes>) -> Returned {
    let mut merged = S::unset(Context::current());
    for part in [first, second].into_iter().flatten() {
        with_stored(part, |stored| merged.merge_stored(stored))?;
    }
    if first.or(second).is_some() { encoded(&mut merged) } else { Ok(None) }
}

#[inline(always)]
pub fn add_step<S: SqlSketch>(call: Call, state: Option<&mut S>, value: Any) -> Returned {
    let sketch = call.state_or(state, move |memory| S::with_parameters(call, 2, memory))?;
    if call.arity() > 2 && !sketch.has_parameters(call, 2)? {
        return Err(parameters_vary());
    }
    sketch.add_argument(value, call, 2 + S::PARAMETERS)?;
    pointer(sketch)
}

pub fn merge_step<S: SqlSketch>(call: Call, state: Option<&mut S>, part: Option<Bytes>) -> Returned {
    let sketch = call.state_or(state, |memory| Ok(S::unset(memory)))?;
    if let Some(part) = part {
        with_stored(part, |stored| sketch.merge_stored(stored))?;
    }
    pointer(sketch)
}

pub fn combine<S: SqlSketch>(call: Call, state: Option<&mut S>, part: Option<&mut S>) -> Returned {
    // The second state lives in short-lived memory, so even the first one is merged, not adopted.
    let Some(part) = part else { return state.map_or(Ok(None), pointer) };
    let sketch = call.state_or(state, |memory| Ok(S::unset(memory)))?;
    sketch.merge(part)?;
    pointer(sketch)
}

pub fn serialize<S: SqlSketch>(_: Call, sketch: &mut S) -> Returned {
    varlena::build(|out| sketch.encode_partial(out)).map(Some)
}

pub fn deserialize<S: SqlSketch>(_: Call, part: Bytes) -> Returned {
    boxed(part.lend(|bytes| S::decode_partial(bytes, Context::current()))?)
}

/// Lends `read` an aggregate's sketch. One that saw no rows has no state.
pub fn aggregated<S: SqlSketch, R>(state: Option<&mut S>, read: impl FnOnce(&mut S) -> R) -> R {
    match state {
        Some(sketch) => read(sketch),
        None => read(&mut S::unset(Context::current())),
    }
}

pub fn finish<S: SqlSketch>(_: Call, state: Option<&mut S>) -> Returned {
    aggregated(state, encoded)
}

#[cold]
fn parameters_vary() -> Error {
    Error::new(Fault::BadParameter, "a sketch's parameters must be the same in every row of its group")
        .hint("Pass constants, or columns that the query groups by.")
}
