//! Running a query under the active snapshot, with its rows handed over as they come.

use super::attempt::catch;
use super::error::{Raised, guard};
use super::memory::Context;
use super::text;
use super::tuple::Tuple;
use pgrx::pg_sys::{self, Oid, TupleTableSlot};
use sketch_core::plan::Query;
use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ptr::null_mut;

/// When a backend has kept this many plans, it starts afresh.
const MAX_PLANS: usize = 256;

thread_local! {
    /// By their text and the types of their parameters. One that is running is not here, and so is never freed.
    static PLANS: RefCell<BTreeMap<(String, Vec<u32>), pg_sys::SPIPlanPtr>> = const { RefCell::new(BTreeMap::new()) };
}

#[derive(Clone, Copy)]
pub struct Row(*mut TupleTableSlot, pg_sys::TupleDesc);

impl Row {
    pub fn tuple(&self) -> Tuple<'_> {
        // SAFETY: the slot holds a row for as long as this is lent. A copy goes with the query's memory.
        unsafe {
            let tuple = pg_sys::ExecFetchSlotHeapTuple(self.0, false, null_mut());
            Tuple::new((*tuple).t_data, self.1)
        }
    }
}

/// A store of rows that someone else has made and will read.
pub struct Sink {
    store: *mut pg_sys::Tuplestorestate,
    types: Vec<Oid>,
}

impl Sink {
    /// # Safety
    /// The store outlives the result, and is read as rows of these types.
    pub unsafe fn new(store: *mut pg_sys::Tuplestorestate, types: Vec<Oid>) -> Self {
        Self { store, types }
    }

    /// What adds the rows of one query, once it has checked their types.
    pub fn filler(&self) -> impl FnMut(Row) {
        let mut is_checked = false;
        // SAFETY: the row is in its slot, and the store copies it.
        move |row| unsafe {
            if !std::mem::replace(&mut is_checked, true) {
                let shape = pgrx::PgTupleDesc::from_pg_unchecked(row.1);
                let is_alike = shape.iter().map(|column| column.atttypid).eq(self.types.iter().copied());
                assert!(is_alike, "the columns of a rollup are not those of its view");
            }
            pg_sys::tuplestore_puttupleslot(self.store, row.0);
        }
    }

    pub fn clear(&self) {
        // SAFETY: the store is live.
        unsafe { pg_sys::tuplestore_clear(self.store) }
    }
}

#[repr(C)]
struct Receiver<'a> {
    methods: pg_sys::DestReceiver,
    take: &'a mut dyn FnMut(Row),
    /// That of a slot may lack the names.
    shape: pg_sys::TupleDesc,
}

unsafe extern "C-unwind" fn receive(slot: *mut TupleTableSlot, receiver: *mut pg_sys::DestReceiver) -> bool {
    // SAFETY: the executor calls this with the `Receiver` that it was given.
    unsafe {
        let receiver = &mut *receiver.cast::<Receiver>();
        guard(|| (receiver.take)(Row(slot, receiver.shape)));
    }
    true
}

unsafe extern "C-unwind" fn start(receiver: *mut pg_sys::DestReceiver, _: i32, shape: pg_sys::TupleDesc) {
    // SAFETY: the executor calls this with the `Receiver` that it was given.
    unsafe { (*receiver.cast::<Receiver>()).shape = shape };
}

unsafe extern "C-unwind" fn stop(_: *mut pg_sys::DestReceiver) {}

// These go without pgrx's guard, which would keep only a part of an error.
unsafe extern "C-unwind" {
    fn SPI_prepare_cursor(
        text: *const std::ffi::c_char,
        count: i32,
        types: *mut Oid,
        options: i32,
    ) -> pg_sys::SPIPlanPtr;
    fn SPI_execute_plan_extended(plan: pg_sys::SPIPlanPtr, options: *const pg_sys::SPIExecuteOptions) -> i32;
    fn SPI_execute_extended(text: *const std::ffi::c_char, options: *const pg_sys::SPIExecuteOptions) -> i32;
}

/// The caller raises the error, or rolls back a subtransaction.
pub fn select(query: Query, mut take: impl FnMut(Row)) -> Result<(), Raised> {
    let (text, values) = (text::c_string(&query.text), query.values.as_deref().unwrap_or_default());
    let mut types: Vec<Oid> = values.iter().map(|&(type_oid, _)| type_oid.into()).collect();
    let key = (query.text, values.iter().map(|&(type_oid, _)| type_oid).collect());
    let mut plan = query.values.as_ref().map(|_| PLANS.with_borrow_mut(|plans| plans.remove(&key)));
    let outer = Context::current();
    // What the caller makes of a row must outlast the query.
    let mut take = |row| outer.enter(|| take(row));
    let methods = pg_sys::DestReceiver {
        receiveSlot: Some(receive),
        rStartup: Some(start),
        rShutdown: Some(stop),
        rDestroy: Some(stop),
        mydest: pg_sys::CommandDest::DestTuplestore,
    };
    let mut receiver = Receiver { methods, take: &mut take, shape: null_mut() };
    // SAFETY: the list has a place for each value. An abort ends the connection to SPI that an error leaves open.
    let outcome = unsafe {
        pg_sys::SPI_connect();
        let params = pg_sys::makeParamList(values.len() as i32);
        for (param, (&ptype, (_, value))) in
            (*params).params.as_mut_slice(values.len()).iter_mut().zip(types.iter().zip(values))
        {
            *param = pg_sys::ParamExternData { value: text::parse(ptype, value), isnull: false, pflags: 0, ptype };
        }
        let dest = (&raw mut receiver).cast();
        let options = pg_sys::SPIExecuteOptions { params, read_only: true, dest, ..Default::default() };
        let connection = Context::current();
        // An error is copied into the context that is current here, and must outlast the connection.
        pg_sys::CurrentMemoryContext = outer.raw();
        let outcome = catch(|| {
            pg_sys::CurrentMemoryContext = connection.raw();
            match &mut plan {
                None => SPI_execute_extended(text.as_ptr(), &options),
                Some(plan) => {
                    let kept = plan.get_or_insert_with(|| {
                        let generic = pg_sys::CURSOR_OPT_GENERIC_PLAN as i32;
                        let made = SPI_prepare_cursor(text.as_ptr(), types.len() as i32, types.as_mut_ptr(), generic);
                        guard(|| pg_sys::SPI_keepplan(made));
                        made
                    });
                    SPI_execute_plan_extended(*kept, &options)
                }
            }
            .into()
        });
        if outcome.is_ok() {
            pg_sys::SPI_finish();
        }
        outcome
    };
    if let Some(Some(plan)) = plan {
        keep(key, plan);
    }
    outcome.map(|status| assert!(status.value() as i32 >= 0, "a query of a rollup could not be run"))
}

fn keep(key: (String, Vec<u32>), plan: pg_sys::SPIPlanPtr) {
    let unused: Vec<_> = PLANS.with_borrow_mut(|plans| {
        let forgotten = if plans.len() >= MAX_PLANS { std::mem::take(plans) } else { BTreeMap::new() };
        forgotten.into_values().chain(plans.insert(key, plan)).collect()
    });
    // SAFETY: each was kept, and none is running.
    unused.into_iter().for_each(|plan| _ = unsafe { pg_sys::SPI_freeplan(plan) });
}
