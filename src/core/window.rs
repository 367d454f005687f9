//! The merge of a sliding frame of sketches, at the same cost a row whatever the frame's width.
//!
//! A merge cannot be undone, so the frame is two stacks. New rows merge into one sketch at the back. The front has the
//! merge of every run that ends at its newest row, so dropping the oldest row is a pop. Those merges are made a block
//! at a time from checkpoints, so that a frame of `w` rows holds about `2 * sqrt(w)` sketches, not `w`.

use crate::envelope::Stored;
use crate::{Append, Memory, Result, Sketch, Vec};

const SMALLEST_BLOCK: usize = 64;

/// A row's stored sketch. It is empty for NULL.
type Row<M> = Vec<u8, M>;

pub struct Window<S, M: Memory> {
    back_rows: Vec<Row<M>, M>,
    back: S,
    /// Newest first. These are the front's rows that have no merge in `runs` yet.
    front_rows: Vec<Row<M>, M>,
    block: usize,
    /// For each block of `front_rows`, the merge of all the rows before it.
    checkpoints: Vec<S, M>,
    /// The last is the merge of the whole front.
    runs: Vec<S, M>,
}

impl<S: Sketch<M>, M: Memory> Window<S, M> {
    pub fn new(memory: M) -> Self {
        Self {
            back_rows: Vec::new_in(memory),
            back: S::unset(memory),
            front_rows: Vec::new_in(memory),
            block: SMALLEST_BLOCK,
            checkpoints: Vec::new_in(memory),
            runs: Vec::new_in(memory),
        }
    }

    fn memory(&self) -> M {
        *self.runs.allocator()
    }

    /// Adds the newest row.
    pub fn push(&mut self, stored: Option<&[u8]>) -> Result<()> {
        let mut row = Vec::new_in(self.memory());
        row.append_slice(stored.unwrap_or_default());
        if let Some(bytes) = stored {
            self.back.merge_stored(&Stored::open::<M>(bytes)?)?;
        }
        self.back_rows.push(row);
        Ok(())
    }

    /// Drops the oldest row.
    pub fn pop(&mut self) -> Result<()> {
        if self.runs.is_empty() {
            self.move_back_to_front()?;
            self.merge_next_block()?;
        }
        self.runs.pop();
        if self.runs.is_empty() { self.merge_next_block() } else { Ok(()) }
    }

    /// The merge of the frame, in `memory`.
    pub fn merged(&mut self, memory: M) -> Result<S> {
        let mut merged = S::unset(memory);
        self.runs.last_mut().into_iter().chain([&mut self.back]).try_for_each(|part| merged.merge(part))?;
        Ok(merged)
    }

    fn move_back_to_front(&mut self) -> Result<()> {
        let memory = self.memory();
        std::mem::swap(&mut self.front_rows, &mut self.back_rows);
        self.front_rows.reverse();
        self.back = S::unset(memory);
        self.block = self.front_rows.len().isqrt().max(SMALLEST_BLOCK);
        self.checkpoints.push(S::unset(memory));
        for rows in self.front_rows[..self.front_rows.len().saturating_sub(1)].chunks_exact(self.block) {
            let next = extended(self.checkpoints.last_mut(), rows, memory)?;
            self.checkpoints.push(next);
        }
        Ok(())
    }

    fn merge_next_block(&mut self) -> Result<()> {
        let Some(mut checkpoint) = self.checkpoints.pop() else { return Ok(()) };
        let (memory, start) = (self.memory(), self.checkpoints.len() * self.block);
        for row in self.front_rows.drain(start..) {
            let run = extended(self.runs.last_mut().or(Some(&mut checkpoint)), &[row], memory)?;
            self.runs.push(run);
        }
        Ok(())
    }
}

fn extended<S: Sketch<M>, M: Memory>(earlier: Option<&mut S>, rows: &[Row<M>], memory: M) -> Result<S> {
    let mut merged = S::unset(memory);
    earlier.into_iter().try_for_each(|earlier| merged.merge(earlier))?;
    for row in rows.iter().filter(|row| !row.is_empty()) {
        M::allow_cancel();
        merged.merge_stored(&Stored::open::<M>(row)?)?;
    }
    Ok(merged)
}
