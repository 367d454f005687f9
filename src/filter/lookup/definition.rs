//! What it means for a key to exist: a table, its key expressions and a predicate.

use std::ffi::CStr;

use pgrx::pg_sys::{self, Node, NodeTag, Oid};
use pgrx::{PgSqlErrorCode, is_a};

use crate::pg::error::raise_with;
use crate::pg::expression::rewrite;
use crate::pg::list::pointers;
use crate::pg::list::slice;
use crate::pg::relation::Relation;

pub struct Key {
    /// Over the table's columns, as range table entry 1.
    pub expression: *mut Node,
    pub collation: Oid,
}

/// Its expressions live in the memory context in which it was made.
pub struct Definition {
    pub table: Oid,
    pub keys: Vec<Key>,
    /// Null if every row counts.
    pub predicate: *mut Node,
}

impl Definition {
    pub fn of_column(table: &Relation, name: &CStr) -> Definition {
        // SAFETY: a catalog look-up on a locked table.
        let column = unsafe { pg_sys::get_attnum(table.oid(), name.as_ptr()) };
        if column == 0 {
            raise_with(
                PgSqlErrorCode::ERRCODE_UNDEFINED_COLUMN,
                format!("column {name:?} of relation \"{}\" does not exist", table.name()),
                "For another table or column, name its bloom_filter index as the second argument.",
            );
        }
        let expression = column_reference(table.oid(), column);
        // SAFETY: the expression is a Var.
        let keys = vec![Key { expression, collation: unsafe { pg_sys::exprCollation(expression) } }];
        Definition { table: table.oid(), keys, predicate: std::ptr::null_mut() }
    }

    pub fn of_index(index: &Relation) -> Definition {
        let row = index.index_row().expect("the relation is an index");
        let (table, count) = (row.indrelid, row.indnkeyatts as usize);
        // SAFETY: an index has a column number and a collation for each key, and an expression
        // for each column number that is zero.
        unsafe {
            let columns = slice(row.indkey.values.as_ptr(), count).to_vec();
            let collations = slice((*index.raw()).rd_indcollation, count).to_vec();
            let expressions = stored_tree(index, pg_sys::Anum_pg_index_indexprs);
            let mut expressions = pointers(expressions.cast()).iter().copied();
            let keys = columns.into_iter().zip(collations).map(|(column, collation)| {
                let expression = match column {
                    0 => expressions.next().expect("the index has this expression"),
                    _ => column_reference(table, column),
                };
                Key { expression, collation }
            });
            let predicate = stored_tree(index, pg_sys::Anum_pg_index_indpred);
            Definition { table, keys: keys.collect(), predicate }
        }
    }

    /// The numbers of the columns that the keys and the predicate read.
    pub fn columns(&self) -> Vec<i16> {
        let trees = self.keys.iter().map(|key| key.expression).chain([self.predicate]);
        // SAFETY: each tree is an expression or null.
        unsafe { trees.flat_map(|tree| variables(tree)).map(|var| (*var).varattno).collect() }
    }

    /// Whether an index, on this table or a descendant, holds every key that this asks about there.
    pub fn is_covered_by(&self, index: &Definition) -> bool {
        // SAFETY: both are expressions or null.
        let same = |ours, theirs: *mut Node| unsafe {
            pg_sys::equal(self.as_seen_from(index.table, ours).cast(), theirs.cast())
        };
        self.keys.len() == index.keys.len()
            && (index.predicate.is_null() || same(self.predicate, index.predicate))
            && self.keys.iter().zip(&index.keys).all(|(ours, theirs)| {
                same(ours.expression, theirs.expression) && equate_alike(ours.collation, theirs.collation)
            })
    }

    /// A descendant has the same columns under other numbers.
    fn as_seen_from(&self, descendant: Oid, tree: *mut Node) -> *mut Node {
        // SAFETY: `tree` is one of this definition's, and only the copy is changed.
        unsafe {
            let copy = pg_sys::copyObjectImpl(tree.cast()).cast();
            for var in variables(copy).into_iter().filter(|&var| (*var).varattno > 0) {
                let name = pg_sys::get_attname(self.table, (*var).varattno, false);
                (*var).varattno = pg_sys::get_attnum(descendant, name);
            }
            copy
        }
    }
}

/// The column references in an expression.
///
/// # Safety
/// `tree` is an expression or null.
pub unsafe fn variables(tree: *mut Node) -> Vec<*mut pg_sys::Var> {
    // SAFETY: the caller's promise.
    unsafe { pointers(pg_sys::pull_var_clause(tree, 0)).to_vec() }
}

/// Puts `stand_in` wherever `part` occurs in a copy of `tree`.
///
/// # Safety
/// All three are expressions.
pub unsafe fn replace(tree: *mut Node, part: *mut Node, stand_in: *mut Node) -> *mut Node {
    // SAFETY: the caller's promise.
    unsafe { rewrite(tree, &mut |node| pg_sys::equal(node.cast(), part.cast()).then_some(stand_in)) }
}

impl Key {
    /// The parts of the key through which alone it reads the table, innermost first:
    /// for `lower(data ->> 'email')`, `data`, then `data ->> 'email'`, then the whole.
    pub fn inputs(&self) -> Vec<*mut Node> {
        let no_value = [NodeTag::T_List, NodeTag::T_CaseWhen, NodeTag::T_NamedArgExpr];
        let mut parts = Vec::new();
        // SAFETY: the key is an expression, and so is each part that is kept.
        unsafe {
            rewrite(self.expression, &mut |node| {
                if !no_value.iter().any(|&tag| is_a(node, tag)) {
                    parts.push(node);
                }
                None
            });
            let constant = pg_sys::makeBoolConst(false, true);
            parts.retain(|&part| {
                part == self.expression
                    || pg_sys::contain_var_clause(part)
                        && !pg_sys::contain_var_clause(replace(self.expression, part, constant))
            });
        }
        parts.reverse();
        parts
    }
}

fn column_reference(table: Oid, column: i16) -> *mut Node {
    let (mut oid, mut typmod, mut collation) = (Oid::INVALID, -1, Oid::INVALID);
    // SAFETY: the table is locked and has the column.
    unsafe {
        pg_sys::get_atttypetypmodcoll(table, column, &mut oid, &mut typmod, &mut collation);
        pg_sys::makeVar(1, column, oid, typmod, collation, 0).cast()
    }
}

/// A tree from pg_index as it was written. The relation cache's copy has lost its COLLATE clauses.
fn stored_tree(index: &Relation, column: u32) -> *mut Node {
    let (cache, mut is_null) = (pg_sys::SysCacheIdentifier::INDEXRELID as i32, false);
    // SAFETY: the index is open, and the column is a pg_node_tree.
    unsafe {
        let text = pg_sys::SysCacheGetAttr(cache, (*index.raw()).rd_indextuple, column as i16, &mut is_null);
        if is_null {
            return std::ptr::null_mut();
        }
        pg_sys::stringToNode(pg_sys::text_to_cstring(text.cast_mut_ptr())).cast()
    }
}

/// Deterministic collations all call the same strings equal.
fn equate_alike(first: Oid, second: Oid) -> bool {
    // SAFETY: a catalog look-up by value.
    let is_plain = |oid| oid != Oid::INVALID && unsafe { pg_sys::get_collation_isdeterministic(oid) };
    first == second || is_plain(first) && is_plain(second)
}
