//! Change capture. Each bucket that a transaction touches is noted, in tables that writers only append to.
//! Behind the horizon a bucket cannot be rebuilt, so there the values of a new row are logged too.

use super::journal::{self, MAX_ROWS};
use super::late::{Horizon, Late, place_of};
use super::layout::Layout;
use super::notes::Noted;
use super::relation::{open_checked, open_heap};
use super::time::ALL_TIME;
use crate::pg::error::raise_with;
use crate::pg::function::{Texts, call_named};
use crate::pg::relation::Relation;
use crate::pg::tuple::Tuple;
use pgrx::pg_sys::{self, Datum, Oid, TIMESTAMPTZOID};
use pgrx::{PgSqlErrorCode, pg_guard};
use sketch_core::Result;
use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::ffi::CStr;
use std::num::NonZeroUsize;
use std::ops::ControlFlow;
use std::rc::Rc;

/// Dropping a partition is otherwise instant, so only this many of its rows are read in case they come back.
const MAX_ROWS_OF_A_DROP: usize = 1_000_000;

thread_local! {
    /// By the OID of the trigger. No borrow is held across a call into PostgreSQL, which may invalidate entries.
    static WATCHES: RefCell<BTreeMap<u32, Rc<Watch>>> = const { RefCell::new(BTreeMap::new()) };
    static IS_LISTENING: Cell<bool> = const { Cell::new(false) };
}

/// One rollup watching one table.
struct Watch {
    layout: Layout,
    memory: RefCell<Memory>,
}

/// What holds for one subtransaction. A rollback takes its notes and locks, and no later one has its id.
#[derive(Default)]
struct Memory {
    transaction: u64,
    horizon: Horizon,
    noted: Noted,
}

impl Watch {
    fn new(table: Oid, arguments: &[&[u8]], has_left: bool) -> Result<Option<Self>> {
        Ok(Layout::find(table, arguments, has_left)?.map(|layout| Self { layout, memory: RefCell::default() }))
    }

    #[inline]
    fn recorder(&self) -> Recorder<'_> {
        let mut memory = self.memory.borrow_mut();
        // SAFETY: a trigger runs in a transaction that can write.
        let transaction = unsafe { pg_sys::GetCurrentFullTransactionId() }.value;
        if memory.transaction != transaction {
            *memory = Memory { transaction, horizon: self.horizon(), ..Memory::default() };
        }
        Recorder { layout: &self.layout, memory }
    }

    /// Whoever moves the horizon writes the fence and then waits for the holders of this lock. So a writer either sees
    /// the move, committed or not, or ends before it.
    fn horizon(&self) -> Horizon {
        // SAFETY: it only takes a lock.
        unsafe { pg_sys::LockRelationOid(self.layout.notes, pg_sys::RowExclusiveLock as i32) };
        let fence = open_checked(self.layout.fence, pg_sys::AccessShareLock, &[TIMESTAMPTZOID]);
        let raise = |horizon: &mut i64, row: Tuple| {
            *horizon = row.get(NonZeroUsize::MIN).map_or(*horizon, |seen| (*horizon).max(seen.value() as i64));
            ControlFlow::Continue(())
        };
        let (mut committed, mut announced) = (ALL_TIME.start, ALL_TIME.start);
        fence.scan_dirty(|row| raise(&mut announced, row));
        if announced > committed {
            fence.scan_committed(|row| raise(&mut committed, row));
        }
        Horizon { committed, announced }
    }
}

struct Recorder<'a> {
    layout: &'a Layout,
    memory: std::cell::RefMut<'a, Memory>,
}

