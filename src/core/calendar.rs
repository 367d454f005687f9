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
pub const UNIX_TIME_OF_2000: i64 = 946_684_800;
const DAYS_IN_400_YEARS: i64 = 146_097;

/// A stretch of time over which a zone's offset from UTC stays the same.
#[derive(Clone, Copy)]
pub struct Stretch {
    pub offset: i64,
    pub until: i64,
}

/// The day on which weeks start, as its first date in 2000, counted from 0. Buckets of several days count from there.
#[derive(Clone, Copy, PartialEq, Debug)]
pub struct WeekStart(usize);

impl WeekStart {
    pub const MONDAY: Self = Self(2);
    const NAMES: [&str; 7] = ["saturday", "sunday", "monday", "tuesday", "wednesday", "thursday", "friday"];

    pub fn named(name: &str) -> Result<Self> {
        let is_meant = |day: &&str| [day, &day[..3]].iter().any(|it| it.eq_ignore_ascii_case(name.trim()));
        Self::NAMES.iter().position(is_meant).map(Self).ok_or_else(|| {
            Error::new(Fault::BadParameter, format!("week_start \"{name}\" is not a day of the week"))
                .hint("Give a day's name in English, such as 'sunday'.")
        })
    }

    /// A calendar's name is that of its zone, after the day and a comma unless that is Monday: `sunday,Asia/Tokyo`.
    /// So whatever passes a zone on passes the day too, and no release that lacks them takes it for a zone.
    pub fn calendar(self, zone: &str) -> String {
        if self == Self::MONDAY { zone.into() } else { format!("{},{zone}", Self::NAMES[self.0]) }
    }

    /// The day and the zone in the name of a calendar.
    pub fn split(calendar: &str) -> (Self, &str) {
        let given = calendar.split_once(',').and_then(|(day, zone)| Some((Self::named(day).ok()?, zone)));
        given.unwrap_or((Self::MONDAY, calendar))
    }
}

/// What an integer time counts since 1970, in microseconds.
#[derive(Clone, Copy)]
pub struct Unit(pub i64);

impl Unit {
    pub fn named(name: &[u8]) -> Option<Self> {
        match name {
            b"seconds" => Some(Self(MICROSECONDS)),
            b"milliseconds" => Some(Self(1000)),
            b"microseconds" => Some(Self(1)),
            _ => None,
        }
    }

    /// The `timestamptz` of a count, if there is one.
    pub fn moment(self, count: i64) -> Option<i64> {
        let moment = i128::from(count) * i128::from(self.0) - i128::from(UNIX_TIME_OF_2000 * MICROSECONDS);
        i64::try_from(moment).ok().filter(|moment| REPRESENTABLE.contains(&moment.div_euclid(MICROSECONDS)))
    }

    /// The first and the last count whose moments are in a range, if any are.
    pub fn counts(self, range: &Range<i64>) -> Option<(i64, i64)> {
        let last_before = |moment: i64| {
            let moment = moment.clamp(REPRESENTABLE.start * MICROSECONDS, REPRESENTABLE.end * MICROSECONDS);
            (i128::from(moment) + i128::from(UNIX_TIME_OF_2000 * MICROSECONDS) - 1).div_euclid(self.0.into())
        };
        let first = i64::try_from(last_before(range.start) + 1).ok()?;
        let last = i64::try_from(last_before(range.end)).unwrap_or(i64::MAX);
        (first <= last).then_some((first, last))
    }
}

pub trait Zone {
    fn stretch_at(&self, moment: i64) -> Stretch;

    fn week_start(&self) -> WeekStart {
        WeekStart::MONDAY
    }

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
        let origin = zone.week_start().0 as i64 * DAY;
        let mut number = self.number_of(zone.wall_clock(moment), origin);
        // Clocks that were set back can show a time in the bucket before.
        loop {
            let end = zone.first_reaches(self.start_of(number + 1, origin));
            if end > moment {
                return zone.first_reaches(self.start_of(number, origin))..end;
            }
            number += 1;
        }
    }

    fn number_of(self, wall_clock: i64, origin: i64) -> i64 {
        match self {
            Self::Seconds(seconds) => (wall_clock - origin).div_euclid(seconds),
            Self::Months(months) => month_of(wall_clock.div_euclid(DAY)).div_euclid(months),
        }
    }

    fn start_of(self, number: i64, origin: i64) -> i64 {
        match self {
            Self::Seconds(seconds) => origin + number * seconds,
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
