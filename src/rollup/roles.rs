//! Two call handlers that run PL/pgSQL as another role: `sketch_definer` as the function's owner, and
//! `sketch_as_role` as the role in its first argument.

use crate::pg::call::Call;
use crate::pg::error::{guard, raise_with};
use crate::pg::names::cached;
use crate::pg::{settings, varlena};
use pgrx::pg_sys::{self, Datum, Oid};
use pgrx::{PgSqlErrorCode, pg_guard};
use std::cell::{OnceCell, RefCell};
use std::ffi::{CStr, CString, c_void};

/// Besides the search_path, what generated SQL needs so that every value reads back as it was written.
const PINNED: [(&CStr, &CStr); 11] = [
    (c"search_path", c"pg_catalog, pg_temp"),
    (c"row_security", c"off"),
    (c"standard_conforming_strings", c"on"),
    (c"DateStyle", c"ISO"),
    (c"IntervalStyle", c"postgres"),
    (c"extra_float_digits", c"1"),
    (c"quote_all_identifiers", c"off"),
    (c"array_nulls", c"on"),
    // Casts that are marked immutable depend on these.
    (c"bytea_output", c"hex"),
    (c"xmlbinary", c"base64"),
    // Compiling takes longer than most of these queries, and speeds up none.
    (c"jit", c"off"),
];

const C_LANGUAGE: Oid = Oid::from_u32(13);

/// An owner counts every row of its table, even under FORCE ROW LEVEL SECURITY.
const RESTRICTIONS: u32 = pg_sys::SECURITY_RESTRICTED_OPERATION | pg_sys::SECURITY_NOFORCE_RLS;

enum Frame {
    Definer { caller: Oid, search_path: CString },
    AsRole,
}

thread_local! {
    static FRAMES: RefCell<Vec<(pg_sys::SubTransactionId, Frame)>> = const { RefCell::new(Vec::new()) };
    static PLPGSQL: OnceCell<Handler> = const { OnceCell::new() };
}

type Handler = unsafe extern "C-unwind" fn(pg_sys::FunctionCallInfo) -> Datum;

/// What to restore when a call returns. After an error, the abort does that.
#[derive(Clone, Copy)]
struct Saved {
    user: Oid,
    context: i32,
    settings: i32,
    pushed_snapshot: bool,
}

#[pg_guard]
unsafe extern "C-unwind" fn on_transaction(event: pg_sys::XactEvent::Type, _argument: *mut c_void) {
    if matches!(event, pg_sys::XactEvent::XACT_EVENT_ABORT | pg_sys::XactEvent::XACT_EVENT_PARALLEL_ABORT) {
        FRAMES.with_borrow_mut(Vec::clear);
    }
}

#[pg_guard]
unsafe extern "C-unwind" fn on_subtransaction(
    event: pg_sys::SubXactEvent::Type,
    ended: pg_sys::SubTransactionId,
    _parent: pg_sys::SubTransactionId,
    _argument: *mut c_void,
) {
    if event == pg_sys::SubXactEvent::SUBXACT_EVENT_ABORT_SUB {
        FRAMES.with_borrow_mut(|frames| frames.retain(|&(entered_in, _)| entered_in < ended));
    }
}

fn plpgsql() -> Handler {
    // SAFETY: the symbol is a function of the version-1 convention, and libraries are never unloaded.
    let load = || unsafe {
        let (library, symbol) = (c"$libdir/plpgsql".as_ptr(), c"plpgsql_call_handler".as_ptr());
        let address = pg_sys::load_external_function(library, symbol, true, std::ptr::null_mut());
        std::mem::transmute::<*mut c_void, Handler>(address)
    };
    PLPGSQL.with(|handler| *handler.get_or_init(load))
}

pub fn install() {
    // SAFETY: the callbacks live as long as the backend.
    unsafe {
        pg_sys::RegisterXactCallback(Some(on_transaction), std::ptr::null_mut());
        pg_sys::RegisterSubXactCallback(Some(on_subtransaction), std::ptr::null_mut());
    }
}

