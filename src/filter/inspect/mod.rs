//! Functions that report on a filter, for its table's owner and for monitoring roles.

mod info;
mod verify;

use pgrx::PgSqlErrorCode;
use pgrx::pg_sys::{self, Oid};

use super::lookup::snapshot::after_locks;
use super::relation::{no_such_index, open_filter};
use super::storage::Storage;
use super::sys::children;
use crate::pg::call::Call;
use crate::pg::error::raise_with;
use crate::pg::relation::Relation;
use crate::pg::rows::Rows;

/// An index with pages of its own, and its table.
struct Filter {
    table: Relation,
    index: Relation,
}

impl Filter {
    fn storage(&self) -> Storage {
        // SAFETY: `each_filter` opened a filter with storage, and keeps it open.
        unsafe { Storage::new(self.index.raw()) }
    }
}

/// Reports on an index, or on each of its partitions.
fn each_filter(call: Call, named: Oid, report: fn(&Filter, &mut Rows)) {
    let mut rows = call.rows();
    let (table, index) = after_locks(|| open_filter(named)).unwrap_or_else(|| no_such_index(named));
    check_privilege(&table, &index);
    descend(Filter { table, index }, &mut |filter| report(filter, &mut rows));
}

fn descend(filter: Filter, report: &mut dyn FnMut(&Filter)) {
    if filter.index.kind() == pg_sys::RELKIND_PARTITIONED_INDEX {
        // Tables are locked before their indexes.
        let [_, indexes] = after_locks(|| [&filter.table, &filter.index].map(|parent| children(parent.oid()).oids));
        for (table, index) in indexes.into_iter().filter_map(open_filter) {
            descend(Filter { table, index }, report);
        }
    } else if filter.index.is_within_reach() {
        report(&filter);
    } else {
        raise_with(
            PgSqlErrorCode::ERRCODE_FEATURE_NOT_SUPPORTED,
            format!("the pages of index \"{}\" cannot be read from here", filter.index.name()),
            "Inspect an unlogged index on the primary, and a temporary one in its own session.",
        );
    }
}

/// SELECT is not enough: whether an insert raises the count of keys tells if a deleted or hidden
/// row had the same one.
fn check_privilege(table: &Relation, index: &Relation) {
    let trusted = [table.class().relowner, Oid::from(pg_sys::ROLE_PG_STAT_SCAN_TABLES)];
    // SAFETY: catalog look-ups by value.
    if !trusted.iter().any(|&role| unsafe { pg_sys::has_privs_of_role(pg_sys::GetUserId(), role) }) {
        raise_with(
            PgSqlErrorCode::ERRCODE_INSUFFICIENT_PRIVILEGE,
            format!("permission denied to inspect index \"{}\"", index.name()),
            "Ask as the owner of its table, or as a member of pg_stat_scan_tables.",
        );
    }
}
