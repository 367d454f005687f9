//! Working out a rollup's inputs for one row at a time, so that a row on which an expression raises stops nothing.

use super::relation::refuse;
use crate::pg::attempt::attempt_for;
use crate::pg::list::pointers;
use crate::pg::memory::Context;
use crate::pg::relation::Relation;
use crate::pg::tuple::{OwnedTuple, composite};
use crate::pg::varlena;
use pgrx::pg_sys::{self, Datum, Oid};
use std::ptr::null_mut;

/// The place of `counted` among the inputs. It follows the two forms of the time.
const COUNTED: usize = 2;

/// Whether the values of a row can be what causes an error, and not the state of the server or of its catalog.
pub fn is_about_a_row(code: i32) -> bool {
    let text = [0, 6, 12, 18, 24].map(|shift| (code >> shift & 0x3f) as u8 + b'0');
    let others = "08 25 40 42501 42703 42883 42P01 53 55006 55P03 57 58 XX001 XX002";
    !others.split(' ').any(|prefix| text.starts_with(prefix.as_bytes()))
}

pub struct Inputs {
    /// A row of the view. What could not be worked out is NULL, and so is all of a row that does not count.
    pub row: OwnedTuple,
    pub is_counted: bool,
    /// The first error, and the places of the inputs that raised one.
    pub failure: Option<(String, Vec<i32>)>,
}

/// The select list of a rollup's view `late_rows`, whose variables are the columns of its late log.
pub struct Evaluator {
    memory: Context,
    formulas: Vec<*mut pg_sys::Expr>,
    states: Vec<*mut pg_sys::ExprState>,
    context: *mut pg_sys::ExprContext,
    given: Oid,
    shape: pg_sys::TupleDesc,
}

impl Evaluator {
    /// # Safety
    /// `memory` outlives the result.
    pub unsafe fn new(view: Oid, memory: Context) -> Self {
        let view = Relation::open(view, pg_sys::AccessShareLock);
        if view.kind() != pg_sys::RELKIND_VIEW {
            refuse(&view, "it is not a view");
        }
        // SAFETY: the view's owner could have changed its query, so that is checked to read one table and no more.
        // Evaluating a variable checks its type against the slot's.
        memory.enter(|| unsafe {
            let query = &*pg_sys::copyObjectImpl(pg_sys::get_view_query(view.raw()).cast()).cast::<pg_sys::Query>();
            let read = pointers::<pg_sys::RangeTblEntry>(query.rtable).iter().map(|&table| (*table).relid);
            let read: Vec<_> = read.filter(|&table| table != view.oid()).collect();
            let entries = pointers::<pg_sys::TargetEntry>(query.targetList);
            let is_plain = !(query.hasSubLinks || query.hasAggs || query.hasWindowFuncs || query.hasTargetSRFs);
            if !is_plain || read.len() != 1 || entries.len() != view.columns().len() || entries.len() <= COUNTED {
                refuse(&view, "its query has changed");
            }
            let log = Relation::open(read[0], pg_sys::AccessShareLock);
            let context = pg_sys::CreateStandaloneExprContext();
            let given = pg_sys::CreateTupleDescCopy((*log.raw()).rd_att);
            (*context).ecxt_scantuple = pg_sys::MakeSingleTupleTableSlot(given, &pg_sys::TTSOpsHeapTuple);
            Self {
                memory,
                formulas: entries.iter().map(|&entry| pg_sys::expression_planner((*entry).expr)).collect(),
                states: vec![null_mut(); entries.len()],
                context,
                given: log.class().reltype,
                shape: pg_sys::CreateTupleDescCopy((*view.raw()).rd_att),
            }
        })
    }

    pub fn shape(&self) -> pg_sys::TupleDesc {
        self.shape
    }

    /// The value lasts until the next row.
    fn value(&mut self, place: usize) -> Option<Datum> {
        // SAFETY: the slot holds the row. After an error the state may be half way, so it is then not put back.
        unsafe {
            let mut state = std::mem::replace(&mut self.states[place], null_mut());
            if state.is_null() {
                state = self.memory.enter(|| pg_sys::ExecInitExpr(self.formulas[place], null_mut()));
            }
            let value = crate::pg::expression::evaluate(state, self.context);
            self.states[place] = state;
            value
        }
    }

    /// # Safety
    /// `row` is a composite value.
    pub unsafe fn evaluate(&mut self, row: Datum, counted_or_not: bool) -> Inputs {
        // SAFETY: the row is checked to be one of the log, and stays in the slot for this call only.
        unsafe {
            let (header, (type_oid, _)) = composite(row);
            assert!(type_oid == self.given, "not a row of the rollup's late log");
            let t_len = varlena::stored_len(header.cast()) as u32;
            let mut tuple = pg_sys::HeapTupleData { t_data: header, t_len, ..Default::default() };
            pg_sys::MemoryContextReset((*self.context).ecxt_per_tuple_memory);
            pg_sys::ExecStoreHeapTuple(&mut tuple, (*self.context).ecxt_scantuple, false);

            let (mut values, mut failure) = (vec![None; self.formulas.len()], None);
            let mut places = [COUNTED].into_iter().chain((0..values.len()).filter(|&place| place != COUNTED));
            let (mut place, mut is_counted) = (COUNTED, true);
            // Each subtransaction goes on from the input that ended the one before.
            while let Err(message) = attempt_for(
                |code| is_about_a_row(code as i32),
                || {
                    while let Some(next) = places.next().filter(|_| is_counted || counted_or_not) {
                        place = next;
                        values[place] = self.value(place);
                        is_counted &= place != COUNTED || values[place].is_some_and(|counted| counted.value() != 0);
                    }
                },
            ) {
                failure.get_or_insert((message, Vec::new())).1.push(place as i32);
            }
            Inputs { row: OwnedTuple::new(self.shape, values.into_iter()), is_counted, failure }
        }
    }
}

sql_function! {
    fn evaluate(call, _: Option<Datum>, row: Datum, counted_or_not: Option<bool>) {
        // SAFETY: the cache's memory outlives it, and the second argument is a row.
        let inputs = unsafe {
            let view = || pg_sys::get_typ_typrelid(call.arg_type(0));
            assert!(pg_sys::type_is_rowtype(call.arg_type(1)), "not a row");
            call.cached(|memory| Ok(Evaluator::new(view(), memory)))?.evaluate(row, counted_or_not == Some(true))
        };
        let (error, places) = inputs.failure.unzip();
        call.row([Some(inputs.row.to_datum()), pgrx::IntoDatum::into_datum(error), pgrx::IntoDatum::into_datum(places)])
    }
}
