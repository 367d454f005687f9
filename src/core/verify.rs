//! Checking stored bytes of any type, and telling whether a whole value is the one that damaged bytes once were.

use crate::bloom::{Bloom, Filter};
use crate::envelope::{CRC_BYTES, Head, Paging, Stored, check_page};
use crate::header::Layout;
use crate::hll::{self, Hll};
use crate::topk::{self, Topk};
use crate::{Error, Memory, Result, Sketch};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Hll,
    Bloom,
    Topk,
}

impl Kind {
    fn of(layout: Layout) -> Self {
        match layout {
            Layout::HllList { .. } | Layout::HllDense { .. } => Self::Hll,
            Layout::BloomList(_) | Layout::BloomDense(_) => Self::Bloom,
            Layout::Topk(_) => Self::Topk,
        }
    }
}

/// Fails if any reader of this type would, without building a sketch.
#[inline]
pub fn readable<M: Memory>(bytes: &[u8], kind: Kind, memory: M) -> Result<()> {
    let stored = Stored::open::<M>(bytes)?;
    match kind {
        Kind::Hll => hll::stored::check(&stored, memory),
        Kind::Bloom if Filter::new(stored.head)?.listed.is_none() => Ok(()),
        Kind::Bloom => {
            let hashes = stored.pieces().flat_map(|piece| piece.as_chunks().0).map(|hash| u64::from_le_bytes(*hash));
            // No list holds zero, which a probe would miss.
            let ascends = std::iter::once(0).chain(hashes).is_sorted_by(|earlier, later| earlier < later);
            if ascends { Ok(()) } else { Err(Error::malformed("the hashes are out of order")) }
        }
        Kind::Topk => {
            topk::stored::for_each_item(topk::stored::totals(&stored.head.header)?, &stored.payload(memory), |_| {})
        }
    }
}

/// Fails unless the bytes would be taken as input of the type that they name.
pub fn acceptable<M: Memory>(bytes: &[u8], memory: M) -> Result<()> {
    let kind = Kind::of(Head::read(bytes, bytes.len())?.header.layout);
    readable(bytes, kind, memory)?;
    match kind {
        Kind::Hll => Hll::validate(bytes, memory).map(drop),
        Kind::Bloom => Bloom::validate(bytes, memory).map(drop),
        Kind::Topk => Topk::validate(bytes, memory).map(drop),
    }
}

/// What damaged bytes say of a copy. Of several parts, the highest decides.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Likeness {
    Same,
    /// Too much is lost to tell.
    Unknown,
    Different,
}

/// Each page must vouch for the copy's: by its CRC if its content is damaged, or by its content if its CRC is.
pub fn likeness(damaged: &[u8], whole: &[u8]) -> Likeness {
    let Ok(paging) = Paging::of(whole, whole.len()) else { return Likeness::Unknown };
    // What does not decode though its checksums hold was written wrong, and says nothing of what was meant.
    let holds = |paging: Paging, page| damaged.get(paging.range(page)).is_some_and(|it| check_page(page, it).is_ok());
    if Paging::of(damaged, damaged.len()).is_ok_and(|own| (0..own.pages()).all(|page| holds(own, page))) {
        return if damaged == whole { Likeness::Same } else { Likeness::Unknown };
    }
    let of_page = |page| {
        let theirs = &whole[paging.range(page)];
        let Some(ours) = damaged.get(paging.range(page)) else { return Likeness::Unknown };
        let content = theirs.len().saturating_sub(CRC_BYTES);
        let agreeing = ours[content..].iter().zip(&theirs[content..]).filter(|(ours, theirs)| ours == theirs).count();
        // Zeroing can undo an addition to a filter, so equal content alone would let an older version pass.
        if agreeing == CRC_BYTES || (agreeing >= CRC_BYTES / 2 && ours[..content] == theirs[..content]) {
            Likeness::Same
        } else if holds(paging, page) {
            Likeness::Different
        } else {
            Likeness::Unknown
        }
    };
    let of_length = if damaged.len() == whole.len() { Likeness::Same } else { Likeness::Unknown };
    (0..paging.pages()).map(of_page).fold(of_length, Ord::max)
}
