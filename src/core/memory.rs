//! Sketches allocate from their host, so that PostgreSQL can account for them and free them.

use allocator_api2::alloc::Allocator;
pub use allocator_api2::{alloc::Global as Heap, vec::Vec};

pub trait Memory: Allocator + Copy {
    /// Called in long loops. The host may unwind from here.
    #[inline]
    fn allow_cancel() {}
}

impl Memory for Heap {}

#[inline]
pub(crate) fn filled<T: Copy, M: Memory>(value: T, len: usize, memory: M) -> Vec<T, M> {
    let mut items = Vec::with_capacity_in(len, memory);
    while items.len() < len {
        M::allow_cancel();
        items.resize(len.min(items.len() + (1 << 20)), value);
    }
    items
}

/// This `Vec`'s own `extend_from_slice` pushes one item at a time.
pub trait Append<T> {
    fn append_slice(&mut self, items: &[T]);
}

impl<T: Copy, M: Memory> Append<T> for Vec<T, M> {
    #[inline(always)]
    fn append_slice(&mut self, items: &[T]) {
        self.reserve(items.len());
        // SAFETY: there is room for the items, and they cannot lie in a vector that is borrowed mutably.
        unsafe {
            self.as_mut_ptr().add(self.len()).copy_from_nonoverlapping(items.as_ptr(), items.len());
            self.set_len(self.len() + items.len());
        }
    }
}
