//! The buckets that a query's conditions may let through, however they are spelled. The conditions are asked about
//! the buckets: by bisection where they keep the order of time, and else about each that may have rows.

use super::labels::{Comparison, is_built_in};
use crate::pg::attempt::attempt_for;
use crate::pg::expression::{columns_in, evaluate, rewrite};
use crate::pg::list::{downcast, list_of, pointers};
use crate::pg::names::{cached, string};
use crate::pg::text;
use crate::rollup::attempts::can_roll_back;
use crate::rollup::inputs::is_about_a_row;
use pgrx::pg_sys::{self, BoolExprType, Datum, Node, NodeTag, Oid};
use sketch_core::Result;
use sketch_core::calendar::{ALL_TIME, finite};
use sketch_core::plan::{Grid, Times};
use std::cmp::Ordering;

/// No more buckets than this are asked about one by one, and no longer list of times is bisected for.
const MAX_BUCKETS: i128 = 200_000;
const MAX_LISTED: usize = 1000;

/// Built-in functions that keep the order of their argument at some place, but for changes of the clocks.
const KEEP_ORDER: [(usize, &str); 2] = [
    (
        0,
        "date timestamp timestamptz date_pli date_mii date_pl_interval date_mi_interval timestamp_pl_interval \
         timestamp_mi_interval timestamptz_pl_interval timestamptz_mi_interval",
    ),
    (1, "date_trunc date_bin timezone extract date_part"),
];

/// An expression over the bucket, ready to be worked out.
struct Formula {
    state: *mut pg_sys::ExprState,
    context: *mut pg_sys::ExprContext,
}

impl Formula {
    unsafe fn new(expression: *mut Node) -> Self {
        // SAFETY: each variable is the bucket, which becomes the one column of the slot.
        unsafe {
            let bucket = pg_sys::makeVar(1, 1, pg_sys::TIMESTAMPTZOID, -1, Oid::INVALID, 0);
            let expression =
                rewrite(expression, &mut |node| ((*node).type_ == NodeTag::T_Var).then_some(bucket.cast()));
            pg_sys::fix_opfuncids(expression);
            let shape = pg_sys::ExecTypeFromExprList(list_of([bucket]));
            let context = pg_sys::CreateStandaloneExprContext();
            let slot = pg_sys::MakeSingleTupleTableSlot(shape, &pg_sys::TTSOpsVirtual);
            (*(*slot).tts_isnull, (*context).ecxt_scantuple) = (false, pg_sys::ExecStoreVirtualTuple(slot));
            Self { state: pg_sys::ExecInitExpr(expression.cast(), std::ptr::null_mut()), context }
        }
    }

    fn at(&self, bucket: i64) -> Option<Datum> {
        // SAFETY: the slot has one column, a timestamptz.
        unsafe {
            pg_sys::MemoryContextReset((*self.context).ecxt_per_tuple_memory);
            *(*(*self.context).ecxt_scantuple).tts_values = bucket.into();
            evaluate(self.state, self.context)
        }
    }
}

/// Whether an expression of the bucket never falls as that rises, unless the clocks are set back.
unsafe fn keeps_order(expression: *mut Node) -> bool {
    // SAFETY: each node is read as its tag says, and each constant as its type does.
    unsafe {
        let (function, arguments) = match (*expression).type_ {
            NodeTag::T_Var => return true,
            NodeTag::T_FuncExpr => expression.cast::<pg_sys::FuncExpr>().as_ref().map(|it| (it.funcid, it.args)),
            NodeTag::T_OpExpr => {
                expression.cast::<pg_sys::OpExpr>().as_ref().map(|it| (pg_sys::get_opcode(it.opno), it.args))
            }
            _ => None,
        }
        .unwrap_or_default();
        let Some(row) = cached::<pg_sys::FormData_pg_proc>(function).filter(|_| is_built_in(function)) else {
            return false;
        };
        let name = string(row.proname.data.as_ptr());
        let Some(&(place, _)) = KEEP_ORDER.iter().find(|(_, names)| names.split(' ').any(|it| it == name)) else {
            return false;
        };
        let is_field = name == "extract" || name == "date_part";
        let fits = |(at, &argument): (usize, &*mut Node)| match downcast::<pg_sys::Const>(argument, NodeTag::T_Const) {
            None => {
                let times = [pg_sys::DATEOID, pg_sys::TIMESTAMPOID, pg_sys::TIMESTAMPTZOID];
                at == place && times.contains(&pg_sys::exprType(argument)) && keeps_order(argument)
            }
            Some(value) if value.constisnull => false,
            // Adding a month takes the last days of a long one to the same day.
            Some(value) if value.consttype == pg_sys::INTERVALOID => {
                (*value.constvalue.cast_mut_ptr::<pg_sys::Interval>()).month == 0
            }
            Some(value) if is_field => {
                let field = text::spell(value.consttype, value.constvalue).to_lowercase();
                ["epoch", "year", "isoyear"].contains(&field.as_str())
            }
            Some(_) => true,
        };
        pointers::<Node>(arguments).iter().enumerate().all(fits)
    }
}

