//! `bloom_contains`. One probe reads two pages of a filter; a query that keeps probing it loads it once.

use crate::pg::any::Any;
use crate::pg::call::Call;
use crate::pg::memory::{Context, hash_memory_limit};
use crate::pg::toast::Toasted;
use crate::pg::varlena::Bytes;
use pgrx::IntoDatum;
use pgrx::pg_sys::Datum;
use sketch_core::bloom::{Filter, PAGE_BYTES, Pages};
use sketch_core::envelope::{CRC_BYTES, HEAD_BYTES, Head, Paging, Stored, check_page};
use sketch_core::hash::Hashed;
use sketch_core::{Result, Vec};
use std::ops::Range;
use std::rc::Rc;

/// Fetching one page costs about as much as this many bytes of a whole load.
const BYTES_FOR_ONE_FETCH: usize = 16 << 10;
const MOST_KNOWN_FILTERS: usize = 4096;

/// Pages that are checked as they are read.
struct Unchecked<'a, F> {
    paging: Paging,
    fetch: F,
    last: Option<(usize, &'a [u8])>,
}

impl<'a, F: Fn(Range<usize>) -> &'a [u8]> Pages for Unchecked<'a, F> {
    fn page(&mut self, index: usize) -> Result<&[u8]> {
        if self.last.is_none_or(|(last, _)| last != index) {
            self.last = Some((index, check_page(index, (self.fetch)(self.paging.range(index)))?));
        }
        Ok(self.last.map(|(_, content)| content).unwrap_or_default())
    }
}

fn probe_unchecked<'a>(filter: &Filter, value: Hashed, fetch: impl Fn(Range<usize>) -> &'a [u8]) -> Result<bool> {
    filter.contains(value, &mut Unchecked { paging: filter.head.paging, fetch, last: None })
}

/// All the bytes of a filter, whose pages were checked when they were loaded.
struct Loaded {
    paging: Paging,
    bytes: Vec<u8, Context>,
}

impl Pages for &Loaded {
    /// It runs on into the later pages, which no probe of this one reads.
    #[inline(always)]
    fn page(&mut self, index: usize) -> Result<&[u8]> {
        Ok(&self.bytes[index * self.paging.stride()..])
    }
}

/// A stored filter that this query has probed.
struct Known {
    id: u64,
    filter: Filter,
    probes: usize,
    loaded: Option<Rc<Loaded>>,
}

struct Cache {
    /// In order of id.
    known: Vec<Known, Context>,
    last_loaded: Option<(u64, Filter, Rc<Loaded>)>,
    loaded_bytes: usize,
    /// The checked header of the last filter that was passed in memory, with its bytes.
    last_in_memory: Option<([u8; HEAD_BYTES], Filter)>,
}

impl Cache {
    fn probe_toasted(&mut self, toasted: Toasted, value: Hashed) -> Result<bool> {
        let place = self.known.binary_search_by_key(&toasted.id, |known| known.id);
        if let Some(Known { filter, loaded: Some(loaded), .. }) = place.ok().map(|index| &self.known[index]) {
            self.last_loaded = Some((toasted.id, *filter, Rc::clone(loaded)));
            return filter.contains(value, &mut &**loaded);
        }
        if self.known.len() >= MOST_KNOWN_FILTERS || self.loaded_bytes > hash_memory_limit() {
            self.known.clear();
            self.last_loaded = None;
            self.loaded_bytes = 0;
            return self.probe_toasted(toasted, value);
        }
        if let Err(index) = place {
            let filter = Filter::new(Head::read(toasted.fetch(0..PAGE_BYTES + CRC_BYTES), toasted.len)?)?;
            self.known.insert(index, Known { id: toasted.id, filter, probes: 0, loaded: None });
        }
        let (memory, known) = (*self.known.allocator(), &mut self.known[place.unwrap_or_else(|index| index)]);
        known.probes += 1;
        if known.probes == 1 || (known.probes * BYTES_FOR_ONE_FETCH < toasted.len && !toasted.is_compressed) {
            return probe_unchecked(&known.filter, value, |range| toasted.fetch(range));
        }
        let bytes = toasted.load(memory);
        let paging = Stored::open::<Context>(&bytes)?.head.paging;
        self.loaded_bytes += toasted.len;
        known.filter.contains(value, &mut &**known.loaded.insert(Rc::new(Loaded { paging, bytes })))
    }

    /// Nothing says that these are the bytes of the last call, so the page that is read is checked each time.
    fn probe_in_memory(&mut self, bytes: &[u8], value: Hashed) -> Result<bool> {
        let filter = match (&self.last_in_memory, bytes.first_chunk()) {
            (Some((seen, filter)), Some(start)) if seen == start && filter.head.paging.total() == bytes.len() => {
                *filter
            }
            (_, start) => {
                let filter = Filter::new(Head::read(bytes, bytes.len())?)?;
                self.last_in_memory = start.map(|start| (*start, filter));
                filter
            }
        };
        probe_unchecked(&filter, value, |range| &bytes[range])
    }
}

#[inline(always)]
fn probe_last_loaded(call: Call, filter: Bytes, value: Any) -> Option<Datum> {
    let (id, value) = (Toasted::of(filter)?.id, value.only_hash_in_place()?);
    let cache = call.already_cached::<Cache>()?.try_borrow_mut().ok()?;
    let (_, filter, loaded) = cache.last_loaded.as_ref().filter(|(last, ..)| *last == id)?;
    filter.contains(value, &mut &**loaded).ok().map(Datum::from)
}

sql_function! {
    fn bloom_contains(call, filter: Bytes, value: Any) unless [probe_last_loaded] {
        let Some(hashed) = value.hashed()? else { return Ok(None) };
        let unpadded = value.unpadded_hashes()?;
        let mut cache = call.cached(|memory| {
            Ok(Cache { known: Vec::new_in(memory), last_loaded: None, loaded_bytes: 0, last_in_memory: None })
        })?;
        let mut probe = |value| match Toasted::of(filter) {
            Some(toasted) => cache.probe_toasted(toasted, value),
            None => filter.lend(|bytes| cache.probe_in_memory(bytes, value)),
        };
        let mut is_in = probe(hashed)?;
        for other in unpadded {
            is_in = is_in || probe(other)?;
        }
        Ok(is_in.into_datum())
    }
}
