//! From one value that the caller gave to the value of one index key.

use pgrx::pg_sys::{self, Datum, Node, NodeTag, Oid};
use pgrx::{PgBox, PgSqlErrorCode, is_a};

use super::definition::{Key, replace};
use super::table::parameter;
use crate::pg::error::raise_with;
use crate::pg::names::{string, type_name};

const INTEGERS: [Oid; 3] = [pg_sys::INT2OID, pg_sys::INT4OID, pg_sys::INT8OID];

#[derive(Default)]
pub struct Conversion {
    /// An exact number's type, and the smaller integer type that it must fit. A cast would round
    /// it or raise, where `=` finds no match.
    narrowing: Option<(Oid, Oid)>,
    /// Casts and the key's own expression, if there are any, over parameter 0.
    steps: Option<(*mut pg_sys::ExprState, *mut pg_sys::ExprContext)>,
}

impl Conversion {
    /// Whether values of this type are the key's values as they are.
    pub fn is_needless(key: &Key, given: Oid) -> bool {
        // SAFETY: the key is an expression.
        unsafe {
            let wanted = pg_sys::exprType(key.expression);
            is_a(key.expression, NodeTag::T_Var)
                && (wanted == given || (wanted, given) == (pg_sys::VARCHAROID, pg_sys::TEXTOID))
        }
    }

    /// The value stands for the innermost input of the key that is of its kind, or failing that,
    /// for the innermost that it can be converted to.
    ///
    /// The current memory context must outlive the result.
    pub fn new(key: &Key, given: Oid) -> Conversion {
        // SAFETY: the key and its inputs are expressions.
        unsafe {
            let given = pg_sys::getBaseType(given);
            let typed = |part: *mut Node| (part, pg_sys::getBaseType(pg_sys::exprType(part)));
            let mut inputs: Vec<_> = key.inputs().into_iter().map(typed).collect();
            let innermost = inputs[0].1;
            inputs.sort_by_key(|&(_, wanted)| !is_same_kind(given, wanted));
            for (part, wanted) in inputs {
                let narrows = is_narrowing(given, wanted);
                if let Some(value) = cast(if narrows { wanted } else { given }, wanted) {
                    let steps = compile(replace(key.expression, part, value));
                    return Conversion { narrowing: narrows.then_some((given, wanted)), steps };
                }
            }
            let (given, wanted) = (type_name(given), type_name(innermost));
            raise_with(
                PgSqlErrorCode::ERRCODE_DATATYPE_MISMATCH,
                format!("cannot look up a value of type {given} among keys of type {wanted}"),
                format!("Cast the value to {wanted}."),
            )
        }
    }

    /// # Safety
    /// `value` is of the type that this was made for.
    pub unsafe fn apply(&self, mut value: Option<Datum>) -> Option<Datum> {
        if let (Some((given, wanted)), Some(number)) = (self.narrowing, value) {
            // SAFETY: the caller's promise.
            value = unsafe { narrow(number, given, wanted) };
            if value.is_none() && self.steps.is_some() {
                raise_with(
                    PgSqlErrorCode::ERRCODE_NUMERIC_VALUE_OUT_OF_RANGE,
                    // SAFETY: the caller's promise.
                    format!("{} is not a value of type {}", unsafe { print(number, given) }, type_name(wanted)),
                    "The index's expression takes values of its column's type.",
                );
            }
        }
        let Some((state, context)) = self.steps else { return value };
        let mut is_null = false;
        // SAFETY: `compile` made both, with room for one parameter. This is ExecEvalExpr, which
        // is inline in C; its result lands in the caller's memory.
        let result = unsafe {
            let input = &mut *(*context).ecxt_param_exec_vals;
            (input.value, input.isnull) = (value.unwrap_or(Datum::null()), value.is_none());
            (*context).ecxt_per_tuple_memory = pg_sys::CurrentMemoryContext;
            let run = (*state).evalfunc.expect("a compiled expression can be run");
            pg_sys::ffi::pg_guard_ffi_boundary(|| run(state, context, &raw mut is_null))
        };
        (!is_null).then_some(result)
    }
}

/// An untyped literal inside a row arrives as `unknown`.
fn category(oid: Oid) -> u8 {
    // SAFETY: a catalog look-up by value.
    if oid == pg_sys::UNKNOWNOID { pg_sys::TYPCATEGORY_STRING } else { (unsafe { pg_sys::TypeCategory(oid) }) as u8 }
}

