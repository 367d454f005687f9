//! Outliving PostgreSQL's refusal to read damaged storage.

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

/// Runs `read` in a subtransaction, and gives the message if it raises an error that damage can cause.
/// `read` must release whatever it pins or opens.
pub fn attempt<T>(read: impl FnOnce() -> T) -> Result<T, String> {
    let memory = Context::current();
    // SAFETY: the subtransaction ends on either path, and the caller's state is put back.
    let result = unsafe {
        let owner = pg_sys::CurrentResourceOwner;
        pg_sys::BeginInternalSubTransaction(std::ptr::null());
        pg_sys::CurrentMemoryContext = memory.raw();
        let result =
            PgTryBuilder::new(AssertUnwindSafe(|| Ok(read()))).catch_others(|error| Err(Box::new(error))).execute();
        match result {
            Ok(_) => pg_sys::ReleaseCurrentSubTransaction(),
            Err(_) => pg_sys::RollbackAndReleaseCurrentSubTransaction(),
        }
        (pg_sys::CurrentMemoryContext, pg_sys::CurrentResourceOwner) = (memory.raw(), owner);
        result
    };
    result.map_err(|error| match &*error {
        CaughtError::PostgresError(report) | CaughtError::ErrorReport(report)
            if DAMAGE.contains(&report.sql_error_code()) =>
        {
            report.message().into()
        }
        _ => (*error).rethrow(),
    })
}
