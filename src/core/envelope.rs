//! The frame around every stored sketch: a prefix, a header and a payload, cut into pages that each end in a CRC.

use crate::hash::Identity;
use crate::header::{Header, Layout};
use crate::{Append, Error, Fault, Memory, Result, Vec};
use std::ops::{Deref, Range};

pub const MAGIC: u8 = 0xE5;
pub const VERSION: u8 = 1;
/// Twice this, in hex, still fits the largest row that pg_dump can write.
pub const MOST_BYTES: usize = 500_000_000;
pub const CRC_BYTES: usize = 4;
/// The magic byte, the version and the page size. Every version keeps these, and the pages.
const PREFIX_BYTES: usize = 3;
/// The most that comes before a payload.
pub const HEAD_BYTES: usize = 64;

/// Where the pages of one value lie.
#[derive(Clone, Copy, Debug)]
pub struct Paging {
    shift: u8,
    total: usize,
}

impl Paging {
    /// From the start of a value of `total` bytes.
    #[inline(always)]
    pub fn of(start: &[u8], total: usize) -> Result<Self> {
        match *start {
            [first, ..] if first != MAGIC => Err(not_a_sketch(first)),
            _ if total <= PREFIX_BYTES + CRC_BYTES => Err(cut_short(total)),
            _ if total > MOST_BYTES => Err(too_large(total)),
            [_, _, shift @ 7..=20, ..] => Ok(Self { shift, total }),
            _ => Err(Error::malformed("the page size is out of range")),
        }
    }

    #[inline(always)]
    pub fn stride(self) -> usize {
        (1 << self.shift) + CRC_BYTES
    }

    pub fn total(self) -> usize {
        self.total
    }

    pub fn pages(self) -> usize {
        self.total.div_ceil(self.stride())
    }

    /// The stored bytes of a page, with its CRC.
    #[inline(always)]
    pub fn range(self, page: usize) -> Range<usize> {
        page * self.stride()..self.total.min((page + 1) * self.stride())
    }
}

#[inline(always)]
pub fn page_crc(page: usize, content: &[u8]) -> u32 {
    let mut crc = crc32fast::Hasher::new_with_initial(page as u32);
    crc.update(content);
    crc.finalize()
}

/// The content of a stored page, once its CRC holds.
#[inline(always)]
pub fn check_page(page: usize, stored: &[u8]) -> Result<&[u8]> {
    let (content, crc) = stored.split_last_chunk().ok_or_else(|| Error::malformed("the last page is cut short"))?;
    let (stored, computed) = (u32::from_le_bytes(*crc), page_crc(page, content));
    if stored != computed {
        return Err(checksum_mismatch(page, stored, computed));
    }
    Ok(content)
}

/// A value whose first page has been checked.
#[derive(Clone, Copy, Debug)]
pub struct Head {
    pub header: Header,
    pub paging: Paging,
    payload_start: usize,
}

impl Head {
    /// `start` holds at least the first page of a value of `total` bytes.
    #[inline(always)]
    pub fn read(start: &[u8], total: usize) -> Result<Self> {
        let paging = Paging::of(start, total)?;
        let first = start.get(paging.range(0)).ok_or_else(|| Error::malformed("the first page is cut short"))?;
        let content = check_page(0, first).map_err(|error| Self::explain(first, paging, error))?;
        if content[1] != VERSION {
            return Err(unknown_version(content[1]));
        }
        let head = Self::parse(content, paging)?;
        if head.stored_len() != total || paging.shift != head.header.layout.page_shift() {
            return Err(head.wrong_length());
        }
        Ok(head)
    }

    #[inline(always)]
    fn parse(content: &[u8], paging: Paging) -> Result<Self> {
        let (header, len) = Header::read(&content[PREFIX_BYTES..])?;
        Ok(Self { header, paging, payload_start: align(PREFIX_BYTES + len, header.layout) })
    }

    /// A value that was cut short fails its CRC too. The unchecked header only picks the message.
    #[cold]
    fn explain(first: &[u8], paging: Paging, mismatch: Error) -> Error {
        match Self::parse(first, paging) {
            Ok(head) if first.len() < paging.stride() && head.stored_len() > paging.total => head.wrong_length(),
            Err(_) if Header::ends_early(&first[PREFIX_BYTES..]) => cut_short(paging.total),
            _ => mismatch,
        }
    }

    #[inline(always)]
    fn stored_len(&self) -> usize {
        with_crcs(self.payload_start + self.header.payload_len as usize, self.paging.shift)
    }

    #[cold]
    fn wrong_length(&self) -> Error {
        let (found, expected) = (self.paging.total, self.stored_len());
        let problem = if found < expected { "cut short" } else { "of the wrong length" };
        Error::malformed(format_args!("{problem}, with {found} bytes where its header says {expected}"))
    }

