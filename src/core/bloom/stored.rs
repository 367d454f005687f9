//! A stored filter, probed where it lies.

use super::block::{self, BLOCK_BYTES};
use super::{Fill, Parameters};
use crate::envelope::{Head, Stored};
use crate::hash::{Hashed, Identity};
use crate::header::Layout;
use crate::{Error, Memory, Result};
use std::cmp::Ordering;

/// Where the pages of a stored filter come from.
pub trait Pages {
    /// The content of a page, checked.
    fn page(&mut self, index: usize) -> Result<&[u8]>;
}

/// The header of a stored filter, once it makes sense.
#[derive(Clone, Copy)]
pub struct Filter {
    pub head: Head,
    pub parameters: Parameters,
    /// The length of its list, unless it is dense.
    pub listed: Option<usize>,
}

impl Filter {
    pub fn new(head: Head) -> Result<Self> {
        let (len, is_empty) = (head.header.payload_len as usize, head.header.identity == Identity::NONE);
        let (parameters, listed, adds_up) = match head.header.layout {
            Layout::BloomList(parameters) if parameters == Parameters::UNSET && is_empty && len == 0 => {
                return Ok(Self { head, parameters: Parameters::UNSET, listed: Some(0) });
            }
            Layout::BloomList(parameters) if parameters.are_valid() => {
                let fits = len.is_multiple_of(8) && len / 8 <= parameters.most_listed();
                (parameters, Some(len / 8), fits && is_empty == (len == 0))
            }
            Layout::BloomDense(parameters) if parameters.are_valid() => {
                (parameters, None, len == parameters.shape.blocks as usize * BLOCK_BYTES && !is_empty)
            }
            Layout::BloomList(parameters) | Layout::BloomDense(parameters) => (parameters, None, false),
            other => return Err(other.is_not("bloom")),
        };
        if !adds_up {
            return Err(Error::malformed("the bloom parameters are out of range"));
        }
        Ok(Self { head, parameters, listed })
    }

    /// A dense filter reads one page.
    #[inline(always)]
    pub fn contains(&self, value: Hashed, pages: &mut impl Pages) -> Result<bool> {
        if self.head.header.identity != value.identity {
            self.head.header.identity.check_probe(value.identity)?;
        }
        let hash = super::key(value);
        let Some(listed) = self.listed else {
            let shape = self.parameters.shape;
            let block = self.read(block::index_of(hash, shape.blocks) as usize * BLOCK_BYTES, pages)?;
            return Ok(block::contains(block, hash, shape.probes));
        };
        let (mut low, mut high) = (0, listed);
        while low < high {
            // Hashes are evenly spread, so the first guess is close, and later ones stay near it.
            let guess = block::index_of(hash, listed as u64) as usize;
            let middle = low.midpoint(high).clamp(guess.saturating_sub(64), guess + 64);
            let middle = if (low..high).contains(&middle) { middle } else { low.midpoint(high) };
            match u64::from_le_bytes(*self.read(middle * 8, pages)?).cmp(&hash) {
                Ordering::Less => low = middle + 1,
                Ordering::Greater => high = middle,
                Ordering::Equal => return Ok(true),
            }
        }
        Ok(false)
    }

    #[inline(always)]
    fn read<'a, const N: usize>(&self, offset: usize, pages: &'a mut impl Pages) -> Result<&'a [u8; N]> {
        let (page, start) = self.head.locate(offset);
        let bytes = pages.page(page)?.get(start..).and_then(<[u8]>::first_chunk);
        bytes.ok_or_else(|| Error::malformed("a page is cut short"))
    }
}

impl Pages for Stored<'_> {
    #[inline(always)]
    fn page(&mut self, index: usize) -> Result<&[u8]> {
        Ok(&self.bytes[self.head.paging.range(index)])
    }
}

impl Fill {
    pub fn of<M: Memory>(stored: &Stored) -> Result<Self> {
        let filter = Filter::new(stored.head)?;
        Ok(match filter.listed {
            Some(hashes) => Self::of_list(hashes),
            None => {
                Self::of_blocks::<M>(stored.pieces().map(|piece| piece.as_chunks().0), filter.parameters.shape.probes)
            }
        })
    }
}
