//! The exact answer: a query on the table, as the caller and under the caller's snapshot.
//!
//! Its condition is spliced in as a tree, not as text, so that no search_path or date style can
//! change what it means.

use std::cell::OnceCell;
use std::ffi::{CString, c_void};

use pgrx::pg_sys::{self, Datum, Node, NodeTag, Oid};
use pgrx::{PgBox, PgSqlErrorCode, pg_guard};

use super::definition::{Definition, Key, variables};
use super::family::Family;
use crate::pg::error::raise_with;
use crate::pg::list::{oids, pointers};
use crate::pg::names::type_name;
use crate::pg::relation::Relation;

/// What the parser is given each time the query is planned anew.
struct Splice {
    table: Oid,
    condition: *mut Node,
}

pub struct TableQuery {
    text: CString,
    splice: Box<Splice>,
    key_types: Vec<Oid>,
    planning: u32,
    plan: OnceCell<pg_sys::SPIPlanPtr>,
}

impl TableQuery {
    /// The current memory context must outlive the result.
    pub fn new(table: &Relation, definition: &Definition, family: &Family) -> TableQuery {
        let text = [b"SELECT FROM ", &table.qualified_name()[..], b" WHERE $1 LIMIT 1"];
        // SAFETY: the definition holds expressions, and the list takes only those.
        let (key_types, condition) = unsafe {
            let type_of = |key: &Key| pg_sys::getBaseType(pg_sys::exprType(key.expression));
            let key_types: Vec<Oid> = definition.keys.iter().map(type_of).collect();
            let keys = definition.keys.iter().zip(&key_types).zip(1..);
            let clauses = keys
                .map(|((key, &oid), number)| equals_parameter(key, oid, number))
                .chain([definition.predicate].into_iter().filter(|tree| !tree.is_null()))
                .fold(std::ptr::null_mut(), |list, clause| pg_sys::lappend(list, clause.cast()));
            (key_types, pg_sys::make_ands_explicit(clauses).cast())
        };
        TableQuery {
            text: CString::new(text.concat()).expect("names hold no zero byte"),
            splice: Box::new(Splice { table: definition.table, condition }),
            key_types,
            // A generic plan would fix the partitions as one snapshot sees them.
            planning: if family.is_detaching { pg_sys::CURSOR_OPT_CUSTOM_PLAN } else { 0 },
            plan: OnceCell::new(),
        }
    }

    /// # Safety
    /// `values` and `nulls` have an entry of the right type for each key.
    pub unsafe fn finds(&self, values: &[Datum], nulls: &[bool]) -> bool {
        // SAFETY: the list has room for each key. All that SPI allocates goes at SPI_finish.
        unsafe {
            pg_sys::SPI_connect();
            let list = pg_sys::makeParamList(self.key_types.len() as i32);
            for (key, &ptype) in self.key_types.iter().enumerate() {
                let (value, isnull, pflags) = (values[key], nulls[key], pg_sys::PARAM_FLAG_CONST as u16);
                let parameter = pg_sys::ParamExternData { value, isnull, pflags, ptype };
                (*list).params.as_mut_ptr().add(key).write(parameter);
            }
            let plan = *self.plan.get_or_init(|| self.prepare());
            let status = pg_sys::SPI_execute_plan_with_paramlist(plan, list, true, 0);
            assert_eq!(status, pg_sys::SPI_OK_SELECT as i32, "the look-up in the table failed");
            let found = pg_sys::SPI_processed > 0;
            pg_sys::SPI_finish();
            found
        }
    }

    /// Locks and lists all that the query reads, through any views and policies.
    pub fn relations(&self) -> Vec<Oid> {
        // SAFETY: the plan is one saved statement, whose generic plan is read before it is released.
        unsafe {
            pg_sys::SPI_connect();
            let generic = pg_sys::SPI_plan_get_cached_plan(*self.plan.get_or_init(|| self.prepare()));
            let statements = pointers::<pg_sys::PlannedStmt>((*generic).stmt_list);
            let relations = statements.iter().flat_map(|&statement| oids((*statement).relationOids)).collect();
            pg_sys::ReleaseCachedPlan(generic, pg_sys::CurrentResourceOwner);
            pg_sys::SPI_finish();
            relations
        }
    }

