//! Walking the trees of expressions.

use super::list::pointers;
use pgrx::pg_guard;
use pgrx::pg_sys::{self, Node};
use std::ffi::c_void;

type Mutator = unsafe extern "C-unwind" fn(*mut Node, *mut c_void) -> *mut Node;

unsafe extern "C-unwind" {
    #[cfg_attr(not(feature = "pg15"), link_name = "expression_tree_mutator_impl")]
    fn expression_tree_mutator(node: *mut Node, mutator: Mutator, state: *mut c_void) -> *mut Node;
}

type Visitor<'a> = &'a mut dyn FnMut(*mut Node) -> Option<*mut Node>;

/// Copies an expression, outermost node first, putting what `visit` returns in a node's place.
///
/// # Safety
/// `tree` is an expression or null, and so is whatever `visit` returns.
pub unsafe fn rewrite(tree: *mut Node, mut visit: Visitor) -> *mut Node {
    #[pg_guard]
    unsafe extern "C-unwind" fn step(node: *mut Node, state: *mut c_void) -> *mut Node {
        // SAFETY: `state` is the visitor, which outlives the walk.
        unsafe { rewrite(node, *state.cast::<Visitor>()) }
    }
    if tree.is_null() {
        return tree;
    }
    visit(tree).unwrap_or_else(|| {
        let state = (&raw mut visit).cast();
        // SAFETY: the closure only calls PostgreSQL.
        unsafe { pg_sys::ffi::pg_guard_ffi_boundary(|| expression_tree_mutator(tree, step, state)) }
    })
}

/// The numbers of the columns that an expression uses, in order, each once.
///
/// # Safety
/// `tree` is an expression, a list of them or null, and has no aggregate.
pub unsafe fn columns_in(tree: *mut Node) -> Vec<i16> {
    // SAFETY: by this function's contract, the result is a list of variables.
    let mut columns: Vec<_> = unsafe {
        let variables = pg_sys::pull_var_clause(tree, pg_sys::PVC_RECURSE_PLACEHOLDERS as i32);
        pointers::<pg_sys::Var>(variables).iter().map(|&variable| (*variable).varattno).collect()
    };
    columns.sort_unstable();
    columns.dedup();
    columns
}

/// The value of an expression for the row in a context, in that context's memory for the row.
///
/// # Safety
/// Both are ready for use.
pub unsafe fn evaluate(state: *mut pg_sys::ExprState, context: *mut pg_sys::ExprContext) -> Option<pg_sys::Datum> {
    let mut is_null = false;
    // SAFETY: by this function's contract.
    let value = unsafe {
        let run = (*state).evalfunc.expect("the expression is ready");
        let memory = super::memory::Context::from_raw((*context).ecxt_per_tuple_memory);
        memory.enter(|| pg_sys::ffi::pg_guard_ffi_boundary(|| run(state, context, &mut is_null)))
    };
    (!is_null).then_some(value)
}

/// Whether an expression is nested no deeper than this. Our walks take far more of the stack than PostgreSQL's.
///
/// # Safety
/// `tree` is an expression.
pub unsafe fn is_shallow(tree: *mut Node, depth: usize) -> bool {
    let mut fits = depth > 0;
    // SAFETY: by this function's contract, and each child is left as it is.
    unsafe {
        rewrite(tree, &mut |node| {
            fits = fits && (node == tree || is_shallow(node, depth - 1));
            (!fits || node != tree).then_some(node)
        });
    }
    fits
}
