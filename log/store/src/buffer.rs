//! Memory that a direct read or write can use. A buffer starts on a block boundary and never moves or grows.

use std::alloc::{Layout, alloc, dealloc, handle_alloc_error};
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;

use crate::BLOCK_BYTES;

/// Block-aligned bytes with a fixed capacity. It derefs to the part that has been filled.
pub struct Buffer {
    start: NonNull<u8>,
    length: usize,
    layout: Layout,
}

// SAFETY: a buffer is the only owner of its allocation, as a `Vec<u8>` is.
unsafe impl Send for Buffer {}
// SAFETY: a shared reference allows only reading.
unsafe impl Sync for Buffer {}

impl Buffer {
    /// An empty buffer with room for `capacity` bytes, rounded up to whole blocks, and at least one.
    pub fn with_capacity(capacity: usize) -> Buffer {
        let size = capacity.max(1).next_multiple_of(BLOCK_BYTES);
        let layout = Layout::from_size_align(size, BLOCK_BYTES).expect("a buffer fits the address space");
        // SAFETY: the layout's size is not zero.
        let start = NonNull::new(unsafe { alloc(layout) }).unwrap_or_else(|| handle_alloc_error(layout));
        Buffer { start, length: 0, layout }
    }

    /// A copy of `bytes`, padded with zeros to whole blocks.
    pub fn padded(bytes: &[u8]) -> Buffer {
        let mut buffer = Buffer::with_capacity(bytes.len());
        buffer.extend_from_slice(bytes);
        buffer.pad();
        buffer
    }

    pub fn capacity(&self) -> usize {
        self.layout.size()
    }

    /// The bytes that can still be added.
    pub fn room(&self) -> usize {
        self.capacity() - self.length
    }

    pub fn clear(&mut self) {
        self.length = 0;
    }

    /// Adds `bytes`, which must fit.
    pub fn extend_from_slice(&mut self, bytes: &[u8]) {
        assert!(bytes.len() <= self.room(), "a buffer never grows");
        // SAFETY: the target lies inside the allocation, and `bytes` cannot overlap what is borrowed mutably.
        unsafe { self.start.as_ptr().add(self.length).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        self.length += bytes.len();
    }

    /// Adds `count` zeros, which must fit.
    pub fn extend_with_zeros(&mut self, count: usize) {
        assert!(count <= self.room(), "a buffer never grows");
        // SAFETY: the target lies inside the allocation.
        unsafe { self.start.as_ptr().add(self.length).write_bytes(0, count) };
        self.length += count;
    }

    /// Adds zeros up to the next block boundary.
    pub fn pad(&mut self) {
        self.extend_with_zeros(self.length.next_multiple_of(BLOCK_BYTES) - self.length);
    }

    /// The start of the allocation, valid for [`Buffer::capacity`] bytes, for a device to read into.
    pub fn as_mut_ptr(&mut self) -> *mut u8 {
        self.start.as_ptr()
    }

    /// Declares the first `length` bytes filled.
    ///
    /// # Safety
    /// They must all have been written.
    pub unsafe fn set_len(&mut self, length: usize) {
        assert!(length <= self.capacity(), "a buffer never grows");
        self.length = length;
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the first `length` bytes are allocated and have been written.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr(), self.length) }
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `deref`, and the borrow is exclusive.
        unsafe { std::slice::from_raw_parts_mut(self.start.as_ptr(), self.length) }
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: `start` came from `alloc` with this layout, and is freed only here.
        unsafe { dealloc(self.start.as_ptr(), self.layout) };
    }
}

impl std::fmt::Debug for Buffer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Buffer({} of {} bytes)", self.length, self.capacity())
    }
}
