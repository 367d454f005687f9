//! A user's call into schema `sketch` is started again, with what it did rolled back, when it has met a lock that it
//! should not wait for, DDL that its snapshot does not hide, or a row on which an expression raises.

use super::inputs::is_about_a_row;
use super::relation::{find_relation, open_checked};
use crate::filter::snapshot::{self, Kept};
use crate::pg::attempt::{Subtransaction, catch, shielded};
use crate::pg::call::Word;
use crate::pg::error::{Raised, guard, raise, raise_with};
use pgrx::PgSqlErrorCode::{self, *};
use pgrx::pg_sys::{self, Datum, FunctionCallInfo, INT4OID};
use std::cell::RefCell;
use std::mem::ManuallyDrop;
use std::num::NonZeroUsize;
use std::ops::ControlFlow;
use std::time::{Duration, Instant};

/// After this many attempts, an error is no longer put down to a change that came in between.
const MAX_OVERTAKEN: u32 = 8;

#[derive(Default)]
struct Attempt {
    number: u32,
    /// The caller's own lock_timeout.
    patience: i32,
    began: Option<Instant>,
    gives_way: bool,
    has_given_way: bool,
    /// The rollups that it reads under its first snapshot.
    watched: Vec<i32>,
    is_overtaken: bool,
    evaluates: bool,
    is_careful: bool,
}

impl Attempt {
    fn waited(&self) -> Duration {
        self.began.map_or(Duration::ZERO, |began| began.elapsed())
    }

    fn should_look_closer(&self, code: i32) -> bool {
        self.evaluates && !self.is_careful && is_about_a_row(code)
    }

    fn may_wait(&self) -> bool {
        self.patience == 0 || self.waited().as_millis() < self.patience as u128
    }
}

thread_local! {
    static ATTEMPT: RefCell<Attempt> = RefCell::default();
}

/// Whether DDL that no snapshot hides has come after the active snapshot, on one of these rollups: that of others,
/// which has committed, or else this transaction's own.
fn is_overtaken(rollups: &[i32], by_own: bool) -> bool {
    let barriers = find_relation(c"sketch_internal", c"barrier").expect("the catalog has barriers");
    let mut is_overtaken = false;
    open_checked(barriers, pg_sys::AccessShareLock, &[INT4OID]).scan_committed(|barrier| {
        // SAFETY: a function runs under a snapshot.
        let is_later = || unsafe {
            let snapshot = pg_sys::GetActiveSnapshot();
            match barrier.inserted_by() {
                Some(command) => by_own && command >= (*snapshot).curcid,
                None => !by_own && pg_sys::XidInMVCCSnapshot(barrier.xmin(), snapshot),
            }
        };
        is_overtaken |=
            barrier.get(NonZeroUsize::MIN).is_some_and(|rollup| rollups.contains(&i32::of(rollup))) && is_later();
        ControlFlow::Continue(())
    });
    is_overtaken
}

fn refuse_overtaken() -> ! {
    raise_with(
        ERRCODE_T_R_SERIALIZATION_FAILURE,
        "could not read a rollup, because it or its source was altered, rewritten or truncated in the meantime",
        "Run the transaction again.",
    )
}

/// Whether the attempt that has just ended well must be made again under a later snapshot. It pops any stand-in.
fn needs_later_snapshot(is_standing_in: bool, has_waited: bool) -> bool {
    let watched = ATTEMPT.with_borrow_mut(|attempt| std::mem::take(&mut attempt.watched));
    let is_overtaken = !watched.is_empty() && is_overtaken(&watched, false);
    if is_standing_in {
        // SAFETY: the attempt pushed it.
        unsafe { pg_sys::PopActiveSnapshot() };
    }
    if watched.is_empty() {
        return false;
    } else if is_overtaken && !snapshot::is_per_statement() {
        refuse_overtaken();
    }
    let is_again = (is_overtaken || has_waited) && snapshot::advance() || !is_standing_in && snapshot::has_stand_in();
    ATTEMPT.with_borrow_mut(|attempt| attempt.is_overtaken |= is_again);
    is_again
}

