//! Opening the tables that capture reads and writes directly.

use crate::pg::error::raise_with;
use crate::pg::relation::Relation;
use pgrx::PgSqlErrorCode;
use pgrx::pg_sys::{self, Oid};
use std::ffi::CStr;

/// Unlike a name in SQL, this needs no right to the schema.
pub fn find_relation(schema: &CStr, name: &CStr) -> Option<Oid> {
    // SAFETY: both names end in NUL.
    let oid = unsafe { pg_sys::get_relname_relid(name.as_ptr(), pg_sys::get_namespace_oid(schema.as_ptr(), true)) };
    (oid != Oid::INVALID).then_some(oid)
}

pub fn open_heap(oid: Oid, lock: u32) -> Relation {
    let table = Relation::open(oid, lock);
    if !table.is_heap() {
        refuse(&table, "it is not a heap table");
    }
    table
}

/// A rollup's own table. Its owner could have altered it, so its columns are checked before each use.
pub fn open_checked(oid: Oid, lock: u32, types: &[Oid]) -> Relation {
    let table = open_heap(oid, lock);
    if !table.columns().iter().map(|column| column.atttypid).eq(types.iter().copied()) {
        refuse(&table, "its columns have changed");
    }
    table
}

pub fn refuse(relation: &Relation, reason: &str) -> ! {
    let message = format!("a rollup cannot use relation \"{}\", because {reason}", relation.name());
    raise_with(PgSqlErrorCode::ERRCODE_WRONG_OBJECT_TYPE, message, "Undo the change, or drop the rollup.")
}
