//! The moving-aggregate form of `hll_merge_agg` and `hll_estimate_agg`.

use super::generic::encoded;
use super::hll::Hll;
use crate::pg::call::{Call, pointer};
use crate::pg::memory::Context;
use pgrx::IntoDatum;
use sketch_core::{Result, Sketch};

type Window = sketch_core::window::Window<Hll, Context>;

fn frame(call: Call) -> Result<Hll> {
    let memory = Context::current();
    call.state::<Window>(0).map_or(Ok(Hll::unset(memory)), |window| window.merged(memory))
}

sql_function! {
    fn hll_window_push(call) {
        let window = call.state_or(|memory| Ok(Window::new(memory)))?;
        if call.with_bytes(1, |bytes| window.push(Some(bytes)))?.is_none() {
            window.push(None)?;
        }
        pointer(window)
    }

    fn hll_window_pop(call) {
        let Some(window) = call.state::<Window>(0) else { return Ok(None) };
        window.pop()?;
        pointer(window)
    }

    fn hll_window_finish(call) {
        encoded(&mut frame(call)?)
    }

    fn hll_window_finish_estimate(call) {
        Ok(frame(call)?.summary().countable()?.estimate().into_datum())
    }
}