/// Whether another attempt may get past this error. It pauses first if that takes others to move on.
fn can_get_past(code: i32) -> bool {
    let is_lock = [ERRCODE_LOCK_NOT_AVAILABLE, ERRCODE_T_R_DEADLOCK_DETECTED].contains(&PgSqlErrorCode::from(code));
    // An update of the extension may have replaced what the call was running, while it waited.
    if code == ERRCODE_UNDEFINED_FUNCTION as i32 && ATTEMPT.with_borrow(|it| it.number == 0) && snapshot::advance() {
        ATTEMPT.with_borrow_mut(|attempt| attempt.is_overtaken = true);
        return true;
    }
    // A change of the rollup may have taken away what the call was reading.
    let (watched, may_repeat) = ATTEMPT.with_borrow(|it| (it.watched.clone(), it.number < MAX_OVERTAKEN));
    if code != ERRCODE_QUERY_CANCELED as i32 && may_repeat && !watched.is_empty() && is_overtaken(&watched, false) {
        ATTEMPT.with_borrow_mut(|attempt| attempt.is_overtaken = true);
        if snapshot::advance() {
            return true;
        }
    }
    let (waits, looks_closer) = ATTEMPT.with_borrow_mut(|attempt| {
        let looks_closer = attempt.should_look_closer(code);
        attempt.is_careful |= looks_closer;
        attempt.has_given_way = is_lock;
        (is_lock && attempt.gives_way && attempt.may_wait(), looks_closer)
    });
    if waits {
        // Two calls that have made each other give way must not do so again in step.
        let seconds = 0.01 + f64::from(ATTEMPT.with_borrow(Attempt::waited).subsec_micros() % 50) / 1000.0;
        // SAFETY: pg_sleep takes a float8.
        unsafe { pgrx::direct_function_call_as_datum(pg_sys::pg_sleep, &[Some(Datum::from(seconds.to_bits()))]) };
    }
    waits || looks_closer
}

/// A set that has spilled to files would lose them when the subtransaction ends, so it is copied or dropped first.
///
/// # Safety
/// The call has just returned, in this subtransaction.
unsafe fn take_rows_out(fcinfo: FunctionCallInfo, of: Subtransaction, are_wanted: bool) {
    // SAFETY: only a call that returns a set has a ReturnSetInfo, whose store holds rows of its descriptor.
    unsafe {
        let Some(result) = (*fcinfo).resultinfo.cast::<pg_sys::ReturnSetInfo>().as_mut() else { return };
        let inner = result.setResult;
        if inner.is_null() || (are_wanted && pg_sys::tuplestore_in_memory(inner)) {
            return;
        }
        result.setResult = std::ptr::null_mut();
        if are_wanted {
            let slot = pg_sys::MakeSingleTupleTableSlot(result.setDesc, &pg_sys::TTSOpsMinimalTuple);
            let current = (pg_sys::CurrentMemoryContext, pg_sys::CurrentResourceOwner);
            pg_sys::CurrentMemoryContext = (*result.econtext).ecxt_per_query_memory;
            pg_sys::CurrentResourceOwner = of.outer_owner;
            result.setResult = pg_sys::tuplestore_begin_heap(true, false, pg_sys::work_mem);
            (pg_sys::CurrentMemoryContext, pg_sys::CurrentResourceOwner) = current;
            while pg_sys::tuplestore_gettupleslot(inner, true, false, slot) {
                pg_sys::tuplestore_puttupleslot(result.setResult, slot);
            }
            pg_sys::ExecDropSingleTupleTableSlot(slot);
        }
        pg_sys::tuplestore_end(inner);
    }
}

