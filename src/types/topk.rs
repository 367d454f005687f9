//! The SQL functions of `topk`.

use super::generic::{SqlSketch, with_stored};
use crate::pg::call::{Call, pointer};
use crate::pg::label::Labeller;
use crate::pg::memory::Context;
use crate::pg::value::{append_utf8, server_text};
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
            labeller.with_writer(|write_text| self.summary.make_labels_text(write_text));
        }
        self.summary.encode(out)
    }
}

#[inline(always)]
fn k(call: Call, index: usize) -> Result<Option<i32>> {
    Ok(call.parameter(index, "k")?.map(|datum| datum.value() as i32))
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
    fn add_argument(&mut self, call: Call, weight_at: usize) -> Result<bool> {
        let weight = if call.arity() > weight_at { call.datum(weight_at).map(|it| it.value() as i64) } else { Some(1) };
        let (Some(value), Some(weight)) = (call.hashed(1)?, weight) else { return Ok(false) };
        if self.labeller.is_none() {
            self.labeller = Some(*call.labeller(1)?);
        }
        call.with_raw(1, |raw| self.summary.add(value, weight, raw).map(|()| true))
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
    fn topk_add_abridged_step(call) {
        let sketch = call.state_or(|memory| Topk::with_parameters(call, 2, memory))?;
        let Some(value) = call.hashed(1)? else { return pointer(sketch) };
        let labeller = match sketch.labeller {
            Some(known) => known,
            None => *sketch.labeller.insert(*call.labeller(1)?),
        };
        call.with_raw(1, |raw| {
            if raw.len() <= topk::LONGEST_UNABRIDGED {
                return sketch.summary.add(value, 1, raw);
            }
            let mut text = Vec::new_in(Context::current());
            labeller.with_writer(|write_text| write_text(raw, &mut text));
            sketch.summary.add_abridged(value, &text)
        })?;
        pointer(sketch)
    }

    fn topk_add_each_step(call) {
        let sketch = call.state_or(|memory| Topk::with_parameters(call, 2, memory))?;
        sketch.labeller = Some(*call.cached(|_| Ok(Labeller::new(pgrx::pg_sys::TEXTOID)))?);
        let mut utf8 = Vec::new_in(Context::current());
        call.for_each_text(1, |word| {
            utf8.clear();
            append_utf8(word, &mut utf8);
            sketch.summary.add(Hashed { hash: xxh3(&utf8), identity: Identity::plain(Class::of(Symbol::Text)) }, 1, word)
        })?;
        pointer(sketch)
    }

    fn topk_items(call) {
        let mut remaining = call.datum(1).map_or(i32::MAX, |n| n.value() as i32);
        if remaining < 0 {
            return Err(Error::new(Fault::BadParameter, format!("cannot list {remaining} items"))
                .hint("Leave n out to list them all."));
        }
        let mut rows = call.rows();
        with_stored(call, 0, |stored| {
            for_each_item(totals(&stored.head.header)?, &stored.payload(Context::current()), |item| {
                if remaining > 0 {
                    remaining -= 1;
                    rows.push(fields(item));
                }
            })
        })?;
        Ok(None)
    }

    fn topk_frequency(call) {
        let value = call.hashed(1)?.expect("the function is declared STRICT");
        let found = with_stored(call, 0, |stored| {
            let totals = totals(&stored.head.header)?;
            { stored.head.header.identity }.admit(value.identity)?;
            let mut listed = None;
            for_each_item(totals, &stored.payload(Context::current()), |item| {
                if item.hash == value.hash {
                    listed = Some(fields(item));
                }
            })?;
            listed.map_or_else(|| unlisted(call, totals.unlisted), Ok)
        })?;
        found.map_or(Ok(None), |fields| call.row(fields))
    }

    fn topk_total(call) {
        Ok(with_stored(call, 0, |stored| totals(&stored.head.header))?.map(|totals| totals.weight as i64).into_datum())
    }
}

fn unlisted(call: Call, upper: u64) -> Result<[Option<Datum>; 4]> {
    let (labeller, mut label) = (*call.labeller(1)?, Vec::new_in(Context::current()));
    call.with_raw(1, |raw| {
        labeller.with_writer(|write_text| write_text(raw, &mut label));
        Ok(fields(Item { hash: 0, lower: 0, upper, label: &label }))
    })
}
