//! Pinning a page in the buffer where this session last found it.
//!
//! A probe reads one cache line, so most of its time would go to PostgreSQL's table of buffers.
//! A wrong guess is harmless: PostgreSQL checks which page the buffer holds.

use pgrx::pg_sys::{self, Buffer, ForkNumber::MAIN_FORKNUM};

/// Enough for about 150 million keys, in 128 kB.
const MOST_GUESSES: usize = 1 << 15;
/// A guess does not count as a use of the page, so some reads must, or it would be evicted.
const READS_PER_USE: u32 = 16;

/// The start of `rd_amcache`, which PostgreSQL frees at will. The guesses follow it.
#[repr(C)]
struct Head {
    guesses: u32,
    reads: u32,
}

/// Pins a block of the main fork, calling `read` if it is not where it was.
///
/// # Safety
/// `index` is an open `bloom_filter` index.
pub unsafe fn pin(index: pg_sys::Relation, block: u32, read: impl FnOnce() -> Buffer) -> Buffer {
    // SAFETY: the caller's promise. No pointer into the cache is held while PostgreSQL runs.
    unsafe {
        let (head, place) = guess_for(index, block);
        (*head).reads = (*head).reads.wrapping_add(1);
        let guess = *place;
        #[cfg(feature = "pg15")]
        let file = (*index).rd_node;
        #[cfg(not(feature = "pg15"))]
        let file = (*index).rd_locator;
        // A temporary index has buffers of its own, with negative numbers.
        let may_guess = guess > 0 && !is_turn_to_use((*head).reads);
        if may_guess && pg_sys::ReadRecentBuffer(file, MAIN_FORKNUM, block, guess) {
            return guess;
        }
        let buffer = read();
        *guess_for(index, block).1 = buffer;
        buffer
    }
}

/// Spread by a golden-ratio step, so that no page of a repeating pattern always misses its turn.
fn is_turn_to_use(reads: u32) -> bool {
    reads.wrapping_mul(0x9e37_79b9) < u32::MAX / READS_PER_USE
}

unsafe fn guess_for(index: pg_sys::Relation, block: u32) -> (*mut Head, *mut Buffer) {
    let at = block as usize % MOST_GUESSES;
    // SAFETY: the cache is null or one allocation, made here, of a head and that many guesses.
    unsafe {
        let mut head = (*index).rd_amcache.cast::<Head>();
        if head.is_null() || (*head).guesses as usize <= at {
            let guesses = (at + 1).next_power_of_two();
            let bytes = size_of::<Head>() + guesses * size_of::<Buffer>();
            let larger = pg_sys::MemoryContextAllocZero((*index).rd_indexcxt, bytes);
            if !head.is_null() {
                pg_sys::pfree(head.cast());
            }
            (*index).rd_amcache = larger;
            head = larger.cast();
            (*head).guesses = guesses as u32;
        }
        (head, head.add(1).cast::<Buffer>().add(at))
    }
}