/// PL/pgSQL takes over an expanded array that it may write, and frees it, though the next attempt needs it too.
///
/// # Safety
/// `fcinfo` is the function manager's.
unsafe fn protect_arguments(fcinfo: FunctionCallInfo) {
    // SAFETY: it has `nargs` arguments, of the types that its expression gives.
    unsafe {
        for (number, argument) in (*fcinfo).args.as_mut_slice((*fcinfo).nargs as usize).iter_mut().enumerate() {
            if !argument.isnull
                && pg_sys::get_typlen(pg_sys::get_fn_expr_argtype((*fcinfo).flinfo, number as i32)) == -1
            {
                argument.value = pg_sys::MakeExpandedObjectReadOnlyInternal(argument.value);
            }
        }
    }
}

/// Runs attempts until one stands. `settle` ends each that has gone well, and tells whether it does.
///
/// # Safety
/// PostgreSQL is the caller, or `catch` is, and `run` is as that requires.
unsafe fn repeat(
    is_single: bool,
    mut run: impl FnMut() -> Datum,
    mut settle: impl FnMut(Subtransaction, bool, bool) -> bool,
) -> Result<Datum, Raised> {
    // SAFETY: by this function's contract. Each subtransaction and snapshot is ended here, or by an error.
    unsafe {
        let (shows_context, outer) = guard(|| {
            let attempt = Attempt { patience: pg_sys::LockTimeout, began: Some(Instant::now()), ..Attempt::default() };
            let is_debugging = pg_sys::client_min_messages <= pg_sys::DEBUG1 as i32 && pg_sys::superuser();
            (is_debugging, ManuallyDrop::new(ATTEMPT.replace(attempt)))
        });
        let outcome = loop {
            if is_single {
                break catch(&mut run);
            }
            let subtransaction = guard(|| Subtransaction::begin());
            let mut is_final = false;
            let outcome = catch(|| {
                let is_standing_in =
                    ATTEMPT.with_borrow(|attempt| attempt.is_overtaken) && guard(snapshot::push_stand_in);
                let (result, has_waited) = snapshot::noting_waits(&mut run);
                guard(|| is_final = settle(subtransaction, is_standing_in, has_waited));
                result
            });
            guard(|| subtransaction.end(outcome.is_ok() && is_final));
            match outcome {
                Ok(_) if is_final => break outcome,
                Err(ref error) if !guard(|| can_get_past(error.code())) => break outcome,
                _ => ATTEMPT.with_borrow_mut(|attempt| {
                    (attempt.number, attempt.gives_way) = (attempt.number + 1, false);
                    attempt.watched.clear();
                }),
            }
        };
        ATTEMPT.set(ManuallyDrop::into_inner(outer));
        outcome.map_err(|error| if shows_context { error } else { error.without_context() })
    }
}

/// Whether an error can be rolled back, so that the backend goes on.
pub fn can_roll_back() -> bool {
    // SAFETY: both only read the backend's state.
    unsafe { !pg_sys::IsInParallelMode() && pg_sys::ActiveSnapshotSet() }
}

/// Makes the outermost call of a backend into the extension.
///
/// # Safety
/// `fcinfo` is the function manager's, PostgreSQL is the caller, and `run` makes the call as `catch` requires.
pub unsafe fn call(fcinfo: FunctionCallInfo, mut run: impl FnMut() -> Datum) -> Datum {
    // SAFETY: by this function's contract.
    unsafe {
        let is_single = guard(|| {
            protect_arguments(fcinfo);
            pgrx::is_a((*fcinfo).context, pg_sys::NodeTag::T_TriggerData)
                || pgrx::is_a((*fcinfo).context, pg_sys::NodeTag::T_EventTriggerData)
                || !can_roll_back()
        });
        let run = || {
            (*fcinfo).isnull = false;
            run()
        };
        let settle = |subtransaction, is_standing_in, has_waited: bool| {
            // A volatile function takes a snapshot for each statement anyway.
            let has_waited = has_waited && pg_sys::func_volatile((*(*fcinfo).flinfo).fn_oid) as u8 != b'v';
            let is_final = !needs_later_snapshot(is_standing_in, has_waited);
            take_rows_out(fcinfo, subtransaction, is_final);
            is_final
        };
        repeat(is_single, run, settle).unwrap_or_else(|error| error.throw())
    }
}

