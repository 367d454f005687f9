//! Raising errors, each with its SQLSTATE.

use super::text;
use pgrx::pg_sys::{self, panic::ErrorReport};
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
        unsafe {
            match panic.downcast::<Raised>().map(|raised| *raised) {
                Ok(raised) => raised.throw(),
                Err(panic) => pg_sys::panic::pgrx_extern_c_guard(|| resume_unwind(panic)),
            }
        }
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

unsafe extern "C-unwind" {
    fn ThrowErrorData(error: *mut pg_sys::ErrorData);
}

/// An error with all its fields, in a memory context that outlasts it. Only `guard` can catch it while it unwinds.
pub struct Raised(*mut pg_sys::ErrorData);

// SAFETY: a backend has one thread.
unsafe impl Send for Raised {}

impl Raised {
    /// # Safety
    /// `error` is a copy of an error, in memory that outlasts the result.
    pub unsafe fn new(error: *mut pg_sys::ErrorData) -> Self {
        Self(error)
    }

    pub fn code(&self) -> i32 {
        // SAFETY: the error is live.
        unsafe { (*self.0).sqlerrcode }
    }

    pub fn message(&self) -> String {
        // SAFETY: the error is live, and has a message.
        unsafe { text::held_c((*self.0).message) }
    }

    /// Leaves out our functions and generated SQL, which may quote what the caller cannot read.
    pub fn without_context(self) -> Self {
        // SAFETY: the error is live.
        let error = unsafe { &mut *self.0 };
        (error.context, error.internalquery) = (std::ptr::null_mut(), std::ptr::null_mut());
        (error.cursorpos, error.internalpos) = (0, 0);
        self
    }

    pub fn raise(self) -> ! {
        resume_unwind(Box::new(self))
    }

    /// # Safety
    /// Nothing up to PostgreSQL holds anything to drop.
    pub unsafe fn throw(self) -> ! {
        // SAFETY: by this function's contract.
        unsafe { ThrowErrorData(self.0) };
        unreachable!("an ERROR does not return")
    }
}

/// An error of our own, whose texts are in the server's encoding as `text` holds it.
pub struct Refusal(pg_sys::ErrorData);

fn copied(held: impl AsRef<str>) -> *mut std::ffi::c_char {
    // SAFETY: it copies a C string.
    unsafe { pg_sys::pstrdup(text::c_string(held.as_ref()).as_ptr()) }
}

impl Refusal {
    pub fn new(code: PgSqlErrorCode, message: impl AsRef<str>) -> Self {
        Self::with_code(code as i32, message)
    }

    pub fn with_code(sqlerrcode: i32, message: impl AsRef<str>) -> Self {
        let (elevel, funcname) = (PgLogLevel::ERROR as i32, c"pg_sketch".as_ptr());
        Self(pg_sys::ErrorData {
            elevel,
            sqlerrcode,
            message: copied(message),
            funcname,
            filename: funcname,
            ..Default::default()
        })
    }

    pub fn detail(self, detail: impl AsRef<str>) -> Self {
        Self(pg_sys::ErrorData { detail: copied(detail), ..self.0 })
    }

    pub fn hint(self, hint: impl AsRef<str>) -> Self {
        Self(pg_sys::ErrorData { hint: copied(hint), ..self.0 })
    }

    pub fn raise(self) -> ! {
        Raised::from(self).raise()
    }
}

impl From<Refusal> for Raised {
    fn from(refusal: Refusal) -> Self {
        Self(super::memory::Context::current().keep(refusal.0))
    }
}
