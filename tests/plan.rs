//! The planner of reads, held against a model that looks at one quarter of an hour at a time.

use fastrand::Rng;
use sketch_core::calendar::{ALL_TIME, MICROSECONDS, Stretch, Unit, WeekStart, Width, Zone, spelled};
use sketch_core::plan::{
    Calendar, Exception, Falls, Grid, Level, Notes, Plan, Question, Refusal, Rollup, Series, Store, Tenants, Times,
};
use std::ops::Range;
use std::rc::Rc;

const HOUR: i64 = 3600;
const DAY: i64 = 24 * HOUR;
const QUARTER: i64 = HOUR / 4 * MICROSECONDS;
/// The first 70 days of 2000.
const QUARTERS: i64 = 70 * 96;
const WIDTHS: [Width; 5] =
    [Width::Seconds(HOUR), Width::Seconds(6 * HOUR), Width::Seconds(DAY), Width::Seconds(7 * DAY), Width::Months(1)];

/// Half an hour off the hour, with clocks that go forward on day 20 and back on day 45.
struct Shifting;

impl Zone for Shifting {
    fn stretch_at(&self, moment: i64) -> Stretch {
        let (forward, back) = (20 * DAY + HOUR / 2, 45 * DAY + HOUR / 2);
        match moment {
            _ if moment < forward => Stretch { offset: HOUR / 2, until: forward },
            _ if moment < back => Stretch { offset: 3 * HOUR / 2, until: back },
            _ => Stretch { offset: HOUR / 2, until: i64::MAX },
        }
    }
}

/// `Shifting`, but some quarters of an hour ahead, and with weeks of its own.
struct Elsewhere(i64, WeekStart);

impl Zone for Elsewhere {
    fn stretch_at(&self, moment: i64) -> Stretch {
        let Stretch { offset, until } = Shifting.stretch_at(moment);
        Stretch { offset: offset + self.0 * HOUR / 4, until }
    }

    fn week_start(&self) -> WeekStart {
        self.1
    }
}

fn calendar(rng: &mut Rng) -> Rc<Calendar> {
    let week_start = WeekStart::named(["Monday", "SUNDAY", "wed"][rng.usize(..3)]).unwrap();
    Rc::new(Calendar {
        name: "Elsewhere".into(),
        zone: Box::new(Elsewhere([0, 1, 24, -36][rng.usize(..4)], week_start)),
    })
}

fn moments() -> impl Iterator<Item = i64> {
    (0..QUARTERS).map(|quarter| quarter * QUARTER)
}

fn range(rng: &mut Rng) -> Range<i64> {
    let start = rng.i64(0..QUARTERS);
    let longest = [8, 200, QUARTERS][rng.usize(..3)];
    start * QUARTER..(start + rng.i64(1..longest)).min(QUARTERS) * QUARTER
}

fn times(rng: &mut Rng, most: usize) -> Times {
    (0..rng.usize(..=most)).map(|_| range(rng)).collect()
}

fn rollup(rng: &mut Rng) -> Rollup {
    let mut rollup = Rollup {
        id: 1,
        schema: "public".into(),
        zone: Box::new(Shifting),
        zone_name: "Shifting".into(),
        has_wall_clock_times: false,
        time_unit: None,
        horizon: ALL_TIME.start,
        watermark: 0,
        levels: Vec::new(),
        dimensions: Vec::new(),
        measures: Vec::new(),
        keys: Vec::new(),
        logged_columns: 1,
    };
    for (place, width) in WIDTHS.into_iter().enumerate() {
        if place == 0 || rng.bool() {
            let kept = &Times::all() - &rollup.grid(width).around(&times(rng, 1));
            rollup.levels.push(Level { name: width.to_string(), width, kept, outdated: Times::default() });
        }
    }
    if rng.bool() {
        rollup.horizon = rollup.grid_of(1).floor(range(rng).start);
    }
    rollup
}

