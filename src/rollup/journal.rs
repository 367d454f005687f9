//! What this transaction has deleted and inserted behind the horizon of each rollup. There a deleted row keeps its
//! counts and an inserted one adds to them, so a row that is both must be told from two.

use crate::pg::tuple::OwnedTuple;
use pgrx::pg_guard;
use pgrx::pg_sys::{self, CommandId, ItemPointerData, Oid, SubTransactionId};
use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, HashMap, HashSet};
use std::ffi::c_void;

/// Past this many rows of either kind, it remembers no more of them.
pub const MAX_ROWS: usize = 10_000_000;

/// A hash of the columns of a row that a rollup reads.
pub type Print = (u64, u64);

/// A table, and a block and an item in it.
pub type Place = (Oid, (u32, u16));

/// A deleted row that the next one inserted may turn out to replace.
pub struct Leaving {
    pub row: OwnedTuple,
    pub print: Print,
    pub moment: i64,
    pub table: Oid,
    pub command: CommandId,
    pub subtransaction: SubTransactionId,
}

/// Where a row is counted that was inserted before its equal was deleted.
pub enum Twin {
    Logged(ItemPointerData),
    Refreshed,
}

struct Inserted {
    print: Print,
    place: Place,
    /// Where it was logged as late, unless it took the place of a deleted row.
    logged: Option<ItemPointerData>,
}

#[derive(Default)]
struct Twins {
    deleted: usize,
    logged: Vec<usize>,
}

#[derive(Default)]
pub struct Journal {
    deleted: Vec<Print>,
    /// The earliest and the latest of their times.
    deleted_times: Option<(i64, i64)>,
    inserted: Vec<Inserted>,
    /// Inserted rows that were taken out of the late log again, because their twins were deleted after them.
    withdrawn: Vec<usize>,
    /// How long the three lists were when each subtransaction first added to them.
    marks: Vec<(SubTransactionId, [usize; 3])>,
    /// How many inserted rows a refresh has since taken from the log.
    refreshed: usize,
    /// Most transactions only delete or only insert, and never need these.
    twins: Option<HashMap<Print, Twins>>,
    places: Option<HashSet<Place>>,
    /// The subtransaction in which rows left that are not remembered.
    blind_since: Option<SubTransactionId>,
    pub leaving: Option<Leaving>,
    /// What it was before a rebuild, which may yet be rolled back.
    earlier: Option<(SubTransactionId, Box<Journal>)>,
}

thread_local! {
    static JOURNALS: RefCell<BTreeMap<i32, Journal>> = const { RefCell::new(BTreeMap::new()) };
    /// Rows that earlier commands inserted are in the buckets or the log, whatever the horizon was then.
    static LAST_REFRESH: Cell<CommandId> = const { Cell::new(0) };
    static IS_LISTENING: Cell<bool> = const { Cell::new(false) };
}

pub fn subtransaction() -> SubTransactionId {
    // SAFETY: it only reads the backend's state.
    unsafe { pg_sys::GetCurrentSubTransactionId() }
}

fn listen() {
    if !IS_LISTENING.replace(true) {
        // SAFETY: the callbacks live as long as the backend.
        unsafe {
            pg_sys::RegisterXactCallback(Some(on_transaction), std::ptr::null_mut());
            pg_sys::RegisterSubXactCallback(Some(on_subtransaction), std::ptr::null_mut());
        }
    }
}

/// `work` must not call into PostgreSQL for anything that can raise or run a subtransaction.
pub fn with<R>(rollup: i32, work: impl FnOnce(&mut Journal) -> R) -> R {
    listen();
    JOURNALS.with_borrow_mut(|journals| work(journals.entry(rollup).or_default()))
}

#[inline]
pub fn may_have_leavers() -> bool {
    JOURNALS.with_borrow(|journals| journals.values().any(|journal| journal.leaving.is_some()))
}

/// A refresh in this transaction has emptied the logs.
pub fn note_refresh() {
    listen();
    // SAFETY: it only reads the backend's state.
    LAST_REFRESH.set(unsafe { pg_sys::GetCurrentCommandId(false) });
    JOURNALS.with_borrow_mut(|journals| {
        journals.values_mut().for_each(|journal| journal.refreshed = journal.inserted.len());
    });
}

impl Journal {
    fn mark(&mut self) {
        let current = subtransaction();
        if self.marks.last().is_none_or(|&(marked, _)| marked != current) {
            self.marks.push((current, [self.deleted.len(), self.inserted.len(), self.withdrawn.len()]));
        }
    }

    fn twins_of(&mut self, print: Print) -> Option<&mut Twins> {
        let gather = || {
            let mut all = HashMap::<Print, Twins>::new();
            self.deleted.iter().for_each(|&print| all.entry(print).or_default().deleted += 1);
            let withdrawn: HashSet<_> = self.withdrawn.iter().collect();
            for (number, row) in self.inserted.iter().enumerate() {
                let twins = all.entry(row.print).or_default();
                if row.logged.is_none() || withdrawn.contains(&number) {
                    twins.deleted = twins.deleted.saturating_sub(1);
                } else {
                    twins.logged.push(number);
                }
            }
            all
        };
        if self.twins.is_none() {
            self.twins = Some(gather());
        }
        self.twins.as_mut()?.get_mut(&print)
    }

