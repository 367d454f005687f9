//! What the filter asks of tables and indexes.

use std::ffi::CStr;

use pgrx::PgSqlErrorCode;
use pgrx::pg_sys::{self, Oid};

use crate::pg::error::raise_with;
use crate::pg::relation::{Relation, catalog_row};

/// Locks the table of a `bloom_filter` index and then the index, the order in which DDL does.
/// Gives both, unless the index has been dropped.
pub fn open_filter(oid: Oid) -> Option<(Relation, Relation)> {
    // SAFETY: any OID may be tried.
    let table = Relation::try_open(unsafe { pg_sys::IndexGetRelation(oid, true) });
    let index = Relation::try_open(oid)?;
    if !is_bloom_filter(&index) {
        raise_with(
            PgSqlErrorCode::ERRCODE_WRONG_OBJECT_TYPE,
            format!("\"{}\" is not a bloom_filter index", index.name()),
            "Name an index made by CREATE INDEX ... USING bloom_filter.",
        );
    }
    Some((table?, index))
}

pub fn is_bloom_filter(index: &Relation) -> bool {
    // SAFETY: the name is a C string.
    let method = unsafe { pg_sys::get_index_am_oid(c"bloom_filter".as_ptr(), false) };
    index.class().relam == method
}

/// Whether Citus keeps this table's rows in shards, which leaves the table itself and its indexes empty.
pub fn is_sharded(table: &Relation) -> bool {
    // SAFETY: the first column of Citus's catalog, and of that index, is the table's OID.
    unsafe {
        let find = |name: &CStr| pg_sys::get_relname_relid(name.as_ptr(), pg_sys::PG_CATALOG_NAMESPACE.into());
        let (catalog, index) = (find(c"pg_dist_partition"), find(c"pg_dist_partition_logical_relid_index"));
        catalog_row(catalog, index, table.oid(), std::ptr::null_mut(), |_| ()).is_some()
    }
}

pub fn no_such_index(oid: Oid) -> ! {
    raise_with(
        PgSqlErrorCode::ERRCODE_UNDEFINED_OBJECT,
        format!("index with OID {} does not exist", oid.to_u32()),
        "Give the index by name: REINDEX CONCURRENTLY changes its OID.",
    )
}
