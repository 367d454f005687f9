//! Writes behind the horizon, where a bucket cannot be rebuilt and a sketch cannot forget.

use super::inputs::{Evaluator, Inputs};
use super::journal::{self, Leaving, Place, Print, Twin};
use super::layout::Layout;
use super::relation::open_checked;
use super::roles::{as_role, session_is_restoring};
use crate::pg::call::Word;
use crate::pg::error::raise_with;
use crate::pg::function::call_named;
use crate::pg::memory::{Arena, Context};
use crate::pg::relation::Relation;
use crate::pg::tuple::{OwnedTuple, Tuple};
use pgrx::PgSqlErrorCode;
use pgrx::pg_sys::{self, BOOLOID, Datum, INT4OID, ItemPointerData, Oid, TIMESTAMPTZOID};
use std::hash::Hasher;
use std::num::NonZeroUsize;

unsafe extern "C" {
    safe fn IsLogicalWorker() -> bool;
}

const NO_PRINT: Print = (0, 0);

/// The horizon that is committed, and the one that a move in progress has announced.
#[derive(Clone, Copy, Default)]
pub struct Horizon {
    pub committed: i64,
    pub announced: i64,
}

impl Horizon {
    /// Two moments on the same side are behind the horizon together, or ahead of it, however that move ends.
    fn side_of(self, moment: i64) -> [bool; 2] {
        [moment < self.committed, moment < self.announced]
    }
}

/// Replication and its tools apply what has been committed elsewhere, and would stall for ever on a refusal.
fn is_replica() -> bool {
    // SAFETY: it only reads a setting.
    unsafe { pg_sys::SessionReplicationRole == pg_sys::SESSION_REPLICATION_ROLE_REPLICA as i32 }
}

fn numbers(count: usize) -> impl Iterator<Item = NonZeroUsize> {
    (1..=count).filter_map(NonZeroUsize::new)
}

/// Those of the first `count` columns in which two rows differ.
fn differences(old: Tuple, new: Tuple, count: usize) -> Vec<NonZeroUsize> {
    numbers(count).filter(|&column| !old.agrees_with(new, column)).collect()
}

pub fn place_of(table: Oid, row: ItemPointerData) -> Place {
    (table, pgrx::itemptr::item_pointer_get_both(row))
}

/// One rollup's logs, for writes to one table.
pub struct Late<'a> {
    pub layout: &'a Layout,
    pub horizon: Horizon,
}

