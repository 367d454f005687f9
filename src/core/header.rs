//! What a stored sketch says of itself. The order of fields and variants is part of the stored format.

use crate::hash::Identity;
use crate::{Error, Result};
use crate::{bloom, topk};
use bincode::config::{Configuration, standard};
use bincode::error::DecodeError;
use serde::{Deserialize, Serialize};

/// Little-endian, with variable-length integers.
const CONFIGURATION: Configuration = standard();

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Header {
    pub layout: Layout,
    pub identity: Identity,
    pub payload_len: u32,
}

/// The type, its encoding and its parameters. An empty sketch is an empty list.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Layout {
    HllList { precision: u8, tokens: u32 },
    HllDense { precision: u8, base: u8, ceiling: Option<u8> },
    BloomList(bloom::Parameters),
    BloomDense(bloom::Parameters),
    Topk(topk::Totals),
}

impl Layout {
    pub fn type_name(&self) -> &'static str {
        match self {
            Self::HllList { .. } | Self::HllDense { .. } => "hll",
            Self::BloomList(_) | Self::BloomDense(_) => "bloom",
            Self::Topk(_) => "topk",
        }
    }

    pub(crate) fn page_shift(&self) -> u8 {
        match self {
            Self::BloomList(_) | Self::BloomDense(_) => bloom::PAGE_BYTES.ilog2() as u8,
            _ => 13,
        }
    }

    /// The payload starts at a multiple of this, so that no hash or block of a filter spans two pages.
    pub(crate) fn alignment(&self) -> usize {
        match self {
            Self::BloomList(_) => size_of::<u64>(),
            Self::BloomDense(_) => bloom::block::BLOCK_BYTES,
            _ => 1,
        }
    }

    #[cold]
    pub(crate) fn is_not(&self, expected: &str) -> Error {
        let found = self.type_name();
        Error::malformed(format_args!("expected type {expected}, but the bytes are of type {found}"))
            .hint(format!("Cast them to {found}."))
    }
}

impl Header {
    pub(crate) fn write(&self, out: &mut [u8]) -> usize {
        bincode::serde::encode_into_slice(self, out, CONFIGURATION).expect("the buffer holds the longest header")
    }

    pub(crate) fn ends_early(bytes: &[u8]) -> bool {
        matches!(
            bincode::serde::decode_from_slice::<Self, _>(bytes, CONFIGURATION),
            Err(DecodeError::UnexpectedEnd { .. })
        )
    }

    /// The header at the start of `bytes`, and its length.
    #[inline(always)]
    pub fn read(bytes: &[u8]) -> Result<(Self, usize)> {
        match bincode::serde::decode_from_slice::<Self, _>(bytes, CONFIGURATION) {
            Ok((header, len)) if header.identity.is_valid() => Ok((header, len)),
            _ => Err(Error::malformed("the header does not decode")),
        }
    }
}
