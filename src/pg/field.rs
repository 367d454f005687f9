//! The columns of a row by their names, each checked to be of the type that it is read as.

use super::call::Word;
use super::function::Value;
use super::json::Json;
use super::tuple::Tuple;
use super::{text, varlena};
use crate::pg::list::slice;
use pgrx::pg_sys::{self, Datum, Oid};
use sketch_core::calendar::ALL_TIME;
use sketch_core::plan::Times;
use std::ffi::CStr;
use std::num::NonZeroUsize;

unsafe extern "C-unwind" {
    fn multirange_deserialize(
        range_type: *mut pg_sys::TypeCacheEntry,
        set: *const pg_sys::varlena,
        count: *mut i32,
        ranges: *mut *mut *mut pg_sys::RangeType,
    );
}

pub trait Field: for<'any> Value<'any> {
    const TYPES: &'static [Oid];
}

macro_rules! fields {
    ($($type:ty => $($oid:ident)+;)*) => {$(
        impl Field for $type {
            const TYPES: &'static [Oid] = &[$(pg_sys::$oid),+];
        }
    )*};
}

fields! {
    bool => BOOLOID;
    i32 => INT4OID;
    i64 => INT8OID TIMESTAMPTZOID;
    Oid => REGCLASSOID REGTYPEOID REGROLEOID;
    pg_sys::Interval => INTERVALOID;
    String => TEXTOID;
    Times => TSTZMULTIRANGEOID;
    Vec<Option<i32>> => INT4ARRAYOID;
    Vec<Option<String>> => TEXTARRAYOID;
    Json => JSONBOID;
    pgrx::Uuid => UUIDOID;
}

impl Tuple<'_> {
    pub fn maybe<T: Field>(self, name: &CStr) -> Option<T> {
        // SAFETY: the descriptor is the row's, and the type is checked.
        unsafe {
            let number = pg_sys::SPI_fnumber(self.shape(), name.as_ptr());
            let is_there = number > 0 && T::TYPES.contains(&pg_sys::SPI_gettypeid(self.shape(), number));
            assert!(is_there, "column {name:?} of a rollup's table was dropped or changed");
            self.get(NonZeroUsize::new(number as usize)?).map(|datum| T::of(datum))
        }
    }

    pub fn field<T: Field>(self, name: &CStr) -> T {
        self.maybe(name).unwrap_or_else(|| panic!("column {name:?} of a rollup's table is NULL"))
    }
}

impl Value<'_> for String {
    unsafe fn of(datum: Datum) -> Self {
        // SAFETY: it is a text.
        unsafe { varlena::lend(datum, text::held) }
    }
}

impl Value<'_> for pgrx::Uuid {
    unsafe fn of(datum: Datum) -> Self {
        // SAFETY: a uuid is 16 bytes, passed by reference.
        Self::from_bytes(unsafe { *datum.cast_mut_ptr() })
    }
}

/// # Safety
/// `array` is an array.
pub unsafe fn elements(array: Datum) -> (Oid, Vec<Option<Datum>>) {
    let (mut len, mut by_value, mut alignment) = (0, false, 0);
    let (mut values, mut nulls, mut count) = (std::ptr::null_mut(), std::ptr::null_mut(), 0);
    // SAFETY: by this function's contract. Both results have `count` places.
    unsafe {
        let array = varlena::flat(array).cast::<pg_sys::ArrayType>();
        let element = (*array).elemtype;
        pg_sys::get_typlenbyvalalign(element, &mut len, &mut by_value, &mut alignment);
        pg_sys::deconstruct_array(array, element, len.into(), by_value, alignment, &mut values, &mut nulls, &mut count);
        let places = slice(values, count as usize).iter().zip(slice(nulls, count as usize));
        (element, places.map(|(&value, &is_null)| (!is_null).then_some(value)).collect())
    }
}

impl<'call, T: Value<'call>> Value<'call> for Vec<Option<T>> {
    unsafe fn of(datum: Datum) -> Self {
        // SAFETY: it is an array of the type.
        unsafe { elements(datum).1.into_iter().map(|element| element.map(|element| T::of(element))).collect() }
    }
}

impl Value<'_> for Times {
    unsafe fn of(datum: Datum) -> Self {
        let (mut count, mut ranges) = (0, std::ptr::null_mut());
        // SAFETY: it is a tstzmultirange, which has `count` ranges, none empty.
        unsafe {
            let range_type = pg_sys::lookup_type_cache(pg_sys::TSTZRANGEOID, pg_sys::TYPECACHE_RANGE_INFO as i32);
            let set = varlena::flat(datum);
            pg_sys::ffi::pg_guard_ffi_boundary(|| multirange_deserialize(range_type, set, &mut count, &mut ranges));
            let edge = |bound: pg_sys::RangeBound, open: i64| match bound.infinite {
                true => open,
                false => <i64 as Word>::of(bound.val).saturating_add((bound.inclusive != bound.lower).into()),
            };
            let read = |&range: &*mut pg_sys::RangeType| {
                let (mut lower, mut upper) = Default::default();
                pg_sys::range_deserialize(range_type, range, &mut lower, &mut upper, &mut false);
                edge(lower, ALL_TIME.start)..edge(upper, ALL_TIME.end)
            };
            slice(ranges, count as usize).iter().map(read).collect()
        }
    }
}
