//! Hashing any SQL value, so that two hash alike exactly when `=` says they are equal.
//! The canonical encodings are specified in docs/format.md.

mod container;
mod foreign;
mod jsonb;
mod numeric;
mod resolve;
mod scalar;

pub use foreign::ForeignHasher;
pub use scalar::{append_utf8, server_text, unpadded};

use super::memory::{Arena, Context};
use super::varlena;
use allocator_api2::boxed::Box;
use container::{Array, Range, Row};
use pgrx::pg_sys::{self, Datum};
use scalar::Scalar;
use sketch_core::class::{Class, Symbol};
use sketch_core::hash::{Hashed, Identity, Key, xxh3};
use sketch_core::hll::foreign::IDENTITY;
use sketch_core::{Append, Error, Fault, Result, Vec};

type Buffer = Vec<u8, Context>;

/// Arrays, rows and JSON may nest this deep.
const DEEPEST: usize = 500;

/// How the values of one type are encoded.
struct Encoder {
    symbol: Symbol,
    form: Form,
    /// An anonymous row, or an array of them, shows its class only in its values.
    is_anonymous: bool,
}

#[repr(u8)]
enum Form {
    /// Passed by value, with this many bits above it in the datum.
    Word {
        unused_bits: u8,
    },
    /// A varlena whose bytes are its encoding: bytea, or text that is already UTF-8.
    Bytes,
    Uuid,
    Scalar(Scalar),
    Array(Box<Array, Context>),
    Range(Box<Range, Context>),
    Row(Box<Row, Context>),
    /// The result of `sketch_keyed`.
    Hashed,
    /// An `hll_hashval`.
    ForeignHash,
}

pub struct ValueHasher {
    encoder: Encoder,
    class: Class,
    buffer: Buffer,
}

impl ValueHasher {
    /// Refuses a type or collation whose equality cannot be honoured.
    pub fn new(type_oid: pg_sys::Oid, collation: pg_sys::Oid, memory: Context) -> Result<Self> {
        let encoder = resolve::encoder(type_oid, collation, memory, 0)?;
        Ok(Self { class: encoder.class(), encoder, buffer: Vec::new_in(memory) })
    }

    /// Renaming a label changes such a value's hash.
    pub fn holds_enum(&self) -> bool {
        self.encoder.spelling().contains(&Symbol::Enum)
    }

    /// # Safety
    /// `datum` is a value of this hasher's type, and not NULL.
    #[inline(always)]
    pub unsafe fn hash(&mut self, datum: Datum) -> Result<Hashed> {
        // SAFETY: by this function's contract.
        unsafe { self.hash_in_place(datum).map_or_else(|| self.hash_encoded(datum), Ok) }
    }

    /// The hash of a value that is its own encoding. It never allocates or fails.
    ///
    /// # Safety
    /// As for `hash`.
    #[inline(always)]
    pub unsafe fn hash_in_place(&self, datum: Datum) -> Option<Hashed> {
        // SAFETY: by this function's contract, and each form matches its type.
        let hash = unsafe {
            match self.encoder.form {
                Form::Word { unused_bits } => xxh3(&word(datum, unused_bits)),
                Form::Bytes => xxh3(varlena::in_place(datum)?),
                Form::Uuid => xxh3(uuid(datum)),
                Form::ForeignHash => return Some(Hashed { hash: datum.value() as u64, identity: IDENTITY }),
                _ => return None,
            }
        };
        Some(Hashed { hash, identity: Identity::plain(self.class) })
    }

    #[inline(never)]
    unsafe fn hash_encoded(&mut self, datum: Datum) -> Result<Hashed> {
        // SAFETY: as for `hash`.
        let hash = unsafe {
            match self.encoder.form {
                Form::Hashed => return Ok(datum.cast_mut_ptr::<Hashed>().read_unaligned()),
                _ => xxh3(self.canonical(datum)?),
            }
        };
        Ok(Hashed { hash, identity: Identity::plain(self.class) })
    }

    /// # Safety
    /// As for `hash`.
    pub unsafe fn hash_under(&mut self, key: &Key, datum: Datum) -> Result<Hashed> {
        // SAFETY: by this function's contract.
        unsafe { self.canonical(datum)? };
        Ok(key.hash(&self.buffer, self.class))
    }

    /// Bytes that two values of this type share exactly when they are equal.
    ///
    /// # Safety
    /// As for `hash`.
    #[inline(never)]
    pub unsafe fn canonical(&mut self, datum: Datum) -> Result<&[u8]> {
        self.buffer.clear();
        // SAFETY: as for `hash`.
        unsafe { self.encoder.encode(datum, &mut self.buffer, 0)? };
        let may_have_changed = match &mut self.encoder.form {
            Form::Row(row) => {
                std::mem::take(&mut row.has_changed) || row.fields.iter().flatten().any(|it| it.is_anonymous)
            }
            _ => self.encoder.is_anonymous,
        };
        if may_have_changed {
            self.class = self.encoder.class();
        }
        Ok(&self.buffer)
    }
}

