//! The algorithms and the stored format of pg_sketch. Nothing here knows of PostgreSQL.

mod bits;
pub mod bloom;
pub mod calendar;
pub mod class;
pub mod cpu;
pub mod envelope;
mod error;
pub mod exact;
pub mod hash;
pub mod header;
pub mod hll;
mod memory;
pub mod plan;
mod set;
mod sketch;
pub mod topk;
pub mod verify;
pub mod window;

pub use error::{Error, Fault, Result};
pub use memory::{Append, Heap, Memory, Vec};
pub use sketch::Sketch;
