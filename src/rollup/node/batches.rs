//! What a RollupScan reads, a batch of buckets at a time, so that a query which stops early reads little.

use super::aggregates::BUILT_IN;
use super::labels::Labels;
use super::planner::Use;
use super::times;
use crate::filter::snapshot::Kept;
use crate::pg::error::Refusal;
use crate::pg::expression::rewrite;
use crate::pg::json::Json;
use crate::pg::names::is_built_in;
use crate::pg::spi::Sink;
use crate::rollup::attempts;
use crate::rollup::inputs::is_about_a_row;
use crate::rollup::read::{Reading, asked_range};
use pgrx::PgSqlErrorCode::{ERRCODE_DATATYPE_MISMATCH, ERRCODE_INSUFFICIENT_PRIVILEGE};
use pgrx::pg_sys::{self, Node, NodeTag, Oid};
use sketch_core::Result;
use sketch_core::calendar::ALL_TIME;
use sketch_core::plan::{Column, Condition, Order, Question, Rollup, Times};

/// How many buckets the first batch has, unless the query may stop early.
const FIRST_BATCH: i64 = 64;
const GROWTH: i64 = 4;
const FEW_TENANTS: usize = 16;
/// A batch with this many rows is large enough.
const ENOUGH_ROWS: usize = 50_000;

/// The arguments of the call that the node stands for.
pub enum Call {
    Level {
        level: usize,
        wants_sketches: bool,
    },
    Between {
        starts: Option<i64>,
        ends: Option<i64>,
        filter: Option<Json>,
        snap: bool,
        /// The kind and name of each column after the first. A call of a function locks nothing, so the rollup may have
        /// changed since it was planned.
        columns: Option<Vec<Option<String>>>,
    },
}

pub struct Request {
    pub rollup: String,
    pub call: Call,
    pub used: Use,
    /// The place in the view, from 1, of each column of the scan.
    pub places: Vec<usize>,
    pub types: Vec<Oid>,
    /// Over the columns of the scan, with no parameter and nothing volatile.
    pub conditions: Vec<*mut Node>,
}

/// What is left of a read.
#[derive(Clone)]
struct Rest {
    question: Question,
    /// The holes of the level that the query asks for besides those times.
    holes: Times,
}

pub struct Batches {
    request: Request,
    /// `None` before the first batch.
    rest: Option<Rest>,
    buckets: i64,
    /// Conditions that are more than a list of values narrow the read, until it has failed.
    is_bold: bool,
}

/// Whether an expression calls nothing that a user could have written.
unsafe fn is_harmless(expression: *mut Node) -> bool {
    unsafe extern "C-unwind" fn is_users(function: Oid, _: *mut std::ffi::c_void) -> bool {
        !is_built_in(function)
    }
    let mut is_harmless = true;
    // SAFETY: the caller passes an expression.
    unsafe {
        rewrite(expression, &mut |node| {
            // Reading a value of a user's type, or of one that is named at run time, can run its check.
            let is_plain = |of| is_built_in(of) && pg_sys::get_typtype(of) as u8 != pg_sys::TYPTYPE_PSEUDO;
            let has_type = ![NodeTag::T_List, NodeTag::T_CaseWhen].contains(&(*node).type_);
            is_harmless &= (!has_type || is_plain(pg_sys::exprType(node)))
                && !pg_sys::check_functions_in_node(node, Some(is_users), std::ptr::null_mut());
            None
        });
    }
    is_harmless
}

impl Request {
    fn columns(&self, rollup: &Rollup) -> Vec<Column> {
        let is_stored = !matches!(self.call, Call::Level { wants_sketches: false, .. });
        let measures = rollup
            .measures
            .iter()
            .map(|it| if is_stored { Column::Stored(it.number) } else { Column::Number(it.number) });
        let all = [Column::Bucket].into_iter().chain((1..=rollup.dimensions.len()).map(Column::Dimension));
        let all: Vec<_> = all.chain(measures).chain([Column::IsFinal]).collect();
        let identity = |column: &Column| match *column {
            Column::Dimension(it) => Some(format!("dimension {}", rollup.dimension(it).name)),
            Column::Stored(it) => Some(format!("{} {}", rollup.measure(it).kind, rollup.measure(it).name)),
            _ => None,
        };
        let at = |place: usize| match &self.call {
            Call::Between { columns: Some(columns), .. } if place > 1 => {
                all.iter().find(|column| Some(&identity(column)) == columns.get(place - 2))
            }
            _ => all.get(place - 1),
        };
        // Conditions on these are run, or passed on, before any row shows its types.
        let column = |(&place, &of_type): (&usize, &Oid)| {
            at(place).copied().filter(|column| match *column {
                Column::Bucket => of_type == pg_sys::TIMESTAMPTZOID,
                Column::Dimension(number) => of_type.to_u32() == rollup.dimension(number).value.id,
                _ => true,
            })
        };
        self.places.iter().zip(&self.types).map(column).collect::<Option<_>>().unwrap_or_else(|| {
            Refusal::new(
                ERRCODE_DATATYPE_MISMATCH,
                format!("rollup \"{}\" does not have the columns of this view", self.rollup),
            )
            .hint("Read it through its own views. If it has just been altered, run the query again.")
            .raise()
        })
    }

