//! One call from SQL: its arguments, its cache and its result.

use super::error::raise;
use super::label::Labeller;
use super::memory::Context;
use super::toast::Toasted;
use super::value::{ForeignHasher, ValueHasher};
use super::varlena;
use pgrx::pg_sys::{self, Datum};
use sketch_core::hash::{Hashed, Key};
use sketch_core::{Error, Fault, Result};
use std::any::TypeId;
use std::ffi::CStr;

/// `None` is SQL's NULL.
pub type Returned = Result<Option<Datum>>;

/// Exports functions for `sql/` to declare, each as `pg_sketch_<name>`. The prefix keeps them apart from
/// postgresql-hll's, since a backend's libraries share one namespace.
///
/// In `fn name(call) unless [shortcut] { .. }`, the shortcut may answer first, outside the guard that turns unwinding
/// into errors. It saves two stack frames a row, and must neither panic nor call into PostgreSQL.
macro_rules! sql_function {
    ($($(#[$attribute:meta])* fn $name:ident($call:pat_param) $(unless [$shortcut:expr])? $body:block)*) => {$(
        const _: () = {
            #[unsafe(export_name = concat!("pg_finfo_pg_sketch_", stringify!($name)))]
            extern "C" fn info() -> &'static pgrx::pg_sys::Pg_finfo_record {
                &pgrx::pg_sys::Pg_finfo_record { api_version: 1 }
            }

            #[inline(always)]
            $(#[$attribute])*
            fn body($call: $crate::pg::call::Call) -> $crate::pg::call::Returned $body

            #[unsafe(export_name = concat!("pg_sketch_", stringify!($name)))]
            unsafe extern "C-unwind" fn entry(fcinfo: pgrx::pg_sys::FunctionCallInfo) -> pgrx::pg_sys::Datum {
                // SAFETY: only PostgreSQL's function manager calls this symbol.
                let call = unsafe { $crate::pg::call::Call::new(fcinfo) };
                $(if let Some(answer) = $shortcut(call) {
                    return answer;
                })?
                call.answer(body)
            }
        };
    )*};
}

/// A live call. Its readers trust that the function's declaration in `sql/` gives each argument the type that they
/// read it as; only a superuser can declare it otherwise.
#[derive(Clone, Copy)]
pub struct Call(pg_sys::FunctionCallInfo);

/// A link in the list that hangs from `fn_extra`.
#[repr(C)]
struct Cached<T> {
    kind: TypeId,
    next: *mut Cached<()>,
    value: T,
}

impl Call {
    /// # Safety
    /// `fcinfo` is the function manager's, and PostgreSQL is the caller.
    #[inline(always)]
    pub unsafe fn new(fcinfo: pg_sys::FunctionCallInfo) -> Self {
        Self(fcinfo)
    }

    #[inline(never)]
    pub fn answer(self, body: impl FnOnce(Self) -> Returned) -> Datum {
        let fcinfo = self.0;
        // SAFETY: this is the boundary with C, where the guard turns unwinding into an error.
        unsafe {
            pg_sys::panic::pgrx_extern_c_guard(move || match body(Self(fcinfo)) {
                Ok(Some(datum)) => datum,
                Ok(None) => pgrx::pg_return_null(fcinfo),
                Err(error) => raise(error),
            })
        }
    }

    #[inline(always)]
    pub fn raw(self) -> pg_sys::FunctionCallInfo {
        self.0
    }

    #[inline(always)]
    pub fn arity(self) -> usize {
        // SAFETY: the call is live.
        unsafe { (*self.0).nargs as usize }
    }

    /// `None` for NULL, and for an argument that this form of the function lacks.
    #[inline(always)]
    pub fn datum(self, index: usize) -> Option<Datum> {
        if index >= self.arity() {
            return None;
        }
        // SAFETY: `nargs` arguments follow the struct.
        let argument = unsafe { (&raw const (*self.0).args).cast::<pg_sys::NullableDatum>().add(index).read() };
        (!argument.isnull).then_some(argument.value)
    }

    /// An argument of a STRICT function.
    #[inline(always)]
    pub fn required(self, index: usize) -> Datum {
        self.datum(index).expect("the function is declared STRICT")
    }

    /// A parameter, which may be left out but not NULL.
    #[inline(always)]
    pub fn parameter(self, index: usize, name: &str) -> Result<Option<Datum>> {
        match self.datum(index) {
            None if index < self.arity() => Err(null_parameter(name)),
            datum => Ok(datum),
        }
    }

    pub fn arg_type(self, index: usize) -> pg_sys::Oid {
        // SAFETY: the call is live.
        unsafe { pg_sys::get_fn_expr_argtype((*self.raw()).flinfo, index as i32) }
    }

    /// Lends a varlena argument's bytes to `read`, unless it is NULL.
    #[inline(always)]
    pub fn with_bytes<R>(self, index: usize, read: impl FnOnce(&[u8]) -> Result<R>) -> Result<Option<R>> {
        // SAFETY: the argument is declared as a varlena type.
        self.datum(index).map(|datum| unsafe { varlena::lend(datum, read) }).transpose()
    }

    /// A varlena argument's bytes, for a shortcut: `None` if they would need detoasting.
    #[inline(always)]
    pub fn bytes_in_place(&self, index: usize) -> Option<&[u8]> {
        // SAFETY: the argument is declared as a varlena type.
        unsafe { varlena::in_place(self.datum(index)?) }
    }

    /// A varlena argument, if it is stored out of line.
    #[inline(always)]
    pub fn toasted(self, index: usize) -> Option<Toasted> {
        // SAFETY: the argument is declared as a varlena type.
        self.datum(index).and_then(|datum| unsafe { Toasted::of(datum) })
    }

    pub fn cstring(&self, index: usize) -> &CStr {
        // SAFETY: the argument is declared as cstring.
        unsafe { CStr::from_ptr(self.required(index).cast_mut_ptr()) }
    }

    /// Consumes the message that a receive function is given.
    pub fn received(&self) -> &[u8] {
        // SAFETY: a receive function's first argument is a StringInfo.
        unsafe {
            let message = self.required(0).cast_mut_ptr::<pg_sys::StringInfoData>();
            let len = (*message).len - (*message).cursor;
            std::slice::from_raw_parts(pg_sys::pq_getmsgbytes(message, len).cast(), len as usize)
        }
    }

    /// The numbers that a typmod input function is given.
    pub fn type_modifiers(&self) -> &[i32] {
        let mut count = 0;
        // SAFETY: such a function's argument is a cstring[], and the result has `count` numbers.
        unsafe {
            let array = pg_sys::pg_detoast_datum(self.required(0).cast_mut_ptr());
            let numbers = pg_sys::ArrayGetIntegerTypmods(array.cast(), &mut count);
            std::slice::from_raw_parts(numbers, count as usize)
        }
    }

    /// The `T` of this place in the query, made by its first call in memory that lasts as long as the query.
    /// It is never dropped, and the reference must not be held past this call.
    #[inline(always)]
    pub fn cached<T: 'static>(self, make: impl FnOnce(Context) -> Result<T>) -> Result<&'static mut T> {
        self.already_cached().map_or_else(|| self.cache(make), Ok)
    }

    #[inline(always)]
    pub fn already_cached<T: 'static>(self) -> Option<&'static mut T> {
        // SAFETY: only `cache` writes `fn_extra`, and a link's `kind` says what follows its head.
        unsafe {
            let mut link = (*(*self.0).flinfo).fn_extra.cast::<Cached<()>>();
            while !link.is_null() {
                if (*link).kind == TypeId::of::<T>() {
                    return Some(&mut (*link.cast::<Cached<T>>()).value);
                }
                link = (*link).next;
            }
        }
        None
    }

    #[cold]
    #[inline(never)]
    fn cache<T: 'static>(self, make: impl FnOnce(Context) -> Result<T>) -> Result<&'static mut T> {
        // SAFETY: the call is live, and `fn_mcxt` lasts as long as `fn_extra`.
        unsafe {
            let function = (*self.0).flinfo;
            let memory = Context((*function).fn_mcxt);
            let value = make(memory)?;
            let link =
                &raw mut *memory.keep(Cached { kind: TypeId::of::<T>(), next: (*function).fn_extra.cast(), value });
            (*function).fn_extra = link.cast();
            Ok(&mut (*link).value)
        }
    }

    /// The hasher for this call's one polymorphic argument.
    #[inline(always)]
    pub fn hasher(self, index: usize) -> Result<&'static mut ValueHasher> {
        // SAFETY: the call is live.
        self.cached(move |memory| ValueHasher::new(self.arg_type(index), unsafe { (*self.0).fncollation }, memory))
    }

    /// The hash of this call's one polymorphic argument, unless it is NULL.
    #[inline(always)]
    pub fn hashed(self, index: usize) -> Result<Option<Hashed>> {
        let hasher = self.hasher(index)?;
        match self.datum(index) {
            // SAFETY: the hasher was made for this argument's type.
            Some(datum) => unsafe { hasher.hash(datum).map(Some) },
            None => Ok(None),
        }
    }

    /// As `hashed`, for a shortcut: `None` wherever that would take more than arithmetic.
    #[inline(always)]
    pub fn hashed_in_place(self, index: usize) -> Option<Hashed> {
        // SAFETY: the hasher was made for this argument's type.
        unsafe { self.already_cached::<ValueHasher>()?.hash_in_place(self.datum(index)?) }
    }

    /// As `hashed`, under a key.
    pub fn hashed_under(self, key: &Key, index: usize) -> Result<Option<Hashed>> {
        let hasher = self.hasher(index)?;
        // SAFETY: the hasher was made for this argument's type.
        self.datum(index).map(|datum| unsafe { hasher.hash_under(key, datum) }).transpose()
    }

    /// The hash that postgresql-hll gives this call's one polymorphic argument, which is not NULL.
    #[inline(always)]
    pub fn foreign_hash(self, index: usize, seed: i32) -> Result<i64> {
        let hasher = self.cached(|memory| Ok(ForeignHasher::new(self.arg_type(index), memory)))?;
        // SAFETY: the hasher was made for this argument's type.
        Ok(unsafe { hasher.hash(self.required(index), seed) })
    }

    /// The canonical encoding of this call's one polymorphic argument, unless it is NULL. The next call overwrites it.
    #[inline(always)]
    pub fn canonical(self, index: usize) -> Result<Option<&'static [u8]>> {
        let hasher = self.hasher(index)?;
        // SAFETY: the hasher was made for this argument's type.
        self.datum(index).map(|datum| unsafe { hasher.canonical(datum) }).transpose()
    }

    pub fn labeller(self, index: usize) -> Result<&'static mut Labeller> {
        self.cached(|_| Ok(Labeller::new(self.arg_type(index))))
    }

    /// Lends `read` the raw form of this call's one polymorphic argument, which is not NULL.
    #[inline(always)]
    pub fn with_raw<R>(self, index: usize, read: impl FnOnce(&[u8]) -> Result<R>) -> Result<R> {
        // SAFETY: the labeller was made for this argument's type.
        unsafe { self.labeller(index)?.with_raw(self.required(index), read) }
    }

    pub fn sketch_hash(self, index: usize) -> Hashed {
        // SAFETY: the argument is declared as sketch_hash.
        unsafe { self.required(index).cast_mut_ptr::<Hashed>().read_unaligned() }
    }

    /// An aggregate's state, unless it is NULL. The reference must not be held past this call.
    #[inline(always)]
    pub fn state<T>(self, index: usize) -> Option<&'static mut T> {
        // SAFETY: every function of one aggregate is declared over the same state, and none keeps a reference to it.
        self.datum(index).map(|datum| unsafe { &mut *datum.cast_mut_ptr() })
    }

    /// The first argument's state, or a new one in the aggregate's memory, where hash aggregation counts it.
    #[inline(always)]
    pub fn state_or<T: 'static>(self, make: impl FnOnce(Context) -> Result<T>) -> Result<&'static mut T> {
        self.state(0).map_or_else(|| self.new_state(make), Ok)
    }

    #[inline(never)]
    fn new_state<T: 'static>(self, make: impl FnOnce(Context) -> Result<T>) -> Result<&'static mut T> {
        let mut memory = std::ptr::null_mut();
        // SAFETY: the call is live.
        assert!(unsafe { pg_sys::AggCheckCallContext(self.0, &mut memory) } != 0, "not called as an aggregate");
        Ok(Context(memory).keep(make(Context(memory))?))
    }
}

/// The result of a transition function.
#[inline(always)]
pub fn pointer<T>(state: &mut T) -> Returned {
    Ok(Some(Datum::from(std::ptr::from_mut(state))))
}

#[inline(always)]
pub fn float8(datum: Datum) -> f64 {
    f64::from_bits(datum.value() as u64)
}

pub fn jsonb(text: &str) -> Option<Datum> {
    let text = std::ffi::CString::new(text).expect("JSON holds no NUL");
    // SAFETY: jsonb_in takes one cstring, and keeps no pointer to it.
    unsafe { pgrx::direct_function_call_as_datum(pg_sys::jsonb_in, &[Some(Datum::from(text.as_ptr()))]) }
}

#[cold]
fn null_parameter(name: &str) -> Error {
    Error::new(Fault::BadParameter, format!("{name} must not be NULL")).hint("Leave it out to get the default.")
}
