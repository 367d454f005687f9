//! Time buckets in a time zone. Times are seconds since 2000-01-01: in UTC for a moment, or else on the wall clock.
//!
//! Buckets of one width tile time, and where one width divides another, its boundaries include the other's.

use crate::{Error, Fault, Result};
use std::ops::Range;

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

    /// The bucket that holds a moment.
    pub fn bucket(self, moment: i64, zone: &impl Zone) -> Range<i64> {
        match self {
            Self::Seconds(seconds) if seconds <= HOUR => short_bucket(seconds, moment, zone),
            _ => self.long_bucket(moment, zone),
        }
    }

    /// A long bucket stretches or shrinks with the clocks: a day can have 23 or 25 hours.
    fn long_bucket(self, moment: i64, zone: &impl Zone) -> Range<i64> {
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

/// A short bucket never spans a change of the clocks, so a repeated hour is a bucket of its own.
fn short_bucket(seconds: i64, moment: i64, zone: &impl Zone) -> Range<i64> {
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
