//! The buckets that a query's conditions may let through, however they are spelled. The conditions are asked about
//! the buckets: by bisection where they keep the order of time, and else about each that may have rows.

use super::comparison::Comparison;
use crate::pg::attempt::attempt_for;
use crate::pg::expression::{columns_in, evaluate, rewrite};
use crate::pg::list::{downcast, list_of, pointers};
use crate::pg::names::{cached, is_built_in, string};
use crate::pg::text;
use crate::rollup::attempts::can_roll_back;
use crate::rollup::inputs::is_about_a_row;
use pgrx::pg_sys::{self, BoolExprType, Datum, Node, NodeTag, Oid};
use sketch_core::Result;
use sketch_core::calendar::{ALL_TIME, finite};
use sketch_core::plan::{Falls, Grid, QUARTER_HOUR, Times};

/// No more buckets than this are asked about one by one.
const MAX_BUCKETS: i128 = 200_000;
/// Of a longer list of values, only the least and the greatest are searched for.
const MAX_LISTED: usize = 8;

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
            pg_sys::convert_saop_to_hashed_saop(expression);
            let shape = pg_sys::ExecTypeFromExprList(list_of([bucket]));
            let context = pg_sys::CreateStandaloneExprContext();
            let slot = pg_sys::MakeSingleTupleTableSlot(shape, &pg_sys::TTSOpsVirtual);
            (*(*slot).tts_isnull, (*context).ecxt_scantuple) = (false, pg_sys::ExecStoreVirtualTuple(slot));
            Self { state: pg_sys::ExecInitExpr(expression.cast(), std::ptr::null_mut()), context }
        }
    }

    fn at(&self, bucket: i64) -> Option<Datum> {
        pgrx::check_for_interrupts!();
        // SAFETY: the slot has one column, a timestamptz.
        unsafe {
            pg_sys::MemoryContextReset((*self.context).ecxt_per_tuple_memory);
            *(*(*self.context).ecxt_scantuple).tts_values = bucket.into();
            evaluate(self.state, self.context)
        }
    }
}

/// Where an expression of the bucket may fall as that rises, if it does only when clocks are set back.
unsafe fn falls(expression: *mut Node) -> Option<Falls> {
    // SAFETY: each node is read as its tag says, and each constant as its type does.
    unsafe {
        let (function, arguments) = match (*expression).type_ {
            NodeTag::T_Var => return Some(Falls::Never),
            NodeTag::T_FuncExpr => expression.cast::<pg_sys::FuncExpr>().as_ref().map(|it| (it.funcid, it.args)),
            NodeTag::T_OpExpr => {
                expression.cast::<pg_sys::OpExpr>().as_ref().map(|it| (pg_sys::get_opcode(it.opno), it.args))
            }
            _ => None,
        }?;
        let name = string(
            cached::<pg_sys::FormData_pg_proc>(function).filter(|_| is_built_in(function))?.proname.data.as_ptr(),
        );
        let &(place, _) = KEEP_ORDER.iter().find(|(_, names)| names.split(' ').any(|it| it == name))?;
        let of_argument =
            |(at, &argument): (usize, &*mut Node)| match downcast::<pg_sys::Const>(argument, NodeTag::T_Const) {
                None => {
                    let times = [pg_sys::DATEOID, pg_sys::TIMESTAMPOID, pg_sys::TIMESTAMPTZOID];
                    falls(argument).filter(|_| at == place && times.contains(&pg_sys::exprType(argument)))
                }
                Some(value) if value.constisnull => None,
                Some(value) if value.consttype == pg_sys::INTERVALOID => {
                    let step = *value.constvalue.cast_mut_ptr::<pg_sys::Interval>();
                    let is_aligned = step.time % QUARTER_HOUR == 0 && name != "date_bin";
                    // Adding a month takes the last days of a long one to the same day.
                    (step.month == 0).then_some(if is_aligned { Falls::OnTheQuarter } else { Falls::Anywhere })
                }
                Some(value) if name == "extract" || name == "date_part" => {
                    let field = text::spell(value.consttype, value.constvalue).to_lowercase();
                    ["epoch", "year", "isoyear"].contains(&field.as_str()).then_some(Falls::OnTheQuarter)
                }
                Some(value) => {
                    Some(if value.consttype == pg_sys::TEXTOID { Falls::OnTheQuarter } else { Falls::Anywhere })
                }
            };
        let arguments = pointers::<Node>(arguments).iter().enumerate().map(of_argument);
        arguments.into_iter().try_fold(Falls::OnTheQuarter, |most, falls| Some(most.max(falls?)))
    }
}

