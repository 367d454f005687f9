//! Finds the tables that a statement is about to drop or detach. SQL learns of them only once their rows are gone.

use pgrx::is_a;
use pgrx::pg_sys::{self, AlterTableType, Datum, NodeTag, Oid};

use crate::pg::function::call_named;
use crate::pg::list::pointers;

struct Removal {
    table: *mut pg_sys::RangeVar,
    parent: *mut pg_sys::RangeVar,
    concurrent: bool,
}

/// # Safety
/// `statement` is a parse tree.
unsafe fn removals(statement: *mut pg_sys::Node) -> Vec<Removal> {
    // SAFETY: each node's tag or subtype is checked before it is cast.
    unsafe {
        if is_a(statement, NodeTag::T_DropStmt) {
            let names = pointers((*statement.cast::<pg_sys::DropStmt>()).objects);
            let tables = names.iter().map(|&name| pg_sys::makeRangeVarFromNameList(name));
            return tables.map(|table| Removal { table, parent: std::ptr::null_mut(), concurrent: false }).collect();
        }
        if !is_a(statement, NodeTag::T_AlterTableStmt) {
            return Vec::new();
        }
        let altered = &*statement.cast::<pg_sys::AlterTableStmt>();
        pointers::<pg_sys::AlterTableCmd>(altered.cmds)
            .iter()
            .copied()
            .filter(|&command| (*command).subtype == AlterTableType::AT_DetachPartition)
            .map(|command| &*(*command).def.cast::<pg_sys::PartitionCmd>())
            .map(|detach| Removal { table: detach.name, parent: altered.relation, concurrent: detach.concurrent })
            .collect()
    }
}

/// # Safety
/// `name` is null or a node.
unsafe fn resolve(name: *mut pg_sys::RangeVar) -> Oid {
    if name.is_null() {
        return Oid::INVALID;
    }
    let (lock, missing_ok) = (pg_sys::NoLock as i32, pg_sys::RVROption::RVR_MISSING_OK);
    // SAFETY: by this function's contract.
    unsafe { pg_sys::RangeVarGetRelidExtended(name, lock, missing_ok, None, std::ptr::null_mut()) }
}

fn check_removal(table: Oid, parent: Oid, concurrent: bool) {
    let [table, parent] = [table, parent].map(|oid| (pg_sys::REGCLASSOID, oid.into()));
    // SAFETY: each value is of its type.
    unsafe { call_named([c"sketch_store", c"check_removal"], &[table, parent, (pg_sys::BOOLOID, concurrent.into())]) };
}

sql_function! {
    fn before_ddl(call) {
        // SAFETY: the context is checked to be an event trigger's, which fires for DROP TABLE and ALTER TABLE only.
        unsafe {
            let context = (*call.raw()).context;
            assert!(is_a(context, NodeTag::T_EventTriggerData), "not called as an event trigger");
            for removal in removals((*context.cast::<pg_sys::EventTriggerData>()).parsetree) {
                check_removal(resolve(removal.table), resolve(removal.parent), removal.concurrent);
            }
        }
        Ok(Some(Datum::null()))
    }
}
