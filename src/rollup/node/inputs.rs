//! What a RollupScan asks for at one run: its arguments, and its conditions with their parameters and keys put in.

use super::batches::{Call, Request};
use super::executor::{plan_of, values_of};
use super::joins::MAX_KEYS;
use super::planner::Use;
use super::times::tried;
use crate::pg::expression::{evaluate, is_shallow, rewrite};
use crate::pg::function::Value;
use crate::pg::list::{downcast, list_of, pointers};
use crate::pg::memory::Context;
use pgrx::pg_sys::ffi::pg_guard_ffi_boundary;
use pgrx::pg_sys::{self, CustomScanState, Datum, List, Node, NodeTag, PlanState};
use std::collections::BTreeMap;

/// A condition that is nested deeper narrows nothing.
const MAX_DEPTH: usize = 100;

pub struct Inputs {
    arguments: *mut List,
    /// The conditions that may narrow a read, and the compiled form of each parameter in them.
    conditions: Vec<*mut Node>,
    parameters: BTreeMap<(u32, i32), *mut pg_sys::ExprState>,
}

/// Whether an expression can be worked out apart from the scan, with the same result.
///
/// # Safety
/// `expression` is one.
pub unsafe fn is_fixed(expression: *mut Node) -> bool {
    // SAFETY: by this function's contract.
    unsafe {
        !pg_sys::contain_volatile_functions(expression)
            && !pg_sys::contain_subplans(expression)
            && is_shallow(expression, MAX_DEPTH)
    }
}

/// A copy of a value, in the current context.
unsafe fn constant(of_type: pg_sys::Oid, collation: pg_sys::Oid, value: Option<Datum>) -> *mut Node {
    // SAFETY: the value is of the type.
    unsafe {
        let constant = pg_sys::makeNullConst(of_type, -1, collation);
        ((*constant).constvalue, (*constant).constisnull) = (value.unwrap_or(Datum::null()), value.is_none());
        pg_sys::copyObjectImpl(constant.cast()).cast()
    }
}

/// The conditions of a join, with the keys that the child gives now. With too many, there are none.
unsafe fn join_conditions(node: *mut CustomScanState) -> Vec<*mut Node> {
    // SAFETY: the child has a column for each condition, which is `something = ANY (NULL)`.
    unsafe {
        let &[child] = pointers::<PlanState>((*node).custom_ps) else { return Vec::new() };
        let tests = pointers::<pg_sys::ScalarArrayOpExpr>(pointers(plan_of(node).custom_exprs)[1]);
        let list_in = |test: *mut pg_sys::ScalarArrayOpExpr| pointers::<pg_sys::Const>((*test).args)[1];
        let start = |&test| {
            pg_sys::initArrayResult(
                pg_sys::get_element_type((*list_in(test)).consttype),
                pg_sys::CurrentMemoryContext,
                false,
            )
        };
        let lists: Vec<_> = tests.iter().map(start).collect();
        for _ in 0..=MAX_KEYS {
            let row = Context::from_raw((*(*child).state).es_query_cxt).enter(|| {
                if !(*child).chgParam.is_null() {
                    pg_sys::ExecReScan(child);
                }
                let next = (*child).ExecProcNode.expect("the child is ready");
                pg_guard_ffi_boundary(|| next(child))
            });
            if row.is_null() || u32::from((*row).tts_flags) & pg_sys::TTS_FLAG_EMPTY != 0 {
                let filled = |(&test, &list): (&*mut pg_sys::ScalarArrayOpExpr, &*mut pg_sys::ArrayBuildState)| {
                    let keys = Some(pg_sys::makeArrayResult(list, pg_sys::CurrentMemoryContext));
                    let keys = constant((*list_in(test)).consttype, (*list_in(test)).constcollid, keys);
                    let args = list_of([pointers::<Node>((*test).args)[0], keys]);
                    Context::current().keep(pg_sys::ScalarArrayOpExpr { args, ..*test }).cast()
                };
                return tests.iter().zip(&lists).map(filled).collect();
            }
            for (&list, value) in lists.iter().zip(values_of(row)) {
                pg_sys::accumArrayResult(list, value.0, value.1, (*list).element_type, (*list).mcontext);
            }
        }
        Vec::new()
    }
}

