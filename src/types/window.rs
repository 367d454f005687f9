//! The moving-aggregate form of `hll_merge_agg` and `hll_estimate_agg`.

use super::generic::encoded;
use super::hll::Hll;
use crate::pg::call::pointer;
use crate::pg::memory::Context;
use crate::pg::varlena::Bytes;
use pgrx::IntoDatum;
use sketch_core::{Result, Sketch};

type Window = sketch_core::window::Window<Hll, Context>;

fn frame(window: Option<&mut Window>) -> Result<Hll> {
    let memory = Context::current();
    window.map_or(Ok(Hll::unset(memory)), |window| window.merged(memory))
}

sql_function! {
    fn hll_window_push(call, window: Option<&mut Window>, sketch: Option<Bytes>) {
        let window = call.state_or(window, |memory| Ok(Window::new(memory)))?;
        match sketch {
            Some(sketch) => sketch.lend(|bytes| window.push(Some(bytes)))?,
            None => window.push(None)?,
        }
        pointer(window)
    }

    fn hll_window_pop(_, window: Option<&mut Window>) {
        let Some(window) = window else { return Ok(None) };
        window.pop()?;
        pointer(window)
    }

    fn hll_window_finish(_, window: Option<&mut Window>) {
        encoded(&mut frame(window)?)
    }

    fn hll_window_finish_estimate(_, window: Option<&mut Window>) {
        Ok(frame(window)?.summary().countable()?.estimate().into_datum())
    }
}