fn notes(rng: &mut Rng, rollup: &Rollup) -> Notes {
    let noted = |rng: &mut Rng| &rollup.grid_of(1).around(&times(rng, 2)) - &rollup.expired();
    let exception = |rng: &mut Rng, tenant: usize| {
        let level = rng.usize(1..=rollup.levels.len());
        let overflows = (rng.u8(..4) == 0).then(|| (level, rollup.grid_of(level).around(&range(rng).into())));
        Exception { tenant: Some(tenant.to_string()), noted: noted(rng), overflows: overflows.into_iter().collect() }
    };
    let exceptions = (0..rng.usize(..5)).map(|tenant| exception(rng, tenant)).collect();
    Notes { everyone: noted(rng), exceptions, late: Times::default() }
}

#[test]
fn sets_of_times_agree_with_their_members() {
    let mut rng = Rng::with_seed(1);
    for _ in 0..300 {
        let (a, b) = (times(&mut rng, 6), times(&mut rng, 6));
        let (both, either, only, coarse) = (&a & &b, &a | &b, &a - &b, a.coarsened(2));
        for moment in moments() {
            let (in_a, in_b) = (a.parts().iter().any(|part| part.contains(&moment)), b.contains(moment));
            assert_eq!(
                [&both, &either, &only].map(|set| set.contains(moment)),
                [in_a && in_b, in_a || in_b, in_a && !in_b]
            );
        }
        assert!([&both, &either, &only].iter().all(|set| set.parts().windows(2).all(|two| two[0].end < two[1].start)));
        assert!(coarse.parts().len() <= 2 && (&a - &coarse).is_empty() && coarse.hull() == a.hull());
    }
}

#[test]
fn a_plan_reads_each_time_of_each_tenant_once_and_from_where_it_is_right() {
    let (mut rng, mut seen) = (Rng::with_seed(2), [0; 4]);
    for _ in 0..10_000 {
        let rollup = rollup(&mut rng);
        let (notes, width) = (notes(&mut rng, &rollup), rng.bool().then(|| WIDTHS[rng.usize(..WIDTHS.len())]));
        let asked = times(&mut rng, 3);
        let calendar = (width.is_some() && rng.u8(..4) == 0).then(|| calendar(&mut rng));
        let grid = width.map(|width| Grid { width, zone: &**calendar.as_ref().map_or(&rollup.zone, |it| &it.zone) });
        let question = Question {
            times: grid.map_or(asked.clone(), |it| it.around(&asked)),
            width,
            calendar: calendar.clone(),
            ..Question::default()
        };
        let mut plan = match Plan::new(&rollup, &notes, &question) {
            Ok(plan) => plan,
            Err(refusal) => {
                assert!(question.times.overlaps(&rollup.expired()));
                seen[usize::from(matches!(refusal, Refusal::OnlyTotals { .. }))] += 1;
                continue;
            }
        };
        let totalled = times(&mut rng, 3);
        plan.read_totals(|level, _| rollup.grid_of(level).around(&totalled));
        seen[2 + usize::from(plan.classes.is_empty())] += 1;

        for exception in notes.exceptions.iter().chain([&Exception::default()]) {
            let class = plan.classes.iter().position(|class| class.contains(&exception.tenant));
            let tenants = [Tenants::All, class.map_or(Tenants::OfNoClass, Tenants::OfClass)];
            let pieces: Vec<_> = plan.pieces.iter().filter(|piece| tenants.contains(&piece.tenants)).collect();
            assert_eq!(pieces.iter().map(|piece| &piece.times).collect::<Times>(), question.times);
            assert_eq!(
                pieces.iter().map(|piece| piece.times.microseconds()).sum::<i128>(),
                question.times.microseconds()
            );
            for piece in pieces {
                let (Store::Level(level) | Store::Totals(level)) = piece.store else {
                    assert!(!piece.times.overlaps(&rollup.expired()));
                    continue;
                };
                let wrong = [&notes.everyone, &exception.noted].into_iter().chain(exception.overflows.get(&level));
                assert!(
                    !piece.times.overlaps(&wrong.collect()) && (&piece.times - &rollup.level(level).kept).is_empty()
                );
                assert_eq!(rollup.grid_of(level).within(&piece.times), piece.times);
                assert!(question.own_width().is_none_or(|width| rollup.level(level).width.divides(width)));
                if let Some(grid) = grid.filter(|_| calendar.is_some()) {
                    let mut read = piece.times.parts().iter().flat_map(|it| rollup.grid_of(level).buckets(it.clone()));
                    assert!(read.all(|stored| stored.end <= grid.bucket(stored.start).end));
                }
                assert!(piece.store == Store::Level(level) || piece.tenants == Tenants::All);
            }
        }
    }
    assert!(seen.iter().all(|&count| count >= 5), "{seen:?}");
}

