//! A table and its descendants, and whether their storage is newer than the caller's snapshot.
//!
//! Under READ COMMITTED a plain query locks its table and then takes its snapshot. A function gets
//! them the other way round, so after waiting out an ALTER TABLE that rewrites the table, or a
//! TRUNCATE and reload, or a swap for a copy, its snapshot would see no rows at all.

use std::collections::HashSet;
use std::ffi::c_char;

use pgrx::PgSqlErrorCode;
use pgrx::pg_sys::{self, Oid, TransactionId};

use crate::filter::sys::children;
use crate::filter::watch;
use crate::pg::error::raise_with;
use crate::pg::names::string;
use crate::pg::relation::catalog_row;

pub struct Member {
    pub oid: Oid,
    /// None for a view, since its row does not show which tables it reads.
    placement: Option<Placement>,
    /// The transaction that last changed its row in pg_class.
    changed_by: TransactionId,
}

/// What changes when other rows come to stand in a table's place.
#[derive(PartialEq)]
struct Placement {
    file: Oid,
    schema: Oid,
    name: [c_char; pg_sys::NAMEDATALEN as usize],
    is_partition: bool,
}

#[derive(Default)]
pub struct Family {
    /// Parents come first.
    pub members: Vec<Member>,
    /// While a partition is being detached, snapshots differ on whether it belongs.
    pub is_detaching: bool,
}

impl Family {
    /// Locks, watches and lists a locked table and all its descendants.
    pub fn of(table: Oid) -> Family {
        let (mut family, mut pending, mut seen) = (Family::default(), vec![table], HashSet::new());
        while let Some(oid) = pending.pop() {
            watch::relation(oid);
            family.members.extend(Member::read(oid, std::ptr::null_mut()));
            let children = children(oid);
            family.is_detaching |= children.is_one_detaching;
            pending.extend(children.oids.into_iter().filter(|&child| seen.insert(child)));
        }
        family
    }

    /// Whether a plain query would have had a later snapshot than the active one.
    pub fn outran_snapshot(&self) -> bool {
        self.members.iter().any(Member::outran_snapshot)
    }
}

/// The same of any locked relation.
pub fn outran_snapshot(relation: Oid) -> bool {
    Member::read(relation, std::ptr::null_mut()).is_some_and(|member| member.outran_snapshot())
}

impl Member {
    /// The table as a snapshot sees it, or with none, as it is now.
    fn read(oid: Oid, snapshot: pg_sys::Snapshot) -> Option<Member> {
        // SAFETY: the rows are pg_class's, by its OID index. Callers pass null or the active snapshot.
        unsafe {
            catalog_row(pg_sys::RelationRelationId, pg_sys::ClassOidIndexId.into(), oid, snapshot, |row| {
                let class = row.fixed_columns::<pg_sys::FormData_pg_class>();
                let placement = (class.relkind as u8 != pg_sys::RELKIND_VIEW).then_some(Placement {
                    file: class.relfilenode,
                    schema: class.relnamespace,
                    name: class.relname.data,
                    is_partition: class.relispartition,
                });
                Member { oid, placement, changed_by: row.xmin() }
            })
        }
    }

    fn outran_snapshot(&self) -> bool {
        // SAFETY: a look-up has an active snapshot.
        unsafe {
            let snapshot = pg_sys::GetActiveSnapshot();
            if pg_sys::TransactionIdIsCurrentTransactionId(self.changed_by) {
                self.refuse_own_rewrite(snapshot);
                return false;
            }
            pg_sys::XactIsoLevel < pg_sys::XACT_REPEATABLE_READ as i32
                && pg_sys::XidInMVCCSnapshot(self.changed_by, snapshot)
                && Member::read(self.oid, snapshot)
                    .is_none_or(|then| then.placement.is_none() || then.placement != self.placement)
        }
    }

    /// A plain query's open cursor would have stopped the rewrite. Now the rows that it should see are gone.
    fn refuse_own_rewrite(&self, snapshot: pg_sys::Snapshot) {
        let then = Member::read(self.oid, snapshot).and_then(|then| then.placement);
        if then.zip(self.placement.as_ref()).is_some_and(|(then, now)| then.file != now.file) {
            // SAFETY: it returns a C string or null.
            let name = unsafe { string(pg_sys::get_rel_name(self.oid)) };
            raise_with(
                PgSqlErrorCode::ERRCODE_OBJECT_IN_USE,
                format!("this transaction rewrote or truncated table \"{name}\" after the look-up's query began"),
                "Finish the query or close its cursor before changing the table.",
            );
        }
    }
}

/// Runs `work` seeing all that others have committed, but no more of this transaction's own changes.
pub fn with_latest_snapshot<T>(work: impl FnOnce() -> T) -> T {
    // SAFETY: only a private copy is changed. On an error, the abort pops it.
    unsafe {
        if pg_sys::IsInParallelMode() {
            raise_with(
                PgSqlErrorCode::ERRCODE_T_R_SERIALIZATION_FAILURE,
                "the table was rewritten after this parallel query began",
                "Run the statement again.",
            );
        }
        let command = (*pg_sys::GetActiveSnapshot()).curcid;
        pg_sys::PushCopiedSnapshot(pg_sys::GetLatestSnapshot());
        (*pg_sys::GetActiveSnapshot()).curcid = command;
        let result = work();
        pg_sys::PopActiveSnapshot();
        result
    }
}
