//! Reading a rollup: what `sketch_core::plan` needs is fetched from the catalog, and the query that it writes is run.

mod access;
mod builders;
mod calls;
mod definition;
mod filter;
mod notes;
mod reading;

pub use reading::{Reading, asked_range};
