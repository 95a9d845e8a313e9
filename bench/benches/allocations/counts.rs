//! Counts allocations and large copies, apart for the SDK's thread and for all others, which are the node's.
//!
//! The program's own `memcpy` takes the place of the C library's, so copies inside quinn and the allocator count too.
//! The kernel's copies, and the cipher's work in place, do not.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::ffi::c_void;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// Shorter copies move values. Longer ones are events, or the packets that carry them.
const PAYLOAD_FROM_BYTES: usize = 1024;

pub struct Counts {
    allocations: AtomicU64,
    copied_bytes: AtomicU64,
}

pub static NODE: Counts = Counts::new();
pub static SDK: Counts = Counts::new();

thread_local! {
    static IS_SDK: Cell<bool> = const { Cell::new(false) };
}

impl Counts {
    const fn new() -> Counts {
        Counts { allocations: AtomicU64::new(0), copied_bytes: AtomicU64::new(0) }
    }

    /// The allocations and the copied bytes since the last call.
    pub fn take(&self) -> (f64, f64) {
        (self.allocations.swap(0, Relaxed) as f64, self.copied_bytes.swap(0, Relaxed) as f64)
    }
}

pub fn this_thread_is_the_sdk() {
    IS_SDK.set(true);
}

fn own_counts() -> &'static Counts {
    if IS_SDK.get() { &SDK } else { &NODE }
}

pub struct Counting;

// SAFETY: every call is passed unchanged to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        own_counts().allocations.fetch_add(1, Relaxed);
        // SAFETY: the caller keeps the contract of `alloc`.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the pointer came from `System.alloc` above, with this layout.
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// # Safety
/// As for the C library's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn memcpy(to: *mut c_void, from: *const c_void, bytes: usize) -> *mut c_void {
    if bytes >= PAYLOAD_FROM_BYTES {
        own_counts().copied_bytes.fetch_add(bytes as u64, Relaxed);
    }
    // SAFETY: `memmove` asks no more than `memcpy` does. Hiding the pointer keeps the compiler from turning it back.
    unsafe { libc::memmove(std::hint::black_box(to), from, bytes) }
}
