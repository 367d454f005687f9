//! A query's conditions on dimensions, for the SQL that a rollup's owner runs. Whoever wrote them must not get to run
//! code as that role, so only what is built in and depends on no setting is passed on, and a dimension's own order.

use super::comparison::{Comparison, bare};
use crate::pg::expression::columns_in;
use crate::pg::list::{downcast, pointers};
use crate::pg::names::{cached, is_built_in};
use crate::pg::text::{operator_sql, qualified, spell, type_sql};
use pgrx::pg_sys::{self, BoolExprType, List, Node, NodeTag, Oid};
use sketch_core::plan::{Condition, Label, Rollup, literal};

const BTEQUALIMAGE_PROC: i16 = 4;
const INTEGERS: [(Oid, u32); 3] = [(pg_sys::INT2OID, 16), (pg_sys::INT4OID, 32), (pg_sys::INT8OID, 64)];
const PRINT_ALIKE: [Oid; 9] = {
    use pg_sys::*;
    [INT2OID, INT4OID, INT8OID, NUMERICOID, UUIDOID, TEXTOID, VARCHAROID, BPCHAROID, NAMEOID]
};

fn is_deterministic(collation: Oid) -> bool {
    // SAFETY: a catalog look-up by value.
    collation == Oid::INVALID || unsafe { pg_sys::get_collation_isdeterministic(collation) }
}

/// Whether equal values are the same in every way, unlike 1.0 and 1.00. A group shows only one of its spellings.
unsafe fn has_one_spelling(column: &pg_sys::Var) -> bool {
    // SAFETY: that support function takes the type.
    unsafe {
        let order = &*pg_sys::lookup_type_cache(column.vartype, pg_sys::TYPECACHE_BTREE_OPFAMILY as i32);
        let (family, input) = (order.btree_opf, order.btree_opintype);
        let function = pg_sys::get_opfamily_proc(family, input, input, BTEQUALIMAGE_PROC);
        function != Oid::INVALID && pg_sys::OidFunctionCall1Coll(function, column.varcollid, input.into()).value() != 0
    }
}

fn null_test(test: &pg_sys::NullTest, value: String) -> String {
    let not = if test.nulltesttype == pg_sys::NullTestType::IS_NULL { "NOT " } else { "" };
    format!("({value} IS {not}DISTINCT FROM NULL)")
}

pub struct Labels<'a> {
    pub rollup: &'a Rollup,
    /// The number of the dimension in a column of the scan, which is of that dimension's type.
    pub dimension_at: &'a dyn Fn(i16) -> Option<usize>,
}

