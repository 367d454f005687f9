//! What a SketchScan must do, read from the expressions that it gives and the conditions that it tests.
//! The planner reads them to learn whether it can do the work, and the executor to do it.

use crate::pg::list::{downcast, pointers};
use pgrx::pg_sys::{self, List, Node, NodeTag, Oid};
use sketch_core::hll::{UNSET, check_precision};
use std::ops::RangeInclusive;

pub const MOST_KEYS: usize = 2;

/// A column's place in its table, from 0.
pub type Column = usize;

pub enum Output {
    /// The next of the columns that rows are grouped by.
    Key(Column),
    Count,
    Sketch(Input),
    /// A column that is listed only so that a condition can name it.
    Unused,
}

#[derive(Clone, Copy)]
pub struct Input {
    pub column: Column,
    pub type_oid: Oid,
    pub collation: Oid,
    pub precision: u8,
}

pub enum Condition {
    IsNull {
        column: Column,
        wanted: bool,
    },
    /// By a B-tree strategy, with an expression that is the same for every row.
    Compare {
        column: Column,
        strategy: u32,
        bound: *mut Node,
    },
}

/// The values that pass a comparison with `bound`, by a B-tree strategy.
pub fn passing(strategy: u32, bound: i64) -> Option<RangeInclusive<i64>> {
    Some(match strategy {
        pg_sys::BTLessStrategyNumber => i64::MIN..=bound.checked_sub(1)?,
        pg_sys::BTLessEqualStrategyNumber => i64::MIN..=bound,
        pg_sys::BTEqualStrategyNumber => bound..=bound,
        pg_sys::BTGreaterEqualStrategyNumber => bound..=i64::MAX,
        _ => bound.checked_add(1)?..=i64::MAX,
    })
}

pub struct Job {
    pub outputs: Vec<Output>,
    pub conditions: Vec<Condition>,
}

unsafe extern "C-unwind" {
    fn pg_sketch_hll_add_step(fcinfo: pg_sys::FunctionCallInfo) -> pg_sys::Datum;
}

/// Whether values of the type order and compare as the signed integers that they are stored as.
pub fn is_integer_like(type_oid: Oid) -> bool {
    is_integer(type_oid) || matches!(type_oid, pg_sys::DATEOID | pg_sys::TIMESTAMPOID | pg_sys::TIMESTAMPTZOID)
}

fn is_integer(type_oid: Oid) -> bool {
    matches!(type_oid, pg_sys::INT2OID | pg_sys::INT4OID | pg_sys::INT8OID)
}

impl Job {
    /// `None` if any part is beyond a SketchScan.
    ///
    /// # Safety
    /// `targets` is a target list and `clauses` a list of expressions, both over one table. After planning, the
    /// clauses name their columns through `targets`.
    pub unsafe fn read(targets: *mut List, clauses: *mut List) -> Option<Self> {
        // SAFETY: by this function's contract.
        unsafe {
            let reader = Reader { targets: pointers(targets) };
            let outputs = reader.targets.iter().map(|&target| reader.output(&*target)).collect::<Option<Vec<_>>>()?;
            let conditions = pointers(clauses).iter().map(|&clause| reader.condition(clause)).collect::<Option<_>>()?;
            let keys = outputs.iter().filter(|output| matches!(output, Output::Key(_))).count();
            let has_sketch = outputs.iter().any(|output| matches!(output, Output::Sketch(_)));
            (has_sketch && keys <= MOST_KEYS).then_some(Self { outputs, conditions })
        }
    }
}

/// Each method takes a well-formed expression.
struct Reader<'a> {
    targets: &'a [*mut pg_sys::TargetEntry],
}

