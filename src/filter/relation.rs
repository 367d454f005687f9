//! Open tables and indexes.

use std::ffi::CStr;

use pgrx::PgSqlErrorCode;
use pgrx::pg_sys::{self, Oid};

use super::sys::ACCESS_SHARE;
use crate::pg::error::raise_with;
use crate::pg::names::string;

/// A reference to an open relation. Its lock is kept until the transaction ends.
pub struct Relation(pub pg_sys::Relation);

impl Relation {
    /// Locks and opens a relation, unless it has been dropped.
    pub fn open(oid: Oid) -> Option<Relation> {
        // SAFETY: any OID may be tried.
        let relation = unsafe { pg_sys::try_relation_open(oid, ACCESS_SHARE) };
        (!relation.is_null()).then(|| Relation(relation))
    }

    /// Opens a relation that this transaction has locked.
    pub fn locked(oid: Oid) -> Relation {
        // SAFETY: any OID may be tried.
        let relation = unsafe { pg_sys::RelationIdGetRelation(oid) };
        assert!(!relation.is_null(), "a locked relation cannot be dropped");
        Relation(relation)
    }

    /// Locks the table of a `bloom_filter` index and then the index, the order in which DDL does.
    /// Gives both, unless the index has been dropped.
    pub fn open_filter(oid: Oid) -> Option<(Relation, Relation)> {
        // SAFETY: any OID may be tried.
        let table = Relation::open(unsafe { pg_sys::IndexGetRelation(oid, true) });
        let index = Relation::open(oid)?;
        if !index.is_bloom_filter() {
            raise_with(
                PgSqlErrorCode::ERRCODE_WRONG_OBJECT_TYPE,
                format!("\"{}\" is not a bloom_filter index", index.name()),
                "Name an index made by CREATE INDEX ... USING bloom_filter.",
            );
        }
        Some((table?, index))
    }

    pub fn class(&self) -> &pg_sys::FormData_pg_class {
        // SAFETY: an open relation has its pg_class row.
        unsafe { &*(*self.0).rd_rel }
    }

    /// The pg_index row, if this is an index.
    pub fn index_row(&self) -> Option<&pg_sys::FormData_pg_index> {
        // SAFETY: the relation is open, and the pointer is null for all but indexes.
        unsafe { (*self.0).rd_index.as_ref() }
    }

    pub fn oid(&self) -> Oid {
        self.class().oid
    }

    pub fn kind(&self) -> u8 {
        self.class().relkind as u8
    }

    pub fn name(&self) -> String {
        // SAFETY: a name is a C string.
        unsafe { string(self.class().relname.data.as_ptr()) }
    }

    /// The name as SQL, with its schema, in the server's encoding.
    pub fn qualified_name(&self) -> &CStr {
        // SAFETY: the schema of an open relation exists, and the result is palloc'd.
        unsafe {
            let schema = pg_sys::get_namespace_name(self.class().relnamespace);
            let name = self.class().relname.data.as_ptr();
            CStr::from_ptr(pg_sys::quote_qualified_identifier(schema, name))
        }
    }

    pub fn is_bloom_filter(&self) -> bool {
        // SAFETY: the name is a C string.
        let method = unsafe { pg_sys::get_index_am_oid(c"bloom_filter".as_ptr(), false) };
        self.class().relam == method
    }

    /// Whether this session can read the relation's pages.
    pub fn is_within_reach(&self) -> bool {
        // SAFETY: the relation is open.
        unsafe {
            match self.class().relpersistence as u8 {
                pg_sys::RELPERSISTENCE_TEMP => (*self.0).rd_islocaltemp,
                pg_sys::RELPERSISTENCE_UNLOGGED => !pg_sys::RecoveryInProgress(),
                _ => true,
            }
        }
    }

    /// Whether Citus keeps this table's rows in shards, which leaves the table itself and its indexes empty.
    pub fn is_sharded(&self) -> bool {
        let mut key = pg_sys::ScanKeyData::default();
        // SAFETY: the first column of Citus's catalog, and of that index, is the table's OID.
        unsafe {
            let find = |name: &CStr| pg_sys::get_relname_relid(name.as_ptr(), pg_sys::PG_CATALOG_NAMESPACE.into());
            let index = find(c"pg_dist_partition_logical_relid_index");
            let Some(catalog) = Relation::open(find(c"pg_dist_partition")) else { return false };
            let equal = pg_sys::BTEqualStrategyNumber as u16;
            pg_sys::ScanKeyInit(&mut key, 1, equal, pg_sys::F_OIDEQ.into(), self.oid().into());
            let latest = std::ptr::null_mut();
            let scan = pg_sys::systable_beginscan(catalog.0, index, index != Oid::INVALID, latest, 1, &mut key);
            let is_listed = !pg_sys::systable_getnext(scan).is_null();
            pg_sys::systable_endscan(scan);
            is_listed
        }
    }

    pub fn pages(&self) -> u32 {
        // SAFETY: the relation is open; callers ask only of those with storage.
        unsafe { pg_sys::RelationGetNumberOfBlocksInFork(self.0, pg_sys::ForkNumber::MAIN_FORKNUM) }
    }
}

impl Drop for Relation {
    fn drop(&mut self) {
        // On an error, the abort of the transaction releases the reference.
        if !std::thread::panicking() {
            // SAFETY: this value holds one reference.
            unsafe { pg_sys::RelationClose(self.0) }
        }
    }
}

pub fn no_such_index(oid: Oid) -> ! {
    raise_with(
        PgSqlErrorCode::ERRCODE_UNDEFINED_OBJECT,
        format!("index with OID {} does not exist", oid.to_u32()),
        "Give the index by name: REINDEX CONCURRENTLY changes its OID.",
    )
}
