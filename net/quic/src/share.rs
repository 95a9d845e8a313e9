//! Divides memory among the connections that are busy.
//!
//! A QUIC window cannot be taken back before it is used, so a connection gets no more than it has lately moved, and
//! no more than an even share. Quiet connections do not count, so that many of them cannot slow a busy one.

use std::cell::Cell;
use std::time::{Duration, Instant};

use crate::server::Count;

/// Enough for a connection to keep moving, however many there are. It is also all that a stranger can make us hold.
pub(crate) const SMALLEST_SHARE_BYTES: usize = 4 * 1024;
/// What each has at the least, while that is within the pool for all of them.
const QUIET_SHARE_BYTES: usize = 32 * 1024;
/// More than this does not make one connection faster.
const LARGEST_SHARE_BYTES: usize = 8 << 20;
/// The same for a neighbour. What it sends beyond that waits in the socket, ahead of other connections' packets.
const NEAR_SHARE_BYTES: usize = 2 << 20;
/// What each microsecond of the round trip adds to that.
const BYTES_A_MICROSECOND: usize = 2000;
/// A connection that moves so many of the least shares in a second is busy.
const BUSY_SHARES: usize = 4;

/// A sum over the current second, and the one over the second before.
#[derive(Clone, Copy, Default)]
struct Recent {
    second: u64,
    current: usize,
    previous: usize,
}

impl Recent {
    fn add(&mut self, second: u64, amount: usize) {
        if second != self.second {
            let previous = if second == self.second + 1 { self.current } else { 0 };
            *self = Recent { second, current: 0, previous };
        }
        self.current = self.current.saturating_add(amount);
    }

    fn most(&self) -> usize {
        self.current.max(self.previous)
    }
}

pub(crate) struct Pool {
    total_bytes: usize,
    connections: Count,
    /// Those that stand in line for other memory. They move nothing meanwhile, and have their windows full.
    pub waiting: Count,
    origin: Instant,
    busy: Cell<Recent>,
}

impl Pool {
    pub fn new(total_bytes: usize, connections: Count) -> Pool {
        Pool { total_bytes, connections, waiting: Count::default(), origin: Instant::now(), busy: Cell::default() }
    }

    fn least_bytes(&self) -> usize {
        1 << (self.total_bytes / self.connections.get().max(1)).clamp(SMALLEST_SHARE_BYTES, QUIET_SHARE_BYTES).ilog2()
    }

    pub fn share(&self, round_trip: Duration) -> Share<'_> {
        let on_the_way =
            usize::try_from(round_trip.as_micros()).unwrap_or(usize::MAX).saturating_mul(BYTES_A_MICROSECOND);
        let largest_bytes = on_the_way.saturating_add(NEAR_SHARE_BYTES).min(LARGEST_SHARE_BYTES);
        Share { pool: self, largest_bytes, moved: Recent::default(), counted_in: None, bytes: self.least_bytes() }
    }
}

/// One connection's part of a pool.
pub(crate) struct Share<'a> {
    pool: &'a Pool,
    largest_bytes: usize,
    moved: Recent,
    counted_in: Option<u64>,
    bytes: usize,
}

impl Share<'_> {
    /// A power of two, so that it seldom changes.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Notes that the connection is moving `bytes`, and tells whether that changed its share.
    pub fn note(&mut self, bytes: usize, now: Instant) -> bool {
        let second = now.saturating_duration_since(self.pool.origin).as_secs();
        self.moved.add(second, bytes);
        let least = self.pool.least_bytes();
        let joins = self.moved.most() >= BUSY_SHARES * least && self.counted_in.replace(second) != Some(second);
        let mut busy = self.pool.busy.get();
        busy.add(second, joins.into());
        self.pool.busy.set(busy);
        let even = self.pool.total_bytes / busy.most().max(self.pool.waiting.get()).max(1);
        let bytes = 1 << even.min(self.moved.most()).clamp(least, self.largest_bytes).ilog2();
        std::mem::replace(&mut self.bytes, bytes) != bytes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FAR: Duration = Duration::from_millis(50);

    #[test]
    fn a_neighbour_gets_a_smaller_window() {
        let pool = Pool::new(32 << 20, Count::default());
        let mut near = pool.share(Duration::from_micros(200));
        near.note(100 << 20, pool.origin);
        assert_eq!(near.bytes(), NEAR_SHARE_BYTES);
    }

    #[test]
    fn busy_connections_divide_the_memory_and_quiet_ones_take_none() {
        let pool = Pool::new(32 << 20, Count::default());
        let at = |seconds| pool.origin + Duration::from_secs(seconds);
        let (mut first, mut others) = (pool.share(FAR), Vec::from_iter((0..99).map(|_| pool.share(FAR))));
        assert!(others.iter_mut().all(|quiet| !quiet.note(1000, at(0))));
        assert!(first.note(100 << 20, at(0)));
        assert_eq!(first.bytes(), LARGEST_SHARE_BYTES);

        assert!(others.iter_mut().all(|busy| busy.note(1 << 20, at(1))));
        first.note(100 << 20, at(1));
        assert_eq!(first.bytes(), 256 << 10);

        first.note(100 << 20, at(3));
        others[0].note(1000, at(3));
        assert_eq!((first.bytes(), others[0].bytes()), (LARGEST_SHARE_BYTES, QUIET_SHARE_BYTES));
    }

    #[test]
    fn those_that_wait_count_as_busy() {
        let pool = Pool::new(32 << 20, Count::default());
        let (mut served, _waiting) = (pool.share(FAR), Vec::from_iter((0..512).map(|_| pool.waiting.enter())));
        served.note(100 << 20, pool.origin);
        assert_eq!(served.bytes(), 64 << 10);
    }

    #[test]
    fn ten_thousand_slow_publishers_stay_near_the_pool_and_a_lone_busy_one_is_not_slowed() {
        let connections = Count::default();
        let (pool, _open) =
            (Pool::new(32 << 20, connections.clone()), Vec::from_iter((0..10_000).map(|_| connections.enter())));
        let mut shares = Vec::from_iter((0..10_000).map(|_| pool.share(FAR)));
        shares[0].note(100 << 20, pool.origin);
        assert_eq!(shares[0].bytes(), LARGEST_SHARE_BYTES);
        for second in [1, 2] {
            for share in &mut shares {
                share.note(60_000, pool.origin + Duration::from_secs(second));
            }
        }
        assert_eq!(shares.iter().map(Share::bytes).sum::<usize>(), 10_000 * SMALLEST_SHARE_BYTES);
    }
}
