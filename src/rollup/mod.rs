//! What rollups need beyond SQL: time buckets, change capture, reading, and running as another role.

mod attempts;
mod capture;
mod ddl;
mod extremes;
mod formulas;
mod inputs;
mod journal;
mod late;
mod layout;
mod node;
mod notes;
mod read;
mod relation;
mod roles;
mod time;
mod zone;

pub fn install() {
    roles::install();
    node::install();
}
