//! Narrowing a read by a join. The node is given the other side as a child, and runs it first to learn its keys. So it
//! reads the rollup once, where a nested loop would work out the pending buckets anew for each row.

use super::comparison::order_of;
use super::inputs::is_fixed;
use super::planner::{COST_OF_A_READ, PATH_METHODS};
use crate::pg::error::guard;
use crate::pg::expression::columns_in;
use crate::pg::list::{downcast, list_of, pointers};
use crate::pg::memory::Context;
use pgrx::pg_sys::JoinType::{self, *};
use pgrx::pg_sys::{self, CustomPath, JoinPathExtraData, List, Node, NodeTag, PlannerInfo, RTEKind, RelOptInfo};
use std::ptr::null_mut;
use std::sync::OnceLock;

/// With more keys than this, narrowing is given up.
pub const MAX_KEYS: usize = 20_000;

static EARLIER_HOOK: OnceLock<pg_sys::set_join_pathlist_hook_type> = OnceLock::new();

pub fn install() {
    // SAFETY: a backend has one thread.
    unsafe {
        EARLIER_HOOK.get_or_init(|| pg_sys::set_join_pathlist_hook);
        pg_sys::set_join_pathlist_hook = Some(on_join);
    }
}

unsafe extern "C-unwind" fn on_join(
    root: *mut PlannerInfo,
    join: *mut RelOptInfo,
    outer: *mut RelOptInfo,
    inner: *mut RelOptInfo,
    kind: JoinType::Type,
    extra: *mut JoinPathExtraData,
) {
    // SAFETY: the planner passes live structures.
    unsafe {
        if let Some(Some(earlier)) = EARLIER_HOOK.get() {
            earlier(root, join, outer, inner, kind, extra);
        }
        // On these sides, a row with no partner makes no difference to the result.
        let sides = [
            (inner, outer, matches!(kind, JOIN_INNER | JOIN_LEFT | JOIN_SEMI | JOIN_ANTI | JOIN_UNIQUE_OUTER)),
            (outer, inner, matches!(kind, JOIN_INNER | JOIN_RIGHT | JOIN_SEMI | JOIN_UNIQUE_INNER)),
        ];
        for (ours, other, _) in
            sides.into_iter().filter(|&(ours, _, may_narrow)| may_narrow && plain_scan(&*ours).is_some())
        {
            guard(|| {
                let narrowed = narrowed(
                    root,
                    &*ours,
                    other,
                    (*extra).restrictlist,
                    matches!(kind, JOIN_LEFT | JOIN_RIGHT | JOIN_ANTI),
                )?;
                let (outer, inner) = if ours == inner { (outer, narrowed) } else { (narrowed, inner) };
                pg_sys::add_paths_to_joinrel(root, join, outer, inner, kind, (*extra).sjinfo, (*extra).restrictlist);
                Some(())
            });
        }
    }
}

/// The RollupScan that is the way to read a relation, unless it has a child or depends on other relations.
unsafe fn plain_scan(rel: &RelOptInfo) -> Option<&CustomPath> {
    // SAFETY: a relation that is being joined has a cheapest path.
    let path = unsafe { downcast::<CustomPath>(rel.cheapest_total_path.cast(), NodeTag::T_CustomPath) }?;
    (path.methods == &raw const PATH_METHODS && path.custom_paths.is_null() && path.path.param_info.is_null())
        .then_some(path)
}

/// Whether a second plan for a relation gives the same rows as the first.
unsafe fn can_run_twice(root: &PlannerInfo, rel: &RelOptInfo) -> bool {
    // SAFETY: the planner's structures are live, and each member of a relation has an entry.
    unsafe {
        let members = (1..root.simple_rel_array_size).filter(|&member| pg_sys::bms_is_member(member, rel.relids));
        members.map(|member| &**root.simple_rte_array.add(member as usize)).all(|entry| match entry.rtekind {
            RTEKind::RTE_RELATION => {
                entry.tablesample.is_null() && entry.relkind as u8 != pg_sys::RELKIND_FOREIGN_TABLE
            }
            RTEKind::RTE_CTE => !entry.self_reference,
            kind => {
                [RTEKind::RTE_VALUES, RTEKind::RTE_FUNCTION, RTEKind::RTE_JOIN, RTEKind::RTE_RESULT].contains(&kind)
            }
        }) && !pg_sys::contain_volatile_functions(root.parse.cast())
            && !pg_sys::contain_subplans((*root.parse).jointree.cast())
    }
}

