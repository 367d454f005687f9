//! The planner and its SQL, for the refreshes and checks that are written in PL/pgSQL.

use super::calls::require_few_buckets;
use super::definition::Definition;
use super::reading::asked_range;
use crate::pg::call::Returned;
use crate::pg::json::{Json, quoted};
use crate::pg::text::{datum, parse};
use crate::rollup::time::{TimeZone, width_of};
use pgrx::datum::TimestampWithTimeZone;
use pgrx::pg_sys::{self, Interval};
use sketch_core::Result;
use sketch_core::calendar::Width;
use sketch_core::plan::{Condition, Grid, Plan, Question, Step, Times, Writer, multirange};

type Numbers = Vec<Option<i32>>;
type Filters = Option<Vec<Option<Json>>>;

fn places(numbers: Numbers) -> Vec<usize> {
    numbers.into_iter().flatten().map(|number| number as usize).collect()
}

fn set(times: &Times) -> Returned {
    Ok(Some(parse(pg_sys::TSTZMULTIRANGEOID, &multirange(times))))
}

fn on_grid<R>(width: Interval, zone: &[u8], work: impl FnOnce(Grid) -> R) -> Result<R> {
    Ok(work(Grid { width: width_of(width)?, zone: &TimeZone::named(zone)? }))
}

impl Definition {
    /// One that leaves out the bad rows of some times.
    fn writer(&self, times: &Times) -> Writer<'_> {
        let mut writer = Writer::new(&self.rollup);
        writer.doubted = self.doubted(self.rejected(times));
        writer
    }

    /// Every column, in buckets of a width.
    fn whole(&self, width: Width, conditions: Vec<Condition>) -> Question {
        let grouped = (1..=self.rollup.dimensions.len()).collect();
        let measures = self.rollup.measures.iter().map(|measure| measure.number).collect();
        Question { width: Some(width), grouped, measures, conditions, ..Question::default() }
    }
}