    /// Gives this row's twin, which must no longer count. A row that the transaction inserted has none: it was a late
    /// event, and is now being purged. `place` is where the row is, if it may be such a one.
    pub fn delete(&mut self, print: Print, moment: i64, place: Option<Place>) -> Option<Twin> {
        let (first, last) = self.deleted_times.unwrap_or((moment, moment));
        self.deleted_times = Some((first.min(moment), last.max(moment)));
        if self.deleted.len() >= MAX_ROWS {
            self.lose_sight();
            return None;
        }
        self.mark();
        let may_have_twin = !self.inserted.is_empty() && !place.is_some_and(|place| self.has_inserted(place));
        let twin = may_have_twin.then(|| self.twins_of(print)?.logged.pop()).flatten();
        self.deleted.push(print);
        self.withdrawn.extend(twin);
        if let (None, Some(all)) = (twin, &mut self.twins) {
            all.entry(print).or_default().deleted += 1;
        }
        let logged = self.inserted[twin?].logged?;
        Some(if twin? < self.refreshed { Twin::Refreshed } else { Twin::Logged(logged) })
    }

    /// Whether a deleted row has counts that this one can take over. `insert` must follow.
    pub fn takes_over(&mut self, print: Print) -> bool {
        let twins = if self.deleted.is_empty() { None } else { self.twins_of(print) };
        twins.filter(|twins| twins.deleted > 0).map(|twins| twins.deleted -= 1).is_some()
    }

    pub fn insert(&mut self, print: Print, place: Place, logged: Option<ItemPointerData>) {
        if self.inserted.len() >= MAX_ROWS && logged.is_some() {
            return;
        }
        self.mark();
        if let (Some(_), Some(all)) = (logged, &mut self.twins) {
            all.entry(print).or_default().logged.push(self.inserted.len());
        }
        if let Some(places) = &mut self.places {
            places.insert(place);
        }
        self.inserted.push(Inserted { print, place, logged });
    }

    pub fn lose_sight(&mut self) {
        self.blind_since.get_or_insert_with(subtransaction);
    }

    fn start_over(&mut self, is_blind: bool) {
        let earlier = Box::new(std::mem::take(self));
        if is_blind || earlier.is_blind() {
            self.lose_sight();
        }
        self.earlier = Some((subtransaction(), earlier));
    }

    pub fn is_blind(&self) -> bool {
        self.blind_since.is_some()
    }

    fn has_inserted(&mut self, place: Place) -> bool {
        self.places.get_or_insert_with(|| self.inserted.iter().map(|row| row.place).collect()).contains(&place)
    }

    /// Whether the trigger has yet to see a row that this transaction inserted. `None` if that is not known.
    pub fn awaits(&mut self, place: Place, command: CommandId) -> Option<bool> {
        let is_seen = command < LAST_REFRESH.get() || self.has_inserted(place);
        (is_seen || self.inserted.len() < MAX_ROWS).then_some(!is_seen)
    }

    fn roll_back(&mut self, aborted: SubTransactionId) {
        while let Some((_, earlier)) = self.earlier.take_if(|(since, _)| *since >= aborted) {
            *self = *earlier;
        }
        self.blind_since = self.blind_since.filter(|&since| since < aborted);
        self.leaving = self.leaving.take().filter(|row| row.subtransaction < aborted);
        // Marks of the aborted subtransaction and its children are the last, since later ones have higher ids.
        let kept = self.marks.iter().rposition(|&(marked, _)| marked < aborted).map_or(0, |last| last + 1);
        if let Some(&(_, [deleted, inserted, withdrawn])) = self.marks.get(kept) {
            self.marks.truncate(kept);
            self.deleted.truncate(deleted);
            self.inserted.truncate(inserted);
            self.withdrawn.truncate(withdrawn);
            (self.refreshed, self.twins, self.places) = (self.refreshed.min(inserted), None, None);
        }
    }
}

#[pg_guard]
unsafe extern "C-unwind" fn on_transaction(event: pg_sys::XactEvent::Type, _argument: *mut c_void) {
    use pg_sys::XactEvent::*;
    if matches!(event, XACT_EVENT_COMMIT | XACT_EVENT_ABORT | XACT_EVENT_PREPARE) {
        JOURNALS.with_borrow_mut(BTreeMap::clear);
        LAST_REFRESH.set(0);
    }
}

#[pg_guard]
unsafe extern "C-unwind" fn on_subtransaction(
    event: pg_sys::SubXactEvent::Type,
    ended: SubTransactionId,
    _parent: SubTransactionId,
    _argument: *mut c_void,
) {
    if event == pg_sys::SubXactEvent::SUBXACT_EVENT_ABORT_SUB {
        JOURNALS.with_borrow_mut(|journals| journals.values_mut().for_each(|journal| journal.roll_back(ended)));
    }
}

sql_function! {
    fn doubt_deleted_rows(_, rollup: i32, forgets_inserted: bool) {
        with(rollup, |journal| {
            let has_deleted = !journal.deleted.is_empty();
            if has_deleted || forgets_inserted {
                journal.start_over(has_deleted);
            }
        });
        note_refresh();
        Ok(Some(pg_sys::Datum::null()))
    }

    fn forget_deleted_rows(_, rollup: i32, starts: i64, ends: i64) {
        with(rollup, |journal| {
            let touched = journal.deleted_times.filter(|&(first, last)| last >= starts && first < ends);
            let Some((first, last)) = touched else { return };
            // If the range cuts them, some have lost their counts and some have not.
            journal.start_over(first < starts || last >= ends);
        });
        note_refresh();
        Ok(Some(pg_sys::Datum::null()))
    }
}
