//! Time buckets in a time zone. Times are seconds since 2000-01-01: in UTC for a moment, or else on the wall clock.
//! A `timestamptz` is the same in microseconds.
//!
//! Buckets of one width tile time, and where one width divides another, its boundaries include the other's.

use crate::{Error, Fault, Result};
use std::ops::Range;

pub const MICROSECONDS: i64 = 1_000_000;
/// From the `timestamptz` -infinity up to infinity.
pub const ALL_TIME: Range<i64> = i64::MIN..i64::MAX;
/// The finite timestamps, in seconds.
pub const REPRESENTABLE: Range<i64> = -211_813_488_000..9_223_371_331_200;
const HOUR: i64 = 3600;
const DAY: i64 = 24 * HOUR;
/// No zone is further from UTC than this.
const MAX_OFFSET: i64 = 26 * HOUR;
/// Buckets of several days count from here, so that weeks start on Mondays.
const FIRST_MONDAY: i64 = 2 * DAY;
const DAYS_IN_400_YEARS: i64 = 146_097;

/// A stretch of time over which a zone's offset from UTC stays the same.
#[derive(Clone, Copy)]
pub struct Stretch {
    pub offset: i64,
    pub until: i64,
}

pub trait Zone {
    fn stretch_at(&self, moment: i64) -> Stretch;

    fn wall_clock(&self, moment: i64) -> i64 {
        moment + self.stretch_at(moment).offset
    }

    /// The moment that a wall-clock time names. As in PostgreSQL, a skipped time is read with the offset before the
    /// change, and a repeated time with the offset after it.
    fn instant(&self, wall_clock: i64) -> i64 {
        let mut stretch = self.stretch_at(wall_clock - MAX_OFFSET);
        while stretch.until <= wall_clock + MAX_OFFSET {
            let next = self.stretch_at(stretch.until);
            if wall_clock - next.offset < stretch.until {
                break;
            }
            stretch = next;
        }
        wall_clock - stretch.offset
    }

