//! `sketch_keyed`, and the type that carries its result to an add or a probe.

use super::io::{from_hex, to_hex};
use crate::pg::call::{Call, Returned, pointer};
use crate::pg::memory::Context;
use crate::pg::value::append_utf8;
use crate::pg::varlena;
use sketch_core::hash::{Hashed, Key};
use sketch_core::{Append, Error, Result, Vec};

/// The last key that this place in the query was given, so that it is derived once.
struct LastKey {
    secret: Vec<u8, Context>,
    key: Option<Key>,
}

fn key(call: Call) -> Result<Key> {
    let last = call.cached(|memory| Ok(LastKey { secret: Vec::new_in(memory), key: None }))?;
    call.parameter(1, "key").map_err(|error| error.hint("Without a key every value would be skipped."))?;
    call.with_bytes(1, |secret| {
        if last.key.is_none() || last.secret[..] != *secret {
            last.key = None;
            last.secret.clear();
            last.secret.append_slice(secret);
            let mut utf8 = Vec::new_in(Context::current());
            append_utf8(secret, &mut utf8);
            last.key = Some(Key::new(&utf8)?);
        }
        Ok(())
    })?;
    Ok(last.key.expect("the key is not NULL"))
}

fn parse(bytes: &[u8]) -> Returned {
    let hashed = Hashed::from_bytes(bytes).ok_or_else(|| {
        Error::malformed("these bytes are not a sketch_hash").hint("Make one with sketch_keyed(value, key).")
    })?;
    pointer(Context::current().keep(hashed))
}

sql_function! {
    fn keyed(call) {
        let key = key(call)?;
        call.hashed_under(&key, 0)?.map_or(Ok(None), |hashed| pointer(Context::current().keep(hashed)))
    }

    fn hash_in(call) { parse(&from_hex(call.cstring(0))?) }
    fn hash_recv(call) { parse(call.received()) }
    fn hash_out(call) { to_hex(&call.sketch_hash(0).to_bytes()) }
    fn hash_send(call) { varlena::copy_of(&call.sketch_hash(0).to_bytes()).map(Some) }
}
