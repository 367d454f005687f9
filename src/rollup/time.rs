//! The calendar, over PostgreSQL's time types and zone database.

use crate::pg::call::{Call, Returned};
use pgrx::pg_sys::{self, Datum, Interval};
pub use sketch_core::calendar::{ALL_TIME, finite};
use sketch_core::calendar::{MICROSECONDS, REPRESENTABLE, Stretch, UNIX_TIME_OF_2000, Unit, WeekStart, Width, Zone};
use sketch_core::{Error, Fault, Result};
use std::cell::{Cell, RefMut};
use std::ffi::{CStr, CString};
use std::ops::Range;

pub struct TimeZone {
    rules: *const pg_sys::pg_tz,
    week_start: WeekStart,
    /// The stretch last looked up, and the earliest moment known to be in it.
    recent: Cell<(i64, Stretch)>,
}

impl TimeZone {
    /// By the name of a calendar.
    pub fn named(name: &[u8]) -> Result<Self> {
        let name = String::from_utf8_lossy(name);
        let (week_start, zone) = WeekStart::split(&name);
        Self::new(zone, week_start)
    }

    pub fn new(zone: &str, week_start: WeekStart) -> Result<Self> {
        Ok(Self { week_start, ..Self::of_zone(zone.as_bytes())? })
    }

    fn of_zone(name: &[u8]) -> Result<Self> {
        // After a colon, PostgreSQL takes only the name of a zone. Without, it goes on to POSIX's notation, in which
        // +05:30 and UTC+2 lie west of Greenwich.
        if let Some(zone) = Self::load(&[b":", name].concat()) {
            return Ok(zone);
        }
        // Some systems leave out the files of these names, which rollups may have been made with.
        let is_old_name = ["EST5EDT", "CST6CDT", "MST7MDT", "PST8PDT"].iter().any(|it| name == it.as_bytes());
        let problem = match Self::load(name) {
            Some(zone) if is_old_name || zone.is_utc() => return Ok(zone),
            Some(_) => "has an offset, which ISO 8601 reads as east of Greenwich and POSIX as west",
            None => "is not recognized",
        };
        Err(Error::new(Fault::BadParameter, format!("time zone \"{}\" {problem}", String::from_utf8_lossy(name)))
            .hint("Use a name from pg_timezone_names, such as Asia/Kolkata. Offsets and abbreviations are ambiguous."))
    }

    fn load(name: &[u8]) -> Option<Self> {
        let name = CString::new(name).ok()?;
        // SAFETY: the name ends in NUL. PostgreSQL keeps a zone's rules for the life of the backend.
        let rules = unsafe { pg_sys::pg_tzset(name.as_ptr()) };
        let recent = Cell::new((0, Stretch { offset: 0, until: 0 }));
        (!rules.is_null()).then_some(Self { rules, week_start: WeekStart::MONDAY, recent })
    }

    fn is_utc(&self) -> bool {
        matches!(self.look_up(0), Stretch { offset: 0, until: i64::MAX })
    }

    fn look_up(&self, moment: i64) -> Stretch {
        let mut from = moment + UNIX_TIME_OF_2000;
        loop {
            let (mut offset, mut next_offset, mut change, mut is_dst, mut next_is_dst) = (0, 0, 0, 0, 0);
            // SAFETY: every pointer is to a live local, or to the rules.
            let found = unsafe {
                let (before, after) = (&mut offset, &mut next_offset);
                pg_sys::pg_next_dst_boundary(
                    &from,
                    before,
                    &mut is_dst,
                    &mut change,
                    after,
                    &mut next_is_dst,
                    self.rules,
                )
            };
            // Zone files also list changes of name alone.
            match found {
                1 if next_offset == offset && change > from => from = change,
                1 => return Stretch { offset, until: change - UNIX_TIME_OF_2000 },
                _ => return Stretch { offset, until: i64::MAX },
            }
        }
    }

    /// The moment of a `timestamp`, unless it is infinite or out of range.
    pub fn timestamp_instant(&self, timestamp: i64) -> Option<i64> {
        let instant = finite(timestamp).map(|wall_clock| self.instant(wall_clock.div_euclid(MICROSECONDS)))?;
        REPRESENTABLE.contains(&instant).then(|| instant * MICROSECONDS + timestamp.rem_euclid(MICROSECONDS))
    }

    pub fn date_instant(&self, date: i32) -> Option<i64> {
        self.timestamp_instant(i64::from(date).checked_mul(86_400 * MICROSECONDS)?)
    }
}