fn enter(role: Oid, restrictions: u32, frame: Frame, pinned: &[(&CStr, &CStr)]) -> Saved {
    // SAFETY: this follows PostgreSQL's own switch of role for an index build.
    unsafe {
        let (mut user, mut context, subtransaction) = (Oid::INVALID, 0, pg_sys::GetCurrentSubTransactionId());
        FRAMES.with_borrow_mut(|frames| frames.push((subtransaction, frame)));
        pg_sys::GetUserIdAndSecContext(&mut user, &mut context);
        pg_sys::SetUserIdAndSecContext(role, context | (pg_sys::SECURITY_LOCAL_USERID_CHANGE | restrictions) as i32);
        Saved { user, context, settings: settings::pin(pinned), pushed_snapshot: false }
    }
}

fn leave(saved: Saved) {
    // SAFETY: this undoes `enter`.
    unsafe {
        if saved.pushed_snapshot {
            pg_sys::PopActiveSnapshot();
        }
        // Rolling back undoes even a plain SET by a user's code.
        pg_sys::AtEOXact_GUC(false, saved.settings);
        pg_sys::SetUserIdAndSecContext(saved.user, saved.context);
    }
    FRAMES.with_borrow_mut(Vec::pop);
}

fn enter_definer(owner: Oid) -> Saved {
    // SAFETY: the setting is a string that is always set.
    let (caller, search_path) = unsafe { (pg_sys::GetUserId(), CStr::from_ptr(pg_sys::namespace_search_path).into()) };
    enter(owner, 0, Frame::Definer { caller, search_path }, &PINNED)
}

fn enter_as_role(call: Call) -> Saved {
    // SAFETY: it only reads the backend's state.
    if !unsafe { pg_sys::superuser() } {
        refuse("only a superuser can run a statement as another role");
    }
    let latest = call.get(2).unwrap_or(false);
    let role = call.get(0).expect("a role is given");
    if latest {
        // SAFETY: it is popped by `leave`, or by the abort after an error.
        unsafe { pg_sys::PushActiveSnapshot(pg_sys::GetLatestSnapshot()) };
    }
    Saved { pushed_snapshot: latest, ..enter(role, restrictions_for(role), Frame::AsRole, &PINNED) }
}

/// The restriction keeps a role's code from leaving traps in another's session. In its own, it only breaks triggers.
fn restrictions_for(role: Oid) -> u32 {
    let is_caller = FRAMES
        .with_borrow(|frames| matches!(frames.last(), Some((_, Frame::Definer { caller, .. })) if *caller == role));
    if is_caller { pg_sys::SECURITY_NOFORCE_RLS } else { RESTRICTIONS }
}

fn within<R>(saved: Saved, work: impl FnOnce() -> R) -> R {
    let result = work();
    leave(saved);
    result
}

/// Runs `work` as a statement of `sketch_as_role` would be.
pub fn as_role<R>(role: Oid, work: impl FnOnce() -> R) -> R {
    within(enter(role, RESTRICTIONS, Frame::AsRole, &PINNED), work)
}

/// The same, directly within `as_definer`, which has pinned the settings.
pub fn as_owner<R>(role: Oid, work: impl FnOnce() -> R) -> R {
    within(enter(role, restrictions_for(role), Frame::AsRole, &[]), work)
}

/// Runs `work` as a function of `sketch_definer` with this owner would be.
pub fn as_definer<R>(owner: Oid, work: impl FnOnce() -> R) -> R {
    within(enter_definer(owner), work)
}

pub fn is_outermost() -> bool {
    FRAMES.with_borrow(Vec::is_empty)
}