    fn start(&self, reading: &Reading, is_bold: bool) -> Result<Rest> {
        let (definition, rollup) = (&reading.definition, &reading.definition.rollup);
        let columns = self.columns(rollup);
        let dimension = |column: &Column| if let Column::Dimension(number) = *column { Some(number) } else { None };
        let measure =
            |column: &Column| if let Column::Stored(it) | Column::Number(it) = *column { Some(it) } else { None };
        let is_merge = |&[place, aggregate]: &[i32; 2]| {
            let column = self.places.iter().position(|&it| it == place as usize).and_then(|it| measure(&columns[it]));
            column.and_then(|it| rollup.measure(it).merged_by.as_deref()) == Some(BUILT_IN[aggregate as usize])
        };
        // Which groups are small shows only when they are whole.
        let may_split = self.used.merges.as_ref().is_some_and(|merges| merges.iter().all(is_merge))
            && reading.hidden().min_size.is_none();
        let mut question = Question {
            grouped: if may_split {
                columns.iter().filter_map(dimension).collect()
            } else {
                (1..=rollup.dimensions.len()).collect()
            },
            unseen: (1..=rollup.dimensions.len()).filter(|&it| !columns.contains(&Column::Dimension(it))).collect(),
            measures: columns.iter().filter_map(measure).collect(),
            may_split,
            is_of_view: true,
            ..Question::default()
        };
        let dimension_at = |column: i16| columns.get(column as usize - 1).and_then(dimension);
        let labels = Labels { rollup, dimension_at: &dimension_at };
        // By its errors and notices, a condition could tell of the small groups that it is tried on.
        let is_allowed = |it: &Condition| matches!(it, Condition::Among(..)) || reading.hidden().min_size.is_none();
        // SAFETY: these are the request's conditions.
        let found = self.conditions.iter().filter_map(|&condition| unsafe { labels.condition(condition, is_bold) });
        question.conditions = definition.enter(|| found.filter(is_allowed).collect());

        let level = match self.call {
            Call::Level { level, .. } => level,
            Call::Between { starts, ends, filter, snap, .. } => {
                let times = definition.enter(|| Times::from(asked_range(starts, ends)));
                question.times = if snap { rollup.snapped(&Question { times, ..Question::default() }) } else { times };
                question.conditions.extend(definition.checked_filter(filter));
                return Ok(Rest { question: reading.confined(question), holes: Times::default() });
            }
        };
        assert!((1..=rollup.levels.len()).contains(&level), "the rollup has the level of its view");
        let mut question = reading.confined(Question { width: Some(rollup.level(level).width), ..question });
        let bucket = columns.iter().position(|&column| column == Column::Bucket).map_or(0, |place| place as i16 + 1);
        let extent = |times| reading.extent(&Question { times, ..question.clone() });
        // SAFETY: these are the request's conditions. A user's function is not shown the buckets of hidden rows.
        let times = unsafe {
            times::narrow(
                &self.conditions,
                bucket,
                rollup.grid_of(level),
                |it| !reading.is_confined() || is_harmless(it),
                extent,
            )?
        };
        let uncovered = rollup.grid_of(level).around(&rollup.gaps(&question).map(|(_, missing)| missing).collect());
        let holes = &(&rollup.holes(level) | &uncovered) & &times;
        question.times = &times - &holes;
        Ok(Rest { question, holes })
    }
}

impl Batches {
    pub fn new(request: Request) -> Self {
        let buckets = if request.used.stops_after.is_some() { 1 } else { FIRST_BATCH };
        Self {
            request,
            rest: None,
            buckets,
            is_bold: attempts::can_roll_back() && crate::rollup::roles::is_outermost(),
        }
    }

    pub fn is_done(&self) -> bool {
        self.rest.as_ref().is_some_and(|rest| rest.question.times.is_empty() && rest.holes.is_empty())
    }

    /// Without an order, a query that may stop gets the newest rows first, since the holes are among the old.
    fn direction(&self) -> Order {
        let (order, may_stop) = (self.request.used.order, self.request.used.stops_after.is_some());
        if order == Order::Oldest || order == Order::Any && !may_stop { Order::Oldest } else { Order::Newest }
    }

