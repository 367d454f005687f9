//! A rollup's formulas are the parse trees of its views, which follow every rename. This writes them out again.

use super::relation::refuse;
use crate::pg::expression::{columns_in, rewrite};
use crate::pg::list::{downcast, pointers};
use crate::pg::relation::Relation;
use crate::pg::text::{datum, held_c};
use pgrx::pg_sys::{self, Node, NodeTag, Oid};
use std::ffi::CStr;

/// A column of a view, and what the view reads. `None` unless that is one table or function.
///
/// # Safety
/// The results are not used after the view is closed.
unsafe fn column_of(view: &Relation, number: i32) -> Option<(&pg_sys::TargetEntry, &pg_sys::RangeTblEntry)> {
    if view.kind() != pg_sys::RELKIND_VIEW {
        refuse(view, "it is not a view");
    }
    // SAFETY: the query of a view lives while that is open, and each node is read as its tag says.
    unsafe {
        let query = &*pg_sys::get_view_query(view.raw());
        let &[read] = pointers::<Node>((*query.jointree).fromlist) else { return None };
        let read = downcast::<pg_sys::RangeTblRef>(read, NodeTag::T_RangeTblRef)?;
        let read = &*pointers::<pg_sys::RangeTblEntry>(query.rtable)[read.rtindex as usize - 1];
        let is_plain = !(query.hasSubLinks || query.hasAggs || query.hasWindowFuncs)
            && [pg_sys::RTEKind::RTE_RELATION, pg_sys::RTEKind::RTE_FUNCTION].contains(&read.rtekind);
        let column = pointers::<pg_sys::TargetEntry>(query.targetList).get(usize::try_from(number - 1).ok()?)?;
        is_plain.then_some((&**column, read))
    }
}

/// Column `counted` is a test of the time, followed by the predicate if there is one. Only that is its formula.
unsafe fn formula_in(column: &pg_sys::TargetEntry) -> Option<*mut Node> {
    // SAFETY: a column of a view has a name and an expression.
    unsafe {
        if CStr::from_ptr(column.resname) != c"counted" {
            return Some(column.expr.cast());
        }
        pointers(downcast::<pg_sys::BoolExpr>(column.expr.cast(), NodeTag::T_BoolExpr)?.args).last().copied()
    }
}

/// The function that a node calls, or an invalid id for a cast by way of text.
unsafe fn function_of(node: *mut Node) -> Option<Oid> {
    use NodeTag::*;
    // SAFETY: each node is read as its tag says, and these three kinds are one struct.
    unsafe {
        match (*node).type_ {
            T_FuncExpr => Some((*node.cast::<pg_sys::FuncExpr>()).funcid),
            T_OpExpr | T_DistinctExpr | T_NullIfExpr => Some(pg_sys::get_opcode((*node.cast::<pg_sys::OpExpr>()).opno)),
            T_ScalarArrayOpExpr => Some(pg_sys::get_opcode((*node.cast::<pg_sys::ScalarArrayOpExpr>()).opno)),
            T_CoerceViaIO | T_ArrayCoerceExpr => Some(Oid::INVALID),
            _ => None,
        }
    }
}

sql_function! {
    fn functions_over(_, view: Oid, number: i32, column: i32) {
        let view = Relation::open(view, pg_sys::AccessShareLock);
        let mut functions = Vec::new();
        // SAFETY: the view is open, and no node is replaced.
        unsafe {
            let formula = column_of(&view, number).and_then(|(shown, _)| formula_in(shown));
            rewrite(formula.unwrap_or_default(), &mut |node| {
                functions.extend(function_of(node).filter(|_| columns_in(node).contains(&(column as i16))));
                None
            });
        }
        Ok(pgrx::IntoDatum::into_datum(functions.iter().map(|&id| i64::from(id.to_u32())).collect::<Vec<_>>()))
    }

    fn formula(_, view: Oid, number: i32, table: Oid, moves: Option<Vec<Option<i32>>>) {
        let view = Relation::open(view, pg_sys::AccessShareLock);
        let mut is_whole = true;
        // SAFETY: the view is open. The copy has only variables of one table, which the deparser checks are there.
        unsafe {
            let Some(formula) = column_of(&view, number).and_then(|(column, _)| formula_in(column)) else {
                return Ok(None);
            };
            let moved = rewrite(formula, &mut |node| {
                let was = downcast::<pg_sys::Var>(node, NodeTag::T_Var)?;
                let moved = |moves: &Vec<_>| *moves.get(usize::try_from(was.varattno - 1).ok()?)?;
                let column = moves.as_ref().map_or(Some(was.varattno.into()), moved);
                is_whole &= column.is_some();
                Some(pg_sys::makeVar(1, column? as i16, was.vartype, was.vartypmod, was.varcollid, 0).cast())
            });
            if !is_whole {
                return Ok(None);
            }
            let names = pg_sys::deparse_context_for(c"source".as_ptr(), table);
            datum(&held_c(pg_sys::deparse_expression(moved, names, false, false)))
        }
    }

    fn columns_read(_, view: Oid, number: i32) {
        let view = Relation::open(view, pg_sys::AccessShareLock);
        // SAFETY: the view is open, and the names of what it reads are a list of strings.
        let names = unsafe {
            column_of(&view, number).map(|(column, read)| {
                let names = pointers::<pg_sys::String>((*read.eref).colnames);
                let name = |column: i16| Some((**names.get(usize::try_from(column - 1).ok()?)?).sval);
                let name = |column| name(column).and_then(|name| datum(&held_c(name)).ok()?);
                columns_in(column.expr.cast()).into_iter().filter_map(name).collect::<Vec<_>>()
            })
        };
        Ok(names.map(|mut names| {
            let (first, count) = (names.as_mut_ptr(), names.len() as i32);
            // SAFETY: each is a text.
            unsafe { pg_sys::construct_array(first, count, pg_sys::TEXTOID, -1, false, b'i' as _) }.into()
        }))
    }
}