/// PL/pgSQL runs outside the guard, which would raise its errors anew without their context.
///
/// # Safety
/// `fcinfo` is the function manager's, and PostgreSQL is the caller.
unsafe fn delegate(fcinfo: pg_sys::FunctionCallInfo, enter: fn(Call) -> Saved) -> Datum {
    // SAFETY: by this function's contract. An error jumps over this frame, which holds nothing to drop.
    unsafe {
        let (handler, saved) = guard(|| (plpgsql(), enter(Call::new(&fcinfo))));
        let result = handler(fcinfo);
        guard(|| leave(saved));
        result
    }
}

entry_point!("pg_sketch_definer_handler", |fcinfo| {
    // SAFETY: only PostgreSQL's function manager calls this symbol.
    unsafe {
        let run = || match guard(|| successor(Call::new(&fcinfo))) {
            Some(function) => function(fcinfo),
            None => delegate(fcinfo, |call| enter_definer(running(call).proowner)),
        };
        if is_outermost() { super::attempts::call(fcinfo, run) } else { run() }
    }
});
entry_point!("pg_sketch_as_role_handler", |fcinfo| {
    // SAFETY: only PostgreSQL's function manager calls this symbol.
    unsafe { delegate(fcinfo, enter_as_role) }
});

fn running(call: Call) -> pg_sys::FormData_pg_proc {
    // SAFETY: the call is live.
    cached(unsafe { (*(*call.raw()).flinfo).fn_oid }).expect("the running function was dropped")
}

/// What an update of the extension has put in C since the query began, in the place of a function in PL/pgSQL.
fn successor(call: Call) -> pg_sys::PGFunction {
    let mut found = pg_sys::FmgrInfo::default();
    if running(call).prolang == C_LANGUAGE {
        // SAFETY: the call is live. What PL/pgSQL has kept for it is of no more use.
        unsafe {
            pg_sys::fmgr_info(running(call).oid, &mut found);
            (*(*call.raw()).flinfo).fn_extra = std::ptr::null_mut();
        }
    }
    found.fn_addr
}

/// The role that called the innermost `sketch_definer` function, and its search_path.
fn innermost() -> (Oid, CString) {
    let innermost = FRAMES.with_borrow(|frames| match frames.last() {
        Some((_, Frame::Definer { caller, search_path })) => Some((*caller, search_path.clone())),
        _ => None,
    });
    innermost.unwrap_or_else(|| refuse("no function of schema sketch is running"))
}

pub fn caller() -> Oid {
    innermost().0
}

/// Whether a client's session has the settings that a dump starts with.
pub fn session_is_restoring() -> bool {
    // SAFETY: it only reads the backend's state; the search_path is a string that is always set.
    unsafe {
        let has_empty_path = FRAMES.with_borrow(|frames| match frames.last() {
            Some((_, Frame::Definer { search_path, .. })) => search_path.is_empty(),
            _ => *pg_sys::namespace_search_path == 0,
        });
        has_empty_path && !pg_sys::check_function_bodies && pg_sys::MyBackendType == pg_sys::BackendType::B_BACKEND
    }
}

fn refuse(message: &str) -> ! {
    raise_with(PgSqlErrorCode::ERRCODE_INSUFFICIENT_PRIVILEGE, message, "Use the calls in schema sketch.")
}

sql_function! {
    fn caller(_) {
        Ok(Some(caller().into()))
    }

    fn caller_search_path(_) {
        varlena::copy_of(innermost().1.to_bytes()).map(Some)
    }

    fn called_by_extension(_) {
        Ok(Some(FRAMES.with_borrow(|frames| matches!(frames[..], [.., (_, Frame::Definer { .. }), _])).into()))
    }

    fn is_restoring(_) {
        Ok(Some(session_is_restoring().into()))
    }

    fn can_commit(_) {
        // SAFETY: both only read the backend's state.
        Ok(Some(unsafe { pg_sys::SPI_inside_nonatomic_context() && !pg_sys::IsSubTransaction() }.into()))
    }
}
