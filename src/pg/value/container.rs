//! Canonical encodings of arrays, ranges and rows, through those of their members.

use super::{Encoder, Encoding, resolve};
use crate::pg::memory::Context;
use crate::pg::tuple::{Tuple, composite};
use crate::pg::varlena::flat;
use pgrx::pg_sys::{self, Datum, Oid};
use sketch_core::{Append, Memory, Result, Vec};
use std::ffi::c_char;
use std::ptr::null_mut;
use std::slice::from_raw_parts;

pub struct Array {
    pub element: Encoder,
    element_type: Oid,
    len: i16,
    by_value: bool,
    alignment: c_char,
}

impl Array {
    pub fn new(element_type: Oid, element: Encoder) -> Self {
        let mut array = Self { element, element_type, len: 0, by_value: false, alignment: 0 };
        // SAFETY: a catalog look-up into three live fields.
        unsafe {
            pg_sys::get_typlenbyvalalign(element_type, &mut array.len, &mut array.by_value, &mut array.alignment)
        };
        array
    }

    /// # Safety
    /// `datum` is an array of this element type.
    pub unsafe fn encode(&mut self, datum: Datum, out: &mut Encoding, depth: usize) -> Result<()> {
        let (mut values, mut nulls, mut count) = (null_mut(), null_mut(), 0);
        // SAFETY: a flat array's lengths and lower bounds follow its header, and it has `count` elements.
        unsafe {
            let array = flat(datum).cast::<pg_sys::ArrayType>();
            let Self { element_type, len, by_value, alignment, .. } = *self;
            pg_sys::deconstruct_array(
                array,
                element_type,
                len.into(),
                by_value,
                alignment,
                &mut values,
                &mut nulls,
                &mut count,
            );
            let dimensions = (*array).ndim as usize;
            out.bytes.push(dimensions as u8);
            from_raw_parts(array.add(1).cast::<i32>(), 2 * dimensions)
                .iter()
                .for_each(|n| out.bytes.append_slice(&n.to_le_bytes()));
            if count == 0 && self.element.is_anonymous {
                return Err(resolve::fields_unknown("is missing from an empty array"));
            }
            let mut first_class = None;
            for index in 0..count as usize {
                Context::allow_cancel();
                self.element.encode_member((!*nulls.add(index)).then(|| *values.add(index)), out, depth)?;
                if self.element.is_anonymous && self.element.class() != *first_class.get_or_insert(self.element.class())
                {
                    return Err(resolve::fields_unknown("differs from the others in its array"));
                }
            }
        }
        Ok(())
    }
}

unsafe extern "C-unwind" {
    fn multirange_deserialize(
        range_type: *mut pg_sys::TypeCacheEntry,
        multirange: *const pg_sys::varlena,
        count: *mut i32,
        ranges: *mut *mut *mut pg_sys::RangeType,
    );
}

pub struct Range {
    pub bound: Encoder,
    range_type: *mut pg_sys::TypeCacheEntry,
    is_multirange: bool,
}

impl Range {
    pub fn new(declared: Oid, is_multirange: bool, memory: Context, depth: usize) -> Result<Self> {
        // SAFETY: type cache entries last as long as the backend, and the flags fill the fields that are read.
        unsafe {
            let range = if is_multirange { pg_sys::get_multirange_range(declared) } else { declared };
            let range_type = pg_sys::lookup_type_cache(range, pg_sys::TYPECACHE_RANGE_INFO as i32);
            let subtype = (*(*range_type).rngelemtype).type_id;
            let usual_order = (*pg_sys::lookup_type_cache(subtype, pg_sys::TYPECACHE_CMP_PROC as i32)).cmp_proc;
            // An operator class of the range's own may have another idea of equality.
            if (*range_type).rng_cmp_proc_finfo.fn_oid != usual_order {
                return Err(resolve::unsupported(declared));
            }
            Ok(Self {
                bound: resolve::encoder(subtype, (*range_type).rng_collation, memory, depth)?,
                range_type,
                is_multirange,
            })
        }
    }

