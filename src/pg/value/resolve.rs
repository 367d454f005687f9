//! From a type and a collation to the encoder that honours their equality, or to a refusal.

use super::container::{Array, Range, Row};
use super::enums::Enum;
use super::scalar::{Scalar, server_text_is_utf8};
use super::{Encoder, Form, deeper};
use crate::pg::memory::Context;
use crate::pg::names::{extension_and_name, string, type_name};
use allocator_api2::boxed::Box;
use pgrx::pg_sys::{self, Oid};
use sketch_core::class::Symbol;
use sketch_core::{Error, Fault, Result};

pub fn encoder(declared: Oid, collation: Oid, memory: Context, depth: usize) -> Result<Encoder> {
    // SAFETY: catalog look-ups, which raise an error for an unknown OID.
    let (base, kind, element) = unsafe {
        let base = pg_sys::getBaseType(declared);
        (base, pg_sys::get_typtype(base) as u8, pg_sys::get_element_type(base))
    };
    let (symbol, form) = match (built_in(base), kind) {
        (Some(known), _) => known,
        (_, pg_sys::TYPTYPE_ENUM) => (Symbol::Enum, Form::Enum(Enum::new(base))),
        _ if element != Oid::INVALID => {
            let array = Array::new(element, encoder(element, collation, memory, deeper(depth)?)?);
            (Symbol::Array, Form::Array(Box::new_in(array, memory)))
        }
        (_, pg_sys::TYPTYPE_RANGE | pg_sys::TYPTYPE_MULTIRANGE) => {
            let is_multirange = kind == pg_sys::TYPTYPE_MULTIRANGE;
            let range = Range::new(base, is_multirange, memory, deeper(depth)?)?;
            (if is_multirange { Symbol::Multirange } else { Symbol::Range }, Form::Range(Box::new_in(range, memory)))
        }
        _ if kind == pg_sys::TYPTYPE_COMPOSITE || base == pg_sys::RECORDOID => {
            (Symbol::Row, Form::Row(Box::new_in(Row::new(base, memory, deeper(depth)?)?, memory)))
        }
        _ => of_extension(base, depth)?,
    };
    if symbol == Symbol::Text {
        check_collation(collation)?;
    }
    Ok(Encoder { symbol, form, is_anonymous: [base, element].contains(&pg_sys::RECORDOID) })
}

fn built_in(base: Oid) -> Option<(Symbol, Form)> {
    let word = |bytes: u8| Form::Word { unused_bits: 64 - 8 * bytes };
    Some(match base {
        pg_sys::INT2OID => (Symbol::Number, word(2)),
        pg_sys::INT4OID => (Symbol::Number, word(4)),
        pg_sys::INT8OID => (Symbol::Number, word(8)),
        pg_sys::NUMERICOID => (Symbol::Number, Form::Scalar(Scalar::Numeric)),
        pg_sys::FLOAT4OID => (Symbol::Float, Form::Scalar(Scalar::Float4)),
        pg_sys::FLOAT8OID => (Symbol::Float, Form::Scalar(Scalar::Float8)),
        pg_sys::TEXTOID | pg_sys::VARCHAROID if server_text_is_utf8() => (Symbol::Text, Form::Bytes),
        pg_sys::TEXTOID | pg_sys::VARCHAROID => (Symbol::Text, Form::Scalar(Scalar::Text)),
        pg_sys::BPCHAROID => (Symbol::Text, Form::Scalar(Scalar::PaddedText)),
        // A literal inside ROW() keeps the type unknown.
        pg_sys::NAMEOID | pg_sys::UNKNOWNOID => (Symbol::Text, Form::Scalar(Scalar::CString)),
        pg_sys::BOOLOID => (Symbol::Boolean, word(1)),
        pg_sys::BYTEAOID => (Symbol::Bytea, Form::Bytes),
        pg_sys::UUIDOID => (Symbol::Uuid, Form::Uuid),
        pg_sys::DATEOID => (Symbol::Date, word(4)),
        pg_sys::TIMESTAMPOID => (Symbol::Timestamp, word(8)),
        pg_sys::TIMESTAMPTZOID => (Symbol::Timestamptz, word(8)),
        pg_sys::TIMEOID => (Symbol::Time, word(8)),
        pg_sys::TIMETZOID => (Symbol::Timetz, Form::Scalar(Scalar::Timetz)),
        pg_sys::INTERVALOID => (Symbol::Interval, Form::Scalar(Scalar::Interval)),
        pg_sys::JSONBOID => (Symbol::Jsonb, Form::Scalar(Scalar::Jsonb)),
        pg_sys::INETOID | pg_sys::CIDROID => (Symbol::Inet, Form::Scalar(Scalar::Inet)),
        pg_sys::MACADDROID => (Symbol::Macaddr, Form::Scalar(Scalar::Octets(6))),
        pg_sys::MACADDR8OID => (Symbol::Macaddr8, Form::Scalar(Scalar::Octets(8))),
        pg_sys::BITOID | pg_sys::VARBITOID => (Symbol::Bits, Form::Scalar(Scalar::Bits)),
        pg_sys::MONEYOID => (Symbol::Money, word(8)),
        pg_sys::CHAROID => (Symbol::Char, word(1)),
        pg_sys::OIDOID => (Symbol::Oid, word(4)),
        pg_sys::PG_LSNOID => (Symbol::Lsn, word(8)),
        pg_sys::XID8OID => (Symbol::Xid8, word(8)),
        _ => return None,
    })
}

