//! The tuples of tables, of catalogs and of composite values.

use super::memory::Context;
use super::varlena;
use pgrx::PgTupleDesc;
use pgrx::pg_sys::{self, Datum, HeapTupleHeader, Oid};
use sketch_core::Vec;
use std::marker::PhantomData;
use std::num::NonZeroUsize;

#[derive(Clone, Copy)]
pub struct Tuple<'a> {
    header: HeapTupleHeader,
    shape: pg_sys::TupleDesc,
    lifetime: PhantomData<&'a ()>,
}

impl<'a> Tuple<'a> {
    /// # Safety
    /// `shape` describes the tuple, and both outlive `'a`.
    #[inline(always)]
    pub unsafe fn new(header: HeapTupleHeader, shape: pg_sys::TupleDesc) -> Self {
        Self { header, shape, lifetime: PhantomData }
    }

    pub fn shape(self) -> pg_sys::TupleDesc {
        self.shape
    }

    /// PostgreSQL's readers of columns use no other field.
    #[inline(always)]
    fn handle(self) -> pg_sys::HeapTupleData {
        pg_sys::HeapTupleData { t_data: self.header, ..Default::default() }
    }

    #[inline]
    pub fn get(self, column: NonZeroUsize) -> Option<Datum> {
        // SAFETY: by the contract of `new`; a number past the last column is caught first.
        unsafe {
            assert!(column.get() <= (*self.shape).natts as usize);
            pgrx::heap_getattr_raw(&mut self.handle(), column, self.shape)
        }
    }

    /// # Safety
    /// Both slices have room for every column.
    #[inline(always)]
    pub unsafe fn get_all(self, values: &mut [Datum], nulls: &mut [bool]) {
        // SAFETY: by this function's contract, and that of `new`.
        unsafe { pg_sys::heap_deform_tuple(&mut self.handle(), self.shape, values.as_mut_ptr(), nulls.as_mut_ptr()) }
    }

    /// # Safety
    /// The tuple is of the catalog whose fixed columns `T` lists.
    pub unsafe fn fixed_columns<T>(self) -> &'a T {
        // SAFETY: by this function's contract.
        unsafe { &*pg_sys::heap_tuple_get_struct(&mut self.handle()) }
    }

    /// Lends `read` the bytes of a column, which are the same for a value wherever it is stored. `None` for NULL.
    pub fn with_bytes<R>(self, column: NonZeroUsize, read: impl FnOnce(Option<&[u8]>) -> R) -> R {
        let Some(value) = self.get(column) else { return read(None) };
        // SAFETY: the value is of the column's type, whose length says how to read it.
        unsafe {
            let columns = PgTupleDesc::from_pg_unchecked(self.shape);
            let column = columns.get(column.get() - 1).expect("get has checked the number");
            match column.attlen {
                _ if column.attbyval => read(Some(&value.value().to_le_bytes()[..column.attlen as usize])),
                -1 => varlena::lend(value, |bytes| read(Some(bytes))),
                len => read(Some(std::slice::from_raw_parts(value.cast_mut_ptr(), len as usize))),
            }
        }
    }

    /// Whether a column has the same bytes in two rows of one shape.
    pub fn agrees_with(self, other: Self, column: NonZeroUsize) -> bool {
        self.get(column) == other.get(column)
            || self.with_bytes(column, |ours| other.with_bytes(column, |theirs| ours == theirs))
    }

    /// Where a live row is in its table.
    pub fn place(self) -> pg_sys::ItemPointerData {
        // SAFETY: by the contract of `new`.
        unsafe { (*self.header).t_ctid }
    }

    /// Whether this transaction wrote the row.
    pub fn is_own(self) -> bool {
        // SAFETY: it only reads the backend's state.
        unsafe { pg_sys::TransactionIdIsCurrentTransactionId(self.xmin()) }
    }

    /// The command that inserted the row, if this transaction did and not by an UPDATE.
    pub fn inserted_by(self) -> Option<pg_sys::CommandId> {
        // SAFETY: by the contract of `new`, and the row is this transaction's.
        unsafe {
            let is_new = self.is_own() && (*self.header).t_infomask & pg_sys::HEAP_UPDATED as u16 == 0;
            is_new.then(|| pg_sys::HeapTupleHeaderGetCmin(self.header))
        }
    }

    /// # Safety
    /// This transaction has deleted the row.
    pub unsafe fn deleted_by(self) -> pg_sys::CommandId {
        // SAFETY: by this function's contract, and that of `new`.
        unsafe { pg_sys::HeapTupleHeaderGetCmax(self.header) }
    }

    /// Whether this deleted row is the first half of an UPDATE that moved it to another partition.
    pub fn has_moved(self) -> bool {
        // SAFETY: by the contract of `new`.
        unsafe { u32::from((*self.header).t_ctid.ip_posid) == pg_sys::MovedPartitionsOffsetNumber }
    }

    pub fn xmin(self) -> pg_sys::TransactionId {
        // SAFETY: by the contract of `new`.
        unsafe { pg_sys::HeapTupleHeaderGetXmin(self.header) }
    }
}

