//! The loop: each page's rows are filtered, put in groups and hashed, one column at a time.

use super::groups::{Groups, Key};
use super::heap::{Column, Row};
use super::job::{Condition, Input, Job, Output, passing};
use crate::pg::memory::Context;
use crate::pg::value::ValueHasher;
use crate::pg::varlena;
use pgrx::pg_sys::{self, Datum};
use sketch_core::hash::{Hashed, Identity};
use sketch_core::{Result, Sketch, Vec};
use std::ops::RangeInclusive;

/// What a column must hold for its row to pass.
enum Test {
    IsNull(bool),
    /// Its bound is evaluated when a row first reaches it, as in the ordinary plan.
    Compare {
        strategy: u32,
        bound: *mut pg_sys::Node,
    },
    Within(RangeInclusive<i64>),
    Never,
}

struct Source {
    input: Input,
    column: Column,
    /// Made for the first row, since an aggregate that sees none refuses no type.
    hasher: Option<ValueHasher>,
}

/// One pass over a table. All of it lives in `memory`.
pub struct Work {
    memory: Context,
    outputs: Vec<Output, Context>,
    tests: Vec<(Column, Test), Context>,
    keys: Vec<Column, Context>,
    sources: Vec<Source, Context>,
    pub rows: Vec<Row, Context>,
    hashes: Vec<u64, Context>,
    key_of_row: Vec<Key, Context>,
    group_of_row: Vec<u32, Context>,
    /// For what hashing one value allocates.
    scratch: Context,
    pub group_memory: Context,
    groups: &'static mut Groups,
}

impl Work {
    /// # Safety
    /// The job is over the open table that `shape` describes, and only that table's rows are put in `rows`.
    pub unsafe fn new(job: Job, shape: pg_sys::TupleDesc, memory: Context) -> Self {
        // SAFETY: by this function's contract.
        let column_at = |place| unsafe { Column::new(shape, place, memory) };
        let (mut outputs, mut tests) = (Vec::new_in(memory), Vec::new_in(memory));
        let (mut keys, mut sources) = (Vec::new_in(memory), Vec::new_in(memory));
        tests.extend(job.conditions.into_iter().map(|condition| match condition {
            Condition::IsNull { column, wanted } => (column_at(column), Test::IsNull(wanted)),
            Condition::Compare { column, strategy, bound } => (column_at(column), Test::Compare { strategy, bound }),
        }));
        for output in job.outputs {
            match output {
                Output::Key(column) => keys.push(column_at(column)),
                Output::Sketch(input) => sources.push(Source { input, column: column_at(input.column), hasher: None }),
                Output::Count | Output::Unused => {}
            }
            outputs.push(output);
        }
        let (scratch, group_memory) = (memory.child(), memory.child());
        let groups = no_groups(&sources, group_memory);
        Self {
            memory,
            outputs,
            tests,
            keys,
            sources,
            rows: Vec::new_in(memory),
            hashes: Vec::new_in(memory),
            key_of_row: Vec::new_in(memory),
            group_of_row: Vec::new_in(memory),
            scratch,
            group_memory,
            groups,
        }
    }

    /// Drops the rows that fail a condition, and returns how many there were. `evaluate` gives a bound's value.
    pub fn filter(&mut self, mut evaluate: impl FnMut(*mut pg_sys::Node) -> Option<i64>) -> usize {
        let before = self.rows.len();
        for (column, test) in &mut self.tests {
            if let (&mut Test::Compare { strategy, bound }, false) = (&mut *test, self.rows.is_empty()) {
                *test = evaluate(bound).and_then(|bound| passing(strategy, bound)).map_or(Test::Never, Test::Within);
            }
            let mut kept = 0;
            let rows = &mut self.rows[..];
            for place in 0..rows.len() {
                let row = rows[place];
                rows[kept] = row;
                kept += usize::from(match (&*test, column.of(row)) {
                    (Test::IsNull(wanted), value) => value.is_none() == *wanted,
                    (Test::Within(range), Some(value)) => {
                        (*range.start()..=*range.end()).contains(&(value.value() as i64))
                    }
                    _ => false,
                });
            }
            self.rows.truncate(kept);
        }
        before - self.rows.len()
    }