impl Reader<'_> {
    unsafe fn column(&self, expression: *mut Node) -> Option<Column> {
        // SAFETY: each node is read as its tag says.
        unsafe {
            if let Some(relabelled) = downcast::<pg_sys::RelabelType>(expression, NodeTag::T_RelabelType) {
                return self.column(relabelled.arg.cast());
            }
            let variable = downcast::<pg_sys::Var>(expression, NodeTag::T_Var)?;
            let place = usize::try_from(variable.varattno).ok()?.checked_sub(1)?;
            if variable.varno == pg_sys::INDEX_VAR {
                self.column((*self.targets[place]).expr.cast())
            } else {
                Some(place)
            }
        }
    }

    unsafe fn output(&self, target: &pg_sys::TargetEntry) -> Option<Output> {
        let expression = target.expr.cast();
        // SAFETY: each node is read as its tag says.
        unsafe {
            if target.resjunk {
                return Some(Output::Unused);
            }
            let Some(aggregate) = downcast::<pg_sys::Aggref>(expression, NodeTag::T_Aggref) else {
                return self
                    .column(expression)
                    .filter(|_| is_integer_like(pg_sys::exprType(expression)))
                    .map(Output::Key);
            };
            if !(aggregate.aggfilter.is_null() && aggregate.aggorder.is_null() && aggregate.aggdistinct.is_null()) {
                return None;
            }
            if aggregate.aggfnoid.to_u32() == pg_sys::F_COUNT_ {
                return Some(Output::Count);
            }
            let arguments: Vec<*mut Node> = pointers::<pg_sys::TargetEntry>(aggregate.args)
                .iter()
                .map(|&argument| (*argument).expr.cast())
                .collect();
            let (&value, parameters) = arguments.split_first().filter(|_| adds_to_hll(aggregate.aggfnoid))?;
            let precision = match *parameters {
                [] => UNSET,
                [log2m] => {
                    let log2m = downcast::<pg_sys::Const>(log2m, NodeTag::T_Const).filter(|it| !it.constisnull)?;
                    check_precision(log2m.constvalue.value() as i32).ok()?
                }
                _ => return None,
            };
            let (type_oid, collation) = (pg_sys::exprType(value), aggregate.inputcollid);
            Some(Output::Sketch(Input { column: self.column(value)?, type_oid, collation, precision }))
        }
    }

    unsafe fn condition(&self, clause: *mut Node) -> Option<Condition> {
        // SAFETY: each node is read as its tag says, and type cache entries last as long as the backend.
        unsafe {
            if let Some(test) = downcast::<pg_sys::NullTest>(clause, NodeTag::T_NullTest).filter(|test| !test.argisrow)
            {
                let wanted = test.nulltesttype == pg_sys::NullTestType::IS_NULL;
                return Some(Condition::IsNull { column: self.column(test.arg.cast())?, wanted });
            }
            let operation = downcast::<pg_sys::OpExpr>(clause, NodeTag::T_OpExpr)?;
            let &[left, right] = pointers::<Node>(operation.args) else { return None };
            let types = [left, right].map(|side| pg_sys::exprType(side));
            if !(types.into_iter().all(is_integer) || types[0] == types[1] && is_integer_like(types[0])) {
                return None;
            }
            let family = (*pg_sys::lookup_type_cache(types[0], pg_sys::TYPECACHE_BTREE_OPFAMILY as i32)).btree_opf;
            let strategy =
                Some(pg_sys::get_op_opfamily_strategy(operation.opno, family) as u32).filter(|&it| it > 0)?;
            let (column, strategy, bound) = match self.column(left) {
                Some(column) => (column, strategy, right),
                None => (self.column(right)?, pg_sys::BTMaxStrategyNumber + 1 - strategy, left),
            };
            let varies = pg_sys::contain_var_clause(bound) || pg_sys::contain_volatile_functions(bound);
            (!varies && !pg_sys::contain_subplans(bound)).then_some(Condition::Compare { column, strategy, bound })
        }
    }
}

/// By its code, since the extension may be in any schema and its names may be anyone's.
fn adds_to_hll(aggregate: Oid) -> bool {
    const CACHE: i32 = pg_sys::SysCacheIdentifier::AGGFNOID as i32;
    const AGGTRANSFN: i16 = 4;
    let mut step = pg_sys::FmgrInfo::default();
    // SAFETY: an aggregate in a query has a catalog row, which is released after it is read.
    unsafe {
        let row = pg_sys::SearchSysCache1(CACHE, aggregate.into());
        assert!(!row.is_null(), "the aggregate was dropped");
        let function = Oid::from(pg_sys::SysCacheGetAttr(CACHE, row, AGGTRANSFN, &mut false).value() as u32);
        pg_sys::ReleaseSysCache(row);
        pg_sys::fmgr_info(function, &mut step);
    }
    step.fn_addr.is_some_and(|address| address as usize == pg_sketch_hll_add_step as *const () as usize)
}