sql_function! {
    fn asked_range(_, starts: Option<i64>, ends: Option<i64>) {
        set(&asked_range(starts, ends).into())
    }

    fn divides(_, fine: Interval, coarse: Interval) {
        Ok(Some(width_of(fine)?.divides(width_of(coarse)?).into()))
    }

    fn width_name(_, width: Interval) {
        datum(&width_of(width)?.to_string())
    }

    fn buckets_around(_, times: Option<Times>, width: Interval, zone: &[u8]) {
        on_grid(width, zone, |grid| set(&grid.around(&times.unwrap_or_default())))?
    }

    fn buckets_within(_, times: Option<Times>, width: Interval, zone: &[u8]) {
        on_grid(width, zone, |grid| set(&grid.within(&times.unwrap_or_default())))?
    }

    fn bucket_starts(_, starts: i64, ends: i64, width: Interval, zone: &[u8]) {
        on_grid(width, zone, |grid| {
            require_few_buckets(grid, starts..ends);
            let starts = grid.buckets(starts..ends).map(|bucket| TimestampWithTimeZone::try_from(bucket.start).ok());
            pgrx::IntoDatum::into_datum(starts.collect::<Vec<_>>())
        })
    }

    fn cover(_, r: Definition, times: Times, levels: Numbers, noted: Times, must_succeed: bool) {
        let levels = places(levels);
        let Some(shares) = r.rollup.cover(&times, &levels, |_| &noted) else {
            if must_succeed {
                let nearest = r.rollup.nearest(times.hull(), &levels, |_| &noted, false);
                r.refuse_expired(times.hull(), nearest.unwrap_or(0..0));
            }
            return Ok(None);
        };
        let share = |share: &Times| (!share.is_empty()).then(|| multirange(share));
        let text = format!("[0:{}]={}", shares.len() - 1, sketch_core::plan::array(shares.iter().map(share)));
        Ok(Some(parse(pg_sys::TSTZMULTIRANGEARRAYOID, &text)))
    }

    fn may_read_source(_, r: Definition) {
        Ok(Some(r.may_read_source().into()))
    }

    fn checked_filter(_, r: Definition, filter: Json) {
        // Two names can mean one dimension, so each keeps its spelling.
        let entry = |(condition, (name, _)): (Condition, (String, Json))| {
            let Condition::Among(_, labels) = condition else { unreachable!("a filter has no operators") };
            let labels: Vec<_> = labels.iter().map(|label| label.as_deref().map_or("null".into(), quoted)).collect();
            format!("{}: [{}]", quoted(&name), labels.join(","))
        };
        let checked = r.checked_filter(Some(filter)).into_iter();
        let entries: Vec<_> = checked.zip(filter.entries().unwrap_or_default()).map(entry).collect();
        Ok(Some(parse(pg_sys::JSONBOID, &format!("{{{}}}", entries.join(",")))))
    }

    fn ranges_sql(_, column: String, times: Option<Times>) {
        datum(&times.unwrap_or_default().condition(&column))
    }

    fn filters_sql(_, r: Definition, filters: Filters, on_bad_rows: bool) {
        let (writer, conditions) = (Writer::new(&r.rollup), r.conditions_of(filters));
        datum(&match on_bad_rows {
            true => writer.conditions_on_bad_rows(&conditions),
            false => writer.conditions(conditions.iter()),
        })
    }

    fn bucket_sql(_, r: Definition, column: String, width: Interval) {
        datum(&Writer::new(&r.rollup).bucket(&column, Some(width_of(width)?)))
    }

    fn dimensions_json_sql(_, r: Definition, dimensions: Numbers) {
        let known: Vec<_> = places(dimensions).into_iter().filter(|&it| it <= r.rollup.dimensions.len()).collect();
        datum(&Writer::new(&r.rollup).dimensions_json(&known))
    }

    fn measures_sql(_, r: Definition, measures: Numbers, step: String) {
        let step = if step == "merge" { Step::Merge } else { Step::Build };
        datum(&Writer::new(&r.rollup).measures(&measures.into_iter().flatten().collect::<Vec<_>>(), step))
    }

    fn times_sql(_, r: Definition, column: String) {
        datum(&Writer::new(&r.rollup).row_times(&column))
    }

    fn times_in_sql(_, r: Definition, times: Times) {
        datum(&Writer::new(&r.rollup).row_in_times(&times))
    }

    fn timed_sql(_, r: Definition, relation: String, times: Times) {
        datum(&Writer::new(&r.rollup).timed(&relation, &times))
    }

    fn changes_sql(_, r: Definition, times: Times) {
        datum(&Writer::new(&r.rollup).changes(&times))
    }

    fn evaluated_sql(_, r: Definition, timed: String) {
        datum(&Writer::new(&r.rollup).evaluated(&timed))
    }

    fn rows_sql(_, r: Definition, times: Option<Times>, filters: Filters, view: String) {
        let times = times.unwrap_or_default();
        let writer = if view == "times" { Writer::new(&r.rollup) } else { r.writer(&times) };
        datum(&(writer.rows(&view, &times) + &writer.conditions(r.conditions_of(filters).iter())))
    }

    fn cover_sql(_, r: Definition, width: Interval, shares: Vec<Option<Times>>, filters: Filters) {
        let shares: Vec<_> = shares.into_iter().map(Option::unwrap_or_default).collect();
        let writer = if shares[0].is_empty() { Writer::new(&r.rollup) } else { r.writer(&shares[0]) };
        datum(&writer.rebuilt(&Plan::of(shares), &r.whole(width_of(width)?, r.conditions_of(filters))))
    }

    fn late_sql(_, r: Definition) {
        let (question, expired) = (r.whole(r.rollup.level(1).width, Vec::new()), r.rollup.expired());
        datum(&r.writer(&expired).late(&question, &expired).join(" UNION ALL "))
    }
}
