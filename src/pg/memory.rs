//! PostgreSQL's memory contexts as a Rust allocator. What lives in one needs no `Drop`: it goes with the context.
//!
//! Safe code ends no context. PostgreSQL ends its own only between calls, and an `Arena` is unsafe to make or reset.
//! So the one rule that the compiler does not check is that what outlasts a call, a cache or an aggregate's state,
//! allocates in the context that it was made with, and not in `Context::current()`.

use allocator_api2::alloc::{AllocError, Allocator, Layout};
use allocator_api2::boxed::Box;
use pgrx::pg_sys;
use std::ffi::c_void;
use std::ptr::NonNull;

/// A memory context that outlives every use of what is allocated in it.
#[derive(Clone, Copy)]
pub struct Context(pg_sys::MemoryContext);

impl Context {
    #[inline(always)]
    pub fn current() -> Self {
        // SAFETY: a backend has one thread, and always has a current context.
        Self(unsafe { pg_sys::CurrentMemoryContext })
    }

    /// # Safety
    /// `context` outlives every use of the result, and of what is allocated in it.
    #[inline(always)]
    pub unsafe fn from_raw(context: pg_sys::MemoryContext) -> Self {
        Self(context)
    }

    #[inline(always)]
    pub fn raw(self) -> pg_sys::MemoryContext {
        self.0
    }

    /// Moves `value` into this context, for PostgreSQL to hold. It is never dropped.
    pub fn keep<T>(self, value: T) -> *mut T {
        Box::into_raw(Box::new_in(value, self))
    }

    /// What this and its children have taken from the system.
    pub fn bytes(self) -> usize {
        // SAFETY: the context is live.
        unsafe { pg_sys::MemoryContextMemAllocated(self.0, true) }
    }

    /// Whether this can grow by `bytes` and stay within twice the size at which hash aggregation starts to spill.
    pub fn has_hash_room(self, bytes: usize) -> bool {
        self.bytes() + bytes <= 2 * hash_memory_limit()
    }

    /// Runs `work` with this as the current context.
    #[inline(always)]
    pub fn enter<R>(self, work: impl FnOnce() -> R) -> R {
        /// pgrx's `switch_to` stays in the context after an error, though unwinding may delete it.
        struct Previous(Context);
        impl Drop for Previous {
            #[inline(always)]
            fn drop(&mut self) {
                self.0.make_current();
            }
        }
        let _previous = Previous(Self::current());
        self.make_current();
        work()
    }

    #[inline(always)]
    fn make_current(self) {
        // SAFETY: a backend has one thread, and the context is live.
        unsafe { pg_sys::CurrentMemoryContext = self.0 }
    }
}

/// A context of our own, which ends when this is dropped or with its parent.
pub struct Arena(Context);

impl Arena {
    /// # Safety
    /// Nothing that is allocated in the arena is used or dropped after it, and the arena is not after its parent is
    /// reset.
    pub unsafe fn under(parent: Context) -> Self {
        let (smallest, largest) = (pg_sys::ALLOCSET_SMALL_INITSIZE as usize, pg_sys::ALLOCSET_DEFAULT_MAXSIZE as usize);
        // SAFETY: the parent is live, and the name is static.
        Self(Context(unsafe {
            pg_sys::AllocSetContextCreateInternal(parent.0, c"pg_sketch".as_ptr(), 0, smallest, largest)
        }))
    }

    /// One that lasts whatever becomes of the transaction.
    ///
    /// # Safety
    /// Nothing that is allocated in the arena is used or dropped after it.
    pub unsafe fn for_session() -> Self {
        // SAFETY: by this function's contract. That parent is never reset.
        unsafe { Self::under(Context(pg_sys::TopMemoryContext)) }
    }

    #[inline(always)]
    pub fn memory(&self) -> Context {
        self.0
    }

    #[inline(always)]
    pub fn enter<R>(&self, work: impl FnOnce() -> R) -> R {
        self.0.enter(work)
    }