    /// The page that holds a byte of the payload, and the byte's place in that page.
    #[inline(always)]
    pub fn locate(&self, payload_offset: usize) -> (usize, usize) {
        let offset = self.payload_start + payload_offset;
        (offset >> self.paging.shift, offset & ((1 << self.paging.shift) - 1))
    }
}

/// A whole value, every page of which has been checked.
#[derive(Clone, Copy)]
pub struct Stored<'a> {
    pub head: Head,
    pub bytes: &'a [u8],
}

impl<'a> Stored<'a> {
    #[inline(always)]
    pub fn open<M: Memory>(bytes: &'a [u8]) -> Result<Self> {
        crate::cpu::prefetch_all(&bytes[..bytes.len().min(8192)]);
        let head = Head::read(bytes, bytes.len())?;
        for (index, stored) in bytes.chunks(head.paging.stride()).enumerate().skip(1) {
            M::allow_cancel();
            check_page(index, stored)?;
        }
        Ok(Self { head, bytes })
    }

    /// The payload, a page at a time.
    #[inline(always)]
    pub fn pieces(&self) -> impl Iterator<Item = &'a [u8]> + use<'a> {
        let mut skip = self.head.payload_start;
        let pages = self.bytes.chunks(self.head.paging.stride());
        pages.map(move |page| &page[std::mem::take(&mut skip)..page.len() - CRC_BYTES])
    }

    /// The payload in one piece, copied only if it spans pages.
    #[inline(always)]
    pub fn payload<M: Memory>(&self, memory: M) -> Payload<'a, M> {
        if self.bytes.len() <= self.head.paging.stride() {
            return Payload::InPlace(&self.bytes[self.head.payload_start..self.bytes.len() - CRC_BYTES]);
        }
        let mut joined = Vec::with_capacity_in(self.head.header.payload_len as usize, memory);
        self.pieces().for_each(|piece| joined.append_slice(piece));
        Payload::Joined(joined)
    }
}

pub enum Payload<'a, M: Memory> {
    InPlace(&'a [u8]),
    Joined(Vec<u8, M>),
}

impl<M: Memory> Deref for Payload<'_, M> {
    type Target = [u8];

    #[inline(always)]
    fn deref(&self) -> &[u8] {
        match self {
            Self::InPlace(bytes) => bytes,
            Self::Joined(bytes) => bytes,
        }
    }
}

/// Appends a stored value to `out`.
pub fn seal<M: Memory>(layout: Layout, identity: Identity, payload: &[u8], out: &mut Vec<u8, M>) -> Result<()> {
    let shift = layout.page_shift();
    let mut head = [0; HEAD_BYTES];
    head[..PREFIX_BYTES].copy_from_slice(&[MAGIC, VERSION, shift]);
    let header = Header { layout, identity, payload_len: payload.len() as u32 };
    let head_len = align(PREFIX_BYTES + header.write(&mut head[PREFIX_BYTES..]), layout);
    let total = with_crcs(head_len + payload.len(), shift);
    if total > MOST_BYTES {
        return Err(too_large(total));
    }

    out.reserve_exact(total);
    let mut page_start = out.len();
    out.append_slice(&head[..head_len]);
    let (first, rest) = payload.split_at(payload.len().min((1 << shift) - head_len));
    for (page, piece) in std::iter::once(first).chain(rest.chunks(1 << shift)).enumerate() {
        M::allow_cancel();
        out.append_slice(piece);
        let crc = page_crc(page, &out[page_start..]);
        out.append_slice(&crc.to_le_bytes());
        page_start = out.len();
    }
    Ok(())
}

#[inline(always)]
fn align(len: usize, layout: Layout) -> usize {
    (len + layout.alignment() - 1) & !(layout.alignment() - 1)
}

#[inline(always)]
fn with_crcs(len: usize, shift: u8) -> usize {
    len + ((len + (1 << shift) - 1) >> shift) * CRC_BYTES
}

#[cold]
fn not_a_sketch(first: u8) -> Error {
    Error::malformed(format_args!("it starts with byte 0x{first:02x}, not 0x{MAGIC:02x}"))
}

#[cold]
fn cut_short(total: usize) -> Error {
    Error::malformed(format_args!("cut short at {total} bytes"))
}

#[cold]
fn too_large(total: usize) -> Error {
    Error::new(Fault::Limit, format!("a sketch of {total} bytes is past the limit of {MOST_BYTES}"))
        .hint("Split the values among several sketches.")
}

#[cold]
fn unknown_version(version: u8) -> Error {
    if version < VERSION {
        return Error::malformed(format_args!("there is no format version {version}"));
    }
    Error::new(
        Fault::NewerVersion,
        format!("sketch has format version {version}, and this build reads up to {VERSION}"),
    )
    .hint("Upgrade pg_sketch on this server.")
}

#[cold]
fn checksum_mismatch(page: usize, stored: u32, computed: u32) -> Error {
    let message = format!("sketch checksum mismatch in page {page}: stored {stored:08x}, computed {computed:08x}");
    Error::new(Fault::Checksum { page, stored, computed }, message)
}
