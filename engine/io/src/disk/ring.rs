//! The io_uring that carries a core's reads, writes and syncs.
//!
//! glommio's own file type takes only its own buffers and cannot ask for a synced write, hence a ring of ours.
//! Invariant: whatever an operation points at stays alive until the kernel has completed it, even if its future
//! is dropped first.

use std::any::Any;
use std::cell::RefCell;
use std::future::poll_fn;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::rc::{Rc, Weak};
use std::task::{Poll, Waker};
use std::time::Duration;

use io_uring::{IoUring, squeue};
use weirline_runtime::Queue;

use crate::readiness::{Interest, Readiness};
use crate::{sleep, spawn_in};

/// Each entry is submitted as it is pushed, so few ever wait here.
const SUBMISSION_ENTRIES: u32 = 64;
/// More completions than this wait in the kernel's overflow list.
const COMPLETION_ENTRIES: u32 = 1024;
const RETRY: Duration = Duration::from_millis(1);
const LONGEST_RETRY: Duration = Duration::from_millis(100);

thread_local! {
    static CURRENT: RefCell<Weak<Ring>> = const { RefCell::new(Weak::new()) };
}

/// Wakes the owners of finished operations. With none finished it costs a few memory reads, so a busy loop can
/// call it and need not wait for the reactor's next turn.
pub(crate) fn collect_completions() {
    if let Some(ring) = CURRENT.with_borrow(Weak::upgrade) {
        ring.collect();
    }
}

pub(super) struct Ring {
    kernel: RefCell<IoUring>,
    slots: RefCell<Vec<Slot>>,
    free: RefCell<Vec<usize>>,
}

enum Slot {
    Free,
    Awaited(Option<Waker>),
    /// The future is gone, and this is what it owned.
    Abandoned(#[expect(dead_code, reason = "held only to be dropped on completion")] Box<dyn Any>),
    Done(i32),
}

impl Ring {
    /// The kernel keeps `held` open until every operation of this ring has ended, also after the process has died.
    pub(super) fn new(held: Option<BorrowedFd<'_>>) -> io::Result<Rc<Ring>> {
        let kernel = IoUring::builder().setup_cqsize(COMPLETION_ENTRIES).build(SUBMISSION_ENTRIES)?;
        if let Some(descriptor) = held {
            kernel.submitter().register_files(&[descriptor.as_raw_fd()])?;
        }
        let mut completed = Readiness::new(kernel.as_raw_fd(), Interest::Read)?;
        let ring = Rc::new(Ring { kernel: kernel.into(), slots: RefCell::default(), free: RefCell::default() });
        CURRENT.set(Rc::downgrade(&ring));
        let driven = ring.clone();
        spawn_in(Queue::Consensus, async move {
            loop {
                if poll_fn(|context| completed.poll_ready(context)).await.is_err() {
                    sleep(RETRY).await;
                }
                driven.collect();
            }
        });
        Ok(ring)
    }

    /// Runs one operation, and gives `owned` back beside its result.
    ///
    /// EAGAIN and EINTR say that the kernel did not carry it out, and nothing about the device, so it is sent again.
    ///
    /// # Safety
    /// `owned` must keep alive the descriptor and all memory that `entry` names, and moving it must not move them.
    pub(super) async unsafe fn run<T: 'static>(
        self: &Rc<Self>,
        entry: squeue::Entry,
        mut owned: T,
    ) -> (io::Result<usize>, T) {
        let mut pause = RETRY;
        loop {
            // SAFETY: the caller's promise holds for each attempt, and one has ended before the next starts.
            match unsafe { self.run_once(entry.clone(), owned) }.await {
                (Err(error), back) if matches!(error.raw_os_error(), Some(libc::EAGAIN | libc::EINTR)) => owned = back,
                ended => return ended,
            }
            sleep(pause).await;
            pause = LONGEST_RETRY.min(pause * 2);
        }
    }