impl Inputs {
    /// # Safety
    /// The node is a RollupScan's that is beginning.
    pub unsafe fn new(node: *mut CustomScanState) -> Self {
        // SAFETY: its plan is as `planner::plan` made it.
        unsafe {
            let (plan, parent) = (plan_of(node), node.cast::<PlanState>());
            let conditions: Vec<_> =
                pointers::<Node>(plan.scan.plan.qual).iter().copied().filter(|&it| is_fixed(it)).collect();
            let mut parameters = BTreeMap::new();
            rewrite(
                list_of([list_of(conditions.iter().copied()), pointers(plan.custom_exprs)[1]]).cast(),
                &mut |part| {
                    let parameter = downcast::<pg_sys::Param>(part, NodeTag::T_Param)?;
                    parameters
                        .insert((parameter.paramkind, parameter.paramid), pg_sys::ExecInitExpr(part.cast(), parent));
                    None
                },
            );
            Self { arguments: pg_sys::ExecInitExprList(pointers(plan.custom_exprs)[0], parent), conditions, parameters }
        }
    }

    /// A condition with all that is the same for every row worked out. A subquery runs only once those before it have
    /// left it in, since one may guard another.
    unsafe fn settled(&self, mut condition: *mut Node, context: *mut pg_sys::ExprContext) -> Option<*mut Node> {
        // SAFETY: each parameter was compiled for this node, and the planner's structures are only written to.
        unsafe {
            let mut is_settled = self.parameters.is_empty() && !pg_sys::contain_mutable_functions(condition);
            let mut is_first_round = true;
            while !is_settled {
                let mut has_run_one = is_first_round;
                is_first_round = false;
                is_settled = true;
                condition = rewrite(condition, &mut |part| {
                    let it = downcast::<pg_sys::Param>(part, NodeTag::T_Param)?;
                    let is_pending = it.paramkind == pg_sys::ParamKind::PARAM_EXEC
                        && !(*(*context).ecxt_param_exec_vals.add(it.paramid as usize)).execPlan.is_null();
                    let must_wait = is_pending && std::mem::replace(&mut has_run_one, true);
                    is_settled &= !must_wait;
                    let value = || evaluate(self.parameters[&(it.paramkind, it.paramid)], context);
                    (!must_wait).then(|| constant(it.paramtype, it.paramcollid, value()))
                });
                let glob = &mut pg_sys::PlannerGlobal { type_: NodeTag::T_PlannerGlobal, ..Default::default() };
                let root = &mut pg_sys::PlannerInfo { type_: NodeTag::T_PlannerInfo, glob, ..Default::default() };
                condition = tried(|| pg_sys::estimate_expression_value(root, condition))?;
            }
            Some(condition)
        }
    }

    /// Parameters and keys come from other nodes, which must not run in a subtransaction of ours.
    ///
    /// # Safety
    /// These are the inputs of `node`.
    pub unsafe fn request(
        &self,
        node: *mut CustomScanState,
        used: Use,
        places: Vec<usize>,
        types: Vec<pg_sys::Oid>,
    ) -> Request {
        // SAFETY: each expression is compiled for this node, and each argument is read as its function declares it.
        unsafe {
            let context = (*node).ss.ps.ps_ExprContext;
            let conditions = self.conditions.iter().copied().chain(join_conditions(node));
            let conditions = conditions.filter_map(|condition| self.settled(condition, context));
            let conditions =
                conditions.flat_map(|it| pointers::<Node>(pg_sys::make_ands_implicit(it.cast())).to_vec()).collect();
            let given: Vec<_> = pointers(self.arguments).iter().map(|&argument| evaluate(argument, context)).collect();
            let flag = |place: usize| given[place].is_some_and(|flag| bool::of(flag));
            let call = match used.is_of_level {
                true => {
                    Call::Level { level: given[1].map_or(0, |level| i32::of(level) as usize), wants_sketches: flag(2) }
                }
                false => Call::Between {
                    starts: given[1].map(|it| Value::of(it)),
                    ends: given[2].map(|it| Value::of(it)),
                    filter: given[3].map(|it| Value::of(it)),
                    snap: flag(4),
                    columns: given[5].map(|it| Value::of(it)),
                },
            };
            Request {
                rollup: given[0].map(|it| Value::of(it)).unwrap_or_default(),
                call,
                used,
                places,
                types,
                conditions,
            }
        }
    }
}
