//! Raising errors, each with its SQLSTATE.

use pgrx::pg_sys::panic::ErrorReport;
use pgrx::{PgLogLevel, PgSqlErrorCode};
use sketch_core::{Error, Fault};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

/// Turns unwinding out of `work` into a PostgreSQL error. Unlike pgrx's guard, it costs nothing until then.
///
/// # Safety
/// PostgreSQL is the caller, through frames that hold nothing to drop, since the error jumps over them.
#[inline(always)]
pub unsafe fn guard<R>(work: impl FnOnce() -> R) -> R {
    #[cold]
    #[inline(never)]
    unsafe fn report(panic: Box<dyn std::any::Any + Send>) -> ! {
        // SAFETY: as for `guard`.
        unsafe { pgrx::pg_sys::panic::pgrx_extern_c_guard(|| resume_unwind(panic)) }
    }
    match catch_unwind(AssertUnwindSafe(work)) {
        Ok(result) => result,
        // SAFETY: by this function's contract.
        Err(panic) => unsafe { report(panic) },
    }
}

/// pgrx would put a backtrace in the DETAIL of each error if the server's environment asked Rust programs for them.
/// This library's copy of `std` reads that wish once, so the environment is put back for any other.
pub fn turn_off_backtraces() {
    const WISH: &str = "RUST_LIB_BACKTRACE";
    let before = std::env::var_os(WISH);
    // SAFETY: a backend has one thread.
    unsafe {
        std::env::set_var(WISH, "0");
        drop(std::backtrace::Backtrace::capture());
        match before {
            Some(value) => std::env::set_var(WISH, value),
            None => std::env::remove_var(WISH),
        }
    }
}

#[cold]
pub fn raise(error: Error) -> ! {
    let code = match error.fault {
        Fault::Checksum { .. } => PgSqlErrorCode::ERRCODE_DATA_CORRUPTED,
        Fault::Malformed => PgSqlErrorCode::ERRCODE_INVALID_BINARY_REPRESENTATION,
        Fault::BadText => PgSqlErrorCode::ERRCODE_INVALID_TEXT_REPRESENTATION,
        Fault::NewerVersion => PgSqlErrorCode::ERRCODE_FEATURE_NOT_SUPPORTED,
        Fault::BadParameter => PgSqlErrorCode::ERRCODE_INVALID_PARAMETER_VALUE,
        Fault::Mismatch => PgSqlErrorCode::ERRCODE_DATA_EXCEPTION,
        Fault::Limit => PgSqlErrorCode::ERRCODE_PROGRAM_LIMIT_EXCEEDED,
    };
    raise_with(code, &error.message, &error.hint)
}

#[cold]
pub fn raise_with(code: PgSqlErrorCode, message: impl Into<String>, hint: impl Into<String>) -> ! {
    let (report, hint) = (ErrorReport::new(code, message.into(), "pg_sketch"), hint.into());
    if hint.is_empty() { report } else { report.set_hint(hint) }.report(PgLogLevel::ERROR);
    unreachable!("an ERROR does not return")
}
