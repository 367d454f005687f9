//! Exporting Rust functions to SQL, with typed arguments.

use super::any::Any;
use super::call::{Call, Word};
use super::varlena::{self, Bytes};
use pgrx::FromDatum;
use pgrx::pg_sys::{self, Datum, Oid};
use sketch_core::hash::Hashed;
use std::ffi::CStr;

/// Exports functions for `sql/` to declare, each as `pg_sketch_<name>`. The prefix keeps them apart from
/// postgresql-hll's, since a backend's libraries share one namespace. Write `fn name(call, first: A, ..) { .. }`, or
/// `name = function;` for one that is defined elsewhere.
///
/// All trust in `sql/` lies here: its declaration must give each argument a type that the signature may read it as,
/// and the result the type of the datum returned. Only a superuser can declare it otherwise.
///
/// In `fn name(..) unless [shortcut] { .. }`, the shortcut may answer first. It takes arguments likewise, and saves
/// the common row the body's large stack frame.
macro_rules! sql_function {
    ($(
        $(#[$attribute:meta])*
        fn $name:ident($call:pat_param $(, $argument:tt: $type:ty)*) $(unless [$shortcut:expr])? $body:block
    )*) => {$(
        const _: () = {
            #[inline(always)]
            #[allow(clippy::too_many_arguments, reason = "they are those of the SQL function")]
            $(#[$attribute])*
            fn body($call: $crate::pg::call::Call $(, $argument: $type)*) -> $crate::pg::call::Returned $body

            sql_function! { $name $(unless [$shortcut])? = body; }
        };
    )*};
    ($($name:ident $(unless [$shortcut:expr])? = $function:expr;)*) => {$(
        // SAFETY: only the function manager calls this symbol, with the arguments that `sql/` declares. The
        // shortcut's are gone before the function's are read.
        entry_point!(concat!("pg_sketch_", stringify!($name)), |fcinfo| unsafe {
            use $crate::pg::function::Function;
            let call = $crate::pg::call::Call::new(&fcinfo);
            $(if let Some(answer) = $crate::pg::error::guard(#[inline(always)] move || $shortcut.apply(call)) {
                return answer;
            })?
            call.answer(#[inline(always)] |call| $function.apply(call))
        });
    )*};
}

/// Exports a symbol with PostgreSQL's version-1 calling convention.
macro_rules! entry_point {
    ($symbol:expr, |$fcinfo:ident| $body:expr) => {
        const _: () = {
            #[unsafe(export_name = concat!("pg_finfo_", $symbol))]
            extern "C" fn info() -> &'static pgrx::pg_sys::Pg_finfo_record {
                &pgrx::pg_sys::Pg_finfo_record { api_version: 1 }
            }

            #[unsafe(export_name = $symbol)]
            unsafe extern "C-unwind" fn entry($fcinfo: pgrx::pg_sys::FunctionCallInfo) -> pgrx::pg_sys::Datum {
                $body
            }
        };
    };
}

/// Calls one of the extension's SQL functions that never returns NULL, unless this release of the catalog lacks it.
/// It checks no rights.
///
/// # Safety
/// Each value is of the type beside it.
pub unsafe fn call_named([schema, name]: [&CStr; 2], arguments: &[(Oid, Datum)]) -> Option<Datum> {
    let types: Vec<_> = arguments.iter().map(|&(type_oid, _)| type_oid).collect();
    // SAFETY: the function is found by the types of these values.
    unsafe {
        let function = pg_sys::GetSysCacheOid(
            pg_sys::SysCacheIdentifier::PROCNAMEARGSNSP as i32,
            pg_sys::Anum_pg_proc_oid as i16,
            name.as_ptr().into(),
            pg_sys::buildoidvector(types.as_ptr(), types.len() as i32).into(),
            pg_sys::get_namespace_oid(schema.as_ptr(), true).into(),
            Datum::null(),
        );
        let collation = pg_sys::DEFAULT_COLLATION_OID;
        if function == Oid::INVALID {
            return None;
        }
        // A polymorphic function learns its types from the expression that calls it.
        let typed = arguments.iter().fold(std::ptr::null_mut(), |list, &(declared, value)| {
            let actual = if declared == pg_sys::ANYELEMENTOID { super::tuple::composite(value).1.0 } else { declared };
            pg_sys::lappend(list, pg_sys::makeNullConst(actual, -1, Oid::INVALID).cast())
        });
        let (mut info, result) = (pg_sys::FmgrInfo::default(), pg_sys::get_func_rettype(function));
        pg_sys::fmgr_info(function, &mut info);
        let form = pg_sys::CoercionForm::COERCE_EXPLICIT_CALL;
        info.fn_expr = pg_sys::makeFuncExpr(function, result, typed, Oid::INVALID, collation, form).cast();
        Some(match *arguments {
            [(_, a)] => pg_sys::FunctionCall1Coll(&mut info, collation, a),
            [(_, a), (_, b), (_, c)] => pg_sys::FunctionCall3Coll(&mut info, collation, a, b, c),
            [(_, a), (_, b), (_, c), (_, d)] => pg_sys::FunctionCall4Coll(&mut info, collation, a, b, c, d),
            [(_, a), (_, b), (_, c), (_, d), (_, e), (_, f)] => {
                pg_sys::FunctionCall6Coll(&mut info, collation, a, b, c, d, e, f)
            }
            _ => unreachable!("none takes another number of arguments"),
        })
    }
}

/// A function of a call and of its first arguments, whose types are the tuple `A`.
pub trait Function<'call, A, R> {
    /// # Safety
    /// Each argument is declared with a type that its parameter may read, and none has been read for another function
    /// that is still running.
    unsafe fn apply(self, call: Call<'call>) -> R;
}

macro_rules! functions_of {
    ($(($($index:literal $type:ident)*))*) => {$(
        impl<'call, F, R, $($type: Argument<'call>),*> Function<'call, ($($type,)*), R> for F
        where
            F: FnOnce(Call<'call>, $($type),*) -> R,
        {
            #[inline(always)]
            unsafe fn apply(self, call: Call<'call>) -> R {
                // SAFETY: by this function's contract.
                self(call, $(unsafe { $type::read(call, $index) }),*)
            }
        }
    )*};
}
functions_of! { () (0 A) (0 A 1 B) (0 A 1 B 2 C) (0 A 1 B 2 C 3 D) (0 A 1 B 2 C 3 D 4 E) }
functions_of! { (0 A 1 B 2 C 3 D 4 E 5 G) (0 A 1 B 2 C 3 D 4 E 5 G 6 H) (0 A 1 B 2 C 3 D 4 E 5 G 6 H 7 I) }
functions_of! { (0 A 1 B 2 C 3 D 4 E 5 G 6 H 7 I 8 J 9 K 10 L) }

/// A `Value` if the function is STRICT, an `Option` of one if it may be NULL or left out, or `Any`.
pub trait Argument<'call> {
    /// # Safety
    /// As for `Function::apply`.
    unsafe fn read(call: Call<'call>, index: usize) -> Self;
}

impl<'call, T: Value<'call>> Argument<'call> for Option<T> {
    #[inline(always)]
    unsafe fn read(call: Call<'call>, index: usize) -> Self {
        // SAFETY: by this function's contract. An argument lasts for its call.
        call.get(index).map(|datum| unsafe { T::of(datum) })
    }
}

impl<'call, T: Value<'call>> Argument<'call> for T {
    #[inline(always)]
    unsafe fn read(call: Call<'call>, index: usize) -> Self {
        // SAFETY: by this function's contract.
        unsafe { Option::read(call, index) }.expect("the function is declared STRICT")
    }
}

