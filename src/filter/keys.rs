//! One hash for all the columns of an index key.

use pgrx::PgSqlErrorCode;
use pgrx::pg_sys::{self, Datum, Oid};

use super::meta::scramble;
use crate::pg::error::{raise, raise_with};
use crate::pg::list::slice;
use crate::pg::memory::Context;
use crate::pg::names::type_name;
use crate::pg::value::LoopHasher;

pub struct KeyHasher {
    columns: sketch_core::Vec<LoopHasher, Context>,
}

impl KeyHasher {
    /// # Safety
    /// `index` is open, and `memory` outlives the result.
    pub unsafe fn new(index: pg_sys::Relation, memory: Context) -> KeyHasher {
        let mut columns = sketch_core::Vec::new_in(memory);
        // SAFETY: the caller's promise.
        columns.extend(unsafe {
            key_types(index)
                .map(|(oid, collation)| LoopHasher::new(oid, collation, memory).unwrap_or_else(|error| raise(error)))
        });
        KeyHasher { columns }
    }

    /// The key's hash, or none if a column is NULL, since such a key equals nothing.
    ///
    /// # Safety
    /// `values` and `nulls` have an entry of the right type for each column.
    pub unsafe fn hash(&mut self, values: *const Datum, nulls: *const bool) -> Option<u64> {
        let mut key = 0;
        for (column, hasher) in self.columns.iter_mut().enumerate() {
            // SAFETY: the caller's promise.
            let hashed = unsafe {
                if *nulls.add(column) {
                    return None;
                }
                hasher.hash(*values.add(column), Ok)
            };
            key = hashed.unwrap_or_else(|error| raise(error)).hash ^ scramble(key, 0);
        }
        Some(key)
    }
}

/// Refuses key types whose hashes DDL can change without rebuilding the index:
/// an enum's label can be renamed, and a row type can gain or lose a field.
///
/// # Safety
/// `index` is open.
pub unsafe fn refuse_unstable_types(index: pg_sys::Relation) {
    // SAFETY: the caller's promise.
    for (oid, _) in unsafe { key_types(index) } {
        let (why, hint) = match innermost_kind(oid) {
            pg_sys::TYPTYPE_ENUM => (
                "renaming an enum label would change its hash",
                "Store the label as text or a number, or use a B-tree.",
            ),
            pg_sys::TYPTYPE_COMPOSITE => (
                "altering a row type would change its hash",
                "Index the fields as separate keys, such as ((address).city, (address).street).",
            ),
            _ => continue,
        };
        raise_with(
            PgSqlErrorCode::ERRCODE_FEATURE_NOT_SUPPORTED,
            format!("a bloom_filter index cannot hold type {}: {why}", type_name(oid)),
            hint,
        );
    }
}

/// The `typtype` of what lies inside any domains, arrays and ranges.
fn innermost_kind(oid: Oid) -> u8 {
    // SAFETY: catalog look-ups by value.
    unsafe {
        let base = pg_sys::getBaseType(oid);
        let inner =
            [pg_sys::get_element_type(base), pg_sys::get_range_subtype(base), pg_sys::get_multirange_range(base)];
        let inner = inner.into_iter().find(|&inner| inner != Oid::INVALID);
        inner.map_or_else(|| pg_sys::get_typtype(base) as u8, innermost_kind)
    }
}

/// The type and collation of each key of an index that stays open.
unsafe fn key_types(index: pg_sys::Relation) -> impl Iterator<Item = (Oid, Oid)> {
    // SAFETY: an index has a column and a collation for each key.
    unsafe {
        let collations = slice((*index).rd_indcollation, (*(*index).rd_index).indnkeyatts as usize);
        (1..).zip(collations).map(move |(key, &collation)| (pg_sys::SPI_gettypeid((*index).rd_att, key), collation))
    }
}
