//! `sketch_keyed`, and the type that carries its result to an add or a probe.

use super::io::{from_hex, to_hex};
use crate::pg::any::Any;
use crate::pg::call::{Call, Returned, boxed, null_parameter};
use crate::pg::function::Message;
use crate::pg::memory::Context;
use crate::pg::value::append_utf8;
use crate::pg::varlena;
use sketch_core::hash::{Hashed, Key};
use sketch_core::{Append, Error, Result, Vec};
use std::ffi::CStr;

/// The last key that this place in the query was given, so that it is derived once.
struct LastKey {
    secret: Vec<u8, Context>,
    key: Option<Key>,
}

#[inline(always)]
fn key(call: Call, secret: &[u8]) -> Result<Key> {
    let mut last = call.cached(|memory| Ok(LastKey { secret: Vec::new_in(memory), key: None }))?;
    if last.key.is_none() || last.secret[..] != *secret {
        last.key = None;
        last.secret.clear();
        last.secret.append_slice(secret);
        let mut utf8 = Vec::new_in(Context::current());
        append_utf8(secret, &mut utf8);
        last.key = Some(Key::new(&utf8)?);
    }
    Ok(last.key.expect("the key was just derived"))
}

fn parse(bytes: &[u8]) -> Returned {
    let hashed = Hashed::from_bytes(bytes).ok_or_else(|| {
        Error::malformed("these bytes are not a sketch_hash").hint("Make one with sketch_keyed(value, key).")
    })?;
    boxed(hashed)
}

sql_function! {
    fn keyed(call, value: Any, secret: Option<&[u8]>) {
        let secret = secret.ok_or_else(|| null_parameter("key").hint("Without a key every value would be skipped."))?;
        value.hashed_under(&key(call, secret)?)?.map_or(Ok(None), boxed)
    }

    fn hash_in(_, text: &CStr) { parse(&from_hex(text)?) }
    fn hash_recv(_, message: Message) { parse(message.0) }
    fn hash_out(_, hashed: Hashed) { to_hex(&hashed.to_bytes()) }
    fn hash_send(_, hashed: Hashed) { varlena::copy_of(&hashed.to_bytes()).map(Some) }
}