    /// # Safety
    /// `datum` is a value of this range or multirange type.
    pub unsafe fn encode(&mut self, datum: Datum, out: &mut Encoding, depth: usize) -> Result<()> {
        // SAFETY: the value is detoasted, and a multirange gives `count` ranges.
        unsafe {
            let value = flat(datum);
            if !self.is_multirange {
                return self.encode_range(value.cast(), out, depth);
            }
            let (range_type, mut count, mut ranges) = (self.range_type, 0, null_mut());
            pg_sys::ffi::pg_guard_ffi_boundary(|| multirange_deserialize(range_type, value, &mut count, &mut ranges));
            (0..count as usize).try_for_each(|index| self.encode_range(*ranges.add(index), out, depth))
        }
    }

    unsafe fn encode_range(&mut self, range: *const pg_sys::RangeType, out: &mut Encoding, depth: usize) -> Result<()> {
        let (mut lower, mut upper, mut is_empty) =
            (pg_sys::RangeBound::default(), pg_sys::RangeBound::default(), false);
        // SAFETY: the caller passes a detoasted range, whose finite bounds are of the subtype.
        unsafe {
            pg_sys::range_deserialize(self.range_type, range, &mut lower, &mut upper, &mut is_empty);
            for bound in [lower, upper].iter().filter(|_| !is_empty) {
                out.bytes.push(bound.inclusive.into());
                self.bound.encode_member((!bound.infinite).then_some(bound.val), out, depth)?;
            }
        }
        Ok(())
    }
}

pub struct Row {
    /// `None` for a dropped column.
    pub fields: Vec<Option<Encoder>, Context>,
    described: (Oid, i32),
    shape: pg_sys::TupleDesc,
    /// For a named type, its cache entry and the version of it that `shape` was copied from.
    version: Option<(*mut pg_sys::TypeCacheEntry, u64)>,
    values: Vec<Datum, Context>,
    nulls: Vec<bool, Context>,
}

impl Row {
    pub fn new(type_oid: Oid, memory: Context, depth: usize) -> Result<Self> {
        let mut row = Self {
            fields: Vec::new_in(memory),
            described: (Oid::INVALID, -1),
            shape: null_mut(),
            version: None,
            values: Vec::new_in(memory),
            nulls: Vec::new_in(memory),
        };
        if type_oid != pg_sys::RECORDOID {
            row.describe((type_oid, -1), depth)?;
        }
        Ok(row)
    }

    fn describe(&mut self, (type_oid, typmod): (Oid, i32), depth: usize) -> Result<()> {
        let memory = *self.fields.allocator();
        self.described = (Oid::INVALID, -1);
        self.fields.clear();
        // SAFETY: the descriptor is this row's own copy, and type cache entries last as long as the backend.
        let shape = unsafe {
            if !self.shape.is_null() {
                pg_sys::FreeTupleDesc(std::mem::replace(&mut self.shape, null_mut()));
            }
            self.shape = memory.enter(|| pg_sys::lookup_rowtype_tupdesc_copy(type_oid, typmod));
            self.version = (type_oid != pg_sys::RECORDOID).then(|| {
                let entry = pg_sys::lookup_type_cache(type_oid, pg_sys::TYPECACHE_TUPDESC as i32);
                (entry, (*entry).tupDesc_identifier)
            });
            pgrx::PgTupleDesc::from_pg_unchecked(self.shape)
        };
        for field in shape.iter() {
            let encoder =
                (!field.attisdropped).then(|| resolve::encoder(field.atttypid, field.attcollation, memory, depth));
            self.fields.push(encoder.transpose()?);
        }
        self.values.resize(self.fields.len(), Datum::null());
        self.nulls.resize(self.fields.len(), false);
        self.described = (type_oid, typmod);
        Ok(())
    }

    /// # Safety
    /// `datum` is a row.
    pub unsafe fn encode(&mut self, datum: Datum, out: &mut Encoding, depth: usize) -> Result<()> {
        // SAFETY: a row's header names its type, and the row is taken apart by that type's current descriptor.
        unsafe {
            let (header, described) = composite(datum);
            let was_altered = self.version.is_some_and(|(entry, version)| (*entry).tupDesc_identifier != version);
            if described != self.described || was_altered {
                self.describe(described, depth)?;
                out.has_new_class = true;
            }
            Tuple::new(header, self.shape).get_all(&mut self.values, &mut self.nulls);
            for ((field, &value), &is_null) in self.fields.iter_mut().zip(&self.values).zip(&self.nulls) {
                if let Some(field) = field {
                    field.encode_member((!is_null).then_some(value), out, depth)?;
                }
            }
        }
        Ok(())
    }
}
