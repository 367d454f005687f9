//! Where the sketches lie in a value of some type: under domains, and inside arrays and rows.

use super::layout::{self, Varlena, broken};
use crate::pg::memory::Context;
use crate::pg::tuple::Width;
use crate::pg::varlena;
use pgrx::PgTupleDesc;
use pgrx::pg_sys::{self, Oid};
use sketch_core::verify::{self, Kind, Likeness};
use sketch_core::{Error, Memory, Result};

pub enum Holder {
    Sketch(Kind),
    Array { element: Box<Holder>, element_type: Oid, width: Width },
    Row(Columns),
}

pub struct Columns {
    pub widths: Vec<Width>,
    pub holders: Vec<Option<Holder>>,
}

impl Columns {
    /// `None` if no column can hold a sketch.
    pub fn of(shape: &PgTupleDesc) -> Option<Self> {
        let widths = shape.iter().map(|column| Width::new(column.attlen, column.attalign)).collect();
        let holders: Vec<_> = shape.iter().map(|column| Holder::of(column.atttypid)).collect();
        holders.iter().any(Option::is_some).then_some(Self { widths, holders })
    }
}

impl Holder {
    /// `None` if the type can hold no sketch.
    pub fn of(type_oid: Oid) -> Option<Self> {
        // That of a dropped column.
        if type_oid == Oid::INVALID {
            return None;
        }
        // SAFETY: catalog look-ups by value, which raise an error if the type is gone. A name is a C string.
        unsafe {
            pg_sys::check_stack_depth();
            let base = pg_sys::getBaseType(type_oid);
            let element_type = pg_sys::get_element_type(base);
            if element_type != Oid::INVALID {
                let element = Box::new(Self::of(element_type)?);
                let (mut len, mut by_value, mut alignment) = (0, false, 0);
                pg_sys::get_typlenbyvalalign(element_type, &mut len, &mut by_value, &mut alignment);
                return Some(Self::Array { element, element_type, width: Width::new(len, alignment) });
            }
            if pg_sys::get_typtype(base) as u8 == pg_sys::TYPTYPE_COMPOSITE {
                let shape = PgTupleDesc::from_pg_unchecked(pg_sys::lookup_rowtype_tupdesc_copy(base, -1));
                return Columns::of(&shape).map(Self::Row);
            }
            let (extension, name) = crate::pg::names::extension_and_name(base);
            let kind = match name.as_str() {
                "hll" => Kind::Hll,
                "bloom" => Kind::Bloom,
                "topk" => Kind::Topk,
                _ => return None,
            };
            (extension == "pg_sketch").then_some(Self::Sketch(kind))
        }
    }

    /// Calls `visit` with each member of an array or row that can hold a sketch, and its place.
    fn for_each_member<'a>(&self, content: &'a [u8], visit: &mut dyn FnMut(usize, &Self, Varlena<'a>)) -> Result<()> {
        match self {
            Self::Sketch(_) => Ok(()),
            Self::Array { element, element_type, width } => {
                layout::for_each_element(content, *element_type, *width, |place, it| visit(place, element, it))
                    .ok_or_else(|| broken("the array does not decode"))
            }
            Self::Row(columns) => layout::for_each_field(content, &columns.widths, |place, it| {
                columns.holders[place].iter().for_each(|holder| visit(place, holder, it));
            })
            .map_err(|_| broken("the row value does not decode")),
        }
    }

    /// Fails at the first damaged sketch.
    #[inline]
    pub fn check(&self, content: &[u8]) -> Result<()> {
        match self {
            Self::Sketch(kind) => verify::readable(content, *kind, Context::current()),
            _ => self.check_members(content),
        }
    }

    fn check_members(&self, content: &[u8]) -> Result<()> {
        let member = if matches!(self, Self::Row(_)) { "field" } else { "element" };
        let mut first = None;
        let framing = self.for_each_member(content, &mut |place, holder, value| {
            Context::allow_cancel();
            if first.is_none() {
                let checked = expand(value, Oid::INVALID, |content| holder.check(content)).flatten();
                first = checked.err().map(|it| Error::new(it.fault, format!("{member} {}: {}", place + 1, it.message)));
            }
        });
        first.map_or(framing, Err)
    }

    /// What damaged content says of a whole value of this type.
    pub fn likeness(&self, damaged: &[u8], whole: &[u8]) -> Likeness {
        if matches!(self, Self::Sketch(_)) {
            return verify::likeness(damaged, whole);
        }
        if damaged.len() != whole.len() {
            return Likeness::Unknown;
        }
        // Whatever lies between the sketches has no checksum, and so must be equal.
        let between = |range: std::ops::Range<usize>| {
            if damaged[range.clone()] == whole[range] { Likeness::Same } else { Likeness::Unknown }
        };
        let (mut verdict, mut compared) = (Likeness::Same, 0);
        let _ = self.for_each_member(whole, &mut |_, holder, value| {
            let Some(content) = value.in_place() else { return };
            let start = content.as_ptr().addr() - whole.as_ptr().addr();
            let end = start + content.len();
            verdict = verdict.max(between(compared..start)).max(holder.likeness(&damaged[start..end], content));
            compared = end;
        });
        verdict.max(between(compared..whole.len()))
    }
}

/// Lends a value's content to `read`. PostgreSQL raises an error if it cannot fetch or decompress it.
#[inline(always)]
pub fn expand<R>(value: Varlena, toast_table: Oid, read: impl FnOnce(&[u8]) -> R) -> Result<R> {
    if !value.can_expand(toast_table) {
        return Err(broken("the TOAST pointer does not decode"));
    }
    // SAFETY: it is a varlena that lies within its bounds, and if it is a pointer, one to the right table.
    Ok(unsafe { varlena::lend(value.stored().as_ptr().into(), read) })
}