#[test]
fn a_snapped_range_can_be_answered_and_a_hole_cannot() {
    let (mut rng, mut widened, none) = (Rng::with_seed(3), 0, Times::default());
    for _ in 0..600 {
        let rollup = rollup(&mut rng);
        let can_answer =
            |times: &Times, width| rollup.cover(times, &rollup.levels_dividing(width), |_| &none).is_some();
        let asked = Times::from(range(&mut rng));
        let snapped = rollup.snapped(&Question { times: asked.clone(), ..Question::default() });
        assert!((&asked - &snapped).is_empty());
        assert_eq!(snapped != asked, !can_answer(&asked, None) && can_answer(&snapped, None));
        let is_mended_by = |level| can_answer(&rollup.grid_of(level).around(&asked), None);
        assert!(can_answer(&snapped, None) || !(1..=rollup.levels.len()).any(is_mended_by));
        widened += usize::from(snapped != asked);

        let level = rng.usize(1..=rollup.levels.len());
        let (grid, holes) = (rollup.grid_of(level), rollup.holes(level));
        for bucket in grid.buckets(asked.hull()).take(30) {
            assert_eq!(holes.contains(bucket.start), !can_answer(&bucket.into(), Some(grid.width)));
        }
    }
    assert!(widened > 50);
}

#[test]
fn in_another_calendar_the_source_gives_only_what_no_stored_bucket_fits() {
    let (mut rng, mut seen) = (Rng::with_seed(6), [0; 4]);
    for _ in 0..1000 {
        let (mut rollup, calendar, width) = (rollup(&mut rng), calendar(&mut rng), WIDTHS[rng.usize(..5)]);
        rollup.levels.iter_mut().for_each(|level| level.kept = Times::all());
        let (grid, hours) = (Grid { width, zone: &*calendar.zone }, rollup.grid_of(1));
        let (times, calendar) = (range(&mut rng).into(), Some(calendar.clone()));
        let mut question = Question { times, width: Some(width), calendar, ..Question::default() };
        question.times = rollup.snapped(&question);
        let fitting = hours.buckets(question.times.hull()).filter(|hour| hour.end <= grid.bucket(hour.start).end);
        let rest = &question.times - &hours.within(&(&question.times & &fitting.collect()));
        match Plan::new(&rollup, &Notes::default(), &question) {
            Ok(plan) => {
                let raw = plan.pieces.iter().filter(|piece| piece.store == Store::Source);
                assert_eq!(raw.map(|piece| &piece.times).collect::<Times>(), rest);
                seen[usize::from(question.times.overlaps(&rollup.expired()))] += 1;
                seen[2] += usize::from(plan.pieces.iter().any(|piece| matches!(piece.store, Store::Level(2..))));
            }
            Err(refusal) => {
                assert!(rest.overlaps(&rollup.expired()) && refusal == Refusal::Misfit);
                seen[3] += 1;
            }
        }
    }
    assert!(seen.iter().all(|&count| count >= 20), "{seen:?}");
}

