//! A user's call into schema `sketch` is started again, with what it did rolled back, when it has met a lock that it
//! should not wait for, DDL that its snapshot does not hide, or a row on which an expression raises.

use super::inputs::is_about_a_row;
use super::relation::{find_relation, open_checked};
use crate::filter::snapshot;
use crate::pg::attempt::{Subtransaction, catch};
use crate::pg::call::Word;
use crate::pg::error::{guard, raise_with};
use pgrx::PgSqlErrorCode::{self, *};
use pgrx::pg_sys::{self, Datum, FunctionCallInfo, INT4OID};
use std::cell::RefCell;
use std::num::NonZeroUsize;
use std::ops::ControlFlow;
use std::time::{Duration, Instant};

unsafe extern "C-unwind" {
    fn ThrowErrorData(error: *mut pg_sys::ErrorData);
}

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

/// Whether DDL that no snapshot hides has committed on one of these rollups since the active snapshot was taken.
fn is_overtaken(rollups: &[i32]) -> bool {
    let barriers = find_relation(c"sketch_internal", c"barrier").expect("the catalog has barriers");
    let mut is_overtaken = false;
    open_checked(barriers, pg_sys::AccessShareLock, &[INT4OID]).scan_committed(|barrier| {
        is_overtaken |= barrier.get(NonZeroUsize::MIN).is_some_and(|rollup| rollups.contains(&i32::of(rollup)))
            && !barrier.is_own()
            // SAFETY: a function runs under a snapshot.
            && unsafe { pg_sys::XidInMVCCSnapshot(barrier.xmin(), pg_sys::GetActiveSnapshot()) };
        ControlFlow::Continue(())
    });
    is_overtaken
}

fn refuse_overtaken() -> ! {
    raise_with(
        ERRCODE_T_R_SERIALIZATION_FAILURE,
        "could not read a rollup, because its source was rewritten, truncated or otherwise changed in the meantime",
        "Run the transaction again.",
    )
}

/// Whether the attempt that has just ended well must be made again under a later snapshot. It pops any stand-in.
fn needs_later_snapshot(function: pg_sys::Oid, is_standing_in: bool, has_waited: bool) -> bool {
    let watched = ATTEMPT.with_borrow_mut(|attempt| std::mem::take(&mut attempt.watched));
    let is_overtaken = !watched.is_empty() && is_overtaken(&watched);
    if is_standing_in {
        // SAFETY: the attempt pushed it.
        unsafe { pg_sys::PopActiveSnapshot() };
    }
    if watched.is_empty() {
        return false;
    } else if is_overtaken && !snapshot::is_per_statement() {
        refuse_overtaken();
    }
    // SAFETY: the function exists. A volatile one takes a snapshot for each statement anyway.
    let is_behind = is_overtaken || has_waited && unsafe { pg_sys::func_volatile(function) } as u8 != b'v';
    let is_again = is_behind && snapshot::advance() || !is_standing_in && snapshot::has_stand_in();
    ATTEMPT.with_borrow_mut(|attempt| attempt.is_overtaken |= is_again);
    is_again
}

/// Whether another attempt may get past this error. It pauses first if that takes others to move on.
fn can_get_past(code: i32) -> bool {
    let is_lock = [ERRCODE_LOCK_NOT_AVAILABLE, ERRCODE_T_R_DEADLOCK_DETECTED].contains(&PgSqlErrorCode::from(code));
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

/// Raises an error as the caller's own, without our functions and generated SQL, which may quote what it cannot read.
///
/// # Safety
/// `error` came from `catch`, and nothing up to PostgreSQL holds anything to drop.
unsafe fn raise_plainly(error: *mut pg_sys::ErrorData, shows_context: bool) -> ! {
    // SAFETY: by this function's contract.
    unsafe {
        if !shows_context {
            ((*error).context, (*error).internalquery) = (std::ptr::null_mut(), std::ptr::null_mut());
            ((*error).cursorpos, (*error).internalpos) = (0, 0);
        }
        ThrowErrorData(error);
    }
    unreachable!("an ERROR does not return")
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

/// Makes the outermost call of a backend into the extension.
///
/// # Safety
/// `fcinfo` is the function manager's, PostgreSQL is the caller, and `run` makes the call as `catch` requires.
pub unsafe fn call(fcinfo: FunctionCallInfo, mut run: impl FnMut() -> Datum) -> Datum {
    // SAFETY: by this function's contract. Each subtransaction and snapshot is ended here, or by an error.
    unsafe {
        let (shows_context, is_single) = guard(|| {
            ATTEMPT.set(Attempt { patience: pg_sys::LockTimeout, began: Some(Instant::now()), ..Attempt::default() });
            protect_arguments(fcinfo);
            let is_trigger = pgrx::is_a((*fcinfo).context, pg_sys::NodeTag::T_TriggerData)
                || pgrx::is_a((*fcinfo).context, pg_sys::NodeTag::T_EventTriggerData);
            let is_debugging = pg_sys::client_min_messages <= pg_sys::DEBUG1 as i32 && pg_sys::superuser();
            (is_debugging, is_trigger || pg_sys::IsInParallelMode() || !pg_sys::ActiveSnapshotSet())
        });
        if is_single {
            return catch(run).unwrap_or_else(|error| raise_plainly(error, shows_context));
        }
        loop {
            let subtransaction = guard(|| Subtransaction::begin());
            let mut is_final = false;
            let outcome = catch(|| {
                let is_standing_in =
                    ATTEMPT.with_borrow(|attempt| attempt.is_overtaken) && guard(snapshot::push_stand_in);
                (*fcinfo).isnull = false;
                let (result, has_waited) = snapshot::noting_waits(&mut run);
                guard(|| {
                    is_final = !needs_later_snapshot((*(*fcinfo).flinfo).fn_oid, is_standing_in, has_waited);
                    take_rows_out(fcinfo, subtransaction, is_final);
                });
                result
            });
            guard(|| subtransaction.end(outcome.is_ok() && is_final));
            match outcome {
                Ok(result) if is_final => return result,
                Err(error) if !guard(|| can_get_past((*error).sqlerrcode)) => raise_plainly(error, shows_context),
                _ => ATTEMPT.with_borrow_mut(|attempt| {
                    (attempt.number, attempt.gives_way) = (attempt.number + 1, false);
                    attempt.watched.clear();
                }),
            }
        }
    }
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
        Ok(Some(ATTEMPT.with_borrow_mut(|attempt| {
            attempt.watched.push(rollup);
            attempt.is_overtaken.into()
        })))
    }

    fn is_careful(_) {
        Ok(Some(ATTEMPT.with_borrow_mut(|attempt| {
            attempt.evaluates = true;
            attempt.is_careful.into()
        })))
    }
}
