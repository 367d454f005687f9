//! `username_exists` and `key_exists`: "no" from the filter where it can be trusted,
//! and every other answer from the table.

mod convert;
mod definition;
mod family;
mod moment;
mod probe;
mod question;
mod reader;
pub mod snapshot;
mod subject;
mod table;

use std::rc::Rc;

use pgrx::PgSqlErrorCode;
use pgrx::pg_sys::{self, Datum, Oid};

use self::moment::Moment;
use self::probe::Probe;
use self::question::Question;
use self::reader::Reader;
use self::subject::{KeptSubject, Subject};
use crate::pg::call::{Call, Word};
use crate::pg::error::raise_with;
use crate::pg::varlena;

sql_function! {
    fn key_exists(call, key: Option<Datum>, index: Option<Datum>) {
        let mut site = call.cached(|_| Ok(Site::new(call)))?;
        // SAFETY: these are the arguments whose types the site has read. The index is declared as text or regclass.
        let found = unsafe {
            let subject = site.subject(index);
            site.exists(subject, key)
        };
        Ok(Some(found.into()))
    }
}

/// What one call in one query remembers from row to row.
struct Site {
    key_type: Oid,
    index_type: Option<Oid>,
    prepared: Option<Prepared>,
}

struct Prepared {
    subject: KeptSubject,
    moment: Moment,
    question: Rc<Question>,
    probe: Probe,
    /// None if the table must give every answer.
    reader: Option<Reader>,
}

impl Site {
    fn new(call: Call) -> Site {
        let key_type = call.arg_type(0);
        if key_type == Oid::INVALID {
            raise_with(
                PgSqlErrorCode::ERRCODE_FEATURE_NOT_SUPPORTED,
                "cannot determine the types of the look-up's arguments",
                "Call the function from a query.",
            );
        }
        Site { key_type, index_type: (call.arity() > 1).then(|| call.arg_type(1)), prepared: None }
    }

    /// # Safety
    /// `index` is of `index_type`, which is text or regclass, and outlives `'call`.
    unsafe fn subject<'call>(&self, index: Option<Datum>) -> Subject<'call> {
        let Some(index_type) = self.index_type else { return Subject::Users };
        let Some(index) = index else {
            raise_with(
                PgSqlErrorCode::ERRCODE_NULL_VALUE_NOT_ALLOWED,
                "index_name must not be null",
                "Name a bloom_filter index.",
            )
        };
        if index_type == pg_sys::REGCLASSOID {
            return Subject::IndexOid(Word::of(index));
        }
        // SAFETY: the argument is text.
        Subject::IndexName(unsafe { varlena::bytes(index) })
    }

    unsafe fn exists(&mut self, subject: Subject, key: Option<Datum>) -> bool {
        let prepared = match &mut self.prepared {
            Some(prepared) if prepared.holds_for(subject) => prepared,
            stale => {
                let fresh = Prepared::new(subject, stale.take());
                stale.insert(fresh)
            }
        };
        let Prepared { question, probe, reader, .. } = prepared;
        // SAFETY: the key is of `key_type`, and the probe gives values of the index's types.
        unsafe {
            probe.set(&question.definition.keys, key, self.key_type);
            if let (Some(reader), Some(coverage)) = (reader, &question.coverage) {
                let hash = coverage.hasher.borrow_mut().hash(probe.values.as_ptr(), probe.nulls.as_ptr());
                if !hash.is_some_and(|hash| reader.may_contain(hash)) {
                    return false;
                }
            }
            snapshot::after_locks(|| question.query.finds(&probe.values, &probe.nulls))
        }
    }
}

impl Prepared {
    fn new(subject: Subject, earlier: Option<Prepared>) -> Prepared {
        let moment = Moment::now();
        let (question, xmin) = loop {
            let (question, xmin, is_outrun) = snapshot::after_locks(|| {
                let question = Question::about(&subject);
                let is_filtered = question.coverage.is_some() && question.is_open_to(moment.role);
                let is_outrun = question.family.outran_snapshot() || !is_filtered && question.others_outran_snapshot();
                (question, snapshot::full_xmin().filter(|_| is_filtered), is_outrun)
            });
            if !(is_outrun && snapshot::advance()) {
                break (question, xmin);
            }
        };
        let reader = question.coverage.as_ref().and_then(|coverage| {
            let reader = Reader::open(&coverage.indexes, xmin.filter(|_| question.is_current())?);
            reader.filter(|_| question.is_current())
        });
        // Compiling a probe checks the role's right to the functions in it.
        let probe = earlier
            .filter(|old| Rc::ptr_eq(&old.question, &question) && old.moment.role == moment.role)
            .map(|old| old.probe)
            .filter(Probe::outlasts_statement)
            .unwrap_or_else(|| Probe::new(&question.definition.keys));
        Prepared { subject: KeptSubject::new(subject), moment, question, probe, reader }
    }

    fn holds_for(&self, subject: Subject) -> bool {
        self.question.is_current() && self.moment.is_now() && self.subject.get() == subject
    }
}
