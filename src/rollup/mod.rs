//! What rollups need beyond SQL: time buckets, change capture, and running as another role.

mod attempts;
mod capture;
mod ddl;
mod fronts;
mod inputs;
mod journal;
mod late;
mod layout;
mod notes;
mod relation;
mod roles;
mod time;
mod zone;
