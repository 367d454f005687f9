//! The views of a level only name their rollup. Planning one puts the rollup's own reader in the place of that call.

use crate::pg::function::call_named;
use crate::pg::list::pointers;
use pgrx::is_a;
use pgrx::pg_sys::{self, Datum, NodeTag, Oid};

/// # Safety
/// `request` is what the planner gives to the support function of `level_rows(text, integer, boolean)`.
unsafe fn call_of_reader(request: *mut pg_sys::Node) -> Option<*mut pg_sys::FuncExpr> {
    // SAFETY: each node's tag is checked before it is cast, and the function is found by the types of the constants.
    unsafe {
        if !is_a(request, NodeTag::T_SupportRequestSimplify) {
            return None;
        }
        let constant = |node: *mut pg_sys::Node| {
            is_a(node, NodeTag::T_Const).then(|| &*node.cast::<pg_sys::Const>()).filter(|value| !value.constisnull)
        };
        let &[rollup, level, sketches] = pointers((*(*request.cast::<pg_sys::SupportRequestSimplify>()).fcall).args)
        else {
            return None;
        };
        let arguments = [constant(rollup)?, constant(level)?, constant(sketches)?].map(|c| (c.consttype, c.constvalue));
        let found = call_named([c"sketch_store", c"find_level_reader"], &arguments)?;
        let (reader, form) = (Oid::from(found.value() as u32), pg_sys::CoercionForm::COERCE_EXPLICIT_CALL);
        let result = pg_sys::get_func_rettype(reader);
        let call = pg_sys::makeFuncExpr(reader, result, std::ptr::null_mut(), Oid::INVALID, Oid::INVALID, form);
        (*call).funcretset = true;
        Some(call)
    }
}

sql_function! {
    fn plan_level_rows(_, request: Datum) {
        // SAFETY: it is declared as that support function.
        Ok(Some(unsafe { call_of_reader(request.cast_mut_ptr()) }.map_or(Datum::null(), Datum::from)))
    }
}
