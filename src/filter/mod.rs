//! The `bloom_filter` index access method and the functions that read it.
//!
//! The filter may say "maybe" of any key, but never "no" of a key in a row that the caller's
//! snapshot sees. Bits are set before their row can be seen, and are never cleared or moved.

mod build;
mod handler;
mod insert;
mod inspect;
mod keys;
mod layout;
mod lookup;
mod meta;
mod options;
mod recent;
mod relation;
mod spool;
mod storage;
mod sys;
mod watch;

pub use lookup::snapshot;
