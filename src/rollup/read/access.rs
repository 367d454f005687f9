//! The gate that every read passes.

use super::definition::{Definition, entries};
use crate::pg::error::Refusal;
use crate::pg::json::Json;
use crate::pg::names::{grantees, may_use_schema};
use crate::pg::text::spell;
use crate::rollup::layout::viewed_columns;
use pgrx::PgSqlErrorCode::ERRCODE_INSUFFICIENT_PRIVILEGE;
use pgrx::pg_sys::{self, AclResult::ACLCHECK_OK, Oid};
use sketch_core::plan::{Condition, Hidden, Type, Writer};

/// What `sketch.grant_reader` gave.
#[derive(PartialEq)]
pub struct Grant {
    pub filter: Vec<Condition>,
    pub hidden: Hidden,
    pub sketches: bool,
}

struct Entry {
    role: Oid,
    filter: Json,
    values: Option<pgrx::Uuid>,
    grant: Grant,
}

pub fn refuse(message: String, hint: &str) -> ! {
    Refusal::new(ERRCODE_INSUFFICIENT_PRIVILEGE, message).hint(hint).raise()
}

impl Definition {
    pub fn caller_is(&self, role: Oid) -> bool {
        // SAFETY: a catalog look-up by value.
        unsafe { pg_sys::has_privs_of_role(self.caller, role) }
    }

    /// Whether the caller can read every row and column that the rollup counts.
    pub fn may_read_source(&self) -> bool {
        let (source, caller, select) = (self.source(), self.caller, pg_sys::ACL_SELECT as pg_sys::AclMode);
        let has_policies = source.relrowsecurity && (source.relforcerowsecurity || !self.caller_is(source.relowner));
        // SAFETY: catalog look-ups by value.
        unsafe {
            let may_read =
                |&column: &i16| pg_sys::pg_attribute_aclcheck(self.source, column, caller, select) == ACLCHECK_OK;
            (!has_policies || pg_sys::has_bypassrls_privilege(caller))
                && may_use_schema(source.relnamespace, caller)
                && (pg_sys::pg_class_aclcheck(self.source, caller, select) == ACLCHECK_OK
                    || viewed_columns(self.part("columns")).1.iter().all(may_read))
        }
    }

    /// `None` for a caller who may see everything.
    pub fn callers_grant(&self) -> Option<Grant> {
        if self.may_read_source() {
            return None;
        }
        let mut held = entries(c"reader", c"reader_pkey", self.rollup.id, usize::MAX, |row| {
            self.caller_is(row.field(c"role")).then(|| {
                let sized_by = row.field::<Vec<Option<i32>>>(c"sized_by").into_iter().flatten().collect();
                let min_size = row.maybe(c"min_group_size").map(|least| (least, sized_by));
                let hidden = Hidden { min_size, top_values: !row.field::<bool>(c"top_values") };
                let grant = Grant { filter: Vec::new(), hidden, sketches: row.field(c"sketches") };
                Entry { role: row.field(c"role"), filter: row.field(c"filter"), values: row.maybe(c"values_id"), grant }
            })
        });
        // Only a role that also holds a grant on this view has one in force.
        let in_force = grantees(self.part("group"));
        held.retain(|entry| entry.as_ref().is_some_and(|entry| in_force.contains(&entry.role)));
        let mut held: Vec<_> = held.into_iter().flatten().collect();
        if let Some(own) = held.iter().position(|entry| entry.role == self.caller) {
            held = vec![held.swap_remove(own)];
        }
        for entry in &mut held {
            entry.grant.filter = self.granted_filter(entry);
        }
        if held.iter().any(|entry| entry.grant != held[0].grant) {
            let mut roles: Vec<_> = held.iter().map(|entry| role_name(entry.role)).collect();
            roles.sort();
            refuse(
                format!("roles {{{}}} give different access to rollup \"{}\"", roles.join(","), self.name),
                "Choose one with SET ROLE, or have the owner grant access to your own role.",
            );
        }
        held.pop().map(|entry| entry.grant).or_else(|| {
            refuse(
                format!("permission denied for rollup \"{}\"", self.name),
                "A reader needs sketch.grant_reader, or SELECT on the source free of its row-level security.",
            )
        })
    }

    fn granted_filter(&self, entry: &Entry) -> Vec<Condition> {
        let names = entry.filter.entries().expect("a grant's filter is an object");
        let mut lists: Vec<_> = names.iter().map(|(name, _)| (name, self.dimension_number(name), Vec::new())).collect();
        let mut is_stored = names.is_empty();
        if let Some(id) = entry.values.filter(|_| !is_stored) {
            let writer = Writer::reusable(&self.rollup, &[]);
            let labels = lists.iter().map(|(_, n, _)| format!(" WHEN num_nulls(d{n}) = 0 THEN concat(d{n})"));
            let text = format!(
                "SELECT name::text, CASE{} END AS label FROM {} {} WHERE id = {}",
                labels.collect::<String>(),
                self.rollup.store("grants"),
                sketch_core::plan::BY_TIME,
                writer.value(&Type { id: pg_sys::UUIDOID.to_u32(), name: "uuid".into() }, id.to_string())
            );
            // The row without a name tells a filter with no choices from one whose rows a restore has left out.
            let add = |row: crate::pg::spi::Row| {
                let (row, lists) = (row.tuple(), &mut lists);
                let name: Option<String> = row.maybe(c"name");
                is_stored = true;
                if let Some((_, _, labels)) = lists.iter_mut().find(|(listed, ..)| Some(*listed) == name.as_ref()) {
                    labels.push(row.maybe(c"label"));
                }
            };
            self.select(writer.finish(text), add).unwrap_or_else(|error| error.raise());
        }
        if !is_stored {
            let role = role_name(entry.role);
            Refusal::new(
                ERRCODE_INSUFFICIENT_PRIVILEGE,
                format!("the grant of role {role} on rollup \"{}\" must be made again", self.name),
            )
            .detail("An update or a restore could not tell which values its filter stands for.")
            .hint("Have the owner call sketch.grant_reader.")
            .raise();
        }
        lists.into_iter().map(|(_, number, labels)| Condition::among(number, labels)).collect()
    }
}

fn role_name(role: Oid) -> String {
    // SAFETY: a regrole is an OID.
    unsafe { spell(pg_sys::REGROLEOID, role.into()) }
}
