//! A file opened with O_DIRECT. The kernel moves data straight from and into the store's own buffers.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::rc::Rc;
use std::sync::Arc;

use bytes::Bytes;
use io_uring::{opcode, types};
use weirline_store::{BLOCK_BYTES, Buffer, DiskFile, DiskFuture, check_whole_blocks};

use super::quota_is_full;
use super::ring::Ring;
use crate::blocking::FILES;

/// The most that one operation is asked to read. The kernel cuts a read short at about 2 GiB.
const MAX_READ_BYTES: usize = 1 << 30;

pub(super) struct RealFile {
    ring: Rc<Ring>,
    descriptor: Arc<Descriptor>,
}

/// Shared with every operation in progress, so that its number is not reused under one.
struct Descriptor(Option<File>);

impl Descriptor {
    fn file(&self) -> &File {
        self.0.as_ref().expect("a descriptor is open until it is dropped")
    }

    fn target(&self) -> types::Fd {
        types::Fd(self.file().as_raw_fd())
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        // The last close of a removed file frees its blocks, which can take long.
        let file = self.0.take();
        let _ = FILES.push(Box::new(move || drop(file)));
    }
}

impl RealFile {
    pub(super) fn new(ring: Rc<Ring>, file: File) -> RealFile {
        RealFile { ring, descriptor: Arc::new(Descriptor(Some(file))) }
    }

    fn off_core<T: Send + 'static>(
        &self,
        call: impl FnOnce(&File) -> io::Result<T> + Send + 'static,
    ) -> DiskFuture<'_, T> {
        let descriptor = self.descriptor.clone();
        Box::pin(async move { FILES.run(move || call(descriptor.file()).map_err(quota_is_full)).await })
    }

    async fn write_all(&self, position: u64, mut parts: Vec<Bytes>, flags: i32) -> io::Result<()> {
        check_whole_blocks(position, &parts)?;
        let total_bytes: usize = parts.iter().map(Bytes::len).sum();
        let mut written_bytes = 0;
        while written_bytes < total_bytes {
            let vectors = vectors_after(&parts, written_bytes);
            let write = opcode::Writev::new(self.descriptor.target(), vectors.as_ptr(), vectors.len() as u32);
            let entry = write.offset(position + written_bytes as u64).rw_flags(flags).build();
            // SAFETY: the tuple owns the descriptor, the vectors and the parts, all of which live on the heap.
            let (result, owned) = unsafe { self.ring.run(entry, (self.descriptor.clone(), vectors, parts)) }.await;
            parts = owned.2;
            // A short write is carried on, which brings out its cause. A failed one is never tried again.
            match result.map_err(quota_is_full)? {
                0 => return Err(io::ErrorKind::WriteZero.into()),
                bytes => written_bytes += bytes,
            }
        }
        Ok(())
    }

    async fn read_range(&self, position: u64, length: usize) -> io::Result<Bytes> {
        let lead_bytes = (position % BLOCK_BYTES as u64) as usize;
        let start = position - lead_bytes as u64;
        if length == 0 || start.saturating_add(length as u64) > i64::MAX as u64 {
            return Ok(Bytes::new());
        }
        let mut buffer = Buffer::with_capacity(lead_bytes + length);
        while buffer.room() > 0 {
            let (filled, wanted) = (buffer.len(), buffer.room().min(MAX_READ_BYTES));
            let read = opcode::Read::new(self.descriptor.target(), buffer.spare_mut().as_mut_ptr(), wanted as u32);
            let entry = read.offset(start + filled as u64).build();
            // SAFETY: the tuple owns the descriptor and the buffer, whose heap memory has room for `wanted` bytes.
            let (result, owned) = unsafe { self.ring.run(entry, (self.descriptor.clone(), buffer)) }.await;
            buffer = owned.1;
            let bytes = result?;
            buffer.advance(bytes);
            if bytes == 0 || !bytes.is_multiple_of(BLOCK_BYTES) {
                break;
            }
        }
        let range = lead_bytes.min(buffer.len())..(lead_bytes + length).min(buffer.len());
        Ok(buffer.freeze().slice(range))
    }
}

/// The parts of `buffers` that come after their first `skip_bytes`.
fn vectors_after(buffers: &[Bytes], mut skip_bytes: usize) -> Vec<libc::iovec> {
    let rests = buffers.iter().map(|buffer| {
        let skipped = skip_bytes.min(buffer.len());
        skip_bytes -= skipped;
        &buffer[skipped..]
    });
    let vector = |rest: &[u8]| libc::iovec { iov_base: rest.as_ptr().cast_mut().cast(), iov_len: rest.len() };
    rests.filter(|rest| !rest.is_empty()).map(vector).collect()
}

impl DiskFile for RealFile {
    fn size(&self) -> DiskFuture<'_, u64> {
        self.off_core(|file| Ok(file.metadata()?.len()))
    }

    fn read(&self, position: u64, length: usize) -> DiskFuture<'_, Bytes> {
        Box::pin(self.read_range(position, length))
    }

    fn write(&self, position: u64, parts: Vec<Bytes>) -> DiskFuture<'_, ()> {
        Box::pin(self.write_all(position, parts, 0))
    }

    fn write_synced(&self, position: u64, parts: Vec<Bytes>) -> DiskFuture<'_, ()> {
        Box::pin(self.write_all(position, parts, libc::RWF_DSYNC))
    }

    fn sync(&self) -> DiskFuture<'_, ()> {
        Box::pin(async {
            let entry = opcode::Fsync::new(self.descriptor.target()).flags(types::FsyncFlags::DATASYNC).build();
            // SAFETY: the operation names only the descriptor, which it is given a share of.
            unsafe { self.ring.run(entry, self.descriptor.clone()) }.await.0.map(drop).map_err(quota_is_full)
        })
    }

    fn allocate(&self, size: u64) -> DiskFuture<'_, ()> {
        self.off_core(move |file| {
            let length = libc::off_t::try_from(size).map_err(|_| io::ErrorKind::FileTooLarge)?;
            // SAFETY: the descriptor is open, and the call takes no pointer.
            while length > 0 && unsafe { libc::fallocate(file.as_raw_fd(), 0, 0, length) } != 0 {
                let error = io::Error::last_os_error();
                match error.kind() {
                    io::ErrorKind::Interrupted => {}
                    // Such a file system takes space at the write, where a full disk then shows.
                    io::ErrorKind::Unsupported => return file.set_len(size.max(file.metadata()?.len())),
                    _ => return Err(error),
                }
            }
            Ok(())
        })
    }

    fn truncate(&self, size: u64) -> DiskFuture<'_, ()> {
        self.off_core(move |file| file.set_len(size))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_short_write_resumes_in_the_middle_of_a_buffer() {
        let buffers = [1, 3, 2].map(|blocks| Buffer::padded(&vec![0; blocks * BLOCK_BYTES]).freeze());
        let rest = vectors_after(&buffers, 2 * BLOCK_BYTES);
        let rest: Vec<_> = rest.iter().map(|vector| (vector.iov_base.cast_const().cast(), vector.iov_len)).collect();
        assert_eq!(
            rest,
            [(buffers[1][BLOCK_BYTES..].as_ptr(), 2 * BLOCK_BYTES), (buffers[2].as_ptr(), 2 * BLOCK_BYTES)]
        );
    }
}
