//! Puts a RollupScan in the place of each call that names a rollup.

use super::executor::{NAME, create};
use super::{aggregates, joins};
use crate::pg::error::guard;
use crate::pg::expression::columns_in;
use crate::pg::list::{downcast, integers, list_of, list_of_integers, pointers};
use crate::pg::memory::Context;
use crate::pg::names::{cached, string};
use pgrx::pg_guard;
use pgrx::pg_sys::{self, CustomPath, List, Node, NodeTag, Oid, PlannerInfo, RangeTblEntry, RelOptInfo};
use sketch_core::plan::{BY_TENANT, BY_TIME, Order};
use std::ptr::null_mut;
use std::sync::OnceLock;

/// Plans do not depend on what a rollup holds, which they would give away, and which a kept plan would outlive.
const FEWEST_ROWS: f64 = 200.0;
pub const COST_OF_A_READ: f64 = 5000.0;
const COST_OF_A_ROW: f64 = 0.1;

static EARLIER_PATHS: OnceLock<pg_sys::set_rel_pathlist_hook_type> = OnceLock::new();
static EARLIER_INFO: OnceLock<pg_sys::get_relation_info_hook_type> = OnceLock::new();
pub static mut PATH_METHODS: pg_sys::CustomPathMethods = pg_sys::CustomPathMethods {
    CustomName: NAME.as_ptr(),
    PlanCustomPath: Some(plan),
    ReparameterizeCustomPathByChild: None,
};
static mut PLAN_METHODS: pg_sys::CustomScanMethods =
    pg_sys::CustomScanMethods { CustomName: NAME.as_ptr(), CreateCustomScanState: Some(create) };

/// What the planner knows of how the query uses the rows.
#[derive(Clone)]
pub struct Use {
    pub is_of_level: bool,
    pub order: Order,
    /// After about how many rows the query may stop, if it may.
    pub stops_after: Option<i32>,
    pub needs_one_row: bool,
    /// If the query only merges rows, each column that it gives to a built-in aggregate, and which that is.
    pub merges: Option<Vec<[i32; 2]>>,
}

impl Use {
    fn to_list(&self) -> *mut List {
        let flags = [self.is_of_level, self.needs_one_row, self.merges.is_some()].map(i32::from);
        list_of_integers(
            flags
                .into_iter()
                .chain([self.stops_after.unwrap_or(0), self.order as i32])
                .chain(self.merges.iter().flatten().flatten().copied()),
        )
    }

    /// # Safety
    /// `to_list` made the list.
    pub unsafe fn from_list(list: *mut List) -> Self {
        // SAFETY: by this function's contract.
        let list = unsafe { integers(list) };
        Self {
            is_of_level: list[0] != 0,
            needs_one_row: list[1] != 0,
            merges: (list[2] != 0).then(|| list[5..].as_chunks().0.to_vec()),
            stops_after: Some(list[3]).filter(|&rows| rows > 0),
            order: [Order::Any, Order::Oldest, Order::Newest][list[4] as usize],
        }
    }
}

pub fn install() {
    // SAFETY: a backend has one thread, and the methods are static.
    unsafe {
        EARLIER_PATHS.get_or_init(|| pg_sys::set_rel_pathlist_hook);
        EARLIER_INFO.get_or_init(|| pg_sys::get_relation_info_hook);
        pg_sys::set_rel_pathlist_hook = Some(on_relation);
        pg_sys::get_relation_info_hook = Some(on_table);
        pg_sys::RegisterCustomScanMethods(&raw const PLAN_METHODS);
    }
    joins::install();
}

/// Earlier hooks run outside the guard, so that their errors pass as they are.
unsafe extern "C-unwind" fn on_relation(
    root: *mut PlannerInfo,
    rel: *mut RelOptInfo,
    index: u32,
    entry: *mut RangeTblEntry,
) {
    // SAFETY: the planner passes live structures.
    unsafe {
        if let Some(Some(earlier)) = EARLIER_PATHS.get() {
            earlier(root, rel, index, entry);
        }
        if (*entry).rtekind == pg_sys::RTEKind::RTE_FUNCTION {
            guard(|| {
                Front::of(&*entry).filter(|_| !pg_sys::is_dummy_rel(rel)).map(|front| front.offer_path(root, rel))
            });
        }
    }
}

