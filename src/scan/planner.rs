//! Offers the planner an aggregate over SketchScans wherever its own best way to the rows is to read them all.

use super::executor::{NAME, create};
use super::job::Job;
use crate::pg::error::guard;
use crate::pg::list::{downcast, list_of, pointers};
use crate::pg::memory::{Context, hash_memory_limit};
use crate::pg::relation::Relation;
use pgrx::pg_guard;
use pgrx::pg_sys::{self, AggSplit, AggStrategy, List, Node, NodeTag, Path, PathTarget, PlannerInfo, RelOptInfo};
use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::OnceLock;

/// Handing on a group costs as much as adding several rows to it.
const FEWEST_ROWS_A_GROUP: f64 = 8.0;
const BYTES_A_GROUP: f64 = 1024.0;

static EARLIER_HOOK: OnceLock<pg_sys::create_upper_paths_hook_type> = OnceLock::new();
static mut PATH_METHODS: pg_sys::CustomPathMethods = pg_sys::CustomPathMethods {
    CustomName: NAME.as_ptr(),
    PlanCustomPath: Some(plan),
    ReparameterizeCustomPathByChild: None,
};
static mut PLAN_METHODS: pg_sys::CustomScanMethods =
    pg_sys::CustomScanMethods { CustomName: NAME.as_ptr(), CreateCustomScanState: Some(create) };

pub fn install() {
    // SAFETY: a backend has one thread, and the methods are static.
    unsafe {
        EARLIER_HOOK.get_or_init(|| pg_sys::create_upper_paths_hook);
        pg_sys::create_upper_paths_hook = Some(on_upper_paths);
        pg_sys::RegisterCustomScanMethods(&raw const PLAN_METHODS);
    }
}

/// The earlier hook runs outside the guard, so that its errors pass as they are.
unsafe extern "C-unwind" fn on_upper_paths(
    root: *mut PlannerInfo,
    stage: pg_sys::UpperRelationKind::Type,
    input: *mut RelOptInfo,
    output: *mut RelOptInfo,
    extra: *mut c_void,
) {
    // SAFETY: the planner passes live structures, and at this stage `extra` is a GroupPathExtraData.
    unsafe {
        if let Some(Some(earlier)) = EARLIER_HOOK.get() {
            earlier(root, stage, input, output, extra);
        }
        if stage == pg_sys::UpperRelationKind::UPPERREL_GROUP_AGG && !extra.is_null() {
            guard(|| {
                Aggregation::read(root, input, output, &*extra.cast()).inspect(|aggregation| aggregation.offer_paths());
            });
        }
    }
}

/// An aggregate over one table. The methods take the planner's own paths for that table.
struct Aggregation {
    root: *mut PlannerInfo,
    input: *mut RelOptInfo,
    output: *mut RelOptInfo,
    having: *mut Node,
    /// The columns that it groups by, then its aggregates, marked as partial.
    partial: *mut PathTarget,
    groups: f64,
}

impl Aggregation {
    unsafe fn read(
        root: *mut PlannerInfo,
        input: *mut RelOptInfo,
        output: *mut RelOptInfo,
        extra: &pg_sys::GroupPathExtraData,
    ) -> Option<Self> {
        // SAFETY: the planner's structures are live, and each node is read as its tag says.
        unsafe {
            let query = &*(*root).parse;
            let can_split = extra.flags as u32 & pg_sys::GROUPING_CAN_PARTIAL_AGG != 0;
            let is_one_table = (*input).reloptkind == pg_sys::RelOptKind::RELOPT_BASEREL;
            if !(super::IS_ENABLED.get() && query.hasAggs && can_split && is_one_table)
                || (*root).qual_security_level > 0
            {
                return None;
            }

            let partial = pg_sys::create_empty_pathtarget();
            for &clause in pointers::<pg_sys::SortGroupClause>(query.groupClause) {
                let key = pg_sys::get_sortgroupclause_expr(clause, (*root).processed_tlist);
                if (*clause).eqop
                    != (*pg_sys::lookup_type_cache(pg_sys::exprType(key), pg_sys::TYPECACHE_EQ_OPR as i32)).eq_opr
                {
                    return None;
                }
                pg_sys::add_column_to_pathtarget(partial, key.cast(), (*clause).tleSortGroupRef);
            }
            let keys = pg_sys::list_copy((*partial).exprs);
            let groups = pg_sys::estimate_num_groups(root, keys, (*input).rows, null_mut(), null_mut());

            let wanted = list_of([(*(*output).reltarget).exprs.cast(), extra.havingQual]);
            let flags =
                pg_sys::PVC_INCLUDE_AGGREGATES | pg_sys::PVC_RECURSE_WINDOWFUNCS | pg_sys::PVC_INCLUDE_PLACEHOLDERS;
            for &part in pointers::<Node>(pg_sys::pull_var_clause(wanted.cast(), flags as i32)) {
                if let Some(aggregate) = downcast::<pg_sys::Aggref>(part, NodeTag::T_Aggref) {
                    let aggregate = Context::current().keep(*aggregate);
                    pg_sys::mark_partial_aggref(aggregate, AggSplit::AGGSPLIT_INITIAL_SERIAL);
                    pg_sys::add_new_column_to_pathtarget(partial, aggregate.cast());
                } else if !pg_sys::list_member(keys, part.cast()) {
                    return None;
                }
            }
            pg_sys::set_pathtarget_cost_width(root, partial);
            let fits = groups * BYTES_A_GROUP <= hash_memory_limit() as f64;
            fits.then_some(Self { root, input, output, having: extra.havingQual, partial, groups })
        }
    }