    fn prepare(&self) -> pg_sys::SPIPlanPtr {
        let splice = std::ptr::from_ref(&*self.splice).cast_mut().cast();
        // SAFETY: SPI is connected, and the splice outlives the plan.
        unsafe {
            let plan = pg_sys::SPI_prepare_params(self.text.as_ptr(), Some(set_up), splice, self.planning as i32);
            assert_eq!(pg_sys::SPI_keepplan(plan), 0, "the look-up could not be prepared");
            plan
        }
    }
}

impl Drop for TableQuery {
    fn drop(&mut self) {
        if let Some(&plan) = self.plan.get() {
            // SAFETY: the plan was kept, and no call is running it.
            unsafe { pg_sys::SPI_freeplan(plan) };
        }
    }
}

pub fn parameter(kind: pg_sys::ParamKind::Type, number: i32, oid: Oid) -> *mut Node {
    // SAFETY: the node is zeroed, then filled in.
    unsafe {
        let mut node = PgBox::<pg_sys::Param>::alloc_node(NodeTag::T_Param);
        node.paramkind = kind;
        node.paramid = number;
        node.paramtype = oid;
        node.paramtypmod = -1;
        node.paramcollid = pg_sys::get_typcollation(oid);
        node.location = -1;
        node.into_pg().cast()
    }
}

/// `key = $number COLLATE ...`, by the type's own equality.
unsafe fn equals_parameter(key: &Key, oid: Oid, number: i32) -> *mut Node {
    // SAFETY: the key is an expression of type `oid`, or of a domain over it.
    unsafe {
        let operator = (*pg_sys::lookup_type_cache(oid, pg_sys::TYPECACHE_EQ_OPR as i32)).eq_opr;
        if operator == Oid::INVALID {
            raise_with(
                PgSqlErrorCode::ERRCODE_UNDEFINED_FUNCTION,
                format!("type {} has no equality operator", type_name(oid)),
                "Look keys up in a column whose values can be compared.",
            );
        }
        let mut value = parameter(pg_sys::ParamKind::PARAM_EXTERN, number, oid);
        if key.collation != Oid::INVALID {
            let mut collated = PgBox::<pg_sys::CollateExpr>::alloc_node(NodeTag::T_CollateExpr);
            collated.arg = value.cast();
            collated.collOid = key.collation;
            collated.location = -1;
            value = collated.into_pg().cast();
        }
        let (left, right, none) = (key.expression.cast(), value.cast(), Oid::INVALID);
        let clause = pg_sys::make_opclause(operator, pg_sys::BOOLOID, false, left, right, none, key.collation);
        pg_sys::set_opfuncid(clause.cast());
        clause.cast()
    }
}

unsafe extern "C-unwind" fn set_up(parser: *mut pg_sys::ParseState, splice: *mut c_void) {
    // SAFETY: PostgreSQL passes its parser.
    let parser = unsafe { &mut *parser };
    parser.p_paramref_hook = Some(splice_in);
    parser.p_ref_hook_state = splice;
}

#[pg_guard]
unsafe extern "C-unwind" fn splice_in(parser: *mut pg_sys::ParseState, _reference: *mut pg_sys::ParamRef) -> *mut Node {
    // SAFETY: the hook's state is the splice, and FROM has been parsed by now.
    unsafe {
        let splice = &*(*parser).p_ref_hook_state.cast::<Splice>();
        if (*pointers::<pg_sys::RangeTblEntry>((*parser).p_rtable)[0]).relid != splice.table {
            raise_with(
                PgSqlErrorCode::ERRCODE_T_R_SERIALIZATION_FAILURE,
                "the table's schema was renamed during the look-up",
                "Run the statement again.",
            );
        }
        let condition = pg_sys::copyObjectImpl(splice.condition.cast()).cast();
        for var in variables(condition) {
            pg_sys::markVarForSelectPriv(parser, var);
        }
        condition
    }
}
