//! Sets of times, and the buckets that cut them. A time is a `timestamptz`: microseconds since 2000.

use crate::calendar::{ALL_TIME, MICROSECONDS, Width, Zone};
use std::cmp::Ordering;
use std::ops::{BitAnd, BitOr, Range, Sub};

/// From about the year 1000 to 4000, where no common sum with a time is out of range.
const SEARCHED: Range<i64> = -1000 * YEAR..2000 * YEAR;
const YEAR: i64 = 365 * 86_400 * MICROSECONDS;
/// No clocks were ever set back further.
const SET_BACK: i64 = 26 * 3600 * MICROSECONDS;

/// Since 2012, clocks have changed only on the quarter of an hour.
pub const QUARTER_HOUR: i64 = 900 * MICROSECONDS;
const CHANGES_ARE_ALIGNED: i64 = 12 * YEAR;

/// Where something that rises with time may fall, because clocks are set back.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Falls {
    Never,
    OnTheQuarter,
    Anywhere,
}

/// Half-open ranges in order, none empty and no two touching.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Times(Vec<Range<i64>>);

impl Times {
    pub fn all() -> Self {
        ALL_TIME.into()
    }

    pub fn parts(&self) -> &[Range<i64>] {
        &self.0
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// From the first time to the last; empty if there is none.
    pub fn hull(&self) -> Range<i64> {
        self.0.first().zip(self.0.last()).map_or(0..0, |(first, last)| first.start..last.end)
    }

    pub fn contains(&self, moment: i64) -> bool {
        self.0.get(self.0.partition_point(|part| part.end <= moment)).is_some_and(|part| part.start <= moment)
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        !(self & other).is_empty()
    }

    pub fn microseconds(&self) -> i128 {
        self.0.iter().map(|part| i128::from(part.end) - i128::from(part.start)).sum()
    }

    /// These times with all but their widest gaps filled, so that at most so many ranges are left.
    pub fn coarsened(&self, most: usize) -> Self {
        let hull = Self::from(self.hull());
        let mut gaps = (&hull - self).0;
        gaps.sort_by_key(|gap| i128::from(gap.start) - i128::from(gap.end));
        &hull - &gaps.into_iter().take(most - 1).collect()
    }
}

impl From<Range<i64>> for Times {
    fn from(range: Range<i64>) -> Self {
        [range].into_iter().collect()
    }
}

impl FromIterator<Range<i64>> for Times {
    fn from_iter<I: IntoIterator<Item = Range<i64>>>(ranges: I) -> Self {
        let mut parts: Vec<_> = ranges.into_iter().filter(|range| !range.is_empty()).collect();
        parts.sort_by_key(|part| part.start);
        parts.dedup_by(|next, kept| {
            let touches = next.start <= kept.end;
            if touches {
                kept.end = kept.end.max(next.end);
            }
            touches
        });
        Self(parts)
    }
}

impl<'a> FromIterator<&'a Times> for Times {
    fn from_iter<I: IntoIterator<Item = &'a Times>>(sets: I) -> Self {
        sets.into_iter().flat_map(|set| set.0.iter().cloned()).collect()
    }
}

impl BitOr for &Times {
    type Output = Times;

    fn bitor(self, other: Self) -> Times {
        [self, other].into_iter().collect()
    }
}

impl BitAnd for &Times {
    type Output = Times;

    fn bitand(self, other: Self) -> Times {
        let (few, many) = if self.0.len() < other.0.len() { (&self.0, &other.0) } else { (&other.0, &self.0) };
        let shared = |one: Range<i64>| {
            let later = &many[many.partition_point(|part| part.end <= one.start)..];
            let met = later.iter().take_while(move |part| part.start < one.end);
            met.map(move |part| part.start.max(one.start)..part.end.min(one.end))
        };
        Times(few.iter().cloned().flat_map(shared).collect())
    }
}

impl Sub for &Times {
    type Output = Times;

    fn sub(self, other: Self) -> Times {
        let starts = [ALL_TIME.start].into_iter().chain(other.0.iter().map(|part| part.end));
        let ends = other.0.iter().map(|part| part.start).chain([ALL_TIME.end]);
        self.bitand(&starts.zip(ends).map(|(start, end)| start..end).collect())
    }
}

