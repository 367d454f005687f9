//! Finding what the stored buckets lack for a question, in a time that does not grow with notes that repeat.

use super::definition::{Definition, Given, entries};
use super::reading::Reading;
use crate::pg::relation::Relation;
use crate::pg::spi::Row;
use crate::rollup::zone;
use pgrx::pg_sys;
use sketch_core::Result;
use sketch_core::plan::{BY_TENANT, BY_TIME, Condition, Exception, Label, Notes, Question, TENANT, Times, Writer};
use std::collections::BTreeMap;
use std::ops::Range;

/// A bucket with notes for more tenants than this counts as noted for all, unless the question lists a few.
const MAX_TENANTS_A_BUCKET: usize = 64;
const FEW_TENANTS: usize = 8;

impl Definition {
    fn open(&self, part: &str) -> Relation {
        crate::rollup::relation::open_heap(self.part(part), pg_sys::AccessShareLock)
    }

    fn has_rows(&self, part: &str) -> bool {
        // SAFETY: there is no key.
        !unsafe { self.open(part).find(c"", &[], 1, |_| ()) }.is_empty()
    }

    /// Whether the running statement may have written rows that have no note yet.
    pub fn is_being_written(&self) -> bool {
        // SAFETY: it only reads the backend's state.
        let has_written = unsafe { pg_sys::GetTopTransactionIdIfAny() } != pg_sys::InvalidTransactionId;
        has_written && self.ask("sketch_internal.is_being_written(r)", &[]) == Some(true)
    }

    /// Whether the buckets were built under the definitions and the rules of the zone that hold now.
    fn means_the_same(&self) -> Result<bool> {
        let rows = entries(c"meaning", c"meaning_pkey", self.rollup.id, usize::MAX, |row| {
            let has_slack = row.maybe::<pg_sys::Interval>(c"slack").is_some();
            (row.field::<String>(c"subject") == "zone", row.field::<i64>(c"hash"), has_slack)
        });
        let definitions = rows.iter().find(|(is_zone, ..)| !is_zone).map(|&(_, hash, _)| hash);
        let zone = rows.iter().find(|(is_zone, ..)| *is_zone).map(|_| zone::hash(self.rollup.zone_name.as_bytes()));
        let zone = zone.transpose()?;
        Ok(rows
            .iter()
            .all(|&(is_zone, hash, has_slack)| !has_slack && Some(hash) == if is_zone { zone } else { definitions }))
    }

    /// The moments, among some, at which a refresh has left out a row.
    pub fn rejected(&self, times: &Times) -> Times {
        if entries(c"reject", c"reject_pkey", self.rollup.id, 1, |_| ()).is_empty() {
            return Times::default();
        }
        self.ask("sketch_internal.rejected_times(r, $2)", &[Given::Times(times)]).unwrap_or_default()
    }

    fn has_tenant_notes(&self, range: &Range<i64>) -> bool {
        let notes = self.open("tenant_notes");
        let keys = [
            (pg_sys::BTGreaterEqualStrategyNumber, pg_sys::F_TIMESTAMPTZ_GE, range.start.into()),
            (pg_sys::BTLessStrategyNumber, pg_sys::F_TIMESTAMPTZ_LT, range.end.into()),
        ];
        let suffix = if self.rollup.dimensions.is_empty() { "" } else { "_d1" };
        let index = crate::pg::text::c_string(&format!("{}_starts{suffix}_idx", notes.name()));
        // SAFETY: the column is checked to be a timestamptz.
        notes.columns().get(0).is_none_or(|column| column.atttypid != pg_sys::TIMESTAMPTZOID)
            || !unsafe { notes.find(&index, &keys, 1, |_| ()) }.is_empty()
    }
}

/// A WITH query that gives one note of each bucket, and steps over the others in the index.
fn one_a_bucket(name: &str, writer: &Writer, range: &Range<i64>, condition: &str) -> String {
    let (table, ends) = (writer.rollup.store("tenant_notes"), writer.moment(range.end));
    let first = |bound: &str| {
        format!(
            "(SELECT * FROM {table} {BY_TIME} WHERE starts {bound} AND starts < {ends} AND {condition} \
             ORDER BY starts LIMIT 1)"
        )
    };
    let (start, next) = (first(&format!(">= {}", writer.moment(range.start))), first("> last.starts"));
    format!(
        "(WITH RECURSIVE found AS ({start} UNION ALL SELECT next.* FROM found last, LATERAL {next} next) \
         TABLE found) {name}"
    )
}

