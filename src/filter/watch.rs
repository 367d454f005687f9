//! Counters that tell a look-up when what it has remembered may be out of date.

use std::collections::BTreeSet;
use std::ffi::c_void;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

use pgrx::pg_sys::{self, Datum, Oid};

static CATALOG: AtomicU64 = AtomicU64::new(0);
static ACTIVITY: AtomicU64 = AtomicU64::new(0);
static WATCHED: Mutex<BTreeSet<u32>> = Mutex::new(BTreeSet::new());

/// Rises when a watched relation or any schema changes. All watches then end.
pub fn catalog() -> u64 {
    CATALOG.load(Relaxed)
}

/// Rises when this session adds a key or gives up locks. Either can happen under a snapshot that
/// looks the same: a trigger sees each new row of the statement that fired it.
pub fn activity() -> u64 {
    ACTIVITY.load(Relaxed)
}

pub fn note_activity() {
    ACTIVITY.store(activity() + 1, Relaxed);
}

/// Call this before reading anything about the relation.
pub fn relation(oid: Oid) {
    register();
    watched().insert(oid.to_u32());
}

pub fn register() {
    static REGISTER: Once = Once::new();
    // SAFETY: the callbacks raise no errors and use no argument.
    REGISTER.call_once(|| unsafe {
        let schemas = pg_sys::SysCacheIdentifier::NAMESPACEOID as i32;
        pg_sys::CacheRegisterRelcacheCallback(Some(relation_changed), Datum::null());
        pg_sys::CacheRegisterSyscacheCallback(schemas, Some(schema_changed), Datum::null());
        pg_sys::RegisterXactCallback(Some(transaction_event), std::ptr::null_mut());
        pg_sys::RegisterSubXactCallback(Some(subtransaction_event), std::ptr::null_mut());
    });
}

fn watched() -> MutexGuard<'static, BTreeSet<u32>> {
    WATCHED.lock().unwrap_or_else(PoisonError::into_inner)
}

fn catalog_changed() {
    CATALOG.fetch_add(1, Relaxed);
    watched().clear();
}

extern "C-unwind" fn relation_changed(_: Datum, oid: Oid) {
    if oid == Oid::INVALID || watched().contains(&oid.to_u32()) {
        catalog_changed();
    }
}

extern "C-unwind" fn schema_changed(_: Datum, _cache: i32, _hash: u32) {
    catalog_changed();
}

extern "C-unwind" fn transaction_event(_: pg_sys::XactEvent::Type, _: *mut c_void) {
    note_activity();
    super::lookup::snapshot::end_transaction();
}

extern "C-unwind" fn subtransaction_event(
    event: pg_sys::SubXactEvent::Type,
    _own: pg_sys::SubTransactionId,
    _parent: pg_sys::SubTransactionId,
    _: *mut c_void,
) {
    if event == pg_sys::SubXactEvent::SUBXACT_EVENT_ABORT_SUB {
        note_activity();
    }
}
