//! The grid of a series. Sketches are merged by grain, and each step is a window over the grains that end with it.

use super::rollup::Question;
use super::times::{Grid, Times};
use super::writer::{Writer, array, columns};
use super::{Hidden, Plan};
use crate::calendar::{MICROSECONDS, Width, Zone, months_before, spelled};
use std::ops::Range;

pub const MAX_STEPS: i128 = 1_000_000;
const HOUR: i64 = 3600;
const DAY: i64 = 24 * HOUR;

pub struct Series<'a> {
    asked: Range<i64>,
    step: Grid<'a>,
    /// A width that divides both the step and the lookback.
    pub grain: Grid<'a>,
    /// Any number of months or seconds, though no bucket could be so wide.
    lookback: Option<Width>,
    /// The times to read.
    pub times: Times,
}

fn gcd(a: i64, b: i64) -> i64 {
    if b == 0 { a } else { gcd(b, a % b) }
}

impl<'a> Series<'a> {
    pub fn new(zone: &'a dyn Zone, asked: Range<i64>, step: Width, lookback: Option<Width>) -> Self {
        let seconds = |width| if let Width::Seconds(seconds) = width { seconds } else { 0 };
        let grain = match (step, lookback.filter(|&lookback| !step.divides(lookback))) {
            (_, None) => step,
            (Width::Months(step), Some(Width::Months(lookback))) => Width::Months(gcd(step, lookback)),
            (_, Some(lookback)) => Width::Seconds(gcd(DAY, gcd(seconds(step), seconds(lookback)))),
        };
        let (step, grain, times) = (Grid { width: step, zone }, Grid { width: grain, zone }, asked.clone().into());
        let mut series = Self { asked, step, grain, lookback, times };
        let first = step.bucket(series.asked.start);
        if let Some(lookback) = lookback.filter(|_| !series.asked.is_empty() && !first.is_empty()) {
            let earliest = match (lookback, series.clock(first.end)) {
                (Width::Months(months), clock) => months_before(clock, months),
                (Width::Seconds(seconds), clock) => clock - seconds,
            };
            let earliest = if series.goes_by_elapsed_time() { earliest } else { grain.zone.instant(earliest) };
            series.times = (grain.floor(earliest.saturating_mul(MICROSECONDS))..series.asked.end).into();
        }
        series
    }

    fn goes_by_elapsed_time(&self) -> bool {
        matches!(self.grain.width, Width::Seconds(..=HOUR))
    }

    /// The time, in seconds, by which a lookback is measured: elapsed for short grains, local for long ones.
    fn clock(&self, moment: i64) -> i64 {
        let moment = moment.div_euclid(MICROSECONDS);
        if self.goes_by_elapsed_time() {
            return moment;
        }
        let bin = if let Width::Seconds(seconds) = self.grain.width { seconds.min(DAY) } else { DAY };
        self.grain.zone.wall_clock(moment).div_euclid(bin) * bin
    }

    /// From the first time that is read or asked for, to the end of the last step.
    pub fn span(&self) -> Range<i64> {
        let read = self.times.parts().first().map_or(self.asked.start, |read| read.start);
        if self.asked.is_empty() { 0..0 } else { read.min(self.asked.start)..self.step.ceiling(self.asked.end) }
    }

    /// Each grain, with the start of the step that it ends, if it does. The others only feed the windows.
    pub fn grains(&self) -> impl Iterator<Item = (Range<i64>, Option<i64>)> {
        self.grain.buckets(self.span()).filter(|_| !self.asked.is_empty()).map(|grain| {
            let step = self.step.bucket(grain.start);
            let ended = (grain.end > self.asked.start && grain.end == step.end).then_some(step.start);
            (grain, ended)
        })
    }

    /// A query for the step, the dimensions and the estimate of the question's first measure.
    pub fn query(&self, writer: &Writer, plan: &Plan, question: &Question, hidden: &Hidden) -> String {
        let grains: Vec<_> = self.grains().collect();
        let starts = array(grains.iter().map(|(grain, _)| Some(spelled(grain.start))));
        let clock = |end| spelled(self.clock(end).saturating_mul(MICROSECONDS));
        let clocks = array(grains.iter().map(|(grain, _)| Some(clock(grain.end))));
        let steps = array(grains.iter().map(|(_, step)| step.map(spelled)));
        let (grouped, measures) = (columns("d", &question.grouped), columns("m", &question.measures));
        let (groups, partition) = match grouped.get(1..) {
            Some(keys) => (format!("DISTINCT{keys} FROM merged"), format!("PARTITION BY{keys}")),
            None => Default::default(),
        };
        let window = |n| format!(", {}.hll_estimate_agg(m{n}) OVER lookback AS m{n}", writer.rollup.schema);
        // Small groups are hidden after the windows: hiding small grains would lower the counts.
        format!(
            "WITH merged AS ({merged}),
             grid AS (SELECT * FROM unnest('{starts}'::timestamptz[], '{clocks}'::timestamp[], '{steps}'::timestamptz[])
                      grid(bucket, clock, step)),
             cells AS (
               SELECT clock, NULL AS step{measures}{grouped} FROM merged JOIN grid USING (bucket)
               UNION ALL SELECT clock, step{nulls}{grouped} FROM grid, (SELECT {groups}) groups WHERE step IS NOT NULL),
             windows AS (SELECT step{grouped}{windows} FROM cells
                         WINDOW lookback AS ({partition} ORDER BY clock RANGE {reach} PRECEDING))
             SELECT step, {json}, m{measure} FROM windows WHERE step IS NOT NULL{shown} ORDER BY step{grouped}",
            merged = writer.groups(plan, question),
            nulls = ", NULL".repeat(question.measures.len()),
            windows = question.measures.iter().map(window).collect::<String>(),
            reach = match self.lookback {
                None => "interval '0'".into(),
                Some(lookback) => format!("interval '{lookback}' - interval '1 microsecond'"),
            },
            json = writer.dimensions_json(&question.grouped),
            measure = question.measures[0],
            shown = hidden.large_enough(|number| format!("m{number}")),
        )
    }
}