/// A hasher for a loop in which nothing else frees memory or looks for a cancel.
pub struct LoopHasher {
    hasher: ValueHasher,
    /// For what hashing one value detoasts or folds.
    scratch: Arena,
}

impl LoopHasher {
    /// # Safety
    /// `memory` is not reset while the result is used or dropped.
    pub unsafe fn new(type_oid: pg_sys::Oid, collation: pg_sys::Oid, memory: Context) -> Result<Self> {
        // SAFETY: by this function's contract. Nothing is kept in the arena.
        Ok(Self { hasher: ValueHasher::new(type_oid, collation, memory)?, scratch: unsafe { Arena::under(memory) } })
    }

    /// # Safety
    /// As for `ValueHasher::hash`.
    #[inline(always)]
    pub unsafe fn hash<R>(&mut self, datum: Datum, take: impl FnOnce(Hashed) -> Result<R>) -> Result<R> {
        // SAFETY: by this function's contract.
        unsafe {
            match self.hasher.hash_in_place(datum) {
                Some(hashed) => take(hashed),
                None => take(self.hash_and_reset(datum)?),
            }
        }
    }

    #[inline(never)]
    unsafe fn hash_and_reset(&mut self, datum: Datum) -> Result<Hashed> {
        pgrx::check_for_interrupts!();
        // SAFETY: as for `hash`. What the hasher keeps is in its own context.
        unsafe {
            let hashed = self.scratch.enter(|| self.hasher.hash_encoded(datum));
            self.scratch.reset();
            hashed
        }
    }
}

impl Encoder {
    fn class(&self) -> Class {
        Class::spelled(&self.spelling())
    }

    fn spelling(&self) -> std::vec::Vec<Symbol> {
        let mut symbols = vec![self.symbol];
        match &self.form {
            Form::Array(array) => symbols.extend(array.element.spelling()),
            Form::Range(range) => symbols.extend(range.bound.spelling()),
            Form::Row(row) => {
                symbols.extend(row.fields.iter().flatten().flat_map(Self::spelling).chain([Symbol::End]));
            }
            _ => {}
        }
        symbols
    }

    /// Appends the canonical encoding of `datum`, a value of this encoder's type.
    unsafe fn encode(&mut self, datum: Datum, out: &mut Buffer, depth: usize) -> Result<()> {
        // SAFETY: each form matches the type that it was resolved from.
        unsafe {
            match &mut self.form {
                Form::Word { unused_bits } => out.append_slice(&word(datum, *unused_bits)),
                Form::Bytes => out.append_slice(varlena::bytes(datum)),
                Form::Uuid => out.append_slice(uuid(datum)),
                Form::Scalar(scalar) => scalar.encode(datum, out, depth)?,
                Form::Array(array) => array.encode(datum, out, deeper(depth)?)?,
                Form::Range(range) => range.encode(datum, out, deeper(depth)?)?,
                Form::Row(row) => row.encode(datum, out, deeper(depth)?)?,
                Form::Hashed | Form::ForeignHash => return Err(resolve::already_hashed()),
            }
        }
        Ok(())
    }

    /// Appends a value that is part of another.
    unsafe fn encode_member(&mut self, datum: Option<Datum>, out: &mut Buffer, depth: usize) -> Result<()> {
        let Some(datum) = datum else {
            out.push(NULL_MEMBER);
            return if self.is_anonymous { Err(resolve::fields_unknown("is NULL")) } else { Ok(()) };
        };
        // SAFETY: as for `encode`.
        framed(self.symbol, out, |out| unsafe { self.encode(datum, out, depth) })
    }
}

const NULL_MEMBER: u8 = 0;
const FRAME_BYTES: usize = 5;

/// Appends a symbol, the length of what `write` appends, and that, so that neighbours cannot run together.
#[inline]
fn framed(symbol: Symbol, out: &mut Buffer, write: impl FnOnce(&mut Buffer) -> Result<()>) -> Result<()> {
    out.append_slice(&[symbol as u8; FRAME_BYTES]);
    let start = out.len();
    write(out)?;
    let len = (out.len() - start) as u32;
    out[start - 4..start].copy_from_slice(&len.to_le_bytes());
    Ok(())
}

fn deeper(depth: usize) -> Result<usize> {
    if depth >= DEEPEST {
        return Err(Error::new(Fault::Limit, format!("value is nested more than {DEEPEST} levels deep"))
            .hint("Add a key or a digest of the value instead."));
    }
    if depth % 16 == 15 {
        // SAFETY: it only raises an error, if max_stack_depth is set very low.
        unsafe { pg_sys::check_stack_depth() };
    }
    Ok(depth + 1)
}

#[inline(always)]
fn word(datum: Datum, unused_bits: u8) -> [u8; 8] {
    ((datum.value() as i64) << (unused_bits & 63) >> (unused_bits & 63)).to_le_bytes()
}

#[inline(always)]
unsafe fn uuid<'a>(datum: Datum) -> &'a [u8; 16] {
    // SAFETY: the caller passes a uuid.
    unsafe { &*datum.cast_mut_ptr() }
}
