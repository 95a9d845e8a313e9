//! Memory that a direct read or write can use. A buffer starts on a block boundary and never moves or grows.
//!
//! Each thread keeps the memory of the buffers that it made, wherever they are dropped, and hands out the most recently
//! used first. So a steady load touches no new page, and its working set stays in the processor's cache.

use std::alloc::{Layout, alloc_zeroed, dealloc, handle_alloc_error};
use std::collections::{BTreeMap, VecDeque};
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use bytes::Bytes;

use crate::BLOCK_BYTES;

/// The most unused memory that one thread keeps. What has waited longest is freed first.
const MAX_IDLE_BYTES: usize = 32 << 20;
/// A larger buffer is freed when it is dropped: it would push too many others out.
const MAX_POOLED_BYTES: usize = MAX_IDLE_BYTES / 2;

thread_local! {
    static POOL: Arc<Mutex<Idle>> = Arc::default();
}

/// Whole blocks, all of them initialised.
struct Memory {
    start: NonNull<u8>,
    layout: Layout,
}

// SAFETY: it is the only owner of its allocation, as a `Vec<u8>` is.
unsafe impl Send for Memory {}
// SAFETY: a shared reference allows only reading.
unsafe impl Sync for Memory {}

impl Memory {
    fn new(bytes: usize) -> Memory {
        let layout = Layout::from_size_align(bytes.max(1), BLOCK_BYTES).expect("a buffer fits the address space");
        // SAFETY: the layout's size is not zero.
        let start = NonNull::new(unsafe { alloc_zeroed(layout) }).unwrap_or_else(|| handle_alloc_error(layout));
        Memory { start, layout }
    }

    fn bytes(&self) -> &[u8] {
        // SAFETY: the allocation has this size, and was zeroed when it was made.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr(), self.layout.size()) }
    }

    fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `bytes`, and the borrow is exclusive.
        unsafe { std::slice::from_raw_parts_mut(self.start.as_ptr(), self.layout.size()) }
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        // SAFETY: `start` came from the allocator with this layout, and is freed only here.
        unsafe { dealloc(self.start.as_ptr(), self.layout) };
    }
}

/// One thread's unused memory.
#[derive(Default)]
struct Idle {
    /// For each size, the memory in the order of its return, with the number of that return.
    by_size: BTreeMap<usize, VecDeque<(u64, Memory)>>,
    bytes: usize,
    returns: u64,
}

impl Idle {
    fn take(&mut self, bytes: usize) -> Option<Memory> {
        let (_, memory) = self.by_size.get_mut(&bytes)?.pop_back()?;
        self.bytes -= bytes;
        Some(memory)
    }

    fn give(&mut self, memory: Memory) {
        (self.bytes, self.returns) = (self.bytes + memory.layout.size(), self.returns + 1);
        self.by_size.entry(memory.layout.size()).or_default().push_back((self.returns, memory));
        while self.bytes > MAX_IDLE_BYTES {
            let waiting = self.by_size.values_mut().filter(|queue| !queue.is_empty());
            let oldest = waiting.min_by_key(|queue| queue[0].0).and_then(VecDeque::pop_front);
            self.bytes -= oldest.expect("idle bytes are in a queue").1.layout.size();
        }
    }
}

fn lock(pool: &Mutex<Idle>) -> MutexGuard<'_, Idle> {
    pool.lock().unwrap_or_else(PoisonError::into_inner)
}

/// There are eight sizes for each doubling, so at most an eighth is wasted.
fn pooled_bytes(capacity: usize) -> usize {
    capacity.next_multiple_of((capacity.next_power_of_two() / 16).max(BLOCK_BYTES))
}

/// Block-aligned bytes with a fixed capacity. It derefs to the part that has been filled.
pub struct Buffer {
    /// Taken only by the drop.
    memory: Option<Memory>,
    pool: Option<Arc<Mutex<Idle>>>,
    length: usize,
    capacity: usize,
}