    /// Adds the rows to their groups. Each step runs over all of them, so that their cache misses overlap.
    pub fn add(&mut self) -> Result<()> {
        let Self { keys, sources, rows, hashes, key_of_row, group_of_row, groups, scratch, memory, .. } = self;
        if rows.is_empty() {
            return Ok(());
        }
        if keys.is_empty() {
            groups.count(&Key::default(), rows.len());
        } else {
            key_of_row.resize(rows.len(), Key::default());
            group_of_row.resize(rows.len(), 0);
            for (part, column) in keys.iter().enumerate() {
                for (&row, key) in rows.iter().zip(&mut *key_of_row) {
                    key.set(part, column.of(row).map(|value| value.value() as i64));
                }
            }
            groups.count_all(key_of_row, group_of_row);
        }

        for (which, Source { input, column, hasher }) in sources.iter_mut().enumerate() {
            let hasher = match hasher {
                Some(hasher) => hasher,
                None => hasher.insert(ValueHasher::new(input.type_oid, input.collation, *memory)?),
            };
            if keys.is_empty() {
                hashes.resize(rows.len(), 0);
                let (identity, count) = scratch.enter(|| hash_all(rows, column, hasher, hashes))?;
                groups.sketch(0, which).add_all(identity, &hashes[..count])?;
            } else {
                scratch.enter(|| {
                    for_each_hash(
                        rows,
                        column,
                        hasher,
                        #[inline(always)]
                        |row, value| groups.sketch(group_of_row[row], which).add(value),
                    )
                })?;
            }
        }
        Ok(())
    }

    pub fn groups(&self) -> usize {
        self.groups.len()
    }

    pub fn forget_groups(&mut self) {
        self.group_memory.reset();
        self.groups = no_groups(&self.sources, self.group_memory);
    }

    /// Calls `put` with each of a group's outputs, in order: its keys, and the partial states of its aggregates.
    pub fn hand_on(&mut self, group: usize, mut put: impl FnMut(Option<Datum>)) -> Result<()> {
        let (key, count) = self.groups.key_and_count(group);
        let (mut keys, mut sketches) = (key.parts(), 0..);
        for output in &self.outputs {
            put(match output {
                Output::Key(_) => keys.next().flatten().map(Datum::from),
                Output::Count => Some(count.into()),
                Output::Sketch(_) => {
                    let sketch = self.groups.sketch(group as u32, sketches.next().unwrap_or_default());
                    Some(varlena::build(|out| sketch.encode_partial(out))?)
                }
                Output::Unused => None,
            });
        }
        Ok(())
    }
}

fn no_groups(sources: &[Source], memory: Context) -> &'static mut Groups {
    memory.keep(Groups::new(sources.iter().map(|source| source.input.precision), memory))
}

/// Fills the start of `hashes` as `for_each_hash` gives them, and returns their identity and their number.
#[inline(never)]
fn hash_all(rows: &[Row], column: &Column, hasher: &mut ValueHasher, hashes: &mut [u64]) -> Result<(Identity, usize)> {
    let (mut identity, mut count) = (Identity::NONE, 0);
    for_each_hash(
        rows,
        column,
        hasher,
        #[inline(always)]
        |_, value| {
            hashes[count] = value.hash;
            count += 1;
            identity.admit(value.identity)
        },
    )?;
    Ok((identity, count))
}

/// Calls `add` with the place and the hash of each row's value, other than NULL. It resets the current context.
#[inline(always)]
fn for_each_hash(
    rows: &[Row],
    column: &Column,
    hasher: &mut ValueHasher,
    mut add: impl FnMut(usize, Hashed) -> Result<()>,
) -> Result<()> {
    for (place, &row) in rows.iter().enumerate() {
        let Some(value) = column.of(row) else { continue };
        // SAFETY: the hasher was made for this column's type.
        match unsafe { hasher.hash_in_place(value) } {
            Some(hashed) => add(place, hashed)?,
            None => add(place, hash_and_reset(hasher, value)?)?,
        }
    }
    Ok(())
}

#[inline(never)]
fn hash_and_reset(hasher: &mut ValueHasher, value: Datum) -> Result<Hashed> {
    pgrx::check_for_interrupts!();
    // SAFETY: as in `for_each_hash`.
    let hashed = unsafe { hasher.hash(value) };
    Context::current().reset();
    hashed
}
