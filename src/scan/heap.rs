//! The visible rows of a heap table, a page at a time, and the columns in them.

use crate::pg::memory::Context;
use pgrx::pg_sys::{self, Datum, HeapTupleHeaderData};
use sketch_core::Vec;
use sketch_core::cpu::prefetch_all;

/// A row in a page that the scan has pinned. It is valid until the scan moves on.
#[derive(Clone, Copy)]
pub struct Row(*const HeapTupleHeaderData);

/// Puts the next page's rows in `rows`. Returns false at the end of the table.
///
/// PostgreSQL's scan picks the page, prunes it, tests each row against the snapshot and notes conflicts for
/// SERIALIZABLE. This only takes all of the rows that it found visible at once, instead of one for each call.
///
/// # Safety
/// `scan` is a live, forward heap scan with no keys.
pub unsafe fn next_page(scan: pg_sys::TableScanDesc, rows: &mut Vec<Row, Context>) -> bool {
    rows.clear();
    // SAFETY: in page mode, `rs_vistuples` lists the visible items of the pinned page, from `rs_cindex` on.
    unsafe {
        let Some(first) = pg_sys::heap_getnext(scan, pg_sys::ScanDirection::ForwardScanDirection).as_ref() else {
            return false;
        };
        rows.push(Row(first.t_data));
        if (*scan).rs_flags & pg_sys::ScanOptions::SO_ALLOW_PAGEMODE == 0 {
            return true;
        }
        let heap = &mut *scan.cast::<pg_sys::HeapScanDescData>();
        let page = pg_sys::BufferGetPage(heap.rs_cbuf);
        prefetch_all(std::slice::from_raw_parts(page.cast(), pg_sys::BLCKSZ as usize));
        let items = (&raw const (*page.cast::<pg_sys::PageHeaderData>()).pd_linp).cast::<pg_sys::ItemIdData>();
        let rest = &heap.rs_vistuples[heap.rs_cindex as usize + 1..heap.rs_ntuples as usize];
        rows.resize(1 + rest.len(), Row(first.t_data));
        for (row, &number) in rows[1..].iter_mut().zip(rest) {
            // The offset is an item's low 15 bits.
            let offset = items.add(usize::from(number) - 1).cast::<u32>().read() & 0x7FFF;
            *row = Row(page.add(offset as usize).cast());
        }
        heap.rs_cindex = heap.rs_ntuples - 1;

        if let Some(statistics) = (*heap.rs_base.rs_rd).pgstat_info.as_mut() {
            #[cfg(feature = "pg15")]
            let returned = &mut statistics.t_counts.t_tuples_returned;
            #[cfg(not(feature = "pg15"))]
            let returned = &mut statistics.counts.tuples_returned;
            *returned += rest.len() as i64;
        }
    }
    true
}

#[derive(Clone, Copy)]
struct Field {
    /// -1 for a varlena.
    len: i16,
    alignment_mask: usize,
}

/// How to find one column in a row.
pub struct Column {
    /// The table's columns, up to and including this one.
    fields: Vec<Field, Context>,
    len: i16,
    by_value: bool,
    /// Where it starts in a row with no NULLs, if that is always the same.
    fixed_offset: Option<usize>,
    /// Its value in rows that were written before it was added.
    missing: Option<Datum>,
}

impl Column {
    /// # Safety
    /// `shape` is the descriptor of an open table, which has a column at `place`.
    pub unsafe fn new(shape: pg_sys::TupleDesc, place: usize, memory: Context) -> Self {
        let mut is_null = false;
        // SAFETY: by this function's contract.
        let (missing, shape) = unsafe {
            (pg_sys::getmissingattr(shape, place as i32 + 1, &mut is_null), pgrx::PgTupleDesc::from_pg_unchecked(shape))
        };
        let mut fields = Vec::new_in(memory);
        fields.extend(shape.iter().take(place + 1).map(|field| {
            let alignment = match field.attalign as u8 {
                pg_sys::TYPALIGN_DOUBLE => pg_sys::ALIGNOF_DOUBLE,
                pg_sys::TYPALIGN_INT => pg_sys::ALIGNOF_INT,
                pg_sys::TYPALIGN_SHORT => pg_sys::ALIGNOF_SHORT,
                _ => 1,
            };
            Field { len: field.attlen, alignment_mask: alignment as usize - 1 }
        }));
        let own = fields[place];
        let end_of_earlier = fields[..place]
            .iter()
            .try_fold(0, |offset, field| Some(field.aligned(offset) + usize::try_from(field.len).ok()?));
        // A short varlena is not aligned, so its place is fixed only where aligning changes nothing.
        let fixed_offset =
            end_of_earlier.filter(|&end| own.len > 0 || own.aligned(end) == end).map(|end| own.aligned(end));
        let by_value = shape.get(place).is_some_and(|field| field.attbyval);
        Self { fields, len: own.len, by_value, fixed_offset, missing: (!is_null).then_some(missing) }
    }

    /// The value, or `None` for NULL. One that is passed by value is sign-extended.
    #[inline(always)]
    pub fn of(&self, row: Row) -> Option<Datum> {
        // SAFETY: the row is of this column's table. Its header says how many columns it has, and whether any is NULL.
        unsafe {
            let header = &*row.0;
            if usize::from(header.t_infomask2 & pg_sys::HEAP_NATTS_MASK as u16) < self.fields.len() {
                return self.missing;
            }
            let data = row.0.cast::<u8>().add(header.t_hoff.into());
            let nulls =
                (header.t_infomask & pg_sys::HEAP_HASNULL as u16 != 0).then(|| (&raw const (*row.0).t_bits).cast());
            let value = data.add(match (self.fixed_offset, nulls) {
                (Some(offset), None) => offset,
                _ => self.walk(data, nulls)?,
            });
            Some(match (self.by_value, self.len) {
                (false, _) => Datum::from(value),
                (true, 8) => Datum::from(value.cast::<i64>().read()),
                (true, 4) => Datum::from(i64::from(value.cast::<i32>().read())),
                (true, 2) => Datum::from(i64::from(value.cast::<i16>().read())),
                (true, _) => Datum::from(i64::from(value.cast::<i8>().read())),
            })
        }
    }

    /// Finds the column's offset by passing over those before it.
    #[inline(always)]
    unsafe fn walk(&self, data: *const u8, nulls: Option<*const u8>) -> Option<usize> {
        let (mut start, mut end) = (None, 0);
        for (place, field) in self.fields.iter().enumerate() {
            // SAFETY: the row has all of these fields, and a bit for each if it has a bitmap. Padding is zeros, so a
            // byte that is not zero starts a short varlena.
            unsafe {
                start = nulls.is_none_or(|nulls| *nulls.add(place / 8) >> (place % 8) & 1 == 1).then(|| {
                    let start = if field.len < 0 && *data.add(end) != 0 { end } else { field.aligned(end) };
                    end = start
                        + if field.len < 0 {
                            crate::pg::varlena::stored_len(data.add(start))
                        } else {
                            field.len as usize
                        };
                    start
                });
            }
        }
        start
    }
}

impl Field {
    #[inline(always)]
    fn aligned(self, offset: usize) -> usize {
        (offset + self.alignment_mask) & !self.alignment_mask
    }
}