impl Buffer {
    /// An empty buffer with room for `capacity` bytes, rounded up to whole blocks, and at least one.
    pub fn with_capacity(capacity: usize) -> Buffer {
        let capacity = capacity.max(1).next_multiple_of(BLOCK_BYTES);
        let pool = POOL.try_with(Arc::clone).ok().filter(|_| capacity <= MAX_POOLED_BYTES);
        let bytes = if pool.is_some() { pooled_bytes(capacity) } else { capacity };
        let used = pool.as_deref().and_then(|pool| lock(pool).take(bytes));
        Buffer { memory: Some(used.unwrap_or_else(|| Memory::new(bytes))), pool, length: 0, capacity }
    }

    /// A copy of `bytes`, padded with zeros to whole blocks.
    pub fn padded(bytes: &[u8]) -> Buffer {
        let mut buffer = Buffer::with_capacity(bytes.len());
        buffer.extend_from_slice(bytes);
        buffer.pad();
        buffer
    }

    /// The bytes that can still be added.
    pub fn room(&self) -> usize {
        self.capacity - self.length
    }

    /// The room, to be filled from its start. It holds what an earlier user left there, which must not get out.
    pub fn spare_mut(&mut self) -> &mut [u8] {
        let spare = self.length..self.capacity;
        &mut self.memory_mut()[spare]
    }

    /// Adds the first `count` bytes of [`Buffer::spare_mut`].
    pub fn advance(&mut self, count: usize) {
        assert!(count <= self.room(), "a buffer never grows");
        self.length += count;
    }

    /// Adds `bytes`, which must fit.
    pub fn extend_from_slice(&mut self, bytes: &[u8]) {
        self.spare_mut()[..bytes.len()].copy_from_slice(bytes);
        self.length += bytes.len();
    }

    /// Adds `count` zeros, which must fit.
    pub fn extend_with_zeros(&mut self, count: usize) {
        self.spare_mut()[..count].fill(0);
        self.length += count;
    }

    /// Adds zeros up to the next block boundary.
    pub fn pad(&mut self) {
        self.extend_with_zeros(self.length.next_multiple_of(BLOCK_BYTES) - self.length);
    }

    /// The filled part, to be shared. The memory is used again once the last share is dropped.
    pub fn freeze(self) -> Bytes {
        Bytes::from_owner(self)
    }

    fn memory_mut(&mut self) -> &mut [u8] {
        self.memory.as_mut().map_or(&mut [], Memory::bytes_mut)
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        self.memory.as_ref().map_or(&[], |memory| &memory.bytes()[..self.length])
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        let length = self.length;
        &mut self.memory_mut()[..length]
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if let Some((pool, memory)) = self.pool.as_deref().zip(self.memory.take()) {
            lock(pool).give(memory);
        }
    }
}

impl std::fmt::Debug for Buffer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Buffer({} of {} bytes)", self.length, self.capacity)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn idle_bytes() -> usize {
        POOL.with(|pool| lock(pool).bytes)
    }

    #[test]
    fn memory_returns_from_any_thread_and_the_most_recent_is_used_first() {
        let [first, second] = [(); 2].map(|()| Buffer::padded(&[1; 100_000]).freeze());
        let (starts, share) = ([second.as_ptr(), first.as_ptr()], first.slice(5..9));
        std::thread::spawn(move || drop(first)).join().unwrap();
        assert_eq!(idle_bytes(), 0, "a share keeps the memory");
        std::thread::spawn(move || drop((share, second))).join().unwrap();
        let again = [(); 2].map(|()| Buffer::with_capacity(103_000));
        assert_eq!(again.each_ref().map(|buffer| buffer.as_ptr()), starts);
        assert!(again[0].is_empty());
    }

    #[test]
    fn idle_memory_is_bounded_and_a_size_that_is_no_longer_used_goes_first() {
        drop(Buffer::with_capacity(MAX_POOLED_BYTES + 1));
        assert_eq!(idle_bytes(), 0);
        drop(Buffer::with_capacity(BLOCK_BYTES));
        drop([(); 9].map(|()| Buffer::with_capacity(MAX_IDLE_BYTES / 8)));
        assert_eq!(idle_bytes(), MAX_IDLE_BYTES);
        assert!(POOL.with(|pool| lock(pool).take(BLOCK_BYTES)).is_none());
    }

    #[test]
    fn padding_hides_what_an_earlier_user_left() {
        drop(Buffer::padded(&[7; BLOCK_BYTES]));
        assert!(Buffer::padded(&[0]).iter().all(|byte| *byte == 0));
    }
}
