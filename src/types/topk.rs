//! The SQL functions of `topk`.

use super::generic::{SqlSketch, with_stored};
use crate::pg::any::Any;
use crate::pg::call::{Call, pointer};
use crate::pg::function::Texts;
use crate::pg::label::Labeller;
use crate::pg::memory::Context;
use crate::pg::value::{append_utf8, server_text};
use crate::pg::varlena::Bytes;
use pgrx::IntoDatum;
use pgrx::pg_sys::Datum;
use sketch_core::class::{Class, Symbol};
use sketch_core::envelope::Stored;
use sketch_core::hash::{Hashed, Identity, xxh3};
use sketch_core::topk::stored::{Item, for_each_item, totals};
use sketch_core::topk::{self, UNSET, check_k};
use sketch_core::{Error, Fault, Result, Sketch, Vec};

/// A summary, and the way to write the values added to it as text.
struct Topk {
    summary: topk::Topk<Context>,
    labeller: Option<Labeller>,
}

impl Sketch<Context> for Topk {
    fn unset(memory: Context) -> Self {
        Self { summary: Sketch::unset(memory), labeller: None }
    }

    fn merge(&mut self, other: &mut Self) -> Result<()> {
        self.labeller = self.labeller.or(other.labeller);
        self.summary.merge(&mut other.summary)
    }

    fn merge_stored(&mut self, stored: &Stored) -> Result<()> {
        self.summary.merge_stored(stored)
    }

    fn encode(&mut self, out: &mut Vec<u8, Context>) -> Result<()> {
        if let Some(labeller) = self.labeller {
            // SAFETY: raw labels come from one argument of one function, for which the labeller was made.
            unsafe { labeller.with_writer(|write_text| self.summary.make_labels_text(write_text)) };
        }
        self.summary.encode(out)
    }
}

#[inline(always)]
fn k(call: Call, index: usize) -> Result<Option<i32>> {
    call.parameter(index, "k")
}

impl SqlSketch for Topk {
    const PARAMETERS: usize = 1;

    fn with_parameters(call: Call, first: usize, memory: Context) -> Result<Self> {
        Ok(Self { summary: topk::Topk::new(k(call, first)?.map_or(Ok(UNSET), check_k)?, memory), labeller: None })
    }

    #[inline(always)]
    fn has_parameters(&self, call: Call, first: usize) -> Result<bool> {
        Ok(k(call, first)? == Some(self.summary.k() as i32))
    }

    #[inline(always)]
    fn add_argument(&mut self, value: Any, call: Call, weight_at: usize) -> Result<bool> {
        let weight = if call.arity() > weight_at { call.get(weight_at) } else { Some(1) };
        let (Some(hashed), Some(weight)) = (value.hashed()?, weight) else { return Ok(false) };
        if self.labeller.is_none() {
            self.labeller = Some(value.labeller()?);
        }
        value.with_raw(|raw| self.summary.add(hashed, weight, raw).map(|()| true))
    }
}

sketch_functions! { Topk:
    topk_in = input,
    topk_recv = receive,
    topk_from_bytea = from_bytea,
    topk_empty = empty,
    topk_add = add,
    topk_merge = merge,
    topk_add_step = add_step,
    topk_merge_step = merge_step,
    topk_combine = combine,
    topk_serialize = serialize,
    topk_deserialize = deserialize,
    topk_finish = finish,
}

/// The count is the lower bound: a frequent value gets its counter early, and is then counted exactly.
fn fields(item: Item) -> [Option<Datum>; 4] {
    let [lower, upper] = [item.lower, item.upper].map(|count| (count as i64).into_datum());
    [Some(server_text(item.label)), lower, lower, upper]
}

sql_function! {
    fn topk_add_abridged_step(call, state: Option<&mut Topk>, value: Any) {
        let sketch = call.state_or(state, |memory| Topk::with_parameters(call, 2, memory))?;
        let Some(hashed) = value.hashed()? else { return pointer(sketch) };
        if sketch.labeller.is_none() {
            sketch.labeller = Some(value.labeller()?);
        }
        value.with_raw(|raw| match raw.len() {
            ..=topk::LONGEST_UNABRIDGED => sketch.summary.add(hashed, 1, raw),
            _ => sketch.summary.add_abridged(hashed, &value.text()?),
        })?;
        pointer(sketch)
    }

    fn topk_add_each_step(call, state: Option<&mut Topk>, words: Option<Texts>) {
        let sketch = call.state_or(state, |memory| Topk::with_parameters(call, 2, memory))?;
        sketch.labeller = Some(*call.cached(|_| Ok(Labeller::new(pgrx::pg_sys::TEXTOID)))?);
        let (mut utf8, identity) = (Vec::new_in(Context::current()), Identity::plain(Class::of(Symbol::Text)));
        for word in words.iter().flat_map(|words| words.iter().flatten()) {
            utf8.clear();
            append_utf8(word, &mut utf8);
            sketch.summary.add(Hashed { hash: xxh3(&utf8), identity }, 1, word)?;
        }
        pointer(sketch)
    }

    fn topk_items(call, sketch: Option<Bytes>, n: Option<i32>) {
        let mut remaining = n.unwrap_or(i32::MAX);
        if remaining < 0 {
            return Err(Error::new(Fault::BadParameter, format!("cannot list {remaining} items"))
                .hint("Leave n out to list them all."));
        }
        let mut rows = call.rows();
        let Some(sketch) = sketch else { return Ok(None) };
        with_stored(sketch, |stored| {
            for_each_item(totals(&stored.head.header)?, &stored.payload(Context::current()), |item| {
                if remaining > 0 {
                    remaining -= 1;
                    rows.push(fields(item));
                }
            })
        })?;
        Ok(None)
    }

    fn topk_frequency(call, sketch: Bytes, value: Any) {
        let hashed = value.hashed()?.expect("the function is declared STRICT");
        let unpadded = value.unpadded_hashes()?;
        call.row(with_stored(sketch, |stored| {
            let totals = totals(&stored.head.header)?;
            stored.head.header.identity.check_probe(hashed.identity)?;
            let (mut listed, mut upper) = (None, totals.unlisted);
            for_each_item(totals, &stored.payload(Context::current()), |item| {
                if item.hash == hashed.hash {
                    listed = Some(fields(item));
                } else if unpadded.iter().any(|other| other.hash == item.hash) {
                    upper = upper.max(item.upper);
                }
            })?;
            // As text the value may never have been added, and as a char(n) it was: the bounds hold for both.
            let unlisted = || Ok(fields(Item { hash: 0, lower: 0, upper, label: &value.text()? }));
            listed.map_or_else(unlisted, Ok)
        })?)
    }

    fn topk_total(_, sketch: Bytes) {
        Ok((with_stored(sketch, |stored| totals(&stored.head.header))?.weight as i64).into_datum())
    }
}
