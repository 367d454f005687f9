//! `sketch.count_distinct`, `sketch.series`, `sketch.top_values` and `sketch.top_keywords`.

use super::access::refuse;
use super::definition::Definition;
use super::reading::{Reading, asked_range, shown};
use crate::pg::call::{Call, Returned};
use crate::pg::error::Refusal;
use crate::pg::json::Json;
use crate::pg::text::spell;
use crate::rollup::attempts;
use crate::rollup::time::{TimeZone, microseconds_of, width_of};
use pgrx::PgSqlErrorCode::*;
use pgrx::pg_sys::{self, Interval};
use sketch_core::Result;
use sketch_core::calendar::{MICROSECONDS, WeekStart, Width};
use sketch_core::plan::{Calendar, Column, Grid, MAX_STEPS, Order, Question, Rollup, Series, Times};
use std::ops::Range;
use std::rc::Rc;

type Names = Option<Vec<Option<String>>>;

/// The arguments that all the calls take.
struct Asked {
    rollup: Option<String>,
    column: Option<String>,
    group_by: Names,
    filter: Option<Json>,
}

impl Asked {
    /// Runs `read` on a question that lacks only its times.
    fn read<T>(&self, kind: &str, mut read: impl FnMut(&Reading, Question) -> Result<T>) -> T {
        let attempt = || {
            let reading = Reading::open(self.rollup.as_deref().unwrap_or_default(), false)?;
            let definition = &reading.definition;
            definition.enter(|| {
                let measures = vec![definition.measure_number(self.column.as_deref().unwrap_or_default(), kind)];
                let names = self.group_by.iter().flatten().map(|name| name.as_deref().unwrap_or_default());
                let mut grouped: Vec<_> = names.map(|name| definition.dimension_number(name)).collect();
                grouped.sort_unstable();
                grouped.dedup();
                let conditions = definition.checked_filter(self.filter);
                read(&reading, reading.confined(Question { grouped, measures, conditions, ..Question::default() }))
            })
        };
        attempts::read(&mut None, attempt).unwrap_or_else(|error| error.raise())
    }
}

fn require_one_key(reading: &Reading, times: &Times) {
    let (definition, range) = (&reading.definition, times.hull());
    if let Some(&changed) = definition.rollup.keys.iter().rfind(|&&key| range.start < key && key < range.end) {
        let message =
            format!("rollup \"{}\" cannot count across {}, where its key changed", definition.name, shown(changed));
        Refusal::new(ERRCODE_DATA_EXCEPTION, message)
            .detail("Sketches under different keys do not merge, and the raw rows before that time had expired.")
            .hint("Ask for a range that lies on one side of it.")
            .raise()
    }
}

fn lookback_of(mut lookback: Interval) -> Width {
    let (months, microseconds) = (i64::from(lookback.month), microseconds_of(&lookback));
    let (seconds, fraction) = (microseconds / i128::from(MICROSECONDS), microseconds % i128::from(MICROSECONDS));
    match (months, seconds, fraction) {
        (1.., 0, 0) => Width::Months(months),
        (0, 1.., 0) => Width::Seconds(seconds as i64),
        _ => {
            // SAFETY: an interval is passed by reference.
            let text = unsafe { spell(pg_sys::INTERVALOID, (&raw mut lookback).into()) };
            Refusal::new(ERRCODE_INVALID_PARAMETER_VALUE, format!("invalid lookback \"{text}\""))
                .hint("Give a positive number of months, or of whole days, hours, minutes and seconds.")
                .raise()
        }
    }
}

/// `None` for the rollup's own, which also has whatever is not given.
fn calendar_of(rollup: &Rollup, zone: Option<&str>, week_start: Option<&str>) -> Result<Option<Rc<Calendar>>> {
    let (own_day, own_zone) = WeekStart::split(&rollup.zone_name);
    let zone = zone.unwrap_or(own_zone);
    let day = week_start.map_or(Ok(own_day), WeekStart::named)?;
    if day == own_day && zone.eq_ignore_ascii_case(own_zone) {
        return Ok(None);
    }
    Ok(Some(Rc::new(Calendar { name: day.calendar(zone), zone: Box::new(TimeZone::new(zone, day)?) })))
}

pub(super) fn refuse_misfit(definition: &Definition, question: &Question) -> ! {
    let (width, calendar) = question.width.zip(question.calendar.as_ref()).expect("only such buckets can misfit");
    let Definition { name, rollup, .. } = definition;
    let (asked, own, horizon) = (&calendar.name, &rollup.zone_name, shown(rollup.horizon));
    let message = format!("rollup \"{name}\" cannot make buckets of {width} in \"{asked}\" before {horizon}");
    Refusal::new(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE, message)
        .detail(format!("Raw rows have expired there, and the buckets that are kept, in \"{own}\", straddle those."))
        .hint("Ask for later times, or leave out time_zone and week_start. A kept level of 15 minutes fits any zone.")
        .raise()
}

