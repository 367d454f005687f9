//! Finding what the stored buckets lack for a question, in a time that does not grow with notes that repeat.

use super::definition::{Definition, Given, entries};
use super::reading::Reading;
use crate::pg::relation::Relation;
use crate::pg::spi::Row;
use crate::rollup::zone;
use pgrx::pg_sys;
use sketch_core::Result;
use sketch_core::plan::{BY_TENANT, BY_TIME, Exception, Label, Notes, Question, Times, Writer};
use std::collections::BTreeMap;
use std::ops::Range;

/// A bucket with more notes than this for the tenants of a question counts as noted for them all.
const MAX_NOTES_A_BUCKET: usize = 64;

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
        if !self.has_formulas || entries(c"reject", c"reject_pkey", self.rollup.id, 1, |_| ()).is_empty() {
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
            "(SELECT starts, ends FROM {table} {BY_TIME} WHERE starts {bound} AND starts < {ends}{condition} \
              ORDER BY starts LIMIT 1)"
        )
    };
    let (start, next) = (first(&format!(">= {}", writer.moment(range.start))), first("> last.starts"));
    format!("{name} AS ({start} UNION ALL SELECT next.* FROM {name} last, LATERAL {next} next)")
}

/// A query for the noted buckets, if `are_noted`, and for the buckets of some levels that overflow.
fn exceptions_sql(
    writer: &Writer,
    question: &Question,
    range: &Range<i64>,
    are_noted: bool,
    levels: &[usize],
) -> String {
    let rollup = writer.rollup;
    let columns = "NULL::text AS tenant, true AS is_for_all, 0 AS level, 0 AS blamed, starts, ends";
    if rollup.dimensions.is_empty() {
        return format!(
            "WITH RECURSIVE {} SELECT {columns} FROM everyone",
            one_a_bucket("everyone", writer, range, "")
        );
    }
    let wanted = writer.conditions(question.conditions.iter().filter(|condition| condition.is_on_tenant()));
    let noted = format!(" AND d1 IS DISTINCT FROM NULL{wanted}{}", if are_noted { "" } else { " AND false" });
    let overflows = levels.iter().map(|&level| {
        format!(
            " UNION ALL SELECT d1, false, {level}, overflow, bucket, bucket FROM {} {BY_TENANT} \
              WHERE overflow IS NOT NULL AND {}{wanted}",
            rollup.store(&format!("level_{level}")),
            writer.in_times("bucket", &range.clone().into())
        )
    });
    // Tenants that are equal get one spelling.
    format!(
        "WITH RECURSIVE {}, {}
         SELECT {columns} FROM everyone
         UNION ALL SELECT first_value(CASE WHEN num_nulls(d1) = 0 THEN concat(d1) END) OVER (PARTITION BY d1),
                          is_for_all, level, blamed, starts, ends
         FROM (SELECT d1, notes > {MAX_NOTES_A_BUCKET}, 0, 0, starts, ends FROM several, LATERAL (
                 SELECT d1, count(*) OVER () FROM (
                   SELECT d1 FROM {} {BY_TIME} WHERE starts = several.starts{noted} LIMIT {MAX_NOTES_A_BUCKET} + 1) few
               ) sample(d1, notes){}) found(d1, is_for_all, level, blamed, starts, ends)",
        one_a_bucket(
            "everyone",
            writer,
            range,
            if are_noted { " AND d1 IS NOT DISTINCT FROM NULL" } else { " AND false" }
        ),
        one_a_bucket("several", writer, range, &noted),
        rollup.store("tenant_notes"),
        overflows.collect::<String>()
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
        let are_noted = is_usual && definition.has_tenant_notes(&range);
        let overflows =
            question.names_labels() && !entries(c"bucket", c"bucket_overflows", rollup.id, 1, |_| ()).is_empty();
        let levels = if overflows { rollup.levels_dividing(question.own_width()) } else { Vec::new() };
        let mut found = BTreeMap::<Label, (usize, BTreeMap<usize, Vec<Range<i64>>>)>::new();
        if are_noted || overflows {
            let writer = Writer::reusable(rollup, &question.conditions);
            let text = exceptions_sql(&writer, question, &range, are_noted, &levels);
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
