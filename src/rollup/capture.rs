//! Change capture. Each bucket that a transaction touches is noted once, in a table that writers only append to.
//! Behind the horizon a bucket cannot be rebuilt, so there the values of a new row are logged too.

use super::layout::Layout;
use super::relation::{open_checked, open_heap};
use super::roles::session_is_restoring;
use super::time::ALL_TIME;
use crate::pg::error::raise_with;
use crate::pg::function::Texts;
use crate::pg::relation::Relation;
use crate::pg::tuple::Tuple;
use pgrx::pg_sys::{self, BOOLOID, Datum, Oid, TIMESTAMPTZOID};
use pgrx::{PgSqlErrorCode, pg_guard};
use sketch_core::Result;
use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::ffi::CStr;
use std::num::NonZeroUsize;
use std::ops::Range;
use std::rc::Rc;

/// Past this, a transaction forgets what it has noted, which costs only repeated notes.
const MAX_REMEMBERED: usize = 1 << 20;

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
    horizon: i64,
    last_noted: Range<i64>,
    noted: BTreeSet<i64>,
}

impl Watch {
    fn new(table: Oid, arguments: &[&[u8]]) -> Result<Option<Self>> {
        Ok(Layout::find(table, arguments)?.map(|layout| Self { layout, memory: RefCell::default() }))
    }

    #[inline]
    fn recorder(&self) -> Recorder<'_> {
        let mut memory = self.memory.borrow_mut();
        // SAFETY: a trigger runs in a transaction that can write.
        let transaction = unsafe { pg_sys::GetCurrentFullTransactionId() }.value;
        if memory.transaction != transaction {
            *memory = Memory { transaction, horizon: self.announced_horizon(), ..Memory::default() };
        }
        Recorder { layout: &self.layout, memory }
    }

    /// Whoever moves the horizon writes the fence and then waits for the holders of this lock. So a writer either sees
    /// the move, committed or not, or ends before it.
    fn announced_horizon(&self) -> i64 {
        // SAFETY: it only takes a lock.
        unsafe { pg_sys::LockRelationOid(self.layout.notes, pg_sys::RowExclusiveLock as i32) };
        let mut horizon = ALL_TIME.start;
        open_checked(self.layout.fence, pg_sys::AccessShareLock, &[TIMESTAMPTZOID]).scan_dirty(|row| {
            horizon = row.get(NonZeroUsize::MIN).map_or(horizon, |seen| horizon.max(seen.value() as i64));
        });
        horizon
    }
}

struct Recorder<'a> {
    layout: &'a Layout,
    memory: std::cell::RefMut<'a, Memory>,
}

impl Recorder<'_> {
    /// Returns the row's time if it was logged as late.
    #[inline]
    fn inserted(&mut self, row: Tuple) -> Option<i64> {
        let moment = self.layout.moment(row)?;
        self.note(moment);
        (moment < self.memory.horizon).then(|| {
            if session_is_restoring() {
                self.refuse_restored_row();
            }
            let late = open_checked(self.layout.late, pg_sys::RowExclusiveLock, &self.layout.types);
            // SAFETY: the log was just checked to have the types of these columns.
            unsafe { late.append(self.layout.columns.iter().map(|&column| row.get(column))) };
            moment
        })
    }

    #[cold]
    fn refuse_restored_row(&self) -> ! {
        let table = Relation::locked(self.layout.table).name();
        raise_with(
            PgSqlErrorCode::ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
            format!("cannot restore rows of \"{table}\" behind the horizon of its rollup, which may count them twice"),
            "Restore schema and data in one run. If the rows were never counted, load them with a plain COPY.",
        )
    }

    fn removed(&mut self, row: Tuple, is_update: bool) {
        let Some(moment) = self.layout.moment(row) else { return };
        if is_update && moment < self.memory.horizon {
            let table = Relation::locked(self.layout.table).name();
            raise_with(
                PgSqlErrorCode::ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
                format!("cannot update a counted column of \"{table}\" in a row behind the horizon of its rollup"),
                "Its old values cannot be taken out of the sketches. Deleting the row keeps its counts.",
            );
        }
        self.note(moment);
    }

    fn truncated(&mut self) {
        if self.layout.table == self.layout.source {
            self.append_note(ALL_TIME);
        } else {
            open_heap(self.layout.table, pg_sys::NoLock).scan_latest(|row| self.removed(row, false));
        }
    }

    #[inline]
    fn note(&mut self, moment: i64) {
        if self.memory.last_noted.contains(&moment) {
            return;
        }
        let bucket = self.layout.bucket(moment);
        if self.memory.noted.len() == MAX_REMEMBERED {
            self.memory.noted.clear();
        }
        if self.memory.noted.insert(bucket.start) {
            self.append_note(bucket.clone());
        }
        self.memory.last_noted = bucket;
    }

    fn append_note(&self, times: Range<i64>) {
        let notes = open_checked(self.layout.notes, pg_sys::NoLock, &[TIMESTAMPTZOID, TIMESTAMPTZOID, BOOLOID]);
        // SAFETY: these are the types just checked.
        unsafe { notes.append([times.start.into(), times.end.into(), Datum::from(true)].into_iter().map(Some)) };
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
    let watch = Watch::new(table, &arguments)?.map(Rc::new);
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
        pg_sys::TRIGGER_EVENT_DELETE => watch.recorder().removed(first, first.has_moved()),
        _ => {
            let new = row(fired.tg_newtuple);
            if !watch.layout.columns.iter().all(|&column| first.agrees_with(new, column)) {
                let mut recorder = watch.recorder();
                recorder.removed(first, true);
                recorder.inserted(new);
            }
        }
    }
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
        let arguments: Vec<_> = arguments.iter().flatten().collect();
        let watch = Watch::new(table, &arguments)?.expect("the table is part of the rollup's source");
        let (mut recorder, mut newest_late) = (watch.recorder(), None);
        open_heap(table, pg_sys::ShareLock).scan_latest(|row| newest_late = newest_late.max(recorder.inserted(row)));
        Ok(newest_late.map(Datum::from))
    }

    fn forget_notes(_) {
        WATCHES.with_borrow_mut(BTreeMap::clear);
        // SAFETY: it is called in a transaction. A note may stand for a function that was replaced since that began.
        unsafe { pg_sys::AcceptInvalidationMessages() };
        Ok(Some(Datum::null()))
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
