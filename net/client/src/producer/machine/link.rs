//! What a producer knows of its connection to one core: what waits for it, what is in flight, and when to dial again.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap, VecDeque};
use std::task::Waker;
use std::time::{Duration, Instant};

use weirline_wire::Target;

use super::Due;
use crate::{Backoff, Error};

/// A leader that has answered nothing for this long is suspected, and other nodes are asked for the route.
const SUSPECT_AFTER: Duration = Duration::from_millis(300);
const LONGEST_BACKOFF: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct LinkId(pub(super) u64);

pub(super) struct Link {
    pub target: Target,
    pub waker: Waker,
    /// The partitions that have a batch to send.
    pub ready: VecDeque<usize>,
    pub timers: BinaryHeap<Reverse<(Instant, usize)>>,
    /// Request to partition and size.
    pub in_flight: BTreeMap<u64, (usize, usize)>,
    pub in_flight_bytes: usize,
    pub quiet_since: Option<Instant>,
    pub last_error: Option<Error>,
    pub connected: bool,
    /// It is to connect even without work.
    pub wanted: bool,
    pub backoff: Backoff,
    not_before: Option<Instant>,
}

impl Link {
    pub fn new(target: Target) -> Link {
        Link {
            target,
            waker: Waker::noop().clone(),
            ready: VecDeque::new(),
            timers: BinaryHeap::new(),
            in_flight: BTreeMap::new(),
            in_flight_bytes: 0,
            quiet_since: None,
            last_error: None,
            connected: false,
            wanted: false,
            backoff: Backoff::new(LONGEST_BACKOFF),
            not_before: None,
        }
    }

    pub fn connect_due(&self, now: Instant) -> Due {
        // Keyless events avoid a link that has failed, so it must find out by itself that its node is back.
        if !(self.wanted || self.has_work() || self.last_error.as_ref().is_some_and(Error::is_transient)) {
            return Due::Never;
        }
        self.not_before.filter(|&at| at > now).map_or(Due::Now, Due::At)
    }

    pub fn has_work(&self) -> bool {
        !(self.ready.is_empty() && self.timers.is_empty() && self.in_flight.is_empty())
    }

    pub fn is_suspect(&self, now: Instant) -> bool {
        self.quiet_since.is_some_and(|since| now.saturating_duration_since(since) >= SUSPECT_AFTER)
    }

    pub fn fail(&mut self, error: Error, now: Instant, random: u64) {
        self.in_flight.clear();
        self.in_flight_bytes = 0;
        self.ready.clear();
        self.timers.clear();
        (self.last_error, self.connected, self.wanted) = (Some(error), false, false);
        self.not_before = Some(now + self.backoff.next_wait(random));
    }
}
