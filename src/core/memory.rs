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

impl<T: Copy + Default, M: Memory> Append<T> for Vec<T, M> {
    #[inline]
    fn append_slice(&mut self, items: &[T]) {
        let start = self.len();
        self.resize(start + items.len(), T::default());
        self[start..].copy_from_slice(items);
    }
}
