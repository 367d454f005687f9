//! The edge where Rust meets PostgreSQL's calls, memory, errors and values.

#[macro_use]
pub mod call;
pub mod attempt;
pub mod error;
pub mod label;
pub mod list;
pub mod memory;
pub mod names;
pub mod rows;
pub mod settings;
pub mod toast;
pub mod value;
pub mod varlena;
