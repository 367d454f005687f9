//! What every sketch type does. I/O, aggregates and the shared tests are written against this.

use crate::envelope::Stored;
use crate::{Error, Memory, Result, Vec};

/// Methods take `&mut self` to apply buffered values first; that never changes what a sketch holds.
pub trait Sketch<M: Memory>: Sized {
    /// An empty sketch whose parameters are unset: the identity of `merge`.
    fn unset(memory: M) -> Self;

    fn merge(&mut self, other: &mut Self) -> Result<()>;

    /// As `merge`, straight from stored bytes.
    fn merge_stored(&mut self, stored: &Stored) -> Result<()>;

    /// Appends the stored form to `out`. Fails if the sketch no longer keeps its promise.
    fn encode(&mut self, out: &mut Vec<u8, M>) -> Result<()>;

    /// Appends the form in which a parallel worker hands over its part of an aggregate.
    fn encode_partial(&mut self, out: &mut Vec<u8, M>) -> Result<()> {
        self.encode(out)
    }

    fn decode_partial(bytes: &[u8], memory: M) -> Result<Self> {
        Self::decode(bytes, memory)
    }

    fn decode(bytes: &[u8], memory: M) -> Result<Self> {
        let mut sketch = Self::unset(memory);
        sketch.merge_stored(&Stored::open::<M>(bytes)?)?;
        Ok(sketch)
    }

    /// Decodes bytes from outside. They must be just what `encode` would write, since `=` compares bytes.
    fn validate(bytes: &[u8], memory: M) -> Result<Self> {
        let mut sketch = Self::decode(bytes, memory)?;
        let mut canonical = Vec::new_in(memory);
        sketch.encode(&mut canonical).map_err(|error| Error::malformed(&error.message))?;
        if canonical[..] != *bytes {
            return Err(Error::malformed("the bytes are not in canonical form"));
        }
        Ok(sketch)
    }
}