/// A row of its own, with nothing out of line, which outlasts the memory contexts of a statement.
pub struct OwnedTuple(std::vec::Vec<u64>);

impl OwnedTuple {
    /// # Safety
    /// There is a value of the right type for each column of `shape`.
    pub unsafe fn new(shape: pg_sys::TupleDesc, values: impl Iterator<Item = Option<Datum>>) -> Self {
        let (mut values, mut nulls): (std::vec::Vec<_>, std::vec::Vec<_>) =
            values.map(|value| (value.unwrap_or(Datum::null()), value.is_none())).unzip();
        // SAFETY: by this function's contract. The copy is as long as the tuple, and aligned as one.
        unsafe {
            let formed = pg_sys::heap_form_tuple(shape, values.as_mut_ptr(), nulls.as_mut_ptr());
            let flat = pg_sys::heap_copy_tuple_as_datum(formed, shape).cast_mut_ptr::<u8>();
            let len = varlena::stored_len(flat);
            let mut words = vec![0; len.div_ceil(8)];
            flat.copy_to_nonoverlapping(words.as_mut_ptr().cast(), len);
            pg_sys::pfree(flat.cast());
            pg_sys::heap_freetuple(formed);
            Self(words)
        }
    }

    /// # Safety
    /// `shape` has the columns that this was made with, and outlives the result.
    pub unsafe fn read(&self, shape: pg_sys::TupleDesc) -> Tuple<'_> {
        // SAFETY: by this function's contract. Reading a tuple writes nothing to it.
        unsafe { Tuple::new(self.0.as_ptr().cast_mut().cast(), shape) }
    }

    /// A copy in the current context, as a composite value.
    pub fn to_datum(&self) -> Datum {
        let bytes = size_of_val(&self.0[..]);
        // SAFETY: the allocation is as long as the words.
        unsafe {
            let copy = pg_sys::palloc(bytes).cast::<u64>();
            copy.copy_from_nonoverlapping(self.0.as_ptr(), self.0.len());
            Datum::from(copy)
        }
    }
}

/// A composite value's tuple, detoasted into the current context if need be, and the type and modifier that it names.
///
/// # Safety
/// `datum` is a composite value.
#[inline(always)]
pub unsafe fn composite(datum: Datum) -> (HeapTupleHeader, (Oid, i32)) {
    // SAFETY: by this function's contract.
    unsafe {
        let header: HeapTupleHeader = varlena::flat(datum).cast();
        (header, ((*header).t_choice.t_datum.datum_typeid, (*header).t_choice.t_datum.datum_typmod))
    }
}

/// How a column's values are laid out. A length of -1 is a varlena's.
#[derive(Clone, Copy)]
pub struct Width {
    pub len: i16,
    alignment_mask: usize,
}

impl Width {
    pub fn new(len: i16, alignment: std::ffi::c_char) -> Self {
        let alignment = match alignment as u8 {
            pg_sys::TYPALIGN_DOUBLE => pg_sys::ALIGNOF_DOUBLE,
            pg_sys::TYPALIGN_INT => pg_sys::ALIGNOF_INT,
            pg_sys::TYPALIGN_SHORT => pg_sys::ALIGNOF_SHORT,
            _ => 1,
        };
        Self { len, alignment_mask: alignment as usize - 1 }
    }

    #[inline(always)]
    pub fn aligned(self, offset: usize) -> usize {
        (offset + self.alignment_mask) & !self.alignment_mask
    }
}

/// Where the data of a tuple or an array starts, after a header of this length.
#[inline(always)]
pub fn max_aligned(offset: usize) -> usize {
    Width { len: 0, alignment_mask: pg_sys::MAXIMUM_ALIGNOF as usize - 1 }.aligned(offset)
}

/// How to find one column in many tuples, in less time than `Tuple::get`.
pub struct Column {
    /// The table's columns, up to and including this one.
    fields: Vec<Width, Context>,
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
            (pg_sys::getmissingattr(shape, place as i32 + 1, &mut is_null), PgTupleDesc::from_pg_unchecked(shape))
        };
        let mut fields = Vec::new_in(memory);
        fields.extend(shape.iter().take(place + 1).map(|field| Width::new(field.attlen, field.attalign)));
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
    ///
    /// # Safety
    /// `row` is a live tuple of this column's table.
    #[inline(always)]
    pub unsafe fn of(&self, row: HeapTupleHeader) -> Option<Datum> {
        // SAFETY: by this function's contract. The header says how many columns there are, and whether any is NULL.
        unsafe {
            let header = &*row;
            if usize::from(header.t_infomask2 & pg_sys::HEAP_NATTS_MASK as u16) < self.fields.len() {
                return self.missing;
            }
            let data = row.cast::<u8>().add(header.t_hoff.into());
            let nulls =
                (header.t_infomask & pg_sys::HEAP_HASNULL as u16 != 0).then(|| (&raw const (*row).t_bits).cast());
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
                    end = start + if field.len < 0 { varlena::stored_len(data.add(start)) } else { field.len as usize };
                    start
                });
            }
        }
        start
    }
}
