//! Outliving an error, in a subtransaction.

use super::error::{Raised, guard};
use super::memory::Context;
use pgrx::PgSqlErrorCode::{self, *};
use pgrx::pg_sys::panic::CaughtError;
use pgrx::{PgTryBuilder, pg_sys};
use std::panic::AssertUnwindSafe;

/// PostgreSQL gives many of its complaints about damage no code of their own.
/// A TOAST pointer can come to name an index.
const DAMAGE: [PgSqlErrorCode; 6] = [
    ERRCODE_WRONG_OBJECT_TYPE,
    ERRCODE_DATA_CORRUPTED,
    ERRCODE_INDEX_CORRUPTED,
    ERRCODE_INTERNAL_ERROR,
    ERRCODE_IO_ERROR,
    ERRCODE_UNDEFINED_FILE,
];

/// A subtransaction that leaves the current memory context as it is.
#[derive(Clone, Copy)]
pub struct Subtransaction {
    memory: Context,
    pub outer_owner: pg_sys::ResourceOwner,
}

impl Subtransaction {
    /// # Safety
    /// `end` follows, unless an error ends the whole transaction.
    pub unsafe fn begin() -> Self {
        // SAFETY: by this function's contract.
        unsafe {
            let outer = Self { memory: Context::current(), outer_owner: pg_sys::CurrentResourceOwner };
            pg_sys::BeginInternalSubTransaction(std::ptr::null());
            pg_sys::CurrentMemoryContext = outer.memory.raw();
            outer
        }
    }

    /// # Safety
    /// This is the innermost subtransaction, and nothing that it opened is used again.
    pub unsafe fn end(self, commits: bool) {
        // SAFETY: by this function's contract.
        unsafe {
            if commits {
                pg_sys::ReleaseCurrentSubTransaction();
            } else {
                pg_sys::RollbackAndReleaseCurrentSubTransaction();
            }
            (pg_sys::CurrentMemoryContext, pg_sys::CurrentResourceOwner) = (self.memory.raw(), self.outer_owner);
        }
    }
}

/// Gives the message if `work` raises an error that is `expected`. `work` must release whatever it pins or opens.
pub fn attempt_for<T>(expected: impl Fn(PgSqlErrorCode) -> bool, work: impl FnOnce() -> T) -> Result<T, String> {
    // SAFETY: the subtransaction ends on either path.
    let result = unsafe {
        let subtransaction = Subtransaction::begin();
        let result =
            PgTryBuilder::new(AssertUnwindSafe(|| Ok(work()))).catch_others(|error| Err(Box::new(error))).execute();
        subtransaction.end(result.is_ok());
        result
    };
    result.map_err(|error| match &*error {
        CaughtError::PostgresError(report) | CaughtError::ErrorReport(report) if expected(report.sql_error_code()) => {
            report.message().into()
        }
        _ => (*error).rethrow(),
    })
}

/// As `attempt_for`, of the errors that damaged storage can cause.
pub fn attempt<T>(read: impl FnOnce() -> T) -> Result<T, String> {
    attempt_for(|code| DAMAGE.contains(&code), read)
}

/// Catches an error whole. pgrx would keep only some of its fields, and no SQLSTATE of a user's own.
///
/// # Safety
/// `work` holds nothing to drop while it calls PostgreSQL, and does not unwind. After an error, the caller raises one
/// or rolls back a subtransaction.
pub unsafe fn catch(mut work: impl FnMut() -> pg_sys::Datum) -> Result<pg_sys::Datum, Raised> {
    // SAFETY: this is PG_TRY and PG_CATCH.
    unsafe {
        let outer = (pg_sys::PG_exception_stack, pg_sys::error_context_stack);
        let (memory, mut result) = (Context::current(), pg_sys::Datum::null());
        let has_jumped = cee_scape::call_with_sigsetjmp(false, |landing| {
            pg_sys::PG_exception_stack = std::ptr::from_ref(landing).cast_mut().cast();
            result = work();
            0
        }) != 0;
        (pg_sys::PG_exception_stack, pg_sys::error_context_stack) = outer;
        if !has_jumped {
            return Ok(result);
        }
        pg_sys::CurrentMemoryContext = memory.raw();
        guard(|| {
            let error = pg_sys::CopyErrorData();
            pg_sys::FlushErrorState();
            Err(Raised::new(error))
        })
    }
}

/// Gives any error that `work` raises. The caller raises one, or rolls back a subtransaction.
pub fn shielded<T>(work: impl FnOnce() -> T) -> Result<T, Raised> {
    let (mut work, mut result) = (Some(work), None);
    // SAFETY: the guard stops any unwinding, and nothing between it and the catch is to be dropped.
    unsafe {
        catch(|| {
            guard(|| result = work.take().map(|work| work()));
            pg_sys::Datum::null()
        })?
    };
    Ok(result.expect("the work was done"))
}
