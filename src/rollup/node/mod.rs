//! RollupScan: the node that reads a rollup for its views and its `_between` function.
//!
//! Those only name their rollup, in a call of `level_rows` or `range_rows`, and the planner puts this node in the
//! place of that call. It learns the rollup's definition, notes and grants when it runs. The query's conditions narrow
//! what it reads, and are then tested on its rows like those of any scan.

mod aggregates;
mod batches;
mod comparison;
mod executor;
mod inputs;
mod joins;
mod labels;
mod planner;
mod times;

pub use planner::install;