/// Such types have no fixed OID, so they are known by their extension and their name.
fn of_extension(base: Oid, depth: usize) -> Result<(Symbol, Form)> {
    let (extension, name) = extension_and_name(base);
    match (extension.as_str(), name.as_str()) {
        ("citext", "citext") => Ok((Symbol::Citext, Form::Citext)),
        ("pg_sketch", "sketch_hash") if depth == 0 => Ok((Symbol::Prehashed, Form::Hashed)),
        ("pg_sketch" | "hll", "hll_hashval") if depth == 0 => Ok((Symbol::Prehashed, Form::ForeignHash)),
        ("pg_sketch" | "hll", "sketch_hash" | "hll_hashval") => Err(already_hashed()),
        ("pg_sketch" | "hll", sketch @ ("hll" | "bloom" | "topk")) => {
            Err(Error::new(Fault::Mismatch, format!("a sketch of type {name} cannot be used as a value"))
                .hint(format!("Merge it instead, with {sketch}_merge() or {sketch}_merge_agg().")))
        }
        _ => Err(unsupported(base)),
    }
}

fn check_collation(collation: Oid) -> Result<()> {
    // SAFETY: catalog look-ups of a collation that exists.
    let name = unsafe {
        if collation == Oid::INVALID || pg_sys::get_collation_isdeterministic(collation) {
            return Ok(());
        }
        string(pg_sys::get_collation_name(collation))
    };
    Err(Error::new(Fault::Mismatch, format!("cannot hash text under the nondeterministic collation \"{name}\""))
        .hint("Normalise the text and give it a deterministic collation, as in lower(x) COLLATE \"C\"."))
}

pub fn unsupported(type_oid: Oid) -> Error {
    let hint = match type_oid {
        pg_sys::JSONOID => "Cast it to jsonb.",
        _ => "Cast it to a type whose equality is the one you mean, such as text.",
    };
    Error::new(Fault::Mismatch, format!("cannot hash values of type {}", type_name(type_oid))).hint(hint)
}

pub fn fields_unknown(problem: &str) -> Error {
    Error::new(Fault::Mismatch, format!("cannot tell the class of a value in which an anonymous row {problem}"))
        .hint("Cast the row to a named composite type.")
}

pub fn already_hashed() -> Error {
    Error::new(Fault::Mismatch, "a value that is already hashed cannot be hashed again")
        .hint("Hash once, around the whole value, as in sketch_keyed((tenant, user_id), key).")
}