pub fn require_few_buckets(grid: Grid, range: Range<i64>) {
    let is_finite = [range.start, range.end].into_iter().all(|edge| sketch_core::calendar::finite(edge).is_some());
    if !is_finite || grid.count(&range.clone().into()) > MAX_STEPS {
        let (starts, ends, width) = (shown(range.start), shown(range.end), grid.width);
        let message = format!("a series from {starts} to {ends} has more than {MAX_STEPS} buckets of {width}");
        Refusal::new(ERRCODE_PROGRAM_LIMIT_EXCEEDED, message)
            .hint("Ask for a shorter, finite range or a longer step.")
            .raise()
    }
}

fn top(call: Call, kind: &str, asked: Asked) -> Returned {
    let sink = call.rows().sink();
    asked.read(kind, |reading, question| {
        let (question, hidden) =
            (Question { times: asked_range(call.get(2), call.get(3)).into(), ..question }, reading.hidden());
        if hidden.top_values {
            refuse(
                format!("permission denied for the top values of rollup \"{}\"", reading.definition.name),
                "They are in the clear. The owner can pass top_values => true to sketch.grant_reader.",
            );
        }
        sink.clear();
        reading.answer(&question, |writer, plan| writer.top(plan, &question, &hidden, call.get(4)), sink.filler())
    });
    Ok(None)
}

sql_function! {
    fn count_distinct(
        _, rollup: Option<String>, column: Option<String>, starts: Option<i64>, ends: Option<i64>,
        filter: Option<Json>, snap: Option<bool>
    ) {
        let asked = Asked { rollup, column, group_by: None, filter };
        Ok(asked.read("distinct", |reading, mut question| {
            question.times = asked_range(starts, ends).into();
            if snap == Some(true) {
                question.times = reading.definition.rollup.snapped(&question);
            }
            require_one_key(reading, &question.times);
            let (hidden, columns) = (reading.hidden(), [Column::Number(question.measures[0])]);
            // Where small groups are hidden, so is the difference between a small group and none.
            let mut estimate = hidden.min_size.is_none().then_some(0);
            reading.answer(
                &question,
                |writer, plan| writer.shown(plan, &question, &columns, &hidden, Order::Any),
                |row| estimate = row.tuple().maybe::<i64>(c"hll_estimate").or(estimate),
            )?;
            Ok(estimate.map(pg_sys::Datum::from))
        }))
    }

    fn series(
        call, rollup: Option<String>, column: Option<String>, starts: Option<i64>, ends: Option<i64>,
        step: Option<Interval>, lookback: Option<Interval>, group_by: Names, filter: Option<Json>, snap: Option<bool>,
        time_zone: Option<String>, week_start: Option<String>
    ) {
        let sink = call.rows().sink();
        Asked { rollup, column, group_by, filter }.read("distinct", |reading, question| {
            let (rollup, asked) = (&reading.definition.rollup, asked_range(starts, ends));
            let Some(step) = step else {
                Refusal::new(ERRCODE_NULL_VALUE_NOT_ALLOWED, "step must not be null")
                    .hint("Leave it out for a step of 1 day.")
                    .raise()
            };
            let calendar = calendar_of(rollup, time_zone.as_deref(), week_start.as_deref())?;
            let zone = calendar.as_ref().map_or(&rollup.zone, |calendar| &calendar.zone);
            let mut series = Series::new(&**zone, asked, width_of(step)?, lookback.map(lookback_of));
            require_few_buckets(series.grain, series.span());
            let (times, width, hidden) = (series.times.clone(), Some(series.grain.width), reading.hidden());
            let mut question = Question { times, width, calendar: calendar.clone(), ..question };
            if snap == Some(true) {
                question.times = rollup.snapped(&question);
                series.times = question.times.clone();
                require_few_buckets(series.grain, series.span());
            }
            sink.clear();
            reading.answer(&question, |writer, plan| series.query(writer, plan, &question, &hidden), sink.filler())
        });
        Ok(None)
    }

    fn top_values(
        call, rollup: Option<String>, column: Option<String>, _: Option<i64>, _: Option<i64>, _: Option<i32>,
        group_by: Names, filter: Option<Json>
    ) {
        top(call, "topk", Asked { rollup, column, group_by, filter })
    }

    fn top_keywords(
        call, rollup: Option<String>, column: Option<String>, _: Option<i64>, _: Option<i64>, _: Option<i32>,
        group_by: Names, filter: Option<Json>
    ) {
        top(call, "keywords", Asked { rollup, column, group_by, filter })
    }
}
