//! A table and its descendants, and whether they were rewritten or swapped after the caller's snapshot.

use std::collections::HashSet;
use std::ffi::c_char;

use pgrx::PgSqlErrorCode;
use pgrx::pg_sys::{self, Oid, TransactionId};

use super::snapshot::{Seen, active, is_per_statement};
use crate::filter::sys::{children, children_seen_by};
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

pub struct Family {
    /// Parents come first.
    pub members: Vec<Member>,
    /// While a partition is being detached, snapshots differ on whether it belongs.
    pub is_detaching: bool,
    /// No snapshot from this one on sees other members.
    listed_at: Seen,
}

impl Family {
    /// Locks, watches and lists a locked table and all its descendants.
    pub fn of(table: Oid) -> Family {
        let (mut members, mut is_detaching, mut pending, mut seen) = (Vec::new(), false, vec![table], HashSet::new());
        while let Some(oid) = pending.pop() {
            watch::relation(oid);
            members.extend(Member::read(oid, std::ptr::null_mut()));
            let children = children(oid);
            is_detaching |= children.is_one_detaching;
            pending.extend(children.oids.into_iter().filter(|&child| seen.insert(child)));
        }
        Family { members, is_detaching, listed_at: Seen::now() }
    }

    /// Whether a plain query would have had a later snapshot than the active one.
    pub fn outran_snapshot(&self) -> bool {
        any_outran(&self.members, &self.listed_at)
    }
}

/// The same of any locked relations.
pub fn outran_snapshot(relations: Vec<Oid>) -> bool {
    let members: Vec<_> = relations.into_iter().filter_map(|oid| Member::read(oid, std::ptr::null_mut())).collect();
    any_outran(&members, &Seen::now())
}

fn any_outran(members: &[Member], listed_at: &Seen) -> bool {
    // SAFETY: nothing here pops the snapshot.
    let snapshot = unsafe { active() };
    // Gaining or losing a child need not change a row of pg_class.
    let had_other_children = |it: &Member| children_seen_by(Some(snapshot), it.oid) != children_seen_by(None, it.oid);
    members.iter().any(Member::outran_snapshot)
        || is_per_statement() && listed_at.is_later_than(snapshot) && members.iter().any(had_other_children)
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
            is_per_statement()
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
