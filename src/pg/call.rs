//! One call from SQL: its cache, its aggregate's memory and its result.

use super::error::{guard, raise};
use super::memory::Context;
use pgrx::PgMemoryContexts;
use pgrx::pg_sys::{self, Datum, Oid};
use sketch_core::{Error, Fault, Result};
use std::any::TypeId;
use std::cell::{RefCell, RefMut};
use std::marker::PhantomData;

/// `None` is SQL's NULL.
pub type Returned = Result<Option<Datum>>;

/// A live call. Nothing that it lends outlasts it.
#[derive(Clone, Copy)]
pub struct Call<'call>(pg_sys::FunctionCallInfo, PhantomData<&'call ()>);

/// A link in the list that hangs from `fn_extra`.
#[repr(C)]
struct Cached<T> {
    kind: TypeId,
    next: *mut Cached<()>,
    value: RefCell<T>,
}

impl<'call> Call<'call> {
    /// # Safety
    /// `fcinfo` is the function manager's, and PostgreSQL is the caller.
    #[inline(always)]
    pub unsafe fn new(fcinfo: &'call pg_sys::FunctionCallInfo) -> Self {
        Self(*fcinfo, PhantomData)
    }

    /// # Safety
    /// As for `guard`.
    #[inline(never)]
    pub unsafe fn answer(self, body: impl FnOnce(Self) -> Returned) -> Datum {
        // SAFETY: by this function's contract, and the call is live.
        unsafe {
            guard(
                #[inline(always)]
                move || match body(self) {
                    Ok(Some(datum)) => datum,
                    Ok(None) => pgrx::pg_return_null(self.0),
                    Err(error) => raise(error),
                },
            )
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

    /// An argument whose place varies. `None` for NULL, and for one that this form of the function lacks.
    #[inline(always)]
    pub fn get<T: Word>(self, index: usize) -> Option<T> {
        if index >= self.arity() {
            return None;
        }
        // SAFETY: `nargs` arguments follow the struct.
        let argument = unsafe { (&raw const (*self.0).args).cast::<pg_sys::NullableDatum>().add(index).read() };
        (!argument.isnull).then(|| T::of(argument.value))
    }

    /// A parameter, which may be left out but not NULL.
    #[inline(always)]
    pub fn parameter<T: Word>(self, index: usize, name: &str) -> Result<Option<T>> {
        match self.get(index) {
            None if index < self.arity() => Err(null_parameter(name)),
            value => Ok(value),
        }
    }

    /// Invalid unless the function was called from a query.
    pub fn arg_type(self, index: usize) -> Oid {
        // SAFETY: the call is live.
        unsafe { pg_sys::get_fn_expr_argtype((*self.0).flinfo, index as i32) }
    }

    pub fn collation(self) -> Oid {
        // SAFETY: the call is live.
        unsafe { (*self.0).fncollation }
    }

    /// The `T` of this place in the query, made by its first call with memory that lasts as long as the query.
    /// It is dropped when that memory is reset, after any child context has gone, so it cannot hold an `Arena` there.
    #[inline(always)]
    pub fn cached<T: 'static>(self, make: impl FnOnce(Context) -> Result<T>) -> Result<RefMut<'call, T>> {
        Ok(self.already_cached().map_or_else(|| self.cache(make), Ok)?.borrow_mut())
    }

    #[inline(always)]
    pub fn already_cached<T: 'static>(self) -> Option<&'call RefCell<T>> {
        // SAFETY: only `cache` writes `fn_extra`, and a link's `kind` says what follows its head.
        unsafe {
            let mut link = (*(*self.0).flinfo).fn_extra.cast::<Cached<()>>();
            while !link.is_null() {
                if (*link).kind == TypeId::of::<T>() {
                    return Some(&(*link.cast::<Cached<T>>()).value);
                }
                link = (*link).next;
            }
        }
        None
    }

    #[cold]
    #[inline(never)]
    fn cache<T: 'static>(self, make: impl FnOnce(Context) -> Result<T>) -> Result<&'call RefCell<T>> {
        // SAFETY: the call is live, and `fn_mcxt` lasts as long as `fn_extra`.
        unsafe {
            let function = (*self.0).flinfo;
            let value = RefCell::new(make(Context::from_raw((*function).fn_mcxt))?);
            let link = Cached { kind: TypeId::of::<T>(), next: (*function).fn_extra.cast(), value };
            let link = PgMemoryContexts::For((*function).fn_mcxt).leak_and_drop_on_delete(link);
            (*function).fn_extra = link.cast();
            Ok(&(*link).value)
        }
    }

    /// An aggregate's state, or for its first row a new one in its memory, where hash aggregation counts it.
    #[inline(always)]
    pub fn state_or<T: 'static>(
        self,
        state: Option<&'call mut T>,
        make: impl FnOnce(Context) -> Result<T>,
    ) -> Result<&'call mut T> {
        state.map_or_else(|| self.new_state(make), Ok)
    }

    #[inline(never)]
    fn new_state<T: 'static>(self, make: impl FnOnce(Context) -> Result<T>) -> Result<&'call mut T> {
        let mut memory = std::ptr::null_mut();
        // SAFETY: the call is live, and an aggregate's memory outlasts each call of its functions.
        unsafe {
            assert!(pg_sys::AggCheckCallContext(self.0, &mut memory) != 0, "not called as an aggregate");
            let memory = Context::from_raw(memory);
            Ok(&mut *memory.keep(make(memory)?))
        }
    }
}

/// A type that is passed by value, so that any datum can be read as one.
pub trait Word {
    fn of(datum: Datum) -> Self;
}

macro_rules! words {
    ($($type:ty => |$bits:ident| $read:expr;)*) => {$(
        impl Word for $type {
            #[inline(always)]
            fn of(datum: Datum) -> Self {
                let $bits = datum.value();
                $read
            }
        }
    )*};
}

words! {
    bool => |bits| bits != 0;
    i32 => |bits| bits as i32;
    i64 => |bits| bits as i64;
    f64 => |bits| f64::from_bits(bits as u64);
    Oid => |bits| Oid::from(bits as u32);
}

impl Word for Datum {
    #[inline(always)]
    fn of(datum: Datum) -> Self {
        datum
    }
}

/// The result of a transition function.
#[inline(always)]
pub fn pointer<T>(state: &mut T) -> Returned {
    Ok(Some(Datum::from(std::ptr::from_mut(state))))
}

/// A result that is passed by reference.
pub fn boxed<T>(value: T) -> Returned {
    Ok(Some(Datum::from(Context::current().keep(value))))
}

pub fn jsonb(text: &str) -> Option<Datum> {
    let text = std::ffi::CString::new(text).expect("JSON holds no NUL");
    // SAFETY: jsonb_in takes one cstring, and keeps no pointer to it.
    unsafe { pgrx::direct_function_call_as_datum(pg_sys::jsonb_in, &[Some(Datum::from(text.as_ptr()))]) }
}

#[cold]
pub fn null_parameter(name: &str) -> Error {
    Error::new(Fault::BadParameter, format!("{name} must not be NULL")).hint("Leave it out to get the default.")
}
