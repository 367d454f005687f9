//! Finding damaged sketches in a table's pages. The records and the repairs are in `sql/`.

mod freeze;
mod heap;
mod holder;
mod layout;
mod pointers;
mod scan;
mod value;
