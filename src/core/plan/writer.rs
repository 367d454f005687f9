//! Writing times, values and conditions as SQL.

use super::rollup::{Condition, Label, Question, Rollup, Type};
use super::times::Times;
use crate::calendar::{ALL_TIME, MICROSECONDS, Width, spelled};
use std::cell::RefCell;
use std::fmt::Display;

/// Under these aliases a table is read through an index, whatever its statistics say.
pub const BY_TIME: &str = "pg_sketch_by_time";
pub const BY_TENANT: &str = "pg_sketch_by_tenant";

/// How many separate ranges one condition looks up in an index.
const MAX_RANGES: usize = 64;
/// PostgreSQL hashes a longer list only if it is a constant.
const MAX_BOUND_LABELS: usize = 8;
const TIMESTAMPTZ: u32 = 1184;
const DAY: i64 = 86_400 * MICROSECONDS;
/// Beyond these, a time moved by a few days may be out of range.
const SAFE_TIMES: std::ops::Range<i64> = -211_810_204_800 * MICROSECONDS..9_223_339_708_800 * MICROSECONDS;

pub struct Query {
    pub text: String,
    /// The type and the text of each parameter. `None` if the values are in the text, which is then planned anew.
    pub values: Option<Vec<(u32, String)>>,
}

pub struct Writer<'a> {
    pub rollup: &'a Rollup,
    /// Rows of these times are worked out one at a time, and left out if they raise an error.
    pub doubted: Times,
    /// A relation like the late log, of the rows that the running statement has yet to put there.
    pub unlogged: Option<String>,
    values: Option<RefCell<Vec<(u32, String)>>>,
}

pub fn literal(text: &str) -> String {
    format!("'{}'", text.replace('\'', "''"))
}

pub fn multirange(times: &Times) -> String {
    let part = |part: &std::ops::Range<i64>| format!("[\"{}\",\"{}\")", spelled(part.start), spelled(part.end));
    format!("{{{}}}", joined(times.parts().iter().map(part), ","))
}

pub(super) fn joined(items: impl IntoIterator<Item = impl Display>, separator: &str) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(separator)
}

/// Some columns, such as `d1` and `d2`, each after a comma.
pub(super) fn columns(prefix: &str, numbers: &[impl Display]) -> String {
    numbers.iter().map(|number| format!(", {prefix}{number}")).collect()
}

pub fn array(items: impl IntoIterator<Item = Label>) -> String {
    let quoted = |item: String| format!("\"{}\"", item.replace('\\', "\\\\").replace('"', "\\\""));
    format!("{{{}}}", joined(items.into_iter().map(|item| item.map_or("NULL".into(), quoted)), ","))
}

impl<'a> Writer<'a> {
    /// One that writes each value into the text.
    pub fn new(rollup: &'a Rollup) -> Self {
        Self { rollup, doubted: Times::default(), unlogged: None, values: None }
    }

    /// One that makes parameters of the values, if a plan that does not know them is as good for these conditions.
    pub fn reusable(rollup: &'a Rollup, conditions: &[Condition]) -> Self {
        let is_short = |it: &Condition| matches!(it, Condition::Among(_, labels) if labels.len() <= MAX_BOUND_LABELS);
        Self { values: conditions.iter().all(is_short).then(RefCell::default), ..Self::new(rollup) }
    }

    pub fn finish(self, text: String) -> Query {
        Query { text, values: self.values.map(RefCell::into_inner) }
    }

    pub(super) fn is_reusable(&self) -> bool {
        self.values.is_some()
    }

    pub fn value(&self, of_type: &Type, text: String) -> String {
        let Some(values) = &self.values else { return format!("{}::{}", literal(&text), of_type.name) };
        values.borrow_mut().push((of_type.id, text));
        format!("${}", values.borrow().len())
    }

    pub fn moment(&self, moment: i64) -> String {
        self.value(&Type { id: TIMESTAMPTZ, name: "timestamptz".into() }, spelled(moment))
    }

    /// The start of the bucket that holds a time.
    pub fn bucket(&self, column: &str, width: Option<Width>) -> String {
        bucket(column, width, &self.rollup.zone_name)
    }

    /// The same among the buckets of a question.
    pub(super) fn bucket_of(&self, column: &str, question: &Question) -> String {
        bucket(column, question.width, question.calendar.as_ref().map_or(&self.rollup.zone_name, |it| &it.name))
    }

    /// A condition that a time is in a set, in a form that indexes and partitions can use.
    pub fn in_times(&self, column: &str, times: &Times) -> String {
        in_times(column, times, |moment| self.moment(moment))
    }