/// Queries for one note of each bucket and tenant that may pass some conditions, or for one that stands for all.
fn tenants_sql(writer: &Writer, range: &Range<i64>, conditions: &[&Condition]) -> Vec<String> {
    let columns = "0, 0, starts, ends";
    let few = conditions.iter().find_map(|condition| match condition {
        Condition::Among(_, tenants) if tenants.len() <= FEW_TENANTS => Some(tenants),
        _ => None,
    });
    let wanted = writer.conditions(conditions.iter().copied());
    if let Some(tenants) = few {
        let notes =
            |tenant: &Label| one_a_bucket("own", writer, range, &writer.among(TENANT, std::slice::from_ref(tenant)));
        let tenants = tenants.iter().filter(|tenant| tenant.is_some());
        return tenants
            .map(|it| format!("SELECT d1, false, {columns} FROM {} WHERE true{wanted}", notes(it)))
            .collect();
    }
    let first = |condition: &str| {
        let table = writer.rollup.store("tenant_notes");
        format!(
            "(SELECT d1 FROM {table} {BY_TIME} WHERE starts = last.starts AND {condition} ORDER BY d1 LIMIT 1) next"
        )
    };
    vec![format!(
        "(WITH RECURSIVE each AS (
            SELECT next.d1, starts, ends, 1 AS place FROM {}, LATERAL {}
            UNION ALL SELECT next.d1, starts, ends, place + 1 FROM each last, LATERAL {}
            WHERE place <= {MAX_TENANTS_A_BUCKET})
          SELECT d1, place > {MAX_TENANTS_A_BUCKET}, {columns} FROM each
          WHERE place > {MAX_TENANTS_A_BUCKET} OR true{wanted})",
        one_a_bucket("last", writer, range, "d1 IS DISTINCT FROM NULL"),
        first("d1 IS DISTINCT FROM NULL"),
        first(&format!("d1 {} last.d1", writer.rollup.dimension(TENANT).follows))
    )]
}

/// A query for the noted buckets, if `are_noted`, and for the buckets of some levels that overflow.
fn exceptions_sql(
    writer: &Writer,
    conditions: &[&Condition],
    range: &Range<i64>,
    are_noted: bool,
    levels: &[usize],
) -> String {
    let rollup = writer.rollup;
    let for_all = if rollup.dimensions.is_empty() { "true" } else { "d1 IS NOT DISTINCT FROM NULL" };
    let everyone = format!(
        "SELECT NULL::text AS tenant, true AS is_for_all, 0 AS level, 0 AS blamed, starts, ends \
         FROM {} WHERE {are_noted}",
        one_a_bucket("everyone", writer, range, for_all)
    );
    let mut found =
        if are_noted && !rollup.dimensions.is_empty() { tenants_sql(writer, range, conditions) } else { Vec::new() };
    found.extend(levels.iter().map(|&level| {
        format!(
            "SELECT d1, false, {level}, overflow, bucket, bucket FROM {} {BY_TENANT} \
             WHERE overflow IS NOT NULL AND {}{}",
            rollup.store(&format!("level_{level}")),
            writer.in_times("bucket", &range.clone().into()),
            writer.conditions(conditions.iter().copied())
        )
    }));
    if found.is_empty() {
        return everyone;
    }
    // Tenants that are equal get one spelling.
    format!(
        "{everyone}
         UNION ALL SELECT first_value(CASE WHEN num_nulls(d1) = 0 THEN concat(d1) END) OVER (PARTITION BY d1),
           is_for_all, level, blamed, starts, ends FROM ({}) found(d1, is_for_all, level, blamed, starts, ends)",
        found.join(" UNION ALL ")
    )
}