fn is_same_kind(given: Oid, wanted: Oid) -> bool {
    let broad = [pg_sys::TYPCATEGORY_STRING, pg_sys::TYPCATEGORY_NUMERIC];
    given == wanted || broad.contains(&category(given)) && category(given) == category(wanted)
}

fn is_narrowing(given: Oid, wanted: Oid) -> bool {
    let width = |oid| INTEGERS.iter().chain([&pg_sys::NUMERICOID]).position(|&exact| exact == oid);
    width(wanted).is_some() && width(given) > width(wanted)
}

/// Parameter 0 as a `wanted`. A string is read as a literal would be, with no length to cut it to;
/// anything else needs an implicit cast.
unsafe fn cast(given: Oid, wanted: Oid) -> Option<*mut Node> {
    let value = parameter(pg_sys::ParamKind::PARAM_EXEC, 0, given);
    let is_string = category(given) == pg_sys::TYPCATEGORY_STRING;
    let form = pg_sys::CoercionForm::COERCE_IMPLICIT_CAST;
    // SAFETY: `value` is an expression of type `given`.
    unsafe {
        if !is_string || given != pg_sys::UNKNOWNOID && is_same_kind(given, wanted) {
            use pg_sys::CoercionContext::{COERCION_ASSIGNMENT, COERCION_IMPLICIT};
            let context = if is_string { COERCION_ASSIGNMENT } else { COERCION_IMPLICIT };
            let no_parser = std::ptr::null_mut();
            let cast = pg_sys::coerce_to_target_type(no_parser, value, given, wanted, -1, context, form, -1);
            pg_sys::assign_expr_collations(no_parser, cast);
            return (!cast.is_null()).then_some(cast);
        }
        let mut literal = PgBox::<pg_sys::CoerceViaIO>::alloc_node(NodeTag::T_CoerceViaIO);
        literal.arg = value.cast();
        literal.resulttype = wanted;
        literal.coerceformat = form;
        literal.location = -1;
        Some(literal.into_pg().cast())
    }
}

/// None if the expression leaves its parameter as it is.
unsafe fn compile(expression: *mut Node) -> Option<(*mut pg_sys::ExprState, *mut pg_sys::ExprContext)> {
    // SAFETY: `expression` reads no columns, and no parameter but the one given room here.
    unsafe {
        let mut core = expression;
        while is_a(core, NodeTag::T_RelabelType) {
            core = (*core.cast::<pg_sys::RelabelType>()).arg.cast();
        }
        if is_a(core, NodeTag::T_Param) {
            return None;
        }
        let planned = pg_sys::expression_planner(expression.cast());
        let context = pg_sys::CreateStandaloneExprContext();
        (*context).ecxt_param_exec_vals = pg_sys::palloc0(size_of::<pg_sys::ParamExecData>()).cast();
        Some((pg_sys::ExecInitExpr(planned, std::ptr::null_mut()), context))
    }
}

/// The same number as a smaller integer, if there is one.
unsafe fn narrow(number: Datum, given: Oid, wanted: Oid) -> Option<Datum> {
    let whole = match given {
        pg_sys::INT4OID => i64::from(number.value() as i32),
        pg_sys::INT8OID => number.value() as i64,
        _ => {
            // SAFETY: the caller passes a numeric.
            let digits = unsafe { print(number, given) };
            let (whole, fraction) = digits.split_once('.').unwrap_or((&digits, ""));
            fraction.bytes().all(|digit| digit == b'0').then(|| whole.parse().ok())??
        }
    };
    let fits = match wanted {
        pg_sys::INT2OID => i16::try_from(whole).is_ok(),
        pg_sys::INT4OID => i32::try_from(whole).is_ok(),
        _ => true,
    };
    fits.then(|| Datum::from(whole))
}

unsafe fn print(number: Datum, oid: Oid) -> String {
    let (mut function, mut is_varlena) = (Oid::INVALID, false);
    // SAFETY: `number` is of type `oid`.
    unsafe {
        pg_sys::getTypeOutputInfo(oid, &mut function, &mut is_varlena);
        string(pg_sys::OidOutputFunctionCall(function, number))
    }
}
