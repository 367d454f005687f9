//! The loop: each page's rows are filtered, put in groups and hashed, one column at a time.

use super::groups::{Groups, Key};
use super::heap::next_page;
use super::job::{Condition, Input, Job, Output, passing};
use crate::pg::memory::{Arena, Context};
use crate::pg::tuple::Column;
use crate::pg::value::LoopHasher;
use crate::pg::varlena;
use pgrx::pg_sys::{self, Datum, HeapTupleHeader};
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
    hasher: Option<LoopHasher>,
}

/// One pass over a table.
pub struct Work {
    outputs: Vec<Output, Context>,
    tests: Vec<(Column, Test), Context>,
    keys: Vec<Column, Context>,
    sources: Vec<Source, Context>,
    /// In the page that the scan has pinned, so valid only within `take_page`.
    rows: Vec<HeapTupleHeader, Context>,
    hashes: Vec<u64, Context>,
    key_of_row: Vec<Key, Context>,
    group_of_row: Vec<u32, Context>,
    groups: Groups,
    /// Holds all of the above, so it is dropped last.
    memory: Arena,
}

impl Work {
    pub fn memory(&self) -> Context {
        self.memory.memory()
    }

    /// # Safety
    /// The job is over the table that `shape` describes. The table stays open, and `parent` is not reset, while the
    /// result is used or dropped.
    pub unsafe fn new(job: Job, shape: pg_sys::TupleDesc, parent: Context) -> Self {
        // SAFETY: by this function's contract. What is allocated in it is dropped first.
        let arena = unsafe { Arena::under(parent) };
        let memory = arena.memory();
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
        // SAFETY: they are dropped before `memory`.
        let groups = unsafe { no_groups(&sources, memory) };
        Self {
            outputs,
            tests,
            keys,
            sources,
            rows: Vec::new_in(memory),
            hashes: Vec::new_in(memory),
            key_of_row: Vec::new_in(memory),
            group_of_row: Vec::new_in(memory),
            groups,
            memory: arena,
        }
    }

    /// Reads the next page, if there is one, and returns how many of its rows failed a condition.
    /// `evaluate` gives a bound's value.
    ///
    /// # Safety
    /// `scan` is a live, forward heap scan of this table with no keys, which `evaluate` does not move.
    pub unsafe fn take_page(
        &mut self,
        scan: pg_sys::TableScanDesc,
        evaluate: impl FnMut(*mut pg_sys::Node) -> Option<i64>,
    ) -> Result<Option<usize>> {
        // SAFETY: by this function's contract, which keeps the rows pinned.
        unsafe {
            if !next_page(scan, &mut self.rows) {
                return Ok(None);
            }
            let removed = self.filter(evaluate);
            self.add().map(|()| Some(removed))
        }
    }

    /// Drops the rows that fail a condition, and returns how many there were. The rows must be pinned.
    unsafe fn filter(&mut self, mut evaluate: impl FnMut(*mut pg_sys::Node) -> Option<i64>) -> usize {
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
                // SAFETY: the row is pinned, and of this table.
                kept += usize::from(match (&*test, unsafe { column.of(row) }) {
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
    /// The rows must be pinned.
    unsafe fn add(&mut self) -> Result<()> {
        let Self { keys, sources, rows, hashes, key_of_row, group_of_row, groups, memory, .. } = self;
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
                    // SAFETY: the row is pinned, and of this table.
                    key.set(part, unsafe { column.of(row) }.map(|value| value.value() as i64));
                }
            }
            groups.count_all(key_of_row, group_of_row);
        }

        for (which, Source { input, column, hasher }) in sources.iter_mut().enumerate() {
            let hasher = match hasher {
                Some(hasher) => hasher,
                // SAFETY: it is dropped before `memory`.
                None => hasher.insert(unsafe { LoopHasher::new(input.type_oid, input.collation, memory.memory())? }),
            };
            if keys.is_empty() {
                hashes.resize(rows.len(), 0);
                // SAFETY: the rows are pinned, and the column and its hasher are of their table.
                let (identity, count) = unsafe { hash_all(rows, column, hasher, hashes)? };
                groups.sketch(0, which).add_all(identity, &hashes[..count])?;
            } else {
                // SAFETY: as above.
                unsafe {
                    for_each_hash(
                        rows,
                        column,
                        hasher,
                        #[inline(always)]
                        |row, value| groups.sketch(group_of_row[row], which).add(value),
                    )?
                }
            }
        }
        Ok(())
    }

    pub fn groups(&self) -> usize {
        self.groups.len()
    }

    pub fn group_bytes(&self) -> usize {
        self.groups.bytes()
    }

    pub fn forget_groups(&mut self) {
        // SAFETY: the groups are dropped before `memory`.
        self.groups = unsafe { no_groups(&self.sources, self.memory.memory()) };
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

/// # Safety
/// As for `Groups::new`.
unsafe fn no_groups(sources: &[Source], parent: Context) -> Groups {
    // SAFETY: by this function's contract.
    unsafe { Groups::new(sources.iter().map(|source| source.input.precision), parent) }
}

/// Fills the start of `hashes` as `for_each_hash` gives them, and returns their identity and their number.
///
/// # Safety
/// As for `for_each_hash`.
#[inline(never)]
unsafe fn hash_all(
    rows: &[HeapTupleHeader],
    column: &Column,
    hasher: &mut LoopHasher,
    hashes: &mut [u64],
) -> Result<(Identity, usize)> {
    let (mut identity, mut count) = (Identity::NONE, 0);
    // SAFETY: by this function's contract.
    unsafe {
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
        )?
    };
    Ok((identity, count))
}

/// Calls `add` with the place and the hash of each row's value, other than NULL.
///
/// # Safety
/// The rows are live and of the column's table, and the hasher is for its type.
#[inline(always)]
unsafe fn for_each_hash(
    rows: &[HeapTupleHeader],
    column: &Column,
    hasher: &mut LoopHasher,
    mut add: impl FnMut(usize, Hashed) -> Result<()>,
) -> Result<()> {
    for (place, &row) in rows.iter().enumerate() {
        // SAFETY: by this function's contract.
        unsafe {
            let Some(value) = column.of(row) else { continue };
            hasher.hash(
                value,
                #[inline(always)]
                |hashed| add(place, hashed),
            )?;
        }
    }
    Ok(())
}
