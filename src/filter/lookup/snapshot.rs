//! The snapshot that a plain query would have had.
//!
//! Under READ COMMITTED a plain query locks its tables and then takes its snapshot. A function gets them the other way
//! round, so it would miss what the lock's holder wrote, and after a rewrite or a swap see no rows at all. So the
//! caller's snapshot can be given a later stand-in, which all look-ups and reads of rollups
//! under it then share.

use std::sync::{Mutex, MutexGuard, PoisonError};

use pgrx::PgSqlErrorCode;
use pgrx::pg_sys::{self, TransactionId};

use crate::filter::sys::next_full_xid;
use crate::filter::watch;
use crate::pg::error::raise_with;
use crate::pg::list::slice;

// These run for each row, and cannot raise, so they are called without pgrx's guard.
unsafe extern "C" {
    fn ActiveSnapshotSet() -> bool;
    fn GetActiveSnapshot() -> pg_sys::Snapshot;
}

/// Each serialized, beside what it stands in for. That one is older and active, so it keeps the rows from VACUUM.
static STAND_INS: Mutex<Vec<(Seen, Kept)>> = Mutex::new(Vec::new());

/// A copy of a snapshot. It keeps no row from VACUUM, so an older one must stay in use.
#[derive(Clone)]
pub struct Kept(Vec<u8>);

impl Kept {
    /// # Safety
    /// `snapshot` is live.
    unsafe fn of(snapshot: pg_sys::Snapshot) -> Self {
        // SAFETY: by this function's contract, and there is room for it.
        unsafe {
            let mut bytes = vec![0; pg_sys::EstimateSnapshotSpace(snapshot)];
            pg_sys::SerializeSnapshot(snapshot, bytes.as_mut_ptr().cast());
            Self(bytes)
        }
    }

    pub fn active() -> Self {
        // SAFETY: it is copied at once.
        unsafe { Self::of(std::ptr::from_ref(active()).cast_mut()) }
    }

    /// Makes it active, for the caller to pop. It sees no more of this transaction's own changes than the caller does.
    fn push(&mut self) {
        // SAFETY: the restored snapshot is a private copy, which the pop frees. On an error, the abort pops it.
        unsafe {
            let restored = pg_sys::RestoreSnapshot(self.0.as_mut_ptr().cast());
            (*restored).curcid = active().curcid;
            pg_sys::PushActiveSnapshot(restored);
        }
    }

    pub fn under<T>(&mut self, work: impl FnOnce() -> T) -> T {
        self.push();
        let result = work();
        // SAFETY: it was pushed above.
        unsafe { pg_sys::PopActiveSnapshot() };
        result
    }
}

/// Which other transactions a snapshot sees.
pub struct Seen {
    xmax: TransactionId,
    running: [Vec<TransactionId>; 2],
}

impl Seen {
    pub fn by(snapshot: &pg_sys::SnapshotData) -> Seen {
        Seen { xmax: snapshot.xmax, running: running(snapshot).map(<[_]>::to_vec) }
    }

    pub fn now() -> Seen {
        // SAFETY: it is copied at once.
        Seen::by(unsafe { &*latest() })
    }

    pub fn is_that_of(&self, snapshot: &pg_sys::SnapshotData) -> bool {
        self.xmax == snapshot.xmax && self.running == running(snapshot)
    }

    /// As transactions end, xmax rises or fewer are running below it.
    pub fn is_later_than(&self, snapshot: &pg_sys::SnapshotData) -> bool {
        let lead = self.xmax.into_inner().wrapping_sub(snapshot.xmax.into_inner()) as i32;
        lead > 0 || lead == 0 && self.running.each_ref().map(Vec::len) < running(snapshot).map(<[_]>::len)
    }
}

/// Runs `work` under the right snapshot, and again under a later one if it had to wait for a lock.
pub fn after_locks<T>(mut work: impl FnMut() -> T) -> T {
    loop {
        let (result, has_waited) = noting_waits(|| with_stand_in(&mut work));
        if !(has_waited && advance()) {
            return result;
        }
    }
}

