//! What a trigger needs to know of a rollup and of one table of its source. It all comes from the system catalogs,
//! which a writer sees as they are now, however old its snapshot.

use super::relation::{find_relation, refuse};
use super::time::{TimeZone, finite};
use crate::pg::list::{downcast, pointers};
use crate::pg::memory::Context;
use crate::pg::relation::{ACCESS_SHARE, Relation};
use crate::pg::tuple::Tuple;
use crate::pg::value::ValueHasher;
use pgrx::pg_sys::{self, NodeTag, Oid};
use sketch_core::Result;
use sketch_core::calendar::{Unit, Width};
use std::ffi::{CStr, CString};
use std::num::NonZeroUsize;
use std::ops::Range;

const STORE: &CStr = c"sketch_store";

unsafe extern "C-unwind" {
    fn typeInheritsFrom(subclass: Oid, superclass: Oid) -> bool;
}

/// The column of a table that the first dimension is a copy of.
#[derive(Clone, Copy)]
pub struct Tenant {
    pub column: NonZeroUsize,
    /// The dimension's type, whose values are stored as the column's are.
    pub type_oid: Oid,
    pub len: i16,
}

pub struct Layout {
    pub rollup: i32,
    pub table: Oid,
    pub source: Oid,
    pub notes: Oid,
    pub fence: Oid,
    pub late: Oid,
    pub late_rows: Oid,
    /// The columns of the table that the rollup reads, time first, in the order of the late log.
    pub columns: Vec<NonZeroUsize>,
    pub types: Vec<Oid>,
    pub tenant: Option<Tenant>,
    tenant_notes: CString,
    time_type: Oid,
    time_unit: Option<Unit>,
    width: Width,
    zone: TimeZone,
}

impl Layout {
    /// `None` if no such rollup counts this table, as when the table alone was restored from a dump.
    pub fn find(table: Oid, arguments: &[&[u8]], has_left: bool) -> Result<Option<Self>> {
        let [id, months, seconds, zone] = arguments else { return Ok(None) };
        // See sketch_internal.capture_arguments.
        let (time_unit, zone) = match zone.splitn(3, |&byte| byte == b',').collect::<Vec<_>>()[..] {
            [_, unit, calendar] => (Unit::named(unit), calendar),
            _ => (None, *zone),
        };
        let number = |text: &[u8]| String::from_utf8_lossy(text).parse::<i64>().unwrap_or(0);
        let stored = ["notes", "fence", "late", "late_rows", "columns"].map(|part| stored_relation(number(id), part));
        let [Some(notes), Some(fence), Some(late), Some(late_rows), Some(view)] = stored else { return Ok(None) };
        let (source, source_columns) = viewed_columns(view);
        // SAFETY: these only read the catalogs; the boundary turns their errors into unwinding.
        unsafe {
            let (ours, theirs) = (pg_sys::get_rel_type_id(table), pg_sys::get_rel_type_id(source));
            if table != source && !has_left && !pg_sys::ffi::pg_guard_ffi_boundary(|| typeInheritsFrom(ours, theirs)) {
                return Ok(None);
            }
            // A partition has the columns of its parent under the same names, but maybe in another order.
            let here = |&number: &i16| pg_sys::get_attnum(table, pg_sys::get_attname(source, number, false));
            let numbers: Vec<i16> = source_columns.iter().map(here).collect();
            let types: Vec<Oid> = numbers.iter().map(|&number| pg_sys::get_atttype(table, number)).collect();
            let checked = |&number: &i16| NonZeroUsize::new(number.max(0) as usize).expect("columns are inherited");
            let copied = stored_relation(number(id), "rows").and_then(|rows| copied_tenant(rows, source));
            let tenant = copied.map(|(column, type_oid)| Tenant {
                column: checked(&here(&column)),
                type_oid,
                len: pg_sys::get_typlen(type_oid),
            });
            Ok(Some(Self {
                rollup: number(id) as i32,
                table,
                source,
                notes,
                fence,
                late,
                late_rows,
                columns: numbers.iter().map(checked).collect(),
                tenant,
                tenant_notes: stored_name(number(id), "tenant_notes"),
                time_type: pg_sys::getBaseType(types[0]),
                time_unit,
                types,
                width: Width::new(number(months), i128::from(number(seconds)) * 1_000_000)?,
                zone: TimeZone::named(zone)?,
            }))
        }
    }

