//! Checks every sketch in a table. Many pages are read in one subtransaction. A page on which anything is amiss is
//! read again with care, in a subtransaction for each step that PostgreSQL may refuse.

use super::heap::{Heap, Item, Page, row_id};
use super::holder::{Columns, Holder, expand};
use super::layout::{self, Derailed, Varlena, broken};
use super::pointers::Pointers;
use super::value::describe;
use crate::pg::attempt::attempt;
use crate::pg::call::{Call, Returned};
use crate::pg::memory::{Arena, Context};
use crate::pg::rows::Rows;
use crate::pg::varlena;
use pgrx::pg_sys::{self, Datum, Oid};
use pgrx::{IntoDatum, notice};
use sketch_core::Error;
use std::collections::HashSet;
use std::time::{Duration, Instant};

const BATCH_BLOCKS: u32 = 512;
const SHARE: u32 = pg_sys::BUFFER_LOCK_SHARE;

struct Finding {
    error: Error,
    /// The column's place, unless a whole row or page is lost.
    column: Option<usize>,
    bytes: Option<Datum>,
    /// PostgreSQL itself refuses to read it.
    is_unreadable: bool,
    /// If the row is unsafe to change, how many of its first columns can be read.
    sound_columns: Option<usize>,
}

impl Finding {
    fn lost(problem: impl Into<String>) -> Self {
        Self { error: broken(problem), column: None, bytes: None, is_unreadable: true, sound_columns: Some(0) }
    }

    fn report(self, mut row_id: pg_sys::ItemPointerData, xmin: Option<u32>, rows: &mut Rows) {
        let [failure, page, stored_crc, computed_crc, detail] = describe(&self.error);
        let column = self.column.map(|place| place as i32 + 1).into_datum();
        let (row_id, xmin) = (Some(Datum::from(&raw mut row_id)), xmin.map(Datum::from));
        let (is_unreadable, sound) = (Some(self.is_unreadable.into()), self.sound_columns.map(Datum::from));
        rows.push([
            row_id,
            xmin,
            column,
            failure,
            page,
            stored_crc,
            computed_crc,
            detail,
            self.bytes,
            is_unreadable,
            sound,
        ]);
    }
}

struct Scan<'a> {
    heap: Heap,
    columns: Columns,
    toast_table: Oid,
    /// The current context throughout.
    scratch: &'a Arena,
    /// The TOAST values that are known to have several pointers.
    shared: HashSet<u32>,
}