/// Tells whether `work` slept on a lock. The server records the mode of each such lock, and reads it only during the
/// sleep. That tells of the planner's waits too: for indexes, and for the tables behind views and policies.
#[inline(always)]
pub fn noting_waits<T>(work: impl FnOnce() -> T) -> (T, bool) {
    // SAFETY: the field is this backend's own, and the backend is not waiting.
    unsafe {
        let mode = &raw mut (*pg_sys::MyProc).waitLockMode;
        let earlier = mode.replace(pg_sys::NoLock as pg_sys::LOCKMODE);
        let result = work();
        let has_waited = *mode != pg_sys::NoLock as pg_sys::LOCKMODE;
        *mode = earlier.max(*mode);
        (result, has_waited)
    }
}

/// Makes what is committed by now stand in for the active snapshot. Tells whether look-ups then see more.
pub fn advance() -> bool {
    // SAFETY: each snapshot is copied or compared at once.
    unsafe {
        let now = Seen::now();
        if !is_per_statement() || !with_stand_in(|| now.is_later_than(active())) {
            return false;
        }
        let stand_in = (Seen::by(active()), Kept::of(latest()));
        stand_ins().push(stand_in);
    }
    watch::register();
    watch::note_activity();
    true
}

fn stand_in() -> Option<Kept> {
    // SAFETY: the snapshot is compared at once.
    let active = unsafe { active() };
    stand_ins().iter().rfind(|(replaced, _)| replaced.is_that_of(active)).map(|(_, it)| it.clone())
}

/// Makes the active snapshot's stand-in active, if it has one, for the caller to pop.
pub fn push_stand_in() -> bool {
    stand_in().map(|mut stand_in| stand_in.push()).is_some()
}

fn with_stand_in<T>(work: impl FnOnce() -> T) -> T {
    match stand_in() {
        Some(mut stand_in) => stand_in.under(work),
        None => work(),
    }
}

pub fn has_stand_in() -> bool {
    stand_in().is_some()
}

pub fn end_transaction() {
    stand_ins().clear();
}

fn stand_ins() -> MutexGuard<'static, Vec<(Seen, Kept)>> {
    STAND_INS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// At the higher levels a plain query, too, keeps the snapshot of its transaction.
pub fn is_per_statement() -> bool {
    // SAFETY: a backend has one thread.
    unsafe { pg_sys::XactIsoLevel < pg_sys::XACT_REPEATABLE_READ as i32 }
}

/// The active snapshot's xmin with its epoch, or none if only the table may answer:
/// under SERIALIZABLE a "no" must leave predicate locks for a later insert to conflict with.
pub fn full_xmin() -> Option<u64> {
    // SAFETY: a backend has one thread, and nothing here pops the snapshot.
    let (snapshot, is_serializable) = unsafe { (active(), pg_sys::XactIsoLevel == pg_sys::XACT_SERIALIZABLE as i32) };
    if is_serializable || snapshot.snapshot_type != pg_sys::SnapshotType::SNAPSHOT_MVCC {
        return None;
    }
    let next = next_full_xid();
    next.checked_sub((next as u32).wrapping_sub(snapshot.xmin.into_inner()).into())
}

/// # Safety
/// The snapshot stays active for `'a`.
pub unsafe fn active<'a>() -> &'a pg_sys::SnapshotData {
    // SAFETY: the snapshot is read only if there is one.
    unsafe {
        if !ActiveSnapshotSet() {
            raise_with(
                PgSqlErrorCode::ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
                "cannot look a key up without a snapshot",
                "Call the function from a query.",
            );
        }
        &*GetActiveSnapshot()
    }
}

/// It lasts until a catalog is next read. Unlike `GetLatestSnapshot`, this is allowed in a parallel query.
fn latest() -> pg_sys::Snapshot {
    // SAFETY: in a transaction.
    unsafe {
        pg_sys::InvalidateCatalogSnapshot();
        pg_sys::GetCatalogSnapshot(pg_sys::RelationRelationId)
    }
}

fn running(snapshot: &pg_sys::SnapshotData) -> [&[TransactionId]; 2] {
    // SAFETY: a snapshot holds that many ids.
    unsafe { [slice(snapshot.xip, snapshot.xcnt as usize), slice(snapshot.subxip, snapshot.subxcnt as usize)] }
}
