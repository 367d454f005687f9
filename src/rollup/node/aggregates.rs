//! Recognises a query that only merges a rollup's rows. To it, stored totals are as good as the rows of each tenant.

use super::planner::{Front, Use, is_over_keys};
use crate::pg::list::{downcast, list_of, pointers};
use crate::pg::names::{cached, extension_and_name, string};
use pgrx::pg_sys::{self, Aggref, Node, NodeTag, Oid, PlannerInfo, RelOptInfo};
use sketch_core::plan::Order;

pub const BUILT_IN: [&str; 3] = ["sum", "min", "max"];

enum Kind {
    /// Of times and dimensions, and the same however often each comes.
    OfKeys(Option<Order>),
    Merge,
    /// A merge only if the kind of this column says so of the aggregate at this place in `BUILT_IN`.
    BuiltIn([i32; 2]),
}

unsafe fn kind_of(front: &Front, aggregate: &Aggref) -> Option<Kind> {
    // SAFETY: the aggregate is the planner's, and each node is read as its tag says.
    unsafe {
        let function = cached::<pg_sys::FormData_pg_proc>(aggregate.aggfnoid)?;
        let (name, is_built_in) =
            (string(function.proname.data.as_ptr()), crate::pg::names::is_built_in(aggregate.aggfnoid));
        let column = match *pointers::<pg_sys::TargetEntry>(aggregate.args) {
            [only] => downcast::<pg_sys::Var>((*only).expr.cast(), NodeTag::T_Var),
            _ => None,
        };
        if !is_over_keys(front, aggregate.aggfilter.cast()) || !aggregate.aggdirectargs.is_null() {
            return None;
        } else if is_over_keys(front, aggregate.args.cast()) {
            let end =
                [("min", Order::Oldest), ("max", Order::Newest)].into_iter().find(|it| is_built_in && it.0 == name);
            let is_of_bucket = column.is_some_and(|column| column.varattno == 1) && aggregate.aggfilter.is_null();
            let order = end.filter(|_| is_of_bucket).map(|(_, order)| order);
            return (end.is_some() || !aggregate.aggdistinct.is_null()).then_some(Kind::OfKeys(order));
        }
        let column = column.or_else(|| {
            // A varchar has no aggregates of its own, and sorts as text does.
            let only = pointers::<pg_sys::TargetEntry>(aggregate.args).first()?;
            let cast = downcast::<pg_sys::RelabelType>((**only).expr.cast(), NodeTag::T_RelabelType)?;
            downcast::<pg_sys::Var>(cast.arg.cast(), NodeTag::T_Var)
                .filter(|column| (column.vartype, cast.resulttype) == (pg_sys::VARCHAROID, pg_sys::TEXTOID))
        });
        let column = column.filter(|column| column.varcollid == aggregate.inputcollid);
        let column = column.filter(|_| aggregate.aggdistinct.is_null() && aggregate.aggorder.is_null())?;
        let is_ours = || {
            let extension = |class, object: Oid| pg_sys::getExtensionOfObject(class, object);
            let ours = extension(pg_sys::ProcedureRelationId, aggregate.aggfnoid);
            ours == extension(pg_sys::TypeRelationId, column.vartype)
                && extension_and_name(column.vartype).0 == "pg_sketch"
        };
        match name.as_str() {
            name if is_built_in => {
                Some(Kind::BuiltIn([column.varattno.into(), BUILT_IN.iter().position(|&it| it == name)? as i32]))
            }
            "hll_merge_agg" | "hll_union_agg" | "hll_estimate_agg" | "topk_merge_agg" if is_ours() => Some(Kind::Merge),
            _ => None,
        }
    }
}

/// # Safety
/// The planner's structures are live, and `rel` is the front's.
pub unsafe fn examine(front: &Front, root: &PlannerInfo, rel: &RelOptInfo, used: &mut Use) -> Option<()> {
    // SAFETY: by this function's contract, and each node is read as its tag says.
    unsafe {
        let query = &*root.parse;
        let is_grouped = query.hasAggs || !query.groupClause.is_null() || !query.groupingSets.is_null();
        let is_distinct = !query.distinctClause.is_null() && !query.hasDistinctOn && !query.hasWindowFuncs;
        let conditions = pg_sys::extract_actual_clauses(rel.baserestrictinfo, false);
        let outputs = list_of([root.processed_tlist.cast(), query.havingQual]).cast::<Node>();
        if !(is_grouped || is_distinct)
            || query.hasTargetSRFs
            || !pg_sys::bms_equal(rel.relids, root.all_baserels)
            || !is_over_keys(front, conditions.cast())
            || pg_sys::contain_volatile_functions(list_of([outputs, conditions.cast()]).cast())
        {
            return None;
        }
        let flags = pg_sys::PVC_INCLUDE_AGGREGATES | pg_sys::PVC_RECURSE_WINDOWFUNCS | pg_sys::PVC_RECURSE_PLACEHOLDERS;
        let kind = |&part: &*mut Node| match downcast::<Aggref>(part, NodeTag::T_Aggref) {
            Some(aggregate) => kind_of(front, aggregate),
            None => {
                let column = downcast::<pg_sys::Var>(part, NodeTag::T_Var);
                column.is_none_or(|column| !front.is_measure(column.varattno)).then_some(Kind::OfKeys(None))
            }
        };
        let kinds: Vec<_> =
            pointers(pg_sys::pull_var_clause(outputs, flags as i32)).iter().map(kind).collect::<Option<_>>()?;
        used.merges = Some(
            kinds.iter().filter_map(|kind| if let Kind::BuiltIn(merge) = *kind { Some(merge) } else { None }).collect(),
        );
        let wants_end = |order| {
            !kinds.is_empty() && kinds.iter().all(|kind| matches!(kind, Kind::OfKeys(it) if *it == Some(order)))
        };
        if query.groupClause.is_null() && used.is_of_level {
            used.order = [Order::Oldest, Order::Newest].into_iter().find(|&order| wants_end(order))?;
            (used.stops_after, used.needs_one_row) = (Some(1), true);
        }
        Some(())
    }
}
