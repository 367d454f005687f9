//! One caller's read of one rollup, under one snapshot.

use super::access::{Grant, refuse};
use super::definition::{Definition, Given};
use crate::pg::error::Refusal;
use crate::pg::relation::Relation;
use crate::pg::spi::{self, Row};
use crate::pg::text::spell;
use crate::rollup::attempts;
use pgrx::PgSqlErrorCode::*;
use pgrx::pg_sys;
use sketch_core::Result;
use sketch_core::plan::{
    self, BY_TIME, Hidden, Notes, Order, Plan, Query, Question, Store, TENANT, Times, Type, Writer,
};
use std::ops::Range;

pub struct Reading {
    pub definition: Definition,
    /// `None` for a caller who may read the source.
    grant: Option<Grant>,
}

/// A time as the connection shows it.
pub fn shown(moment: i64) -> String {
    // SAFETY: a timestamptz is passed by value.
    unsafe { spell(pg_sys::TIMESTAMPTZOID, moment.into()) }
}

/// A user's half-open range, or an error.
pub fn asked_range(starts: Option<i64>, ends: Option<i64>) -> Range<i64> {
    let Some((starts, ends)) = starts.zip(ends) else {
        Refusal::new(ERRCODE_NULL_VALUE_NOT_ALLOWED, "starts and ends must not be null")
            .hint("Use '-infinity' or 'infinity' for an open end.")
            .raise()
    };
    if starts > ends {
        let message = format!("range starts at {}, after its end at {}", shown(starts), shown(ends));
        Refusal::new(ERRCODE_INVALID_PARAMETER_VALUE, message).hint("Give the earlier time first.").raise()
    }
    starts..ends
}

impl Definition {
    pub fn refuse_expired(&self, asked: Range<i64>, nearest: Range<i64>) -> ! {
        self.enter(|| {
            let [starts, ends, from, to] = [asked.start, asked.end, nearest.start, nearest.end].map(shown);
            let (name, horizon) = (&self.name, shown(self.rollup.horizon));
            Refusal::new(
                ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
                format!(
                    "rollup \"{name}\" cannot answer for {starts} to {ends}; \
                     the nearest range it can answer is {from} to {to}"
                ),
            )
            .detail(format!(
                "Raw rows before {horizon} have expired, \
                 and the buckets that are kept do not fit the range."
            ))
            .hint(
                "Behind the horizon, ask for whole buckets of a level that is kept there. snap => true widens a range \
                 to those, but not the step of a series.",
            )
        })
        .raise()
    }

    /// For a question that needs a column at some of the `reached` times, which were counted without it.
    fn refuse_uncovered(&self, question: &Question, reached: &Times) -> ! {
        self.enter(|| {
            let gaps = self.rollup.gaps(question).filter(|(_, missing)| missing.overlaps(reached));
            let (column, missing) = gaps.max_by_key(|(_, missing)| missing.hull().end).expect("one is reached");
            let grid = question.own_width().map(|width| self.rollup.grid(width));
            let whole = shown(grid.map_or(missing.hull().end, |grid| grid.ceiling(missing.hull().end)));
            let name = &self.name;
            Refusal::new(
                ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
                format!("rollup \"{name}\" covers column \"{column}\" only from {whole} on"),
            )
            .detail("The raw rows of earlier times had expired when the column was added.")
            .hint(format!(
                "Ask from that time on, or leave the column out. The view sketch.coverage has the times that it \
                 lacks. If the source still has all their rows, call sketch.rebuild({}, starts, ends, \
                 source_is_complete => true).",
                plan::literal(name)
            ))
        })
        .raise()
    }

    /// For a query that reaches some of the holes of a level, or of the columns that it needs.
    pub fn refuse_hole(&self, level: usize, question: &Question, reached: &Times) -> ! {
        let end = |times: &Times| (!times.is_empty()).then(|| times.hull().end);
        let gaps = self.rollup.gaps(question).filter(|(_, missing)| missing.overlaps(reached));
        if gaps.map(|(_, missing)| end(missing)).max().flatten() > end(&(&self.rollup.holes(level) & reached)) {
            self.refuse_uncovered(question, reached);
        }
        self.enter(|| {
            let (holes, level) = (self.rollup.holes(level), &self.rollup.level(level).name);
            let hole = reached.parts().last().expect("one is reached");
            let [starts, ends, whole] = [hole.start, hole.end, holes.hull().end].map(shown);
            Refusal::new(
                ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
                format!("rollup \"{}\" has every bucket of {level} only from {whole} on", self.name),
            )
            .detail(format!(
                "The query reaches those from {starts} to {ends}, which were dropped and whose raw rows have expired."
            ))
            .hint(format!("Add the condition bucket >= '{whole}', or read a level that keeps more."))
        })
        .raise()
    }