impl Scan<'_> {
    #[inline(always)]
    fn is_shared(&self, value: Varlena) -> bool {
        value.toast_id().is_some_and(|id| self.shared.contains(&id))
    }

    /// The number of values on a page, unless it has damage.
    fn count_whole(&self, page: &Page, items: &mut Vec<Item>, toast_ids: &mut Vec<u32>) -> Option<u64> {
        page.locked(SHARE, || {
            if !page.list(items) {
                items.retain(|item| page.may_be_visible(item));
            }
        });
        // Touching every row first lets their cache misses overlap.
        let rows = items.iter().filter_map(|item| page.row(item));
        std::hint::black_box(
            rows.fold(0, |any, (_, row)| row.iter().step_by(64).take(8).fold(any, |any, it| any | it)),
        );
        let (mut values, mut is_whole) = (0, true);
        for item in items {
            layout::for_each_field(page.row(item)?.1, &self.columns.widths, |column, value| {
                if let Some(id) = value.toast_id() {
                    toast_ids.push(id);
                    is_whole &= !self.is_shared(value);
                }
                if let Some(holder) = &self.columns.holders[column] {
                    values += 1;
                    is_whole &= matches!(expand(value, self.toast_table, |content| holder.check(content)), Ok(Ok(())));
                }
            })
            .ok()?;
        }
        is_whole.then_some(values)
    }

    /// Reports the damage on a page, or in one of its rows, and returns the number of its values.
    fn examine(&self, block: u32, only: Option<u16>, rows: &mut Rows, toast_ids: &mut Vec<u32>) -> u64 {
        if let Err(refusal) = attempt(|| self.heap.with_page(block, |_| ())) {
            Finding::lost(refusal).report(row_id(block, 0), None, rows);
            return 0;
        }
        self.heap.with_page(block, |page| {
            let (mut items, mut values) = (Vec::new(), 0);
            let sees_all = page.locked(SHARE, || page.list(&mut items));
            for item in items.iter().filter(|item| only.is_none_or(|only| only == item.number)) {
                let is_visible =
                    if sees_all { Ok(true) } else { attempt(|| page.locked(SHARE, || page.may_be_visible(item))) };
                let row = page.row(item);
                let findings = match (is_visible, row) {
                    (Ok(false), _) => continue,
                    (Err(refusal), _) => vec![Finding::lost(refusal)],
                    (_, None) => vec![Finding::lost("the row's line pointer is out of bounds")],
                    (_, Some((_, row))) => self.examine_row(row, &mut values, toast_ids),
                };
                findings.into_iter().for_each(|it| it.report(page.row_id(item.number), row.map(|row| row.0), rows));
                // SAFETY: it holds only what the row's findings did, and `rows` has copied those.
                unsafe { self.scratch.reset() };
            }
            values
        })
    }

    fn examine_row(&self, row: &[u8], values: &mut u64, toast_ids: &mut Vec<u32>) -> Vec<Finding> {
        let mut findings = Vec::new();
        let walked = layout::for_each_field(row, &self.columns.widths, |column, value| {
            toast_ids.extend(value.toast_id());
            if let Some(holder) = &self.columns.holders[column] {
                *values += 1;
                findings.extend(self.examine_value(holder, value).map(|it| Finding { column: Some(column), ..it }));
            }
        });
        let Err(Derailed { column, stored_columns }) = walked else { return findings };
        // A wrong length puts every later column out of place, so only the first failure means anything.
        let first = findings.into_iter().next().unwrap_or_else(|| Finding {
            column: column.filter(|&column| self.columns.holders[column].is_some()),
            bytes: varlena::copy_of(row).ok(),
            sound_columns: None,
            ..Finding::lost("the lengths in the row do not add up")
        });
        let is_last = first.column.is_some_and(|column| column + 1 == stored_columns);
        vec![Finding { sound_columns: if is_last { first.sound_columns } else { first.column.or(Some(0)) }, ..first }]
    }

    fn examine_value(&self, holder: &Holder, value: Varlena) -> Option<Finding> {
        let finding = |error, bytes: &[u8], is_unreadable| Finding {
            error,
            column: None,
            bytes: varlena::copy_of(bytes).ok(),
            is_unreadable,
            sound_columns: None,
        };
        let stray =
            |error| Finding { sound_columns: Some(self.columns.widths.len()), ..finding(error, value.stored(), true) };
        if self.is_shared(value) {
            return Some(stray(broken("two TOAST pointers name this value, and one of them is wrong")));
        }
        let check = |content: &[u8]| holder.check(content).err().map(|error| finding(error, content, false));
        match attempt(|| expand(value, self.toast_table, check)) {
            Ok(Ok(found)) => found,
            // To change this row, PostgreSQL would delete from whatever table the pointer names.
            Ok(Err(error)) => Some(stray(error)),
            Err(refusal) => Some(finding(broken(refusal), value.stored(), true)),
        }
    }

    /// Returns the number of values, and the TOAST values that have several pointers.
    fn run(&self, blocks: u32, rows: &mut Rows, mut reached: impl FnMut(u32)) -> (u64, HashSet<u32>) {
        let (mut pointers, mut toast_ids) = (Pointers::default(), Vec::new());
        let (mut items, mut values, mut next) = (Vec::new(), 0, 0);
        while next < blocks {
            let end = blocks.min(next.saturating_add(BATCH_BLOCKS));
            let _ = attempt(|| {
                while next < end {
                    pgrx::check_for_interrupts!();
                    let Some(whole) =
                        self.heap.with_page(next, |page| self.count_whole(page, &mut items, &mut toast_ids))
                    else {
                        break;
                    };
                    pointers.note(toast_ids.drain(..));
                    (values, next) = (values + whole, next + 1);
                    reached(next);
                }
            });
            if next < end {
                toast_ids.clear();
                values += self.examine(next, None, rows, &mut toast_ids);
                pointers.note(toast_ids.drain(..));
                next += 1;
                reached(next);
            }
            // SAFETY: all that outlasts a batch is in `rows` or on Rust's heap.
            unsafe { self.scratch.reset() };
        }
        (values, pointers.shared)
    }
}

/// Gives the call's rows to `work`, if the table can hold a sketch.
fn with_scan(call: Call, table: Oid, work: impl FnOnce(&mut Scan, &mut Rows)) -> Returned {
    let (heap, mut rows) = (Heap::open(table), call.rows());
    let columns = Columns::of(&heap.table.columns());
    if let Some(columns) = columns {
        // SAFETY: `work` leaves its results in `rows`, which copies them.
        let scratch = &unsafe { Arena::under(Context::current()) };
        let mut scan =
            Scan { toast_table: heap.table.class().reltoastrelid, heap, columns, scratch, shared: HashSet::new() };
        scratch.enter(|| work(&mut scan, &mut rows));
    }
    Ok(None)
}

sql_function! {
    fn scan_table(call, table: Oid, progress_seconds: Option<f64>) {
        let period = progress_seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds.max(0.0)).ok());
        with_scan(call, table, |scan, rows| {
            let (name, total, mut reported) = (scan.heap.table.name(), scan.heap.table.pages(), Instant::now());
            let mut reached = |done| {
                if period.is_some_and(|period| reported.elapsed() >= period) {
                    notice!("scrubbing \"{name}\": {done} of {total} blocks");
                    reported = Instant::now();
                }
            };
            let (values, shared) = scan.run(total, rows, &mut reached);
            // The first of two such rows had been passed by then.
            if !shared.is_empty() {
                scan.shared = shared;
                rows.clear();
                scan.run(total, rows, reached);
            }
            if period.is_some() {
                notice!("scrubbed \"{name}\": {values} values in {total} blocks");
            }
        })
    }

    fn scan_row(call, table: Oid, row: pg_sys::ItemPointerData) {
        let (block, number) = pgrx::itemptr::item_pointer_get_both(row);
        with_scan(call, table, |scan, rows| {
            if block < scan.heap.table.pages() {
                scan.examine(block, Some(number), rows, &mut Vec::new());
            }
        })
    }

    fn holds_sketches(_, type_oid: Oid) {
        Ok(Some(Holder::of(type_oid).is_some().into()))
    }
}