    /// As `in_times`, of a row's time as it is stored (`t`) and as a moment (`at`).
    pub fn row_in_times(&self, times: &Times) -> String {
        if let Some(unit) = self.rollup.time_unit {
            let arm = |(first, last)| format!("t >= '{first}'::bigint AND t <= '{last}'::bigint");
            return in_parts("at", times, |part| unit.counts(part).map(arm));
        } else if !self.rollup.has_wall_clock_times {
            return self.in_times("at", times);
        }
        // Clocks jump, so the bounds allow for the offsets of the days before and after.
        let shown = |moment: i64| {
            let moment = moment.clamp(SAFE_TIMES.start, SAFE_TIMES.end);
            let offset = |shift: i64| self.rollup.zone.stretch_at((moment + shift).div_euclid(MICROSECONDS)).offset;
            [-DAY, 0, DAY].map(|shift| moment + offset(shift) * MICROSECONDS).into_iter()
        };
        let arms = times.coarsened(MAX_RANGES);
        let arms = arms.parts().iter().map(|part| {
            let start = shown(part.start).min().filter(|_| part.start >= SAFE_TIMES.start).unwrap_or(ALL_TIME.start);
            let end = shown(part.end).max().filter(|_| part.end <= SAFE_TIMES.end).unwrap_or(ALL_TIME.end);
            format!("t >= '{}'::timestamp AND t < '{}'::timestamp", spelled(start), spelled(end))
        });
        format!("{} AND at <@ '{}'::tstzmultirange", any_of(arms), multirange(times))
    }

    pub fn among(&self, number: usize, labels: &[Label]) -> String {
        let Some(dimension) = self.rollup.dimensions.get(number - 1) else { return "false".into() };
        let values: Vec<_> = labels.iter().filter(|label| label.is_some()).cloned().collect();
        let wanted = match (&values[..], &dimension.list) {
            ([], _) => None,
            ([Some(one)], _) => Some(self.value(&dimension.value, one.clone())),
            (_, Some(list)) => Some(format!("ANY ({})", self.value(list, array(values)))),
            (_, None) => Some(format!(
                "ANY (SELECT label::{} FROM unnest({}::text[]) label)",
                dimension.value.name,
                literal(&array(values))
            )),
        };
        // A row whose fields are all NULL is not NULL.
        let null = labels.contains(&None).then(|| format!("d{number} IS NOT DISTINCT FROM NULL"));
        any_of(wanted.map(|wanted| format!("d{number} {} {wanted}", dimension.equals)).into_iter().chain(null))
    }

    /// Each after an AND.
    pub fn conditions<'c>(&self, conditions: impl Iterator<Item = &'c Condition> + Clone) -> String {
        let lists = conditions.clone().filter(|condition| matches!(condition, Condition::Among(..)));
        conditions
            .map(|condition| match condition {
                Condition::Among(number, labels) => format!(" AND {}", self.among(*number, labels)),
                Condition::Sql { text, can_raise: false, .. } => format!(" AND ({text})"),
                Condition::Sql { text, .. } => {
                    let lists = self.conditions(lists.clone().collect::<Vec<_>>().into_iter());
                    format!(" AND CASE WHEN true{lists} THEN {text} END")
                }
            })
            .collect()
    }

    /// The same for rows whose input at any of the places in `unknown` could not be worked out, and may be anything.
    pub fn conditions_on_bad_rows(&self, conditions: &[Condition]) -> String {
        let lenient = |condition: &Condition| {
            // The places of inputs count from 0, and dimensions from 3.
            let places = joined(condition.dimensions().iter().map(|number| number + 2), ",");
            format!(" AND (unknown && '{{{places}}}' OR (true{}))", self.conditions([condition].into_iter()))
        };
        conditions.iter().map(lenient).collect()
    }

    /// Some dimensions as a JSON object, which can serve as a filter.
    pub fn dimensions_json(&self, numbers: &[usize]) -> String {
        let field = |&number: &usize| format!("{}, d{number}", literal(&self.rollup.dimension(number).name));
        format!("jsonb_build_object({})", joined(numbers.iter().map(field), ", "))
    }
}

fn bucket(column: &str, width: Option<Width>, calendar: &str) -> String {
    let calendar = literal(calendar);
    width.map_or("NULL::timestamptz".into(), |width| format!("sketch.bucket_start({column}, '{width}', {calendar})"))
}

fn any_of(arms: impl Iterator<Item = String>) -> String {
    let arms = joined(arms, " OR ");
    if arms.is_empty() { "false".into() } else { format!("({arms})") }
}

fn in_times(column: &str, times: &Times, moment: impl Fn(i64) -> String) -> String {
    let arm = |start, end| format!("{column} >= {} AND {column} < {}", moment(start), moment(end));
    in_parts(column, times, |part| Some(arm(part.start, part.end)))
}

/// `arm` writes an exact condition for one range, unless no row can be in it.
fn in_parts(column: &str, times: &Times, arm: impl Fn(&std::ops::Range<i64>) -> Option<String>) -> String {
    let coarse = times.coarsened(MAX_RANGES);
    let arms = any_of(coarse.parts().iter().filter_map(arm));
    if coarse == *times { arms } else { format!("{arms} AND {column} <@ '{}'::tstzmultirange", multirange(times)) }
}

impl Times {
    /// As `Writer::in_times`, where there is no rollup at hand.
    pub fn condition(&self, column: &str) -> String {
        in_times(column, self, |moment| format!("'{}'::timestamptz", spelled(moment)))
    }
}