#[test]
fn the_counts_of_a_range_are_those_whose_moments_are_in_it() {
    for unit in [1, 1000, MICROSECONDS].map(Unit) {
        let ends = [unit.counts(&ALL_TIME).unwrap().0, unit.counts(&ALL_TIME).unwrap().1, 0, i64::MIN, i64::MAX];
        let counts: Vec<_> = ends.iter().flat_map(|end| [-1, 0, 1].map(|step| end.saturating_add(step))).collect();
        let moments = counts.iter().filter_map(|&count| unit.moment(count)).flat_map(|it| [it - 1, it, it + 1]);
        let edges: Vec<_> = moments.chain([ALL_TIME.start, ALL_TIME.end]).collect();
        for range in edges.iter().flat_map(|&start| edges.iter().map(move |&end| start..end)) {
            for &count in &counts {
                assert_eq!(
                    unit.counts(&range).is_some_and(|(first, last)| (first..=last).contains(&count)),
                    unit.moment(count).is_some_and(|moment| range.contains(&moment))
                );
            }
        }
    }
}

#[test]
fn bisection_finds_just_the_buckets_that_pass_though_clocks_go_back() {
    let (mut rng, rollup) = (Rng::with_seed(4), rollup(&mut Rng::with_seed(0)));
    for round in 0..600 {
        let grid = rollup.grid([Width::Seconds(60), Width::Seconds(HOUR / 4), WIDTHS[0], WIDTHS[2]][round % 4]);
        // The same changes of the clocks, in 2000 or 24 years later.
        let later = [0, 24 * 365 * DAY][rng.usize(..2)];
        let shown = |moment: i64| Shifting.wall_clock(moment.div_euclid(MICROSECONDS) - later);
        let value = 45 * DAY + 60 * if rng.bool() { rng.i64(0..180) } else { rng.i64(-3000..3000) };
        let wanted = rng.u8(1..7);
        let passes = [0, 1, 2].map(|place| wanted >> place & 1 == 1);
        let found = grid.where_ordered(Falls::OnTheQuarter, |bucket| shown(bucket).cmp(&value), passes);
        for bucket in grid.buckets((later + 40 * DAY) * MICROSECONDS..(later + 50 * DAY) * MICROSECONDS) {
            assert_eq!(found.contains(bucket.start), passes[(shown(bucket.start).cmp(&value) as i8 + 1) as usize]);
        }
    }
}

#[test]
fn a_series_has_each_step_once_and_reads_its_first_window() {
    let (mut rng, rollup) = (Rng::with_seed(5), rollup(&mut Rng::with_seed(0)));
    let lookbacks = [None, Some(Width::Seconds(5400)), Some(Width::Seconds(3 * DAY)), Some(Width::Months(2))];
    for _ in 0..200 {
        let (asked, step, lookback) = (range(&mut rng), WIDTHS[rng.usize(..5)], lookbacks[rng.usize(..4)]);
        let series = Series::new(&Shifting, asked.clone(), step, lookback);
        let steps: Vec<_> = rollup.grid(step).buckets(asked.clone()).collect();
        assert!(series.grains().filter_map(|(_, step)| step).eq(steps.iter().map(|step| step.start)));
        assert!(series.grain.width.divides(step) && lookback.is_none_or(|it| series.grain.width.divides(it)));
        match lookback {
            None => assert_eq!(series.times, asked.into()),
            Some(lookback) if !series.times.is_empty() => {
                let slack = if matches!(lookback, Width::Months(_)) { 2 * DAY + HOUR } else { HOUR };
                let reach = steps[0].end - series.times.hull().start;
                assert!((reach - lookback.usual_microseconds()).abs() <= slack * MICROSECONDS);
            }
            Some(lookback) => assert!(steps[0].end - lookback.usual_microseconds() >= asked.end - HOUR * MICROSECONDS),
        }
    }
}

#[test]
fn times_are_spelled_as_postgresql_reads_them() {
    for (moment, text) in [
        (-1, "1999-12-31 23:59:59.999999+00"),
        (762_480_000 * MICROSECONDS, "2024-02-29 00:00:00.000000+00"),
        (-211_813_488_000 * MICROSECONDS, "4714-11-24 00:00:00.000000+00 BC"),
        (9_223_371_331_200 * MICROSECONDS - 1, "294276-12-31 23:59:59.999999+00"),
        (ALL_TIME.start, "-infinity"),
        (ALL_TIME.end, "infinity"),
    ] {
        assert_eq!(spelled(moment), text);
    }
}
