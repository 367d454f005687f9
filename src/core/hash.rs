//! Hashing, and the record of how a sketch's values were hashed.

use crate::class::{Class, Folding};
use crate::{Error, Fault, Result};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use siphasher::sip::SipHasher24;
use std::fmt;

pub use xxhash_rust::xxh3::xxh3_64 as xxh3;

/// A small number for a plain hash; a key's fingerprint, with the top bit set, for SipHash under that key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Algorithm(pub u64);

impl Algorithm {
    pub const NONE: Self = Self(0);
    pub const XXH3: Self = Self(1);
    pub const MURMUR3: Self = Self(2);
    const KEYED: u64 = 1 << 63;

    pub fn is_keyed(self) -> bool {
        self.0 & Self::KEYED != 0
    }
}

impl fmt::Display for Algorithm {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match *self {
            Self::XXH3 => out.write_str("xxh3"),
            Self::MURMUR3 => out.write_str("murmur3"),
            _ => write!(out, "siphash:{:016x}", self.0),
        }
    }
}

/// Two hashes stand for one value only if one's identity admits the other's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    pub algorithm: Algorithm,
    pub class: Class,
}

impl Identity {
    /// That of an empty sketch, which takes on any.
    pub const NONE: Self = Self { algorithm: Algorithm::NONE, class: Class::NONE };

    pub const fn plain(class: Class) -> Self {
        Self { algorithm: Algorithm::XXH3, class }
    }

    pub(crate) fn is_valid(self) -> bool {
        let known = matches!(self.algorithm, Algorithm::XXH3 | Algorithm::MURMUR3) || self.algorithm.is_keyed();
        self == Self::NONE || (known && self.class != Class::NONE)
    }

    /// Checks that `other` goes with this, and takes it on if this is empty or lacks only its folding.
    #[inline(always)]
    pub fn admit(&mut self, other: Self) -> Result<()> {
        if *self == other { Ok(()) } else { self.admit_different(other) }
    }

    #[inline(never)]
    fn admit_different(&mut self, other: Self) -> Result<()> {
        let ((ours, our_folding), (theirs, their_folding)) = (self.class.unfolded(), other.class.unfolded());
        let is_alike = (self.algorithm, ours) == (other.algorithm, theirs);
        if *self == Self::NONE || is_alike && our_folding == Folding::Any {
            *self = other;
        } else if !(other == Self::NONE || is_alike && their_folding == Folding::Any) {
            return Err(self.mismatch(other));
        }
        Ok(())
    }

    /// Checks that a sketch of this identity can say that it lacks a value. Turkic locales fold even ASCII otherwise.
    pub fn check_probe(mut self, value: Self) -> Result<()> {
        let is_turkic = |it: Self| matches!(it.class.unfolded().1, Folding::Turkic | Folding::TurkicInContext);
        if self != Self::NONE && is_turkic(self) != is_turkic(value) {
            return Err(self.mismatch(value));
        }
        self.admit(value)
    }

    #[cold]
    fn mismatch(self, other: Self) -> Error {
        if self.algorithm == other.algorithm {
            let ((ours, our_folding), (theirs, their_folding)) = (self.class.unfolded(), other.class.unfolded());
            if ours == theirs {
                let message =
                    format!("cannot mix citext folded by {their_folding} with a sketch made under {our_folding}");
                return Error::new(Fault::Mismatch, message)
                    .hint("Build the sketch again from its values, or use it in a database with its own locale.");
            }
            let hint = if ours.may_be_renamed(theirs) {
                "If an enum label was renamed, build the sketch again from its values. Otherwise cast them to one type."
            } else {
                "Cast the values to one type before you add or look for them: 42 and '42' hash differently."
            };
            return Error::new(Fault::Mismatch, format!("cannot mix {theirs} values with a sketch of {ours} values"))
                .hint(hint);
        }
        let (ours, theirs) = (self.algorithm, other.algorithm);
        let hint = if ours == Algorithm::MURMUR3 || theirs == Algorithm::MURMUR3 {
            "A sketch from postgresql-hll takes only values hashed as its own were, with the same hll_hash_* function."
        } else {
            "Pass every value through sketch_keyed() with the same key, or none of them."
        };
        Error::new(Fault::Mismatch, format!("cannot mix values hashed by {theirs} with a sketch hashed by {ours}"))
            .hint(hint)
    }
}

/// A value, as sketches take it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Hashed {
    pub hash: u64,
    pub identity: Identity,
}

impl Hashed {
    pub fn to_bytes(self) -> [u8; 24] {
        let mut bytes = [0; 24];
        let words = [self.hash, self.identity.algorithm.0, self.identity.class.0];
        bytes.copy_from_slice(words.map(u64::to_le_bytes).as_flattened());
        bytes
    }

    /// A keyed hash, from what `to_bytes` wrote.
    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let (&[hash, algorithm, class], []) = bytes.as_chunks() else { return None };
        let [hash, algorithm, class] = [hash, algorithm, class].map(u64::from_le_bytes);
        let identity = Identity { algorithm: Algorithm(algorithm), class: Class(class) };
        (identity.algorithm.is_keyed() && identity.is_valid()).then_some(Self { hash, identity })
    }
}

/// A secret, made ready for hashing.
#[derive(Clone, Copy)]
pub struct Key {
    hasher: SipHasher24,
    algorithm: Algorithm,
}

impl Key {
    /// Anyone who holds a sketch can test guesses against the key's fingerprint.
    const FEWEST_BYTES: usize = 16;

    pub fn new(secret: &[u8]) -> Result<Self> {
        if secret.len() < Self::FEWEST_BYTES {
            let message = format!("a hashing key must be at least {} bytes long", Self::FEWEST_BYTES);
            return Err(Error::new(Fault::BadParameter, message)
                .hint("Use a random one, such as the text of gen_random_uuid()."));
        }
        let digest = Sha256::new().chain_update(b"pg_sketch key").chain_update(secret).finalize();
        let word = |index: usize| crate::bits::word_at(&digest, index * 8);
        Ok(Self {
            hasher: SipHasher24::new_with_keys(word(0), word(1)),
            algorithm: Algorithm(word(2) | Algorithm::KEYED),
        })
    }

    #[inline]
    pub fn hash(&self, canonical: &[u8], class: Class) -> Hashed {
        Hashed { hash: self.hasher.hash(canonical), identity: Identity { algorithm: self.algorithm, class } }
    }
}
