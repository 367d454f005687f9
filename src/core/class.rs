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

/// Up to ten symbols of six bits, the first lowest; or the first symbol and a digest of a longer spelling.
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

    pub fn spelled(symbols: &[Symbol]) -> Self {
        if symbols.len() <= 10 {
            return Self(symbols.iter().rfold(0, |class, &symbol| class << SYMBOL_BITS | symbol as u64));
        }
        let codes: Vec<u8> = symbols.iter().map(|&symbol| symbol as u8).collect();
        Self(DIGEST_FLAG | xxh3_64(&codes) << SYMBOL_BITS | symbols[0] as u64)
    }
}

impl fmt::Display for Class {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match Symbol::decode(self.0 & SYMBOL_MASK) {
            Some((_, name)) if self.0 & DIGEST_FLAG != 0 => write!(out, "{name} of shape {:x}", self.0),
            _ => write_next(&mut { self.0 }, out),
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
