//! What rollups need beyond SQL: time buckets, change capture, and running as another role.

mod capture;
mod ddl;
mod fronts;
mod layout;
mod relation;
mod roles;
mod time;
mod zone;