    /// # Safety
    /// As for [`Ring::run`].
    async unsafe fn run_once<T: 'static>(self: &Rc<Self>, entry: squeue::Entry, owned: T) -> (io::Result<usize>, T) {
        while self.kernel.borrow_mut().submission().is_full() {
            sleep(RETRY).await;
        }
        let slot = self.take_slot();
        let mut operation = Operation { ring: self, slot, owned: Some(owned) };
        // SAFETY: `operation` keeps `owned` until the completion, or hands it to the slot when dropped.
        unsafe { self.kernel.borrow_mut().submission().push(&entry.user_data(slot as u64)) }.expect("room was checked");
        if !self.submit() {
            let ring = self.clone();
            spawn_in(Queue::Consensus, async move {
                while !ring.submit() {
                    sleep(RETRY).await;
                }
            });
        }
        self.collect();
        let result = poll_fn(|context| match &mut self.slots.borrow_mut()[slot] {
            Slot::Done(result) => Poll::Ready(*result),
            waiting => {
                *waiting = Slot::Awaited(Some(context.waker().clone()));
                Poll::Pending
            }
        })
        .await;
        let owned = operation.owned.take().expect("an operation ends once");
        (usize::try_from(result).map_err(|_| io::Error::from_raw_os_error(-result)), owned)
    }

    fn take_slot(&self) -> usize {
        let mut slots = self.slots.borrow_mut();
        let slot = self.free.borrow_mut().pop().unwrap_or_else(|| {
            slots.push(Slot::Free);
            slots.len() - 1
        });
        slots[slot] = Slot::Awaited(None);
        slot
    }

    /// Whether the kernel has taken every entry. It may refuse for a moment when it is short of memory.
    fn submit(&self) -> bool {
        let mut kernel = self.kernel.borrow_mut();
        let _ = kernel.submit();
        kernel.submission().is_empty()
    }

    fn collect(&self) {
        while let Some((slot, result)) = self.next_completion() {
            let before = std::mem::replace(&mut self.slots.borrow_mut()[slot], Slot::Done(result));
            match before {
                Slot::Awaited(waker) => waker.into_iter().for_each(Waker::wake),
                Slot::Abandoned(_) => self.release(slot),
                Slot::Free | Slot::Done(_) => unreachable!("the kernel completes an operation once"),
            }
        }
    }

    fn next_completion(&self) -> Option<(usize, i32)> {
        let mut kernel = self.kernel.borrow_mut();
        if kernel.completion().is_empty() && kernel.submission().cq_overflow() {
            let _ = kernel.submit();
        }
        kernel.completion().next().map(|completion| (completion.user_data() as usize, completion.result()))
    }

    fn release(&self, slot: usize) {
        self.slots.borrow_mut()[slot] = Slot::Free;
        self.free.borrow_mut().push(slot);
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        // Closing a ring does not wait for its operations, so the buffers of abandoned ones are leaked.
        self.slots.take().into_iter().filter(|slot| matches!(slot, Slot::Abandoned(_))).for_each(std::mem::forget);
    }
}

struct Operation<'a, T: 'static> {
    ring: &'a Ring,
    slot: usize,
    owned: Option<T>,
}

impl<T: 'static> Drop for Operation<'_, T> {
    fn drop(&mut self) {
        let done = matches!(self.ring.slots.borrow()[self.slot], Slot::Done(_));
        if done {
            self.ring.release(self.slot);
        } else {
            self.ring.slots.borrow_mut()[self.slot] = Slot::Abandoned(Box::new(self.owned.take()));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use io_uring::{opcode, types};

    use super::*;

    #[test]
    fn a_dropped_operation_keeps_its_buffer_until_the_kernel_is_done() {
        crate::block_on(async {
            let ring = Ring::new(None).unwrap();
            let (reader, mut writer) = io::pipe().unwrap();
            let (mut buffer, witness) = (vec![0u8; 8], Rc::new(()));
            let entry = opcode::Read::new(types::Fd(reader.as_raw_fd()), buffer.as_mut_ptr(), 8).build();
            // SAFETY: the tuple owns the descriptor and the buffer's heap memory.
            let read = unsafe { ring.run(entry, (reader, buffer, witness.clone())) };
            assert!(futures_lite::future::poll_once(read).await.is_none());
            assert_eq!(Rc::strong_count(&witness), 2, "freed while the kernel could still write to it");

            writer.write_all(b"complete").unwrap();
            let freed = async {
                while Rc::strong_count(&witness) > 1 {
                    sleep(RETRY).await;
                }
            };
            crate::timeout(Duration::from_secs(60), freed).await.expect("the buffer is freed on completion");
        });
    }

    #[test]
    fn an_operation_that_ends_with_eagain_is_sent_again() {
        crate::block_on(async {
            let ring = Ring::new(None).unwrap();
            let (reader, mut writer) = std::os::unix::net::UnixStream::pair().unwrap();
            let mut buffer = vec![0u8; 8];
            // No file gives EAGAIN on demand, but an empty socket that must not be waited for does.
            let receive = opcode::Recv::new(types::Fd(reader.as_raw_fd()), buffer.as_mut_ptr(), 8);
            let entry = receive.flags(libc::MSG_DONTWAIT).build();
            // SAFETY: `reader` and `buffer` outlive both operations, which are awaited to their ends.
            let (first, ()) = unsafe { ring.run_once(entry.clone(), ()) }.await;
            assert_eq!(first.unwrap_err().raw_os_error(), Some(libc::EAGAIN));

            // SAFETY: as above.
            let mut read = Box::pin(unsafe { ring.run(entry, ()) });
            assert!(futures_lite::future::poll_once(&mut read).await.is_none());
            writer.write_all(b"complete").unwrap();
            assert_eq!((read.await.0.unwrap(), &buffer[..]), (8, &b"complete"[..]));
        });
    }

    #[test]
    fn completions_beyond_the_queue_s_size_are_not_lost() {
        crate::block_on(async {
            let ring = Ring::new(None).unwrap();
            let (reader, mut writer) = io::pipe().unwrap();
            let entry = opcode::PollAdd::new(types::Fd(reader.as_raw_fd()), libc::POLLIN as u32).build();
            // SAFETY: `reader` outlives every operation, and they name no memory.
            let waits = (0..COMPLETION_ENTRIES * 2).map(|_| Box::pin(unsafe { ring.run(entry.clone(), ()) }));
            let mut waits: Vec<_> = waits.collect();
            for wait in &mut waits {
                assert!(futures_lite::future::poll_once(wait).await.is_none());
            }
            writer.write_all(b"x").unwrap();
            for wait in waits {
                assert!(crate::timeout(Duration::from_secs(60), wait).await.expect("a lost completion").0.is_ok());
            }
        });
    }
}