impl Reading {
    /// The notes, and for each exception that overflows the dimension that made it.
    pub(super) fn notes(&self, question: &Question, rejected: &Times) -> Result<(Notes, Vec<usize>)> {
        let (definition, rollup, times) = (&self.definition, &self.definition.rollup, &question.times);
        let (range, expired) = (rollup.grid_of(1).around(times).hull(), rollup.expired());
        let is_being_written = definition.is_being_written();
        let is_usual = !definition.is_arriving && !is_being_written && definition.means_the_same()?;
        let unusable =
            || definition.ask("sketch_internal.unusable_times(r, $2)", &[Given::Times(times)]).unwrap_or_default();
        let mut notes = Notes { everyone: if is_usual { Times::default() } else { unusable() }, ..Notes::default() };
        if !rejected.is_empty() {
            // A row that has stopped raising is taken to be counted again wherever any tenant is noted.
            notes.everyone = &notes.everyone | &(&unusable() & &rollup.grid_of(1).around(rejected));
        }
        if times.overlaps(&expired)
            && (is_being_written || definition.has_rows("late") || definition.has_rows("changed"))
        {
            notes.late = definition.ask("sketch_internal.late_buckets(r)", &[]).unwrap_or_default();
        }

        // SAFETY: there is no key.
        let mut everyone = unsafe {
            definition.open("notes").find(c"", &[], usize::MAX, |row| row.field(c"starts")..row.field(c"ends"))
        };
        // Where all are noted, as before a first refresh, it does not matter which tenants are.
        let rest = &Times::from(range.clone()) - &everyone.iter().cloned().collect::<Times>();
        let are_noted = is_usual && !rest.is_empty() && definition.has_tenant_notes(&rest.hull());
        let overflows =
            question.names_labels() && !entries(c"bucket", c"bucket_overflows", rollup.id, 1, |_| ()).is_empty();
        let levels = if overflows { rollup.levels_dividing(question.own_width()) } else { Vec::new() };
        let mut found = BTreeMap::<Label, (usize, BTreeMap<usize, Vec<Range<i64>>>)>::new();
        if are_noted || overflows {
            let writer = Writer::reusable(rollup, &question.conditions);
            // A pattern must not be tried on the name of a hidden tenant, which an error or a notice would give away.
            let is_safe = |it: &&Condition| {
                it.is_on_tenant() && (self.sees_whole_tenants() || matches!(it, Condition::Among(..)))
            };
            let conditions: Vec<_> = question.conditions.iter().filter(is_safe).collect();
            let text = exceptions_sql(&writer, &conditions, &range, are_noted, &levels);
            self.select(writer.finish(text), |row: Row| {
                let row = row.tuple();
                let (level, starts) = (row.field::<i32>(c"level") as usize, row.field(c"starts"));
                let bucket = if level == 0 { starts..row.field(c"ends") } else { rollup.grid_of(level).bucket(starts) };
                if row.field(c"is_for_all") {
                    return everyone.push(bucket);
                }
                let (blamed, by_level) = found.entry(row.maybe(c"tenant")).or_default();
                *blamed = (*blamed).max(row.field::<i32>(c"blamed") as usize);
                by_level.entry(level).or_default().push(bucket);
            });
        }
        notes.everyone = &notes.everyone | &(&everyone.into_iter().collect() - &expired);
        let exception = |(tenant, (blamed, by_level)): (Label, (usize, BTreeMap<usize, Vec<_>>))| {
            let mut overflows: BTreeMap<_, Times> =
                by_level.into_iter().map(|(n, it)| (n, it.into_iter().collect())).collect();
            let noted = &overflows.remove(&0).unwrap_or_default() - &expired;
            (Exception { tenant, noted, overflows }, blamed)
        };
        let blamed;
        (notes.exceptions, blamed) = found.into_iter().map(exception).unzip();
        Ok((notes, blamed))
    }

    /// The buckets of a level, around some times, whose stored totals serve a question that names no tenant.
    pub(super) fn totalled(&self, question: &Question, level: usize, times: &Times) -> Times {
        let (rollup, mut starts) = (&self.definition.rollup, Vec::new());
        if self.definition.open("totals").pages() > 0 {
            let writer = Writer::reusable(rollup, &[]);
            let text = format!(
                "SELECT bucket FROM {} {BY_TIME} WHERE level = {level} AND {}{}",
                rollup.store("totals"),
                writer.in_times("bucket", &times.hull().into()),
                if question.names_labels() { " AND overflow IS NULL" } else { "" }
            );
            self.select(writer.finish(text), |row| starts.push(row.tuple().field(c"bucket")));
        }
        starts.dedup();
        starts.into_iter().map(|start| rollup.grid_of(level).bucket(start)).collect()
    }
}
