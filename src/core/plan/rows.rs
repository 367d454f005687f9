//! SQL that reads raw rows: those of the source, and those in the logs of writes behind the horizon.

use super::times::Times;
use super::writer::{Writer, columns, joined, literal, multirange};
use crate::calendar::Unit;

impl Writer<'_> {
    /// A select list of a row's time as stored (`t`), as a moment (`at`), and whether it has a bucket.
    pub fn row_times(&self, column: &str) -> String {
        if let Some(Unit(microseconds)) = self.rollup.time_unit {
            let at = format!("sketch_store.epoch_instant({column}::pg_catalog.int8, {microseconds})");
            return format!("{column} AS t, {at} AS at, {at} IS NOT NULL");
        }
        let at = match self.rollup.has_wall_clock_times {
            true => format!("sketch_store.instant({column}, {})", literal(&self.rollup.zone_name)),
            false => format!("{column}::pg_catalog.timestamptz"),
        };
        format!("{column} AS t, {at} AS at, pg_catalog.isfinite({column})")
    }

    /// What follows FROM to read, in some times, a relation that starts with the columns of the late log.
    pub fn timed(&self, relation: &str, times: &Times) -> String {
        let names = joined((1..=self.rollup.logged_columns).map(|place| format!("c{place}")), ", ");
        format!(
            "(SELECT {} AS counted, ROW({names})::{} AS source_row, * FROM {relation} given({names})) timed \
             WHERE counted AND {}",
            self.row_times("c1"),
            self.rollup.store("late"),
            self.row_in_times(times)
        )
    }

    /// The same for the log of updates behind the horizon.
    pub fn changes(&self, times: &Times) -> String {
        self.timed(&format!("(SELECT *, ctid FROM {})", self.rollup.store("changed")), times)
    }

    /// The inputs of `timed` rows, worked out one row at a time.
    pub fn evaluated(&self, timed: &str) -> String {
        format!(
            "(SELECT ((e).inputs).*, (e).error, (e).unknown, source_row FROM (\
             SELECT sketch_store.evaluate(NULL::{}, source_row) AS e, source_row FROM {timed} OFFSET 0) each) \
             evaluated",
            self.rollup.store("late_rows")
        )
    }

    /// What follows FROM to read the counted rows of some times through a view: `rows`, `late_rows` or `times`.
    pub fn rows(&self, view: &str, times: &Times) -> String {
        let (rollup, doubted) = (self.rollup, &self.doubted & times);
        let mut relation = rollup.store(view);
        if view != "times" && !doubted.is_empty() {
            let dimensions: Vec<_> = (1..=rollup.dimensions.len()).collect();
            let measures: Vec<_> = rollup.measures.iter().map(|it| it.number).filter(|&number| number > 0).collect();
            let inputs = format!("t, at, counted{}{}", columns("d", &dimensions), columns("m", &measures));
            let raw = rollup.store(if view == "rows" { "columns" } else { "late" });
            let mut sound =
                format!("SELECT {inputs} FROM {} WHERE error IS NULL", self.evaluated(&self.timed(&raw, &doubted)));
            if doubted != *times {
                let doubted = multirange(&doubted);
                sound +=
                    &format!(" UNION ALL SELECT {inputs} FROM {relation} WHERE NOT at <@ '{doubted}'::tstzmultirange");
            }
            relation = format!("({sound}) sound");
        }
        format!("{relation} WHERE counted AND {}", self.row_in_times(times))
    }
}
