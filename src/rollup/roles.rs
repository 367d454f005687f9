//! Two call handlers that run PL/pgSQL as another role: `sketch_definer` as the function's owner, and
//! `sketch_as_role` as the role in its first argument.

use crate::pg::call::{Call, Returned};
use crate::pg::error::{guard, raise_with};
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
    handler: Handler,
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

/// Its first call also starts listening for aborts.
fn plpgsql() -> Handler {
    // SAFETY: the symbol is a function of the version-1 convention, and libraries are never unloaded.
    let load = || unsafe {
        let (library, symbol) = (c"$libdir/plpgsql".as_ptr(), c"plpgsql_call_handler".as_ptr());
        let address = pg_sys::load_external_function(library, symbol, true, std::ptr::null_mut());
        pg_sys::RegisterXactCallback(Some(on_transaction), std::ptr::null_mut());
        pg_sys::RegisterSubXactCallback(Some(on_subtransaction), std::ptr::null_mut());
        std::mem::transmute::<*mut c_void, Handler>(address)
    };
    PLPGSQL.with(|handler| *handler.get_or_init(load))
}

fn enter(role: Oid, restrictions: u32, frame: Frame) -> Saved {
    let handler = plpgsql();
    // SAFETY: this follows PostgreSQL's own switch of role for an index build.
    unsafe {
        let (mut user, mut context, subtransaction) = (Oid::INVALID, 0, pg_sys::GetCurrentSubTransactionId());
        FRAMES.with_borrow_mut(|frames| frames.push((subtransaction, frame)));
        pg_sys::GetUserIdAndSecContext(&mut user, &mut context);
        pg_sys::SetUserIdAndSecContext(role, context | (pg_sys::SECURITY_LOCAL_USERID_CHANGE | restrictions) as i32);
        Saved { handler, user, context, settings: settings::pin(&PINNED), pushed_snapshot: false }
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

fn enter_definer(call: Call) -> Saved {
    // SAFETY: the setting is a string that is always set.
    let (caller, search_path) = unsafe { (pg_sys::GetUserId(), CStr::from_ptr(pg_sys::namespace_search_path).into()) };
    enter(function_owner(call), 0, Frame::Definer { caller, search_path })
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
    // The restriction keeps a role's code from leaving traps in another's session. In its own, it only breaks triggers.
    let is_caller = FRAMES
        .with_borrow(|frames| matches!(frames.last(), Some((_, Frame::Definer { caller, .. })) if *caller == role));
    let restrictions = if is_caller { pg_sys::SECURITY_NOFORCE_RLS } else { RESTRICTIONS };
    Saved { pushed_snapshot: latest, ..enter(role, restrictions, Frame::AsRole) }
}

/// Runs `work` as a statement of `sketch_as_role` would be.
pub fn as_role<R>(role: Oid, work: impl FnOnce() -> R) -> R {
    let saved = enter(role, RESTRICTIONS, Frame::AsRole);
    let result = work();
    leave(saved);
    result
}

/// PL/pgSQL runs outside the guard, which would raise its errors anew without their context.
///
/// # Safety
/// `fcinfo` is the function manager's, and PostgreSQL is the caller.
unsafe fn delegate(fcinfo: pg_sys::FunctionCallInfo, enter: fn(Call) -> Saved) -> Datum {
    // SAFETY: by this function's contract. An error jumps over this frame, which holds nothing to drop.
    unsafe {
        let saved = guard(|| enter(Call::new(&fcinfo)));
        let result = (saved.handler)(fcinfo);
        guard(|| leave(saved));
        result
    }
}

entry_point!("pg_sketch_definer_handler", |fcinfo| {
    // SAFETY: only PostgreSQL's function manager calls this symbol.
    unsafe {
        let run = || delegate(fcinfo, enter_definer);
        if FRAMES.with_borrow(Vec::is_empty) { super::attempts::call(fcinfo, run) } else { run() }
    }
});
entry_point!("pg_sketch_as_role_handler", |fcinfo| {
    // SAFETY: only PostgreSQL's function manager calls this symbol.
    unsafe { delegate(fcinfo, enter_as_role) }
});

fn function_owner(call: Call) -> Oid {
    // SAFETY: the function that is running has a row in pg_proc, which is released after it is read.
    unsafe {
        let function = (*(*call.raw()).flinfo).fn_oid;
        let row = pg_sys::SearchSysCache1(pg_sys::SysCacheIdentifier::PROCOID as i32, function.into());
        assert!(!row.is_null(), "the running function was dropped");
        let owner = (*pg_sys::heap_tuple_get_struct::<pg_sys::FormData_pg_proc>(row)).proowner;
        pg_sys::ReleaseSysCache(row);
        owner
    }
}

fn with_caller(read: impl FnOnce(Oid, &CStr) -> Returned) -> Returned {
    let innermost = FRAMES.with_borrow(|frames| match frames.last() {
        Some((_, Frame::Definer { caller, search_path })) => Some((*caller, search_path.clone())),
        _ => None,
    });
    let (caller, search_path) = innermost.unwrap_or_else(|| refuse("no function of schema sketch is running"));
    read(caller, &search_path)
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
        with_caller(|caller, _| Ok(Some(caller.into())))
    }

    fn caller_search_path(_) {
        with_caller(|_, search_path| varlena::copy_of(search_path.to_bytes()).map(Some))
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