/// The plans of our own queries are kept while tables grow, and the statistics of dimensions are hidden. So an alias
/// says which index serves, and its table is made to look too large for anything else.
unsafe extern "C-unwind" fn on_table(root: *mut PlannerInfo, table: Oid, has_children: bool, rel: *mut RelOptInfo) {
    // SAFETY: the planner passes live structures.
    unsafe {
        if let Some(Some(earlier)) = EARLIER_INFO.get() {
            earlier(root, table, has_children, rel);
        }
        let rel = &mut *rel;
        let Some(alias) = (**(*root).simple_rte_array.add(rel.relid as usize)).alias.as_ref() else { return };
        let alias = std::ffi::CStr::from_ptr(alias.aliasname).to_bytes();
        let is_by_tenant = alias == BY_TENANT.as_bytes();
        if is_by_tenant || alias == BY_TIME.as_bytes() {
            let indexes = pointers::<pg_sys::IndexOptInfo>(rel.indexlist).iter().copied();
            let indexes = indexes.filter(|&index| !is_by_tenant || !(*index).indpred.is_null());
            rel.indexlist = guard(|| list_of(indexes.inspect(|&index| (*index).amhasgetbitmap = false)));
            (rel.tuples, rel.rel_parallel_workers) = (1e6, 0);
            rel.pages = if is_by_tenant { 1 << 30 } else { 20_000 };
        }
    }
}

/// A call of `level_rows` or `range_rows`, with the list of its columns.
pub struct Front<'a> {
    call: &'a pg_sys::FuncExpr,
    columns: &'a pg_sys::RangeTblFunction,
    is_of_level: bool,
}

impl<'a> Front<'a> {
    unsafe fn of(entry: &'a RangeTblEntry) -> Option<Self> {
        // SAFETY: the entry is a function's, and each node is read as its tag says.
        unsafe {
            let &[columns] = pointers::<pg_sys::RangeTblFunction>(entry.functions) else { return None };
            let columns = Some(&*columns).filter(|columns| !columns.funccolnames.is_null() && !entry.funcordinality)?;
            let call = downcast::<pg_sys::FuncExpr>(columns.funcexpr, NodeTag::T_FuncExpr)?;
            let function = cached::<pg_sys::FormData_pg_proc>(call.funcid)?;
            let name = Some(&function.proname).filter(|_| function.prosupport != Oid::INVALID)?;
            let is_of_level = match (
                string(pg_sys::get_namespace_name(function.pronamespace)).as_str(),
                string(name.data.as_ptr()).as_str(),
            ) {
                ("sketch_internal", "level_rows") => true,
                ("sketch_store", "range_rows") => false,
                _ => return None,
            };
            Some(Self { call, columns, is_of_level })
        }
    }

    /// Whether a column, counted from 1, is neither a time nor a dimension.
    pub fn is_measure(&self, column: i16) -> bool {
        // SAFETY: the names are a list of strings.
        unsafe {
            let names = pointers::<pg_sys::String>(self.columns.funccolnames);
            names.get((column as usize).wrapping_sub(1)).is_none_or(|&name| *(*name).sval as u8 == b'm')
        }
    }

    /// Column 0 is the whole row.
    unsafe fn variable(&self, rel: &RelOptInfo, column: i16) -> *mut pg_sys::Var {
        // SAFETY: the lists have an element for each column.
        unsafe {
            let Some(place) = (column as usize).checked_sub(1) else {
                return pg_sys::makeVar(rel.relid as i32, 0, pg_sys::RECORDOID, -1, Oid::INVALID, 0);
            };
            let of = |list| crate::pg::list::oids(list)[place];
            let (of_type, collation) = (of(self.columns.funccoltypes), of(self.columns.funccolcollations));
            pg_sys::makeVar(
                rel.relid as i32,
                column,
                of_type,
                integers(self.columns.funccoltypmods)[place],
                collation,
                0,
            )
        }
    }

    /// The order of the buckets that the query asks for first, with its path key.
    unsafe fn wanted_order(&self, root: &PlannerInfo, rel: &RelOptInfo) -> Option<(Order, *mut pg_sys::PathKey)> {
        // SAFETY: the planner's structures are live.
        unsafe {
            let &key = pointers::<pg_sys::PathKey>(root.query_pathkeys).first().filter(|_| self.is_of_level)?;
            let bucket = self.variable(rel, 1);
            let times = &*pg_sys::lookup_type_cache(
                pg_sys::TIMESTAMPTZOID,
                (pg_sys::TYPECACHE_LT_OPR | pg_sys::TYPECACHE_GT_OPR) as i32,
            );
            // No bucket is NULL, so the place of NULLs is of no account.
            [(Order::Oldest, times.lt_opr), (Order::Newest, times.gt_opr)].into_iter().find_map(|(order, operator)| {
                let root = std::ptr::from_ref(root).cast_mut();
                #[cfg(feature = "pg15")]
                let keys =
                    pg_sys::build_expression_pathkey(root, bucket.cast(), null_mut(), operator, rel.relids, false);
                #[cfg(not(feature = "pg15"))]
                let keys = pg_sys::build_expression_pathkey(root, bucket.cast(), operator, rel.relids, false);
                let (ours, wanted) = (&**pointers::<pg_sys::PathKey>(keys).first()?, &*key);
                #[cfg(not(feature = "pg18"))]
                let is_same_way = ours.pk_strategy == wanted.pk_strategy;
                #[cfg(feature = "pg18")]
                let is_same_way = ours.pk_cmptype == wanted.pk_cmptype;
                (is_same_way && (ours.pk_eclass, ours.pk_opfamily) == (wanted.pk_eclass, wanted.pk_opfamily))
                    .then_some((order, key))
            })
        }
    }

