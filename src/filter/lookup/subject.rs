//! How a call says where to look.

use pgrx::PgSqlErrorCode;
use pgrx::pg_sys::{self, Oid};

use crate::filter::relation::no_such_index;
use crate::pg::error::raise_with;
use crate::pg::names::string;

#[derive(Clone, Copy, PartialEq)]
pub enum Subject<'a> {
    /// `users.username`, by the search_path.
    Users,
    /// A name as SQL, in the server's encoding. Unlike an OID, it outlasts REINDEX CONCURRENTLY.
    IndexName(&'a [u8]),
    IndexOid(Oid),
}

impl Subject<'_> {
    pub fn is_index(&self) -> bool {
        *self != Subject::Users
    }

    /// The table or index that is meant now. It is not locked.
    pub fn resolve(&self) -> Oid {
        // SAFETY: each call takes what the one before made, or raises.
        unsafe {
            match *self {
                Subject::Users => match pg_sys::RelnameGetRelid(c"users".as_ptr()) {
                    Oid::INVALID => raise_with(
                        PgSqlErrorCode::ERRCODE_UNDEFINED_TABLE,
                        "relation \"users\" does not exist",
                        "Put its schema on the search_path, or name a bloom_filter index as the second argument.",
                    ),
                    oid => oid,
                },
                Subject::IndexName(name) => {
                    let text = pg_sys::cstring_to_text_with_len(name.as_ptr().cast(), name.len() as i32);
                    let range = pg_sys::makeRangeVarFromNameList(pg_sys::textToQualifiedNameList(text));
                    let (no_lock, flags) = (pg_sys::NoLock as i32, pg_sys::RVROption::RVR_MISSING_OK);
                    match pg_sys::RangeVarGetRelidExtended(range, no_lock, flags, None, std::ptr::null_mut()) {
                        Oid::INVALID => raise_with(
                            PgSqlErrorCode::ERRCODE_UNDEFINED_TABLE,
                            format!("index \"{}\" does not exist", string(pg_sys::text_to_cstring(text))),
                            "Name a bloom_filter index, with its schema if that is not on the search_path.",
                        ),
                        oid => oid,
                    }
                }
                Subject::IndexOid(oid) if pg_sys::get_rel_relkind(oid) == 0 => no_such_index(oid),
                Subject::IndexOid(oid) => oid,
            }
        }
    }
}

/// A subject that outlives its call.
pub enum KeptSubject {
    Fixed(Subject<'static>),
    Name(Vec<u8>),
}

impl KeptSubject {
    pub fn new(subject: Subject) -> KeptSubject {
        match subject {
            Subject::Users => KeptSubject::Fixed(Subject::Users),
            Subject::IndexOid(oid) => KeptSubject::Fixed(Subject::IndexOid(oid)),
            Subject::IndexName(name) => KeptSubject::Name(name.to_vec()),
        }
    }

    pub fn get(&self) -> Subject<'_> {
        match self {
            KeptSubject::Fixed(subject) => *subject,
            KeptSubject::Name(name) => Subject::IndexName(name),
        }
    }
}
