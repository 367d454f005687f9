//! Hashing any SQL value, so that two hash alike exactly when `=` says they are equal.
//! The canonical encodings are specified in docs/format.md.

mod container;
mod enums;
mod folding;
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
use enums::Enum;
use pgrx::pg_sys::{self, Datum};
use scalar::{Scalar, append_text};
use sketch_core::class::{Class, Folding, Symbol};
use sketch_core::hash::{Hashed, Identity, Key, xxh3};
use sketch_core::hll::foreign::IDENTITY;
use sketch_core::{Append, Error, Fault, Result, Vec};

type Buffer = Vec<u8, Context>;
/// The symbols of a class, and the renames of each enum among them.
type Spelling = (std::vec::Vec<Symbol>, std::vec::Vec<u32>);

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
    Citext,
    Enum(Enum),
    Array(Box<Array, Context>),
    Range(Box<Range, Context>),
    Row(Box<Row, Context>),
    /// The result of `sketch_keyed`.
    Hashed,
    /// An `hll_hashval`.
    ForeignHash,
}

/// The encoding of one value, and what was learnt on the way.
struct Encoding {
    bytes: Buffer,
    folding: Folding,
    /// A type inside the value was read anew.
    has_new_class: bool,
    /// How many texts that end in a space have been met.
    padded: u32,
    /// A bit for each of those that is to lose its padding.
    to_trim: u64,
}

/// Past this many padded texts in one value, they are tried only all together.
const MOST_PADDED: u32 = 6;

pub struct ValueHasher {
    encoder: Encoder,
    class: Class,
    encoding: Encoding,
}

impl ValueHasher {
    /// Refuses a type or collation whose equality cannot be honoured.
    pub fn new(type_oid: pg_sys::Oid, collation: pg_sys::Oid, memory: Context) -> Result<Self> {
        let encoder = resolve::encoder(type_oid, collation, memory, 0)?;
        let bytes = Vec::new_in(memory);
        let encoding = Encoding { bytes, folding: Folding::Any, has_new_class: false, padded: 0, to_trim: 0 };
        Ok(Self { class: encoder.class(), encoder, encoding })
    }

    /// Renaming a label changes such a value's hash.
    pub fn holds_enum(&self) -> bool {
        self.encoder.spelling().0.contains(&Symbol::Enum)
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
        Ok(Hashed { hash, identity: Identity::plain(self.encoded_class()) })
    }

    fn encoded_class(&self) -> Class {
        self.class.folded(self.encoding.folding)
    }

    /// Whether the value that was hashed last has text that ends in a space.
    ///
    /// # Safety
    /// `datum` is that value.
    #[inline(always)]
    pub unsafe fn is_padded(&self, datum: Datum) -> bool {
        if let Form::Bytes = self.encoder.form {
            // SAFETY: the form matches the type.
            if let Some(bytes) = unsafe { varlena::in_place(datum) } {
                return bytes.ends_with(b" ") && self.encoder.symbol == Symbol::Text;
            }
        }
        self.encoding.padded > 0
    }

    /// The other hashes that a value may have been added under. A `char(n)` is hashed without its padding, but comes
    /// back from a client as text that has it, and a sketch does not record which type it was given.
    ///
    /// # Safety
    /// As for `hash`.
    #[cold]
    pub unsafe fn unpadded_hashes(&mut self, datum: Datum) -> Result<std::vec::Vec<Hashed>> {
        // SAFETY: by this function's contract.
        unsafe {
            self.canonical(datum)?;
            let padded = self.encoding.padded;
            let choices = if padded > MOST_PADDED { u64::MAX..=u64::MAX } else { 1..=(1 << padded) - 1 };
            let hash = |to_trim| {
                let hash = xxh3(self.encode(datum, to_trim)?);
                Ok(Hashed { hash, identity: Identity::plain(self.encoded_class()) })
            };
            choices.map(hash).collect()
        }
    }

    /// # Safety
    /// As for `hash`.
    pub unsafe fn hash_under(&mut self, key: &Key, datum: Datum) -> Result<Hashed> {
        // SAFETY: by this function's contract.
        unsafe { self.canonical(datum)? };
        Ok(key.hash(&self.encoding.bytes, self.encoded_class()))
    }

    /// Bytes that two values of this type share exactly when they are equal.
    ///
    /// # Safety
    /// As for `hash`.
    pub unsafe fn canonical(&mut self, datum: Datum) -> Result<&[u8]> {
        // SAFETY: by this function's contract.
        unsafe { self.encode(datum, 0) }
    }