    /// The times that come before the first hole.
    fn reachable(&self, Rest { question, holes }: &Rest) -> Times {
        &question.times
            & &Times::from(match self.direction() {
                _ if holes.is_empty() => ALL_TIME,
                _ if self.request.used.stops_after.is_none() => 0..0,
                Order::Oldest => ALL_TIME.start..holes.hull().start,
                _ => holes.hull().end..ALL_TIME.end,
            })
    }

    fn next_times(&self, reading: &Reading, rest: &mut Rest) -> Result<Times> {
        let Call::Level { level, .. } = self.request.call else { return Ok(rest.question.times.clone()) };
        let (grid, order) = (reading.definition.rollup.grid_of(level), self.direction());
        if !rest.holes.is_empty() && self.reachable(rest).is_empty() {
            // Nothing is missing where a coarser level shows that there never was a row.
            rest.holes =
                grid.around(&reading.extent(&Question { times: rest.holes.clone(), ..rest.question.clone() })?);
            if !rest.holes.is_empty() && self.reachable(rest).is_empty() {
                reading.definition.refuse_hole(level, &rest.question, &rest.holes);
            }
        }
        let (question, times) = (&rest.question, &self.reachable(rest));
        // A few tenants, or the totals, have few rows in a bucket.
        let is_small =
            question.listed_tenants().is_some_and(|tenants| tenants <= FEW_TENANTS) || !question.names_tenant();
        let wanted = self.request.used.stops_after.map_or(i64::MAX, i64::from);
        let buckets = if is_small { self.buckets.max(wanted) } else { self.buckets };
        let edge = (buckets < i64::MAX && grid.count(times) > buckets.into())
            .then(|| reading.stored_bucket(level, times.hull(), order, buckets - 1))
            .flatten();
        let batch = edge.map(|edge| grid.bucket(edge)).map_or(ALL_TIME, |last| match order {
            Order::Oldest => ALL_TIME.start..last.end,
            _ => last.start..ALL_TIME.end,
        });
        Ok(times & &batch.into())
    }

    /// Gives what is left, and whether the next batch should be larger.
    fn attempt(&self, sink: &Sink) -> Result<(Rest, bool)> {
        sink.clear();
        let request = &self.request;
        let reading =
            Reading::open(&request.rollup, !matches!(request.call, Call::Level { wants_sketches: false, .. }))?;
        let mut rest = self.rest.clone().map_or_else(|| request.start(&reading, self.is_bold), Ok)?;
        rest.question.conditions.retain(|it| self.is_bold || matches!(it, Condition::Among(..)));
        reading.definition.enter(|| {
            let question = Question { times: self.next_times(&reading, &mut rest)?, ..rest.question.clone() };
            let (columns, hidden) = (request.columns(&reading.definition.rollup), reading.hidden());
            let is_one_bucket = |width| {
                question.times.hull() == reading.definition.rollup.grid(width).bucket(question.times.hull().start)
            };
            let order = if question.width.is_some_and(is_one_bucket) { Order::Any } else { request.used.order };
            let (mut rows, mut fill) = (0, sink.filler());
            let has_read_source = reading.answer(
                &question,
                |writer, plan| writer.shown(plan, &question, &columns, &hidden, order),
                |row| {
                    rows += 1;
                    fill(row);
                },
            )?;
            rest.question.times = &rest.question.times - &question.times;
            // A source with no index is read whole for each batch, so there must be few.
            Ok((rest, has_read_source || rows < ENOUGH_ROWS))
        })
    }

    /// Replaces the rows in `sink` by those of the next batch.
    pub fn read(&mut self, snapshot: &mut Option<Kept>, sink: &Sink) {
        loop {
            match attempts::read(snapshot, || self.attempt(sink)) {
                Ok((rest, should_grow)) => {
                    self.buckets = self.buckets.saturating_mul(if should_grow { GROWTH } else { 1 });
                    return self.rest = Some(rest);
                }
                Err(error)
                    if !is_about_a_row(error.code()) && error.code() != ERRCODE_INSUFFICIENT_PRIVILEGE as i32 =>
                {
                    error.raise()
                }
                // The query may never reach the bucket that fails, nor its conditions the row.
                Err(_) if self.request.used.stops_after.is_some_and(|rows| rows > 1 || self.buckets > 1) => {
                    (self.request.used.stops_after, self.buckets) = (Some(1), 1);
                }
                Err(_) if self.is_bold && !self.request.conditions.is_empty() => self.is_bold = false,
                Err(error) => error.raise(),
            }
        }
    }
}