impl Recorder<'_> {
    fn late(&self) -> Late<'_> {
        Late { layout: self.layout, horizon: self.memory.horizon }
    }

    /// Notes the row's bucket, and gives its time if that is behind the horizon.
    #[inline]
    fn touch(&mut self, row: Tuple) -> Option<i64> {
        let moment = self.layout.moment(row)?;
        self.memory.noted.note(self.layout, moment, row);
        (moment < self.memory.horizon.announced).then_some(moment)
    }

    /// Returns the row's time if it was logged as late.
    #[inline]
    fn inserted(&mut self, row: Tuple) -> Option<i64> {
        let late = self.touch(row);
        if journal::may_have_leavers()
            && let Some(left) = self.late().arrives_as(row)
        {
            self.late().updated(&left.row, left.moment, row);
            return None;
        }
        late.filter(|_| self.late().inserted(row))
    }

    /// # Safety
    /// This transaction has deleted the row.
    unsafe fn deleted(&mut self, row: Tuple) {
        if let Some(moment) = self.touch(row) {
            self.late().deleted(row, moment);
            // SAFETY: by this function's contract.
            unsafe { self.late().keep_if_leaving(row, moment) };
        }
    }

    fn updated(&mut self, old: Tuple, new: Tuple) {
        match self.touch(old) {
            None => _ = self.inserted(new),
            Some(moment) => {
                self.touch(new);
                self.late().updated(&self.late().copy(old), moment, new);
            }
        }
    }

    /// Treats the first `most` rows of the table as deleted.
    fn emptied(&mut self, most: usize) {
        let mut seen = 0;
        open_heap(self.layout.table, pg_sys::AccessShareLock).scan_latest(|row| {
            seen += 1;
            if seen > most {
                journal::with(self.layout.rollup, journal::Journal::lose_sight);
                return ControlFlow::Break(());
            } else if let Some(moment) = self.touch(row) {
                self.late().deleted(row, moment);
            }
            ControlFlow::Continue(())
        });
    }

    fn truncated(&mut self) {
        let table = Relation::locked(self.layout.table);
        if self.layout.table != self.layout.source {
            self.emptied(usize::MAX);
        } else {
            self.memory.noted.note_all_time(self.layout);
            if self.memory.horizon.announced > ALL_TIME.start && table.is_heap() {
                self.emptied(MAX_ROWS);
            }
        }
        if table.kind() == pg_sys::RELKIND_RELATION && table.pages() > 0 {
            let rollup = (pg_sys::INT4OID, self.layout.rollup.into());
            // SAFETY: the value is of its type.
            unsafe { call_named([c"sketch_internal", c"raise_barrier"], &[rollup]) };
        }
    }
}

#[pg_guard]
unsafe extern "C-unwind" fn invalidate(_argument: Datum, table: Oid) {
    WATCHES.with_borrow_mut(|watches| watches.retain(|_, watch| table != Oid::INVALID && watch.layout.table != table));
}

#[inline]
fn watch_of(trigger: &pg_sys::Trigger, table: Oid) -> Result<Option<Rc<Watch>>> {
    if let Some(watch) = WATCHES.with_borrow(|watches| watches.get(&trigger.tgoid.to_u32()).cloned()) {
        return Ok(Some(watch));
    }
    // SAFETY: the callback lives as long as the backend, and a trigger has `tgnargs` arguments.
    let arguments: Vec<_> = unsafe {
        if !IS_LISTENING.replace(true) {
            pg_sys::CacheRegisterRelcacheCallback(Some(invalidate), Datum::null());
        }
        (0..trigger.tgnargs as usize).map(|index| CStr::from_ptr(*trigger.tgargs.add(index)).to_bytes()).collect()
    };
    let watch = Watch::new(table, &arguments, false)?.map(Rc::new);
    WATCHES.with_borrow_mut(|watches| watches.extend(watch.clone().map(|watch| (trigger.tgoid.to_u32(), watch))));
    Ok(watch)
}

fn record(watch: &Watch, fired: &pg_sys::TriggerData) {
    let operation = fired.tg_event & pg_sys::TRIGGER_EVENT_OPMASK;
    if operation == pg_sys::TRIGGER_EVENT_TRUNCATE {
        return watch.recorder().truncated();
    }
    assert!(fired.tg_event & pg_sys::TRIGGER_EVENT_ROW != 0, "not a row trigger");
    // SAFETY: a row trigger is given a row of its table, and for an UPDATE two.
    let row = |tuple: pg_sys::HeapTuple| unsafe { Tuple::new((*tuple).t_data, (*fired.tg_relation).rd_att) };
    let first = row(fired.tg_trigtuple);
    match operation {
        pg_sys::TRIGGER_EVENT_INSERT => _ = watch.recorder().inserted(first),
        // SAFETY: that is what fires this trigger.
        pg_sys::TRIGGER_EVENT_DELETE => unsafe { watch.recorder().deleted(first) },
        _ => {
            let new = row(fired.tg_newtuple);
            if !watch.layout.columns.iter().all(|&column| first.agrees_with(new, column)) {
                watch.recorder().updated(first, new);
            }
        }
    }
}