    unsafe fn offer_paths(&self) {
        // SAFETY: the planner's structures are live, and each list of paths is in order of cost.
        unsafe {
            let is_serial = |&&path: &&*mut Path| {
                !matches!((*unprojected(path)).type_, NodeTag::T_GatherPath | NodeTag::T_GatherMergePath)
            };
            if let Some(scans) =
                pointers((*self.input).pathlist).iter().find(is_serial).and_then(|&path| self.scans_for(path))
            {
                self.finish(scans);
            }
            let shared =
                pointers::<Path>((*self.input).partial_pathlist).first().filter(|_| (*self.output).consider_parallel);
            if let Some(scans) = shared.and_then(|&path| self.scans_for(path)) {
                let mut rows = (*scans).rows * f64::from((*scans).parallel_workers);
                self.finish(
                    pg_sys::create_gather_path(self.root, self.input, scans, self.partial, null_mut(), &mut rows)
                        .cast(),
                );
            }
        }
    }

    unsafe fn finish(&self, partial_states: *mut Path) {
        // SAFETY: the planner's structures are live, and the path gives `self.partial`.
        unsafe {
            let clauses = (*(*self.root).parse).groupClause;
            let is_grouped = !clauses.is_null();
            if is_grouped && (*self.input).rows < FEWEST_ROWS_A_GROUP * (*partial_states).rows {
                return;
            }
            let strategy = if is_grouped { AggStrategy::AGG_HASHED } else { AggStrategy::AGG_PLAIN };
            let (split, target) = (AggSplit::AGGSPLIT_FINAL_DESERIAL, (*self.output).reltarget);
            let Self { root, output, having, groups, .. } = *self;
            let costs = pg_sys::AggClauseCosts { transitionSpace: BYTES_A_GROUP as usize, ..Default::default() };
            let path = pg_sys::create_agg_path(
                root,
                output,
                partial_states,
                target,
                strategy,
                split,
                clauses,
                having.cast(),
                &costs,
                groups,
            );
            pg_sys::add_path(output, path.cast());
        }
    }

