//! Picks vector instructions at run time. Each loop is written once and compiled for each CPU.

use std::cell::Cell;

thread_local! {
    static PORTABLE_ONLY: Cell<bool> = const { Cell::new(false) };
}

/// Runs `work` as a CPU with no optional instructions would, so that tests can compare the two paths.
pub fn portably<R>(work: impl FnOnce() -> R) -> R {
    let before = PORTABLE_ONLY.replace(true);
    let result = work();
    PORTABLE_ONLY.set(before);
    result
}

/// Runs `work`, and all that is inlined into it, with the best instructions that this CPU has.
/// On arm64 the vector instructions are part of the baseline.
#[inline(always)]
pub(crate) fn vectorized<R>(work: impl FnOnce() -> R) -> R {
    #[cfg(target_arch = "x86_64")]
    {
        #[target_feature(enable = "avx2,bmi1,bmi2,popcnt")]
        fn with_avx2<R>(work: impl FnOnce() -> R) -> R {
            work()
        }

        if is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("bmi1")
            && is_x86_feature_detected!("bmi2")
            && is_x86_feature_detected!("popcnt")
            && !PORTABLE_ONLY.get()
        {
            // SAFETY: the CPU has each feature that `with_avx2` enables.
            return unsafe { with_avx2(work) };
        }
    }
    work()
}

/// Starts to load the cache line that `value` begins in.
#[inline(always)]
pub fn prefetch<T>(value: &T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch reads nothing, and SSE is part of the baseline.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(std::ptr::from_ref(value).cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = value;
}

/// Starts to load all of `bytes`. The CPU would find that they are wanted only after several misses in each 4 KB.
#[inline(always)]
pub fn prefetch_all(bytes: &[u8]) {
    bytes.iter().step_by(64).for_each(prefetch);
}