    /// # Safety
    /// Nothing that is in the arena now is used or dropped again.
    #[inline(always)]
    pub unsafe fn reset(&self) {
        let context = self.0.0;
        // SAFETY: by this function's contract. Most rows allocate nothing, and the test saves them a call.
        unsafe {
            if !((*context).isReset && (*context).firstchild.is_null()) {
                pg_sys::MemoryContextReset(context)
            }
        }
    }
}

impl Drop for Arena {
    fn drop(&mut self) {
        // SAFETY: by the contract of `under`. It is not the current context, since `enter` has returned or unwound.
        unsafe { pg_sys::MemoryContextDelete(self.0.0) }
    }
}

// Used as below, these raise no error. So they go without pgrx's guard, which costs more than a small allocation.
unsafe extern "C" {
    fn MemoryContextAllocExtended(context: pg_sys::MemoryContext, size: usize, flags: i32) -> *mut c_void;
    fn pfree(chunk: *mut c_void);
}
const SMALL_BYTES: usize = 1 << 20;

// SAFETY: a chunk stays valid until it is freed or its context ends, and any copy of `Context` can free it.
unsafe impl Allocator for Context {
    #[inline(never)]
    fn allocate(&self, layout: Layout) -> Result<NonNull<[u8]>, AllocError> {
        let padding = if is_over_aligned(layout) { layout.align() } else { 0 };
        // SAFETY: the context is live, and running out of memory raises an error. An over-aligned start lies from one
        // word to `padding` bytes into the chunk, which leaves room for the chunk's address just before it.
        unsafe {
            let size = layout.size() + padding;
            let mut chunk = if size <= SMALL_BYTES {
                MemoryContextAllocExtended(self.0, size, pg_sys::MCXT_ALLOC_NO_OOM as i32)
            } else {
                std::ptr::null_mut()
            };
            if chunk.is_null() {
                chunk = pg_sys::MemoryContextAllocHuge(self.0, size);
            }
            if layout.size() >= 2 * HUGE_PAGE_BYTES {
                prefer_huge_pages(chunk, layout.size());
            }
            let mut start = chunk.cast::<u8>();
            if padding > 0 {
                start = start.add(padding - start.addr() % padding);
                start.cast::<*mut c_void>().sub(1).write(chunk);
            }
            Ok(NonNull::slice_from_raw_parts(NonNull::new(start).ok_or(AllocError)?, layout.size()))
        }
    }

    #[inline(never)]
    unsafe fn deallocate(&self, start: NonNull<u8>, layout: Layout) {
        // SAFETY: the memory came from `allocate`, with this layout.
        unsafe {
            let start = start.as_ptr().cast::<c_void>();
            pfree(if is_over_aligned(layout) { start.cast::<*mut c_void>().sub(1).read() } else { start });
        }
    }
}

fn is_over_aligned(layout: Layout) -> bool {
    layout.align() > pg_sys::MAXIMUM_ALIGNOF as usize
}

/// `work_mem` times `hash_mem_multiplier`, in bytes.
pub fn hash_memory_limit() -> usize {
    // SAFETY: it only reads settings.
    unsafe { pg_sys::get_hash_memory_limit() }
}

const HUGE_PAGE_BYTES: usize = 2 << 20;

/// A large filter is read and written at random, where each small page costs a TLB miss.
fn prefer_huge_pages(chunk: *mut c_void, len: usize) {
    let skipped = chunk.cast::<u8>().align_offset(HUGE_PAGE_BYTES);
    let whole_pages = (len - skipped) / HUGE_PAGE_BYTES * HUGE_PAGE_BYTES;
    // SAFETY: the range lies within the chunk, and advice changes no contents. The kernel is free to refuse it.
    unsafe { libc::madvise(chunk.byte_add(skipped), whole_pages, libc::MADV_HUGEPAGE) };
}

impl sketch_core::Memory for Context {
    #[inline]
    fn allow_cancel() {
        pgrx::check_for_interrupts!();
    }
}
