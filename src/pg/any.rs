//! An argument whose type is known only when it is called.

use super::call::Call;
use super::label::Labeller;
use super::memory::Context;
use super::value::{ForeignHasher, ValueHasher};
use super::varlena::Bytes;
use pgrx::pg_sys::{self, Datum, Oid};
use sketch_core::hash::{Hashed, Key};
use sketch_core::{Result, Vec};
use std::cell::RefMut;

/// A polymorphic argument, which may be NULL. What its type needs is worked out once, and kept in the call's cache.
#[derive(Clone, Copy)]
pub struct Any<'call> {
    call: Call<'call>,
    index: usize,
}

impl<'call> Any<'call> {
    /// # Safety
    /// Every `Any` of this function has the same type, and nothing else caches a hasher or a labeller for the call.
    #[inline(always)]
    pub unsafe fn new(call: Call<'call>, index: usize) -> Self {
        Self { call, index }
    }

    #[inline(always)]
    pub fn datum(self) -> Option<Datum> {
        self.call.get(self.index)
    }

    pub fn type_oid(self) -> Oid {
        self.call.arg_type(self.index)
    }

    /// `None` for NULL, and for a type that is not a varlena.
    pub fn bytes(self) -> Option<Bytes<'call>> {
        // SAFETY: a catalog look-up by value, which shows the datum to be a varlena.
        unsafe { self.datum().filter(|_| pg_sys::get_typlen(self.type_oid()) == -1).map(|datum| Bytes::new(datum)) }
    }

    #[inline(always)]
    fn hasher(self) -> Result<RefMut<'call, ValueHasher>> {
        self.call.cached(move |memory| ValueHasher::new(self.type_oid(), self.call.collation(), memory))
    }

    /// Its hash, unless it is NULL.
    #[inline(always)]
    pub fn hashed(self) -> Result<Option<Hashed>> {
        let mut hasher = self.hasher()?;
        match self.datum() {
            // SAFETY: the hasher was made for this type.
            Some(datum) => unsafe { hasher.hash(datum).map(Some) },
            None => Ok(None),
        }
    }

    /// Once it is hashed: the hashes that it would have if text in it were a `char(n)` that kept its padding.
    #[inline(always)]
    pub fn unpadded_hashes(self) -> Result<std::vec::Vec<Hashed>> {
        let mut hasher = self.hasher()?;
        // SAFETY: the hasher was made for this type.
        unsafe {
            let padded = self.datum().filter(|&datum| hasher.is_padded(datum));
            padded.map_or(Ok(std::vec::Vec::new()), |datum| hasher.unpadded_hashes(datum))
        }
    }

    /// As `hashed_in_place`, unless it has `unpadded_hashes`.
    #[inline(always)]
    pub fn only_hash_in_place(self) -> Option<Hashed> {
        // SAFETY: as for `hashed_in_place`.
        let is_padded =
            unsafe { self.call.already_cached::<ValueHasher>()?.try_borrow_unguarded().ok()?.is_padded(self.datum()?) };
        self.hashed_in_place().filter(|_| !is_padded)
    }

    /// As `hashed`, for a shortcut: `None` wherever that would take more than arithmetic.
    #[inline(always)]
    pub fn hashed_in_place(self) -> Option<Hashed> {
        let hasher = self.call.already_cached::<ValueHasher>()?;
        // SAFETY: the hasher was made for this type, and hashing in place borrows nothing from the cache.
        unsafe { hasher.try_borrow_unguarded().ok()?.hash_in_place(self.datum()?) }
    }

    /// As `hashed`, under a key.
    pub fn hashed_under(self, key: &Key) -> Result<Option<Hashed>> {
        let mut hasher = self.hasher()?;
        // SAFETY: the hasher was made for this type.
        self.datum().map(|datum| unsafe { hasher.hash_under(key, datum) }).transpose()
    }

    /// The hash that postgresql-hll gives it, unless it is NULL.
    #[inline(always)]
    pub fn foreign_hash(self, seed: i32) -> Result<Option<i64>> {
        let mut hasher = self.call.cached(|memory| Ok(ForeignHasher::new(self.type_oid(), memory)))?;
        // SAFETY: the hasher was made for this type.
        Ok(self.datum().map(|datum| unsafe { hasher.hash(datum, seed) }))
    }

    /// Lends `read` its canonical encoding, unless it is NULL.
    #[inline(always)]
    pub fn with_canonical<R>(self, read: impl FnOnce(&[u8]) -> R) -> Result<Option<R>> {
        let mut hasher = self.hasher()?;
        // SAFETY: the hasher was made for this type.
        self.datum().map(|datum| unsafe { hasher.canonical(datum) }.map(read)).transpose()
    }

    #[inline(always)]
    pub fn labeller(self) -> Result<Labeller> {
        Ok(*self.call.cached(move |_| Ok(Labeller::new(self.type_oid())))?)
    }

    /// Lends `read` the raw form of a value that is not NULL.
    #[inline(always)]
    pub fn with_raw<R>(self, read: impl FnOnce(&[u8]) -> Result<R>) -> Result<R> {
        // SAFETY: the labeller was made for this type.
        unsafe { self.labeller()?.with_raw(self.datum().expect("the value is not NULL"), read) }
    }

    /// The UTF-8 text of a value that is not NULL.
    pub fn text(self) -> Result<Vec<u8, Context>> {
        let (labeller, mut text) = (self.labeller()?, Vec::new_in(Context::current()));
        self.with_raw(|raw| {
            // SAFETY: the bytes are from this labeller's `with_raw`.
            unsafe { labeller.with_writer(|write_text| write_text(raw, &mut text)) };
            Ok(text)
        })
    }
}
