//! Classes of values. Hashes can be compared only within a class.

use serde::{Deserialize, Serialize};
use std::fmt;
use xxhash_rust::xxh3::xxh3_64;

macro_rules! symbols {
    ($($symbol:ident = $code:literal $name:literal,)*) => {
        /// A class is spelled in these, containers first. The numbers are part of the stored format.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[repr(u8)]
        pub enum Symbol { $($symbol = $code,)* }

        impl Symbol {
            fn decode(code: u64) -> Option<(Self, &'static str)> {
                match code { $($code => Some((Self::$symbol, $name)),)* _ => None }
            }
        }
    };
}

symbols! {
    Number = 1 "number",
    Float = 2 "float",
    Text = 3 "text",
    Citext = 4 "citext",
    Boolean = 5 "boolean",
    Bytea = 6 "bytea",
    Uuid = 7 "uuid",
    Date = 8 "date",
    Timestamp = 9 "timestamp",
    Timestamptz = 10 "timestamptz",
    Time = 11 "time",
    Timetz = 12 "timetz",
    Interval = 13 "interval",
    Jsonb = 14 "jsonb",
    Enum = 15 "enum",
    Inet = 16 "inet",
    Macaddr = 17 "macaddr",
    Macaddr8 = 18 "macaddr8",
    Bits = 19 "bit string",
    Money = 20 "money",
    Char = 21 "\"char\"",
    Oid = 22 "oid",
    Lsn = 23 "pg_lsn",
    Xid8 = 24 "xid8",
    Prehashed = 25 "hll_hashval",
    Array = 32 "array",
    Range = 33 "range",
    Multirange = 34 "multirange",
    Row = 35 "row",
    End = 36 "",
}

/// How a locale puts citext in lower case. The numbers are part of the stored format.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Folding {
    /// For values that do not depend on it.
    Any = 0,
    Ascii = 1,
    ByLetter = 2,
    InContext = 3,
    Lithuanian = 4,
    Turkic = 5,
    TurkicInContext = 6,
}

const FOLDINGS: [(Folding, &str); 7] = [
    (Folding::Any, "a locale that is not Turkic"),
    (Folding::Ascii, "the C locale"),
    (Folding::ByLetter, "a libc or builtin locale other than C"),
    (Folding::InContext, "an ICU locale"),
    (Folding::Lithuanian, "a Lithuanian ICU locale"),
    (Folding::Turkic, "a Turkic libc locale"),
    (Folding::TurkicInContext, "a Turkic ICU locale"),
];

impl fmt::Display for Folding {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(FOLDINGS[*self as usize].1)
    }
}

/// Up to ten symbols of six bits, the first lowest; or the first symbol and a digest of a longer spelling.
/// Three bits that neither uses hold a `Folding`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Class(pub u64);

const SYMBOL_BITS: u32 = 6;
const SYMBOL_MASK: u64 = (1 << SYMBOL_BITS) - 1;
const DIGEST_FLAG: u64 = 1 << 63;

impl Class {
    pub const NONE: Self = Self(0);

    pub const fn of(symbol: Symbol) -> Self {
        Self(symbol as u64)
    }

    /// `renames` counts, for each enum in the spelling, the times that a label was renamed.
    pub fn spelled(symbols: &[Symbol], renames: &[u32]) -> Self {
        let renames = if renames.iter().all(|&count| count == 0) { &[] } else { renames };
        if symbols.len() <= 10 && renames.is_empty() {
            return Self(symbols.iter().rfold(0, |class, &symbol| class << SYMBOL_BITS | symbol as u64));
        }
        let mut codes: Vec<u8> = symbols.iter().map(|&symbol| symbol as u8).collect();
        codes.extend(renames.iter().flat_map(|count| count.to_le_bytes()));
        Self(DIGEST_FLAG | xxh3_64(&codes) << SYMBOL_BITS | symbols[0] as u64)
    }

    /// A digest that can hold citext starts with a container, whose symbol has bits 2 to 4 clear.
    fn folding_shift(self) -> Option<u32> {
        if self.0 & DIGEST_FLAG == 0 { Some(60) } else { (self.0 & SYMBOL_MASK >= Symbol::Array as u64).then_some(2) }
    }

    /// This class, which has no folding, with one.
    pub fn folded(self, folding: Folding) -> Self {
        Self(self.0 | self.folding_shift().map_or(0, |shift| (folding as u64) << shift))
    }

    /// The class without its folding, and that.
    pub fn unfolded(self) -> (Self, Folding) {
        let Some(shift) = self.folding_shift() else { return (self, Folding::Any) };
        let (folding, _) = *FOLDINGS.get((self.0 >> shift & 7) as usize).unwrap_or(&FOLDINGS[0]);
        (Self(self.0 ^ (folding as u64) << shift), folding)
    }

    /// Whether a renamed label may be all that sets two classes apart.
    pub(crate) fn may_be_renamed(self, other: Self) -> bool {
        let (ours, theirs) = (self.unfolded().0.0, other.unfolded().0.0);
        (ours | theirs) & DIGEST_FLAG != 0 && (ours ^ theirs) & SYMBOL_MASK == 0
    }
}

impl fmt::Display for Class {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let (Self(mut class), _) = self.unfolded();
        match Symbol::decode(class & SYMBOL_MASK) {
            Some((_, name)) if class & DIGEST_FLAG != 0 => write!(out, "{name} of shape {class:x}"),
            _ => write_next(&mut class, out),
        }
    }
}

fn write_next(rest: &mut u64, out: &mut fmt::Formatter) -> fmt::Result {
    let code = *rest & SYMBOL_MASK;
    *rest >>= SYMBOL_BITS;
    match Symbol::decode(code) {
        Some((Symbol::Array | Symbol::Range | Symbol::Multirange, name)) => {
            write!(out, "{name} of ")?;
            write_next(rest, out)
        }
        Some((Symbol::Row, _)) => {
            out.write_str("row(")?;
            let mut separator = "";
            while *rest != 0 && *rest & SYMBOL_MASK != Symbol::End as u64 {
                out.write_str(std::mem::replace(&mut separator, ", "))?;
                write_next(rest, out)?;
            }
            *rest >>= SYMBOL_BITS;
            out.write_str(")")
        }
        Some((_, name)) => out.write_str(name),
        None => write!(out, "class {code}"),
    }
}
