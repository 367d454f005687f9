//! From the caller's argument, a value or a row, to the values of all of an index's keys.

use std::num::NonZeroUsize;

use pgrx::PgSqlErrorCode;
use pgrx::pg_sys::{self, Datum, Oid};

use super::convert::Conversion;
use super::definition::Key;
use crate::pg::error::raise_with;
use crate::pg::memory::Arena;
use crate::pg::names::type_name;
use crate::pg::tuple::{Tuple, composite};

pub struct Probe {
    pub values: Vec<Datum>,
    pub nulls: Vec<bool>,
    /// The type and modifier that the conversions were made for.
    given: (Oid, i32),
    conversions: Vec<Conversion>,
    row: Option<Row>,
    memory: Option<Arena>,
}

/// A row type, and the numbers of those of its fields that have not been dropped.
struct Row {
    fields: pg_sys::TupleDesc,
    live: Vec<NonZeroUsize>,
}

impl Probe {
    pub fn new(keys: &[Key]) -> Probe {
        Probe {
            values: vec![Datum::null(); keys.len()],
            nulls: vec![true; keys.len()],
            given: (Oid::INVALID, -1),
            conversions: Vec::new(),
            row: None,
            memory: None,
        }
    }

    /// A named row type can be altered between statements.
    pub fn outlasts_statement(&self) -> bool {
        self.row.is_none() || self.given.0 == pg_sys::RECORDOID
    }

    /// # Safety
    /// `argument` is of type `oid`, and `keys` are those that this was made for.
    pub unsafe fn set(&mut self, keys: &[Key], argument: Option<Datum>, oid: Oid) {
        // SAFETY: the caller's promise.
        unsafe {
            if let [_] = keys {
                if self.given.0 != oid {
                    self.prepare(keys, &[oid]);
                    self.given.0 = oid;
                }
                self.store(0, argument);
            } else if let Some(row) = argument {
                self.set_row(keys, row, oid);
            } else {
                self.nulls.fill(true);
            }
        }
    }

    unsafe fn set_row(&mut self, keys: &[Key], row: Datum, oid: Oid) {
        // SAFETY: the datum is read as a row only if its type is one. A row names its own type.
        unsafe {
            if self.row.is_none() && !pg_sys::type_is_rowtype(oid) {
                wrong_shape(keys.len(), format!("of type {}", type_name(oid)));
            }
            let (header, named) = composite(row);
            if self.given != named {
                self.prepare_row(keys, named.0, named.1);
            }
            for key in 0..keys.len() {
                let row = self.row.as_ref().expect("prepared above");
                self.store(key, Tuple::new(header, row.fields).get(row.live[key]));
            }
        }
    }

    fn prepare_row(&mut self, keys: &[Key], oid: Oid, typmod: i32) {
        *self = Probe::new(keys);
        let memory = self.memory();
        // SAFETY: the type is a row type.
        let (fields, live, types): (_, Vec<_>, Vec<_>) = unsafe {
            let fields = memory.enter(|| pg_sys::lookup_rowtype_tupdesc_copy(oid, typmod));
            let shape = pgrx::PgTupleDesc::from_pg_unchecked(fields);
            let live = shape.iter().enumerate().filter(|(_, field)| !field.attisdropped);
            let (live, types) = live.map(|(place, it)| (NonZeroUsize::MIN.saturating_add(place), it.atttypid)).unzip();
            (fields, live, types)
        };
        if types.len() != keys.len() {
            wrong_shape(keys.len(), format!("a row of {}", types.len()));
        }
        self.prepare(keys, &types);
        (self.given, self.row) = ((oid, typmod), Some(Row { fields, live }));
    }

    fn memory(&mut self) -> &Arena {
        // SAFETY: only this probe's own fields point into it.
        self.memory.get_or_insert_with(|| unsafe { Arena::for_session() })
    }

    fn prepare(&mut self, keys: &[Key], types: &[Oid]) {
        let prepare = |(key, &oid)| match Conversion::is_needless(key, oid) {
            true => Conversion::default(),
            false => self.memory().enter(|| Conversion::new(key, oid)),
        };
        self.conversions = keys.iter().zip(types).map(prepare).collect();
    }

    unsafe fn store(&mut self, key: usize, given: Option<Datum>) {
        // SAFETY: the conversion was made for the type of `given`.
        let value = unsafe { self.conversions[key].apply(given) };
        (self.values[key], self.nulls[key]) = (value.unwrap_or(Datum::null()), value.is_none());
    }
}

fn wrong_shape(keys: usize, given: String) -> ! {
    raise_with(
        PgSqlErrorCode::ERRCODE_DATATYPE_MISMATCH,
        format!("the index has {keys} keys, but the value to look up is {given}"),
        "Pass a row with a field for each key, in the index's order, such as (tenant, name).",
    )
}
