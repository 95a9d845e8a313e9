//! The buffers that a thread's endpoints receive into. Packets are opened there, and streams hand out shares of them.
//!
//! A buffer is used again as soon as its shares are gone, the latest first, so that receiving stays within the cache.

use std::collections::VecDeque;

use bytes::BytesMut;

/// The most that the kernel merges into one receive.
pub(crate) const SLOT_BYTES: usize = 1 << 16;
/// Less than this is copied out of its buffer. Otherwise a few bytes that wait for their stream could keep it all.
const SHARED_BYTES: usize = SLOT_BYTES / 4 * 3;
/// Beyond so many, a buffer that is still shared is left to its sharers.
const LENT_SLOTS: usize = 32;

#[derive(Default)]
pub(crate) struct Slots {
    /// Whole buffers. The next receive fills them from the front.
    free: VecDeque<BytesMut>,
    /// What is left of those whose content was given away, the oldest first.
    lent: VecDeque<BytesMut>,
}

impl Slots {
    /// The first `count` buffers, each of [`SLOT_BYTES`].
    pub fn prepare(&mut self, count: usize) -> impl Iterator<Item = &mut [u8]> {
        for _ in 0..self.lent.len() {
            let Some(mut slot) = self.lent.pop_front() else { break };
            if !slot.try_reclaim(SLOT_BYTES) {
                self.lent.push_back(slot);
            } else if self.free.len() < LENT_SLOTS {
                // SAFETY: it is again the whole of its allocation, every byte of which `zeroed` has initialised.
                unsafe { slot.set_len(SLOT_BYTES) };
                self.free.push_front(slot);
            }
        }
        while self.free.len() < count {
            self.free.push_back(BytesMut::zeroed(SLOT_BYTES));
        }
        self.free.iter_mut().take(count).map(|slot| &mut slot[..])
    }

    /// What a receive put in the buffers, given the length in each.
    pub fn take(&mut self, lengths: impl Iterator<Item = usize>) -> impl Iterator<Item = BytesMut> {
        let mut kept = 0;
        lengths.map(move |length| {
            if length < SHARED_BYTES {
                kept += 1;
                return BytesMut::from(&self.free[kept - 1][..length]);
            }
            let mut slot = self.free.remove(kept).expect("the receive filled it");
            let content = slot.split_to(length);
            slot.clear();
            if self.lent.len() == LENT_SLOTS {
                self.lent.pop_front();
            }
            self.lent.push_back(slot);
            content
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Fills a buffer for each length with its place, from `mark` on.
    fn receive(slots: &mut Slots, mark: u8, lengths: &[usize]) -> Vec<BytesMut> {
        for (at, (slot, &length)) in slots.prepare(4).zip(lengths).enumerate() {
            slot[..length].fill(mark + at as u8);
        }
        slots.take(lengths.iter().copied()).collect()
    }

    #[test]
    fn a_buffer_is_used_again_only_once_nobody_shares_it() {
        let (mut slots, lengths) = (Slots::default(), [100, SLOT_BYTES, 200, SHARED_BYTES]);
        let first = receive(&mut slots, 1, &lengths);
        let second = receive(&mut slots, 5, &lengths);
        for (at, content) in first.iter().chain(&second).enumerate() {
            assert!(content[..] == vec![at as u8 + 1; lengths[at % 4]], "content {at} was overwritten");
        }
        let place = second[3].as_ptr();
        drop(second);
        assert_eq!(receive(&mut slots, 9, &[SLOT_BYTES])[0].as_ptr(), place);
    }

    #[test]
    fn a_small_datagram_keeps_no_buffer_and_the_pool_stays_bounded() {
        let mut slots = Slots::default();
        assert!(receive(&mut slots, 1, &[1200])[0].capacity() < 2400 && slots.lent.is_empty());
        let held = Vec::from_iter((0..100).map(|_| receive(&mut slots, 1, &[SLOT_BYTES; 4])));
        assert_eq!(slots.lent.len(), LENT_SLOTS);
        drop(held);
        assert_eq!(slots.prepare(1000).count(), 1000);
        assert!(slots.lent.is_empty());
    }
}