/// As `call`, for a read that Rust makes. The first that succeeds leaves its snapshot in `kept`, which the next then
/// use, since rows have been shown. An error that is returned has been rolled back.
pub fn read<T>(kept: &mut Option<Kept>, mut work: impl FnMut() -> sketch_core::Result<T>) -> Result<T, Raised> {
    let (is_first, mut result) = (kept.is_none(), None);
    let mut attempt = || {
        let mut work = || {
            let value = work().unwrap_or_else(|error| raise(error));
            let watched = ATTEMPT.with_borrow(|attempt| attempt.watched.clone());
            // SAFETY: it only reads the backend's state.
            let has_written = unsafe { pg_sys::GetTopTransactionIdIfAny() } != pg_sys::InvalidTransactionId;
            // A cursor's own transaction can truncate the source under it.
            if has_written && is_overtaken(&watched, true) || !is_first && is_overtaken(&watched, false) {
                refuse_overtaken();
            }
            value
        };
        result = Some(match kept {
            None => (work(), Some(Kept::active())),
            Some(kept) => (kept.under(work), None),
        });
    };
    if !super::roles::is_outermost() {
        attempt();
    } else {
        let is_single = !can_roll_back();
        let settle = |_, is_standing_in, has_waited| !is_first || !needs_later_snapshot(is_standing_in, has_waited);
        // SAFETY: it is called within `catch`, and the guard stops any unwinding.
        let repeated = shielded(|| unsafe { repeat(is_single, || (guard(&mut attempt), Datum::null()).1, settle) });
        match repeated.unwrap_or_else(|error| error.raise()) {
            Err(error) if is_single => error.raise(),
            outcome => outcome?,
        };
    }
    let (value, snapshot) = result.expect("the last attempt has gone well");
    *kept = kept.take().or(snapshot);
    Ok(value)
}

/// Has the running call repeated under a new snapshot if a barrier overtakes it.
pub fn watch(rollup: i32) {
    ATTEMPT.with_borrow_mut(|attempt| attempt.watched.push(rollup));
}

/// Refuses at once a snapshot that cannot be replaced, and whose catalog may not match the rollup's tables.
pub fn require_current(rollup: i32) {
    if !snapshot::is_per_statement() && is_overtaken(&[rollup], false) {
        refuse_overtaken();
    }
}

/// Has the running call repeated if a row may have made it fail, and tells whether it has been.
pub fn is_careful() -> bool {
    ATTEMPT.with_borrow_mut(|attempt| {
        attempt.evaluates = true;
        attempt.is_careful
    })
}

sql_function! {
    fn give_way(_) {
        // SAFETY: it only reads a setting.
        let deadlock_timeout = unsafe { pg_sys::DeadlockTimeout };
        Ok(Some(ATTEMPT.with_borrow_mut(|attempt| {
            attempt.gives_way = true;
            // Longer each time, so that short transactions that overlap do not keep it out for ever.
            let wait = (deadlock_timeout / 10 * (1 + attempt.number.min(20) as i32 / 5)).clamp(1, 500);
            Datum::from(if attempt.patience > 0 { wait.min(attempt.patience) } else { wait })
        })))
    }

    fn has_given_way(_) {
        Ok(Some(ATTEMPT.with_borrow_mut(|attempt| std::mem::take(&mut attempt.has_given_way)).into()))
    }

    fn may_wait(_) {
        Ok(Some(ATTEMPT.with_borrow(Attempt::may_wait).into()))
    }

    fn may_pass(_, sqlstate: &[u8]) {
        let code = sqlstate.iter().rev().fold(0, |code, byte| code << 6 | i32::from(byte.wrapping_sub(b'0') & 0x3f));
        let is_lock = code == ERRCODE_LOCK_NOT_AVAILABLE as i32;
        Ok(Some((is_lock || ATTEMPT.with_borrow(|attempt| attempt.should_look_closer(code))).into()))
    }

    fn watch(_, rollup: i32) {
        watch(rollup);
        Ok(Some(Datum::null()))
    }

    fn is_careful(_) {
        Ok(Some(is_careful().into()))
    }
}