/// The buckets that pass a comparison of something that keeps their order.
unsafe fn compared(comparison: &Comparison, grid: Grid) -> Option<Times> {
    // SAFETY: the family's function compares the types of the operator's two sides.
    unsafe {
        let Comparison { subject, ref values, passes, compare, value_type, .. } = *comparison;
        let is_bucket = (*subject).type_ == NodeTag::T_Var;
        if !keeps_order(subject) || values.len() > MAX_LISTED && !is_bucket {
            return None;
        }
        let is_plain = is_bucket && value_type == pg_sys::TIMESTAMPTZOID;
        let formula = (!is_plain).then(|| Formula::new(subject));
        let mut function = pg_sys::FmgrInfo::default();
        pg_sys::fmgr_info(compare, &mut function);
        let mut passing = |value: Datum| {
            let Some(formula) = &formula else {
                let moment = value.value() as i64;
                let sides =
                    [ALL_TIME.start..moment, moment..moment.saturating_add(1), moment.saturating_add(1)..ALL_TIME.end];
                return grid.starting_in(&sides.into_iter().zip(passes).filter(|it| it.1).map(|it| it.0).collect());
            };
            let order = |bucket| {
                let ours = formula.at(bucket).expect("these functions give no NULL");
                (pg_sys::FunctionCall2Coll(&mut function, Oid::INVALID, ours, value).value() as i32).cmp(&0)
            };
            grid.where_ordered(order, |order: Ordering| passes[(order as i8 + 1) as usize])
        };
        let found: Vec<_> = values.iter().map(|&value| passing(value)).collect();
        Some(found.iter().collect())
    }
}

/// Times that hold every bucket that passes a condition, and whether they hold no other.
unsafe fn bounds(condition: *mut Node, bucket: i16, grid: Grid) -> (Times, bool) {
    // SAFETY: each node is read as its tag says.
    unsafe {
        let logic = downcast::<pg_sys::BoolExpr>(condition, NodeTag::T_BoolExpr);
        if let Some(logic) = logic.filter(|logic| logic.boolop != BoolExprType::NOT_EXPR) {
            let parts = pointers::<Node>(logic.args).iter().map(|&part| bounds(part, bucket, grid));
            let join = |a: &Times, b: &Times| if logic.boolop == BoolExprType::AND_EXPR { a & b } else { a | b };
            return parts.reduce(|a, b| (join(&a.0, &b.0), a.1 && b.1)).expect("it has arguments");
        } else if let Some(constant) = downcast::<pg_sys::Const>(condition, NodeTag::T_Const) {
            let passes = !constant.constisnull && constant.constvalue.value() != 0;
            return (if passes { Times::all() } else { Times::default() }, true);
        }
        let comparison = Comparison::of(condition).filter(|_| columns_in(condition) == [bucket]);
        let found = comparison.and_then(|comparison| {
            let is_plain =
                (*comparison.subject).type_ == NodeTag::T_Var && comparison.value_type == pg_sys::TIMESTAMPTZOID;
            if is_plain { compared(&comparison, grid) } else { tried(|| compared(&comparison, grid)).flatten() }
        });
        found.map_or((Times::all(), false), |times| (times, true))
    }
}

/// A condition may raise on a bucket that has no row, and then narrows nothing.
pub fn tried<T>(work: impl FnOnce() -> T) -> Option<T> {
    can_roll_back().then(|| attempt_for(|code| is_about_a_row(code as i32), work).ok()).flatten()
}

/// # Safety
/// `conditions` have no parameter and nothing volatile, and their column `bucket` is the bucket.
pub unsafe fn narrow(
    conditions: &[*mut Node],
    bucket: i16,
    grid: Grid,
    may_run: impl Fn(*mut Node) -> bool,
    extent: impl FnOnce(Times) -> Result<Times>,
) -> Result<Times> {
    let (mut times, mut unsettled) = (Times::all(), Vec::new());
    // SAFETY: by this function's contract.
    unsafe {
        for &condition in conditions {
            let (bounds, is_exact) = bounds(condition, bucket, grid);
            times = &times & &bounds;
            unsettled
                .extend((!is_exact && columns_in(condition) == [bucket] && may_run(condition)).then_some(condition));
        }
        if unsettled.is_empty() || times.is_empty() {
            return Ok(times);
        }
        times = grid.around(&extent(times)?);
        let is_finite = |part: &std::ops::Range<i64>| finite(part.start).and(finite(part.end)).is_some();
        let asked: Times = times.parts().iter().filter(|part| is_finite(part)).cloned().collect();
        let failing = || {
            let formula = Formula::new(pg_sys::make_ands_explicit(list_of(unsettled)).cast());
            let buckets = asked.parts().iter().flat_map(|part| grid.buckets(part.clone()));
            buckets.filter(|bucket| formula.at(bucket.start).is_none_or(|passes| passes.value() == 0)).collect()
        };
        Ok(&times - &(grid.count(&asked) <= MAX_BUCKETS).then(|| tried(failing)).flatten().unwrap_or_default())
    }
}
