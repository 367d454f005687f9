//! Returning a row, or a set of them.

use super::call::{Call, Returned};
use super::memory::Context;
use pgrx::pg_sys::{self, Datum};
use std::ptr::null_mut;

/// Where a set-returning function puts its rows.
pub struct Rows<'call>(Call<'call>, *mut pg_sys::Tuplestorestate);

impl<'call> Call<'call> {
    /// A row of the function's OUT parameters.
    pub fn row<const N: usize>(self, fields: [Option<Datum>; N]) -> Returned {
        // SAFETY: the tuple was just formed.
        Ok(Some(unsafe { pg_sys::HeapTupleHeaderGetDatum((*self.tuple(fields)).t_data) }))
    }

    /// Starts the result of a set-returning function, which then returns NULL.
    pub fn rows(self) -> Rows<'call> {
        // SAFETY: the executor gives such a function a ReturnSetInfo, and takes over the store and the descriptor.
        unsafe {
            let result = (*self.raw()).resultinfo.cast::<pg_sys::ReturnSetInfo>();
            let allows = |mode: u32| (*result).allowedModes as u32 & mode != 0;
            assert!(
                !result.is_null() && allows(pg_sys::SetFunctionReturnMode::SFRM_Materialize),
                "a set is not allowed"
            );
            let shape = self.result_shape();
            Context::from_raw((*(*result).econtext).ecxt_per_query_memory).enter(|| {
                let is_random = allows(pg_sys::SetFunctionReturnMode::SFRM_Materialize_Random);
                (*result).returnMode = pg_sys::SetFunctionReturnMode::SFRM_Materialize;
                (*result).setDesc = pg_sys::CreateTupleDescCopy(shape);
                (*result).setResult = pg_sys::tuplestore_begin_heap(is_random, false, pg_sys::work_mem);
            });
            Rows(self, (*result).setResult)
        }
    }

    fn result_shape(self) -> pg_sys::TupleDesc {
        // SAFETY: the call is live, and the descriptor is made in memory that lasts as long as the cache.
        let look_up = |memory: Context| unsafe {
            let mut shape = null_mut();
            memory.enter(|| pg_sys::get_call_result_type(self.raw(), null_mut(), &mut shape));
            assert!(!shape.is_null(), "the function is not declared to return rows");
            Ok(pg_sys::BlessTupleDesc(shape))
        };
        *self.cached(look_up).expect("the look-up raises its own errors")
    }

    fn tuple<const N: usize>(self, fields: [Option<Datum>; N]) -> pg_sys::HeapTuple {
        let shape = self.result_shape();
        let mut values = fields.map(|field| field.unwrap_or(Datum::null()));
        let mut nulls = fields.map(|field| field.is_none());
        // SAFETY: the fields are counted before they are used, and are of the declared types.
        unsafe {
            assert!((*shape).natts as usize == N, "the declared result has another shape");
            pg_sys::heap_form_tuple(shape, values.as_mut_ptr(), nulls.as_mut_ptr())
        }
    }
}

impl Rows<'_> {
    pub fn push<const N: usize>(&mut self, fields: [Option<Datum>; N]) {
        // SAFETY: the store is live for the call, and copies the tuple.
        unsafe { pg_sys::tuplestore_puttuple(self.1, self.0.tuple(fields)) }
    }

    /// For filling it from queries.
    pub fn sink(self) -> super::spi::Sink {
        // SAFETY: the store is live for the call, and is read with this descriptor.
        unsafe {
            let shape = pgrx::PgTupleDesc::from_pg_unchecked(self.0.result_shape());
            super::spi::Sink::new(self.1, shape.iter().map(|column| column.atttypid).collect())
        }
    }

    pub fn clear(&mut self) {
        // SAFETY: the store is live for the call.
        unsafe { pg_sys::tuplestore_clear(self.1) }
    }
}
