//! Recognising a comparison with constants, whatever its operator is called.

use crate::pg::field::elements;
use crate::pg::list::{downcast, pointers};
use crate::pg::names::cached;
use pgrx::pg_sys::{self, Datum, Node, NodeTag, Oid};

const BTORDER_PROC: i16 = 1;

/// Something, compared by the order of its type with a constant or with any of a list of them.
pub struct Comparison {
    pub subject: *mut Node,
    pub constant: *mut Node,
    /// Without any NULL.
    pub values: Vec<Datum>,
    pub value_type: Oid,
    pub is_list: bool,
    /// Whether it passes if it is less, equal and greater.
    pub passes: [bool; 3],
    /// The operator of the type's own order that it is, or is the opposite of.
    pub operator: pg_sys::FormData_pg_operator,
    pub is_negated: bool,
    pub collation: Oid,
    family: Oid,
}

/// The family of operators by which an expression is ordered.
///
/// # Safety
/// `expression` is one.
pub unsafe fn order_of(expression: *mut Node) -> Oid {
    // SAFETY: by this function's contract.
    unsafe {
        (*pg_sys::lookup_type_cache(pg_sys::exprType(bare(expression)), pg_sys::TYPECACHE_BTREE_OPFAMILY as i32))
            .btree_opf
    }
}

/// # Safety
/// `expression` is one.
pub unsafe fn bare(expression: *mut Node) -> *mut Node {
    // SAFETY: by this function's contract.
    unsafe {
        downcast::<pg_sys::RelabelType>(expression, NodeTag::T_RelabelType).map_or(expression, |it| bare(it.arg.cast()))
    }
}

impl Comparison {
    /// # Safety
    /// `condition` is an expression.
    pub unsafe fn of(condition: *mut Node) -> Option<Self> {
        // SAFETY: each node is read as its tag says.
        unsafe {
            let any =
                downcast::<pg_sys::ScalarArrayOpExpr>(condition, NodeTag::T_ScalarArrayOpExpr).filter(|it| it.useOr);
            let one =
                downcast::<pg_sys::OpExpr>(condition, NodeTag::T_OpExpr).map(|it| (it.opno, it.args, it.inputcollid));
            let (operator, arguments, collation) = one.or(any.map(|it| (it.opno, it.args, it.inputcollid)))?;
            let &[left, right] = pointers::<Node>(arguments) else { return None };
            Self::between(left, operator, right, collation, any.is_some())
        }
    }

    /// What a comparison of two rows says of their first columns: it lets them through if they are equal, too.
    ///
    /// # Safety
    /// `condition` is an expression.
    pub unsafe fn of_first_columns(condition: *mut Node) -> Option<Self> {
        // SAFETY: the node is read as its tag says, and its lists are not empty.
        unsafe {
            let rows = downcast::<pg_sys::RowCompareExpr>(condition, NodeTag::T_RowCompareExpr)?;
            let (left, right) = (pointers(rows.largs)[0], pointers(rows.rargs)[0]);
            let mut first = Self::between(left, crate::pg::list::oids(rows.opnos)[0], right, Oid::INVALID, false)?;
            first.passes[1] = true;
            Some(first)
        }
    }

    unsafe fn between(left: *mut Node, operator: Oid, right: *mut Node, collation: Oid, is_list: bool) -> Option<Self> {
        // SAFETY: both sides are expressions, and each is read as its tag says.
        unsafe {
            let (operator, subject, constant) = match (*right).type_ {
                NodeTag::T_Const => (operator, left, right),
                _ if is_list => return None,
                _ => (pg_sys::get_commutator(operator), right, left),
            };
            let (value, family) = (downcast::<pg_sys::Const>(constant, NodeTag::T_Const)?, order_of(subject));
            let is_negated = pg_sys::get_op_opfamily_strategy(operator, family) == 0;
            let operator = if is_negated { pg_sys::get_negator(operator) } else { operator };
            let strategy =
                Some(pg_sys::get_op_opfamily_strategy(operator, family)).filter(|&strategy| strategy != 0)?;
            let passes = [1..=2, 2..=4, 4..=5].map(|strategies| strategies.contains(&strategy) != is_negated);
            let (value_type, values) = match value.constisnull {
                true => (value.consttype, Vec::new()),
                false if is_list => elements(value.constvalue),
                false => (value.consttype, vec![Some(value.constvalue)]),
            };
            let (values, operator) = (values.into_iter().flatten().collect(), cached(operator)?);
            Some(Self {
                subject,
                constant,
                values,
                value_type,
                is_list,
                passes,
                operator,
                is_negated,
                collation,
                family,
            })
        }
    }

    /// What orders a value of some type, which is the subject's or the constants', against one of the constants.
    pub fn order_from(&self, left: Oid) -> impl FnMut(Datum, Datum) -> std::cmp::Ordering + use<> {
        let mut function = pg_sys::FmgrInfo::default();
        // SAFETY: a family has a function for each pair of its types, and the callers pass values of those.
        unsafe {
            pg_sys::fmgr_info(
                pg_sys::get_opfamily_proc(self.family, left, self.operator.oprright, BTORDER_PROC),
                &mut function,
            );
            move |a, b| (pg_sys::FunctionCall2Coll(&mut function, Oid::INVALID, a, b).value() as i32).cmp(&0)
        }
    }
}
