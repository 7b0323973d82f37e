//! Asks the CPU for memory before it is needed, so that many waits for it overlap.

/// A table up to this size stays in a core's own caches, so loading it ahead only costs time.
pub const NEAR_BYTES: usize = 256 << 10;

/// Starts loading the cache line that `value` begins in. It changes nothing, and cannot fault.
#[inline]
pub fn load_ahead<T>(value: &T) {
    let address = std::ptr::from_ref(value).cast::<i8>();
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 CPU has SSE.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address);
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: the instruction is only a hint.
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, readonly));
    }
}