impl Zone for TimeZone {
    fn stretch_at(&self, moment: i64) -> Stretch {
        let (from, stretch) = self.recent.get();
        if !(from..stretch.until).contains(&moment) {
            self.recent.set((moment, self.look_up(moment)));
        }
        self.recent.get().1
    }

    fn week_start(&self) -> WeekStart {
        self.week_start
    }
}

/// What one place in a query last worked with. Rows mostly come in order of time, so the bucket is often the same.
struct Recent {
    zone_name: [u8; 64],
    zone_name_len: usize,
    zone: Option<TimeZone>,
    interval: (i32, i32, i64),
    bucket: Range<i64>,
}

impl Recent {
    fn zone(&self) -> &TimeZone {
        self.zone.as_ref().expect("recent sets the zone")
    }
}

#[inline(always)]
fn recent<'call>(call: Call<'call>, name: &[u8]) -> Result<RefMut<'call, Recent>> {
    let mut recent = call.cached(|_| {
        Ok(Recent { zone_name: [0; 64], zone_name_len: 0, zone: None, interval: (0, 0, 0), bucket: 0..0 })
    })?;
    if recent.zone.is_none() || *name != recent.zone_name[..recent.zone_name_len] {
        recent.zone = Some(TimeZone::named(name)?);
        let len = name.len().min(recent.zone_name.len());
        recent.zone_name[..len].copy_from_slice(&name[..len]);
        recent.zone_name_len = len;
        recent.bucket = 0..0;
    }
    Ok(recent)
}

#[inline(always)]
fn bucket(call: Call, moment: i64, interval: Interval, zone: &[u8]) -> Result<Range<i64>> {
    let (Interval { month, day, time }, mut recent) = (interval, recent(call, zone)?);
    if recent.interval != (month, day, time) || !recent.bucket.contains(&moment) {
        recent.bucket = width_of(Interval { month, day, time })?.holding(moment, recent.zone());
        recent.interval = (month, day, time);
    }
    Ok(recent.bucket.clone())
}

/// All of an interval but its months.
pub fn microseconds_of(interval: &Interval) -> i128 {
    i128::from(interval.day) * 86_400_000_000 + i128::from(interval.time)
}

pub fn width_of(interval: Interval) -> Result<Width> {
    Width::new(interval.month.into(), microseconds_of(&interval)).map_err(|error| naming_interval(error, interval))
}

#[cold]
fn naming_interval(error: Error, mut interval: Interval) -> Error {
    // SAFETY: interval_out takes an interval and returns a cstring.
    let text =
        unsafe { pgrx::direct_function_call::<&CStr>(pg_sys::interval_out, &[Some((&raw mut interval).into())]) };
    let message = format!("{}: \"{}\"", error.message, text.unwrap_or_default().to_string_lossy());
    Error::new(error.fault, message).hint(error.hint.clone())
}

fn timestamp(value: Option<i64>) -> Returned {
    Ok(value.map(Datum::from))
}

sql_function! {
    fn bucket_start(call, moment: i64, width: Interval, zone: &[u8]) {
        timestamp(Some(bucket(call, moment, width, zone)?.start))
    }

    fn bucket_end(call, moment: i64, width: Interval, zone: &[u8]) {
        timestamp(Some(bucket(call, moment, width, zone)?.end))
    }

    fn timestamp_instant(call, wall_clock: i64, zone: &[u8]) {
        let Some(wall_clock) = finite(wall_clock) else { return timestamp(Some(wall_clock)) };
        timestamp(recent(call, zone)?.zone().timestamp_instant(wall_clock))
    }

    fn date_instant(call, date: i32, zone: &[u8]) {
        timestamp(recent(call, zone)?.zone().date_instant(date))
    }

    fn epoch_instant(_, count: i64, microseconds: i32) {
        timestamp(Unit(microseconds.into()).moment(count))
    }

    fn calendar(_, zone: String, week_start: String) {
        crate::pg::text::datum(&WeekStart::named(&week_start)?.calendar(&zone))
    }

    fn wall_clock(call, moment: i64, zone: &[u8]) {
        let Some(moment) = finite(moment) else { return timestamp(Some(moment)) };
        let seconds = recent(call, zone)?.zone().wall_clock(moment.div_euclid(MICROSECONDS));
        timestamp(Some(match seconds {
            _ if seconds < REPRESENTABLE.start => ALL_TIME.start,
            _ if seconds >= REPRESENTABLE.end => ALL_TIME.end,
            _ => seconds * MICROSECONDS + moment.rem_euclid(MICROSECONDS),
        }))
    }
}