    /// Where rows must be worked out one at a time.
    pub fn doubted(&self, rejected: Times) -> Times {
        if self.has_formulas && attempts::is_careful() { Times::all() } else { rejected }
    }
}

impl Reading {
    pub fn open(name: &str, wants_sketches: bool) -> Result<Self> {
        let definition = Definition::find(name)?;
        attempts::watch(definition.rollup.id);
        // Whoever changes the rollup's tables locks this one first, and so never waits for a read that waits for it.
        drop(Relation::open(definition.part("grants"), pg_sys::AccessShareLock));
        attempts::require_current(definition.rollup.id);
        let grant = definition.callers_grant();
        if wants_sketches && grant.as_ref().is_some_and(|grant| !grant.sketches) {
            refuse(
                format!("permission denied for the sketches of rollup \"{}\"", definition.name),
                "Read the numbers, or have the owner pass sketches => true to sketch.grant_reader.",
            );
        }
        Ok(Self { definition, grant })
    }

    pub fn hidden(&self) -> Hidden {
        self.grant.as_ref().map(|grant| grant.hidden.clone()).unwrap_or_default()
    }

    /// Whether some rows are hidden from the caller.
    pub fn is_confined(&self) -> bool {
        self.grant.as_ref().is_some_and(|grant| !grant.filter.is_empty() || grant.hidden.min_size.is_some())
    }

    /// Whether the caller may know of every group of each tenant that passes its grant.
    pub(super) fn sees_whole_tenants(&self) -> bool {
        let is_whole =
            |grant: &Grant| grant.hidden.min_size.is_none() && grant.filter.iter().all(plan::Condition::is_on_tenant);
        self.grant.as_ref().is_none_or(is_whole)
    }

    /// The question with the filter of the caller's grant, and with the measures that tell whether a group is hidden.
    pub fn confined(&self, mut question: Question) -> Question {
        if let Some(Grant { filter, hidden, .. }) = &self.grant {
            question.conditions.splice(0..0, filter.iter().cloned());
            let sizes: Vec<_> = hidden.sized_by().iter().filter(|it| !question.measures.contains(it)).collect();
            question.measures.extend(sizes);
        }
        question
    }

    /// Runs a query as the owner. A role that reads by a grant gets no error that could quote a row.
    pub(super) fn select(&self, query: Query, take: impl FnMut(Row)) {
        let Err(error) = self.definition.select(query, take) else { return };
        // Sketches that are damaged or will not merge quote no row.
        let is_harmless =
            [ERRCODE_DATA_CORRUPTED, ERRCODE_DATA_EXCEPTION, ERRCODE_QUERY_CANCELED].map(|code| code as i32);
        if self.grant.is_none() || is_harmless.contains(&error.code()) {
            error.raise();
        }
        Refusal::with_code(error.code(), "could not read the rollup")
            .detail("The cause is not shown, because it may quote a row of the source.")
            .hint("The rollup's owner sees it by making the same call.")
            .raise()
    }

    /// Plans a `confined` question, and runs the query that `write` makes. Tells whether it read the source.
    pub fn answer(
        &self,
        question: &Question,
        write: impl FnOnce(&Writer, &Plan) -> String,
        take: impl FnMut(Row),
    ) -> Result<bool> {
        let (definition, rollup) = (&self.definition, &self.definition.rollup);
        definition.enter(|| {
            let rejected = definition.rejected(&question.times);
            let (notes, blamed) = self.notes(question, &rejected)?;
            let doubted = definition.doubted(rejected);
            if !doubted.is_empty() {
                self.require_no_rejects(question);
            }
            let mut plan = Plan::new(rollup, &notes, question).unwrap_or_else(|refusal| match refusal {
                plan::Refusal::Expired { nearest } => definition.refuse_expired(question.times.hull(), nearest),
                plan::Refusal::Uncovered => definition.refuse_uncovered(question, &question.times),
                plan::Refusal::Misfit => super::calls::refuse_misfit(definition, question),
                plan::Refusal::OnlyTotals { exception, times } => {
                    self.refuse_groups(&notes, exception, blamed[exception], times)
                }
            });
            if !question.names_tenant() && !rollup.dimensions.is_empty() {
                plan.read_totals(|level, times| self.totalled(question, level, times));
            }
            let mut writer = plan.writer(rollup, question);
            writer.doubted = doubted;
            if !plan.late.is_empty() {
                writer.unlogged = definition.ask("sketch_internal.unlogged_sql(r)", &[]);
            }
            let text = write(&writer, &plan);
            self.select(writer.finish(text), take);
            Ok(plan.pieces.iter().any(|piece| piece.store == Store::Source))
        })
    }