    unsafe fn offer_path(&self, root: *mut PlannerInfo, rel: *mut RelOptInfo) {
        // SAFETY: the planner's structures are live.
        unsafe {
            let (query, wanted) = (&*(*root).parse, (*root).tuple_fraction);
            let sorted = self.wanted_order(&*root, &*rel).filter(|_| wanted > 0.0);
            let needs_all = query.hasAggs || !query.groupClause.is_null() || !query.sortClause.is_null();
            let stops_after = (wanted > 0.0 && (sorted.is_some() || !needs_all)).then(|| wanted.ceil() as i32);
            let order = sorted.map_or(Order::Any, |(order, _)| order);
            let mut used =
                Use { is_of_level: self.is_of_level, order, stops_after, needs_one_row: false, merges: None };
            aggregates::examine(self, &*root, &*rel, &mut used);
            (*rel).rows = (*rel).rows.max(FEWEST_ROWS);
            let total_cost = COST_OF_A_READ + COST_OF_A_ROW * (*rel).rows;
            let path = pg_sys::Path {
                type_: NodeTag::T_CustomPath,
                pathtype: NodeTag::T_CustomScan,
                parent: rel,
                pathtarget: (*rel).reltarget,
                param_info: pg_sys::get_baserel_parampathinfo(root, rel, (*rel).lateral_relids),
                rows: (*rel).rows,
                startup_cost: if self.is_of_level { 1.0 } else { COST_OF_A_READ },
                total_cost,
                pathkeys: list_of(sorted.map(|(_, key)| key)),
                ..Default::default()
            };
            let (flags, methods) = (pg_sys::CUSTOMPATH_SUPPORT_PROJECTION, &raw const PATH_METHODS);
            let custom_private = list_of([used.to_list(), null_mut()]);
            let path =
                Context::current().keep(CustomPath { path, flags, custom_private, methods, ..Default::default() });
            ((*rel).pathlist, (*rel).partial_pathlist) = (list_of([path]), null_mut());
        }
    }
}

/// The plan's expressions are the arguments of the call, and then what the keys from its child are compared with.
#[pg_guard]
unsafe extern "C-unwind" fn plan(
    root: *mut PlannerInfo,
    rel: *mut RelOptInfo,
    path: *mut CustomPath,
    targets: *mut List,
    clauses: *mut List,
    children: *mut List,
) -> *mut pg_sys::Plan {
    let mut scan =
        pg_sys::CustomScan { methods: &raw const PLAN_METHODS, custom_plans: children, ..Default::default() };
    (scan.scan.plan.type_, scan.scan.plan.targetlist) = (NodeTag::T_CustomScan, targets);
    // SAFETY: the planner passes a path that `offer_path` made, or a copy of one.
    unsafe {
        let front = Front::of(&**(*root).simple_rte_array.add((*rel).relid as usize)).expect("it had a path");
        let private = pointers::<List>((*path).custom_private);
        scan.scan.plan.qual = pg_sys::extract_actual_clauses(clauses, false);
        (scan.flags, scan.custom_private) = ((*path).flags, private[0]);
        scan.custom_exprs = list_of([front.call.args, private[1]]);

        let mut used = null_mut();
        for list in [(*(*rel).reltarget).exprs, scan.scan.plan.qual] {
            pg_sys::pull_varattnos(list.cast(), (*rel).relid, &mut used);
        }
        let is_used =
            |column: i16| pg_sys::bms_is_member(i32::from(column) - pg_sys::FirstLowInvalidHeapAttributeNumber, used);
        let columns =
            (1..=front.columns.funccolcount as i16).chain([0]).filter(|&column| is_used(column) || is_used(0));
        // With no list at all, the executor would look for a table.
        let columns: Vec<_> = columns.collect();
        let columns = if columns.is_empty() { vec![1] } else { columns };
        let variables = list_of(columns.into_iter().map(|column| front.variable(&*rel, column)));
        scan.custom_scan_tlist = pg_sys::add_to_flat_tlist(null_mut(), variables);
    }
    Context::current().keep(scan).cast()
}

/// Whether an expression uses no measure.
///
/// # Safety
/// `tree` is as for `columns_in`, and its variables are the front's.
pub unsafe fn is_over_keys(front: &Front, tree: *mut Node) -> bool {
    // SAFETY: by this function's contract.
    unsafe { columns_in(tree) }.into_iter().all(|column| !front.is_measure(column))
}