    #[inline(never)]
    unsafe fn encode(&mut self, datum: Datum, to_trim: u64) -> Result<&[u8]> {
        let out = &mut self.encoding;
        out.bytes.clear();
        (out.folding, out.padded, out.to_trim) = (Folding::Any, 0, to_trim);
        // SAFETY: as for `hash`.
        unsafe { self.encoder.encode(datum, out, 0)? };
        if std::mem::take(&mut out.has_new_class) {
            self.class = self.encoder.class();
        }
        Ok(&out.bytes)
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
        let (symbols, renames) = self.spelling();
        Class::spelled(&symbols, &renames)
    }

    fn spelling(&self) -> Spelling {
        let mut spelling = Spelling::default();
        self.spell(&mut spelling);
        spelling
    }

    fn spell(&self, out: &mut Spelling) {
        out.0.push(self.symbol);
        match &self.form {
            Form::Enum(labels) => out.1.push(labels.renames),
            Form::Array(array) => array.element.spell(out),
            Form::Range(range) => range.bound.spell(out),
            Form::Row(row) => {
                row.fields.iter().flatten().for_each(|field| field.spell(out));
                out.0.push(Symbol::End);
            }
            _ => {}
        }
    }

    /// Appends the canonical encoding of `datum`, a value of this encoder's type.
    unsafe fn encode(&mut self, datum: Datum, out: &mut Encoding, depth: usize) -> Result<()> {
        let start = out.bytes.len();
        // SAFETY: each form matches the type that it was resolved from.
        unsafe {
            match &mut self.form {
                Form::Word { unused_bits } => out.bytes.append_slice(&word(datum, *unused_bits)),
                Form::Bytes => out.bytes.append_slice(varlena::bytes(datum)),
                Form::Uuid => out.bytes.append_slice(uuid(datum)),
                Form::Scalar(scalar) => scalar.encode(datum, &mut out.bytes, depth)?,
                Form::Citext => {
                    let lower = folding::lower(varlena::bytes(datum));
                    append_text(lower, &mut out.bytes);
                    if out.folding == Folding::Any {
                        out.folding = folding::behind(lower);
                    }
                }
                Form::Enum(labels) => {
                    let label = pgrx::direct_function_call_as_datum(pg_sys::enum_out, &[Some(datum)]);
                    Scalar::CString.encode(label.expect("a label is never NULL"), &mut out.bytes, depth)?;
                    out.has_new_class |= labels.catch_up();
                }
                Form::Array(array) => array.encode(datum, out, deeper(depth)?)?,
                Form::Range(range) => range.encode(datum, out, deeper(depth)?)?,
                Form::Row(row) => row.encode(datum, out, deeper(depth)?)?,
                Form::Hashed | Form::ForeignHash => return Err(resolve::already_hashed()),
            }
        }
        if self.symbol == Symbol::Text && out.bytes[start..].ends_with(b" ") {
            if out.to_trim.rotate_right(out.padded) & 1 == 1 {
                out.bytes.truncate(start + unpadded(&out.bytes[start..]).len());
            }
            out.padded += 1;
        }
        Ok(())
    }

    /// Appends a value that is part of another.
    unsafe fn encode_member(&mut self, datum: Option<Datum>, out: &mut Encoding, depth: usize) -> Result<()> {
        let Some(datum) = datum else {
            out.bytes.push(NULL_MEMBER);
            return if self.is_anonymous { Err(resolve::fields_unknown("is NULL")) } else { Ok(()) };
        };
        let start = open_frame(self.symbol, &mut out.bytes);
        // SAFETY: as for `encode`.
        unsafe { self.encode(datum, out, depth)? };
        close_frame(start, &mut out.bytes);
        Ok(())
    }
}

const NULL_MEMBER: u8 = 0;
const FRAME_BYTES: usize = 5;

/// Appends a symbol, the length of what `write` appends, and that, so that neighbours cannot run together.
#[inline]
fn framed(symbol: Symbol, out: &mut Buffer, write: impl FnOnce(&mut Buffer) -> Result<()>) -> Result<()> {
    let start = open_frame(symbol, out);
    write(out)?;
    close_frame(start, out);
    Ok(())
}

#[inline]
fn open_frame(symbol: Symbol, out: &mut Buffer) -> usize {
    out.append_slice(&[symbol as u8; FRAME_BYTES]);
    out.len()
}

#[inline]
fn close_frame(start: usize, out: &mut Buffer) {
    let len = (out.len() - start) as u32;
    out[start - 4..start].copy_from_slice(&len.to_le_bytes());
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
