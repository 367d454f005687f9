//! PostgreSQL's rows, arrays and varlenas as plain bytes. Its own readers trust every length, and so can crash.
//! A row or an array is given here without its first four bytes, as a varlena's content is.

use crate::pg::tuple::{Width, max_aligned};
use pgrx::pg_sys;
use sketch_core::{Error, Fault};

const HEADER_BYTES: usize = pg_sys::VARHDRSZ;
const TOAST_POINTER_BYTES: usize = 2 + size_of::<pg_sys::varatt_external>();

#[cold]
pub fn broken(problem: impl Into<String>) -> Error {
    Error::new(Fault::Malformed, problem)
}

fn word(bytes: &[u8], offset: usize) -> Option<usize> {
    Some(u32::from_le_bytes(*bytes.get(offset..)?.first_chunk()?) as usize)
}

/// A varlena, with its header, that lies within what holds it.
#[derive(Clone, Copy)]
pub struct Varlena<'a>(&'a [u8]);

impl<'a> Varlena<'a> {
    #[inline(always)]
    fn starting(bytes: &'a [u8]) -> Option<Self> {
        let len = match *bytes {
            [1, tag, ..] => {
                (u32::from(tag) == pg_sys::vartag_external::VARTAG_ONDISK).then_some(TOAST_POINTER_BYTES)?
            }
            [first, ..] if first & 1 == 1 => Some(usize::from(first >> 1)).filter(|&len| len > 0)?,
            [first, ..] => Some(word(bytes, 0)? >> 2).filter(|&len| len >= HEADER_BYTES << (first >> 1 & 1))?,
            [] => return None,
        };
        bytes.get(..len).map(Self)
    }

    pub fn stored(self) -> &'a [u8] {
        self.0
    }

    /// Its content, unless that is compressed or out of line.
    #[inline(always)]
    pub fn in_place(self) -> Option<&'a [u8]> {
        // SAFETY: the header was checked against these bytes.
        unsafe { crate::pg::varlena::in_place(self.0.as_ptr().into()) }
    }

    /// The id of its value in a TOAST table, if it is out of line.
    #[inline(always)]
    pub fn toast_id(self) -> Option<u32> {
        let [1, _, pointer @ ..] = self.0 else { return None };
        word(pointer, 8).map(|id| id as u32)
    }

    /// Whether PostgreSQL can be trusted to expand it or raise an error, given the row's TOAST table.
    pub fn can_expand(self, toast_table: pg_sys::Oid) -> bool {
        let [1, _, pointer @ ..] = self.0 else { return true };
        let [whole, stored, _, table] = [0, 4, 8, 12].map(|offset| word(pointer, offset).unwrap_or(0));
        let stored = stored & pg_sys::VARLENA_EXTSIZE_MASK as usize;
        table != 0 && table == toast_table.to_u32() as usize && stored >= 4 && stored + HEADER_BYTES <= whole
    }
}

/// Where a row stops making sense.
pub struct Derailed {
    /// The place of the column that runs past the row's end, or of the last if the row runs past that.
    pub column: Option<usize>,
    pub stored_columns: usize,
}

/// Calls `visit` with each varlena of a row that is not NULL, and its column's place.
#[inline(always)]
pub fn for_each_field<'a>(
    row: &'a [u8],
    widths: &[Width],
    mut visit: impl FnMut(usize, Varlena<'a>),
) -> Result<(), Derailed> {
    const NO_COLUMN: Derailed = Derailed { column: None, stored_columns: 0 };
    let (&[.., count_low, count_high, flags, _, data_start], rest) = row.split_first_chunk::<19>().ok_or(NO_COLUMN)?;
    let stored_columns = usize::from(u16::from_le_bytes([count_low, count_high]) & pg_sys::HEAP_NATTS_MASK as u16);
    let bitmap_len = if u32::from(flags) & pg_sys::HEAP_HASNULL != 0 { stored_columns.div_ceil(8) } else { 0 };
    if usize::from(data_start) != max_aligned(23 + bitmap_len) {
        return Err(NO_COLUMN);
    }
    let data = row.get(usize::from(data_start) - HEADER_BYTES..).ok_or(NO_COLUMN)?;
    let (mut offset, mut last) = (0, None);
    for (column, width) in widths.get(..stored_columns).ok_or(NO_COLUMN)?.iter().enumerate() {
        if bitmap_len > 0 && rest[column / 8] >> (column % 8) & 1 == 0 {
            continue;
        }
        last = Some(column);
        // A varlena with a one-byte header is not aligned, and padding is zero.
        if width.len > 0 || data.get(offset) == Some(&0) {
            offset = width.aligned(offset);
        }
        if width.len > 0 {
            offset += width.len as usize;
        } else {
            let value =
                data.get(offset..).and_then(Varlena::starting).ok_or(Derailed { column: last, stored_columns })?;
            offset += value.0.len();
            visit(column, value);
        }
    }
    if offset == data.len() { Ok(()) } else { Err(Derailed { column: last, stored_columns }) }
}

/// Calls `visit` with each element that is not NULL of an array of varlenas, and its place.
pub fn for_each_element<'a>(
    array: &'a [u8],
    element_type: pg_sys::Oid,
    width: Width,
    mut visit: impl FnMut(usize, Varlena<'a>),
) -> Option<()> {
    let dimensions = word(array, 0).filter(|&dimensions| dimensions <= pg_sys::MAXDIM as usize)?;
    let has_nulls = word(array, 4)? != 0;
    word(array, 8).filter(|&named| named == element_type.to_u32() as usize)?;
    let count = (0..dimensions).try_fold(usize::from(dimensions > 0), |count, dimension| {
        count.checked_mul(word(array, 12 + 4 * dimension)?)
    })?;
    let bitmap_start = 12 + 8 * dimensions;
    let bitmap = array.get(bitmap_start..)?.get(..if has_nulls { count.div_ceil(8) } else { 0 })?;
    let start = max_aligned(HEADER_BYTES + bitmap_start + bitmap.len());
    let data = array.get(start - HEADER_BYTES..).filter(|_| !has_nulls || word(array, 4) == Some(start))?;
    let mut offset = 0;
    for place in (0..count).filter(|place| !has_nulls || bitmap[place / 8] >> (place % 8) & 1 == 1) {
        let element = Varlena::starting(data.get(offset..)?)?;
        offset = width.aligned(offset + element.0.len());
        visit(place, element);
    }
    (offset == data.len()).then_some(())
}
