//! Planning a read of a rollup: its definition, its notes and a question go in, and a plan and its query come out.

mod cover;
mod query;
mod rollup;
mod rows;
mod series;
mod times;
mod writer;

pub use cover::Cover;
pub use query::{Column, Hidden, Order, Step};
pub use rollup::{Calendar, Condition, Dimension, Label, Level, Measure, Question, Rollup, TENANT, Type};
pub use series::{MAX_STEPS, Series};
pub use times::{Falls, Grid, QUARTER_HOUR, Times};
pub use writer::{BY_TENANT, BY_TIME, Query, Writer, array, literal, multirange};

use std::collections::BTreeMap;
use std::ops::Range;

/// So few buckets are read from the source for everyone, which leaves the totals of use.
const FEW_BUCKETS: i128 = 8;

/// What the stored buckets lack, as far as it bears on a question.
#[derive(Default)]
pub struct Notes {
    /// No stored bucket is right for any tenant here.
    pub everyone: Times,
    /// No two are for equal tenants.
    pub exceptions: Vec<Exception>,
    /// Rows in the late log are yet to be added here.
    pub late: Times,
}

/// The stored buckets that will not do for one tenant.
#[derive(Default)]
pub struct Exception {
    pub tenant: Label,
    pub noted: Times,
    /// By level, where only its total is stored.
    pub overflows: BTreeMap<usize, Times>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Store {
    Source,
    Level(usize),
    Totals(usize),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Tenants {
    All,
    OfClass(usize),
    OfNoClass,
}

#[derive(Debug)]
pub struct Piece {
    pub store: Store,
    pub times: Times,
    pub tenants: Tenants,
}

/// Each time that is asked for is in exactly one piece for each tenant.
#[derive(Debug, Default)]
pub struct Plan {
    pub pieces: Vec<Piece>,
    pub classes: Vec<Vec<Label>>,
    pub late: Times,
}

#[derive(Debug, PartialEq)]
pub enum Refusal {
    Expired {
        nearest: Range<i64>,
    },
    /// Some of the times were counted without a column that the question needs.
    Uncovered,
    /// Behind the horizon, the buckets that are kept straddle those of the question's calendar.
    Misfit,
    /// Of the exception at this place, the groups in these times are gone.
    OnlyTotals {
        exception: usize,
        times: Range<i64>,
    },
}

/// Tenants whose exceptions are of about one size. They are read together, as if each had those of all.
struct Class {
    members: Vec<usize>,
    /// By the number of the level.
    unusable: Vec<Times>,
}

impl Class {
    fn of(members: Vec<usize>, misfits: &[Times], notes: &Notes) -> Self {
        let exceptions = || members.iter().map(|&member| &notes.exceptions[member]);
        let noted: Times = exceptions().map(|exception| &exception.noted).chain([&notes.everyone]).collect();
        let at =
            |(level, misfit)| exceptions().filter_map(|it| it.overflows.get(&level)).chain([&noted, misfit]).collect();
        Self { unusable: misfits.iter().enumerate().map(at).collect(), members }
    }
}

impl Plan {
    pub fn new(rollup: &Rollup, notes: &Notes, question: &Question) -> Result<Self, Refusal> {
        if rollup.gaps(question).any(|(_, missing)| missing.overlaps(&question.times)) {
            return Err(Refusal::Uncovered);
        }
        let (levels, finest) = (rollup.levels_dividing(question.own_width()), rollup.grid_of(1));
        let misfits = rollup.misfits(question);
        let mut by_size = BTreeMap::<_, Vec<_>>::new();
        for (place, exception) in notes.exceptions.iter().enumerate() {
            let size = finest.count(&exception.noted).max(1).ilog(FEW_BUCKETS);
            by_size.entry((size, exception.overflows.is_empty())).or_default().push(place);
        }
        let (mut everyone, mut classes) = (notes.everyone.clone(), Vec::new());
        for ((_, is_only_noted), members) in by_size {
            let noted: Times = members.iter().map(|&member| &notes.exceptions[member].noted).collect();
            if is_only_noted && (finest.count(&noted) <= FEW_BUCKETS || question.listed_tenants() == Some(1)) {
                everyone = &everyone | &noted;
            } else {
                classes.push(Class::of(members, &misfits, notes));
            }
        }

        let unusable_with = |noted: &Times| misfits.iter().map(|misfit| misfit | noted).collect::<Vec<_>>();
        let expired = |noted: &Times| {
            let (asked, unusable) = (question.times.hull(), unusable_with(noted));
            let nearest = |must_hold_it| rollup.nearest(asked.clone(), &levels, |level| &unusable[level], must_hold_it);
            match nearest(true).is_none() && rollup.nearest(asked.clone(), &levels, |_| noted, true).is_some() {
                true => Refusal::Misfit,
                false => Refusal::Expired { nearest: nearest(false).unwrap_or(0..0) },
            }
        };
        let unusable = unusable_with(&everyone);
        let usual = rollup.cover(&question.times, &levels, |n| &unusable[n]).ok_or_else(|| expired(&everyone))?;
        let mut plan = Self { late: &notes.late & &question.times, ..Self::default() };
        let mut split = Times::default();
        for (level, share) in usual.iter().enumerate().rev() {
            let unusable: Times = classes.iter().filter(|_| level > 0).map(|class| &class.unusable[level]).collect();
            let hit = share & &rollup.grid_of(level.max(1)).around(&unusable);
            plan.add(level, share - &hit, Tenants::All);
            split = &split | &hit;
            plan.add(level, hit, Tenants::OfNoClass);
        }
        for class in classes.iter().filter(|_| !split.is_empty()) {
            let cover = |class: &Class| rollup.cover(&split, &levels, |level| &class.unusable[level]);
            let Some(shares) = cover(class) else {
                let overflowing = class.members.iter().filter(|&&it| !notes.exceptions[it].overflows.is_empty());
                let mut culprits =
                    overflowing.clone().filter(|&&it| cover(&Class::of(vec![it], &misfits, notes)).is_none());
                return Err(culprits.next().or(overflowing.min()).map_or_else(
                    || expired(&class.unusable[0]),
                    |&exception| {
                        let times: Times = notes.exceptions[exception].overflows.values().collect();
                        Refusal::OnlyTotals { exception, times: (&times & &split).hull() }
                    },
                ));
            };
            for (level, share) in shares.into_iter().enumerate().rev() {
                plan.add(level, share, Tenants::OfClass(plan.classes.len()));
            }
            plan.classes.push(class.members.iter().map(|&member| notes.exceptions[member].tenant.clone()).collect());
        }
        Ok(plan)
    }

    /// The plan that reads a cover as it is.
    pub fn of(cover: Cover) -> Self {
        let mut plan = Self::default();
        cover.into_iter().enumerate().rev().for_each(|(level, share)| plan.add(level, share, Tenants::All));
        plan
    }

    fn add(&mut self, level: usize, times: Times, tenants: Tenants) {
        if !times.is_empty() {
            self.pieces.push(Piece {
                store: if level == 0 { Store::Source } else { Store::Level(level) },
                times,
                tenants,
            });
        }
    }

    /// For a question that names no tenant. `totalled` gives the buckets of a level, in a range, whose totals serve.
    pub fn read_totals(&mut self, mut totalled: impl FnMut(usize, &Times) -> Times) {
        for place in 0..self.pieces.len() {
            if let Piece { store: Store::Level(level), ref mut times, tenants: Tenants::All } = self.pieces[place] {
                let totalled = &totalled(level, times) & times;
                *times = &*times - &totalled;
                self.pieces.push(Piece { store: Store::Totals(level), times: totalled, tenants: Tenants::All });
            }
        }
        self.pieces.retain(|piece| !piece.times.is_empty());
    }
}
