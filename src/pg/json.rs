//! Taking a `jsonb` apart, one level at a time.

use super::function::Value;
use super::text::{held, spell};
use super::varlena;
use pgrx::pg_sys::JsonbIteratorToken::{WJB_DONE, WJB_ELEM, WJB_KEY, WJB_VALUE};
use pgrx::pg_sys::{self, Datum, JsonbValue, jbvType};

/// It lasts as long as the memory context that was current when it was read.
#[derive(Clone, Copy)]
pub struct Json(JsonbValue);

impl Value<'_> for Json {
    unsafe fn of(datum: Datum) -> Self {
        let mut value = JsonbValue::default();
        // SAFETY: it is a jsonb, which is copied, since it may lie in a buffer.
        unsafe {
            let whole = pg_sys::pg_detoast_datum_copy(varlena::flat(datum)).cast::<pg_sys::Jsonb>();
            if !pg_sys::JsonbExtractScalar(&raw mut (*whole).root, &mut value) {
                pg_sys::JsonbToJsonbValue(whole, &mut value);
            }
        }
        Self(value)
    }
}

impl Json {
    fn is_container(self, flag: u32) -> bool {
        // SAFETY: the tag says which member of the union is set.
        self.0.type_ == jbvType::jbvBinary && unsafe { (*self.0.val.binary.data).header } & flag != 0
    }

    /// The keys and values of an object, or the elements of an array.
    fn children(self) -> Vec<Self> {
        // SAFETY: the callers have checked that it is a container.
        unsafe {
            let (mut rest, mut children) = (pg_sys::JsonbIteratorInit(self.0.val.binary.data), Vec::new());
            loop {
                let mut child = JsonbValue::default();
                match pg_sys::JsonbIteratorNext(&mut rest, &mut child, true) {
                    WJB_DONE => return children,
                    WJB_KEY | WJB_VALUE | WJB_ELEM => children.push(Self(child)),
                    _ => {}
                }
            }
        }
    }

    pub fn entries(self) -> Option<Vec<(String, Self)>> {
        let entry = |pair: &[Self]| (pair[0].text(), pair[1]);
        self.is_container(pg_sys::JB_FOBJECT).then(|| self.children().chunks(2).map(entry).collect())
    }

    /// The elements of an array; anything else alone.
    pub fn as_list(self) -> Vec<Self> {
        if self.is_container(pg_sys::JB_FARRAY) { self.children() } else { vec![self] }
    }

    pub fn is_null(self) -> bool {
        self.0.type_ == jbvType::jbvNull
    }

    pub fn is_number(self) -> bool {
        self.0.type_ == jbvType::jbvNumeric
    }

    pub fn is_scalar(self) -> bool {
        self.0.type_ != jbvType::jbvBinary
    }

    pub fn source(mut self) -> String {
        // SAFETY: it makes a jsonb of any value.
        unsafe { spell(pg_sys::JSONBOID, pg_sys::JsonbValueToJsonb(&mut self.0).into()) }
    }

    /// As `source`, but a string has no quotes.
    pub fn text(self) -> String {
        if self.0.type_ != jbvType::jbvString {
            return self.source();
        }
        // SAFETY: the tag says which member of the union is set.
        held(unsafe { super::list::slice(self.0.val.string.val.cast(), self.0.val.string.len as usize) })
    }
}

/// A string as JSON.
pub fn quoted(text: &str) -> String {
    let escaped = |character: char| match character {
        '"' | '\\' => format!("\\{character}"),
        ..' ' => format!("\\u{:04x}", u32::from(character)),
        _ => character.into(),
    };
    format!("\"{}\"", text.chars().map(escaped).collect::<String>())
}