impl Late<'_> {
    fn log(&self) -> Relation {
        open_checked(self.layout.late, pg_sys::RowExclusiveLock, &self.layout.types)
    }

    fn print(&self, row: Tuple) -> Print {
        let mut hasher = mur3::Hasher128::with_seed(0);
        for &column in &self.layout.columns {
            row.with_bytes(column, |bytes| {
                hasher.write_u32(bytes.map_or(u32::MAX, |bytes| bytes.len() as u32));
                hasher.write(bytes.unwrap_or_default());
            });
        }
        hasher.finish128()
    }

    fn refuse(&self, what: &str, hint: &str) -> ! {
        let message = what.replace("{table}", &Relation::locked(self.layout.table).name());
        raise_with(PgSqlErrorCode::ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE, message, hint)
    }

    fn append(&self, row: Tuple) -> ItemPointerData {
        // SAFETY: the log is checked to have the types of these columns.
        unsafe { self.log().append(self.layout.counted(row)) }
    }

    /// Logs a row as a late event, unless it replaces one that the transaction has deleted. Says whether it did.
    pub fn inserted(&self, row: Tuple) -> bool {
        let (rollup, print) = (self.layout.rollup, self.print(row));
        let (is_back, is_blind) = journal::with(rollup, |journal| (journal.takes_over(print), journal.is_blind()));
        if !is_back && session_is_restoring() {
            self.refuse(
                "cannot restore rows of \"{table}\" behind the horizon of its rollup, which may count them twice",
                "Restore schema and data in one run. If the rows were never counted, load them with a plain COPY.",
            );
        } else if !is_back && is_blind && !is_replica() {
            self.refuse(
                "cannot insert into \"{table}\" behind the horizon of its rollup, which may count the row twice: \
                 this transaction has removed rows, and can no longer tell whether it is one of them",
                "Move rows in smaller transactions. Insert new events in a transaction of their own.",
            );
        }
        let logged = (!is_back).then(|| self.append(row));
        journal::with(rollup, |journal| journal.insert(print, place_of(self.layout.table, row.place()), logged));
        !is_back
    }

    pub fn deleted(&self, row: Tuple, moment: i64) {
        let (print, place) = (self.print(row), row.inserted_by().map(|_| place_of(self.layout.table, row.place())));
        match journal::with(self.layout.rollup, |journal| journal.delete(print, moment, place)) {
            // SAFETY: this transaction has put a row there, and no refresh has taken it since.
            Some(Twin::Logged(mut twin)) => unsafe {
                // The same statement may have logged it.
                pg_sys::CommandCounterIncrement();
                pg_sys::simple_heap_delete(self.log().raw(), &mut twin);
            },
            Some(Twin::Refreshed) => {
                if let Some(changed) = self.layout.log_of_changes() {
                    self.list(changed, &self.copy(row), true);
                }
            }
            None => {}
        }
    }

    pub fn copy(&self, row: Tuple) -> OwnedTuple {
        // SAFETY: the log is checked to have the types of these columns.
        unsafe { OwnedTuple::new((*self.log().raw()).rd_att, self.layout.counted(row)) }
    }

    /// An UPDATE that moves a row to another partition fires as a DELETE and then an INSERT, and in replication
    /// nothing marks the row as moved. So this keeps a row that may be the first half of one.
    ///
    /// # Safety
    /// This transaction has deleted the row.
    pub unsafe fn keep_if_leaving(&self, row: Tuple, moment: i64) {
        let may_be = row.has_moved() || (IsLogicalWorker() && self.layout.table != self.layout.source);
        let leaving = may_be.then(|| Leaving {
            row: self.copy(row),
            print: self.print(row),
            moment,
            table: self.layout.table,
            // SAFETY: by this function's contract.
            command: unsafe { row.deleted_by() },
            subtransaction: journal::subtransaction(),
        });
        journal::with(self.layout.rollup, |journal| journal.leaving = leaving);
    }

    /// The deleted row that this inserted one is the second half of, if it differs from it.
    pub fn arrives_as(&self, row: Tuple) -> Option<Leaving> {
        let left = journal::with(self.layout.rollup, |journal| journal.leaving.take())?;
        let changes = self.changed_columns(&left.row, &self.copy(row));
        // A partitioned publisher sends the halves as two changes.
        let is_sent_in_two = IsLogicalWorker() && left.table != self.layout.table && changes == [0];
        if changes.is_empty() || (row.inserted_by() != Some(left.command) && !is_sent_in_two) {
            return None;
        }
        // Its counts are spoken for.
        journal::with(self.layout.rollup, |journal| {
            journal.takes_over(left.print).then(|| journal.insert(left.print, (Oid::INVALID, (0, 0)), None))
        });
        Some(left)
    }

    /// Places among the columns that the rollup reads, where the time is first.
    fn changed_columns(&self, old: &OwnedTuple, new: &OwnedTuple) -> Vec<usize> {
        let log = self.log();
        // SAFETY: both are rows of the log, which is open.
        let [old, new] = [old, new].map(|row| unsafe { row.read((*log.raw()).rd_att) });
        differences(old, new, self.layout.columns.len()).iter().map(|column| column.get() - 1).collect()
    }

    /// The inputs of two rows, and the numbers of those that differ.
    fn evaluate(&self, rows: [&OwnedTuple; 2]) -> ([Inputs; 2], Vec<i32>) {
        let owner = Relation::open(self.layout.source, pg_sys::NoLock).class().relowner;
        // SAFETY: the inputs are copied out of the arena, and the shape is used only while it lives.
        as_role(owner, || unsafe {
            let arena = Arena::under(Context::current());
            let mut evaluator = Evaluator::new(self.layout.late_rows, arena.memory());
            let inputs = rows.map(|row| arena.memory().enter(|| evaluator.evaluate(row.to_datum(), false)));
            let [old, new] = inputs.each_ref().map(|inputs| inputs.row.read(evaluator.shape()));
            let changes = differences(old, new, (*evaluator.shape()).natts as usize);
            (inputs, changes.iter().map(|column| column.get() as i32).collect())
        })
    }

    /// Whether a foreign key's action, or an ORM's version of SET NULL, can be all that has changed this row.
    fn follows_a_reference(&self, changes: &[usize], new: Tuple) -> bool {
        changes.iter().map(|&place| self.layout.columns[place]).all(|column| {
            let (table, number) = (self.layout.table.into(), (column.get() as i32).into());
            let arguments =
                [(pg_sys::REGCLASSOID, table), (INT4OID, number), (BOOLOID, new.get(column).is_none().into())];
            // SAFETY: each value is of its type.
            unsafe { call_named([c"sketch_internal", c"follows_reference"], &arguments) }.is_some_and(bool::of)
        })
    }

    /// Whether the buckets have a row as it now evaluates, or have left it out. `None` if they may have it otherwise.
    fn was_counted(&self, old: &OwnedTuple, moment: i64, raises: bool) -> Option<bool> {
        if moment >= self.horizon.committed || self.layout.log_of_changes().is_none() {
            return Some(!raises);
        }
        let row = (pg_sys::ANYELEMENTOID, old.to_datum());
        let arguments =
            [(INT4OID, self.layout.rollup.into()), (TIMESTAMPTZOID, moment.into()), row, (BOOLOID, raises.into())];
        // SAFETY: each value is of its type.
        let sign = unsafe { call_named([c"sketch_internal", c"was_counted"], &arguments) }.map_or(0, i32::of);
        (sign != 0).then_some(sign > 0)
    }

    /// Asks a function of the catalog how the rollup had some of its inputs, or logged columns, at a time.
    fn ask_coverage(&self, function: &std::ffi::CStr, moment: i64, numbers: Vec<i32>) -> bool {
        let numbers = (pg_sys::INT4ARRAYOID, pgrx::IntoDatum::into_datum(numbers).expect("it is not NULL"));
        let arguments = [(INT4OID, self.layout.rollup.into()), (TIMESTAMPTZOID, moment.into()), numbers];
        // SAFETY: each value is of its type.
        unsafe { call_named([c"sketch_internal", function], &arguments) }.is_some_and(bool::of)
    }

    /// Whether an earlier update may have left a row counted in another group. `changes` are those of this one.
    fn is_restated(&self, from: i64, to: i64, changes: Vec<i32>) -> bool {
        let changes = (pg_sys::INT4ARRAYOID, pgrx::IntoDatum::into_datum(changes).expect("it is not NULL"));
        let arguments =
            [(INT4OID, self.layout.rollup.into()), (TIMESTAMPTZOID, from.into()), (TIMESTAMPTZOID, to.into()), changes];
        // SAFETY: each value is of its type.
        unsafe { call_named([c"sketch_internal", c"is_restated"], &arguments) }.is_some_and(bool::of)
    }

    /// Lists a change that the sketches do not follow. If the row is `leaving` its bucket, its count and sums go too.
    fn list(&self, changed: Oid, old: &OwnedTuple, is_leaving: bool) {
        let types = [&self.layout.types[..], &[BOOLOID, TIMESTAMPTZOID]].concat();
        let (log, changed) = (self.log(), open_checked(changed, pg_sys::RowExclusiveLock, &types));
        // SAFETY: `old` is a row of the log, and these are the types just checked.
        unsafe {
            let old = old.read((*log.raw()).rd_att);
            let values = numbers(self.layout.types.len()).map(|column| old.get(column));
            changed.append(values.chain([Datum::from(is_leaving), pg_sys::GetCurrentTimestamp().into()].map(Some)));
        }
    }

    /// Deals with an UPDATE of a row that is behind the horizon, or about to be.
    pub fn updated(&self, old: &OwnedTuple, from: i64, new: Tuple) {
        let (copy, to) = (self.copy(new), self.layout.moment(new));
        let ([before, after], changes) = self.evaluate([old, &copy]);
        // The inputs of a row that the predicate leaves out show no change, but an earlier one may have let it in.
        let is_hidden = !before.is_counted && before.failure.is_none() && self.layout.log_of_changes().is_some() && {
            let places = self.changed_columns(old, &copy).iter().map(|&place| place as i32).collect();
            self.ask_coverage(c"may_have_counted", from, places)
        };
        let was_counted = self.was_counted(old, from, before.failure.is_some()).filter(|&was| !(was && is_hidden));
        let is_uncovered = || !is_hidden && self.ask_coverage(c"are_uncovered", from, changes.clone());
        let is_sound = was_counted == Some(true) && after.failure.is_none();
        let mut is_late = to.is_some_and(|to| to < self.horizon.announced);
        if is_sound && changes.is_empty() || was_counted != Some(false) && is_uncovered() {
            is_late = false;
        // A row on which an expression raises was never counted, so mending it is like inserting it.
        } else if was_counted != Some(false) {
            let must_pass = from >= self.horizon.committed
                || is_replica()
                || self.follows_a_reference(&self.changed_columns(old, &copy), new);
            let Some(changed) = self.layout.log_of_changes().filter(|_| must_pass) else {
                self.refuse(
                    "cannot update a counted column of \"{table}\" in a row behind the horizon of its rollup",
                    "Its old values cannot be taken out of the sketches. Deleting the row keeps its counts.",
                )
            };
            let kept = to.filter(|&to| is_sound && self.horizon.side_of(to) == self.horizon.side_of(from));
            // Counts can leave only the group that is known to have them.
            let is_restated = self.is_restated(from, kept.unwrap_or(from), kept.map_or(Vec::new(), |_| changes));
            let stays = kept.is_some() || is_restated || was_counted.is_none();
            self.list(changed, old, !stays && before.is_counted);
            is_late &= !stays;
        }
        if is_late {
            self.append(new);
        }
        // If it has changed partitions it looks like a new row, which readers would take for one yet to be logged.
        let place = place_of(self.layout.table, new.place());
        if new.inserted_by().is_some() {
            journal::with(self.layout.rollup, |journal| journal.insert(NO_PRINT, place, None));
        }
    }
}