impl<'call> Argument<'call> for Any<'call> {
    #[inline(always)]
    unsafe fn read(call: Call<'call>, index: usize) -> Self {
        // SAFETY: no function is declared with polymorphic arguments of two types.
        unsafe { Any::new(call, index) }
    }
}

pub trait Value<'call> {
    /// # Safety
    /// `datum` is of the SQL type that this stands for, and it and the current context outlive `'call`.
    unsafe fn of(datum: Datum) -> Self;
}

/// What is left of the message that a receive function is given.
pub struct Message<'call>(pub &'call [u8]);

/// The numbers in the `cstring[]` that a typmod input function is given.
pub struct Modifiers<'call>(pub &'call [i32]);

/// A `text[]`.
pub type Texts<'call> = pgrx::Array<'call, &'call [u8]>;

macro_rules! values {
    ($($($type:ty),+ => |$datum:ident| $read:expr;)*) => {$($(
        impl<'call> Value<'call> for $type {
            #[inline(always)]
            unsafe fn of($datum: Datum) -> Self {
                $read
            }
        }
    )+)*};
}

values! {
    Datum, bool, i32, i64, f64, Oid => |datum| Word::of(datum);
    // SAFETY: sketch_hash, interval and tid are passed by reference.
    Hashed, pg_sys::Interval, pg_sys::ItemPointerData => |datum| unsafe {
        datum.cast_mut_ptr::<Self>().read_unaligned()
    };
    // SAFETY: it is a cstring.
    &'call CStr => |datum| unsafe { CStr::from_ptr(datum.cast_mut_ptr()) };
    // SAFETY: it is a varlena.
    &'call [u8] => |datum| unsafe { varlena::bytes(datum) };
    // SAFETY: it is a varlena.
    Bytes<'call> => |datum| unsafe { Bytes::new(datum) };
    // SAFETY: it is an array of varlenas.
    Texts<'call> => |datum| unsafe { Self::from_datum(datum, false) }.expect("the array is not NULL");
    // SAFETY: it is a StringInfo, which has `len` bytes left.
    Message<'call> => |datum| unsafe {
        let message = datum.cast_mut_ptr::<pg_sys::StringInfoData>();
        let len = (*message).len - (*message).cursor;
        Self(std::slice::from_raw_parts(pg_sys::pq_getmsgbytes(message, len).cast(), len as usize))
    };
    // SAFETY: it is an array, and the result has `count` numbers.
    Modifiers<'call> => |datum| unsafe {
        let mut count = 0;
        let numbers = pg_sys::ArrayGetIntegerTypmods(varlena::flat(datum).cast(), &mut count);
        Self(std::slice::from_raw_parts(numbers, count as usize))
    };
}

/// An aggregate's `internal` state, which all the functions of one aggregate take as the same type.
impl<'call, T> Value<'call> for &'call mut T {
    #[inline(always)]
    unsafe fn of(datum: Datum) -> Self {
        // SAFETY: by this function's contract. PostgreSQL never passes one state as two arguments.
        unsafe { &mut *datum.cast_mut_ptr() }
    }
}
