//! The edge where Rust meets PostgreSQL's calls, memory, errors, relations, tuples and values.

#[macro_use]
pub mod function;
pub mod any;
pub mod attempt;
pub mod call;
pub mod error;
pub mod expression;
pub mod field;
pub mod json;
pub mod label;
pub mod list;
pub mod memory;
pub mod names;
pub mod relation;
pub mod rows;
pub mod settings;
pub mod spi;
pub mod text;
pub mod toast;
pub mod tuple;
pub mod value;
pub mod varlena;
