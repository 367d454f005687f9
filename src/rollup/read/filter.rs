//! A user's filter is checked once, as it comes in. From there on each of its choices is a value's text, or null.

use super::definition::Definition;
use crate::pg::attempt::shielded;
use crate::pg::error::{Raised, Refusal};
use crate::pg::json::Json;
use crate::pg::spi;
use crate::pg::text::{parse, spell};
use crate::rollup::roles;
use pgrx::PgSqlErrorCode::{ERRCODE_INVALID_PARAMETER_VALUE, ERRCODE_LOCK_NOT_AVAILABLE, ERRCODE_QUERY_CANCELED};
use pgrx::pg_sys::{self, INT2OID, INT4OID, INT8OID, JSONBOID, Oid};
use sketch_core::plan::{Condition, Dimension, Label, Query};

/// A list or an object is a value only if it reads back the same: as text, anything would pass.
fn compound(dimension: &Dimension, choice: Json) -> Result<String, Raised> {
    let text = format!(
        "SELECT concat(value) AS label FROM jsonb_to_record(jsonb_build_object('value', $1)) typed(value {}) \
         WHERE to_jsonb(value) = $1",
        dimension.value.name
    );
    let mut label = None;
    let query = Query { text, values: Some(vec![(JSONBOID.to_u32(), choice.source())]) };
    spi::select(query, |row| label = row.tuple().maybe(c"label"))?;
    let misfit = || format!("{} is not a value of that type.", choice.source());
    label.ok_or_else(|| Refusal::new(ERRCODE_INVALID_PARAMETER_VALUE, misfit()).into())
}

fn labels(dimension: &Dimension, wanted: Json) -> Result<Vec<Label>, Raised> {
    let (type_oid, mut labels) = (Oid::from(dimension.value.id), Vec::new());
    for choice in wanted.as_list() {
        let text = match type_oid {
            _ if choice.is_null() => {
                // Results show a JSON null as they show NULL.
                labels.extend([None].into_iter().chain((type_oid == JSONBOID).then(|| Some("null".into()))));
                continue;
            }
            JSONBOID => choice.source(),
            _ if !choice.is_scalar() => compound(dimension, choice)?,
            INT2OID | INT4OID | INT8OID if choice.is_number() && choice.text().contains('.') => {
                choice.text().trim_end_matches('0').trim_end_matches('.').into()
            }
            _ => choice.text(),
        };
        // SAFETY: the value was just read as this type.
        labels.push(Some(shielded(|| unsafe { spell(type_oid, parse(type_oid, &text)) })?));
    }
    Ok(labels)
}

impl Definition {
    /// The caller has passed the gate, since an error here tells of the rollup.
    pub fn checked_filter(&self, filter: Option<Json>) -> Vec<Condition> {
        let Some(filter) = filter else { return Vec::new() };
        let Some(entries) = filter.entries() else {
            Refusal::new(
                ERRCODE_INVALID_PARAMETER_VALUE,
                format!("filter must be a JSON object, not {}", filter.source()),
            )
            .hint(r#"Write it as {"tenant": 7, "region": ["eu", "us"]}. For all rows, pass {} or leave it out."#)
            .raise()
        };
        let checked = |(name, wanted): (String, Json)| {
            let number = self.dimension_number(&name);
            let dimension = self.rollup.dimension(number);
            // Reading a value can run a domain's check, which is the owner's code.
            let read = self.enter(|| roles::as_owner(self.source().relowner, || labels(dimension, wanted)));
            Condition::among(number, read.unwrap_or_else(|error| self.refuse_filter(&name, dimension, error)))
        };
        entries.into_iter().map(checked).collect()
    }

    fn refuse_filter(&self, name: &str, dimension: &Dimension, error: Raised) -> ! {
        if [ERRCODE_LOCK_NOT_AVAILABLE as i32, ERRCODE_QUERY_CANCELED as i32].contains(&error.code()) {
            error.raise();
        }
        // SAFETY: a regtype is an OID.
        let (rollup, of_type) = (&self.name, unsafe { spell(pg_sys::REGTYPEOID, dimension.value.id.into()) });
        // SAFETY: a catalog look-up by value.
        let is_array = unsafe { pg_sys::get_element_type(dimension.value.id.into()) } != Oid::INVALID;
        let message =
            format!("invalid filter for dimension \"{name}\" of rollup \"{rollup}\", which is of type {of_type}");
        let hint = match is_array {
            true => r#"Give a list of whole arrays, as in {"tags": [["a", "b"]]}."#,
            false => {
                "Give a value or a list of values, as in {\"tenant\": 7, \"region\": [\"eu\", \"us\"]}. \
                 A filter has no operators."
            }
        };
        Refusal::with_code(error.code(), message).detail(error.message()).hint(hint).raise()
    }

    /// Filters that `checked_filter` has passed, and SQL has handed back.
    pub fn conditions_of(&self, filters: Option<Vec<Option<Json>>>) -> Vec<Condition> {
        let entries = filters.into_iter().flatten().flatten().filter_map(Json::entries).flatten();
        let labels = |wanted: Json| wanted.as_list().into_iter().map(|it| (!it.is_null()).then(|| it.text())).collect();
        entries.map(|(name, wanted)| Condition::among(self.dimension_number(&name), labels(wanted))).collect()
    }
}