    fn require_no_rejects(&self, question: &Question) {
        // A confined reader must not learn of a group by which of its queries on a view fail.
        let is_shown = |condition: &&plan::Condition| match &self.grant {
            Some(grant) if self.is_confined() && question.is_of_view => grant.filter.contains(condition),
            _ => true,
        };
        let conditions: Vec<_> = question.conditions.iter().filter(is_shown).cloned().collect();
        let conditions = Writer::new(&self.definition.rollup).conditions_on_bad_rows(&conditions);
        let arguments = [Given::Times(&question.times), Given::Text(&conditions)];
        self.definition.ask::<String>("sketch_internal.require_no_rejects(r, $2, $3)::text", &arguments);
    }

    fn refuse_groups(&self, notes: &Notes, exception: usize, blamed: usize, times: Range<i64>) -> ! {
        let Definition { name, rollup, .. } = &self.definition;
        let label = notes.exceptions[exception].tenant.as_deref().map_or("null".into(), crate::pg::json::quoted);
        let tenant = match self.grant {
            None => format!("{{{}: {label}}}", crate::pg::json::quoted(&rollup.dimension(TENANT).name)),
            Some(_) => "a tenant".into(),
        };
        let (starts, ends, runaway) = (shown(times.start), shown(times.end), &rollup.dimension(blamed).name);
        Refusal::new(
            ERRCODE_PROGRAM_LIMIT_EXCEEDED,
            format!(
                "rollup \"{name}\" has only totals for {tenant} from {starts} to {ends}, \
                 because dimension \"{runaway}\" made too many groups"
            ),
        )
        .detail("The raw rows have expired.")
        .hint("For these buckets, group and filter by the first dimension only. See the view sketch.overflows.")
        .raise()
    }

    /// The start of the stored bucket of a level that comes after so many others in a range, if there is one.
    pub fn stored_bucket(&self, level: usize, range: Range<i64>, order: Order, skipped: i64) -> Option<i64> {
        let (rollup, mut found) = (&self.definition.rollup, None);
        let writer = Writer::reusable(rollup, &[]);
        let text = format!(
            "SELECT starts FROM sketch_internal.bucket {BY_TIME} WHERE (rollup_id, level) = ({}, {level}) AND {} \
             AND events > 0 ORDER BY starts {} OFFSET {} LIMIT 1",
            rollup.id,
            writer.in_times("starts", &range.into()),
            if order == Order::Oldest { "ASC" } else { "DESC" },
            writer.value(&Type { id: pg_sys::INT8OID.to_u32(), name: "bigint".into() }, skipped.to_string())
        );
        let take = |row: Row| found = Some(row.tuple().field(c"starts"));
        self.definition.enter(|| spi::select(writer.finish(text), take)).unwrap_or_else(|error| error.raise());
        found
    }

    /// Those of a question's times that may have rows.
    pub fn extent(&self, question: &Question) -> Result<Times> {
        let (rollup, all) = (&self.definition.rollup, sketch_core::calendar::ALL_TIME);
        let notes = self.definition.enter(|| self.notes(question, &Times::default()))?.0;
        let stored = (1..=rollup.levels.len()).filter_map(|level| {
            let [first, last] =
                [Order::Oldest, Order::Newest].map(|order| self.stored_bucket(level, all.clone(), order, 0));
            Some(first?..rollup.grid_of(level).bucket(last?).end)
        });
        let unknown = &Times::all() - &rollup.levels.iter().map(|level| &level.kept).collect();
        let noted = notes.exceptions.iter().map(|exception| &exception.noted);
        Ok(&noted.chain([&notes.everyone, &notes.late, &unknown, &stored.collect()]).collect() & &question.times)
    }
}