    /// A copy of `path` with a SketchScan for each sequential scan, if it has no other kind.
    unsafe fn scans_for(&self, path: *mut Path) -> Option<*mut Path> {
        // SAFETY: the planner's structures are live, and each node is read as its tag says.
        unsafe {
            let path = unprojected(path);
            if !(*path).param_info.is_null() {
                return None;
            }
            let pathtarget = pg_sys::copy_pathtarget(self.partial);
            (*pathtarget).exprs = self.in_terms_of(&*(*path).parent, (*pathtarget).exprs);
            let mut copy = Path { pathtarget, pathkeys: null_mut(), ..*path };

            if let Some(append) = downcast::<pg_sys::AppendPath>(path.cast(), NodeTag::T_AppendPath) {
                let before = pointers::<Path>(append.subpaths);
                let after = before.iter().map(|&child| self.scans_for(child)).collect::<Option<Vec<_>>>()?;
                let cost = |paths: &[*mut Path]| paths.iter().map(|&path| (*path).total_cost).sum::<f64>();
                copy.total_cost *= cost(&after) / cost(before).max(f64::MIN_POSITIVE);
                copy.rows = after.iter().map(|&child| (*child).rows).sum();
                let append = pg_sys::AppendPath { path: copy, subpaths: list_of(after), ..*append };
                return (!before.is_empty()).then(|| Context::current().keep(append).cast());
            }

            let table = &*(*path).parent;
            if (*path).pathtype != NodeTag::T_SeqScan || !self.is_open_heap(table) {
                return None;
            }
            let clauses = pg_sys::extract_actual_clauses(table.baserestrictinfo, false);
            Job::read(pg_sys::make_tlist_from_pathtarget(pathtarget), clauses)?;
            // It saves about half of what the planner charges for each row read, and always enough to break a tie.
            let rows_read = table.tuples * (copy.rows / table.rows).min(1.0);
            copy.total_cost -=
                (rows_read * pg_sys::cpu_tuple_cost / 2.0).clamp(copy.total_cost / 20.0, copy.total_cost / 2.0);
            (copy.type_, copy.pathtype) = (NodeTag::T_CustomPath, NodeTag::T_CustomScan);
            (copy.startup_cost, copy.rows) = (copy.total_cost, copy.rows.min(self.groups));
            let scan = pg_sys::CustomPath { path: copy, methods: &raw const PATH_METHODS, ..Default::default() };
            Some(Context::current().keep(scan).cast())
        }
    }

    /// Expressions over the whole table, rewritten for one of its descendants.
    unsafe fn in_terms_of(&self, table: &RelOptInfo, expressions: *mut List) -> *mut List {
        // SAFETY: every descendant has a link to its parent, up to the whole table.
        unsafe {
            if table.relid == (*self.input).relid {
                return expressions;
            }
            let link = (*self.root).append_rel_array.add(table.relid as usize);
            let parent = *(*self.root).simple_rel_array.add((**link).parent_relid as usize);
            pg_sys::adjust_appendrel_attrs(self.root, self.in_terms_of(&*parent, expressions).cast(), 1, link).cast()
        }
    }

    /// Whether it is stored by the heap access method, and has no row-level security.
    unsafe fn is_open_heap(&self, table: &RelOptInfo) -> bool {
        // SAFETY: a sequential scan is of a table that the planner has locked.
        unsafe {
            let entry = &**(*self.root).simple_rte_array.add(table.relid as usize);
            entry.securityQuals.is_null() && Relation::locked(entry.relid).is_heap()
        }
    }
}

unsafe fn unprojected(path: *mut Path) -> *mut Path {
    // SAFETY: the caller passes a path.
    unsafe {
        downcast::<pg_sys::ProjectionPath>(path.cast(), NodeTag::T_ProjectionPath)
            .map_or(path, |it| unprojected(it.subpath))
    }
}

#[pg_guard]
unsafe extern "C-unwind" fn plan(
    _root: *mut PlannerInfo,
    table: *mut RelOptInfo,
    path: *mut pg_sys::CustomPath,
    targets: *mut List,
    clauses: *mut List,
    _children: *mut List,
) -> *mut pg_sys::Plan {
    let mut scan = pg_sys::CustomScan { methods: &raw const PLAN_METHODS, ..Default::default() };
    scan.scan.plan.type_ = NodeTag::T_CustomScan;
    scan.scan.plan.targetlist = targets;
    // SAFETY: the planner passes the path that `scans_for` made, with its table's clauses.
    unsafe {
        scan.scan.scanrelid = (*table).relid;
        // The conditions stay in the plan's own list, where EXPLAIN shows them, so their columns must be listed too.
        scan.scan.plan.qual = pg_sys::extract_actual_clauses(clauses, false);
        let outputs = pg_sys::make_tlist_from_pathtarget((*path).path.pathtarget);
        let given = pointers::<Node>(outputs).len();
        scan.custom_scan_tlist =
            pg_sys::add_to_flat_tlist(outputs, pg_sys::pull_var_clause(scan.scan.plan.qual.cast(), 0));
        for &unused in &pointers::<pg_sys::TargetEntry>(scan.custom_scan_tlist)[given..] {
            (*unused).resjunk = true;
        }
    }
    Context::current().keep(scan).cast()
}
