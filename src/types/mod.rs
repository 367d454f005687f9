//! The SQL functions of the sketch types: thin, over one generic path for I/O and aggregates.

#[macro_use]
mod generic;
mod bloom;
mod compare;
mod diagnose;
mod foreign;
mod hll;
mod info;
mod io;
mod keyed;
mod probe;
mod topk;
mod window;
