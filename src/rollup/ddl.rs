//! Finds the tables that a statement is about to drop or detach, and the columns that it is about to retype. SQL learns
//! of them only once their rows are gone, or PostgreSQL has refused.

use pgrx::is_a;
use pgrx::pg_sys::{self, AlterTableType, Datum, NodeTag, Oid};

use crate::pg::function::call_named;
use crate::pg::list::{downcast, pointers};
use std::ffi::CStr;
use std::ptr::null_mut;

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
            return tables.map(|table| Removal { table, parent: null_mut(), concurrent: false }).collect();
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
    unsafe { pg_sys::RangeVarGetRelidExtended(name, lock, missing_ok, None, null_mut()) }
}

fn check_removal(table: Oid, parent: Oid, concurrent: bool) {
    let [table, parent] = [table, parent].map(|oid| (pg_sys::REGCLASSOID, oid.into()));
    // SAFETY: each value is of its type.
    unsafe { call_named([c"sketch_store", c"check_removal"], &[table, parent, (pg_sys::BOOLOID, concurrent.into())]) };
}

/// # Safety
/// `name` is a node.
unsafe fn type_named(name: *mut pg_sys::TypeName) -> (Oid, i32) {
    let (mut type_oid, mut modifier) = (Oid::INVALID, -1);
    // SAFETY: by this function's contract.
    unsafe { pg_sys::typenameTypeIdAndMod(null_mut(), name, &mut type_oid, &mut modifier) };
    (type_oid, modifier)
}

/// Whether a USING clause is absent, or is the column itself with at most a cast to its new type.
///
/// # Safety
/// `using` is null or a node that has not been analysed.
unsafe fn only_casts(using: *mut pg_sys::Node, column: &CStr, to: (Oid, i32)) -> bool {
    // SAFETY: each node is read as its tag says.
    unsafe {
        if using.is_null() {
            true
        } else if let Some(cast) = downcast::<pg_sys::TypeCast>(using, NodeTag::T_TypeCast) {
            [to, (to.0, -1)].contains(&type_named(cast.typeName)) && only_casts(cast.arg, column, to)
        } else {
            let fields = downcast::<pg_sys::ColumnRef>(using, NodeTag::T_ColumnRef).map(|it| pointers(it.fields));
            let name = fields.and_then(|fields| downcast::<pg_sys::String>(*fields.last()?, NodeTag::T_String));
            name.is_some_and(|name| CStr::from_ptr(name.sval) == column)
        }
    }
}

/// # Safety
/// `statement` is a parse tree.
unsafe fn announce_retypings(statement: *mut pg_sys::Node) {
    // SAFETY: each node's tag or subtype is checked before it is cast, and each value is of the type beside it.
    unsafe {
        let Some(altered) = downcast::<pg_sys::AlterTableStmt>(statement, NodeTag::T_AlterTableStmt) else { return };
        let commands = pointers::<pg_sys::AlterTableCmd>(altered.cmds).iter().map(|&command| &*command);
        for command in commands.filter(|command| command.subtype == AlterTableType::AT_AlterColumnType) {
            let (table, definition) = (resolve(altered.relation), command.def.cast::<pg_sys::ColumnDef>());
            if table == Oid::INVALID {
                return;
            }
            let (type_oid, modifier) = type_named((*definition).typeName);
            let only_casts = only_casts((*definition).raw_default, CStr::from_ptr(command.name), (type_oid, modifier));
            let arguments = [
                (pg_sys::REGCLASSOID, table.into()),
                (pg_sys::TEXTOID, pg_sys::cstring_to_text(command.name).into()),
                (pg_sys::OIDOID, type_oid.into()),
                (pg_sys::INT4OID, modifier.into()),
                (pg_sys::OIDOID, pg_sys::GetColumnDefCollation(null_mut(), definition, type_oid).into()),
                (pg_sys::BOOLOID, only_casts.into()),
            ];
            call_named([c"sketch_internal", c"before_retype"], &arguments);
        }
    }
}

sql_function! {
    fn before_ddl(call) {
        // SAFETY: the context is checked to be an event trigger's, which fires for DROP TABLE and ALTER TABLE only.
        unsafe {
            let context = (*call.raw()).context;
            assert!(is_a(context, NodeTag::T_EventTriggerData), "not called as an event trigger");
            let statement = (*context.cast::<pg_sys::EventTriggerData>()).parsetree;
            announce_retypings(statement);
            for removal in removals(statement) {
                check_removal(resolve(removal.table), resolve(removal.parent), removal.concurrent);
            }
        }
        Ok(Some(Datum::null()))
    }
}