/// The buckets that pass a comparison of the bucket itself with moments.
fn compared_plainly(comparison: &Comparison, grid: Grid) -> Times {
    let passing = comparison.values.iter().flat_map(|value| {
        let (moment, next) = (value.value() as i64, (value.value() as i64).saturating_add(1));
        [ALL_TIME.start..moment, moment..next, next..ALL_TIME.end].into_iter().zip(comparison.passes)
    });
    grid.starting_in(&passing.filter(|&(_, passes)| passes).map(|(side, _)| side).collect())
}

/// As `bounds`, for a comparison of something that keeps the order of the buckets.
unsafe fn compared(comparison: &Comparison, grid: Grid) -> Option<(Times, bool)> {
    let Comparison { subject, ref values, passes, operator, .. } = *comparison;
    // SAFETY: the subject is an expression of the bucket.
    let (falls, formula) = unsafe { (falls(subject)?, Formula::new(subject)) };
    let mut order = comparison.order_from(operator.oprleft);
    let mut passing = |value: Datum, passes| {
        grid.where_ordered(falls, |bucket| order(formula.at(bucket).expect("these give no NULL"), value), passes)
    };
    if values.len() <= MAX_LISTED || falls == Falls::Never && passes == [false, true, false] {
        let found: Vec<_> = values.iter().map(|&value| passing(value, passes)).collect();
        return Some((found.iter().collect(), true));
    }
    let mut order = comparison.order_from(operator.oprright);
    let (least, most) =
        (*values.iter().min_by(|a, b| order(**a, **b))?, *values.iter().max_by(|a, b| order(**a, **b))?);
    Some(match passes {
        [false, true, false] => (&passing(least, [false, true, true]) & &passing(most, [true, true, false]), false),
        _ => (&passing(least, passes) | &passing(most, passes), true),
    })
}

/// Times that hold every bucket that passes a condition, and whether they hold no other.
unsafe fn bounds(condition: *mut Node, bucket: i16, grid: Grid) -> (Times, bool) {
    // SAFETY: each node is read as its tag says.
    unsafe {
        let logic = downcast::<pg_sys::BoolExpr>(condition, NodeTag::T_BoolExpr);
        if let Some(logic) = logic.filter(|logic| logic.boolop != BoolExprType::NOT_EXPR) {
            let parts: Vec<_> = pointers::<Node>(logic.args).iter().map(|&part| bounds(part, bucket, grid)).collect();
            let times = parts.iter().map(|(times, _)| times);
            let is_and = logic.boolop == BoolExprType::AND_EXPR;
            let times = if is_and { times.fold(Times::all(), |all, one| &all & one) } else { times.collect() };
            return (times, parts.iter().all(|&(_, is_exact)| is_exact));
        } else if let Some(constant) = downcast::<pg_sys::Const>(condition, NodeTag::T_Const) {
            let passes = !constant.constisnull && constant.constvalue.value() != 0;
            return (if passes { Times::all() } else { Times::default() }, true);
        }
        let whole = Comparison::of(condition);
        let is_whole = whole.is_some();
        let found = whole.or_else(|| Comparison::of_first_columns(condition)).and_then(|comparison| {
            let is_plain =
                (*comparison.subject).type_ == NodeTag::T_Var && comparison.value_type == pg_sys::TIMESTAMPTZOID;
            match columns_in(comparison.subject) == [bucket] {
                true if is_plain => Some((compared_plainly(&comparison, grid), true)),
                true => tried(|| compared(&comparison, grid)).flatten(),
                false => None,
            }
        });
        found.map_or((Times::all(), false), |(times, is_exact)| (times, is_exact && is_whole))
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