/// For a table that is joining or leaving the source.
fn watch_for(table: Oid, arguments: &Texts) -> Result<Watch> {
    let arguments: Vec<_> = arguments.iter().flatten().collect();
    Ok(Watch::new(table, &arguments, true)?.expect("the rollup has its tables"))
}

sql_function! {
    fn capture(call) {
        // SAFETY: the context is checked to be a trigger's, whose relation is open.
        let (fired, trigger, table) = unsafe {
            assert!(pgrx::called_as_trigger(call.raw()), "not called as a trigger");
            let fired = &*(*call.raw()).context.cast::<pg_sys::TriggerData>();
            (fired, &*fired.tg_trigger, (*fired.tg_relation).rd_id)
        };
        if let Some(watch) = watch_of(trigger, table)? {
            record(&watch, fired);
        }
        Ok(Some(Datum::null()))
    }

    fn capture_table(_, table: Oid, arguments: Texts) {
        let watch = watch_for(table, &arguments)?;
        let (mut recorder, mut newest_late) = (watch.recorder(), None);
        open_heap(table, pg_sys::ShareLock).scan_latest(|row| {
            newest_late = newest_late.max(recorder.inserted(row));
            ControlFlow::Continue(())
        });
        Ok(newest_late.map(Datum::from))
    }

    fn release_table(_, table: Oid, arguments: Texts) {
        watch_for(table, &arguments)?.recorder().emptied(MAX_ROWS_OF_A_DROP);
        Ok(Some(Datum::null()))
    }

    fn forget_notes(_) {
        WATCHES.with_borrow_mut(BTreeMap::clear);
        journal::note_refresh();
        // SAFETY: it is called in a transaction. A note may stand for a function that was replaced since that began.
        unsafe { pg_sys::AcceptInvalidationMessages() };
        Ok(Some(Datum::null()))
    }

    fn has_unfired_triggers(_, table: Oid) {
        // SAFETY: it only reads the backend's queue of triggers.
        Ok(Some(unsafe { pg_sys::AfterTriggerPendingOnRel(table) }.into()))
    }

    fn awaits_capture(_, rollup: i32, table: Oid, place: pg_sys::ItemPointerData) {
        let command = open_heap(table, pg_sys::AccessShareLock).with_row(place, |row| row.inserted_by()).flatten();
        let Some(command) = command else { return Ok(Some(false.into())) };
        let awaits = journal::with(rollup, |journal| journal.awaits(place_of(table, place), command));
        Ok(Some(Datum::from(awaits.unwrap_or_else(|| {
            raise_with(
                PgSqlErrorCode::ERRCODE_PROGRAM_LIMIT_EXCEEDED,
                "cannot read a rollup behind its horizon while a statement is inserting so many rows there",
                "Read it once the transaction has ended, or insert in smaller transactions.",
            )
        }))))
    }

    fn await_writers(_, relation: Oid) {
        // SAFETY: it only waits, on the tag of a relation in this database.
        unsafe {
            let tag = pg_sys::LOCKTAG {
                locktag_field1: pg_sys::MyDatabaseId.to_u32(),
                locktag_field2: relation.to_u32(),
                locktag_type: pg_sys::LockTagType::LOCKTAG_RELATION as u8,
                locktag_lockmethodid: pg_sys::DEFAULT_LOCKMETHOD as u8,
                ..Default::default()
            };
            pg_sys::WaitForLockers(tag, pg_sys::ShareLock as i32, false);
        }
        Ok(Some(Datum::null()))
    }
}
