//! All that the catalogs say about a look-up, kept by the session until they change.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::mem::ManuallyDrop;
use std::rc::Rc;

use pgrx::pg_sys::{self, Oid};

use super::definition::Definition;
use super::family::{Family, outran_snapshot};
use super::subject::Subject;
use super::table::TableQuery;
use crate::filter::keys::KeyHasher;
use crate::filter::relation::{is_bloom_filter, is_sharded, open_filter};
use crate::filter::watch;
use crate::pg::list::oids;
use crate::pg::memory::Arena;
use crate::pg::names::may_use_schema;
use crate::pg::relation::{ACCESS_SHARE, Relation};

/// After this many tries that DDL overtook, a look-up does without the filters.
const MAX_TRIES: usize = 4;

/// By whether the subject is an index, and by its OID.
type Questions = BTreeMap<(bool, u32), Rc<Question>>;

thread_local! {
    /// Never dropped: by the time a thread's destructors run, PostgreSQL has shut down.
    static KNOWN: ManuallyDrop<RefCell<Questions>> =
        const { ManuallyDrop::new(RefCell::new(BTreeMap::new())) };
}

/// Filters that between them hold every key of a table and its descendants.
pub struct Coverage {
    pub indexes: Vec<Oid>,
    pub hasher: RefCell<KeyHasher>,
}

pub struct Question {
    pub definition: Definition,
    pub query: TableQuery,
    pub family: Family,
    pub coverage: Option<Coverage>,
    /// The value of `watch::catalog` before any of this was read.
    catalog: u64,
    schema: Oid,
    /// A view or a policy can read other tables than the family's.
    may_read_others: bool,
    columns: Vec<i16>,
    _memory: Arena,
}

impl Question {
    /// Resolves `subject` and locks its table and filters. The filters are the right ones
    /// for the active snapshot only if `catalog` is still current.
    pub fn about(subject: &Subject) -> Rc<Question> {
        let mut tries = 0;
        loop {
            pgrx::check_for_interrupts!();
            // A lock that is already held does not bring news of concurrent DDL.
            // SAFETY: in a transaction.
            unsafe { pg_sys::AcceptInvalidationMessages() };
            let (oid, is_index) = (subject.resolve(), subject.is_index());
            let key = (is_index, oid.to_u32());
            let known = KNOWN.with(|known| known.borrow().get(&key).cloned());
            if let Some(question) = known.filter(|question| question.is_current()) {
                question.lock();
                if question.is_current() {
                    return question;
                }
            }
            tries += 1;
            // The name may have moved while this waited for a lock, so it is resolved again.
            let Some(question) = Question::read(oid, is_index).map(Rc::new) else { continue };
            if tries >= MAX_TRIES && subject.resolve() == oid {
                return question;
            }
            KNOWN.with(|known| {
                let mut known = known.borrow_mut();
                known.retain(|_, question| question.is_current());
                known.insert(key, question);
            });
        }
    }

    pub fn is_current(&self) -> bool {
        self.catalog == watch::catalog()
    }

    /// Locks the tables behind a view or a policy, and tells if one is newer than the active snapshot.
    pub fn others_outran_snapshot(&self) -> bool {
        self.may_read_others && outran_snapshot(self.query.relations())
    }

    fn lock(&self) {
        let indexes = self.coverage.iter().flat_map(|coverage| &coverage.indexes);
        for &oid in self.family.members.iter().map(|table| &table.oid).chain(indexes) {
            // SAFETY: any OID may be locked.
            unsafe { pg_sys::LockRelationOid(oid, ACCESS_SHARE) };
        }
    }

    fn read(oid: Oid, is_index: bool) -> Option<Question> {
        let catalog = watch::catalog();
        watch::relation(oid);
        // SAFETY: what is allocated in it goes into the question, which drops it last.
        let memory = unsafe { Arena::for_session() };
        let (table, definition) = memory.enter(|| {
            if is_index {
                let (table, index) = open_filter(oid)?;
                watch::relation(table.oid());
                Some((table, Definition::of_index(&index)))
            } else {
                let table = Relation::try_open(oid)?;
                let definition = Definition::of_column(&table, c"username");
                Some((table, definition))
            }
        })?;
        let family = Family::of(table.oid());
        Some(Question {
            query: memory.enter(|| TableQuery::new(&table, &definition, &family)),
            coverage: Coverage::find(&definition, &family, &memory),
            family,
            schema: table.class().relnamespace,
            may_read_others: table.kind() == pg_sys::RELKIND_VIEW || table.class().relrowsecurity,
            columns: definition.columns(),
            definition,
            catalog,
            _memory: memory,
        })
    }

    /// Whether the role's own SELECT would be allowed, and would see every row.
    pub fn is_open_to(&self, role: Oid) -> bool {
        let (table, select) = (self.definition.table, pg_sys::ACL_SELECT as pg_sys::AclMode);
        let allowed = pg_sys::AclResult::ACLCHECK_OK;
        // SAFETY: catalog look-ups on a locked table.
        unsafe {
            let may_read =
                |&column: &i16| column > 0 && pg_sys::pg_attribute_aclcheck(table, column, role, select) == allowed;
            may_use_schema(self.schema, role)
                && (pg_sys::pg_class_aclcheck(table, role, select) == allowed
                    || !self.columns.is_empty() && self.columns.iter().all(may_read))
                && pg_sys::check_enable_rls(table, Oid::INVALID, true)
                    != pg_sys::CheckEnableRlsResult::RLS_ENABLED as i32
        }
    }
}

impl Coverage {
    fn find(definition: &Definition, family: &Family, memory: &Arena) -> Option<Coverage> {
        if may_be_hypertable(family) {
            return None;
        }
        let tables = family.members.iter().map(|table| Relation::locked(table.oid));
        let with_rows = tables.filter(|table| table.kind() != pg_sys::RELKIND_PARTITIONED_TABLE);
        let indexes: Vec<Oid> = with_rows.map(|table| filter_on(&table, definition)).collect::<Option<_>>()?;
        let first = Relation::locked(*indexes.first()?);
        // SAFETY: the index is open, and the question keeps the memory.
        let hasher = RefCell::new(unsafe { KeyHasher::new(first.raw(), memory.memory()) });
        Some(Coverage { indexes, hasher })
    }
}

/// TimescaleDB moves the rows of a compressed chunk, an inheritance child, out of it and its indexes.
fn may_be_hypertable(family: &Family) -> bool {
    // SAFETY: the name is a C string.
    let is_installed = || unsafe { pg_sys::get_extension_oid(c"timescaledb".as_ptr(), true) } != Oid::INVALID;
    family.members.len() > 1
        && Relation::locked(family.members[0].oid).kind() != pg_sys::RELKIND_PARTITIONED_TABLE
        && is_installed()
}

/// A valid filter that holds the keys of this one table.
fn filter_on(table: &Relation, definition: &Definition) -> Option<Oid> {
    if !table.is_within_reach() || !table.class().relispopulated || is_sharded(table) {
        return None;
    }
    // SAFETY: the table is open, and the result is a list of OIDs.
    let indexes = unsafe { oids(pg_sys::RelationGetIndexList(table.raw())) };
    indexes.into_iter().find(|&oid| {
        watch::relation(oid);
        Relation::try_open(oid).is_some_and(|index| {
            is_bloom_filter(&index)
                && index.index_row().is_some_and(|row| row.indisvalid && row.indisready)
                && definition.is_covered_by(&Definition::of_index(&index))
        })
    })
}
