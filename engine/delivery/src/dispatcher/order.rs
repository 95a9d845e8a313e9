//! A consumer's request for events, while it is being filled.

use std::time::Duration;

use weirline_record::Block;

use super::holders::Holder;
use super::track::Track;
use super::{ConsumerId, Now, Policy};
use crate::Deliveries;

/// Stands for the consumer behind a series of pulls, as far as the node can tell consumers apart.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Puller(pub u64);

/// What a consumer has room for, and what it has been given so far.
#[derive(Debug)]
pub struct Order {
    pub consumer: ConsumerId,
    pub puller: Puller,
    /// Its consumer opens whole blocks itself. Any other run is opened for it.
    pub takes_blocks: bool,
    pub deliveries: Deliveries<Block>,
    /// When it may get more, though nothing else happens.
    pub retry_at: Option<Duration>,
    /// Its consumer's window is full. It gets nothing before `retry_at`, or before [`Dispatcher::take_changed`] names it.
    ///
    /// [`Dispatcher::take_changed`]: super::Dispatcher::take_changed
    pub is_stalled: bool,
    events: u64,
    bytes: usize,
    has_event: bool,
}

impl Order {
    /// The first event is given whatever its size.
    pub fn new(consumer: ConsumerId, max_events: u32, max_bytes: usize) -> Order {
        let deliveries = Deliveries::default();
        Order {
            consumer,
            puller: Puller::default(),
            takes_blocks: false,
            deliveries,
            retry_at: None,
            is_stalled: false,
            events: max_events.into(),
            bytes: max_bytes,
            has_event: false,
        }
    }

    pub fn is_full(&self) -> bool {
        self.events == 0
    }

    pub(super) fn close(&mut self) {
        self.events = 0;
    }
}

/// One track's turn at filling an order.
pub(super) struct Turn<'a> {
    pub order: &'a mut Order,
    pub holder: &'a mut Holder,
    /// The cursor's other lane, if it has one.
    pub sibling: Option<&'a Track>,
    /// How many more deliveries `max_in_flight` and the consumer's window allow.
    pub slots: u64,
    pub policy: &'a Policy,
    pub backlog_limit: usize,
    pub now: Now,
}

/// What a turn had room for.
pub(super) struct Room {
    slots: u64,
    events: u64,
    bytes: usize,
    has_event: bool,
}

impl Turn<'_> {
    pub fn room(&self) -> u64 {
        self.slots.min(self.order.events)
    }

    pub fn fits(&mut self, bytes: usize) -> bool {
        if self.order.has_event && bytes > self.order.bytes {
            self.order.close();
        }
        self.room() > 0
    }

    pub fn fits_all(&self, block: &Block) -> bool {
        u64::from(block.count()) <= self.room() && block.size() <= self.order.bytes
    }

    pub fn spend(&mut self, events: u32, bytes: usize) {
        self.slots -= u64::from(events);
        self.order.events -= u64::from(events);
        self.order.bytes = self.order.bytes.saturating_sub(bytes);
        self.order.has_event = true;
    }

    /// Ends an order that has something to show, if its next would take a block whole. Says whether it did.
    pub fn ends_before(&mut self, block: &Block) -> bool {
        let ends = self.order.takes_blocks && self.order.has_event && block.whole().is_some();
        if ends {
            self.order.close();
        }
        ends
    }

    pub fn note_room(&self) -> Room {
        let Order { events, bytes, has_event, .. } = *self.order;
        Room { slots: self.slots, events, bytes, has_event }
    }

    /// Takes back what has been spent since.
    pub fn restore(&mut self, Room { slots, events, bytes, has_event }: Room) {
        (self.slots, self.order.events, self.order.bytes, self.order.has_event) = (slots, events, bytes, has_event);
    }
}