    /// The first moment at which the clocks show this time or a later one.
    fn first_reaches(&self, wall_clock: i64) -> i64 {
        let mut from = wall_clock - MAX_OFFSET;
        loop {
            let stretch = self.stretch_at(from);
            let moment = from.max(wall_clock - stretch.offset);
            if moment < stretch.until {
                return moment;
            }
            from = stretch.until;
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub enum Width {
    Seconds(i64),
    Months(i64),
}

impl Width {
    pub fn new(months: i64, microseconds: i128) -> Result<Self> {
        let seconds = i64::try_from(microseconds / 1_000_000).unwrap_or(0);
        match (months, microseconds % 1_000_000, seconds) {
            (1..=1200, 0, 0) => Ok(Self::Months(months)),
            (0, 0, 1..) if DAY % seconds == 0 || (seconds % DAY == 0 && seconds <= 36_600 * DAY) => {
                Ok(Self::Seconds(seconds))
            }
            _ => Err(Error::new(Fault::BadParameter, "no bucket can have this width")
                .hint("Use whole seconds that divide a day, whole days, or whole months, up to 100 years.")),
        }
    }

    /// Whether every bucket of another width is made of whole buckets of this one.
    pub fn divides(self, whole: Self) -> bool {
        match (self, whole) {
            (Self::Months(part), Self::Months(whole)) | (Self::Seconds(part), Self::Seconds(whole)) => {
                whole % part == 0
            }
            (Self::Seconds(part), Self::Months(_)) => DAY % part == 0,
            (Self::Months(_), Self::Seconds(_)) => false,
        }
    }

    pub fn usual_microseconds(self) -> i64 {
        match self {
            Self::Seconds(seconds) => seconds * MICROSECONDS,
            Self::Months(months) => months * 30 * DAY * MICROSECONDS,
        }
    }

    /// The bucket of a `timestamptz`, cut to what that type can hold. That of an infinite one is empty.
    pub fn holding(self, timestamptz: i64, zone: &(impl Zone + ?Sized)) -> Range<i64> {
        if finite(timestamptz).is_none() {
            return timestamptz..timestamptz;
        }
        let bucket = self.bucket(timestamptz.div_euclid(MICROSECONDS), zone);
        let end = if bucket.end < REPRESENTABLE.end { bucket.end * MICROSECONDS } else { ALL_TIME.end };
        bucket.start.max(REPRESENTABLE.start) * MICROSECONDS..end
    }

    /// The bucket that holds a moment.
    pub fn bucket(self, moment: i64, zone: &(impl Zone + ?Sized)) -> Range<i64> {
        match self {
            Self::Seconds(seconds) if seconds <= HOUR => short_bucket(seconds, moment, zone),
            _ => self.long_bucket(moment, zone),
        }
    }

    /// A long bucket stretches or shrinks with the clocks: a day can have 23 or 25 hours.
    fn long_bucket(self, moment: i64, zone: &(impl Zone + ?Sized)) -> Range<i64> {
        let mut number = self.number_of(zone.wall_clock(moment));
        // Clocks that were set back can show a time in the bucket before.
        loop {
            let end = zone.first_reaches(self.start_of(number + 1));
            if end > moment {
                return zone.first_reaches(self.start_of(number))..end;
            }
            number += 1;
        }
    }

    fn number_of(self, wall_clock: i64) -> i64 {
        match self {
            Self::Seconds(seconds) => (wall_clock - FIRST_MONDAY).div_euclid(seconds),
            Self::Months(months) => month_of(wall_clock.div_euclid(DAY)).div_euclid(months),
        }
    }

    fn start_of(self, number: i64) -> i64 {
        match self {
            Self::Seconds(seconds) => FIRST_MONDAY + number * seconds,
            Self::Months(months) => first_day_of(number * months) * DAY,
        }
    }
}

/// Its one spelling as an `interval`: 60 minutes are 1 hour.
impl std::fmt::Display for Width {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        let (amount, units): (_, &[_]) = match *self {
            Self::Months(months) => (months, &[(12, "year"), (1, "month")]),
            Self::Seconds(seconds) => {
                (seconds, &[(7 * DAY, "week"), (DAY, "day"), (HOUR, "hour"), (60, "minute"), (1, "second")])
            }
        };
        let &(size, unit) = units.iter().find(|(size, _)| amount % size == 0).expect("the last unit fits");
        write!(out, "{} {unit}{}", amount / size, if amount > size { "s" } else { "" })
    }
}

pub fn finite(timestamp: i64) -> Option<i64> {
    (timestamp != ALL_TIME.start && timestamp != ALL_TIME.end).then_some(timestamp)
}

/// A `timestamptz` as text that PostgreSQL reads alike under any settings, and as a `timestamp` in UTC.
pub fn spelled(timestamptz: i64) -> String {
    let (seconds, fraction) = (timestamptz.div_euclid(MICROSECONDS), timestamptz.rem_euclid(MICROSECONDS));
    if !REPRESENTABLE.contains(&seconds) {
        return if seconds < 0 { "-infinity" } else { "infinity" }.into();
    }
    let (day, time) = (seconds.div_euclid(DAY), seconds.rem_euclid(DAY));
    let month = month_of(day);
    let (year, era) = match 2000 + month.div_euclid(12) {
        year @ 1.. => (year, ""),
        year => (1 - year, " BC"),
    };
    let date = format!("{year:04}-{:02}-{:02}", month.rem_euclid(12) + 1, day - first_day_of(month) + 1);
    format!("{date} {:02}:{:02}:{:02}.{fraction:06}+00{era}", time / HOUR, time / 60 % 60, time % 60)
}

/// The same day and time some months earlier, or the last day of that month if it is shorter.
pub fn months_before(wall_clock: i64, months: i64) -> i64 {
    let day = wall_clock.div_euclid(DAY);
    let (month, earlier) = (month_of(day), month_of(day) - months);
    let same_day = first_day_of(earlier) + day - first_day_of(month);
    same_day.min(first_day_of(earlier + 1) - 1) * DAY + wall_clock.rem_euclid(DAY)
}

/// A short bucket never spans a change of the clocks, so a repeated hour is a bucket of its own.
fn short_bucket(seconds: i64, moment: i64, zone: &(impl Zone + ?Sized)) -> Range<i64> {
    let Stretch { offset, until } = zone.stretch_at(moment);
    let start = moment - (moment + offset).rem_euclid(seconds);
    let change = zone.stretch_at(start).until;
    (if change <= moment { change } else { start })..until.min(start + seconds)
}

/// Months and days both count from January 2000.
fn first_day_of(month: i64) -> i64 {
    // In years that start in March, the leap day comes last.
    let (year, month) = ((month - 2).div_euclid(12), (month - 2).rem_euclid(12));
    let leap_days = year.div_euclid(4) - year.div_euclid(100) + year.div_euclid(400);
    let january_and_february = 31 + 29;
    january_and_february + 365 * year + leap_days + (153 * month + 2) / 5
}

fn month_of(day: i64) -> i64 {
    let guess = (day * 4800).div_euclid(DAYS_IN_400_YEARS);
    (guess - 1..=guess + 1).rfind(|&month| first_day_of(month) <= day).expect("the guess is off by a month at most")
}