impl Labels<'_> {
    /// Values are spelled under the current settings, which must be the pinned ones.
    ///
    /// # Safety
    /// `condition` is an expression over the columns of the scan, with no parameter.
    pub unsafe fn condition(&self, condition: *mut Node, may_be_sql: bool) -> Option<Condition> {
        // SAFETY: by this function's contract.
        unsafe {
            let dimensions: Vec<_> = columns_in(condition).into_iter().map(self.dimension_at).collect::<Option<_>>()?;
            if let [number] = dimensions[..]
                && let Some(labels) = self.listed(condition)
            {
                return Some(Condition::among(number, labels));
            }
            let text = (may_be_sql && !dimensions.is_empty()).then(|| self.sql(condition))??;
            Some(Condition::Sql { dimensions, text, can_raise: pg_sys::contain_leaked_vars(condition) })
        }
    }

    /// The column that a comparison is of, if that goes by the column's own equality.
    unsafe fn column_of(comparison: &Comparison) -> Option<&pg_sys::Var> {
        // SAFETY: the subject is an expression.
        let column = unsafe { downcast::<pg_sys::Var>(bare(comparison.subject), NodeTag::T_Var) }?;
        let collations = [column.varcollid, comparison.collation];
        (collations[0] == collations[1] || collations.into_iter().all(is_deterministic)).then_some(column)
    }

    /// The values that a condition on one dimension lets through, if it lists them.
    unsafe fn listed(&self, condition: *mut Node) -> Option<Vec<Label>> {
        // SAFETY: each node is read as its tag says, and each value as its type does.
        unsafe {
            if let Some(logic) = downcast::<pg_sys::BoolExpr>(condition, NodeTag::T_BoolExpr) {
                let lists = pointers::<Node>(logic.args).iter().map(|&part| self.listed(part));
                return Some(
                    lists.collect::<Option<Vec<_>>>().filter(|_| logic.boolop == BoolExprType::OR_EXPR)?.concat(),
                );
            } else if let Some(test) = downcast::<pg_sys::NullTest>(condition, NodeTag::T_NullTest) {
                let is_plain = !test.argisrow && (*bare(test.arg.cast())).type_ == NodeTag::T_Var;
                return (is_plain && test.nulltesttype == pg_sys::NullTestType::IS_NULL).then(|| vec![None]);
            }
            let comparison = Comparison::of(condition).filter(|it| it.passes == [false, true, false])?;
            let (ours, theirs) = (Self::column_of(&comparison)?.vartype, comparison.value_type);
            let bits = |of: Oid| INTEGERS.iter().find(|integer| integer.0 == of).map(|integer| integer.1);
            let labels = comparison.values.iter().map(|&value| spell(theirs, value));
            if let Some(bits) = bits(theirs).and(bits(ours)) {
                let fits = |label: &String| label.parse::<i64>().is_ok_and(|it| matches!(it >> (bits - 1), -1 | 0));
                return Some(labels.filter(fits).map(Some).collect());
            }
            let is_text = |of| [pg_sys::TEXTOID, pg_sys::VARCHAROID].contains(&of);
            (ours == theirs || is_text(ours) && is_text(theirs) || comparison.values.is_empty())
                .then(|| labels.map(Some).collect())
        }
    }

    /// Reading a value of any other type could run its author's code.
    fn type_sql(&self, of: Oid) -> Option<String> {
        let is_of = |dimension: &sketch_core::plan::Dimension| {
            [Some(&dimension.value), dimension.list.as_ref()].into_iter().flatten().any(|it| it.id == of.to_u32())
        };
        // SAFETY: a catalog look-up by value.
        let is_real = unsafe { pg_sys::get_typtype(of) } as u8 != pg_sys::TYPTYPE_PSEUDO;
        (is_built_in(of) && is_real || self.rollup.dimensions.iter().any(is_of)).then(|| type_sql(of))
    }

    /// The arguments of a function, each with the collation that the function goes by.
    unsafe fn arguments(&self, function: Oid, arguments: *mut List, collation: Oid) -> Option<Vec<String>> {
        let row = cached::<pg_sys::FormData_pg_proc>(function).filter(|_| is_built_in(function))?;
        if row.provolatile as u8 != pg_sys::PROVOLATILE_IMMUTABLE || row.provariadic != Oid::INVALID {
            return None;
        }
        // SAFETY: the arguments are expressions.
        unsafe {
            let collated = |&argument: &*mut Node| {
                let text = self.sql(argument)?;
                let is_collated = collation != Oid::INVALID && pg_sys::type_is_collatable(pg_sys::exprType(argument));
                Some(if is_collated {
                    format!("({text} COLLATE {})", spell(pg_sys::REGCOLLATIONOID, collation.into()))
                } else {
                    text
                })
            };
            pointers::<Node>(arguments).iter().map(collated).collect()
        }
    }

    unsafe fn operation(
        &self,
        operator: Oid,
        arguments: *mut List,
        collation: Oid,
        quantifier: &str,
    ) -> Option<String> {
        let name = operator_sql(is_built_in(operator).then_some(operator)?);
        // SAFETY: the arguments are expressions.
        match &unsafe { self.arguments(pg_sys::get_opcode(operator), arguments, collation) }?[..] {
            [left, right] => Some(format!("({left} {name} {quantifier}({right}))")),
            [only] => Some(format!("({name} {only})")),
            _ => None,
        }
    }

    /// A test of a whole dimension that treats equal values alike.
    unsafe fn whole_test(&self, node: *mut Node) -> Option<String> {
        // SAFETY: each node is read as its tag says.
        unsafe {
            let name = |column: &pg_sys::Var| Some(format!("d{}", (self.dimension_at)(column.varattno)?));
            if let Some(test) = downcast::<pg_sys::NullTest>(node, NodeTag::T_NullTest).filter(|test| !test.argisrow) {
                return Some(null_test(test, name(downcast(test.arg.cast(), NodeTag::T_Var)?)?));
            }
            let test = Comparison::of(node)?;
            let (column, operator) =
                (Self::column_of(&test).filter(|it| it.varcollid == test.collation)?, test.operator);
            // Outside pg_catalog, only an exact match is sure to be found again by its name.
            let is_exact = [operator.oprleft, operator.oprright] == [column.vartype, test.value_type];
            let (not, quantifier) = if test.is_negated { ("NOT ", "ALL ") } else { ("", "ANY ") };
            let (quantifier, constant) = (if test.is_list { quantifier } else { "" }, self.sql(test.constant)?);
            let text = format!("({not}{} {} {quantifier}({constant}))", name(column)?, operator_sql(operator.oid));
            (is_built_in(operator.oid) || is_exact).then_some(text)
        }
    }

    unsafe fn sql(&self, node: *mut Node) -> Option<String> {
        // SAFETY: each node is read as its tag says.
        unsafe {
            if let Some(text) = self.whole_test(node) {
                return Some(text);
            }
            let all =
                |list: *mut List| pointers::<Node>(list).iter().map(|&part| self.sql(part)).collect::<Option<Vec<_>>>();
            let cast = |value: *mut pg_sys::Expr, to: Oid| {
                Some(format!("({}::{})", self.sql(value.cast())?, self.type_sql(to)?))
            };
            match (*node).type_ {
                NodeTag::T_Var => {
                    let column = &*node.cast::<pg_sys::Var>();
                    let number = (self.dimension_at)(column.varattno)?;
                    has_one_spelling(column).then(|| format!("d{number}"))
                }
                NodeTag::T_Const => {
                    let value = &*node.cast::<pg_sys::Const>();
                    let of_type = self.type_sql(value.consttype)?;
                    let text = if value.constisnull {
                        "NULL".into()
                    } else {
                        literal(&spell(value.consttype, value.constvalue))
                    };
                    Some(format!("{text}::{of_type}"))
                }
                NodeTag::T_RelabelType => {
                    let relabel = &*node.cast::<pg_sys::RelabelType>();
                    cast(relabel.arg, relabel.resulttype)
                }
                NodeTag::T_CoerceViaIO => {
                    let coercion = &*node.cast::<pg_sys::CoerceViaIO>();
                    let from = pg_sys::exprType(coercion.arg.cast());
                    let is_fixed = (PRINT_ALIKE.contains(&from) || pg_sys::type_is_enum(from))
                        && PRINT_ALIKE.contains(&coercion.resulttype);
                    cast(coercion.arg, coercion.resulttype).filter(|_| is_fixed)
                }
                NodeTag::T_FuncExpr => {
                    let call = &*node.cast::<pg_sys::FuncExpr>();
                    let name = qualified(pg_sys::get_func_namespace(call.funcid), pg_sys::get_func_name(call.funcid));
                    Some(format!("{name}({})", self.arguments(call.funcid, call.args, call.inputcollid)?.join(", ")))
                }
                NodeTag::T_OpExpr => {
                    let test = &*node.cast::<pg_sys::OpExpr>();
                    self.operation(test.opno, test.args, test.inputcollid, "")
                }
                NodeTag::T_ScalarArrayOpExpr => {
                    let test = &*node.cast::<pg_sys::ScalarArrayOpExpr>();
                    self.operation(test.opno, test.args, test.inputcollid, if test.useOr { "ANY " } else { "ALL " })
                }
                NodeTag::T_DistinctExpr => {
                    let test = &*node.cast::<pg_sys::OpExpr>();
                    let (equal, sides) = (self.operation(test.opno, test.args, test.inputcollid, "")?, all(test.args)?);
                    Some(format!("coalesce(NOT {equal}, num_nulls({}) = 1)", sides.join(", ")))
                }
                NodeTag::T_BoolExpr => {
                    let logic = &*node.cast::<pg_sys::BoolExpr>();
                    Some(match logic.boolop {
                        BoolExprType::AND_EXPR => format!("({})", all(logic.args)?.join(" AND ")),
                        BoolExprType::OR_EXPR => format!("({})", all(logic.args)?.join(" OR ")),
                        _ => format!("(NOT {})", all(logic.args)?.concat()),
                    })
                }
                NodeTag::T_NullTest => {
                    let test = &*node.cast::<pg_sys::NullTest>();
                    Some(null_test(test, self.sql(test.arg.cast()).filter(|_| !test.argisrow)?))
                }
                NodeTag::T_BooleanTest => {
                    let test = &*node.cast::<pg_sys::BooleanTest>();
                    let wanted = ["TRUE", "NOT TRUE", "FALSE", "NOT FALSE", "UNKNOWN", "NOT UNKNOWN"]
                        [test.booltesttype as usize];
                    Some(format!("({} IS {wanted})", self.sql(test.arg.cast())?))
                }
                NodeTag::T_CoalesceExpr => {
                    Some(format!("coalesce({})", all((*node.cast::<pg_sys::CoalesceExpr>()).args)?.join(", ")))
                }
                NodeTag::T_CaseExpr => {
                    let case = node.cast::<pg_sys::CaseExpr>().as_ref().filter(|case| case.arg.is_null())?;
                    Some(format!("(CASE{} ELSE {} END)", all(case.args)?.concat(), self.sql(case.defresult.cast())?))
                }
                NodeTag::T_CaseWhen => {
                    let arm = &*node.cast::<pg_sys::CaseWhen>();
                    Some(format!(" WHEN {} THEN {}", self.sql(arm.expr.cast())?, self.sql(arm.result.cast())?))
                }
                _ => None,
            }
        }
    }
}