/// A condition `ours = theirs` as `ours = ANY (NULL)`, for the keys to be put in, and the expression that gives those.
/// The bucket may be compared in any way.
unsafe fn key_of(
    condition: &pg_sys::RestrictInfo,
    ours: &RelOptInfo,
    other: &RelOptInfo,
) -> Option<(*mut Node, *mut Node)> {
    // SAFETY: each node is read as its tag says.
    unsafe {
        let test = downcast::<pg_sys::OpExpr>(condition.clause.cast(), NodeTag::T_OpExpr)?;
        let &[left, right] = pointers::<Node>(test.args) else { return None };
        let fits = |one, another| pg_sys::bms_equal(one, ours.relids) && pg_sys::bms_is_subset(another, other.relids);
        let (opno, own, key) = match (condition.left_relids, condition.right_relids) {
            _ if !condition.can_join => return None,
            (first, second) if fits(first, second) => (test.opno, left, right),
            (first, second) if fits(second, first) => (pg_sys::get_commutator(test.opno), right, left),
            _ => return None,
        };
        let list = pg_sys::get_array_type(pg_sys::exprType(key));
        let parts = pg_sys::pull_var_clause(own, pg_sys::PVC_INCLUDE_PLACEHOLDERS as i32);
        let is_plain = pointers::<Node>(parts).iter().all(|&part| (*part).type_ == NodeTag::T_Var);
        let is_by_order = || columns_in(own) == [1] && pg_sys::get_op_opfamily_strategy(opno, order_of(own)) != 0;
        let is_of_use = is_plain && is_fixed(own) && (!condition.mergeopfamilies.is_null() || is_by_order());
        (is_of_use && opno != pg_sys::Oid::INVALID && list != pg_sys::Oid::INVALID).then(|| {
            let args = list_of([own, pg_sys::makeNullConst(list, -1, pg_sys::exprCollation(key)).cast()]);
            let (xpr, inputcollid) = (pg_sys::Expr { type_: NodeTag::T_ScalarArrayOpExpr }, test.inputcollid);
            let any = pg_sys::ScalarArrayOpExpr {
                xpr,
                opno,
                useOr: true,
                inputcollid,
                args,
                location: -1,
                ..Default::default()
            };
            (Context::current().keep(any).cast(), key)
        })
    }
}

/// A copy of `ours` that is read by the keys of `other`.
unsafe fn narrowed(
    root: *mut PlannerInfo,
    ours: &RelOptInfo,
    other: *mut RelOptInfo,
    conditions: *mut List,
    is_outer_join: bool,
) -> Option<*mut RelOptInfo> {
    // SAFETY: the planner's structures are live.
    unsafe {
        let (scan, child) = (plain_scan(ours)?, (*other).cheapest_total_path);
        let conditions = pointers::<pg_sys::RestrictInfo>(conditions).iter().map(|&condition| &*condition);
        // What an outer join tests on its results does not choose the partners.
        let chosen = conditions.filter(|condition| !(is_outer_join && condition.is_pushed_down));
        let (tests, keys): (Vec<_>, Vec<_>) = chosen.filter_map(|condition| key_of(condition, ours, &*other)).unzip();
        let share = (*other).rows / MAX_KEYS as f64;
        if keys.is_empty() || share > 1.0 || !(*child).param_info.is_null() || !can_run_twice(&*root, &*other) {
            return None;
        }
        let target = pg_sys::create_empty_pathtarget();
        (*target).exprs = list_of(keys);
        let child = pg_sys::create_projection_path(root, other, child, pg_sys::set_pathtarget_cost_width(root, target));
        let mut path = CustomPath { custom_paths: list_of([child]), ..*scan };
        path.custom_private = list_of([pointers::<List>(scan.custom_private)[0], list_of(tests)]);
        path.path.startup_cost += (*child).path.total_cost;
        path.path.total_cost = path.path.startup_cost + (scan.path.total_cost - COST_OF_A_READ / 2.0) * (0.1 + share);
        let path = Context::current().keep(path).cast::<pg_sys::Path>();
        let copy = Context::current().keep(RelOptInfo {
            pathlist: list_of([path]),
            cheapest_unique_path: null_mut(),
            ..*ours
        });
        (*path).parent = copy;
        pg_sys::set_cheapest(copy);
        Some(copy)
    }
}