    /// `None` for a row that belongs to no bucket.
    #[inline]
    pub fn moment(&self, row: Tuple) -> Option<i64> {
        let time = row.get(self.columns[0])?.value();
        match self.time_type {
            pg_sys::TIMESTAMPTZOID => finite(time as i64),
            pg_sys::TIMESTAMPOID => self.zone.timestamp_instant(time as i64),
            pg_sys::DATEOID => self.zone.date_instant(time as i32),
            pg_sys::INT8OID => self.time_unit?.moment(time as i64),
            pg_sys::INT4OID => self.time_unit?.moment((time as i32).into()),
            pg_sys::INT2OID => self.time_unit?.moment((time as i16).into()),
            _ => None,
        }
    }

    /// The columns of a row that the rollup reads, as the late log has them.
    pub fn counted<'a>(&'a self, row: Tuple<'a>) -> impl Iterator<Item = Option<pg_sys::Datum>> + 'a {
        self.columns.iter().map(move |&column| row.get(column))
    }

    /// A catalog that awaits its update lacks this.
    pub fn log_of_changes(&self) -> Option<Oid> {
        stored_relation(self.rollup.into(), "changed")
    }

    /// Such a catalog lacks this too.
    pub fn tenant_notes(&self) -> Option<Oid> {
        find_relation(STORE, &self.tenant_notes)
    }

    pub fn bucket(&self, moment: i64) -> Range<i64> {
        self.width.holding(moment, &self.zone)
    }
}

fn stored_name(rollup: i64, part: &str) -> CString {
    CString::new(format!("rollup_{rollup}_{part}")).expect("the name holds no NUL")
}

pub fn stored_relation(rollup: i64, part: &str) -> Option<Oid> {
    find_relation(STORE, &stored_name(rollup, part))
}

/// The column of the source that a view shows unchanged as `d1`, and the type that it has there.
fn copied_tenant(rows: Oid, source: Oid) -> Option<(i16, Oid)> {
    let view = Relation::try_open(rows).filter(|view| view.kind() == pg_sys::RELKIND_VIEW)?;
    // SAFETY: the query of a view lives while that is open. Its lock is given back once it is closed, since an update
    // may replace the view and must not wait for writers.
    unsafe {
        let query = &*pg_sys::get_view_query(view.raw());
        let mut entries = pointers::<pg_sys::TargetEntry>(query.targetList).iter().map(|&entry| &*entry);
        let first = entries.find(|entry| !entry.resname.is_null() && CStr::from_ptr(entry.resname) == c"d1");
        let copied = first.and_then(|entry| {
            let column = downcast::<pg_sys::Var>(unconverted(entry.expr.cast()), NodeTag::T_Var)?;
            let table = *pointers::<pg_sys::RangeTblEntry>(query.rtable).get(column.varno as usize - 1)?;
            ((*table).relid == source && column.varattno > 0)
                .then(|| (column.varattno, pg_sys::exprType(entry.expr.cast())))
        });
        drop(view);
        pg_sys::UnlockRelationOid(rows, ACCESS_SHARE);
        copied
    }
}

/// An expression without the casts that leave the bytes of its value as they are.
///
/// # Safety
/// `node` is an expression.
unsafe fn unconverted(node: *mut pg_sys::Node) -> *mut pg_sys::Node {
    // SAFETY: by this function's contract. The tag says what a node is.
    unsafe {
        let inner = match (*node).type_ {
            NodeTag::T_RelabelType => (*node.cast::<pg_sys::RelabelType>()).arg,
            NodeTag::T_CoerceToDomain => (*node.cast::<pg_sys::CoerceToDomain>()).arg,
            NodeTag::T_CollateExpr => (*node.cast::<pg_sys::CollateExpr>()).arg,
            _ => return node,
        };
        unconverted(inner.cast())
    }
}

/// The table, and the numbers of its columns, that a view lists.
pub fn viewed_columns(view: Oid) -> (Oid, Vec<i16>) {
    let view = Relation::open(view, pg_sys::AccessShareLock);
    // SAFETY: the relation is open, and is checked to be a view, whose query is a list of target entries.
    let entries: Vec<_> = unsafe {
        if view.kind() != pg_sys::RELKIND_VIEW {
            refuse(&view, "it is not a view");
        }
        let list = (*pg_sys::get_view_query(view.raw())).targetList;
        let entries = pointers::<pg_sys::TargetEntry>(list);
        entries.iter().map(|&entry| ((*entry).resorigtbl, (*entry).resorigcol)).collect()
    };
    match entries.first() {
        Some(&(source, _)) if entries.iter().all(|&(table, column)| table == source && column > 0) => {
            (source, entries.iter().map(|&(_, column)| column).collect())
        }
        _ => refuse(&view, "its query has changed"),
    }
}

sql_function! {
    fn holds_enum(_, type_oid: Oid, collation: Oid) {
        Ok(Some(ValueHasher::new(type_oid, collation, Context::current())?.holds_enum().into()))
    }
}