/// The buckets of one width in one zone. An infinite time is a boundary.
#[derive(Clone, Copy)]
pub struct Grid<'a> {
    pub width: Width,
    pub zone: &'a dyn Zone,
}

impl Grid<'_> {
    pub fn bucket(self, moment: i64) -> Range<i64> {
        self.width.holding(moment, self.zone)
    }

    pub fn floor(self, moment: i64) -> i64 {
        self.bucket(moment).start
    }

    pub fn ceiling(self, moment: i64) -> i64 {
        let bucket = self.bucket(moment);
        if bucket.start == moment { moment } else { bucket.end }
    }

    /// The buckets that overlap some times.
    pub fn around(self, times: &Times) -> Times {
        times.0.iter().map(|part| self.floor(part.start)..self.ceiling(part.end)).collect()
    }

    /// The buckets that lie wholly inside some times.
    pub fn within(self, times: &Times) -> Times {
        times.0.iter().map(|part| self.ceiling(part.start)..self.floor(part.end)).collect()
    }

    /// The buckets that start at one of some times.
    pub fn starting_in(self, times: &Times) -> Times {
        times.0.iter().map(|part| self.ceiling(part.start)..self.ceiling(part.end)).collect()
    }

    /// Each bucket that overlaps a finite range.
    pub fn buckets(self, range: Range<i64>) -> impl Iterator<Item = Range<i64>> {
        std::iter::successors(Some(self.bucket(range.start)), move |bucket| Some(self.bucket(bucket.end)))
            .take_while(move |bucket| bucket.start < range.end && !bucket.is_empty())
    }

    /// The buckets of which something that rises with time is less than, equal to or greater than a value, as far as
    /// `passes` wants each. `order` compares the two. Outside `SEARCHED`, doubtful buckets are included.
    pub fn where_ordered(self, falls: Falls, mut order: impl FnMut(i64) -> Ordering, passes: [bool; 3]) -> Times {
        let (first, last) = (self.floor(SEARCHED.start), self.floor(SEARCHED.end));
        let mut from = |least: Ordering| {
            // The times from which the order is at least this: for sure, and perhaps.
            if order(first) >= least {
                return (Times::from(first + SET_BACK..ALL_TIME.end), Times::all());
            } else if order(last) < least {
                return (Times::default(), (last - SET_BACK..ALL_TIME.end).into());
            }
            let (mut below, mut reached) = (first, last);
            while self.bucket(below).end < reached {
                let middle = self.floor(below.midpoint(reached)).max(self.bucket(below).end);
                *if order(middle) < least { &mut below } else { &mut reached } = middle;
            }
            let mut near = self.ceiling(below - SET_BACK)..self.ceiling(reached + SET_BACK);
            // A fall across the value shows in the buckets on either side of it, so short buckets need only samples.
            let can_sample = falls == Falls::OnTheQuarter
                && near.start > CHANGES_ARE_ALIGNED
                && self.width.usual_microseconds() < QUARTER_HOUR;
            let quarters = (near.start / QUARTER_HOUR..=near.end / QUARTER_HOUR).map(|quarter| quarter * QUARTER_HOUR);
            let mut samples = quarters.flat_map(|quarter| [self.floor(quarter - 1), self.ceiling(quarter)]);
            if falls == Falls::Never || can_sample && samples.all(|it| (order(it) >= least) == (it >= reached)) {
                near = reached..reached;
            }
            let reaching = self.buckets(near.clone()).filter(|bucket| order(bucket.start) >= least);
            let times: Times = reaching.chain(std::iter::once(near.end..ALL_TIME.end)).collect();
            (times.clone(), times)
        };
        let [less, equal, greater] = passes;
        let mut edge = |is_one, least| if is_one { from(least) } else { Default::default() };
        let (from_equal, from_greater) =
            (edge(less != equal, Ordering::Equal), edge(equal != greater, Ordering::Greater));
        let all = Times::all();
        self.around(&match (less, equal, greater) {
            (false, true, false) => &from_equal.1 - &from_greater.0,
            (true, false, true) => &(&all - &from_equal.0) | &from_greater.1,
            (false, ..) => &from_equal.1 | &from_greater.1,
            (true, ..) => &all - &(&from_equal.0 | &from_greater.0),
        })
    }

    /// About how many buckets some times hold.
    pub fn count(self, times: &Times) -> i128 {
        times.microseconds() / i128::from(self.width.usual_microseconds())
    }
}
