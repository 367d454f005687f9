//! `bloom_filter_verify`: a row for each damaged place, going on past every one.

use pgrx::{IntoDatum, pg_sys};

use super::{Filter, each_filter};
use crate::filter::layout::{Mismatch, PAGE_BYTES, Page, Place, SLOTS, Seal, stored_crc};
use crate::filter::meta::{FORMAT_VERSION, Meta, Unreadable};
use crate::filter::storage::Storage;
use crate::pg::attempt::attempt;
use crate::pg::memory::{Arena, Context};
use crate::pg::rows::Rows;

sql_function! {
    fn bloom_filter_verify(call, index: pg_sys::Oid) {
        each_filter(call, index, verify);
        Ok(None)
    }
}

struct Damage {
    failure: &'static str,
    mismatch: Option<Mismatch>,
    detail: String,
}

impl Damage {
    fn checksum(mismatch: Mismatch) -> Damage {
        let detail = format!("checksum mismatch in {}", mismatch.place);
        Damage { failure: "checksum", mismatch: Some(mismatch), detail }
    }

    fn decode(detail: impl Into<String>) -> Damage {
        Damage { failure: "decode", mismatch: None, detail: detail.into() }
    }

    fn report(self, filter: &Filter, block: u32, rows: &mut Rows) {
        let slot = match self.mismatch {
            Some(Mismatch { place: Place::Slot(slot), .. }) => Some(slot as i32),
            _ => None,
        };
        rows.push([
            filter.index.oid().into_datum(),
            i64::from(block).into_datum(),
            slot.into_datum(),
            self.failure.into_datum(),
            self.mismatch.as_ref().map(|crcs| i64::from(crcs.stored)).into_datum(),
            self.mismatch.as_ref().map(|crcs| i64::from(crcs.computed)).into_datum(),
            self.detail.into_datum(),
        ]);
    }
}

fn verify(filter: &Filter, rows: &mut Rows) {
    // Until a concurrent build has written its pages, nothing reads or writes them.
    if !filter.index.index_row().is_some_and(|row| row.indisready) {
        return;
    }
    let storage = filter.storage();
    let meta = fetch(storage, 0).and_then(|page| read_meta(&page));
    // Read after the meta page, the length covers all that it lists, even during growth.
    let length = filter.index.pages();
    let (mut salt, end) = match meta {
        Ok(meta) => (Some(meta.salt()), meta.prepared),
        Err(damage) => {
            let is_newer = damage.failure == "version";
            damage.report(filter, 0, rows);
            (None, if is_newer { 0 } else { length })
        }
    };
    // SAFETY: it holds only the fields of reported rows, which `rows` copies.
    let scratch = unsafe { Arena::under(Context::current()) };
    for block in 1..end.min(length) {
        pgrx::check_for_interrupts!();
        let found = match fetch(storage, block) {
            Ok(page) => {
                salt = salt.or_else(|| infer_salt(&page, block));
                check_filter_page(&page, Seal { block, salt: salt.unwrap_or(0) })
            }
            Err(damage) => vec![damage],
        };
        scratch.enter(|| found.into_iter().for_each(|damage| damage.report(filter, block, rows)));
        // SAFETY: as above.
        unsafe { scratch.reset() };
    }
    if length < end {
        let detail = format!("the file is cut short: blocks {length} to {} are missing", end - 1);
        Damage::decode(detail).report(filter, length, rows);
    }
}

fn read_meta(page: &Page) -> Result<Meta, Damage> {
    let bytes = Seal::META.read(page, Place::Meta).map_err(Damage::checksum)?;
    check_header(page)?;
    Meta::decode(bytes).map_err(|why| match why {
        Unreadable::Nonsense => Damage::decode("the meta page does not decode"),
        Unreadable::Version(version) => Damage {
            failure: "version",
            mismatch: None,
            detail: format!("format version {version} is newer than {FORMAT_VERSION}"),
        },
    })
}

fn check_filter_page(page: &Page, seal: Seal) -> Vec<Damage> {
    let mismatches = Place::on_filter_page().filter_map(|place| seal.read(page, place).err());
    let mut found: Vec<_> = mismatches.map(Damage::checksum).collect();
    if found.len() > SLOTS {
        found.truncate(1);
        found[0].detail = "every checksum fails: the page is zeroed, overwritten or misplaced".into();
    } else {
        found.extend(check_header(page).err());
    }
    found
}

/// No CRC covers the header, but WAL replay would zero any gap that it claims.
fn check_header(page: &Page) -> Result<(), Damage> {
    // SAFETY: a page starts with its header, in which any bits are valid.
    let header = unsafe { page.as_ptr().cast::<pg_sys::PageHeaderData>().read_unaligned() };
    let bounds = [header.pd_lower, header.pd_upper, header.pd_special].map(usize::from);
    if bounds == [PAGE_BYTES; 3] { Ok(()) } else { Err(Damage::decode("the page header is wrong")) }
}

/// With the meta page lost, the salt is the one that most of a page's CRCs agree on.
fn infer_salt(page: &Page, block: u32) -> Option<u32> {
    let unsalted = Seal { block, salt: 0 };
    let implied = |place: Place| stored_crc(page, place) ^ unsalted.crc(place, &page[place.bytes()]);
    let salts: Vec<u32> = Place::on_filter_page().map(implied).collect();
    salts.iter().copied().find(|salt| salts.iter().filter(|&other| other == salt).count() > SLOTS / 2)
}

fn fetch(storage: Storage, block: u32) -> Result<Box<Page>, Damage> {
    attempt(|| Box::new(*storage.share(Seal { block, salt: 0 }).unchecked())).map_err(Damage::decode)
}
