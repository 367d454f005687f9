//! Which buckets make up a set of times, and where the source must fill in.

use super::rollup::{Question, Rollup};
use super::times::{Grid, Times};
use crate::calendar::ALL_TIME;
use std::ops::Range;

/// Element `n` is level `n`'s share of some times, and element 0 the source's.
pub type Cover = Vec<Times>;

impl Rollup {
    /// Takes the coarsest buckets of `levels` that are kept and not `unusable`. `None` if expired times are left.
    pub fn cover<'a>(&self, times: &Times, levels: &[usize], unusable: impl Fn(usize) -> &'a Times) -> Option<Cover> {
        // A month can leave edges that no kept level fits, where weeks alone would do: so try again without it.
        (0..=levels.len()).rev().find_map(|count| {
            let mut shares = vec![Times::default(); self.levels.len() + 1];
            shares[0] = times.clone();
            for &level in levels[..count].iter().rev() {
                shares[level] =
                    self.grid_of(level).within(&(&(&shares[0] - unusable(level)) & &self.level(level).kept));
                shares[0] = &shares[0] - &shares[level];
            }
            (!shares[0].overlaps(&self.expired())).then_some(shares)
        })
    }

    /// By the number of the level, the times at which it cannot serve a question. A stored bucket serves if it lies
    /// inside one bucket of the question. In the rollup's own calendar, `levels_dividing` has settled that.
    pub fn misfits(&self, question: &Question) -> Vec<Times> {
        let mut misfits = vec![Times::default(); self.levels.len() + 1];
        if let (Some(width), Some(calendar)) = (question.width, &question.calendar) {
            let asked: Vec<_> = Grid { width, zone: &*calendar.zone }.buckets(question.times.hull()).collect();
            for (level, misfit) in misfits.iter_mut().enumerate().skip(1) {
                let grid = self.grid_of(level);
                *misfit = &Times::all() - &asked.iter().map(|it| grid.ceiling(it.start)..grid.floor(it.end)).collect();
            }
        }
        misfits
    }

    /// The range that differs least from `asked` and can be covered; if `must_hold_it`, only among wider ones.
    pub fn nearest<'a>(
        &self,
        asked: Range<i64>,
        levels: &[usize],
        unusable: impl Fn(usize) -> &'a Times,
        must_hold_it: bool,
    ) -> Option<Range<i64>> {
        let edges = |edge: i64| {
            let mut edges = vec![edge, self.horizon, ALL_TIME.end];
            for &level in levels {
                let (grid, kept) = (self.grid_of(level), self.level(level).kept.parts().first());
                let buckets = [Some(edge), kept.map(|kept| kept.start)].into_iter().flatten().map(|at| grid.bucket(at));
                edges.extend(buckets.flat_map(|bucket| [bucket.start, bucket.end]));
            }
            edges.sort_unstable();
            edges.dedup();
            edges
        };
        let ends = edges(asked.end);
        let ranges = edges(asked.start).into_iter().flat_map(|start| ends.iter().map(move |&end| start..end));
        let holds_it = |range: &Range<i64>| range.start <= asked.start && asked.end <= range.end;
        let mut ranges: Vec<_> =
            ranges.filter(|range| !range.is_empty() && (!must_hold_it || holds_it(range))).collect();
        // An open end counts as a time far beyond every timestamp.
        let place = |edge: i64| i128::from(edge) * if [ALL_TIME.start, ALL_TIME.end].contains(&edge) { 16 } else { 1 };
        let distance = |from, to| (place(from) - place(to)).abs();
        ranges.sort_by_key(|it| (distance(it.start, asked.start) + distance(it.end, asked.end), it.start, !it.end));
        ranges.into_iter().find(|range| self.cover(&range.clone().into(), levels, &unusable).is_some())
    }

    /// The times of a question, widened to the nearest that can be covered if there are such.
    pub fn snapped(&self, question: &Question) -> Times {
        let (times, misfits) = (&question.times, self.misfits(question));
        self.nearest(times.hull(), &self.levels_dividing(question.own_width()), |level| &misfits[level], true)
            .filter(|_| !times.is_empty())
            .map_or_else(|| times.clone(), Times::from)
    }

    /// The buckets of a level that neither it, nor finer levels, nor the source can give.
    pub fn holes(&self, level: usize) -> Times {
        let grid = self.grid_of(level);
        let kept: Times = self.levels_dividing(Some(grid.width)).into_iter().map(|n| &self.level(n).kept).collect();
        grid.around(&(&self.expired() - &kept))
    }
}
